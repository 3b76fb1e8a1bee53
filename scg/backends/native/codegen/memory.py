"""Where values live: buffers, strided views of them, and the reuse of space once a value is dead."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from scg.backends.native.codegen.llvm import VECTOR_BYTES, Function, Index
from scg.ir.expr import INT, Shape
from scg.ir.ops.shapes import Window, with_size

# Each generated function gets the call's memory, its thread's own part of that, and the number of its chunk.
PARAMS = "ptr %main, ptr %local, i64 %chunk"


@dataclass(eq=False)
class Buffer:
    """A range of bytes: either within an arena, or an outside array whose address is in a slot of `%main`'s header."""

    size: int
    arena: "Arena | None" = None
    slot: int | None = None
    offset: int = 0  # within the arena, once that has assigned it

    def locate(self) -> tuple[str, int]:
        """Return the base pointer, `%main` or `%local`, and the buffer's offset from it in bytes."""
        assert self.arena is not None
        frame, start = (self.arena.frame, 0) if self.arena.within is None else self.arena.within.locate()
        return frame, start + self.offset


@dataclass(eq=False)
class Arena:
    """The memory of one straight-line block. That of a serial loop's body lies `within` a buffer of the outer block."""

    frame: str = "%main"
    within: Buffer | None = None
    size: int = 0
    pinned: list[Buffer] = field(default_factory=list)  # alive throughout

    def assign_offsets(self, uses: Sequence[Iterable[Buffer]]) -> None:
        """Give each buffer an offset, from the buffers that each statement uses. A dead one's space is reused."""
        own = [list(dict.fromkeys(b for b in step if b.arena is self)) for step in (self.pinned, *uses, self.pinned)]
        last = {buffer: k for k, step in enumerate(own) for buffer in step}
        placed: set[Buffer] = set()
        free: dict[int, list[int]] = {}
        for k, step in enumerate(own):
            for buffer in step:
                if buffer not in placed:
                    placed.add(buffer)
                    if free.get(size := padded(buffer.size)):
                        buffer.offset = free[size].pop()
                    else:
                        buffer.offset, self.size = self.size, self.size + size
            for buffer in step:
                if last[buffer] == k:
                    free.setdefault(padded(buffer.size), []).append(buffer.offset)


