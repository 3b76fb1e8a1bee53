"""The elementwise primitives, each with its NumPy function, derivative, range, smoothness and lowering."""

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
from scg.ir.ops.shapes import Rearrangement, aligned_axes, broadcast_shapes, pad_batched, scalar_of, sum_to
from scg.ir.protocol import HANDLERS
from scg.ir.smoothness import (
    DISCONTINUOUS,
    SMOOTH,
    SMOOTH_IF_VALID,
    UNDECLARED,
    ArgumentFacts,
    SmoothExcept,
    at_origin,
    at_tie,
    at_zero,
    nowhere,
    require_function,
)

RangeOf = Callable[[Expr], Interval]


def promote(operands: Sequence[Array], least: str = "b") -> list[Expr]:
    """Return the operands as expressions of one dtype, of at least the kind `least`: "b", "i" or "f".

    Constants take the dtype of the nodes beside them, so a float32 graph stays in float32.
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
    """Return an expression if x is one or is a list that holds one, and otherwise a NumPy array."""
    if isinstance(x, Expr):
        return x
    if isinstance(x, list | tuple) and any(isinstance(item, Expr | list | tuple) for item in x):
        items = [as_operand(item) for item in x]
        if any(isinstance(item, Expr) for item in items):
            return np.stack(items)
    return as_array(x, "An operand")


def as_expr(x: Array, least: str = "b") -> Expr:
    """Return x as an expression of at least the kind `least`: "b", "i" or "f"."""
    return x if isinstance(x, Expr) and x.dtype.kind == "f" else promote([x], least)[0]


class Elementwise(Primitive):
    """A function that applies to each element by itself, and broadcasts its arguments as NumPy does.

    Call it on expressions or on plain arrays. To add one, assign it to a variable of the same name in a module of
    this folder, by which pickles find it:

        def _elu(x):
            return np.where(x > 0, x, np.expm1(x))

        elu = Elementwise(
            "elu",
            _elu,
            partials=[lambda y, x: np.where(x > 0, 1.0, np.exp(x))],
            interval=Interval.open(-1.0, np.inf),
            smoothness=SmoothExcept(curvature_jumps=at_zero),
            lower=_elu,
        )

    The partials and `lower` receive expressions, so they may use only what works on nodes. Second derivatives come
    from differentiating the partials, so a partial's own derivative must be right too.

    Args:
        name: Its unique name.
        function: Computes it on NumPy arrays. If this is a ufunc, calling that on a node gives this primitive.
        partials: For each argument, a function of (result, *arguments) that gives the partial derivative, or None if
            no derivative passes to that argument. None in place of the list means a step function.
        interval: A range that holds the result, or a function that gives one from the arguments' ranges.
        smoothness: Where it is not smooth; see `scg.ir.smoothness`. By default it may jump anywhere, so a draw before
            it uses the score-function estimator, and the gradient in a parameter that reaches it is refused.
        lower: Computes it from other primitives, which compile. Without this, a back end that has no code of its own
            for it calls `function`.
        label: What error messages call it, if not its name.
        least: The least kind to which arguments are promoted: "b" for boolean, "i" for integer, or "f" for float.
        result: The result's dtype, if it is not that of the arguments.
        linear: The arguments in which it is linear.
        masks: The arguments of which it may ignore some elements, even if they are NaN.
        selects: Whether the result is the greater or the lesser argument, and a tie splits the derivative equally.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        partials: Sequence[Callable[..., Any] | None] | None = None,
        interval: Callable[..., Interval] | Interval = REAL,
        *,
        smoothness: SmoothExcept = UNDECLARED,
        lower: Callable[..., Expr] | None = None,
        label: str | None = None,
        least: str = "f",
        result: np.dtype | None = None,
        linear: Sequence[int] = (),
        masks: Sequence[int] = (),
        selects: bool = False,
    ) -> None:
        super().__init__(name, label)
        self.function, self.partials, self.range_rule = function, partials, interval
        self.smoothness, self.lowering, self.selects = smoothness, lower, selects
        self.least, self.result, self.linear_in, self.masked = least, result, linear, masks
        self._check_declaration()
        if isinstance(function, np.ufunc):
            HANDLERS[function] = self

    def _check_declaration(self) -> None:
        """Raise now for an argument that would otherwise fail deep in the compiler."""
        name, partials = f"the primitive `{self.name}`", self.partials
        if not isinstance(self.smoothness, SmoothExcept):
            raise TypeError(f"`smoothness` of {name} must be a `SmoothExcept`, not {self.smoothness!r}.")
        if partials is None and self.smoothness.jumps is nowhere:
            raise ValueError(f"`{self.name}` is declared continuous, so it needs its partial derivatives.")
        if not isinstance(partials, list | tuple | None):
            raise TypeError(f"`partials` of {name} must be a list, with an entry for each argument.")
        count = None if partials is None else len(partials)
        arguments = "its arguments" if count is None else f"{count} argument{'s' * (count != 1)}, one for each partial"
        require_function(self.function, count, f"`function` of {name}", arguments)
        for partial in partials or ():
            if partial is not None:
                require_function(partial, count and count + 1, f"Each partial of {name}", "(result, *arguments)")
        if self.lowering is not None:
            require_function(self.lowering, count, f"`lower` of {name}", arguments)
        if not isinstance(self.range_rule, Interval):
            ranges = "its arguments' ranges, or be like `Interval.closed(0, 1)`"
            require_function(self.range_rule, count, f"`interval` of {name}", ranges)
        if self.least not in ("b", "i", "f"):
            raise ValueError(f'`least` of {name} must be "b", "i" or "f", not {self.least!r}.')
        for word, places in (("linear", self.linear_in), ("masks", self.masked)):
            if not isinstance(places, Sequence) or (count and any(i not in range(count) for i in places)):
                raise TypeError(f"`{word}` of {name} must list positions of its arguments, not be {places!r}.")
        if self.smoothness.joint is at_tie and count == 1:
            raise ValueError(f"`at_tie` compares two arguments, but {name} has one.")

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
        """Return the partial derivative in argument i, as an expression or a number."""
        return self.partials[i](e, *e.args)  # type: ignore[index, misc]

    def is_ever_singular(self, e: Expr) -> bool:
        """Return whether any finite arguments can make a partial derivative infinite or undefined."""
        return self.may_be_singular(e, lambda x: x.op.interval(x) if x.op is CONSTANT else REAL)

    def may_be_singular(self, e: Expr, range_of: RangeOf) -> bool:
        """Return whether arguments within their ranges can make a partial derivative infinite or undefined."""
        return self.partials is not None and self.smoothness.may_be_singular(e, range_of)

    def times_derivative(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        """Multiply a tangent or cotangent g by the partial derivative in argument i.

        If `masked`, the product is zero wherever g is, even if the derivative is not finite.
        """
        partial = self.partial_derivative(e, i)
        if not isinstance(partial, Expr):
            return g if partial == 1 else -g if partial == -1 else g * partial
        if partial.dtype == BOOL or (partial.op is CAST and partial.args[0].dtype == BOOL):
            return where(partial if partial.dtype == BOOL else partial.args[0], g, 0.0)
        if self.selects:  # the argument that loses gets zero, even of an infinite cotangent
            return absorbing_mul(partial, g)
        return outcome_mul(g, partial) if masked else g * partial

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        return sum_to(self.times_derivative(e, i, g, masked), e.args[i].shape)

    def batch(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool]) -> Expr:
        return self.make(*[pad_batched(x, e.ndim) if b else x for x, b in zip(args, batched)], attr=e.attr)

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        return aligned_axes(e.args[i].shape, e.shape)

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        return UNIT if e.dtype == BOOL else self.image(*ranges)

    def image(self, *ranges: Interval) -> Interval:
        """Return a range that holds the function's values on these ranges of its arguments."""
        return self.range_rule if isinstance(self.range_rule, Interval) else self.range_rule(*ranges)

    def lower(self, e: Expr) -> Expr | None:
        return self.lowering(*e.args) if self.lowering else None


