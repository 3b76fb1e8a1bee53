"""Transformations of a frozen graph. Each returns a changed copy, and leaves the original as it is."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from scg.estimators import Estimator
from scg.estimators.baselines import as_baseline
from scg.graph.declarations import Frame, Node, Stochastic
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import INT, Array, Expr, constant, derived_from, topological_order
from scg.ir.ops.elementwise import as_expr, cast
from scg.ir.ops.loops import CARRY, LOOP, STEP, LoopId
from scg.ir.ops.markers import NAMED, STOP_GRADIENT, VALID_INDEX
from scg.ir.ops.noise import Noise

Settings = Mapping[str, Mapping[str, Any]]  # by a stochastic node's name, fields such as `estimator` and `baseline`
Change = Callable[[Expr], Any]


def transformed(
    graph: FrozenGraph,
    arguments: Mapping[Expr, Sequence[Expr]],
    loop_ids: Mapping[LoopId, LoopId] | None = None,
    replaced: Mapping[Expr, Expr] | None = None,
) -> FrozenGraph:
    """Return a copy in which some expressions have other arguments or are `replaced`, or some loops have other ids.

    All that holds them follows: other expressions, nodes, distributions, estimators, baselines and loops.
    """
    ids, replaced = loop_ids or {}, replaced or {}
    arguments = {**arguments, **{old: (new,) for old, new in replaced.items()}}
    frames = {scope[-1]: Frame(scope[-1].key, ids.get(key, key)) for key, scope in graph.scopes.items()}

    def rebuilt(e: Expr, args: list[Expr]) -> Expr:
        if e in replaced:
            return args[0]
        if (e.op is STEP or e.op is CARRY) and e.attr.loop_id in ids:
            return e.op.make(attr=e.attr._replace(loop_id=ids[e.attr.loop_id]), context=e.context)
        if e.op is LOOP and e.attr in ids:
            return LOOP.make(args[0], constant(ids[e.attr].length, INT), *args[2:], attr=ids[e.attr])
        if e.op is VALID_INDEX:
            return VALID_INDEX.make(*args, attr=e.attr._replace(scope=tuple(frames[frame] for frame in e.attr.scope)))
        return e.with_args(args)

    roots: list[Expr] = []
    _mapped(graph, frames, lambda e: roots.append(e) or e)  # type: ignore[func-returns-value]
    new: dict[Expr, Expr] = {}
    for e in topological_order(roots, lambda e: arguments.get(e, e.args)):
        with derived_from(e):
            new[e] = rebuilt(e, [new[arg] for arg in arguments.get(e, e.args)])
    return _mapped(graph, frames, new.__getitem__)


def _mapped(graph: FrozenGraph, frames: Mapping[Frame, Frame], change: Change) -> FrozenGraph:
    """Return the graph with each expression that it holds changed. This fills in the new `frames`."""
    copies: dict[int, Any] = {}

    def mapped_node(node: Node) -> Node:
        held = _EXPRESSION_FIELDS if isinstance(node, Stochastic) else ("expr",)
        changed = {name: _with_expressions(getattr(node, name), change, copies) for name in held}
        return dataclasses.replace(node, scope=tuple(frames[frame] for frame in node.scope), **changed)

    for old, frame in frames.items():
        frame.key, frame.active, frame.loop = _with_expressions((old.key, old.active, old.loop), change, copies)
    scopes = (tuple(frames[frame] for frame in scope) for scope in graph.scopes.values())
    return dataclasses.replace(
        graph,
        nodes={name: mapped_node(node) for name, node in graph.nodes.items()},
        scopes={scope[-1].loop.attr: scope for scope in scopes},
        tokens=[change(token) for token in graph.tokens],
    )


_EXPRESSION_FIELDS = ("expr", "distribution", "log_prob", "log_density", "requirements", "key", "estimator", "baseline")


def _with_expressions(x: Any, change: Change, copies: dict[int, Any]) -> Any:
    """Return a copy of a value with each expression in it changed.

    A distribution, an estimator or a baseline may be of the user's own class, so all its attributes are searched.
    """
    if isinstance(x, Expr):
        return change(x)
    if isinstance(x, dict):
        return {key: _with_expressions(value, change, copies) for key, value in x.items()}
    if isinstance(x, tuple | list):
        return getattr(x, "_make", type(x))(_with_expressions(item, change, copies) for item in x)
    is_ours = any(cls.__module__.startswith("scg.") for cls in type(x).__mro__)
    if is_ours and id(x) not in copies and hasattr(x, "__dict__"):
        copies[id(x)] = copy.copy(x)
        vars(copies[id(x)]).update(_with_expressions(vars(x), change, copies))
    return copies.get(id(x), x)


def with_settings(graph: FrozenGraph, settings: Settings) -> FrozenGraph:
    """Return a copy with other estimators or baselines. A change to or from a relaxation changes the draw."""
    nodes, draws = dict(graph.nodes), {}
    for old in (node for node in graph.stochastic if node.name in settings):
        setting = {key: as_baseline(x) if key == "baseline" else x for key, x in settings[old.name].items()}
        new = nodes[old.name] = dataclasses.replace(old, **setting)  # type: ignore[arg-type]
        if "estimator" in setting and any(x and x.has_own_draw for x in (old.estimator, new.estimator)):
            with derived_from(old.expr):
                draw = (new.estimator or Estimator()).draw(
                    old.distribution, Noise(old.name, old.key), old.log_prob.shape
                )
                draws[old.expr] = (cast(as_expr(draw), old.expr.dtype), *old.expr.args[1:])
    changed = dataclasses.replace(graph, nodes=nodes)
    return transformed(changed, draws) if draws else changed


def with_default_estimators(graph: FrozenGraph, nodes: Sequence[Stochastic]) -> FrozenGraph:
    """Return a copy in which these nodes draw from their distributions, and the compiler chooses their estimators."""
    return with_settings(graph, {node.name: {"estimator": None} for node in nodes}) if nodes else graph


def with_horizons(graph: FrozenGraph, horizons: Mapping[Hashable, int]) -> FrozenGraph:
    """Return a copy in which the loops that share each `LoopId.horizon` have room for so many steps.

    Shapes are static, so a loop with no length has room for some steps: its horizon, which grows when needed.
    """
    return transformed(graph, {}, new_loop_ids(graph, horizons))


def new_loop_ids(graph: FrozenGraph, horizons: Mapping[Hashable, int] | None = None) -> dict[LoopId, LoopId]:
    """Return an id of its own for a copy of each loop, with these horizons if it has no length."""
    ids: dict[Any, LoopId] = {}
    for old in sorted(graph.scopes, key=lambda loop_id: len(graph.scopes[loop_id])):
        length = (horizons or {}).get(old.horizon, old.length)
        ids[old] = dataclasses.replace(old, length=length, parent=ids.get(old.parent))
    return ids


def with_stopped_params(graph: FrozenGraph, values: Mapping[str, Array]) -> FrozenGraph:
    """Return a copy in which `stop_gradient` gives these values of the parameters, whatever a call passes."""
    stopped = [e for e in graph.flow.order if e.op is STOP_GRADIENT]
    changed = {e: (constant(values[e.args[0].attr.name], e.dtype),) for e in stopped}
    return transformed(graph, changed) if changed else graph


def with_nodes(graph: FrozenGraph, *added: Node) -> FrozenGraph:
    """Return a copy with more named nodes."""
    return dataclasses.replace(graph, nodes={**graph.nodes, **{node.name: node for node in added}})


def unused_name(graph: FrozenGraph, name: str) -> str:
    """Return the name, with as many primes as keep it apart from the graph's."""
    while name in graph.nodes:
        name += "'"
    return name


def named(graph: FrozenGraph, name: str, e: Array) -> Node:
    """Return a deterministic node for `with_nodes`, under an unused name."""
    name = unused_name(graph, name)
    return Node(name, NAMED.make(e, attr=name, context=graph.context), ())
