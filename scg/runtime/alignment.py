"""Refuses labelled arrays whose entries a graph would pair wrongly.

A graph pairs entries by position, where pandas pairs them by label. Nothing is reordered: results come back as bare
arrays, and their order would then differ silently from the caller's.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from scg._utils.labels import AxisLabels, Labels
from scg.errors import GraphError, Site
from scg.graph.declarations import Input, Node, Param, Stochastic
from scg.graph.frozen import FrozenGraph, members
from scg.ir.expr import CONSTANT, Expr, value_of
from scg.ir.ops.linalg import CHOLESKY, SOLVE
from scg.ir.ops.loops import AT_STEP, STACK
from scg.ir.ops.reductions import MATMUL, Reduction

_REMEDY = "Put them in one order, as `b.reindex_like(a)` does, or pass `.to_numpy()` to go by position."


class SourceAxis(NamedTuple):
    """An axis of a parameter, an input, a draw or a constant, with the labels that it was declared with."""

    node: Node | None  # None for a constant
    axis: int
    declared: tuple[AxisLabels, ...]  # several, if equal constants came with different labels


def check_same(ours: AxisLabels, theirs: AxisLabels, what: str, other: str) -> None:
    """Raise `GraphError` if two axes that are paired by position have contradictory labels."""
    if ours.contradicts(theirs):
        raise _refusal(ours, theirs, what, other)


def _refusal(ours: AxisLabels, theirs: AxisLabels, what: str, other: str, site: Site | None = None) -> GraphError:
    """Return the error for two axes whose labels differ, which names the first difference."""
    k = ours.first_difference(theirs) or 0
    other = other.replace("a constant", "another") if what == other else other
    how = "the same labels in another order" if ours.reorders(theirs) else "different labels"
    return GraphError(
        f"{what[0].upper()}{what[1:]} and {other} are paired by position, but have {how}: {ours.at(k)} meets "
        f"{theirs.at(k)} at position {k}. {_REMEDY}",
        site,
    )


def axis_name(axis: int, holder: object) -> str:
    """Name an axis in pandas's words, such as "the columns of input 'x'"."""
    return f"{('the index', 'the columns')[axis] if axis < 2 else f'axis {axis}'} of {holder}"


