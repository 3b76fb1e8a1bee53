"""Primitives that move elements without changing them."""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from scg.errors import GraphError
from scg.ir.expr import CONSTANT, Expr, Primitive, Shape, Type, constant, value_of
from scg.ir.interval import Interval
from scg.ir.smoothness import (
    SMOOTH,
)

Window = tuple[range, ...]  # the indices taken on each of the last axes


@lru_cache(1024)
def broadcast_shapes(*shapes: Shape) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise GraphError(f"Shapes {' and '.join(map(str, shapes))} do not broadcast together.") from None


def aligned_axes(shape: Shape, result: Shape) -> dict[int, int]:
    """Map each axis that broadcasting from `shape` to `result` does not stretch to its position in the result."""
    extra = len(result) - len(shape)
    return {a: a + extra for a, size in enumerate(shape) if size == result[a + extra]}


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    """Return the shape with another size on one axis, which is counted from the end."""
    return (*shape[:axis], size, *shape[len(shape) + axis + 1 :])


@lru_cache(1024)
def squeezed(shape: Shape) -> Shape:
    """Return the shape without its axes of size one."""
    return tuple(size for size in shape if size != 1)


class Rearrangement(Primitive):
    """An operation that moves or copies elements without changing them."""

    smoothness = SMOOTH
    linear = True

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        return ranges[0]


class _Reshape(Rearrangement):
    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        return attr, args[0].dtype

    def evaluate(self, e: Expr, *values: Any) -> Any:
        return np.reshape(values[0], e.shape)

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        return reshape(g, e.args[0].shape)

    def batch(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool]) -> Expr:
        return reshape(args[0], args[0].shape[:1] + e.shape)

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        def spans(shape: Shape) -> dict[tuple[int, int], int]:
            return {(math.prod(shape[:a]), size): a for a, size in enumerate(shape)}

        after = spans(e.shape)
        return {a: after[span] for span, a in spans(e.args[0].shape).items() if span in after}


class _Transpose(Rearrangement):
    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        return tuple(args[0].shape[a] for a in attr), args[0].dtype

    def evaluate(self, e: Expr, *values: Any) -> Any:
        return np.transpose(values[0], e.attr)

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        return transpose(g, [e.attr.index(a) for a in range(e.ndim)])

    def batch(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool]) -> Expr:
        return transpose(args[0], [0, *(a + 1 for a in e.attr)])

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        return {a: b for b, a in enumerate(e.attr)}


class _Broadcast(Rearrangement):
    folds = False  # a folded one would be stored in full

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        if broadcast_shapes(args[0].shape, attr) != attr:
            raise GraphError(f"Shape {args[0].shape} does not broadcast to {attr}.")
        return attr, args[0].dtype

    def evaluate(self, e: Expr, *values: Any) -> Any:
        return np.broadcast_to(values[0], e.shape)

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        return sum_to(g, e.args[0].shape)

    def batch(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool]) -> Expr:
        return broadcast(pad_batched(args[0], e.ndim), args[0].shape[:1] + e.shape)

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        return aligned_axes(e.args[0].shape, e.shape)


def _numpy_index(window: Window) -> tuple[Any, ...]:
    return (
        ...,
        *(slice(r.start, r.stop if r.stop >= 0 else None, r.step) if r else slice(0) for r in window),
    )


def _whole_axes(window: Window, shape: Shape) -> dict[int, int]:
    """Map each axis that the window covers in full to itself."""
    first = len(shape) - len(window)
    return {a: a for a, size in enumerate(shape) if a < first or window[a - first] == range(size)}


class _Slice(Rearrangement):
    """A strided slice. attr is its `Window`."""

    ignores_leading_axes = True

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        return args[0].shape[: args[0].ndim - len(attr)] + tuple(map(len, attr)), args[0].dtype

    def evaluate(self, e: Expr, *values: Any) -> Any:
        return values[0][_numpy_index(e.attr)]

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        return ASSEMBLE.make(g, attr=(e.args[0].shape[-len(e.attr) :], (e.attr,)))

    def masks(self, e: Expr, i: int) -> bool:
        return True

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        return _whole_axes(e.attr, e.args[0].shape)


class AssembleAttr(NamedTuple):
    shape: Shape  # of the result's last axes
    windows: tuple[Window, ...]  # one for each argument


class _Assemble(Rearrangement):
    """Adds each argument into its own window of an array of zeros: a concatenation, or the transpose of slices."""

    attr_type = AssembleAttr

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        return args[0].shape[: args[0].ndim - len(attr.shape)] + attr.shape, args[0].dtype

    def evaluate(self, e: Expr, *values: Any) -> Any:
        result = np.zeros(e.shape, e.dtype)
        for window, value in zip(e.attr.windows, values):
            result[_numpy_index(window)] += value
        return result

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        return take_window(g, e.attr.windows[i])

    def batch(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool]) -> Expr:
        samples = args[batched.index(True)].shape[:1]
        pieces = (broadcast(new, samples + old.shape) for new, old in zip(args, e.args))
        return self.make(*pieces, attr=e.attr)

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        return _whole_axes(e.attr.windows[i], e.shape)

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        return reduce(Interval.hull, ranges) if is_concatenation(e) else Primitive.interval(self, e)


