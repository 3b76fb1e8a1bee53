"""Finds the elementwise primitives that level off or turn a corner, by evaluating them far from 0.

So a new primitive is watched by `estimate` without declaring anything.
"""

from functools import cache

import numpy as np

from scg.ir.expr import Primitive
from scg.ir.interval import REAL
from scg.ir.ops.elementwise import Elementwise
from scg.ir.smoothness import nowhere

_FAR = np.array([[-1e6], [1e6]]) * [1.0, 2.7, 10.0]  # three points on each side
_NEGLIGIBLE = 1e-5


@cache
def saturates(op: Primitive) -> bool:
    """Return whether it has one argument, and is flat or overflows far out on each side, as tanh and exp do.

    A ramp without a kink, such as softplus, counts too, as its derivative is flat there.
    """
    values = _far_values(op, 1)
    if values is None:
        return False
    with np.errstate(invalid="ignore"):
        levels_off = np.isinf(values).all(1) | (np.ptp(values, 1) <= _NEGLIGIBLE * np.maximum(abs(values[:, 0]), 1))
    return bool(levels_off.all()) or (is_ramp(op) and op.smoothness.kinks is nowhere)


@cache
def is_sigmoidal(op: Primitive) -> bool:
    """Return whether it levels off at two different, finite values, as tanh does."""
    values = _far_values(op, 1)
    return values is not None and bool(np.isfinite(values).all() and saturates(op) and not is_ramp(op))


@cache
def is_ramp(op: Primitive) -> bool:
    """Return whether it is straight far out on each side, with two different slopes, as `abs` and `maximum` are."""
    values = _far_values(op, 2)
    if values is None or not np.isfinite(values).all():
        return False
    slopes = np.diff(values) / np.diff(_FAR)
    return bool(np.ptp(slopes, 1).max() < _NEGLIGIBLE and np.ptp(slopes) > 100 * _NEGLIGIBLE)


def _far_values(op: Primitive, most_arguments: int) -> np.ndarray | None:
    """Return its values as its first argument goes far out, and any other is 0.

    It is None unless the primitive is elementwise, and declared continuous for all real arguments.
    """
    if type(op) is not Elementwise or not op.partials or len(op.partials) > most_arguments:
        return None
    declared = op.smoothness
    if declared.jumps is not nowhere or declared.poles_outside or declared.domain != REAL or declared.assumes_valid:
        return None
    with np.errstate(all="ignore"):
        return np.asarray(op.function(_FAR, *[np.zeros_like(_FAR)] * (len(op.partials) - 1)), float)
