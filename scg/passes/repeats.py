"""Repeats a call within one program, and sums what its error bars need."""

from collections.abc import Sequence

from scg.ir.elementwise import cast
from scg.ir.expr import BITS, FLOAT64, INT, Array, Expr, argument, ordered, rewrite
from scg.ir.loops import LOOP, TOTAL, Label, make_loop, stack, step_number
from scg.ir.noise import CALL
from scg.ir.shapes import concatenate, reshape

ORIGIN, REPEATS = ("origin",), ("repeats",)  # the names of arguments
MOST_REPEATS = 4096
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
    """Over REPEATS calls from CALL on: how many need a closer look, and each power of (cost, gradients) − ORIGIN."""
    owner, width = status.owner, 1 + sum(e.size for e in gradients)
    shards = _shards(ordered([status, *gradients]), width)
    shard = step_number(Label(shards, parallel=True), owner) if shards > 1 else 0
    step, call = step_number(Label(MOST_REPEATS // shards), owner), argument(owner, CALL, (), BITS)
    loop = make_loop(step, count=(argument(owner, REPEATS, (), INT) + (shards - 1) - shard) // shards)
    status, *gradients = rewrite([status, *gradients], replaced={call: call + cast(step * shards + shard, BITS)})

    def total(e: Expr) -> Expr:
        own = TOTAL.make(loop, e)
        return stack(make_loop(shard), own).sum(0) if isinstance(shard, Expr) else own

    origin, start, columns = argument(owner, ORIGIN, (width,), FLOAT64), 0, []
    for e in (status[0], *gradients):
        deviation = cast(e, FLOAT64) - reshape(origin[start : (start := start + e.size)], e.shape)
        columns.append([reshape(total(x), (e.size,)) for x in powers(deviation)])
    sums = concatenate([piece for power in zip(*columns) for piece in power], 0)
    return [total(cast((status[1] != 0) | (status[2] != 0), FLOAT64)), reshape(sums, (4, width))]
