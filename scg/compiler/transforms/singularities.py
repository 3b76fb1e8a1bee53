"""Decides what 0 · ∞ is in the chain rule: zero if the zero is structural, and otherwise NaN, which a call refuses.

An infinite derivative starts at a singular point of one operation, such as `sqrt`, `log` or a division at 0.

- Downstream of it, a zero cotangent is structural if the result is unused: an untaken branch, an entry that is not
  indexed, a zero weight. It is not if it only vanishes there, as that of `sqrt(t) ** 2` does. Its value alone cannot
  tell the two apart, so each cotangent that may reach a singular point carries a mask of the elements that are used.
- Upstream of it, a derivative of exactly zero is structural: the argument is then masked, or at an extremum, where any
  derivative that the whole has is zero. Second derivatives still see the infinity, unless the argument stays put.

A derivative that is infinite because an argument already is, as a masked logit's in its temperature, loses to any zero.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np

from scg.compiler.analysis.infinities import may_be_infinite
from scg.ir.expr import BITS, BOOL, CONSTANT, Array, Expr, value_of
from scg.ir.flow import Flow, differentiable
from scg.ir.ops import elementwise as ew
from scg.ir.ops.elementwise import Elementwise, cast, where
from scg.ir.ops.lookup import GATHER
from scg.ir.ops.loops import CARRY
from scg.ir.ops.markers import DETACH, Marker
from scg.ir.ops.noise import NOISE
from scg.ir.ops.reductions import LOGSUMEXP, MATMUL, MAX, MIN, cumsum
from scg.ir.ops.routines import Routine
from scg.ir.ops.running import ACCUMULATE, RECURRENCE
from scg.ir.ops.shapes import BROADCAST, RESHAPE, broadcast, reshape, scalar_of, sum_to, transpose
from scg.ir.ranges import find_ranges, may_be_singular


@dataclass(frozen=True, eq=False)
class Cotangent:
    """A cotangent's value, and the mask of its elements that are used."""

    value: Expr
    used: Expr | None = None  # which elements reach an output by a path that nothing masks; None for all

    @property
    def is_zero(self) -> bool:
        return scalar_of(self.value) == 0

    def map(self, move: Callable[[Expr], Expr]) -> "Cotangent":
        """Apply one rearrangement to both the value and the mask."""
        return Cotangent(move(self.value), None if self.used is None else move(self.used))

    def summed(self, total: Callable[[Expr], Expr]) -> "Cotangent":
        """Apply a sum to the value. An element of the result is used if any of its terms is."""
        return Cotangent(total(self.value), None if self.used is None else total(cast(self.used, self.value.dtype)) > 0)


