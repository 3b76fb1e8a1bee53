"""Exact sums over a finite support.

The compiler first sums the node out of each cost term in which its elements are conditionally independent. This is for
the terms that remain: one element at a time takes each outcome, with the others as sampled.
"""

import numpy as np

from scg.distributions.base import Distribution, family
from scg.distributions.discrete import Bernoulli, Categorical, OneHotCategorical
from scg.estimators.base import Estimator
from scg.estimators.site import SampleSite
from scg.ir.expr import Array, Expr, constant
from scg.ir.ops.elementwise import as_expr, cast
from scg.ir.ops.shapes import broadcast, pad_batched

TABULATED = (Bernoulli, Categorical, OneHotCategorical)  # their probabilities do not pass through a logarithm


def _whole_numbers(distribution: Distribution) -> range | None:
    """Return a scalar distribution's outcomes, if its bounds are finite and plain numbers."""
    low, high = distribution.bounds()
    if not distribution.discrete or distribution.event_shape or isinstance(low, Expr) or isinstance(high, Expr):
        return None
    finite = np.size(low) and np.size(high) and np.isfinite(low).all() and np.isfinite(high).all()
    return range(int(np.min(low)), int(np.max(high)) + 1) if finite else None


def outcome_count(distribution: Distribution) -> int | None:
    """Return the number of outcomes, or None unless the support is finite and known when the graph is declared."""
    if isinstance(distribution, OneHotCategorical):
        return distribution.classes
    numbers = _whole_numbers(distribution)
    return len(numbers) if numbers else None


def outcomes(distribution: Array, value: Expr) -> tuple[Expr, Expr]:
    """Return the outcomes, which broadcast against the node, and their probabilities. Both have a leading axis."""
    kind, elements = family(distribution), value.shape[: value.ndim - len(distribution.event_shape)]
    table = np.eye(distribution.classes) if distribution.event_shape else np.array(_whole_numbers(distribution))
    values = pad_batched(constant(table, value.dtype), value.ndim)
    if kind is Bernoulli:
        probabilities: Array = np.stack([distribution.odds.q, distribution.odds.p])
    elif kind in TABULATED:
        probabilities = np.moveaxis(distribution.probs, -1, 0)
    else:
        probabilities = np.exp(distribution.log_prob_of_any_shape(cast(values, value.context.dtype)))
    probabilities = pad_batched(cast(as_expr(probabilities), value.context.dtype), len(elements))
    return values, broadcast(probabilities, (len(table), *elements))


def local_expectation(node: SampleSite) -> Array:
    """Return Σ probability × the cost with one element at each outcome (Titsias and Lázaro-Gredilla 2015).

    An outcome's importance is the derivative of its probability in its own logit.
    """
    distribution = node.distribution
    if family(distribution) is Bernoulli:  # the outcome that was drawn needs no second evaluation
        odds, drawn = distribution.odds, node.value
        changes = node.change(1 - drawn, importance=odds.p * odds.q)
        return node.expectation(np.where(drawn > 0, odds.q, odds.p), changes)
    values, probabilities = outcomes(distribution, node.value)
    return node.expectation(probabilities, node.change(values, importance=probabilities * (1 - probabilities)))


class Enumerate(Estimator):
    """Sums over a node's outcomes (Rao-Blackwellisation). It is `estimator="enumerate"`."""

    name, order, notation = "enumerate", 2, "expectation"
    marginalises, uses_baseline = True, False

    def sees_impossible_outcomes(self, distribution: Distribution) -> bool:
        return family(distribution) in TABULATED

    def refusal(self, distribution: Distribution) -> str | None:
        return None if outcome_count(distribution) else f"{distribution} has no fixed, finite list of outcomes"

    def loss(self, node: SampleSite) -> Array:
        node.check_work(outcome_count(node.distribution) or 0)
        return local_expectation(node)
