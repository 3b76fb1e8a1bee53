"""Training."""

import collections

import numpy as np
import pandas as pd
import pytest

import scg
from tests.support import compiled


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
    scg.fit(compiled(bowl), 3)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    scg.fit(compiled(bowl), 3)
    assert "3/3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": {"x": np.ones(8), "y": np.ones(9)}}, "one length"),
        ({"data": {"x": np.ones(3)}}, "fewer than the batch"),
        ({"data": {"x": np.ones((8, 2))}}, "shape"),
        ({"data": {"t": np.ones(8)}}, "needs an input"),
        ({"data": {"x": np.ones(8)}, "inputs": {"x": np.ones(4)}}, "Both"),
        ({"optimizer": scg.SGD(-1.0)}, "learning rate"),
        ({"steps": -1}, "steps"),
    ],
)
def test_malformed_runs(options, message):
    s = compiled(lambda g, t: g.cost("c", t * g.input("x", np.ones(4)) * g.input("y", np.ones(4))))
    with pytest.raises(scg.GraphError, match=message):
        scg.fit(s, **{"steps": 2, **options})
