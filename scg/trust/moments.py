"""Running moments of many columns at once, and what they say of the error bars."""

import math

import numpy as np

from scg.repeater import Repeater, sums_of

ENOUGH_HITS = 25  # with which a normal interval holds, even for a rare event
_SMALL = 0.1  # Below this share of its parameter's largest, an element is not held to its own size.
_SURE = 5  # standard errors


class Moments:
    """Rows arrive in blocks. Sums are in float64 and about the first row, so an offset costs no digits.

    A column that never changes then has a spread of exactly 0.
    """

    origin: np.ndarray
    mean: np.ndarray
    squares: np.ndarray  # of the deviations from the mean, summed
    _fourths: np.ndarray

    def __init__(self) -> None:
        self.count = 0
        self._sums: np.ndarray | None = None

    def add(self, rows: np.ndarray) -> None:
        if not self.count:
            self.origin = rows[0].astype(float)
        self._add_sums(len(rows), sums_of(rows, self.origin))

    def draw(self, repeater: Repeater, count: int) -> None:
        """Adds at most so many of its rows."""
        if not self.count:
            self.origin, self.count, count = repeater.sums(1, np.zeros(repeater.width))[1][0], 1, count - 1
        self._add_sums(*repeater.sums(count, self.origin) if count else (0, np.zeros((4, repeater.width))))

    @np.errstate(over="ignore", under="ignore", invalid="ignore")
    def _add_sums(self, count: int, sums: np.ndarray) -> None:
        self.count += count
        self._sums = sums if self._sums is None else np.add(self._sums, sums, out=sums)
        first, second, third, fourth = self._sums
        offset = first / self.count
        self.mean, self.squares = self.origin + offset, np.maximum(second - offset * first, 0)
        self._fourths = fourth - offset * (4 * third - 3 * offset * (second + self.squares))

    @property
    def stderr(self) -> np.ndarray:
        return np.sqrt(self.squares / (self.count * max(self.count - 1, 1)))

    @np.errstate(over="ignore", under="ignore")
    def has_hits(self, least: float) -> np.ndarray:
        """Whether the variance rests on more than so many rows.

        That number is the count over the kurtosis: a third of all rows for a normal, k for an event that
        happened k times, and a handful, however many rows there are, if the variance is infinite.
        """
        return self.squares * self.squares > least * self._fourths

    @property
    def usual_hits(self) -> float:
        """Fewer than these would be unusual for this many rows, unless the tails are heavy."""
        return min(self.count / 12, 0.6 * math.sqrt(self.count), ENOUGH_HITS)

    def is_steady(self, dtype: np.dtype) -> np.ndarray:
        """Whether all rows are the same, to rounding."""
        return np.sqrt(self.squares / self.count) <= 4 * np.finfo(dtype).eps * np.abs(self.mean)


def yardsticks(values: list[np.ndarray], errors: list[np.ndarray]) -> list[np.ndarray]:
    """For each parameter's gradient, the sizes that a relative tolerance refers to. A zero has none of its own."""
    clear = [np.max(np.abs(x), initial=0, where=np.abs(x) > _SURE * error) for x, error in zip(values, errors)]
    overall = max(clear, default=0)
    return [np.maximum(np.abs(x), _SMALL * (largest or overall)) for x, largest in zip(values, clear)]
