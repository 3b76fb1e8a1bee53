"""Scalar formulas over elements of the graph's arrays.

A formula is an ordinary elementwise expression of shape (). Each of its leaves stands for elements of an expression of
the graph, chosen by a static index, so one formula describes a whole array of like tests at all steps of their loops.
Expanding a leaf replaces it by the operation that made it. `emit` turns a formula back into an array of the graph.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from scg.compiler.thresholds import indices
from scg.compiler.thresholds.dependence import NONE, Dependence
from scg.compiler.thresholds.indices import ZERO, Index
from scg.graph.declarations import Frame, Stochastic
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import (
    ARGUMENT,
    BOOL,
    CONSTANT,
    INT,
    Context,
    Expr,
    argument,
    constant,
    rewrite,
    topological_order,
    value_of,
)
from scg.ir.ops import elementwise as ew
from scg.ir.ops.loops import AT_STEP, CARRY, LAST, STACK, TOTAL, Loop, LoopId, carry_parts, runs_in_full, stack
from scg.ir.ops.markers import STOCHASTIC, Marker
from scg.ir.ops.reductions import CUMSUM, LOGSUMEXP, MATMUL, MAX, MIN, SUM, count
from scg.ir.ops.shapes import scalar_of

MOST_UNROLLED = 8  # elements of a reduction that are written out one by one
_MOST_EXPANSIONS = 2000  # for one jump or cost term, after which it counts as unsolvable
_MOST_ADDENDS = 2**24  # in all elements of one sum
_PAIRWISE: dict[object, ew.Elementwise] = {SUM: ew.add, MAX: ew.maximum, MIN: ew.minimum, LOGSUMEXP: ew.logaddexp}

DECISION = Marker("decision")  # within a formula, the result of a jump. attr is its place among a term's jumps.


class Unsolvable(Exception):
    """A jump cannot be solved for a draw. The message says why, as a clause."""


@dataclass(frozen=True, eq=False)
class Element:
    """Elements of an expression of the graph, at some steps of its loops."""

    expr: Expr
    index: Index
    steps: Mapping[LoopId, np.ndarray] = field(default_factory=dict)
    carries_passed: int = 0  # on the way here from the jump

    def of(self, expr: Expr, index: Index | None = None) -> "Element":
        """Return the elements of another expression at the same steps; by default, those that broadcast to these."""
        return replace(
            self, expr=expr, index=indices.broadcast_from(self.index if index is None else index, expr.shape)
        )

    def at(self, loop_id: LoopId, step: np.ndarray) -> "Element":
        return replace(self, steps={**self.steps, loop_id: np.asarray(step)})


@dataclass(frozen=True, eq=False)
class Remainder:
    """A sum without the one addend that holds the latest element of a draw."""

    formula: Expr
    node: Stochastic
    latest: np.ndarray  # of that draw's elements, in the other addends


class Formulas:
    """The leaves of all formulas about one graph."""

    def __init__(self, graph: FrozenGraph) -> None:
        self.graph, self.context = graph, Context(graph.context.dtype)
        self.meanings: dict[Expr, Element | Remainder] = {}
        self.dependence = functools.cache(functools.partial(Dependence, graph))
        self.expansions_left = _MOST_EXPANSIONS
        self._by_key: dict[Hashable, Expr] = {}

    def start_again(self) -> None:
        """Give the next jump or term a budget of its own."""
        self.expansions_left = _MOST_EXPANSIONS

    # --- leaves

    def variable(self, dtype: np.dtype) -> Expr:
        """Return a leaf that stands for nothing yet."""
        return argument(self.context, object(), (), dtype)

    def leaf(self, element: Element) -> Expr:
        """Return the one leaf for these elements. A plain number stands for itself."""
        e = element.expr
        if (number := scalar_of(e)) is not None:
            return constant(number, e.dtype)
        steps = {x.loop.attr: indices.compact(element.steps.get(x.loop.attr, ZERO)) for x in self.graph.scope_of(e)}
        element = replace(element, index=tuple(map(indices.compact, element.index)), steps=steps)
        key = (e, *((i.shape, i.tobytes()) for i in (*steps.values(), *element.index)))
        if key not in self._by_key:
            self._by_key[key] = leaf = self.variable(e.dtype)
            self.meanings[leaf] = element
        return self._by_key[key]

    def array(self, e: Expr) -> Expr:
        """Return the leaf for all elements of an expression at all steps, which lie on leading axes."""
        loop_ids = [frame.loop.attr for frame in self.graph.scope_of(e)]
        index = indices.whole((*(loop_id.length for loop_id in loop_ids), *e.shape))
        return self.leaf(Element(e, index[len(loop_ids) :], dict(zip(loop_ids, index))))

    def static(self, mask: np.ndarray) -> Expr:
        """Return the leaf for a mask that is known when the graph is compiled."""
        return self.array(constant(indices.compact(mask), BOOL))

    def static_value(self, formula: Expr) -> np.ndarray | None:
        """Return the values of a leaf for a constant, or None for any other formula."""
        element = self.meanings.get(formula)
        if isinstance(element, Element) and element.expr.op is CONSTANT:
            return indices.look_up(value_of(element.expr), element.index)
        return value_of(formula) if formula.op is CONSTANT else None

    def leaves(self, *formulas: Expr) -> list[Expr]:
        return [e for e in topological_order(formulas) if e in self.meanings]

    def expression(self, leaf: Expr) -> Expr | None:
        """Return the graph's expression that a leaf stands for. None for a remainder, or for any other formula."""
        meaning = self.meanings.get(leaf)
        return meaning.expr if isinstance(meaning, Element) else None

    def at(self, formula: Expr, index: Index) -> Expr:
        """Return the formula for one element of its array."""
        single = {}
        for leaf in self.leaves(formula):
            if isinstance(x := self.meanings[leaf], Remainder):
                single[leaf] = self.at(x.formula, index)
            else:
                steps = {loop_id: indices.look_up(step, index) for loop_id, step in x.steps.items()}
                single[leaf] = self.leaf(Element(x.expr, tuple(indices.look_up(i, index) for i in x.index), steps))
        return rewrite([formula], replaced=single)[0]

    def expressions(self, formula: Expr) -> Iterator[Expr]:
        """Yield the graph's expressions that a formula reads."""
        for meaning in map(self.meanings.__getitem__, self.leaves(formula)):
            yield from [meaning.expr] if isinstance(meaning, Element) else self.expressions(meaning.formula)

    def latest(self, leaf: Expr, node: Stochastic) -> np.ndarray:
        """Return the greatest of the node's elements that each of the leaf's may depend on. See `Dependence`."""
        meaning = self.meanings[leaf]
        if isinstance(meaning, Element):
            return indices.look_up(
                self.dependence(node).latest(meaning.expr), (*meaning.steps.values(), *meaning.index)
            )
        if meaning.node is node:
            return meaning.latest
        return functools.reduce(np.maximum, (self.latest(x, node) for x in self.leaves(meaning.formula)))

    # --- expansion

    def expanded(self, leaf: Expr, node: Stochastic | None = None) -> Expr:
        """Return a formula for the leaf in terms of its operation's arguments.

        With a `node`, a long sum becomes the addend with that node's latest element, plus a remainder.
        """
        self.expansions_left -= 1
        element = self.meanings[leaf]
        if self.expansions_left < 0:
            raise Unsolvable("the way from the draw to it is too long")
        if isinstance(element, Remainder):
            raise Unsolvable("no one addend of a long sum always decides it")
        e, index = element.expr, element.index
        if isinstance(e.op, ew.Elementwise) and e.op.smoothness.is_declared:
            return e.op.make(*(self.leaf(element.of(arg)) for arg in e.args), attr=e.attr)
        if isinstance(e.op, Marker) and e.op is not STOCHASTIC and (e.op.differentiable(e, 0) or not e.is_float):
            return self.leaf(element.of(e.args[0]))
        if indices.only_moves(e):
            *others, (last, _) = [(self.leaf(element.of(x, i)), inside) for x, i, inside in indices.sources(e, index)]
            return functools.reduce(lambda rest, piece: ew.where(self.static(piece[1]), piece[0], rest), others, last)
        if e.op is AT_STEP:
            return self.leaf(element.of(e.args[0], (element.steps[e.args[1].attr.loop_id], *index)))
        if e.op is STACK:
            return self._at_step(element.of(e.args[1], index[1:]).at(e.args[0].attr, index[0]), e.args[0])
        if e.op is LAST and runs_in_full(e.args[0]) and e.args[0].attr.length:
            loop, update = e.args[0], carry_parts(e.args[0], e.args[1].attr.position)[2]
            return self.leaf(element.of(update).at(loop.attr, np.array(loop.attr.length - 1)))
        if e.op is CARRY:
            return self._carry(element)
        if e.op in _PAIRWISE or e.op in (CUMSUM, MATMUL):
            return self._combination(element, leaf, node)
        raise Unsolvable("it follows another draw" if e.op is STOCHASTIC else f"`{e.op.label(e)}` lies on the way")

    def _at_step(self, element: Element, loop: Expr) -> Expr:
        """In a stack, the steps that a sample does not take are zero, even if other samples keep the loop going."""
        value, frame = self.leaf(element), self.graph.scopes[loop.attr][-1]
        masked = element.expr
        if frame.active is None or (masked.op is ew.where and masked.args[0] is frame.active):
            return value
        return ew.where(self.leaf(element.of(frame.active)), value, constant(0, value.dtype))

    def _carry(self, element: Element) -> Expr:
        """After `until`, nothing reads a carry within its loop. So the update counts as if the loop were active."""
        variable = element.expr.attr
        frame, step = self.graph.scopes[variable.loop_id][-1], element.steps[variable.loop_id]
        init, update = carry_parts(frame.loop, variable.position)[1], while_active(frame, variable.position)
        if not step.any():
            return self.leaf(element.of(init))
        earlier = replace(element.of(update), carries_passed=element.carries_passed + 1)
        start, later = self.leaf(element.of(init)), self.leaf(earlier.at(variable.loop_id, np.maximum(step - 1, 0)))
        return ew.where(self.static(step == 0), start, later)

    def _combination(self, element: Element, leaf: Expr, node: Stochastic | None) -> Expr:
        """Expand a reduction, a running sum or a matrix product."""
        e = element.expr
        size = e.args[0].shape[-1] if e.op is MATMUL else e.shape[e.attr.axis] if e.op is CUMSUM else count(e)
        if 0 < size <= MOST_UNROLLED:
            parts = [self.addend(element, np.array(k)) for k in range(size)]
            return functools.reduce(_PAIRWISE.get(e.op, ew.add), parts)
        if node is None or not size or e.op not in (SUM, CUMSUM, MATMUL):
            raise Unsolvable(f"`{e.op.label(e)}` mixes many elements on the way")
        last, second = self._last_in_running_sum(element, node) or self._last_addend(element, size, node)
        addend = self.addend(element, indices.compact(last))
        remainder = self.variable(e.dtype)
        self.meanings[remainder] = Remainder(leaf - addend, node, second)
        return remainder + addend

    def _last_addend(self, element: Element, size: int, node: Stochastic) -> tuple[np.ndarray, np.ndarray]:
        """Return which addend holds the node's latest element, and the latest in all the others."""
        shape = np.broadcast_shapes(*(i.shape for i in (*element.steps.values(), *element.index)))
        if size * math.prod(shape) > _MOST_ADDENDS:
            raise Unsolvable("it has too many cases")
        every = indices.along(size, -len(shape) - 1)  # on a new leading axis
        latest = functools.reduce(np.maximum, self._latest_in_addends(element, every, node))
        latest = np.broadcast_to(latest, np.broadcast_shapes(latest.shape, every.shape))
        second, first = np.partition(latest, size - 2, 0)[-2:]
        if ((first == second) & (first != NONE)).any():
            raise Unsolvable("one element of the draw enters many addends of a sum")
        return latest.argmax(0), second

    def _last_in_running_sum(self, element: Element, node: Stochastic) -> tuple[np.ndarray, np.ndarray] | None:
        """The same in linear time, if each addend of a forward running sum has a later element than all before it."""
        e, index = element.expr, list(element.index)
        if e.op is not CUMSUM or e.attr.reverse or e.attr.exclusive:
            return None
        last = index[e.attr.axis]
        index[e.attr.axis] = np.maximum(last - 1, 0)
        before = np.where(last > 0, self.latest(self.leaf(element.of(e, tuple(index))), node), NONE)
        return (last, before) if (next(self._latest_in_addends(element, last, node)) > before).all() else None

    def _factors(self, element: Element, k: np.ndarray) -> tuple[list[Element], np.ndarray]:
        """Return the factors of the k-th element that an operation combines, and where that one takes part."""
        e, index, is_used = element.expr, list(element.index), np.ones((), bool)
        if e.op is MATMUL:
            *stack_index, row, column = index
            factors = [element.of(x, (*stack_index, *i)) for x, i in zip(e.args, ((row, k), (k, column)))]
            for x in (x for x in factors if x.expr.op is CONSTANT):
                is_used = indices.look_up(value_of(x.expr), x.index) != 0
            return factors, is_used
        if e.op is CUMSUM:
            distance = (k - index[e.attr.axis]) * (1 if e.attr.reverse else -1)
            index[e.attr.axis], is_used = k, distance >= e.attr.exclusive
        else:
            for axis, i in zip(e.attr, np.unravel_index(k, [e.args[0].shape[a] for a in e.attr])):
                index[axis] = np.asarray(i)
        return [element.of(e.args[0], tuple(index))], is_used

    def addend(self, element: Element, k: np.ndarray) -> Expr:
        """Return the k-th of the elements that an operation combines."""
        factors, is_used = self._factors(element, k)
        product = functools.reduce(ew.multiply, map(self.leaf, factors))
        return product if is_used.all() else ew.where(self.static(is_used), product, constant(0, product.dtype))

    def _latest_in_addends(self, element: Element, k: np.ndarray, node: Stochastic) -> Iterator[np.ndarray]:
        factors, is_used = self._factors(element, k)
        for x in factors:
            steps = (x.steps.get(frame.loop.attr, ZERO) for frame in self.graph.scope_of(x.expr))
            yield np.where(is_used, indices.look_up(self.dependence(node).latest(x.expr), (*steps, *x.index)), NONE)

    def expand(self, formulas: Sequence[Expr], expansion: Callable[[Expr], Expr | None]) -> list[Expr]:
        """Replace each leaf by its `expansion`, and the leaves of that in turn, until it gives None for all."""
        expansions: dict[Expr, Expr | None] = {}

        def inputs(e: Expr) -> Sequence[Expr]:
            if e in self.meanings and expansions.setdefault(e, expansion(e)) is not None:
                return [expansions[e]]  # type: ignore[list-item]
            return e.args

        new: dict[Expr, Expr] = {}
        for e in topological_order(formulas, inputs):
            replacement = expansions.get(e)
            new[e] = e.with_args([new[arg] for arg in e.args]) if replacement is None else new[replacement]
        return [new[e] for e in formulas]

    # --- back to the graph

    def emit(self, formula: Expr, values: Mapping[Expr, Expr] | None = None) -> Expr:
        """Return the formula's array, with some of its leaves or parts replaced by arrays of the graph."""
        new = dict(values or {})
        for e in topological_order([formula], lambda e: () if e in new else e.args):
            if e in new:
                continue
            if e.op is ARGUMENT:
                meaning = self.meanings[e]
                new[e] = self._view(meaning) if isinstance(meaning, Element) else self.emit(meaning.formula)
            else:
                new[e] = new[e.args[0]] if e.op is DECISION else e.with_args([new[arg] for arg in e.args])
        return new[formula]

    def _view(self, element: Element) -> Expr:
        e, index = element.expr, list(element.index)
        for frame in reversed(self.graph.scope_of(e)):
            step = element.steps[frame.loop.attr]
            if step.size == 1:  # One step needs no stack.
                value = ew.where(Loop.of(frame.loop).step == step.item(), ew.cast(e, INT) if e.dtype == BOOL else e, 0)
                e = ew.cast(TOTAL.make(frame.loop, value), e.dtype)
            else:
                e, index = stack(frame.loop, e), [step, *index]
        return indices.take(e, index) if math.prod(e.shape) else e


def while_active(frame: Frame, position: int) -> Expr:
    """Return a carry's update as the user's step returned it, without the test that freezes it after `until`."""
    variable, _, update = carry_parts(frame.loop, position)
    is_frozen = update.op is ew.where and update.args[0] is frame.active and update.args[2] is variable
    return update.args[1] if is_frozen else update
