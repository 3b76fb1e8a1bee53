"""Training."""

import collections
import shutil
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import scg
from tests.support import BACKENDS, DTYPES, compiled


def bowl(g, t):
    g.cost("c", (t - 2) ** 2)


def test_adam_follows_its_paper():
    t, mean, square, costs = 0.3, 0.0, 0.0, []
    for k in range(1, 21):
        costs.append((t - 2) ** 2)
        gradient = 2 * (t - 2)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        t -= 0.1 * mean / (1 - 0.9**k) / (np.sqrt(square / (1 - 0.999**k)) + 1e-8)
    result = scg.fit(compiled(bowl), 20, scg.Adam(0.1))
    assert result.params["t"] == pytest.approx(t)
    np.testing.assert_allclose(result.history, costs)


def test_sgd_with_momentum_and_a_schedule_in_a_loop_of_ones_own():
    optimizer, params = scg.SGD(lambda step: 1 / (step + 1), momentum=0.5), {"w": np.zeros(2)}
    state = optimizer.init(params)
    for _ in range(2):
        params, state = optimizer.update(params, {"w": np.array([1.0, 2.0])}, state)
    np.testing.assert_allclose(params["w"], [-1.75, -3.5])


def test_variational_inference_finds_the_exact_posterior():
    g = scg.Graph()
    q = scg.Normal(g.param("loc", 0.0), g.param("scale", 1.0, "positive"))
    z = g.stochastic("z", q)
    g.cost("c", scg.kl(q, scg.Normal(0.0, 1.0)) - scg.Normal(z, 0.5).log_prob(2.0))
    params = scg.fit(scg.surrogate(g, 2000, seed=0), 800, scg.Adam(lambda step: 0.05 * 0.995**step)).params
    assert (params["loc"], params["scale"]) == pytest.approx((1.6, np.sqrt(0.2)), abs=0.005)


@pytest.mark.parametrize(
    ("constraint", "start", "target", "nearest"),
    [
        ("positive", 1.0, -1.0, 0.0),
        ((0, 2), 1.0, 3.0, 2.0),
        ((-np.inf, 2), 1.0, 1.5, 1.5),
        ("simplex", [0.5, 0.5], [0.9, 0.3], [0.8, 0.2]),
        ("cholesky", np.eye(2), [[2, 1], [-1, -1]], [[2, 0], [-1, 0]]),
    ],
)
def test_constraints_hold(constraint, start, target, nearest):
    g = scg.Graph()
    g.cost("c", (g.param("w", start, constraint) - np.array(target)) ** 2)
    np.testing.assert_allclose(scg.fit(scg.surrogate(g), 600, scg.Adam(0.1)).params["w"], nearest, atol=0.02)


def test_minibatches_are_shuffled_jointly_and_use_every_row_equally():
    batches = []

    def build(g, t):
        x, y = g.input("x", np.zeros((4, 2))), g.input("y", np.zeros(4, int))
        g.cost("c", t * scg.blackbox(lambda x, y: batches.append((x, y)) or 0.0, x, y))

    data = {"x": pd.DataFrame(np.arange(20).reshape(10, 2)), "y": list(range(10))}
    scg.fit(compiled(build, samples=1), 10, data=data)
    x, y = map(np.concatenate, zip(*batches))
    np.testing.assert_array_equal(x[:, 0], 2 * y)
    assert collections.Counter(y.tolist()) == dict.fromkeys(range(10), 4)
    assert y[:10].tolist() not in (list(range(10)), y[10:20].tolist())


def test_inputs_by_step_a_start_and_a_callback():
    s, seen = compiled(lambda g, t: g.cost("c", t * g.input("weight", 1.0))), []

    def callback(step, params, cost):
        seen.append(params["t"])
        return step == 2

    result = scg.fit(s, 10, scg.SGD(1.0), {"t": 10}, inputs=lambda step: {"weight": step + 1}, callback=callback)
    assert seen == [9, 7, 4] and result.params["t"] == 4 and result.history.tolist() == [10, 18, 21]
    assert s.params["t"] == 0.3


