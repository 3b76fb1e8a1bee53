"""Finds plates: the axes along which a draw's elements share no cost, and the marks that keep them apart."""

from collections.abc import Iterator, Sequence

from scg.compiler.analysis.influence import Influence, separate_axes
from scg.compiler.analysis.terms import split_terms
from scg.display.diagram import Cluster, Mark
from scg.graph.declarations import Cost, Stochastic
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import Expr
from scg.ir.flow import Flow

ExprAxis = tuple[Expr, int]


def plates(
    graph: FrozenGraph, costs: Sequence[Cost], flow: Flow, mark_of: dict[Expr, Mark]
) -> dict[Mark, tuple[Cluster, ...]]:
    """Return the plates around each mark, the one with the most marks first."""
    independent = dict.fromkeys(_independent_axes(graph, costs))
    found: list[tuple[Cluster, set[Mark]]] = []
    seen: set[ExprAxis] = set()
    for e, axis in independent:
        if (e, axis) not in seen:
            axes, mixing = _follow((e, axis), flow)
            seen |= axes
            drawn = {mark_of[x] for x, a in axes if (x, a) in independent}
            others = {mark_of[x] for x, _ in axes if x in mark_of and mark_of[x].kind != Stochastic.kind}
            members = drawn | (others - {mark_of.get(x) for x in mixing})
            found.append((Cluster(f"{e.shape[axis]:,} independent", False, len(found)), members))
    clusters: dict[Mark, tuple[Cluster, ...]] = {}
    for cluster, members in sorted(found, key=lambda plate: -len(plate[1])):
        clusters |= {mark: (*clusters.get(mark, ()), cluster) for mark in members}
    return clusters


def _independent_axes(graph: FrozenGraph, costs: Sequence[Cost]) -> Iterator[ExprAxis]:
    """Yield each draw's axes along which no two elements reach the same element of a cost term."""
    arrays = [node for node in graph.stochastic if node.log_prob.size > 1]
    if not arrays:
        return
    influence = Influence([t.value for t in split_terms([graph.stacked[cost] for cost in costs], graph.random)])
    for node in arrays:
        reach, steps = influence.regions(node, pool=False), len(node.scope)
        shared = {link.axis for region in reach for link in region if link.later or link.shift}
        yield from (
            (node.expr, a - steps) for a in sorted(separate_axes(reach) - shared if reach else ()) if a >= steps
        )


def _follow(start: ExprAxis, flow: Flow) -> tuple[set[ExprAxis], set[Expr]]:
    """Return the same axis in all expressions upstream and downstream, and the expressions that mix along it."""
    axes, mixing, pending = {start}, set(), [start]
    while pending:
        e, axis = pending.pop()
        linked = [(x, a) for i, x in flow.edges[e] for a, b in e.op.axes(e, i).items() if b == axis and x.shape[a] > 1]
        for i, user in flow.users[e]:
            if axis in (kept := user.op.axes(user, i)):
                linked.append((user, kept[axis]))
            else:
                mixing.add(user)
        pending += set(linked) - axes
        axes.update(linked)
    return axes, mixing
