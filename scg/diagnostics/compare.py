"""Tries each estimator and baseline on each node, and says which to use."""

import contextlib
import time
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from scg.builder import Graph
from scg.compiler.estimation.counterfactuals import work
from scg.compiler.estimation.loss import critic_params
from scg.compiler.transforms.sampling import SCHEMES
from scg.diagnostics.comparison import Candidate, Comparison, Measurement, baseline_text
from scg.diagnostics.measure import measure, warm_up
from scg.diagnostics.shapley import SeededSources, ShapleyEffect, shapley_effects
from scg.diagnostics.variants import variant
from scg.errors import BiasError, Error, GraphError
from scg.estimators import ESTIMATORS
from scg.estimators.baselines import Automatic, LeaveOneOut, MovingAverage, NoBaseline
from scg.graph.declarations import Stochastic
from scg.graph.frozen import FrozenGraph
from scg.graph.transform import Settings, with_default_estimators, with_settings
from scg.ir.expr import topological_order
from scg.runtime.signature import Values, checked_positive
from scg.runtime.tuning.tuner import AUTO
from scg.surrogate import Surrogate, surrogate
from scg.uncertainty.plain_sampling import slowdown

_TIMING_NOISE = 1.25  # A product must be smaller by this factor, and by the variances' errors, to be better.
_WORK_PER_SECOND = 2**28  # elements


def compare(
    graph: Graph,
    samples: int = 16,
    params: Values = None,
    inputs: Values = None,
    wrt: Iterable[str] | None = None,
    costs: Iterable[str] | None = None,
    seed: int | None = None,
    seconds: float = 30.0,
) -> Comparison:
    """Find which unbiased estimators, baselines and sampling schemes give the most precise gradient for their time.

    One node changes at a time, starting with the one that has the largest share of the variance. A change is advised
    only if it clearly lowers variance × time, and does so again when it is measured anew.

    Args:
        graph: The graph, which stays as it is.
        samples: The number of samples in one gradient.
        params: The parameters to compare at, by name. Those that are left out take their defaults.
        inputs: The inputs, likewise.
        wrt: The names of the parameters to differentiate in. By default, all.
        costs: The names of the costs to sum. By default, all.
        seed: Fixes the draws. The timings still vary, and with them how many draws are made.
        seconds: About how long to go on trying settings.

    Returns:
        The measurements, each node's share of the variance, and the best setting.

    >>> g = scg.Graph()
    >>> b = g.stochastic("b", scg.Bernoulli(logits=g.param("t", 0.0)), estimator="score", baseline=None)
    >>> _ = g.cost("c", 100 + b)
    >>> result = scg.compare(g, seed=0, seconds=10)
    >>> result.shares["b"].share, list(result.best)
    (1.0, ['b'])
    """
    original = surrogate(graph, samples, wrt, costs, seed)
    return _Comparer(original, params, inputs, checked_positive(seconds, "seconds")).run()


def _is_better(new: Measurement, old: Measurement) -> bool:
    """Return whether `new` has a smaller variance × time, by more than sampling and timing noise explain."""
    if new.doubtful or old.doubtful:  # A doubtful variance may be far larger than it seems, so it never wins.
        return not new.doubtful and (
            old.misses_slope or not new.variance or _is_better(new, old._replace(doubtful=False))
        )
    return (new.variance + 3 * new.stderr) * new.seconds * _TIMING_NOISE < (old.variance - 3 * old.stderr) * old.seconds


def _first_sentence(error: Error) -> str:
    return error.args[0].split(". ")[0].rstrip(".")