class ChainRule:
    """Applies the primitives' VJPs, with guards only where an analysis finds that 0 may meet ∞.

    Attributes:
        live: The expressions between the outputs and what they are differentiated in.
        singular: Those whose own derivative may be infinite.
        tracked: Those whose cotangents carry a mask.
        masked: Those that may get a zero cotangent where their derivative is not finite.
        exposed: Those that may get an infinite cotangent where their derivative is zero.
        crossing: Those in which a zero derivative need be no extremum, and so must not absorb an infinity.
    """

    def __init__(self, flow: Flow, outputs: Collection[Expr], live: set[Expr]) -> None:
        self.live = live

        def upstream_of_arguments(users: Collection[Expr], along: Collection[Expr]) -> set[Expr]:
            starts = (arg for e in users for i, arg in flow.edges[e] if differentiable(e, i))
            return flow.upstream(starts, lambda e, i: e in along and differentiable(e, i))

        ignorable = [(e, arg) for e in live for i, arg in flow.edges[e] if e.op.masks(e, i)]
        products = {e for e in live if e.op is MATMUL}
        saturating = list(filter(_may_saturate, live))
        # Masking a matrix product takes a pass over an operand, so one is masked only before a `where`.
        self.masked = flow.upstream((arg for _, arg in ignorable), differentiable) - products
        self.masked |= flow.upstream((arg for e, arg in ignorable if e.op is ew.where), differentiable)
        # Saturation hides an infinity that comes from a constant, an input or a pole. An overflow is left to fail.
        unbounded = may_be_infinite(flow)
        infinite = flow.downstream(unbounded, lambda e, i: e.is_float)
        self.masked |= (upstream_of_arguments(saturating, live - products) - products) & infinite

        self.singular = _singular(flow, live)
        self.steps, self.stepping, self.decided = _hidden_steps(flow, live, unbounded)
        always_used = flow.upstream(outputs, lambda e, i: differentiable(e, i) and not self._may_ignore(e, i))
        self.tracked = (flow.downstream(self.singular | self.stepping, differentiable) & live) - always_used

        # No infinite cotangent passes a square.
        sources = [
            *self.singular,
            *(e for e in live if e.op is ew.chain or (e.op is ew.absorbing_mul and e.args[0] in live)),
        ]
        passing = {e for e in live if not _is_square(e)} - products
        near = upstream_of_arguments(sources, {e for e in passing if _is_arithmetic(e) or e.op.selects}) & products
        self.exposed = upstream_of_arguments(sources, passing | near) - (products - near)
        # A cube root's argument passes through its singular point, so a zero derivative there need be no extremum.
        self.crossing = upstream_of_arguments([e for e in self.singular if e.op is ew.cbrt], live)
        # Nor need it be one in a higher power's derivative, where it would hide the curvature of `sqrt(t ** 4)`.
        factors = flow.upstream((e.args[1] for e in live if e.op is ew.chain), lambda e, i: e.op is ew.multiply)
        self.crossing |= {e for e in factors if e.op is ew.power and (scalar_of(e.args[1]) or 0) > 2}

    def pull_back(self, e: Expr, i: int, g: Cotangent) -> Cotangent:
        """Return the cotangent of argument i, given that of e."""
        return Cotangent(self._value(e, i, g), self._used(e, i, g.used) if e.args[i] in self.tracked else None)

    def _value(self, e: Expr, i: int, g: Cotangent) -> Expr:
        absorbs = e in self.exposed and (e not in self.crossing or self._has_fixed_factor(e, i))
        if e.op is MATMUL and absorbs:
            is_finite = np.isfinite(g.value)
            spoilt = _through_nonzero_entries(e, i, ~is_finite)
            return where(spoilt, np.nan, e.op.vjp(e, i, where(is_finite, g.value, 0.0), e in self.masked))
        # Where a divisor is 0, its own derivative says whether it moves.
        is_singular = (e, i) in self.steps or (e in self.singular and (e.op is not ew.divide or i == 1))
        partial = e.op.partial_derivative(e, i) if isinstance(e.op, Elementwise) and (absorbs or is_singular) else None
        if (e, i) in self.steps and e.op is ew.power and i:  # so that the samples beside the step show it too
            partial = e * np.log(e.args[0])
        if not isinstance(partial, Expr) or partial.dtype == BOOL:
            return e.op.vjp(e, i, g.value, e in self.masked or e.op is ew.chain)
        if not is_singular:
            return sum_to(ew.chain(g.value, partial), e.args[i].shape)
        product = ew.absorbing_mul(partial, g.value) if absorbs else g.value * partial
        if (e.op is ew.power or (e.op is ew.divide and i)) and (e, i) not in self.steps:
            product = where(np.isfinite(e.args[0]), product, ew.absorbing_mul(g.value, partial))
        # A NaN that is used spoils the value itself, so it needs no mask.
        matters = ~np.isnan(e) if g.used is None else g.used & ~np.isnan(e)
        # Elsewhere a zero cotangent wins. It may still have a derivative, which second derivatives need.
        return sum_to(where(matters, product, ew.outcome_mul(g.value, partial)), e.args[i].shape)

    def _used(self, e: Expr, i: int, used: Expr | None) -> Expr | None:
        """Return the mask of argument i's used elements, given that of e's. None stands for all."""
        arg, ignores = e.args[i], self._may_ignore(e, i)
        if used is None and not ignores:
            return None
        used = broadcast(ew.as_expr(True), e.shape) if used is None else used
        if isinstance(e.op, Elementwise):
            used = used & cast(ew.as_expr(e.op.partial_derivative(e, i)), BOOL) if ignores else used
            return used if arg.shape == e.shape else sum_to(cast(used, e.dtype), arg.shape) > 0
        if isinstance(e.op, Marker):
            return used
        if e.op is MATMUL and ignores:
            return _through_nonzero_entries(e, i, used)
        if e.op in (ACCUMULATE, RECURRENCE):  # An element reaches only the results from its own on.
            return cumsum(cast(used, e.dtype), e.attr.axis, not e.attr.reverse) > 0
        only_adds = e.op.linear and e.op is not MATMUL and e not in self.decided
        if only_adds or (e.op in (MAX, MIN) and ignores):  # These pass on no negative share.
            return e.op.vjp(e, i, cast(used, e.dtype), False) > 0
        kept = dict(sorted(e.op.axes(e, i).items()))
        others = [b for b in range(e.ndim) if b not in kept.values()]
        anywhere = transpose(used.any(tuple(others), keepdims=True), [*kept.values(), *others])
        return broadcast(reshape(anywhere, tuple(n if a in kept else 1 for a, n in enumerate(arg.shape))), arg.shape)

    def _has_fixed_factor(self, e: Expr, i: int) -> bool:
        """Return whether e multiplies argument i by something that is not differentiated."""
        return e.op in (ew.multiply, MATMUL) and e.args[1 - i] not in self.live

    def _may_ignore(self, e: Expr, i: int) -> bool:
        """Return whether e may leave some elements of argument i unused."""
        if e.op is CARRY or ((e.op.selects or e in self.decided) and e.args[i] in self.stepping):
            return False
        return e.op.masks(e, i) or (self._has_fixed_factor(e, i) and _may_be_zero(e.args[1 - i]))


