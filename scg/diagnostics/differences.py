"""Finds the slope of the expected cost along one direction, by finite differences that estimate their own error."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from scg.errors import NumericalError
from scg.graph.declarations import Param

# Gives each sample's cost with some parameters moved, under common random numbers.
CostFunction = Callable[[dict[str, np.ndarray]], np.ndarray]


class Stencil(NamedTuple):
    """A five-point finite-difference rule. `offsets` are in steps, and `weights` has three rows.

    The first row gives the slope. The others give truncation-error estimates, which vanish for a parabola: the
    difference between the slopes at two step sizes, and a fourth difference, which sees a kink at the centre.
    """

    offsets: tuple[int, ...]
    weights: np.ndarray


_FOURTH = np.array([1, -4, 6, -4, 1]) / 4
_CENTRAL = Stencil(
    (-2, -1, 0, 1, 2), np.array([[1 / 12, -2 / 3, 0, 2 / 3, -1 / 12], [0.25, -0.5, 0, 0.5, -0.25], _FOURTH])
)
_FORWARD = Stencil((0, 1, 2, 3, 4), np.array([[-7 / 4, 8 / 3, -1, 0, 1 / 12], [-0.75, 2, -1.5, 0, 0.25], _FOURTH]))
_BACKWARD = Stencil((0, -1, -2, -3, -4), -_FORWARD.weights)
_STEP_GROWTH = 4
_CEILING = 1e6  # the longest step, relative to the parameter, while noise or rounding hides the slope
_FINEST = 2  # units in the last place


@dataclasses.dataclass
class Direction:
    """A line through one parameter's value, and the finite-difference step to take along it.

    Attributes:
        origin: The parameter's value.
        vector: The direction, scaled so that its largest element is ±1.
        resolution: How far rounding moves the cost, which exceeds what its size suggests if large terms cancel.
        step: The step's length. It is NaN until one is chosen, and 0 if none stays within the domain.
        is_refined: Whether `refine` has run.
    """

    label: str
    param: Param
    origin: np.ndarray
    vector: np.ndarray
    resolution: float = 0.0
    stencil: Stencil = _CENTRAL
    step: float = math.nan
    is_refined: bool = False

    @property
    def size(self) -> float:
        """The largest magnitude among the parameter's elements that move."""
        return float(np.max(np.abs(self.origin), where=self.vector != 0, initial=0))

    @property
    def finest_step(self) -> float:
        """The shortest step that the parameter's dtype can take."""
        return _FINEST * float(np.spacing(self.origin.dtype.type(self.size or self._eps)))

    def differences(self, costs: CostFunction, centre: np.ndarray) -> np.ndarray | None:
        """Return three rows with a column for each sample: the slope and the two truncation-error estimates.

        `centre` holds the costs at the origin. The result is None if the step leaves the domain.
        """
        values = []
        for offset in self.stencil.offsets:
            point = (self.origin + offset * self.step * self.vector).astype(self.origin.dtype)
            if offset and self.param.constraint.fault(point):
                return None
            try:
                values.append(costs({self.param.name: point}) if offset else centre)
            except NumericalError:
                return None
        if not np.isfinite(values).all():
            return None
        return np.einsum("ij,jk->ik", self.stencil.weights / self.step, values - centre)

    def rounding(self, centre: np.ndarray, slope: float) -> float:
        """Return a bound on what rounding the costs and the moved parameter adds to the slope."""
        rounded = self._eps * (np.abs(centre).mean() + abs(slope) * self.size)
        return float(2 * max(rounded, self.resolution) * np.abs(self.stencil.weights[0]).sum() / self.step)

    def choose_step(self, costs: CostFunction, centre: np.ndarray, exact: bool) -> None:
        """Choose the longest step over which the cost is nearly a parabola, as jumps and rounding favour a long one.

        The search starts from a step that suits most costs, and anew from the finest if that is already too long.
        `exact` says that the costs are enumerated, and so have no sampling noise.
        """
        if not self._grow_step(costs, centre, exact, self._usual_step, math.inf) or self.stencil is not _CENTRAL:
            self.refine(costs, centre, exact)

    def refine(self, costs: CostFunction, centre: np.ndarray, exact: bool) -> bool:
        """Search once for a bend between the finest step and the usual first one. Return whether the step changed.

        Growing from the finest step cannot skip the scale on which the cost bends, whatever the parameter's offset and
        units.
        """
        if self.is_refined:
            return False
        fine, self.is_refined = dataclasses.replace(self), True
        fine._grow_step(costs, centre, exact, self.finest_step, self._usual_step)
        # A cost that stands still over the step shows only its rounding.
        found = fine.differences(costs, centre) if 0 < fine.step < self._usual_step else None
        if found is None or (exact and not found.any()):
            return False
        self.stencil, self.step = fine.stencil, fine.step
        return True

    def _grow_step(self, costs: CostFunction, centre: np.ndarray, exact: bool, first: float, last: float) -> bool:
        """Grow the step from `first` to about `last` while the cost is nearly a parabola. Return whether it ever is.

        A one-sided stencil is used if the central one leaves the domain.
        """
        bend = 1e-6 if exact else 3e-3
        for self.stencil in (_CENTRAL, _FORWARD, _BACKWARD):
            self.step, best = first, 0.0
            while best < last and (found := self.differences(costs, centre)) is not None:
                slope, *truncations = np.abs(found.mean(1))
                noise = np.zeros(3) if exact else found.std(1) / math.sqrt(found.shape[1])
                rounding = self.rounding(centre, slope)
                if np.any(truncations > 3 * noise[1:] + 2 * rounding + bend * slope):
                    if not best:
                        return False
                    break
                best, self.step = self.step, self.step * _STEP_GROWTH
                if best > max(self.size, 1) * (0.25 if slope > 10 * (noise[0] + rounding) else _CEILING):
                    break
            self.step = best
            if best:
                return True
        return False

    @property
    def _eps(self) -> float:
        return float(np.finfo(self.origin.dtype).eps)

    @property
    def _usual_step(self) -> float:
        """The step from which the search starts: √epsilon, relative to the parameter."""
        return math.sqrt(self._eps) * (self.size or 1)
