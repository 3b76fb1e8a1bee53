"""Numerical stabilisation: undoes a function symbolically, rather than in floating point.

A gamma draw may underflow to 0, and a tanh round to 1, while the value that each was computed from is still exact. So
`log(x)` takes the draw's logarithm from the sampler, and a density gets back the value from before a transform.
Clamping instead would bias the gradient. Likewise `1 - d.cdf(x)` becomes the other tail.
"""

from collections.abc import Callable

import numpy as np

from scg.compiler.rewrites.complements import exact_sum, is_tail, unwrapped
from scg.compiler.rewrites.logarithms import exact_log, factored, is_drawn_in_logs, log_of_one_minus_exp
from scg.distributions.counts import NEGATIVE_BINOMIAL_LOG_PMF
from scg.ir.expr import CONSTANT, FLOAT32, FLOAT64, INT, Array, Expr, constant
from scg.ir.interval import UNIT, Interval
from scg.ir.ops import elementwise as ew
from scg.ir.ops.elementwise import cast, where
from scg.ir.ops.markers import CHECKED, DETACH, IMAGE, PREIMAGE, UNDOING, VIOLATION, detach
from scg.ir.ops.scales import ATOM, PRESUMED, WATCHED
from scg.ir.ops.shapes import broadcast, scalar_of
from scg.ir.ops.special import gammaln, log1mexp, log_gamma_density

_TESTS = (ew.less, ew.less_equal, ew.equal, ew.not_equal, VIOLATION)
_TINY = 1e-20  # A concentration below this counts only by its logarithm.


def stabilised(e: Expr) -> Expr:
    """Return e or a more accurate form of it. Its arguments must be stabilised already."""
    rule = _RULES.get(e.op)
    better = rule(e) if rule and (e.is_float or e.op in _TESTS) else None
    return e if better is None else broadcast(cast(better, e.dtype), e.shape)


def _log(e: Expr) -> Array:
    x = e.args[0] if e.op is ew.log else 1 + e.args[0]
    log = exact_log(x)
    if log is None and (exact := exact_sum(x)) is not None:
        return np.log(exact)
    return log


def _power(e: Expr) -> Array:
    """Take a fractional power through the base's logarithm, if that is known."""
    power = e.args[1] if e.op is ew.power else constant(0.5, e.dtype)
    found = None if (scalar_of(power) or 0.5) % 1 == 0 or scalar_of(power) == 0 else factored(e.args[0])
    if found is None:
        return None
    known = np.exp(ew.absorbing_mul(power, found.log))
    return known if found.rest is None else known * found.rest**power


def _quotient(e: Expr) -> Array:
    """Divide through logarithms where a tail or a draw may underflow, but not the quotient, as in a hazard."""
    x, divisor = e.args
    if _undone(e) is not e:  # which is better still, if it is asked for
        return None
    if (is_drawn_in_logs(divisor) and not _has_atom(divisor)) or (is_tail(divisor) and factored(x) is not None):
        found = factored(e)
        return found and found.value
    exact = exact_sum(divisor)
    return None if exact is None else x / exact


def _has_atom(x: Expr) -> bool:
    """Return whether a draw among x's nearest parts may be exactly 0. The chain rule must then see the division."""
    pending = [x]
    for _, e in zip(range(64), pending):
        pending += e.args
    return any(e.op is ATOM for e in pending)


def _sum(e: Expr) -> Array:
    return exact_sum(e, only_tails=True)


def _before_rounding(e: Expr) -> Array:
    """Subtract or compare a drawn count in float64, as float32 holds whole numbers only up to 2²⁴."""
    sources = [x.args[0] if x.op is ew.CAST and x.dtype == FLOAT32 else x for x in e.args]
    drawn = [x.op is DETACH and x.dtype == FLOAT64 and x is not arg for x, arg in zip(sources, e.args)]
    exact = [is_drawn or x.dtype == INT or x.op is CONSTANT for x, is_drawn in zip(sources, drawn)]
    return e.with_args([cast(x, FLOAT64) for x in sources]) if any(drawn) and all(exact) else None


def _difference(e: Expr) -> Array:
    exact = _before_rounding(e)
    return _sum(e) if exact is None else exact


# --- the arguments of distributions


def _rounded_ends(x: Expr, domain: Interval) -> list[tuple[float, Expr]]:
    """Return the domain's open ends that x may have rounded onto, each with the log of x's distance from it."""
    is_probability = domain.within(UNIT)
    if not (is_probability or is_drawn_in_logs(x)):
        return []
    ends = [(0.0, x)] if domain.low == (0, 1) else []
    ends += [(1.0, 1 - x)] if domain.high == (1, -1) else [(np.inf, x)] if domain.high == (np.inf, -1) else []
    return [(end, log) for end, distance in ends if (log := exact_log(distance)) is not None]


