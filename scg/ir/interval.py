"""Ranges of real numbers, with open and closed ends."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# An end is a value and an infinitesimal offset: (0, 1) is just above zero, and (1, -1) just below one.
# Ends compare as tuples.
End = tuple[float, int]
_ZERO: End = (0.0, 0)


def _sign(x: float) -> int:
    return (x > 0) - (x < 0)


def _times(a: End, b: End) -> End:
    if _ZERO in (a, b):
        return _ZERO
    if a[0] == 0 or b[0] == 0:
        return 0.0, (_sign(a[0]) or a[1]) * (_sign(b[0]) or b[1])
    return a[0] * b[0], _sign(_sign(a[0]) * b[1] + _sign(b[0]) * a[1])


class Interval(NamedTuple):
    """A range of real numbers. Its arithmetic gives a range that holds every possible result."""

    low: End
    high: End

    @classmethod
    def closed(cls, low: float, high: float) -> "Interval":
        return cls((low, int(low == -math.inf)), (high, -int(high == math.inf)))

    @classmethod
    def open(cls, low: float, high: float) -> "Interval":
        return cls((low, 1), (high, -1))

    @classmethod
    def of(cls, values: np.ndarray) -> "Interval":
        """Return the smallest range that holds the values, or all reals if there are none or some are not finite."""
        finite = values.size and np.isfinite(values).all()
        return cls.closed(float(values.min()), float(values.max())) if finite else REAL

    def __str__(self) -> str:
        return f"{'[('[self.low[1] != 0]}{self.low[0]:g}, {self.high[0]:g}{'])'[self.high[1] != 0]}"

    @property
    def excludes_zero(self) -> bool:
        return self.low > _ZERO or self.high < _ZERO

    @property
    def interior(self) -> "Interval":
        return Interval.open(self.low[0], self.high[0])

    def contains(self, x: Any) -> Any:
        """Test each element of an array or an expression. NaN is in no interval."""
        (low, low_open), (high, high_open) = self
        return (x > low if low_open else x >= low) & (x < high if high_open else x <= high)

    def within(self, other: "Interval") -> bool:
        return other.low <= self.low and self.high <= other.high

    def holds(self, other: "Interval") -> bool:
        return other.within(self)

    def hull(self, other: "Interval") -> "Interval":
        """Return the smallest range that holds both."""
        return Interval(min(self.low, other.low), max(self.high, other.high))

    def meet(self, other: "Interval") -> "Interval":
        """Return the intersection, or `other` if that is empty."""
        low, high = max(self.low, other.low), min(self.high, other.high)
        return Interval(low, high) if low <= high else other

    def plus(self, other: "Interval") -> "Interval":
        low, high = ((a[0] + b[0], _sign(a[1] + b[1])) for a, b in zip(self, other))
        return _tidy(low, high)

    def negated(self) -> "Interval":
        return Interval((-self.high[0], -self.high[1]), (-self.low[0], -self.low[1]))

    def times(self, other: "Interval") -> "Interval":
        corners = [_times(a, b) for a in self for b in other]
        return _tidy(min(corners), max(corners))

    def inverse(self) -> "Interval":
        """Return the range of 1 / x."""
        if self.high < _ZERO:
            return self.negated().inverse().negated()
        if not self.excludes_zero:
            return REAL
        high, low = ((1 / value if value else math.inf, -nudge) for value, nudge in self)
        return _tidy(low, high)

    def magnitude(self) -> "Interval":
        """Return the range of |x|."""
        mirror = self.negated()
        return Interval(max(self.low, mirror.low, _ZERO), max(self.high, mirror.high))

    def squared(self) -> "Interval":
        return self.magnitude().times(self.magnitude())

    def through(self, increasing: Callable[[float], Any]) -> "Interval":
        """Return the image under a strictly increasing function."""
        with np.errstate(all="ignore"):
            low, high = ((float(increasing(value)), nudge) for value, nudge in self)
        return _tidy(low, high)


def _tidy(low: End, high: End) -> Interval:
    """Return the range between two ends. An end that overflowed or is NaN becomes unbounded."""
    return Interval(low if math.isfinite(low[0]) else REAL.low, high if math.isfinite(high[0]) else REAL.high)


REAL = Interval.open(-math.inf, math.inf)
POSITIVE = Interval.open(0.0, math.inf)
NONNEGATIVE = Interval.closed(0.0, math.inf)
UNIT = Interval.closed(0.0, 1.0)
