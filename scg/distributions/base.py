"""What all distributions share: their arguments' domains, their shapes and their support."""

from typing import Any, NamedTuple, NoReturn

import numpy as np

from scg._utils.labels import Labels, labels_of, note_pairing
from scg.distributions.degenerate import (
    any_of,
    guard_moving_zero,
    is_draw,
    location_guard,
    may_vanish,
    nan_where_zero,
    nonstructural_zero_guards,
    structural_zeros,
)
from scg.errors import GraphError, NumericalError
from scg.frontend.functions import assume_continuous
from scg.ir.decompose.formulas import continuous, downcast, quiet, smooth, upcast
from scg.ir.expr import Array, Expr, Shape
from scg.ir.interval import NONNEGATIVE, POSITIVE, REAL, UNIT, Interval
from scg.ir.ops.elementwise import as_expr, as_operand, exclude, promote, where
from scg.ir.ops.markers import CHECKED, LOG_DENSITY, NEVER, complaint
from scg.ir.ops.noise import Noise
from scg.ir.ops.scales import presumed_positive, with_atoms
from scg.ir.ops.shapes import broadcast_shapes
from scg.ir.ops.special import log1mexp
from scg.ir.ops.tails import TAILS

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


def as_count(x: Array) -> Any:
    """In float64, as float32 holds whole numbers only up to 2²⁴."""
    return upcast(as_operand(x))


def is_infinite(end: Array) -> bool:
    """Whether it is known now that an end of a support bounds nothing."""
    return not isinstance(end, Expr) and bool(np.all(np.isinf(end)))


@smooth
def where_positive(margin: Array, value: Array, otherwise: float) -> Array:
    """For a moment that exists only where the margin is positive. Elsewhere it is not finite, which is loud."""
    return where(margin > 0, value, otherwise)


def off_simplex(value: Array) -> Array:
    return np.any(value < 0, -1) | (np.abs(value.sum(-1) - 1) > 1e-4)


@continuous
def _extend_beyond_support(
    value: Array, low: Array, high: Array, inside: Array, *, ends: tuple[float, float], closed: bool
) -> Array:
    below, above = (value < low, value > high) if closed else (value <= low, value >= high)
    return where(below, ends[0], where(above, ends[1], inside))


@smooth
def log_tail_probability(tail: Array, other: Array, log_tail: Array = None) -> Array:
    """The logarithm of a probability, given its complement too. `log_tail` need only hold where it is small."""
    return where(tail > 0.5, np.log1p(-other), np.log(tail) if log_tail is None else log_tail)


def _batch_labels(value: Array, event_axes: int) -> Labels:
    """Those of a series' or a frame's batch axes, counted from the end."""
    labels = {} if isinstance(value, Expr) else labels_of(value)
    end = np.ndim(value) - event_axes if labels else 0
    return {axis - end: x for axis, x in labels.items() if axis < end and len(x.values) > 1}


