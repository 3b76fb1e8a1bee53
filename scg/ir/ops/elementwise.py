"""The elementwise primitives: one row each, with its NumPy function, derivative, smoothness and range."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd import make_vjp
from scipy import special

from scg._utils.arrays import as_array
from scg.ir.expr import BOOL, CONSTANT, INT, NO_CONTEXT, Array, Expr, Primitive, Type, constant, value_of
from scg.ir.interval import NONNEGATIVE, POSITIVE, REAL, UNIT, Interval
from scg.ir.ops.shapes import aligned_axes, broadcast_shapes, pad_batched, scalar_of, sum_to
from scg.ir.protocol import HANDLERS

RangeOf = Callable[[Expr], Interval]
Discontinuity = Callable[[Expr, RangeOf], Sequence[Expr]]


def promote(operands: Sequence[Array], least: str = "b") -> list[Expr]:
    """The operands as expressions of one dtype, of at least the kind `least`: "b", "i" or "f".

    Constants take the dtype of the nodes beside them, so float32 holds throughout.
    """
    dtype, context, kinds = BOOL, NO_CONTEXT, least
    operands = [x if isinstance(x, Expr) else as_operand(x) for x in operands]
    for x in operands:
        kinds += x.dtype.kind
        if isinstance(x, Expr):
            if x.context is not NO_CONTEXT:
                context = x.context
            if x.dtype.kind in "fu" and x.dtype.itemsize > dtype.itemsize:
                dtype = x.dtype
    if dtype == BOOL:
        dtype = context.dtype if "f" in kinds else INT if "i" in kinds else BOOL
    return [cast(x, dtype) if isinstance(x, Expr) else constant(x, dtype) for x in operands]


def as_operand(x: Array) -> Any:
    """An expression if x is one, or is a list that holds one; else a NumPy array."""
    if isinstance(x, Expr):
        return x
    if isinstance(x, list | tuple) and any(isinstance(item, Expr | list | tuple) for item in x):
        items = [as_operand(item) for item in x]
        if any(isinstance(item, Expr) for item in items):
            return np.stack(items)
    return as_array(x, "An operand")


def as_expr(x: Array, least: str = "b") -> Expr:
    return x if isinstance(x, Expr) and x.dtype.kind == "f" else promote([x], least)[0]


class Elementwise(Primitive):
    """`partials` has a function of (result, *args) for each argument, or is None for a step function."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        partials: Sequence[Callable[..., Any] | None] | None = None,
        interval: Callable[..., Interval] | Interval = REAL,
        *,
        label: str | None = None,
        domain: Interval = REAL,
        partial_domain: bool = False,
        least: str = "f",
        result: np.dtype | None = None,
        linear: Sequence[int] = (),
        masks: Sequence[int] = (),
        jumps: Discontinuity | None = None,
        poles: Discontinuity | None = None,
        regular: Callable[..., bool] | None = None,
        lower: Callable[..., Expr] | None = None,
    ) -> None:
        super().__init__(name, label)
        self.function, self.partials, self.range_rule = function, partials, interval
        self.domain = domain  # of the first argument; outside it, the result is NaN
        self.partial_domain = partial_domain  # whether other arguments can make it NaN too
        self.least, self.result, self.linear_in, self.masked = least, result, linear, masks
        self.jump_rule, self.pole_rule, self.lowering = jumps, poles, lower
        self.regular_rule = regular  # whether the arguments' ranges keep all slopes finite, if `domain` does not say
        if isinstance(function, np.ufunc):
            HANDLERS[function] = self

    def __call__(self, *operands: Array) -> Any:
        operands = tuple(map(as_operand, operands))
        if any(isinstance(x, Expr) for x in operands):
            return self.make(*promote(operands, self.least))
        with np.errstate(all="ignore"):
            return self.function(*(x * 1.0 if self.least == "f" else x for x in operands))

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        return broadcast_shapes(*[arg.shape for arg in args]), self.result or args[-1].dtype

    def evaluate(self, e: Expr, *values: Any) -> Any:
        return self.function(*values)

    def differentiable(self, e: Expr, i: int) -> bool:
        return e.is_float and self.partials is not None and self.partials[i] is not None

    def is_linear(self, e: Expr, i: int) -> bool:
        return i in self.linear_in and e.is_float

    def masks(self, e: Expr, i: int) -> bool:
        return i in self.masked

    def partial_derivative(self, e: Expr, i: int) -> Array:
        """The partial derivative in argument i: an expression, or a number."""
        return self.partials[i](e, *e.args)  # type: ignore[index, misc]

    def is_ever_singular(self, e: Expr) -> bool:
        """Whether finite arguments can make a slope infinite or undefined."""
        return self.may_be_singular(e, lambda x: x.op.interval(x) if x.op is CONSTANT else REAL)

    def may_be_singular(self, e: Expr, range_of: RangeOf) -> bool:
        """The same, for arguments within their ranges."""
        if self.regular_rule:
            return not self.regular_rule(*map(range_of, e.args))
        if self.partial_domain or not range_of(e.args[0]).within(self.domain.interior):
            return True
        return self.has_poles and not all(range_of(arg).within(POSITIVE) for arg in e.args)

    @property
    def is_extreme(self) -> bool:
        return self.display_name.startswith(("maximum", "minimum"))

    @property
    def has_poles(self) -> bool:
        """Whether its slope is unbounded near its jumps, as that of the gamma function is. A remainder's is not."""
        return self.jump_rule is not None and self.partials is not None and self.name not in ("mod", "fmod", "wrap")

    def times_slope(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        """For a tangent or a cotangent. With `masked`, its zeros win over a slope that is not finite."""
        partial = self.partial_derivative(e, i)
        if not isinstance(partial, Expr):
            return g if partial == 1 else -g if partial == -1 else g * partial
        if partial.dtype == BOOL or (partial.op is CAST and partial.args[0].dtype == BOOL):
            return where(partial if partial.dtype == BOOL else partial.args[0], g, 0.0)
        if self.is_extreme:  # the loser gets nothing, even of an infinite slope
            return absorbing_mul(partial, g)
        return outcome_mul(g, partial) if masked else g * partial

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        return sum_to(self.times_slope(e, i, g, masked), e.args[i].shape)

    def batch(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool]) -> Expr:
        return self.make(*[pad_batched(x, e.ndim) if b else x for x, b in zip(args, batched)], attr=e.attr)

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        return aligned_axes(e.args[i].shape, e.shape)

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        if e.dtype == BOOL:
            return UNIT
        return self.range_rule if isinstance(self.range_rule, Interval) else self.range_rule(*ranges)

    def jumps(self, e: Expr, range_of: RangeOf) -> Sequence[Expr]:
        if self.jump_rule:
            return self.jump_rule(e, range_of)
        return e.args if self.partials is None else ()

    def poles(self, e: Expr, range_of: RangeOf) -> Sequence[Expr]:
        return self.pole_rule(e, range_of) if self.pole_rule else ()

    def lower(self, e: Expr) -> Expr | None:
        return self.lowering(*e.args) if self.lowering else None


