"""The evidence along one direction, as it accumulates round by round."""

import math

import numpy as np
from scipy import special

from scg.trust.differences import Direction
from scg.trust.moments import Moments
from scg.trust.verdict import FAILED, INCONCLUSIVE, PASSED, Finding

FIRST_LOOK = 32  # rounds
_FALSE_ALARMS, _FALSE_BOUNDS = 1e-3, 1e-3  # the chance per check, and per look
_MOST_LOOKS = 20
_GRADIENT, _SLOPE, _DIFFERENCE, _MISFITS = 0, 1, 2, slice(3, 5)


class Trial:
    """Each round gives the gradient's slope and the reference's. They may share noise, but rounds do not."""

    def __init__(self, direction: Direction, floor: float) -> None:
        """A relative bias refers to the slope, or to `floor` if that is larger."""
        self.direction, self.floor = direction, floor
        self.moments, self._rows, self.rounding = Moments(), [], 0.0

    @property
    def rounds(self) -> int:
        return self.moments.count + len(self._rows)

    def add(self, gradient: np.ndarray, differences: np.ndarray, rounding: float) -> None:
        along = float(np.sum(gradient * self.direction.vector))
        slope, *misfits = differences.tolist()
        self._rows.append([along, slope, along - slope, *misfits])
        self.rounding = rounding

    def shorten(self) -> None:
        self.direction.step /= 2
        self.moments, self._rows = Moments(), []

    def judge(self, unseen: float, rtol: float, trials: int) -> Finding:
        """`unseen` is what events that are too rare to have shown could add to the difference."""
        if self._rows:
            self.moments.add(np.array(self._rows))
            self._rows = []
        label, rounds = self.direction.label, self.moments.count
        if rounds < 2:
            note = "out of time" if self.direction.step else "no step stays within the domain"
            return Finding(label, INCONCLUSIVE, math.nan, math.nan, math.nan, math.inf, note)
        mean, error = self.moments.mean, float(self.moments.stderr[_DIFFERENCE])
        gap, scale = abs(mean[_DIFFERENCE]), self._scale
        own_rounding = 1e3 * np.finfo(self.direction.origin.dtype).eps * scale
        systematic = np.abs(mean[_MISFITS]).max() + self.rounding + own_rounding + unseen
        alarm, sure = -special.stdtrit(rounds - 1, [_FALSE_ALARMS / (2 * trials * _MOST_LOOKS), _FALSE_BOUNDS])
        bound = (gap + sure * error + systematic) / scale if scale else 0.0 if not gap + error else math.inf
        few_hits = ~self.moments.has_hits(self.moments.usual_hits) & ~self.moments.is_steady(
            self.direction.origin.dtype
        )
        if rounds < FIRST_LOOK:
            verdict, note = INCONCLUSIVE, "out of time"
        elif few_hits[_DIFFERENCE] and error > self.rounding + own_rounding:
            verdict, note, bound = INCONCLUSIVE, "heavy tails or a rare event", math.inf
        elif gap > alarm * error + systematic:
            verdict, note = FAILED, ""
        elif bound <= rtol and gap <= sure * error + systematic:
            verdict, note = PASSED, ""
        else:
            causes = {"too noisy": sure * error, "rounding hides the slope": self.rounding, "a rare event": unseen}
            causes["the cost bends too sharply"] = self._clear_misfit
            verdict, note = INCONCLUSIVE, max(causes, key=causes.__getitem__)
        return Finding(label, verdict, float(mean[_GRADIENT]), float(mean[_SLOPE]), error, float(bound), note)

    def bends(self, tolerance: float) -> bool:
        """Whether the step is too long for this relative tolerance, which the first few samples could not show."""
        return self._clear_misfit > tolerance * self._scale / 2 + 4 * self.rounding

    @property
    def _scale(self) -> float:
        return max(abs(self.moments.mean[_SLOPE]), self.floor)

    @property
    def _clear_misfit(self) -> float:
        return (np.abs(self.moments.mean) - 3 * self.moments.stderr)[_MISFITS].max()
