"""A compiler from stochastic computation graphs, written in NumPy, to unbiased gradient estimators."""

import importlib
from typing import TYPE_CHECKING

from scg.builder import Graph
from scg.distributions.base import Distribution
from scg.distributions.bounded import Kumaraswamy, Uniform
from scg.distributions.counts import Binomial, Geometric, Multinomial, NegativeBinomial, Poisson
from scg.distributions.discrete import Bernoulli, Categorical, OneHotCategorical
from scg.distributions.divergence import kl
from scg.distributions.gamma import Beta, Chi2, Dirichlet, Gamma, InverseGamma
from scg.distributions.location_scale import Cauchy, Gumbel, Laplace, Logistic, Normal, StudentT
from scg.distributions.mixture import Independent, MixtureSameFamily
from scg.distributions.multivariate_normal import MultivariateNormal
from scg.distributions.positive import Exponential, HalfNormal, LogNormal, Pareto, Weibull
from scg.distributions.transformed import (
    AffineTransform,
    ExpTransform,
    SigmoidTransform,
    TanhTransform,
    TransformedDistribution,
)
from scg.distributions.truncated import TruncatedNormal
from scg.distributions.von_mises import VonMises
from scg.errors import BiasError, Error, GraphError, NumericalError
from scg.estimators import Estimator, Pathwise, Score
from scg.estimators.baselines import Baseline, Learned, MovingAverage
from scg.estimators.gae import GAE
from scg.estimators.relax import Relax
from scg.estimators.relaxations import GumbelSoftmax, StraightThrough
from scg.estimators.site import SampleSite
from scg.estimators.sticking_the_landing import StickingTheLanding
from scg.frontend.functions import array, assume_continuous, log_softmax, logsumexp, sigmoid, softmax, softplus
from scg.frontend.indexing import one_hot, take
from scg.graph.black_box import blackbox
from scg.graph.stop_gradient import stop_gradient
from scg.surrogate import Surrogate, surrogate

if TYPE_CHECKING:
    from scg.diagnostics.check import check
    from scg.diagnostics.compare import compare
    from scg.diagnostics.comparison import Comparison
    from scg.diagnostics.verdict import Check
    from scg.training.checkpoint import load
    from scg.training.fit import fit
    from scg.training.optimizers import SGD, Adam
    from scg.training.result import Fit
    from scg.uncertainty.estimate import Estimate

__version__ = "0.1.0"

_ON_FIRST_USE = {
    "load": "scg.training.checkpoint",
    "fit": "scg.training.fit",
    "SGD": "scg.training.optimizers",
    "Adam": "scg.training.optimizers",
    "Fit": "scg.training.result",
    "check": "scg.diagnostics.check",
    "compare": "scg.diagnostics.compare",
    "Comparison": "scg.diagnostics.comparison",
    "Estimate": "scg.uncertainty.estimate",
    "Check": "scg.diagnostics.verdict",
}

__all__ = [
    "Adam",
    "AffineTransform",
    "GAE",
    "Baseline",
    "Bernoulli",
    "Beta",
    "BiasError",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Check",
    "Chi2",
    "Comparison",
    "Dirichlet",
    "Distribution",
    "Error",
    "Estimate",
    "Estimator",
    "ExpTransform",
    "Exponential",
    "Fit",
    "Gamma",
    "Geometric",
    "Graph",
    "GraphError",
    "Gumbel",
    "GumbelSoftmax",
    "HalfNormal",
    "Independent",
    "InverseGamma",
    "Kumaraswamy",
    "Laplace",
    "Learned",
    "LogNormal",
    "Logistic",
    "MixtureSameFamily",
    "MovingAverage",
    "Multinomial",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "NumericalError",
    "OneHotCategorical",
    "Pareto",
    "Pathwise",
    "Poisson",
    "SGD",
    "SampleSite",
    "Relax",
    "Score",
    "SigmoidTransform",
    "StickingTheLanding",
    "StraightThrough",
    "StudentT",
    "Surrogate",
    "TanhTransform",
    "TransformedDistribution",
    "TruncatedNormal",
    "Uniform",
    "VonMises",
    "Weibull",
    "array",
    "assume_continuous",
    "blackbox",
    "check",
    "compare",
    "fit",
    "kl",
    "load",
    "log_softmax",
    "logsumexp",
    "one_hot",
    "sigmoid",
    "softmax",
    "softplus",
    "stop_gradient",
    "surrogate",
    "take",
]


def __getattr__(name: str) -> object:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'scg' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_ON_FIRST_USE[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