def test_an_error_keeps_the_last_good_parameters():
    with pytest.raises(scg.NumericalError) as caught:
        scg.fit(compiled(lambda g, t: g.cost("c", t + 0 * np.sqrt(t)), 2.5), 10, scg.SGD(1.0))
    assert caught.value.params == {"t": 0.5}
    assert caught.value.history.tolist() == [2.5, 1.5, 0.5]
    assert "step 3" in caught.value.__notes__[0]


def test_the_progress_bar_shows_only_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr("scg.display.progress._DELAY", 0)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    scg.fit(compiled(bowl), 3)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    scg.fit(compiled(bowl), 3)
    assert "3/3" in capsys.readouterr().err


def test_an_input_that_the_function_leaves_out_returns_to_its_default():
    s = compiled(lambda g, t: g.cost("c", t * g.input("weight", 1.0)), 0.0)
    result = scg.fit(s, 3, scg.SGD(1.0), inputs=lambda step: {"weight": 10} if step == 1 else None)
    assert result.params["t"] == -12


@pytest.mark.parametrize(("rows", "batch"), [(7, 7), (20_001, 20_000), (5_000, 3_333)])
def test_each_epoch_holds_each_row_once(rows, batch):
    seen = []

    def build(g, t):
        g.cost("c", t * scg.blackbox(lambda x: seen.append(x) or 0.0, g.input("x", np.zeros(batch))))

    scg.fit(compiled(build, samples=1), 12, data={"x": np.arange(rows)})
    epochs = np.concatenate(seen)[: 7 * rows].reshape(7, rows)
    assert (np.sort(epochs) == np.arange(rows)).all() and len(np.unique(epochs, axis=0)) == 7


@pytest.mark.parametrize("dtype", DTYPES)
def test_clipping_limits_the_norm_over_all_parameters(dtype):
    g = scg.Graph(dtype)
    g.cost("c", g.input("scale", 1.0) * (3 * g.param("a", 0.0) + 2 * g.param("b", np.zeros(4)).sum()))
    s = scg.surrogate(g)
    for scale, moved in ((0.1, 0.1), (1, 0.2), (1e30, 0.2), (0, 0)):
        params = scg.fit(s, 1, scg.SGD(1.0), inputs={"scale": scale}, clip_norm=1).params
        np.testing.assert_allclose([params["a"], *params["b"]], -moved * np.array([3, 2, 2, 2, 2]), 1e-6)
        assert params["a"].dtype == dtype


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("optimizer", [scg.Adam(lambda step: 0.1 / (step + 1), 0.0), scg.SGD(0.01, 0.9)])
def test_fit_equals_a_loop_of_ones_own(optimizer, backend):
    g = scg.Graph()
    logits = g.param("logits", [0.0, -np.inf, 1.0])
    g.cost("c", g.param("fixed", 2.0) * np.cos(g.stochastic("k", scg.Categorical(logits=logits))))
    s = scg.surrogate(g, wrt=["logits"], backend=backend)
    params = s.params
    state = optimizer.init(params)
    for _ in range(5):
        params, state = optimizer.update(params, s.grad(params), state)
    result = scg.fit(s, 5, optimizer)
    np.testing.assert_allclose(result.params["logits"], params["logits"])
    assert result.params["fixed"] == 2 and np.isfinite(params["logits"][::2]).all()


@pytest.mark.parametrize(("optimizer", "slope"), [(scg.SGD(1e30), 1e30), (scg.Adam(), 1e30)])
def test_an_update_that_overflows_is_an_error(optimizer, slope):
    with pytest.raises(scg.NumericalError, match="update of param 't'") as caught:
        scg.fit(compiled(lambda g, t: g.cost("c", slope * t), 0.5, np.float32), 1, optimizer)
    assert caught.value.params == {"t": 0.5}


