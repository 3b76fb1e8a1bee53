"""Jumps that no comparison shows, outcomes that cannot happen, and a sum that repeats a node's own log-probability."""

import numpy as np
import pytest
from scipy import integrate, special, stats

import scg
from tests.support import assert_mean, assert_unbiased, compiled, has_no_jump, slope


def normal(g, loc, name="x", **settings):
    return g.stochastic(name, scg.Normal(loc, 1.0), **settings)


def normal_mean(f, loc, low=-12):
    return integrate.quad(lambda x: f(x) * stats.norm.pdf(x, loc), low, loc + 12, points=[0])[0]


@pytest.mark.parametrize(
    "absorbed",
    [
        lambda x, k: np.clip(x / k, 0, 1),
        lambda x, k: np.tanh(x / k),
        lambda x, k: np.minimum(np.maximum(2 * x * (1 / k) + 1, -1), 1),
        lambda x, k: np.minimum(k**x, 1),
        lambda x, k: scg.sigmoid(x * np.log(k)),
    ],
)
def test_a_divisor_of_zero_that_makes_a_step_is_scored_or_refused(absorbed):
    def drawn(g, t):
        g.cost("c", absorbed(normal(g, t), g.stochastic("k", scg.Poisson(1.0))))

    with pytest.raises(scg.NumericalError):
        compiled(drawn, samples=256).grad()
    s = compiled(lambda g, t: g.cost("c", absorbed(normal(g, t), g.input("k", [1.0, 2.0]))), samples=256)
    assert np.isfinite(s.grad()["t"]) and has_no_jump(s)
    k, x = np.array([0.0, 2.0]), (np.arange(-4000, 4000)[:, None] + 0.5) / 500
    try:
        found = [s.grad(inputs={"k": k})["t"] for _ in range(200)]
    except scg.NumericalError:
        return
    with np.errstate(all="ignore"):  # A pilot has seen the step, and taken the score function.
        assert_mean(found, (absorbed(x, k) * (x - 0.3) * stats.norm.pdf(x, 0.3)).sum() / 500)


def test_a_divisor_of_zero_is_harmless_under_a_mask_or_a_positive_numerator():
    k = np.array([0.0, 2.0])

    def build(g, t):
        x, divisor = normal(g, t), g.input("k", k)
        g.cost("masked", np.where(divisor > 0, np.tanh(x / divisor), 0.0))
        g.cost("positive", np.minimum(np.exp(x) / divisor, 1) + np.exp(-np.exp(x) / divisor))

    def cost(x):
        return np.tanh(x / 2) + min(np.exp(x) / 2, 1) + np.exp(-np.exp(x) / 2)

    assert_unbiased(build, lambda t: normal_mean(cost, t))


def test_a_cholesky_factor_that_touches_singularity_is_a_jump():
    def build(g, t):
        rows = scg.array([[normal(g, t), 0.0], [1.0, 1.0]])
        g.cost("c", np.linalg.cholesky(rows @ rows.T)[1, 0])  # the sign of the draw

    assert_unbiased(build, lambda t: 2 * stats.norm.cdf(t) - 1)


def test_positive_entries_do_not_keep_a_matrix_regular():
    def build(g, t):
        rows = scg.array([[np.exp(normal(g, t)), 1.0], [1.0, 1.0]])
        g.cost("c", np.linalg.solve(np.linalg.cholesky(rows @ rows.T), rows)[1, 1])

    assert not has_no_jump(compiled(build))


@pytest.mark.parametrize(
    "matrix",
    [
        lambda x: x[:, :2] @ x[:, :2].T + 0.1 * np.eye(2),
        lambda x: x @ x.T,
        lambda x: np.exp(-((x[0, :2, None] - x[0, :2]) ** 2)) + 1e-6 * np.eye(2),
        lambda x: np.outer(np.exp(x[0, :2]), np.exp(x[0, :2])) * np.where(np.eye(2) > 0, 1, np.tanh(x[1, 0])),
    ],
)
def test_a_cholesky_factor_that_stays_regular_is_none(matrix):
    s = compiled(lambda g, t: g.cost("c", np.linalg.cholesky(matrix(normal(g, t, shape=(2, 5))))))
    assert has_no_jump(s)


