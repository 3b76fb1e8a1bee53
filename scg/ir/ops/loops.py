"""Loops.

A loop's body is ordinary expressions over its variables. Whatever does not depend on those variables lies outside the
loop, so hoisting needs no pass, and a rewrite runs through a body like anywhere else. Each result (`LAST`, `STACK`,
`TOTAL`, `STEPS`) is an expression of its own, so any pass can add one.

One `LoopId` must stand for one loop, so a pass that changes a loop gives it a new id.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from scg.ir.expr import BOOL, INT, Context, Expr, Primitive, Shape, Type, constant
from scg.ir.interval import Interval
from scg.ir.ops.shapes import move_axis
from scg.ir.smoothness import (
    SMOOTH,
)

FIRST_HORIZON = 64


@dataclass(frozen=True, eq=False)
class LoopId:
    """The identity that ties a loop to its variables. Two are never equal."""

    length: int
    parent: "LoopId | None" = None  # the loop in whose body the user wrote this one
    reverse: bool = False
    parallel: bool = False  # the steps are independent, and their results only stacked
    backward: bool = False  # it passes cotangents back through another loop
    # Set if the user gave no length. `length` is then the current capacity, and this is the key under which it grows.
    horizon: object = None

    @property
    def planned_length(self) -> int:
        """The length on which the compiler bases its choices. It stays as an open-ended loop's capacity grows."""
        return FIRST_HORIZON if self.horizon else self.length


class LoopVariableAttr(NamedTuple):
    loop_id: LoopId
    position: int | None  # among the loop's carries; None for the step number
    shape: Shape
    dtype: np.dtype


class _Variable(Primitive):
    """A variable of a loop: its step number, or a carry."""

    ignores_leading_axes = True
    smoothness = SMOOTH
    attr_type = LoopVariableAttr
    folds = False

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        return attr.shape, attr.dtype

    def free_loops(self, args: Sequence[Expr], attr: Any) -> frozenset[Any]:
        return frozenset([attr.loop_id])

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        return Interval.closed(0, max(e.attr.loop_id.length - 1, 0))


class _Carry(_Variable):
    """A loop-carried variable. In a `Flow` it has two inputs, its initial value and its update, and equals either."""

    def differentiable(self, e: Expr, i: int) -> bool:
        return e.is_float

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        return {a: a for a in range(e.ndim)}


STEP, CARRY = _Variable("step"), _Carry("carry")


def step_number(loop_id: LoopId, context: Context) -> Expr:
    """Return the variable that holds the number of the loop's current step."""
    return STEP.make(attr=(loop_id, None, (), INT), context=context)


def carry(loop_id: LoopId, position: int, shape: Shape, dtype: np.dtype, context: Context) -> Expr:
    """Return the loop-carried variable at this position among the loop's carries."""
    return CARRY.make(attr=(loop_id, position, shape, dtype), context=context)


class _Bound(Primitive):
    """An operation that binds a loop's variables, so that its result no longer depends on them."""

    ignores_leading_axes = True
    smoothness = SMOOTH
    folds = False

    def free_loops(self, args: Sequence[Expr], attr: Any) -> frozenset[Any]:
        return super().free_loops(args, attr) - {attr if self is LOOP else args[0].attr}


class _Loop(_Bound):
    """The loop itself, which has no value. `Loop` names its arguments, and attr is its `LoopId`."""

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        return (), INT


LOOP = _Loop("loop", "scan")


class Loop(NamedTuple):
    """The arguments of a `LOOP` expression, by name."""

    step: Expr
    count_: Expr  # how many steps to take at most
    proceed: Expr  # the loop ends after a step in which this is false
    carries: tuple[Expr, ...]
    inits: tuple[Expr, ...]
    updates: tuple[Expr, ...]

    @classmethod
    def of(cls, e: Expr) -> "Loop":
        step, count, proceed, *rest = e.args
        return cls(step, count, proceed, tuple(rest[0::3]), tuple(rest[1::3]), tuple(rest[2::3]))


def carry_parts(loop: Expr, position: int) -> tuple[Expr, ...]:
    """Return a carry's variable, its initial value and its update."""
    return loop.args[3 + 3 * position : 6 + 3 * position]


def make_loop(
    step: Expr, triples: Sequence[Sequence[Expr]] = (), count: Expr | None = None, proceed: Expr | None = None
) -> Expr:
    """Return a loop with a (variable, initial value, update) for each carry.

    It takes at most `count` steps, by default its id's length, and ends after a step in which `proceed` is false.
    """
    loop_id = step.attr.loop_id
    count = constant(loop_id.length, INT) if count is None else count
    proceed = constant(True, BOOL) if proceed is None else proceed
    return LOOP.make(step, count, proceed, *(e for triple in triples for e in triple), attr=loop_id)


def runs_in_full(loop: Expr) -> bool:
    """Return whether the loop is known to take as many steps as its id's length."""
    _, count, proceed = loop.args[:3]
    return count is constant(loop.attr.length, INT) and proceed is constant(True, BOOL)


class LoopResult(_Bound):
    """A value that leaves a loop. The arguments are the loop and an expression of its body."""

    linear = True

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        return args[1].shape, args[1].dtype

    def differentiable(self, e: Expr, i: int) -> bool:
        return i == 1 and e.is_float

    def batch(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool]) -> Expr:
        return self.make(*args, attr=e.attr)

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        return {a: a for a in range(e.ndim)} if i else {}

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        return ranges[1]


class _Stack(LoopResult):
    """The values of all steps, on a new first axis.

    attr is whether steps that are not taken give zeros. If it is False, nothing may read them.
    """

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        return (args[0].attr.length, *args[1].shape), args[1].dtype

    def batch(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool]) -> Expr:
        return move_axis(self.make(*args, attr=e.attr), 0, 1)

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        return {a: a + 1 for a in range(e.ndim - 1)} if i else {}


class _Total(LoopResult):
    """The sum over the steps that are taken."""

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        length = e.args[0].attr.length
        return ranges[1].times(Interval.closed(length, length))


# LAST is a carry's final value, and takes its variable. STEPS counts the steps taken, and takes the step number.
LAST, STEPS = LoopResult("last", "scan"), LoopResult("steps", "scan")
STACK, TOTAL = _Stack("stack", "scan"), _Total("total", "scan")


def stack(loop: Expr, y: Expr, zero_filled: bool = True) -> Expr:
    """Return y at all steps of the loop, on a new first axis. Unless `zero_filled`, untaken steps hold garbage."""
    return STACK.make(loop, y, attr=zero_filled or runs_in_full(loop))


class _AtStep(Primitive):
    """`xs[step]`. It has no `vjp` of its own: the reverse loop stacks its cotangents."""

    smoothness = SMOOTH
    linear = True

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        return args[0].shape[1:], args[0].dtype

    def evaluate(self, e: Expr, *values: Any) -> Any:
        return values[0][values[1]]

    def batch(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool]) -> Expr:
        return self.make(move_axis(args[0], 0, 1), args[1])

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        return {} if i else {a + 1: a for a in range(e.ndim)}

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        return ranges[0]


AT_STEP = _AtStep("at_step", "xs")
