"""Computes a saturating function's distance from its limits without the subtraction that rounds it away.

So `1 - ndtr(x)` becomes `ndtr(-x)`, and a difference of two CDFs is taken in the nearer tail.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from scg.ir.expr import CONSTANT, Array, Expr, constant, value_of
from scg.ir.interval import POSITIVE, REAL, Interval
from scg.ir.ops import elementwise as ew
from scg.ir.ops import special as sp
from scg.ir.ops.elementwise import promote, sigmoid, where
from scg.ir.ops.lookup import GATHER
from scg.ir.ops.loops import AT_STEP, STACK, runs_in_full
from scg.ir.ops.markers import CHECKED, DETACH
from scg.ir.ops.scales import ATOM
from scg.ir.ops.shapes import ASSEMBLE, BROADCAST, Rearrangement, broadcast, is_concatenation, scalar_of
from scg.ir.ops.tails import TAILS

Rewrap = Callable[[Array], Expr]
_DEPTH = 6  # of the arithmetic that is searched
_ROOT_2 = math.sqrt(2)
_RANGES: dict[object, Interval] = {ew.exp: POSITIVE, **dict.fromkeys((sigmoid, sp.ndtr), Interval.open(0.0, 1.0))}


def unwrapped(x: Expr) -> tuple[Expr, Rewrap]:
    """Strip from x the operations that only move, detach, cast or check its elements.

    Returns the core, and a function that applies the stripped operations to another value.
    """
    layers: list[Expr] = []
    while (inner := _inside(x)) is not None:
        layers.append(x)
        x = inner

    def rewrap(y: Array) -> Expr:
        y = broadcast(y if isinstance(y, Expr) else constant(y, x.dtype), x.shape)
        for layer in reversed(layers):
            if layer.op is CHECKED:
                y = y if _RANGES.get(x.op, REAL).within(layer.attr.domain) else where(np.isnan(layer), np.nan, y)
            elif layer.op not in (ew.CAST, ATOM):
                y = layer.with_args([y if arg is _inside(layer) else arg for arg in layer.args])
        return y

    return x, rewrap


def _inside(x: Expr) -> Expr | None:
    """Return what x wraps, or None if x is no such wrapper."""
    if x.op is STACK:
        return x.args[1] if runs_in_full(x.args[0]) else None
    moves = isinstance(x.op, Rearrangement) and x.op is not ASSEMBLE
    wraps = moves or x.op in (DETACH, CHECKED, ATOM, GATHER, AT_STEP, ew.CAST)
    return x.args[0] if wraps and x.args[0].is_float else None


def pieces(x: Expr) -> Sequence[Expr]:
    """Return the branches of a `where` or the parts of a concatenation, and nothing for any other expression."""
    return x.args[1:] if x.op is ew.where else x.args if x.op is ASSEMBLE and is_concatenation(x) else ()


def joined(x: Expr, parts: Sequence[Array]) -> Expr:
    """Return the `where` or concatenation x with other pieces."""
    if x.op is ew.where:
        return broadcast(where(x.args[0], *parts), x.shape)
    return x.with_args([broadcast(new, old.shape) for new, old in zip(promote([x, *parts])[1:], x.args)])


def is_constant(x: Expr) -> bool:
    return (x.args[0] if x.op is BROADCAST else x).op is CONSTANT


class _Span(NamedTuple):
    """A value written as low + (high − low) · p, with q = 1 − p computed separately and so without cancellation.

    Whichever of p and q has no such form is None.
    """

    low: float
    high: float
    p: Array
    q: Array
    is_tail: bool = True  # a CDF, and not an elementary function, whose complement is not always worth its time

    @property
    def is_whole(self) -> bool:
        return self.p is not None and self.q is not None


# fmt: off
_SPANS: dict[object, Callable[..., _Span]] = {
    ew.exp: lambda y, t: _Span(0, 1, y, -np.expm1(t), is_tail=False),
    ew.expm1: lambda y, t: _Span(-1, 0, np.exp(t), -y, is_tail=False),
    sigmoid: lambda y, t: _Span(0, 1, y, sigmoid(-t), is_tail=False),
    ew.tanh: lambda y, t: _Span(-1, 1, sigmoid(2 * t), sigmoid(-2 * t), is_tail=False),
    sp.ndtr: lambda y, t: _Span(0, 1, y, sp.ndtr(-t)),
    sp.erf: lambda y, t: _Span(-1, 1, sp.ndtr(_ROOT_2 * t), sp.ndtr(-_ROOT_2 * t)),
    sp.erfc: lambda y, t: _Span(0, 2, sp.ndtr(-_ROOT_2 * t), sp.ndtr(_ROOT_2 * t)),
    sp.stdtr: lambda y, df, t: _Span(0, 1, y, sp.stdtr(df, -t)),
    sp.gammainc: lambda y, *args: _Span(0, 1, y, sp.gammaincc(*args)),
    sp.gammaincc: lambda y, *args: _Span(0, 1, y, sp.gammainc(*args)),
    sp.betainc: lambda y, *args: _Span(0, 1, y, sp.betaincc(*args)),
    sp.betaincc: lambda y, *args: _Span(0, 1, y, sp.betainc(*args)),
    TAILS: lambda y, *args: _Span(0, 1, y, TAILS.make(*args[2:], *args[:2])),
}
# fmt: on


def _affine(x: Expr) -> tuple[float, float, Expr] | None:
    """Return (a, b, y) with x = a + b · y for numbers a and b, if x is one such step."""
    if x.op is ew.negative:
        return 0, -1, x.args[0]
    if x.op in (ew.add, ew.subtract, ew.multiply, ew.divide):
        for k, y in enumerate(x.args):
            c = scalar_of(x.args[1 - k])
            if c and math.isfinite(c) and not (x.op is ew.divide and k):
                if x.op in (ew.multiply, ew.divide):
                    return 0, c if x.op is ew.multiply else 1 / c, y
                return (c, 1, y) if x.op is ew.add else (c, -1, y) if k else (-c, 1, y)
    return None


def _logit_of(x: Expr) -> Expr | None:
    """Return t, if x is a sigmoid that is written out as 1 / (1 + exp(−t)) or exp(t) / (1 + exp(t))."""
    form = _affine(x.args[1]) if x.op is ew.divide else None
    if form is None or form[:2] != (1, 1) or form[2].op is not ew.exp:
        return None
    (t,) = form[2].args
    return t if x.args[0] is form[2] else -t if scalar_of(x.args[0]) == 1 else None


def _span(x: Expr, depth: int = _DEPTH) -> _Span:
    """Write x as a `_Span`, looking through at most `depth` operations. If nothing is known, its q is None."""
    core, rewrap = unwrapped(x)
    if core.op in _SPANS:
        found = _SPANS[core.op](core, *core.args)
    elif (logit := _logit_of(core)) is not None:
        found = _Span(0, 1, sigmoid(logit), sigmoid(-logit), is_tail=False)
    elif depth and (form := _affine(core)):
        a, b, inner = form
        low, high, p, q, is_tail = _span(inner, depth - 1)
        ends = a + b * low, a + b * high
        found = _Span(*ends, p, q, is_tail) if b > 0 else _Span(*ends[::-1], q, p, is_tail)
    elif depth and (whole := _COMBINATIONS.get(core.op, _span_of_pieces)(core, depth - 1)):
        found = whole
    else:
        return _Span(0, 1, x, None, is_tail=False)
    p, q = (None if part is None else rewrap(part) for part in (found.p, found.q))
    return _Span(found.low, found.high, p, q, found.is_tail or _is_checked(x))


def _is_checked(x: Expr) -> bool:
    """Return whether x is a distribution's argument, in whatever float type."""
    return (x.args[0] if x.op is ew.CAST else x).op is CHECKED


