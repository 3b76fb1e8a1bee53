"""Coupled alternatives in long loops, and the measure-valued derivatives of counts."""

import numpy as np
import pytest
from scipy import special, stats

import scg
from scg.distributions.count_couplings import _position, binomial_beside, poisson_beside
from scg.distributions.count_samplers import binomial_draw, poisson_draw
from tests.support import DTYPES, assert_mean, assert_unbiased, compiled, evaluate, gradients, slope, verify_stages

MV = "measure_valued"
COUNTS = np.arange(200)


def is_coupled(s):
    return "alternative paths" in str(s)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("make", "pmf"),
    [
        (lambda t: scg.Binomial(7, probs=t), lambda t: stats.binom.pmf(COUNTS, 7, t)),
        (lambda t: scg.Binomial(90, logits=t - 4), lambda t: stats.binom.pmf(COUNTS, 90, special.expit(t - 4))),
        (lambda t: scg.Geometric(probs=t), lambda t: stats.geom.pmf(COUNTS + 1, t)),
    ],
)
def test_a_count_outside_loops(make, pmf, dtype):
    def build(g, t):
        k = g.stochastic("k", make(t), (2,), MV)
        g.cost("c", (k > 2) + np.sqrt(k))

    assert_unbiased(build, lambda t: 2 * pmf(t) @ ((COUNTS > 2) + np.sqrt(COUNTS)), dtype=dtype, repeats=30)


@pytest.mark.parametrize(
    ("make", "at", "truth"),
    [
        (lambda t: scg.Binomial(5, probs=t), 0.0, 5),
        (lambda t: scg.Binomial(5, probs=t), 1.0, 5 * (25 - 16)),
        (lambda t: scg.Binomial(0, probs=t), 0.5, 0),
        (lambda t: scg.Geometric(probs=t), 1.0, -1),
    ],
)
def test_a_count_that_is_certain(make, at, truth):
    s = compiled(lambda g, t: g.cost("c", g.stochastic("k", make(t), estimator=MV) ** 2), at)
    assert s.grad()["t"] == pytest.approx(truth)


def test_a_count_too_large_for_float32_to_hold_its_neighbour():
    def build(g, t):
        counts = scg.Poisson(1e9 * t), scg.Binomial(1e9, probs=t), scg.Geometric(probs=1e-9 / t)
        for k, count in enumerate(counts):
            g.cost(f"c{k}", g.stochastic(f"n{k}", count, estimator=MV))

    g = scg.Graph(np.float32)
    build(g, g.param("t", 0.3, "positive"))
    assert_mean(gradients(scg.surrogate(g, samples=256)), 3e9)


def test_large_counts_stay_coupled_in_a_short_loop():
    def build(g, t):
        def step(n, _):
            return g.stochastic("n", scg.Poisson(1e4 * t + n / 2), estimator=MV), None

        g.cost("c", g.scan(step, 0.0, length=3)[0])

    assert assert_unbiased(build, lambda t: 1.75e4 * t, samples=64) < 1e8  # the least for whole numbers is 0.7e8


def tangled(kind, estimator):
    """A short loop with each way in which a step can reach a cost."""

    def build(g, t):
        def step(carry, _):
            x, count = carry
            logits = t + np.sin(x)
            if kind == "classes":
                moves = g.stochastic("b", scg.OneHotCategorical(logits=logits[:, None] * [0, 1, 2]), None, estimator)
                move = moves @ [0.0, 1.0, -0.5]
            elif kind == "nested":
                move = g.scan(lambda y, _: (y + draw(logits - y), None), np.zeros(2), length=2)[0]
            else:
                move = draw(logits)
            x = x + move + (0.3 * move[::-1] if kind == "mixing" else 0)
            g.cost("each", np.cos(x) * move)
            return (x, count + 1), x

        def draw(logits):
            return g.stochastic("b", scg.Bernoulli(logits=logits), estimator=estimator)

        until = (lambda carry: carry[0].sum() > 2.5) if kind == "until" else None
        (last, count), path = g.scan(step, (np.zeros(2), 0.0), length=3, until=until)
        g.cost("after", np.sin(last * count))
        if kind != "classes":
            g.cost("whole", np.square(path.max(0) - path[1]))

    return build


