"""A graph as marks and arrows: its named nodes, and squares for the unnamed work between them.

Work that serves one cost or named square alone is a part of it, and a sampler is a part of its circle.
The rest is grouped by the marks that it serves. So named nodes reach each other just as in the graph.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

from scg.display.diagram import Arrow, Cluster, Diagram, Mark
from scg.display.formula import PLAIN
from scg.display.plates import plates
from scg.display.text import first_few, shortened, visible
from scg.graph.declarations import Cost, Frame, Node, Scope, Stochastic
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import CONSTANT, Expr
from scg.ir.flow import Flow
from scg.ir.ops import elementwise as ew
from scg.ir.ops.host import BLACKBOX
from scg.ir.ops.loops import AT_STEP, CARRY, LoopResult
from scg.ir.ops.markers import NAMED, Marker
from scg.ir.ops.shapes import BROADCAST, RESHAPE, SLICE, TRANSPOSE

LONGEST_SUBSCRIPT = 28  # characters of a name within Q̂, b or a term
_MOVES = (ew.CAST, BROADCAST, RESHAPE, SLICE, TRANSPOSE, AT_STEP)  # which compute nothing
_SIGNS = {"add": "+", "subtract": "−", "negative": "−", "multiply": "×", "divide": "/", "matmul": "@"}
_SIGNS |= {"less": "<", "less_equal": "≤"}


class Outline:
    """The diagram of a graph, with a mark for each baseline that the user gave a node in `with_baseline`.

    Attributes:
        marks: The mark of each named node.
        baselines: The mark of each such baseline, by its stochastic node.
        diagram: All marks and arrows.
    """

    def __init__(self, graph: FrozenGraph, costs: Sequence[Cost], with_baseline: Iterable[Stochastic]) -> None:
        self.graph = graph
        frames = [scope[-1] for scope in graph.scopes.values()]
        self._untils = {frame.active: frame for frame in frames if frame.active is not None}
        given = {
            node: NAMED.make(node.baseline.expr, attr=("baseline", node.name), context=graph.context)
            for node in with_baseline
            if node.baseline.expr is not None and node.baseline.expr.op is not CONSTANT
        }
        self._flow = Flow([*graph.stacked.values(), *graph.tokens, *given.values(), *(f.loop for f in frames)])
        self.marks = {node: _named(node) for node in graph.nodes.values()}
        self.baselines = {node: _baseline(node) for node in given}
        self._anchors = self._find_anchors({given[node]: mark for node, mark in self.baselines.items()})
        self._mark_of = self._with_work()  # each expression's, unless it only passes a value on
        for mark, clusters in plates(graph, costs, self._flow, self._mark_of).items():
            mark.clusters += clusters
        self.diagram = Diagram(list(dict.fromkeys(self._mark_of.values())), list(dict.fromkeys(self._arrows())))

    def results(self) -> Iterator[tuple[Expr, Mark]]:
        """Yield the expressions whose values are used outside their marks, each with its mark."""
        for e, mark in self._mark_of.items():
            if e in self._anchors or any(self._mark_of.get(user) is not mark for _, user in self._flow.users[e]):
                yield e, mark

    def highlight(self, node: Node, costs: Collection[Cost]) -> None:
        """Emphasise a node, and shade its DEPS and those of `costs` that are downstream of it."""
        name, reached = visible(node.name), set(self.graph.downstream.of(node)).intersection(costs)
        shaded = {"deps": list(self.graph.deps.of(node)), "downstream": reached}
        self.marks[node].chosen = True
        for shade, nodes in shaded.items():
            for other in nodes:
                self.marks[other].shade = shade
        self.diagram.captions += [
            ("deps", f"DEPS of {name}{'' if shaded['deps'] else ': none'}"),
            ("downstream", f"Costs downstream of {name}{'' if reached else ': none'}"),
        ]

    def _find_anchors(self, baselines: dict[Expr, Mark]) -> dict[Expr, Mark | None]:
        """Return the expressions at which unnamed work ends, with their marks. A loop's result has none."""
        anchors: dict[Expr, Mark | None] = {node.expr: mark for node, mark in self.marks.items()}
        anchors.update(baselines)
        for e, frame in self._untils.items():
            anchors[e] = Mark("control", ["until"], clusters=_loops(self.graph.scopes[frame.loop.attr]))
        used = self._flow.upstream([*anchors, *self.graph.tokens])
        for e in filter(used.__contains__, self._flow.order):
            if e.op is BLACKBOX:
                function = visible(str(getattr(e.attr.box.function, "__name__", "")))
                anchors[e] = Mark("black box", [function or "?"], ["black box"], self._loops_of(e))
            elif e.op is CARRY and e.attr.loop_id in self.graph.scopes:
                anchors[e] = Mark("control", ["carry"], _shape(e), self._loops_of(e))
            elif isinstance(e.op, LoopResult) and e.args[0].attr in self.graph.scopes:
                anchors[e] = None
        return anchors

    def _with_work(self) -> dict[Expr, Mark]:
        """Return the mark of each expression, with unnamed work grouped by the anchors that it serves."""
        anchors, flow = self._anchors, self._flow
        ends = list(anchors)
        served = flow.gather_bits({e: 1 << k for k, e in enumerate(ends)}, lambda e: e not in anchors, backward=True)
        given = (r.value for node in self.graph.stochastic for r in node.distribution.requirements)
        arguments = flow.upstream(filter(flow.edges.__contains__, given), lambda e, _: e not in anchors)
        marks = {e: mark for e, mark in anchors.items() if mark}
        groups: dict[Hashable, list[Expr]] = {}
        fed = flow.downstream(anchors)
        for e in flow.order:
            if e in anchors or e not in fed or not served[e]:
                continue
            end = ends[served[e].bit_length() - 1]
            only = anchors[end] if served[e].bit_count() == 1 and end.op not in (CARRY, BLACKBOX) else None
            if only and not (only.kind == "stochastic" and e in arguments):
                marks[e] = only
            else:
                groups.setdefault((served[e], self._loops_of(e)), []).append(e)
        for group in groups.values():
            if steps := [e for e in group if not self._passes_on(e)]:
                marks |= dict.fromkeys(group, Mark("work", [], _operations(steps), self._loops_of(group[0])))
        return marks

    def _arrows(self) -> Iterator[Arrow]:
        """Yield the arrows between marks, which pass through expressions that have no mark."""
        sources: dict[Expr, Iterable[Mark]] = {}
        for e in self._flow.order:
            inputs = (mark for _, x in self._flow.edges[e] for mark in sources.get(x, ()))
            sources[e] = [self._mark_of[e]] if e in self._mark_of else dict.fromkeys(inputs)
        for e, head in self._mark_of.items():
            for i, source in self._flow.edges[e]:
                carried = e.op is CARRY and e in self._anchors and i == 1
                yield from (Arrow(tail, head, carried) for tail in sources[source] if tail is not head)
        for node, baseline in self.baselines.items():
            yield Arrow(baseline, self.marks[node])
        for cost in self.graph.costs:
            yield from (Arrow(self._mark_of[f.active], self.marks[cost]) for f in cost.scope if f.active is not None)

    def _passes_on(self, e: Expr) -> bool:
        """Return whether e only moves, annotates or masks a value, and so deserves no mark of its own."""
        return isinstance(e.op, Marker) or e.op in _MOVES or (e.op is ew.where and e.args[0] in self._untils)

    def _loops_of(self, e: Expr) -> tuple[Cluster, ...]:
        """Return the clusters of the user's loops around e. Loops inside NumPy functions are left out."""
        return _loops(max((self.graph.scopes.get(loop_id, ()) for loop_id in e.loops), key=len, default=()))


