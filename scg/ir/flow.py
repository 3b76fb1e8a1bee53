"""The dataflow graph of some expressions, with loops as cycles, and the traversals that analyses share."""

import heapq
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from scg.ir.expr import Expr, topological_order
from scg.ir.ops.host import BLACKBOX
from scg.ir.ops.loops import CARRY, LOOP, LoopId, LoopResult, carry_parts
from scg.ir.ops.markers import STOCHASTIC
from scg.ir.ops.samples import PerSample

EdgeFilter = Callable[[Expr, int], bool]
IsLeaf = Callable[[Expr], bool]


def differentiable(e: Expr, i: int) -> bool:
    """Return whether a derivative passes along input i of e. It serves as an `EdgeFilter`."""
    return e.op.differentiable(e, i)


class Flow:
    """The expressions that some roots depend on, and the edges along which values pass between them.

    The edges are the arguments, with two exceptions. A loop's result takes its value from the body alone. A carry has
    two inputs: number 0 is its initial value, and number 1 its update.

    Attributes:
        order: The expressions, in topological order.
        edges: For each expression, its inputs, as (number, input).
        users: For each expression, those that it is an input of, as (number, user).
    """

    def __init__(self, roots: Sequence[Expr], is_leaf: IsLeaf | None = None) -> None:
        """Expressions for which `is_leaf` holds are taken to have no inputs."""
        self.order = topological_order(roots, is_leaf and (lambda e: () if is_leaf(e) else e.args))
        self.leaves = set(filter(is_leaf, self.order)) if is_leaf else set()
        self.loops: dict[LoopId, Expr] = {e.attr: e for e in self.order if e.op is LOOP}
        self.edges: dict[Expr, Sequence[tuple[int, Expr]]] = {}
        self.users: dict[Expr, list[tuple[int, Expr]]] = {e: [] for e in self.order}
        for e in self.order:
            self.edges[e] = () if e in self.leaves else self._edges(e)
            for i, source in self.edges[e]:
                self.users[source].append((i, e))

    @cached_property
    def position(self) -> dict[Expr, int]:
        return {e: k for k, e in enumerate(self.order)}

    def _edges(self, e: Expr) -> Sequence[tuple[int, Expr]]:
        if e.op is CARRY:
            loop = self.loops.get(e.attr.loop_id)
            return () if loop is None else tuple(enumerate(carry_parts(loop, e.attr.position)[1:]))
        if isinstance(e.op, LoopResult):
            return ((1, e.args[1]),)
        return () if e.op is LOOP else tuple(enumerate(e.args))

    def upstream(self, starts: Iterable[Expr], along: EdgeFilter | None = None) -> set[Expr]:
        """Return the starts, and all that reaches them by edges for which `along(user, i)` holds."""
        found = set(starts)
        pending = list(found)
        while pending:
            e = pending.pop()
            for i, source in self.edges[e]:
                if source not in found and (along is None or along(e, i)):
                    found.add(source)
                    pending.append(source)
        return found

    def downstream(self, starts: Iterable[Expr], along: EdgeFilter | None = None) -> set[Expr]:
        """Return the starts, and all that they reach by edges for which `along(user, i)` holds."""
        found = {e for e in starts if e in self.users}
        pending = list(found)
        while pending:
            for i, user in self.users[pending.pop()]:
                if user not in found and (along is None or along(user, i)):
                    found.add(user)
                    pending.append(user)
        return found

    def random(self) -> set[Expr]:
        """Return the stochastic nodes and black boxes of a declared graph, and all that they reach.

        Once passes have replaced the nodes by their samplers, use `per_sample`.
        """
        return self.downstream(e for e in self.order if e.op is STOCHASTIC or e.op is BLACKBOX)

    def per_sample(self) -> set[Expr]:
        """Return what differs between samples: noise, black boxes, rows of data, and all that they reach."""
        return self.downstream(e for e in self.order if isinstance(e.op, PerSample))

    def run_to_fixed_point(self, visit: Callable[[Expr], Iterable[Expr]], backward: bool = False) -> None:
        """Run a worklist algorithm: visit each expression in order, and again whichever ones `visit` returns."""
        order = self.order[::-1] if backward else self.order
        position = {e: k for k, e in enumerate(order)}
        queue, queued = list(range(len(order))), [True] * len(order)
        while queue:
            k = heapq.heappop(queue)
            queued[k] = False
            for e in visit(order[k]):
                if not queued[position[e]]:
                    queued[position[e]] = True
                    heapq.heappush(queue, position[e])

    def gather_bits(
        self, own: dict[Expr, int], passes: Callable[[Expr], bool], backward: bool = False
    ) -> dict[Expr, int]:
        """Return for each expression the union of the bit sets in `own` that reach it.

        Bits travel on only through expressions for which `passes` holds.
        """
        arriving = dict.fromkeys(self.order, 0)
        onward = self.edges if backward else self.users

        def visit(e: Expr) -> Iterable[Expr]:
            leaving = own.get(e, 0) | (arriving[e] if passes(e) else 0)
            for _, other in onward[e] if leaving else ():
                if leaving & ~arriving[other]:
                    arriving[other] = arriving[other] | leaving if arriving[other] else leaving
                    yield other

        self.run_to_fixed_point(visit, backward)
        return arriving
