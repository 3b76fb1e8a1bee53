"""Probability distributions, on nodes and on plain arrays."""

from scg.distributions.base import Distribution
from scg.distributions.continuous import Exponential, Normal, Uniform
from scg.distributions.discrete import Bernoulli, Categorical, OneHotCategorical, Poisson
from scg.distributions.divergence import kl

__all__ = [
    "Bernoulli",
    "Categorical",
    "Distribution",
    "Exponential",
    "Normal",
    "OneHotCategorical",
    "Poisson",
    "Uniform",
    "kl",
]
