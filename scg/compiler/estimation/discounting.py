"""Discounted sums over the steps of a node's innermost loop."""

from scg.compiler.analysis.influence import DownstreamTerms, Influence
from scg.graph.declarations import Stochastic
from scg.graph.frozen import members
from scg.ir.expr import Expr
from scg.ir.ops.reductions import cumsum
from scg.ir.ops.running import RECURRENCE, delayed
from scg.ir.ops.shapes import broadcast, full, take_range, with_size


def later_sum(x: Expr, axis: int, decay: float) -> Expr:
    """Return x[t + 1] + decay · x[t + 2] + decay² · x[t + 3] + …, along an axis that is counted from the end."""
    if decay:
        x = RECURRENCE.make(full(x.shape, decay, x.dtype), x, attr=(axis, True))
    return delayed(x, axis, True, 0)


def discounted_cost(
    node: Stochastic, influence: Influence, reach: DownstreamTerms, active: Expr, discount: float
) -> Expr:
    """Return Q̂, with each cost weighted by the discount to the power of its steps after the draw.

    A term that does not tell the steps apart counts at the last one that is `active`.
    """
    time, shape = len(node.scope) - 1, node.stacked_shape
    axis, parts = time - len(shape), []
    for region, bits in reach.items():
        link = next((x for x in region if x.axis == time), None)
        if link is None or not link.later:
            part = influence.cost_to_go({region: bits}, shape)
            assert part is not None
            if link is None:
                taken = broadcast(active, with_size(active.shape, axis, shape[time]))
                part = part * discount ** cumsum(taken, axis, reverse=True, exclusive=True)
        else:  # A term may have more entries than the loop has steps.
            length = max(shape[time], *(x.shape[link.term_axis] - link.shift for x in members(bits, influence.terms)))
            same_step = region - {link} | {link._replace(later=False)}
            part = influence.cost_to_go({same_step: bits}, with_size(shape, axis, length))
            assert part is not None
            part = discount * take_range(later_sum(part, axis, discount), axis, range(shape[time]))
        parts.append(part)
    return sum(parts[1:], parts[0])