def padded(size: int) -> int:
    """Round a size up to whole cache lines, but not to whole pages: buffers used together would share cache sets."""
    size = -(-max(size, 1) // VECTOR_BYTES) * VECTOR_BYTES
    return size + VECTOR_BYTES * (size % 1024 == 0)


class Shift(NamedTuple):
    """An offset that is known only at run time: the integer in the `counter` buffer, times the stride."""

    counter: Buffer
    stride: int


@dataclass(frozen=True)
class View:
    """A strided array in a buffer. Strides and offsets are in elements."""

    buffer: Buffer
    dtype: np.dtype
    shape: Shape
    strides: Shape
    offset: int = 0
    shifts: tuple[Shift, ...] = ()

    @classmethod
    def dense(cls, buffer: Buffer, dtype: np.dtype, shape: Shape, order: Sequence[int] | None = None) -> "View":
        """Return a view with no gaps. `order` lists the axes from the outermost in memory; the default is C order."""
        strides, stride = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis], stride = stride, stride * shape[axis]
        return cls(buffer, dtype, shape, tuple(strides))

    @classmethod
    def new(cls, arena: Arena, dtype: np.dtype, shape: Shape, order: Sequence[int] | None = None) -> "View":
        """Return a dense view of a new buffer in the arena."""
        return cls.dense(Buffer(math.prod(shape) * dtype.itemsize, arena), dtype, shape, order)

    @property
    def buffers(self) -> list[Buffer]:
        """The buffers that must be alive to read the view: its own, and the counters of its shifts."""
        return [self.buffer, *(shift.counter for shift in self.shifts)]

    @property
    def is_dense(self) -> bool:
        """Whether it is in C order, with no gaps."""
        own = self.squeezed()
        return own.strides == View.dense(self.buffer, self.dtype, own.shape).strides

    def with_axes(self, shape: Iterable[int], strides: Iterable[int]) -> "View":
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset, self.shifts)

    def select_axes(self, axes: Iterable[int]) -> "View":
        """Return the view with these axes, in this order. Any other is fixed at index 0."""
        axes = list(axes)
        return self.with_axes((self.shape[a] for a in axes), (self.strides[a] for a in axes))

    def squeezed(self) -> "View":
        return self.select_axes(a for a, size in enumerate(self.shape) if size != 1) if 1 in self.shape else self

    def broadcast(self, shape: Shape) -> "View":
        if shape == self.shape:
            return self
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides)]
        return self.with_axes(shape, [0] * (len(shape) - len(strides)) + strides)

    def reshaped(self, shape: Shape) -> "View | None":
        """Return the same elements in another shape, or None if that would take a copy."""
        own = self.squeezed()
        if own.shape == tuple(size for size in shape if size != 1):
            strides = iter(own.strides)
            return self.with_axes(shape, (0 if size == 1 else next(strides) for size in shape))
        try:  # NumPy works out the strides, on an array whose elements it never touches
            model = as_strided(np.zeros(1, np.int8), own.shape, own.strides)
            return self.with_axes(shape, np.reshape(model, shape, copy=False).strides)
        except ValueError:
            return None

    def window(self, window: Window) -> "View":
        """Return the slice with these ranges on the last axes."""
        ranges = [*map(range, self.shape[: len(self.shape) - len(window)]), *window]
        start = sum(r.start * stride for r, stride in zip(ranges, self.strides))
        view = self.with_axes(map(len, ranges), (r.step * stride for r, stride in zip(ranges, self.strides)))
        return replace(view, offset=self.offset + start)

    def sliding(self, axis: int, size: int) -> "View":
        """Return the sliding windows of `size` along an axis, with the position in the window as a new last axis."""
        shape = with_size(self.shape, axis, self.shape[axis] - size + 1)
        return self.with_axes((*shape, size), (*self.strides, self.strides[axis]))

    @property
    def sliding_stride(self) -> int:
        """The stride that two axes share, as those of sliding windows do; 0 if none do."""
        return max((stride for stride in self.strides if self.strides.count(stride) > 1), default=0)

    def row(self, index: Buffer | int) -> "View":
        """Return one position of the first axis, given as a number or as the buffer that holds it at run time."""
        rest = self.select_axes(range(1, len(self.shape)))
        if isinstance(index, int):
            return replace(rest, offset=self.offset + index * self.strides[0])
        return replace(rest, shifts=(*self.shifts, Shift(index, self.strides[0])))

    def base(self, f: Function) -> tuple[str, int]:
        """Emit a pointer, and return it with the constant number of bytes from it to the first element."""
        if self.buffer.slot is None:
            pointer, offset = self.buffer.locate()
        else:
            pointer, offset = f.pure(f"load ptr, ptr {f.advance('%main', self.buffer.slot, 8)}"), 0
        shift = f.affine(*((counter(shift.counter).read(f), shift.stride) for shift in self.shifts))
        return f.advance(pointer, shift, self.dtype.itemsize), offset + self.offset * self.dtype.itemsize

    def address(self, f: Function, *terms: tuple[Index, int]) -> str:
        """Emit the address of the element at Σ index · stride over the (index, stride) terms."""
        pointer, offset = self.base(f)
        return f.advance(f.advance(pointer, f.affine(*terms), self.dtype.itemsize), offset)

    def read(self, f: Function) -> str:
        """Emit a load of a scalar integer. It must not change while the function runs, as the load may be reused."""
        return f.pure(f"load i64, ptr {self.address(f)}")


def counter(buffer: Buffer) -> View:
    """Return the buffer viewed as one integer."""
    return View(buffer, INT, (), ())
