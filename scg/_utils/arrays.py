"""Turns what users hold (numbers, lists, any array, pandas objects) into clean NumPy arrays."""

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import optree

from scg._utils.labels import Labels, constant_labels, labels_of, place
from scg.errors import GraphError


def as_array(value: Any, what: str) -> np.ndarray:
    """Return a formula's operand as `clean` does, and record its labels in the graph that is being declared."""
    check_arithmetic(value, what)
    array = clean(value, what)
    if array.ndim and array is not value and (known := constant_labels.get()) is not None:
        known.add(array, labels_of(value))
    return array


def check_arithmetic(value: Any, what: str) -> None:
    """Refuse a subclass of `ndarray` whose operators mean something else, as a matrix's or a quantity's do."""
    kind = type(value)
    if kind is np.ndarray or not isinstance(value, np.ndarray) or isinstance(value, np.ma.MaskedArray):
        return
    if any(getattr(kind, name) is not getattr(np.ndarray, name) for name in ("__mul__", "__add__", "__array_ufunc__")):
        products = ", and write `@` for a matrix product" * isinstance(value, np.matrix)
        raise GraphError(
            f"{what} is a `{kind.__name__}`, which has arithmetic of its own, while nodes have that of plain arrays. "
            f"Pass `np.asarray(value)`{products}."
        )


def numbers(value: Any, what: str) -> np.ndarray:
    """Return an array of booleans, integers or floats of any width. It may share memory with `value`."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise GraphError(
            f"{what} has masked entries{_location_phrase(_first_true(np.ma.getmaskarray(value)), {})}. "
            "Pass `.filled(0)`, and the mask as another input."
        )
    try:
        array = np.asarray(value)
        if array.dtype == object and not any(item is None or isinstance(item, str) for item in array.flat):
            array = np.array(array.tolist())  # a data frame with columns of several types
    except GraphError:
        raise
    except (TypeError, ValueError) as error:
        raise GraphError(f"{what} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "fiub":
        raise GraphError(f"{what} must hold real numbers, but {_describe_non_number(value, array)}.")
    return array


def clean(value: Any, what: str) -> np.ndarray:
    """Return a boolean, int64, float32 or float64 array. It may share memory with `value`."""
    array = numbers(value, what)
    kind = array.dtype.kind
    if kind == "f":
        return array.astype(np.float32 if array.dtype.itemsize <= 4 else np.float64, copy=False)
    if kind == "u" and array.max(initial=0) > np.iinfo(np.int64).max:
        index = _first_true(array > np.iinfo(np.int64).max)
        raise GraphError(
            f"{what} holds an integer that does not fit in int64{_location_phrase(index, labels_of(value))}."
        )
    return array if kind == "b" else array.astype(np.int64, copy=False)


def conform(value: Any, shape: tuple[int, ...], dtype: np.dtype, what: str) -> np.ndarray:
    """Return `value` as an aligned C-ordered array of this shape and dtype, or refuse to lose more than rounding."""
    array = numbers(value, what)
    check_shape(array, shape, what)
    return converted(array, dtype, what, lambda: labels_of(value))


def check_shape(array: np.ndarray, shape: tuple[int, ...], what: str) -> None:
    if array.shape != shape:
        raise GraphError(f"{what} must have shape {shape}, but has shape {array.shape}.")


def converted(
    array: np.ndarray, dtype: np.dtype, what: str, labels: Callable[[], Labels], first_row: int = 0
) -> np.ndarray:
    """Return an aligned C-ordered array of this dtype, and refuse values that an integer or boolean cannot hold.

    The array may be a table's rows from `first_row` on. That and the table's `labels` serve only the error message.
    """
    with np.errstate(all="ignore"):
        result = np.require(array, dtype, ["C", "A", "E"])
    if dtype.kind != "f" and array.dtype != dtype and not np.array_equal(result, array):
        index = _first_true(result != array)
        where = _location_phrase(index and (index[0] + first_row, *index[1:]), labels())
        raise GraphError(f"{what} was declared as {dtype}, but holds {array[index]}{where}. Declare it with floats.")
    return result


def _first_true(mask: np.ndarray) -> tuple[int, ...]:
    """Return the index of the first largest element, which for a mask is the first true one."""
    return tuple(map(int, np.unravel_index(np.argmax(mask), np.shape(mask))))


def _location_phrase(index: tuple[int, ...], labels: Labels) -> str:
    """Return words such as " in row 3, column 'age'", or nothing for a scalar."""
    return f" in {place(index, labels)}" if index else ""


def _describe_non_number(value: Any, array: np.ndarray) -> str:
    """Name the cell at fault. One stray word makes text of a whole column, so numeric text is blamed last."""
    cells = np.asarray(value, object) if array.ndim and array.size and array.dtype.kind in "OUST" else np.empty(0)
    faults = np.vectorize(_severity, [int])(cells)
    if not faults.any():
        return f"is a {type(value).__name__} of dtype {array.dtype}"
    index = _first_true(faults)
    return f"holds {cells[index]!r}{_location_phrase(index, labels_of(value))}"


def _severity(cell: Any) -> int:
    """Return 0 for a number, 1 for what only converts to one, and 2 for anything else."""
    if isinstance(cell, Real | np.bool_):
        return 0
    try:
        float(cell)
    except (TypeError, ValueError):
        return 2
    return 1


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Any]:
    """Return the leaves of nested tuples, lists and dicts, and the structure that can `unflatten` them."""
    return optree.tree_flatten(tree, is_leaf)
