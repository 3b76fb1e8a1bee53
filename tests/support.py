"""What many tests share."""

import random

import numpy as np

import scg
from scg.backends.native.sharding import planner
from scg.display.stages import STAGES, results_of, stage_value
from scg.ir.verifier import verify

BACKENDS = ("native", "autograd")
DTYPES = (np.float64, np.float32)


def compiled(build, at=0.3, dtype=np.float64, **options):
    """The surrogate of `build(g, t)`, for a parameter t."""
    g = scg.Graph(dtype)
    build(g, g.param("t", at))
    return scg.surrogate(g, **{"seed": 0, **options})


def evaluate(function, *values, dtype=np.float64, backend="native"):
    """The function's result, with the values passed as a graph's inputs."""
    g = scg.Graph(dtype)
    g.deterministic("result", function(*(g.input(f"x{k}", value) for k, value in enumerate(values))))
    return scg.surrogate(g, samples=1, backend=backend).sample()["result"][0]


def pathwise_noise(g):
    """Return a draw that may not fall back on another estimator, so that a jump that it meets is refused."""
    return g.stochastic("x", scg.Normal(0.0, 1.0), estimator="pathwise")


def has_no_jump(s):
    """Whether the graph's one draw is pathwise with no need of a boundary term."""
    return "pathwise (no jump follows it)" in str(s)


def force_sharding(monkeypatch, seed):
    """Shard every program that can be: along any axis, into any number of shards, and in any of its phases."""
    rng = random.Random(seed)
    monkeypatch.setattr(planner, "_LEAST_WORK", 0)
    monkeypatch.setattr(planner, "_LEAST_GAIN", 0)
    monkeypatch.setattr(planner, "_SHORTEST", 3)
    monkeypatch.setattr(planner, "_rows", lambda costs: max(-(-costs.size // rng.choice([2, 3, 4, 7])), 2))
    monkeypatch.setattr(planner.PhaseCosts, "time", lambda costs, _: costs.unsharded - rng.uniform(-0.1, 1))


def verify_stages(s, order=1, names=STAGES):
    """That these stages of the compiler keep the rules of the IR."""
    for name in names:
        value = stage_value(s._programs_of(order), name)
        if not isinstance(value, str):
            verify(list(results_of(value).values()))


def slope(function, at):
    """By central differences of fourth order."""
    h = 1e-3 * (abs(at) or 1.0)
    return (8 * (function(at + h) - function(at - h)) - function(at + 2 * h) + function(at - 2 * h)) / (12 * h)


def assert_mean(draws, truth, rounding=1e-6):
    """That the draws' mean is within 5 standard errors of the truth. Returns the standard error."""
    draws = np.asarray(draws, float)
    error = draws.std(0, ddof=1) / np.sqrt(len(draws))
    allowed = 5 * error + rounding * np.abs(truth) + 1e-12
    assert np.all(np.abs(draws.mean(0) - truth) <= allowed), f"{draws.mean(0)} ± {error}, but the truth is {truth}"
    return error


def gradients(s, repeats=100, name="t", **options):
    return np.array([s.grad(seed=k, **options)[name] for k in range(repeats)])


def assert_unbiased(build, mean, at=0.3, samples=1024, repeats=100, **options):
    """Against the slope of `mean(t)`, precisely enough to tell. Returns the variance of one sample's gradient."""
    draws, truth = gradients(compiled(build, at, samples=samples, **options), repeats), slope(mean, at)
    assert assert_mean(draws, truth) <= 0.05 * abs(truth) + 1e-3, "too noisy to tell"
    return draws.var(ddof=1) * samples
