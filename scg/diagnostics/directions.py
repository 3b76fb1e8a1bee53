"""Chooses the directions along which a gradient is checked."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from scg.diagnostics.differences import Direction
from scg.diagnostics.references import is_user_defined
from scg.distributions.constraints import Constraint
from scg.estimators import Score
from scg.graph.declarations import Param
from scg.graph.frozen import FrozenGraph
from scg.graph.transform import Settings, with_settings
from scg.ir.expr import Expr
from scg.ir.ops.markers import CONTINUOUS
from scg.surrogate import Surrogate
from scg.uncertainty.estimate import element

FEW_ELEMENTS = 8  # A parameter with no more is checked in each.
_SUSPECTS, _SUSPICIOUS = 2, 4  # how many elements of a parameter at most, and from how many standard errors
_SCORE = {"estimator": Score(), "baseline": "auto"}


class Pilot(NamedTuple):
    """A first look at one parameter's gradient, which only chooses directions."""

    mean: np.ndarray
    stderr: np.ndarray


def directions(
    param: Param, origin: np.ndarray, own: Pilot, alternatives: Sequence[Pilot], rng: np.random.Generator
) -> Iterator[Direction]:
    """A large parameter gets its gradient, a random direction, and the elements in which other estimators disagree."""
    # A simplex or a Cholesky factor moves only within its set. For these, `pull_back` is its own transpose.
    bound_together = type(param.constraint).fault is not Constraint.fault

    def along(label: str, vector: np.ndarray, scaled: bool = True) -> Iterator[Direction]:
        vector = param.constraint.pull_back(origin.astype(float), vector) if scaled or bound_together else vector
        if np.any(vector):
            yield Direction(label, param, origin, vector / np.abs(vector).max())

    for position in range(origin.size) if origin.size <= FEW_ELEMENTS else _suspects(own, alternatives):
        unit = np.zeros(origin.shape)
        unit.flat[position] = 1
        yield from along(element(param.name, np.unravel_index(position, origin.shape)), unit, scaled=False)
    if origin.size > FEW_ELEMENTS:
        uphill = param.constraint.pull_back(origin.astype(float), own.mean)
        yield from along(f"{param.name}, along its gradient", uphill)
        yield from along(f"{param.name}, at random", rng.choice([-1.0, 1.0], origin.shape))


def continuity_assumptions(graph: FrozenGraph) -> list[Expr]:
    """The random expressions that are continuous by someone's word."""
    return [e for e in graph.flow.order if e.op is CONTINUOUS and e in graph.random]


def other_estimators(s: Surrogate, true_graph: FrozenGraph) -> Iterator[Surrogate]:
    """Of the same gradient, without what rests on a user's word. They point to elements, but do not judge them."""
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
    costs = [cost.name for cost in s.programs.request.costs]
    for settings in filter(None, candidates):
        yield Surrogate(with_settings(true_graph, settings), max(s.samples, 16), s.wrt, costs, 0, "iid", "native")


def without_marginalisation(s: Surrogate) -> Surrogate | None:
    """The same, but it samples each discrete node whose other outcomes `s` evaluates. None if there is no such node."""
    marginalised = [
        node.name
        for node, choice in s.programs.plan.choices.items()
        if choice.estimator.marginalises or choice.estimator.sees_impossible_outcomes(node.distribution)
    ]
    if not marginalised:
        return None
    graph, costs = with_settings(s.graph, dict.fromkeys(marginalised, _SCORE)), s.programs.request.costs
    return Surrogate(graph, max(s.samples, 16), s.wrt, [cost.name for cost in costs], 0, "iid", "native")


def _suspects(own: Pilot, alternatives: Sequence[Pilot]) -> list[int]:
    found: list[int] = []
    for alternative in alternatives:
        noise = np.hypot(own.stderr, alternative.stderr) + 1e-5 * np.abs(own.mean).max() + np.finfo(float).tiny
        with np.errstate(over="ignore"):
            distances = (np.abs(own.mean - alternative.mean) / noise).ravel()
        found += [k for k in np.argsort(-distances)[:_SUSPECTS].tolist() if distances[k] > _SUSPICIOUS]
    return list(dict.fromkeys(found))
