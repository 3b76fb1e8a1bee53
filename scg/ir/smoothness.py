"""How a primitive declares where it is not smooth. The compiler's proof that a gradient is unbiased rests on this.

- A *jump* is a discontinuity of the value, as in `floor`. A pathwise gradient through one is biased.
- A *pole* is a point near which the value is unbounded, as in `1 / x`.
- A *kink* is a jump of the derivative, as in `abs`. It biases second derivatives only.
- A *cusp* is a point where the derivative is unbounded, as in `sqrt`. It counts as a kink for second derivatives.
- A *curvature jump* is a jump of the second derivative alone, as in ELU or `x * abs(x)`. It biases nothing after a
  draw, but a second derivative exactly there has two sides to choose from.

A primitive that declares nothing may jump anywhere. Typical declarations are:

    smoothness=SMOOTH                                   # exp
    smoothness=SmoothExcept(curvature_jumps=at_zero)    # ELU
    smoothness=SmoothExcept(kinks=at_zero)              # ReLU
    smoothness=SmoothExcept(domain=NONNEGATIVE)         # log
    smoothness=DISCONTINUOUS                            # floor

`tests/ir/test_claims.py` checks every primitive's declaration numerically.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import CO_VARARGS
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from scg.ir.interval import NONNEGATIVE, POSITIVE, REAL, Interval

_Expr = Any  # `scg.ir.expr` imports this module


class ArgumentFacts(NamedTuple):
    """What an analysis has proved about a primitive's arguments. The defaults prove nothing."""

    range_of: Callable[[_Expr], Interval] = lambda x: REAL
    varies: Callable[[_Expr], bool] = lambda x: True  # whether a continuous draw reaches it
    keeps_sign: Callable[[_Expr], bool] = lambda x: False  # whether no continuous draw can take it to zero
    stays_invertible: Callable[[_Expr], bool] = lambda x: False  # the same for a matrix's determinant


# Whether an expression may meet the feature, given the facts. True is always safe.
Condition = Callable[[_Expr, ArgumentFacts], bool]


def nowhere(e: _Expr, facts: ArgumentFacts) -> bool:
    return False


def anywhere(e: _Expr, facts: ArgumentFacts) -> bool:
    return True


def at_zero(e: _Expr, facts: ArgumentFacts) -> bool:
    """Return whether the first argument may change its sign."""
    x = e.args[0]
    return not (facts.range_of(x).within(NONNEGATIVE) or facts.range_of(x).excludes_zero or facts.keeps_sign(x))


def at_tie(e: _Expr, facts: ArgumentFacts) -> bool:
    """Return whether the first two arguments may cross each other."""
    x, y = map(facts.range_of, e.args[:2])
    return x.low < y.high and y.low < x.high


def at_origin(e: _Expr, facts: ArgumentFacts) -> bool:
    """Return whether all arguments may be zero at once."""
    return not (any(facts.range_of(x).excludes_zero for x in e.args) or all(map(facts.keeps_sign, e.args)))


def at_singular_matrix(e: _Expr, facts: ArgumentFacts) -> bool:
    """Return whether the first argument, a matrix, may become singular."""
    return not facts.stays_invertible(e.args[0])


def at_end_of_domain(e: _Expr, facts: ArgumentFacts) -> bool:
    """Return whether the argument may touch an end of the declared domain and turn back, as in `sqrt(x * x)`."""
    declared = e.op.smoothness
    domain, x = declared.domain_of(e), e.args[-1 if declared.has_shape_parameters else 0]
    if domain == REAL or not facts.varies(x) or facts.range_of(x).within(domain.interior):
        return False
    return declared.has_shape_parameters or not (domain == NONNEGATIVE and facts.keeps_sign(x))


def require_function(function: Any, count: int | None, what: str, of: str) -> None:
    """Raise unless `function` is one that takes `count` positional arguments, as far as its code shows.

    It reads the code directly, as `inspect.signature` for every primitive would slow the import.
    """
    fits = callable(function)
    if count is not None and isinstance(function, FunctionType):
        named, has_rest = function.__code__.co_argcount, function.__code__.co_flags & CO_VARARGS
        fits = named - len(function.__defaults__ or ()) <= count and bool(count <= named or has_rest)
    elif count is not None and isinstance(function, np.ufunc):
        fits = function.nin == count
    if not fits:
        found = "takes another number of arguments" if callable(function) else f"is {function!r}"
        raise TypeError(f"{what} must be a function of {of}, but it {found}.")


