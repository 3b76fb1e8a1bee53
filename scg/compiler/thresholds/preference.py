"""Where the score function is right too, the rules for when it is also the better choice."""

import math

from scg.compiler.analysis.steepness import may_be_chaotic
from scg.compiler.thresholds.carriers import Coordinate
from scg.compiler.thresholds.coupled import Coupled
from scg.compiler.thresholds.dependence import NONE
from scg.compiler.thresholds.factors import Factors
from scg.compiler.thresholds.formulas import MOST_UNROLLED, while_active
from scg.compiler.thresholds.surfaces import WEAK, Surface
from scg.graph.declarations import Stochastic
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import Expr, topological_order
from scg.ir.flow import differentiable
from scg.ir.ops import elementwise as ew
from scg.ir.ops.loops import CARRY
from scg.ir.ops.markers import NAMED


def why_score_is_better(factors: Factors, surface: Surface) -> str | None:
    """Return why a surface's boundary term would have the greater variance, or None."""
    carrier, name = surface.carrier, surface.carrier.node.name
    if surface.may_be_flat:
        return f"a factor of 0 may keep {name!r} from reaching it"
    if _may_be_chaotic(factors.graph, carrier.node):
        return f"{name!r} feeds a loop that may be chaotic"
    if not isinstance(carrier, Coordinate):
        return None
    if carrier.element.carries_passed > 1:
        return f"{name!r} reaches it only several steps later"
    if _is_last_of_a_long_sum(factors, surface) or _is_outweighed(factors, surface):
        return f"other draws move it far more than {name!r} does"
    return None


def is_ranking(group: Coupled) -> bool:
    """Whether many elements compete to decide a jump, so that few of the picked surfaces have a gap."""
    pieces = (surface.piece for _, surface in group.surfaces)
    return any(x.is_widened or math.prod(x.shape) > 2 * math.prod(group.node.stacked_shape) for x in pieces)


def _may_be_chaotic(graph: FrozenGraph, node: Stochastic) -> bool:
    """Whether the draw reaches a carry whose pathwise derivatives may explode."""
    reached = graph.flow.downstream([node.expr], differentiable)
    return any(may_be_chaotic(graph, e) for e in reached if e.op is CARRY)


def _is_last_of_a_long_sum(factors: Factors, surface: Surface) -> bool:
    node, formulas = surface.carrier.node, factors.formulas
    if math.prod(surface.piece.shape) * MOST_UNROLLED >= math.prod(node.stacked_shape):
        return False
    earlier = (x for x in formulas.leaves(surface.margin) if (formulas.latest(x, node) != NONE).any())
    return any(e is None or _is_running_sum(factors.graph, e) for e in map(formulas.expression, earlier))


def _is_running_sum(graph: FrozenGraph, e: Expr) -> bool:
    if e.op is not CARRY:
        return False
    update = while_active(graph.scopes[e.attr.loop_id][-1], e.attr.position)
    return e in set(topological_order([update], lambda x: x.args if x.op in (ew.add, ew.subtract, NAMED) else ()))


def _is_outweighed(factors: Factors, surface: Surface) -> bool:
    """Whether the carrier is far smaller than the other draws before the jump."""
    before = factors.graph.flow.upstream(factors.formulas.expressions(surface.piece.margin))
    others = (x for x in factors.graph.stochastic if x is not surface.carrier.node and x.expr in before)
    sizes = (factors.constant_size(ew.as_expr(e)) for x in others for e in x.distribution.dispersions[:1])
    return surface.strength < WEAK * min(max(sizes, default=0), 1)
