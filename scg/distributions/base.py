"""The base class of distributions: argument checks, shapes, support, moments and tail probabilities."""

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
from scg.ir.ops.markers import CHECKED, LOG_DENSITY, NEVER, STOCHASTIC, complaint
from scg.ir.ops.noise import Noise
from scg.ir.ops.scales import presumed_positive, with_atoms
from scg.ir.ops.shapes import broadcast_shapes
from scg.ir.ops.special import log1mexp
from scg.ir.ops.tails import TAILS

EXTENDED_REAL = Interval((-np.inf, 0), (np.inf, 0))
WHOLE_LINE, HALF_LINE = (-np.inf, np.inf), (0.0, np.inf)
_DOMAINS = {"real": REAL, "positive": POSITIVE, "nonnegative": NONNEGATIVE}


class Requirement(NamedTuple):
    """A value that must lie in a domain before a draw is made, and the words that name it in an error."""

    value: Expr
    domain: Interval
    what: str


def as_float(x: Array) -> Any:
    """Return a node or a plain array with a float type."""
    x = as_operand(x)
    return as_expr(x, "f") if isinstance(x, Expr) else x * 1.0


def as_count(x: Array) -> Any:
    """Return counts in float64, as float32 holds whole numbers only up to 2²⁴."""
    return upcast(as_operand(x))


def is_infinite(end: Array) -> bool:
    """Whether an end of a support is a plain infinity, and so bounds nothing."""
    return not isinstance(end, Expr) and bool(np.all(np.isinf(end)))


@smooth
def where_positive(margin: Array, value: Array, otherwise: float) -> Array:
    """Return a moment where `margin` is positive. Elsewhere it does not exist, and is the non-finite `otherwise`."""
    return where(margin > 0, value, otherwise)


def off_simplex(value: Array) -> Array:
    """Return where vectors on the last axis have a negative element, or do not sum to 1."""
    return np.any(value < 0, -1) | (np.abs(value.sum(-1) - 1) > 1e-4)


@continuous
def _extend_beyond_support(
    value: Array, low: Array, high: Array, inside: Array, *, ends: tuple[float, float], closed: bool
) -> Array:
    """Return a tail probability: `inside` within the support, and `ends` below and above it.

    With `closed`, `inside` also holds at `low` and `high` themselves.
    """
    below, above = (value < low, value > high) if closed else (value <= low, value >= high)
    return where(below, ends[0], where(above, ends[1], inside))


@smooth
def log_tail_probability(tail: Array, other: Array, log_tail: Array = None) -> Array:
    """Return log(tail), using its complement `other` for precision where `tail` exceeds ½.

    `log_tail`, if given, replaces `np.log(tail)` elsewhere.
    """
    return where(tail > 0.5, np.log1p(-other), np.log(tail) if log_tail is None else log_tail)


def _batch_labels(value: Array, event_axes: int) -> Labels:
    """Return the pandas labels of a value's batch axes, keyed by negative axis."""
    labels = {} if isinstance(value, Expr) else labels_of(value)
    end = np.ndim(value) - event_axes if labels else 0
    return {axis - end: x for axis, x in labels.items() if axis < end and len(x.values) > 1}


