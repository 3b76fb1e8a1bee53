"""Emits the surrogate loss L = Σ log p(w | DEPS)·(Q̂ − b) + Σ c, for one sample."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from scg.analysis.influence import Influence, Reach, separate_axes
from scg.analysis.smoothness import Choice
from scg.analysis.structure import Structure
from scg.analysis.terms import Term, split_terms, unstacked
from scg.baselines import Learned, MovingAverage
from scg.declarations import Cost, Param, Stochastic, lift
from scg.ir.elementwise import weigh, where
from scg.ir.expr import Expr, argument, constant, derived_from
from scg.ir.flow import differentiable
from scg.ir.markers import CONTINUOUS, LOG_DENSITY, NAMED, STOCHASTIC, VOUCHED, VOUCHED_FROM, hold
from scg.ir.samples import OTHERS
from scg.ir.shapes import concatenate, pad_rank, reshape, scalar_of
from scg.passes.cancel import cancelled

AVERAGES = ("averages",)  # the name of the argument that holds all moving averages


def total(parts: Sequence[Expr], dtype: np.dtype) -> Expr:
    """The sum of all elements of all parts."""
    sums = [part.sum() for part in parts]
    return sum(sums[1:], sums[0]) if sums else constant(0, dtype)


def resolve_baseline(node: Stochastic, samples: int) -> Any:
    if isinstance(node.baseline, str) and node.baseline == "auto":
        return "leave_one_out" if samples > 1 else MovingAverage()
    return node.baseline


def drawn(e: Expr, args: list[Expr], pathwise: Collection[str]) -> Expr:
    """A rewrite rule: a pathwise node becomes a square, and any other a draw that is held constant."""
    if e.op is STOCHASTIC:
        return args[0] if e.attr in pathwise else cancelled(hold(args[0]))
    return args[0] if e.op in (NAMED, LOG_DENSITY, CONTINUOUS, VOUCHED, VOUCHED_FROM) else cancelled(e.with_args(args))


class Score(NamedTuple):
    """A scored node's part of L. All of it is stacked over the steps of the node's loops."""

    node: Stochastic
    reach: Reach
    cost_to_go: Expr
    active: Expr  # 1, or 0 at steps after `until`
    own_weight: Expr | None  # with which the costs hold the node's own log-probability


class Loss:
    """L, and all else that a gradient call averages over its samples."""

    def __init__(
        self,
        structure: Structure,
        choices: dict[Stochastic, Choice],
        costs: Sequence[Cost],
        wrt: Sequence[Param],
        samples: int,
    ) -> None:
        self.structure, self.dtype = structure, structure.owner.dtype
        flow = structure.flow
        scored = [node for node in structure.stochastic if choices[node].estimator == "score"]
        held = {node.expr for node in scored}
        self.varying = flow.downstream((p.expr for p in wrt), lambda e, i: differentiable(e, i) and e not in held)
        self.scores = self._scores(scored, [structure.lifted[cost] for cost in costs])

        averaged = [s for s in self.scores if isinstance(resolve_baseline(s.node, samples), MovingAverage)]
        past = self._moving_averages(averaged)
        self.score_terms: list[Expr] = []
        self.critic_errors: list[Expr] = []
        for score in self.scores:
            with derived_from(score.node.expr):
                baseline = past[score.node] if score.node in past else self._baseline(score, samples)
                if score.node.log_density in self.varying:
                    advantage = score.cost_to_go if baseline is None else score.cost_to_go - baseline
                    self.score_terms += self._terms(score, advantage)

    def _scores(self, scored: Sequence[Stochastic], costs: Sequence[Expr]) -> list[Score]:
        scored = [n for n in scored if n.log_density in self.varying or isinstance(n.baseline, Learned)]
        if not scored:
            return []
        random = self.structure.random
        terms = split_terms(costs, random)
        own: dict[tuple[Expr, int], list[Term]] = {}  # by size too: a loop around a term repeats it
        for term in terms:
            own.setdefault((unstacked(term.expr), term.expr.size), []).append(term)
        split, whole = Influence([term.value for term in terms]), None
        scores = []
        for node in scored:
            masks = {frame.active for frame in node.scope if frame.active is not None}
            stacked = lift(node.log_prob, node.scope)
            own_terms = own.get((node.log_prob, stacked.size), ())
            weights = [reshape(term.weight, stacked.shape) for term in own_terms if term.factors <= masks]
            influence, reach = split, split.regions(node, pool=bool(weights) and node.baseline is not None)
            # A user's baseline estimates the costs as declared. So they stay whole, unless that mixes an axis.
            if node.given_baseline is not None:
                whole = whole or Influence([term.value for term in split_terms(costs, random, steps_only=True)])
                coarse = whole.regions(node, pool=False)
                if coarse and reach and separate_axes(coarse) >= separate_axes(reach):
                    influence, reach = whole, coarse
            cost_to_go = influence.cost_to_go(reach, len(node.scope) + node.log_prob.ndim)
            if cost_to_go is not None:
                active = lift(constant(1, self.dtype), node.scope if masks else ())
                active = reshape(active, active.shape + (1,) * (cost_to_go.ndim - active.ndim))
                own_weight = sum(weights[1:], weights[0]) if weights else None
                scores.append(Score(node, reach, cost_to_go, active, own_weight))
        return scores

    def _terms(self, score: Score, advantage: Expr) -> list[Expr]:
        log_p = lift(score.node.log_density, score.node.scope)
        if score.own_weight is None:
            return [log_p * hold(advantage)]
        # The cost's own derivative, weight · ∇log p, has mean zero. This cancels it, and keeps L's value.
        return [log_p * hold(advantage - score.own_weight), hold(log_p * score.own_weight)]

    def _baseline(self, score: Score, samples: int) -> Expr | None:
        node, _, cost_to_go, active, _ = score
        baseline = resolve_baseline(node, samples)
        if baseline is None:
            return None
        if isinstance(baseline, str):  # the mean over the other samples that have come this far
            share = 1 / OTHERS.make(active, owner=cost_to_go.owner)
            if scalar_of(active) == 1:
                return OTHERS.make(cost_to_go) * share
            return weigh(OTHERS.make(active * cost_to_go), share)
        assert node.given_baseline is not None
        given = lift(pad_rank(node.given_baseline, node.log_prob.ndim), node.scope)
        if not isinstance(baseline, Learned):
            return given
        self.critic_errors.append(active * np.square(given - hold(cost_to_go) / baseline.scale))
        return baseline.scale * given

    def _moving_averages(self, scores: Sequence[Score]) -> dict[Stochastic, Expr]:
        """Each node's baseline, as a ratio of two decaying sums: of Q̂, and of the weight behind it."""
        self.observed: Expr | None = None  # what this call adds to the sums
        if not scores:
            return {}
        pieces = [x for score in scores for x in (score.active * score.cost_to_go, score.active)]
        self.observed = concatenate([piece.ravel() for piece in pieces], 0)
        decays = [getattr(score.node.baseline, "decay", MovingAverage.decay) for score in scores]
        sizes = [piece.size for piece in pieces]
        self.decay = constant(np.repeat(np.repeat(decays, 2), sizes), self.dtype)
        self.averages = argument(self.structure.owner, AVERAGES, self.observed.shape, self.dtype)
        ends = np.cumsum(sizes).tolist()
        sums = [reshape(self.averages[end - x.size : end], x.shape) for x, end in zip(pieces, ends)]
        return {
            score.node: where(weight > 0, weighted / weight, 0.0)
            for score, weighted, weight in zip(scores, sums[0::2], sums[1::2])
        }


def critic_params(structure: Structure) -> set[Param]:
    """The parameters that no cost or distribution uses."""
    users = [structure.lifted[node] for node in (*structure.costs, *structure.stochastic)]
    used = structure.flow.upstream(users)
    return {param for param in structure.params if param.expr not in used}
