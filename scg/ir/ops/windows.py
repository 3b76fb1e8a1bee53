"""Sliding windows along one axis, and their transpose."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from scg.ir.expr import Expr, Primitive, Type
from scg.ir.ops.shapes import Rearrangement, with_size
from scg.ir.smoothness import (
    SMOOTH,
)


class WindowsAttr(NamedTuple):
    axis: int  # counted from the end
    size: int  # of one window


class _Windows(Rearrangement):
    """`sliding_window_view`: the axis counts the windows, and a new last axis runs within each."""

    ignores_leading_axes = True
    attr_type = WindowsAttr
    folds = False  # folded, it would be stored in full

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        (x,), (axis, size) = args, attr
        return (*with_size(x.shape, axis, x.shape[axis] - size + 1), size), x.dtype

    def evaluate(self, e: Expr, *values: Any) -> Any:
        return sliding_window_view(values[0], e.attr.size, e.attr.axis)

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        return OVERLAP_ADD.make(g, attr=e.attr)

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        return _other_axes(e.args[0].ndim, e.attr.axis)


class _OverlapAdd(Primitive):
    """The transpose of `WINDOWS`: adds each window into zeros, at the place that it came from."""

    ignores_leading_axes = True
    smoothness = SMOOTH
    attr_type = WindowsAttr
    linear = True

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        (axis, size), shape = attr, args[0].shape[:-1]
        return with_size(shape, axis, shape[axis] + size - 1), args[0].dtype

    def evaluate(self, e: Expr, *values: Any) -> Any:
        axis, size = e.attr
        result = np.zeros(e.shape, e.dtype)
        windows = sliding_window_view(result, size, axis, writeable=True)
        for k in range(size):
            windows[..., k] += values[0][..., k]
        return result

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        return WINDOWS.make(g, attr=e.attr)

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        return _other_axes(e.ndim, e.attr.axis)


def _other_axes(ndim: int, axis: int) -> dict[int, int]:
    return {a: a for a in range(ndim) if a - ndim != axis}


WINDOWS, OVERLAP_ADD = _Windows("windows", "sliding_window_view"), _OverlapAdd("overlap_add", "sliding_window_view")
