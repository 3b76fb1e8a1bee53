"""Decides whether pathwise derivatives are too steep to use, by a trial against the score function."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from scg.backends.base import Arguments
from scg.compiler.analysis.steepness import find_suspects
from scg.compiler.calls import Calls
from scg.compiler.estimation.steep_draws import is_cut_off
from scg.compiler.pilots import gradient_rows
from scg.compiler.transforms.sampling import Sampling
from scg.errors import BiasError, Error
from scg.ir.expr import Expr
from scg.ir.flow import differentiable
from scg.runtime.tuning.pilot import Pilot, Size
from scg.runtime.tuning.variances import variance

_MOST_WATCHED = 16
_FEWEST, _USUAL, _THOROUGH, _MOST = 32, 256, 2**13, 2**16  # samples
_SHARE, _QUICK, _PATIENT = 1 / 8, 2e-3, 0.03  # of a call's samples; seconds for a first look, and for a trial
_HEAVY, _NO_MEAN = 0.6, 0.85  # tail indices, as estimated. From 0.5 the variance is infinite, and from 1 the mean.
_LONG_RUN = 2**20  # samples, over which a heavy tail's variance is judged
_CLEAR_GAIN, _CLEAR_GAP, _ENOUGH_HITS = 8, 5, 10
_EXPLODED = 1e8  # times the cost's spread, for a change of the parameter by its own size
_AS_IS = 'With estimator="pathwise" on the draws, you get the pathwise gradient as it is.'


class Verdict(NamedTuple):
    """The nodes that are to use the score function, and what the pilot found."""

    scored: frozenset[str] = frozenset()
    finding: str = ""


class _Step(NamedTuple):
    """How a function's values fall between its two levels."""

    crossings: int  # samples on its rarer side
    hits: int  # samples on the way between

    @classmethod
    def of(cls, rows: np.ndarray) -> "_Step":
        low, high = np.fmin.reduce(rows), np.fmax.reduce(rows)
        place = (rows - low) / (high - low)
        rarer = np.minimum((place < 1e-3).sum(0), (place > 1 - 1e-3).sum(0))
        is_step = (rarer > 1) & (high - low > 1e-4 * np.fmax(abs(low), abs(high)))
        return cls(int(rarer[is_step].sum()), int((abs(place - 0.5) < 0.48)[:, is_step].sum()))

    @property
    def is_sharp(self) -> bool:
        return self.crossings > max(4 * self.hits, 1)


def tail_index(rows: np.ndarray) -> float:
    """Return Hill's estimate for the size of the deviations. Those that are exactly 0 tell nothing of the tail."""
    sizes = np.sort(np.abs(rows - np.median(rows, 0)).sum(1))
    sizes = sizes[sizes != 0]
    top = sizes[-math.isqrt(len(sizes)) - 1 :]
    return math.inf if not np.isfinite(sizes).all() else np.log(top[1:] / top[0]).mean() if len(top) > 4 else 0.0


def _long_run_variance(rows: np.ndarray) -> float:
    """Return the variance that a long run would meet. That of a heavy tail grows with the number of samples."""
    index = tail_index(rows)
    return math.inf if index == math.inf else variance(rows) * (_LONG_RUN / len(rows)) ** np.clip(2 * index - 1, 0, 1)


