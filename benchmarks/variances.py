"""The noise of gradients on small graphs, by estimator, by what the compiler may use, and by sampling scheme."""

import warnings

import numpy as np
from scipy.stats import norm

import scg

SAMPLES = 16


def per_sample(s, repeats, inputs=None):
    """By parameter, the mean gradient, and the variance of a call's times its number of samples."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # diagnostics of the error bars
        result = s.estimate(inputs=inputs, repeats=repeats, seed=0)
    return result.grad, {name: error**2 * repeats * s.samples for name, error in result.stderr.items()}


# --- estimators, for x ~ Normal(1, 1)

ESTIMATORS = {
    "score": {"estimator": "score", "baseline": None},
    "score, leave-one-out": {"estimator": "score"},
    "pathwise": {"estimator": "pathwise"},
    "measure-valued": {"estimator": "measure_valued"},
}


def normal_surrogate(cost, settings, shape=(), wrt=None):
    g = scg.Graph()
    x = g.stochastic("x", scg.Normal(g.param("mean", np.ones(shape)), g.param("scale", 1.0)), **settings)
    g.cost("c", cost(g, x))
    return scg.surrogate(g, SAMPLES, wrt=wrt)


def over_k(cost, ks, repeats):
    """By parameter and estimator, the variance for `cost(x, k)` at each k."""
    curves = {"mean": {}, "scale": {}}
    for label, settings in ESTIMATORS.items():
        s = normal_surrogate(lambda g, x: cost(x, g.input("k", 0.0)), settings)
        variances = [per_sample(s, repeats, {"k": k})[1] for k in ks]
        for name in curves:
            curves[name][label] = np.array([variance[name] for variance in variances])
    return curves


def over_dimension(cost, dimensions, repeats):
    """By estimator, the variance in one element of the mean for `cost(x)`, at each length of x."""

    def variance(settings, size):
        s = normal_surrogate(lambda g, x: cost(x), settings, (size,), ["mean"])
        return per_sample(s, repeats)[1]["mean"].mean()

    return {label: np.array([variance(x, size) for size in dimensions]) for label, x in ESTIMATORS.items()}


# --- the steps from the plainest score estimator to enumeration

WIDTH, COUPLING, TARGET, NOISE = 20, 1.0, 0.2, 0.25


def opaque_sum(costs):
    """A black box hides from the compiler which draw influences which of these terms."""
    return scg.blackbox(lambda *terms: sum(term.sum(-1) for term in terms), *costs, vectorized=True)


STEPS = {  # how the costs are declared, and each node's settings
    "total cost": (lambda costs: [opaque_sum(costs)], ESTIMATORS["score"]),
    "downstream costs": (lambda costs: [opaque_sum([cost]) for cost in costs], ESTIMATORS["score"]),
    "credit per element": (list, ESTIMATORS["score"]),
    "leave-one-out": (list, ESTIMATORS["score, leave-one-out"]),
    "enumeration": (list, {"estimator": "enumerate"}),
}


def layers_of_bits(layers, declare, settings):
    """Each bit leans towards the one below it, and costs its squared distance from a noisy target."""
    g, bits, costs = scg.Graph(), 0.0, []
    logits = g.param("logits", np.zeros((layers, WIDTH)))
    for k in range(layers):
        bits = g.stochastic(f"bits{k}", scg.Bernoulli(logits=logits[k] + COUPLING * bits), **settings)
        costs.append((bits - g.stochastic(f"target{k}", scg.Normal(TARGET, NOISE), (WIDTH,), "pathwise")) ** 2)
    for k, cost in enumerate(declare(costs)):
        g.cost(f"cost{k}", cost)
    return g


def over_steps(layers, repeats):
    """By step, the mean gradient and the variance in each logit."""
    means, variances = {}, {}
    for label, step in STEPS.items():
        mean, variance = per_sample(scg.surrogate(layers_of_bits(layers, *step), SAMPLES), repeats)
        means[label], variances[label] = mean["logits"], variance["logits"]
    return means, variances


# --- sampling schemes

PROBLEMS = {  # the length of x ~ Normal(t, 1), its estimator, its cost, and the exact gradient at t = 1
    "exp(x / 2), pathwise": (1, "pathwise", lambda x: np.exp(x / 2), np.exp(5 / 8) / 2),
    "x > 0, scored": (1, "score", lambda x: x > 0, norm.pdf(1)),
    "cos(Σ(x − ⅞) / 4), 32 dimensions": (
        32,
        "pathwise",
        lambda x: np.cos((x - 7 / 8).sum() / 4),
        -8 * np.sin(1) / np.e,
    ),
}


def over_samples(problem, counts, repeats):
    """By sampling scheme, the root mean square error of a call with each number of samples."""
    size, estimator, cost, exact = PROBLEMS[problem]
    g = scg.Graph()
    g.cost("c", cost(g.stochastic("x", scg.Normal(g.param("t", 1.0), 1.0), shape=(size,), estimator=estimator)))

    def error(sampling, samples):
        s = scg.surrogate(g, samples, seed=0, sampling=sampling)
        return np.sqrt(np.mean([(s.grad()["t"] - exact) ** 2 for _ in range(repeats)]))

    return {sampling: np.array([error(sampling, n) for n in counts]) for sampling in ("iid", "antithetic", "sobol")}
