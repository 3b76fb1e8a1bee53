"""Credit per element: the axes that the compiler finds, and the variance that they save."""

import itertools

import numpy as np
import pytest
from scipy.special import expit

import scg
from tests.support import assert_mean, assert_unbiased, compiled, gradients

W = np.cos(np.arange(12.0)).reshape(3, 4)
AXES = {
    "elementwise": (lambda b: np.sin(b), "axis 0 independent, axis 1 independent"),
    "summed by the user": (lambda b: 2 - 3 * np.sin(b).mean(), "axis 0 independent, axis 1 independent"),
    "transposed": (lambda b: np.sin(b.T) * W[:, :1], "axis 0 independent, axis 1 independent"),
    "rows of a product": (lambda b: np.tanh(b @ W).sum(), "axis 0 independent, axis 1 mixed"),
    "columns of a product": (lambda b: np.tanh(np.ones((2, 5)) @ b), "axis 0 mixed, axis 1 independent"),
    "look-up": (lambda b: scg.take(W, b) ** 2, "axis 0 independent, axis 1 independent"),
    "running sum": (lambda b: np.cumsum(b, 0) ** 2, "axis 0 causal, axis 1 independent"),
    "sliced": (lambda b: np.sin(b[1:, :2]), "axis 0 shifted, axis 1 independent"),
    "neighbours": (lambda b: np.diff(b, axis=0) ** 2, "axis 0 shifted, axis 1 independent"),
    "reversed": (lambda b: b * b[::-1], "axis 0 mixed, axis 1 independent"),
    "summed, then bent": (lambda b: b.sum() ** 2, "axis 0 mixed, axis 1 mixed"),
}


def coins(g, t, name="b", shape=(5, 3), **settings):
    return g.stochastic(name, scg.Bernoulli(logits=t), shape=shape, estimator="score", **settings)


@pytest.mark.parametrize(("cost", "axes"), AXES.values(), ids=AXES)
def test_print_shows_the_axes_found(cost, axes):
    assert f"credit     {axes}" in str(compiled(lambda g, t: g.cost("c", cost(coins(g, t)))))


def test_the_gradient_is_the_experts_to_rounding():
    """Two layers, summed to a scalar by the user: one signal per row and layer, with leave-one-out."""

    def build(g, t):
        first = coins(g, t, "first")
        g.cost("early", np.tanh(first @ W).sum())
        second = coins(g, t + first @ W, "second", (5, 4))
        g.cost("late", np.sum(second.sum(-1) ** 2) / 2)

    s = compiled(build, samples=8)
    drawn = s.sample(seed=0)
    first, second = drawn["first"], drawn["second"]
    late = second.sum(-1) ** 2 / 2

    def term(score, signal):
        return (score.sum(-1) * (signal - signal.mean(0))).sum() / 7

    by_hand = term(first - expit(0.3), np.tanh(first @ W).sum(-1) + late) + term(second - expit(0.3 + first @ W), late)
    assert s.grad(seed=0)["t"] == pytest.approx(by_hand)


def after_a_warm_up(b):
    return np.sin(np.cumsum(b, -1))[..., 2:] ** 2


def padded_running_sum(b):
    return np.sin(np.cumsum(np.concatenate([0 * b[..., :2] + 1, b, b[..., -1:] * 0], -1)[..., 1:], -1))


SHIFTS = {
    "cut": lambda b: np.sin(b[..., 1:-1] + np.arange(3)),
    "pairs": lambda b: np.sin(b[..., 1:] + 2 * b[..., :-1]),
    "second differences": lambda b: np.diff(b, 2) ** 2,
    "after a warm-up": after_a_warm_up,
    "running sum of a slice": lambda b: np.cumsum(b[..., 2:], -1) ** 2,
    "padded running sum": padded_running_sum,
    "differences of a running sum": lambda b: np.diff(np.cumsum(b, -1) ** 2) ** 2,
    "joined": lambda b: np.concatenate([b[..., 2:], b[..., :3]], -1) ** 2 * np.concatenate([b, b[..., :1]], -1),
    "terms of several sizes": lambda b: np.sin(b[..., :2]).sum(-1) + np.sin(b[..., :4]).sum(-1) + np.sin(b).sum(-1),
}


@pytest.mark.parametrize("cost", SHIFTS.values(), ids=SHIFTS)
@pytest.mark.parametrize("in_a_loop", [False, True])
def test_shifted_credit_is_unbiased(cost, in_a_loop):
    def build(g, t):
        if in_a_loop:
            b = g.scan(lambda c, x: (c, coins(g, x, shape=())), 0.0, t)[1]
        g.cost("c", cost(b if in_a_loop else coins(g, t, shape=(5,))))

    logits, outcomes = np.linspace(-1, 1, 5), np.array(list(np.ndindex((2,) * 5)), float)
    chances = np.where(outcomes, expit(logits), expit(-logits)).prod(1)
    truth = (chances * cost(outcomes).reshape(32, -1).sum(1)) @ (outcomes - expit(logits))
    assert_mean(gradients(compiled(build, logits, samples=4096), 50), truth)


def test_a_slice_costs_no_variance():
    def variance(cost):
        return (
            gradients(compiled(lambda g, t: g.cost("c", cost(coins(g, t, shape=(100,)))), np.zeros(100))).var(0).sum()
        )

    assert variance(lambda b: np.exp(b[1:])) == pytest.approx(variance(lambda b: np.exp(b) * (np.arange(100) > 0)))


