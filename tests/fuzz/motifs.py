"""Random programs around the forms that the variance reductions look for, which chance alone seldom builds.

Each step may be followed by any other operation, so that many programs just miss the form.
"""

from tests.fuzz import methods, operations, thresholds
from tests.fuzz.programs import DIFFERENCE, PARAMETERS, Apply, Cost, Draw, Loop, Program

SAMPLES = (1, 2, 16, 16, 16, 64, 64, 2049)
NORMALS = ("normal",) * 4 + ("standard_normal", "masked_normal")
WITH_DENSITY = ("normal",) * 4 + ("laplace", "logistic", "gamma", "exponential", "uniform", "weibull")
CONTINUOUS = (*WITH_DENSITY, "masked_normal", "masked_gamma", "moving_constant")
DISCRETE = ("coin", "coin", "categorical", "one_hot", "binomial", "impossible_coin", "tempered_classes")
LINEAR = (
    *("scale", "negate", "name", "mask", "sum_rows", "sum_columns", "flip", "roll", "first_row", "transpose"),
    *("times_matrix", "matrix_times", "times_vector", "cumsum_rows", "add", "subtract", "divide"),
)
MIXING = ("sum_columns", "sum_columns", "offset_sum", "matrix_times")
UNARY = {*operations.SMOOTH, *operations.KINKED, *operations.MIXING, *methods.OTHERS}
ANY = (*operations.SMOOTH, *operations.MIXING, *operations.BINARY, "relu", "gate")


class Block:
    """Collects statements. Each method returns its result as an operand that counts from the first value."""

    def __init__(self, rng, shape, values=4):
        self.rng, self.shape, self.values, self.statements = rng, shape, values, []

    def add(self, statement, results=1):
        self.statements.append(statement)
        self.values += results
        return -self.values

    def earlier(self):
        """A parameter, or else any value so far."""
        return self.rng.choice([*PARAMETERS, DIFFERENCE, -1 - self.rng.randrange(self.values), -self.values])

    def apply(self, ops, x, y=None):
        op = self.rng.choice(list(ops))
        return self.add(Apply(op, (x,) if op in UNARY else (x, self.earlier() if y is None else y)))

    def step(self, ops, x, y=None):
        x = self.apply(ops, x, y)
        return self.apply(self.rng.choice([ANY, ANY, thresholds.PLAIN]), x) if self.rng.random() < 0.08 else x

    def affine(self, x, most):
        for _ in range(self.rng.randint(0, most)):
            x = self.step(self.rng.choice([LINEAR, methods.AFFINE, methods.PROJECTIONS]), x)
        return x

    def mixed(self, x, chance):
        return self.apply(MIXING, x) if self.rng.random() < chance else x

    def draw(self, families, shape=None, weight=0, **more):
        (rows, columns), rng = self.shape, self.rng
        shape = shape or rng.choice([self.shape, (rows, 1), (1, columns)])
        draw = Draw(rng.choice(families), self.earlier(), shape, rng.random() < 0.3, None, "auto", weight, **more)
        return self.add(draw, 1 + bool(weight))

    def cost(self, x):
        self.add(Cost(x, self.rng.random() < 0.3), 0)
        return x

    def loop(self, motif, length):
        """Put a motif in a loop, whose carry follows one of the motif's values."""
        rng, body = self.rng, Block(self.rng, self.shape, self.values + 1)
        update = rng.choice([motif(body), body.earlier()])
        accumulate, until, ys = rng.random() < 0.5, rng.random() < 0.3, rng.choice(["weighted", "cost"])
        loop = Loop(length, (self.earlier(),), None, tuple(body.statements), (update,), accumulate, until, ys)
        return self.add(loop, 1 + (ys != "cost"))


def closed_form(block):
    x = block.draw(CONTINUOUS)
    if block.rng.random() < 0.5:  # A sum of projections has dependent terms.
        x = block.mixed(block.step(methods.PROJECTIONS, x), 0.6)
    x = block.affine(x, 1)
    if block.rng.random() < 0.4:
        x = block.step(("add", "subtract", "either", "times"), block.affine(block.draw(CONTINUOUS), 1), x)
    return block.cost(block.step({**methods.POLYNOMIALS, **methods.DENSITIES}, x))


