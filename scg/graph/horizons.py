"""Loops with no length. Shapes are static, so each has room for some steps: its horizon, which grows when needed."""

import copy
import dataclasses
from collections.abc import Hashable, Mapping
from functools import cached_property

from scg.graph.copies import mapped, structure_of, top_frame
from scg.graph.declarations import Frame
from scg.graph.frozen import Structure
from scg.ir.expr import INT, Expr, constant, derived_from, ordered
from scg.ir.ops.loops import CARRY, LOOP, STEP, Label
from scg.ir.ops.markers import VALID_INDEX


def with_horizons(structure: Structure, horizons: Mapping[Hashable, int]) -> Structure:
    """A copy in which the loops that share each `Label.horizon` have room for so many steps."""
    labels: dict[Label | None, Label] = {}
    for label in sorted(structure.scopes, key=lambda label: len(structure.scopes[label])):
        length = horizons.get(label.horizon, label.length)
        labels[label] = dataclasses.replace(label, length=length, parent=labels.get(label.parent))
    frames = {scope[-1]: copy.copy(scope[-1]) for scope in structure.scopes.values()}

    def moved(e: Expr, args: list[Expr]) -> Expr:
        if e.op is STEP or e.op is CARRY:
            return e.op.make(attr=(labels[e.attr[0]], *e.attr[1:]), owner=e.owner)
        if e.op is LOOP:
            return LOOP.make(args[0], constant(labels[e.attr].length, INT), *args[2:], attr=labels[e.attr])
        if e.op is VALID_INDEX:
            return VALID_INDEX.make(*args, attr=(e.attr[0], tuple(frames[frame] for frame in e.attr[1])))
        return e.with_args(args)

    parts, held, new = (structure.nodes, structure.scopes, top_frame(structure)), list[Expr](), dict[Expr, Expr]()
    mapped(parts, held.append, {})
    for e in ordered(held):
        with derived_from(e):
            new[e] = moved(e, [new[arg] for arg in e.args])
    copies: dict[int, Frame] = {id(old): frame for old, frame in frames.items()}
    for old, frame in frames.items():
        vars(frame).update(mapped(vars(old), new.__getitem__, copies), label=labels[old.label])
    nodes, scopes, top = mapped(parts, new.__getitem__, copies)
    for node in nodes.values():  # What it has worked out from the old lengths must go.
        for name in [name for name in vars(node) if isinstance(getattr(type(node), name, None), cached_property)]:
            delattr(node, name)
    return structure_of(structure, nodes, {labels[label]: scope for label, scope in scopes.items()}, top)