@pytest.mark.parametrize(
    "least",
    [
        lambda y: np.sort(y)[0],
        lambda y: np.partition(y, 0)[0],
        lambda y: np.sort(np.where([True, True], y, 0.0))[0],
        lambda y: np.fmin(y[0], y[1]),
        lambda y: np.nanmin(y),
    ],
)
def test_an_operation_that_discards_nan_is_a_jump(least):
    def build(g, t):
        g.cost("c", least(np.sqrt(scg.array([normal(g, t), 400.0]))))

    assert_unbiased(build, lambda t: normal_mean(np.sqrt, t, low=0) + 20 * stats.norm.cdf(-t))


def test_all_weights_under_a_logsumexp_may_be_zero():
    def build(g, t):
        g.cost("c", np.logaddexp(0, scg.logsumexp(np.log(g.stochastic("z", scg.Bernoulli(logits=t), shape=4)))))

    assert_unbiased(build, lambda t: stats.binom.pmf(range(5), 4, special.expit(t)) @ np.log1p(range(5)))


def walk(g, t, estimator="measure_valued"):
    def step(x, _):
        return x + 2 * g.stochastic("up", scg.Bernoulli(probs=np.exp(-x / t)), estimator=estimator) - 1, None

    g.cost("c", g.scan(step, 0.0, length=2)[0])


@pytest.mark.parametrize("estimator", ["measure_valued", "enumerate", "disarm"])
def test_an_impossible_outcome_need_not_meet_its_requirements(estimator):
    assert_unbiased(lambda g, t: walk(g, t, estimator), lambda t: 2 * np.exp(-1 / t), at=4.0)


def test_nor_need_one_more_event_at_a_rate_of_zero():
    def build(g, t):
        rate = t * np.array([0.0, 1.0])
        events = g.stochastic("events", scg.Poisson(rate), estimator="measure_valued")
        g.cost("c", g.stochastic("left", scg.Poisson(np.array([0.0, 50.0]) - events), estimator="score"))

    assert_unbiased(build, lambda t: 50 - t)


def test_an_impossible_outcome_with_a_slope_and_no_cost_is_refused():
    def build(g, t):
        up = g.stochastic("up", scg.Bernoulli(probs=t), estimator="measure_valued")
        g.cost("c", g.stochastic("next", scg.Bernoulli(probs=0.5 + up), estimator="score"))

    with pytest.raises(scg.BiasError, match="probability exactly 0"):
        compiled(build, 0.0).grad()


ROWS = np.linspace(-1, 2, 200)


def elbo(combine):
    def build(g, t):
        q = scg.Normal(t, 0.5)
        z = g.stochastic("z", q)
        g.cost("c", combine(g, q.log_prob(z), lambda y: scg.Normal(z, 1.0).log_prob(y)))

    return compiled(build, samples=64, sampling="antithetic")


@pytest.mark.parametrize(
    "combine",
    [
        lambda g, own, likelihood: own - likelihood(ROWS),
        lambda g, own, likelihood: -(likelihood(ROWS) - g.deterministic("log q", own.sum())).sum(),
        lambda g, own, likelihood: g.scan(lambda _, y: (None, own - likelihood(y)), None, ROWS)[1],
    ],
)
def test_a_sum_that_repeats_a_nodes_own_log_prob_is_refused(combine):
    with pytest.raises(scg.GraphError, match="'z' counts 200 times"):
        elbo(combine).grad()


def test_so_is_one_that_repeats_a_divergence():
    with pytest.raises(scg.GraphError, match="`kl` counts 200 times"):
        elbo(
            lambda g, _, likelihood: scg.kl(scg.Normal(g.param("m", 0.0), 1), scg.Normal(0, 2)) - likelihood(ROWS)
        ).grad()


@pytest.mark.parametrize(
    "combine",
    [
        lambda g, own, likelihood: own - likelihood(ROWS).sum(),
        lambda g, own, likelihood: own / 200 - likelihood(ROWS),
        lambda g, own, likelihood: (own - 200 * likelihood(ROWS)).mean(),
        lambda g, own, likelihood: np.broadcast_to(own, 200) - likelihood(ROWS),
    ],
)
def test_with_another_factor_it_is_meant(combine):
    assert elbo(combine).grad()["t"] == pytest.approx(slope(lambda t: 0.5 * ((ROWS - t) ** 2).sum(), 0.3))
