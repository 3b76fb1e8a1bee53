"""Chooses which axis a kernel's vectors run along. Its results are then laid out to match.

So the lanes hold samples where arrays are small, and elements where samples are few.
"""

from collections.abc import Sequence

from scg.backends.native.kernels import merged_axes
from scg.backends.native.products import lane_use
from scg.ir.expr import Shape

_LOOP_CYCLES, _ACROSS_LANES_CYCLES = 2, 8  # per run of the innermost loop


def _rotated(axes: list[int], inner: int) -> list[int]:
    """Ending in `inner`. Neighbours stay neighbours, so they can still merge into one loop or one matrix axis."""
    cut = axes.index(inner) + 1
    return axes[cut:] + axes[:cut]


def best_order(
    shape: Shape, lanes: int, fixed: Sequence[Shape], reduced: Sequence[set[int]], cycles: float
) -> list[int]:
    """The axes, outermost first.

    `fixed` has the strides of the views whose layout is settled, `reduced` the axes of each reduction, and
    `cycles` is the arithmetic for one vector.
    """
    axes = sorted(range(len(shape)), key=lambda a: -sum(abs(s[a]) for s in fixed if all(s)))
    if len(axes) < 2:
        return axes

    def order(inner: int) -> list[int]:
        return _rotated(axes, inner)

    def cost(inner: int) -> tuple[float, int]:
        results = []
        for gone in reduced:
            strides, stride = [0] * len(shape), 1
            for a in reversed(order(inner)):
                if a not in gone:
                    strides[a], stride = stride, stride * shape[a]
            results.append(tuple(strides))
        run = merged_axes(order(inner), shape, [*fixed, *results])[-1][0]
        per_vector = cycles + sum(1 if s[inner] in (0, 1) else lanes for s in fixed)
        per_run = _LOOP_CYCLES + sum(_ACROSS_LANES_CYCLES for gone in reduced if inner in gone)
        return per_vector / lane_use(run, lanes) + per_run * lanes / run, -shape[inner]

    return order(min(reversed(axes), key=cost))


def default_order(shape: Shape) -> list[int]:
    """For a buffer that is laid out before its kernels: if the last axis is short, the longest runs fastest."""
    axes = list(range(len(shape)))
    if axes and shape[-1] < 16:
        return _rotated(axes, max(reversed(axes), key=shape.__getitem__))
    return axes