class _Cast(Elementwise):
    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        return args[0].shape, attr

    def evaluate(self, e: Expr, *values: Any) -> Any:
        return values[0].astype(e.dtype)

    def differentiable(self, e: Expr, i: int) -> bool:
        return e.is_float and e.args[0].is_float

    def partial_derivative(self, e: Expr, i: int) -> Array:
        return 1

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        return cast(g, e.args[0].dtype)

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        return UNIT if e.dtype == BOOL else ranges[0] if e.is_float else _rounded(np.trunc)(ranges[0])

    def jumps(self, e: Expr, range_of: RangeOf) -> Sequence[Expr]:
        return () if e.is_float else e.args


CAST = _Cast("cast", np.astype, label="astype")


def cast(x: Array, dtype: np.dtype) -> Any:
    if not isinstance(x, Expr):
        return np.asarray(x).astype(dtype, copy=False)
    return x if x.dtype == dtype else CAST.make(x, attr=dtype)


class _Select(Elementwise):
    """The first argument is a condition, and takes no part in promotion."""

    def __call__(self, *operands: Array) -> Any:
        condition, *others = map(as_operand, operands)
        if not any(isinstance(x, Expr) for x in (condition, *others)):
            return self.function(condition, *others)[()]
        test = cast(as_expr(condition), BOOL)
        return self.make(test, *promote([test, *others])[1:])


def _stock(function: Callable[..., Any]) -> list[Callable[..., Any]]:
    """autograd's own derivative of a function of one argument."""
    return [lambda y, x: make_vjp(function)(x)[0](1.0)]


