"""The push-out method (Rubinstein 1992), for jumps that cannot be solved, such as those in a black box.

A draw z that enters as y = shift + scale · z becomes a draw of y itself, which uses the score function. Parameters in
the shift and the scale then move y's density, and no longer reach what follows y.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from scg.compiler.analysis.facts import Facts, analyse
from scg.compiler.analysis.smoothness import Smoothness
from scg.compiler.thresholds.selection import Thresholds, solve_thresholds
from scg.compiler.thresholds.whitening import can_be_whitened, whitened
from scg.distributions.base import is_infinite
from scg.estimators import Score
from scg.graph.declarations import Stochastic
from scg.graph.frozen import FrozenGraph
from scg.graph.transform import transformed, with_nodes
from scg.ir.expr import Array, Expr, constant, derived_from, topological_order
from scg.ir.ops import elementwise as ew
from scg.ir.ops.loops import CARRY
from scg.ir.ops.markers import NAMED, STOCHASTIC
from scg.ir.ops.shapes import broadcast, scalar_of


class PushedOut(Score):
    """The score function of a draw after its shift and scale."""

    reason = "its shift and scale are pushed into its density, as a jump that is not solved follows them"


class _Affine(NamedTuple):
    """`image` is shift + scale · the node's draw."""

    node: Stochastic
    image: Expr
    shift: Expr
    scale: Expr


def push_out(thresholds: Thresholds) -> Thresholds:
    """If a parameter still reaches a jump, try the graph with its normal vectors whitened, and then with push-outs."""
    for rewritten in (_with_normals_whitened, _with_maps_pushed_out):
        if thresholds.refused and (graph := rewritten(thresholds.facts)) is not None:
            found = solve_thresholds(analyse(thresholds.facts.request.on(graph)))
            thresholds = found if found.refused < thresholds.refused else thresholds
    return thresholds


def _with_normals_whitened(facts: Facts) -> FrozenGraph | None:
    nodes = [x for x in facts.request.graph.stochastic if can_be_whitened(x) and x.expr in facts.smoothness.taints]
    return whitened(facts.request.graph, nodes) if nodes else None


def _with_maps_pushed_out(facts: Facts) -> FrozenGraph | None:
    maps = _affine_maps(facts.request.graph, facts.smoothness)
    return _with_images_drawn(facts.request.graph, maps) if maps else None


def _affine_maps(graph: FrozenGraph, smoothness: Smoothness) -> list[_Affine]:
    """Return maps that a parameter moves, no two of which read each other's draws."""
    flow, maps = graph.flow, dict[Expr, _Affine]()  # by the draw
    moving = flow.downstream(param.expr for param in graph.params)
    for node in reversed(graph.stochastic):
        is_scalar = not (node.distribution.discrete or node.distribution.event_shape)
        if is_scalar and node.estimator is None and node.expr in smoothness.taints:
            found, operands = _longest_map(graph, node, smoothness)
            if not moving.isdisjoint(operands) and all(found.image is not x.image for x in maps.values()):
                maps[node.expr] = found
    images = {x.image for x in maps.values()}
    read = {
        x.node: topological_order([x.shift, x.scale], lambda e: () if e in images else e.args) for x in maps.values()
    }
    return [x for x in maps.values() if maps.keys().isdisjoint(read[x.node])]


def _longest_map(graph: FrozenGraph, node: Stochastic, smoothness: Smoothness) -> tuple[_Affine, list[Expr]]:
    """Follow the draw through sums and products towards the jump. Also return their other operands."""
    draw, operands = node.expr, list[Expr]()
    found = _Affine(node, draw, constant(0, draw.dtype), constant(1, draw.dtype))
    own = graph.flow.downstream([draw], lambda e, i: not (e.op is CARRY and e.attr.loop_id in draw.loops))
    while len(users := [pair for pair in graph.flow.users[found.image] if pair[1] in smoothness.taints]) == 1:
        ((i, e),), (_, _, shift, scale) = users, found
        other = e.args[1 - i] if len(e.args) == 2 else constant(0, e.dtype)
        if e.shape != draw.shape or e.loops != draw.loops or other in own:
            break
        if e.op is ew.add or e.op is NAMED or (e.op is ew.subtract and not i):
            shift = shift - other if e.op is ew.subtract else shift + other
        elif e.op is ew.negative or e.op is ew.subtract:
            shift, scale = other - shift, -scale
        elif e.op is ew.multiply or (e.op is ew.divide and not i):
            shift, scale = (x if scalar_of(x) == 0 else e.op.make(x, other) for x in (shift, scale))
        else:
            break
        found = _Affine(node, e, shift, scale)
        operands.append(other)
    return found, operands


def _with_images_drawn(graph: FrozenGraph, maps: list[_Affine]) -> FrozenGraph:
    replaced, nodes = dict[Expr, Expr](), []
    for node, image, shift, scale in maps:
        with derived_from(node.expr):
            drawn = STOCHASTIC.make(shift + scale * node.expr.args[0], attr=node.name)
            log_scale = broadcast(ew.log(np.abs(scale)), image.shape)
            # A scale alone leaves a support that ends at 0 or not at all where it is.
            stays = scalar_of(shift) == 0 and all(map(_is_zero_or_infinite, node.distribution.bounds()))
            log_prob, log_density = (
                (node.log_density if stays else node.log_prob) - log_scale,
                node.log_density - log_scale,
            )
            replaced |= {image: drawn, node.expr: (drawn - shift) / scale}
        nodes.append(
            dataclasses.replace(node, expr=drawn, log_prob=log_prob, log_density=log_density, estimator=PushedOut())
        )
    return transformed(with_nodes(graph, *nodes), {}, replaced=replaced)


def _is_zero_or_infinite(end: Array) -> bool:
    return is_infinite(end) or (not isinstance(end, Expr) and not np.any(end))