def is_piecewise(e: Expr) -> bool:
    """Return whether e is an elementwise function made of pieces, and so may turn back or be constant in part."""
    declared = e.op.smoothness
    return isinstance(e.op, Elementwise) and not (declared.kinks is nowhere and declared.curvature_jumps is nowhere)


class _Cast(Elementwise):
    """Conversion to the dtype in attr."""

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        return args[0].shape, attr

    def evaluate(self, e: Expr, *values: Any) -> Any:
        return values[0].astype(e.dtype)

    def differentiable(self, e: Expr, i: int) -> bool:
        return e.is_float and e.args[0].is_float

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        return cast(g, e.args[0].dtype)

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        return UNIT if e.dtype == BOOL else ranges[0] if e.is_float else _rounded(np.trunc)(ranges[0])


CAST = _Cast(
    "cast", np.astype, [lambda *_: 1], smoothness=SmoothExcept(jumps=lambda e, _: not e.is_float), label="astype"
)


def cast(x: Array, dtype: np.dtype) -> Any:
    """Convert an expression or an array to a dtype."""
    if not isinstance(x, Expr):
        return np.asarray(x).astype(dtype, copy=False)
    return x if x.dtype == dtype else CAST.make(x, attr=dtype)


class _Subtract(Elementwise):
    def may_fold(self, e: Expr) -> bool:
        """1 − y stays whole for a tiny y, as in a table of enumerated outcomes, so that its complement keeps y."""
        y = value_of(e.args[1])
        return not (e.is_float and y.size > 1 and np.all(value_of(e.args[0]) == 1) and np.any((y > 0) & (y < 1e-4)))


