"""Solves each smooth piece of a jump for one scalar of one draw, which makes it a surface in the space of the noise."""

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from scg.compiler.analysis.jumps import Jumps
from scg.compiler.thresholds import algebra
from scg.compiler.thresholds.carriers import Carrier, Coordinate, GaussianDraw, Projection
from scg.compiler.thresholds.dependence import NONE
from scg.compiler.thresholds.factors import Factors
from scg.compiler.thresholds.formulas import Element, Formulas, Unsolvable
from scg.compiler.thresholds.pieces import FarBack, Piece, Splitter, cases_of
from scg.distributions.degenerate import structural_zeros
from scg.graph.declarations import Stochastic
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import Expr, constant, rewrite, topological_order
from scg.ir.flow import differentiable
from scg.ir.interval import REAL
from scg.ir.ops import elementwise as ew
from scg.ir.ops.host import BLACKBOX
from scg.ir.ops.loops import CARRY
from scg.ir.ops.markers import STOCHASTIC
from scg.ir.ops.scales import ATOM
from scg.ir.ops.shapes import scalar_of

_STRETCHING = (ew.add, ew.subtract, ew.negative, ew.multiply, ew.divide, ew.CAST, ew.exp, ew.log, ew.sqrt)
_SHAPES = ("concentration", "concentration0", "concentration1")  # below 1, each gives a density a pole
_MOST_SURFACES = 24  # of one margin
_MOST_CANDIDATES = 4  # draws that are tried
WEAK = 0.03  # A carrier is passed over if another draw moves the margin so much more.
_MOST_TESTS = 2**24  # elements of one array of surfaces
NO_DRAW = "in one of its cases, no continuous draw smooths it"


@dataclass(frozen=True, eq=False)
class Surface:
    """A piece that is smooth in its carrier."""

    piece: Piece
    carrier: Carrier
    margin: Expr  # as a function of the carrier's variable
    level: Expr  # a variable for the margin's value, in the roots
    roots: Sequence[Expr]
    coefficients: Sequence[Expr]  # Where one of these is zero, the carrier cannot move the margin.
    has_other_noise: bool  # whether other continuous draws reach the margin
    may_be_flat: bool  # whether such a zero may well have a positive probability
    strength: float  # how far the carrier moves the margin, as far as constant factors show

    def margin_at(self, point: Expr) -> Expr:
        """Return the margin with its carrier at this point."""
        return algebra.substitute(self.margin, self.carrier.variable, point)

    def roots_around_sample(self) -> list[Expr]:
        """Return the formulas of all roots. Of a rounding's, return the two around the sample."""
        levels = [constant(0, self.level.dtype)]
        if self.piece.is_periodic:
            levels = [below := ew.floor(self.margin_at(self.carrier.sampled)), below + 1]
        return [algebra.substitute(root, self.level, level) for root in self.roots for level in levels]


def sampler_of(graph: FrozenGraph, node: Stochastic) -> set[Expr]:
    """Return what a draw is computed from, back to other draws and carries."""
    return graph.flow.upstream(node.expr.args[:1], lambda e, i: e.op not in (STOCHASTIC, CARRY))


