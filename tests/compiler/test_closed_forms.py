"""Cost terms that are replaced by their means over a pathwise draw."""

import numpy as np
import pytest
from scipy import stats

import scg
from tests.support import BACKENDS, assert_mean, assert_unbiased, compiled, gradients, slope

X = np.cos(1.7 * np.arange(12.0)).reshape(4, 3)
ROWS, SEEN = np.array([0, 2, 2, 1]), np.array([True, False, True, True])
COVARIANCE = 0.5 + np.eye(3)


def normal(g, t, shape=(), name="z", **options):
    return g.stochastic(name, scg.Normal(t, 2 * t), shape, **options)


def vector(g, t):
    return g.stochastic("z", scg.MultivariateNormal(t, covariance_matrix=t * COVARIANCE))


def hierarchy(g, t):
    z = normal(g, t)
    g.cost("c", z * g.stochastic("child", scg.Normal(3 * z, 1.0)))


def in_a_loop(g, t):
    def step(k, _):
        g.cost("c", (k + normal(g, t)) ** 2)
        return k + 1, None

    g.scan(step, 0.0, length=5, until=lambda k: k > 1.5)


def missing_rows(g, t):
    g.cost("c", np.where(SEEN, np.where(SEEN[:, None], X, np.nan) @ normal(g, t, 3), 0.0) ** 2)


def kl_divergence(g, t):
    q = scg.Gamma(2 + t, 3.0)
    z = g.stochastic("z", q)
    g.cost("c", q.log_prob(z) - scg.Exponential(2.0).log_prob(z))


def squares(x, t):
    return np.sum((t * x.sum(1)) ** 2 + 4 * t**2 * (x**2).sum(1))


