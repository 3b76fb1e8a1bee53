"""A program's expected cost without the compiler: by enumeration and quadrature, in plain NumPy."""

import functools
import itertools
import math

import numpy as np
from scipy import special
from scipy.stats import qmc

from tests.fuzz.families import FAMILIES, Discrete
from tests.fuzz.programs import run


class Outcomes:
    """Runs a program for many outcomes at once. Each draw takes the next columns of a table."""

    softplus = staticmethod(lambda x: np.logaddexp(0, x))
    logsumexp, take = staticmethod(special.logsumexp), staticmethod(np.take)
    name = staticmethod(lambda x: x)
    blackbox = staticmethod(lambda function, x: function(x))

    def __init__(self, shape, choices=None, uniforms=None):
        self.shape, self.choices, self.uniforms = shape, choices, uniforms
        self.sizes, self.dimensions = [], 0  # of the discrete draws so far; how many continuous ones
        self.probability, self.total, self.active = 1.0, 0.0, True
        self.noise = []  # for each discrete draw, uniforms with which a sampler would make it

    def draw(self, statement, x, _):
        family, count = FAMILIES[statement.family], math.prod(statement.shape)
        if not isinstance(family, Discrete):
            self.dimensions += count
            u = np.full((1, count), 0.5) if self.uniforms is None else self.uniforms[:, self.dimensions - count :]
            value = family.quantile(x, u[:, :count].reshape(-1, *statement.shape))
            return value, family.log_density(x, value)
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
        return family.values[chosen], np.log(p)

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


class Truth:
    def __init__(self, program, params):
        self.program, self.params = program, params
        survey = self.run(params, None, None)
        self.dimensions = survey.dimensions
        self.choices = np.array(list(itertools.product(*map(range, survey.sizes))), int)

    def run(self, params, choices, uniforms):
        world = Outcomes(self.program.shape, choices, uniforms)
        with np.errstate(all="ignore"):
            run(self.program, world, params)
        return world

    def slope(self, direction, effort=1):
        """The derivative of the program's order of the expected cost along a direction, and how far off that may be.

        Discrete draws are enumerated. Continuous ones are integrated over scrambled Sobol points, and several
        scrambles give the error.
        """
        scrambles, points, h = (8, 256 * effort, 0.02) if self.dimensions else (1, 1, 1e-5)
        h = h if self.program.order == 1 else 0.1 if self.dimensions else 1e-3
        uniforms = None
        if self.dimensions:
            sobol = (qmc.Sobol(self.dimensions, rng=effort + k).random(points) for k in range(scrambles))
            uniforms = np.repeat(np.concatenate(list(sobol)) + 2.0**-31, len(self.choices), 0)
        choices = np.tile(self.choices, (scrambles * points, 1))

        @functools.cache
        def mean(t):
            world = self.run(
                {name: value + t * direction[name] for name, value in self.params.items()}, choices, uniforms
            )
            return np.broadcast_to(world.probability * world.total, len(choices)).reshape(scrambles, -1).sum(1) / points

        def central(h):
            return (
                (mean(h) - mean(-h)) / (2 * h) if self.program.order == 1 else (mean(h) - 2 * mean(0) + mean(-h)) / h**2
            )

        slopes = central(h)
        error = slopes.std(ddof=1) / np.sqrt(scrambles) if self.dimensions else 0.0
        if effort > 1 or not self.dimensions:  # a jump or a kink in Θ within the step shows as a disagreement
            error += max(
                abs(central(h / k).mean() - slopes.mean()) for k in ((3,) if self.program.order == 1 else (3, 10))
            )
        if effort > 1 and self.dimensions and self.program.order == 1:  # a kink very near Θ shows only in a tiny step
            near = central(h / 100)
            error += max(abs(near.mean() - slopes.mean()) - 5 * near.std(ddof=1), 0)
        return slopes.mean(), error
