"""Gives the score function to the draws whose pathwise derivative a pilot run has found too steep."""

from collections.abc import Collection

from scg.compiler.analysis.facts import analyse
from scg.compiler.analysis.steepness import find_suspects
from scg.compiler.estimation.images import CompilersScore, affine_maps, with_images_drawn
from scg.compiler.request import Request
from scg.graph.transform import with_settings
from scg.ir.expr import Expr
from scg.ir.flow import differentiable

_REASON = "a pilot run found its pathwise derivative too steep"


def score_steep_draws(request: Request) -> Request:
    """Return the request for a graph in which the `scored` nodes, after their shifts and scales, use the score."""
    if not request.scored:
        return request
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
    graph = request.graph
    nodes = [node for node in graph.stochastic if node.name in request.scored]
    draws = {x.image for x in affine_maps(graph, nodes, _before_suspects(request))} | {node.expr for node in nodes}
    draws |= {node.expr for node in graph.stochastic if not node.distribution.pathwise}
    moving = graph.flow.downstream((x.expr for x in request.wrt), lambda e, i: differentiable(e, i) and e not in draws)
    return moving.isdisjoint(steep)


def _before_suspects(request: Request) -> set[Expr]:
    graph = request.graph
    pathwise = [node for node in graph.stochastic if node.distribution.pathwise]
    return graph.flow.upstream(find_suspects(graph, request.stacked_costs, pathwise).all, differentiable)
