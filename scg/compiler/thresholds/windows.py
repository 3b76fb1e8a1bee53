"""A control variate for the gaps of a chain that forgets, as an inventory does when it orders up to a level.

The two sides of every step's surface run for a short window, in lanes that take the steps in turn. Where they have met
by its end, that is the whole gap. So the few continuations that run to the end can be spent on the others.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scg.compiler.estimation.counterfactuals import entry
from scg.compiler.thresholds import indices
from scg.compiler.thresholds.pieces import selected
from scg.compiler.transforms.batch import for_each_value
from scg.graph.declarations import Stochastic
from scg.ir.expr import BOOL, INT, Expr, argument, constant, rewrite, topological_order
from scg.ir.flow import Flow
from scg.ir.ops import elementwise as ew
from scg.ir.ops.host import BLACKBOX
from scg.ir.ops.lookup import positions
from scg.ir.ops.loops import (
    AT_STEP,
    LAST,
    LOOP,
    STACK,
    Loop,
    LoopId,
    carry,
    make_loop,
    runs_in_full,
    stack,
    step_number,
)
from scg.ir.ops.shapes import concatenate

WINDOW = 8  # steps


class Windows(NamedTuple):
    """For each step's surface."""

    gap: Expr  # within the window
    is_open: Expr  # whether the two sides still differ at its end


def forgetting_carries(node: Stochastic, costs: Sequence[Expr]) -> list[Expr]:
    """Return the carries through which a scalar draw reaches these costs of its loop, if all can be reset."""
    if len(node.scope) != 1 or node.expr.shape:
        return []
    loop = node.scope[0].loop
    is_plain = runs_in_full(loop) and loop.attr.length >= 2 * WINDOW and node.scope[0].active is None
    if not (is_plain and all(e.op is STACK and e.args[0] is loop for e in costs)):
        return []
    flow = Flow(costs)
    needed, reached = flow.upstream(e.args[1] for e in costs), flow.downstream([node.expr])
    if any(e.loops and e.op in (LOOP, BLACKBOX) for e in needed):
        return []
    parts = Loop.of(loop)
    updates = {x: update for x, update in zip(parts.carries, parts.updates) if x in needed and x in reached}
    can_reset = (not reached.issuperset(topological_order([e], selected)) for e in updates.values())
    return list(updates) if all(can_reset) else []


def windows(node: Stochastic, costs: Sequence[Expr], carries: Sequence[Expr], above: Expr, below: Expr) -> Windows:
    """Run both sides of each step, where the draw is `above` and `below`."""
    loop, context, dtype = node.scope[0].loop, node.expr.context, above.dtype
    old, steps = Loop.of(loop), loop.attr.length
    step, lane = step_number(LoopId(steps), context), argument(context, object(), (), INT)
    starts = step % WINDOW == lane % WINDOW
    point = ew.where(lane < WINDOW, AT_STEP.make(above, step), AT_STEP.make(below, step))
    own = {x: carry(step.attr.loop_id, k, x.shape, x.dtype, context) for k, x in enumerate(carries)}
    total = carry(step.attr.loop_id, len(own), (), dtype, context)
    replaced = {x: AT_STEP.make(stack(loop, x), step) for x in old.carries}
    replaced |= {x: ew.where(starts, replaced[x], variable) for x, variable in own.items()} | {old.step: step}

    def rule(e: Expr, args: list[Expr]) -> Expr:
        return ew.where(starts, point, e.with_args(args)) if e is node.expr else e.with_args(args)

    roots = [*(old.updates[x.attr.position] for x in carries), *(ew.cast(e.args[1], dtype).sum() for e in costs)]
    outside = {e: e for e in topological_order(roots, lambda e: e.args if e.loops else ()) if not e.loops}
    results = rewrite(roots, rule, outside | replaced)
    updates, summed = results[: len(own)], sum(results[len(own) :], ew.where(starts, constant(0, dtype), total))
    triples = [(variable, old.inits[x.attr.position], new) for (x, variable), new in zip(own.items(), updates)]
    twin = make_loop(step, [*triples, (total, constant(0, dtype), summed)])
    uneven = np.random.default_rng(0)  # so that an order in another slot of a pipeline is another state
    weighted = (ew.cast(e, dtype) * constant(uneven.uniform(1, 2, e.shape), dtype) for e in updates)
    state = sum((e.sum() for e in weighted), constant(0, dtype))
    by_lane = {twin, final := LAST.make(twin, total), *topological_order([lane % WINDOW, lane < WINDOW])}
    summed, state, final = for_each_value(
        [summed, state, final], lane, positions(2 * WINDOW, -1), lambda e: not (e.loops or e in by_lane)
    )
    twin = final.args[0]
    ending = (Loop.of(twin).step + 1) % WINDOW  # the lane whose window ends with this step
    gaps, distances = (stack(twin, entry(e, ending) - entry(e, ending + WINDOW))[WINDOW - 1 :] for e in (summed, state))
    cut_short = np.arange(steps - WINDOW + 1, steps) % WINDOW  # the lanes of the last steps, whose gaps are whole
    last_gaps = indices.take(final[:WINDOW] - final[WINDOW:], [cut_short])
    return Windows(concatenate([gaps, last_gaps], 0), concatenate([distances != 0, constant(cut_short < 0, BOOL)], 0))
