"""Models as a practitioner first writes them for scg, each with the estimators that an expert would derive in JAX.

Each model takes a size. `SIZES` lists those that `benchmarks.efficiency` measures. Build them with JAX in float64.
"""

from benchmarks.experts import dynamics, variational

SIZES = dynamics.SIZES | variational.SIZES
