"""REBAR's tuned scale and temperature, and RELAX."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import special

import scg
from tests.support import DTYPES, assert_mean, assert_unbiased, compiled, gradients, slope


def toy(estimator, **settings):
    """The problem of Grathwohl et al., whose best logit is −∞."""

    def build(g, t):
        b = g.stochastic("b", scg.Bernoulli(logits=t), estimator=estimator(g), **settings)
        g.cost("c", (b - 0.499) ** 2)

    return build


def network(g):
    w, b = g.param("w", np.random.default_rng(0).normal(size=8)), g.param("offsets", np.zeros(8))
    v = g.param("v", np.zeros(8))
    return scg.Relax(lambda z: np.tanh(z * w + b) @ v)


@pytest.mark.parametrize(
    ("build", "samples"),
    [(toy(lambda g: "rebar"), 1), (toy(lambda g: "rebar"), 8), (toy(network, baseline=None), 1)],
)
def test_it_learns_the_toy_problem_as_its_variance_falls(build, samples):
    s = compiled(build, 0.0, samples=samples)
    before = gradients(s, 1000)
    params = scg.fit(s, 10_000, optimizer=scg.Adam(0.01)).params
    assert special.expit(params["t"]) < 0.1
    after = gradients(s, 1000, params=params)
    assert after.var() < before.var() / 1000
    assert_mean(after, slope(lambda t: 0.002 * special.expit(t), params["t"]))


def coupled(estimator, classes, **settings):
    """A smooth cost of three draws, for which a relaxation is a good control."""
    worth = np.array([0.0, 1.0, 2.5])

    def build(g, t):
        d = scg.OneHotCategorical(logits=t * worth) if classes else scg.Bernoulli(logits=t)
        z = g.stochastic("z", d, (3, 3) if classes else (3,), estimator(g), **settings)
        g.cost("c", 50 + ((z @ worth if classes else z).sum() + 1) ** 2)

    def mean(t):
        p, x = (special.softmax(t * worth), worth) if classes else (special.softmax([0, t]), np.arange(2))
        return 3 * (p @ x**2 - (p @ x) ** 2) + (3 * p @ x + 1) ** 2

    return build, mean


@pytest.mark.parametrize(("classes", "dtype", "samples"), [(False, np.float32, 1), (True, np.float64, 4)])
def test_rebar_stays_unbiased_as_it_tunes_itself(classes, dtype, samples):
    build, mean = coupled(lambda g: "rebar", classes)
    s = compiled(build, dtype=dtype, samples=samples)
    tuning = np.array([s.grad()["t"] for _ in range(20_000)])
    assert_mean(tuning, slope(mean, 0.3))
    score = compiled(coupled(lambda g: scg.Score(), classes)[0], samples=samples)
    assert tuning[1000:].var() < 0.7 * np.var([score.grad()["t"] for _ in range(5000)][1000:])
    assert "tuned on earlier calls" in str(s)


def test_a_seeded_call_does_not_tune_and_a_checkpoint_keeps_the_tuning(tmp_path):
    s, resumed, whole = (compiled(toy(lambda g: "rebar"), samples=2, backend="autograd") for _ in range(3))
    assert s.grad(seed=1) == s.grad(seed=1) == s.grad(seed=1)
    scg.fit(s, 6, checkpoint=tmp_path / "run.npz")
    whole.grad(seed=2)
    assert scg.fit(resumed, 12, checkpoint=tmp_path / "run.npz").params == scg.fit(whole, 12).params


def test_a_checkpoint_from_before_rebar_was_tuned_resumes(tmp_path):
    path = shutil.copy(Path(__file__).parents[1] / "data/format_1/rebar.npz", tmp_path)
    result = scg.fit(compiled(toy(lambda g: "rebar"), 0.0, samples=1), 10, checkpoint=path)
    assert result.resumed_at == 5 and len(result.history) == 10


def test_one_overflow_does_not_spoil_the_tuning():
    def build(g, t):
        g.cost("c", g.input("size", 1.0) * g.stochastic("b", scg.Bernoulli(logits=t), estimator="rebar"))

    s = compiled(build, dtype=np.float32)
    for size in (1.0, 1.0, 1e30, 1.0):
        s.grad(inputs={"size": size})
    assert np.isfinite(s.programs.averages).all()


@pytest.mark.parametrize("classes", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_relax_is_unbiased_for_any_control_and_trains_it(classes, dtype):
    def relax(g):
        w = g.param("w", np.array([1.0, -2.0, 0.5]))
        return scg.Relax(lambda z: np.sin(z @ w).sum() + 10 * (z @ w).sum(), temperature=0.7)

    build, mean = coupled(relax, classes)
    assert_unbiased(build, mean, dtype=dtype, repeats=50)
    s = compiled(build, dtype=dtype, samples=16, wrt=["w"])
    tuned, both = scg.fit(s, 1000, optimizer=scg.Adam(0.03)).params, compiled(build, dtype=dtype)
    assert gradients(both, 500, params=tuned).var() < gradients(both, 500).var() / 2
    assert both.estimator("z") == "relax" and "biased" not in str(both)


@pytest.mark.parametrize("classes", [False, True])
def test_the_control_s_gradient_is_that_of_the_mean_square(classes):
    def build(g, t):
        logits, w = g.param("logits", np.array([0.3, -0.5, 1.0])), g.param("w", 0.8)
        d = (scg.OneHotCategorical if classes else scg.Bernoulli)(logits=logits)
        z = g.stochastic("z", d, None, scg.Relax(lambda z: np.sin(w * z @ [1.0, 2.0, 4.0])), None)
        g.cost("c", (z @ [1.0, 2.0, 4.0]) ** 2)

    s = compiled(build, samples=1, wrt=["logits", "w"], backend="autograd")
    truth = slope(lambda w: np.square(s.grad({"w": w}, seed=1)["logits"]).sum(), 0.8)
    assert s.grad(seed=1)["w"] == pytest.approx(truth, rel=1e-6)


def test_relax_reads_the_carry_of_a_loop_that_grows_and_its_costs_may_be_black_boxes():
    def build(g, t):
        def step(carry, _):
            relax = scg.Relax(lambda z: g.param("w", -9.0) * z * np.cos(carry[1] / 9))
            return (g.stochastic("head", scg.Bernoulli(probs=t), estimator=relax), carry[1] + 1), None

        count = g.scan(step, (0.0, 0.0), until=lambda carry: carry[0] > 0)[0][1]
        g.cost("c", scg.blackbox(lambda x: x, count, vectorized=True))

    assert_unbiased(build, lambda t: 1 / t, 0.1, samples=512, repeats=50)
    s = compiled(build, backend="autograd")
    assert pickle.loads(pickle.dumps(s)).grad(seed=1) == s.grad(seed=1)


@pytest.mark.parametrize(
    ("control", "error", "words"),
    [
        (lambda g, z: 1.0 * (z > 0.3), scg.BiasError, "may jump"),
        (lambda g, z: 1 / (z - 0.3), scg.BiasError, "may jump"),
        (lambda g, z: scg.blackbox(np.sin, z), scg.BiasError, "may jump"),
        (lambda g, z: None, scg.GraphError, "must return one node"),
        (lambda g, z: g.cost("extra", z), scg.GraphError, "declares the cost node 'extra'"),
    ],
)
def test_a_bad_control_is_refused(control, error, words):
    with pytest.raises(error, match=words):
        compiled(toy(lambda g: scg.Relax(lambda z: control(g, z)))).grad()


def test_relax_checks_its_arguments():
    with pytest.raises(scg.GraphError, match="must be a function"):
        scg.Relax(3.0)
    with pytest.raises(scg.GraphError, match="`temperature` of Relax"):
        scg.Relax(np.sin, temperature=0)
    with pytest.raises(scg.BiasError, match="it is only for"):
        compiled(lambda g, t: g.cost("c", g.stochastic("n", scg.Poisson(t), estimator=scg.Relax(np.sin)))).grad()
