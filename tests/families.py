"""Every distribution beside SciPy's, with ordinary arguments first and then extreme ones."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from scipy import special, stats

import scg


class Family(NamedTuple):
    ours: Callable
    theirs: Callable
    rows: list  # of arguments
    moving_support: tuple = ()  # the arguments, by position, in which a scored draw must be refused
    fixed: tuple = ()  # those that are not differentiated


def kumaraswamy(a, b):
    class Kumaraswamy(stats.rv_continuous):
        def _logpdf(self, x):
            return np.log(a * b) + special.xlogy(a - 1, x) + special.xlog1py(b - 1, -(x**a))

        def _pdf(self, x):
            return np.exp(self._logpdf(x))

        def _cdf(self, x):
            return -np.expm1(b * np.log1p(-(x**a)))

        def _ppf(self, u):
            return (-np.expm1(np.log1p(-u) / b)) ** (1 / a)

    return Kumaraswamy(a=0, b=1)()


def truncated(loc, scale, low, high):
    return stats.truncnorm((low - loc) / scale, (high - loc) / scale, loc, scale)


def classes(*weights):
    return stats.rv_discrete(values=(range(len(weights)), np.divide(weights, sum(weights))))


def squashed(transform):
    return lambda loc, scale: scg.TransformedDistribution(scg.Normal(loc, scale), transform)


def stretched_beta(a, b, loc, scale):
    return scg.TransformedDistribution(scg.Beta(a, b), [scg.AffineTransform(loc, scale)])


def two_normals(weight, loc, scale):
    components = scg.Normal(scg.array([loc, -1.0]), scg.array([scale, 0.5]))
    return scg.MixtureSameFamily(scg.Categorical(probs=scg.array([weight, 1 - weight])), components)


def their_two_normals(weight, loc, scale):
    parts = [stats.Normal(mu=loc, sigma=scale), stats.Normal(mu=-1, sigma=0.5)]
    m = stats.Mixture(parts, weights=[weight, 1 - weight])
    return SimpleNamespace(
        logpdf=m.logpdf, cdf=m.cdf, ppf=m.icdf, mean=m.mean, var=m.variance, entropy=None, support=m.support
    )


PLACES = [(0.5, 1.5), (-300.0, 0.125), (0.0, 1e-20), (1e20, 1e18)]
SHAPES = [(2.5, 1.5), (0.5, 0.25), (1.0, 1.0), (11.75, 3.0), (12.5, 0.125), (40.0, 150.0), (0.125, 1e4), (1e4, 1e4)]

CONTINUOUS = {
    "Normal": Family(scg.Normal, stats.norm, PLACES[:3]),
    "Laplace": Family(scg.Laplace, stats.laplace, PLACES[:3]),
    "Logistic": Family(scg.Logistic, stats.logistic, PLACES[:3]),
    "Gumbel": Family(scg.Gumbel, stats.gumbel_r, PLACES[:3]),
    "Cauchy": Family(scg.Cauchy, stats.cauchy, PLACES),
    "StudentT": Family(scg.StudentT, stats.t, [(5.0, 0.5, 1.5), (0.5, 0.0, 1.0), (1.5, -3.0, 0.25), (1e6, 0.0, 2.0)]),
    "LogNormal": Family(scg.LogNormal, lambda m, s: stats.lognorm(s, scale=np.exp(m)), [(0.5, 0.75), (-20.0, 3.0)]),
    "HalfNormal": Family(scg.HalfNormal, lambda s: stats.halfnorm(scale=s), [(1.5,), (1e-10,), (1e10,)]),
    "TruncatedNormal": Family(
        scg.TruncatedNormal,
        truncated,
        [(0.5, 1.5, -1.0, 2.5), (0, 1, 0.5, np.inf), (1, 2, -np.inf, -9), (0, 1, 8, 9), (0, 1, -np.inf, np.inf)],
        moving_support=(2, 3),
    ),
    "Uniform": Family(scg.Uniform, lambda a, b: stats.uniform(a, b - a), [(-0.5, 2.0), (0.0, 1e-10)], (0, 1)),
    "Exponential": Family(scg.Exponential, lambda r: stats.expon(scale=1 / r), [(1.5,), (1e-10,), (1e10,)]),
    "Gamma": Family(scg.Gamma, lambda a, r: stats.gamma(a, scale=1 / r), SHAPES),
    "InverseGamma": Family(scg.InverseGamma, lambda a, r: stats.invgamma(a, scale=r), [(4.5, 1.5), *SHAPES[1:6]]),
    "Chi2": Family(scg.Chi2, stats.chi2, [(3.0,), (0.5,), (1e4,)]),
    "Beta": Family(scg.Beta, stats.beta, [SHAPES[0], (0.5, 0.75), *SHAPES[2:4], *SHAPES[5:]]),
    "Weibull": Family(scg.Weibull, lambda s, k: stats.weibull_min(k, scale=s), [(1.5, 2.5), (1e5, 0.25), (2.0, 250.0)]),
    "Pareto": Family(scg.Pareto, lambda s, a: stats.pareto(a, scale=s), [(1.5, 4.5), (1e-5, 0.5), (2.0, 1.5)], (0,)),
    "Kumaraswamy": Family(scg.Kumaraswamy, kumaraswamy, [(2.5, 1.5), (0.75, 0.75), (1.0, 1.0), (5.0, 200.0)]),
    "VonMises": Family(scg.VonMises, lambda m, k: stats.vonmises(k, m), [(0.5, 2.0), (0, 1e-6), (3, 30), (0, 1e4)]),
    "exp": Family(squashed(scg.ExpTransform()), lambda m, s: stats.lognorm(s, scale=np.exp(m)), [(0.5, 0.75)]),
    "sigmoid": Family(squashed(scg.SigmoidTransform()), lambda m, s: stats.johnsonsb(-m / s, 1 / s), [(0.5, 1.5)]),
    "tanh": Family(squashed(scg.TanhTransform()), lambda m, s: stats.johnsonsb(-m / s, 0.5 / s, -1, 2), [(0.5, 0.75)]),
    "affine": Family(stretched_beta, stats.beta, [(2.5, 1.5, -1.0, 3.0)], moving_support=(2, 3)),
    "mirrored": Family(
        lambda loc, scale: scg.TransformedDistribution(scg.Gumbel(0, 1), scg.AffineTransform(loc, -scale)),
        stats.gumbel_l,
        PLACES[:1],
    ),
    "mixture": Family(two_normals, their_two_normals, [(0.25, 1.0, 1.5), (0.001, 30.0, 0.125)]),
}
DISCRETE = {
    "Bernoulli": Family(lambda p: scg.Bernoulli(probs=p), stats.bernoulli, [(0.25,), (0.0,), (1.0,), (2.0**-10,)]),
    "Bernoulli by logits": Family(
        lambda x: scg.Bernoulli(logits=x), lambda x: stats.bernoulli(special.expit(x)), [(0.5,), (0.0,), (-6.0,)]
    ),
    "Categorical": Family(lambda *w: scg.Categorical(probs=scg.array(w)), classes, [(1, 2, 0.5), (0, 1, 3)]),
    "Poisson": Family(scg.Poisson, stats.poisson, [(2.5,), (0.0,), (0.001,), (9.875,), (10.0,), (37.5,), (1e5,)]),
    "Binomial": Family(
        lambda n, p: scg.Binomial(n, probs=p),
        stats.binom,
        [(7, 0.25), (1, 0.5), (0, 0.5), (5, 0), (5, 1), (20, 0.5), (100, 0.875), (30, 0.96875)]
        + [(1e6, 2**-18), (1e5, 0.5)],
        fixed=(0,),
    ),
    "Binomial by logits": Family(
        lambda n, x: scg.Binomial(n, logits=x), lambda n, x: stats.binom(n, special.expit(x)), [(60, 0.0)], fixed=(0,)
    ),
    "Geometric": Family(lambda p: scg.Geometric(probs=p), lambda p: stats.geom(p, -1), [(0.25,), (0.96875,), (1e-4,)]),
    "NegativeBinomial": Family(
        lambda r, p: scg.NegativeBinomial(r, probs=p),
        lambda r, p: stats.nbinom(r, 1 - p),
        [(3.5, 0.375), (0.125, 0.96875), (500.0, 0.75), (1e5, 2**-15)],
    ),
}
FAMILIES = CONTINUOUS | DISCRETE