def _named(node: Node) -> Mark:
    shape = _shape(node.expr)
    if isinstance(node, Stochastic):
        notes = [visible(type(node.distribution).__name__), *shape]
    else:
        notes = shape if type(node) is Node else [" ".join([node.kind, *shape])]
    return Mark(node.kind, [visible(node.name)], notes, _loops(node.scope), [node])


def _baseline(node: Stochastic) -> Mark:
    title = PLAIN.baseline.format(shortened(visible(node.name), LONGEST_SUBSCRIPT))
    return Mark("baseline", [title], ["baseline"], _loops(node.scope))


def _shape(e: Expr) -> list[str]:
    return [str(list(e.shape))] if e.shape else []


def _loops(scope: Scope) -> tuple[Cluster, ...]:
    return tuple(Cluster(f"loop, {_steps(frame)}", True, frame) for frame in scope)


def _steps(frame: Frame) -> str:
    """Return the words for a loop's length."""
    length = frame.loop.attr.length
    if frame.loop.attr.horizon:
        return "until it stops"
    return f"{'' if frame.active is None else 'up to '}{length:,} step{'s' * (length != 1)}"


def _operations(work: Sequence[Expr]) -> list[str]:
    """Return a hint of what a square computes: its signs on one line, then its first functions.

    If there is any work on floats, that on indices and masks is left out.
    """
    steps = [e.op.display_name for e in [e for e in work if e.is_float] or work]
    signs = " ".join(list(dict.fromkeys(_SIGNS[step] for step in steps if step in _SIGNS))[:4])
    return [signs] * bool(signs) + first_few(dict.fromkeys(step for step in steps if step not in _SIGNS), most=2)