def test_a_result_shows_as_a_table_and_a_plot(tmp_path):
    result = scg.fit(compiled(bowl), 500, scg.Adam(0.1))
    assert "500 steps" in repr(result) and "<table>" in result._repr_mimebundle_()["text/html"]
    figure = result.plot(tmp_path / "cost.png")
    np.testing.assert_array_equal(figure.axes[0].lines[0].get_ydata(), result.history)
    assert (tmp_path / "cost.png").stat().st_size
    assert "0 steps" in repr(scg.fit(compiled(bowl), 0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": {"x": np.ones(8), "y": np.ones(9)}}, "one length"),
        ({"data": {"x": np.ones(3)}}, "fewer than the batch"),
        ({"data": {"x": np.ones((8, 2))}}, "shape"),
        ({"data": {"t": np.ones(8)}}, "needs an input"),
        ({"data": {"x": np.ones(8)}, "inputs": {"x": np.ones(4)}}, "Both"),
        ({"optimizer": scg.SGD(-1.0)}, "learning rate"),
        ({"optimizer": scg.SGD("fast")}, "learning rate"),
        ({"steps": -1}, "steps"),
        ({"clip_norm": 0}, "clip_norm"),
        ({"callback": True}, "callback"),
        ({"checkpoint": True}, "path"),
        ({"checkpoint_every": 5}, "needs a path"),
    ],
)
def test_malformed_runs(options, message):
    s = compiled(lambda g, t: g.cost("c", t * g.input("x", np.ones(4)) * g.input("y", np.ones(4))))
    with pytest.raises(scg.GraphError, match=message):
        scg.fit(s, **{"steps": 2, **options})


@pytest.mark.parametrize(
    ("dtype", "slope", "longest"),
    [(np.float64, 1e160, 1), (np.float64, 3e307, 1e-20), (np.float64, 1e-200, 1e-210), (np.float32, 5e37, 1e-12)],
)
def test_clipping_at_any_scale(dtype, slope, longest):
    s = compiled(lambda g, t: g.cost("c", slope * np.array([3, 4]) * t), np.zeros(2), dtype, samples=1)
    params = scg.fit(s, 1, scg.SGD(1 / longest), clip_norm=longest).params
    np.testing.assert_allclose(params["t"], [-0.6, -0.8], 1e-6)


def test_a_moment_that_overflows_in_a_loop_of_ones_own_is_an_error():
    optimizer, params = scg.Adam(), {"w": np.float32(1)}
    with pytest.raises(scg.NumericalError, match="update of param 'w'"):
        optimizer.update(params, {"w": np.float32(1e30)}, optimizer.init(params))


# Each has a start, the free direction that leads to an edge, and a target inside.
EDGES = {
    "positive": ("positive", 1.0, -1.0, 0.5),
    "above 1": ((1, np.inf), 2.0, -1.0, 1.5),
    "below -0.1": ((-np.inf, -0.1), -1.0, 1.0, -0.5),
    "between": ((0.1, 1), [0.5, 0.5], [1.0, -1.0], [0.4, 0.6]),
    "simplex": ("simplex", [0.2, 0.3, 0.5], [1.0, -1.0, -1.0], [0.3, 0.3, 0.4]),
    "cholesky": ("cholesky", [[1, 0], [-1, 1]], -np.eye(2), [[0.5, 0], [-1, 0.5]]),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("constraint", "start", "outward", "target"), EDGES.values(), ids=EDGES)