def local_draws(block, x=None):
    """One or two layers, each with a projection of a normal node, and perhaps a second node for its intercept."""
    rng, hidden = block.rng, block.earlier()
    for _ in range(rng.choice([1, 1, 2])):
        x = block.step(methods.PROJECTIONS, block.affine(x or block.draw(NORMALS), rng.choice([0, 0, 1])), hidden)
        if rng.random() < 0.3:
            x = block.step(("add", "subtract", "either"), x, block.draw(NORMALS, rng.choice([None, (1, 1)])))
        hidden, x = block.step(("sin", "tanh", "relu", "softplus", "sin"), block.mixed(block.affine(x, 1), 0.15)), None
    return block.cost(hidden)


def guide(block):
    """An ELBO, with its KL divergence sampled or in closed form."""
    rng = block.rng
    if rng.random() < 0.3:
        z = block.draw(rng.choice([CONTINUOUS, ("uniform", "moving_constant")]), in_kl=True)
    else:
        z = block.draw(WITH_DENSITY, weight=0.7)
        block.cost(block.step(methods.DENSITIES, z))
    return local_draws(block, z) if rng.random() < 0.3 else block.cost(block.step(("sin",), block.affine(z, 1)))


def bound(block):
    """An importance-weighted bound."""
    rng = block.rng
    z = block.draw(WITH_DENSITY, block.shape, -0.7, is_weight=True)
    log_q = z + 1
    z = block.draw(CONTINUOUS, block.shape) if rng.random() < 0.2 else z
    log_p = block.step(rng.choice([methods.DENSITIES, operations.SMOOTH, ("relu",)]), z)
    return block.cost(block.step(("logsumexp", "logsumexp_of_columns"), block.step(("add",), log_p, log_q)))


def simulation(block):
    """A step with two draws, for critics. Or one of agents, who keep some of their draws and then interact."""
    rng, (rows, _) = block.rng, block.shape
    if rng.random() < 0.4:
        state, families = -block.values, DISCRETE[:3] if block.shape != (1, 1) else ("poisson", "masked_poisson")
        mask = block.draw(("coin",), (1, 1)) if rng.random() < 0.6 else state
        x = block.step(("add",), block.step(("times",), block.draw(families, block.shape), mask), state)
        block.cost(block.step(("sin",), block.apply(("offset_sum",), x)))
        return x
    x = block.step(("add", "product"), block.draw(rng.choice([DISCRETE[:2], CONTINUOUS]), (rows, 1)))
    y = block.draw(CONTINUOUS if rows > 1 else rng.choice([DISCRETE, CONTINUOUS]), (1, 1))
    return block.cost(block.step(("sin", "seems_cold"), block.step(("add", "product"), y, x)))


def steep(block):
    """A draw that parameters shift and scale before a sigmoid, and that may have another use."""
    rng, maps = block.rng, ("add", "subtract", "divide", "negate", "name", "times", "taken_from", "masked", "halves")
    x = z = block.draw((*CONTINUOUS, *NORMALS, "masked_normal", "masked_weibull", "fixed_exponential"), block.shape)
    for _ in range(rng.randint(1, 3)):
        x = block.step(maps, x, rng.choice([*PARAMETERS, DIFFERENCE, None]))
    if rng.random() < 0.3:
        block.cost(block.step(("sin",), z))
    return block.cost(block.step(("seems_cold",), x))


MOTIFS = {motif.__name__: motif for motif in (closed_form, local_draws, guide, bound, simulation, steep)}


def program(rng, name=None):
    motif = MOTIFS[name or rng.choice([*MOTIFS, "local_draws"])]
    in_a_loop = rng.random() < {simulation: 0.9, local_draws: 0, bound: 0.05}.get(motif, 0.25)
    block = Block(rng, rng.choice([(1, 1), (2, 1), (1, 2)] if in_a_loop else [(2, 2), (2, 2), (3, 2), (2, 3)]))
    if rng.random() < 0.25 and motif is not simulation:
        block.draw(DISCRETE, (1, 1))
    if in_a_loop:
        block.cost(block.apply(("sin",), block.loop(motif, 2)))
    else:
        motif(block)
    is_scored = motif in (simulation, steep)
    return Program(
        block.shape,
        tuple(block.statements),
        samples=rng.choice(SAMPLES),
        sampling=rng.choice(["auto", "auto", "iid", "antithetic", "sobol", "stratified"]),
        order=rng.choice([1, 1, 2]) if motif in (closed_form, steep) else 1,
        level=rng.choice([None, None, None, 0.0, 0.6]),
        stride=rng.choice([1, 2]),
        mask_is_input=rng.random() < 0.5,
        is_forced=is_scored or rng.random() < 0.6,
        scored=rng.choice([-1, -1, 0, 1, 2]) if motif is simulation else -is_scored,
    )