class _Select(Elementwise):
    """An elementwise primitive whose first argument is a condition, which takes no part in promotion."""

    def __call__(self, *operands: Array) -> Any:
        condition, *others = map(as_operand, operands)
        if not any(isinstance(x, Expr) for x in (condition, *others)):
            return self.function(condition, *others)[()]
        test = cast(as_expr(condition), BOOL)
        return self.make(test, *promote([test, *others])[1:])


def _autograd_partials(ufunc: np.ufunc) -> list[Callable[..., Any]]:
    """Return autograd's own derivative of a function of one argument."""
    function = getattr(anp, ufunc.__name__)
    return [lambda y, x: make_vjp(function)(x)[0](1.0)]


def increasing(
    ufunc: np.ufunc, smoothness: SmoothExcept, partial: Any = None, name: str = "", **rules: Any
) -> Elementwise:
    """Return the primitive for a strictly increasing ufunc, whose range follows from its argument's."""
    domain = smoothness.domain
    assert isinstance(domain, Interval)
    partials = [partial] if partial else _autograd_partials(ufunc)
    rules |= {"label": ufunc.__name__, "smoothness": smoothness}
    return Elementwise(name or ufunc.__name__, ufunc, partials, lambda x: x.meet(domain).through(ufunc), **rules)


def _unary(ufunc: np.ufunc, smoothness: SmoothExcept, interval: Interval) -> Elementwise:
    return Elementwise(ufunc.__name__, ufunc, _autograd_partials(ufunc), interval, smoothness=smoothness)


def _comparison(ufunc: np.ufunc) -> Elementwise:
    """Return the primitive for a comparison, which jumps unless the ranges of its sides decide it."""

    def is_undecided(e: Expr, facts: ArgumentFacts) -> bool:
        a, b = map(facts.range_of, e.args)
        below = a.high < b.low or (ufunc is np.less_equal and a.high == b.low)
        above = a.low > b.high or (ufunc is np.less and a.low == b.high)
        return not (below or above)

    return Elementwise(ufunc.__name__, ufunc, smoothness=SmoothExcept(jumps=is_undecided), least="b", result=BOOL)


def _step_function(ufunc: np.ufunc, least: str, interval: Any = REAL, **rules: Any) -> Elementwise:
    return Elementwise(ufunc.__name__, ufunc, None, interval, smoothness=DISCONTINUOUS, least=least, **rules)


def _rounded(rounding: Callable[[float], Any]) -> Callable[[Interval], Interval]:
    """Return the range rule of a rounding function."""
    return lambda x: Interval.closed(float(rounding(x.low[0])), float(rounding(x.high[0])))


def _power_range(x: Interval, p: Interval) -> Interval:
    if p.low == p.high and p.low[0] != 0:
        n = p.low[0]
        base = x.magnitude() if n % 2 == 0 else x if n % 2 == 1 else x.meet(NONNEGATIVE)
        image = base.through(lambda value: np.power(value, abs(n)))
        return image if n > 0 else image.inverse()
    return POSITIVE if x.within(POSITIVE) else NONNEGATIVE if x.within(NONNEGATIVE) else REAL


def _power_partial(y: Expr, x: Expr, p: Expr) -> Expr:
    n = scalar_of(p)
    if n is None:
        return absorbing_mul(p, x ** (p - 1))
    return constant(n, y.dtype) if n in (0, 1) else 2 * x if n == 2 else n * x ** (n - 1)


def is_clear_of_zero(x: Interval) -> bool:
    """Return whether the range keeps a distance from 0. An open end at 0 does not: exp(−∞) reaches it."""
    return x.low[0] > 0 or x.high[0] < 0


