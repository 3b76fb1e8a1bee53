"""A parameter that reaches a step in data or discrete draws is refused, and one that reaches no step is not."""

import numpy as np
import pytest

import scg
from tests.support import DTYPES, compiled, slope

X = np.array([-2.3, -0.4, 0.9, 1.7, 3.1])
GRID = np.sin(np.arange(20.0)).reshape(5, 4)
TABLE = np.cos(np.arange(40.0))


def rows(t):
    return np.sin(GRID * t + X[:, None])


def distances(t):
    return (X[:, None] - t * np.array([-1.0, 0.5, 2.0])) ** 2


def top_two(t):
    return np.argsort(rows(t), -1)[:, 2:]


def interpolated(t):
    place = 10 + 3 * t * X
    below = np.floor(place).astype(int)
    return (below + 1 - place) * scg.take(TABLE, below) + (place - below) * scg.take(TABLE, below + 1)


STEPS = {
    "threshold on data": lambda t: 0.1 * t + (t < X).mean(),
    "threshold on many rows": lambda t: t + (np.linspace(-3, 3, 100_000) > t).mean(),
    "fixed charge": lambda t: np.where(t > X, 5 + 2 * (t - X), 0.0),
    "small units": lambda t: 1e-9 * np.where(t > X, 5 + 2 * (t - X), 0.0),
    "beside a steep term": lambda t: 1e7 * t + (t > X),
    "on a large offset": lambda t: np.where(t > X, 1e4 + 1, 1e4) * t,
    "far away": lambda t: t * (t > 1e5),
    "narrow window": lambda t: t * (np.abs(t - X) < 1e-4),
    "mostly masked": lambda t: (np.arange(50) == 31) * (t > np.linspace(-3, 3, 50)) * t,
    "rounding": lambda t: (np.round(t * X) - 1) ** 2 + t,
    "whole packs": lambda t: 3 * np.ceil(t) - t,
    "cast": lambda t: t * (t * X).astype(int),
    "remainder": lambda t: (t * X) % 1.0,
    "sign": lambda t: t * np.sign(t - X),
    "angle": lambda t: np.arctan2(t - X, -1.0),
    "test for an atom": lambda t: t * (np.maximum(t - X, 0) == 0),
    "other value at the argmax": lambda t: np.take_along_axis(GRID * t, np.argmax(rows(t), 1)[:, None], 1),
    "top-k routing": lambda t: np.take_along_axis(scg.softmax(rows(t)) * GRID, top_two(t), 1),
    "accuracy": lambda t: t * (np.argmax(rows(t), 1) == np.array([0, 1, 2, 3, 0])).mean(),
    "bin": lambda t: t * scg.take(TABLE, np.searchsorted(X, t)),
    "root that turns NaN": lambda t: np.nansum(1 + np.sqrt(t - X)),
}
CONTINUOUS = {
    "value at the argmin": lambda t: distances(t)[np.arange(5), np.argmin(distances(t), 1)],
    "nearest centre": lambda t: (X - (t * np.array([-1.0, 0.5, 2.0]))[np.argmin(distances(t), 1)]) ** 2,
    "one-hot of the argmin": lambda t: (scg.one_hot(np.argmin(distances(t), 1), 3) * distances(t)).sum(),
    "top-k values": lambda t: np.take_along_axis(rows(t), top_two(t), 1) ** 2,
    "sort": lambda t: np.sort(rows(t)) * GRID,
    "median": lambda t: np.median(rows(t)),
    "pooling": lambda t: rows(t).max(1),
    "pooling by a mask": lambda t: (rows(t) * (rows(t) == rows(t).max(1, keepdims=True))).sum(1),
    "softplus": lambda t: np.where(t * X > 20, t * X, np.log1p(np.exp(t * X))),
    "softplus with two guards": lambda t: np.where(t > 15, t, np.where(t < -15, 0.0, np.log1p(np.exp(t)))),
    "series": lambda t: np.where(np.abs(t) < 1e-3, 1 + t / 2, np.expm1(t) / t),
    "special case": lambda t: np.where(t == 0, 1.0, np.expm1(t) / t),
    "elu": lambda t: np.where(t * X > 0, t * X, np.expm1(np.minimum(t * X, 0))),
    "huber": lambda t: np.where(np.abs(t - X) < 1, 0.5 * (t - X) ** 2, np.abs(t - X) - 0.5),
    "pinball": lambda t: (X - t) * (0.3 - (X - t < 0)),
    "two indicators": lambda t: (t > X) * (t - X) + 2 * (t <= X) * (X - t),
    "signed logarithm": lambda t: np.sign(t * X) * np.log1p(np.abs(t * X)),
    "soft threshold": lambda t: np.sign(t * X) * np.maximum(np.abs(t * X) - 1, 0),
    "pieces": lambda t: np.select([t * X < -1, t * X < 1], [-2 * t * X - 1, (t * X) ** 2], 2 * t * X - 1),
    "zigzag": lambda t: np.abs(t * X - np.round(t * X)),
    "angle in a cosine": lambda t: np.cos((t * X) % (2 * np.pi)) + np.sin(np.arctan2(t - X, t)),
    "linear interpolation": interpolated,
    "guarded quotient": lambda t: np.where(np.abs(t * X) > 1e-12, X / np.abs(t * X), 0.0),
    "guarded entropy": lambda t: np.where(t * X * t * X > 0, t * X * t * X * np.log(t * X * t * X), 0.0),
    "missing data": lambda t: np.nansum((np.array([1.0, np.nan]) - t) ** 2),
    "finite part": lambda t: np.where(np.isfinite(t * X), t * X, 0.0) + np.nan_to_num(t * t),
    "pole": lambda t: 1 / (t - X) + np.tan(t),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", STEPS)
def test_a_staircase_is_refused(name, dtype):
    s = compiled(lambda g, t: g.cost("c", STEPS[name](t)), 0.7, dtype)
    with pytest.raises(scg.BiasError, match="staircase in 't'.*Add noise.*stop_gradient"):
        s.grad()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CONTINUOUS)
