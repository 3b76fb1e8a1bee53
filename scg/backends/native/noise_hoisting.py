"""Hoists random number generation out of long loops."""

from collections.abc import Sequence

from scg.ir.expr import BITS, Expr, constant, rewrite, topological_order
from scg.ir.ops import elementwise as ew
from scg.ir.ops.elementwise import cast
from scg.ir.ops.lookup import positions
from scg.ir.ops.loops import AT_STEP, LOOP, runs_in_full
from scg.ir.ops.noise import NOISE, variates
from scg.ir.ops.shapes import reshape, scalar_of

_MOST_NUMBERS = 4  # of a draw in one step
_LONG_LOOP, _MOST_STEPS = 256, 2**20  # steps
_MOST_TABLES = 8  # as each has a copy of the generator's code


def hoist_noise(results: Sequence[Expr]) -> Sequence[Expr]:
    """Generate a long loop's few random numbers for all steps at once, before the loop.

    The generator then vectorises over the steps, and each step only looks its numbers up. They are the same numbers.
    """
    order, tables = topological_order(results), {}
    steps = {e.attr: e.args[0] for e in order if e.op is LOOP and runs_in_full(e)}
    for e in (e for e in order if e.op is NOISE and len(e.loops) == 1 and scalar_of(e.args[1]) == 0):
        (loop_id,), (kind, stream, shape, dtype) = e.loops, e.attr
        if loop_id not in steps or not (0 < e.size <= _MOST_NUMBERS and _LONG_LOOP <= loop_id.length <= _MOST_STEPS):
            continue
        parts = topological_order(e.args[:1], lambda x: x.args if x.loops else ())
        if all(x is steps[loop_id] or not x.loops or isinstance(x.op, ew.Elementwise) for x in parts):
            (keys,) = rewrite(e.args[:1], replaced={steps[loop_id]: positions(loop_id.length, -1)})
            numbers = variates(kind, dtype, cast(positions(e.size, -2), BITS), constant(stream, BITS), keys)[0]
            tables[e] = reshape(AT_STEP.make(numbers.T, steps[loop_id]), shape)
    return rewrite(results, replaced=tables) if tables and len(tables) <= _MOST_TABLES else results
