"""Joins arrays, and cuts them apart."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from scg.errors import GraphError
from scg.frontend.operands import as_nodes, node_dtype, require_static, slice_axis, with_one_axis
from scg.ir.expr import Array, Expr
from scg.ir.ops.elementwise import cast, promote
from scg.ir.ops.shapes import broadcast, concatenate, move_axis, pad_rank
from scg.ir.protocol import HANDLERS, handles


@handles(np.concatenate)
def _concatenate(arrays: Sequence[Array], axis: int | None = 0, dtype: Any = None, casting: str = "same_kind") -> Expr:
    pieces = promote(list(arrays))
    if axis is None:
        pieces, axis = [piece.ravel() for piece in pieces], 0
    axis = normalize_axis_index(axis, pieces[0].ndim)
    if len({(piece.ndim, piece.shape[:axis], piece.shape[axis + 1 :]) for piece in pieces}) > 1:
        raise GraphError(f"Shapes {[piece.shape for piece in pieces]} cannot be joined along axis {axis}.")
    if dtype is not None and not np.can_cast(pieces[0].dtype, dtype, casting):  # type: ignore[arg-type]
        raise TypeError(f"{pieces[0].dtype} cannot become {np.dtype(dtype)} with casting={casting!r}")
    return concatenate([piece if dtype is None else cast(piece, node_dtype(dtype, *pieces)) for piece in pieces], axis)


@handles(np.stack)
def _stack(arrays: Sequence[Array], axis: int = 0, **options: Any) -> Expr:
    return _concatenate([np.expand_dims(piece, axis) for piece in as_nodes(*arrays)], axis, **options)


def _joining(prepare: Callable[[Array], Array], axis: int) -> Callable[..., Expr]:
    """Return the handler of a function like `np.hstack`, which reshapes each piece by `prepare` and concatenates."""

    def handler(arrays: Sequence[Array], **options: Any) -> Expr:
        pieces = [prepare(piece) for piece in as_nodes(*arrays)]
        return _concatenate(pieces, min(axis, pieces[0].ndim - 1), **options)

    return handler


@handles(np.block)
def _block(arrays: Any) -> Expr:
    def depth(item: Any) -> int:
        depths = set(map(depth, item)) if isinstance(item, list) else {-1}
        if len(depths) != 1:
            raise ValueError("the lists must be nested to one depth, and not be empty")
        return depths.pop() + 1

    def leaves(item: Any) -> list[Array]:
        return [leaf for inner in item for leaf in leaves(inner)] if isinstance(item, list) else [item]

    blocks = as_nodes(*leaves(arrays))
    ndim, remaining = max(depth(arrays), *(x.ndim for x in blocks)), iter(blocks)

    def join(item: Any) -> Expr:
        if isinstance(item, list):
            return _concatenate([join(inner) for inner in item], -depth(item))
        return pad_rank(next(remaining), ndim)

    return join(arrays)


@handles(np.insert)
def _insert(x: Array, where: Any, values: Array, axis: int | None = None) -> Expr:
    x, values = as_nodes(x, values)
    (x, axis), values = with_one_axis(x, axis), pad_rank(cast(values, x.dtype), x.ndim if axis is not None else 1)
    n, places = x.shape[axis], where if isinstance(where, slice) else require_static(where, "the positions")
    if not isinstance(places, slice) and np.ndim(places) == 0:
        values = move_axis(values, 0, axis)
    count = np.insert(np.empty(n), places, 0).size - n
    count = values.shape[axis] if count == 1 else count
    both = concatenate([x, broadcast(values, (*x.shape[:axis], count, *x.shape[axis + 1 :]))], axis)
    return both.take(np.insert(np.arange(n), places, n + np.arange(count)), axis)


@handles(np.delete)
def _delete(x: Expr, where: Any, axis: int | None = None) -> Expr:
    x, axis = with_one_axis(x, axis)
    places = where if isinstance(where, slice) else require_static(where, "the positions")
    return x.take(np.delete(np.arange(x.shape[axis]), places), axis)


@handles(np.compress)
def _compress(condition: Any, x: Expr, axis: int | None = None) -> Expr:
    mask = require_static(condition, "the condition")
    x, axis = with_one_axis(x, axis)
    return x.take(np.compress(mask, np.arange(x.shape[axis])), axis)


def _splitting(function: Callable[..., Any]) -> Callable[..., list[Expr]]:
    """Return the handler of `np.split` or `np.array_split`. NumPy splits the positions, which then become slices."""

    def handler(x: Expr, cuts: Any, axis: int = 0) -> list[Expr]:
        parts = function(
            np.arange(x.shape[normalize_axis_index(axis, x.ndim)]), require_static(cuts, "the places to split")
        )
        return [slice_axis(x, axis, *((kept[0], kept[-1] + 1) if kept.size else (0, 0))) for kept in parts]

    return handler


HANDLERS[np.hstack] = _joining(np.atleast_1d, 1)
HANDLERS[np.vstack] = _joining(np.atleast_2d, 0)
HANDLERS[np.dstack] = _joining(np.atleast_3d, 2)
HANDLERS[np.column_stack] = _joining(lambda x: x if x.ndim > 1 else x.reshape(x.size, 1), 1)
HANDLERS[np.append] = lambda x, values, axis=None: _concatenate([x, values], axis)
HANDLERS[np.split] = _splitting(np.split)
HANDLERS[np.array_split] = _splitting(np.array_split)
HANDLERS[np.hsplit] = lambda x, cuts: np.split(x, cuts, min(x.ndim - 1, 1))
HANDLERS[np.vsplit] = lambda x, cuts: np.split(x, cuts, 0)
HANDLERS[np.dsplit] = lambda x, cuts: np.split(x, cuts, 2)
HANDLERS[np.unstack] = lambda x, axis=0: tuple(np.moveaxis(x, axis, 0))
