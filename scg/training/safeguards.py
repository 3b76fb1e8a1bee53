"""What `fit` does to a gradient that is too long, and to one that has vanished at the edge of a constraint."""

from collections.abc import Sequence

import numpy as np

from scg.ir.elementwise import cast, where
from scg.ir.expr import FLOAT64, Array, Expr

_SAFE_SQUARES, _RESCALING = 1e200, 2.0**600
_AT_EDGE, _CLEAR_OF_EDGE = 1e-4, 1e-2  # the margins at which an escape may begin, and at which it ends
_STALLED = 1e-2  # an optimiser's step, as a share of its learning rate
_FIRST_STRIDE, _LONGEST_STRIDE = 2.0**-30, 1.0


def clipped(gradients: Sequence[Expr], longest: Expr) -> list[Expr]:
    """Scaled down together to a norm of at most `longest`, even if their squares overflow or underflow."""
    wide = scaled = [cast(g, FLOAT64) for g in gradients]
    squares, limit = sum(np.square(g).sum() for g in wide), longest
    if gradients[0].dtype == FLOAT64:  # the square of a float32 always fits
        scale = where(squares > _SAFE_SQUARES, 1 / _RESCALING, where(squares < 1 / _SAFE_SQUARES, _RESCALING, 1.0))
        scaled, limit = [g * scale for g in wide], longest * scale
        squares = sum(np.square(g).sum() for g in scaled)
    norm = np.sqrt(squares)
    return [where(norm > limit, cast(x * (longest / norm), g.dtype), g) for g, x in zip(gradients, scaled)]


def escaping(
    change: Array, gradient: Array, stride: Array, rate: Array, margin: Array, inward: Array
) -> tuple[Array, Array]:
    """What to subtract from the free values in place of the optimiser's `change`, and the next stride.

    Near an edge, the gradient in the free values shrinks with the margin, and the optimiser stalls however hard
    the cost pulls back. There an element also takes a stride that doubles while its gradient points inward, as in
    Rprop. It starts tiny and shrinks fast, so neither noise nor an optimum near the edge builds it up.
    """
    is_near = margin < where(stride > 0, _CLEAR_OF_EDGE, _AT_EDGE)
    is_stalled, is_pulled = is_near & (np.abs(change) < _STALLED * rate), gradient * inward < 0
    longer = np.clip(2 * stride, _FIRST_STRIDE, _LONGEST_STRIDE)
    shorter = where(stride > _FIRST_STRIDE, stride / 16, 0.0)
    return (
        where(is_stalled & is_pulled, change - inward * stride, change),
        where(is_stalled, where(is_pulled, longer, shorter), 0.0),
    )