def is_concatenation(e: Expr) -> bool:
    """Return whether the windows of an `ASSEMBLE` follow one another on one axis, and fill it."""
    (size, *rest), windows = e.attr
    stop = 0
    for first, *others in windows:
        if first != range(stop, stop + len(first)) or others != [range(n) for n in rest]:
            return False
        stop += len(first)
    return stop == size


RESHAPE, TRANSPOSE, BROADCAST = _Reshape("reshape"), _Transpose("transpose"), _Broadcast("broadcast")
SLICE, ASSEMBLE = _Slice("slice"), _Assemble("assemble", "concatenate")


def reshape(x: Expr, shape: Shape) -> Expr:
    if x.op is RESHAPE:
        x = x.args[0]
    return x if x.shape == shape else RESHAPE.make(x, attr=shape)


def transpose(x: Expr, axes: Sequence[int]) -> Expr:
    if x.op is TRANSPOSE:
        x, axes = x.args[0], [x.attr[a] for a in axes]
    moved = [a for a in axes if x.shape[a] != 1]
    if moved == sorted(moved):
        return reshape(x, tuple(x.shape[a] for a in axes))
    return TRANSPOSE.make(x, attr=tuple(axes))


def move_axis(x: Expr, source: int, destination: int) -> Expr:
    axes = [a for a in range(x.ndim) if a != source % x.ndim]
    axes.insert(destination % x.ndim, source % x.ndim)
    return transpose(x, axes)


def broadcast(x: Expr, shape: Shape) -> Expr:
    if x.shape == shape:
        return x
    result = BROADCAST.make(x.args[0] if x.op is BROADCAST else x, attr=shape)
    return reshape(x, shape) if result.size == x.size != 0 else result


def pad_rank(x: Expr, ndim: int) -> Expr:
    """Add leading axes of size one, up to `ndim` axes."""
    return reshape(x, (1,) * (ndim - x.ndim) + x.shape)


def pad_batched(x: Expr, ndim: int) -> Expr:
    """Give a batched x `ndim` axes after its first, so that the samples stay in front when it broadcasts."""
    return reshape(x, x.shape[:1] + (1,) * (ndim + 1 - x.ndim) + x.shape[1:])


def take_window(x: Expr, window: Window) -> Expr:
    """Slice x by a range for each of its last axes."""
    whole = all(r == range(size) for r, size in zip(window[::-1], x.shape[::-1]))
    return x if whole else SLICE.make(x, attr=window)


def take_range(x: Expr, axis: int, indices: range) -> Expr:
    """Slice x by a range on one axis."""
    return take_window(x, (indices, *map(range, x.shape[axis % x.ndim + 1 :])))


def concatenate(pieces: Sequence[Expr], axis: int) -> Expr:
    if len(pieces) == 1:
        return pieces[0]
    rest = pieces[0].shape[axis + 1 :]
    windows, stop = [], 0
    for piece in pieces:
        start, stop = stop, stop + piece.shape[axis]
        windows.append((range(start, stop), *map(range, rest)))
    return ASSEMBLE.make(*pieces, attr=((stop, *rest), tuple(windows)))


def resized(e: Expr, args: Sequence[Expr], sizes: dict[int, int]) -> Expr:
    """Return e's operation on `args`, with new `sizes` on some axes of the result, which it must pass on whole."""
    shape = tuple(sizes.get(a, size) for a, size in enumerate(e.shape))

    def fitted(window: Window) -> Window:
        return tuple(range(sizes[a]) if a in sizes else r for a, r in enumerate(window, e.ndim - len(window)))

    if e.op is RESHAPE or e.op is BROADCAST:
        return (reshape if e.op is RESHAPE else broadcast)(args[0], shape)
    if e.op is SLICE:
        return SLICE.make(*args, attr=fitted(e.attr))
    if e.op is ASSEMBLE:
        return ASSEMBLE.make(*args, attr=(shape[-len(e.attr.shape) :], tuple(map(fitted, e.attr.windows))))
    return e.with_args(args)


def full(shape: Shape, value: Any, dtype: np.dtype) -> Expr:
    return broadcast(constant(value, dtype), shape)


def scalar_of(e: Expr) -> Any:
    """Return the number in every element of e, if e is a broadcast constant scalar, and otherwise None."""
    while e.op is BROADCAST or e.op is RESHAPE:
        e = e.args[0]
    return value_of(e).item() if e.op is CONSTANT and e.size == 1 else None


def sum_to(g: Expr, shape: Shape) -> Expr:
    """Sum g down to `shape`. This is the transpose of broadcasting from that shape."""
    if g.shape == shape:
        return g
    kept = aligned_axes(shape, g.shape).values()
    return reshape(g.sum(tuple(a for a in range(g.ndim) if a not in kept), keepdims=True), shape)
