"""Turns what users hold (numbers, lists, any array, pandas objects) into clean NumPy arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
import optree

from scg.errors import GraphError


def as_array(value: Any, what: str) -> np.ndarray:
    """A boolean, int64, float32 or float64 array. It may share memory with `value`."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise GraphError(f"{what} has masked entries. Pass `.filled(0)`, and the mask as another input.")
    try:
        array = np.asarray(value)
        if array.dtype == object and not any(item is None or isinstance(item, str) for item in array.flat):
            array = np.array(array.tolist())  # a data frame with columns of several types
    except GraphError:
        raise
    except (TypeError, ValueError) as error:
        raise GraphError(f"{what} is not an array of numbers: {error}") from error
    kind = array.dtype.kind
    if kind == "f":
        return array.astype(np.float32 if array.dtype.itemsize <= 4 else np.float64, copy=False)
    if kind == "u" and array.max(initial=0) > np.iinfo(np.int64).max:
        raise GraphError(f"{what} holds an integer that does not fit in int64.")
    if kind in "iub":
        return array if kind == "b" else array.astype(np.int64, copy=False)
    raise GraphError(f"{what} must hold real numbers, but is a {type(value).__name__} of dtype {array.dtype}.")


def conform(value: Any, shape: tuple[int, ...], dtype: np.dtype, what: str) -> np.ndarray:
    """`value` as an aligned C-ordered array of this shape and dtype, if that loses no more than rounding."""
    widens = type(value) is np.ndarray and value.dtype.kind in "iub" and dtype.kind == "f"  # with no int64 between
    array = value if widens else as_array(value, what)
    if array.shape != shape:
        raise GraphError(f"{what} must have shape {shape}, but has shape {array.shape}.")
    with np.errstate(all="ignore"):
        result = np.require(array, dtype, ["C", "A", "E"])
    if dtype.kind != "f" and array.dtype != dtype and not np.array_equal(result, array):
        raise GraphError(f"{what} was declared as {dtype}, and these values are not. Declare it with floats.")
    return result


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Any]:
    """The leaves of nested tuples, lists and dicts, and the structure that can `unflatten` them."""
    return optree.tree_flatten(tree, is_leaf)