def _power_has_finite_derivative(x: Interval, p: Interval) -> bool:
    is_polynomial = p.low == p.high and p.low[0] >= 0 and p.low[0] % 1 == 0
    return is_polynomial or is_clear_of_zero(x)


def _is_whole(e: Expr) -> bool:
    """Return whether e's form shows that all of its elements are whole numbers."""
    while e.is_float and (e.op is CAST or (isinstance(e.op, Rearrangement) and len(e.args) == 1)):
        e = e.args[0]
    return not e.is_float or (e.op is CONSTANT and bool(np.all(np.floor(value_of(e)) == value_of(e))))


def _power_has_cusp(e: Expr, facts: ArgumentFacts) -> bool:
    """Return whether the base may touch zero under a fractional exponent below 1, as in `(x * x) ** 0.5`."""
    x, p = e.args
    return not _is_whole(p) and facts.range_of(p).low < (1.0, 0) and not facts.keeps_sign(x)


def _at_branch_cut(e: Expr, facts: ArgumentFacts) -> bool:
    y, x = map(facts.range_of, e.args)
    return not (x.within(POSITIVE) or y.excludes_zero)


def _maximum_partial(first: Expr, second: Expr) -> Expr:
    """Return the maximum's derivative in its first argument. A tie is split, so that of max(x, x) is 1."""
    return where(first > second, 1.0, 0.5 * cast(first == second, first.dtype))


def _absorbing_mul(weight: Any, x: Any) -> Any:
    return np.where(weight == 0, weight, weight * x)


def _lower_absorbing_mul(weight: Expr, x: Expr) -> Expr:
    known = scalar_of(weight)
    plain = bool(known) or (x.op is CONSTANT and np.isfinite(value_of(x)).all())
    return weight * x if plain else where(weight == 0, 0.0, weight * x)


def _chain(g: Array, partial: Array) -> Array:
    return where((g == 0) | (partial == 0), 0.0, g * partial)


def _unless_excluded(z: Expr, weight: Expr, x: Expr) -> Expr:
    """Return the derivative of weight · x in the weight: x, but 0 where a zero weight hides an x that is not finite."""
    return where((weight == 0) & ~np.isfinite(x), 0.0, x)


def _nan_if(condition: Array, x: Array) -> Array:
    return where(condition, np.nan, np.zeros_like(x))


def _exp_neg_abs(x: Expr) -> Array:
    """Return the one exponential that softplus(±x) and sigmoid(±x) share."""
    return np.exp(-np.abs(x))


def _versine(x: Array) -> Array:
    return 2 * np.square(np.sin(0.5 * x))


def _wrap(x: Array) -> Array:
    return x - 2 * math.pi * np.rint(x * (0.5 / math.pi))


def _difference(x: Expr, y: Expr) -> Expr:
    return where(np.isnan(x - y), 0.0, x - y)  # equal infinities have no difference


_ONE, _MINUS_ONE = (lambda *_: 1), (lambda *_: -1)
_ABOVE_MINUS_ONE, _WITHIN_ONE = Interval.closed(-1.0, math.inf), Interval.closed(-1.0, 1.0)
_FROM_ONE, ONE_TURN = Interval.closed(1.0, math.inf), Interval.closed(-math.pi, math.pi)
_PRODUCT = [lambda z, x, y: y, lambda z, x, y: x]

_POWER = SmoothExcept(
    poles=lambda e, facts: () if facts.range_of(e.args[1]).within(NONNEGATIVE) else e.args[:1],
    cusps=_power_has_cusp,
    domain=lambda e: REAL if _is_whole(e.args[1]) else NONNEGATIVE,
    finite_derivative=_power_has_finite_derivative,
)
_ON_WITHIN_ONE = SmoothExcept(domain=_WITHIN_ONE)

# fmt: off
add = Elementwise("add", np.add, [_ONE, _ONE], Interval.plus, smoothness=SMOOTH, least="b", linear=(0, 1))
subtract = _Subtract("subtract", np.subtract, [_ONE, _MINUS_ONE], lambda x, y: x.plus(y.negated()),
                     smoothness=SMOOTH, least="i", linear=(0, 1))
negative = Elementwise("negative", np.negative, [_MINUS_ONE], Interval.negated,
                       smoothness=SMOOTH, least="i", linear=(0,))