class Alignment:
    """A dataflow analysis that finds which labelled axes a graph pairs by position.

    It follows each source axis through the operations that keep it. A set of sources is a bit mask.
    """

    def __init__(self, graph: FrozenGraph) -> None:
        self.sources: list[SourceAxis] = []
        self._flow = graph.flow
        self._along: dict[Expr, dict[int, int]] = defaultdict(dict)  # the sources on each axis of an expression
        self._steps: dict[object, int] = defaultdict(int)  # those that each loop steps through
        self._meetings: dict[int, Expr] = {}  # each set of sources that share an axis, and where they first do
        self._by_position = 0  # the sources whose order matters: to a slice, a look-up, a loop or a bare constant
        nodes = {node.expr: node for node in graph.nodes.values() if isinstance(node, Input | Stochastic)}
        for e in self._flow.order:
            if e in nodes:
                self._add_sources(e, nodes[e], [getattr(nodes[e], "labels", {})])
            elif e.op is CONSTANT and e.size > 1 and ((value := value_of(e)) != value.flat[0]).any():
                self._add_sources(e, None, graph.context.constant_labels.of(value))
        for e, labels in graph.context.constant_labels.paired:
            if e in self._flow.users:
                self._add_sources(e, None, [{axis % e.ndim: x for axis, x in labels.items()}])
        self._flow.run_to_fixed_point(self._visit)
        self._partners = [0] * len(self.sources)
        for bits in self._meetings:
            for k in self._indices(bits):
                self._partners[k] |= bits

    def check(self, given: Mapping[str, Labels], drawn: Collection[str] = ()) -> None:
        """Raise `GraphError` if a call would pair entries that have different labels.

        Args:
            given: The labels of each value of the call, by its node's name. They replace the declared ones.
            drawn: The names of the values that are data sets, from which minibatches of rows are drawn at random.
        """
        labels: dict[int, tuple[AxisLabels, ...]] = {}
        replaced = 0  # the sources that take the call's order: a bare parameter stays in the declared one
        for k, (node, axis, declared) in enumerate(self.sources):
            if node is not None and node.name in given:
                own = given[node.name].get(axis)
                replaced |= (own is not None or type(node) is Input) << k
                if axis == 0 and type(node) is Input:  # these may be new rows
                    declared = ()
                declared = declared if own is None or (axis == 0 and node.name in drawn) else (own,)
            if declared:
                labels[k] = declared
        for k in labels:
            self._check_order(k, labels[k], replaced)
        for a, b in itertools.combinations(labels, 2):
            if self._partners[a] >> b & 1:
                # A new batch of one input may leave another at its default, to make predictions say.
                is_new_batch = (replaced >> a & 1) != (replaced >> b & 1) and self._are_rows(a) and self._are_rows(b)
                self._check_pair(a, b, labels, strictly=not is_new_batch)
            elif any(isinstance(self.sources[k].node, Param) for k in self._indices(self._common(a, b))):
                self._check_pair(a, b, labels, strictly=False)

    def _check_order(self, k: int, labels: tuple[AxisLabels, ...], replaced: int) -> None:
        """Refuse a shuffle of the declared labels, unless all that depends on their order is replaced with them."""
        node, _, declared = self.sources[k]
        if node is None:
            for ours, theirs in itertools.combinations(labels, 2):
                if ours.reorders(theirs):
                    raise _refusal(ours, theirs, self._name(k), "that of another with the same values")
        elif declared and labels[0].reorders(declared[0]):
            partners = members(self._partners[k] & ~replaced, self.sources)
            if self._by_position >> k & 1 or any(not isinstance(x.node, Stochastic) for x in partners):
                raise _refusal(labels[0], declared[0], self._name(k), "the declared labels")

    def _check_pair(self, a: int, b: int, labels: Mapping[int, tuple[AxisLabels, ...]], strictly: bool) -> None:
        """Refuse two sources if all their labels contradict, at the line where they first meet."""
        if all(x.contradicts(y, strictly) for x in labels[a] for y in labels[b]):
            site = next((e.site for bits, e in self._meetings.items() if bits >> a & bits >> b & 1), None)
            raise _refusal(labels[a][0], labels[b][0], self._name(a), self._name(b), site)

    def _common(self, a: int, b: int) -> int:
        """Return the sources that are paired with both a and b."""
        return self._partners[a] & self._partners[b]

    def _are_rows(self, k: int) -> bool:
        return self.sources[k].axis == 0 and not isinstance(self.sources[k].node, Param)

    def _name(self, k: int) -> str:
        return axis_name(self.sources[k].axis, self.sources[k].node or "a constant")

    def _indices(self, bits: int) -> Iterator[int]:
        return members(bits, range(len(self.sources)))

    def _add_sources(self, e: Expr, node: Node | None, labels: list[Labels]) -> None:
        """Start a source on each axis of e that has more than one element."""
        long_axes = [axis for axis, size in enumerate(e.shape) if size > 1]
        for count, axis in enumerate(long_axes):
            self._along[e][axis] = self._along[e].get(axis, 0) | 1 << len(self.sources)
            self.sources.append(SourceAxis(node, axis if node else count, tuple(x[axis] for x in labels if axis in x)))

    def _visit(self, e: Expr) -> list[Expr]:
        """Propagate the sources of e's arguments to e. Return its users if it gained any, for the worklist."""
        own, before = self._along[e], dict(self._along[e])
        for i, arg in self._flow.edges[e]:
            kept = {a: a for a in range(arg.ndim)} if e.op is CHOLESKY else e.op.axes(e, i)
            for axis, bits in list(self._along[arg].items()):
                if axis in kept:
                    own[kept[axis]] = own.get(kept[axis], 0) | bits
                elif not (isinstance(e.op, Reduction) or e.op is MATMUL):
                    self._by_position |= bits
        if e.op is MATMUL or e.op is SOLVE:
            left, right = e.args
            self._meet(self._along[left].get(left.ndim - 1, 0) | self._along[right].get(right.ndim - 2, 0), e)
        elif e.op is AT_STEP:
            for loop in e.args[1].loops:
                self._steps[loop] |= self._along[e.args[0]].get(0, 0)
                self._meet(self._steps[loop], e)
        elif e.op is STACK:
            own[0] = self._steps[e.args[0].attr]
        for bits in own.values():
            self._meet(bits, e)
        return [user for _, user in self._flow.users[e]] if own != before else []

    def _meet(self, bits: int, e: Expr) -> None:
        """Record that some sources share an axis at e."""
        if bits.bit_count() > 1:
            self._meetings.setdefault(bits, e)