@pytest.mark.parametrize("kind", ["plates", "mixing", "until", "nested", "classes"])
def test_a_lane_for_each_candidate_gives_the_exact_sum(kind, monkeypatch):
    exact = compiled(tangled(kind, MV), backend="autograd")
    assert not is_coupled(exact)
    monkeypatch.setattr("scg.compiler.estimation.reevaluation.lane_count", lambda *_: 18)
    s = compiled(tangled(kind, MV), backend="autograd")
    assert is_coupled(s) and s.grad(seed=1)["t"] == pytest.approx(exact.grad(seed=1)["t"], rel=1e-9)
    verify_stages(s, names=("loss", "packed"))


STEPS, STATES = 40, np.arange(4)


def queue(estimator, agents=(), stops=False, steps=STEPS):
    """A walk between 0 and 3, which forgets. Its rate of climbing has a parameter for each half of the time."""

    def build(g, t):
        def step(x, late):
            up = g.stochastic("up", scg.Bernoulli(logits=np.where(late, u, t) - 0.5 * x), estimator=estimator)
            x = np.clip(x + 2 * up - 1, 0, 3)
            return x, g.cost("c", x * x)

        u, until = g.param("u", -0.2), (lambda x: x == 3) if stops else None
        g.cost("end", 5 * np.cos(g.scan(step, np.zeros(agents), np.arange(steps) >= steps / 2, until=until)[0]))

    def mean(t, u=-0.2):
        chances, total = np.eye(4)[0], 0.0
        for k in range(steps):
            going = chances * ((STATES < 3) | (not stops))
            up = going * special.expit((t if k < steps / 2 else u) - 0.5 * STATES)
            after = np.bincount(np.minimum(STATES + 1, 3), up) + np.bincount(np.maximum(STATES - 1, 0), going - up, 4)
            chances, total = chances - going + after, total + after @ STATES**2
        return np.prod(agents) * (total + 5 * chances @ np.cos(STATES))

    return build, mean


@pytest.mark.parametrize(
    ("estimator", "agents", "stops", "dtype"),
    [
        (MV, (), False, np.float64),
        (MV, (), True, np.float32),
        ("enumerate", (3,), False, np.float32),
        ("disarm", (2,), False, np.float64),
        ("disarm", (), True, np.float64),
    ],
)
def test_a_long_loop_in_two_parameters(estimator, agents, stops, dtype):
    build, mean = queue(estimator, agents, stops)
    s = compiled(build, samples=512, dtype=dtype)
    found = [s.grad(seed=k) for k in range(60)]
    for name, truth in {"t": slope(mean, 0.3), "u": slope(lambda u: mean(0.3, u), -0.2)}.items():
        assert assert_mean([x[name] for x in found], truth) < 0.05 * abs(truth)
    assert is_coupled(s)


@pytest.mark.parametrize("backend", ["autograd", "jax"])
def test_the_back_ends_agree(backend):
    if backend == "jax":
        pytest.importorskip("jax")

    def build(g, t):
        def step(n, _):
            n = g.stochastic("left", scg.Binomial(n, probs=t), None, MV) + g.stochastic("new", scg.Poisson(20 + n / 9))
            return n, g.cost("c", n)

        g.scan(step, 50.0, length=20, until=lambda n: n < 27)

    s, other = (compiled(build, backend=name) for name in ("native", backend))
    assert is_coupled(s) and other.grad(seed=1)["t"] == pytest.approx(s.grad(seed=1)["t"], rel=1e-9)


def test_work_and_variance_are_linear_in_the_steps_of_a_chain_that_forgets():
    short, long = (compiled(queue(MV, steps=steps)[0], samples=8) for steps in (100, 800))
    assert long.programs.loss.work <= 8 * short.programs.loss.work
    assert gradients(long, 300).var() < 16 * gradients(short, 300).var()  # 64 times, if no path were dropped


def test_a_cost_of_the_whole_history_counts_a_path_that_has_met():
    def build(g, t):
        def step(_, __):
            return (b := g.stochastic("b", scg.Bernoulli(probs=t), (2,), MV)), b

        g.cost("c", g.scan(step, np.zeros(2), length=STEPS)[1].max(0))

    assert_unbiased(build, lambda t: 2 - 2 * (1 - t) ** STEPS, 0.03, samples=256)


def test_agents_that_interact():
    def build(g, t):
        def step(on, _):
            on = g.stochastic("on", scg.Bernoulli(probs=t + 0.5 * on.mean()), (6,), MV)
            return on, g.cost("c", on)

        g.scan(step, np.zeros(6), length=12)

    assert_unbiased(build, lambda t: 12 * t * (1 - 0.5 ** np.arange(1, 13)).sum(), samples=128)


