"""The status vector, which is the first result of each call's program.

One number stands for all checks, so that they cost next to nothing. If it is set, a rerun finds the node at fault.
"""

from collections.abc import Sequence

from scg.compiler.analysis.terms import total
from scg.ir.expr import Expr, constant
from scg.ir.ops.elementwise import cast
from scg.ir.ops.shapes import concatenate, reshape

COST = 0  # the mean over the samples
ERROR = 1  # not zero if a requirement failed or a result is not finite
ZERO_PROBABILITIES = 2  # how many probabilities were exactly 0, per sample
CUT_SHORT = slice(3, None)  # for each loop with `until`, the share of the samples that took all its steps


def status_size(stopping_loops: int) -> int:
    return CUT_SHORT.start + stopping_loops


def status(
    cost: Expr,
    failed: Expr,
    zero_probabilities: Expr | None = None,
    cut_short: Sequence[Expr] = (),
    finite: Sequence[Expr] = (),
) -> Expr:
    """Return the vector. Like the cost, the results in `finite` set the error flag if they are not finite."""
    dtype = cost.dtype
    # Zero times a number is zero, and NaN otherwise.
    error = total([cast(failed, dtype), *(x * 0.0 for x in (cost, *finite))], dtype)
    entries = (cost, error, constant(0, dtype) if zero_probabilities is None else zero_probabilities, *cut_short)
    return concatenate([reshape(cast(entry, dtype), (1,)) for entry in entries], 0)
