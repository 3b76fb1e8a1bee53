"""Every example runs to its picture and its checks: in full where that is cheap, and otherwise briefly."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest

from benchmarks.belief_net_variance import variance_ratio
from examples import __main__ as runner
from examples import belief_net, digits, report

ROOT = Path(__file__).parent.parent
SETTINGS = {  # The digits' bound is −550 untrained, and −208 for independent pixels. An untrained pole lasts 22 steps.
    "attention": {"steps": 200},
    "belief_net": {"steps": 300, "draws": 5, "target": -195},
    "cartpole_black_box": {"steps": 6, "target": 100},
    "categorical_vae": {"steps": 300, "draws": 5, "target": -185},
    "vae": {"steps": 300, "draws": 5, "target": -150},
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", runner.NAMES)
def test_example(name, capsys):
    importlib.import_module(f"examples.{name}").main(**SETTINGS.get(name, {}))
    assert capsys.readouterr().out.splitlines()[-1].startswith(report.PASSED)
    assert Path("out", f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_the_manual_lists_every_example():
    listed = re.findall(r"^\| `python -m examples\.(\w+)`", (ROOT / "docs/examples.md").read_text("utf-8"), re.M)
    assert sorted(listed) == runner.NAMES


def test_belief_net_has_an_experts_variance():
    training, _ = digits.load_digits()
    for params in belief_net.initial_params(), belief_net.train(training, 300):
        assert variance_ratio(params, training[: belief_net.BATCH], repeats=100) <= 1.1


@pytest.mark.parametrize("mean, error", [(1.05, 0.01), (1.0, 0.5), (np.nan, 0.01), (1.0, np.nan)])
def test_a_wrong_or_vague_estimate_fails(mean, error):
    with pytest.raises(SystemExit, match="FAILED: slope"):
        report.check_estimates("slope", np.array([1, mean]), np.array([0.01, error]), np.ones(2))


@pytest.mark.parametrize("elbo, target, subject", [(-101, -110, "ELBO"), (-100, -90, "importance-weighted")])
def test_a_wrong_elbo_or_a_poor_model_fails(elbo, target, subject):
    with pytest.raises(SystemExit, match=subject):
        digits.check_bounds(elbo, np.random.default_rng(0).normal(-100, 3, (5, 1000)), target)


def test_the_runner_goes_on_after_a_failure_and_reports_it(monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with pytest.raises(SystemExit, match="FAILED: absent$"):
        runner.main(["absent", "mm1_queue"])
    shown = capsys.readouterr().out
    assert shown.count(report.PASSED) == 2 and "DEPS" not in shown
