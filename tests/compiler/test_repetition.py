"""A node's own log-probability is known as such, however it reaches the sum that repeats it."""

import numpy as np
import pytest

import scg
from tests.support import compiled

ROWS = np.linspace(-1, 2, 12)


def elbo(combine):
    def build(g, t):
        q = scg.Normal(t, 0.5)
        z = g.stochastic("z", q)
        g.cost("c", combine(g, q, z, scg.Normal(z, 1.0).log_prob(ROWS)))

    return compiled(build, samples=64, sampling="antithetic", backend="autograd")


@pytest.mark.parametrize(
    "combine",
    [
        lambda g, q, z, likelihood: scg.stop_gradient(q.log_prob(z)) - likelihood,
        lambda g, q, z, likelihood: q.log_prob(g.deterministic("named", z)) - likelihood,
        lambda g, q, z, likelihood: 12 * (q.log_prob(z) - likelihood).mean(),
        lambda g, q, z, likelihood: np.where(g.input("seen", ROWS > 0), q.log_prob(z) - likelihood, 0),
    ],
)
def test_it_is_refused_where_its_factor_is_1(combine):
    with pytest.raises(scg.GraphError, match="'z' counts 12 times"):
        elbo(combine).grad()


def test_under_a_mean_it_counts_once():
    s = elbo(lambda g, q, z, likelihood: (q.log_prob(z) - likelihood).mean())
    assert s.grad()["t"] == pytest.approx(0.3 - ROWS.mean())


def test_a_carry_does_not_hide_it():
    def summed(reduce):
        def build(g, t):
            def step(total, _):
                q = scg.Normal(t, 0.5)
                z = g.stochastic("z", q)
                return total + q.log_prob(z) - reduce(scg.Normal(z, 1.0).log_prob(ROWS)), None

            g.cost("c", g.scan(step, 0.0, length=3)[0])

        return compiled(build, samples=64, sampling="antithetic", backend="autograd")

    assert summed(np.sum).grad()["t"] == pytest.approx(3 * (0.3 - ROWS).sum())
    with pytest.raises(scg.GraphError, match="'z' counts 12 times"):
        summed(lambda rows: rows).grad()