def test_a_parameter_that_is_thrown_to_its_edge_stays_inside_and_comes_back(constraint, start, outward, target, dtype):
    g = scg.Graph(dtype)
    w = g.param("w", start, constraint)
    g.cost("c", (w - np.array(target)) ** 2 - g.input("push", 0.0) * np.array(outward) * w)
    s = scg.surrogate(g, samples=1)
    for optimizer in (scg.SGD(0.3), scg.Adam(lambda step: 1000 if step == 0 else 0.1, 0.0, 0.9)):
        thrown = scg.fit(s, 1, optimizer, inputs={"push": 1e4}).params
        scg.fit(s, 0, params=thrown)  # refuses a start on the edge
        result = scg.fit(s, 3000, optimizer, inputs=lambda step: {"push": 1e4 * (step == 0)})
        np.testing.assert_allclose(result.params["w"], target, atol=0.06)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_positive_parameter_does_not_underflow_and_noise_does_not_keep_it_down(dtype):
    g = scg.Graph(dtype)
    t, push = g.param("t", 1.0, "positive"), g.input("push", 1.0)
    g.cost("c", push * np.log(t) + (1 - push) * (t - g.stochastic("y", scg.Normal(0.5, 1.0))) ** 2)
    optimizer = scg.Adam(lambda step: 1 if step < 1000 else 0.02)
    result = scg.fit(scg.surrogate(g, seed=0), 6000, optimizer, inputs=lambda step: {"push": float(step < 1000)})
    assert result.history[999] < -70 and result.params["t"] == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize("optimizer", [scg.Adam(0.05), scg.SGD(0.1)])
def test_an_optimum_near_an_edge_is_kept(optimizer):
    g = scg.Graph()
    g.cost("c", (np.log(g.param("t", 1e-14, "positive")) - np.log(1e-12)) ** 2)
    assert scg.fit(scg.surrogate(g), 1000, optimizer).params["t"] == pytest.approx(1e-12, rel=1e-6, abs=0)


def test_a_large_data_set_is_converted_by_batch(tmp_path, monkeypatch):
    images = np.memmap(tmp_path / "images", np.uint8, "w+", shape=(4000, 500))
    images[:] = np.random.default_rng(0).integers(256, size=images.shape)
    s = compiled(lambda g, t: g.cost("c", (g.input("x", np.zeros((8, 500))) - t) ** 2))
    scg.fit(s, 5, data={"x": images.astype(float)}, checkpoint=tmp_path / "half.npz")
    shutil.copy(tmp_path / "half.npz", tmp_path / "whole.npz")
    whole = scg.fit(s, 10, data={"x": images.astype(float)}, checkpoint=tmp_path / "whole.npz")
    monkeypatch.setattr("scg.training.dataset._CHUNK_BYTES", 2**16)
    tracemalloc.start()
    resumed = scg.fit(s, 10, data={"x": images}, checkpoint=tmp_path / "half.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < images.nbytes and resumed.history.tolist() == whole.history.tolist()


def test_a_fraction_deep_in_a_large_data_set_is_refused_at_the_start(monkeypatch):
    monkeypatch.setattr("scg.training.dataset._CHUNK_BYTES", 64)
    s = compiled(lambda g, t: g.cost("c", t * g.input("k", np.zeros(2, int))))
    with pytest.raises(scg.GraphError, match="holds 0.5 in row 77"):
        scg.fit(s, 0, data={"k": np.where(np.arange(100) == 77, 0.5, 1)})


def test_a_run_holds_no_spare_copies_and_is_refused_if_it_cannot_fit(tmp_path, monkeypatch):
    s = compiled(bowl, np.zeros(10**6), samples=1)
    scg.fit(s, 1, checkpoint=tmp_path / "run.npz")
    for options in ({}, {"checkpoint": tmp_path / "run.npz"}):
        tracemalloc.start()
        scg.fit(s, 2, **options)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 9.5 * 8e6  # the gradient, two sets of the parameter and its moments, and room to work in
    monkeypatch.setattr("scg.limits.memory", lambda: 5 * 10**7)
    with pytest.raises(scg.GraphError, match="1,000,000 parameters.*param 't'"):
        scg.fit(s, 1)
