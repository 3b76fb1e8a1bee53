"""Counter-based random numbers.

Each is a pure function of the seed, the node, the sample, the element and the loop step. So threads, tiles, workers and
back ends do not change a draw, and evaluating the costs again reuses the same noise.

The generator is Philox4x32-10 (Salmon et al. 2011). It is written once, in NumPy: the reference runs it on arrays, and
the other back ends trace it.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from scg.ir.expr import BITS, FLOAT64, INT, Array, Context, Expr, Shape, Type, argument, constant
from scg.ir.interval import REAL, Interval
from scg.ir.ops.elementwise import cast
from scg.ir.ops.samples import PerSample
from scg.ir.smoothness import (
    SMOOTH,
)

LANES = 16  # Blocks come in rows of this many, and a row's first words precede its second ones.
SEED, CALL = ("seed",), ("call",)  # the names of the two arguments that select a call's samples
_LOW = 0xFFFFFFFF


def philox(counter: Sequence[Array], key: Sequence[Array]) -> list[Array]:
    """Return four random 32-bit words from a counter of four and a key of two. All are held in uint64."""
    (a, b, c, d), (k0, k1) = counter, key
    for _ in range(10):
        # The high halves hold garbage until the end, as the multiplications alone would mind it.
        left, right = (a & _LOW) * 0xD2511F53, (c & _LOW) * 0xCD9E8D57
        a, b, c, d = (right >> 32) ^ b ^ k0, right, (left >> 32) ^ d ^ k1, left
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return [word & _LOW for word in (a, b, c, d)]


def per_block(dtype: np.dtype) -> int:
    """Return how many numbers of this dtype one 128-bit block of Philox gives."""
    return 16 // dtype.itemsize


def fraction(bits: Array) -> Array:
    """Turn 52 random bits into a float64 strictly between 0 and 1."""
    return (cast(bits, FLOAT64) + 0.5) * 2.0**-52


def below_one(u: Array) -> Array:
    """Clip a float32 uniform, which may have rounded up to 1."""
    return np.minimum(u, 1 - 2.0**-24)


def box_muller(u: Array, v: Array) -> list[Array]:
    """Turn two independent uniforms into two independent standard normals."""
    radius, angle = np.sqrt(-2 * np.log(u)), (v - 0.5) * (2 * math.pi)
    return [radius * np.cos(angle), radius * np.sin(angle)]


def variates(kind: str, dtype: np.dtype, block: Array, stream: Array, key: Array) -> list[Array]:
    """Return the uniform or normal numbers of one block. Uniforms lie strictly between 0 and 1."""
    words = philox((block, block >> 32, stream, stream >> 32), (key, key >> 32))
    if dtype == FLOAT64:
        uniforms = [fraction((high << 20) | (low >> 12)) for high, low in (words[:2], words[2:])]
    else:  # small numbers keep more bits than the mantissa has, so that rare events stay possible
        uniforms = [below_one((cast(word >> 1, dtype) + 0.5) * 2.0**-31) for word in words]
    if kind == "uniform":
        return uniforms
    return [z for pair in zip(uniforms[0::2], uniforms[1::2]) for z in box_muller(*pair)]


class NoiseAttr(NamedTuple):
    kind: str  # "uniform" or "normal"
    stream: int
    shape: Shape
    dtype: np.dtype


class _Noise(PerSample):
    """Uniform or normal numbers. The arguments are the key and, once batched, the offset into the stream."""

    smoothness = SMOOTH
    attr_type = NoiseAttr

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        return attr.shape, attr.dtype

    def for_samples(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool], first: Expr, count: int) -> Expr:
        kind, stream, shape, dtype = e.attr
        return self.make(args[0], first * e.size, attr=(kind, stream, (count, *shape), dtype))

    def evaluate(self, e: Expr, *values: Any) -> Any:
        kind, stream, shape, dtype = e.attr
        row = LANES * per_block(dtype)
        first_row, skip = divmod(int(values[1]), row)
        rows = -(-(skip + e.size) // row)
        blocks = np.arange(first_row * LANES, (first_row + rows) * LANES, dtype=BITS).reshape(rows, LANES)
        numbers = variates(kind, dtype, blocks, np.uint64(stream), values[0])
        return np.stack(numbers, 1).ravel()[skip : skip + e.size].reshape(shape)

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        return Interval.open(0.0, 1.0) if e.attr.kind == "uniform" else REAL


NOISE = _Noise("noise")


def mix(key: Array, word: Array) -> Any:
    """Derive a new key from a key and an integer, by SplitMix64's finaliser."""
    z = key + (cast(word, BITS) + 1) * 0x1E3779B97F4A7C15
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ (z >> shift)) * (constant(factor, BITS) if isinstance(z, Expr) else factor)
    return z ^ (z >> 31)


def further_uniform(u: Array, number: Array) -> Array:
    """Return uniform number `number` of an endless sequence that the float64 uniform u seeds.

    A rejection sampler uses this, as it cannot say beforehand how many it needs.
    """
    seed, word = (cast(cast(x, INT), BITS) for x in (u * 2.0**52, number))
    return fraction(mix(seed, word) >> 12)


def call_key(context: Context) -> Expr:
    """Return the key of a call, from its seed and its number."""
    seed, call = (argument(context, name, (), BITS) for name in (SEED, CALL))
    return mix(mix(constant(0, BITS), seed), call)


def step_key(key: Expr, step: Expr) -> Expr:
    """Return the key for one step of a loop."""
    return mix(key, step)


def stream_of(*identity: object) -> int:
    """Return a 64-bit stream number that depends only on the `repr` of the arguments."""
    return int.from_bytes(hashlib.blake2b(repr(identity).encode(), digest_size=8).digest(), "little")


class Noise:
    """The source of one stochastic node's randomness. Each request gives fresh numbers."""

    def __init__(self, name: object, key: Expr) -> None:
        self._name, self._key, self._requests = name, key, 0

    def uniform(self, shape: Shape, dtype: np.dtype | None = None) -> Expr:
        """Return fresh uniform numbers on the open interval (0, 1).

        Args:
            shape: The shape of one sample.
            dtype: Their float type; by default the graph's.
        """
        return self._draw("uniform", shape, dtype)

    def normal(self, shape: Shape, dtype: np.dtype | None = None) -> Expr:
        """Return fresh standard normal numbers.

        Args:
            shape: The shape of one sample.
            dtype: Their float type; by default the graph's.
        """
        return self._draw("normal", shape, dtype)

    def _draw(self, kind: str, shape: Shape, dtype: np.dtype | None) -> Expr:
        self._requests += 1
        stream = stream_of(self._name, self._requests)
        return NOISE.make(self._key, attr=(kind, stream, tuple(shape), np.dtype(dtype or self._key.context.dtype)))
