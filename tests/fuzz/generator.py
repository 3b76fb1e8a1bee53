"""Makes random programs."""

import math
import random

from scg.estimators import ESTIMATORS
from tests.fuzz import motifs, operations, special, thresholds
from tests.fuzz.families import BUILT, DEGENERATE, FAMILIES, NAMES, Discrete, family_of
from tests.fuzz.programs import DIFFERENCE, PARAMETERS, ROWS, Apply, Cost, Draw, Loop, Program, draws_in, walk
from tests.fuzz.truth import matters, moved_jumps

BASELINES = ("auto", None, "leave_one_out", "moving", "number", "expression", "learned")
COMMON_FAMILIES = ("coin",) * 3 + ("normal", "standard_normal") * 2
MOST_OUTCOMES, MOST_OUTCOMES_MIXED, MOST_CONTINUOUS = 512, 16, 6
SAMPLES = (1, 2, 16) * 3 + (7, 64, 300) * 2 + (2049, 5000)  # the last two take several tiles, and are slow to compile
LEVELS = (0.0, 0.0, 0.0, 0.13, 0.6, 0.81)  # all but 0 are those of kinks in `operations`
TARGETS = {*ROWS, *NAMES, *motifs.MOTIFS, "score", *(x for name in NAMES for x in family_of(name).estimators)}
MOTIF_SHARE, FORCED_SHARE = 0.3, 0.3  # of all programs, and of the others


def program(seed, number, all_scored=False, only=None, with_threshold=False):
    """`all_scored` keeps to discrete, scored nodes, for which the estimator's mean can be had exactly.

    `only` is one of `TARGETS`: an operation, family, estimator or motif that the program must use.
    `with_threshold` keeps to programs in which a parameter moves a jump of a continuous draw.
    """
    assert only is None or only in TARGETS, f"The fuzzer has no operation, family, estimator or motif {only!r}."
    rng, for_methods = random.Random(f"{seed} {number}"), random.Random(f"{seed} {number} methods")
    while True:
        if only in motifs.MOTIFS or (for_methods.random() < MOTIF_SHARE and not all_scored):
            candidate = motifs.program(for_methods, only if only in motifs.MOTIFS else None)
        elif for_methods.random() < FORCED_SHARE and not all_scored:
            scored = for_methods.choice([0, -1, for_methods.getrandbits(8)])
            candidate = _candidate(rng, False, for_methods.random() < 0.7)._replace(is_forced=True, scored=scored)
        else:
            candidate = _candidate(rng, all_scored)
        if only is not None and only not in motifs.MOTIFS and not uses(candidate, only):
            continue
        moved = moved_jumps(candidate)
        if with_threshold and not moved.threshold:
            continue
        if rng.random() < 0.2 or not moved.staircase:  # which is refused, so few of those are needed
            return candidate


def uses(program, name):
    if any(name in (draw.family, draw.estimator) for draw in draws_in(program.statements)):
        return True
    return any(isinstance(x, Apply) and x.op == name for x in walk(program.statements)) and matters(program, ROWS[name])


class Budget:
    """Keeps the outcomes few enough to enumerate."""

    def __init__(self, continuous):
        self.outcomes = MOST_OUTCOMES_MIXED if continuous else MOST_OUTCOMES
        self.continuous = MOST_CONTINUOUS if continuous else 0

    def take(self, family, draws):
        if isinstance(family_of(family), Discrete):
            outcomes = len(family_of(family).values) ** draws
            fits = outcomes <= self.outcomes
            self.outcomes //= outcomes if fits else 1
        else:
            fits = draws <= self.continuous
            self.continuous -= draws if fits else 0
        return fits


