"""Finds the expected cost from the graph's values alone, with no estimator, derivative or marginalisation."""

import math
from collections.abc import Sequence

import numpy as np

from scg.compiler.analysis.terms import total
from scg.distributions.base import Distribution
from scg.estimators import Estimator
from scg.estimators.enumeration import outcome_count
from scg.graph.declarations import Cost, Stochastic, stack_steps
from scg.graph.frozen import FrozenGraph
from scg.graph.transform import named, with_nodes
from scg.ir.expr import FLOAT64, Expr
from scg.ir.ops.elementwise import cast
from scg.ir.ops.host import BLACKBOX
from scg.runtime.signature import Values
from scg.surrogate import Surrogate
from scg.uncertainty.plain_sampling import block_size

_MOST_OUTCOMES, _MOST_BLOCKS = 2**16, 16


def is_user_defined(thing: Distribution | Estimator) -> bool:
    """Return whether an object's class comes from outside scg."""
    return not type(thing).__module__.startswith("scg.")


def total_cost(graph: FrozenGraph, costs: Sequence[Cost]) -> Expr:
    """Return the sum of the costs over all their elements and steps, in float64."""
    return total([cast(graph.stacked[cost], FLOAT64) for cost in costs], FLOAT64)


class SampledReference:
    """Samples the total cost. One seed gives the same noise at all parameters: common random numbers."""

    def __init__(self, graph: FrozenGraph, costs: Sequence[Cost], samples: int, sampling: str) -> None:
        node = named(graph, "cost", total_cost(graph, costs))
        self.samples, self._name = samples, node.name
        self._surrogate = Surrogate(with_nodes(graph, node), samples, None, None, 0, sampling, "native")

    def __call__(self, params: Values, inputs: Values, seed: int) -> np.ndarray:
        """Return each sample's cost. Their mean estimates the expected cost."""
        return self._surrogate.sample(params, inputs, seed, names=[self._name])[self._name]


class EnumeratedReference:
    """Runs the graph once for each joint outcome of all its draws. `samples` is the number of outcomes."""

    def __init__(self, graph: FrozenGraph, costs: Sequence[Cost], nodes: Sequence[Stochastic]) -> None:
        counts = [_count(node) for node in nodes for _ in range(math.prod(node.stacked_shape))]
        self.samples = math.prod(counts)
        digits, self._given, used = np.arange(self.samples), {}, []
        for node in nodes:
            size, count = math.prod(node.stacked_shape), _count(node)
            digits, own = np.divmod(digits, count**size)
            index = (own[:, None] // count ** np.arange(size) % count).reshape(self.samples, *node.stacked_shape)
            low = np.min(node.distribution.bounds()[0])
            self._given[node.name] = np.eye(count)[index] if node.distribution.event_shape else index + low
            # A step after `until` is counted once for each of its outcomes, so each gets an equal part.
            used.append(stack_steps(cast(node.log_prob, FLOAT64) + math.log(count), node.scope))
        cost = total_cost(graph, costs)
        added = named(graph, "cost", cost), named(graph, "weight", np.exp(total(used, FLOAT64)))
        self._names = [node.name for node in added]
        self._surrogate = Surrogate(with_nodes(graph, *added), self.samples, None, None, 0, "iid", "native")

    def outcomes(self, params: Values, inputs: Values) -> tuple[np.ndarray, np.ndarray]:
        """Return each outcome's cost, and its probability times the number of outcomes."""
        costs, weights = self._surrogate.sample(params, inputs, 0, self._given, self._names).values()
        return np.where(weights > 0, costs, 0), weights

    def __call__(self, params: Values, inputs: Values, seed: int) -> np.ndarray:
        """Return each outcome's weighted cost. Their mean is the expected cost, whatever the seed."""
        return np.multiply(*self.outcomes(params, inputs))


def _count(node: Stochastic) -> int:
    """Return the number of outcomes of one element of a node, or 0 if they cannot be listed.

    A user-defined distribution gives 0 too, as only its draws can test its density.
    """
    return 0 if is_user_defined(node.distribution) else outcome_count(node.distribution) or 0


def enumerated_reference(graph: FrozenGraph, costs: Sequence[Cost]) -> EnumeratedReference | None:
    """Return the exact reference, or None unless all that is random is discrete and has few joint outcomes."""
    needed = graph.flow.upstream([*(graph.stacked[cost] for cost in costs), *graph.tokens])
    nodes = [node for node in graph.stochastic if node.expr in needed]
    if not all(map(_count, nodes)) or any(
        e.op is BLACKBOX and (e.attr.box.takes_rng or e.attr.box.state) for e in needed
    ):
        return None
    bits = sum(math.prod(node.stacked_shape) * math.log2(_count(node)) for node in nodes)
    most = min(_MOST_OUTCOMES, _MOST_BLOCKS * block_size(graph))
    return EnumeratedReference(graph, costs, nodes) if bits <= math.log2(most) else None