EXACT = {
    "square": (lambda g, t: g.cost("c", (normal(g, t) - 1) ** 2), lambda t: (t - 1) ** 2 + 4 * t**2),
    "regression": (lambda g, t: g.cost("c", (X @ normal(g, t, 3)) ** 2), lambda t: squares(X, t)),
    "look-up": (lambda g, t: g.cost("c", normal(g, t, 3)[ROWS] ** 2), lambda t: 20 * t**2),
    "correlated": (
        lambda g, t: g.cost("c", (X @ vector(g, t)) ** 2),
        lambda t: np.sum((t * X.sum(1)) ** 2) + t * np.trace(X @ COVARIANCE @ X.T),
    ),
    "skewed": (lambda g, t: g.cost("c", g.stochastic("z", scg.Gamma(t, 2.0)) ** 2), lambda t: t * (t + 1) / 4),
    "simplex": (
        lambda g, t: g.cost("c", g.stochastic("z", scg.Dirichlet(t + np.arange(3))) ** 2),
        lambda t: sum(stats.beta(t + k, 2 * t + 3 - k).moment(2) for k in range(3)),
    ),
    "hierarchy": (hierarchy, lambda t: 15 * t**2),
    "loop": (in_a_loop, lambda t: t**2 + (1 + t) ** 2 + 8 * t**2),
    "missing rows": (missing_rows, lambda t: squares(X[SEEN], t)),
    "kl": (kl_divergence, lambda t: 2 * (2 + t) / 3 - np.log(2) - stats.gamma(2 + t, scale=1 / 3).entropy()),
    "prior at a scale of 0": (
        lambda g, t: g.cost("c", -scg.Normal(0.0, 1.0).log_prob(g.stochastic("z", scg.Normal(t, t * SEEN)))),
        lambda t: 3.5 * t**2 + 2 * np.log(2 * np.pi),
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_one_sample_is_exact(name):
    build, mean = EXACT[name]
    s = compiled(build, samples=1, backend="autograd")
    value, gradient = s.value_and_grad(seed=0)
    assert value == pytest.approx(mean(0.3)) and gradient["t"] == pytest.approx(slope(mean, 0.3))
    assert "it is integrated out of" in str(s)


@pytest.mark.parametrize("backend", BACKENDS)
def test_second_derivatives_are_exact_too(backend):
    assert compiled(hierarchy, samples=1, backend=backend).hessian()["t"]["t"] == pytest.approx(30)


def reversed_product(g, t):
    z = normal(g, t, 3)
    g.cost("c", z * z[::-1])


def feeds_its_loop(g, t):
    def step(x, _):
        z = g.stochastic("z", scg.Normal(x, t))
        g.cost("c", z**2)
        return z, None

    g.scan(step, t, length=2)


@pytest.mark.parametrize(
    ("build", "mean"),
    [
        (lambda g, t: g.cost("c", normal(g, t, 3)[ROWS].sum() ** 2), lambda t: (16 + 6 * 4) * t**2),
        (lambda g, t: g.cost("c", (X @ normal(g, t, 3)).sum() ** 2), lambda t: squares(X.sum(0, keepdims=True), t)),
        (lambda g, t: g.cost("c", vector(g, t).sum() ** 2), lambda t: 9 * t**2 + t * COVARIANCE.sum()),
        (reversed_product, lambda t: 7 * t**2),
        (feeds_its_loop, lambda t: 5 * t**2),
        (lambda g, t: g.cost("c", normal(g, t) ** 3), lambda t: 13 * t**3),
    ],
)
def test_dependent_elements_are_not_taken_for_independent(build, mean):
    assert_unbiased(build, mean, repeats=30, backend="autograd")


def test_a_draw_leaves_all_its_terms_or_none():
    def build(g, t):
        z = g.stochastic("z", scg.Normal(t, 0.01))
        g.cost("c", np.expm1(z - t) * t)
        g.cost("control", (t - z) * t)

    s = compiled(build, sampling="iid", backend="autograd")
    assert "analytic" not in str(s) and gradients(s, 10).std() < 1e-4


def test_a_chosen_estimator_keeps_its_draw():
    s = compiled(lambda g, t: g.cost("c", normal(g, t, estimator="pathwise") ** 2), backend="autograd")
    assert "analytic" not in str(s) and gradients(s, 5).std() > 0.1


def test_a_cross_entropy_is_not_taken_at_a_scale_of_zero():
    def build(g, t):
        g.cost("c", -scg.Laplace(0.0, 1.0).log_prob(g.stochastic("z", scg.Normal(1 + t, t * t))))

    assert compiled(build, at=0.0, backend="autograd").grad()["t"] == pytest.approx(1)


def test_a_prior_may_have_a_smaller_support_if_no_draw_leaves_it():
    def build(g, t):
        q = scg.Normal(5 + t, 0.1)
        z = g.stochastic("z", q)
        g.cost("c", q.log_prob(z) - scg.HalfNormal(1.0).log_prob(z))

    assert_mean(gradients(compiled(build, sampling="iid", backend="autograd"), 30), 5.3)


@pytest.mark.parametrize("correlated", [False, True])
def test_a_hierarchical_prior_with_a_log_normal_scale(correlated):
    def build(g, t):
        top = scg.MultivariateNormal(t, scale_tril=t * np.tri(2)) if correlated else scg.Normal(t * np.ones(2), t)
        effects = scg.Normal(t * np.arange(3), 2 * t)
        u, z = g.stochastic("u", top), g.stochastic("z", effects)
        g.cost("q", top.log_prob(u).sum() + effects.log_prob(z).sum())
        g.cost("p", -scg.Normal(0.5, np.exp(u[1])).log_prob(z).sum() - scg.Normal(0.0, 1.0).log_prob(u).sum())

    def mean(t):
        variance, squares = t**2 * (1 + correlated), ((t * np.arange(3) - 0.5) ** 2 + 4 * t**2).sum()
        return -5 * np.log(t) + 0.5 * squares * np.exp(2 * variance - 2 * t) + 3 * t + 0.5 * (3 * t**2 + variance)

    assert compiled(build, samples=1).grad()["t"] == pytest.approx(slope(mean, 0.3))
