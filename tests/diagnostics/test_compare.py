"""`compare`: variances and shares against closed forms, and advice that holds."""

import ast
import types

import matplotlib.pyplot as plt
import numpy as np
import pytest

import scg
from scg.diagnostics import measure
from scg.diagnostics.shapley import SeededSources, shapley_effects
from scg.graph.frozen import freeze


@pytest.fixture(autouse=True)
def equal_times(monkeypatch):
    """Each call seems to take as long as any other, so that the advice does not depend on the machine."""
    ticks = iter(range(10**9))
    monkeypatch.setattr(measure, "time", types.SimpleNamespace(perf_counter=lambda: 1e-5 * next(ticks)))
    monkeypatch.setattr(measure, "_PRECISE", 0.06)
    monkeypatch.setattr("scg.diagnostics.shapley._PRECISE", 0.02)


def square(name="x", **settings):
    g = scg.Graph()
    g.cost("c", g.stochastic(name, scg.Normal(g.param("t", 1.0), 1.0), **settings) ** 2)
    return g


def compared(g, **options):
    return scg.compare(g, **{"seed": 0, "seconds": 600, **options})


def by_setting(result):
    return {(row.estimator, row.baseline): row for row in result.rows if row.node}


def test_variances_advice_and_plot(tmp_path):
    name = "$\\x'<"
    g = square(name, estimator="score", baseline=None)
    before = str(scg.surrogate(g))
    result = compared(g, samples=8)
    for setting, truth in {("pathwise", ""): 4, ("score", "no baseline"): 30, ("measure_valued", ""): 1.093}.items():
        measured = by_setting(result)[setting].measured
        assert abs(measured.variance - truth / 8) < 4 * measured.stderr < measured.variance
    assert result.best == {name: {"estimator": None, "baseline": "auto"}}  # which takes the mean in closed form
    call = ast.parse(result.setting).body[0].value
    assert call.args[0].value == name and {k.arg: k.value.value for k in call.keywords} == result.best[name]
    assert result.setting in str(result) and "&lt;" in result._repr_mimebundle_()["text/html"]
    assert str(scg.surrogate(g)) == before

    figure = result.plot(tmp_path / "plot.png")
    assert any(x.get_text().startswith(name) and "(best)" in x.get_text() for x in figure.axes[0].get_yticklabels())
    assert (tmp_path / "plot.png").stat().st_size
    plt.close(figure)


def test_the_best_is_left_alone():
    result = compared(square(), samples=1)
    assert result.best == {} and result.setting == "" and "No change" in str(result)
    assert ("score", "leave_one_out") not in by_setting(result)


def test_a_refused_graph_is_repaired():
    g = scg.Graph()
    x = g.stochastic("x", scg.Normal(g.param("t", 0.3), 1.0), estimator="pathwise")
    g.cost("c", scg.blackbox(lambda x: 1.0 * (x > 0), x, like=x, vectorized=True))
    result = compared(g)
    assert "refused" in result.rows[0].note and "biased" in by_setting(result)["pathwise", ""].note
    assert result.best["x"]["estimator"] == "measure_valued"


def test_a_quiet_relaxation_is_not_recommended():
    g = scg.Graph()
    b = g.stochastic("b", scg.Bernoulli(logits=g.param("t", 0.0)), estimator=scg.StraightThrough())
    g.cost("c", b)
    result = compared(g, samples=2)
    assert result.rows[0].note == "biased" and result.rows[0].measured.variance == 0
    assert result.best == {"b": {"estimator": None}}


def test_a_variance_of_zero_from_a_rare_event_does_not_win():
    g = scg.Graph()
    g.cost("c", g.stochastic("n", scg.Poisson(g.param("t", 1e-9)), estimator="score"))
    result = compared(g, samples=1)
    assert result.rows[0].measured.doubtful and "variance doubtful" in str(result)
    assert result.best.get("n", {}).get("estimator") != "score"


def test_time_is_bounded():
    g = scg.Graph()
    t = g.param("t", 0.0)
    g.cost("c", sum(g.stochastic(f"x{k}", scg.Normal(t, 1.0)) for k in range(20)) ** 2)
    result = compared(g, seconds=0.01)
    assert len(result.rows) == 1 and "before 20 of the 20 nodes" in str(result)


def test_huge_evaluations_are_not_tried(monkeypatch):
    g = scg.Graph()
    g.cost("c", np.sin(g.stochastic("n", scg.Poisson(g.param("t", 1.0)), shape=(50_000,)).sum()))
    monkeypatch.setattr(measure, "_MOST_PAIRS", 8)
    monkeypatch.setattr(measure, "_TIMED", 3)
    result = compared(g, samples=2, seconds=60)
    assert by_setting(result)["measure_valued", ""].note == "too slow to try"


def assert_shares(g, truth):
    seeded = SeededSources(freeze(g.declared))
    s = scg.Surrogate(seeded.graph, 2, None, None, 0, "iid", "native")
    found = shapley_effects(
        lambda x: s.grad(None, {seeded.name: x}, 0)["t"], seeded.sources, np.random.default_rng(0), 600
    )
    assert sum(x.share for x in found.values()) == pytest.approx(1)
    for (share, stderr), expected in zip(found.values(), truth, strict=True):
        assert abs(share - expected) <= 4 * stderr < 0.1


def test_shares_of_a_sum_a_product_and_a_bystander():
    g = scg.Graph()
    x, y, z, _ = (g.stochastic(name, scg.Normal(0.0, 1.0), estimator="pathwise") for name in "xyzw")
    g.cost("c", g.param("t", 1.0) * (x + 2 * x * y + 3 * z))
    assert_shares(g, np.array([1 + 2, 2, 9, 0]) / 14)  # what two make together, they share equally


def test_shares_through_a_loop_a_distribution_and_a_black_box():
    g = scg.Graph()
    start = g.stochastic("start", scg.Normal(0.0, 2.0), estimator="pathwise")
    end = g.scan(lambda x, _: (g.stochastic("x", scg.Normal(x, 1.0)), None), start, length=3)[0]
    g.cost("c", g.param("t", 1.0) * (end + scg.blackbox(lambda rng: rng.normal(), rng=True)))
    assert_shares(g, np.array([4, 3, 1]) / 8)


def test_shares_count_an_estimators_own_noise():
    g = square(estimator="measure_valued")  # whose variance of 1.093 does not come from the draw
    g.cost("d", g.declared.nodes["t"].expr * g.stochastic("y", scg.Normal(0.0, 1.0), estimator="pathwise"))
    assert_shares(g, np.array([1.093, 1]) / 2.093)


def test_bad_arguments():
    with pytest.raises(scg.GraphError, match="scg.Graph"):
        scg.compare(scg.surrogate(square()))
    with pytest.raises(scg.GraphError, match="seconds"):
        scg.compare(square(), seconds=-1)
    with pytest.raises(scg.GraphError, match="no gradient"):
        scg.compare(square(), wrt=[])


def test_an_estimator_that_misses_a_steep_slope_is_not_the_best():
    g = scg.Graph()
    g.cost("c", np.tanh(g.stochastic("x", scg.Normal(g.param("t", 0.3), 1.0), estimator="pathwise") / 1e-9))
    result = compared(g)
    assert result.rows[0].measured.doubtful and result.best["x"]["estimator"] in ("score", "measure_valued")
