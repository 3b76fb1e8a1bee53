"""Runs whose first steps the release with format 1 wrote to tests/data/format_1, so they must stay as they are.

`python released_runs.py FOLDER` writes them with whichever scg it imports.
"""

import sys
from pathlib import Path

import numpy as np

import scg

WRITTEN = 5  # steps
ROWS = np.arange(40).reshape(20, 2) / 16 - 1


def pathwise(g):
    """With every kind of constraint, and data."""
    x, y = g.input("x", np.zeros((4, 2))), g.input("y", np.zeros(4))
    q = scg.MultivariateNormal(g.param("loc", np.zeros(2)), scale_tril=g.param("factor", np.eye(2), "cholesky"))
    w, shares = g.stochastic("w", q, estimator="pathwise"), g.param("shares", np.ones(2) / 2, "simplex")
    g.cost("fit", -scg.Bernoulli(logits=g.param("gain", 0.5, (0, 2)) * x @ (w * shares)).log_prob(y))
    g.cost("prior", q.log_prob(w) - scg.Normal(0.0, g.param("scale", 1.0, "positive")).log_prob(w).sum())
    return {"data": {"x": ROWS.astype(np.float32), "y": np.arange(20) % 2}, "optimizer": scg.Adam(0.05)}


def scored(g):
    """With moving averages of two sizes."""
    t = g.param("t", np.zeros(3))
    k = g.stochastic("k", scg.Poisson(np.exp(t)), baseline=scg.MovingAverage(0.8))
    counts = scg.Binomial(9, probs=g.param("p", 0.5, (0, 1)))
    n = g.stochastic("n", counts, estimator="score", baseline=scg.MovingAverage())
    g.cost("c", (k - 2.0) ** 2 + 0.1 * n)
    return {"optimizer": scg.SGD(0.01, momentum=0.5), "clip_norm": 5}


def stopping(g):
    rate = g.param("rate", 2.0, "positive")

    def step(clock, _):
        g.cost("count", 1.0)
        return clock + g.stochastic("gap", scg.Exponential(rate), baseline=scg.MovingAverage()), None

    g.scan(step, 0.0, length=20, until=lambda clock: clock > 2)
    return {}


RUNS = {"pathwise": (pathwise, np.float64), "scored": (scored, np.float32), "stopping": (stopping, np.float64)}


def train(name, steps, checkpoint=None):
    build, dtype = RUNS[name]
    options = build(g := scg.Graph(dtype))
    return scg.fit(scg.surrogate(g, samples=4, seed=0, backend="autograd"), steps, checkpoint=checkpoint, **options)


if __name__ == "__main__":
    for name in RUNS:
        train(name, WRITTEN, Path(sys.argv[1]) / f"{name}.npz")
