"""Moves what shifts or scales a whole path into its increments, from where it can be pushed into their density.

spot · exp(cumsum(y)) becomes exp(cumsum(y′)), in which the first increment also holds log(spot).
"""

import numpy as np

from scg.compiler.analysis.smoothness import Smoothness
from scg.graph.frozen import FrozenGraph
from scg.graph.transform import transformed
from scg.ir.expr import Array, Expr, rewrite
from scg.ir.flow import differentiable
from scg.ir.interval import POSITIVE
from scg.ir.ops import elementwise as ew
from scg.ir.ops.markers import NAMED, detach
from scg.ir.ops.reductions import CUMSUM
from scg.ir.ops.shapes import broadcast, pad_rank


def with_increments_moved(graph: FrozenGraph, smoothness: Smoothness) -> FrozenGraph | None:
    """Return the graph with this done on the way to each unsolved jump, or None if there is nothing to move."""
    jumps, replaced = smoothness.jumps, dict[Expr, Expr]()
    moving = graph.flow.downstream((param.expr for param in graph.params), differentiable)

    def rule(e: Expr, args: list[Expr]) -> Expr:
        for i in range(2) if e in smoothness.taints and e.op in (ew.add, ew.subtract, ew.multiply, ew.divide) else ():
            path, other = e.args[i], e.args[1 - i]
            is_positive = jumps.ranges[other].within(POSITIVE)
            # A factor goes into a logarithm, so it must be no mask, and no draw may take it through 0.
            is_start = other in moving and other not in graph.random
            suits = is_positive or is_start or (e.op in (ew.add, ew.subtract) and other not in graph.random)
            suits &= path in jumps.continuous and path.shape == e.shape and (not i or e.op in (ew.add, ew.multiply))
            if suits and (moved := _inside(e.op, args[i], args[1 - i], is_positive)) is not None:
                return replaced.setdefault(e, moved)
        return e.with_args(args)

    rewrite([e for e in graph.flow.order if e in smoothness.taints], rule)
    return transformed(graph, {}, replaced=replaced) if replaced else None


def _inside(op: Array, path: Expr, other: Expr, is_positive: bool = False) -> Expr | None:
    """Return `op(path, other)` with the operation done within the path's exponential or running sum, or else None."""
    while path.op is NAMED:
        path = path.args[0]
    is_scaling = op in (ew.multiply, ew.divide)
    if path.op is ew.exp and is_scaling:
        shift, log = ew.add if op is ew.multiply else ew.subtract, ew.log(other if is_positive else np.abs(other))
        exponent = _inside(shift, path.args[0], log)
        size = ew.exp(shift(path.args[0], log) if exponent is None else exponent)
        return size if is_positive else size * np.sign(detach(other))
    if path.op is not CUMSUM or path.attr.reverse or path.attr.exclusive:
        return None
    if not is_scaling:
        return path.with_args([op(path.args[0], np.diff(broadcast(other, path.shape), axis=path.attr.axis, prepend=0))])
    is_level = pad_rank(other, path.ndim).shape[path.attr.axis] == 1
    return path.with_args([op(path.args[0], other)]) if is_level else None