def _span_of_pieces(x: Expr, depth: int) -> _Span | None:
    """Return the span of probabilities that are joined with constants, as an ordinal model's cumulative ones are."""
    spans = []
    for piece in pieces(x):
        span = _Span(0, 1, piece, 1 - piece, is_tail=False) if is_constant(piece) else _span(piece, depth)
        if span[:2] != (0, 1) or not span.is_whole:
            return None
        spans.append(span)
    if all(map(is_constant, pieces(x))):
        return None
    _, _, p, q, tails = zip(*spans)
    return _Span(0, 1, joined(x, p), joined(x, q), any(tails))


def _distribution_function(x: Expr, depth: int) -> _Span | None:
    """Return the span of x, if x is a CDF or its complement and both tails are known."""
    span = _span(x, depth)
    return span if span.is_tail and span[:2] == (0, 1) and span.is_whole else None


def _span_of_mixture(x: Expr, depth: int) -> _Span | None:
    """Return the span of w · p + (1 − w) · p′, for two CDFs."""
    if any(term.op is not ew.multiply for term in x.args):
        return None
    for (v, p), (w, r) in itertools.product(*((term.args, term.args[::-1]) for term in x.args)):
        if _sum_to_one(v, w) and (first := _distribution_function(p, depth)):
            second = _distribution_function(r, depth)
            return second and _Span(0, 1, x, v * first.q + w * second.q)
    return None


