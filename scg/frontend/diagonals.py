"""The diagonals and triangles of matrices."""

from typing import Any

import numpy as np

from scg.errors import GraphError
from scg.frontend.operands import placeholder
from scg.ir.expr import Array, Expr
from scg.ir.ops.elementwise import where
from scg.ir.ops.shapes import reshape
from scg.ir.protocol import HANDLERS, handles


@handles(np.diagonal)
def _diagonal(x: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Expr:
    length = np.diagonal(placeholder(x), offset, axis1, axis2).shape[-1]
    x = np.moveaxis(x, (axis1, axis2), (-2, -1))
    rows, columns = x.shape[-2:]
    start = offset if offset >= 0 else -offset * columns
    return reshape(x, (*x.shape[:-2], rows * columns))[..., start :: columns + 1][..., :length]


@handles(np.trace)
def _trace(x: Expr, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Expr:
    return _diagonal(x, offset, axis1, axis2).sum(-1, dtype)


@handles(np.diag)
def _diag(v: Array, k: int = 0) -> Expr:
    if v.ndim not in (1, 2):
        raise GraphError(f"`diag` needs a vector or a matrix, not shape {v.shape}. Try `v[..., None] * np.eye(n)`.")
    if v.ndim == 2:
        return _diagonal(v, k)
    by_column = np.pad(v, (max(k, 0), max(-k, 0))) if k else v
    return where(np.eye(by_column.size, k=k, dtype=bool), by_column, False)


def _up_to_diagonal(x: Expr, k: int) -> np.ndarray:
    """Return the mask of the elements on and below diagonal k."""
    return np.tri(x.shape[-2:][0], x.shape[-1], k, dtype=bool)


HANDLERS[np.tril] = lambda x, k=0: where(_up_to_diagonal(x, k), x, False)
HANDLERS[np.triu] = lambda x, k=0: where(~_up_to_diagonal(x, k - 1), x, False)
HANDLERS[np.diagflat] = lambda v, k=0: _diag(v.ravel(), k)
HANDLERS[np.linalg.diagonal] = lambda x, offset=0: _diagonal(x, offset, -2, -1)
HANDLERS[np.linalg.trace] = lambda x, offset=0, dtype=None: _trace(x, offset, -2, -1, dtype)
