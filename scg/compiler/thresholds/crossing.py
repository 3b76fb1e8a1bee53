"""The probability that crosses a surface as the parameters move, and the points just on either side of it."""

import functools
from typing import NamedTuple

import numpy as np

from scg.compiler.estimation.zero_probabilities import ZeroProbability
from scg.compiler.thresholds import algebra
from scg.compiler.thresholds.carriers import Coordinate
from scg.compiler.thresholds.formulas import Formulas
from scg.compiler.thresholds.surfaces import Surface
from scg.ir.expr import FLOAT32, Expr, constant
from scg.ir.ops import elementwise as ew
from scg.ir.ops.markers import detach

# How far the two sides lie from the root, in bounds on the margin's rounding error. Other tests of the same surface
# must flip between them too.
_CLEARANCE, _CLEARANCE_IN_FLOAT32 = 2**10, 8
_NARROW = 1e-3  # A cell with less probability than this is measured by its density, as a difference would cancel.


class Crossing(NamedTuple):
    """Formulas about one root of a surface. They hold only where `is_valid`."""

    is_valid: Expr
    root: Expr  # the carrier's value on the surface
    nudge: Expr  # which takes it just off the surface
    flux: Expr  # zero, with the derivatives of the probability that the carrier lies above the root
    weight: Expr  # the inverse of the probability with which this root was picked among those of a rounding
    slope: Expr  # of the margin in the carrier


def crossings(formulas: Formulas, surface: Surface, is_pathwise: bool) -> list[Crossing]:
    """Return one for each root. A rounding has a root at each whole number, of which the sample picks the nearest."""
    carrier, margin, piece = surface.carrier, surface.margin, surface.piece
    x, sampled = carrier.variable, detach(carrier.sampled)
    level = ew.rint(algebra.substitute(margin, x, sampled)) if piece.is_periodic else constant(0, margin.dtype)
    derivative, error = algebra.tangent(margin, {x: constant(1, x.dtype)}), algebra.rounding_error(margin, x)
    clearance = (_CLEARANCE_IN_FLOAT32 if x.dtype == FLOAT32 else _CLEARANCE) * float(np.finfo(x.dtype).eps)
    found = []
    for formula in surface.roots:
        root = algebra.substitute(formula, surface.level, level)
        slope = ew.cast(algebra.substitute(derivative, x, root), x.dtype)
        nudge = detach(
            clearance * (ew.cast(algebra.substitute(error, x, root), x.dtype) / np.abs(slope) + np.abs(sampled))
        )
        is_valid = formulas.static(piece.mask) & carrier.can_be(root - nudge) & carrier.can_be(root + nudge)
        root = ew.where(is_valid, root, sampled)
        # With a detached carrier, the score accounts for its distribution, and only the root's own motion is left.
        below = carrier.cdf(root) if is_pathwise else detach(carrier.density(root)) * root
        weight = constant(1, x.dtype)
        if piece.is_periodic:
            ends = (algebra.substitute(formula, surface.level, level + side * np.sign(slope)) for side in (-0.5, 0.5))
            weight = detach(1 / _cell_probability(surface, root, *ends))
        found.append(Crossing(is_valid, root, nudge, ew.where(is_valid, detach(below) - below, 0.0), weight, slope))
    return found


def _cell_probability(surface: Surface, root: Expr, low: Expr, high: Expr) -> Expr:
    """Return the probability that a sample picks this root. An end that the margin never reaches lies at infinity."""
    carrier = surface.carrier
    has_low, has_high = low < root, root < high
    between = ew.where(has_high, carrier.cdf(high), 1.0) - ew.where(has_low, carrier.cdf(low), 0.0)
    by_density = carrier.density(root) * (high - low)
    is_narrow = has_low & has_high & carrier.can_be(low) & carrier.can_be(high) & (between < _NARROW)
    is_even = np.abs(carrier.density(high) - carrier.density(low)) < 1e-2 * carrier.density(root)
    return ew.where(is_narrow & is_even, by_density, np.maximum(between, np.finfo(root.dtype).eps / 2))


def flat_places(formulas: Formulas, surface: Surface, jump: Expr) -> list[ZeroProbability]:
    """Return what each call must watch: where the carrier has no effect, other draws cross the surface unseen."""
    if not (surface.coefficients and surface.has_other_noise):
        return []
    carrier, piece = surface.carrier, surface.piece
    is_flat = functools.reduce(ew.bitwise_or, (e == 0 for e in surface.coefficients))
    is_flat = functools.reduce(ew.bitwise_and, [is_flat, formulas.static(piece.mask), *piece.conditions])
    is_flat &= carrier.can_be(carrier.sampled) if isinstance(carrier, Coordinate) else True
    moving = ew.where(is_flat, algebra.substitute(surface.margin, carrier.variable, carrier.sampled), 0.0)
    reason = (
        f"a threshold is solved for the draw {carrier.node.name!r}, but a factor of exactly 0 lies between them. "
        'Start where that factor is not 0, select the draw with `np.where`, or give the draws estimator="score"'
    )
    return [ZeroProbability(formulas.emit(is_flat), formulas.emit(moving), jump, reason)]
