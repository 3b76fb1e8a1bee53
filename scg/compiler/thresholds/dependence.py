"""Which elements of one draw each element of each expression can depend on.

The draw's elements are numbered in the order of its loops' steps, and then in C order. One number for each element of
an expression is enough: the greatest that can reach it. A jump is solved for the greatest that reaches it, and whatever
has a smaller number then stays fixed as that one moves.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from scg.compiler.thresholds import indices
from scg.compiler.thresholds.indices import Index
from scg.graph.declarations import Scope, Stochastic
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import CONSTANT, Expr, topological_order, value_of
from scg.ir.ops.elementwise import Elementwise
from scg.ir.ops.loops import AT_STEP, CARRY, LAST, STACK, LoopResult, carry_parts
from scg.ir.ops.markers import Marker
from scg.ir.ops.reductions import CUMSUM, MATMUL, Reduction
from scg.ir.ops.running import ACCUMULATE

NONE = -1  # for an element that the draw does not reach
_MOST_PRODUCTS = 2**20  # in a matrix product whose constant zeros are looked at


class Dependence:
    """For one stochastic node. Its arrays have an axis for each loop around an expression, and then its own axes."""

    def __init__(self, graph: FrozenGraph, node: Stochastic) -> None:
        self.graph, self.node = graph, node
        self.shape = (*(frame.loop.attr.length for frame in node.scope), *node.expr.shape)
        self._reached = graph.flow.downstream([node.expr])
        self._latest: dict[Expr, np.ndarray] = {}
        self._is_reached: dict[Expr, bool] = {}  # for expressions that are new to the graph

    def reaches(self, e: Expr) -> bool:
        """Whether any element of the draw, at any step, may reach e."""
        declared, known = self.graph.flow.users, self._is_reached
        if e in declared:
            return e in self._reached
        for x in topological_order([e], lambda x: () if x in declared or x in known else _inputs(x)):
            if x not in known:
                known[x] = x in self._reached if x in declared else any(known[arg] for arg in _inputs(x))
        return known[e]

    def latest(self, e: Expr) -> np.ndarray:
        """Return the greatest number that may reach each element of e at each step, or `NONE`."""

        def inputs(x: Expr) -> tuple[Expr, ...]:
            is_known = x in self._latest or x is self.node.expr or not self.reaches(x)
            return (
                () if is_known else carry_parts(x.args[0], x.args[1].attr.position)[1:] if x.op is LAST else _inputs(x)
            )

        for x in topological_order([e], inputs):
            if x not in self._latest:
                found = self._of(x) if self.reaches(x) else np.full((), NONE)
                rank = len(self.graph.scope_of(x)) + x.ndim
                self._latest[x] = found.reshape((1,) * (rank - found.ndim) + found.shape)
        return self._latest[e]

    def _of(self, e: Expr) -> np.ndarray:
        scope = self.graph.scope_of(e)
        if e is self.node.expr:
            return np.arange(math.prod(self.shape)).reshape(self.shape)
        if e.op is CARRY:
            return self._of_carry(e, scope)
        steps = tuple(indices.along(frame.loop.attr.length, k - len(scope) - e.ndim) for k, frame in enumerate(scope))
        index = indices.whole(e.shape)
        if isinstance(e.op, Elementwise | Marker) and all(arg.ndim <= e.ndim for arg in e.args):
            return _greatest([self._aligned(arg, scope, e.ndim) for arg in e.args])
        if indices.only_moves(e):
            sources = indices.sources(e, index)
            return _greatest([np.where(inside, self._at(x, steps, i), NONE) for x, i, inside in sources])
        if e.op is AT_STEP:
            loop = [frame.loop_id for frame in scope].index(e.args[1].attr.loop_id)
            return self._at(e.args[0], steps, (steps[loop], *index))
        if e.op is STACK or e.op is LAST:
            body = self.graph.scopes[e.args[0].attr]
            parts = [e.args[1]] if e.op is STACK else carry_parts(e.args[0], e.args[1].attr.position)[1:]
            found = _greatest([self._aligned(x, body, e.args[1].ndim) for x in parts])
            unshared = tuple(range(len(scope), len(body) - (e.op is STACK)))
            return found.max(unshared) if unshared else found
        arg = self._aligned(e.args[0], scope, e.args[0].ndim) if e.args else np.full((), NONE)
        if isinstance(e.op, Reduction):
            return arg.max(e.attr, keepdims=True)
        if e.op in (CUMSUM, ACCUMULATE):
            order = np.s_[::-1] if e.attr.reverse else np.s_[:]
            running = np.maximum.accumulate(np.moveaxis(arg, e.attr.axis, 0)[order])
            return np.moveaxis(running[order], 0, e.attr.axis)
        if e.op is MATMUL:
            return _greatest([self._through_product(e, side, scope) for side in range(2)])
        return self._anywhere_in(_inputs(e), scope, e.ndim)

    def _through_product(self, e: Expr, side: int, scope: Scope) -> np.ndarray:
        own, other = self._aligned(e.args[side], scope, e.ndim), e.args[1 - side]
        if other.op is not CONSTANT or own.size * other.size > _MOST_PRODUCTS:
            return own.max(-1 - side, keepdims=True)
        is_used = value_of(other) != 0
        left, right = (is_used, own) if side else (own, is_used)
        left, right = left[..., None], right[..., None, :, :]
        return (np.where(left, right, NONE) if side else np.where(right, left, NONE)).max(-2)

    def _of_carry(self, e: Expr, scope: Scope) -> np.ndarray:
        """A carry may hold whatever has entered its loop before this step."""
        depth, trailing = len(scope), (1,) * e.ndim
        if self.node.scope[:depth] == scope:
            firsts = np.arange(math.prod(self.shape[:depth])) * math.prod(self.shape[depth:])
            return (firsts - 1).reshape(self.shape[:depth] + trailing)
        loop_id = e.attr.loop_id

        def is_inside(x: Expr) -> bool:
            return self.graph.scope_of(x)[:depth] == scope

        def is_fed(x: Expr) -> bool:
            return x.op is AT_STEP and x.args[1].attr.loop_id is loop_id and not is_inside(x.args[0])

        body = list(filter(self.reaches, self.graph.flow.upstream([e], lambda x, i: is_inside(x) and not is_fed(x))))
        fed, others = list(filter(is_fed, body)), [x for x in body if not is_inside(x)]
        if depth > 1:
            return self._anywhere_in([*(x.args[0] for x in fed), *others], scope[:-1], 1 + e.ndim)
        by_step = np.broadcast_to(self._anywhere_in(fed, scope, 0), loop_id.length)
        earlier = np.concatenate([[NONE], np.maximum.accumulate(by_step)[:-1]])
        return np.maximum(earlier, self._anywhere_in(others, (), 0)).reshape(earlier.shape + trailing)

    def _anywhere_in(self, inputs: Sequence[Expr], scope: Scope, ndim: int) -> np.ndarray:
        """Return the greatest number in any element of the inputs, at each step of the scope."""
        found = [np.full((1,) * (len(scope) + ndim), NONE)]
        for x in inputs:
            shared = sum(a is b for a, b in zip(scope, self.graph.scope_of(x)))
            own = self.latest(x)
            own = own.max(tuple(range(shared, own.ndim)), initial=NONE)
            found.append(own.reshape(own.shape + (1,) * (len(scope) - shared + ndim)))
        return _greatest(found)

    def _aligned(self, x: Expr, scope: Scope, ndim: int) -> np.ndarray:
        """Return x's array with the axes of an expression of this scope and rank."""
        found, depth = self._latest[x], len(self.graph.scope_of(x))
        return found.reshape(found.shape[:depth] + (1,) * (len(scope) - depth + ndim - x.ndim) + found.shape[depth:])

    def _at(self, x: Expr, steps: Index, index: Index) -> np.ndarray:
        return indices.look_up(self._latest[x], (*steps[: len(self.graph.scope_of(x))], *index))


def _inputs(e: Expr) -> tuple[Expr, ...]:
    return e.args[1:] if isinstance(e.op, LoopResult) else e.args


def _greatest(arrays: list[np.ndarray]) -> np.ndarray:
    reached = [x for x in arrays if x.size != 1 or x.item() != NONE]
    return functools.reduce(np.maximum, reached or arrays or [np.full((), NONE)])
