"""A parameter that reaches a step in data or discrete draws is refused, and one that reaches no step is not."""

import numpy as np
import pytest

import scg
from tests.support import DTYPES, compiled, slope

X = np.array([-2.3, -0.4, 0.9, 1.7, 3.1])
GRID = np.sin(np.arange(20.0)).reshape(5, 4)
TABLE = np.cos(np.arange(40.0))
MANY = np.sin(np.arange(200.0))
LABELS = np.array([0, 1, 2, 1, 0])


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


def tax(t):
    knots, rates, income = np.array([0, 1.1, 4.3, 9.7]), np.array([0.1, 0.2, 0.3, 0.45]), 5 * t * np.abs(X)
    owed = np.r_[0, np.cumsum(np.diff(knots) * rates[:-1])]
    k = np.clip(np.searchsorted(knots, income) - 1, 0, 3)
    return scg.take(owed, k) + scg.take(rates, k) * (income - scg.take(knots, k))


def tent(d):
    return ((d >= 0) & (d < 1)) * d + ((d >= 1) & (d < 2)) * (2 - d)


def huber_by_masks(d):
    return (np.abs(d) <= 1) * 0.5 * d * d + (np.abs(d) > 1) * (np.abs(d) - 0.5)


def k_means(t):
    centres = t * GRID[:3] + 0.1
    return (GRID - centres[np.argmin(((GRID[:, None] - centres) ** 2).sum(-1), 1)]) ** 2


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
    "small fee on a large bill": lambda t: np.where(t > 20_000, 10 * t + 15, 10 * t),
    "fixed charge past a guard": lambda t: np.where(np.maximum(t - X, 0) > 1e-9, 50 + np.maximum(t - X, 0) ** 2, 0),
    "sign by division": lambda t: (t - X) / np.abs(t - X),
    "tiers": lambda t: (t > np.array([1.0, 2000, 3000])) * np.array([0, 1.0, 1.0]),
    "any": lambda t: t + 100 * np.any(t < MANY),
    "all": lambda t: t + 100 * np.all(t < MANY),
    "largest indicator": lambda t: t + np.max(1.0 * (t < MANY)),
    "product of indicators": lambda t: t + np.prod(1.0 * (t < MANY)),
    "running maximum of indicators": lambda t: t + np.maximum.accumulate(1.0 * (t < MANY))[-1],
    "median of indicators": lambda t: t + np.median(1.0 * (t < MANY)),
    "step into a function in cases": lambda t: t + np.sinc(0.5 * (t > X)),
    "step into an interpolation": lambda t: t + np.interp(np.floor(t * X), X, TABLE[:5]),
    "quorum": lambda t: t + 100 * ((t > MANY).sum() > 150),
    "threshold on a function in cases": lambda t: np.where(np.sinc(t) > 0.27, t, t + 1),
    "wide guard": lambda t: np.where(t > 1e-5, np.log(t), 0.0),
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
    "complementary masks": lambda t: huber_by_masks(t - X),
    "masks that share a boundary": lambda t: tent(t - X),
    "k-means, element by element": k_means,
    "table of brackets": tax,
    "floor under a function in cases": lambda t: np.where(np.sinc(t) > 0.27, np.sinc(t), 0.27),
    "largest of a one-hot": lambda t: (scg.one_hot(np.argmin(distances(t), 1), 3) * distances(t)).max(1),
    "sorted values at the argmin": lambda t: np.sort(distances(t)[np.arange(5), np.argmin(distances(t), 1)]) * X,
    "even function of a sign": lambda t: np.sinc(np.where(t > X, t - X, X - t)),
    "nudge": lambda t: np.where(t * X > 0, t * X, t * X - 1e-9),
    "wrapped angle": lambda t: np.cos(np.where(t * X > np.pi, t * X - 2 * np.pi, t * X)),
}
# Here the data are inputs or draws, whose values the compiler may not rely on.
MASKED = {
    "float labels": lambda g, t: (g.input("x", X) > t) != g.input("y", LABELS % 2 * 1.0),
    "argmax against float labels": lambda g, t: np.argmax(rows(t), 1) != g.input("y", 1.0 * LABELS),
    "false negatives": lambda g, t: (g.input("y", 1.0 * LABELS) == 1) & (g.input("x", X) < t),
    "one class": lambda g, t: (g.input("k", LABELS) == 2) & (g.input("x", X) < t),
    "recent years": lambda g, t: (g.input("year", 2020 + X) > 2019) & (g.input("x", X) > t),
    "a coin": lambda g, t: (g.stochastic("b", scg.Bernoulli(probs=0.5)) == 1) & (g.input("x", X) > t),
    "large demand": lambda g, t: t + 50 * (((d := g.stochastic("d", scg.Poisson(300.0))) > t) & (d > 250)),
    "a named fee": lambda g, t: (t > g.input("x", X)) * g.deterministic("fee", 2.0),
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


@pytest.mark.parametrize("name", MASKED)
def test_a_mask_or_a_label_does_not_hide_a_staircase(name):
    with pytest.raises(scg.BiasError, match="staircase"):
        compiled(lambda g, t: g.cost("c", MASKED[name](g, t))).grad()


def test_steps_may_cancel_between_costs():
    def build(g, t):
        x = g.input("x", X)
        g.cost("sold out", np.where(x < t, x, 0))
        g.cost("left", np.where(x < t, 0, t))

    assert compiled(build, backend="autograd").grad()["t"] == 3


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


def stock_that_runs_out(g, t):
    def step(stock, _):
        g.cost("income", -3.0)
        return stock - g.stochastic("demand", scg.Poisson(2.0)), None

    g.scan(step, t, until=lambda stock: stock < 1e-9)


def time_to_arrive(g, t):
    radius = g.input("radius", 1.0)
    carry, _ = g.scan(lambda c, _: ((0.9 * c[0], c[1] + t), None), (t, 0.0), until=lambda c: np.abs(c[0]) < radius)
    g.cost("c", carry[1])


@pytest.mark.parametrize("build", [inventory, deadline, choice_of_a_distribution, stock_that_runs_out, time_to_arrive])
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


@pytest.mark.parametrize("tolerance", [lambda g: 1e-5, lambda g: g.input("tolerance", 1e-10)])
def test_so_is_newtons_method_with_a_count_that_no_cost_reads(tolerance):
    def build(g, t):
        def step(carry, _):
            return (carry[0] - (carry[0] ** 2 - t) / (2 * carry[0]), carry[1] + 1), None

        most = tolerance(g)
        g.cost("c", g.scan(step, (1.0, 0), until=lambda carry: np.abs(carry[0] ** 2 - t) < most)[0][0])

    assert compiled(build, 2.0, backend="autograd").grad()["t"] == pytest.approx(0.5 / np.sqrt(2), rel=1e-3)


def test_a_step_matters_only_in_the_parameters_and_costs_that_are_asked_for():
    g = scg.Graph()
    t, level = g.param("t", 0.5), g.param("level", 0.0)
    g.deterministic("accuracy", (t > X).mean())
    g.cost("errors", (t > X).sum())
    g.cost("c", t * (level < X))
    assert scg.surrogate(g, wrt="t", costs="c").grad() == {"t": 3}
