"""Tests sequentially whether the gradient and the reference agree along one direction."""

import math

import numpy as np
from scipy import special

from scg.diagnostics.differences import CostFunction, Direction
from scg.diagnostics.verdict import FAILED, INCONCLUSIVE, PASSED, Finding
from scg.uncertainty.moments import Moments

FIRST_ANALYSIS = 32  # rounds
_FALSE_FAILURES, _FALSE_BOUNDS = 1e-3, 1e-3  # probabilities: per check, and per interim analysis
_MOST_ANALYSES = 20
_MARGIN = 10  # the factor within which two rough sizes count as alike
SHARP_BEND = "the cost bends too sharply"
_GRADIENT, _SLOPE, _DIFFERENCE, _TRUNCATIONS = 0, 1, 2, slice(3, 5)


class SequentialTest:
    """The evidence along one direction, as it accumulates round by round.

    Each round gives the gradient's slope and the reference's. The two may share noise, but rounds are independent.
    """

    def __init__(self, direction: Direction, floor: float) -> None:
        """Start with no evidence. A relative bias refers to the slope, or to `floor` if that is larger."""
        self.direction, self.floor, self._moments, self.rounding = direction, floor, Moments(), 0.0
        self.differences: np.ndarray | None = None  # the latest, at the present step
        self._rows: list[list[float]] = []
        self._cost_ulp = 0.0  # the costs' unit in the last place

    @property
    def rounds(self) -> int:
        return self._moments.count + len(self._rows)

    @property
    def moments(self) -> Moments:
        """The moments of the rounds: both slopes, their difference, and the two truncation-error estimates."""
        if self._rows:
            self._moments.add(np.array(self._rows))
            self._rows = []
        return self._moments

    @property
    def sees_jumps(self) -> bool:
        """Whether the steps often cross jumps. Only those make the truncation error nearly as noisy as the slope."""
        errors, reliable = self.moments.stderr, self.moments.is_reliable
        least = max(0.2 * errors[_SLOPE], self.rounding / math.sqrt(self.rounds))
        return bool(np.all((errors > least)[_TRUNCATIONS] & reliable[_TRUNCATIONS]))

    def along(self, gradient: dict[str, np.ndarray]) -> float:
        """Return a gradient's directional derivative."""
        return float(np.sum(gradient[self.direction.param.name] * self.direction.vector))

    def add(self, gradient: dict[str, np.ndarray], costs: CostFunction, centre: np.ndarray, exact: bool) -> None:
        """Add a round. If the step leaves the domain in it, start anew with a shorter step."""
        if self.differences is None or not exact:
            found = self.direction.differences(costs, centre)
            if found is None:
                return self.shorten()
            self.differences = found.mean(1)
            self.rounding = self.direction.rounding(centre, found[0].mean())
            self._cost_ulp = np.finfo(self.direction.origin.dtype).eps * np.abs(centre).mean()
        along = self.along(gradient)
        slope, *truncations = np.asarray(self.differences).tolist()
        self._rows.append([along, slope, along - slope, *truncations])

    def shorten(self) -> None:
        """Halve the step, and discard the evidence."""
        self.direction.step /= 2
        self.restart()

    def restart(self) -> None:
        """Discard the evidence, as it was gathered with another step."""
        self._moments, self._rows, self.differences = Moments(), [], None

    def judge(self, rare_event_bound: float, rtol: float, tests: int) -> Finding:
        """Return the verdict on the evidence so far, for one of `tests` simultaneous tests.

        `rare_event_bound` is what events that are too rare to have shown could add to the difference.
        """
        label, rounds = self.direction.label, self.moments.count
        if rounds < 2:
            note = "cut short" if self.direction.step else "no step stays within the domain"
            return Finding(label, INCONCLUSIVE, math.nan, math.nan, math.nan, math.inf, note)
        mean, error = self.moments.mean, float(self.moments.stderr[_DIFFERENCE])
        gap, scale = abs(mean[_DIFFERENCE]), self._scale
        own_rounding = 1e3 * np.finfo(self.direction.origin.dtype).eps * scale
        systematic = np.abs(mean[_TRUNCATIONS]).max() + self.rounding + own_rounding + rare_event_bound
        levels = [_FALSE_FAILURES / (2 * tests * _MOST_ANALYSES), _FALSE_BOUNDS]  # the first by Bonferroni's rule
        failure_quantile, bound_quantile = -special.stdtrit(rounds - 1, levels)
        bound = (gap + bound_quantile * error + systematic) / scale if scale else 0.0 if not gap + error else math.inf
        heavy_tailed = ~self.moments.is_reliable & ~self.moments.is_constant(self.direction.origin.dtype)
        if rounds < FIRST_ANALYSIS:
            verdict, note = INCONCLUSIVE, "cut short"
        elif heavy_tailed[_DIFFERENCE] and error > self.rounding + own_rounding:
            verdict, note, bound = INCONCLUSIVE, "heavy tails or a rare event", math.inf
        elif gap > failure_quantile * error + systematic:
            verdict, note = (INCONCLUSIVE, SHARP_BEND) if self._may_be_a_bend(gap) else (FAILED, "")
        elif bound <= rtol and gap <= bound_quantile * error + systematic:
            verdict, note = PASSED, ""
        else:
            causes = {
                "too few samples": bound_quantile * error + rare_event_bound,
                "rounding hides the slope": self.rounding,
                SHARP_BEND: self._significant_truncation,
            }
            verdict, note = INCONCLUSIVE, max(causes, key=causes.__getitem__)
            note += "; if the slope is zero, give `atol`" * bool(scale < failure_quantile * error)
        return Finding(label, verdict, float(mean[_GRADIENT]), float(mean[_SLOPE]), error, float(bound), note)

    def bends(self, tolerance: float) -> bool:
        """Return whether the step has proved too long for this relative tolerance."""
        return self._significant_truncation > tolerance * self._scale / 2 + 4 * self.rounding

    def has_converged(self, rare_event_bound: float, tolerance: float) -> bool:
        """Return whether the noise is so far below this relative tolerance that more rounds would change nothing."""
        return self.moments.stderr[_DIFFERENCE:].max() + rare_event_bound <= tolerance * self._scale / 20

    def _may_be_a_bend(self, gap: float) -> bool:
        """Return whether a long step may explain the gap. The truncation estimate holds only for a short one."""
        step, finest = self.direction.step, self.direction.finest_step
        slope = abs(self.moments.mean[_SLOPE]) - 3 * self.moments.stderr[_SLOPE]
        truncation = self._significant_truncation
        changes = max(slope, truncation) * step > _MARGIN * self._cost_ulp
        if changes and _MARGIN * truncation > slope:  # It looks like a jump, which may be as narrow as the finest step.
            truncation *= step / finest
        # A long step can also alias a wave, of which the gradient claims as much change over the finest step.
        return gap < _MARGIN * truncation or (changes and 0 < slope * step < _MARGIN * gap * finest)

    @property
    def _scale(self) -> float:
        """The size that a relative bias refers to."""
        return max(abs(self.moments.mean[_SLOPE]), self.floor)

    @property
    def _significant_truncation(self) -> float:
        """The larger truncation-error estimate, less three of its standard errors."""
        return (np.abs(self.moments.mean) - 3 * self.moments.stderr)[_TRUNCATIONS].max()
