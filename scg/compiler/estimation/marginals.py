"""Sums discrete nodes out of the cost terms (Rao-Blackwellisation), last node first. That is variable elimination.

A node can be summed out of a term if each element of the term depends on one element of the node, and no other
detached draw lies between them. Then K evaluations serve all N elements.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

from scg import limits
from scg.compiler.analysis.influence import Influence, on_term_axes
from scg.compiler.analysis.terms import Term
from scg.compiler.estimation.chains import Chain, Weighted
from scg.compiler.estimation.counterfactuals import OTHER_NOISE, Counterfactuals, check_limit, entry, work
from scg.compiler.estimation.plan import Choice, Marginals, Plan
from scg.estimators import Enumerate, Score
from scg.estimators.enumeration import outcome_count, outcomes
from scg.graph.declarations import Stochastic, stack_steps
from scg.ir.expr import BOOL, Expr, derived_from
from scg.ir.flow import Flow
from scg.ir.ops.elementwise import outcome_mul, where
from scg.ir.ops.lookup import positions
from scg.ir.ops.markers import STOCHASTIC
from scg.ir.ops.shapes import full, move_axis

# What the default lets enumeration add, as multiples of one sample's work: if other noise is left, so that the sums
# remove only a part of the variance; if they make the terms exact; and in any case.
_WITH_OTHER_NOISE, _EXACT, _NEGLIGIBLE = 8, 32, 0.25
_TOO_COSTLY = "enumerating it would cost too much"
_CALL_OVERHEAD = 10_000  # as elements
_MOST_COUNTED = 40  # companions. So many have more joint outcomes than any budget.
_MOST_GROWTH = 64  # of a term under nested sums that were asked for; beyond it, the others stay sampled


def marginalise(plan: Plan) -> Plan:
    """Sum out the nodes whose estimator asks for it, and those others for which it is cheap."""
    if not any(map(_is_candidate, plan.detached)):
        return plan
    elimination = _Elimination(plan)
    terms, marginals = elimination.run()
    plan = replace(plan, choices=elimination.choices)
    return replace(plan, rewritten_terms=terms, marginals=marginals) if marginals.sums else plan


def _is_candidate(node: Stochastic) -> bool:
    """A baseline of the user's own says that they mean the node to use the score function."""
    wanted = node.baseline.is_default if node.estimator is None else node.estimator.marginalises
    return wanted and 0 not in node.stacked_shape and outcome_count(node.distribution) is not None


