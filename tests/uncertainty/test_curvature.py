"""Error bars on Hessian-vector products."""

import numpy as np
import pytest
from scipy import stats

import scg
from tests.support import compiled


def waves(g, t):
    x = g.stochastic("x", scg.Normal(t, 1.0))
    g.cost("c", np.cos(x[0] + 2 * x[1]))


@pytest.mark.parametrize("backend", ["native", "autograd"])
def test_the_product_is_within_its_error_bars(backend):
    found = compiled(waves, [0.3, 0.1], backend=backend).estimate(vector={"t": [1.0, -2.0]}, repeats=200)
    truth = -np.cos(0.5) * np.exp(-2.5) * np.array([[1, 2], [2, 4]]) @ [1, -2]
    assert np.all(np.abs(found.grad["t"] - truth) < 4 * found.stderr["t"])
    assert found.order == 2 and "(H v) t[1]" in str(found)


def test_the_error_bar_is_that_of_independent_products():
    s = compiled(lambda g, t: g.cost("c", g.stochastic("x", scg.Normal(t, 1.0), estimator="score") > 0), 1.0)
    found = s.estimate(vector={"t": 1.0}, rtol=0.02)
    spread = np.std([s.hvp({"t": 1.0}, seed=k)["t"] for k in range(1000)])
    assert found.reached and abs(found.grad["t"] + stats.norm.pdf(1)) < 4 * found.stderr["t"]
    assert found.stderr["t"] * found.repeats**0.5 == pytest.approx(spread, rel=0.2)


def test_a_constant_curvature_is_exact_though_the_gradient_is_noisy():
    s = compiled(lambda g, t: g.cost("c", g.stochastic("x", scg.Normal(t, 1.0)) ** 2))
    found = s.estimate(vector={"t": 3.0}, rtol=0.01)
    assert (found.grad["t"], found.reached, found.doubts) == (6, True, []) and found.stderr["t"] < 1e-14


def test_a_loop_with_no_length_grows_for_it():
    def build(g, t):
        def step(clock, _):
            g.cost("arrivals", t)
            return clock + g.stochastic("gap", scg.Exponential(1.0)), None

        g.cost("square", t * t * g.scan(step, 0.0, until=lambda clock: clock > 70)[0])

    found = compiled(build, backend="autograd").estimate(vector={"t": 1.0}, repeats=20)
    assert abs(found.grad["t"] - 2 * 71) < 5 * found.stderr["t"]


def test_the_vector_is_checked():
    with pytest.raises(scg.GraphError, match="dict by name"):
        compiled(waves, [0.3, 0.1]).estimate(vector=[1.0, 0.0])
