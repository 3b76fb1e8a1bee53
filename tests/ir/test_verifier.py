"""The verifier finds what a faulty pass would leave behind."""

import numpy as np
import pytest

from scg.ir.expr import FLOAT32, FLOAT64, INT, Context, Expr, argument, constant
from scg.ir.ops import elementwise as ew
from scg.ir.ops.loops import LAST, LOOP, TOTAL, LoopId, carry, make_loop, step_number
from scg.ir.verifier import InvalidProgram, verify

CONTEXT, LOOP_ID = Context(FLOAT64), LoopId(3)
X, STEP = argument(CONTEXT, "x", (2,), FLOAT64), step_number(LOOP_ID, CONTEXT)
CARRY = carry(LOOP_ID, 0, (2,), FLOAT64, CONTEXT)


def last(init=X, update=CARRY * X):
    return LAST.make(make_loop(STEP, [(CARRY, init, update)]), CARRY)


def a_copy():
    twin = Expr()
    for field in Expr.__slots__[:-1]:
        setattr(twin, field, getattr(X, field))
    return [twin]


def a_wrong_shape():
    e = np.exp(argument(Context(FLOAT64), "y", (2,), FLOAT64))
    e.shape = (3,)
    return [e]


FAULTS = {
    "not in its context's table": a_copy,
    "its type is not": a_wrong_shape,
    "several graphs": lambda: [X, argument(Context(FLOAT64), "y", (), FLOAT64)],
    "no value outside its loop": lambda: [CARRY + 1],
    "different float types": lambda: [ew.add.make(X, argument(CONTEXT, "y", (), FLOAT32))],
    "two loops have one id": lambda: [last(), last(update=CARRY + X)],
    "changes its type": lambda: [last(update=CARRY.sum())],
    "reads its own variables": lambda: [last(init=CARRY)],
    "takes a carry of its own loop": lambda: [LAST.make(make_loop(STEP), X)],
    "not among the carries": lambda: [TOTAL.make(make_loop(STEP), CARRY)],
    "one integer": lambda: [TOTAL.make(LOOP.make(STEP, X, constant(1, INT), attr=LOOP_ID), X)],
    "first argument of its results": lambda: [ew.negative.make(make_loop(STEP))],
}


def test_a_sound_program_passes():
    verify([last(), np.exp(X)])


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(message):
    with pytest.raises(InvalidProgram, match=message):
        verify(FAULTS[message]())
