"""A call that goes wrong names the first node at fault, and the user's line."""

import pickle
import tracemalloc

import numpy as np
import pytest

import scg
from scg.runtime.failures import diagnosis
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
        (negative_scale, r"`scale` of Normal must be in \[0, inf\), but is -0.3, in stochastic node 'z'"),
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


def data(g, *bad, shape=(5, 2), name="data"):
    """Ones, but for pairs of an index and a value."""
    values = np.ones(shape)
    for index, value in bad:
        values[index] = value
    return g.input(name, values)


def failure(build, call="grad", **options):
    with pytest.raises(scg.NumericalError) as caught:
        getattr(compiled(build, **options), call)()
    return caught.value


MASKED, USED = ((1, 0), np.nan), ((3, 1), np.nan)


def scanned(g, t, xs):
    def step(level, x):
        level = level / 2 + (np.where(np.isnan(x[0]), 0, x[0]) + x[1]) * t * noise(g)
        return level, level

    return g.scan(step, 0.0, xs)


@pytest.mark.parametrize(
    ("cost", "words"),
    [
        (lambda g, t: data(g, USED) @ (t * np.ones(2)), "nan"),
        (lambda g, t: t * data(g, MASKED, USED)[2:].T * noise(g), "nan"),
        (lambda g, t: t * np.where(np.arange(5) > 1, data(g, MASKED, USED).sum(1) + noise(g), 0), "nan"),
        (lambda g, t: t * data(g, MASKED, USED)[g.input("rows", [0, 3])], "nan"),
        (lambda g, t: t * np.concatenate([np.ones((2, 2)), np.exp(data(g, MASKED, USED))])[4:], "nan"),
        (lambda g, t: t * data(g, USED) + np.where(t > 9, data(g, MASKED, name="a"), 0) * 0, "nan"),
        (lambda g, t: scanned(g, t, data(g, MASKED, USED))[1], "nan"),
        (lambda g, t: g.stochastic("z", scg.Normal(t * data(g, USED), 1.0)), "nan"),
        (lambda g, t: t * data(g, ((3, 1), np.inf)), "inf"),
        (lambda g, t: t * np.sin(data(g, ((3, 1), np.inf))), "inf"),
        (lambda g, t: scg.Exponential(t).log_prob(data(g, ((3, 1), -2))), "-2"),
        (lambda g, t: scg.Poisson(np.exp(t + noise(g))).log_prob(data(g, ((3, 1), -2)).T), "-2"),
        (lambda g, t: g.scan(lambda c, y: (c, scg.Gamma(t, 1).log_prob(y)), 0, data(g, ((3, 1), -2)))[1], "-2"),
        (lambda g, t: scg.Normal(t, data(g, ((3, 1), -2))).log_prob(noise(g)), "-2"),
        (lambda g, t: t * scg.take(np.ones(3), data(g, ((3, 1), 7)).astype(int)), "7"),
    ],
)
def test_the_entry_at_fault_is_named(cost, words):
    def build(g, t):
        g.cost("c", cost(g, t))

    error = failure(build, "value", backend="autograd")
    assert f"'data' holds {words} at [3, 1]" in str(error)
    assert error.entry == ("data", (3, 1))


def test_an_entry_of_a_parameter_survives_pickling():
    error = failure(lambda g, t: g.cost("c", g.param("w", [1.0, np.nan]) * t))
    twin = pickle.loads(pickle.dumps(error))
    assert twin.entry == ("w", (1,)) and str(twin) == str(error)
    assert failure(log_of_a_negative).entry is None


def test_a_constant_outside_the_support_has_a_position():
    error = failure(lambda g, t: g.cost("c", scg.Exponential(t * np.exp(noise(g))).log_prob(np.array([1, 2, -1.0]))))
    assert "support at [2]" in str(error) and error.entry is None


@pytest.fixture
def evaluations(monkeypatch):
    """Of operations in NumPy, during a diagnosis."""
    done, evaluate = [], diagnosis.Diagnosis.evaluate
    monkeypatch.setattr(diagnosis.Diagnosis, "evaluate", lambda *args: done.append(None) or evaluate(*args))
    return done


STEPS = 20_000


def long_data(g):
    return data(g, MASKED, ((STEPS - 9, 1), np.nan), shape=(STEPS, 2))


def requirement_in_an_inner_loop(g, t):
    def inner(total, scale):
        return total + g.stochastic("x", scg.Normal(t, scale)), None

    return g.scan(lambda total, row: g.scan(inner, total, row), 0.0, data(g, ((STEPS - 9, 1), -1), shape=(STEPS, 2)))[0]


def slope_in_a_late_step(g, t):
    xs = data(g, (STEPS - 9, 0.3), shape=STEPS)
    return g.scan(lambda level, x: (level + np.sqrt(x - t), None), 0.0, xs)[0]


@pytest.mark.parametrize(
    ("cost", "words"),
    [
        (lambda g, t: scanned(g, t, long_data(g))[0], f"holds nan at [{STEPS - 9}, 1]"),
        (lambda g, t: scanned(g, t, long_data(g))[1][-3], f"holds nan at [{STEPS - 9}, 1]"),
        (lambda g, t: g.scan(lambda x, _: (x / 2 + t, x), g.input("x", np.nan), length=STEPS)[0], "'x' holds nan"),
        (requirement_in_an_inner_loop, f"holds -1 at [{STEPS - 9}, 1]"),
        (slope_in_a_late_step, "derivative of `sqrt`"),
    ],
)
def test_a_long_loop_is_explained_from_a_few_steps(cost, words, evaluations):
    assert words in str(failure(lambda g, t: g.cost("c", cost(g, t))))
    assert len(evaluations) < 2000


@pytest.mark.parametrize("sampling", ["iid", "antithetic", "sobol"])
def test_a_late_sample_is_found_without_running_the_others_slowly(sampling, evaluations):
    s = compiled(lambda g, t: g.cost("c", t * np.sqrt(noise(g) + 4.5)), samples=2_000_001, sampling=sampling)
    first = next(x for x in s.sample(seed=0, names="x")["x"] + 4.5 if x < 0)
    with pytest.raises(scg.NumericalError) as caught:
        s.grad(seed=0)
    assert f"sqrt({first:g})" in str(caught.value) and len(evaluations) < 2000  # some hundred for each tile


def test_many_rows_are_explained_with_few_samples():
    rows = 10**6
    s = compiled(lambda g, t: g.cost("c", np.sin(data(g, (777, np.nan), shape=rows) * noise(g) + t)), samples=64)
    tracemalloc.start()
    try:
        with pytest.raises(scg.NumericalError, match=r"holds nan at \[777\]"):
            s.value()
        assert tracemalloc.get_traced_memory()[1] < 32 * 8 * rows
    finally:
        tracemalloc.stop()


def test_a_rerun_that_would_take_too_long_still_points_to_the_data(monkeypatch):
    monkeypatch.setattr(diagnosis, "_MOST_LOOPED", 10)
    error = failure(lambda g, t: g.cost("c", scanned(g, t, data(g, USED))[0]))
    assert "too much time" in str(error) and error.entry == ("data", (3, 1))
