"""Clips a gradient that is too long, and moves a parameter that has stalled at its constraint's boundary.

Each safeguard has a cheap test of whether it is needed, so that ordinary steps do not pay for it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scg.ir.expr import FLOAT64, Array, Expr
from scg.ir.ops.elementwise import cast, where

_SAFE_NORM, _RESCALING = 1e100, 2.0**600
# An escape may begin below the first of each pair, and ends above the second. One pair is for the distance from the
# boundary, and one for the optimiser's step over its learning rate.
_AT_BOUNDARY, _CLEAR_OF_BOUNDARY = 1e-4, 1e-2
_STALLED, _MOVING = 1e-2, 1e-1
_FIRST_STRIDE, _LONGEST_STRIDE = 2.0**-30, 1.0


def _norm(gradients: Sequence[Expr]) -> Array:
    return np.sqrt(sum(np.square(cast(g, FLOAT64)).sum() for g in gradients))


def clipped(gradients: Sequence[Expr], longest: Expr) -> tuple[list[Expr], Expr]:
    """Return the gradients with a joint norm of at most `longest`, and a flag for overflow or underflow in that."""
    norm, dtype = _norm(gradients), gradients[0].dtype
    factor = cast(where(norm > longest, longest / norm, 1.0), dtype)
    return [g * factor for g in gradients], (factor < np.finfo(dtype).tiny) | (longest < 1 / _SAFE_NORM)


def clipped_at_any_scale(gradients: Sequence[Expr], longest: Expr) -> list[Expr]:
    """Clip as `clipped` does, but rescale first, so that the norm neither overflows nor underflows."""
    rough = _norm(gradients)
    scale = where(rough > _SAFE_NORM, 1 / _RESCALING, where(rough < 1 / _SAFE_NORM, _RESCALING, np.ones_like(rough)))
    scaled = [cast(g, FLOAT64) * scale for g in gradients]
    norm = _norm(scaled)
    return [where(norm > longest * scale, cast(x / norm * longest, g.dtype), g) for g, x in zip(gradients, scaled)]


class BoundaryEscape(NamedTuple):
    """Brings a parameter back from the boundary of its constraint.

    There the gradient in the free values shrinks with the margin, and the optimiser stalls however hard the cost pulls
    back. So an element also takes a stride, which doubles while its gradient points inward, as in Rprop. It starts tiny
    and shrinks fast, so that neither noise nor an optimum near the boundary builds it up.

    Attributes:
        change: What the optimiser subtracts from the free values.
        gradient: The gradient in the free values.
        rate: The learning rate.
        margin: Each element's distance from the boundary.
        inward: The sign of a free step that leads away from the boundary.
    """

    change: Array
    gradient: Array
    rate: Array
    margin: Array
    inward: Array

    def begins(self) -> Array:
        """Return which elements have stalled at the boundary although descent leads away from it."""
        return self._is_within(_AT_BOUNDARY, _STALLED) & self._is_pulled()

    def step(self, stride: Array) -> tuple[Array, Array]:
        """Return what to subtract in place of `change`, and the next stride."""
        is_stalled = self._is_within(_AT_BOUNDARY, _STALLED) | (
            (stride > 0) & self._is_within(_CLEAR_OF_BOUNDARY, _MOVING)
        )
        is_pulled = self._is_pulled()
        longer = np.clip(2 * stride, _FIRST_STRIDE, _LONGEST_STRIDE)
        shorter = where(stride > _FIRST_STRIDE, stride / 16, 0.0)
        return (
            where(is_stalled & is_pulled, self.change - self.inward * stride, self.change),
            where(is_stalled, where(is_pulled, longer, shorter), 0.0),
        )

    def _is_within(self, margin: float, step: float) -> Array:
        """Return which elements are within `margin` of the boundary, and move under `step` learning rates."""
        return (self.margin < margin) & (np.abs(self.change) < step * self.rate)

    def _is_pulled(self) -> Array:
        """Return which elements descent would move away from the boundary."""
        return self.gradient * self.inward < 0