class Solver:
    """Finds the surfaces of margins. `projecting` are the Gaussian nodes whose linear forms may be carriers."""

    def __init__(self, formulas: Formulas, jumps: Jumps, projecting: Collection[Stochastic] = ()) -> None:
        self.formulas, self.graph, self.jumps, self.projecting = formulas, formulas.graph, jumps, projecting
        self.factors, self.splitter = Factors(formulas, jumps.continuous), Splitter(formulas)
        self._gaussian = functools.cache(functools.partial(GaussianDraw, formulas))
        self._nodes = {node.expr: (k, node) for k, node in enumerate(self.graph.stochastic)}
        self._moving = self.graph.flow.downstream(param.expr for param in self.graph.params)

    def surfaces(self, piece: Piece) -> list[Surface]:
        """Return surfaces that cover all places where the margin is zero. Some parts of them may be no jumps."""
        if not piece.mask.any():
            return []
        if math.prod(piece.shape) > _MOST_TESTS:
            raise Unsolvable("it has too many cases")
        candidates = self._candidates(piece)
        if not candidates:
            return self._atom(piece)
        found: list[list[Surface]] = []
        failures: list[Unsolvable] = []
        for k, node in enumerate(candidates[:_MOST_CANDIDATES]):
            try:
                found.append(self._along(replace(piece, skipped=piece.skipped.union(candidates[:k])), node))
            except Unsolvable as failure:
                failures.append(failure)
            if found and not _is_flat(found[-1]) and _strength(found[-1]) > WEAK:
                break
        if not found:
            raise failures[0]
        usable = [x for x in found if not _is_flat(x)] or [[y for x in found[0] for y in self._by_cases(x)]]
        best = max(usable, key=_strength)
        return best if _strength(usable[0]) < WEAK * _strength(best) else usable[0]

    def _by_cases(self, surface: Surface) -> list[Surface]:
        """Split a surface whose carrier has a clipped factor, so that other draws carry the case in which that is 0."""
        if not _is_flat([surface]):
            return [surface]
        clipped = [e for formula in surface.coefficients for e in self.factors.clipped_draws(formula)]
        margin = self.factors.exposing(surface.piece.margin, clipped, keeps=False)
        selections = (e for e in topological_order([margin]) if any(scalar_of(x) == 0 for x, _ in cases_of(e)))
        if (e := next(selections, None)) is None:
            return [surface]
        try:
            return self._all(
                [self.splitter.chosen(replace(surface.piece, margin=margin), e, *case) for case in cases_of(e)]
            )
        except Unsolvable:
            if isinstance(surface.carrier, Coordinate) and surface.carrier.element.carries_passed:
                raise
            return [surface]

    def _all(self, pieces: Iterator[Piece] | Sequence[Piece]) -> list[Surface]:
        found: list[Surface] = []
        for piece in pieces:
            found += self.surfaces(piece)
            if len(found) > _MOST_SURFACES:
                raise Unsolvable("it has too many cases")
        return found

    def _candidates(self, piece: Piece) -> list[Stochastic]:
        """Return the continuous draws that the margin is made from: those of its own step first, and the last first."""
        flow, starts = (
            self.graph.flow,
            [e for e in self.formulas.expressions(piece.margin) if e in self.jumps.continuous],
        )

        def before(passing_carries: bool) -> list[Stochastic]:
            parts = flow.upstream(
                starts, lambda e, i: e.op is not STOCHASTIC and (passing_carries or e.op is not CARRY)
            )
            nodes = sorted((self._nodes[e] for e in parts if e in self._nodes), key=lambda pair: -pair[0])
            return [node for _, node in nodes if not node.distribution.discrete]

        nodes = dict.fromkeys([*before(False), *before(True)])
        return [node for node in nodes if ((self._latest(piece, node) != NONE) & piece.mask).any()]

    def _latest(self, piece: Piece, node: Stochastic) -> np.ndarray:
        leaves = self.formulas.leaves(piece.margin)
        return functools.reduce(np.maximum, (self.formulas.latest(leaf, node) for leaf in leaves), np.array(NONE))

    def _atom(self, piece: Piece) -> list[Surface]:
        """A branch with no draw has no surface. It may make one step in the objective, but no staircase."""
        parts = list(self.formulas.expressions(piece.margin))
        sources = self.graph.flow.upstream((e for e in parts if e in self.jumps.continuous), differentiable)
        if any(e.op is BLACKBOX for e in sources):
            raise Unsolvable("its noise comes from a black box, whose distribution is not known")
        has_many = any(e in self.graph.random or (e.size > 1 and e not in self._moving) for e in parts)
        if has_many and not self._moving.isdisjoint(parts):
            raise Unsolvable(NO_DRAW)
        return []

    def _along(self, piece: Piece, node: Stochastic) -> list[Surface]:
        """Expand the margin until the node's latest element shows, and split it at each branch on the way."""
        if node in self.projecting and (found := self._projected(piece, node)) is not None:
            return found
        if node.is_image:
            raise Unsolvable(f"the shift and scale of {node.name!r} are pushed into its density")
        if node.distribution.event_shape:
            raise Unsolvable(f"the elements of {node.name!r} are not independent")
        if not node.distribution.dispersions and any(e.op is ATOM for e in sampler_of(self.graph, node)):
            raise Unsolvable(f"a part of {node.name!r} may be a point mass")
        formulas = self.formulas
        while True:
            latest = self._latest(piece, node)
            reached = {
                leaf: (formulas.latest(leaf, node) == latest) & (latest != NONE)
                for leaf in formulas.leaves(piece.margin)
            }
            holders = [leaf for leaf, where in reached.items() if (where & piece.mask).any()]
            if not holders:
                return self.surfaces(piece)
            if (branches := self.splitter.branches(piece, holders)) is not None:
                return self._all(branches)
            leaf = next((x for x in holders if self.formulas.expression(x) is not node.expr), None)
            if leaf is None:
                break
            if (alternatives := self.splitter.alternatives(piece, leaf)) is not None:
                return self._all(alternatives)
            expanded = replace(piece, margin=algebra.substitute(piece.margin, leaf, formulas.expanded(leaf, node)))
            element = formulas.meanings[leaf]
            if isinstance(element, Element) and element.expr.op is CARRY and not element.carries_passed:
                try:
                    return self._along(expanded, node)
                except FarBack:  # Some case leaves the carry as it is, as a demand of 0 does a stock.
                    if piece.closed or (alternatives := self.splitter.at_any_step(piece, leaf, element, True)) is None:
                        raise
                    return self._all(alternatives)
            piece = expanded
        for where in (reached[leaf] for leaf in holders):
            if (piece.mask & ~where).any():
                return self._all([replace(piece, mask=piece.mask & side) for side in (where, ~where)])
        carrier = Coordinate(formulas, node, holders[0], piece.mask)
        return self._solved(
            piece, carrier, rewrite([piece.margin], replaced=dict.fromkeys(holders, carrier.variable))[0]
        )

    def _projected(self, piece: Piece, node: Stochastic) -> list[Surface] | None:
        """Return the surfaces with an affine function of a Gaussian draw as their carrier, or None if there is none."""
        draw, formulas = self._gaussian(node), self.formulas
        while forms := Projection.forms(draw, piece.margin):
            if (branches := self.splitter.branches(piece, list(forms))) is not None:
                return self._all(branches)
            leaf = next((leaf for leaf, x in forms.items() if not draw.is_linear_form(x.expr)), None)
            if leaf is None:
                break
            try:
                piece = replace(piece, margin=algebra.substitute(piece.margin, leaf, formulas.expanded(leaf)))
            except Unsolvable:
                return None
        is_coordinate = [x.expr is node.expr for x in forms.values()] == [True] and not node.distribution.event_shape
        has_remainder = any(self.formulas.expression(leaf) is None for leaf in formulas.leaves(piece.margin))
        if not forms or is_coordinate or has_remainder:
            return None
        projection = algebra.dominator(piece.margin, forms)
        if not algebra.is_affine(projection, forms):
            return None
        carrier = Projection(draw, projection, piece.shape)
        return self._solved(piece, carrier, algebra.substitute(piece.margin, projection, carrier.variable))

    def _solved(self, piece: Piece, carrier: Carrier, margin: Expr) -> list[Surface]:
        formulas, factors, x = self.formulas, self.factors, carrier.variable
        level, distribution = formulas.variable(margin.dtype), carrier.node.distribution
        roots, coefficients, leading = algebra.solve(margin, x, level)
        if not roots:  # The carrier cancels, as in x − x.
            return self.surfaces(replace(piece, margin=algebra.substitute(margin, x, constant(0, x.dtype))))
        is_partial = any(e.op.smoothness.domain_of(e) != REAL for e in algebra.holding(margin, [x]) if e.args)
        if piece.is_periodic and (len(roots) > 1 or (is_partial and piece.conditions)):
            raise Unsolvable("it rounds a function that is not monotone in the draw")
        has_other_noise = any(e in self.jumps.continuous for e in formulas.expressions(margin))
        has_other_noise |= self._reads_draws(carrier.node)
        may_be_flat = any(map(factors.may_well_be_zero, coefficients))
        may_be_flat |= any(structural_zeros(e) is not None for e in distribution.dispersions)
        may_be_flat |= any(map(factors.clipped_draws, carrier.dispersions))
        sizes = (formulas.static_value(e) for e in carrier.dispersions)
        may_be_flat |= any(size is not None and not size.all() for size in sizes)
        spreads = [*leading, *carrier.dispersions[: isinstance(carrier, Coordinate)]]
        vanishing, rests = factors.sign_changes(margin, leading, piece.is_periodic)
        watched = [*coefficients, *carrier.dispersions, *(algebra.substitute(e, x, carrier.sampled) for e in rests)]
        watched = [e for e in watched if not factors.is_never_zero(e)]
        strength = math.prod(map(factors.constant_size, spreads))
        if isinstance(carrier, Projection) and (variance := formulas.static_value(carrier.dispersions[0])) is not None:
            strength *= float(variance.min()) ** 0.5
        strength *= WEAK**2 if _may_peak(margin, carrier) else 1
        own = Surface(piece, carrier, margin, level, roots, watched, has_other_noise, may_be_flat, strength)
        if not vanishing:
            return [own]
        product = functools.reduce(ew.multiply, vanishing)
        return [own, *self.surfaces(replace(piece, margin=product, is_periodic=False))]

    def _reads_draws(self, node: Stochastic) -> bool:
        """Whether continuous draws reach the arguments of the node's distribution."""
        sources = self.graph.flow.upstream(node.expr.args[:1], differentiable)
        return any(e.op is STOCHASTIC and e in self.jumps.continuous for e in sources)


def _may_peak(margin: Expr, carrier: Carrier) -> bool:
    """Whether the margin's density may be unbounded, given the other noise. The flux then has a heavy tail."""
    shapes = (getattr(carrier.node.distribution, name, 1) for name in _SHAPES)
    ranges = carrier.formulas.graph.ranges
    lows = (ranges.get(x, REAL).low[0] if isinstance(x, Expr) else np.min(x) for x in shapes)
    is_bent = any(e.args and e.op not in _STRETCHING for e in algebra.holding(margin, [carrier.variable]))
    return is_bent or min(lows) < 1


def _is_flat(surfaces: Sequence[Surface]) -> bool:
    return any(x.may_be_flat and x.has_other_noise for x in surfaces)


def _strength(surfaces: Sequence[Surface]) -> float:
    return min((x.strength for x in surfaces if x.has_other_noise), default=1.0)
