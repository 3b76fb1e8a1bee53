"""Control variates that are functions of a relaxed draw. They are unbiased only where they are continuous in it."""

from collections.abc import Callable

from scg.compiler.analysis.influence import Influence, aligned
from scg.compiler.transforms.differentiate import vjp
from scg.errors import BiasError
from scg.graph.declarations import Stochastic
from scg.ir.expr import Expr, rewrite
from scg.ir.flow import Flow, differentiable
from scg.ir.ops.elementwise import exclude, where
from scg.ir.ops.linalg import CHOLESKY
from scg.ir.ops.markers import STOCHASTIC
from scg.ir.ops.shapes import broadcast, full
from scg.ir.ranges import find_ranges


def continuous_in(flow: Flow, source: Expr, is_detached: Callable[[Expr], bool]) -> set[Expr]:
    """Return what the source reaches by continuous, differentiable operations alone, and by no detached draw."""
    range_of = find_ranges(flow).__getitem__

    def along(e: Expr, i: int) -> bool:
        return e.op is not exclude or i == 1

    moved = flow.downstream([source], along)

    def breaks(e: Expr) -> bool:
        inputs = [i for i, arg in flow.edges[e] if arg in moved and along(e, i)]
        if not inputs or e.op is STOCHASTIC:
            return bool(inputs) and is_detached(e)
        poles = [x for x in e.op.poles(e, range_of) if not range_of(x).excludes_zero]
        rough = not moved.isdisjoint([*e.op.jumps(e, range_of), *poles])
        rough |= e.op is CHOLESKY  # A relaxed draw may take the matrix through a singular one.
        return rough or not all(differentiable(e, i) for i in inputs)

    return moved - flow.downstream(filter(breaks, moved), along)


def control_at(node: Stochastic, control: Expr, source: Expr, point: Expr) -> tuple[Expr, Expr]:
    """Return, at one step, the part of a control that each element reaches, and its derivative in that element.

    The control is a function of `source`, and is evaluated where that is the point.
    """
    flow = Flow([control])  # which has no edge from the carries of the loops around the node
    moved = flow.downstream([source])
    if control in moved and control not in continuous_in(flow, source, lambda e: True):
        raise BiasError(
            f"The control of the {node} may jump as the relaxed draw moves, or has no derivative in it, which would "
            "bias the gradient. Build it from continuous functions, with no comparison, rounding or black box.",
            node.site,
        )
    regions = Influence([control], flow, moved).reach.get(source, {frozenset(): 1})
    sizes = dict(enumerate(node.log_prob.shape))
    same = ({x[:2] for x in region if not x.later and not x.shift} for region in regions)
    links = {a: b for a, b in set.intersection(*same) if sizes.get(a) == control.shape[b]}
    (slope,) = vjp([control], [full(control.shape, 1, control.dtype)], [source])
    results = [broadcast(aligned(control, links, len(sizes)), node.log_prob.shape), slope]
    value, slope = rewrite(results, replaced={source: point})
    return value, where(point * (1 - point) == 0, 0.0, slope)  # The slope may be infinite there.
