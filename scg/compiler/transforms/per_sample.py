"""The stages that turn the program for one sample into plain arithmetic, ready to be batched."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from scg.compiler.analysis.ties import Ties
from scg.compiler.estimation.zero_probabilities import rounding_logs
from scg.compiler.rewrites.broadcasts import broadcast_late
from scg.compiler.rewrites.lookups import hoist_over_gathers
from scg.compiler.rewrites.stabilise import stabilised
from scg.compiler.rewrites.ties import break_ties
from scg.compiler.sample_program import SampleProgram
from scg.ir.expr import Expr, Primitive, rewrite
from scg.ir.flow import Flow
from scg.ir.ops.elementwise import log1p, where
from scg.ir.ops.markers import FOR_ANALYSIS_ONLY, STOCHASTIC, STOP_GRADIENT, detach


def inline_draws(program: SampleProgram) -> SampleProgram:
    """Inline each pathwise node's sampler, and wrap all other draws in a stop-gradient.

    The markers that only the analyses read go too. The numerical stabilisation rewrites run in the same walk.
    """
    plan, rounding = program.plan, set()
    pathwise = {node.name for node, choice in plan.choices.items() if choice.estimator.pathwise} if plan else set()
    if plan and program.objectives:
        rounding = {e.source for e in rounding_logs(plan.request.graph, plan.facts.checks.needed)}
    roots = rewrite(program.roots, partial(inlined, pathwise=pathwise, rounding=rounding), dict(program.placeholders))
    return replace(program.with_roots(roots), placeholders={})


def inlined(e: Expr, args: list[Expr], pathwise: Collection[str] = (), rounding: Collection[Expr] = ()) -> Expr:
    """The rewrite rule of `inline_draws`. For `rounding`, see `rounding_logs`."""
    if e.source in rounding and e.op is e.source.op:  # one of those logarithms, or an estimator's copy of it
        return _flat_at_minus_infinity(stabilised(e.with_args(args)), e.op)
    if e.op is STOP_GRADIENT:
        return detach(args[0])
    if e.op is STOCHASTIC:
        return args[0] if e.attr in pathwise else stabilised(detach(args[0]))
    return args[0] if e.op in FOR_ANALYSIS_ONLY else stabilised(e.with_args(args))


def _flat_at_minus_infinity(log: Expr, op: Primitive) -> Expr:
    """Give a logarithm no derivative where it is −∞, unless stabilisation has made it another operation."""
    if log.op is not op:
        return log
    (x,) = log.args
    return log.with_args([where(x == (-1 if op is log1p else 0), detach(x), x)])


def find_ties(program: SampleProgram) -> Ties:
    """Find the kinks and cases of an inlined program whose own derivative rules could disagree at a tie."""
    assert program.plan is not None
    request, smoothness = program.plan.request, program.plan.facts.smoothness
    # An inlined expression points back to the one that the user wrote, also if the graph is a transformed copy.
    written = {e.source: e for e in smoothness.written} | {e: e for e in smoothness.written}
    return Ties(
        Flow(program.roots),
        program.differentiated,
        [param.expr for param in request.wrt],
        written,
        lambda switch: smoothness.step_of(written[switch], request.wrt),
        request.order,
    )


def resolve_ties(program: SampleProgram) -> SampleProgram:
    """Make all cases that meet at one point take the same side of it, so that a smooth whole gets its derivative."""
    return program.with_roots(break_ties(program.roots, find_ties(program))) if program.objectives else program


def hoist(program: SampleProgram) -> SampleProgram:
    """Do work before a broadcast, and on a table instead of on each row that is looked up in it."""
    if not program.hoists_for:
        return program
    return program.with_roots(hoist_over_gathers(broadcast_late(program.roots), program.hoists_for))
