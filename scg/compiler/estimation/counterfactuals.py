"""Counterfactual costs: what they would have been, had a node taken another value under common random numbers."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Sequence

from scg.compiler.transforms.batch import changed_loops, for_each_value
from scg.errors import GraphError
from scg.graph.declarations import Stochastic
from scg.graph.frozen import members
from scg.ir.expr import INT, Expr, argument, rewrite, topological_order
from scg.ir.flow import Flow, IsLeaf
from scg.ir.ops.elementwise import CAST, exclude
from scg.ir.ops.host import BLACKBOX
from scg.ir.ops.lookup import gather, positions
from scg.ir.ops.loops import CARRY, LOOP, LoopId, make_loop, stack, step_number
from scg.ir.ops.markers import STOCHASTIC
from scg.ir.ops.reductions import MATMUL
from scg.ir.ops.shapes import Rearrangement, broadcast, reshape

OTHER_NOISE = 1  # the bit in `Ancestry` of pathwise draws and black boxes
CHUNK_WORK = 2**13  # of the evaluations that run side by side


def work(expressions: Iterable[Expr]) -> int:
    """Return roughly how many elements one sample computes in these expressions."""

    def own(e: Expr) -> int:
        if isinstance(e.op, Rearrangement) or (e.op is CAST and e.is_float and e.args[0].is_float):
            return 0  # Casts too, so that no choice depends on the graph's dtype.
        return e.size * (1 + e.args[0].shape[-1] // 16 if e.op is MATMUL else 1)

    return sum(own(e) * math.prod(loop_id.planned_length for loop_id in e.loops) for e in expressions)


def check_limit(node: Stochastic, evaluations: int, each: int, limit: int) -> None:
    """Refuse an estimator whose evaluations of the costs would take more than `limit` elements in all."""
    if evaluations * max(each, 1) > limit:
        raise GraphError(
            f"The estimator of the {node} would evaluate its costs {evaluations:,} times, at about {each:,} "
            f'elements each. The limit is {limit:,} elements per sample. Use estimator="score".',
            node.site,
        )


def entry(table: Expr, index: Expr) -> Expr:
    """Return `table[index]`, for a scalar index that is known to be in range."""
    return reshape(gather(table, index, 0), table.shape[1:])


class Ancestry:
    """Which of some stochastic nodes each expression may depend on, as bits in the nodes' order, above `OTHER_NOISE`.

    With it, the work for one node need not visit the rest of the graph.
    """

    def __init__(self, nodes: Sequence[Stochastic], declared: Container[Expr]) -> None:
        self.declared = declared  # the graph's own expressions
        self.bits = {node.name: 2 << k for k, node in enumerate(nodes)}
        self._nodes = nodes
        self._known: dict[Expr, tuple[int, int]] = {}

    def __call__(self, e: Expr) -> int:
        return self._both(e)[0]

    def nearest(self, e: Expr) -> int:
        """Return the bits of those nodes that reach e without passing another of them."""
        return self._both(e)[1]

    def nodes(self, bits: int) -> Iterator[Stochastic]:
        return members(bits >> 1, self._nodes)

    def _both(self, e: Expr) -> tuple[int, int]:
        known = self._known
        for x in () if e in known else topological_order([e], lambda x: () if x in known else x.args):
            if x not in known:
                own = self.bits.get(x.attr, 1) if x.op is STOCHASTIC else int(x.op is BLACKBOX)
                every = near = own
                for arg in x.args:
                    every, near = every | known[arg][0], near | known[arg][1]
                known[x] = every, own if own > 1 else near
        return known[e]

    def counterfactuals(self, roots: Sequence[Expr], node: Stochastic) -> "Counterfactuals":
        """Return the roots as a function of the node's value."""
        bit = self.bits[node.name]
        return Counterfactuals(
            roots, node.expr, lambda e: not e.loops and e.op is not LOOP and not self(e) & bit, self.declared
        )


class Counterfactuals:
    """Some roots, as a function of one expression in them."""

    def __init__(self, roots: Sequence[Expr], source: Expr, is_leaf: IsLeaf, declared: Container[Expr] = ()) -> None:
        """`is_leaf` says where the search may stop: within the roots, and in the `declared` expressions."""
        self.roots, self.source, self.declared = roots, source, declared
        self.flow = flow = Flow(roots, is_leaf)
        self.is_leaf: IsLeaf = lambda e: e is not source and (e in flow.leaves or (e in declared and is_leaf(e)))
        self.affected = self.flow.downstream([source]) & self.flow.upstream(roots)
        self.carries = [e for e in self.flow.order if e.op is CARRY and e in self.affected]
        self.work = work(self.affected)

    @property
    def has_black_box(self) -> bool:
        return any(e.op is BLACKBOX for e in self.affected)

    def _substituted(self, value: Expr, within_support: bool) -> list[Expr]:
        """Return the roots with another value for the source. Unless `within_support`, densities skip that test.

        A loop stays as it is unless a carry that the roots need changes, or it is made from one that does.
        """
        rerun = changed_loops(self.flow, self.carries)
        kept = [*self.flow.leaves, *(loop for loop_id, loop in self.flow.loops.items() if loop_id not in rerun)]
        replaced = {e: e for e in kept} | {self.source: broadcast(value, self.source.shape)}

        def without_support(e: Expr, args: list[Expr]) -> Expr:
            return broadcast(args[1], e.shape) if e.op is exclude and e in self.affected else e.with_args(args)

        return rewrite(self.roots, None if within_support else without_support, replaced)

    def each(
        self,
        count: int,
        value_at: Callable[[Expr], Expr],
        summarise: Callable[[list[Expr]], list[Expr]] | None = None,
        within_support: bool = True,
    ) -> list[Expr]:
        """Return the roots for the values `value_at(0)` to `value_at(count − 1)`, on a leading axis.

        With `summarise`, only what it makes of some evaluations' roots is kept, and they run a few at a time.
        """
        context = self.source.context
        index = argument(context, object(), (), INT)
        roots = self._substituted(value_at(index), within_support)
        chunks = 1 if summarise is None else min(math.ceil(count * self.work / CHUNK_WORK), count)
        size = math.ceil(count / max(chunks, 1))
        step = step_number(LoopId(math.ceil(count / size)), context)
        indices = positions(size, -1) if size == count else (step * size + positions(size, -1)).clip(max=count - 1)
        results = for_each_value(roots, index, indices, self.is_leaf)
        if summarise is None:
            return results
        results = [broadcast(e, (size, *e.shape[1:])) for e in summarise(results)]
        return (
            results if size == count else [stack(make_loop(step), e).reshape(-1, *e.shape[1:])[:count] for e in results]
        )

    def copies_in(self, results: Sequence[Expr]) -> tuple[Flow, list[Expr]]:
        """Return the results' flow, and the draws and black boxes in it that the graph did not have."""
        flow = Flow(results, self.is_leaf)
        needed = flow.upstream(results)
        return flow, [e for e in needed if e.op in (STOCHASTIC, BLACKBOX) and e not in self.declared]
