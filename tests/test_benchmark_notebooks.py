"""The benchmark notebooks run at a small size, draw their plots, and measure what closed forms say."""

import json

import nbformat
import numpy as np
import pytest
from nbformat.v4 import new_code_cell
from scipy.special import expit

from benchmarks.notebooks import FOLDER, NAMES, execute, read
from benchmarks.variances import COUPLING, NOISE, SAMPLES, TARGET, WIDTH

WITHOUT_TORCH = """
import importlib.util
importlib.util.find_spec = (
    lambda name, *more, find=importlib.util.find_spec: None if name in ("torch", "pyro") else find(name, *more)
)
"""


def run(name, expression, before=""):
    """What the notebook prints, and the expression's value after it. Each notebook has two plots."""
    notebook = read(name, small=True)
    report = f"import json; print(json.dumps({expression}, default=lambda x: x.tolist()))"
    notebook.cells = [new_code_cell(before), *notebook.cells, new_code_cell(report)]
    *outputs, last = (output for cell in execute(notebook).cells for output in cell.get("outputs", []))
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    return "".join(output.get("text", "") for output in outputs), json.loads(last.text)


def assert_variance(measured, exact, repeats):
    """Within 5 standard errors, for draws whose kurtosis is at most 9."""
    np.testing.assert_allclose(measured, exact, rtol=5 * np.sqrt(8 / repeats), atol=1e-12)


@pytest.mark.parametrize("name", NAMES)
def test_a_notebook_is_stored_at_full_size_without_outputs(name):
    cells = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4).cells
    assert cells == read(name).cells and not any(cell.get("outputs") for cell in cells)


def test_estimator_variance():
    _, (ks, curves, repeats) = run("1_estimator_variance", "[costs['(x − k)²'][1], by_cost['(x − k)²'], repeats]")
    d = 1 - np.array(ks)  # the cost is (d + ε)²
    assert_variance(curves["mean"]["score"], d**4 + 14 * d**2 + 15, repeats)
    assert_variance(curves["mean"]["pathwise"], 4, repeats)
    assert_variance(curves["scale"]["pathwise"], 4 * d**2 + 8, repeats)
    assert_variance(curves["mean"]["measure-valued"], 8 * d**2 / np.pi * (2 - np.pi / 2), repeats)


def test_variance_reduction():
    values = "[means, variances, errors[problems[0]], counts, repeats]"
    _, (means, variances, errors, counts, repeats) = run("2_variance_reduction", values)
    leaning = expit(COUPLING)
    slopes = (1 - 2 * TARGET) * np.array([(1 + leaning - 0.5) / 4, (0.25 + leaning * (1 - leaning)) / 2])
    for step, mean in means.items():
        stderr = np.sqrt(np.array(variances[step]) / (repeats * SAMPLES))
        assert np.all(abs(mean - slopes[:, None]) < 5 * stderr)
    assert np.all(np.diff([np.mean(x) for x in variances.values()]) < 0)
    assert_variance(
        np.mean(variances["enumeration"][1]), (2 * NOISE * slopes[1] / (1 - 2 * TARGET)) ** 2, repeats * WIDTH
    )

    lognormal = (np.exp(1 / 4) - 1) * np.exp(5 / 4) / 4  # the variance of exp(x / 2) / 2
    ratios = np.square(errors["iid"]) * counts / lognormal
    assert_variance(ratios.mean(), 1, repeats)
    assert errors["sobol"][-1] < errors["antithetic"][-1] < errors["iid"][-1]


def test_discrete_estimators():
    _, (coin, vae) = run("3_discrete_estimators", "[coin, vae]")
    for estimator in ("score, leave-one-out", "DisARM", "measure-valued", "enumeration"):
        assert coin[estimator][1][-1] < 0.05
    assert coin["straight-through (biased)"][1][-1] > 0.25
    for seconds, elbo in vae.values():
        assert np.all(np.diff(seconds) > 0) and elbo[-1] > elbo[0]


def test_peers_that_are_not_installed_are_skipped():
    text, rows = run("4_peers", "{name: row.variance for name, row in by_model['belief_net'].items()}", WITHOUT_TORCH)
    assert "PyTorch is not installed" in text and "Pyro is not installed" in text
    assert list(rows) == ["scg, default", "scg, score", "JAX by hand", "NumPyro, TraceGraph"]
    assert rows["NumPyro, TraceGraph"] > 10 * max(rows["scg, default"], rows["JAX by hand"])


def test_defaults_and_experts():
    text, (variances, apart) = run("5_defaults_and_experts", "[variances, apart]")
    assert max(apart.values()) < 6 and "doubly reparameterised" in text
    for row in variances.values():
        assert row["default"] < 2 * row["expert"] < row["textbook"]
