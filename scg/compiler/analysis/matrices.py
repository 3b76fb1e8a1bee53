"""Proves from the way a matrix is built that no continuous draw can make it singular.

A failed proof costs variance or a refusal, never bias.
"""

from collections.abc import Callable, Collection, Mapping
from enum import IntEnum

import numpy as np

from scg.compiler.analysis.kernels import Kernels
from scg.compiler.analysis.touching import touches_singularity
from scg.ir.expr import CONSTANT, Expr, topological_order, value_of
from scg.ir.flow import Flow
from scg.ir.interval import NONNEGATIVE, POSITIVE, Interval
from scg.ir.ops import elementwise as ew
from scg.ir.ops.linalg import CHOLESKY, SOLVE
from scg.ir.ops.markers import NAMED, STOCHASTIC
from scg.ir.ops.reductions import MATMUL, SUM
from scg.ir.ops.shapes import ASSEMBLE, BROADCAST, RESHAPE, TRANSPOSE, Rearrangement, broadcast, pad_rank, scalar_of

_DEPTH = 8  # of the operations looked through
_NON_MONOTONIC = (ew.power, ew.sin, ew.cos, ew.cosh)  # smooth functions that turn back, as those with a kink may


class _Definiteness(IntEnum):
    """What is proved about the sign of xᵀ A x, for all x other than zero."""

    UNKNOWN = 0
    NONNEGATIVE = 1
    POSITIVE = 2


def _bare(a: Expr) -> Expr:
    """Return the matrix without its name, its transposition, and changes to its stack axes alone."""
    while a.op is NAMED or (
        a.op in (RESHAPE, BROADCAST, TRANSPOSE)
        and a.args[0].shape[-2:] == a.shape[-2:]
        and (a.op is not TRANSPOSE or min(a.attr[-2:]) == a.ndim - 2)
    ):
        a = a.args[0]
    return a


def _is_scalar(x: Expr) -> bool:
    """Return whether x holds one number for each matrix."""
    return all(size == 1 for size in x.shape[-2:])


def _is_computed(e: Expr) -> bool:
    """Return whether e's value follows from its arguments' by a formula that any values suit."""
    return isinstance(e.op, ew.Elementwise | Rearrangement) or e.op in (ASSEMBLE, NAMED, SUM)


def _constant_part(a: Expr) -> tuple[np.ndarray, Expr] | None:
    """Split a into a constant matrix and what multiplies that element by element, if it has this form."""
    if a.op is ew.where and scalar_of(a.args[2]) == 0:
        pairs = [a.args[:2]]
    else:
        pairs = [a.args, a.args[::-1]] if a.op is ew.multiply else []
    return next(((value_of(c), x) for c, x in pairs if c.op is CONSTANT and c.shape == a.shape[-2:]), None)


