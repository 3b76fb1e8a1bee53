"""Constraints on parameters. Each is a set, with a smooth map onto it from unconstrained values."""

import math
from typing import Any

import numpy as np
from scipy import special

from scg.errors import GraphError
from scg.frontend.functions import softmax
from scg.ir.expr import Array
from scg.ir.interval import NONNEGATIVE, POSITIVE, REAL, Interval


def _least_margin(dtype: np.dtype, end: float = 0.0, inward: float = 1) -> float:
    """Return how near a value may come to `end`: it must differ from it, and its gradient must not underflow."""
    info = np.finfo(dtype)
    with np.errstate(all="ignore"):
        rounded = dtype.type(end)
        spacing = abs(float(np.nextafter(rounded, dtype.type(inward * math.inf)) - rounded))
    return max(spacing if math.isfinite(spacing) else 0.0, float(info.tiny / info.eps))


class Constraint:
    """The set in which a parameter is kept. This base class is the real line, which constrains nothing.

    An optimiser moves the free (unconstrained) values, and the graph sees the natural (constrained) ones.
    `natural`, `pull_back`, `confined` and `margin` are compiled, so they must work on nodes.
    """

    name = "no constraint"  # as checkpoints hold it
    interval: Interval = REAL  # of each element; the bias check relies on it

    @property
    def binds(self) -> bool:
        """Whether this constrains the parameter at all."""
        return type(self) is not Constraint

    def start(self, value: np.ndarray, param: str) -> np.ndarray:
        """Return the free values from which to train, and refuse a value outside the set or on its boundary."""
        if fault := self.fault(value):
            raise GraphError(f"The value of param {param!r} {fault}.")
        with np.errstate(divide="ignore", invalid="ignore"):
            free = np.asarray(self.free(value))
        if not np.isfinite(free).all():
            raise GraphError(f"Param {param!r} starts on the edge of its constraint, and could never leave it.")
        return free

    def fault(self, value: np.ndarray) -> str | None:
        """Return the end of an error message if the value is outside the set, and otherwise None."""
        inside = self.interval is REAL or np.all(self.interval.contains(value))
        return None if inside else f"must be in {self.interval}"

    def free(self, value: np.ndarray) -> np.ndarray:
        """Map natural values to free ones."""
        return value

    def natural(self, free: Array) -> Array:
        """Map free values to natural ones."""
        return free

    def pull_back(self, value: Array, gradient: Array) -> Array:
        """Return the gradient in the free values, given the natural values and the gradient in them."""
        return gradient

    def confined(self, free: Array) -> Array:
        """Clip free values so that their natural ones do not round onto the boundary, where the gradient is zero."""
        return free

    def margin(self, value: Array) -> tuple[Array, Array]:
        """Return each element's distance from the boundary, and the sign of a free step that leads away from it."""
        return math.inf, 1


class _HalfLine(Constraint):
    """Values on one side of an end, as for "positive": end ± exp(free)."""

    def __init__(self, interval: Interval) -> None:
        self.interval, self.name = interval, f"in {interval}"
        self.sign, self.end = (1, interval.low[0]) if interval.high[0] == math.inf else (-1, interval.high[0])

    def free(self, value: np.ndarray) -> np.ndarray:
        return np.log(self.sign * (value - self.end))

    def natural(self, free: Array) -> Array:
        return self.end + self.sign * np.exp(free)

    def pull_back(self, value: Array, gradient: Array) -> Array:
        return gradient * (value - self.end)

    def confined(self, free: Array) -> Array:
        return np.maximum(free, math.log(_least_margin(free.dtype, self.end, self.sign)))

    def margin(self, value: Array) -> tuple[Array, Array]:
        return self.sign * (value - self.end), 1


