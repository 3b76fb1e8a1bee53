"""Primitives that leave a value as it is, and tell the compiler something about it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from scg.ir.expr import Context, Expr, Primitive, Shape, Type
from scg.ir.interval import Interval
from scg.ir.ops.elementwise import where
from scg.ir.ops.shapes import aligned_axes, broadcast, full, pad_batched
from scg.ir.smoothness import (
    SMOOTH,
    SMOOTH_IF_VALID,
    SmoothExcept,
)

NEVER = Interval.closed(0.0, 0.0)  # the domain of a condition that must not hold


def complaint(what: str, domain: Interval, found: str) -> str:
    """Return the message for a value that is `found` outside its domain."""
    return what if domain is NEVER else f"{what} must be in {domain}, but is {found}"


class Marker(Primitive):
    """An annotation for the compiler. Its value is that of its first argument."""

    smoothness = SMOOTH
    linear = True
    folds = False

    def evaluate(self, e: Expr, *values: Any) -> Any:
        return values[0]

    def differentiable(self, e: Expr, i: int) -> bool:
        return i == 0 and e.is_float

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        return g

    def batch(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool]) -> Expr:
        shape = args[batched.index(True)].shape[:1] + e.shape
        others = (pad_batched(x, e.ndim) if b else x for x, b in zip(args[1:], batched[1:]))
        return self.make(broadcast(args[0], shape), *others, attr=e.attr)

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        return aligned_axes(e.args[i].shape, e.shape)

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        return ranges[0]

    def lower(self, e: Expr) -> Expr | None:
        return e.args[0]


class _Formula(Marker):
    """The result of a library formula whose cases meet. attr is 1 if they meet in value, and 2 if in derivative too."""

    smoothness = SmoothExcept(kinks=lambda e, _: e.attr < 2)


class _Named(Marker):
    """A node that the user has named. attr is the name."""

    def label(self, e: Expr) -> str:
        return repr(e.attr)


class _Stochastic(_Named):
    """A stochastic node. The arguments are its draw, then the bounds of its support, if it has them."""

    linear = False

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        return ranges[0].meet(Interval(ranges[1].low, ranges[2].high)) if len(ranges) > 1 else ranges[0]


class _Detach(Marker):
    """A stop-gradient: the identity, through which no derivative passes."""

    def differentiable(self, e: Expr, i: int) -> bool:
        return False


class CheckedAttr(NamedTuple):
    domain: Interval
    description: str  # of the value, as the start of an error message


class _Checked(Marker):
    """A distribution's argument, made NaN outside its domain.

    It gives NaN rather than an error, so that an unused branch of `where` may hold anything.
    """

    smoothness = SMOOTH_IF_VALID
    attr_type = CheckedAttr
    linear = False

    def evaluate(self, e: Expr, *values: Any) -> Any:
        return np.where(e.attr.domain.contains(values[0]), values[0], np.nan)

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        return ranges[0].meet(e.attr.domain)

    def lower(self, e: Expr) -> Expr | None:
        return where(e.attr.domain.contains(e.args[0]), e.args[0], np.nan)


class ValidIndexAttr(NamedTuple):
    domain: Interval
    scope: tuple[Any, ...]  # the loops in which the user wrote it


class _ValidIndex(Marker):
    """An index that each call checks against its domain."""

    attr_type = ValidIndexAttr


class ViolationAttr(NamedTuple):
    domain: Interval
    description: str
    culprit: int  # the `id` of the expression to blame


class _Violation(Marker):
    """A flag that is true where a requirement fails. The second argument is the offending value."""

    attr_type = ViolationAttr

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        return args[0].shape, args[0].dtype

    def batch(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool]) -> Expr:
        shape = args[batched.index(True)].shape[:1] + e.shape
        padded = (pad_batched(x, e.ndim) if b else x for x, b in zip(args, batched))
        return self.make(*(broadcast(x, shape) for x in padded), attr=e.attr)


NAMED, STOCHASTIC = _Named("named"), _Stochastic("stochastic")
DETACH = _Detach("detach", "hold")  # the compiler's own stop-gradient
STOP_GRADIENT = _Detach("stop_gradient")  # the user's, on a parameter
OFFSET = _Detach("offset")  # a shift that prevents overflow and cancels from the result, as in logsumexp
CONTINUOUS = Marker("continuous", "assume_continuous")  # attr is the order, as for FORMULA
# See `scg.ir.decompose.formulas.continuous`.
FORMULA, FORMULA_INPUT = _Formula("formula", "continuous"), Marker("formula_input", "continuous")
LOG_DENSITY = Marker("log_density", "log_prob")  # never split into terms, as its parts cancel
UNDOING = Marker("undoing", "standardise")  # a difference or quotient that may undo a sampler's sum or product
# A linear map, and its inverse, of the second argument. attr identifies the map.
IMAGE, PREIMAGE = Marker("image", "product"), Marker("preimage", "solve")
PIN = Marker("pin")  # depends formally on its second argument, which keeps it inside that one's loop
CHECKED, VALID_INDEX, VIOLATION = _Checked("checked"), _ValidIndex("valid_index", "index"), _Violation("violation")
FOR_ANALYSIS_ONLY = (NAMED, LOG_DENSITY, CONTINUOUS, FORMULA, FORMULA_INPUT)


def detach(x: Expr) -> Expr:
    """Return x as a constant to differentiation."""
    return DETACH.make(x)


def placeholder(shape: Shape, dtype: np.dtype, context: Context) -> Expr:
    """Return zeros that equal no other expression, so that a pass can replace them or differentiate in them."""
    return NAMED.make(full(shape, 0, dtype), attr=object(), context=context)
