"""What each call must watch: the points at which a boundary term would be wrong, though no analysis could tell."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from scg.compiler.estimation.zero_probabilities import ZeroProbability
from scg.compiler.thresholds import algebra
from scg.compiler.thresholds.crossing import crossings, nearest_level
from scg.compiler.thresholds.formulas import Formulas
from scg.compiler.thresholds.surfaces import Surface
from scg.ir.expr import FLOAT32, INT, Expr, constant
from scg.ir.ops import elementwise as ew
from scg.ir.ops.markers import detach
from scg.ir.ops.samples import LEAVE_ONE_OUT_SUM

NARROW = 1e-4  # in spreads of the carrier: samples do not show what lies between two roots that are closer
_FAR = 1e4  # in spreads of the carrier: a sample so far from the root says nothing about it
_SAME_ROOT = 2**-14  # of the nudge: in float64, two roots so close differ by rounding alone
_AT_AN_END = "a threshold lies at an end of the support of {!r}, where no sample crosses it. Start beside this point"
_TIED = (
    "two thresholds of the draw {!r} coincide here, or nearly so, and move apart. Start beside this point, or give "
    "each of them a cost of its own"
)


def in_many_samples(flag: Expr, dtype: np.dtype) -> Expr:
    """Clear a flag that roots set by meeting by chance. They do not in two samples of a tile, or in float32 many."""
    others, samples = (LEAVE_ONE_OUT_SUM.make(ew.cast(x, INT)) for x in (flag, flag | ~flag))
    return flag & (16 * others > 16 + samples if dtype == FLOAT32 else (others > 0) | (samples == 0))


def drifting_ties(is_tied: Expr, drift: Expr, may_be_chance: bool, jump: Expr, name: str) -> ZeroProbability:
    """Watch surfaces that share one gap. `drift` has the derivative of the probability between them."""
    is_tied = in_many_samples(is_tied, drift.dtype) if may_be_chance else is_tied
    # The gain makes a relative drift of √ε count as more than rounding.
    scaled = ew.where(is_tied, 100 * float(np.finfo(drift.dtype).eps) ** 0.5 * drift, 0.0)
    return ZeroProbability(is_tied, scaled, jump, _TIED.format(name))


def narrow_bands(formulas: Formulas, surfaces: Sequence[Surface], jump: Expr) -> list[ZeroProbability]:
    """Watch for two distinct roots between the same two sides, whose gaps would cancel. The surfaces have one shape."""
    if sum(len(x.roots) for x in surfaces) < 2:
        return []
    roots = [(x, crossing) for x in surfaces for crossing in crossings(formulas, x, False, surfaces)]
    flags, drifts = [], []
    for (surface, first), (other, second) in itertools.combinations(roots, 2):
        if surface.carrier.sampled is other.carrier.sampled:
            apart, reach = first.root - second.root, first.nudge + second.nudge
            least = 0.0 if apart.dtype == FLOAT32 else _SAME_ROOT * reach
            flags.append(first.is_valid & second.is_valid & (least < np.abs(apart)) & (np.abs(apart) < reach))
            uneven = (len(flags) + 1) ** 0.5  # so that two drifts do not cancel
            drifts.append(ew.where(flags[-1], uneven * detach(surface.carrier.density(first.root)) * apart, 0.0))
    if not flags:
        return []
    is_tied, drift = formulas.emit(functools.reduce(ew.bitwise_or, flags)), formulas.emit(sum(drifts[1:], drifts[0]))
    may_be_chance = any(x.has_other_noise for x in surfaces)
    return [drifting_ties(is_tied, drift, may_be_chance, jump, surfaces[0].carrier.node.name)]


def roots_near_ends(formulas: Formulas, surface: Surface, jump: Expr) -> list[ZeroProbability]:
    """Watch for a root so near an end of the support that no sample lies beyond it, as in `floor(u + t)` at t = 0."""
    carrier, found = surface.carrier, []
    for margin in (x for root in surface.roots_around_sample() for x in carrier.margins_to_ends(root)):
        is_near = formulas.emit(formulas.static(surface.piece.mask) & (np.abs(margin) < NARROW * carrier.spread))
        watch = drifting_ties(is_near, formulas.emit(margin), False, jump, carrier.node.name)
        found.append(watch._replace(reason=_AT_AN_END.format(carrier.node.name)))
    return found


def unseen_crossings(formulas: Formulas, surface: Surface, jump: Expr) -> list[ZeroProbability]:
    """Watch for a carrier that has no effect, or next to none. Other draws then cross the surface unseen."""
    zeros = surface.coefficients
    if surface.has_other_noise:
        return [_faint(formulas, surface, jump), *([_flat(formulas, surface, zeros, jump)] if zeros else [])]
    point_masses = [e for e in zeros if e in set(surface.carrier.dispersions)]  # which would make a staircase
    return [_flat(formulas, surface, point_masses, jump)] if point_masses and surface.may_be_flat else []


def _faint(formulas: Formulas, surface: Surface, jump: Expr) -> ZeroProbability:
    """Watch for a tile with samples far on both sides of a test, and none within the carrier's reach.

    In a loop it looks at the last element alone, so that no steps need be kept for it.
    """
    carrier, piece, x = surface.carrier, surface.piece, surface.carrier.variable
    margin = surface.margin_at(carrier.sampled)
    level, density = nearest_level(surface, margin), carrier.density(carrier.sampled)
    roots = [algebra.substitute(root, surface.level, level) for root in surface.roots]
    if algebra.is_affine(surface.margin, [x]):
        spreads = np.abs(roots[0] - carrier.sampled) * density
        is_far = (spreads > _FAR) & (spreads < np.inf)
    else:  # A root may not exist, or lie a few spreads away in a tail, as that of 1e-9 · exp(z) > 1 does.
        slope = algebra.substitute(algebra.tangent(surface.margin, {x: constant(1, x.dtype)}), x, carrier.sampled)
        is_far = (np.abs(margin - level) * density > _FAR * np.abs(slope)) & (slope != 0)
        for root in roots:
            is_far &= ~(carrier.can_be(root) & (_FAR * carrier.density(root) > density))
    is_far, side = is_far & formulas.static(piece.mask), margin - level
    if any(e.loops for e in formulas.expressions(piece.margin)):
        last = np.unravel_index(np.flatnonzero(np.broadcast_to(piece.mask, piece.shape))[-1], piece.shape)
        is_far, side = (formulas.at(e, tuple(map(np.asarray, last))) for e in (is_far, side))
    is_far, side = formulas.emit(is_far), formulas.emit(side)
    # One sum over the tile holds three counts.
    code = ew.where(is_far, ew.where(side > 0, 1, 2**20), 2**40)
    others = LEAVE_ONE_OUT_SUM.make(ew.cast(code, INT))
    is_faint = is_far & (others < 2**40) & (others >= 2**21) & ((others & (2**20 - 1)) >= 2)
    reason = (
        f"a threshold is solved for the draw {carrier.node.name!r}, which moves it so much less than other draws do "
        'that no sample shows the crossing. Leave that draw out, declare it first, or give the draws estimator="score"'
    )
    return ZeroProbability(is_faint, ew.where(is_faint, side, 0.0), jump, reason)


def _flat(formulas: Formulas, surface: Surface, zeros: Sequence[Expr], jump: Expr) -> ZeroProbability:
    carrier, piece = surface.carrier, surface.piece
    is_flat = functools.reduce(ew.bitwise_or, (e == 0 for e in zeros))
    conditions = [formulas.static(piece.mask), *piece.conditions, *carrier.conditions]
    is_flat = functools.reduce(ew.bitwise_and, conditions, is_flat)
    moving = ew.where(is_flat, surface.margin_at(carrier.sampled), 0.0)
    reason = (
        f"a threshold is solved for the draw {carrier.node.name!r}, but a factor of exactly 0 lies between them. "
        'Start where that factor is not 0, select the draw with `np.where`, or give the draws estimator="score"'
    )
    return ZeroProbability(formulas.emit(is_flat), formulas.emit(moving), jump, reason)
