"""A finished graph, and which named nodes reach which."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, TypeVar

from scg import limits
from scg.errors import GraphError
from scg.graph.declarations import FEWER_NODES, Cost, Declarations, Input, Node, Param, Scope, Stochastic, stack_steps
from scg.ir.expr import Expr, topological_order
from scg.ir.flow import Flow
from scg.ir.interval import Interval
from scg.ir.ops.loops import LoopId
from scg.ir.ranges import find_ranges

Item = TypeVar("Item")


def members(bits: int, items: Sequence[Item]) -> Iterator[Item]:
    """Yield the items whose bits are set."""
    while bits:
        lowest = bits & -bits
        yield items[lowest.bit_length() - 1]
        bits ^= lowest


@dataclass(frozen=True, eq=False, repr=False)
class FrozenGraph:
    """A graph as a value: what is declared later does not reach it. `scg.graph.transform` makes changed copies."""

    context: Declarations  # of its expressions, which also names the user's nodes in errors
    nodes: Mapping[str, Node]
    scopes: Mapping[LoopId, Scope]  # for each loop, the loops around it and then itself
    tokens: Sequence[Expr]  # A program that needs these runs each black box that has state.
    has_black_boxes: bool
    assumed: Mapping[Expr, Interval] = field(default_factory=dict)  # of inputs, in a copy that only proofs see

    def __getstate__(self) -> dict[str, Any]:
        return {x.name: getattr(self, x.name) for x in fields(self)}  # without the caches

    @cached_property
    def params(self) -> list[Param]:
        return [node for node in self.nodes.values() if isinstance(node, Param)]

    @cached_property
    def stochastic(self) -> list[Stochastic]:
        return [node for node in self.nodes.values() if isinstance(node, Stochastic)]

    @cached_property
    def costs(self) -> list[Cost]:
        return [node for node in self.nodes.values() if isinstance(node, Cost)]

    @cached_property
    def stopping_scopes(self) -> list[Scope]:
        """The scopes whose innermost loop has `until`."""
        return [scope for scope in self.scopes.values() if scope[-1].active is not None]

    @cached_property
    def stopping_loops(self) -> list[Expr]:
        """The loops with `until`."""
        return [scope[-1].loop for scope in self.stopping_scopes]

    @cached_property
    def stacked(self) -> dict[Node, Expr]:
        """Each node's values at all steps of its loops."""
        return {node: stack_steps(node.expr, node.scope) for node in self.nodes.values()}

    @cached_property
    def flow(self) -> Flow:
        """The data-flow graph of all nodes, log-probabilities and baselines."""
        roots = [*self.stacked.values(), *self.tokens]
        for node in self.stochastic:
            roots += [node.log_prob, node.log_density]  # which are traced apart, and need share nothing
            roots += [] if node.baseline.expr is None else [node.baseline.expr]
        return Flow(roots)

    @cached_property
    def ranges(self) -> dict[Expr, Interval]:
        """Where each expression's values can lie."""
        return find_ranges(self.flow, given=self.assumed)

    @cached_property
    def random(self) -> set[Expr]:
        """The expressions that differ between samples."""
        return self.flow.random()

    def scope_of(self, e: Expr) -> Scope:
        """Return the loops in whose steps e has a value."""
        return max((self.scopes[loop_id] for loop_id in e.loops), key=len, default=())

    def nearest(self, sources: Sequence[Node]) -> "NodeSets":
        """Find which of the sources reach each node without passing another of them."""
        own = {node.expr: 1 << k for k, node in enumerate(sources)}
        bits = self.flow.gather_bits(own, lambda e: e not in own)
        for cost in self.costs:  # which `until` switches off
            for frame in cost.scope:
                bits[cost.expr] |= 0 if frame.active is None else bits[frame.active]
        return NodeSets(sources, bits)

    @cached_property
    def deps(self) -> "NodeSets":
        """DEPS: the inputs, parameters and draws that reach each node by deterministic paths."""
        return self.nearest([node for node in self.nodes.values() if isinstance(node, Input | Stochastic)])

    @cached_property
    def downstream(self) -> "NodeSets":
        """The costs that each node influences."""
        own = {self.stacked[node]: 1 << k for k, node in enumerate(self.costs)}
        return NodeSets(self.costs, self.flow.gather_bits(own, lambda e: True, backward=True))


class NodeSets:
    """A set of nodes for each node. The sets are bit masks, so that long chains cost next to nothing."""

    def __init__(self, nodes: Sequence[Node], bits: dict[Expr, int]) -> None:
        self.nodes, self.bits = nodes, bits

    def of(self, node: Node) -> Iterator[Node]:
        return members(self.bits[node.expr], self.nodes)

    def count(self, node: Node) -> int:
        return self.bits[node.expr].bit_count()


def freeze(declared: Declarations) -> FrozenGraph:
    """Return the graph as it is now."""
    if declared.scope:
        raise GraphError("The graph is in the middle of a loop's step. Finish declaring it first.")
    nodes = dict(declared.nodes)
    if len(declared.interned) > limits.OPERATIONS:  # which also holds those of other surrogates' programs
        operations = topological_order([node.expr for node in nodes.values()])
        what = f"Up to the {list(nodes.values())[-1]}, the graph has {{}} operations"
        limits.check(len(operations), limits.OPERATIONS, what, FEWER_NODES)
    tokens = list(declared.frames[0].tokens.values())
    return FrozenGraph(declared, nodes, dict(declared.scopes), tokens, bool(declared.black_boxes))


def parents(declared: Declarations) -> dict[Node, list[Node]]:
    """Return the named nodes that reach each named node through unnamed expressions alone."""
    graph = freeze(declared)
    nodes = list(graph.nodes.values())
    reach = graph.nearest(nodes)
    return {node: list(reach.of(node)) for node in nodes}
