"""Sticking the landing and DReG. Their terms must have mean zero, whatever their coefficients."""

import numpy as np
import pytest
from scipy import special, stats

import scg
from tests.support import assert_mean, compiled, gradients, slope
from tests.tunings import force

NODES, WEIGHTS = special.roots_hermitenorm(40)
WEIGHTS = WEIGHTS / WEIGHTS.sum()
SEEN = np.array([True, False, True])


def forced(build, controls, at=0.3, samples=2048):
    return force(compiled(build, at, samples=samples, sampling="iid", backend="autograd"), controls=controls)


def guide(t):
    return scg.Normal(t, np.exp(t))


def under_the_guide(function, t):
    return WEIGHTS @ function(t + np.exp(t) * NODES)


def kl_to_the_prior(t):
    return 0.5 * (t**2 + np.exp(2 * t) - 1) - t


def elbo(g, t, is_sampled=True, **options):
    z = g.stochastic("z", guide(t), **options)
    prior = scg.Normal(0.0, 1.0)
    g.cost("kl", guide(t).log_prob(z) - prior.log_prob(z) if is_sampled else scg.kl(guide(t), prior))
    g.cost("fit", np.cos(z))


def bound(g, t, mask=True, has_child=False, **options):
    z = g.stochastic("z", guide(t), 2 + (mask is not True), **options)
    log_p = scg.Normal(0.0, 1.0).log_prob(g.stochastic("u", scg.Normal(z + t, 0.0)) - t if has_child else z)
    g.cost("c", -scg.logsumexp(np.where(mask, log_p - guide(t).log_prob(z), -np.inf)))


def mean_of_the_bound(t):
    z = t + np.exp(t) * NODES
    log_weights = stats.norm.logpdf(z) - stats.norm.logpdf(z, t, np.exp(t))
    return -WEIGHTS @ np.logaddexp.outer(log_weights, log_weights) @ WEIGHTS


@pytest.mark.parametrize("controls", [1.0, -4.0])
@pytest.mark.parametrize("is_sampled", [True, False])
def test_sticking_the_landing_keeps_the_mean(is_sampled, controls):
    s = forced(lambda g, t: elbo(g, t, is_sampled), controls)
    assert f"sticking the landing, times {controls:.2f}" in str(s)
    assert assert_mean(gradients(s, 30), slope(lambda t: kl_to_the_prior(t) + under_the_guide(np.cos, t), 0.3)) < 0.1


def test_at_the_posterior_it_leaves_no_variance():
    def build(g, t):
        q = scg.Logistic(t, 1.0)
        z = g.stochastic("z", q)
        g.cost("c", q.log_prob(z) - scg.Logistic(0.3, 1.0).log_prob(z))

    plain, stuck = (gradients(forced(build, size, samples=4), 10) for size in (0.0, 1.0))
    assert plain.std() > 0.1 and np.abs(stuck).max() < 1e-12


@pytest.mark.parametrize("controls", [1.0, -4.0])
@pytest.mark.parametrize("variant", [{}, {"mask": SEEN}, {"has_child": True}])
def test_dreg_keeps_the_mean(variant, controls):
    def build(g, t):
        bound(g, t, **variant)

    s = forced(build, controls)
    assert f"(DReG), times {controls:.2f}" in str(s)
    assert assert_mean(gradients(s, 30), slope(mean_of_the_bound, 0.3)) < 0.05


def test_dreg_leaves_no_variance_at_the_posterior():
    plain, doubly = (gradients(forced(bound, size, at=0.0, samples=4), 10) for size in (0.0, 1.0))
    assert plain.std() > 0.1 and np.abs(doubly).max() < 1e-12


def coupled_weights(g, t):
    z = g.stochastic("z", guide(t), 3)
    g.cost("c", scg.logsumexp(-z * z[::-1] - guide(t).log_prob(z)))


def jump_in_a_weight(g, t):
    z = g.stochastic("z", guide(t), 3)
    g.cost("c", scg.logsumexp((z > 0) - guide(t).log_prob(z)))


def function_of_a_bound(g, t):
    z = g.stochastic("z", guide(t), 3)
    g.cost("c", np.sin(scg.logsumexp(-z * z - guide(t).log_prob(z))))


def moving_support(g, t):
    q = scg.Uniform(-1.0, t)
    z = g.stochastic("z", q)
    g.cost("c", np.sin(z) + scg.kl(q, scg.Normal(0.0, 1.0)))


def element_with_no_density(g, t):
    g.cost("c", np.sin(g.stochastic("z", scg.Normal(t, 1.0 * SEEN))))
    g.cost("kl", scg.kl(scg.Normal(t, 1.0), scg.Normal(0.0, 1.0)))


@pytest.mark.parametrize(
    "build",
    [
        coupled_weights,
        jump_in_a_weight,
        function_of_a_bound,
        moving_support,
        element_with_no_density,
        lambda g, t: elbo(g, t, estimator="pathwise"),
        lambda g, t: bound(g, t, estimator="pathwise"),
    ],
)
def test_there_is_none_where_its_mean_could_differ_from_zero_or_an_estimator_is_chosen(build):
    assert "control" not in str(forced(build, 1.0))
