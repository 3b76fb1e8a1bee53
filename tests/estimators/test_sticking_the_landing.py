"""Sticking the landing keeps the mean, and has no variance where q is the posterior."""

import autograd
import numpy as np
import pytest

import scg
from tests.support import BACKENDS, assert_mean, assert_unbiased, compiled, gradients

STICKING = scg.StickingTheLanding()
FACTOR = np.array([[1.0, 0.0], [0.5, 2.0]])
FAMILIES = {
    "normal": lambda t: scg.Normal(t * np.arange(3), np.exp(t)),
    "gamma": lambda t: scg.Gamma(2 + t, np.exp(t)),
    "dirichlet": lambda t: scg.Dirichlet(np.exp(t * np.arange(3))),
    "multivariate": lambda t: scg.MultivariateNormal(t, scale_tril=np.exp(t) * FACTOR),
    "squashed": lambda t: scg.TransformedDistribution(scg.Normal(t, np.exp(t)), scg.TanhTransform()),
}


def divergence(family, target, estimator=STICKING):
    def build(g, t):
        q = family(t)
        z = g.stochastic("z", q, estimator=estimator)
        g.cost("c", q.log_prob(z) - family(target).log_prob(z))

    return build


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", FAMILIES)
def test_no_variance_at_the_posterior(name, backend):
    sticking, plain = (
        compiled(divergence(FAMILIES[name], 0.3, x), 0.3, backend=backend) for x in (STICKING, "pathwise")
    )
    assert np.abs(gradients(sticking, 5)).max() < 1e-10 < gradients(plain, 5).std()


def test_the_mean_elsewhere():
    def kl(t):
        return np.sum(-t + 0.5 * (np.exp(2 * t) + (t * np.arange(3)) ** 2 - 1))

    assert_unbiased(divergence(FAMILIES["normal"], 0.0), kl, repeats=30)


def chain(g, t, target=0.3):
    def step(x, _):
        q = scg.Normal(t * x, np.exp(t))
        z = g.stochastic("z", q, estimator=STICKING)
        g.cost("c", q.log_prob(z) - scg.Normal(target * x, np.exp(target)).log_prob(z))
        return z, None

    g.scan(step, 1.0, length=3)


def test_a_chain_has_no_variance_at_the_posterior():
    assert np.abs(gradients(compiled(chain, 0.3), 5)).max() < 1e-10


def test_the_mean_of_a_chain():
    def kl(t):
        total, square = 0.0, 1.0
        for _ in range(3):
            total, square = total - t + 0.5 * (np.exp(2 * t) + t * t * square - 1), t * t * square + np.exp(2 * t)
        return total

    assert_unbiased(lambda g, t: chain(g, t, 0.0), kl, repeats=30)


def test_it_is_a_term_of_the_loss_and_shows():
    s = compiled(divergence(FAMILIES["normal"], 0.0))
    assert autograd.grad(s.surrogate_loss)({"t": 0.3}, seed=1)["t"] == pytest.approx(s.grad(seed=1)["t"])
    assert "L = sticking_the_landing(z | t) + c" in str(s) and "sticking_the_landing" in s.draw().source
    assert_mean([s.hvp({"t": 1.0})["t"] for _ in range(50)], 6 * np.exp(0.6) + 5)


def test_a_log_probability_under_a_logsumexp_is_left():
    def bound(estimator):
        def build(g, t):
            z = g.stochastic("z", q := scg.Normal(t, 1.0), shape=4, estimator=estimator)
            g.cost("c", -scg.logsumexp(scg.Normal(0.0, 1.0).log_prob(z) - q.log_prob(z)))

        return compiled(build).grad(seed=0)

    assert bound(STICKING) == bound("pathwise")


def test_a_moving_support_is_refused():
    def build(g, t):
        g.cost("c", (q := scg.Uniform(0, t)).log_prob(g.stochastic("z", q, estimator=STICKING)))

    with pytest.raises(scg.BiasError, match="support moves"):
        compiled(build).grad()
