"""Keeps running moments of many columns at once, and tells how far their variances can be trusted."""

import math
from collections.abc import Callable

import numpy as np

from scg.compiler.transforms.replications import Sums, pooled
from scg.runtime.replicator import Replicator, sums_of

ENOUGH_EFFECTIVE_SIZE = 25  # from here on, a normal confidence interval holds even for a rare event
_SMALL = 0.1  # the least tolerance scale of an element, as a fraction of its parameter's largest
_SIGNIFICANT = 5  # standard errors
_STRIP = 8192  # columns


class Moments:
    """The mean and central moments of each column, over rows that arrive in blocks."""

    _sums: Sums

    def __init__(self) -> None:
        self.count = 0

    def add(self, rows: np.ndarray) -> None:
        self._add_sums(len(rows), sums_of(rows))

    def draw(self, replicator: Replicator, count: int) -> None:
        """Run up to `count` replications, and add their rows."""
        self._add_sums(*replicator.sums(count))

    @np.errstate(over="ignore", under="ignore", invalid="ignore")
    def _add_sums(self, count: int, sums: Sums) -> None:
        if self.count:
            sums = pooled(np.array([[self.count], [count]]), Sums(*map(np.array, zip(self._sums, sums))))
        self.count, self._sums = self.count + count, sums

    @property
    def mean(self) -> np.ndarray:
        return self._sums.centre

    @property
    def squares(self) -> np.ndarray:
        """The sum of the squared deviations from the mean."""
        return self._sums.second

    @property
    def stderr(self) -> np.ndarray:
        variance = self.squares / (self.count * max(self.count - 1, 1))
        return np.sqrt(variance, out=variance)

    @np.errstate(over="ignore", under="ignore")
    def effective_size_exceeds(self, least: float) -> np.ndarray:
        """Return whether the effective sample size of each variance, n / kurtosis, exceeds `least`.

        That size is a third of all rows for a normal, and k for an event that happened k times. If the variance is
        infinite it stays a handful, however many rows there are.
        """
        return _in_strips(lambda second, fourth: second * second > least * fourth, self.squares, self._sums.fourth)

    @property
    def is_reliable(self) -> np.ndarray:
        """Whether each variance has the effective sample size that light tails would give it."""
        return self.effective_size_exceeds(min_effective_size(self.count))

    def is_constant(self, dtype: np.dtype) -> np.ndarray:
        """Return whether each column is the same in all rows, to the rounding of `dtype`."""
        rounding = 4 * float(np.finfo(dtype).eps) * math.sqrt(self.count)
        return _in_strips(lambda squares, mean: np.sqrt(squares) <= rounding * np.abs(mean), self.squares, self.mean)


def min_effective_size(count: int) -> float:
    """Return the effective sample size below which `count` rows suggest heavy tails or a rare event."""
    return min(count / 12, 0.6 * math.sqrt(count), ENOUGH_EFFECTIVE_SIZE)


def _in_strips(test: Callable[..., np.ndarray], *columns: np.ndarray) -> np.ndarray:
    """Apply an elementwise test to a few thousand columns at a time.

    Large temporaries would each take fresh pages from the system, which costs more than the arithmetic.
    """
    return np.concatenate([test(*(x[k : k + _STRIP] for x in columns)) for k in range(0, len(columns[0]), _STRIP)])


def tolerance_scales(values: list[np.ndarray], errors: list[np.ndarray]) -> list[np.ndarray]:
    """Return, for each parameter's gradient, the size in each element that a relative tolerance refers to.

    It is the element's own size, but at least a fraction of the parameter's largest significant element, since no
    relative tolerance could be met at zero. A parameter that is all noise takes the largest of all parameters.
    """
    clear = [np.max(np.abs(x), initial=0, where=np.abs(x) > _SIGNIFICANT * error) for x, error in zip(values, errors)]
    overall = max(clear, default=0)
    return [np.maximum(np.abs(x), _SMALL * (largest or overall)) for x, largest in zip(values, clear)]
