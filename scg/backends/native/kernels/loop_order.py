"""Chooses a kernel's loop order and vector width. The innermost loop's axis is the vector axis."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from scg.backends.native.codegen.llvm import VECTOR_BYTES, Target
from scg.backends.native.codegen.memory import View
from scg.backends.native.codegen.vectors import SHUFFLED_STRIDE
from scg.ir.expr import FLOAT64, Shape

_LOOP_CYCLES, _ACROSS_LANES_CYCLES = 3, 6  # per run of the innermost loop


def narrowest_float(dtypes: Iterable[np.dtype]) -> np.dtype:
    """Return the smallest float dtype among these, which sets a kernel's lanes. With none, return float64."""
    return min((dtype for dtype in dtypes if dtype.kind == "f"), key=lambda dtype: dtype.itemsize, default=FLOAT64)


def vector_width(run: int, dtype: np.dtype, target: Target) -> int:
    """Return the lanes for an innermost loop over `run` elements.

    Several registers at a time hide latency, unless the last vector would then waste too much.
    """
    lanes, register = VECTOR_BYTES // dtype.itemsize, target.lanes(dtype)
    while lanes > register and (
        lanes > run or math.ceil(run / lanes) * lanes > 1.15 * math.ceil(run / register) * register
    ):
        lanes //= 2
    return min(lanes, 1 << (run - 1).bit_length())


def access_cycles(stride: int, lanes: int) -> float:
    """Return the cost of loading or storing a vector with this stride."""
    return 0.7 if stride in (0, 1) else stride + 1 if 0 < stride <= SHUFFLED_STRIDE else lanes


def merged_axes(order: Sequence[int], shape: Shape, strides: Iterable[Shape]) -> list[tuple[int, int]]:
    """Return the loops, as (size, axis), for axes in this order.

    Neighbours that are contiguous in all of the views' `strides` merge into one loop, which takes the inner one's axis.
    """
    strides, loops = set(strides), []  # type: ignore[var-annotated]
    for axis in order:
        if loops and all(s[loops[-1][1]] == s[axis] * shape[axis] for s in strides):
            loops[-1] = (loops[-1][0] * shape[axis], axis)
        else:
            loops.append((shape[axis], axis))
    return loops


def _rotated(axes: list[int], inner: int) -> list[int]:
    """Rotate the axes so that they end in `inner`.

    Neighbours stay neighbours, so they can still merge into one loop or one matrix axis.
    """
    end = axes.index(inner) + 1
    return axes[end:] + axes[:end]


def best_loop_order(
    shape: Shape, lanes: int, fixed: Sequence[Shape], reduced: Sequence[set[int]], cycles: Callable[[int], float]
) -> tuple[float, list[int]]:
    """Return the cycles for an element in the cheapest loop order, and that order, outermost first.

    `fixed` has the strides of the views whose layout is settled, and `reduced` the axes of each reduction.
    `cycles(axis)` is the cost of one register's worth of work with that vector axis.
    """
    axes = sorted(range(len(shape)), key=lambda a: -sum(abs(s[a]) for s in fixed if all(s)))
    if len(axes) < 2:
        return 0, axes

    def cost(inner: int) -> tuple[float, int]:
        order, results = _rotated(axes, inner), []
        for gone in reduced:
            strides, stride = [0] * len(shape), 1
            for a in reversed(order):
                if a not in gone:
                    strides[a], stride = stride, stride * shape[a]
            results.append(tuple(strides))
        run = merged_axes(order, shape, [*fixed, *results])[-1][0]
        per_run = _LOOP_CYCLES + sum(_ACROSS_LANES_CYCLES for gone in reduced if inner in gone)
        return (cycles(inner) * math.ceil(run / lanes) + per_run) / run, -shape[inner]

    inner = min(reversed(axes), key=cost)
    return cost(inner)[0], _rotated(axes, inner)


def copy_loop_order(source: View, target: View, lanes: int) -> tuple[float, list[int]]:
    """Return `best_loop_order` for a copy between views that have no axis of size one."""

    def cycles(inner: int) -> float:
        return access_cycles(source.strides[inner], lanes) + 1.5 * access_cycles(target.strides[inner], lanes)

    return best_loop_order(source.shape, lanes, [source.strides, target.strides], [], cycles)


def order_for_reshape(view: View, shape: Shape, lanes: int) -> list[int]:
    """Return the memory order of the cheapest copy of the view that can then be reshaped to `shape`."""

    def cycles(order: list[int]) -> float:
        copy = View.dense(view.buffer, view.dtype, view.shape, order)
        return copy_loop_order(view.squeezed(), copy.squeezed(), lanes)[0] if copy.reshaped(shape) else math.inf

    axes = list(range(len(view.shape)))
    return min((_rotated(axes, inner) for inner in reversed(axes)), key=cycles)


def default_order(shape: Shape) -> list[int]:
    """Return a memory order for a buffer that is laid out before its kernels are built.

    It is C order, unless the last axis is short. Then the longest axis is innermost.
    """
    axes = list(range(len(shape)))
    if axes and shape[-1] < 16:
        return _rotated(axes, max(reversed(axes), key=shape.__getitem__))
    return axes
