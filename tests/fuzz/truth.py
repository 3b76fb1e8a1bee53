"""A program's expected cost without the compiler: by enumeration and quadrature, in plain NumPy."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
from scipy import special
from scipy.stats import qmc

from tests.fuzz.families import Discrete, family_of
from tests.fuzz.programs import parameters, run
from tests.fuzz.rows import Hazard


class Outcomes:
    """Runs a program for many outcomes at once. Each draw takes the next columns of a table."""

    softplus = staticmethod(lambda x: np.logaddexp(0, x))
    logsumexp, take = staticmethod(special.logsumexp), staticmethod(np.take)
    name = staticmethod(lambda x: x)
    blackbox = staticmethod(lambda function, x: function(x))
    data = staticmethod(lambda value, is_input: value)

    def __init__(self, shape, choices=None, uniforms=None):
        self.shape, self.choices, self.uniforms = shape, choices, uniforms
        self.sizes, self.dimensions = [], 0  # of the discrete draws so far; how many continuous ones
        self.probability, self.total, self.active = 1.0, 0.0, True
        self.noise = []  # for each discrete draw, uniforms with which a sampler would make it
        self.singular = False  # whether some outcome has met a point where a `NumericalError` is right
        self.unstable = False  # or one where rounding swamps a derivative

    def apply(self, row, *operands):
        self.unstable |= row.unstable is not None and np.any(row.unstable(self, *operands))
        self.singular |= row.singular is not None and np.any(row.singular(self, *operands))
        return (row.meant or row.written)(self, *operands)

    def draw(self, statement, x, mask, _):
        family, count = family_of(statement.family, mask), math.prod(statement.shape)
        if not isinstance(family, Discrete):
            self.dimensions += count
            u = np.full((1, count), 0.5) if self.uniforms is None else self.uniforms[:, self.dimensions - count :]
            value = family.quantile(x, u[:, :count].reshape(-1, *statement.shape))
            return value, family.log_density(x, value) if statement.own_log_prob else None
        start = len(self.sizes)
        self.sizes += [len(family.values)] * count
        chosen = np.zeros((1, count), int) if self.choices is None else self.choices[:, start : start + count]
        chosen = chosen.reshape(-1, *statement.shape)
        table = family.probabilities(x)
        table = np.broadcast_to(table, np.broadcast_shapes(table.shape, (*chosen.shape, 1)))
        p = np.take_along_axis(table, chosen[..., None], -1)[..., 0]
        if self.uniforms is None:
            self.noise.append(np.take_along_axis(np.cumsum(table, -1), chosen[..., None], -1)[..., 0] - p / 2)
        self.probability = self.probability * p.prod((-2, -1))
        return family.values[chosen], np.log(np.where(p > 0, p, 1))  # an impossible outcome has no weight

    def cost(self, x):
        self.total = self.total + np.where(self.active, x.sum((-2, -1)), 0.0)

    def scan(self, step, carry, xs, length, until):
        outer, ys = self.active, []
        for t in range(length):
            going = np.asarray(True if until is None else ~until(carry))
            self.active = outer & going
            updates, y = step(carry, None if xs is None else xs[..., t, :, :])
            carry = tuple(np.where(going[..., None, None], new, old) for new, old in zip(updates, carry))
            ys.append(np.where(going[..., None, None], y, 0.0))
        self.active = outer
        return carry, np.stack(np.broadcast_arrays(*ys), -3)


class JumpWatcher(Outcomes):
    """Records what the rows with one hazard and the loops' conditions read, with continuous draws at one quantile."""

    def __init__(self, shape, quantile, hazard):
        super().__init__(shape)
        self.quantile, self.hazard, self.read = quantile, hazard, []

    def apply(self, row, *operands):
        if row.hazard is self.hazard:
            self.read.append(np.concatenate([x.ravel() for x in operands]))
        return super().apply(row, *operands)

    def draw(self, statement, x, mask, _):
        family = family_of(statement.family, mask)
        if isinstance(family, Discrete):
            return np.ones(statement.shape), x
        return family.quantile(x, np.full(statement.shape, self.quantile)), x

    def scan(self, step, carry, xs, length, until):
        def watched(carry):
            self.read.append(carry[0])
            return until(carry)

        return super().scan(step, carry, xs, length, until and watched)


class MovedJumps(NamedTuple):
    """Which kinds of jump a parameter reaches with no discrete draw between."""

    threshold: bool  # one that a continuous draw reaches too, or such a kink in a second derivative
    staircase: bool  # one that none does


def moved_jumps(program):
    def read(hazard, shift, quantile):
        world = JumpWatcher(program.shape, quantile, hazard)
        with np.errstate(all="ignore"):
            run(program, world, {name: value * 1.1**shift + shift / 7 for name, value in parameters(program).items()})
        return world.read

    def noisy(hazard):
        """Return, for each such place that a parameter moves, whether a continuous draw does too."""
        readings = zip(read(hazard, 0, 0.4), read(hazard, 1, 0.4), read(hazard, 0, 0.9))
        return [not np.array_equal(x, redrawn) for x, moved, redrawn in readings if not np.array_equal(x, moved)]

    jumps = noisy(Hazard.JUMP)
    return MovedJumps(any(jumps) or (program.order > 1 and any(noisy(Hazard.KINK))), not all(jumps))


class Nudged(Outcomes):
    """Changes the result of one row."""

    def __init__(self, shape, row):
        super().__init__(shape)
        self.row = row

    def apply(self, row, *operands):
        return super().apply(row, *operands) + 0.37 * (row is self.row)