class Matrices:
    """Proofs about matrices, from the ranges of a graph's expressions and from what a continuous draw reaches."""

    def __init__(self, flow: Flow, ranges: Mapping[Expr, Interval], continuous: Collection[Expr]) -> None:
        self.ranges, self.continuous, self.kernels = ranges, continuous, Kernels(flow, ranges)

    def is_positive_variance(self, x: Expr) -> bool:
        """Return whether x is a positive number plus a quadratic form or a diagonal element, as in `h @ p @ h + r`."""
        orders = (x.args, x.args[::-1]) if x.op is ew.add else ()
        return any(
            self.ranges[a].within(POSITIVE) and b.size == 1 and self.kernels.is_semidefinite(b) for a, b in orders
        )

    def stays_invertible(self, a: Expr, depth: int = _DEPTH) -> bool:
        """Return whether it is proved that no continuous draw can make the matrix singular."""
        a = _bare(a)
        if a not in self.continuous or a.op is CHOLESKY or self._definiteness(a, depth) is _Definiteness.POSITIVE:
            return True
        if a.shape[-1] == 1 and self.is_positive_variance(a):
            return True
        if a.shape[-1] == 1 or not depth:
            return a.shape[-1] == 1 and self.ranges[a].excludes_zero
        if a.op is MATMUL or a.op is SOLVE:
            return all(x.shape[-2:] == a.shape[-2:] and self.stays_invertible(x, depth - 1) for x in a.args)
        if a.op is ew.multiply:  # scaled rows or columns
            return any(
                x.shape[-2:] == a.shape[-2:]
                and (scale.ndim < 2 or 1 in scale.shape[-2:])
                and (scale not in self.continuous or self.ranges[scale].excludes_zero)
                and self.stays_invertible(x, depth - 1)
                for x, scale in (a.args, a.args[::-1])
            )
        return a.op is ew.add and any(self._is_triangle(*parts) for parts in (a.args, a.args[::-1]))

    def may_touch_singularity(self, a: Expr, keeps_sign: Callable[[Expr], bool]) -> bool:
        """Return whether a matrix may become singular and yet stay positive semidefinite, as x @ x.T may.

        That takes an operation that is not monotonic in a draw, or entries that are written out as sums. Otherwise the
        matrix goes on to become indefinite, and its Cholesky factor is NaN.
        """

        def parts(e: Expr) -> list[Expr]:
            is_opaque = e.op is STOCHASTIC or (e.op is ew.add and any(map(self._is_jitter, e.args)))
            is_safe = e.ndim > 1 and e.shape[-2:] == a.shape[-2:] and self.stays_invertible(e)
            return [] if is_opaque or is_safe else [x for x in e.args if x in self.continuous]

        def turns_back(e: Expr) -> bool:
            signed = [x for x in parts(e) if not keeps_sign(x)]
            if e.op is MATMUL:  # With columns to spare, the singular ones are too few for a path to cross.
                return len(parts(e)) == 2 and e.args[0].shape[-1] < a.shape[-1] + 2
            turns = e.op in _NON_MONOTONIC or ew.is_piecewise(e)
            return len(signed) == 2 if e.op is ew.multiply else bool(signed) and turns

        inside = topological_order([a], parts)
        if any(map(turns_back, inside)):
            return True
        is_written_out = any(e.op is ASSEMBLE for e in inside) and any(e.op in (ew.add, ew.subtract) for e in inside)
        return is_written_out and touches_singularity(a, lambda e: parts(e) if _is_computed(e) else (), self.ranges)

    def _is_jitter(self, a: Expr) -> bool:
        """Return whether a is a diagonal matrix, as in `noise * np.eye(n)`, that no continuous draw takes to 0."""
        a = _bare(a)
        pattern, factor = _constant_part(a) or (None, None)
        is_fixed = (
            pattern is not None and factor not in self.continuous and np.array_equal(pattern, np.eye(a.shape[-1]))
        )
        return bool(is_fixed) or self._diagonal_definiteness(a) is _Definiteness.POSITIVE

    def _is_triangle(self, off_diagonal: Expr, diagonal: Expr) -> bool:
        """Return whether the sum is triangular with a positive diagonal, like `tril(x, -1) + diag(exp(s))`."""
        part = _constant_part(_bare(off_diagonal))
        if part is None or off_diagonal.shape[-2:] != diagonal.shape[-2:]:
            return False
        strict = not np.triu(part[0]).any() or not np.tril(part[0]).any()
        return strict and self._diagonal_definiteness(_bare(diagonal)) is _Definiteness.POSITIVE

    def _sign(self, x: Expr) -> _Definiteness:
        return _Definiteness(self.ranges[x].within(NONNEGATIVE) + self.ranges[x].within(POSITIVE))

    def _diagonal_definiteness(self, a: Expr) -> _Definiteness:
        """Return the definiteness of a multiple of a constant diagonal matrix; UNKNOWN for any other."""
        pattern, factor = (value_of(a), None) if a.op is CONSTANT else _constant_part(a) or (None, None)
        if pattern is None or pattern.ndim != 2 or not np.array_equal(pattern, np.diag(np.diag(pattern))):
            return _Definiteness.UNKNOWN
        form = _Definiteness.POSITIVE if np.all(np.diag(pattern) > 0) else _Definiteness.UNKNOWN
        return form if factor is None else min(form, self._sign(factor))

    def _definiteness(self, a: Expr, depth: int) -> _Definiteness:
        """Prove what can be proved of a's definiteness, looking through at most `depth` operations."""
        a = _bare(a)

        def of(x: Expr) -> _Definiteness:
            return self._definiteness(x, depth - 1) if depth and x.shape[-2:] == a.shape[-2:] else _Definiteness.UNKNOWN

        if diagonal := self._diagonal_definiteness(a):
            return diagonal
        if a.op is CONSTANT:
            value = value_of(a).astype(float)
            definite = value.size and np.isfinite(value).all() and np.linalg.eigvalsh(value + value.mT).min() > 0
            return _Definiteness.POSITIVE if definite else _Definiteness.UNKNOWN
        if a.op is ew.add:
            best, other = sorted(zip(map(of, a.args), a.args), key=lambda pair: -pair[0])
            if best[0] and (other[0] or self.kernels.is_semidefinite(broadcast(other[1], a.shape))):
                return best[0]
        if a.op is ew.multiply or a.op is ew.divide:
            for x, y in (a.args, a.args[::-1])[: 2 if a.op is ew.multiply else 1]:
                if _is_scalar(y):
                    return min(of(x), self._sign(y))
                if a.op is ew.multiply and x.ndim > 1 and x.shape[-1] == 1 and x.mT is pad_rank(y, x.ndim):  # outer
                    return _Definiteness.NONNEGATIVE
        if a.op is MATMUL:
            left, right = a.args
            if left.mT is right:
                return _Definiteness.POSITIVE if _bare(left).op is CHOLESKY else _Definiteness.NONNEGATIVE
            if left.op is MATMUL and left.args[0].mT is right and depth:  # x @ s @ x.T
                return min(self._definiteness(left.args[1], depth - 1), _Definiteness.NONNEGATIVE)
        return _Definiteness.UNKNOWN
