"""Repeats a call within one program, and sums what its error bars need."""

from collections.abc import Sequence

import numpy as np

from scg.ir.elementwise import cast, where
from scg.ir.expr import BITS, FLOAT64, INT, Array, Expr, argument, ordered, rewrite
from scg.ir.lookup import positions
from scg.ir.loops import LOOP, TOTAL, Label, make_loop, stack, step_number
from scg.ir.noise import CALL
from scg.ir.reductions import SUM
from scg.ir.shapes import concatenate, reshape

ORIGIN, REPEATS = ("origin",), ("repeats",)  # the names of arguments
MOST_REPEATS, _BLOCK = 4096, 4
_SHARDS, _MOST_SUMS, _LIGHT = 16, 2**18, 64


def powers(deviation: Array) -> list[Array]:
    square = deviation * deviation
    return [deviation, square, square * deviation, square * square]


def _shards(operations: Sequence[Expr], width: int) -> int:
    """Threads can share out the repeats, each with sums of its own, or the work within a repeat."""
    if any(e.op is LOOP and e.attr.parallel for e in operations):
        return 1
    fitting = 1 << max(_MOST_SUMS // width, 1).bit_length() - 1
    is_light = sum(e.size for e in operations) < _LIGHT * width
    return _SHARDS if fitting >= _SHARDS else fitting if is_light else 1


def power_sums(status: Expr, gradients: Sequence[Expr]) -> list[Expr]:
    """Over REPEATS calls from CALL on: how many need a closer look, and each power of (cost, gradients) − ORIGIN.

    The sums take several times the memory of a gradient. So repeats are gathered in blocks, each summed in one pass.
    """
    owner, width = status.owner, 1 + sum(e.size for e in gradients)
    shards = _shards(ordered([status, *gradients]), width)
    shard = step_number(Label(shards, parallel=True), owner) if shards > 1 else 0
    block, row = (step_number(Label(length), owner) for length in (MOST_REPEATS // shards // _BLOCK, _BLOCK))
    repeats = (argument(owner, REPEATS, (), INT) + (shards - 1) - shard) // shards
    blocks = make_loop(block, count=(repeats + (_BLOCK - 1)) // _BLOCK)
    rows = make_loop(row, count=(filled := np.minimum(repeats - block * _BLOCK, _BLOCK)))
    call, number = argument(owner, CALL, (), BITS), (block * _BLOCK + row) * shards + shard
    status, *gradients = rewrite([status, *gradients], replaced={call: call + cast(number, BITS)})

    def total(e: Expr) -> Expr:
        own = TOTAL.make(blocks, e)
        return stack(make_loop(shard), own).sum(0) if isinstance(shard, Expr) else own

    origin, start, columns = argument(owner, ORIGIN, (width,), FLOAT64), 0, []
    for e in (status[0], *gradients):
        centre = reshape(origin[start : (start := start + e.size)], e.shape)
        deviations = cast(stack(rows, e, zero_filled=False), FLOAT64) - centre
        deviations = where(positions(_BLOCK, -deviations.ndim) < filled, deviations, 0.0)
        columns.append([reshape(total(SUM.over(x, [0])), (e.size,)) for x in powers(deviations)])
    sums = concatenate([piece for power in zip(*columns) for piece in power], 0)
    doubtful = TOTAL.make(rows, cast((status[1] != 0) | (status[2] != 0), FLOAT64))
    return [total(doubtful), reshape(sums, (4, width))]