class _Comparer:
    """One run of `compare`.

    Attributes:
        graph: The graph that the changes apply to, once `_start` has removed biased and refused estimators.
        counted: The parameters whose gradient's variance counts, which are all but a critic's.
    """

    def __init__(self, original: Surrogate, params: Values, inputs: Values, seconds: float) -> None:
        self.original, self.params, self.inputs, self.seconds = original, params, inputs, seconds
        self.deadline, self.graph = time.monotonic() + seconds, original.graph
        self.rng = np.random.default_rng(original.seed)
        critics = {param.name for param in critic_params(self.graph)}
        self.counted = [name for name in original.wrt if name not in critics]
        self.plain_work = work(self.graph.flow.order)
        if not self.counted:
            raise GraphError("There is no gradient to compare: no cost or distribution uses a parameter of `wrt`.")

    def run(self) -> Comparison:
        """Try each node's settings in turn, confirm the winners, and return the findings."""
        rows, start, repairs = self._start()
        with warnings.catch_warnings():  # Each variant would repeat what the first has said.
            warnings.filterwarnings("ignore", "The gradient in .* is zero")
            found = self._shapley_effects()
            plan = start.programs.plan
            nodes = [node for node in self.graph.stochastic if plan.node(node.name).expr in plan.facts.checks.needed]
            nodes.sort(key=lambda node: -found[node.name].share if found else 0)
            current, winners, untried = rows[-1], {}, 0
            for node in nodes:
                tried = list(self._options(node, start, current))
                rows += [row for row, _ in tried]
                untried += not tried
                better = [(row, keywords) for row, keywords in tried if keywords and _beats(row, current)]
                if better:
                    winners[node.name] = min(better, key=lambda pair: _rank(pair[0]))
            winner, best = self._confirm(winners, start, current)
            rows += (schemes := list(self._schemes(start)))
        rows += [winner] * all(row is not winner for row in rows)
        notes = [f"Time ran out before {untried:,} of the {len(nodes):,} nodes: raise `seconds`."] * bool(untried)
        if better_schemes := [row for row in schemes if _beats(row, winner)]:
            notes.append(f"With the nodes as declared, {min(better_schemes, key=_rank).estimator} is better still.")
        if nodes and not found:
            notes.append("There are no shares: the gradient did not vary, or time ran out.")
        elif len(found) > 1 and repairs:
            notes.append("The shares are those of the compiler's choice.")
        return Comparison(rows, found, repairs | best, winner, self.original.samples, notes)

    def _start(self) -> tuple[list[Candidate], Surrogate, dict[str, dict[str, Any]]]:
        """Measure the graph as declared and, if that is biased or refused, with the compiler's choice instead.

        Return the rows, the sound surrogate to start from, and the keywords that repair the graph.
        """
        faulty, note = [node for node in self.graph.stochastic if node.estimator and node.estimator.biased], "biased"
        try:
            measured: Measurement | None = self._measure(self.original)
        except BiasError as error:
            asked = {node: node.estimator for node in self.graph.stochastic if node.estimator is not None}
            faulty = [node for node, x in asked.items() if x.pathwise or x.refusal(node.distribution)] or list(asked)
            if not faulty:
                raise
            measured, note = None, f"refused: {_first_sentence(error)}"
        rows = [Candidate(None, "as declared", "", measured, note * bool(faulty))]
        if not faulty:
            return rows, self.original, {}
        self.graph = with_default_estimators(self.graph, faulty)
        start = self._surrogate(self.graph)
        rows.append(Candidate(None, "the compiler's choice", "", self._measure(start)))
        return rows, start, {node.name: {"estimator": None} for node in faulty}

    def _options(
        self, node: Stochastic, start: Surrogate, current: Candidate
    ) -> Iterator[tuple[Candidate, dict[str, Any] | None]]:
        """Yield a row for each estimator and baseline that suits a node, with the keywords that select it.

        The keywords are None for the setting in use, and for one that is refused.
        """
        if time.monotonic() > self.deadline:
            return
        own = _described(start, node)
        yield Candidate(node.name, *own, current.measured, "in use"), None
        if not node.is_left_to_compiler:
            keywords: dict[str, Any] = {"estimator": None} | ({} if node.baseline.is_default else {"baseline": "auto"})
            with contextlib.suppress(Error):
                yield Candidate(node.name, "the compiler's choice", "", *self._try({node.name: keywords})), keywords
        baselines = [NoBaseline(), MovingAverage(), *[LeaveOneOut()] * (self.original.samples > 1)]
        for name, estimator in ESTIMATORS.items():
            for baseline in baselines if estimator.uses_baseline else [Automatic()]:
                setting = name, baseline_text(baseline) if estimator.uses_baseline else ""
                if setting == own or estimator.refusal(node.distribution):
                    continue
                keywords = {"estimator": name, "baseline": baseline.keyword}
                try:
                    measured, note = self._try({node.name: keywords})
                except Error as error:
                    yield Candidate(node.name, name, "", None, f"refused: {_first_sentence(error)}"), None
                    break
                if node.baseline.is_default and baseline.is_default:
                    del keywords["baseline"]
                yield Candidate(node.name, *setting, measured, note), keywords

    def _try(self, changes: Settings) -> tuple[Measurement | None, str]:
        """Measure the graph with these changes, or return None and the reason why it was skipped."""
        if time.monotonic() > self.deadline:
            return None, "out of time"
        s = self._changed(changes)
        added = work(topological_order([*s.programs.plan.costs, *s.programs.loss.terms])) - self.plain_work
        if added * s.samples * slowdown(self.graph) > _WORK_PER_SECOND * self.seconds / 50:
            return None, "too slow to try"
        return self._measure(s), ""

    def _confirm(
        self, winners: dict[str, tuple[Candidate, dict[str, Any]]], start: Surrogate, current: Candidate
    ) -> tuple[Candidate, dict[str, dict[str, Any]]]:
        """Measure the nodes' winners again, all together and the best alone. Return the better row and its changes.

        The best of many measurements is partly luck, so a change must beat the current setting a second time.
        """
        if not winners:
            return current, {}
        first = min(winners, key=lambda name: _rank(winners[name][0]))
        again, confirmed = current._replace(measured=self._measure(start)), []
        for names in dict.fromkeys([tuple(winners), (first,)]):
            changes = {name: winners[name][1] for name in names}
            try:
                row = Candidate(None, "the best of each node", "", self._measure(self._changed(changes)))
            except Error:  # changes that are valid one by one need not be so together
                continue
            if _beats(row, again):
                confirmed.append((_rank(row), row if len(names) > 1 else winners[first][0], changes))
        return min(confirmed, key=lambda entry: entry[0])[1:] if confirmed else (current, {})

    def _shapley_effects(self) -> dict[str, ShapleyEffect]:
        """Return each source's share of the gradient's variance, using a quarter of the time."""
        seeded = SeededSources(self.graph)
        s = self._surrogate(seeded.graph, "iid")
        warm_up(s, self.params, self.inputs)

        def gradient(source_seeds: np.ndarray) -> np.ndarray:
            found = s.grad(self.params, {**(self.inputs or {}), seeded.name: source_seeds}, 0)
            return np.concatenate([found[name].ravel() for name in self.counted], dtype=float)

        return shapley_effects(gradient, seeded.sources, self.rng, self.seconds / 4)

    def _changed(self, changes: Settings) -> Surrogate:
        """Compile the graph with these keywords on its nodes, where estimators are given by name."""
        settings = {
            name: {**keywords, "estimator": ESTIMATORS.get(keywords["estimator"])} for name, keywords in changes.items()
        }
        return self._surrogate(with_settings(self.graph, settings))

    def _surrogate(self, graph: FrozenGraph, sampling: str = AUTO) -> Surrogate:
        return variant(self.original, graph, self.original.samples, int(self.rng.integers(2**63)), sampling)

    def _schemes(self, start: Surrogate) -> Iterator[Candidate]:
        """Yield a row for each sampling scheme but the one in use, with the estimators as they are."""
        for name in SCHEMES if self.original.samples > 1 else ():
            if name != start.programs.request.sampling and time.monotonic() < self.deadline:
                with contextlib.suppress(Error):
                    yield Candidate(None, f'sampling="{name}"', "", self._measure(self._surrogate(self.graph, name)))

    def _measure(self, s: Surrogate) -> Measurement:
        warm_up(s, self.params, self.inputs)
        return measure(s, self.params, self.inputs, self.seconds / 30, self.counted)


def _described(s: Surrogate, node: Stochastic) -> tuple[str, str]:
    """Return the names of a node's estimator and baseline."""
    contribution = s.programs.loss.contributions.get(s.programs.plan.node(node.name))
    centring = contribution and contribution.centring
    return s.programs.plan.estimator(node.name).name, baseline_text(centring.baseline) if centring else ""


def _beats(row: Candidate, other: Candidate) -> bool:
    """Return whether both rows were measured, and the first is clearly better."""
    return row.measured is not None and other.measured is not None and _is_better(row.measured, other.measured)


def _rank(row: Candidate) -> tuple[float, float]:
    """Return the key by which measured rows are sorted, best first."""
    assert row.measured is not None
    return row.measured.product, row.measured.seconds
