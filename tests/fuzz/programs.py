"""Random programs as plain data, and their one interpreter, which runs in any world."""

import math
from typing import NamedTuple

import numpy as np

from tests.fuzz import operations, special

ROWS = operations.ROWS | special.AT_ZERO | special.AT_TIES | special.STRUCTURAL | special.TAILS | special.HIDDEN_JUMPS
DIFFERENCE = -2  # the operand `w - a`, which is exactly 0 where the parameters tie


# Operands are counted back from the latest value, and wrap around.
class Apply(NamedTuple):
    op: str
    operands: tuple


class Draw(NamedTuple):
    family: str
    operand: int
    shape: tuple
    squeeze: bool  # whether the node is declared without its axes of size one
    estimator: str | None
    baseline: str | None
    own_log_prob: float  # its weight in a cost
    masks: bool = False  # whether it is the mask for the rest of its block


class Cost(NamedTuple):
    operand: int
    summed: bool


class Loop(NamedTuple):
    length: int
    inits: tuple
    xs: int | None
    body: tuple
    updates: tuple
    accumulate: bool
    until: bool
    ys: str


class Program(NamedTuple):
    shape: tuple
    statements: tuple
    samples: int
    sampling: str
    order: int
    level: float | None  # at which the parameters start, tied with each other; None for a start that is not special
    stride: int  # between the elements of `w` that start there
    mask_is_input: bool  # or else a constant


def walk(statements):
    """With the statements in their loops."""
    for statement in statements:
        yield statement
        yield from walk(statement.body) if isinstance(statement, Loop) else ()


def draws_in(statements):
    return [statement for statement in walk(statements) if isinstance(statement, Draw)]


def parameters(program):
    w = 0.6 * np.sin(2.3 * np.arange(math.prod(program.shape)) + 0.9).reshape(program.shape)
    if program.level is None:
        return {"a": np.array(0.347), "w": w}
    w.flat[:: program.stride] = program.level
    return {"a": np.array(program.level), "w": w}


def run(program, world, params):
    a, w = np.reshape(params["a"], (1, 1)), params["w"]
    world.mask = world.data(np.sign(np.arange(w.size) % 3.0).reshape(w.shape), program.mask_is_input)
    world.cost(0.1 * np.sin(a * w))  # or a parameter that only a baseline uses would be a critic's
    _run(program.statements, world, [a, w - a, w, a + w])


def _run(statements, w, values):
    def pick(k):
        return values[-1 - k % len(values)]

    outer_mask = w.mask
    for statement in statements:
        match statement:
            case Apply(op, operands):
                values.append(w.apply(ROWS[op], *map(pick, operands)))
            case Cost(operand, summed):
                w.cost(2 * pick(operand).mean((-2, -1), keepdims=True) if summed else pick(operand))
            case Draw(operand=operand, shape=shape, own_log_prob=weight):
                # The parameter is mixed in, so that most draws matter to the gradient.
                x = np.tanh(pick(operand)) + 0.5 * values[0]
                x = x.mean(tuple(axis for axis in (-2, -1) if shape[axis] == 1), keepdims=True)
                mask = w.mask[..., : shape[0], : shape[1]]
                value, log_prob = w.draw(statement, x, mask, pick(operand + 1).mean((-2, -1)))
                w.mask = value if statement.masks else w.mask
                if weight:
                    w.cost(weight * log_prob)
                values += [log_prob, value] if weight else [value]
            case Loop():
                values += _loop(statement, w, values, pick)
    w.mask = outer_mask
    return pick


def _loop(loop, w, values, pick):
    def step(carry, x):
        inner = _run(loop.body, w, [*values, *([] if x is None else [x]), *carry])
        updates = (np.tanh(inner(k)) + (old if loop.accumulate else 0) for k, old in zip(loop.updates, carry))
        return tuple(operations.fill(w, update) for update in updates), operations.fill(w, inner(0))

    xs = None
    if loop.xs is not None:
        source = operations.fill(w, pick(loop.xs))
        by_rows = loop.length == w.shape[0]
        xs = (
            source[..., :, None, :]
            if by_rows
            else source[..., None, :, :] * np.arange(1, loop.length + 1)[:, None, None]
        )
    until = (lambda carry: carry[0].mean((-2, -1)) > 0.57) if loop.until else None
    last, ys = w.scan(step, tuple(operations.fill(w, pick(k)) for k in loop.inits), xs, loop.length, until)
    if loop.ys == "cost":
        w.cost(np.sin(ys + 0.7).sum(-3))
        return last
    if loop.ys == "rows" and loop.length == w.shape[0]:
        return [*last, ys[..., 0, :]]
    weights = 0.8 ** np.arange(loop.length)[:, None, None]
    return [ys[..., 0, :, :] if loop.ys == "first" else (weights * ys).sum(-3), *last]
