"""Makes y = shift + scale · z a draw of its own, in place of z, so that it can use the score function.

Parameters in the shift and the scale then move y's density, and no longer reach what follows y.
"""

import dataclasses
import itertools
from collections.abc import Collection, Container, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from scg.compiler.estimation.moments import has_moments, mean_of
from scg.distributions.base import is_infinite
from scg.distributions.degenerate import any_of, location_guard, structural_zeros
from scg.estimators import Score
from scg.graph.declarations import Stochastic
from scg.graph.frozen import FrozenGraph
from scg.graph.transform import transformed, with_nodes
from scg.ir.decompose.formulas import smooth
from scg.ir.expr import Array, Expr, constant, derived_from, topological_order
from scg.ir.ops import elementwise as ew
from scg.ir.ops.loops import CARRY
from scg.ir.ops.markers import NAMED, STOCHASTIC, detach
from scg.ir.ops.scales import WATCHED
from scg.ir.ops.shapes import ASSEMBLE, RESHAPE, SLICE, broadcast, reshape, scalar_of

_MAPPING = (NAMED, RESHAPE, ew.add, ew.subtract, ew.negative, ew.multiply, ew.divide)


class CompilersScore(Score):
    """The score function, as the compiler's choice for a node that could have been pathwise.

    Attributes:
        mean: That of the draw after its shift and scale, if it has been mapped and has one.
    """

    def __init__(self, reason: str, mean: Expr | None = None) -> None:
        self.reason, self.mean = reason, mean


def has_compilers_choice(node: Stochastic) -> bool:
    """Return whether the node is left to the compiler, which may have given it the score function since."""
    return isinstance(node.estimator, CompilersScore | None) and node.baseline.is_default


class AffineMap(NamedTuple):
    """`image` is shift + scale · `part`, reshaped, where the part is the node's draw or a slice of it."""

    node: Stochastic
    part: Expr
    image: Expr
    shift: Expr  # in the part's shape, or a scalar
    scale: Expr
    operands: tuple[Expr, ...] = ()  # that the shift and the scale are made from
    may_vanish: bool = False  # whether the scale may be 0


def affine_maps(graph: FrozenGraph, nodes: Sequence[Stochastic], towards: Container[Expr]) -> list[AffineMap]:
    """Follow the nodes' draws within `towards`, and return the maps that a parameter moves.

    No two of them read each other's draws, except through their images.
    """
    moving, maps = graph.flow.downstream(param.expr for param in graph.params), dict[Expr, AffineMap]()
    for node in reversed(nodes):
        if not (node.distribution.discrete or node.distribution.event_shape):
            for part in _parts(graph, node, towards):
                found = _longest_map(graph, node, part, towards)
                if not moving.isdisjoint(found.operands):
                    maps.setdefault(found.image, found)
    draws = {x.node.expr for x in maps.values()}

    def reads_a_draw(x: AffineMap) -> bool:
        return not draws.isdisjoint(topological_order([x.shift, x.scale], lambda e: () if e in maps else e.args))

    return [x for x in maps.values() if not reads_a_draw(x)]


def _parts(graph: FrozenGraph, node: Stochastic, towards: Container[Expr]) -> list[Expr]:
    """Return the slices of a draw, if it is used only in slices that do not overlap. Else return the whole."""
    users = [e for _, e in graph.flow.users[node.expr] if e in towards]
    if not users or not all(e.op is SLICE for e in users):
        return [node.expr]
    pairs = itertools.combinations([e.attr[::-1] for e in users], 2)
    is_apart = all(any(set(a).isdisjoint(b) for a, b in zip(*pair)) for pair in pairs)
    return users if is_apart else [node.expr]


def _longest_map(graph: FrozenGraph, node: Stochastic, part: Expr, towards: Container[Expr]) -> AffineMap:
    """Follow a part of a draw through sums and products, for as long as it has one use."""
    draw = node.expr
    found = AffineMap(node, part, part, constant(0, draw.dtype), constant(1, draw.dtype))
    own = graph.flow.downstream([draw], lambda e, i: not (e.op is CARRY and e.attr.loop_id in draw.loops))
    while len(users := [pair for pair in graph.flow.users[found.image] if pair[1] in towards]) == 1:
        ((i, e),), shift, scale, may_vanish = users, found.shift, found.scale, found.may_vanish
        operand = e.args[1 - i] if len(e.args) == 2 else constant(0, e.dtype)
        if e.op not in _MAPPING or e.size != part.size or e.loops != draw.loops or operand in own:
            break
        other = reshape(operand, ()) if operand.size == 1 else reshape(broadcast(operand, e.shape), part.shape)
        if e.op in (ew.add, NAMED, RESHAPE) or (e.op is ew.subtract and not i):
            shift = shift - other if e.op is ew.subtract else shift + other
        elif e.op is ew.negative or e.op is ew.subtract:
            shift, scale = other - shift, -scale
        elif e.op is ew.multiply or (e.op is ew.divide and not i):
            shift, scale = (x if scalar_of(x) == 0 else e.op.make(x, other) for x in (shift, scale))
            may_vanish |= e.op is ew.multiply and not graph.ranges[operand].excludes_zero
        else:
            break
        found = AffineMap(node, part, e, shift, scale, (*found.operands, operand), may_vanish)
    return found


