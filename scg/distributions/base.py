"""What all distributions share: their arguments' domains, their shapes and their support."""

import functools
import operator
from typing import Any, NamedTuple, NoReturn

import numpy as np

from scg.errors import GraphError, NumericalError
from scg.frontend.functions import assume_continuous
from scg.ir.elementwise import as_expr, as_operand, exclude, where
from scg.ir.expr import Array, Expr, Shape
from scg.ir.formulas import continuous, narrow, quiet, smooth
from scg.ir.interval import NONNEGATIVE, POSITIVE, REAL, UNIT, Interval
from scg.ir.markers import CHECKED, LOG_DENSITY, NEVER, complaint
from scg.ir.noise import Noise
from scg.ir.shapes import broadcast_shapes

EXTENDED_REAL = Interval((-np.inf, 0), (np.inf, 0))
WHOLE_LINE, HALF_LINE = (-np.inf, np.inf), (0.0, np.inf)
_DOMAINS = {"real": REAL, "positive": POSITIVE, "nonnegative": NONNEGATIVE}


class Requirement(NamedTuple):
    value: Expr
    domain: Interval
    what: str


def as_float(x: Array) -> Any:
    x = as_operand(x)
    return as_expr(x, "f") if isinstance(x, Expr) else x * 1.0


def is_infinite(end: Array) -> bool:
    """Whether it is known now that an end of a support bounds nothing."""
    return not isinstance(end, Expr) and bool(np.all(np.isinf(end)))


@smooth
def only_if(margin: Array, value: Array, otherwise: float) -> Array:
    """For a moment that exists only where the margin is positive. Elsewhere it is not finite, which is loud."""
    return where(margin > 0, value, otherwise)


def off_simplex(value: Array) -> Array:
    return np.any(value < 0, -1) | (np.abs(value.sum(-1) - 1) > 1e-4)


@continuous
def _between(value: Array, low: Array, high: Array, cdf: Array) -> Array:
    return where(value <= low, 0.0, where(value >= high, 1.0, cdf))


