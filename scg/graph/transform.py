"""Copies of a graph's structure with other estimators, baselines or noise. The graph itself never changes."""

import copy
from collections.abc import Mapping
from typing import Any

from scg.graph.copies import mapped, structure_of, top_frame
from scg.graph.declarations import Node, Stochastic
from scg.graph.frozen import Structure
from scg.ir.expr import Array, Expr, constant, derived_from, ordered
from scg.ir.ops.elementwise import as_expr, cast
from scg.ir.ops.markers import NAMED, STOP_GRADIENT
from scg.ir.ops.noise import Noise

Settings = Mapping[str, Mapping[str, Any]]  # by a node's name, its `estimator` and `baseline`


def with_settings(structure: Structure, settings: Settings) -> Structure:
    """For estimators that draw as the node's own does."""
    nodes = dict(structure.nodes)
    for name, setting in settings.items():
        nodes[name] = copy.copy(nodes[name])
        vars(nodes[name]).update(setting)
    return structure_of(structure, nodes, structure.scopes, top_frame(structure))


def with_nodes(structure: Structure, *added: Node) -> Structure:
    nodes = structure.nodes | {node.name: node for node in added}
    return structure_of(structure, nodes, structure.scopes, top_frame(structure))


def unused_name(structure: Structure, name: str) -> str:
    while name in structure.nodes:
        name += "'"
    return name


def named(structure: Structure, name: str, e: Array) -> Node:
    name = unused_name(structure, name)
    return Node(name, NAMED.make(e, attr=name, owner=structure.owner), ())


def with_arguments(structure: Structure, changed: Mapping[Expr, tuple[Expr, ...]]) -> Structure:
    """Some expressions get other arguments, and all that holds them follows: nodes, distributions and loops."""
    parts = structure.nodes, structure.scopes, top_frame(structure)
    held: list[Expr] = []
    new: dict[Expr, Expr] = {}
    mapped(parts, held.append, {})
    for e in ordered(held, lambda e: changed.get(e, e.args)):
        with derived_from(e):
            new[e] = e.with_args([new[arg] for arg in changed.get(e, e.args)])
    return structure_of(structure, *mapped(parts, new.__getitem__, {}))


def with_stopped_params(structure: Structure, values: Mapping[str, Array]) -> Structure:
    """`stop_gradient` gives these values, wherever the parameters go."""
    stopped = [e for e in structure.flow.order if e.op is STOP_GRADIENT]
    changed = {e: (constant(values[e.args[0].attr[0]], e.dtype),) for e in stopped}
    return with_arguments(structure, changed) if changed else structure


def relaxed(structure: Structure) -> list[Stochastic]:
    return [node for node in structure.stochastic if node.estimator is not None and node.estimator.biased]


def with_true_draws(structure: Structure, nodes: list[Stochastic]) -> Structure:
    """These nodes draw from their distributions, whatever their estimators did, and the compiler chooses anew."""
    if not nodes:
        return structure
    changed = {}
    for node in nodes:
        with derived_from(node.expr):
            draw = as_expr(node.distribution.draw(Noise(node.name, node.key), node.log_prob.shape))
            changed[node.expr] = (cast(draw, node.expr.dtype), *node.expr.args[1:])
    return with_settings(with_arguments(structure, changed), {node.name: {"estimator": None} for node in nodes})