def rising(ufunc: np.ufunc, partial: Any = None, domain: Interval = REAL, name: str = "", **rules: Any) -> Elementwise:
    partials = [partial] if partial else _stock(getattr(anp, ufunc.__name__))
    rules |= {"label": ufunc.__name__, "domain": domain}
    return Elementwise(name or ufunc.__name__, ufunc, partials, lambda x: x.meet(domain).through(ufunc), **rules)


def _smooth(ufunc: np.ufunc, interval: Interval, **rules: Any) -> Elementwise:
    return Elementwise(ufunc.__name__, ufunc, _stock(getattr(anp, ufunc.__name__)), interval, **rules)


def _test(ufunc: np.ufunc) -> Elementwise:
    """A comparison is no jump if the ranges of its sides decide it."""

    def jumps(e: Expr, range_of: RangeOf) -> Sequence[Expr]:
        a, b = map(range_of, e.args)
        below = a.high < b.low or (ufunc is np.less_equal and a.high == b.low)
        above = a.low > b.high or (ufunc is np.less and a.low == b.high)
        return () if below or above else e.args

    return Elementwise(ufunc.__name__, ufunc, least="b", result=BOOL, jumps=jumps)


def _rounded(rounding: Callable[[float], Any]) -> Callable[[Interval], Interval]:
    return lambda x: Interval.closed(float(rounding(x.low[0])), float(rounding(x.high[0])))


def _power_range(x: Interval, p: Interval) -> Interval:
    if p.low == p.high and p.low[0] != 0:
        n = p.low[0]
        base = x.magnitude() if n % 2 == 0 else x if n % 2 == 1 else x.meet(NONNEGATIVE)
        image = base.through(lambda value: np.power(value, abs(n)))
        return image if n > 0 else image.inverse()
    return POSITIVE if x.within(POSITIVE) else NONNEGATIVE if x.within(NONNEGATIVE) else REAL


def _power_slope(y: Expr, x: Expr, p: Expr) -> Expr:
    n = scalar_of(p)
    if n is None:
        return absorbing_mul(p, x ** (p - 1))
    return constant(n, y.dtype) if n in (0, 1) else 2 * x if n == 2 else n * x ** (n - 1)


def is_clear_of_zero(x: Interval) -> bool:
    """An open end at 0 is not enough, as the exponential of a masked logit reaches it."""
    return x.low[0] > 0 or x.high[0] < 0


def _power_is_regular(x: Interval, p: Interval) -> bool:
    is_polynomial = p.low == p.high and p.low[0] >= 0 and p.low[0] % 1 == 0
    return is_polynomial or is_clear_of_zero(x)


def unless_within(safe: Interval) -> Discontinuity:
    return lambda e, range_of: () if all(range_of(arg).within(safe) for arg in e.args) else e.args


def _branch_cut(e: Expr, range_of: RangeOf) -> Sequence[Expr]:
    y, x = map(range_of, e.args)
    return () if x.within(POSITIVE) or y.excludes_zero else e.args


def _share(first: Expr, second: Expr) -> Expr:
    """The derivative of the maximum in its first argument. A tie is split, so max(x, x) has slope 1."""
    return where(first > second, 1.0, 0.5 * cast(first == second, first.dtype))


def _absorbing_mul(weight: Any, x: Any) -> Any:
    return np.where(weight == 0, weight, weight * x)


def _lower_absorbing_mul(weight: Expr, x: Expr) -> Expr:
    known = scalar_of(weight)
    plain = bool(known) or (x.op is CONSTANT and np.isfinite(value_of(x)).all())
    return weight * x if plain else where(weight == 0, 0.0, weight * x)


def _chain(g: Array, slope: Array) -> Array:
    return where((g == 0) | (slope == 0), 0.0, g * slope)


def _unless_excluded(z: Expr, weight: Expr, x: Expr) -> Expr:
    return where((weight == 0) & ~np.isfinite(x), 0.0, x)


def _nan_if(condition: Array, x: Array) -> Array:
    return where(condition, np.nan, np.zeros_like(x))


def _tail(x: Expr) -> Array:
    """The one exponential that softplus(±x) and sigmoid(±x) share."""
    return np.exp(-np.abs(x))


def _versine(x: Array) -> Array:
    return 2 * np.square(np.sin(0.5 * x))


