"""The labels of a data frame's or a series' rows and columns. They are read without importing pandas."""

import hashlib
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np


class AxisLabels(NamedTuple):
    """The labels along one axis."""

    values: np.ndarray
    is_default: bool  # whether they are the 0, 1, 2, … that pandas gives to what has no labels

    def at(self, position: int) -> str:
        """Return the label at a position, as an error message prints it."""
        label = self.values[position]
        if isinstance(label, np.datetime64):
            return str(np.datetime_as_string(label, "auto"))
        return repr(label.item() if isinstance(label, np.generic) else label)

    def first_difference(self, other: "AxisLabels") -> int | None:
        """Return the first position at which two axes of one length have different labels, or None."""
        same = _same(self.values, other.values)
        return None if same.all() else int(same.argmin())

    def reorders(self, other: "AxisLabels") -> bool:
        """Whether both have the same labels, in different orders."""
        if (self.is_default and other.is_default) or (k := self.first_difference(other)) is None:
            return False
        # The first test settles most cases, and is far quicker.
        return bool(_same(self.values[k : k + 1], other.values).any()) and self._set() == other._set()

    def contradicts(self, other: "AxisLabels", strictly: bool = True) -> bool:
        """Whether pairing two axes by position would pair the wrong entries.

        Default labels say nothing, unless the others are a shuffle of them. Labels that have nothing in common
        contradict each other only `strictly`.
        """
        if self.is_default or other.is_default:
            return self.reorders(other)
        return self.first_difference(other) is not None and (strictly or not self._set().isdisjoint(other._set()))

    def _set(self) -> set[Any]:
        values = self.values[~np.isnan(self.values)] if self.values.dtype.kind == "f" else self.values
        return set((values.astype("M8[ns]") if values.dtype.kind == "M" else values).tolist())


def _same(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Compare labels elementwise. A missing label equals another."""
    try:
        same = ours == theirs
        return same if same.all() else same | ((ours != ours) & (theirs != theirs))
    except TypeError:  # pandas's NA has no truth value
        return np.array([repr(a) == repr(b) for a, b in np.broadcast(ours, theirs)])


Labels = dict[int, AxisLabels]  # by axis


def labels_of(value: Any) -> Labels:
    """Return the labels of a pandas or xarray object, or the column names of another library's table."""
    if isinstance(value, np.ndarray | np.generic | float | int | list | tuple):
        return {}
    if hasattr(type(value), "get_index"):
        axes = {axis: value.get_index(name) for axis, name in enumerate(value.dims)}
    elif hasattr(type(value), "axes"):
        axes = dict(enumerate(value.axes))
    else:
        names = getattr(value, "column_names", None) or getattr(value, "columns", None)
        axes = {} if names is None else {1: names}
    return {axis: AxisLabels(np.asarray(index), _is_default(index)) for axis, index in axes.items()}


def _is_default(index: Any) -> bool:
    """Whether an index is pandas's default range 0, 1, 2, …"""
    return (getattr(index, "start", None), getattr(index, "step", None)) == (0, 1)


def place(index: tuple[int, ...], labels: Labels) -> str:
    """Describe an entry of an array in words, such as "row 'b' (position 1), column 'age'"."""

    def name(axis: int) -> str:
        return labels[axis].at(index[axis]) if axis in labels else str(index[axis])

    row = f"row {name(0)}" + f" (position {index[0]})" * (name(0) != str(index[0]))
    if len(index) > 2:
        return f"{row}, entry [{', '.join(map(name, range(1, len(index))))}]"
    return f"{row}, column {name(1)}" if len(index) == 2 else row


class ConstantLabels:
    """The labels of the series and frames that a graph uses as constants.

    Equal constants are one expression, and distributions pass them on as bare arrays. So their values identify them.
    """

    def __init__(self) -> None:
        self._by_values: dict[tuple[int, ...], dict[bytes, list[list[AxisLabels | None]]]] = {}  # first by shape
        self.paired: list[tuple[Any, Labels]] = []  # see `note_pairing`

    def __bool__(self) -> bool:
        return bool(self._by_values or self.paired)

    def add(self, array: np.ndarray, labels: Labels) -> None:
        """Record the labels that a constant came with."""
        if labels and array.size and (array != array.flat[0]).any():  # no order of equal numbers is wrong
            known = self._by_values.setdefault(array.squeeze().shape, {}).setdefault(_digest(array), [])
            known.append([labels.get(axis) for axis, size in enumerate(array.shape) if size > 1])

    def of(self, array: np.ndarray) -> list[Labels]:
        """Return each set of labels that these values came with. Axes of length 1 may have come or gone since."""
        known = self._by_values.get(array.squeeze().shape)
        axes = [axis for axis, size in enumerate(array.shape) if size > 1]
        found = known.get(_digest(array), []) if known else []
        return [{axis: x for axis, x in zip(axes, labels) if x is not None} for labels in found]


def _digest(array: np.ndarray) -> bytes:
    """Hash an array's values in float32, so that the hash is the same in a graph of either float type."""
    with np.errstate(all="ignore"):
        return hashlib.sha256(np.ascontiguousarray(array, np.float32).data).digest()


# The constants' labels in the graph that is being declared.
constant_labels: ContextVar[ConstantLabels | None] = ContextVar("constant_labels", default=None)


def note_pairing(expr: Any, labels: Labels) -> None:
    """Record that labels apply to an expression's axes, when their array was folded away before it became one."""
    if labels and isinstance(known := getattr(expr.context, "constant_labels", None), ConstantLabels):
        known.paired.append((expr, labels))
