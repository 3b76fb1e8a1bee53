"""What all distributions share: their arguments' domains, their shapes and their support."""

import functools
import operator
from typing import Any, NamedTuple

import numpy as np

from scg.errors import GraphError, NumericalError
from scg.ir.elementwise import as_expr, as_operand, exclude
from scg.ir.expr import Array, Expr, Shape
from scg.ir.interval import REAL, Interval
from scg.ir.markers import CHECKED, LOG_DENSITY
from scg.ir.noise import Noise
from scg.ir.shapes import broadcast_shapes

EXTENDED_REAL = Interval((-np.inf, 0), (np.inf, 0))


class Requirement(NamedTuple):
    value: Expr
    domain: Interval
    what: str


def as_float(x: Array) -> Any:
    x = as_operand(x)
    return as_expr(x, "f") if isinstance(x, Expr) else x * 1.0


def _is_infinite(end: Array) -> bool:
    return not isinstance(end, Expr) and bool(np.all(np.isinf(end)))


class Distribution:
    """A subclass declares its arguments with `argument`, and defines `draw` and `log_density`."""

    discrete = False
    pathwise = False  # whether `draw` is differentiable in the arguments
    batch_shape: Shape = ()  # of the independent elements
    event_shape: Shape = ()  # of one element
    requirements: tuple[Requirement, ...] = ()

    def draw(self, noise: Noise, shape: Shape) -> Expr:
        """A draw of `shape` independent elements, as a function of the arguments and of noise."""
        raise NotImplementedError

    def log_density(self, value: Array) -> Array:
        """For a value within the support."""
        raise NotImplementedError

    def bounds(self) -> tuple[Array, Array] | None:
        """The ends of the support, unless it is the whole line."""
        return None

    def outside(self, value: Array) -> Array:
        """Where the value is not in the support; None for nowhere."""
        low, high = self.bounds() or (-np.inf, np.inf)
        tests = [test(value, end) for test, end in ((np.less, low), (np.greater, high)) if not _is_infinite(end)]
        return functools.reduce(operator.or_, tests) if tests else None

    def edges(self) -> tuple[Array, ...]:
        """Probabilities whose outcome no draw can show if they are exactly 0."""
        return ()

    def argument(self, name: str, value: Array, domain: Interval = REAL, event_axes: int = 0) -> Any:
        """Declares an argument, and returns it as floats."""
        value = as_float(value)
        if value.ndim < event_axes or 0 in value.shape[value.ndim - event_axes :]:
            raise GraphError(f"`{name}` of {type(self).__name__} needs a last axis, with an entry per class.")
        self.batch_shape = broadcast_shapes(self.batch_shape, value.shape[: value.ndim - event_axes])
        return self.require(f"`{name}`", value, domain)

    def require(self, what: str, value: Array, domain: Interval) -> Any:
        """Returns the value. Outside the domain, a draw is an error and all else is NaN."""
        what = f"{what} of {type(self).__name__}"
        if not isinstance(value, Expr):
            inside = np.asarray(domain.contains(value))
            if not inside.all():
                raise NumericalError(f"{what} must be in {domain}, but is {np.asarray(value)[~inside][0]:g}.")
            return value
        self.requirements += (Requirement(value, domain, what),)
        return value if REAL.within(domain) else CHECKED.make(value, attr=(domain, what))

    def log_prob(self, value: Array) -> Any:
        """The log-density or log-probability of each element; −∞ outside the support."""
        value = as_float(value)
        self._check_shape(value.shape)
        with np.errstate(divide="ignore", invalid="ignore"):
            result, outside = self.log_density(value), self.outside(value)
        if outside is not None:
            result = exclude(outside, result)
        return LOG_DENSITY.make(result) if isinstance(result, Expr) else result

    def _check_shape(self, shape: Shape) -> None:
        cut = len(shape) - len(self.event_shape)
        if cut < 0 or shape[cut:] != self.event_shape:
            raise GraphError(f"A value of {type(self).__name__} must end in shape {self.event_shape}: got {shape}.")
        widened = broadcast_shapes(shape[:cut], self.batch_shape)
        row, column = sorted((shape[:cut], self.batch_shape), key=len)
        if row and column[-len(row) - 1 :] == (*row, 1) and widened != column:
            raise GraphError(
                f"`log_prob` would widen a value of shape {shape} against a {type(self).__name__} of shape "
                f"{self.batch_shape} to {widened}. To pair them up, drop the last axis of the column with "
                "`[..., 0]`. If you mean all pairs, write `[None, :]` on the row."
            )

    def _filled(self, x: Array) -> Any:
        """x for each element of the batch."""
        x = as_operand(x)
        return x if x.shape == self.batch_shape else x + np.zeros(self.batch_shape, bool)

    def __repr__(self) -> str:
        return f"{type(self).__name__}{list(self.batch_shape + self.event_shape) or ''}"