def test_what_is_continuous_is_no_staircase(name, dtype):
    s = compiled(lambda g, t: g.cost("c", CONTINUOUS[name](t)), 0.77, dtype, backend="autograd")
    truth = slope(lambda t: np.sum(CONTINUOUS[name](np.float64(t))), 0.77)
    assert s.grad()["t"] == pytest.approx(truth, rel=1e-4)


def inventory(g, t):
    def step(stock, _):
        order = np.where(stock < t, 30 - stock, 0.0)
        g.cost("c", 10 * (order > 0) + t * stock)
        return stock + order - g.stochastic("demand", scg.Poisson(5.0)), None

    g.scan(step, 20.0, length=10)


def deadline(g, t):
    g.cost("c", g.scan(lambda x, _: (x + t, None), 0.0, length=50, until=lambda x: x > 10)[0])


def choice_of_a_distribution(g, t):
    g.cost("c", t * g.stochastic("k", scg.Poisson(np.where(t > X, 1.0, 2.0))))


@pytest.mark.parametrize("build", [inventory, deadline, choice_of_a_distribution])
def test_a_staircase_is_refused_in_loops_and_distributions(build):
    s = compiled(build, 7.5)
    with pytest.raises(scg.BiasError, match="staircase"):
        s.grad()
    assert np.isfinite(s.value()) and "refused: The objective is a staircase" in str(s)


def test_an_iteration_that_stops_at_a_tolerance_is_no_staircase():
    def build(g, t):
        def step(carry, _):
            x = 0.5 * (carry[0] + t / carry[0])
            return (x, np.abs(x - carry[0])), None

        g.cost("c", g.scan(step, (1.0, 1.0), length=50, until=lambda carry: carry[1] < 1e-12)[0][0])

    assert compiled(build, 4.0).grad()["t"] == pytest.approx(0.25)


def test_a_step_matters_only_in_the_parameters_and_costs_that_are_asked_for():
    g = scg.Graph()
    t, level = g.param("t", 0.5), g.param("level", 0.0)
    g.deterministic("accuracy", (t > X).mean())
    g.cost("errors", (t > X).sum())
    g.cost("c", t * (level < X))
    assert scg.surrogate(g, wrt="t", costs="c").grad() == {"t": 3}