multiply = Elementwise("multiply", np.multiply, _PRODUCT, Interval.times, smoothness=SMOOTH, least="b", linear=(0, 1))
# A zero-absorbing multiply: weight · x, which is 0 where the weight is, even if x is NaN or infinite.
absorbing_mul = Elementwise("absorbing_mul", _absorbing_mul, _PRODUCT, Interval.times,
                            smoothness=SMOOTH, lower=_lower_absorbing_mul, label="multiply", linear=(0, 1), masks=(1,))
# The same for an outcome's probability and its value. An impossible outcome that is not finite adds no derivative.
outcome_mul = Elementwise("outcome_mul", _absorbing_mul, [_unless_excluded, _PRODUCT[1]], Interval.times,
                          smoothness=SMOOTH, lower=_lower_absorbing_mul, label="multiply", linear=(0, 1), masks=(1,))
# The chain rule's product of a cotangent and a derivative. It is 0 where either is, whatever the other holds.
chain = Elementwise("chain", _chain, [_unless_excluded, _PRODUCT[1]], Interval.times,
                    smoothness=SMOOTH, lower=_chain, label="multiply", masks=(0, 1))
divide = Elementwise(
    "divide", np.divide, [lambda z, x, y: 1 / y, lambda z, x, y: -z * (1 / y)], lambda x, y: x.times(y.inverse()),
    smoothness=SmoothExcept(poles=lambda e, _: e.args[1:], finite_derivative=lambda x, y: y.excludes_zero), linear=(0,))
power = Elementwise("power", np.power, [_power_partial, lambda y, x, p: absorbing_mul(y, np.log(x))], _power_range,
                    smoothness=_POWER)
absolute = Elementwise("absolute", np.absolute, [lambda y, x: np.sign(x)], Interval.magnitude,
                       smoothness=SmoothExcept(kinks=at_zero), label="abs", least="i")
maximum = Elementwise("maximum", np.maximum,
                      [lambda z, x, y: _maximum_partial(x, y), lambda z, x, y: _maximum_partial(y, x)],
                      lambda x, y: Interval(max(x.low, y.low), max(x.high, y.high)),
                      smoothness=SmoothExcept(kinks=at_tie), least="b", masks=(0, 1), selects=True)
minimum = Elementwise("minimum", np.minimum,
                      [lambda z, x, y: _maximum_partial(y, x), lambda z, x, y: _maximum_partial(x, y)],
                      lambda x, y: Interval(min(x.low, y.low), min(x.high, y.high)),
                      smoothness=SmoothExcept(kinks=at_tie), least="b", masks=(0, 1), selects=True)
# A selection is smooth in its branches. Its jump is that of the comparison that makes its condition.
where: Elementwise = _Select("where", np.where, [None, lambda z, c, x, y: c, lambda z, c, x, y: ~c],
                             lambda c, x, y: x.hull(y), smoothness=SMOOTH, linear=(1, 2), masks=(1, 2))
# exclude(outside, x) is a log-density x, made −∞ outside the support.
exclude = _Select("exclude", lambda outside, x: np.where(outside, -np.inf, x), [None, lambda z, c, x: ~c],
                  smoothness=SMOOTH, lower=lambda outside, x: where(outside, -np.inf, x),
                  label="log_prob", linear=(1,), masks=(1,))
# special_case(at, x, y) is y. Where `at` holds, y is a special case that says nothing of the derivative in x. That
# derivative is `unknown_slope`, which is NaN there, so that the call fails and can say why.
special_case = _Select(
    "special_case", lambda at, x, y: np.broadcast_arrays(at, x, y)[2],
    [None, lambda z, at, x, y: unknown_slope(at, x), _ONE], lambda at, x, y: y,
    smoothness=SmoothExcept(finite_derivative=lambda *_: False), lower=lambda at, x, y: y, masks=(1,))
unknown_slope: Elementwise = _Select("unknown_slope", _nan_if, [None, lambda z, at, x: z],
                                     smoothness=SMOOTH_IF_VALID, lower=_nan_if, label="special_case", masks=(1,))

exp = increasing(np.exp, SMOOTH, lambda y, x: y)
expm1 = increasing(np.expm1, SMOOTH, lambda y, x: np.exp(x))
log = increasing(np.log, SmoothExcept(domain=NONNEGATIVE))
log1p = increasing(np.log1p, SmoothExcept(domain=_ABOVE_MINUS_ONE))
sqrt = increasing(np.sqrt, SmoothExcept(domain=NONNEGATIVE, finite_derivative=is_clear_of_zero), lambda y, x: 0.5 / y)
cbrt = increasing(np.cbrt, SmoothExcept(cusps=at_origin, finite_derivative=is_clear_of_zero),
                  lambda y, x: 1 / (3 * y * y))
