"""Compiles the same gradient with other estimators, for `check` and `compare`."""

from collections.abc import Iterator

from scg.diagnostics.references import is_user_defined
from scg.estimators import Score
from scg.graph.frozen import FrozenGraph
from scg.graph.transform import Settings, with_settings
from scg.ir.expr import Expr
from scg.ir.ops.markers import CONTINUOUS
from scg.surrogate import Surrogate

_SCORE = {"estimator": Score(), "baseline": "auto"}
_LEAST_SAMPLES = 16


def variant(s: Surrogate, graph: FrozenGraph, samples: int, seed: int = 0, sampling: str = "iid") -> Surrogate:
    """Compile another graph for the parameters and costs of `s`, natively."""
    return Surrogate(graph, samples, s.wrt, [cost.name for cost in s.request.costs], seed, sampling, "native")


def continuity_assumptions(graph: FrozenGraph) -> list[Expr]:
    """Return the random expressions that are assumed, and not proved, to be continuous."""
    return [e for e in graph.flow.order if e.op is CONTINUOUS and e in graph.random]


def other_estimators(s: Surrogate, true_graph: FrozenGraph) -> Iterator[Surrogate]:
    """Yield surrogates of the same gradient that each avoid one kind of unproved claim.

    The kinds are biased or user-defined estimators, user-defined distributions, and assumptions of continuity. Where
    one disagrees with `s`, that element is worth checking, but only the reference judges it.
    """
    own = [node.name for node in true_graph.stochastic if is_user_defined(node.distribution)]
    chosen = [
        x.name for x in s.graph.stochastic if x.estimator and (x.estimator.biased or is_user_defined(x.estimator))
    ]
    pathwise = [node.name for node, choice in s.programs.plan.choices.items() if choice.estimator.pathwise]
    candidates: list[Settings] = [
        {name: {"estimator": None, "baseline": "auto"} for name in chosen},
        # A density that does not fit its draws has a score whose mean is not zero, and so a baseline matters.
        {name: _SCORE if name in pathwise else _SCORE | {"baseline": None} for name in own},
        dict.fromkeys(pathwise if continuity_assumptions(true_graph) else (), _SCORE),
    ]
    for settings in filter(None, candidates):
        yield variant(s, with_settings(true_graph, settings), max(s.samples, _LEAST_SAMPLES))


def without_marginalisation(s: Surrogate) -> Surrogate | None:
    """Return `s` with the score-function estimator on each node whose other outcomes it evaluates, or None if none."""
    marginalised = [
        node.name
        for node, choice in s.programs.plan.choices.items()
        if choice.estimator.marginalises or choice.estimator.sees_impossible_outcomes(node.distribution)
    ]
    if not marginalised:
        return None
    return variant(s, with_settings(s.graph, dict.fromkeys(marginalised, _SCORE)), max(s.samples, _LEAST_SAMPLES))
