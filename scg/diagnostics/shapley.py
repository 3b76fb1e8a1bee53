"""Divides a gradient's variance among the sources of noise: their Shapley effects.

Draw the sources anew, one after another in a random order. Half the squared distance from the first gradient
grows, on average, from zero to the variance, and each source is credited with its own step.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from scg.graph.declarations import Input
from scg.graph.frozen import FrozenGraph
from scg.graph.transform import transformed, unused_name, with_nodes, with_settings
from scg.ir.expr import INT, Expr, argument, topological_order
from scg.ir.ops.host import BLACKBOX
from scg.ir.ops.markers import STOCHASTIC
from scg.ir.ops.noise import NOISE, mix
from scg.uncertainty.moments import Moments

_LEAST_ORDERS, _MOST_ORDERS, _PRECISE = 32, 2**14, 0.005


class ShapleyEffect(NamedTuple):
    """One source's part in a gradient's variance.

    Attributes:
        share: Its fraction of the variance. The fractions of all sources sum to 1.
        stderr: The standard error of `share`.
    """

    share: float
    stderr: float


class SeededSources:
    """A copy of a graph with one more input, which holds a seed for each source of noise.

    Attributes:
        sources: The sources' names: the stochastic nodes, and then the calls of black boxes that take an `rng`.
        name: The name of the new input.
        graph: The copy.
    """

    def __init__(self, graph: FrozenGraph) -> None:
        nodes, context = graph.stochastic, graph.context
        boxes = [e for e in graph.flow.order if e.op is BLACKBOX and e.attr.box.takes_rng]
        self.sources = [node.name for node in nodes]
        self.sources += [f"{e.op.label(e)}, call {e.attr.box.number}" for e in boxes]
        self.name = unused_name(graph, "source seeds")
        source_seeds = argument(context, self.name, (len(self.sources),), INT)
        noises = (e for e in graph.flow.order if e.op is NOISE)
        within = graph.flow.downstream(noises, lambda e, i: e.op is not STOCHASTIC)  # of some node's sampler
        changed: dict[Expr, tuple[Expr, ...]] = {}
        for k, node in enumerate(nodes):
            parts = topological_order(node.expr.args[:1], lambda e: e.args if e in within else ())
            changed |= {e: (mix(e.args[0], source_seeds[k]),) for e in parts if e.op is NOISE}
        for k, e in enumerate(boxes, len(nodes)):
            changed[e] = (*e.args[:2], mix(e.args[2], source_seeds[k]), *e.args[3:])
        # An estimator's own noise belongs to its node's source.
        keys = {node.name: {"key": mix(node.key, source_seeds[k])} for k, node in enumerate(nodes)}
        declared = Input(self.name, source_seeds, (), np.zeros(source_seeds.shape, INT))
        self.graph = with_nodes(transformed(with_settings(graph, keys), changed), declared)


def shapley_effects(
    gradient: Callable[[np.ndarray], np.ndarray], sources: list[str], rng: np.random.Generator, seconds: float
) -> dict[str, ShapleyEffect]:
    """Estimate each source's Shapley effect on `gradient`, which is a function of the sources' seeds.

    The result is empty if there is no variance, or no time for a few random orders.
    """
    deadline = time.monotonic() + seconds
    rows: list[np.ndarray] = []
    while sources and len(rows) < _MOST_ORDERS and time.monotonic() < deadline:
        source_seeds, fresh = rng.integers(2**62, size=(2, len(sources)))
        first, steps, distance = gradient(source_seeds), np.zeros(len(sources)), 0.0
        for k in rng.permutation(len(sources)):
            source_seeds[k] = fresh[k]
            before, distance = distance, np.square(gradient(source_seeds) - first).sum()
            steps[k] = distance - before
        rows.append(steps)
        if len(rows) >= _LEAST_ORDERS and len(rows).bit_count() == 1:
            found = _ratios(np.array(rows))
            if all(effect.stderr < _PRECISE for effect in found):
                break
    return dict(zip(sources, _ratios(np.array(rows)))) if len(rows) > 2 else {}


def _ratios(steps: np.ndarray) -> list[ShapleyEffect]:
    """Return each column's fraction of the total, with the delta method's standard error. A row is one order."""
    totals = steps.sum(1, keepdims=True)
    if not totals.any():
        return []
    ratios, residuals = steps.sum(0) / totals.sum(), Moments()
    residuals.add((steps - ratios * totals) / totals.mean())
    return list(map(ShapleyEffect, ratios.tolist(), residuals.stderr.tolist()))
