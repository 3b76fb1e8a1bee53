"""Where each operation breaks: at the zeros of a *margin*, or where that is a whole number."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from scg.compiler.analysis.jumps import Jumps
from scg.compiler.thresholds.formulas import Unsolvable
from scg.ir.expr import BOOL, Expr, topological_order
from scg.ir.flow import Flow
from scg.ir.ops import elementwise as ew
from scg.ir.ops.markers import FORMULA, FORMULA_INPUT, STOCHASTIC
from scg.ir.ops.reductions import MAX, MIN
from scg.ir.ops.running import ACCUMULATE
from scg.ir.ops.sorting import ARGSORT
from scg.ir.smoothness import nowhere

EXTREMES = (ew.maximum, ew.minimum)
_COMPARISONS = (ew.less, ew.less_equal, ew.equal, ew.not_equal)
_MOST_PAIRS = 2**16  # of elements that a sort may exchange


class Margin(NamedTuple):
    value: Expr
    is_periodic: bool = False  # whether the breaks are at all whole numbers, and not at zero alone


def margin_of(jump: Expr) -> Margin:
    """Return the margin of an elementwise operation that jumps or has a kink."""
    op, (x, *others) = jump.op, jump.args
    if op in _COMPARISONS or op in EXTREMES:
        return Margin(x - others[0])
    if op in (ew.sign, ew.absolute) or (op is ew.CAST and jump.dtype == BOOL) or op.name == "signbit":
        return Margin(x)
    if op in (ew.floor, ew.ceil, ew.trunc, ew.CAST):
        return Margin(x, True)
    if op in (ew.rint, ew.wrap):
        return Margin((x if op is ew.rint else x / (2 * math.pi)) - 0.5, True)
    if op in (ew.floor_divide, ew.mod):
        return Margin(x / others[0], True)
    raise Unsolvable(f"the places where `{op.label(jump)}` breaks are not known")


def all_margins(jump: Expr, jumps: Jumps, flow: Flow) -> list[Margin]:
    """Return arrays of margins for the breaks of any operation.

    Where its argument turns NaN, so does one of them. Another is 0 there if that is the edge of an elementwise domain.
    """
    found = list(_own_margins(jump, jumps))
    for e in (e for e in _turning_nan(jump, jumps, flow) if isinstance(e.op, ew.Elementwise)):
        x = e.args[-1 if e.op.smoothness.has_shape_parameters else 0]
        found += [Margin(x - end) for end, _ in e.op.smoothness.domain_of(e) if math.isfinite(end)]
    return [x for x in found if x.value.size]


def _own_margins(e: Expr, jumps: Jumps) -> Iterator[Margin]:
    x = e.args[0]
    if e.op is FORMULA:
        for part in topological_order([x], lambda y: () if y.op is FORMULA_INPUT or y.op is FORMULA else y.args):
            declared = part.op.smoothness
            has_cases = not (declared.jumps is nowhere and declared.kinks is nowhere)
            is_cast = part.op is ew.CAST and part.is_float
            if has_cases and not is_cast and not jumps.continuous.isdisjoint(part.args):
                yield from _own_margins(part, jumps)
    elif e.op in (MAX, MIN) or (e.op is ACCUMULATE and e.attr.op in EXTREMES):
        yield Margin(x - e)
    elif e.op is ARGSORT:
        if x.size * x.shape[-1] > _MOST_PAIRS:
            raise Unsolvable("it has too many cases")
        first, second = np.triu_indices(x.shape[-1], 1)
        yield Margin(x[..., first] - x[..., second])
    elif e.op.name == "fmod":
        yield Margin(x / e.args[1], True)
    else:
        yield Margin(x) if is_nan_test(e) else margin_of(e)


def is_nan_test(e: Expr) -> bool:
    return e.op is ew.not_equal and e.args[0] is e.args[1]


def may_turn_nan(e: Expr, jumps: Jumps) -> bool:
    """Return whether e may also break where a draw makes an argument NaN."""
    return is_nan_test(e) or not jumps.may_be_nan.isdisjoint(e.args)


def _turning_nan(e: Expr, jumps: Jumps, flow: Flow) -> list[Expr]:
    """Return the functions before e that a draw may take outside their domains."""
    suspects = jumps.nan_may_move if is_nan_test(e) else jumps.may_be_nan
    before = flow.upstream(suspects.intersection(e.args), lambda x, i: x in suspects and x.op is not STOCHASTIC)
    return sorted((x for x in before if x in suspects and jumps.may_leave_domain(x)), key=flow.position.__getitem__)
