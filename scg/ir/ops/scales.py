"""Markers that tell the analyses about scales and concentrations that may be 0."""

from collections.abc import Sequence
from typing import Any

from scg.ir.expr import Array, Expr
from scg.ir.interval import POSITIVE, Interval
from scg.ir.ops.elementwise import as_expr
from scg.ir.ops.markers import Marker


class _Presumed(Marker):
    """A scale that proofs may assume positive, as a density that uses it is not finite where it is 0."""

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        return ranges[0].meet(POSITIVE)


class _Atom(Marker):
    """A draw that becomes a point mass, perhaps at an end of its range, if one of the other arguments is 0."""

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        if all(scale.excludes_zero for scale in ranges[1:]):
            return ranges[0]
        return Interval.closed(ranges[0].low[0], ranges[0].high[0])


PRESUMED, ATOM = _Presumed("presumed", "positive"), _Atom("atom")
WATCHED = Marker("watched")  # keeps its second argument visible to the check for zero-probability outcomes


def presumed_positive(x: Array) -> Any:
    """Let the interval analysis assume that x is positive."""
    return PRESUMED.make(x) if isinstance(x, Expr) else x


def with_atoms(x: Array, scales: Sequence[Array]) -> Any:
    """Mark a draw as one that is constant where one of the scales is 0."""
    return ATOM.make(x, *map(as_expr, scales)) if scales and isinstance(x, Expr) else x