class _Elimination:
    """Bucket elimination: each term waits in the bucket of the last candidate that it depends on."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.choices, self.samples = plan, dict(plan.choices), plan.request.samples
        self.ancestry, self.detached = plan.ancestry, plan.detached
        # A sum would not show whether each outcome's loop had room enough.
        self._ending_open_loops = functools.reduce(operator.or_, map(self.ancestry, plan.facts.checks.overruns), 0)
        self.sums: list[tuple[Stochastic, Weighted]] = []
        self.summed_out: list[Stochastic] = []
        self.chains: list[Stochastic] = []
        self.work = 0

        flow = Flow([term.value for term in plan.terms])
        per_sample = flow.per_sample()
        shared = (e for e in flow.order if e.args and e not in per_sample)
        self.plain_work = work(per_sample) + work(shared) / self.samples
        self._patience = 50 * len(flow.order) + 10_000  # visits; keeps the default's compile time linear
        self._candidates = sum(self.ancestry.bits[node.name] for node in self.detached if _is_candidate(node))
        self._buckets: dict[int, list[Term]] = {}

    def run(self) -> tuple[list[Term], Marginals]:
        # Each outcome that is summed over must give valid indices, as a draw must. These are NaN if not.
        guards = {Term(e, full(e.shape, 1, e.dtype)): None for e in self.plan.facts.checks.indices}
        self._file([*self.plan.terms, *guards], self._candidates)
        for node in reversed(self.detached):
            bit = self.ancestry.bits[node.name]
            if bit in self._buckets:
                with derived_from(node.expr):
                    self._file(self._eliminate(node, self._buckets.pop(bit)), self._candidates & (bit - 1))
        terms = [term for term in self._buckets.get(0, []) if term not in guards]
        return terms, Marginals(self.sums, self.summed_out, self.chains, self.work)

    def _file(self, terms: Sequence[Term], remaining: int) -> None:
        """Put each term in the bucket of the last of the `remaining` candidates that it depends on."""
        if self._patience < 0:
            remaining &= self._asked_for
        for term in terms:
            self._buckets.setdefault(_highest_bit(self.ancestry(term.value) & remaining), []).append(term)

    @cached_property
    def _asked_for(self) -> int:
        return sum(self.ancestry.bits[node.name] for node in self.detached if node.estimator is not None)

    def _eliminate(self, node: Stochastic, terms: list[Term]) -> list[Term]:
        """Return a bucket's terms, with the node summed out of those for which that is possible and worthwhile."""
        counterfactuals = self.ancestry.counterfactuals([term.value for term in terms], node)
        self._patience -= len(counterfactuals.flow.order)
        reached = [term for term in terms if term.value in counterfactuals.affected]
        if not reached:
            return terms
        count = outcome_count(node.distribution) or 0
        chain = Chain.found(node, counterfactuals)
        added = count * counterfactuals.work + (count * chain.work if chain else 0)
        # With nothing else random in them, the sums run once for all samples.
        alone = all(self.ancestry(term.value) == self.ancestry.bits[node.name] for term in reached)
        share = added / self.samples if alone else added
        if self._ending_open_loops & self.ancestry.bits[node.name]:
            obstacle: str | None = "it reaches a loop with no length"
        elif node.estimator is None:
            obstacle = (
                self._obstacle(node, counterfactuals, reached, share)
                if added <= limits.COUNTERFACTUAL_MEMORY / 8
                else _TOO_COSTLY
            )
        else:
            check_limit(node, count, added // count, limits.COUNTERFACTUAL_MEMORY)
            nested = counterfactuals.work > _MOST_GROWTH * self.plain_work + _CALL_OVERHEAD
            obstacle = "too many nodes are summed out together" if nested else None
        sums = {} if obstacle else self._exact_sums(node, counterfactuals, reached, chain)
        if node.estimator is None and not obstacle and len(sums) < len(reached):
            sums, obstacle = {}, "its elements are coupled, or " * bool(node.axes) + "it leads to a scored node"
        self._record(node, obstacle, len(sums), len(reached), chain is not None)
        if not sums:
            return terms
        self.work += math.ceil(share)
        self.chains += [node] if chain is not None else []
        self.summed_out += [node] if len(sums) == len(reached) else []
        self.sums += [(node, weighted) for weighted in sums.values()]
        return [term for term in terms if term not in sums] + self._merged(list(sums.values()))

    def _obstacle(
        self, node: Stochastic, counterfactuals: Counterfactuals, reached: Sequence[Term], added: float
    ) -> str | None:
        """Return why the default does not enumerate the node, as far as that shows without trying."""
        if counterfactuals.has_black_box:
            return "enumerating it would repeat a black box"
        # Sets of nodes are `Ancestry`'s bit masks, in which earlier nodes have lower bits.
        own = self.ancestry.bits[node.name]
        ancestors = functools.reduce(operator.or_, (self.ancestry(term.value) for term in reached))
        companions = functools.reduce(operator.or_, (self.ancestry.nearest(term.value) for term in reached))
        companions &= ~(own | OTHER_NOISE)
        earlier_candidates = self._candidates & (own - 1)
        # It pays only if the candidates that share its terms are summed out too, at the product of their counts.
        waiting = islice(self.ancestry.nodes(companions & earlier_candidates), _MOST_COUNTED)
        together = added * math.prod(outcome_count(x.distribution) or 1 for x in waiting)
        is_exact = not ancestors & ~(earlier_candidates | own)
        budget = (_EXACT if is_exact else _WITH_OTHER_NOISE) * self.plain_work + _CALL_OVERHEAD / self.samples
        # The noise of the other companions stays whatever is done here, so each of them shrinks the gain.
        sampled = (companions & ~earlier_candidates).bit_count()
        affordable = (self.work + together) * (1 + sampled) ** 2 <= budget
        negligible = self.work + added <= _NEGLIGIBLE * self.plain_work
        return None if affordable or negligible else _TOO_COSTLY

    def _exact_sums(
        self, node: Stochastic, counterfactuals: Counterfactuals, reached: Sequence[Term], chain: Chain | None
    ) -> dict[Term, Weighted]:
        """Return the sum over the node's outcomes, for each term that allows one."""
        values, probabilities = outcomes(node.distribution, node.expr)
        if chain is not None:
            found = chain.sums([term.value for term in reached], values, probabilities)
        else:
            influence = Influence(counterfactuals.roots, counterfactuals.flow, counterfactuals.affected)
            links = {counterfactuals.roots[k]: found for k, found in influence.plate_axes(node, node.expr).items()}
            whole = [term.value for term in reached if links[term.value].keys() == node.axes.keys()]
            apart = self.ancestry.counterfactuals(whole, node)
            stacked = _stacked_probabilities(probabilities, node)
            results = apart.each(len(values), lambda k: entry(values, k))
            found = {e: Weighted(on_term_axes(stacked, links[e], e.ndim, 1), new, 1) for e, new in zip(whole, results)}
        # A detached draw that depends on the node needs the sampled term for its own gradient.
        flow, copies = counterfactuals.copies_in([e for weighted in found.values() for e in weighted[:2]])
        spoilt = flow.downstream(
            e for e in copies if (e.attr in self.ancestry.bits if e.op is STOCHASTIC else e.attr.box.state)
        )
        return {t: found[t.value] for t in reached if t.value in found and spoilt.isdisjoint(found[t.value][:2])}

    def _merged(self, sums: Sequence[Weighted]) -> list[Term]:
        """Merge the terms that depend on the same earlier nodes, so that a chain of n nodes takes n steps."""
        groups: dict[object, Expr] = {}
        for k, (probabilities, costs, axes) in enumerate(sums):
            mean = outcome_mul(probabilities, costs).sum(tuple(range(axes)))
            key = (self.ancestry.nearest(mean), mean.shape) if mean.size == 1 or len(sums) > 8 else k
            groups[key] = groups[key] + mean if key in groups else mean
        return [Term(e, full(e.shape, 1, e.dtype)) for e in groups.values()]

    def _record(self, node: Stochastic, obstacle: str | None, summed: int, reached: int, chain: bool) -> None:
        """Note the node's estimator, now that it is summed out of `summed` of the terms that it `reached`."""
        if node.estimator is None and obstacle:
            self.choices[node] = Choice(Score(), f"it is discrete, and {obstacle}")
            return
        how = "summed out by the forward algorithm" if chain else "summed out exactly"
        if summed < reached:
            how = (f"{how} where it can be, else " if summed else "") + "one element at a time, with the rest sampled"
        self.choices[node] = Choice(
            node.estimator or Enumerate(), f"{'as asked' if node.estimator else 'it is cheap'}: {how}"
        )


def _highest_bit(bits: int) -> int:
    return 1 << bits.bit_length() >> 1


def _stacked_probabilities(probabilities: Expr, node: Stochastic) -> Expr:
    """Return them by outcome, then by step. After `until` all outcomes cost the same, so the first stands for all."""
    stacked = move_axis(stack_steps(probabilities, node.scope), len(node.scope), 0)
    if all(frame.active is None for frame in node.scope):
        return stacked
    taken = stack_steps(full((1,) * node.log_prob.ndim, True, BOOL), node.scope)
    return where(taken, stacked, positions(len(probabilities), -stacked.ndim) == 0)
