"""Finds the probabilities that move with Θ. Where one is exactly 0, the gradient would miss its derivative.

No draw shows such an outcome, and in log space the derivative is 0 · ∞. So each call counts these zeros. If it finds
any, it differentiates them, and is refused if one moves.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from scg.graph.declarations import Scope, Stochastic, stack_steps
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import Array, Expr, topological_order
from scg.ir.ops import elementwise as ew
from scg.ir.ops.lookup import GATHER
from scg.ir.ops.loops import AT_STEP, CARRY
from scg.ir.ops.markers import CHECKED, NAMED, STOCHASTIC
from scg.ir.ops.reductions import LOGSUMEXP
from scg.ir.ops.shapes import Rearrangement, scalar_of

_ABSORBING = (ew.exp, ew.sigmoid, ew.softplus, ew.logaddexp, LOGSUMEXP)  # these take −∞ to something finite
_EXACT = 1e14  # a gain that lifts any slope above the tolerance for rounding


class ZeroProbability(NamedTuple):
    """A probability that each call must watch."""

    is_zero: Expr  # where the probability is 0, stacked over the steps
    scaled: Expr  # a multiple of the probability at those places, and a constant 0 elsewhere
    culprit: Expr
    reason: str = (  # why the gradient would be biased if it moves, and the remedy
        "an outcome has probability exactly 0, yet that probability changes with {param}: no sample can show what the "
        "outcome costs. Start inside the domain, or make the logits themselves the parameters"
    )


def exceeds_rounding(gradient: Array, count: Array) -> Array:
    """Return whether `count` zero probabilities have a true derivative, larger than rounding would explain."""
    return ~np.all(np.abs(gradient) <= 100 * np.finfo(gradient.dtype).eps * count)


def find_zero_probabilities(
    graph: FrozenGraph, blind: Sequence[Stochastic], needed: set[Expr], varying: set[Expr]
) -> list[ZeroProbability]:
    """Find them in entropies, in logarithms, and in the `blind` nodes, whose estimators see only what is drawn."""
    found: list[tuple[Array, Array, Scope, Expr]] = [
        (p, True, node.scope, node.expr)
        for node in blind
        for p in node.distribution.vanishing_probabilities()
        if _moves(p, varying)
    ]
    for e in graph.flow.order:  # entropies and divergences
        if e.op is ew.outcome_mul and e in needed and _moves(e.args[0], varying):
            found.append((e.args[0], ~np.isfinite(e.args[1]), graph.scope_of(e), e))
    for e in _absorbed_logs(graph, needed):
        if _moves(e.args[0], varying):
            p = e.args[0] if e.op is ew.log else 1 + e.args[0]
            found.append((p, _is_used(e, graph), graph.scope_of(e), e))

    zeros: dict[Expr, ZeroProbability] = {}
    for p, matters, scope, culprit in found:
        factors = [x for x in _factors(p) if x in varying or x is p]
        if all(x.op in (ew.exp, ew.sigmoid, ew.softplus) for x in factors):
            continue  # these are 0 only where their slope is
        if p.op is ew.subtract and scalar_of(p.args[0]) == 1 and [x.op for x in _factors(p.args[1])] == [ew.sigmoid]:
            continue  # and so is the complement of a sigmoid, such as a beta draw
        # Only a difference, such as 1 − p, rounds to 0 while it still has a slope of the size of the rounding.
        gain = 1.0 if _may_round_to_zero(factors) else _EXACT
        is_zero = (p == 0) & matters
        zeros.setdefault(
            is_zero,
            ZeroProbability(stack_steps(is_zero, scope), stack_steps(ew.where(is_zero, gain * p, 0.0), scope), culprit),
        )
    return list(zeros.values())


def rounding_logs(graph: FrozenGraph, needed: set[Expr]) -> set[Expr]:
    """Return the watched logarithms whose argument may round to 0, as 1 − p does, and keep a derivative of that size.

    The chain rule would refuse them. Their derivative is taken as 0, and `exceeds_rounding` catches a true one.
    """
    return {e for e in _absorbed_logs(graph, needed) if e.op is ew.log1p or _may_round_to_zero(_factors(e.args[0]))}


def _may_round_to_zero(factors: Sequence[Expr]) -> bool:
    return any(x.op in (ew.add, ew.subtract) for x in factors)


def unseen_outcomes(node: Stochastic, probabilities: Expr, costs: Expr) -> ZeroProbability:
    """Watch a sum over outcomes. It has the derivative of an impossible one, unless that one's cost is not finite."""
    is_zero = (probabilities == 0) & ~np.isfinite(costs)
    return ZeroProbability(is_zero, ew.where(is_zero, _EXACT * probabilities, 0.0), node.expr)


def _moves(p: Array, varying: set[Expr]) -> bool:
    """Return whether the gradient passes p, which may itself be new to the graph, as 1 − probs is."""
    return isinstance(p, Expr) and (p in varying or (p.op is ew.subtract and not varying.isdisjoint(p.args)))


def _factors(p: Expr) -> list[Expr]:
    """Return the expressions of which one must be 0 if p is."""

    def inner(e: Expr) -> Sequence[Expr]:
        if e.op is ew.multiply or isinstance(e.op, Rearrangement):
            return e.args
        return e.args[:1] if e.op in (NAMED, STOCHASTIC, CHECKED, GATHER, AT_STEP, ew.CAST, ew.divide) else ()

    return [e for e in topological_order([p], inner) if not inner(e)]


def _absorbed_logs(graph: FrozenGraph, needed: set[Expr]) -> Iterator[Expr]:
    """Return the logarithms whose −∞ would give a finite value: logits, and the terms of a `logsumexp`."""
    flow = graph.flow
    starts = (arg for e in flow.order if e.op in _ABSORBING and e in needed for arg in e.args)

    def passes(e: Expr, i: int) -> bool:
        return e.op in (CARRY, CHECKED) or (e.op is not STOCHASTIC and e.op.is_linear(e, i))

    reached = flow.upstream(starts, passes)
    return (e for e in flow.order if e in reached and e.op in (ew.log, ew.log1p))


def _is_used(log: Expr, graph: FrozenGraph) -> Array:
    """Return a condition that is false where the logarithm's only user masks it."""
    (i, user), *others = graph.flow.users[log]
    if others or user.loops != log.loops or not i:
        return True
    if user.op is ew.where:
        return user.args[0] if i == 1 else ~user.args[0]
    return user.args[0] != 0 if user.op is ew.absorbing_mul else True
