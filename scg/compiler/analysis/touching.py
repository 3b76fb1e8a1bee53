"""Tests numerically whether draws can make a matrix that is written out entry by entry singular, and yet semidefinite.

No rule on its operations tells the Gram matrix [[2, a + 1], [a + 1, a² + 1]], which is singular at a = 1, from a
covariance such as [[a + 1, a], [a, a + 1]]. So the probe follows its least eigenvalue along some lines.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import special

from scg.ir.expr import CONSTANT, Expr, topological_order, value_of
from scg.ir.interval import Interval

_LINES, _GRID, _ZOOMS = 4, 9, 7
_SINGULAR, _REGULAR = 1e-7, 1e-4  # least eigenvalues of the correlation matrix


@np.errstate(all="ignore")
def touches_singularity(a: Expr, parts: Callable[[Expr], Sequence[Expr]], ranges: Mapping[Expr, Interval]) -> bool:
    """Return whether the least eigenvalue is found to dip to 0. Expressions without `parts` take any value."""
    order, rng = topological_order([a], lambda e: e.args if parts(e) else ()), np.random.default_rng(0)
    free = [e for e in order if not parts(e) and e.op is not CONSTANT]

    def least_eigenvalue(line: Mapping[Expr, np.ndarray], s: float) -> float:
        values: dict[Expr, Any] = {e: _within(ranges[e], line[e][0] + s * line[e][1]).astype(e.dtype) for e in free}
        for e in (e for e in order if e not in values):
            values[e] = value_of(e) if e.op is CONSTANT else e.op.evaluate(e, *(values[x] for x in e.args))
        matrix = np.reshape(values[a], (-1, *a.shape[-2:]))[0].astype(float)
        correlation = matrix / np.sqrt(np.outer(np.diag(matrix), np.diag(matrix)))
        return np.linalg.eigvalsh(correlation)[0] if np.isfinite(correlation).all() else np.nan

    lines = ({e: rng.normal(0, 0.5, (2, *e.shape)) for e in free} for _ in range(_LINES))
    rounding = 8 * float(np.finfo(a.dtype).eps)
    return a.size > 0 and any(_dips(partial(least_eigenvalue, line), max(_SINGULAR, rounding)) for line in lines)


def _dips(function: Callable[[float], float], zero: float) -> bool:
    """Return whether a function comes down to 0 between two points where it is well above that, and turns back."""
    points = np.linspace(-6, 6, _GRID)
    values = np.array(list(map(function, points)))
    inner = np.flatnonzero((values[1:-1] <= np.minimum(values[:-2], values[2:])) & (values[1:-1] > -zero)) + 1
    for k in (k for k in inner if min(values[k - 1], values[k + 1]) > _REGULAR):
        around, least = points[k - 1 : k + 2], values[k]
        for _ in range(_ZOOMS):
            grid = np.linspace(around[0], around[-1], _GRID)
            best = int(np.argmin(found := list(map(function, grid[1:-1]))))
            around, least = grid[best : best + 3], found[best]
        if abs(least) < zero:
            return True
    return False


def _within(interval: Interval, x: np.ndarray) -> np.ndarray:
    """Map the real line onto an interval."""
    low, high = interval.low[0], interval.high[0]
    if np.isfinite(low):
        return np.asarray(low + ((high - low) * special.expit(x) if np.isfinite(high) else np.exp(x)))
    return np.asarray(high - np.exp(x) if np.isfinite(high) else x)