def _sum_to_one(v: Expr, w: Expr) -> bool:
    if v.op is w.op is CONSTANT:
        return bool(np.all(np.abs(value_of(v) + value_of(w) - 1) <= np.finfo(v.dtype).eps))
    return any(y.op is ew.subtract and scalar_of(y.args[0]) == 1 and y.args[1] is x for x, y in ((v, w), (w, v)))


def _span_of_product(x: Expr, depth: int) -> _Span | None:
    """Return the span of a product or a power of CDFs, which is the CDF of a maximum."""
    first = _distribution_function(x.args[0], depth)
    last = first and (_distribution_function(x.args[1], depth) if x.op is ew.multiply else first)
    if first is None or last is None:
        return None
    if x.op is ew.multiply:
        return _Span(0, 1, x, first.q + first.p * last.q)
    return _Span(0, 1, x, where(first.q < 0.5, -np.expm1(x.args[1] * np.log1p(-first.q)), 1 - x))


_COMBINATIONS: dict[object, Callable[[Expr, int], _Span | None]] = {
    ew.add: _span_of_mixture,
    ew.multiply: _span_of_product,
    ew.power: _span_of_product,
}


def is_tail(x: Expr) -> bool:
    """Return whether x is a multiple of a CDF or of its complement."""
    span = _span(x)
    return span.is_tail and span.low == 0 and not _is_checked(x)


def _times(factor: float, x: Array) -> Array:
    return x if factor == 1 else factor * x


def exact_sum(x: Expr, only_tails: bool = False) -> Expr | None:
    """Rewrite a sum or difference that nears 0 as a function saturates, so that it does not cancel; or return None.

    With `only_tails`, a constant less an elementary function, such as `1 - sigmoid(x)`, is left alone.
    """
    core, rewrap = unwrapped(x)
    if core.op not in (ew.add, ew.subtract):
        return None
    if _affine(core) is None:
        found = _difference(*core.args) if core.op is ew.subtract else None
    else:
        low, high, p, q, is_tail = _span(core)
        factor, distance = (high, p) if low == 0 else (low, q) if high == 0 else (0, None)
        found = None if distance is None or (only_tails and not is_tail) else _times(factor, distance)
    return None if found is None else rewrap(found)


def _exceeds(x: Expr, y: Expr) -> Expr:
    """Return x > y, comparing the arguments instead if both are the same increasing function."""
    return _exceeds(x.args[0], y.args[0]) if x.op is y.op and x.op in (TAILS, sigmoid, sp.ndtr) else x > y


def _either(condition: Expr, x: Expr, y: Expr) -> Expr:
    """Return `where(condition, x, y)`, moved inside a function that both sides share, so that it runs once."""
    if x.op is y.op and x.op in (TAILS, sigmoid, ew.softplus, ew.negative, sp.ndtr, sp.log_ndtr):
        return x.with_args([_either(condition, *pair) for pair in zip(x.args, y.args)])
    return where(condition, x, y)


def _difference(x: Expr, y: Expr) -> Array:
    """Return x − y for two saturating functions with the same limits, taken in the nearer tail; or None."""
    if y.op is DETACH and y.args[0] is x:  # an exact 0 that is there for its derivative
        return None
    first = _span(x)
    if not first.is_whole or unwrapped(first.p)[0].op is ew.exp:
        return None
    second = _span(y)
    is_probability = first[:2] == (0, 1)
    if first[:2] != second[:2] or not second.is_whole or not (is_probability or first.is_tail):
        return None
    is_upper = _exceeds(first.p, second.q)
    tails = _times(first.high - first.low, _either(is_upper, second.q, first.p) - _either(is_upper, first.q, second.p))
    return where(np.abs(x) + np.abs(y) < 1e-3, x - y, tails) if first.low < 0 < first.high else tails
