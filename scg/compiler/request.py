"""What the compiler is asked for: the input of its first stage."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from scg.compiler.transforms.sampling import SCHEMES, Sampling
from scg.graph.declarations import Cost, Param
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import Expr


@dataclass(frozen=True, eq=False)
class Request:
    """A graph, with the derivative that is wanted of it and the samples to estimate that from."""

    graph: FrozenGraph
    costs: Sequence[Cost]  # whose expected sum is the objective
    wrt: Sequence[Param]
    samples: int
    sampling: str = "iid"
    order: int = 1  # of the derivative
    # What a pilot run may decide, besides the sampling scheme.
    scored: frozenset[str] = frozenset()  # the nodes whose pathwise derivative is too steep to use
    critics: bool = False  # whether score-function nodes subtract a fitted prediction of their costs

    @property
    def dtype(self) -> np.dtype:
        return self.graph.context.dtype

    @property
    def scheme(self) -> type[Sampling]:
        return SCHEMES[self.sampling]

    @property
    def stacked_costs(self) -> list[Expr]:
        """The selected costs, at all steps of their loops."""
        return [self.graph.stacked[cost] for cost in self.costs]

    def on(self, graph: FrozenGraph) -> "Request":
        """Return the same request of a transformed graph, whose nodes have the same names."""
        nodes: Any = graph.nodes
        costs, wrt = [nodes[cost.name] for cost in self.costs], [nodes[param.name] for param in self.wrt]
        return replace(self, graph=graph, costs=costs, wrt=wrt)
