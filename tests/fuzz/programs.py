"""Random programs as plain data, and their one interpreter, which runs in any world.

Each has two parameters: a scalar `a`, and a matrix `b` of the program's shape.
"""

import math
from typing import NamedTuple

import numpy as np

from tests.fuzz import methods, operations, special, thresholds
from tests.fuzz.rows import merged

ROWS = merged(
    operations.ROWS,
    thresholds.ROWS,
    special.AT_ZERO,
    special.AT_TIES,
    special.STRUCTURAL,
    special.TAILS,
    special.HIDDEN_JUMPS,
    methods.ROWS,
)
PARAMETERS = (-1, -3)  # the operands `a` and `b`
DIFFERENCE = -2  # the operand `b - a`, which is exactly 0 where the parameters tie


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
    is_weight: bool = False  # whether its own log-probability is only a value, as in a log-weight, and no cost
    in_kl: bool = False  # whether a `kl` in a cost reads its argument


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
    barrier: int | None = None  # an operand that moves the level at which `until` stops
    linear: bool = False  # whether the updates go into the carries as they are, or else squashed


class Program(NamedTuple):
    shape: tuple
    statements: tuple
    samples: int
    sampling: str
    order: int
    level: float | None  # at which the parameters start, tied with each other; None for a start that is not special
    stride: int  # between the elements of `b` that start there
    mask_is_input: bool  # or else a constant
    is_forced: bool = False  # whether critics and control variates are on with random coefficients, or left to pilots
    scored: int = 0  # in a forced program, the draws that are scored as if they were steep, as bits


def walk(statements):
    """With the statements in their loops."""
    for statement in statements:
        yield statement
        yield from walk(statement.body) if isinstance(statement, Loop) else ()


def draws_in(statements):
    return [statement for statement in walk(statements) if isinstance(statement, Draw)]


def parameters(program):
    b = 0.6 * np.sin(2.3 * np.arange(math.prod(program.shape)) + 0.9).reshape(program.shape)
    if program.level is None:
        return {"a": np.array(0.347), "b": b}
    b.flat[:: program.stride] = program.level
    return {"a": np.array(program.level), "b": b}


def run(program, world, params):
    a, b = np.reshape(params["a"], (1, 1)), params["b"]
    world.mask = world.data(np.sign(np.arange(b.size) % 3.0).reshape(b.shape), program.mask_is_input)
    world.cost(0.1 * np.sin(a * b))  # or a parameter that only a baseline uses would be a critic's
    _run(program.statements, world, [a, b - a, b, a + b])


def _run(statements, world, values):
    def pick(k):
        return values[-1 - k % len(values)]

    outer_mask = world.mask
    for statement in statements:
        match statement:
            case Apply(op, operands):
                values.append(world.apply(ROWS[op], *map(pick, operands)))
            case Cost(operand, summed):
                world.cost(2 * pick(operand).mean((-2, -1), keepdims=True) if summed else pick(operand))
            case Draw(operand=operand, shape=shape, own_log_prob=weight):
                # The parameter is mixed in, so that most draws matter to the gradient.
                x = np.tanh(pick(operand)) + 0.5 * values[0]
                x = x.mean(tuple(axis for axis in (-2, -1) if shape[axis] == 1), keepdims=True)
                mask = world.mask[..., : shape[0], : shape[1]]
                value, log_prob = world.draw(statement, x, mask, pick(operand + 1).mean((-2, -1)))
                world.mask = value if statement.masks else world.mask
                if weight:  # Later sums may broadcast it, which a graph may do only with a factor other than 1.
                    values.append(weight * log_prob)
                if weight and not statement.is_weight:
                    world.cost(values[-1])
                if statement.in_kl:
                    world.cost(world.apply(methods.KL, x))
                values.append(value)
            case Loop():
                values += _loop(statement, world, values, pick)
    world.mask = outer_mask
    return pick


def _loop(loop, world, values, pick):
    def step(carry, x):
        inner = _run(loop.body, world, [*values, *([] if x is None else [x]), *carry])
        changes = (0.7 * inner(k) if loop.linear else np.tanh(inner(k)) for k in loop.updates)
        updates = (change + (old if loop.accumulate else 0) for change, old in zip(changes, carry))
        return tuple(operations.fill(world, update) for update in updates), operations.fill(world, inner(0))

    xs = None
    if loop.xs is not None:
        source = operations.fill(world, pick(loop.xs))
        by_rows = loop.length == world.shape[0]
        xs = (
            source[..., :, None, :]
            if by_rows
            else source[..., None, :, :] * np.arange(1, loop.length + 1)[:, None, None]
        )
    level = 0.57 if loop.barrier is None else 0.57 + 0.8 * pick(loop.barrier).mean((-2, -1))
    until = (lambda carry: carry[0].mean((-2, -1)) > level) if loop.until else None
    last, ys = world.scan(step, tuple(operations.fill(world, pick(k)) for k in loop.inits), xs, loop.length, until)
    if loop.ys == "cost":
        world.cost(np.sin(ys + 0.7).sum(-3))
        return last
    if loop.ys == "rows" and loop.length == world.shape[0]:
        return [*last, ys[..., 0, :]]
    weights = 0.8 ** np.arange(loop.length)[:, None, None]
    return [ys[..., 0, :, :] if loop.ys == "first" else (weights * ys).sum(-3), *last]
