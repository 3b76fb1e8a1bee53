"""Counts the samples that land on the slope of a function that may be a step in all but name."""

import numpy as np

from scg.compiler.analysis.far_field import is_ramp
from scg.ir.expr import Expr
from scg.ir.ops import elementwise as ew

_MOST_ELEMENTS = 64  # of a function whose elements are judged one by one
_SLOPED = 1e-3, 3.0  # the sizes of an argument that lie on the slope; the winner of a cold softmax has less
_WIDE = 50  # the standard deviation from which an argument mostly steps over those
_FAR_OUT = 1e18  # for the limit, as x / (1 + |x|) is NaN at infinity; its square fits float32
_WITHIN_REACH = 6  # the most standard deviations from an argument's mean to the slope
_PLATEAU, _ON_A_PLATEAU = 0.05, 3  # a plateau's fraction of the range of values, and how many samples it must hold


class SlopeCounter:
    """Counts, for each element of a function, the samples that land on its slope.

    The first block of samples decides which elements are steep, and where their slopes lie.

    Attributes:
        on_slope: The count for each element.
        steep: Whether most samples step over each element's slope.
        varies: Whether each element differs between samples at all.
    """

    steep: np.ndarray
    varies: np.ndarray

    def __init__(self, function: Expr, first: np.ndarray) -> None:
        self.function, self.on_slope = function, self._on_slope(first).sum(0)

    def add(self, rows: np.ndarray) -> None:
        self.on_slope += self._on_slope(rows).sum(0)

    def has_fewer_than(self, least: float) -> bool:
        """Return whether a steep element's count is below `least`.

        A large array is judged as a whole, and only if most of its varying elements are steep.
        """
        if self.steep.size <= _MOST_ELEMENTS:
            return bool((self.on_slope[self.steep] < least).any())
        return bool(2 * self.steep.sum() > self.varies.sum() and self.on_slope[self.steep].sum() < least)

    def _on_slope(self, rows: np.ndarray) -> np.ndarray:
        """Return which entries of a block of samples lie on the slope."""
        raise NotImplementedError


class ArgumentSlopeCounter(SlopeCounter):
    """Counts by the argument, for a function that changes near 0 on a scale of 1.

    An argument of exactly 0 is left out, as a loop's `until` may have set it.
    """

    def __init__(self, function: Expr, first: np.ndarray) -> None:
        self._first, self._counted = first, np.isfinite(first) & (first != 0)
        count, x = np.maximum(self._counted.sum(0), 1), np.where(self._counted, first, 0)
        with np.errstate(over="ignore", invalid="ignore"):
            mean = x.sum(0, dtype=float) / count
            deviation = np.sqrt(np.square(x - mean).sum(0, where=self._counted) / count)
        self.varies = deviation > 0
        self.steep = (deviation > _WIDE) & (np.abs(mean) < _WITHIN_REACH * deviation)
        super().__init__(function, first)

    @property
    def is_mostly_saturated(self) -> bool:
        """Whether some element varies, but was saturated in most of the first samples."""
        saturated = (self.is_saturated(self._first) & self._counted).sum(0)
        return bool((self.varies & (2 * saturated > self._counted.sum(0))).any())

    @np.errstate(all="ignore")
    def is_saturated(self, x: np.ndarray) -> np.ndarray:
        """Return at which arguments the function rounds to its limit. For a ramp, a sigmoid stands for its slope."""
        e = self.function
        op, x = ew.sigmoid if is_ramp(e.op) else e.op, x.astype(e.dtype)
        return op.evaluate(e, x) == op.evaluate(e, np.copysign(_FAR_OUT, x).astype(e.dtype))

    def _on_slope(self, rows: np.ndarray) -> np.ndarray:
        sizes = np.abs(rows)
        return (sizes > _SLOPED[0]) & (sizes < _SLOPED[1])


class ValueSlopeCounter(SlopeCounter):
    """Counts by the value, for any continuous function of continuous noise.

    If its values lie on two plateaus, a slope must join them.
    """

    @np.errstate(all="ignore")
    def __init__(self, function: Expr, first: np.ndarray) -> None:
        low, high = first.min(0), first.max(0)
        margin = _PLATEAU * (high - low)
        self._slope = low + margin, high - margin
        # Two levels that differ by rounding alone are one.
        self.varies = margin > np.sqrt(np.finfo(first.dtype).eps) * np.maximum(-low, high)
        fewer = np.minimum((first <= self._slope[0]).sum(0), (first >= self._slope[1]).sum(0))
        super().__init__(function, first)
        self.steep = self.varies & (fewer >= np.maximum(_ON_A_PLATEAU, 2 * self.on_slope))

    def _on_slope(self, rows: np.ndarray) -> np.ndarray:
        return (rows > self._slope[0]) & (rows < self._slope[1])