def with_images_drawn(
    graph: FrozenGraph, maps: Iterable[AffineMap], reason: str, is_continuous: Collection[Stochastic] = ()
) -> FrozenGraph:
    """Return the graph in which the maps' images are the draws. The samples stay the same, but for rounding.

    Where a scale is 0, the map's or the node's own, there is no density. If no jump follows a node, which
    `is_continuous` says, the derivative passes its shift there as before. For any other node, a call is refused if
    a parameter moves such an element.
    """
    by_node: dict[Stochastic, list[AffineMap]] = {}
    for x in maps:
        by_node.setdefault(x.node, []).append(x)
    replaced, nodes = dict[Expr, Expr](), []
    for node, own in by_node.items():
        with derived_from(node.expr):
            new, changes = _image_node(node, own, reason, node in is_continuous)
        nodes.append(new)
        replaced |= changes
    return transformed(with_nodes(graph, *nodes), {}, replaced=replaced)


def _image_node(
    node: Stochastic, maps: list[AffineMap], reason: str, is_continuous: bool
) -> tuple[Stochastic, dict[Expr, Expr]]:
    """Return the node whose draw holds the maps' images, and what is to replace the old draw and those images."""
    z, (shift, scale) = node.expr.args[0], (maps[0].shift, maps[0].scale)
    if maps[0].part is not node.expr:
        parts = [x.part for x in maps]
        shift = _assembled(node, parts, [x.shift for x in maps])
        scale = _assembled(node, parts, [x.scale for x in maps]) + (1 - _assembled(node, parts, [1.0] * len(maps)))
    sampler, unmoved = shift + scale * z, shift + scale * detach(z)
    is_constant = any_of([structural_zeros(x) for x in node.distribution.dispersions])
    may_vanish = is_constant is not None or any(x.may_vanish for x in maps)
    spread = scale if is_constant is None else ew.where(is_constant, 0.0, scale)
    if may_vanish and not is_continuous:
        sampler = WATCHED.make(sampler, ew.outcome_mul(location_guard(spread == 0, unmoved), np.inf))
    drawn = images = STOCHASTIC.make(sampler, attr=node.name)
    mean = mean_of(node.distribution, z) if has_moments(node.distribution) else None
    mean = mean if mean is None else shift if scalar_of(mean) == 0 else shift + scale * mean
    if may_vanish:
        divisor = _unless_zero(spread, 1.0, scale)
        standard = _unless_zero(spread, detach(z), _quotient(drawn - shift, divisor))
        images = _unless_zero(spread, unmoved, drawn) if is_continuous else drawn
        mean = None if mean is None else _unless_zero(spread, detach(mean), mean)
    else:
        divisor, standard = scale, (drawn - shift) / scale
    replaced = {x.image: reshape(x.part.with_args([images]), x.image.shape) for x in maps if x.part is not node.expr}
    replaced = (replaced or {maps[0].image: reshape(images, maps[0].image.shape)}) | {node.expr: standard}
    # A scale alone leaves a support that ends at 0 or not at all where it is.
    stays = all(scalar_of(x.shift) == 0 for x in maps) and all(map(_is_zero_or_infinite, node.distribution.bounds()))
    log_scale = broadcast(ew.log(np.abs(divisor)), drawn.shape)
    log_prob = (node.log_density if stays else node.log_prob) - log_scale
    changed = {"expr": drawn, "log_prob": log_prob, "log_density": node.log_density - log_scale}
    return dataclasses.replace(node, **changed, estimator=CompilersScore(reason, mean), is_image=True), replaced


@smooth
def _unless_zero(scale: Array, at_zero: Array, elsewhere: Array) -> Array:
    """Choose between two estimators of one derivative. As each is right, the change between them is no jump."""
    return ew.where(scale == 0, at_zero, elsewhere)


_quotient = smooth(np.divide)  # for a divisor that is never 0


def _assembled(node: Stochastic, slices: Sequence[Expr], values: Sequence[Array]) -> Expr:
    """Return zeros in the shape of the draw, with the values added at its slices."""
    pieces = [broadcast(ew.cast(ew.as_expr(x), e.dtype), e.shape) for x, e in zip(values, slices)]
    return ASSEMBLE.make(*pieces, attr=(node.expr.shape, tuple(e.attr for e in slices)))


def _is_zero_or_infinite(end: Array) -> bool:
    return is_infinite(end) or (not isinstance(end, Expr) and not np.any(end))
