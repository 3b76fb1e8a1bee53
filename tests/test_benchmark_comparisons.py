"""The comparisons with experts and with another checkout measure what they say."""

import itertools
import shutil
import time

import jax
import numpy as np
import pytest

import scg
from benchmarks import against_checkout, efficiency
from benchmarks.experts import variational
from benchmarks.experts.base import Model
from benchmarks.precision import Measurement, compiled, distances, moments, with_settings
from benchmarks.training_tasks import Task, steps_to_target


def test_moments_are_numpys():
    draws = np.random.default_rng(0).normal(1e6, 1, (20, 3))
    rows = iter(draws)
    mean, variance = moments(lambda: {"x": next(rows)}, len(draws))
    np.testing.assert_allclose([mean["x"], variance["x"]], [draws.mean(0), draws.var(0, ddof=1)])


def test_a_price_is_the_time_by_the_geometric_mean_of_the_total_variances():
    found = Measurement({"a": np.zeros(2), "b": 0.0}, {"a": np.array([1.0, 3.0]), "b": np.array(25.0)}, 100, 0.5)
    assert np.isclose(found.price, 5)
    assert np.allclose(distances(found, found._replace(mean={"a": np.zeros(2), "b": 1.0})), [0, 0, 2**0.5])


def sine(factor):
    """E sin(x) for x ~ Normal(loc, 1), with an expert who is wrong unless the factor is 1."""

    def declare(g, p):
        g.cost("c", np.sin(g.stochastic("x", scg.Normal(p["loc"], 1.0), estimator="score")))

    def pathwise(p, key):
        return {"loc": factor * jax.numpy.cos(p["loc"] + jax.random.normal(key, (16,))).mean()}

    return Model({"loc": 0.0}, 16, declare, {"pathwise": pathwise})


def test_settings_replace_a_nodes_own_for_a_while():
    with with_settings():
        assert compiled(sine(1), 16).estimator("x") == "pathwise"
    assert compiled(sine(1), 16).estimator("x") == "score"


def test_no_gain_counts_if_the_means_disagree(capsys):
    assert efficiency.compare("sine", sine(1.5), time.perf_counter, explain=False) == 0
    assert "| NO (" in capsys.readouterr().out


def test_an_expert_agrees_with_scg(capsys):
    with jax.enable_x64(True):
        assert efficiency.compare("polls", variational.polls(3), time.perf_counter, explain=True) > 0
    assert "L = " in capsys.readouterr().out


@pytest.mark.parametrize("target, steps", [(3.05, 30.5), (100, np.inf)])
def test_the_steps_to_a_target_are_interpolated(target, steps):
    def build():
        g = scg.Graph()
        g.cost("c", -g.param("x", 0.0))  # under a constant gradient, each step of Adam moves by the rate
        return g

    task = Task(build, 1, lambda p: float(p["x"]), target, 0.1, 50)
    found, _ = steps_to_target(task, task.surrogate(0), task.rate, task.limit, itertools.count().__next__)
    assert np.isclose(found, steps)


def test_a_checkout_has_the_variance_and_the_steps_of_its_copy(tmp_path, capsys):
    shutil.copytree(against_checkout.HERE / "scg", tmp_path / "scg")
    against_checkout.main([str(tmp_path), "--seeds", "1", "--gradients", "mixed_16", "--training", "cartpole"])
    rows = {line.split(" | ")[0]: line.split(" | ") for line in capsys.readouterr().out.splitlines()}
    for cell in rows["| mixed_16"][3], rows["| cartpole"][2]:
        ours, theirs = map(float, cell.split(" / "))
        assert 0 < ours == theirs < np.inf


def test_a_folder_without_the_package_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit):
        against_checkout.main([str(tmp_path)])
    assert "has no package scg" in capsys.readouterr().err
