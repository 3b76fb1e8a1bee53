"""The distributions of random graphs, each once in scg's terms and once in plain NumPy."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from scipy import special, stats

import scg
from tests.fuzz.rows import Hazard, merged

SLOPES, OFFSETS, WORTH = np.array([1.0, -0.5, 0.0]), np.array([0.0, 0.3, -0.2]), np.array([0.5, -1.0, 2.0])
COUNTS = np.arange(10)


class Discrete(NamedTuple):
    make: Callable  # (x) -> (class, keyword arguments)
    probabilities: Callable  # (x) -> of each outcome, on a new last axis, in the order of the sampler's noise
    values: np.ndarray  # of each outcome
    estimators: tuple  # besides the score function
    value_of: Callable = lambda draw: draw * 1.0
    hazard: Hazard | None = None
    by_inversion: bool = True  # whether one uniform decides a draw, so that an outcome can be forced


class Continuous(NamedTuple):
    make: Callable
    quantile: Callable  # (x, u)
    log_density: Callable | None  # (x, value); None if some elements have no density
    estimators: tuple = ("pathwise",)
    value_of: Callable = lambda draw: draw
    hazard: Hazard | None = None


def coin(p):
    return np.stack([p, 1 - p], -1)


def scores(x):
    return np.tanh(x)[..., None] * SLOPES + OFFSETS


def spread(x):
    return np.exp(0.4 * np.sin(x))


def rate(x):
    return 0.3 + 0.15 * np.sin(x)


def class_mask(mask):
    """For three classes on a new last axis: the middle one is absent where the mask is 0."""
    return mask[..., None] * np.array([0.0, 1.0, 0.0]) + np.array([1.0, 0.0, 1.0])


def poisson(mean):
    return np.exp(-mean)[..., None] * mean[..., None] ** COUNTS / special.factorial(COUNTS)


def from_scipy(cls, arguments, theirs, estimators=("pathwise",), hazard=None):
    return Continuous(
        lambda x: (cls, arguments(x)),
        lambda x, u: theirs.ppf(u, *arguments(x).values()),
        lambda x, v: theirs.logpdf(v, *arguments(x).values()),
        estimators,
        hazard=hazard,
    )


def reordered(theirs, arguments):
    """SciPy's distribution, taking our arguments."""
    return SimpleNamespace(
        ppf=lambda u, *ours: theirs.ppf(u, *arguments(*ours)),
        logpdf=lambda v, *ours: theirs.logpdf(v, *arguments(*ours)),
    )


def relax(world, statement, earlier):
    """Its control is for each element, or mixes them."""
    shift = np.tanh(np.sum(earlier))
    if statement.squeeze:
        return scg.Relax(lambda z: world.critic * np.sin(2 * z + shift))
    return scg.Relax(lambda z: world.critic * np.square(np.cumsum(z).mean() + shift), temperature=0.6)


def gae(world, statement, earlier):
    """It discounts, but by too little to show."""
    return scg.GAE(1 - 1e-9, 1 - 1e-9) if world.steps else "score"


BUILT = {"relax": relax, "gae": gae}  # the estimators that have no string. They give first derivatives only.
FOR_CLASSES = ("enumerate", "enumerate", "measure_valued", "gae")
FOR_COINS = (*FOR_CLASSES, "disarm", "rebar", "relax")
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
        (*FOR_CLASSES, "rebar", "relax"),
        lambda draw: draw @ WORTH,
    ),
    "poisson": Discrete(  # the outcomes beyond the tenth have less than 1e-10 between them
        lambda x: (scg.Poisson, {"rate": rate(x)}),
        lambda x: poisson(rate(x)),
        COUNTS * 1.0,
        ("measure_valued",),
    ),
    "binomial": Discrete(  # with the success the rarer outcome, as the sampler's noise then counts upwards
        lambda x: (scg.Binomial, {"total_count": 2, "probs": rate(x)}),
        lambda x: stats.binom.pmf(COUNTS[:3], 2, rate(x)[..., None]),
        COUNTS[:3] * 1.0,
        ("enumerate", "measure_valued"),
    ),
    "geometric": Discrete(  # the outcomes beyond the tenth have less than 1e-9 between them
        lambda x: (scg.Geometric, {"probs": 1 - rate(x) / 4}),
        lambda x: stats.geom.pmf(COUNTS + 1, 1 - rate(x)[..., None] / 4),
        COUNTS * 1.0,
        ("measure_valued",),
        by_inversion=False,  # its noise counts downwards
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
        hazard=Hazard.JUMP,
    ),
    "exponential": Continuous(
        lambda x: (scg.Exponential, {"rate": 2 * spread(x)}),
        lambda x, u: -np.log1p(-u) / (2 * spread(x)),
        lambda x, v: np.log(2 * spread(x)) - 2 * spread(x) * v,
        BOTH,
    ),
    "laplace": from_scipy(
        scg.Laplace, lambda x: {"loc": x, "scale": 0.5 * spread(x)}, stats.laplace, hazard=Hazard.KINK
    ),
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
        hazard=Hazard.JUMP,
    ),
    # No parameter is inside these, so it can act on a jump only from outside.
    "standard_normal": from_scipy(scg.Normal, lambda x: {"loc": 0.0, "scale": 1.0}, stats.norm, BOTH),
    "fixed_uniform": from_scipy(
        scg.Uniform,
        lambda x: {"low": -0.9, "high": 1.4},
        reordered(stats.uniform, lambda low, high: (low, high - low)),
        hazard=Hazard.JUMP,
    ),
    "fixed_exponential": from_scipy(
        scg.Exponential, lambda x: {"rate": 1.5}, reordered(stats.expon, lambda r: (0, 1 / r)), BOTH
    ),
}


