"""`stop_gradient` holds the parameters on deterministic paths, and leaves draws their dependence."""

import numpy as np
import pytest
from scipy import stats

import scg
from tests.support import assert_mean, compiled, gradients

ESTIMATORS = ["pathwise", "score", "measure_valued"]


def normal(g, loc, estimator=None):
    return g.stochastic("x", scg.Normal(loc, 1.0), estimator=estimator)


def assert_slope(build, truth, at=0.3):
    assert assert_mean(gradients(compiled(build, at, samples=1024)), truth) < 0.03 * abs(truth)


def test_it_holds_parameters_and_keeps_the_value():
    s = compiled(lambda g, t: g.cost("c", t * scg.stop_gradient(g.deterministic("y", t**2))), 2.0)
    assert s.value_and_grad() == (8, {"t": 4}) and s.hvp({"t": 1.0}) == {"t": 0}
    assert scg.stop_gradient(np.arange(2)).tolist() == [0, 1]


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_every_estimator_has_the_same_mean(estimator):
    assert_slope(lambda g, t: g.cost("c", scg.stop_gradient(t * normal(g, 2 * t, estimator))), 0.6)


@pytest.mark.parametrize("where", ["within", "after"])
@pytest.mark.parametrize("estimator", ESTIMATORS[:2])
def test_through_a_carry(estimator, where):
    """With a and b for t on the deterministic paths and in the draws, the last carry's mean is (1 + a + a²) b."""

    def build(g, t):
        def step(x, _):
            g.cost("within", scg.stop_gradient(x) if where == "within" else 0.0)
            return t * x + normal(g, t, estimator), None

        last = g.scan(step, 0.0, length=3)[0]
        g.cost("after", scg.stop_gradient(last) if where == "after" else 0.0)

    assert_slope(build, 1 + 0.3 + 0.09 if where == "after" else 1 + 1.3)


@pytest.mark.parametrize("length", [100, None])
def test_after_nested_loops_that_stop(length):
    def build(g, t):
        def outer(carry, _):
            total = g.scan(lambda x, k: (x + t * normal(g, t) * scg.take(np.ones(2), k), None), carry[0], np.arange(2))
            return (total[0], carry[1] + 1), None

        g.cost("c", scg.stop_gradient(g.scan(outer, (t, 0), length=length, until=lambda carry: carry[1] >= 70)[0][0]))

    assert compiled(build).grad()["t"] == pytest.approx(140 * 0.3)


def test_truncated_backpropagation():
    def build(g, t):
        g.cost("c", g.scan(lambda x, _: (t * scg.stop_gradient(x), None), 1.0, length=3)[0])

    assert compiled(build, 2.0).value_and_grad() == (8, {"t": 4})


def test_it_accepts_a_staircase_and_check_agrees():
    def build(g, t):
        g.cost("c", -t * (g.stochastic("k", scg.Poisson(20.0)) > scg.stop_gradient(t)) + t * scg.stop_gradient(t))

    assert_slope(build, 15.5 - stats.poisson.sf(15, 20), 15.5)
    assert scg.check(compiled(build, 15.5), seed=0).verdict == "passed"


def test_top_k_routing_and_a_straight_through_rounding():
    scores, values = np.array([1.0, 3.0, 2.0]), np.array([10.0, 20.0, 30.0])

    def build(g, t):
        g.cost("routed", (t * values)[scg.stop_gradient(np.argsort(t * scores))[1:]])
        g.cost("rounded", (t + scg.stop_gradient(np.round(t) - t)) ** 2)

    assert compiled(build, 1.3).grad()["t"] == pytest.approx(50 + 2)


def test_a_threshold_on_a_draw_or_a_black_box_may_be_held():
    def build(g, t):
        g.cost(
            "c",
            scg.stop_gradient(normal(g, t) > 2 * t)
            + t * scg.stop_gradient(scg.blackbox(np.square, t, vectorized=True)),
        )

    assert_slope(build, stats.norm.pdf(0.3) + 0.09)


def test_it_is_refused_where_it_would_do_nothing():
    with pytest.raises(scg.GraphError, match="'t' reaches its argument only through draws"):
        compiled(lambda g, t: scg.stop_gradient(normal(g, t) ** 2))
    with pytest.raises(scg.GraphError, match="only through draws"):
        compiled(lambda g, t: g.scan(lambda x, _: (scg.stop_gradient(x) + normal(g, t), None), 0.0, length=2))
    assert compiled(lambda g, t: g.cost("c", t * scg.stop_gradient(g.input("x", 2.0)))).grad() == {"t": 2}
