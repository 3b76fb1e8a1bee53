"""The mean-field model, in which each draw is its mean. Its derivatives tell how much each agent's state matters."""

import numpy as np

from scg.compiler.estimation.moments import has_moments, mean_of
from scg.compiler.request import Request
from scg.compiler.transforms.differentiate import is_zero, vjp
from scg.graph.declarations import Frame
from scg.graph.transform import new_loop_ids, transformed
from scg.ir.expr import Expr
from scg.ir.ops.elementwise import where
from scg.ir.ops.loops import AT_STEP, Loop, carry_parts
from scg.ir.ops.markers import detach, placeholder
from scg.ir.ops.shapes import full


def importance(request: Request, frame: Frame, position: int) -> Expr | None:
    """Return, at each step of an outermost loop, the derivative of the mean-field cost in a carry's next value.

    No draw reaches it, so it is computed once for all samples. It is None if the model has no such derivative.
    """
    graph, loop = request.graph, frame.loop
    needed = graph.flow.upstream(request.stacked_costs)
    nodes = [node for node in graph.stochastic if node.expr in needed]
    update = carry_parts(loop, position)[2]
    if graph.has_black_boxes or loop.attr.parent or not update.is_float:
        return None
    if not all(has_moments(node.distribution) and node.expr.is_float and not node.is_image for node in nodes):
        return None
    nudge = placeholder((loop.attr.length, *update.shape), update.dtype, loop.context)
    step, parts = Loop.of(loop).step, list(loop.args)
    parts[5 + 3 * position] = update + AT_STEP.make(nudge, step)
    means = {node.expr: mean_of(node.distribution, node.expr) for node in nodes}
    costs = request.on(transformed(graph, {loop: parts}, new_loop_ids(graph), means)).stacked_costs
    (slope,) = vjp(costs, [full(e.shape, 1, e.dtype) for e in costs], [nudge])
    return None if is_zero(slope) else AT_STEP.make(detach(where(np.isfinite(slope), slope, 0.0)), step)
