"""Primitives that refer to the axis of samples, which a graph never mentions and batching adds."""

from collections.abc import Sequence
from typing import Any

from scg.ir.expr import Expr, Primitive, Type
from scg.ir.ops.lookup import gather, positions
from scg.ir.ops.reductions import SUM
from scg.ir.ops.shapes import broadcast, pad_batched, reshape
from scg.ir.smoothness import (
    SMOOTH,
)


class PerSample(Primitive):
    """An operation whose result differs between samples, even if its arguments do not."""

    ignores_leading_axes = True
    folds = False

    def for_samples(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool], first: Expr, count: int) -> Expr:
        """Return the batched operation for `count` samples, of which the first has the number `first`."""
        raise NotImplementedError(self.name)


class _Row(PerSample):
    """Each sample's own row of an array."""

    smoothness = SMOOTH

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        return args[0].shape[1:], args[0].dtype

    def for_samples(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool], first: Expr, count: int) -> Expr:
        return gather(args[0], pad_batched(first + positions(count, -1), e.ndim), 0)


class _LeaveOneOutSum(PerSample):
    """For each sample, the sum over the other samples of its tile."""

    smoothness = SMOOTH

    def for_samples(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool], first: Expr, count: int) -> Expr:
        (x,) = args
        return SUM.over(x, [0]) - x if batched[0] else broadcast(x * (count - 1), (count, *e.shape))


ROW, LEAVE_ONE_OUT_SUM = _Row("row"), _LeaveOneOutSum("leave_one_out_sum", "others")


def sum_samples(x: Expr) -> Expr:
    """Sum a batched expression over its leading axis of samples."""
    return reshape(SUM.over(x, [0]), x.shape[1:])