@pytest.mark.parametrize(
    ("make", "mean"),
    [
        (lambda t, x: scg.Poisson(100 * t + x / 2), lambda t, x: 100 * t + x / 2),
        (lambda t, x: scg.Binomial(x + 200, probs=t), lambda t, x: (x + 200) * t),
        (lambda t, x: scg.Geometric(probs=1 / (1 + t + x / 2)), lambda t, x: t + x / 2),
        (lambda t, x: scg.Categorical(probs=scg.array([1 - t - x / 4, x / 4, t])), lambda t, x: 2 * t + x / 4),
        (lambda t, x: scg.Normal(t + x / 2, 1 + t), lambda t, x: t + x / 2),
        (lambda t, x: scg.Exponential(1 / (np.exp(t) + x / 2)), lambda t, x: np.exp(t) + x / 2),
    ],
)
def test_each_family_in_a_long_loop(make, mean):
    def build(g, t):
        g.scan(lambda x, _: (g.cost("c", g.stochastic("x", make(t, x), estimator=MV)), None), 0.0, length=STEPS)

    def total(t):
        means = [0.0]
        for _ in range(STEPS):
            means.append(mean(t, means[-1]))
        return sum(means)

    assert_unbiased(build, total, samples=256, repeats=30)


def test_a_probability_of_zero_with_a_slope_gets_its_share_of_the_picks():
    def build(g, t):
        def step(x, k):
            return x + g.stochastic("b", scg.Bernoulli(probs=np.where(k % 2, t, 0.5)), estimator=MV), None

        g.cost("c", g.scan(step, 0.0, np.arange(STEPS))[0] ** 2)

    assert assert_mean(gradients(compiled(build, 0.0, samples=256)), 20 * 21) < 20


def test_an_alternative_that_breaks_a_requirement_is_an_error():
    def build(g, t):
        def step(x, k):
            b = g.stochastic("b", scg.Bernoulli(logits=t - 40), estimator=MV)
            return x + b, g.cost("c", g.stochastic("n", scg.Bernoulli(probs=0.5 + x * (k == 5))))

        g.scan(step, 0.0, np.arange(STEPS))

    with pytest.raises(scg.NumericalError, match="probs"):
        compiled(build, samples=64).grad()


@pytest.mark.parametrize("backend", ["native", "autograd"])
def test_a_count_beside_another_is_at_the_same_quantile(backend):
    u = np.random.default_rng(0).random(2000)

    def assert_same_quantile(first, old, second, new):
        level = old.cdf(first - 1) + _position(u) * old.pmf(first)
        assert np.all((new.cdf(second - 1) <= level) & (level <= new.cdf(second)))

    for old, rate in ((400.0, 400.5), (400.0, 381.0), (4.0, 5.9), (4.0, 2.1), (1e9, 1e9 + 900)):
        first = poisson_draw(old, u)
        second = evaluate(poisson_beside, rate, u, old, first, backend=backend)
        assert_same_quantile(first, stats.poisson(old), second, stats.poisson(rate))
    for old_n, old_p, n, p in ((500, 0.2, 501, 0.2), (500, 0.2, 100, 0.23), (0, 0.99, 900, 0.987), (20, 0.5, 13, 0.6)):
        first = binomial_draw(1.0 * old_n, old_p, 1 - old_p, u)
        arguments = (1.0 * n, 3 * p, 3 - 3 * p, u, 1.0 * old_n, old_p, 1 - old_p, first)
        second = evaluate(binomial_beside, *arguments, backend=backend)
        assert_same_quantile(first, stats.binom(old_n, old_p), second, stats.binom(n, p))


def test_far_from_the_other_it_is_the_sampler_s_own():
    u = np.random.default_rng(0).random(100)
    for rate in (0.0, 900.0, np.nan):
        np.testing.assert_array_equal(poisson_beside(rate, u, 400.0, poisson_draw(400.0, u)), poisson_draw(rate, u))
    found = binomial_beside(50.0, 0.5, 0.5, u, 0.0, 0.0, 0.0, 0.0)  # as after the sampled path has stopped
    np.testing.assert_array_equal(found, binomial_draw(50.0, 0.5, 0.5, u))
