"""Products of vectors, matrices and tensors, and convolutions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from scg.errors import GraphError
from scg.frontend.einsum import contract
from scg.frontend.operands import as_nodes, check_option
from scg.ir.expr import Array, Expr
from scg.ir.ops import reductions
from scg.ir.ops.elementwise import cast, promote
from scg.ir.ops.shapes import pad_rank, reshape
from scg.ir.protocol import HANDLERS, handles


@handles(np.matmul, np.linalg.matmul)
def _matmul(a: Array, b: Array) -> Expr:
    a, b = promote((a, b))
    if a.ndim == 0 or b.ndim == 0 or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise GraphError(f"Shapes {a.shape} and {b.shape} do not fit in a matrix product.")
    if a.ndim == b.ndim == 1:
        return _vecdot(a, b)
    left, right = promote((a[None, :] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b), "i")
    product = cast(reductions.matmul(left, right), a.dtype)
    rows, columns = product.shape[-2:]
    return reshape(product, product.shape[:-2] + (rows,) * (a.ndim > 1) + (columns,) * (b.ndim > 1))


@handles(np.vecdot, np.linalg.vecdot)
def _vecdot(a: Array, b: Array, axis: int = -1, keepdims: bool = False) -> Array:
    a, b = (np.moveaxis(x, axis, -1) for x in as_nodes(a, b))
    if a.shape[-1] != b.shape[-1]:
        raise GraphError(f"Vectors of lengths {a.shape[-1]} and {b.shape[-1]} have no dot product.")
    terms = a * b
    product: Array = cast(terms.sum(-1), terms.dtype)
    return np.expand_dims(product, axis) if keepdims else product


def _matvec(a: Array, v: Array) -> Expr:
    a, v = promote((a, v))
    if a.ndim < 2 or v.ndim < 1:
        raise GraphError(f"Shapes {a.shape} and {v.shape} are not those of matrices and vectors.")
    return (a @ v[..., None])[..., 0]


@handles(np.dot)
def _dot(a: Array, b: Array) -> Expr:
    a, b = promote((a, b))
    if a.ndim == 0 or b.ndim == 0:
        return a * b
    return a @ b if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


@handles(np.inner)
def _inner(a: Array, b: Array) -> Expr:
    a, b = promote((a, b))
    return _tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@handles(np.tensordot, np.linalg.tensordot)
def _tensordot(a: Array, b: Array, axes: Any = 2) -> Expr:
    a, b = promote((a, b))
    a_axes, b_axes = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    a_axes, b_axes = normalize_axis_tuple(a_axes, a.ndim), normalize_axis_tuple(b_axes, b.ndim)
    if [a.shape[i] for i in a_axes] != [b.shape[i] for i in b_axes]:
        raise GraphError(f"Axes {a_axes} of shape {a.shape} do not match axes {b_axes} of shape {b.shape}.")
    left = list(range(a.ndim))
    right = [a_axes[b_axes.index(i)] if i in b_axes else a.ndim + i for i in range(b.ndim)]
    return contract((a, b), (left, right), [label for label in left + right if label not in a_axes])


@handles(np.ufunc.outer)
def _all_pairs(ufunc: np.ufunc, a: Array, b: Array, **options: Any) -> Expr:
    a, b = as_nodes(a, b)
    return ufunc(reshape(a, a.shape + (1,) * b.ndim), b, **options)


@handles(np.outer, np.linalg.outer)
def _outer(a: Array, b: Array) -> Expr:
    return _all_pairs(np.multiply, *(x.ravel() for x in as_nodes(a, b)))


@handles(np.kron)
def _kron(a: Array, b: Array) -> Expr:
    a, b = promote((a, b))
    pairs = list(zip(pad_rank(a, max(a.ndim, b.ndim)).shape, pad_rank(b, max(a.ndim, b.ndim)).shape))
    blocks = reshape(a, tuple(k for m, _ in pairs for k in (m, 1)))
    within = reshape(b, tuple(k for _, n in pairs for k in (1, n)))
    return reshape(blocks * within, tuple(m * n for m, n in pairs))


@handles(np.cross, np.linalg.cross)
def _cross(a: Array, b: Array, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Array:
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    a, b = (np.moveaxis(x, own, -1) for x, own in zip(as_nodes(a, b), (axisa, axisb)))
    if not a.shape[-1] == b.shape[-1] == 3:
        raise GraphError("`cross` needs vectors of length 3. In the plane, write `a[0] * b[1] - a[1] * b[0]`.")
    return np.stack([a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))], axisc)


@handles(np.linalg.multi_dot)
def _multi_dot(arrays: Sequence[Array]) -> Expr:
    factors = promote(list(arrays))
    labels = [[k, k + 1] for k in range(len(factors))]
    labels[0], labels[-1] = labels[0][-factors[0].ndim :], labels[-1][: factors[-1].ndim]
    fits = all(a.shape[-1:] == b.shape[:1] for a, b in zip(factors, factors[1:]))
    if len(factors) < 2 or not fits or any(x.ndim != len(own) for x, own in zip(factors, labels)):
        raise GraphError(f"Shapes {[x.shape for x in factors]} do not fit in a chain of matrix products.")
    return contract(factors, labels, labels[0][:-1] + labels[-1][1:])


def _signals(a: Array, v: Array, mode: str) -> list[Array]:
    """Check the operands of a convolution, and return them as vectors of one type."""
    check_option(mode, "mode", "valid", "same", "full")
    signals = [pad_rank(x, 1) for x in promote((a, v))]
    if any(x.ndim > 1 or x.size == 0 for x in signals):
        raise GraphError("This needs two vectors that are not empty. For more axes, use `sliding_window_view`.")
    return signals


def _slide(longer: Array, shorter: Array, mode: str) -> Expr:
    """Return the cross-correlation of two vectors, as dot products with sliding windows."""
    n = shorter.size
    margins = {"valid": 0, "same": (n // 2, (n - 1) // 2), "full": n - 1}[mode]
    return _vecdot(sliding_window_view(np.pad(longer, margins), n), shorter)


@handles(np.correlate)
def _correlate(a: Array, v: Array, mode: str = "valid") -> Expr:
    a, v = _signals(a, v, mode)
    return _slide(a, v, mode) if a.size >= v.size else _slide(v, a, mode)[::-1]


@handles(np.convolve)
def _convolve(a: Array, v: Array, mode: str = "full") -> Expr:
    a, v = _signals(a, v, mode)
    return _slide(a, v[::-1], mode) if a.size >= v.size else _slide(v, a[::-1], mode)


HANDLERS[np.vdot] = lambda a, b: _vecdot(*(x.ravel() for x in as_nodes(a, b)))
if hasattr(np, "matvec"):  # from NumPy 2.2
    HANDLERS[np.matvec] = _matvec
    HANDLERS[np.vecmat] = lambda v, a: _matvec(np.matrix_transpose(a), v)
