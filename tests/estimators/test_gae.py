"""Generalised advantage estimation, against the textbook's recursion in NumPy."""

import numpy as np
import pytest
from scipy import special

import scg
from tests.support import compiled, verify_stages

STEPS, SAMPLES = 6, 8


def control(estimator, baseline, shape=(), stops=False):
    def build(g, t):
        w = g.param("w", 0.7)

        def step(x, _):
            g.deterministic("x", x), g.deterministic("taken", 1.0)
            chosen = {"learned": scg.Learned(w * np.cos(x), 2.0), "given": 1.4 * np.cos(x)}.get(baseline, baseline)
            a = g.stochastic("a", scg.Bernoulli(logits=t - x), estimator=estimator, baseline=chosen)
            g.cost("c", np.sin(x + 2 * a))
            return x + a - 0.3, None

        last = g.scan(step, np.zeros(shape), length=STEPS, until=(lambda x: x > 1) if stops else None)[0]
        g.cost("end", last**2)

    return build


def by_hand(drawn, baseline, discount, trace_decay):
    """Return the gradients in the policy's parameter and in the critic's."""
    x, a, costs = (np.moveaxis(drawn[name], 1, 0) for name in "xac")
    taken = np.broadcast_to(drawn["taken"].T.reshape(STEPS, SAMPLES, *[1] * (x.ndim - 2)), x.shape)
    costs = costs + drawn["end"] * (taken - np.append(taken[1:], 0 * taken[:1], 0))
    values = taken * 1.4 * np.cos(x) * (baseline is not None)
    if baseline == "leave_one_out":
        returns = np.array([sum(discount**k * c for k, c in enumerate(costs[t:])) for t in range(STEPS)])
        values = taken * (returns.sum(1, keepdims=True) - returns) / np.maximum(taken.sum(1, keepdims=True) - 1, 1)
    advantages, advantage, following = np.zeros(x.shape), 0.0, 0.0
    for t in reversed(range(STEPS)):
        advantage = advantages[t] = costs[t] + discount * following - values[t] + discount * trace_decay * advantage
        following = values[t]
    by_policy, by_critic = taken * (a - special.expit(0.3 - x)) * advantages, -taken * np.cos(x) * advantages
    return by_policy.sum() / SAMPLES, by_critic.sum() / SAMPLES * (baseline == "learned")


@pytest.mark.filterwarnings("ignore:The gradient in .* is zero")
@pytest.mark.parametrize("baseline", ["learned", "given", "leave_one_out", None])
@pytest.mark.parametrize(("shape", "stops"), [((), False), ((), True), ((3,), False)])
@pytest.mark.parametrize("settings", [(0.9, 0.6), (0.8, 0.0), (0.0, 1.0)])
def test_it_is_the_textbook_s(baseline, shape, stops, settings):
    s = compiled(
        control(scg.GAE(*settings), baseline, shape, stops), samples=SAMPLES, sampling="iid", backend="autograd"
    )
    found = s.grad(seed=1)
    np.testing.assert_allclose([found["t"], found["w"]], by_hand(s.sample(seed=1), baseline, *settings), atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_compiled_and_with_the_critic_alone(dtype):
    build = control(scg.GAE(0.9, 0.6), "learned", stops=True)
    s, alone = (compiled(build, dtype=dtype, samples=SAMPLES, sampling="iid", wrt=wrt) for wrt in (None, ["w"]))
    found = s.grad(seed=1)
    np.testing.assert_allclose([found["t"], found["w"]], by_hand(s.sample(seed=1), "learned", 0.9, 0.6), rtol=1e-4)
    assert alone.grad(seed=1)["w"] == pytest.approx(found["w"], rel=1e-5)
    verify_stages(s, names=("loss", "packed"))


@pytest.mark.filterwarnings("ignore:The gradient in .* is zero")
@pytest.mark.parametrize("baseline", ["learned", "auto", None])
@pytest.mark.parametrize("one", [1.0, 1 - 1e-12])
def test_with_no_discount_it_is_the_score_estimator(baseline, one):
    s, score = (compiled(control(x, baseline, stops=True), backend="autograd") for x in (scg.GAE(one, one), "score"))
    np.testing.assert_allclose(*(list(x.grad(seed=1).values()) for x in (s, score)))
    assert ("biased by design, through: a" in str(s)) == (one < 1)


@pytest.mark.parametrize("baseline", [None, 0.0])  # with the second, the compiler keeps the cost whole
def test_a_cost_counts_at_the_step_that_declares_it(baseline):
    def build(g, t):
        def step(x, _):
            a = g.stochastic("a", scg.Bernoulli(probs=t), estimator=scg.GAE(0.5, 1.0), baseline=baseline)
            return x + a, g.cost("c", x + 10 * a)

        g.scan(step, 0.0, length=3)

    assert compiled(build, samples=10**6).grad()["t"] == pytest.approx(30 + 0.5 + 0.25 + 0.5, abs=0.2)  # 5 errors


def test_a_loop_with_no_length():
    def build(g, t):
        def step(_, __):
            g.cost("c", 1.0)
            return g.stochastic("stop", scg.Bernoulli(probs=t), estimator=scg.GAE(0.9, 1.0)), None

        g.scan(step, 0.0, until=lambda stop: stop > 0)

    found = compiled(build, 0.05, samples=256).estimate()  # 1 / t steps, each of which may forgo the discounted rest
    assert abs(found.grad["t"] + 0.9 / (1 - 0.9 * 0.95) / 0.05) < 5 * found.stderr["t"] < 20


def test_bad_arguments():
    for arguments in ({"discount": 1.1}, {"trace_decay": -0.1}, {"discount": np.nan}, {"discount": "0.9"}):
        with pytest.raises(scg.GraphError, match=f"`{next(iter(arguments))}` of GAE must be a plain number in"):
            scg.GAE(**arguments)
    with pytest.raises(scg.GraphError, match="'n' cannot use GAE, as it is in no loop"):
        compiled(lambda g, t: g.stochastic("n", scg.Poisson(t), estimator=scg.GAE()))