class Distribution:
    """A subclass declares its arguments with `argument`, and defines `draw`, `log_density` and `bounds`.

    It may add `_mean`, `_variance`, `_entropy`, `_cdf` and `_icdf`, which need not broadcast their results.
    """

    discrete = False
    # When the entropy should stand in for a draw's own `log_prob` in a cost. That takes one that costs no more than
    # the density; and a pathwise draw of a location and a scale has the entropy's gradient anyway.
    entropy_pays = "never"
    batch_shape: Shape = ()  # of the independent elements
    event_shape: Shape = ()  # of one element
    requirements: tuple[Requirement, ...] = ()

    def draw(self, noise: Noise, shape: Shape) -> Array:
        """A draw of `shape` independent elements, as a function of the arguments and of noise."""
        self._undefined("draw(noise, shape)")

    def log_density(self, value: Array) -> Array:
        """For a value within the support."""
        self._undefined("log_density(value)")

    def bounds(self) -> tuple[Array, Array]:
        """The ends of the support, which may be infinite. A scored node is biased if they move unnoticed."""
        self._undefined("bounds()")

    @property
    def pathwise(self) -> bool:
        """Whether to try to differentiate `draw`. The compiler still checks it for jumps."""
        return not self.discrete

    def outside(self, value: Array) -> Array:
        """Where the value is not in the support; None for nowhere."""
        ends = zip((np.less, np.greater), self.bounds())
        tests = [test(value, end) for test, end in ends if not is_infinite(end)]
        beyond = functools.reduce(operator.or_, tests) if tests else None
        return beyond if beyond is None or not self.event_shape else beyond.any(self.event_axes)

    def edges(self) -> tuple[Array, ...]:
        """Probabilities whose outcome no draw can show if they are exactly 0.

        By default: for a discrete distribution, how far each argument is from a closed end of its domain.
        """
        ends = (
            (r.value, end) for r in self.requirements if self.discrete and r.domain is not NEVER for end in r.domain
        )
        return tuple(
            value - end if end else value for value, (end, is_open) in ends if not is_open and np.isfinite(end)
        )

    # --- for constructors

    def argument(self, name: str, value: Array, domain: Any = "real", event_axes: int = 0) -> Any:
        """Declares an argument, and returns it as floats.

        `domain` is "real", "positive", "nonnegative" or a closed (low, high). The last `event_axes` axes
        belong to one element.
        """
        value = as_float(value)
        if value.ndim < event_axes or 0 in value.shape[value.ndim - event_axes :]:
            needed = "a last axis that is" if event_axes == 1 else f"{event_axes} last axes that are"
            raise GraphError(f"`{name}` of {type(self).__name__} needs {needed} not empty: got shape {value.shape}.")
        self.batch_shape = broadcast_shapes(self.batch_shape, value.shape[: value.ndim - event_axes])
        if not isinstance(domain, Interval):
            domain = Interval.closed(*domain) if isinstance(domain, tuple) else _DOMAINS.get(domain)
            if domain is None:
                raise GraphError(f"The domain of `{name}` must be one of {list(_DOMAINS)}, or (low, high).")
        return self.require(f"`{name}`", value, domain)

    def require(self, what: str, value: Array, domain: Interval) -> Any:
        """Returns the value. Outside the domain, a draw is an error and all else is NaN."""
        return self._checked(f"{what} of {type(self).__name__}", value, domain, for_draws=True)

    def forbid(self, condition: Array, message: str) -> Any:
        """The same for a condition that must not hold. Returns zeros, or NaN where it does."""
        return self._checked(message, assume_continuous(as_float(condition), 2), NEVER, for_draws=True)

    def adopt(self, *parts: Any) -> None:
        """Takes over the requirements of the distributions that this one is built from."""
        for part in parts:
            if not isinstance(part, Distribution):
                raise GraphError(f"{type(self).__name__} is built from scg's distributions, not from {part!r}.")
            self.requirements += part.requirements

    def _checked(self, what: str, value: Array, domain: Interval, for_draws: bool) -> Any:
        if not isinstance(value, Expr):
            inside = np.asarray(domain.contains(value))
            if not inside.all():
                raise NumericalError(f"{complaint(what, domain, f'{np.asarray(value)[~inside][0]:g}')}.")
            return value
        if for_draws:
            self.requirements += (Requirement(value, domain, what),)
        return value if REAL.within(domain) else CHECKED.make(value, attr=(domain, what))

    # --- for users

    def log_prob(self, value: Array) -> Any:
        """The log-density or log-probability of each element; −∞ outside the support."""
        value = as_float(value)
        self._check_shape(value.shape)
        return self.log_prob_of_any_shape(value)

    @quiet
    def log_prob_of_any_shape(self, value: Array) -> Any:
        result, outside = self._filled(self.log_density(value)), self.outside(value)
        if outside is not None:
            result = exclude(outside, result)
        return LOG_DENSITY.make(result) if isinstance(result, Expr) else result

    @property
    @quiet
    def mean(self) -> Any:
        return self._filled(self._mean(), self.event_shape)

    @property
    @quiet
    def variance(self) -> Any:
        return self._filled(self._variance(), self.event_shape)

    @property
    def stddev(self) -> Any:
        return np.sqrt(self.variance)

    @quiet
    def entropy(self) -> Any:
        return self._filled(self._entropy())

    @quiet
    def cdf(self, value: Array) -> Any:
        """P(X ≤ value)."""
        value, (low, high) = as_float(value), self.bounds()
        if self.discrete:
            return self._filled(where(value < low, 0.0, where(value >= high, 1.0, self._cdf(np.floor(value)))))
        cdf = self._cdf(value)
        return self._filled(cdf if is_infinite(low) and is_infinite(high) else _between(value, low, high, cdf))

    @quiet
    def icdf(self, value: Array) -> Any:
        """The quantile."""
        return self._filled(self._icdf(self._checked("The argument of `icdf`", as_float(value), UNIT, for_draws=False)))

    def _mean(self) -> Array:
        self._unknown("mean")

    def _variance(self) -> Array:
        self._unknown("variance")

    def _entropy(self) -> Array:
        self._unknown("entropy", '`-q.log_prob(g.stochastic("z", q))`')

    def _cdf(self, value: Array) -> Array:
        """For a value within the support."""
        self._unknown("cdf")

    def _icdf(self, u: Array) -> Array:
        self._unknown("icdf")

    # --- the parts

    @property
    def event_axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.event_shape), 0))

    def _undefined(self, method: str) -> NoReturn:
        raise GraphError(f"As a subclass of `scg.Distribution`, {type(self).__name__} must define `{method}`.")

    def _unknown(self, what: str, sampled: str = "a cost on a draw") -> NoReturn:
        raise GraphError(f"{type(self).__name__} has no closed form for its {what}. Estimate it with {sampled}.")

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

    def _filled(self, x: Array, event_shape: Shape = ()) -> Any:
        """x for each element of the batch, in the graph's float type."""
        x = narrow(as_float(x))
        shape = broadcast_shapes(x.shape, self.batch_shape + event_shape)
        if x.shape == shape:
            return x
        return np.broadcast_to(x, shape) if isinstance(x, Expr) else np.full(shape, x)

    def __repr__(self) -> str:
        return f"{type(self).__name__}{list(self.batch_shape + self.event_shape) or ''}"


def family(distribution: Distribution) -> type:
    """The class whose formulas hold for it. A subclass counts as its parent, unless it has a density of its own."""
    return next(cls for cls in type(distribution).__mro__ if {"log_density", "z_log_density"} & vars(cls).keys())


def support_requirements(distribution: Distribution, draw: Expr) -> list[Requirement]:
    """The compiler relies on `bounds`, so those of a user's own class are checked against each draw."""
    outside = None if type(distribution).__module__.startswith("scg.") else distribution.outside(draw)
    what = f"A draw of {type(distribution).__name__} lies outside its own `bounds`"
    return [] if outside is None else [Requirement(as_float(outside), NEVER, what)]
