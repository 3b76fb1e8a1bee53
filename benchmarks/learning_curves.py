"""Training through discrete draws with each estimator, against the clock."""

import contextlib
import io
import time

import numpy as np

import scg
from examples.categorical_vae import BATCH, LAYERS, SAMPLES, build, log_weights
from examples.digits import initial_layers, load_digits

ESTIMATORS = {
    "score": {"estimator": "score", "baseline": None},
    "score, leave-one-out": {"estimator": "score"},
    "REBAR": {"estimator": "rebar"},
    "Gumbel-softmax (biased)": {"estimator": scg.GumbelSoftmax(0.5)},
    "straight-through (biased)": {"estimator": scg.StraightThrough()},
    "DisARM": {"estimator": "disarm"},
    "measure-valued": {"estimator": "measure_valued"},
    "enumeration": {"estimator": "enumerate"},
}


def learning_curve(g, steps, rate, judge, points, data=None):
    """The seconds of training, and `judge(params)` then. The clock leaves out compiling and judging."""
    marks, durations, curve, resumed = set(np.linspace(1, steps - 1, points).astype(int)), [], [], None

    def record(step, params, cost):
        nonlocal resumed
        if step:  # the first one compiles
            durations.append(time.perf_counter() - resumed)
        if step in marks:
            curve.append((sum(durations), judge(params)))
        resumed = time.perf_counter()

    with contextlib.redirect_stderr(io.StringIO()):  # the progress bar
        scg.fit(scg.surrogate(g, SAMPLES, seed=0), steps, scg.Adam(rate), data=data, callback=record)
    return np.transpose(curve)


def coin_curve(estimator, steps, points=1000):
    """The probability of b = 1, while E[(b − 0.499)²] is minimised. The best is 0."""
    g = scg.Graph()
    b = g.stochastic("b", scg.Bernoulli(logits=g.param("logit", 0.0)), **ESTIMATORS[estimator])
    g.cost("c", (b - 0.499) ** 2)
    return learning_curve(g, steps, 0.01, lambda params: scg.sigmoid(params["logit"]), points)


def vae_curve(estimator, steps, points=20):
    """The held-out ELBO of the categorical VAE. NumPy judges the discrete model, however it was trained."""
    training, held_out = load_digits()
    g = build(initial_layers(LAYERS), training[:BATCH], **ESTIMATORS[estimator])

    def elbo(params):
        return log_weights(params, held_out, np.random.default_rng(0)).mean()

    return learning_curve(g, steps, 1e-3, elbo, points, {"x": training})
