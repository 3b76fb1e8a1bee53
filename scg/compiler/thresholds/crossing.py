"""The probability that crosses a surface as the parameters move, and the points just on either side of it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scg.compiler.thresholds import algebra
from scg.compiler.thresholds.formulas import Formulas
from scg.compiler.thresholds.surfaces import Surface
from scg.ir.expr import FLOAT32, Expr, constant
from scg.ir.ops import elementwise as ew
from scg.ir.ops.markers import detach

# How far the two sides lie from the root, in bounds on the margin's rounding error. Other tests of the same surface
# must flip between them too.
_CLEARANCE, _CLEARANCE_IN_FLOAT32 = 2**10, 8
_LEAST, _LEAST_IN_FLOAT32 = 2**-28, 2**-20  # the same, relative to the size of the draw
_STATIONARY = (ew.power, ew.sqrt, ew.cbrt)  # whose slope can be 0 or ∞ at a single root
_AT_STATIONARY = 1e-4  # the relative nudge there, whose cube still shows beside 1
_NARROW = 1e-3  # A cell with less probability than this is measured by its density, as a difference would cancel.


class Crossing(NamedTuple):
    """Formulas about one root of a surface. They hold only where `is_valid`."""

    is_valid: Expr
    root: Expr  # the carrier's value on the surface
    nudge: Expr  # which takes it just off the surface
    flux: Expr  # zero, with the derivatives of the probability that the carrier lies above the root
    weight: Expr  # the inverse of the probability with which this root was picked among those of a rounding
    slope: Expr  # of the margin in the carrier


def crossings(formulas: Formulas, surface: Surface, is_pathwise: bool, others: Sequence[Surface]) -> list[Crossing]:
    """Return one for each root. A rounding has a root at each whole number, of which the sample picks the nearest.

    Any of the `others` may be the same surface, written in another way.
    """
    carrier, piece = surface.carrier, surface.piece
    sampled = detach(carrier.sampled)
    level = nearest_level(surface, surface.margin_at(sampled))
    found: list[Crossing] = []
    for formula in surface.roots:
        root = algebra.substitute(formula, surface.level, level)
        nudge, slope = _nudge_and_slope(surface, root, others)
        to_ends = carrier.margins_to_ends(root) if piece.is_periodic else []
        inside = root
        for margin in to_ends:
            inside = ew.where(margin == 0, detach(root + 2 * nudge * np.sign(sampled - root)), inside)
        is_valid = formulas.static(piece.mask) & carrier.can_be(inside - nudge) & carrier.can_be(inside + nudge)
        for zero in surface.coefficients if surface.may_be_flat else ():
            is_valid &= zero != 0
        for earlier in found:  # A double root counts once.
            is_valid &= ~(earlier.is_valid & (earlier.root == root))
        root, inside = (ew.where(is_valid, x, carrier.interior) for x in (root, inside))
        # With a detached carrier, the score accounts for its distribution, and only the root's own motion is left.
        below = carrier.cdf(inside) if is_pathwise else detach(carrier.density(inside)) * inside
        for margin in to_ends:  # In `floor(t + u)`, one root leaves the support as another enters. Each counts a half.
            half = detach(0.5 * np.sign(sampled - root) * carrier.density(inside))
            below = ew.where(margin == 0, half * margin, below)
        weight = constant(1, root.dtype)
        if piece.is_periodic:
            ends = (algebra.substitute(formula, surface.level, level + side * np.sign(slope)) for side in (-0.5, 0.5))
            weight = detach(1 / _cell_probability(surface, inside, *ends))
        found.append(Crossing(is_valid, root, nudge, ew.where(is_valid, detach(below) - below, 0.0), weight, slope))
    return found


def nearest_level(surface: Surface, margin: Expr) -> Expr:
    """Return the nearest value of a margin at which it jumps."""
    return ew.rint(margin) if surface.piece.is_periodic else constant(0, margin.dtype)


def _slope_and_error(surface: Surface, point: Expr) -> list[Expr]:
    """Return the margin's slope at a point, and the clearance that its rounding error needs."""
    margin, x = surface.margin, surface.carrier.variable
    clearance = (_CLEARANCE_IN_FLOAT32 if x.dtype == FLOAT32 else _CLEARANCE) * float(np.finfo(x.dtype).eps)
    formulas = algebra.tangent(margin, {x: constant(1, x.dtype)}), clearance * algebra.rounding_error(margin, x)
    return [ew.cast(algebra.substitute(e, x, point), x.dtype) for e in formulas]


def _nudge_and_slope(surface: Surface, root: Expr, others: Sequence[Surface]) -> tuple[Expr, Expr]:
    """Return a step from the root that rounding does not hide, and the margin's slope there, which is not 0 or ∞."""
    carrier, margin, x = surface.carrier, surface.margin, surface.carrier.variable
    slope, error = _slope_and_error(surface, root)
    to_ends = (ew.where(e > 0, e, np.inf) for e in carrier.margins_to_ends(root))
    typical = functools.reduce(ew.minimum, to_ends, np.abs(root) + carrier.spread)
    nudge = error / np.abs(slope) + (_LEAST_IN_FLOAT32 if x.dtype == FLOAT32 else _LEAST) * typical
    for other in others if x.dtype == FLOAT32 else ():
        if other is not surface and other.carrier.sampled is carrier.sampled:
            value = other.margin_at(root)
            own_slope, own_error = _slope_and_error(other, root)
            is_shared = np.abs(value - nearest_level(other, value)) < own_error
            nudge = ew.where(is_shared, np.maximum(nudge, own_error / np.abs(own_slope)), nudge)
    if not any(e.op in _STATIONARY for e in algebra.holding(margin, [x])) and len(surface.roots) == 1:
        return detach(nudge), slope
    size = np.abs(root) + typical
    is_regular = nudge < size
    nudge = detach(ew.where(is_regular, nudge, _AT_STATIONARY * size))
    secant = ew.cast(surface.margin_at(root + nudge) - surface.margin_at(root - nudge), x.dtype)
    return nudge, ew.where(is_regular & np.isfinite(slope), slope, ew.where(secant < 0, constant(-1, x.dtype), 1))


def _cell_probability(surface: Surface, root: Expr, low: Expr, high: Expr) -> Expr:
    """Return the probability that a sample picks this root. An end that the margin never reaches lies at infinity."""
    carrier = surface.carrier
    has_low, has_high = low < root, root < high
    between = ew.where(has_high, carrier.cdf(high), 1.0) - ew.where(has_low, carrier.cdf(low), 0.0)
    by_density = carrier.density(root) * (high - low)
    is_narrow = has_low & has_high & carrier.can_be(low) & carrier.can_be(high) & (between < _NARROW)
    is_even = np.abs(carrier.density(high) - carrier.density(low)) < 1e-2 * carrier.density(root)
    return ew.where(is_narrow & is_even, by_density, np.maximum(between, np.finfo(root.dtype).eps / 2))