class Distribution:
    """A subclass declares its arguments with `argument`, and defines `draw`, `log_density` and `bounds`.

    It may add `_mean`, `_variance`, `_entropy`, `_cdf`, `_sf`, `_log_cdf`, `_log_sf` and `_icdf`, which need not
    broadcast their results.
    """

    discrete = False
    # When the entropy should stand in for a draw's own `log_prob` in a cost. That takes one that costs no more than
    # the density; and a pathwise draw of a location and a scale has the entropy's gradient anyway.
    entropy_pays = "never"
    batch_shape: Shape = ()  # of the independent elements
    event_shape: Shape = ()  # of one element
    requirements: tuple[Requirement, ...] = ()
    labels: tuple[Labels, ...] = ()  # of its plain arguments
    regular_at_ends = False  # whether `_cdf` and its slopes also hold at the very ends of the support
    _dispersions: tuple[Array, ...] = ()  # the scales or concentrations that make the draw a constant if they are 0
    _has_users_part = False

    def __init_subclass__(cls, **options: Any) -> None:
        """The tails of a parent would not fit a new `_cdf`."""
        super().__init_subclass__(**options)
        for name in ("_sf", "_log_cdf", "_log_sf", "regular_at_ends") if "_cdf" in vars(cls) else ():
            setattr(cls, name, vars(cls).get(name, vars(Distribution)[name]))

    def draw(self, noise: Noise, shape: Shape) -> Array:
        """A draw of `shape` independent elements, as a function of the arguments and of noise."""
        self._raise_undefined("draw(noise, shape)")

    def log_density(self, value: Array) -> Array:
        """For a value within the support."""
        self._raise_undefined("log_density(value)")

    def bounds(self) -> tuple[Array, Array]:
        """The ends of the support, which may be infinite. A scored node is biased if they move unnoticed."""
        self._raise_undefined("bounds()")

    @property
    def pathwise(self) -> bool:
        """Whether to try to differentiate `draw`. The compiler still checks it for jumps."""
        return not self.discrete

    def outside(self, value: Array) -> Array:
        """Where the value is not in the support; None for nowhere."""
        ends = zip((np.less, np.greater), self.bounds())
        beyond = any_of([test(value, end) for test, end in ends if not is_infinite(end)])
        return beyond if beyond is None or not self.event_shape else beyond.any(self.event_axes)

    def vanishing_probabilities(self) -> tuple[Array, ...]:
        """Probabilities whose outcome no draw can show if they are exactly 0.

        By default: for a discrete distribution, how far each argument is from a closed end of its domain. For a
        continuous one, what must not move where a spread is 0.
        """
        if not self.discrete:
            return *self._location_guards(), *(
                p for x in self._dispersions for p in nonstructural_zero_guards(x, self._location())
            )
        ends = ((r.value, end) for r in self.requirements if r.domain is not NEVER for end in r.domain)
        return tuple(
            value - end if end else value for value, (end, is_open) in ends if not is_open and np.isfinite(end)
        )

    # --- for constructors

    def argument(self, name: str, value: Array, domain: Any = "real", event_axes: int = 0) -> Any:
        """Declares an argument, and returns it as floats.

        `domain` is "real", "positive", "nonnegative" or a closed (low, high). The last `event_axes` axes
        belong to one element.
        """
        self.labels += (_batch_labels(value, event_axes),)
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

    def _dispersion_argument(self, name: str, value: Array, event_axes: int = 0) -> Any:
        """Declares a scale or a concentration, which may be 0. Formulas that need it positive are then not finite."""
        return self._add_dispersion(self.argument(name, value, "nonnegative", event_axes))

    def _add_dispersion(self, value: Array) -> Any:
        self._dispersions += (value,)
        return presumed_positive(value)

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
            self._has_users_part |= part.is_users_own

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
        labels, value = _batch_labels(value, len(self.event_shape)), self._as_value(value)
        self._check_shape(value.shape)
        result = self.log_prob_of_any_shape(value)
        for each in (labels, *self.labels) if isinstance(result, Expr) else ():
            note_pairing(result, each)
        return result

    @quiet
    def log_prob_of_any_shape(self, value: Array) -> Any:
        result, outside = self._broadcast_to_batch(self.log_density(value)), self.outside(value)
        if outside is not None:
            result = exclude(outside, result)
        if (constant := self._point_masses(value)) is not None:  # a constant has no density
            constant = np.broadcast_to(constant, self.batch_shape + self.event_shape)
            result = where(constant.any(self.event_axes), np.nan, result)
        return LOG_DENSITY.make(result) if isinstance(result, Expr) else result

    @property
    @quiet
    def mean(self) -> Any:
        return self._with_atoms(self._broadcast_to_batch(self._mean(), self.event_shape))

    @property
    @quiet
    def variance(self) -> Any:
        return self._with_atoms(self._broadcast_to_batch(self._variance(), self.event_shape))

    @property
    def stddev(self) -> Any:
        stddev = np.sqrt(self.variance)
        for dispersion in self._dispersions:
            stddev = guard_moving_zero(dispersion, stddev)
        return stddev

    @quiet
    def entropy(self) -> Any:
        return self._broadcast_to_batch(self._entropy())

    def cdf(self, value: Array) -> Any:
        """P(X ≤ value)."""
        return self._probability(value, upper=False)

    def sf(self, value: Array) -> Any:
        """P(X > value)."""
        return self._probability(value, upper=True)

    def log_cdf(self, value: Array) -> Any:
        return self._either_tail(value, upper=False, log=True)

    def log_sf(self, value: Array) -> Any:
        return self._either_tail(value, upper=True, log=True)

    def _probability(self, value: Array, upper: bool) -> Any:
        """It brings its logarithm and its complement along, for when the user's formula takes them."""
        tail = self._either_tail(value, upper, log=False)
        if not isinstance(tail, Expr):
            return tail
        forms = (upper, True), (not upper, False), (not upper, True)
        # The other forms jump only where the tail does.
        others = (assume_continuous(self._either_tail(value, *form), 2) for form in forms)
        return TAILS.make(*promote([tail, *others]))

    @quiet
    def _either_tail(self, value: Array, upper: bool, log: bool) -> Any:
        """`cdf`, `sf` or the logarithm of either."""
        formula = ((self._cdf, self._log_cdf), (self._sf, self._log_sf))[upper][log]
        value, (low, high) = self._as_value(value), self.bounds()
        never, always = (-np.inf, 0.0) if log else (0.0, 1.0)
        ends = (always, never) if upper else (never, always)
        if self.discrete:
            return self._broadcast_to_batch(
                where(value < low, ends[0], where(value >= high, ends[1], formula(np.floor(value))))
            )
        for dispersion in self._dispersions:  # at 0, the result would be a step that the bias check does not see
            value = nan_where_zero(dispersion, value)
        inside = formula(value)
        if is_infinite(low) and is_infinite(high):
            return self._broadcast_to_batch(inside)
        return self._broadcast_to_batch(
            _extend_beyond_support(value, low, high, inside, ends=ends, closed=self.regular_at_ends)
        )

    @quiet
    def icdf(self, value: Array) -> Any:
        """The quantile."""
        u = self._checked("The argument of `icdf`", as_float(value), UNIT, for_draws=False)
        return self._with_atoms(self._broadcast_to_batch(self._icdf(u)))

    def _mean(self) -> Array:
        self._raise_no_closed_form("mean")

    def _variance(self) -> Array:
        self._raise_no_closed_form("variance")

    def _entropy(self) -> Array:
        self._raise_no_closed_form("entropy", '`-q.log_prob(g.stochastic("z", q))`')

    def _cdf(self, value: Array) -> Array:
        """For a value within the support."""
        self._raise_no_closed_form("cdf")

    def _sf(self, value: Array) -> Array:
        return 1 - self._cdf(value)

    def _log_cdf(self, value: Array) -> Array:
        return log_tail_probability(self._cdf(value), self._sf(value))

    def _log_sf(self, value: Array) -> Array:
        return log_tail_probability(self._sf(value), self._cdf(value))

    def _icdf(self, u: Array) -> Array:
        self._raise_no_closed_form("icdf")

    # --- the parts

    @property
    def is_users_own(self) -> bool:
        """Whether a class that is not ours has a part in it."""
        return self._has_users_part or not type(self).__module__.startswith("scg.")

    @property
    def event_axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.event_shape), 0))

    def _point_masses(self, value: Array) -> Array:
        """Where the value is a draw that no parameter can make other than constant; None for nowhere."""
        return any_of([structural_zeros(x) for x in self._dispersions]) if is_draw(value) else None

    def _mask_point_masses(self, value: Array, log_density: Array) -> Array:
        """A constant adds nothing to a score. It takes the value of its edge, which is 0, and so gets checked."""
        constant = self._point_masses(value)
        return log_density if constant is None else where(constant, sum(self._location_guards(), 0.0), log_density)

    def _location_guards(self) -> tuple[Array, ...]:
        constant = any_of([structural_zeros(x) for x in self._dispersions])
        location = None if constant is None else self._location()
        return (location_guard(constant, location),) if isinstance(location, Expr) else ()

    def _location(self) -> Array:
        """What an element with no spread draws."""
        return 0.0

    def _as_value(self, value: Array) -> Any:
        return as_float(value)

    def _with_atoms(self, x: Array) -> Any:
        """A draw or a moment. If a spread can be 0, proofs must allow for x at the very ends of its range."""
        return with_atoms(x, [dispersion for dispersion in self._dispersions if may_vanish(dispersion)])

    def _raise_undefined(self, method: str) -> NoReturn:
        raise GraphError(f"As a subclass of `scg.Distribution`, {type(self).__name__} must define `{method}`.")

    def _raise_no_closed_form(self, what: str, sampled: str = "a cost on a draw") -> NoReturn:
        raise GraphError(f"{type(self).__name__} has no closed form for its {what}. Estimate it with {sampled}.")

    def _check_shape(self, shape: Shape) -> None:
        batch_ndim = len(shape) - len(self.event_shape)
        if batch_ndim < 0 or shape[batch_ndim:] != self.event_shape:
            raise GraphError(f"A value of {type(self).__name__} must end in shape {self.event_shape}: got {shape}.")
        common = broadcast_shapes(shape[:batch_ndim], self.batch_shape)
        row, column = sorted((shape[:batch_ndim], self.batch_shape), key=len)
        if row and column[-len(row) - 1 :] == (*row, 1) and common != column:
            raise GraphError(
                f"`log_prob` would widen a value of shape {shape} against a {type(self).__name__} of shape "
                f"{self.batch_shape} to {common}. To pair them up, drop the last axis of the column with "
                "`[..., 0]`. If you mean all pairs, write `[None, :]` on the row."
            )

    def _broadcast_to_batch(self, x: Array, event_shape: Shape = ()) -> Any:
        """x for each element of the batch, in the graph's float type."""
        x = downcast(as_float(x))
        shape = broadcast_shapes(x.shape, self.batch_shape + event_shape)
        if x.shape == shape:
            return x
        return np.broadcast_to(x, shape) if isinstance(x, Expr) else np.full(shape, x)

    def __repr__(self) -> str:
        return f"{type(self).__name__}{list(self.batch_shape + self.event_shape) or ''}"