class _Between(Constraint):
    """Values in a finite interval (low, high): low + (high − low) · sigmoid(free)."""

    def __init__(self, low: float, high: float) -> None:
        self.interval, self.low, self.high = Interval.closed(low, high), low, high
        self.name = f"in {self.interval}"

    def free(self, value: np.ndarray) -> np.ndarray:
        return np.log(value - self.low) - np.log(self.high - value)

    def natural(self, free: Array) -> Array:
        inset = (self.high - self.low) * special.expit(-np.abs(free))  # from the nearer end: never past it
        return np.where(free < 0, self.low + inset, self.high - inset)

    def pull_back(self, value: Array, gradient: Array) -> Array:
        return gradient * ((value - self.low) / (self.high - self.low) * (self.high - value))

    def confined(self, free: Array) -> Array:
        margins = _least_margin(free.dtype, self.low, 1), _least_margin(free.dtype, self.high, -1)
        low, high = (min(max(x / (self.high - self.low), _least_margin(free.dtype)), 0.5) for x in margins)
        return np.clip(free, float(special.logit(low)), -float(special.logit(high)))

    def margin(self, value: Array) -> tuple[Array, Array]:
        below, above = value - self.low, self.high - value
        is_low = below < above
        return np.where(is_low, below, above) * (1 / (self.high - self.low)), np.where(is_low, 1.0, -1.0)


class _Simplex(Constraint):
    """Non-negative vectors that sum to 1 along the last axis: softmax(free)."""

    name, interval = "simplex", NONNEGATIVE

    def fault(self, value: np.ndarray) -> str | None:
        inside = value.ndim and np.all(value >= 0) and np.allclose(value.sum(-1), 1)
        return None if inside else "must be non-negative, and sum to 1 along its last axis"

    def free(self, value: np.ndarray) -> np.ndarray:
        return np.log(value)

    def natural(self, free: Array) -> Array:
        return softmax(free, -1)

    def pull_back(self, value: Array, gradient: Array) -> Array:
        return value * (gradient - (value * gradient).sum(-1, keepdims=True))

    def confined(self, free: Array) -> Array:
        return np.maximum(free, free.max(-1, keepdims=True) + math.log(_least_margin(free.dtype)))

    def margin(self, value: Array) -> tuple[Array, Array]:
        return value, 1


class _Cholesky(Constraint):
    """Lower triangular matrices with a positive diagonal: exp(free) on the diagonal, and free below it."""

    name = "cholesky"

    def fault(self, value: np.ndarray) -> str | None:
        square = value.ndim > 1 and value.shape[-1] == value.shape[-2]
        inside = square and not np.triu(value, 1).any() and np.all(np.linalg.diagonal(value) > 0)
        return None if inside else "must be square and lower triangular, with a positive diagonal"

    def free(self, value: np.ndarray) -> np.ndarray:
        return np.log(value, out=value.copy(), where=np.eye(value.shape[-1], dtype=bool))

    def natural(self, free: Array) -> Array:
        return np.where(np.eye(free.shape[-1], dtype=bool), np.exp(free), np.tril(free))

    def pull_back(self, value: Array, gradient: Array) -> Array:
        return np.tril(gradient) * np.where(np.eye(value.shape[-1], dtype=bool), value, 1)

    def confined(self, free: Array) -> Array:
        on_diagonal = np.eye(free.shape[-1], dtype=bool)
        return np.where(on_diagonal, np.maximum(free, math.log(_least_margin(free.dtype))), free)

    def margin(self, value: Array) -> tuple[Array, Array]:
        return np.where(np.eye(value.shape[-1], dtype=bool), value, math.inf), 1


_NAMED = {None: Constraint(), "positive": _HalfLine(POSITIVE), "simplex": _Simplex(), "cholesky": _Cholesky()}


def parse_constraint(spec: Any, what: str) -> Constraint:
    """Return the constraint that the `constraint=` of `Graph.param` names.

    Args:
        spec: None, "positive", "simplex", "cholesky" or (low, high), where either end may be infinite.
        what: What an error message calls the parameter.
    """
    match spec:
        case None | str() if spec in _NAMED:
            return _NAMED[spec]
        case (low, high) if np.isscalar(low) and np.isscalar(high) and float(spec[0]) < float(spec[1]):
            low, high = map(float, spec)
            if math.isfinite(high - low):
                return _Between(low, high)
            return _NAMED[None] if low == -high else _HalfLine(Interval.closed(low, high))
    raise GraphError(
        f'The constraint of {what} must be "positive", "simplex", "cholesky" or (low, high): got {spec!r}.'
    )
