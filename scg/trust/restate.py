"""Copies of a graph's structure with other estimators, baselines or noise. The graph itself never changes."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from scg.analysis.structure import Structure
from scg.declarations import Declarations, Node, Stochastic
from scg.errors import Site
from scg.ir.elementwise import as_expr, cast
from scg.ir.expr import Array, Expr, derived_from, ordered
from scg.ir.host import State
from scg.ir.loops import Label
from scg.ir.markers import NAMED
from scg.ir.noise import Noise

Settings = Mapping[str, Mapping[str, Any]]  # by a node's name, its `estimator` and `baseline`

_OPAQUE = (Label, State, Site, type)  # hold no expression, and matter by identity


def _structure(like: Structure, nodes: dict[str, Node], scopes: Any, frame: Any) -> Structure:
    """Its expressions keep their owner, by which errors name the user's nodes."""
    declared: Declarations = copy.copy(like.owner)
    declared.nodes, declared.scopes, declared.frames = nodes, scopes, [frame]
    structure = Structure(declared)
    structure.owner = like.owner
    return structure


def _top(structure: Structure) -> Any:
    """The top frame, with the tokens that it had when the structure was taken."""
    frame = copy.copy(structure.owner.frames[0])
    frame.tokens = dict(zip(frame.tokens, structure.tokens))
    return frame


def with_settings(structure: Structure, settings: Settings) -> Structure:
    """For estimators that draw as the node's own does."""
    nodes = dict(structure.nodes)
    for name, setting in settings.items():
        nodes[name] = copy.copy(nodes[name])
        vars(nodes[name]).update(setting)
    return _structure(structure, nodes, structure.scopes, _top(structure))


def with_nodes(structure: Structure, *added: Node) -> Structure:
    nodes = structure.nodes | {node.name: node for node in added}
    return _structure(structure, nodes, structure.scopes, _top(structure))


def unused_name(structure: Structure, name: str) -> str:
    while name in structure.nodes:
        name += "'"
    return name


def named(structure: Structure, name: str, e: Array) -> Node:
    name = unused_name(structure, name)
    return Node(name, NAMED.make(e, attr=name, owner=structure.owner), ())


def with_arguments(structure: Structure, changed: Mapping[Expr, tuple[Expr, ...]]) -> Structure:
    """Some expressions get other arguments, and all that holds them follows: nodes, distributions and loops."""
    parts = structure.nodes, structure.scopes, _top(structure)
    held: list[Expr] = []
    new: dict[Expr, Expr] = {}
    _mapped(parts, held.append, {})
    for e in ordered(held, lambda e: changed.get(e, e.args)):
        with derived_from(e):
            new[e] = e.with_args([new[arg] for arg in changed.get(e, e.args)])
    return _structure(structure, *_mapped(parts, new.__getitem__, {}))


def _mapped(x: Any, change: Callable[[Expr], Any], copies: dict[int, Any]) -> Any:
    """A copy of nested containers and objects, with each expression changed."""
    if isinstance(x, Expr):
        return change(x)
    if isinstance(x, dict):
        return {key: _mapped(value, change, copies) for key, value in x.items()}
    if isinstance(x, tuple | list) and not isinstance(x, _OPAQUE):
        return getattr(x, "_make", type(x))(_mapped(item, change, copies) for item in x)
    if not any(cls.__module__.startswith("scg.") for cls in type(x).__mro__) or isinstance(x, _OPAQUE):
        return x
    if id(x) not in copies and hasattr(x, "__dict__"):
        copies[id(x)] = copy.copy(x)
        vars(copies[id(x)]).update(_mapped(vars(x), change, copies))
    return copies.get(id(x), x)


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