def _singular(flow: Flow, live: set[Expr]) -> set[Expr]:
    """Return the operations whose differentiated arguments may lie where the derivative is infinite."""
    candidates = (e for e in live if e.op is not ew.divide or e.args[1] in live)
    return may_be_singular(flow, candidates)


def _hidden_steps(
    flow: Flow, live: set[Expr], unbounded: set[Expr]
) -> tuple[set[tuple[Expr, int]], set[Expr], set[Expr]]:
    """Find where a continuous draw is divided by 0 or multiplied by ∞, and so jumps from −∞ to ∞.

    That is a silent jump if a later operation makes it finite. Returns those operations, each with the number of its
    argument; the expressions that the jump passes through; and the selections that it decides. Such a selection, like a
    maximum, does not mask the jump: it is what makes it finite.
    """
    noisy = _continuously_random(flow) & live
    passing = {e for e in noisy if (_is_arithmetic(e) or e.op.selects or e.op is ew.divide) and e.op is not MATMUL}
    absorbing = (e for e in noisy if e.op in (MAX, MIN, GATHER, ew.where) or _may_saturate(e))
    absorbed = flow.upstream((arg for e in absorbing for arg in e.args), lambda e, i: e in passing) & noisy
    # A draw that is clamped can rest at the very point of the step, as the exponent of `0 ** maximum(x, 0)` does.
    flattened = flow.downstream((e for e in noisy if _may_be_constant_in_part(e)), lambda e, i: e in passing)
    found = [
        (e, i)
        for e in absorbed | {e for e in noisy if e.op is ew.power and e.args[1] in flattened}
        for i, arg in enumerate(e.args if e.op in (ew.multiply, ew.absorbing_mul, ew.divide, ew.power) else ())
        if arg in noisy and arg is not e.args[1 - i] and (e.op, i) != (ew.divide, 1)
        if (e.op, i) in ((ew.divide, 0), (ew.power, 1)) or e.args[1 - i] in unbounded
    ]
    ranges = find_ranges(flow, flow.upstream(e for e, _ in found)) if found else {}

    def may_step(e: Expr, i: int) -> bool:
        own, other = ranges[e.args[i]], ranges[e.args[1 - i]]
        turning_point = 1 if (e.op, i) == (ew.power, 0) else 0
        if e.op is ew.divide or (e.op, i) == (ew.power, 1):
            is_finite = ew.is_clear_of_zero(other) and (e.op is ew.divide or e.args[0] not in unbounded)
        else:
            is_finite = math.isfinite(other.high[0] - other.low[0])
        rests = e.args[i] in flattened and own.contains(turning_point) and e.op is not ew.divide
        return not is_finite and (rests or own.interior.contains(turning_point))

    steps = {(e, i) for e, i in found if may_step(e, i) and not _is_guarded(flow, e)}
    stepping = flow.downstream((e for e, _ in steps), lambda e, i: e in passing)
    copies = flow.downstream(stepping, lambda e, i: e.is_float and e not in live)
    tests = (e for x in copies for _, e in flow.users[x] if not e.is_float and not _tests_finiteness(e))
    decisions = flow.downstream(tests, lambda e, i: e not in live)
    return steps, stepping, {e for e in stepping if e.op in (ew.where, GATHER) and e.args[e.op is GATHER] in decisions}


