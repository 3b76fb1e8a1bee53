"""Loops with no length. Shapes are static, so each has room for some steps: its horizon, which grows when needed."""

import copy
import dataclasses
from collections.abc import Hashable, Mapping
from functools import cached_property

from scg.graph.copies import mapped, structure_of, top_frame
from scg.graph.declarations import Frame
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import INT, Expr, constant, derived_from, topological_order
from scg.ir.ops.loops import CARRY, LOOP, STEP, LoopId
from scg.ir.ops.markers import VALID_INDEX


def with_horizons(graph: FrozenGraph, horizons: Mapping[Hashable, int]) -> FrozenGraph:
    """A copy in which the loops that share each `LoopId.horizon` have room for so many steps."""
    loop_ids: dict[LoopId | None, LoopId] = {}
    for loop_id in sorted(graph.scopes, key=lambda loop_id: len(graph.scopes[loop_id])):
        length = horizons.get(loop_id.horizon, loop_id.length)
        loop_ids[loop_id] = dataclasses.replace(loop_id, length=length, parent=loop_ids.get(loop_id.parent))
    frames = {scope[-1]: copy.copy(scope[-1]) for scope in graph.scopes.values()}

    def moved(e: Expr, args: list[Expr]) -> Expr:
        if e.op is STEP or e.op is CARRY:
            return e.op.make(attr=(loop_ids[e.attr[0]], *e.attr[1:]), context=e.context)
        if e.op is LOOP:
            return LOOP.make(args[0], constant(loop_ids[e.attr].length, INT), *args[2:], attr=loop_ids[e.attr])
        if e.op is VALID_INDEX:
            return VALID_INDEX.make(*args, attr=(e.attr[0], tuple(frames[frame] for frame in e.attr[1])))
        return e.with_args(args)

    parts, held, new = (graph.nodes, graph.scopes, top_frame(graph)), list[Expr](), dict[Expr, Expr]()
    mapped(parts, held.append, {})
    for e in topological_order(held):
        with derived_from(e):
            new[e] = moved(e, [new[arg] for arg in e.args])
    copies: dict[int, Frame] = {id(old): frame for old, frame in frames.items()}
    for old, frame in frames.items():
        vars(frame).update(mapped(vars(old), new.__getitem__, copies), loop_id=loop_ids[old.loop_id])
    nodes, scopes, top = mapped(parts, new.__getitem__, copies)
    for node in nodes.values():  # What it has worked out from the old lengths must go.
        for name in [name for name in vars(node) if isinstance(getattr(type(node), name, None), cached_property)]:
            delattr(node, name)
    return structure_of(graph, nodes, {loop_ids[loop_id]: scope for loop_id, scope in scopes.items()}, top)
