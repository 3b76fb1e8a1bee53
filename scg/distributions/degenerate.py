"""Point masses: elements whose dispersion (scale or concentration) is 0, so that their draw is a constant.

A zero is structural if data, constants or discrete draws make it, as in `t * np.sqrt(n)` with n = 0. No parameter
can move it, and a score may leave the element out. At any other zero, a gradient is pathwise or refused.

A guard here is a quantity that the compiler treats as a probability: a call is refused where it is 0 and has a
derivative. See `Distribution.vanishing_probabilities`.
"""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from scg.ir.decompose.formulas import smooth
from scg.ir.expr import ARGUMENT, CONSTANT, Array, Expr, value_of
from scg.ir.ops import elementwise as ew
from scg.ir.ops.lookup import GATHER
from scg.ir.ops.loops import AT_STEP
from scg.ir.ops.markers import CHECKED, NAMED, STOCHASTIC, detach
from scg.ir.ops.noise import NOISE
from scg.ir.ops.reductions import SUM
from scg.ir.ops.scales import PRESUMED, WATCHED
from scg.ir.ops.shapes import ASSEMBLE, Rearrangement, broadcast, scalar_of

_DEPTH = 10  # how deep an expression is searched
_KEEPING_ZEROS = (NAMED, CHECKED, PRESUMED, ew.CAST, ew.sqrt, ew.absolute, ew.negative, ew.divide)


def any_of(conditions: Sequence[Array]) -> Array:
    """Return the elementwise "or" of some masks, where None stands for a mask that is false everywhere."""
    possible = [x for x in conditions if x is not None]
    return functools.reduce(operator.or_, possible) if possible else None


def is_draw(x: Array) -> bool:
    """Whether x is a stochastic node, or leads to one through a short chain of first arguments."""
    for _ in range(_DEPTH):
        if not isinstance(x, Expr) or x.op is STOCHASTIC or not x.args:
            break
        x = x.args[0]
    return isinstance(x, Expr) and x.op is STOCHASTIC


def _is_param(x: Expr) -> bool:
    return x.op is ARGUMENT and x.context.nodes[x.attr.name].kind == "param"  # type: ignore[attr-defined]


def _only_rearranges(x: Expr) -> bool:
    """Whether x only selects or reorders the elements of its first argument."""
    return x.op in (GATHER, AT_STEP) or (isinstance(x.op, Rearrangement) and x.op is not ASSEMBLE)


def _keeps_zeros(x: Expr) -> bool:
    """Whether x is 0 where its first argument is."""
    return x.op in _KEEPING_ZEROS or (x.op is ew.power and (scalar_of(x.args[1]) or 0) > 0)


def may_vanish(x: Array, depth: int = _DEPTH, through_params: bool = False) -> bool:
    """Whether x may be exactly 0, judged by its form. A parameter's own zero counts only with `through_params`."""
    if not isinstance(x, Expr) or x.op is CONSTANT:
        return not np.all(value_of(x) if isinstance(x, Expr) else x)
    if not depth or (x.op is STOCHASTIC and x.context.is_discrete(x)):
        return True
    if _is_param(x):
        return through_params and not x.op.interval(x).excludes_zero
    if x.op in (ew.exp, ew.softplus, ew.sigmoid, NOISE):
        return False
    parts = (may_vanish(arg, depth - 1, through_params) for arg in x.args)
    minus_zero = x.op is ew.subtract and scalar_of(x.args[1]) == 0
    if _keeps_zeros(x) or _only_rearranges(x) or minus_zero or x.op in (STOCHASTIC, SUM, WATCHED):
        return next(parts)
    if x.op in (ew.multiply, ew.subtract):
        return any(parts) or (through_params and x.op is ew.subtract)
    return all(parts) if x.op in (ew.add, ew.maximum) else True


def _is_fixed(x: Expr, depth: int) -> bool:
    """Whether no parameter or continuous draw can move x."""
    if x.op is STOCHASTIC:
        return x.context.is_discrete(x)
    if not x.is_float or x.op in (CONSTANT, ARGUMENT):
        return not _is_param(x)
    return bool(depth and x.args) and x.op is not NOISE and all(_is_fixed(arg, depth - 1) for arg in x.args)


def structural_zeros(x: Array, depth: int = _DEPTH) -> Array:
    """Return where x is 0 whatever the parameters are; None if that is nowhere, or cannot be shown."""
    if not may_vanish(x, depth):
        return None
    if not isinstance(x, Expr) or _is_fixed(x, depth):
        return x == 0
    parts = (structural_zeros(arg, depth - 1) for arg in x.args if depth)
    if x.op is ew.multiply:
        found = any_of(list(parts))
    elif x.op is ew.add:
        both = [part for part in parts if part is not None]
        found = both[0] & both[1] if len(both) == 2 else None
    elif x.op is ew.where:
        first, second = (False if part is None else part for part in list(parts)[1:] or (None, None))
        is_possible = _is_fixed(x.args[0], depth) and not (first is False and second is False)
        found = ew.where(x.args[0], first, second) if is_possible else None
    else:
        found = next(parts, None) if _keeps_zeros(x) or _only_rearranges(x) else None
        found = x.with_args([found, *x.args[1:]]) if found is not None and _only_rearranges(x) else found
    return None if found is None else broadcast(found, x.shape)


def location_guard(constant: Array, location: Expr) -> Expr:
    """Return a guard that is 0 just where `constant` is true, and has a derivative there if the location moves.

    Its weights are uneven, so that the derivatives of several elements do not cancel.
    """
    shape = np.broadcast_shapes(constant.shape, location.shape)
    weights = np.random.default_rng(0).uniform(1, 2, shape)
    return ew.where(constant, weights * (location - detach(location)), 1.0)


def nonstructural_zero_guards(dispersion: Array, location: Array) -> list[Expr]:
    """Return guards for a dispersion that a parameter may take to 0, and for the location there.

    The score is NaN at such a zero. The guards refuse it even if every cost equals its baseline.
    """
    if not (isinstance(dispersion, Expr) and may_vanish(dispersion, through_params=True)):
        return []
    return (
        [dispersion, location - ew.where(dispersion == 0, detach(location), np.inf)]
        if isinstance(location, Expr)
        else [dispersion]
    )


def guard_moving_zero(dispersion: Array, x: Array) -> Array:
    """Return x, whose derivative is wrong where the dispersion is 0, with a guard on that dispersion."""
    is_needed = isinstance(dispersion, Expr) and may_vanish(dispersion, through_params=True)
    return WATCHED.make(x, ew.outcome_mul(dispersion, np.inf)) if is_needed else x


@smooth
def nan_where_zero(dispersion: Array, value: Array) -> Array:
    """Return the value, with NaN where the dispersion is 0."""
    return ew.where(dispersion == 0, np.nan, value) if isinstance(dispersion, Expr) or not np.all(dispersion) else value
