"""The distributions of random graphs, each once in scg's terms and once in plain NumPy."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from scipy import special, stats

import scg

SLOPES, OFFSETS, WORTH = np.array([1.0, -0.5, 0.0]), np.array([0.0, 0.3, -0.2]), np.array([0.5, -1.0, 2.0])
COUNTS = np.arange(10)


class Discrete(NamedTuple):
    make: Callable  # (x) -> (class, keyword arguments)
    probabilities: Callable  # (x) -> of each outcome, on a new last axis, in the order of the sampler's noise
    values: np.ndarray  # of each outcome
    estimators: tuple  # besides the score function
    value_of: Callable = lambda draw: draw * 1.0


class Continuous(NamedTuple):
    make: Callable
    quantile: Callable  # (x, u)
    log_density: Callable  # (x, value)
    estimators: tuple = ("pathwise",)
    value_of: Callable = lambda draw: draw


def coin(p):
    return np.stack([p, 1 - p], -1)


def scores(x):
    return np.tanh(x)[..., None] * SLOPES + OFFSETS


def spread(x):
    return np.exp(0.4 * np.sin(x))


def rate(x):
    return 0.3 + 0.15 * np.sin(x)


def from_scipy(cls, arguments, theirs, estimators=("pathwise",)):
    return Continuous(
        lambda x: (cls, arguments(x)),
        lambda x, u: theirs.ppf(u, *arguments(x).values()),
        lambda x, v: theirs.logpdf(v, *arguments(x).values()),
        estimators,
    )


def reordered(theirs, arguments):
    """SciPy's distribution, taking our arguments."""
    return SimpleNamespace(
        ppf=lambda u, *ours: theirs.ppf(u, *arguments(*ours)),
        logpdf=lambda v, *ours: theirs.logpdf(v, *arguments(*ours)),
    )


FOR_CLASSES = ("enumerate", "enumerate", "measure_valued")
FOR_COINS = (*FOR_CLASSES, "disarm", "rebar")
BOTH = ("pathwise", "measure_valued", "measure_valued")
FAMILIES = {
    "coin": Discrete(
        lambda x: (scg.Bernoulli, {"logits": x}), lambda x: coin(special.expit(x)), np.array([1.0, 0.0]), FOR_COINS
    ),
    "coin_by_probs": Discrete(
        lambda x: (scg.Bernoulli, {"probs": 0.5 + 0.4 * np.sin(x)}),
        lambda x: coin(0.5 + 0.4 * np.sin(x)),
        np.array([1.0, 0.0]),
        FOR_COINS,
    ),
    "categorical": Discrete(
        lambda x: (scg.Categorical, {"logits": scores(x)}),
        lambda x: special.softmax(scores(x), -1),
        WORTH,
        FOR_CLASSES,
        lambda draw: scg.take(WORTH, draw),
    ),
    "one_hot": Discrete(
        lambda x: (scg.OneHotCategorical, {"probs": 2 + scores(x)}),
        lambda x: (2 + scores(x)) / (2 + scores(x)).sum(-1, keepdims=True),
        WORTH,
        (*FOR_CLASSES, "rebar"),
        lambda draw: draw @ WORTH,
    ),
    "poisson": Discrete(  # the outcomes beyond the tenth have less than 1e-10 between them
        lambda x: (scg.Poisson, {"rate": rate(x)}),
        lambda x: np.exp(-rate(x))[..., None] * rate(x)[..., None] ** COUNTS / special.factorial(COUNTS),
        COUNTS * 1.0,
        ("measure_valued",),
    ),
    "binomial": Discrete(  # with the success the rarer outcome, as the sampler's noise then counts upwards
        lambda x: (scg.Binomial, {"total_count": 2, "probs": rate(x)}),
        lambda x: stats.binom.pmf(COUNTS[:3], 2, rate(x)[..., None]),
        COUNTS[:3] * 1.0,
        ("enumerate",),
    ),
    "normal": Continuous(
        lambda x: (scg.Normal, {"loc": x, "scale": spread(x)}),
        lambda x, u: x + spread(x) * special.ndtri(u),
        lambda x, v: -0.5 * ((v - x) / spread(x)) ** 2 - np.log(spread(x) * np.sqrt(2 * np.pi)),
        BOTH,
    ),
    "uniform": Continuous(
        lambda x: (scg.Uniform, {"low": x - 1, "high": x + spread(x)}),
        lambda x, u: x - 1 + (1 + spread(x)) * u,
        lambda x, v: -np.log(1 + spread(x)) + 0 * v,
    ),
    "exponential": Continuous(
        lambda x: (scg.Exponential, {"rate": 2 * spread(x)}),
        lambda x, u: -np.log1p(-u) / (2 * spread(x)),
        lambda x, v: np.log(2 * spread(x)) - 2 * spread(x) * v,
        BOTH,
    ),
    "laplace": from_scipy(scg.Laplace, lambda x: {"loc": x, "scale": 0.5 * spread(x)}, stats.laplace),
    "gamma": from_scipy(
        scg.Gamma,
        lambda x: {"concentration": 2 * spread(x), "rate": 3 + np.cos(x)},
        reordered(stats.gamma, lambda a, r: (a, 0, 1 / r)),
        BOTH,
    ),
    "weibull": from_scipy(
        scg.Weibull,
        lambda x: {"scale": 0.7 * spread(x), "concentration": 2 + 0.5 * np.cos(x)},
        reordered(stats.weibull_min, lambda s, k: (k, 0, s)),
        BOTH,
    ),
    "logistic": from_scipy(scg.Logistic, lambda x: {"loc": x, "scale": 0.5 * spread(x)}, stats.logistic),
    "pareto": from_scipy(
        scg.Pareto,
        lambda x: {"scale": 0.3 * spread(x), "alpha": 6 + np.cos(x)},
        reordered(stats.pareto, lambda s, a: (a, 0, s)),
    ),
}
DISCRETE = [name for name, family in FAMILIES.items() if isinstance(family, Discrete)]
CONTINUOUS = [name for name in FAMILIES if name not in DISCRETE]