def test_variance_grows_only_linearly_with_independent_elements():
    def variance(n):
        def build(g, t):
            g.cost("c", np.sum(coins(g, t, shape=(n,), baseline=None) + 1))

        return assert_unbiased(build, lambda t: n * expit(t), samples=16, repeats=800)

    assert variance(400) < 1.5 * 100 * variance(4)


def test_the_score_of_a_nodes_own_log_prob_is_dropped():
    """At the exact posterior, every sample's gradient is then zero."""

    def build(g, t):
        q = scg.Bernoulli(logits=t)
        b = g.stochastic("b", q, shape=(4,), estimator="score", baseline=None)
        g.cost("c", (q.log_prob(b) - scg.Bernoulli(logits=0.3).log_prob(b)).sum())

    assert np.abs(gradients(compiled(build, samples=1), 5)).max() < 1e-14

    def divergence(t):
        return 4 * scg.kl(scg.Bernoulli(logits=t), scg.Bernoulli(logits=0.3))

    assert_unbiased(build, divergence, at=1.0)


def test_an_own_log_prob_with_a_random_weight_is_kept():
    def build(g, t):
        q = scg.Bernoulli(probs=t)
        b = g.stochastic("b", q, estimator="score")
        g.cost("c", b * q.log_prob(b))

    assert_unbiased(build, lambda t: t * np.log(t), at=0.7)


@pytest.mark.parametrize(
    ("cost", "mean"),
    [
        (lambda z, x: np.where(z[0] > 0, x.sum() + 5, 0), lambda p: 5 * p),
        (lambda z, x: z[0] * (x.sum(1) + 5).sum(), lambda p: 10 * p),
        (lambda z, x: z[0] * np.concatenate([x[0], [5.0]]).sum(), lambda p: 5 * p),
        (lambda z, x: np.square(z.sum() - 3), lambda p: 2 * p * (1 - p) + (2 * p - 3) ** 2),
    ],
)
def test_a_constant_under_a_random_weight_is_credited(cost, mean):
    def build(g, t):
        g.cost("c", cost(coins(g, t, shape=(2,)), g.stochastic("x", scg.Normal(0.0, 1.0), shape=(2, 2))))

    assert_unbiased(build, lambda t: mean(expit(t)))


def test_a_constant_in_a_step_that_may_not_happen_is_credited():
    def build(g, t):
        def step(done, _):
            a, x = coins(g, t, shape=()), g.stochastic("x", scg.Normal(0.0, 1.0))
            g.cost("c", 0.1 * a + 0.1 * x**2 + 1)
            return a > 0, None

        g.scan(step, False, length=5, until=lambda done: done)

    assert_unbiased(build, lambda t: (1.1 + 0.1 * expit(t)) * sum(expit(-t) ** k for k in range(5)))


def test_an_own_log_prob_repeated_by_another_loop():
    def build(g, t):
        q = scg.Bernoulli(logits=t)
        b = g.stochastic("b", q, estimator="score")
        g.cost("c", g.scan(lambda total, _: (total + q.log_prob(b), None), 0.0, length=4)[0] + 3 * b)

    assert_unbiased(build, lambda t: 3 * expit(t) - 4 * scg.Bernoulli(logits=t).entropy())


def random_shifts(rng, g, b):
    """Slices, concatenations, running sums and loops, of a vector."""
    values = [b]
    for _ in range(rng.integers(2, 7)):
        x, y = values[-1], values[rng.integers(len(values))]
        size, start = min(len(x), len(y)), rng.integers(3)
        match rng.integers(6):
            case 0 if len(x) > start + 2:
                x = x[start : len(x) - rng.integers(2)]
            case 1:
                x = np.concatenate([y[: start + 1], x] if rng.random() < 0.5 else [np.ones(start), x, np.ones(2)])
            case 2:
                x = np.cumsum(x)
            case 3:
                x = g.scan(lambda c, x: (np.sin(c) + x, c * x), 0.3, x)[1]
            case 4:
                x = g.scan(lambda c, _: (np.concatenate([c[1:] ** 2, np.ones(1)]), c), x, length=3)[1][2]
            case _:
                x = x[-size:] * (0.5 + y[:size])
        values.append(np.sin(x + np.arange(len(x))))
    return values[-1]


@pytest.mark.parametrize("seed", range(25))
def test_the_exact_mean_under_random_shifts(seed):
    """With one sample and no baseline, a gradient is a function of the outcome."""

    def build(g, t):
        b = coins(g, t, shape=(5,), baseline=None)
        g.cost("c", random_shifts(np.random.default_rng(seed), g, b))

    s, seen = compiled(build, np.zeros(5), samples=1, backend="autograd"), {}
    for k in itertools.takewhile(lambda _: len(seen) < 32, itertools.count()):
        outcome = tuple(s.sample(seed=k, names=["b"])["b"][0])
        seen[outcome] = seen.get(outcome) or s.value_and_grad(seed=k)
    truth = sum(cost * (np.array(outcome) - 0.5) for outcome, (cost, _) in seen.items())
    np.testing.assert_allclose(sum(gradient["t"] for _, gradient in seen.values()), truth, atol=1e-10)