def _wrap(x: Array) -> Array:
    return x - 2 * math.pi * np.rint(x * (0.5 / math.pi))


def _gap(x: Expr, y: Expr) -> Expr:
    return where(np.isnan(x - y), 0.0, x - y)  # equal infinities have no difference


_ONE, _MINUS_ONE = (lambda *_: 1), (lambda *_: -1)
_ABOVE_MINUS_ONE, _WITHIN_ONE = Interval.closed(-1.0, math.inf), Interval.closed(-1.0, 1.0)
_FROM_ONE, ONE_TURN = Interval.closed(1.0, math.inf), Interval.closed(-math.pi, math.pi)
_PRODUCT = [lambda z, x, y: y, lambda z, x, y: x]

# fmt: off
add = Elementwise("add", np.add, [_ONE, _ONE], Interval.plus, least="b", linear=(0, 1))
subtract = Elementwise("subtract", np.subtract, [_ONE, _MINUS_ONE], lambda x, y: x.plus(y.negated()),
                       least="i", linear=(0, 1))
negative = Elementwise("negative", np.negative, [_MINUS_ONE], Interval.negated, least="i", linear=(0,))
multiply = Elementwise("multiply", np.multiply, _PRODUCT, Interval.times, least="b", linear=(0, 1))
# A product in which a weight of zero wins over NaN and infinity.
absorbing_mul = Elementwise("absorbing_mul", _absorbing_mul, _PRODUCT,
                            Interval.times, label="weigh", linear=(0, 1), masks=(1,), lower=_lower_absorbing_mul)
# The same for a weight that is a probability: an excluded outcome stays excluded, and adds no slope.
outcome_mul = Elementwise("outcome_mul", _absorbing_mul, [_unless_excluded, _PRODUCT[1]],
                          Interval.times, label="expect", linear=(0, 1), masks=(1,), lower=_lower_absorbing_mul)
# A cotangent times a slope, of which either wins if it is zero.
chain = Elementwise("chain", _chain, [_unless_excluded, _PRODUCT[1]], Interval.times, masks=(0, 1), lower=_chain)
divide = Elementwise("divide", np.divide, [lambda z, x, y: 1 / y, lambda z, x, y: -z * (1 / y)],
                     lambda x, y: x.times(y.inverse()), linear=(0,), poles=lambda e, _: e.args[1:],
                     regular=lambda x, y: y.excludes_zero)
power = Elementwise("power", np.power, [_power_slope, lambda y, x, p: absorbing_mul(y, np.log(x))], _power_range,
                    poles=lambda e, range_of: () if range_of(e.args[1]).within(NONNEGATIVE) else e.args[:1],
                    regular=_power_is_regular)
absolute = Elementwise("absolute", np.absolute, [lambda y, x: np.sign(x)], Interval.magnitude, label="abs", least="i")
maximum = Elementwise("maximum", np.maximum, [lambda z, x, y: _share(x, y), lambda z, x, y: _share(y, x)],
                      lambda x, y: Interval(max(x.low, y.low), max(x.high, y.high)), least="b", masks=(0, 1))
minimum = Elementwise("minimum", np.minimum, [lambda z, x, y: _share(y, x), lambda z, x, y: _share(x, y)],
                      lambda x, y: Interval(min(x.low, y.low), min(x.high, y.high)), least="b", masks=(0, 1))
where: Elementwise = _Select("where", np.where, [None, lambda z, c, x, y: c, lambda z, c, x, y: ~c],
                lambda c, x, y: x.hull(y), linear=(1, 2), masks=(1, 2))
# A log-density that is −∞ where the condition holds: outside the support.
exclude = _Select("exclude", lambda outside, x: np.where(outside, -np.inf, x), [None, lambda z, c, x: ~c],
                  label="log_prob", linear=(1,), masks=(1,), lower=lambda outside, x: where(outside, -np.inf, x))
# The last argument. Where the condition holds, it is a special case whose slope in the second argument is unknown.
special_case = _Select("special_case", lambda at, x, y: np.broadcast_arrays(at, x, y)[2],
                       [None, lambda z, at, x, y: unknown_slope(at, x), _ONE], lambda at, x, y: y,
                       masks=(1,), regular=lambda *_: False, lower=lambda at, x, y: y)
unknown_slope: Elementwise = _Select("unknown_slope", _nan_if, [None, lambda z, at, x: z],
                                     label="special_case", masks=(1,), lower=_nan_if)