class Distribution:
    """The base class of probability distributions, whose arguments are nodes or plain arrays.

    A distribution describes an array of independent elements. The array has `batch_shape`, to which the arguments
    broadcast, and each element has `event_shape`. `Graph.stochastic` draws from it. On plain arrays, the methods
    compute at once and return plain arrays.

    A subclass declares its arguments with `argument`, and defines `draw`, `log_density` and `bounds`. It may add
    `_mean`, `_variance`, `_entropy`, `_cdf`, `_sf`, `_log_cdf`, `_log_sf` and `_icdf`, which need not broadcast
    their results.

    Attributes:
        batch_shape: The shape of the array of independent elements.
        event_shape: The shape of one element: () for a scalar.
        discrete: Whether draws are whole numbers.

    Example:
        >>> class Rayleigh(scg.Distribution):
        ...     def __init__(self, scale):
        ...         self.scale = self.argument("scale", scale, "positive")
        ...     def draw(self, noise, shape):
        ...         return self.scale * np.sqrt(-2 * np.log(noise.uniform(shape)))
        ...     def log_density(self, value):
        ...         return np.log(value / self.scale**2) - 0.5 * (value / self.scale) ** 2
        ...     def bounds(self):
        ...         return 0, np.inf
        >>> Rayleigh(1.0).log_prob([1.0, -1.0]).tolist()
        [-0.5, -inf]
    """

    discrete = False
    # When the analytic entropy replaces a draw's own `log_prob` in a cost: "always", "unless pathwise" or "never". It
    # must cost no more than the density. A pathwise location-scale draw has the entropy's exact gradient anyway.
    entropy_pays = "never"
    batch_shape: Shape = ()
    event_shape: Shape = ()
    requirements: tuple[Requirement, ...] = ()
    labels: tuple[Labels, ...] = ()  # the pandas labels of its plain arguments
    regular_at_ends = False  # whether `_cdf` and its derivatives also hold at the very ends of the support
    dispersions: tuple[Array, ...] = ()  # the scales or concentrations that make the draw a constant if they are 0
    _has_users_part = False

    def __init_subclass__(cls, **options: Any) -> None:
        """Reset the inherited tail formulas of a subclass that defines its own `_cdf`, which they would not match."""
        super().__init_subclass__(**options)
        for name in ("_sf", "_log_cdf", "_log_sf", "regular_at_ends") if "_cdf" in vars(cls) else ():
            setattr(cls, name, vars(cls).get(name, vars(Distribution)[name]))

    def draw(self, noise: Noise, shape: Shape) -> Array:
        """Return a draw as a function of the arguments and of noise. A subclass must define this.

        Args:
            noise: The source of randomness. `noise.uniform(shape)` and `noise.normal(shape)` give fresh numbers.
            shape: The shape of the array of independent elements, which leaves out `event_shape`.
        """
        self._raise_undefined("draw(noise, shape)")

    def log_density(self, value: Array) -> Array:
        """Return the log-density or log-probability of each element. A subclass must define this.

        Args:
            value: A point within the support. `log_prob` deals with the others.
        """
        self._raise_undefined("log_density(value)")

    def bounds(self) -> tuple[Array, Array]:
        """Return the lower and upper ends of the support, which may be infinite. A subclass must define this.

        The score-function estimator is biased if a parameter moves an end, so the compiler checks them.
        """
        self._raise_undefined("bounds()")

    @property
    def pathwise(self) -> bool:
        """Whether `draw` may be differentiated (reparameterised). The compiler still checks it for discontinuities."""
        return not self.discrete

    def outside(self, value: Array) -> Array:
        """Return a mask of the elements that are outside the support, or None if there can be none.

        Args:
            value: The point to test.
        """
        ends = zip((np.less, np.greater), self.bounds())
        beyond = any_of([test(value, end) for test, end in ends if not is_infinite(end)])
        return beyond if beyond is None or not self.event_shape else beyond.any(self.event_axes)

    def vanishing_probabilities(self) -> tuple[Array, ...]:
        """Return the quantities that bias a score-function gradient if they are 0 and have a derivative.

        An outcome of probability 0 is never drawn, so no sample shows what it would cost. For a discrete distribution,
        the default is each argument's distance from each closed end of its domain. For a continuous one, it is what
        must not move where a scale or a concentration is 0.
        """
        if not self.discrete:
            return *self._location_guards(), *(
                p for x in self.dispersions for p in nonstructural_zero_guards(x, self._location())
            )
        ends = ((r.value, end) for r in self.requirements if r.domain is not NEVER for end in r.domain)
        return tuple(
            value - end if end else value for value, (end, is_open) in ends if not is_open and np.isfinite(end)
        )

    # --- for constructors

    def argument(self, name: str, value: Array, domain: Any = "real", event_axes: int = 0) -> Any:
        """Declare an argument of the constructor, and return it as floats.

        The argument's shape is broadcast into `batch_shape`.

        Args:
            name: What error messages call it.
            value: A node or a plain array. A plain array is checked now, and a node in each call.
            domain: "real", "positive", "nonnegative" or a closed interval (low, high).
            event_axes: How many of its last axes belong to one element.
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
        """Declare a scale or a concentration that may be 0. Formulas that need it positive are then not finite."""
        return self._add_dispersion(self.argument(name, value, "nonnegative", event_axes))

    def _add_dispersion(self, value: Array) -> Any:
        """Record a value whose zeros make the draw a point mass, and return it marked as presumed positive."""
        self.dispersions += (value,)
        return presumed_positive(value)

    def require(self, what: str, value: Array, domain: Interval) -> Any:
        """Return a value, constrained to a domain. Outside it, a draw is an error and all else is NaN.

        Args:
            what: What error messages call the value.
            value: A node or a plain array. A plain array outside the domain raises `NumericalError` at once.
            domain: The interval in which each element must lie.
        """
        return self._checked(f"{what} of {type(self).__name__}", value, domain, for_draws=True)

    def forbid(self, condition: Array, message: str) -> Any:
        """Require that a condition is false. Return zeros to add to a result, which are NaN where it is true.

        Args:
            condition: A boolean node or array.
            message: The error's text.
        """
        return self._checked(message, assume_continuous(as_float(condition), 2), NEVER, for_draws=True)

    def adopt(self, *parts: Any) -> None:
        """Take over the requirements of the distributions that this one is built from.

        Args:
            *parts: Those distributions.
        """
        for part in parts:
            if not isinstance(part, Distribution):
                raise GraphError(f"{type(self).__name__} is built from scg's distributions, not from {part!r}.")
            self.requirements += part.requirements
            self._has_users_part |= part.is_users_own

    def _checked(self, what: str, value: Array, domain: Interval, for_draws: bool) -> Any:
        """Check a plain array now, or wrap a node in a run-time check. With `for_draws`, a draw requires it too."""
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
        """Return the log-density or log-probability of each element, which is −∞ outside the support.

        Args:
            value: A node or an array that ends in `event_shape`. Its other axes broadcast with `batch_shape`, but
                a column against a row of the same length is refused as a likely slip.

        Example:
            >>> scg.Exponential(1.0).log_prob([2.0, -1.0]).tolist()
            [-2.0, -inf]
        """
        labels, value = _batch_labels(value, len(self.event_shape)), self._as_value(value)
        self._check_shape(value.shape)
        result = self.log_prob_of_any_shape(value)
        if isinstance(value, Expr) and value.op is STOCHASTIC and not self.is_users_own:
            value.context.densities[result] = self, value
        for each in (labels, *self.labels) if isinstance(result, Expr) else ():
            note_pairing(result, each)
        return result

    @quiet
    def log_prob_of_any_shape(self, value: Array) -> Any:
        """Return `log_prob` without its checks of shape and labels, for a value that is broadcast on purpose.

        Args:
            value: A node or an array of floats.
        """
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
        """The mean of each element. One that does not exist is infinite or NaN."""
        return self._with_atoms(self._broadcast_to_batch(self._mean(), self.event_shape))

    @property
    @quiet
    def variance(self) -> Any:
        """The variance of each element, or of each coordinate of a vector. One that does not exist is not finite."""
        return self._with_atoms(self._broadcast_to_batch(self._variance(), self.event_shape))

    @property
    def stddev(self) -> Any:
        """The standard deviation: the square root of `variance`."""
        stddev = np.sqrt(self.variance)
        for dispersion in self.dispersions:
            stddev = guard_moving_zero(dispersion, stddev)
        return stddev

    @quiet
    def entropy(self) -> Any:
        """Return the entropy −E[log p(x)] of each element, in nats. Raises `GraphError` if it has no closed form."""
        return self._broadcast_to_batch(self._entropy())

    def cdf(self, value: Array) -> Any:
        """Return the cumulative distribution function, P(X ≤ value).

        Args:
            value: A node or an array that broadcasts with `batch_shape`.

        Example:
            >>> scg.Uniform(0.0, 4.0).cdf([1.0, 5.0]).tolist()
            [0.25, 1.0]
        """
        return self._probability(value, upper=False)

    def sf(self, value: Array) -> Any:
        """Return the survival function, P(X > value), which stays precise where `1 - cdf(value)` would round to 0.

        Args:
            value: A node or an array that broadcasts with `batch_shape`.
        """
        return self._probability(value, upper=True)

    def log_cdf(self, value: Array) -> Any:
        """Return log P(X ≤ value), precise far into the lower tail.

        Args:
            value: A node or an array that broadcasts with `batch_shape`.
        """
        return self.plain_tail(value, upper=False, log=True)

    def log_sf(self, value: Array) -> Any:
        """Return log P(X > value), precise far into the upper tail.

        Args:
            value: A node or an array that broadcasts with `batch_shape`.

        Example:
            >>> float(scg.Exponential(1.0).log_sf(900.0))
            -900.0
        """
        return self.plain_tail(value, upper=True, log=True)

    def _probability(self, value: Array, upper: bool) -> Any:
        """Return `cdf` or `sf`, marked with its complement and both logarithms for the stabilising rewrites to use."""
        tail = self.plain_tail(value, upper, log=False)
        if not isinstance(tail, Expr):
            return tail
        forms = (upper, True), (not upper, False), (not upper, True)
        # The other forms jump only where the tail does.
        others = (assume_continuous(self.plain_tail(value, *form), 2) for form in forms)
        return TAILS.make(*promote([tail, *others]))

    @quiet
    def plain_tail(self, value: Array, upper: bool, log: bool) -> Any:
        """Return `cdf`, `sf` or the logarithm of either, as one formula that carries no other form of it."""
        formula = ((self._cdf, self._log_cdf), (self._sf, self._log_sf))[upper][log]
        value, (low, high) = self._as_value(value), self.bounds()
        never, always = (-np.inf, 0.0) if log else (0.0, 1.0)
        ends = (always, never) if upper else (never, always)
        if self.discrete:
            return self._broadcast_to_batch(
                where(value < low, ends[0], where(value >= high, ends[1], formula(np.floor(value))))
            )
        for dispersion in self.dispersions:  # at 0, the result would be a step that the bias check does not see
            value = nan_where_zero(dispersion, value)
        inside = formula(value)
        if is_infinite(low) and is_infinite(high):
            return self._broadcast_to_batch(inside)
        return self._broadcast_to_batch(
            _extend_beyond_support(value, low, high, inside, ends=ends, closed=self.regular_at_ends)
        )

    @quiet
    def icdf(self, value: Array) -> Any:
        """Return the quantile: the least x at which `cdf` reaches a probability.

        Args:
            value: The probability, in [0, 1].
        """
        u = self._checked("The argument of `icdf`", as_float(value), UNIT, for_draws=False)
        return self._with_atoms(self._broadcast_to_batch(self._icdf(u)))

    def _mean(self) -> Array:
        self._raise_no_closed_form("mean")

    def _variance(self) -> Array:
        self._raise_no_closed_form("variance")

    def _entropy(self) -> Array:
        self._raise_no_closed_form("entropy", '`-q.log_prob(g.stochastic("z", q))`')

    def _cdf(self, value: Array) -> Array:
        """Return P(X ≤ value), for a value within the support."""
        self._raise_no_closed_form("cdf")

    def _sf(self, value: Array) -> Array:
        return 1 - self._cdf(value)

    def _log_cdf(self, value: Array) -> Array:
        return log_tail_probability(self._cdf(value), self._sf(value))

    def _log_sf(self, value: Array) -> Array:
        return log_tail_probability(self._sf(value), self._cdf(value))

    def _icdf(self, u: Array) -> Array:
        self._raise_no_closed_form("icdf")

    # --- helpers

    @property
    def is_users_own(self) -> bool:
        """Whether this distribution, or one that it is built from, is of a class defined outside scg."""
        return self._has_users_part or not type(self).__module__.startswith("scg.")

    @property
    def event_axes(self) -> tuple[int, ...]:
        """The axes of one element, counted from the end."""
        return tuple(range(-len(self.event_shape), 0))

    def _point_masses(self, value: Array) -> Array:
        """Return where a draw has a structurally zero dispersion; None if nowhere, or if the value is not a draw."""
        return any_of([structural_zeros(x) for x in self.dispersions]) if is_draw(value) else None

    def _mask_point_masses(self, value: Array, log_density: Array) -> Array:
        """Replace the log-density of each point mass, which has no score, by its location guard, which is 0."""
        constant = self._point_masses(value)
        return log_density if constant is None else where(constant, sum(self._location_guards(), 0.0), log_density)

    def _location_guards(self) -> tuple[Array, ...]:
        """Return the guard that refuses a moving location of a point mass, if there can be one."""
        constant = any_of([structural_zeros(x) for x in self.dispersions])
        location = None if constant is None else self._location()
        return (location_guard(constant, location),) if isinstance(location, Expr) else ()

    def _location(self) -> Array:
        """Return the constant that an element draws if its dispersion is 0."""
        return 0.0

    def _as_value(self, value: Array) -> Any:
        """Convert the argument of `log_prob` or `cdf` to the float type that the formulas need."""
        return as_float(value)

    def _with_atoms(self, x: Array) -> Any:
        """Mark a draw or a moment, so that interval analysis lets it reach its bounds where a dispersion can be 0."""
        return with_atoms(x, [dispersion for dispersion in self.dispersions if may_vanish(dispersion)])

    def _raise_undefined(self, method: str) -> NoReturn:
        raise GraphError(f"As a subclass of `scg.Distribution`, {type(self).__name__} must define `{method}`.")

    def _raise_no_closed_form(self, what: str, sampled: str = "a cost on a draw") -> NoReturn:
        raise GraphError(f"{type(self).__name__} has no closed form for its {what}. Estimate it with {sampled}.")

    def _check_shape(self, shape: Shape) -> None:
        """Refuse a value that does not end in `event_shape`, or that would pair a column with a row."""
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
        """Return x for each element of the batch, in the graph's float type."""
        x = downcast(as_float(x))
        shape = broadcast_shapes(x.shape, self.batch_shape + event_shape)
        if x.shape == shape:
            return x
        return np.broadcast_to(x, shape) if isinstance(x, Expr) else np.full(shape, x)

    def __repr__(self) -> str:
        return f"{type(self).__name__}{list(self.batch_shape + self.event_shape) or ''}"


class TwoTailed(Distribution):
    """A family that gives `cdf` and `sf` by one formula, with a flag for the tail."""

    def _tail(self, value: Array, upper: bool) -> Array:
        """Return P(X > value) if `upper`, and otherwise P(X ≤ value), for a value within the support."""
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
    """Return the class that defines a distribution's density, and so its closed forms. It may be a parent class."""
    return next(cls for cls in type(distribution).__mro__ if {"log_density", "z_log_density"} & vars(cls).keys())


def support_requirements(distribution: Distribution, draw: Expr) -> list[Requirement]:
    """Return the check that a user-defined distribution's draw lies within its `bounds`, on which proofs rely."""
    outside = distribution.outside(draw) if distribution.is_users_own else None
    what = f"A draw of {type(distribution).__name__} lies outside its own `bounds`"
    return [] if outside is None else [Requirement(as_float(outside), NEVER, what)]
