"""The search and the split, for jumps with no closed form and for second derivatives, against quadrature and NumPy."""

import autograd
import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

import scg
from tests.compiler.test_thresholds import T, assert_close, cdf, normal, pdf, sf, surrogate, uniform
from tests.support import gradients, slope, verify_stages

SEARCHED, SPLIT = ": searched", ": split"


def sine_above(t, frequency=1, distribution=stats.norm):
    """P(sin(frequency · x) > t)."""
    turns = 2 * np.pi * np.arange(-50, 50)
    low, high = (distribution.cdf((turns + x) / frequency) for x in (np.arcsin(t), np.pi - np.arcsin(t)))
    return (high - low).sum()


def sine(g, t):
    return np.sin(normal(g)) > t


def sines_in_a_loop(g, t):
    return g.scan(lambda c, _: (c, sine(g, t)), 0.0, length=3)[1].prod()


def steps_until_sine(g, t):
    return g.scan(
        lambda c, _: ((normal(g), c[1] + 1), None), (-1.0, 0.0), until=lambda c: np.floor(np.sin(c[0]) - t) >= 0
    )[0][1]


# Each is a cost, and its mean as a function of t.
FIRST = {
    "no inverse": (sine, sine_above),
    "many close roots": (lambda g, t: np.sin(20 * normal(g)) > t, lambda t: sine_above(t, 20)),
    "several ways": (
        lambda g, t: (z := normal(g)) + np.exp(z) > t,
        lambda t: sf(optimize.brentq(lambda z: z + np.exp(z) - t, -9, 9, xtol=1e-14)),
    ),
    "a draw by rejection": (
        lambda g, t: np.sin(3 * g.stochastic("x", scg.Gamma(2 + t, 2.0))) > t,
        lambda t: sine_above(t, 3, stats.gamma(2 + t, scale=0.5)),
    ),
    "a moving support": (
        lambda g, t: np.sin(5 * uniform(g, 0.0, 1 + t)) > 0.5,
        lambda t: sine_above(0.5, 5, stats.uniform(0, 1 + t)),
    ),
    "one surface in two forms": (lambda g, t: ((x := np.sin(normal(g))) > t) & (np.exp(x - t) > 1), sine_above),
    "an atom": (lambda g, t: np.maximum(np.sin(normal(g)) - t, 0) > 0, sine_above),
    "a loop with no carry": (sines_in_a_loop, lambda t: sine_above(t) ** 3),
    "a rounding that stops a loop": (steps_until_sine, lambda t: 1 / sine_above(t)),
    "a later discrete draw": (
        lambda g, t: g.stochastic("b", scg.Bernoulli(logits=t + 2.0 * sine(g, t))),
        lambda t: special.expit(t) + sine_above(t) * (special.expit(t + 2) - special.expit(t)),
    ),
    "the edge of a domain": (lambda g, t: np.sqrt(np.sin(normal(g)) - t) < 9, sine_above),
    "a guarded root": (
        lambda g, t: np.where((x := normal(g) - t) > 0, 1 + x**1.5, 0),
        lambda t: integrate.quad(lambda x: pdf(x + t) * (1 + x**1.5), 0, 12, epsabs=1e-13)[0],
    ),
    "a ranking": (
        lambda g, t: np.argsort(np.sinh(normal(g, shape=2) + np.arange(2) * t) ** 3)[0],
        lambda t: sf(t / 2**0.5),
    ),
}


@pytest.mark.parametrize("name", FIRST)
def test_the_search_is_unbiased(name):
    cost, mean = FIRST[name]
    s = surrogate(cost, backend="native", samples=4096 if "close" in name or "support" in name else 1024)
    assert_close(gradients(s, 40), slope(mean, T))


def drawdown(z, t):
    path = np.cumsum(z, -1)
    return (np.maximum.accumulate(path, -1) - path).max(-1) > 3 + t


@pytest.mark.parametrize("cost", [drawdown, lambda z, t: np.minimum(np.exp(z), 3 + t).sum(-1) > 27])
def test_a_search_in_many_dimensions_agrees_with_differences_of_a_simulation(cost):
    z = np.random.default_rng(0).standard_normal((200_000, 20))
    differences = (1.0 * cost(z, T + 0.1) - cost(z, T - 0.1)) / 0.2
    s = surrogate(lambda g, t: cost(normal(g, shape=20), t), backend="native")
    assert SEARCHED in str(s)
    draws = gradients(s, 40)
    error = np.hypot(stats.sem(differences), stats.sem(draws))
    assert abs(draws.mean() - differences.mean()) < 4 * error < 0.1 * abs(differences.mean())


def knocked_out(start, barrier):
    """The mean of a call that is struck at 1, on two steps of volatility 0.2 that stay below the barrier."""

    def after(z):
        low, high = (np.log(x / start) / 0.2 - z for x in (1, barrier))
        return start * np.exp(0.2 * z + 0.02) * (cdf(high - 0.2) - cdf(low - 0.2)) - (cdf(high) - cdf(low))

    return integrate.quad(lambda z: pdf(z) * after(z), -9, np.log(barrier / start) / 0.2, epsabs=1e-13)[0]


def barrier_call(g, start, barrier):
    path = start * np.exp(np.cumsum(0.2 * normal(g, shape=2)))
    return np.maximum(path[-1] - 1, 0) * (path.max() < barrier)


def barrier_call_in_a_loop(g, start, barrier):
    def step(carry, _):
        price = carry[0] * np.exp(0.2 * normal(g))
        return (price, carry[1] * (price < barrier)), None

    price, is_alive = g.scan(step, (start, 1.0), length=2)[0]
    return np.maximum(price - 1, 0) * is_alive


