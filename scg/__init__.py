"""A compiler from stochastic computation graphs, written in NumPy, to unbiased gradient estimators."""

from scg.baselines import Learned, MovingAverage
from scg.black_box import blackbox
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
from scg.estimators import Estimator
from scg.estimators.relaxations import GumbelSoftmax, StraightThrough
from scg.frontend.functions import array, assume_continuous, log_softmax, logsumexp, sigmoid, softmax, softplus
from scg.frontend.indexing import one_hot, take
from scg.graph import Graph
from scg.surrogate import Surrogate, surrogate
from scg.training.checkpoint import load
from scg.training.fit import fit
from scg.training.optimizers import SGD, Adam
from scg.training.result import Fit

__all__ = [
    "Adam",
    "AffineTransform",
    "Bernoulli",
    "Beta",
    "BiasError",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Chi2",
    "Dirichlet",
    "Distribution",
    "Error",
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
    "Poisson",
    "SGD",
    "SigmoidTransform",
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
    "fit",
    "kl",
    "load",
    "log_softmax",
    "logsumexp",
    "one_hot",
    "sigmoid",
    "softmax",
    "softplus",
    "surrogate",
    "take",
]
