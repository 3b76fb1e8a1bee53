"""VIMCO (Mnih and Rezende 2016): a baseline for each of the K draws under a `logsumexp`.

It is the same term, with that draw's log-weight replaced by the mean of the others'.
"""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from scg.compiler.analysis.influence import DownstreamTerms, Influence, aligned
from scg.compiler.estimation.counterfactuals import Counterfactuals, entry
from scg.graph.declarations import Stochastic
from scg.ir.expr import Array, Expr
from scg.ir.ops.elementwise import where
from scg.ir.ops.host import BLACKBOX
from scg.ir.ops.lookup import positions
from scg.ir.ops.loops import LAST, LOOP, STACK, stack
from scg.ir.ops.markers import STOCHASTIC
from scg.ir.ops.reductions import LOGSUMEXP, count
from scg.ir.ops.shapes import move_axis, reshape


def dominating_logsumexp(term: Expr, is_random: Callable[[Expr], object]) -> tuple[Expr, Expr] | None:
    """Return the `logsumexp` through which all of a term's randomness passes, and its log-weights at all steps."""
    loops: list[Expr] = []
    for _ in range(16):
        if term.op is LOGSUMEXP and len(term.attr) == 1:
            return term, reduce(lambda x, loop: stack(loop, x), reversed(loops), term.args[0])
        loops += term.args[:1] if term.op is STACK else ()
        inputs = {arg for arg in term.args[term.op is STACK :] if is_random(arg)}
        if len(inputs) != 1 or term.op in (STOCHASTIC, BLACKBOX, LAST):
            break
        (term,) = inputs
    return None


def _leaving_each_out(x: Array, axis: int) -> Expr:
    """Return, for each entry, the `logsumexp` with that entry replaced by the mean of the others.

    The largest entry is handled apart, as taking it off the sum would cancel everything.
    """
    size, finite = x.shape[axis], where(np.isfinite(x), x, 0.0)
    is_largest = positions(size, axis) == np.argmax(x, axis, keepdims=True)
    peak = x.max(axis, keepdims=True)
    peak = where(np.isfinite(peak), peak, 0.0)  # all weights may be 0
    weights = np.exp(x - peak)
    rest = peak + np.log(weights.sum(axis, keepdims=True) - weights)
    rest = where(is_largest, LOGSUMEXP.over(where(is_largest, -np.inf, x), [axis]), rest)
    return np.logaddexp(rest, (finite.sum(axis, keepdims=True) - finite) / (size - 1))


class ImportanceBounds:
    """The cost terms that are functions of one `logsumexp`, as an importance-weighted bound is."""

    def __init__(self, influence: Influence, is_random: Callable[[Expr], object]) -> None:
        self.influence, self.is_random = influence, is_random
        found = {k: dominating_logsumexp(term, is_random) for k, term in enumerate(influence.terms)}
        self.bounds = [(k, *pair) for k, pair in found.items() if pair is not None]
        self.weights = Influence([weights for _, _, weights in self.bounds])

    def advantages(self, node: Stochastic, reach: DownstreamTerms) -> tuple[DownstreamTerms, list[Expr]]:
        """Return the node's other downstream terms, and its bounds, each less the baseline of each draw."""
        if node.expr not in self.weights.reach:
            return reach, []
        term_links, advantages = self.influence.plate_axes(node, node.expr), []
        for number, links in self.weights.plate_axes(node, node.expr).items():
            k, bound, weights = self.bounds[number]
            term = self.influence.terms[k]
            draws = [a for a, b in links.items() if b == bound.attr[0] % weights.ndim]
            if not draws:
                continue
            baselines = self._without_each(term, bound)
            axes = {draws[0]: 0} | {a: b + 1 for a, b in term_links[k].items()}
            advantages.append(aligned(term - baselines, axes, node.stacked_ndim))
            reach = {region: bits & ~(1 << k) for region, bits in reach.items() if bits & ~(1 << k)}
        return reach, advantages

    def _without_each(self, term: Expr, bound: Expr) -> Expr:
        """Return the term with each draw left out in turn, on a leading axis."""
        (axis,) = bound.attr
        others = reshape(move_axis(_leaving_each_out(bound.args[0], axis), axis, 0), (count(bound), *bound.shape))
        counterfactuals = Counterfactuals(
            [term], bound, lambda e: e is bound or not (e.loops or e.op is LOOP or self.is_random(e))
        )
        return counterfactuals.each(len(others), partial(entry, others))[0]
