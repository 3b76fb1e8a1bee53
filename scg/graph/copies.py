"""What it takes to copy a graph's structure with some of its expressions changed."""

import copy
from collections.abc import Callable
from typing import Any

from scg.errors import Site
from scg.graph.declarations import Declarations, Node
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import Expr
from scg.ir.ops.host import BlackBoxState
from scg.ir.ops.loops import LoopId

_OPAQUE = (LoopId, BlackBoxState, Site, type)  # hold no expression, and matter by identity


def structure_of(like: FrozenGraph, nodes: dict[str, Node], scopes: Any, frame: Any) -> FrozenGraph:
    """Its expressions keep their owner, by which errors name the user's nodes."""
    declared: Declarations = copy.copy(like.context)
    declared.nodes, declared.scopes, declared.frames = nodes, scopes, [frame]
    graph = FrozenGraph(declared)
    graph.context = like.context
    return graph


def top_frame(graph: FrozenGraph) -> Any:
    """The top frame, with the tokens that it had when the structure was taken."""
    frame = copy.copy(graph.context.frames[0])
    frame.tokens = dict(zip(frame.tokens, graph.tokens))
    return frame


def mapped(x: Any, change: Callable[[Expr], Any], copies: dict[int, Any]) -> Any:
    """A copy of nested containers and objects, with each expression changed."""
    if isinstance(x, Expr):
        return change(x)
    if isinstance(x, dict):
        return {key: mapped(value, change, copies) for key, value in x.items()}
    if isinstance(x, tuple | list) and not isinstance(x, _OPAQUE):
        return getattr(x, "_make", type(x))(mapped(item, change, copies) for item in x)
    if not any(cls.__module__.startswith("scg.") for cls in type(x).__mro__) or isinstance(x, _OPAQUE):
        return x
    if id(x) not in copies and hasattr(x, "__dict__"):
        copies[id(x)] = copy.copy(x)
        vars(copies[id(x)]).update(mapped(vars(x), change, copies))
    return copies.get(id(x), x)
