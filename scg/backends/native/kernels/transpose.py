"""Copies an array into another memory order, in square blocks that are transposed in registers."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from scg.backends.native.codegen.llvm import Function, Index, Target
from scg.backends.native.codegen.memory import PARAMS, View
from scg.backends.native.codegen.vectors import VectorBuilder
from scg.backends.native.kernels.loop_order import merged_axes
from scg.backends.native.kernels.statements import Emission, Statement

_TILE, _CHUNK_ELEMENTS, _MOST_CHUNKS = 32, 30_000, 16  # a tile's side holds whole cache lines
_MOST_ELEMENTS = 2**27  # Nothing in here hears of Ctrl-C.


def transposed_block(f: Function, vectors: list[str], type_: str) -> list[str]:
    """Transpose n vectors of n lanes. Each round of shuffles swaps one bit of the lane's number with the vector's."""
    n = len(vectors)
    for bit in (1 << k for k in range(n.bit_length() - 1)):
        picks = [[n + k - bit if k & bit else k for k in range(n)], [n + k if k & bit else k + bit for k in range(n)]]
        vectors = [f.shuffle(type_, vectors[j & ~bit], vectors[j | bit], picks[bool(j & bit)]) for j in range(n)]
    return vectors


@dataclass(eq=False)
class Transpose(Statement):
    """A copy from a source that is contiguous along its last axis, to a target that is along the one before."""

    source: View
    target: View
    lanes: int

    def __post_init__(self) -> None:
        *stack, rows, _ = self.source.shape
        size = math.prod(self.source.shape)
        self.work, self._tiles = size / 2, max(rows // _TILE, 1)
        self._units = math.prod(stack) * self._tiles  # each is one row of tiles of one matrix
        self._per_chunk = math.ceil(self._units / min(max(size // _CHUNK_ELEMENTS, 1), _MOST_CHUNKS))

    @classmethod
    def matching(cls, source: View, target: View, machine: Target) -> "Transpose | None":
        """Return the transpose that copies `source` to the dense `target`, or None if none suits. Both are squeezed."""
        order = sorted(range(len(target.shape)), key=lambda a: -target.strides[a])
        loops = merged_axes(order, source.shape, [source.strides, target.strides])
        along = next((loop for loop in loops[:-1] if source.strides[loop[1]] == 1), None)
        if along is None or source.dtype.kind != "f" or math.prod(source.shape) > _MOST_ELEMENTS:
            return None
        loops = [*(loop for loop in loops if loop != along), along]
        lanes = min(machine.lanes(source.dtype), 8, *(1 << size.bit_length() - 1 for size, _ in loops[-2:]))
        views = (x.with_axes((size for size, _ in loops), (x.strides[a] for _, a in loops)) for x in (source, target))
        return cls(next(views), next(views), lanes) if lanes >= 4 else None

    def views(self) -> Iterable[View]:
        return [self.source, self.target]

    def chunks(self, threaded: bool) -> int:
        return math.ceil(self._units / self._per_chunk)

    def emit(self, f: Function, out: Emission) -> None:
        *stack, rows, columns = self.source.shape
        g, n, dtype = out.module.function(PARAMS), self.lanes, self.source.dtype
        vec, tiles, units, each = VectorBuilder(g, n), self._tiles, self._units, self._per_chunk
        first = g.affine(("%chunk", each))

        @contextlib.contextmanager
        def blocks(start: Index, size: int) -> Iterator[Index]:
            """Loop over a tile's blocks. The last tile takes the remainder, so that its final block can overlap."""
            is_last = g.pure(f"icmp sgt i64 {start}, {size - 2 * _TILE}")
            stop = g.pure(f"select i1 {is_last}, i64 {size}, i64 {g.affine((start, 1), plus=_TILE)}")
            with g.loop(start, stop, n) as i:
                yield g.smin(i, size - n)

        with (
            g.loop(first, g.smin(g.affine((first, 1), plus=each), units)) as unit,
            g.loop(0, max(columns - _TILE + 1, 1), _TILE) as left,
        ):
            *matrix, tile = g.unravel(unit, [*stack, tiles])
            with blocks(left, columns) as j, blocks(g.affine((tile, _TILE)), rows) as i:
                source, target = (x.address(g, *zip([*matrix, i, j], x.strides)) for x in self.views())
                down, across = (n * dtype.itemsize for n in (self.source.strides[-2], self.target.strides[-1]))
                block = [vec.load(g.advance(source, k * down), dtype) for k in range(n)]
                for k, vector in enumerate(transposed_block(g, block, vec.type(dtype))):
                    vec.store(vector, g.advance(target, k * across), dtype)
        out.parallel_for(f, g, self.chunks(out.threaded))