def _checked(e: Expr) -> Array:
    """Let a distribution's argument take an open end of its domain, if rounding alone can put it there."""
    (x,), (domain, what) = e.args, e.attr
    for end, _ in _rounded_ends(x, domain):
        domain = domain.hull(Interval((end, 0), (end, 0)))
    exact = exact_sum(x) if domain.within(UNIT) else None
    return CHECKED.make(x if exact is None else cast(exact, x.dtype), attr=(domain, what))


def _violation(e: Expr) -> Array:
    """Clear a failed requirement where the value has only rounded onto an open end of its domain."""
    failed, x = e.args
    for end, log in _rounded_ends(x, e.attr.domain):
        failed = failed & ~((x == end) & np.isfinite(log))
    return e.with_args([failed, x])


def _with_tiny(k: int, formula: Callable[..., Array]) -> Callable[[Expr], Array]:
    """Return a rule that switches to `formula` where argument k, a concentration, is tiny and may have underflowed.

    The formula takes that argument's logarithm, and then all the arguments.
    """

    def rule(e: Expr) -> Array:
        log = exact_log(e.args[k]) if is_drawn_in_logs(e.args[k]) else None
        return None if log is None else where(np.abs(e.args[k]) < _TINY, formula(log, *e.args), e)

    return rule


def _tiny_count(log_r: Array, k: Array, r: Array, log_p: Array, log_q: Array) -> Array:
    return r * log_q + where(k > 0, log_r - np.log(k) + k * log_p, 0.0)


# --- inverses


def _arctanh(e: Expr) -> Array:
    core, rewrap = unwrapped(e.args[0])
    return rewrap(core.args[0]) if core.op is ew.tanh else None


def _is_downcast(x: Expr) -> bool:
    return x.op is ew.CAST and x.is_float and x.args[0].dtype == FLOAT64


def _round_trip(e: Expr) -> Array:
    """Remove a downcast that is followed by an upcast."""
    (x,) = e.args
    return x.args[0] if e.dtype == FLOAT64 and _is_downcast(x) else None


def _detach(e: Expr) -> Array:
    """Move a downcast out of a stop-gradient, so that an upcast after it can remove it."""
    (x,) = e.args
    return detach(x.args[0]) if _is_downcast(x) else None


def _undone(result: Expr) -> Array:
    """Simplify (a + t) − a and (a · t) / a to t. If the bracket is detached, a derivative in a remains."""
    if result.op not in (ew.subtract, ew.divide):
        return result
    x, a = result.args
    if result.op is ew.subtract and scalar_of(a) == 0:
        return x
    is_detached = x.op is DETACH
    x = x.args[0] if is_detached else x
    x = x.args[0] if x.op is ATOM else x
    x = x.args[0] if x.op is ew.within else x
    if x.op is ew.add and result.op is ew.divide and scalar_of(x.args[0]) == 0:  # a `loc` of 0
        x = x.args[1]
    if x.op is not (ew.add if result.op is ew.subtract else ew.multiply) or not any(arg is a for arg in x.args):
        return result
    t = x.args[x.args[0] is a]
    if not is_detached or a.op is CONSTANT:
        return detach(t) if is_detached else t
    return detach(t) + (detach(a) - a) if result.op is ew.subtract else detach(t) * (detach(a) / a)


def _preimage(e: Expr) -> Expr:
    """Replace the inverse of a linear map, applied to that map's image of z, by z."""
    result, image = e.args
    return image.args[1] if image.op is IMAGE and image.attr is e.attr else result


_RULES: dict[object, Callable[[Expr], Array]] = {
    ew.log: _log,
    ew.log1p: _log,
    ew.power: _power,
    ew.sqrt: _power,
    ew.add: _sum,
    ew.subtract: _difference,
    **dict.fromkeys((ew.less, ew.less_equal, ew.equal, ew.not_equal), _before_rounding),
    ew.divide: _quotient,
    log1mexp: lambda e: log_of_one_minus_exp(e.args[0]),
    gammaln: _with_tiny(0, lambda log_a, a: -log_a),
    log_gamma_density: _with_tiny(0, lambda log_a, a, x, log_x: log_a + (a - 1) * log_x - x),
    NEGATIVE_BINOMIAL_LOG_PMF: _with_tiny(1, _tiny_count),
    CHECKED: _checked,
    VIOLATION: _violation,
    **dict.fromkeys((PRESUMED, WATCHED), lambda e: e.args[0]),
    ew.arctanh: _arctanh,
    ew.CAST: _round_trip,
    DETACH: _detach,
    UNDOING: lambda e: _undone(e.args[0]),
    PREIMAGE: _preimage,
}