def matters(program, row):
    """Whether the row's result reaches a cost with no discrete draw between."""
    worlds = Outcomes(program.shape), Nudged(program.shape, row)
    with np.errstate(all="ignore"):
        for world in worlds:
            run(program, world, parameters(program))
    return not np.array_equal(*(world.total for world in worlds), equal_nan=True)


class Truth:
    def __init__(self, program, params):
        self.program, self.params = program, params
        survey = self.run(params, None, None)
        self.dimensions, self.is_unstable = survey.dimensions, survey.unstable
        self.choices = np.array(list(itertools.product(*map(range, survey.sizes))), int)
        # Only the few points that cross a jump within a step tell of its slope.
        rows = 4096 if self.dimensions and moved_jumps(program).threshold else 0
        self.points = max(256, rows >> (len(self.choices) - 1).bit_length())

    def run(self, params, choices, uniforms):
        world = Outcomes(self.program.shape, choices, uniforms)
        with np.errstate(all="ignore"):
            run(self.program, world, params)
        return world

    def table(self, scrambles, points, effort):
        """Every choice of discrete outcomes, with each of some Sobol points for the continuous draws."""
        if not self.dimensions:
            return self.choices, None
        sobol = [qmc.Sobol(self.dimensions, rng=effort + k).random(points) for k in range(scrambles)]
        uniforms = np.repeat(np.concatenate(sobol) + 2.0**-31, len(self.choices), 0)
        return np.tile(self.choices, (scrambles * points, 1)), uniforms

    def terms(self, move, table):
        """Each outcome's probability times its cost, after the parameters have moved."""
        world = self.run({name: value + move[name] for name, value in self.params.items()}, *table)
        return np.broadcast_to(world.probability * world.total, len(table[0]))

    def is_singular(self):
        """Whether some outcome meets a row's singular point, or has a cost that is not finite."""
        world = self.run(self.params, *self.table(1, 2**14, 1))
        return bool(world.singular) or not np.isfinite(world.total).all()

    def roughness(self, direction):
        """About how far apart the one-sided derivatives are, outcome by outcome. At a kink, any value between is right.

        It is what a polynomial of the program's order leaves over on a tiny ring around Θ. A line would not do: at a
        tie, `abs(x) * abs(y)` is smooth along every line.
        """
        order, table = self.program.order, self.table(1, 128, 1)
        h, angles = 1e-7 if order == 1 else 3e-5, 0.3 + np.arange(8) * np.pi / 4
        along, across = np.append(np.cos(angles), 0), np.append(np.sin(angles), 0)
        terms = np.array(
            [
                self.terms({name: h * (s * d + t * 2 * np.sin(37 * d)) for name, d in direction.items()}, table)
                for s, t in zip(along, across)
            ]
        )
        basis = np.stack([along**i * across**j for i in range(order + 1) for j in range(order + 1 - i)], 1)
        left_over = np.abs((basis @ np.linalg.pinv(basis) - np.eye(9)) @ (terms - terms[-1])).max(0)
        return (2 if order == 1 else 10) * left_over.mean() * len(self.choices) / h**order

    def slope(self, direction, effort=1):
        """The derivative of the program's order of the expected cost along a direction, and how far off that may be.

        Discrete draws are enumerated. Continuous ones are integrated over scrambled Sobol points, and several
        scrambles give the error.
        """
        scrambles, points, h = (8, self.points * effort, 0.02) if self.dimensions else (1, 1, 1e-5)
        h = h if self.program.order == 1 else 0.1 if self.dimensions else 1e-3
        table = self.table(scrambles, points, effort)

        @functools.cache
        def mean(t):
            terms = self.terms({name: t * value for name, value in direction.items()}, table)
            return terms.reshape(scrambles, -1).sum(1) / points

        def central(h):
            return (
                (mean(h) - mean(-h)) / (2 * h) if self.program.order == 1 else (mean(h) - 2 * mean(0) + mean(-h)) / h**2
            )

        def half_jump(h):
            if self.program.order == 1:
                return (mean(h) - 2 * mean(0) + mean(-h)) / (2 * h)
            return (mean(2 * h) - 2 * mean(h) + 2 * mean(-h) - mean(-2 * h)) / (2 * h**2)

        slopes = central(h)
        error = slopes.std(ddof=1) / np.sqrt(scrambles) if self.dimensions else 0.0
        if effort > 1 or not self.dimensions:  # a jump or a kink in Θ within the step shows as a disagreement
            error += max(
                abs(central(h / k).mean() - slopes.mean()) for k in ((3,) if self.program.order == 1 else (3, 10))
            )
        if effort > 1 and self.dimensions and self.program.order == 1:  # a kink very near Θ shows only in a tiny step
            near = central(h / 100)
            error += max(abs(near.mean() - slopes.mean()) - 5 * near.std(ddof=1), 0)
        if effort > 1 and self.dimensions:
            # Thresholds that coincide, or one at the end of a support, make a kink that no single outcome shows.
            # `kink` is half its jump in the derivative, and the verdict allows five times the error.
            kink = 1.5 * half_jump(h / 3) - 0.5 * half_jump(h)
            error += max(abs(kink.mean()) - 3 * kink.std(ddof=1) / np.sqrt(scrambles), 0) / 4
        if self.program.level is not None:
            error += self.roughness(direction)
        return (slopes.mean(), error) if np.isfinite(slopes.mean() + error) else (0.0, np.inf)
