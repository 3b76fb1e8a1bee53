"""A call that goes wrong names the first node at fault, and the user's line."""

import numpy as np
import pytest

import scg
from tests.support import BACKENDS, compiled, evaluate


def noise(g):
    return g.stochastic("x", scg.Normal(0.0, 1.0))


def log_of_a_negative(g, t):
    y = g.deterministic("y", np.log(noise(g) + t))  # here
    g.cost("c", 2 * y)


def overflow(g, t):
    g.cost("c", np.exp(1e4 * t + noise(g)))  # here


def infinite_slope(g, t):
    g.cost("c", np.sqrt(t - 0.3) + noise(g))  # here


def missing_data(g, t):
    y = g.input("y", [1.0, np.nan])  # here
    g.cost("c", y * t)


def negative_scale(g, t):
    z = g.stochastic("z", scg.Normal(0.0, -t))  # here
    g.cost("c", z > 0)


def probability_above_one(g, t):
    g.cost("c", g.stochastic("z", scg.Bernoulli(probs=4 * t)))  # here


def negative_scale_in_a_density(g, t):
    likelihood = scg.Normal(0.0, -t)  # here
    g.cost("c", likelihood.log_prob(1.0))


def outside_the_support(g, t):
    g.cost("c", scg.Exponential(t).log_prob(noise(g)))  # here


def index_out_of_range(g, t):
    g.cost("c", t * scg.take(np.ones(3), g.input("k", [0, 2**40])))  # here


def index_that_is_nan(g, t):
    g.cost("c", t * scg.take(np.ones(3), g.input("k", np.nan).astype(int)))  # here


def late_in_a_loop(g, t):
    def step(level, _):
        g.cost("c", np.sqrt(level))  # here
        return level - 1, None

    g.scan(step, 40 + t, length=50)


def in_one_sample_of_many(g, t):
    g.cost("c", t * np.sqrt(noise(g) + 3.5))  # here


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (log_of_a_negative, r"'c' is nan.*starts in deterministic node 'y': log\(-"),
        (overflow, r"'c' is inf.*exp\("),
        (infinite_slope, "gradient in 't' is inf.*derivative of `sqrt`"),
        (missing_data, "'y' holds nan"),
        (negative_scale, r"`scale` of Normal must be in \(0, inf\), but is -0.3, in stochastic node 'z'"),
        (probability_above_one, "`probs` of Bernoulli .* is 1.2"),
        (negative_scale_in_a_density, "`scale` of Normal"),
        (outside_the_support, "outside the distribution's support"),
        (index_out_of_range, r"index must be in \[-3, 2\]"),
        (index_that_is_nan, "index must be in"),
        (late_in_a_loop, r"sqrt\(-0.7\)"),
        (in_one_sample_of_many, r"sqrt\(-"),
    ],
)
def test_the_first_fault_is_named(build, message, backend):
    s = compiled(build, samples=30_000 if build is in_one_sample_of_many else 16, backend=backend)
    with pytest.raises(scg.NumericalError, match=message) as caught:
        s.grad(seed=0)
    assert str(caught.value).endswith("# here")


def test_the_surrogate_works_after_an_error():
    s = compiled(lambda g, t: g.cost("c", np.log(t)))
    with pytest.raises(scg.NumericalError):
        s.value({"t": -1.0})
    assert s.grad({"t": 2.0})["t"] == 0.5


def test_sample_checks_domains_too():
    with pytest.raises(scg.NumericalError, match="`scale`"):
        compiled(negative_scale).sample()


def test_a_plain_argument_is_checked_at_once():
    with pytest.raises(scg.NumericalError, match="`rate` of Exponential"):
        scg.Exponential([1.0, -2.0])


def test_a_value_outside_its_constraint_is_refused():
    g = scg.Graph()
    g.cost("c", g.param("scale", 1.0, "positive") ** 2)
    with pytest.raises(scg.NumericalError, match="constraint"):
        scg.surrogate(g).grad({"scale": -1.0})


def test_a_row_that_is_not_looked_up_takes_no_blame():
    def build(g, t):
        k = g.stochastic("k", scg.Categorical(probs=[0.5, 0.5, 0.0]), estimator="score")
        x = g.stochastic("x", scg.Normal(0.0, np.exp(scg.take(t * np.array([1, 2, np.nan]), k))))
        g.cost("c", np.log(x + g.input("shift", 100.0)))

    s = compiled(build, samples=100)
    assert np.isfinite(s.value())
    with pytest.raises(scg.NumericalError, match="log"):
        s.value(inputs={"shift": 0})


def test_unravel_index_refuses_a_negative_index():
    with pytest.raises(scg.NumericalError, match=r"in \[0, 5\], but is -1"):
        evaluate(lambda k: np.unravel_index(k, (2, 3))[0], -1)
