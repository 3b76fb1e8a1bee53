"""A loop with `until` and no length runs until each sample has stopped."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import scg
from tests.support import assert_mean, assert_unbiased, compiled


def arrivals(g, t, length=None, **settings):
    """One more than the arrivals before time 3, so the mean is 3t + 1."""

    def step(clock, _):
        g.cost("count", 1.0)
        return clock + g.stochastic("gap", scg.Exponential(t), **settings), None

    g.scan(step, 0.0, length=length, until=lambda clock: clock > 3)


def tosses(g, t, **settings):
    """Until the first head, so the mean is 1 / t."""

    def step(carry, _):
        return (g.stochastic("head", scg.Bernoulli(probs=t), **settings), carry[1] + 1), None

    g.cost("count", g.scan(step, (0.0, 0.0), until=lambda carry: carry[0] > 0)[0][1])


@pytest.mark.parametrize("rate, sampling", [(2.0, "iid"), (25.0, "antithetic"), (100.0, "sobol")])
def test_it_needs_no_guessed_cap(rate, sampling):
    assert_unbiased(arrivals, lambda t: 3 * t + 1, rate, sampling=sampling)


@pytest.mark.parametrize("estimator", [None, "measure_valued"])
def test_the_outcomes_that_an_estimator_tries_get_room_too(estimator):
    assert_unbiased(lambda g, t: tosses(g, t, estimator=estimator), lambda t: 1 / t, 0.2, samples=256)


def test_a_rare_outcome_with_a_long_loop_is_tried_in_full():
    def build(g, t):
        steps = 1 + 500 * g.stochastic("rare", scg.Bernoulli(probs=t), estimator="enumerate")
        g.cost("c", g.scan(lambda k, _: (k + 1, None), 0.0, until=lambda k: k >= steps)[0])

    assert compiled(build, 1e-9).grad()["t"] == pytest.approx(500)


@pytest.mark.parametrize("samples", [1, 300])
def test_a_seeded_call_does_not_depend_on_the_calls_before(samples):
    fresh, grown = (compiled(arrivals, 10.0, samples=samples) for _ in range(2))
    assert grown.value({"t": 300.0}, seed=1) > 800
    for s in (fresh, grown):
        s.grad()  # which feeds a moving average
    assert grown.grad(seed=1)["t"] == pytest.approx(fresh.grad(seed=1)["t"], rel=1e-9)


def test_short_calls_after_a_long_one_go_back_to_a_short_horizon():
    s, fresh = (compiled(arrivals, 1.0, samples=8) for _ in range(2))

    def horizon(rate, calls):
        for _ in range(calls):
            s.value({"t": rate})
        return s.programs.usual.programs.request.graph.stopping_loops[0].attr.length

    assert horizon(2000.0, 1) == 8192 and horizon(1.0, 3) == 64
    assert horizon(2000.0, 1) == 8192 and horizon(50.0, 20) == 256
    for seed, rate in enumerate([1.0, 50.0, 2000.0, 50.0, 1.0]):
        assert s.value({"t": rate}, seed=seed) == fresh.value({"t": rate}, seed=seed)


def test_long_calls_seldom_try_a_short_horizon():
    steps = []

    def build(g, t):
        def step(k, _):
            return k + scg.blackbox(lambda k: steps.append(k) or np.ones_like(k), k, vectorized=True), None

        g.cost("c", t * g.scan(step, 0.0, until=lambda k: k >= 70)[0])

    s = compiled(build, 1.0, samples=1)
    assert all(s.value() == 70 for _ in range(200)) and len(steps) < 1.1 * 200 * 70


def test_every_way_to_call_it_agrees():
    s = compiled(arrivals, 40.0, samples=16)
    cost, gradient = s.value_and_grad(seed=3)
    with ThreadPoolExecutor(2) as pool:
        others = [pickle.loads(pickle.dumps(s)), compiled(arrivals, 40.0, executor=pool)]
        others += [compiled(arrivals, 40.0, backend=backend) for backend in ("autograd", "jax")]
        for found in [*(other.value_and_grad(seed=3) for other in others), s.to_jax()({}, 3)]:
            np.testing.assert_allclose([found[0], found[1]["t"]], [cost, gradient["t"]], rtol=1e-6)
    draws = s.sample(seed=3)
    steps = draws["count"].sum(1)
    assert steps.mean() == cost and draws["gap"].shape == (16, steps.max())
    assert (draws["gap"].sum(1) > 3).all() and ((draws["gap"] > 0).sum(1) == steps).all()


def test_second_derivatives_error_bars_checks_and_training():
    s = compiled(tosses, 0.1, samples=4096)
    assert_mean([s.hvp({"t": 1.0}, seed=k)["t"] for k in range(50)], 2 / 0.1**3)
    result = s.estimate()
    assert abs(result.grad["t"] + 100) < 5 * result.stderr["t"] and result.reached_length == {}
    assert scg.check(s, seed=0, seconds=2).verdict != "failed"

    def build(g, t):
        arrivals(g, t)
        g.cost("pull", -120 * np.log(t))

    assert scg.fit(compiled(build, 10.0, samples=256), 300, scg.SGD(1.0)).params["t"] == pytest.approx(40, rel=0.05)


def test_loops_with_no_length_nest():
    def build(g, t):
        def customer(carry, _):
            def item(total, _):
                return total + 1, None

            items = g.scan(item, 0.0, until=lambda total: total >= 100 - carry[1])[0]
            return (carry[0] + t * items, carry[1] + 1), None

        g.cost("c", g.scan(customer, (0.0, 0.0), until=lambda carry: carry[1] >= 70)[0][0])

    assert compiled(build).grad()["t"] == sum(range(31, 101))


def test_a_loop_that_never_ends_is_refused():
    s = compiled(tosses, 0.0, samples=100_000)
    with pytest.raises(scg.GraphError, match="not stopped after 1,048,576 steps"):
        s.value()
    assert s.value({"t": 1.0}) == pytest.approx(1)


def test_a_fault_in_a_late_step_is_explained():
    def build(g, t):
        g.cost(
            "c",
            g.scan(lambda x, _: ((x[0] + 1, t * np.log(200 - x[0])), None), (0.0, 0.0), until=lambda x: x[0] > 200)[0][
                1
            ],
        )

    with pytest.raises(scg.NumericalError, match=r"log\(0\) gives -inf"):
        compiled(build).grad()


def test_what_would_need_a_static_length_is_refused():
    with pytest.raises(scg.GraphError, match="has no `ys`"):
        scg.Graph().scan(lambda x, _: (x + 1, x), 0.0, until=lambda x: x > 3)
    with pytest.raises(scg.GraphError, match="its loop has no length"):
        compiled(arrivals, 1.0).sample(given={"gap": np.ones(5)})


@pytest.mark.parametrize("executor", [False, True])
def test_estimate_reports_the_share_that_reached_a_given_length(executor):
    with ThreadPoolExecutor(1) as pool:
        s = compiled(lambda g, t: arrivals(g, t, length=60), 18.0, samples=100, executor=pool if executor else None)
        result = s.estimate()
    (share,), truth = result.reached_length.values(), stats.poisson.sf(58, 54)
    assert abs(share - truth) < 5 * np.sqrt(truth * (1 - truth) / 10_000)
    assert f"{100 * share:.3g}% of the samples reached the length" in str(result)