def _continuously_random(flow: Flow) -> set[Expr]:
    """Return what a continuous draw reaches, pathwise or not, with no decision or rounding between.

    It starts where random bits become floats, as Sobol points are no `noise`. A rejection sampler passes its noise
    on, though it has no derivative in it.
    """

    def passes(e: Expr, i: int) -> bool:
        is_sampler = isinstance(e.op, Routine) and e.op.partials is not None
        return differentiable(e, i) or is_sampler or e.op is DETACH

    return flow.downstream((e for e in flow.order if e.is_float and any(x.dtype == BITS for x in e.args)), passes)


def _is_guarded(flow: Flow, e: Expr) -> bool:
    """Return whether e is a quotient that is only used as in `where(y == 0, 0, x / y)`."""
    tests = (user.args[0] if user.op is ew.where and i == 2 else user for i, user in flow.users[e])
    return e.op is ew.divide and all(
        x.op is ew.equal and x.args[0] is e.args[1] and scalar_of(x.args[1]) == 0 for x in tests
    )


def _tests_finiteness(e: Expr) -> bool:
    return any(math.isinf(scalar_of(arg) or 0) for arg in e.args) or (e.op is ew.not_equal and e.args[0] is e.args[1])


def _may_be_constant_in_part(e: Expr) -> bool:
    return e.op.selects or e.op is ew.where or (ew.is_piecewise(e) and e.op not in (ew.absolute, ew.hypot))


def _through_nonzero_entries(product: Expr, i: int, flags: Array) -> Expr:
    """Return the elements of operand i that reach a flagged element of a matrix product by a nonzero factor."""
    patterns = [x if k == i else cast(x != 0, x.dtype) for k, x in enumerate(product.args)]
    return MATMUL.vjp(product.with_args(patterns), i, cast(flags, product.dtype), False) > 0


def _may_be_zero(e: Expr) -> bool:
    while e.op is BROADCAST or e.op is RESHAPE:
        e = e.args[0]
    return not value_of(e).all() if e.op is CONSTANT else e.op is not NOISE


def _is_square(e: Expr) -> bool:
    return (e.op is ew.multiply and e.args[0] is e.args[1]) or (e.op is ew.power and scalar_of(e.args[1]) == 2)


def _is_arithmetic(e: Expr) -> bool:
    """Return whether e is linear, an absolute value or a copy, so that an infinite argument stays infinite."""
    return (
        e.op in (CARRY, GATHER, ew.CAST, ew.absolute) or isinstance(e.op, Marker) or e.op.is_linear(e, len(e.args) - 1)
    )


def _may_saturate(e: Expr) -> bool:
    """Return whether an operation may take an infinite argument to a finite result."""
    if not isinstance(e.op, Elementwise):
        return e.op is LOGSUMEXP
    if len(e.args) > 1 or _is_arithmetic(e):
        return not (_is_arithmetic(e) or _is_square(e))
    with np.errstate(all="ignore"):
        return bool(np.isfinite(e.op.evaluate(e, np.array([-np.inf, np.inf]))).any())
