"""The evidence along one direction, as it accumulates round by round."""

import math

import numpy as np
from scipy import special

from scg.diagnostics.differences import CostFunction, Direction
from scg.diagnostics.verdict import FAILED, INCONCLUSIVE, PASSED, Finding
from scg.uncertainty.moments import Moments

FIRST_ANALYSIS = 32  # rounds
_FALSE_FAILURES, _FALSE_BOUNDS = 1e-3, 1e-3  # the chance per check, and per look
_MOST_ANALYSES = 20
_MARGIN = 10  # the factor within which two rough sizes count as alike
SHARP_BEND = "the cost bends too sharply"
_GRADIENT, _SLOPE, _DIFFERENCE, _TRUNCATIONS = 0, 1, 2, slice(3, 5)


class SequentialTest:
    """Each round gives the gradient's slope and the reference's. They may share noise, but rounds do not."""

    def __init__(self, direction: Direction, floor: float) -> None:
        """A relative bias refers to the slope, or to `floor` if that is larger."""
        self.direction, self.floor, self._moments, self.rounding = direction, floor, Moments(), 0.0
        self.differences: np.ndarray | None = None  # the latest, at the present step
        self._rows: list[list[float]] = []
        self._cost_ulp = 0.0  # of the costs

    @property
    def rounds(self) -> int:
        return self._moments.count + len(self._rows)

    @property
    def moments(self) -> Moments:
        if self._rows:
            self._moments.add(np.array(self._rows))
            self._rows = []
        return self._moments

    @property
    def sees_jumps(self) -> bool:
        """Whether the steps cross jumps often. Only those make a misfit nearly as noisy as the slope."""
        errors, reliable = self.moments.stderr, self.moments.is_reliable
        least = max(0.2 * errors[_SLOPE], self.rounding / math.sqrt(self.rounds))
        return bool(np.all((errors > least)[_TRUNCATIONS] & reliable[_TRUNCATIONS]))

    def along(self, gradient: dict[str, np.ndarray]) -> float:
        return float(np.sum(gradient[self.direction.param.name] * self.direction.vector))

    def add(self, gradient: dict[str, np.ndarray], costs: CostFunction, centre: np.ndarray, exact: bool) -> None:
        """A round. If the step leaves the domain in it, all starts anew with a shorter one."""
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
        self.direction.step /= 2
        self.restart()

    def restart(self) -> None:
        self._moments, self._rows, self.differences = Moments(), [], None

    def judge(self, rare_event_bound: float, rtol: float, tests: int) -> Finding:
        """`unseen` is what events that are too rare to have shown could add to the difference."""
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
        """Whether the step is too long for this relative tolerance, which the first few samples could not show."""
        return self._significant_truncation > tolerance * self._scale / 2 + 4 * self.rounding

    def has_converged(self, rare_event_bound: float, tolerance: float) -> bool:
        """Whether the noise is so far below this relative tolerance that more rounds would change nothing."""
        return self.moments.stderr[_DIFFERENCE:].max() + rare_event_bound <= tolerance * self._scale / 20

    def _may_be_a_bend(self, gap: float) -> bool:
        """Whether the gap may come from the step: a misfit bounds the slope's error only over a short one."""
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
        return max(abs(self.moments.mean[_SLOPE]), self.floor)

    @property
    def _significant_truncation(self) -> float:
        return (np.abs(self.moments.mean) - 3 * self.moments.stderr)[_TRUNCATIONS].max()
