"""A finished graph, and which named nodes reach which."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

from scg import limits
from scg.errors import GraphError
from scg.graph.declarations import FEWER_NODES, Cost, Declarations, Input, Node, Param, Scope, Stochastic, stack_steps
from scg.ir.expr import Expr, topological_order
from scg.ir.flow import Flow
from scg.ir.interval import Interval
from scg.ir.ranges import find_ranges

Item = TypeVar("Item")


def members(bits: int, items: Sequence[Item]) -> Iterator[Item]:
    """The items whose bits are set."""
    while bits:
        lowest = bits & -bits
        yield items[lowest.bit_length() - 1]
        bits ^= lowest


class FrozenGraph:
    """A snapshot of the declarations: what is declared later does not reach it."""

    def __init__(self, declared: Declarations) -> None:
        if declared.scope:
            raise GraphError("The graph is in the middle of a loop's step. Finish declaring it first.")
        self.context = declared
        self.nodes = dict(declared.nodes)
        self.scopes = dict(declared.scopes)
        self.tokens = list(declared.frames[0].tokens.values())  # needing these runs every call with state
        self.params = [node for node in self.nodes.values() if isinstance(node, Param)]
        self.stochastic = [node for node in self.nodes.values() if isinstance(node, Stochastic)]
        self.costs = [node for node in self.nodes.values() if isinstance(node, Cost)]
        self.lifted = {node: stack_steps(node.expr, node.scope) for node in self.nodes.values()}
        if len(declared.interned) > limits.OPERATIONS:  # which also holds those of other surrogates' programs
            operations = topological_order([node.expr for node in self.nodes.values()])
            what = f"Up to the {list(self.nodes.values())[-1]}, the graph has {{}} operations"
            limits.check(len(operations), limits.OPERATIONS, what, FEWER_NODES)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not hasattr(FrozenGraph, name)}  # no caches

    @cached_property
    def flow(self) -> Flow:
        roots = [*self.lifted.values(), *self.tokens]
        for node in self.stochastic:
            roots += [node.log_prob] if node.given_baseline is None else [node.log_prob, node.given_baseline]
        return Flow(roots)

    @cached_property
    def ranges(self) -> dict[Expr, Interval]:
        return find_ranges(self.flow)

    @cached_property
    def random(self) -> set[Expr]:
        """What differs between samples."""
        return self.flow.random()

    def scope_of(self, e: Expr) -> Scope:
        return max((self.scopes[loop_id] for loop_id in e.loops), key=len, default=())

    def nearest(self, sources: Sequence[Node]) -> "NodeSets":
        """Which of the sources reach each node without passing another of them."""
        own = {node.expr: 1 << k for k, node in enumerate(sources)}
        bits = self.flow.gather_bits(own, lambda e: e not in own)
        for cost in self.costs:  # which `until` switches off
            for frame in cost.scope:
                bits[cost.expr] |= 0 if frame.active is None else bits[frame.active]
        return NodeSets(sources, bits)

    @cached_property
    def deps(self) -> "NodeSets":
        return self.nearest([node for node in self.nodes.values() if isinstance(node, Input | Stochastic)])

    @cached_property
    def downstream(self) -> "NodeSets":
        own = {self.lifted[node]: 1 << k for k, node in enumerate(self.costs)}
        return NodeSets(self.costs, self.flow.gather_bits(own, lambda e: True, backward=True))


class NodeSets:
    """For each node, a set of nodes. Held as bits, so that long chains cost next to nothing."""

    def __init__(self, nodes: Sequence[Node], bits: dict[Expr, int]) -> None:
        self.nodes, self.bits = nodes, bits

    def of(self, node: Node) -> Iterator[Node]:
        return members(self.bits[node.expr], self.nodes)

    def count(self, node: Node) -> int:
        return self.bits[node.expr].bit_count()


def parents(declared: Declarations) -> dict[Node, list[Node]]:
    """The named nodes that reach each named node through unnamed expressions alone."""
    graph = FrozenGraph(declared)
    nodes = list(graph.nodes.values())
    reach = graph.nearest(nodes)
    return {node: list(reach.of(node)) for node in nodes}
