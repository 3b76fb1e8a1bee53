"""Gives the score function to the draws whose pathwise derivative a pilot run has found too steep."""

from collections.abc import Collection
from dataclasses import replace

from scg.compiler.analysis.facts import analyse
from scg.compiler.analysis.steepness import find_suspects
from scg.compiler.estimation.images import CompilersScore, affine_maps, with_images_drawn
from scg.compiler.request import Request
from scg.graph.transform import transformed, with_nodes, with_settings
from scg.ir.expr import Expr, derived_from
from scg.ir.flow import differentiable
from scg.ir.ops.elementwise import as_expr
from scg.ir.ops.loops import AT_STEP
from scg.ir.ops.markers import STOCHASTIC
from scg.ir.ops.shapes import broadcast

_REASON = "a pilot run found its pathwise derivative too steep"


def score_steep_draws(request: Request) -> Request:
    """Return the request for a graph in which the `scored` nodes, after their shifts and scales, use the score."""
    if not request.scored:
        return request
    request = _with_draws_in_loops(request)
    graph = request.graph
    nodes = [node for node in graph.stochastic if node.name in request.scored]
    maps = affine_maps(graph, nodes, _before_suspects(request))
    before_jumps = graph.flow.upstream(x for jump in analyse(request).smoothness.breaks for x in jump.args)
    continuous = [node for node in nodes if node.expr not in before_jumps]
    mapped = with_images_drawn(graph, maps, _REASON, continuous) if maps else graph
    others = request.scored.difference(x.node.name for x in maps)
    return request.on(with_settings(mapped, {name: {"estimator": CompilersScore(_REASON)} for name in others}))


def is_cut_off(request: Request, steep: Collection[Expr]) -> bool:
    """Whether no derivative would pass these expressions any more, once the request's `scored` nodes are."""
    request = _with_draws_in_loops(request)
    graph = request.graph
    nodes = [node for node in graph.stochastic if node.name in request.scored]
    draws = {x.image for x in affine_maps(graph, nodes, _before_suspects(request))} | {node.expr for node in nodes}
    draws |= {node.expr for node in graph.stochastic if not node.distribution.pathwise}
    moving = graph.flow.downstream((x.expr for x in request.wrt), lambda e, i: differentiable(e, i) and e not in draws)
    return {e.source for e in moving}.isdisjoint(e.source for e in steep)


def _with_draws_in_loops(request: Request) -> Request:
    """Move each scored array of draws that a loop takes as its `xs` into that loop, where its shift is known."""
    graph, replaced, nodes = request.graph, dict[Expr, Expr](), []
    needed = graph.flow.upstream(request.stacked_costs)
    for node in (node for node in graph.stochastic if node.name in request.scored and not node.scope):
        users, d = [e for _, e in graph.flow.users[node.expr] if e in needed], node.distribution
        scope = graph.scope_of(users[0]) if len(users) == 1 and users[0].op is AT_STEP else ()
        if len(scope) == 1 and not (d.batch_shape or d.event_shape or d.is_users_own):
            (entry,), (sampler, *bounds) = users, node.expr.args
            with derived_from(node.expr):
                e = replaced[entry] = STOCHASTIC.make(AT_STEP.make(sampler, entry.args[1]), *bounds, attr=node.name)
                log_prob, log_density = d.log_prob(e), broadcast(as_expr(d.log_density(e)), e.shape)
            nodes.append(replace(node, expr=e, scope=scope, log_prob=log_prob, log_density=log_density))
    return request.on(transformed(with_nodes(graph, *nodes), {}, replaced=replaced)) if nodes else request


def _before_suspects(request: Request) -> set[Expr]:
    graph = request.graph
    pathwise = [node for node in graph.stochastic if node.distribution.pathwise]
    return graph.flow.upstream(find_suspects(graph, request.stacked_costs, pathwise).all, differentiable)
