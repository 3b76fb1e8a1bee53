"""Running moments of many columns at once, and what they say of the error bars."""

import math

import numpy as np

ENOUGH_HITS = 25  # with which a normal interval holds, even for a rare event
_SMALL = 0.1  # Below this share of its parameter's largest, an element is not held to its own size.
_SURE = 5  # standard errors


class Moments:
    """Rows arrive in blocks. All sums are in float64 and about the mean, so an offset costs no digits."""

    squares: np.ndarray  # of the deviations from the mean, summed
    _offset: np.ndarray  # of the mean from the first row
    _fourths: np.ndarray

    def __init__(self) -> None:
        self.count = 0

    @np.errstate(over="ignore", under="ignore")
    def add(self, rows: np.ndarray) -> None:
        if not self.count:
            self._origin = rows[0].astype(float)  # A column that never changes then has a spread of exactly 0.
        deviations, before = rows - self._origin, self.count
        self.count += len(rows)
        total = np.add.reduce(deviations)
        offset = (total + before * self._offset if before else total) / self.count
        deviations -= offset
        deviations *= deviations
        squares = np.add.reduce(deviations)
        deviations *= deviations
        fourths = np.add.reduce(deviations)
        if before:  # The fourth powers stay about the mean when they were added, which is near enough for `hits`.
            squares += self.squares + before * np.square(self._offset - offset)
            fourths += self._fourths
        self._offset, self.squares, self._fourths = offset, squares, fourths

    @property
    def mean(self) -> np.ndarray:
        return self._origin + self._offset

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
