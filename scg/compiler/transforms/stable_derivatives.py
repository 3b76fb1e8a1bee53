"""Derivatives that an estimator takes of the graph itself, before `inline_draws` has stabilised its formulas."""

from collections.abc import Sequence

from scg.compiler.rewrites.stabilise import stabilised
from scg.compiler.transforms.batch import changed_loops
from scg.compiler.transforms.differentiate import vjp
from scg.ir.expr import Expr, rewrite
from scg.ir.flow import Flow
from scg.ir.ops.markers import FOR_ANALYSIS_ONLY


def stable_vjp(outputs: Sequence[Expr], cotangents: Sequence[Expr], wrt: Sequence[Expr]) -> list[Expr]:
    """Return `vjp` of the outputs' stable forms. That of `log(cdf(x))` as written is 0 / 0 in a far tail, say.

    It rebuilds the loops that `wrt` reaches, so nothing else may use those.
    """
    flow = Flow(outputs, set(wrt).__contains__)
    reached = flow.downstream(wrt).difference(wrt)
    changed = changed_loops(flow, wrt)
    loops = [loop for loop_id, loop in flow.loops.items() if loop_id not in changed]

    def rule(e: Expr, args: list[Expr]) -> Expr:
        if e not in reached:
            return e.with_args(args)
        return args[0] if e.op in FOR_ANALYSIS_ONLY else stabilised(e.with_args(args))

    return vjp(rewrite(outputs, rule, {e: e for e in (*wrt, *loops)}), cotangents, wrt)
