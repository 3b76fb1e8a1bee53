"""`estimate`: error bars that cover, a stopping rule that is not fooled, and doubts where they are due."""

import pickle
import warnings

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

import scg
from scg.uncertainty.moments import Moments
from tests.support import BACKENDS, DTYPES, compiled


def gauss(g, t, name="x", **settings):
    return g.stochastic(name, scg.Normal(t, 1.0), **settings)


def wave(g, t):
    g.cost("c", np.cos(gauss(g, t)))


def step(g, t):
    g.cost("c", gauss(g, t, estimator="score") > 0)


WAVE = np.exp(-0.5) * np.cos(0.3), -np.exp(-0.5) * np.sin(0.3)
STEP = stats.norm.cdf(0.3), stats.norm.pdf(0.3)


def coverage(s, truth, trials=1000, **options):
    """Of the nominal 95% intervals for the cost and the gradient."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = [s.estimate(seed=k, **options) for k in range(trials)]
    errors = [((r.cost - truth[0]) / r.cost_stderr, (r.grad["t"] - truth[1]) / r.stderr["t"]) for r in results]
    return np.mean(np.abs(errors) < 1.96, 0), np.mean([bool(r.doubts) for r in results])


@pytest.mark.parametrize(
    ("build", "truth", "options"),
    [
        (step, STEP, {}),
        (wave, WAVE, {}),
        (wave, WAVE, {"sampling": "antithetic"}),
        (wave, WAVE, {"sampling": "sobol"}),
    ],
    ids=["score", "pathwise", "antithetic", "sobol"],
)
def test_intervals_cover(build, truth, options):
    covered, doubted = coverage(compiled(build, **options), truth)
    assert np.all((covered >= 0.93) & (covered <= 0.97)), covered
    assert doubted <= 0.01


def test_intervals_cover_when_the_precision_ends_the_run():
    covered, _ = coverage(compiled(step, samples=4), STEP, repeats=10, rtol=0.05)
    assert 0.93 <= covered[1] <= 0.97


def test_a_moving_average_is_used_but_not_changed():
    first, second = (
        compiled(lambda g, t: g.cost("c", 5 + (gauss(g, t, estimator="score") > 0)), samples=1) for _ in range(2)
    )
    cold = first.estimate(seed=0, repeats=1000)
    for _ in range(50):
        first.grad(), second.grad()
    warm = first.estimate(seed=0, repeats=1000)
    assert warm.stderr["t"] < cold.stderr["t"] / 5 and abs(warm.grad["t"] - STEP[1]) < 5 * warm.stderr["t"]
    assert first.grad()["t"] == second.grad()["t"]


def test_moments_of_blocks_with_a_large_offset():
    rows, moments = 1e9 + np.random.default_rng(0).normal(size=(1000, 3)), Moments()
    for block in np.split(rows, [1, 3, 400]):
        moments.add(block)
    np.testing.assert_allclose(moments.mean - 1e9, (rows - 1e9).mean(0), atol=2e-7)
    np.testing.assert_allclose(moments.stderr, stats.sem(rows - 1e9), rtol=1e-12)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("size", "samples", "repeats"), [(1, 1, 37), (3, 2500, 5), (70_000, 2, 3)])
def test_the_moments_are_those_of_the_rows(size, samples, repeats, backend):
    s = compiled(wave, np.linspace(1, 2, size), samples=samples, backend=backend)
    rows = s.replicator(seed=1).rows(repeats)
    with warnings.catch_warnings(action="ignore"):
        result = s.estimate(seed=1, repeats=repeats)
    np.testing.assert_allclose([result.cost, *result.grad["t"]], rows.mean(0), 1e-9, 1e-12)
    np.testing.assert_allclose([result.cost_stderr, *result.stderr["t"]], stats.sem(rows), 1e-6)


def test_an_error_in_a_late_repeat_is_explained():
    with pytest.raises(scg.NumericalError, match="log"):
        compiled(lambda g, t: g.cost("c", np.log(gauss(g, t) + 3)), samples=2).estimate(repeats=10**5)


@pytest.mark.parametrize("tolerance", [{"rtol": 0.01}, {"atol": 0.002}])
def test_runs_until_precise(tolerance):
    result = compiled(step).estimate(**tolerance)
    allowed = tolerance.get("atol") or 0.01 * result.grad["t"]
    assert result.reached and allowed / 2 < result.stderr["t"] <= allowed and not result.doubts


def test_says_when_it_stops_short():
    with pytest.warns(UserWarning, match="not reached in 300 repeats") as caught:
        result = compiled(step).estimate(rtol=1e-4, max_repeats=300)
    assert result.reached is False and result.repeats == 300 and caught[0].filename == __file__


def test_a_zero_beside_other_elements_does_not_hold_up_rtol():
    result = compiled(wave, np.array([0.0, 1.0])).estimate(rtol=0.05, max_repeats=10**4)
    assert result.reached and result.stderr["t"][0] <= 0.005 * abs(result.grad["t"][1])


def test_a_gradient_of_zero_asks_for_atol():
    with pytest.warns(UserWarning, match="give `atol`"):
        compiled(wave, 0.0, sampling="iid").estimate(rtol=0.05, max_repeats=1000)


def rare_coin(g, t, shift=-16.0):
    return g.stochastic("b", scg.Bernoulli(logits=t + shift), estimator="score")


RARE = {
    "never seen": (0.3, lambda g, t: step(g, t - 6)),
    "a handful of hits": (0.3, lambda g, t: step(g, t - 4)),
    "pathwise, behind a kink": (0.3, lambda g, t: g.cost("c", np.maximum(gauss(g, t), 6))),
    "a narrow bump": (0.3, lambda g, t: g.cost("c", np.exp(-1e4 * (gauss(g, t) - 6) ** 2))),
    "beside a deterministic part": (0.3, lambda g, t: g.cost("c", t**2 + 1e7 * rare_coin(g, t))),
    "beside a noisy part": (0.3, lambda g, t: g.cost("c", np.cos(gauss(g, t)) + 1e7 * rare_coin(g, t))),
    "one element of the gradient": (np.array([0.0, -6.0]), step),
    "one element of a term": (0.3, lambda g, t: g.cost("c", rare_coin(g, t, np.array([0, -16])) * np.array([1, 1e7]))),
}


@pytest.mark.parametrize("name", RARE)
def test_a_rare_event_is_not_precision(name):
    with pytest.warns(UserWarning, match="not reached.*rare event"):
        assert compiled(RARE[name][1], RARE[name][0]).estimate(atol=1.0, max_repeats=2000).reached is False


def test_goes_on_until_a_rare_event_has_shown():
    result = compiled(lambda g, t: step(g, t - 3.8), samples=64).estimate(atol=1.0)
    assert result.reached and abs(result.grad["t"] - stats.norm.pdf(3.5)) < 4 * result.stderr["t"] < 1e-3


def test_a_standard_error_of_zero_is_doubted_without_a_tolerance_too():
    with pytest.warns(UserWarning, match="'t' was the same in all 100 repeats"):
        assert "rare event" in str(compiled(lambda g, t: step(g, t - 6)).estimate())


@pytest.mark.parametrize("moved", [True, False], ids=["in the gradient", "in the cost alone"])
def test_a_rare_term_beside_a_noisy_one_is_doubted_without_a_tolerance_too(moved):
    with pytest.warns(UserWarning, match="A term of the costs.*rare event"):
        compiled(lambda g, t: g.cost("c", np.cos(gauss(g, t)) + 1e7 * rare_coin(g, t if moved else 0.0))).estimate()


EXACT = {
    "deterministic": (lambda g, t: g.cost("c", t**2), 0.6, {}),
    "enumerated": (lambda g, t: g.cost("c", g.stochastic("b", scg.Bernoulli(logits=t))), expit(0.3) * expit(-0.3), {}),
    "every outcome seen": (
        lambda g, t: g.cost("c", g.stochastic("b", scg.Bernoulli(probs=t), estimator="measure_valued")),
        1,
        {},
    ),
    "linear": (lambda g, t: g.cost("c", 2 * gauss(g, t)), 2, {}),
    "unused": (lambda g, t: step(g, 0.0), 0, {}),
    "antithetic": (lambda g, t: g.cost("c", gauss(g, t) ** 2), 0.6, {"sampling": "antithetic"}),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", EXACT)
def test_an_exact_gradient_is_precise_at_once(name, dtype):
    build, truth, options = EXACT[name]
    result = compiled(build, dtype=dtype, **options).estimate(rtol=1e-9)
    assert result.reached and result.repeats == 100 and result.grad["t"] == pytest.approx(truth)


@pytest.mark.parametrize("sampling", ["iid", "sobol"])
def test_exact_elements_beside_noisy_ones(sampling):
    def build(g, t):
        def body(total, row):
            return total + (gauss(g, row @ t[:2], estimator="score") > 0), None

        g.cost("c", g.scan(body, 0.0, g.input("rows", np.array([[1.0, 0.0], [2.0, 0.0]])))[0] + t[2] ** 2)

    result = compiled(build, np.full(4, 0.3), sampling=sampling).estimate(rtol=0.05, max_repeats=10**4)
    assert result.reached and result.stderr["t"][0] > 0 and not result.stderr["t"][1:].any()


def test_doubts_are_about_the_arguments_of_the_call():
    s = compiled(lambda g, t: g.cost("c", g.input("weight", 0.0) * (gauss(g, t) > 6)))
    assert s.estimate(inputs={"weight": 0.0}, atol=1.0).reached
    with pytest.warns(UserWarning, match="rare event"):
        s.estimate(inputs={"weight": 1.0}, atol=1.0, max_repeats=200)


def test_heavy_tails_are_doubted():
    def build(g, t):  # with a mean, but no variance
        g.cost("c", t * g.stochastic("x", scg.Pareto(1.0, 1.2)))

    s = compiled(build)
    assert coverage(s, (1.8, 6), trials=50, repeats=1000)[1] >= 0.9
    with pytest.warns(UserWarning, match="not reached.*heavy tails"):
        s.estimate(rtol=0.5, max_repeats=5000)


def test_a_network_is_not_doubted():
    g, rng = scg.Graph(np.float32), np.random.default_rng(0)
    z = g.stochastic("z", scg.Normal(rng.normal(size=(20, 10)) @ g.param("a", rng.normal(size=(10, 30))), 1.0))
    g.cost("c", np.square(np.maximum(z, 0) @ g.param("b", rng.normal(size=(30, 50)))))
    result = scg.surrogate(g, samples=1, seed=0).estimate()
    assert not result.doubts and "root mean square of 1,500" in str(result)


def test_the_result_is_plain_data_and_a_table():
    g = scg.Graph()
    wave(g, g.param("<b>", np.ones(2)))
    result = pickle.loads(pickle.dumps(scg.surrogate(g, seed=0).estimate()))
    assert result.reached is None and "∂ <b>[1]" in str(result)
    assert "&lt;b&gt;[1]" in result._repr_mimebundle_()["text/html"]


def test_only_a_long_run_shows_progress(capsys, monkeypatch):
    s = compiled(step)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    s.estimate()
    assert not capsys.readouterr().err
    monkeypatch.setattr("scg.display.progress._DELAY", 0)
    s.estimate(rtol=0.01)
    assert "repeat" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options", [{"repeats": 1}, {"repeats": 2.5}, {"rtol": -1}, {"atol": np.nan}, {"rtol": "1%"}, {"max_repeats": 0}]
)
def test_bad_arguments(options):
    with pytest.raises(scg.GraphError, match=next(iter(options))):
        compiled(step).estimate(**options)