@dataclass(frozen=True, eq=False, kw_only=True)
class SmoothExcept:
    """A promise that a primitive has continuous first and second derivatives in its float arguments, except as stated.

    A function that is constant on a part of its domain must declare at least a curvature jump where that part ends,
    however smoothly it does: `estimate` takes a smooth result that is the same in many samples to be the same in all.

    Args:
        jumps: Whether the value may jump.
        kinks: Whether the derivative may jump. For an elementwise primitive, prefer `at_zero` or `at_tie`. With these
            the compiler also picks consistent one-sided derivatives exactly at the kink, so that `relu(t) - relu(-t)`
            has the derivative 1 at 0. With any other, the primitive's own derivative holds there.
        curvature_jumps: Whether the second derivative may jump where the first does not. `at_zero` and `at_tie` do
            for second derivatives what they do for a kink. Pathwise second derivatives stay allowed.
        cusps: Whether the derivative may be unbounded.
        poles: The arguments at whose zero the value is discontinuous. For a matrix, zero means singular.
        poles_outside: For a function with many poles, a range of the arguments that has none inside it.
        domain: The range of the first argument outside which the result is NaN, or a function of the expression that
            gives it.
        has_shape_parameters: Whether the domain is that of the last argument, and the others must be positive, as in
            a cumulative distribution function.
        assumes_valid: Whether the promise holds only for arguments that its callers have checked. For others, the
            result may be NaN.
        finite_derivative: A function of the arguments' ranges that says whether all partial derivatives are finite
            on them. By default they are inside the domain and away from `poles_outside`.
        is_declared: False only in `UNDECLARED`.
    """

    jumps: Condition = nowhere
    kinks: Condition = nowhere
    curvature_jumps: Condition = nowhere
    cusps: Condition = at_end_of_domain
    poles: Callable[[_Expr, ArgumentFacts], Sequence[_Expr]] = lambda e, facts: ()
    poles_outside: Interval | None = None
    domain: Interval | Callable[[_Expr], Interval] = REAL
    has_shape_parameters: bool = False
    assumes_valid: bool = False
    finite_derivative: Callable[..., bool] | None = None
    is_declared: bool = True

    def __post_init__(self) -> None:
        for name in ("jumps", "kinks", "curvature_jumps", "cusps"):
            require_function(
                getattr(self, name), 2, f"`{name}` of SmoothExcept", "(e, facts), such as `at_zero` or `anywhere`"
            )
        require_function(self.poles, 2, "`poles` of SmoothExcept", "(e, facts) that gives some of e's arguments")
        if not isinstance(self.domain, Interval):
            require_function(
                self.domain, 1, "`domain` of SmoothExcept", "the expression, or be like `Interval.closed(0, 1)`"
            )
        if self.finite_derivative is not None:
            require_function(
                self.finite_derivative, None, "`finite_derivative` of SmoothExcept", "the arguments' ranges"
            )
        if not isinstance(self.poles_outside, Interval | None):
            raise TypeError(f"`poles_outside` of SmoothExcept must be an `Interval`, not {self.poles_outside!r}.")
        if {self.kinks, self.curvature_jumps} == {at_zero, at_tie}:
            raise ValueError("Ties are broken at one place only, so SmoothExcept cannot take `at_zero` and `at_tie`.")

    @property
    def joint(self) -> Condition | None:
        """Where a kink or a curvature jump lies, if that is `at_zero` or `at_tie`, so that ties can be broken there."""
        return next((x for x in (self.kinks, self.curvature_jumps) if x in (at_zero, at_tie)), None)

    def domain_of(self, e: _Expr) -> Interval:
        return self.domain if isinstance(self.domain, Interval) else self.domain(e)

    def is_total(self, e: _Expr) -> bool:
        """Return whether finite arguments give no NaN, except at single points such as 0 / 0."""
        return not self.assumes_valid and self.domain_of(e) == REAL

    def may_be_discontinuous(self, e: _Expr, facts: ArgumentFacts) -> bool:
        """Return whether the value may jump, or pass one of the poles that `poles_outside` declares."""
        safe = self.poles_outside
        return self.jumps(e, facts) or not (safe is None or all(facts.range_of(x).within(safe) for x in e.args))

    def may_be_singular(self, e: _Expr, range_of: Callable[[_Expr], Interval]) -> bool:
        """Return whether arguments within their ranges can make a partial derivative infinite or undefined."""
        if self.finite_derivative:
            return not self.finite_derivative(*map(range_of, e.args))
        if self.has_shape_parameters or not range_of(e.args[0]).within(self.domain_of(e).interior):
            return True
        return self.poles_outside is not None and not all(range_of(x).within(POSITIVE) for x in e.args)


SMOOTH = SmoothExcept()
SMOOTH_IF_VALID = SmoothExcept(assumes_valid=True)
DISCONTINUOUS = SmoothExcept(jumps=anywhere)
UNDECLARED = SmoothExcept(
    jumps=anywhere, kinks=anywhere, assumes_valid=True, finite_derivative=lambda *_: False, is_declared=False
)

HOW_TO_DECLARE = (
    "Until it declares otherwise, a primitive may jump anywhere. Give it `smoothness=SMOOTH`, or for one like ReLU "
    "`smoothness=SmoothExcept(kinks=at_zero)`, from `scg.ir.smoothness`. In a subclass of `Primitive`, that is a class "
    "attribute."
)
