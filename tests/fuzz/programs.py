"""Random programs as plain data, and their one interpreter, which runs in any world."""

import math
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

from tests.fuzz import operations
from tests.fuzz.families import CONTINUOUS, DISCRETE, FAMILIES, Discrete

BASELINES = ("auto", None, "leave_one_out", "moving", "number", "expression", "learned")
MOST_OUTCOMES, MOST_OUTCOMES_MIXED, MOST_CONTINUOUS = 512, 16, 6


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


class Budget:
    """Keeps the outcomes few enough to enumerate."""

    def __init__(self, continuous):
        self.outcomes = MOST_OUTCOMES_MIXED if continuous else MOST_OUTCOMES
        self.continuous = MOST_CONTINUOUS if continuous else 0

    def take(self, family, draws):
        if isinstance(FAMILIES[family], Discrete):
            outcomes = len(FAMILIES[family].values) ** draws
            fits = outcomes <= self.outcomes
            self.outcomes //= outcomes if fits else 1
        else:
            fits = draws <= self.continuous
            self.continuous -= draws if fits else 0
        return fits


@st.composite
def programs(draw, all_scored=False):
    """`all_scored` keeps to discrete, scored nodes, for which the estimator's mean can be had exactly."""
    # Hypothesis favours the first of a list, and repeats itself. A generator that it seeds does neither.
    rng = draw(st.randoms(use_true_random=True))
    rows, columns = shape = rng.choice([(1, 1), (2, 1), (1, 2), (2, 2), (2, 2), (3, 1), (2, 3)])
    continuous = rng.random() < 0.5 and not all_scored
    budget, order = Budget(continuous), rng.choice([1, 1, 2])

    def operand():
        return rng.choice([0, 0, 0, 0, 1, 1, 2, 3, rng.randrange(12)])

    def a_draw(repeats):
        family = rng.choice(
            ["normal"] * 2 + CONTINUOUS if continuous and rng.random() < 0.7 else ["coin"] * 3 + DISCRETE
        )
        shapes = [shape, *rng.sample([shape, (rows, 1), (1, columns)], 3), (1, 1)]
        own = next((s for s in shapes[rng.randrange(3) :] if budget.take(family, math.prod(s) * repeats)), None)
        special = [e for e in FAMILIES[family].estimators if order == 1 or e in ("enumerate", "pathwise")]
        estimator = rng.choice([None, None, "score", *(rng.choices(special, k=2) if special else ())])
        estimator = "score" if all_scored else estimator
        weight, baseline = rng.choice([0, 0, 0, 0.7]), rng.choice(BASELINES + ("auto",) * 4)
        return own and Draw(family, operand(), own, rng.random() < 0.6, estimator, baseline, weight)

    def an_operation():
        table = rng.choices(
            [operations.SMOOTH, operations.KINKED, operations.JUMPS, operations.MIXING, operations.BINARY],
            [3, 2, 1.3, 5 if rows * columns > 1 else 1, 5],
        )[0]
        return Apply(rng.choice(list(table)), (operand(), operand())[: 1 + (table is operations.BINARY)])

    def a_loop(depth, repeats):
        length, carries = rng.choice([1, 2, 2, 2, 3, 3]), range(rng.choice([1, 1, 2]))
        return Loop(
            length,
            tuple(operand() for _ in carries),
            rng.choice([None, operand()]),
            block(rng.randint(1, 4), depth + 1, repeats * length),
            tuple(operand() for _ in carries),
            rng.random() < 0.4,
            rng.random() < 0.3,
            rng.choice(["weighted", "first", "cost", "rows"]),
        )

    def a_chain(repeats):
        """A loop that carries only its latest draw."""
        length = rng.choice([2, 3, 3, 4])
        step = (*(an_operation() for _ in range(rng.randrange(2))), a_draw(repeats * length) or an_operation())
        after = (*(an_operation() for _ in range(rng.randrange(3))), Cost(0, False))
        ys = rng.choice(["weighted", "first", "cost", "rows"])
        return Loop(
            length, (operand(),), rng.choice([None, operand()]), step + after, (len(after) - 1,), False, False, ys
        )

    def block(size, depth, repeats):
        statements = []
        for k in range(size):
            roll = rng.random()
            if roll < (0.1 if k else 0.25) and depth < 2:
                statements.append(a_loop(depth, repeats) if rng.random() < 0.7 else a_chain(repeats))
            elif roll < (0.3 if k else 0.95):
                statements.append(a_draw(repeats) or an_operation())
            else:
                statements.append(Cost(operand(), rng.random() < 0.5) if roll > 0.88 else an_operation())
        return tuple(statements)

    last = Apply(rng.choice(["sin"] * 5 + ["logsumexp"]), (0,))
    statements = (*block(rng.randint(2, 9), 0, 1), last, Cost(rng.choice([0, 0, 1]), rng.random() < 0.5))
    sampling = rng.choice(["iid", "iid", "antithetic", "sobol"])
    return Program(shape, statements, rng.choice([1, 2, 7, 64, 300]), sampling, order)


def draws_in(statements):
    for statement in statements:
        yield from (
            draws_in(statement.body) if isinstance(statement, Loop) else [statement] * isinstance(statement, Draw)
        )


def parameters(shape):
    return {"a": np.array(0.347), "w": 0.6 * np.sin(2.3 * np.arange(math.prod(shape)) + 0.9).reshape(shape)}


def run(program, world, params):
    a = np.reshape(params["a"], (1, 1))
    world.cost(0.1 * np.sin(a * params["w"]))  # or a parameter that only a baseline uses would be a critic's
    _run(program.statements, world, [a, params["w"], a + params["w"]])


def _run(statements, w, values):
    def pick(k):
        return values[-1 - k % len(values)]

    for statement in statements:
        match statement:
            case Apply(op, operands):
                values.append((operations.UNARY | operations.BINARY)[op](w, *map(pick, operands)))
            case Cost(operand, summed):
                w.cost(2 * pick(operand).mean((-2, -1), keepdims=True) if summed else pick(operand))
            case Draw(operand=operand, shape=shape, own_log_prob=weight):
                # The parameter is mixed in, so that most draws matter to the gradient.
                x = np.tanh(pick(operand)) + 0.5 * values[0]
                x = x.mean(tuple(axis for axis in (-2, -1) if shape[axis] == 1), keepdims=True)
                value, log_prob = w.draw(statement, x, pick(operand + 1).mean((-2, -1)))
                if weight:
                    w.cost(weight * log_prob)
                values += [log_prob, value] if weight else [value]
            case Loop():
                values += _loop(statement, w, values, pick)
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