def _candidate(rng, all_scored, by_default=False):
    rows, columns = shape = rng.choice([(1, 1), (2, 1), (1, 2), (2, 2), (2, 2), (3, 1), (2, 3)])
    continuous = rng.random() < 0.5 and not all_scored
    budget, order = Budget(continuous), rng.choice([1, 1, 2])
    special_share = rng.choice([0, 0.3, 0.5])  # of the operations and draws
    level = rng.choice(LEVELS) if rng.random() < (0.6 if special_share else 0.2) else None
    threshold_share = rng.choice([0, 0.3, 0.8]) if continuous else 0  # of the draws, which a threshold then follows
    by_default |= continuous and rng.random() < 0.5  # with every estimator and baseline left to the compiler

    def operand():
        return rng.choice([0, 0, 0, 0, 1, 1, 2, 3, rng.randrange(12)])

    def a_family():
        discrete = not continuous or rng.random() > 0.7
        names = DEGENERATE if rng.random() < special_share else [*COMMON_FAMILIES, *FAMILIES]
        return rng.choice([name for name in names if isinstance(family_of(name), Discrete) == discrete])

    def a_draw(repeats):
        masks = rng.random() < special_share / 2
        family = "coin" if masks else a_family()
        shapes = [shape, *rng.sample([shape, (rows, 1), (1, columns)], 3), (1, 1)]
        own = next((s for s in shapes[rng.randrange(3) :] if budget.take(family, math.prod(s) * repeats)), None)
        others = [e for e in family_of(family).estimators if order <= (1 if e in BUILT else ESTIMATORS[e].order)]
        estimator = rng.choice([None, None, "score", *(rng.choices(others, k=2) if others else ())])
        estimator = "score" if all_scored else estimator
        weight, baseline = rng.choice([0, 0, 0, 0.7]), rng.choice(BASELINES + ("auto",) * 4)
        estimator, baseline = (None, "auto") if by_default else (estimator, baseline)
        weight = weight if getattr(family_of(family), "log_density", True) else 0
        return own and [Draw(family, operand(), own, rng.random() < 0.6, estimator, baseline, weight, masks)]

    def a_special_operation():
        table = rng.choices(
            [special.AT_ZERO, special.AT_TIES, special.STRUCTURAL, special.TAILS, special.HIDDEN_JUMPS],
            [1.5 if level is None else 7, 1, 4, 1.5, 1],
        )[0]
        op, count = rng.choice(list(table)), 1 + (table is special.AT_TIES)
        if table in (special.AT_ZERO, special.AT_TIES) and level is not None and rng.random() < 0.7:
            return [Apply("product", (operand(), DIFFERENCE)), Apply(op, (0, DIFFERENCE)[:count])]
        return [Apply(op, (operand(), operand())[:count])]

    def a_threshold():
        tables = [thresholds.PLAIN, thresholds.SHARED, thresholds.ATOMS, thresholds.KINKS]
        table = rng.choices(tables, [2, 1, 1, 0.3 if order == 1 else 2])[0]
        return [Apply(rng.choice(list(table)), (0, rng.choice([*PARAMETERS, 1 + operand()])))]

    def an_operation():
        if continuous and rng.random() < threshold_share / 8:
            return a_threshold()
        if rng.random() < special_share:
            return a_special_operation()
        table = rng.choices(
            [operations.SMOOTH, operations.KINKED, operations.JUMPS, operations.MIXING, operations.BINARY],
            [3, 2, 1.8, 5 if rows * columns > 1 else 1, 5],
        )[0]
        return [Apply(rng.choice(list(table)), (operand(), operand())[: 1 + (table is operations.BINARY)])]

    def some_operations(most):
        return [statement for _ in range(rng.randint(0, most)) for statement in an_operation()]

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
            rng.choice([None, *PARAMETERS]) if continuous else None,
            continuous and rng.random() < 0.3,
        )

    def a_walk(repeats):
        """A loop that sums its draws, tests the sum at each step, and may stop at a barrier."""
        length = rng.choice([2, 3, 3])
        body = (*(a_draw(repeats * length) or an_operation()), Apply("add", (0, 1)), *a_threshold())
        update = rng.choice([2, 2, 0])  # the draw, or else the test's result
        until, barrier = rng.random() < 0.5, rng.choice([None, *PARAMETERS])
        ys = rng.choice(["weighted", "cost", "rows"])
        return Loop(length, (operand(),), None, body, (update,), True, until, ys, barrier, True)

    def a_chain(repeats):
        """A loop that carries only its latest draw."""
        length = rng.choice([2, 3, 3, 4])
        step = (*some_operations(1), *(a_draw(repeats * length) or an_operation()))
        after = (*some_operations(2), Cost(0, False))
        ys = rng.choice(["weighted", "first", "cost", "rows"])
        return Loop(
            length, (operand(),), rng.choice([None, operand()]), step + after, (len(after) - 1,), False, False, ys
        )

    def block(size, depth, repeats):
        statements = []
        for k in range(size):
            roll = rng.random()
            if continuous and k == depth == 0 and rng.random() < threshold_share / 3:
                statements.append(a_walk(repeats))
            elif roll < (0.1 if k else 0.25) and depth < 2:
                statements.append(a_loop(depth, repeats) if rng.random() < 0.7 else a_chain(repeats))
            elif roll < (0.3 if k else 0.95):
                statements += a_draw(repeats) or an_operation()
                if continuous and rng.random() < threshold_share:
                    statements += some_operations(rng.choice([0, 0, 2])) + a_threshold()
                elif continuous and rng.random() < special_share / 2:  # where a jump matters most
                    statements.append(Apply(rng.choice(list(special.HIDDEN_JUMPS)), (0,)))
            else:
                statements += [Cost(operand(), rng.random() < 0.5)] if roll > 0.88 else an_operation()
        return tuple(statements)

    last = Apply(rng.choice(["sin"] * 5 + ["logsumexp"]), (0,))
    statements = (*block(rng.randint(2, 9), 0, 1), last, Cost(rng.choice([0, 0, 1]), rng.random() < 0.5))
    sampling = rng.choice(["iid", "auto", "antithetic", "sobol", "stratified"])
    samples, stride = rng.choice(SAMPLES), rng.choice([1, 1, 2])
    return Program(shape, statements, samples, sampling, order, level, stride, rng.random() < 0.5)