class SteepnessTrial:
    """The pilots of one graph's suspects. A quick one looks for trouble, and only then are the estimators compared."""

    def __init__(self, calls: Calls, size: Size) -> None:
        self._calls, plan = calls, calls.stages.plan.value
        self._graph, request = plan.request.graph, plan.request
        suspects = find_suspects(self._graph, request.stacked_costs, plan.free_pathwise)
        self._sharp, self.is_needed = suspects.sharp[:_MOST_WATCHED], bool(suspects.all)
        before = self._graph.flow.upstream(suspects.all, differentiable)
        varying = calls.stages.loss.value.varying
        self._nodes = [node for node in plan.free_pathwise if node.expr in before]
        self.is_needed &= not varying.isdisjoint(suspects.all)
        self._size = size.for_each_sample()
        self.first_look = self._pilot(calls, self._count(_QUICK, _USUAL), self._sharp)
        self._pilot_for = functools.cache(self._trial_pilot)

    def _count(self, seconds: float, wanted: int) -> int:
        """Return how many samples to draw: a share of a call's, or as many as are `wanted` and fit the time."""
        fitting = min(max(int(seconds / (self._size.call_time(_MOST) / _MOST)), _FEWEST), wanted)
        return min(max(fitting, int(self._calls.request.samples * _SHARE)), _MOST)

    def _pilot(self, calls: Calls, count: int, watched: list[Expr]) -> Pilot:
        return Pilot(lambda: gradient_rows(calls, count, Sampling(), watched), self._size, count)

    def _trial_pilot(self, scored: frozenset[str]) -> Pilot:
        """The score function's has the samples for a baseline, however few a call has."""
        request, count = self._calls.request, self._count(_PATIENT, _THOROUGH)
        if not scored:
            return self._pilot(self._calls, count, self._sharp)
        return self._pilot(
            Calls(replace(request, scored=scored, samples=max(request.samples, 2), sampling=Sampling.name)), count, []
        )

    @np.errstate(all="ignore")
    def __call__(self, arguments: Arguments, is_frequent: bool) -> Verdict:
        """Raise `BiasError` if the pathwise gradient is useless, and the score function cannot take its place."""
        cost, gradients, steps = self._split(self.first_look(arguments, is_frequent))
        is_heavy = any(tail_index(x) > _HEAVY for x in gradients)
        if not np.isfinite(cost).all() or not (is_heavy or any(step.is_sharp for step in steps)):
            return Verdict()
        cost, gradients, steps = self._split(self._pilot_for(frozenset())(arguments, is_frequent))
        if not np.isfinite(cost).all():
            return Verdict()
        sharp = [e for e, step in zip(self._sharp, steps) if step.is_sharp]
        unseen = [e for e, step in zip(self._sharp, steps) if step.is_sharp and step.hits < _ENOUGH_HITS]
        before = self._graph.flow.upstream(sharp, differentiable)
        scored = frozenset(node.name for node in self._nodes if node.expr in before or not sharp)
        try:
            scored_cost, others, _ = self._split(self._pilot_for(scored)(arguments, is_frequent))
            others = others if np.isfinite(scored_cost).all() else []
        except Error:
            others = []
        if others and (finding := self._compare(gradients, others, unseen, scored)):
            return Verdict(scored, f"in {len(cost):,} samples, {finding}")
        if not all(np.isfinite(x).all() for x in gradients):  # The call itself will say why.
            return Verdict()
        self._refuse_if_useless(arguments, cost, gradients, [e for e, x in zip(self._sharp, steps) if _is_never_hit(x)])
        index = max(map(tail_index, gradients))
        doubt = "few samples show a steep slope" if unseen else f"the pathwise gradient has a tail index of {index:.1f}"
        return Verdict(finding=f"{doubt}, but the score function is no better" if unseen or index > _HEAVY else "")

    def _split(self, rows: list[np.ndarray]) -> tuple[np.ndarray, list[np.ndarray], list[_Step]]:
        count = len(self._calls.stages.loss.value.model_params)
        return rows[0], rows[1 : 1 + count], [_Step.of(x) for x in rows[1 + count :]]

    def _compare(
        self, pathwise: list[np.ndarray], score: list[np.ndarray], unseen: list[Expr], scored: frozenset[str]
    ) -> str | None:
        """Return why the score function is better, or None if it is not."""
        if max(map(tail_index, score)) > _NO_MEAN:
            return None
        if unseen and is_cut_off(replace(self._calls.stages.plan.value.request, scored=scored), unseen):
            return f"next to none fell on the slope of `{unseen[0].op.label(unseen[0])}` at line {unseen[0].site.line}"
        for x, y in zip(pathwise, score):
            gaps = np.abs(x.mean(0) - y.mean(0)) / np.sqrt((x.var(0) + y.var(0)) / len(x) + 1e-10 * x.mean(0) ** 2)
            if np.any(gaps > _CLEAR_GAP) and tail_index(y) < _HEAVY:
                return "the pathwise gradient missed a part of the mean that the score function shows"
        ratios = np.array([_long_run_variance(x) for x in pathwise]) / [_long_run_variance(x) for x in score]
        ratios = ratios[ratios > 0]
        if len(ratios) and ratios.max() > _CLEAR_GAIN and np.log(ratios).sum() > 0:
            return "the pathwise gradient had far more variance than the score function, or heavier tails"
        return None

    def _refuse_if_useless(
        self, arguments: Arguments, cost: np.ndarray, gradients: list[np.ndarray], never_hit: list[Expr]
    ) -> None:
        loss = self._calls.stages.loss.value
        # After a discrete draw or a jump, a function may take two levels without ever passing between them.
        jumps = [*(x.expr for x in loss.plan.detached), *loss.plan.facts.smoothness.breaks]
        after_jumps = self._graph.flow.downstream(jumps)
        for e in (e for e in never_hit if e not in after_jumps):
            raise BiasError(
                f"`{e.op.label(e)}` in {self._graph.context.describe(e)} is so steep that it acts as a jump: none of "
                f"{len(cost):,} samples fell on its slope, so the gradient would look like 0. Write the jump as a "
                f"comparison, such as `x > t`, whose gradient the compiler derives. Or make it less steep. {_AS_IS}",
                e.site,
            )
        for param, rows in zip(loss.model_params, gradients):
            change = np.median(np.abs(rows).max(1)) * np.abs(arguments[param.name]).max()
            if change > _EXPLODED * (cost.std() + abs(cost.mean())) and tail_index(rows) > 1:
                raise BiasError(
                    f"The pathwise gradient in {param.name!r} explodes, as in a chaotic system, so no number of "
                    "samples would show its mean. The score function can take its place if each step draws noise and "
                    "adds it to all of the state, as in `f(x) + scale * g.stochastic(...)`. Or take fewer steps. "
                    f"{_AS_IS}",
                    param.site,
                )


def _is_never_hit(step: _Step) -> bool:
    return step.crossings >= 10 * _ENOUGH_HITS and not step.hits
