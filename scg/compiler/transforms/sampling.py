"""How the samples of a call relate to one another. Each alone is always an exact draw."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from scg.ir.expr import BITS, FLOAT64, INT, Array, Expr, constant, topological_order
from scg.ir.ops.elementwise import cast, where
from scg.ir.ops.lookup import gather, positions
from scg.ir.ops.loops import STEP
from scg.ir.ops.noise import NOISE, below_one, call_key, fraction, mix
from scg.ir.ops.reductions import SUM
from scg.ir.ops.samples import LEAVE_ONE_OUT_SUM
from scg.ir.ops.shapes import broadcast, concatenate, full, reshape

_MOST_STRATA = 256  # which take 8 bits of a key in each round of `_shuffled`
_MOST_DIMENSIONS = 21_201  # for which SciPy has direction numbers


class Sampling:
    """Independent samples."""

    name = "iid"
    min_for_leave_one_out = 2  # samples, for each to have one that is independent of it
    needs_plan = False  # whether the noise itself depends on the arguments below

    def __init__(self, noises: Sequence[Expr] = (), samples: int = 1, compares_samples: bool = True) -> None:
        """It is for a graph with these noises. `compares_samples` says whether a baseline may use other samples."""
        self.can_leave_one_out = samples >= self.min_for_leave_one_out

    def for_samples(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool], first: Expr, count: int) -> Expr:
        """Return a per-sample operation for `count` samples, from number `first`, which is even."""
        op: Array = e.op
        return op.for_samples(e, args, batched, first, count)


class _InPairs(Sampling):
    """Works on samples as (pair, member, ...). An odd count gets one more, which is then dropped."""

    def noise(self, e: Expr, key: Expr, first_pair: Expr, pairs: int) -> Expr | None:
        raise NotImplementedError

    def leave_one_out_sum(self, x: Expr) -> Expr:
        raise NotImplementedError

    def for_samples(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool], first: Expr, count: int) -> Expr:
        shape = ((count + 1) // 2, 2, *e.shape)
        result = self.noise(e, args[0], first // 2, shape[0]) if e.op is NOISE and e.size else None
        if e.op is LEAVE_ONE_OUT_SUM:
            padded = broadcast(args[0], (count, *e.shape))
            if count % 2:
                padded = concatenate([padded, full((1, *e.shape), 0, e.dtype)], 0)
            result = broadcast(self.leave_one_out_sum(reshape(padded, shape)), shape)
        if result is None:
            return super().for_samples(e, args, batched, first, count)
        return reshape(result, (2 * shape[0], *e.shape))[:count]


def _downcast(u: Expr, dtype: np.dtype) -> Array:
    return u if dtype == FLOAT64 else below_one(cast(u, dtype))


class Antithetic(_InPairs):
    """The second sample of each pair has the mirror image of the first's noise."""

    name, min_for_leave_one_out = "antithetic", 3

    def noise(self, e: Expr, key: Expr, first_pair: Expr, pairs: int) -> Expr:
        kind, stream, _, dtype = e.attr
        drawn = dtype if kind == "normal" else FLOAT64  # in which 1 − u is exact
        x = NOISE.make(key, first_pair * e.size, attr=(kind, stream, (pairs, 1, e.size), drawn))
        is_first = positions(2, -2) == 0
        return where(is_first, x, -x) if kind == "normal" else _downcast(where(is_first, x, 1 - x), dtype)

    def leave_one_out_sum(self, x: Expr) -> Expr:
        return SUM.over(x, [0, 1]) - SUM.over(x, [1])


@functools.lru_cache(8)
def _generator_columns(dimensions: int, digits: int) -> np.ndarray:
    """Sobol point 2ʲ for each j, as integers with their bits reversed. Any other point is an XOR of these."""
    from scipy.stats import qmc  # slow to import

    engine, columns = qmc.Sobol(dimensions, scramble=False, bits=max(digits, 30)), []
    for j in range(digits):
        skip = 2**j - engine.num_generated
        point = (engine.fast_forward(skip) if skip else engine).random(1)[0]
        columns.append(_reversed((point * 2.0**64).astype(BITS)))
    return np.array(columns, BITS).reshape(digits, dimensions)


def _reversed(x: Array) -> Array:
    for width in (1, 2, 4, 8, 16, 32):
        mask = (2**64 - 1) // (2**width + 1)
        x = ((x >> width) & mask) | ((x & mask) << width)
    return x


