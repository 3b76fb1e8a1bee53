"""Copies of a graph's structure with other estimators, baselines or noise. The graph itself never changes."""

import copy
from collections.abc import Mapping
from typing import Any

from scg.graph.copies import mapped, structure_of, top_frame
from scg.graph.declarations import Node, Stochastic
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import Array, Expr, constant, derived_from, topological_order
from scg.ir.ops.elementwise import as_expr, cast
from scg.ir.ops.markers import NAMED, STOP_GRADIENT
from scg.ir.ops.noise import Noise

Settings = Mapping[str, Mapping[str, Any]]  # by a node's name, its `estimator` and `baseline`


def with_settings(graph: FrozenGraph, settings: Settings) -> FrozenGraph:
    """For estimators that draw as the node's own does."""
    nodes = dict(graph.nodes)
    for name, setting in settings.items():
        nodes[name] = copy.copy(nodes[name])
        vars(nodes[name]).update(setting)
    return structure_of(graph, nodes, graph.scopes, top_frame(graph))


def with_nodes(graph: FrozenGraph, *added: Node) -> FrozenGraph:
    nodes = graph.nodes | {node.name: node for node in added}
    return structure_of(graph, nodes, graph.scopes, top_frame(graph))


def unused_name(graph: FrozenGraph, name: str) -> str:
    while name in graph.nodes:
        name += "'"
    return name


def named(graph: FrozenGraph, name: str, e: Array) -> Node:
    name = unused_name(graph, name)
    return Node(name, NAMED.make(e, attr=name, context=graph.context), ())


def with_arguments(graph: FrozenGraph, changed: Mapping[Expr, tuple[Expr, ...]]) -> FrozenGraph:
    """Some expressions get other arguments, and all that holds them follows: nodes, distributions and loops."""
    parts = graph.nodes, graph.scopes, top_frame(graph)
    held: list[Expr] = []
    new: dict[Expr, Expr] = {}
    mapped(parts, held.append, {})
    for e in topological_order(held, lambda e: changed.get(e, e.args)):
        with derived_from(e):
            new[e] = e.with_args([new[arg] for arg in changed.get(e, e.args)])
    return structure_of(graph, *mapped(parts, new.__getitem__, {}))


def with_stopped_params(graph: FrozenGraph, values: Mapping[str, Array]) -> FrozenGraph:
    """`stop_gradient` gives these values, wherever the parameters go."""
    stopped = [e for e in graph.flow.order if e.op is STOP_GRADIENT]
    changed = {e: (constant(values[e.args[0].attr[0]], e.dtype),) for e in stopped}
    return with_arguments(graph, changed) if changed else graph


def relaxed(graph: FrozenGraph) -> list[Stochastic]:
    return [node for node in graph.stochastic if node.estimator is not None and node.estimator.biased]


def with_true_draws(graph: FrozenGraph, nodes: list[Stochastic]) -> FrozenGraph:
    """These nodes draw from their distributions, whatever their estimators did, and the compiler chooses anew."""
    if not nodes:
        return graph
    changed = {}
    for node in nodes:
        with derived_from(node.expr):
            draw = as_expr(node.distribution.draw(Noise(node.name, node.key), node.log_prob.shape))
            changed[node.expr] = (cast(draw, node.expr.dtype), *node.expr.args[1:])
    return with_settings(with_arguments(graph, changed), {node.name: {"estimator": None} for node in nodes})