def after_two_steps(u, t):
    """The logit of a coin, and a cost beside it."""
    return t + u * np.floor(u + t), 3 * (u > t * t) * u


def coin_after_two_steps(g, t):
    logit, cost = after_two_steps(uniform(g, -1.0, 1 + t), t)
    return g.stochastic("b", scg.Bernoulli(logits=logit)) * (1 + cost)


def mean_after_two_steps(t):
    def mean(u):
        logit, cost = after_two_steps(u, t)
        return special.expit(logit) * (1 + cost) / (2 + t)

    return integrate.quad(mean, -1, 1 + t, points=[-t, t * t, 1 - t], epsabs=1e-13)[0]


def kinked_logit(z, t):
    return abs(np.sinh(z) + z + 2 * t)


def mean_of_kinked_coin(t):
    root = optimize.brentq(lambda z: np.sinh(z) + z + 2 * t, -3, 3, xtol=1e-14)
    return integrate.quad(lambda z: pdf(z) * special.expit(kinked_logit(z, t)), -9, 9, points=[root], epsabs=1e-13)[0]


# Each is a cost, its mean as a function of t, and the method.
SECOND = {
    "barrier, in the spot": (lambda g, t: barrier_call(g, t + 0.7, 1.3), lambda t: knocked_out(t + 0.7, 1.3), "pushed"),
    "barrier in a loop, in the spot": (
        lambda g, t: barrier_call_in_a_loop(g, np.exp(t - T), 1.3),
        lambda t: knocked_out(np.exp(t - T), 1.3),
        "pushed",
    ),
    "barrier, in both": (lambda g, t: barrier_call(g, 1.3 - t, 1 + t), lambda t: knocked_out(1.3 - t, 1 + t), SPLIT),
    "barrier in a loop": (lambda g, t: barrier_call_in_a_loop(g, 1.0, 1 + t), lambda t: knocked_out(1, 1 + t), SPLIT),
    "a scored draw after two steps": (coin_after_two_steps, mean_after_two_steps, SPLIT),
    "a table's kinks": (
        lambda g, t: np.interp((z := normal(g)) + t, [0, 1], [0, 2]) + np.interp(z - t, [0, 1], [0, 1]),
        lambda t: integrate.quad(lambda x: 2 * sf(x - t) + sf(x + t), 0, 1, epsabs=1e-13)[0],
        SEARCHED,
    ),
    "a kink in a score": (
        lambda g, t: g.stochastic("b", scg.Bernoulli(logits=kinked_logit(normal(g), t))),
        mean_of_kinked_coin,
        SEARCHED,
    ),
}


@pytest.mark.parametrize("name", SECOND)
def test_the_second_derivative_is_unbiased(name):
    cost, mean, method = SECOND[name]
    s = surrogate(cost, samples=10_000, backend="native")
    choice = s.stage("searched", 2) + s.stage("estimators", 2)
    assert method in choice
    assert_close([s.hvp({"t": 1.0}, seed=k)["t"] for k in range(10)], slope(lambda t: slope(mean, t), T))


def test_a_path_takes_its_start_and_its_volatility_into_its_density_together():
    def cost(g, t):
        return (t * np.exp(np.cumsum(g.param("volatility", 0.1) * normal(g, shape=300)))).max() < 1

    assert "pushed" in surrogate(cost).stage("estimators", 2)


def chaos(g, t):
    return g.scan(lambda c, _: (4 * np.sin(c), None), normal(g), length=80)[0] > t


@pytest.mark.parametrize(
    ("cost", "reason"),
    [
        (chaos, "again and again"),
        (lambda g, t: np.where((x := np.sin(normal(g)) - t) > 0, np.log(x), 0), "without bound"),
        (lambda g, t: (sine(g, t) + 1) * np.floor(uniform(g) + (t - T)), "an end of the support"),
        (lambda g, t: ((x := np.sin(normal(g))) > t) * (1 + (x > 2 * t - T)), "coincide"),
        (lambda g, t: np.sin(g.stochastic("x", scg.VonMises(0.0, 1.0))) > t, "not a smooth function"),
    ],
)
def test_the_search_refuses_what_it_would_get_wrong(cost, reason):
    with pytest.raises(scg.BiasError, match=reason):
        surrogate(cost, samples=256).grad()


def test_the_search_needs_float64():
    with pytest.raises(scg.BiasError, match="`sin` has no known inverse; and .* float64"):
        surrogate(sine, dtype=np.float32).grad()


def test_a_second_derivative_is_refused_where_other_noise_takes_two_roots_across_each_other():
    def cost(g, t):
        return ((x := normal(g, "x")) + (z := normal(g)) > t) * (z - x > t * t)

    with pytest.raises(scg.BiasError, match="across each other"):
        surrogate(cost).hessian()


def test_all_back_ends_and_the_surrogate_loss_agree_on_a_search():
    reference, *others = (surrogate(sines_in_a_loop, samples=32, backend=x) for x in ("autograd", "native", "jax"))
    expected = reference.grad(seed=1)["t"]
    assert expected != 0
    for s in others:
        assert s.grad(seed=1)["t"] == pytest.approx(expected, rel=1e-7)
    assert autograd.grad(lambda p: reference.surrogate_loss(p, seed=1))({"t": T})["t"] == pytest.approx(expected)
    verify_stages(others[0])
    assert SEARCHED in str(reference)


def test_a_margin_whose_formula_underflows_as_written():
    s = surrogate(lambda g, t: np.log(scg.Normal(0.0, 1.0).cdf(np.sin(normal(g)) - 45)) > special.log_ndtr(t - 45))
    assert SEARCHED in str(s)
    assert_close(gradients(s, 20), slope(sine_above, T))