class Sobol(_InPairs):
    """Each element of each noise, at each step, has a dimension of its own. Those that do not fit are independent.

    Scrambling is Owen's, by a hash in which each digit depends on the earlier ones alone (Laine and Karras 2011,
    with Vegdahl's constants). If samples are to be compared, even and odd ones are scrambled independently, and each
    half is the other's baseline.
    """

    name, min_for_leave_one_out = "sobol", 2
    needs_plan = True

    def __init__(self, noises: Sequence[Expr], samples: int, compares_samples: bool = True) -> None:
        self.can_leave_one_out = compares_samples and samples >= self.min_for_leave_one_out
        self.replicates, self.starts, used = 2 if compares_samples else 1, {}, 0
        for e in noises:
            size = e.size * math.prod(loop_id.length for loop_id in e.loops)
            if size and used + size <= _MOST_DIMENSIONS and not any(loop_id.horizon for loop_id in e.loops):
                self.starts[e.attr.stream], used = used, used + size
        self.columns = _generator_columns(used, (samples // self.replicates + 1).bit_length()) if used else ()

    def noise(self, e: Expr, key: Expr, first_pair: Expr, pairs: int) -> Expr | None:
        kind, stream, _, dtype = e.attr
        if stream not in self.starts:
            return None
        step: Array = 0
        for number in (x for x in topological_order([key]) if x.op is STEP):
            step = step * number.attr.loop_id.length + number
        dimension = self.starts[stream] + step * e.size + positions(e.size, -1)
        pair, member = first_pair + positions(pairs, -3), positions(2, -2)
        point, replicate = (pair, member) if self.replicates == 2 else (2 * pair + member, 0)
        x: Array = constant(0, BITS)
        for j, column in enumerate(self.columns):
            x = x ^ where((point >> j) & 1, gather(constant(column, BITS), dimension, 0), 0)
        shift = mix(mix(call_key(e.context), 2 * dimension + replicate), 0)
        x = ((x ^ (x * 0x3D20ADEA)) + shift) * (mix(shift, 0) | 1)
        for factor in (0x05526C56, 0x53A22864):
            x = x ^ (x * factor)
        u = broadcast(fraction(_reversed(x) >> 12), (pairs, 2, e.size))
        return cast(special.ndtri(u), dtype) if kind == "normal" else _downcast(u, dtype)

    def leave_one_out_sum(self, x: Expr) -> Expr:
        return _of_the_other_half(x)


class Stratified(_InPairs):
    """Latin hypercube sampling (McKay et al. 1979): a group of n samples has one in each n-th of each noise's range.

    The order of the strata is a hash, which differs for each element and group. If samples are to be compared, even
    and odd ones form separate groups, and each half is the other's baseline.
    """

    name, min_for_leave_one_out = "stratified", 2
    needs_plan = True

    def __init__(self, noises: Sequence[Expr], samples: int, compares_samples: bool = True) -> None:
        self.can_leave_one_out = compares_samples and samples >= self.min_for_leave_one_out
        self.replicates = 2 if compares_samples else 1
        self.digits = min(max(samples // self.replicates, 2), _MOST_STRATA).bit_length() - 1

    def noise(self, e: Expr, key: Expr, first_pair: Expr, pairs: int) -> Expr:
        kind, stream, _, dtype = e.attr
        pair, member = first_pair + positions(pairs, -3), positions(2, -2)
        point, replicate = (pair, member) if self.replicates == 2 else (2 * pair + member, 0)
        group, strata = 2 * (point >> self.digits) + replicate, 2**self.digits
        order = mix(mix(key, constant(stream, BITS)), group * e.size + positions(e.size, -1))
        stratum = _shuffled(cast(point, BITS), order, self.digits)
        # Strata are counted inwards from both ends, so that both tails are as precise as small floats are.
        inside = fraction(mix(order, point) >> 12)
        tail = broadcast((cast(cast(stratum >> 1, INT), FLOAT64) + inside) / strata, (pairs, 2, e.size))
        if kind == "normal":
            return cast(special.ndtri(tail) * where(stratum & 1, -1.0, 1.0), dtype)
        return _downcast(where(stratum & 1, np.minimum(1 - tail, 1 - 2.0**-53), tail), dtype)

    def leave_one_out_sum(self, x: Expr) -> Expr:
        return _of_the_other_half(x)


def _shuffled(x: Expr, key: Expr, digits: int) -> Expr:
    """Permute the last digits of x by a 64-bit key. The last addition alone makes each result uniform."""
    mask = 2**digits - 1
    for shift in (0, 16, 32):
        x = ((x + (key >> shift)) * ((key >> (shift + 8)) | 1)) & mask
        x = x ^ (x >> (digits + 1) // 2)
    return (x + (key >> 48)) & mask


def _of_the_other_half(x: Expr) -> Expr:
    return SUM.over(x, [0])[:, ::-1]


SCHEMES: dict[str, type[Sampling]] = {scheme.name: scheme for scheme in (Sampling, Antithetic, Sobol, Stratified)}
