"""Opaque Python within a graph."""

import traceback

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

import scg
from tests.support import BACKENDS, assert_unbiased, compiled

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


def draw(g, t, **settings):
    return g.stochastic("x", scg.Normal(t, 1.0), **settings)


@pytest.mark.parametrize("vectorized", [False, True])
def test_tuples_of_results_and_plain_arguments(backend, vectorized):
    def simulate(x, options):
        return np.sort(x, -1) * options["gain"], np.argmax(x, -1), x[..., 0] > 0

    def build(g, t):
        x, like = draw(g, t, shape=(3,)), (np.zeros(3), 0, False)
        for name, result in zip("abc", scg.blackbox(simulate, x, {"gain": 2}, like=like, vectorized=vectorized)):
            g.deterministic(name, result)

    drawn = compiled(build, samples=2500, backend=backend).sample()
    for name, expected in zip("abc", simulate(drawn["x"], {"gain": 2})):
        np.testing.assert_array_equal(drawn[name], expected, strict=True)


@pytest.mark.parametrize("vectorized", [False, True])
def test_rng_follows_the_seed_and_differs_by_sample_step_and_call(backend, vectorized):
    def noise(x, rng):
        return rng.random(np.shape(x))

    def build(g, t):
        def step(carry, _):
            return carry, scg.array([scg.blackbox(noise, carry, rng=True, vectorized=vectorized) for _ in range(2)])

        g.deterministic("u", g.scan(step, 0.0, length=3)[1])

    s = compiled(build, samples=1200, backend=backend)
    drawn = s.sample(seed=1)["u"]
    assert len(np.unique(drawn)) == drawn.size
    np.testing.assert_array_equal(drawn, s.sample(seed=1)["u"])
    assert not np.isin(drawn, s.sample(seed=2)["u"]).any()


def test_a_noisy_simulator_is_scored(backend):
    def build(g, t):
        g.cost("c", scg.blackbox(lambda x, rng: x + rng.normal(size=len(x)) > 0, draw(g, t), rng=True, vectorized=True))

    assert_unbiased(build, lambda t: stats.norm.cdf(t / np.sqrt(2)), backend=backend)


def test_calls_with_state_run_once_each_in_order_and_not_after_until(backend):
    logs = []

    def factory():
        logs.append([])
        return logs[-1]

    def note(log, what):
        log.append(what if isinstance(what, str) else float(what))
        return 1.0

    def build(g, t):
        def step(total, _):
            b = g.stochastic("b", scg.Bernoulli(logits=t))
            g.cost("c", scg.blackbox(note, b, state=factory))
            return total + b, None

        scg.blackbox(note, "start", state=factory, like=None)
        g.scan(step, 0.0, length=40, until=lambda total: total > 0)
        scg.blackbox(note, "end", state=factory)

    s = compiled(build, samples=20, backend=backend)
    cost, _ = s.value_and_grad(seed=0)
    assert len(logs) == 20
    assert all(log == ["start", *[0.0] * (len(log) - 3), 1.0, "end"] for log in logs)
    assert cost == pytest.approx(np.mean([len(log) - 2 for log in logs]))


def test_state_carries_credit_to_later_steps(backend):
    def delayed(memory, action):
        memory.append(float(action))
        return memory[0] * (len(memory) == 3)

    def build(g, t):
        def step(carry, _):
            g.cost("c", scg.blackbox(delayed, g.stochastic("b", scg.Bernoulli(logits=t)), state=list))
            return carry, None

        g.scan(step, 0.0, length=3)

    assert_unbiased(build, expit, samples=128, backend=backend)


def test_the_function_may_change_or_keep_its_arguments(backend):
    kept = []

    def vandal(x):
        kept.append(x)
        x += 1
        return 0.0

    def build(g, t):
        x = draw(g, t, shape=(2,))
        g.deterministic("after", x + scg.blackbox(vandal, x))

    s = compiled(build, samples=3, backend=backend)
    drawn, _ = s.sample(), s.sample()
    np.testing.assert_array_equal(drawn["after"], drawn["x"])
    np.testing.assert_array_equal(kept[:3], drawn["x"] + 1)


def test_an_exception_arrives_with_its_traceback_and_the_nodes_name(backend):
    def simulator(x):
        raise KeyError("inside")

    s = compiled(lambda g, t: g.cost("score", scg.blackbox(simulator, draw(g, t))), backend=backend)
    with pytest.raises(KeyError, match="inside") as caught:
        s.grad()
    assert traceback.extract_tb(caught.tb)[-1].name == "simulator"
    assert "blackbox(simulator) of cost node 'score'" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("result", "like"), [(np.ones(2), 0.0), (1.0, np.ones(2)), (None, 0.0), ("one", 0.0), (1.0, (0.0, 0.0)), (0.5, 0)]
)
def test_a_result_unlike_like_is_refused(backend, result, like):
    def build(g, t):
        g.cost("score", scg.array(scg.blackbox(lambda x: result, draw(g, t), like=like)))

    with pytest.raises(scg.GraphError, match="'score'"):
        compiled(build, backend=backend).grad()


def test_masked_actions_do_not_make_it_run_twice(backend):
    calls = []

    def build(g, t):
        action = g.stochastic("action", scg.Categorical(probs=(t + np.arange(3)) * [1, 1, 0]))
        g.cost("c", scg.blackbox(lambda log, action: log.append(action) or 1.0, calls, action))

    s = compiled(build, samples=4, backend=backend)
    s.grad()
    assert len(calls) == 4
    with pytest.raises(scg.BiasError, match="probability exactly 0"):
        s.grad({"t": 0.0})
