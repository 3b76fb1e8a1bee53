"""Undoes a function exactly, rather than in floating point.

A gamma draw may underflow to 0, and a tanh round to 1, while the value that each was computed from is still
exact. So `log(x)` takes the draw's logarithm from the sampler, and a density gets back the value from before
a transform. Other libraries clamp here, which biases the gradient.
"""

import math
from collections.abc import Callable

import numpy as np

from scg.ir import elementwise as ew
from scg.ir.elementwise import cast, softplus
from scg.ir.expr import CONSTANT, FLOAT64, Array, Expr, constant
from scg.ir.interval import POSITIVE, Interval
from scg.ir.lookup import GATHER
from scg.ir.loops import AT_STEP, STACK, runs_in_full
from scg.ir.markers import CHECKED, HOLD, IMAGE, PREIMAGE, UNDOING, hold
from scg.ir.shapes import ASSEMBLE, Rearrangement, broadcast, scalar_of
from scg.ir.special import log1mexp

Rewrap = Callable[[Array], Expr]
_DEPTH = 4  # of nested products that are searched
_OPEN_UNIT = Interval.open(0.0, 1.0)


def cancelled(e: Expr) -> Expr:
    """e or a more exact form of it, for arguments that are cancelled already."""
    rule = _RULES.get(e.op)
    better = rule(e) if rule and e.is_float else None
    return e if better is None else broadcast(cast(better, e.dtype), e.shape)


def _unwrapped(x: Expr) -> tuple[Expr, Rewrap]:
    """x less what only moves or holds it, and a function that does the same to another value."""
    layers: list[Expr] = []
    while (inner := _inside(x)) is not None:
        layers.append(x)
        x = inner
    allowed = _OPEN_UNIT if x.op is ew.sigmoid else POSITIVE
    if any(layer.op is CHECKED and not allowed.within(layer.attr[0]) for layer in layers):
        x, layers = layers[0], []

    def rewrap(y: Array) -> Expr:
        y = broadcast(y, x.shape)
        for layer in reversed(layers):
            if layer.op is not CHECKED and layer.op is not ew.CAST:
                y = layer.with_args([y if arg is _inside(layer) else arg for arg in layer.args])
        return y

    return x, rewrap


def _inside(x: Expr) -> Expr | None:
    if x.op is STACK:
        return x.args[1] if runs_in_full(x.args[0]) else None
    moves = isinstance(x.op, Rearrangement) and x.op is not ASSEMBLE
    return x.args[0] if (moves or x.op in (HOLD, CHECKED, GATHER, AT_STEP, ew.CAST)) and x.args[0].is_float else None


def _factored(x: Expr, depth: int = _DEPTH, must_be_positive: bool = False) -> tuple[Array, Array] | None:
    """t and r with x = exp(t) · r, where t is known without rounding x. None for r stands for 1."""
    core, rewrap = _unwrapped(x)
    found: tuple[Array, Array] | None = None
    if core.op is ew.exp or core.op is ew.sigmoid:
        found = (core.args[0] if core.op is ew.exp else -softplus(-core.args[0])), None
    elif core.op in (ew.add, ew.subtract):
        log = _log_of_one_plus(core, must_be_positive)
        found = None if log is None else (log, None)
    elif core.op in (ew.multiply, ew.divide) and depth:
        parts = [_factored(arg, depth - 1) for arg in core.args]
        if any(part is not None for part in parts):
            (s, a), (t, b) = (part or (0.0, arg) for part, arg in zip(parts, core.args))
            rest = a if b is None else core.op(1.0 if a is None else a, b)
            found = (s + t if core.op is ew.multiply else s - t), rest
    return found and (rewrap(found[0]), None if found[1] is None else rewrap(found[1]))


def _log_of_one_plus(total: Expr, must_be_positive: bool) -> Array:
    """For 1 ± y, where y nears ∓1 as its own argument grows. Of these, only 1 − exp(t) can be negative."""
    one, y = total.args if total.op is ew.subtract or total.args[0].op is CONSTANT else total.args[::-1]
    if scalar_of(one) != 1:
        return None
    sign = 1 if total.op is ew.add else -1
    y, sign = (y.args[0], -sign) if y.op is ew.negative else (y, sign)
    squared = (y.op is ew.multiply and y.args[0] is y.args[1]) or (y.op is ew.power and scalar_of(y.args[1]) == 2)
    core, rewrap = _unwrapped(y.args[0] if squared else y)
    t = core.args[0] if core.args else None
    if core.op is ew.tanh and t is not None and not (squared and sign > 0):
        halves = [math.log(2) - softplus(-2 * s * t) for s in ((1, -1) if squared else (sign,))]
        return rewrap(sum(halves))
    if t is None or squared or sign > 0 or not (core.op is ew.sigmoid or (core.op is ew.exp and must_be_positive)):
        return None
    return rewrap(-softplus(t) if core.op is ew.sigmoid else log1mexp(t))


def _log(e: Expr) -> Array:
    found = _factored(e.args[0] if e.op is ew.log else 1 + e.args[0], must_be_positive=True)
    return found and (found[0] if found[1] is None else found[0] + np.log(found[1]))


def _power(e: Expr) -> Array:
    power = e.args[1] if e.op is ew.power else constant(0.5, e.dtype)
    found = None if (scalar_of(power) or 0.5) % 1 == 0 or scalar_of(power) == 0 else _factored(e.args[0])
    if found is None:
        return None
    known = np.exp(ew.weigh(power, found[0]))
    return known if found[1] is None else known * found[1] ** power


def _arctanh(e: Expr) -> Array:
    core, rewrap = _unwrapped(e.args[0])
    return rewrap(core.args[0]) if core.op is ew.tanh else None


def _is_narrowed(x: Expr) -> bool:
    return x.op is ew.CAST and x.is_float and x.args[0].dtype == FLOAT64


def _round_trip(e: Expr) -> Array:
    (x,) = e.args
    return x.args[0] if e.dtype == FLOAT64 and _is_narrowed(x) else None


def _hold(e: Expr) -> Array:
    (x,) = e.args
    return hold(x.args[0]) if _is_narrowed(x) else None


def _undone(e: Expr) -> Array:
    """(a + t) − a and (a · t) / a are t. If the bracket is held, a derivative in a remains."""
    (result,) = e.args
    if result.op not in (ew.subtract, ew.divide):
        return result
    x, a = result.args
    if result.op is ew.subtract and scalar_of(a) == 0:
        return x
    held = x.op is HOLD
    x = x.args[0] if held else x
    x = x.args[0] if x.op is ew.within else x
    if x.op is ew.add and result.op is ew.divide and scalar_of(x.args[0]) == 0:  # a `loc` of 0
        x = x.args[1]
    if x.op is not (ew.add if result.op is ew.subtract else ew.multiply) or not any(arg is a for arg in x.args):
        return result
    t = x.args[x.args[0] is a]
    if not held or a.op is CONSTANT:
        return hold(t) if held else t
    return hold(t) + (hold(a) - a) if result.op is ew.subtract else hold(t) * (hold(a) / a)


def _preimage(e: Expr) -> Expr:
    result, image = e.args
    return image.args[1] if image.op is IMAGE and image.attr is e.attr else result


_RULES: dict[object, Callable[[Expr], Array]] = {
    ew.log: _log,
    ew.log1p: _log,
    ew.power: _power,
    ew.sqrt: _power,
    ew.arctanh: _arctanh,
    ew.CAST: _round_trip,
    HOLD: _hold,
    UNDOING: _undone,
    PREIMAGE: _preimage,
}
