"""Replicates a call within one program, and sums what its error bars need."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scg.compiler.status import COST, CUT_SHORT, ERROR, ZERO_PROBABILITIES
from scg.ir.expr import BITS, FLOAT64, INT, Array, Expr, argument, rewrite, topological_order
from scg.ir.ops.elementwise import cast, where
from scg.ir.ops.lookup import positions
from scg.ir.ops.loops import LAST, LOOP, TOTAL, LoopId, carry, make_loop, stack, step_number
from scg.ir.ops.noise import CALL
from scg.ir.ops.shapes import concatenate, full

REPEATS = ("repeats",)  # the name of an argument
MOST_REPEATS, _BLOCK = 4096, 8
_SHARDS, _MOST_SUMS, _LIGHT = 16, 2**18, 64


class Sums(NamedTuple):
    """The sums of the first four powers of row − centre, in float64.

    The centre is one of the rows, or their mean. So an offset costs no digits, and a column that never changes has
    sums of exactly 0.
    """

    centre: Array
    first: Array
    second: Array
    third: Array
    fourth: Array


def power_sums(deviations: Array) -> list[Array]:
    squares = deviations * deviations
    return [x.sum(0) for x in (deviations, squares, squares * deviations, squares * squares)]


def pooled(counts: Array, parts: Sums) -> Sums:
    """Combine parts of `counts` rows, on a leading axis, into sums about the mean of all. The first has some rows."""
    centres, first, second, third, fourth = parts
    mean = centres[0] + (first + counts * (centres - centres[0])).sum(0) / counts.sum()
    sums, shift = [counts, first, second, third, fourth], centres - mean
    for done in range(4):  # Pascal's triangle gives the binomial coefficients.
        sums[done + 1 :] = [x + shift * lower for x, lower in zip(sums[done + 1 :], sums[done:])]
    return Sums(mean, *(x.sum(0) for x in sums[1:]))


def _shards(operations: Sequence[Expr], width: int) -> int:
    """Return among how many shards to divide the replications. With 1, threads share the work within each instead."""
    if any(e.op is LOOP and e.attr.parallel for e in operations):
        return 1
    fitting = 1 << max(_MOST_SUMS // width, 1).bit_length() - 1
    is_light = sum(e.size for e in operations) < _LIGHT * width
    return _SHARDS if fitting >= _SHARDS else fitting if is_light else 1


def replicated(status: Expr, gradients: Sequence[Expr]) -> list[Expr]:
    """Return a program that runs REPEATS replications of a call, from the number CALL on.

    Its first result is how many had a suspect status, followed by the sums of their `CUT_SHORT` entries. The others
    are the `Sums` of the rows (cost, gradients).

    The sums take several times the memory of a row. So rows are gathered in blocks, and each is summed in one pass.
    """
    context, row = status.context, concatenate([status[COST, None], *(e.ravel() for e in gradients)], 0)
    shards = _shards(topological_order([status, *gradients]), row.size)
    shard = step_number(LoopId(shards, parallel=True), context) if shards > 1 else 0
    loop_id = LoopId(MOST_REPEATS // shards // _BLOCK)
    block, place = step_number(loop_id, context), step_number(LoopId(_BLOCK), context)

    def repeats_of(shard: Array) -> Expr:
        return (argument(context, REPEATS, (), INT) + (shards - 1) - shard) // shards

    call, number = argument(context, CALL, (), BITS), (block * _BLOCK + place) * shards + shard
    status, row = rewrite([status, row], replaced={call: call + cast(number, BITS)})
    filled = np.minimum(repeats_of(shard) - block * _BLOCK, _BLOCK)
    inner = make_loop(place, count=filled)
    rows, earlier = stack(inner, row, zero_filled=False), carry(loop_id, 0, row.shape, row.dtype, context)
    centre = where(block == 0, rows[0], earlier)
    deviations = cast(where(positions(_BLOCK, -2) < filled, rows - centre, 0.0), FLOAT64)
    is_suspect = (status[ERROR, None] != 0) | (status[ZERO_PROBABILITIES, None] != 0)
    counted = concatenate([cast(is_suspect, FLOAT64), cast(status[CUT_SHORT], FLOAT64)], 0)

    blocks = (repeats_of(shard) + (_BLOCK - 1)) // _BLOCK
    outer = make_loop(block, [(earlier, full(row.shape, 0, row.dtype), centre)], blocks)
    totals = (TOTAL.make(outer, x) for x in (*power_sums(deviations), TOTAL.make(inner, counted)))
    own = [cast(LAST.make(outer, earlier), FLOAT64), *totals]
    *parts, counts = (stack(make_loop(shard), x) if isinstance(shard, Expr) else x[None] for x in own)
    return [counts.sum(0), *pooled(cast(repeats_of(positions(shards, -2)), FLOAT64), Sums(*parts))]