tanh = increasing(np.tanh, SMOOTH, lambda y, x: (1 - y) * (1 + y))
sinh, arctan, arcsinh = (increasing(f, SMOOTH) for f in (np.sinh, np.arctan, np.arcsinh))
arcsin, arctanh = increasing(np.arcsin, _ON_WITHIN_ONE), increasing(np.arctanh, _ON_WITHIN_ONE)
sin, cos = _unary(np.sin, SMOOTH, _WITHIN_ONE), _unary(np.cos, SMOOTH, _WITHIN_ONE)
tan = _unary(np.tan, SmoothExcept(poles_outside=Interval.open(-math.pi / 2, math.pi / 2)), REAL)
cosh = _unary(np.cosh, SMOOTH, _FROM_ONE)
arccosh = _unary(np.arccosh, SmoothExcept(domain=_FROM_ONE), NONNEGATIVE)
arccos = _unary(np.arccos, _ON_WITHIN_ONE, Interval.closed(0.0, math.pi))
# 1 − cos x, without the cancellation.
versine = Elementwise("versine", _versine, [lambda y, x: np.sin(x)], Interval.closed(0.0, 2.0),
                      smoothness=SMOOTH, lower=_versine)
# The same angle, within ±π.
wrap = Elementwise("wrap", _wrap, [_ONE], ONE_TURN, lower=_wrap,
                   smoothness=SmoothExcept(jumps=lambda e, facts: not facts.range_of(e.args[0]).within(ONE_TURN)))
hypot = Elementwise("hypot", np.hypot, [lambda z, x, y: chain(1 / z, x), lambda z, x, y: chain(1 / z, y)],
                    lambda x, y: x.squared().plus(y.squared()).through(np.sqrt),
                    smoothness=SmoothExcept(kinks=at_origin))
arctan2 = Elementwise(
    "arctan2", np.arctan2, [lambda z, y, x: x / (x * x + y * y), lambda z, y, x: -y / (x * x + y * y)], ONE_TURN,
    smoothness=SmoothExcept(jumps=_at_branch_cut, finite_derivative=lambda y, x: y.hull(x).within(POSITIVE)))
mod = Elementwise("mod", np.mod, [_ONE, lambda z, x, y: -(x // y)], lambda x, y: y.hull(Interval.closed(0, 0)),
                  smoothness=DISCONTINUOUS, least="i")

sigmoid: Elementwise = increasing(special.expit, SMOOTH, lambda y, x: y * sigmoid(-x), name="sigmoid",
                                  lower=lambda x: where(x >= 0, 1.0, _exp_neg_abs(x)) * (1 / (1 + _exp_neg_abs(x))))
softplus: Elementwise = Elementwise(
    "softplus", lambda x: np.logaddexp(0, x), [lambda y, x: sigmoid(x)], lambda x: x.through(softplus),
    smoothness=SMOOTH, lower=lambda x: np.maximum(x, 0) + np.log1p(_exp_neg_abs(x)))
logaddexp = Elementwise(
    "logaddexp", np.logaddexp,
    [lambda z, x, y: sigmoid(_difference(x, y)), lambda z, x, y: sigmoid(-_difference(x, y))],
    lambda x, y: Interval(max(x.low, y.low), REAL.high),
    smoothness=SMOOTH, lower=lambda x, y: np.maximum(x, y) + np.log1p(_exp_neg_abs(_difference(x, y))))
# Clips a draw that rounding may have taken just outside its support. In exact arithmetic it is the identity.
within = Elementwise("within", np.clip, [_ONE, None, None], lambda x, *_: x, smoothness=SMOOTH_IF_VALID, lower=np.clip)

floor, ceil, rint, trunc = (_step_function(f, "i", _rounded(f)) for f in (np.floor, np.ceil, np.rint, np.trunc))
sign = _step_function(np.sign, "i", _WITHIN_ONE, lower=lambda x: where(x > 0, 1, where(x < 0, -1, x)))
floor_divide, left_shift, right_shift = (
    _step_function(f, "i") for f in (np.floor_divide, np.left_shift, np.right_shift))
less, less_equal, equal, not_equal = map(_comparison, (np.less, np.less_equal, np.equal, np.not_equal))
bitwise_and, bitwise_or, bitwise_xor, invert = (
    _step_function(f, "b") for f in (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert))
# fmt: on