exp = rising(np.exp, lambda y, x: y)
expm1 = rising(np.expm1, lambda y, x: np.exp(x))
log = rising(np.log, domain=NONNEGATIVE)
log1p = rising(np.log1p, domain=_ABOVE_MINUS_ONE)
sqrt = rising(np.sqrt, lambda y, x: 0.5 / y, NONNEGATIVE, regular=is_clear_of_zero)
cbrt = rising(np.cbrt, lambda y, x: 1 / (3 * y * y), regular=is_clear_of_zero)
tanh = rising(np.tanh, lambda y, x: (1 - y) * (1 + y))
sinh, arctan, arcsinh = rising(np.sinh), rising(np.arctan), rising(np.arcsinh)
arcsin, arctanh = rising(np.arcsin, domain=_WITHIN_ONE), rising(np.arctanh, domain=_WITHIN_ONE)
sin, cos = _smooth(np.sin, _WITHIN_ONE), _smooth(np.cos, _WITHIN_ONE)
tan = _smooth(np.tan, REAL, jumps=unless_within(Interval.open(-math.pi / 2, math.pi / 2)))
cosh, arccosh = _smooth(np.cosh, _FROM_ONE), _smooth(np.arccosh, NONNEGATIVE, domain=_FROM_ONE)
arccos = _smooth(np.arccos, Interval.closed(0.0, math.pi), domain=_WITHIN_ONE)
# 1 − cos x, without the cancellation; and the same angle within ±π.
versine = Elementwise("versine", _versine, [lambda y, x: np.sin(x)], Interval.closed(0.0, 2.0), lower=_versine)
wrap = Elementwise("wrap", _wrap, [_ONE], ONE_TURN, jumps=unless_within(ONE_TURN), lower=_wrap)
hypot = Elementwise("hypot", np.hypot, [lambda z, x, y: chain(1 / z, x), lambda z, x, y: chain(1 / z, y)],
                    lambda x, y: x.squared().plus(y.squared()).through(np.sqrt))
arctan2 = Elementwise("arctan2", np.arctan2,
                      [lambda z, y, x: x / (x * x + y * y), lambda z, y, x: -y / (x * x + y * y)],
                      ONE_TURN,
                      jumps=_branch_cut)
mod = Elementwise("mod", np.mod, [_ONE, lambda z, x, y: -(x // y)], lambda x, y: y.hull(Interval.closed(0, 0)),
                  least="i", jumps=lambda e, _: e.args)

sigmoid: Elementwise = rising(special.expit, lambda y, x: y * sigmoid(-x), name="sigmoid",
                  lower=lambda x: where(x >= 0, 1.0, _tail(x)) * (1 / (1 + _tail(x))))
softplus: Elementwise = Elementwise(
    "softplus", lambda x: np.logaddexp(0, x), [lambda y, x: sigmoid(x)], lambda x: x.through(softplus),
    lower=lambda x: np.maximum(x, 0) + np.log1p(_tail(x)))
logaddexp = Elementwise(
    "logaddexp", np.logaddexp, [lambda z, x, y: sigmoid(_gap(x, y)), lambda z, x, y: sigmoid(-_gap(x, y))],
    lambda x, y: Interval(max(x.low, y.low), REAL.high),
    lower=lambda x, y: np.maximum(x, y) + np.log1p(_tail(_gap(x, y))))
# A draw that rounding may have taken just outside its support, moved back in.
within = Elementwise("within", np.clip, [_ONE, None, None], lambda x, *_: x, lower=np.clip)

floor, ceil, rint, trunc = (Elementwise(f.__name__, f, None, _rounded(f), least="i")
                            for f in (np.floor, np.ceil, np.rint, np.trunc))
sign = Elementwise("sign", np.sign, None, _WITHIN_ONE, least="i",
                   lower=lambda x: where(x > 0, 1, where(x < 0, -1, x)))
floor_divide = Elementwise("floor_divide", np.floor_divide, least="i")
less, less_equal, equal, not_equal = map(_test, (np.less, np.less_equal, np.equal, np.not_equal))
bitwise_and, bitwise_or, bitwise_xor, invert = (
    Elementwise(f.__name__, f, least="b") for f in (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert))
left_shift, right_shift = (Elementwise(f.__name__, f, least="i") for f in (np.left_shift, np.right_shift))
# fmt: on
