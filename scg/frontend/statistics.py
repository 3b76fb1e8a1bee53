"""Weighted averages, covariances and correlations."""

from typing import Any

import numpy as np

from scg.frontend.operands import Axis, axes_of
from scg.ir.expr import Array, Expr
from scg.ir.ops.elementwise import promote
from scg.ir.protocol import handles


@handles(np.average)
def _average(a: Array, axis: Axis = None, weights: Array = None, returned: bool = False, keepdims: bool = False) -> Any:
    if weights is None:
        mean = a.mean(axis, keepdims=keepdims)
        return (mean, np.full_like(mean, a.size / max(mean.size, 1))) if returned else mean
    a, weights = promote((a, weights), "f")
    axes = axes_of(a, axis)
    if weights.shape != a.shape:
        if axis is None or weights.shape != tuple(a.shape[k] for k in axes):
            raise ValueError(f"weights of shape {weights.shape} fit neither shape {a.shape} nor its axes {axis}")
        sizes = [n if k in axes else 1 for k, n in enumerate(a.shape)]
        weights = weights.transpose(np.argsort(axes).tolist()).reshape(sizes)
    total = weights.sum(axes, keepdims=keepdims)
    mean = (a * weights).sum(axes, keepdims=keepdims) / total
    return (mean, np.broadcast_to(total, mean.shape)) if returned else mean


@handles(np.cov)
def _cov(
    m: Array,
    y: Array = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Array = None,
    aweights: Array = None,
) -> Expr:
    given = [x for x in (m, y) if x is not None]
    counts, weights, *parts = promote([*(1.0 if w is None else w for w in (fweights, aweights)), *given], "f")
    if any(part.ndim > 2 for part in parts):
        raise ValueError("it takes vectors and matrices alone")
    x: Array = np.vstack([part if rowvar or part.ndim < 2 else part.T for part in parts])
    w = np.broadcast_to(counts * weights, x.shape[1:])
    centred = x - (x * w).sum(1, keepdims=True) / w.sum()
    freedom = w.sum() - ((not bias) if ddof is None else ddof) * (w * weights).sum() / w.sum()
    plain = fweights is None and aweights is None
    return (centred @ (centred if plain else centred * w).T / np.maximum(freedom, 0)).squeeze()


@handles(np.corrcoef)
def _corrcoef(x: Array, y: Array = None, rowvar: bool = True) -> Expr:
    covariance = _cov(x, y, rowvar)
    deviations = np.sqrt(covariance.diagonal() if covariance.ndim else covariance)
    return covariance / np.multiply.outer(deviations, deviations)
