"""Bounds how far the draws of one call can move an expression, by interval arithmetic."""

from collections.abc import Sequence

import numpy as np

from scg.backends.base import Arguments
from scg.ir.expr import ARGUMENT, BITS, Expr, argument, rewrite
from scg.ir.flow import Flow
from scg.ir.interval import Interval
from scg.ir.ops.elementwise import maximum, minimum
from scg.ir.ops.noise import NOISE
from scg.ir.ranges import find_ranges

_LARGEST_NORMAL = 9.0  # The smallest uniform, 2⁻⁵³, gives 8.6.


def ranges_at(values: Sequence[Expr], arguments: Arguments) -> list[tuple[float, float]]:
    """Return a lower and an upper bound on all elements of each expression, at these parameters and inputs."""

    def narrowed(e: Expr, args: list[Expr]) -> Expr:
        """Bound an argument by its present values, and noise by the largest draw."""
        if e.op is ARGUMENT and e.dtype != BITS:
            return argument(e.context, e.attr.name, e.shape, e.dtype, Interval.of(np.asarray(arguments[e.attr.name])))
        if e.op is NOISE:
            return minimum(maximum(e, -_LARGEST_NORMAL), _LARGEST_NORMAL)
        return e.with_args(args)

    values = rewrite(values, narrowed)
    ranges = find_ranges(Flow(values))
    return [(ranges[e].low[0], ranges[e].high[0]) for e in values]
