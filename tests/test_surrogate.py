"""The calls on a compiled graph."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import autograd
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import scg
from tests.support import BACKENDS, DTYPES, assert_mean, compiled


def chain(dtype=np.float64, estimator=None):
    g = scg.Graph(dtype)
    a, b = g.param("a", 0.3), g.param("b", np.array([0.5, -0.2]))
    first = g.stochastic("first", scg.Bernoulli(logits=a), estimator="score")
    hidden = g.deterministic("hidden", first + b * g.input("scale", 2.0))
    second = g.stochastic("second", scg.Normal(hidden, 1.0), estimator=estimator)
    g.cost("early", 3 * first)
    g.cost("late", second**2)
    g.cost("penalty", b**2)
    return g


def test_structure():
    s = scg.surrogate(chain())
    assert (s.deps("first"), s.deps("second")) == ({"a"}, {"first", "b", "scale"})
    assert s.deps("late") == {"second"}
    assert (s.downstream("first"), s.downstream("second")) == ({"early", "late"}, {"late"})
    assert (s.estimator("first"), s.estimator("second")) == ("score", "pathwise")


def test_print_gives_the_formula_and_the_reasons():
    text = str(scg.surrogate(chain()))
    assert text.startswith("L = log p(first | a)·(Q̂[first] − b[first]) + early + late + penalty")
    for part in ("early + late", "leave-one-out", "pathwise (no jump follows it)", "b, first, scale"):
        assert part in text


def test_wrt_and_costs_select():
    s = scg.surrogate(chain(), wrt=["b"], costs=["penalty"])
    value, gradient = s.value_and_grad()
    assert value == pytest.approx(0.29)
    assert list(gradient) == ["b"]
    np.testing.assert_allclose(gradient["b"], [1.0, -0.4])


@pytest.mark.parametrize("backend", BACKENDS)
def test_value_and_gradient_are_right(backend):
    s = scg.surrogate(chain(), samples=500, seed=0, backend=backend)
    results = [s.value_and_grad({"a": -0.4}, {"scale": 3}) for _ in range(60)]
    p, b = expit(-0.4), np.array([0.5, -0.2])
    assert_mean([value for value, _ in results], 3 * p + (p + 6 * p * b + 9 * b**2 + 1 + b**2).sum())
    assert_mean([g["a"] for _, g in results], p * (1 - p) * (3 + (1 + 6 * b).sum()))
    assert_mean([g["b"] for _, g in results], 6 * p + 20 * b)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("samples", [1, 2, 17, 1024, 5003, 100_000])
def test_back_ends_agree(dtype, samples):
    native, reference = (scg.surrogate(chain(dtype), samples, backend=b).value_and_grad(seed=5) for b in BACKENDS)
    tolerance = 200 * float(np.finfo(dtype).eps)
    assert native[0] == pytest.approx(reference[0], rel=tolerance)
    for name, gradient in native[1].items():
        assert gradient.dtype == reference[1][name].dtype == dtype
        np.testing.assert_allclose(gradient, reference[1][name], rtol=tolerance, atol=tolerance)


def test_seeds():
    first, second, other = (scg.surrogate(chain(), seed=seed) for seed in (1, 1, 2))
    calls = [first.value(), first.value()]
    assert calls[0] != calls[1]
    assert calls == [second.value(), second.value()] != [other.value(), other.value()]
    assert first.value(seed=7) == other.value(seed=7) == first.value_and_grad(seed=7)[0] != first.value(seed=8)
    assert scg.surrogate(chain()).value() != scg.surrogate(chain()).value()


@pytest.mark.parametrize("threads", ["1", "2"])
def test_another_process_gives_the_same_bits(threads, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    monkeypatch.setenv("PYTHONHASHSEED", threads)
    call = "scg.surrogate(chain(), 100_000).grad(seed=3)['b'].tobytes().hex()"
    code = f"import scg; from tests.test_surrogate import chain; print({call})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == eval(call)


def test_threads_may_share_a_surrogate():
    s = scg.surrogate(chain(), 50_000)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda k: s.grad(seed=k)["a"], range(40)))
    assert together == [s.grad(seed=k)["a"] for k in range(40)]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("size", [3, 5000])
def test_results_belong_to_the_caller(backend, size):
    s = compiled(lambda g, t: g.cost("c", g.stochastic("x", scg.Normal(t, 1.0)) ** 2), np.ones(size), backend=backend)
    results = [s.grad()["t"], s.sample()["x"], s.params["t"]]
    copies = [x.copy() for x in results]
    s.grad(), s.sample()
    np.testing.assert_equal(results, copies)
    for x in results:
        x[...] = 0
    assert s.params["t"].all()


def unaligned(x):
    shifted = np.ndarray(x.shape, x.dtype, np.zeros(x.nbytes + 1, np.uint8), 1)
    shifted[...] = x
    return shifted


FORMS = {
    "list": np.ndarray.tolist,
    "integers": lambda x: x.astype(np.int16),
    "float32": lambda x: x.astype(np.float32),
    "objects": lambda x: x.astype(object),
    "Fortran": np.asfortranarray,
    "strided": lambda x: np.repeat(x[::-1], 2, 1)[::-1, ::2],
    "read-only": lambda x: np.frombuffer(x.tobytes()).reshape(x.shape),
    "big-endian": lambda x: x.astype(">f8"),
    "unaligned": unaligned,
    "unmasked": np.ma.array,
    "data frame": lambda x: pd.DataFrame(x, index=range(len(x))[::-1]),
    "mixed data frame": lambda x: pd.DataFrame(x).astype({0: "Int64", 1: "Float64"}),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("rows", [2, 600])
def test_data_as_users_hold_it(form, rows):
    clean = np.arange(3.0 * rows).reshape(rows, 3) % 7

    def build(default):
        g = scg.Graph()
        g.cost("c", np.sin(g.param("w", default)) * g.input("x", default * 1.0 if default is clean else default))
        return scg.surrogate(g)

    s, expected = build(clean), np.cos(clean) * clean
    np.testing.assert_allclose(build(form(clean)).grad()["w"], expected, rtol=1e-14)
    np.testing.assert_allclose(s.grad({"w": form(clean + 1)})["w"], np.cos(clean + 1) * clean, rtol=1e-14)
    np.testing.assert_allclose(s.grad(inputs={"x": form(2 * clean)})["w"], 2 * expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.grad({"c": 1.0}), "no param named 'c'"),
        (lambda s: s.grad({"scale": 1.0}), "only the input 'scale'"),
        (lambda s: s.grad(inputs={"a": 1.0}), "only the param 'a'"),
        (lambda s: s.grad({"b": 1.0}), r"shape \(2,\)"),
        (lambda s: s.grad({"a": np.ones(1)}), r"shape \(\)"),
        (lambda s: s.grad({"a": None}), "real numbers"),
        (lambda s: s.grad([1.0]), "dict"),
        (lambda s: s.grad(seed=0.5), "seed"),
        (lambda s: s.deps("nothing"), "no node named"),
        (lambda s: s.estimator("hidden"), "no stochastic node"),
        (lambda s: s.sample(given={"first": np.ones(3)}), "shape"),
        (lambda s: scg.surrogate(chain(), wrt=["scale"]), "no param"),
        (lambda s: scg.surrogate(chain(), costs=["a"]), "no cost"),
        (lambda s: scg.surrogate(chain(), samples=0), "positive integer"),
        (lambda s: scg.surrogate(chain(), backend="fast"), "backend"),
        (lambda s: scg.surrogate(scg.Graph()).value(), "no cost"),
    ],
)
def test_malformed_calls(call, message):
    with pytest.raises(scg.GraphError, match=message):
        call(scg.surrogate(chain()))


def test_an_integer_input_refuses_fractions():
    s = compiled(lambda g, t: g.cost("c", t * g.input("n", 2)))
    assert s.grad(inputs={"n": 3.0})["t"] == 3
    with pytest.raises(scg.GraphError, match="Declare it with floats"):
        s.grad(inputs={"n": 2.5})


def test_later_declarations_do_not_reach_a_surrogate():
    g = chain()
    s = scg.surrogate(g)
    g.cost("extra", 1e6)
    assert s.value() < 100


def test_autograd_differentiates_the_surrogate_loss():
    s = scg.surrogate(chain())
    np.testing.assert_equal(autograd.grad(s.surrogate_loss)(s.params, seed=4), s.grad(seed=4))
    chained = autograd.grad(lambda u: 2 * s.surrogate_loss({"a": u**2}, seed=4))(0.5)
    assert chained == pytest.approx(2 * s.grad({"a": 0.25}, seed=4)["a"])
    with pytest.raises(scg.BiasError, match="order=2"):
        autograd.grad(autograd.grad(lambda a: s.surrogate_loss({"a": a}, seed=4)))(0.3)


def test_the_surrogate_loss_has_the_value_of_its_formula():
    def build(g, t):
        g.cost("c", 3 * g.stochastic("b", scg.Bernoulli(probs=t), estimator="score", baseline=0.5))

    s = compiled(build, samples=20)
    b = s.sample(seed=1)["b"]
    assert s.surrogate_loss(seed=1) == pytest.approx(np.mean(np.log(np.where(b, 0.3, 0.7)) * (3 * b - 0.5) + 3 * b))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("samples", [5, 3000])
def test_sample(backend, samples):
    s = scg.surrogate(chain(estimator="pathwise"), samples, backend=backend)
    drawn = s.sample(seed=2)
    assert list(drawn) == ["first", "hidden", "second", "early", "late", "penalty"]
    assert drawn["penalty"].shape == drawn["second"].shape == (samples, 2)
    np.testing.assert_allclose(drawn["hidden"], drawn["first"][:, None] + [1.0, -0.4])
    assert sum(drawn[name].sum() for name in ("early", "late", "penalty")) / samples == pytest.approx(s.value(seed=2))
    assert s.sample(given={"first": 1}, names=["early"])["early"].tolist() == [3] * samples
    each = np.arange(samples) % 2
    np.testing.assert_array_equal(s.sample(given={"first": each}, names="early")["early"], 3 * each)


def test_value_and_sample_work_where_the_gradient_is_refused():
    s = compiled(lambda g, t: g.cost("c", g.stochastic("x", scg.Normal(0.0, 1.0), None, "pathwise") > t), samples=100)
    assert s.value(seed=0) == pytest.approx(np.mean(s.sample(seed=0)["x"] > 0.3))
    assert "refused" in str(s)
    with pytest.raises(scg.BiasError):
        s.grad()
