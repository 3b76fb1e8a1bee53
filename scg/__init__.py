"""A compiler from stochastic computation graphs, written in NumPy, to unbiased gradient estimators."""

from scg.baselines import Learned, MovingAverage
from scg.black_box import blackbox
from scg.distributions import (
    Bernoulli,
    Categorical,
    Distribution,
    Exponential,
    Normal,
    OneHotCategorical,
    Poisson,
    Uniform,
    kl,
)
from scg.errors import BiasError, Error, GraphError, NumericalError
from scg.frontend.functions import (
    array,
    assume_continuous,
    log_softmax,
    logsumexp,
    sigmoid,
    softmax,
    softplus,
)
from scg.frontend.indexing import one_hot, take
from scg.graph import Graph
from scg.surrogate import Surrogate, surrogate
from scg.training.fit import Fit, fit
from scg.training.optimizers import SGD, Adam

__all__ = [
    "SGD",
    "Adam",
    "Bernoulli",
    "BiasError",
    "Categorical",
    "Distribution",
    "Error",
    "Exponential",
    "Fit",
    "Graph",
    "GraphError",
    "Learned",
    "MovingAverage",
    "Normal",
    "NumericalError",
    "OneHotCategorical",
    "Poisson",
    "Surrogate",
    "Uniform",
    "array",
    "assume_continuous",
    "blackbox",
    "fit",
    "kl",
    "log_softmax",
    "logsumexp",
    "one_hot",
    "sigmoid",
    "softmax",
    "softplus",
    "surrogate",
    "take",
]