def masked_coin(probs):
    return lambda m: Discrete(
        lambda x: (scg.Bernoulli, {"probs": probs(x, m)}), lambda x: coin(probs(x, m)), np.array([1.0, 0.0]), FOR_COINS
    )


def tempered(x, m):
    return np.where(class_mask(m) > 0, scores(x), -np.inf) / spread(x)[..., None]


def unscaled(x, m):
    return (2 + scores(x)) * class_mask(m)


def negative_binomial(count, p):
    """Its probabilities, from the ratio of each to the one before."""
    ratios = (count[..., None] + COUNTS[:-1]) / COUNTS[1:] * p
    return np.cumprod(np.concatenate([(1 - p) ** count[..., None], ratios], -1), -1)


# Each takes a mask, and has an argument at the end of its domain where that is 0.
DEGENERATE = {
    "impossible_coin": masked_coin(lambda x, m: m * (0.5 + 0.4 * np.sin(x))),
    "sure_coin": masked_coin(lambda x, m: 1 - m * (0.5 + 0.4 * np.sin(x))),
    "coin_by_exposure": masked_coin(lambda x, m: 1 - np.exp(-m * spread(x))),
    "tempered_classes": lambda m: FAMILIES["categorical"]._replace(
        make=lambda x: (scg.Categorical, {"logits": tempered(x, m)}),
        probabilities=lambda x: special.softmax(tempered(x, m), -1),
    ),
    "masked_classes": lambda m: FAMILIES["one_hot"]._replace(
        make=lambda x: (scg.OneHotCategorical, {"probs": unscaled(x, m)}),
        probabilities=lambda x: unscaled(x, m) / unscaled(x, m).sum(-1, keepdims=True),
    ),
    "masked_poisson": lambda m: FAMILIES["poisson"]._replace(
        make=lambda x: (scg.Poisson, {"rate": m * rate(x)}), probabilities=lambda x: poisson(m * rate(x))
    ),
    "masked_binomial": lambda m: FAMILIES["binomial"]._replace(
        make=lambda x: (scg.Binomial, {"total_count": 2 * m, "probs": rate(x)}),
        probabilities=lambda x: stats.binom.pmf(COUNTS[:3], 2 * m[..., None], rate(x)[..., None]),
        estimators=("measure_valued",),
    ),
    "masked_negative_binomial": lambda m: Discrete(
        lambda x: (scg.NegativeBinomial, {"total_count": 4 * m * spread(x), "probs": 0.05}),
        lambda x: negative_binomial(4 * m * spread(x), 0.05),
        COUNTS * 1.0,
        (),
        by_inversion=False,
    ),
    "masked_normal": lambda m: Continuous(
        lambda x: (scg.Normal, {"loc": m * x, "scale": np.sqrt(m * spread(x))}),
        lambda x, u: m * x + np.sqrt(m * spread(x)) * special.ndtri(u),
        None,
        BOTH,
    ),
    "moving_constant": lambda m: Continuous(  # no score can see the location of a constant
        lambda x: (scg.Logistic, {"loc": x, "scale": 0.5 * m * spread(x)}),
        lambda x, u: x + 0.5 * m * spread(x) * special.logit(u),
        None,
        hazard=Hazard.JUMP,
    ),
    "masked_weibull": lambda m: Continuous(
        lambda x: (scg.Weibull, {"scale": m * spread(x), "concentration": 2 + 0.5 * np.cos(x)}),
        lambda x, u: m * spread(x) * (-np.log1p(-u)) ** (1 / (2 + 0.5 * np.cos(x))),
        None,
        BOTH,
    ),
    "masked_gamma": lambda m: Continuous(
        lambda x: (scg.Gamma, {"concentration": 2 * m * spread(x), "rate": 3 + np.cos(x)}),
        lambda x, u: m * special.gammaincinv(2 * spread(x), u) / (3 + np.cos(x)),
        None,
        BOTH,
    ),
}


NAMES = list(merged(FAMILIES, DEGENERATE))


def family_of(name, mask=1.0):
    return DEGENERATE[name](mask) if name in DEGENERATE else FAMILIES[name]
