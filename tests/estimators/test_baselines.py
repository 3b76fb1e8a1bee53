"""Each baseline is what it says, sample for sample."""

import numpy as np
import pytest
from scipy.special import expit

import scg
from tests.support import BACKENDS, assert_unbiased, compiled


def coin_with(baseline, **options):
    def build(g, t):
        g.cost("c", 5 + 2 * g.stochastic("b", scg.Bernoulli(logits=t), estimator="score", baseline=baseline))

    return compiled(build, **options)


def by_hand(s, seed, baseline):
    b = s.sample(seed=seed)["b"]
    return np.mean((b - expit(0.3)) * (5 + 2 * b - baseline(5 + 2 * b)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("baseline", "value"),
    [
        (None, lambda cost: 0),
        (5.5, lambda cost: 5.5),
        ("leave_one_out", lambda cost: (cost.sum() - cost) / 9),
        ("auto", lambda cost: (cost.sum() - cost) / 9),
    ],
)
def test_baselines(baseline, value, backend):
    s = coin_with(baseline, samples=10, backend=backend)
    assert s.grad(seed=1)["t"] == pytest.approx(by_hand(s, 1, value))


def test_leave_one_out_needs_two_samples():
    with pytest.raises(scg.GraphError, match="at least 2 samples"):
        coin_with("leave_one_out", samples=1)


def test_a_moving_average_holds_past_unseeded_calls_only():
    s = coin_with(scg.MovingAverage(0.5), samples=10)
    assert s.grad(seed=1)["t"] == s.grad(seed=1)["t"] == pytest.approx(by_hand(s, 1, lambda cost: 0))
    older, newer = s.value_and_grad()[0], s.value_and_grad()[0]
    assert s.grad(seed=1)["t"] == pytest.approx(by_hand(s, 1, lambda cost: (0.5 * older + newer) / 1.5))


def test_a_baseline_may_use_an_earlier_draw():
    def build(g, t):
        x = g.stochastic("x", scg.Normal(0.0, 30.0))
        g.cost("c", x + g.stochastic("b", scg.Bernoulli(logits=t), estimator="score", baseline=x))

    assert assert_unbiased(build, expit) < 0.1


def test_a_critic_gets_the_gradient_of_its_squared_error():
    def build(g, t):
        critic = scg.Learned(g.param("v", 0.5), scale=4.0)
        g.cost("c", 5 + 2 * g.stochastic("b", scg.Bernoulli(logits=t), estimator="score", baseline=critic))

    s = compiled(build, samples=10)
    gradient, cost = s.grad(seed=1), s.sample(seed=1)["c"]
    assert gradient["t"] == pytest.approx(by_hand(s, 1, lambda cost: 2.0))
    assert gradient["v"] == pytest.approx(np.mean(2 * (0.5 - cost / 4)))


def test_a_critic_learns_the_value_of_each_state():
    g = scg.Graph()
    t, values = g.param("t", 0.0), g.param("values", np.zeros(4))

    def step(total, k):
        b = g.stochastic("b", scg.Bernoulli(logits=t), estimator="score", baseline=scg.Learned(values[k], 2.0))
        g.cost("c", total + b + 1)
        return total + b, None

    g.scan(step, 0.0, np.arange(4))
    learned = scg.fit(scg.surrogate(g, 4000, wrt=["values"], seed=0), 200, scg.SGD(0.1)).params["values"]
    np.testing.assert_allclose(2 * learned, np.cumsum(1 + 0.5 * np.arange(4, 0, -1))[::-1], atol=0.05)


def test_a_parameter_shared_with_the_critic_keeps_its_true_gradient():
    def build(g, t):
        g.cost("c", g.stochastic("b", scg.Bernoulli(logits=t), estimator="score", baseline=scg.Learned(3 * t)))

    assert_unbiased(build, expit)
