"""Copies of the graph's loops, for a term that evaluates them again with something that they themselves computed."""

import dataclasses
from collections.abc import Container, Mapping, Sequence

from scg.compiler.transforms.batch import changed_loops
from scg.ir.expr import Expr, rewrite
from scg.ir.flow import Flow
from scg.ir.ops.loops import CARRY, LOOP, STEP, LoopId


def with_values(
    results: Sequence[Expr], values: Mapping[Expr, Expr], among: Container[LoopId | None] | None = None
) -> list[Expr]:
    """Replace placeholders by values. A loop cannot read its own results, so each that reads one is copied.

    If only some loops can be the graph's own, they are `among`.
    """
    flow = Flow(results)
    ids = {loop_id for e in flow.downstream(values) for loop_id in e.loops if among is None or loop_id in among}
    variables = [e for e in flow.order if e.op in (STEP, CARRY) and e.attr.loop_id in ids]
    ids |= changed_loops(flow, [*variables, *(values if among is None else ())])
    copies = {loop_id: dataclasses.replace(loop_id) for loop_id in ids}

    def rule(e: Expr, args: list[Expr]) -> Expr:
        if e.op in (STEP, CARRY) and e.attr.loop_id in copies:
            return e.op.make(attr=e.attr._replace(loop_id=copies[e.attr.loop_id]), context=e.context)
        return LOOP.make(*args, attr=copies[e.attr]) if e.op is LOOP and e.attr in copies else e.with_args(args)

    return rewrite(results, rule, dict(values))
