"""Finds the logarithm of an expression that may underflow, from the values that it was computed from.

Each `_of_...` rule factors one operation, and returns None if it finds nothing to gain.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from scg.compiler.rewrites.complements import exact_sum, is_constant, joined, pieces, unwrapped
from scg.distributions.gamma_sampler import LOG_GAMMA
from scg.ir.expr import Array, Expr, constant, value_of
from scg.ir.ops import elementwise as ew
from scg.ir.ops import special as sp
from scg.ir.ops.elementwise import promote, softplus, where
from scg.ir.ops.markers import detach
from scg.ir.ops.reductions import MAX, SUM
from scg.ir.ops.shapes import BROADCAST, broadcast, scalar_of
from scg.ir.ops.tails import TAILS, log_betainc, log_gammainc, log_gammaincc, log_rise, log_stdtr

_DEPTH = 6  # of the arithmetic that is searched


class Factored(NamedTuple):
    """A value written as exp(log) · rest, where `log` is known without underflow. A `rest` of None stands for 1."""

    log: Array
    rest: Array = None

    @property
    def value(self) -> Array:
        return np.exp(self.log) if self.rest is None else ew.absorbing_mul(self.rest, np.exp(self.log))


_LOGS: dict[object, Callable[..., Array]] = {
    ew.exp: lambda t: t,
    ew.sigmoid: lambda t: -softplus(-t),
    sp.ndtr: sp.log_ndtr,
    sp.erfc: lambda t: math.log(2) + sp.log_ndtr(-math.sqrt(2) * t),
    sp.stdtr: log_stdtr,
    sp.gammainc: log_gammainc,
    sp.gammaincc: log_gammaincc,
    sp.betainc: lambda a, b, x: log_betainc(a, b, x, 1 - x),
    sp.betaincc: lambda a, b, x: log_betainc(b, a, 1 - x, x),
    TAILS: lambda _, log, *others: log,
}


def exact_log(x: Expr) -> Array:
    """Return log x computed without forming x, or None if that would be no better than `np.log`."""
    found = factored(x, must_be_positive=True)
    return found and (found.log if found.rest is None else found.log + np.log(found.rest))


def factored(x: Expr, depth: int = _DEPTH, must_be_positive: bool = False) -> Factored | None:
    """Write x as exp(log) · rest, looking through at most `depth` operations; or return None.

    With `must_be_positive`, the caller takes the logarithm anyway, so the result may be NaN where x is negative.
    """
    core, rewrap = unwrapped(x)
    found = None
    if core.op in _LOGS:
        found = Factored(_LOGS[core.op](*core.args))
    elif depth and core.op in _RULES:
        found = _RULES[core.op](core, depth - 1, must_be_positive)
    elif depth and pieces(core):
        found = _of_pieces(core, depth - 1, must_be_positive)
    return found and Factored(rewrap(found.log), None if found.rest is None else rewrap(found.rest))


def is_drawn_in_logs(x: Expr, depth: int = _DEPTH) -> bool:
    """Return whether x is made from gamma draws, which are sampled as logarithms and underflow in ordinary use."""
    core = unwrapped(x)[0]
    if core.op is LOG_GAMMA or not depth:
        return core.op is LOG_GAMMA
    passes = core.op in (ew.exp, ew.sigmoid, *_RULES)
    return any(is_drawn_in_logs(arg, depth - 1) for arg in (core.args if passes else pieces(core)))


def log_of_one_minus_exp(t: Expr) -> Array:
    """Return log(1 − exp(t)) from the logarithm of −t, if t itself may have underflowed; or None."""
    found = factored(t.args[0] if t.op is ew.negative else -t)
    if found is None or not (found.rest is None or is_drawn_in_logs(t)):
        return None
    return log_rise(found.log if found.rest is None else found.log + np.log(found.rest))


def _each(parts: Sequence[Expr], depth: int, must_be_positive: bool = False) -> list[Factored] | None:
    """Factor each part, or return None if none of them has a known logarithm."""
    found = [factored(part, depth, must_be_positive) for part in parts]
    return [known or Factored(0.0, part) for known, part in zip(found, parts)] if any(found) else None


def _of_product(x: Expr, depth: int, must_be_positive: bool) -> Factored | None:
    found = _each(x.args, depth)
    if found is None:
        return None
    (s, a), (t, b) = found
    rest = a if b is None else x.op.make(*promote([1.0 if a is None else a, b]))
    return Factored(s - t if x.op is ew.divide else s + t, rest)


def _of_power(x: Expr, depth: int, must_be_positive: bool) -> Factored | None:
    found = factored(x.args[0], depth)
    return Factored(ew.absorbing_mul(x.args[1], found.log)) if found and found.rest is None else None


def _of_negative(x: Expr, depth: int, must_be_positive: bool) -> Factored | None:
    core, rewrap = unwrapped(x.args[0])
    if core.op is not ew.expm1:
        found = factored(x.args[0], depth)
        return found and Factored(found.log, constant(-1, x.dtype) if found.rest is None else -found.rest)
    log = log_of_one_minus_exp(core.args[0]) if must_be_positive else None
    log = sp.log1mexp(core.args[0]) if must_be_positive and log is None else log
    return None if log is None else Factored(rewrap(log))


def _of_pieces(x: Expr, depth: int, must_be_positive: bool) -> Factored | None:
    parts = pieces(x)
    found = None if len(parts) > 64 else _each(parts, depth, must_be_positive)
    if found is None:
        return None
    for k, part in enumerate(parts):
        if is_constant(part) and np.all(value_of(part.args[0] if part.op is BROADCAST else part) >= 0):
            found[k] = Factored(np.log(part))
    logs, rests = zip(*found)
    is_whole = all(rest is None for rest in rests)
    return Factored(joined(x, logs), None if is_whole else joined(x, [1.0 if r is None else r for r in rests]))


def _of_sum(x: Expr, depth: int, must_be_positive: bool) -> Factored | None:
    if found := _of_one_minus_square(x) or (_of_difference(x, depth) if x.op is ew.subtract else None):
        return found
    if (exact := exact_sum(x)) is not None:
        return factored(exact, depth, must_be_positive) or Factored(0.0, exact)
    parts = [factored(arg, depth) for arg in x.args] if x.op is ew.add and is_drawn_in_logs(x) else [None]
    if not all(parts):
        return None
    peak = detach(np.maximum(*(part.log for part in parts)))  # type: ignore[union-attr]
    return Factored(peak, sum(Factored(part.log - peak, part.rest).value for part in parts))  # type: ignore[union-attr]


def _of_total(x: Expr, depth: int, must_be_positive: bool) -> Factored | None:
    found = factored(x.args[0], depth) if is_drawn_in_logs(x) else None
    if found is None:
        return None
    logs = broadcast(found.log, x.args[0].shape)
    peak = detach(MAX.over(logs, x.attr))
    return Factored(peak, SUM.over(Factored(logs - peak, found.rest).value, x.attr))


def _of_difference(x: Expr, depth: int) -> Factored | None:
    first, second = (factored(arg, depth) for arg in x.args)
    if first is None or second is None or first.rest is not None or second.rest is not None:
        return None
    return Factored(first.log, where(second.log == -np.inf, 1.0, -np.expm1(second.log - first.log)))


def _of_one_minus_square(x: Expr) -> Factored | None:
    """Factor 1 − tanh², the Jacobian of a tanh transform."""
    one, y = x.args
    if x.op is ew.add:
        one, y = (one, y.args[0]) if y.op is ew.negative else (x, y)
    squared = (y.op is ew.multiply and y.args[0] is y.args[1]) or (y.op is ew.power and scalar_of(y.args[1]) == 2)
    if scalar_of(one) != 1 or not squared:
        return None
    core, rewrap = unwrapped(y.args[0])
    if core.op is not ew.tanh:
        return None
    return Factored(rewrap(math.log(4) - softplus(2 * core.args[0]) - softplus(-2 * core.args[0])))


_RULES: dict[object, Callable[[Expr, int, bool], Factored | None]] = {
    ew.multiply: _of_product,
    ew.absorbing_mul: _of_product,
    ew.divide: _of_product,
    ew.power: _of_power,
    ew.negative: _of_negative,
    ew.add: _of_sum,
    ew.subtract: _of_sum,
    SUM: _of_total,
}
