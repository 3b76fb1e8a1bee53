"""Measures what precision costs: the variance and the time of calls that each estimate one gradient."""

import time
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
from scipy.stats import gmean

import scg
from benchmarks.timing import all_times


class Measurement(NamedTuple):
    """The mean and the variance of a call's result, by parameter, from so many repeats, and the seconds of a call."""

    mean: dict
    variance: dict
    repeats: int
    seconds: float

    @property
    def totals(self):
        """Each parameter's total variance. An exact gradient gets that of float32's rounding, so ratios exist."""
        floors = {name: np.sum(np.square(1e-7 * x)) + 1e-100 for name, x in self.mean.items()}
        return np.array([max(self.variance[name].sum(), floors[name]) for name in sorted(floors)])

    @property
    def noise(self):
        """The geometric mean of the totals, so that the parameters' units do not matter."""
        return gmean(self.totals)

    @property
    def price(self):
        """Variance × time, to which the time to reach a given precision is proportional."""
        return self.noise * self.seconds


@contextmanager
def with_settings(**settings):
    """Give these settings, such as `estimator=`, to every node that is declared meanwhile, in place of its own."""
    declare = scg.Graph.stochastic

    def stochastic(g, name, dist, shape=None, **_):
        return declare(g, name, dist, shape, **settings)

    with mock.patch.object(scg.Graph, "stochastic", stochastic):
        yield


def compiled(model, samples, **options):
    """Return the surrogate of a model, which has `params` and `declare(g, p)`."""
    g = scg.Graph()
    model.declare(g, {name: g.param(name, value) for name, value in model.params.items()})
    return scg.surrogate(g, samples=samples, seed=0, **options)


def moments(call, repeats):
    """Return the mean and the variance of a call's results, by name, without keeping them all (Welford's method)."""
    mean, squares = {}, {}
    for count in range(1, repeats + 1):
        for name, value in call().items():
            change = np.asarray(value, float) - mean.get(name, 0)
            mean[name] = mean.get(name, 0) + change / count
            squares[name] = squares.get(name, 0) + change**2 * (count - 1) / count
    return mean, {name: total / (repeats - 1) for name, total in squares.items()}


def measure(calls, repeats, clock=time.perf_counter, budget=0.1):
    """Return a `Measurement` of each call. Its time is the lowest decile, which other programs disturb least."""
    found = {label: moments(call, repeats) for label, call in calls.items()}
    times = all_times(calls, budget=budget, clock=clock)
    return {label: Measurement(*found[label], repeats, np.quantile(times[label], 0.1)) for label in calls}


def flat(arrays):
    """Return the elements of all arrays as one vector, in the order of their names."""
    return np.hstack([np.ravel(arrays[name]) for name in sorted(arrays)])


def distances(a, b):
    """Return how many standard errors apart two measurements' means are, for each element, allowing for rounding."""
    error = np.sqrt(flat(a.variance) / a.repeats + flat(b.variance) / b.repeats)
    return abs(flat(a.mean) - flat(b.mean)) / (error + 1e-10 * (1 + abs(flat(a.mean))))