class TwoTailed(Distribution):
    """For a family whose two tails share their formulas."""

    def _tail(self, value: Array, upper: bool) -> Array:
        raise NotImplementedError

    def _log_tail(self, value: Array, upper: bool) -> Array:
        return log_tail_probability(self._tail(value, upper), self._tail(value, not upper))

    def _cdf(self, value: Array) -> Array:
        return self._tail(value, upper=False)

    def _sf(self, value: Array) -> Array:
        return self._tail(value, upper=True)

    def _log_cdf(self, value: Array) -> Array:
        return self._log_tail(value, upper=False)

    def _log_sf(self, value: Array) -> Array:
        return self._log_tail(value, upper=True)


class FromLogSurvival(TwoTailed):
    """A family whose log survival function has a closed form, from which both tails follow."""

    def _log_survival(self, value: Array) -> Array:
        """Return log P(X > value), for a value within the support."""
        raise NotImplementedError

    def _tail(self, value: Array, upper: bool) -> Array:
        log_sf = self._log_survival(value)
        return np.exp(log_sf) if upper else -np.expm1(log_sf)

    def _log_tail(self, value: Array, upper: bool) -> Array:
        log_sf = self._log_survival(value)
        return log_sf if upper else log1mexp(log_sf)


def family(distribution: Distribution) -> type:
    """The class whose formulas hold for it. A subclass counts as its parent, unless it has a density of its own."""
    return next(cls for cls in type(distribution).__mro__ if {"log_density", "z_log_density"} & vars(cls).keys())


def support_requirements(distribution: Distribution, draw: Expr) -> list[Requirement]:
    """The compiler relies on `bounds`, so those of a user's own class are checked against each draw."""
    outside = distribution.outside(draw) if distribution.is_users_own else None
    what = f"A draw of {type(distribution).__name__} lies outside its own `bounds`"
    return [] if outside is None else [Requirement(as_float(outside), NEVER, what)]
