"""Poisson and binomial draws: by inversion for small means, else by transformed rejection (Hörmann 1993)."""

from collections.abc import Sequence

import numpy as np

from scg.ir.expr import Array
from scg.ir.interval import NONNEGATIVE
from scg.ir.ops.elementwise import where
from scg.ir.ops.noise import further_uniform
from scg.ir.ops.routines import Routine, only_where, repeat
from scg.ir.ops.special import log_gamma_density
from scg.ir.smoothness import DISCONTINUOUS

_REJECTION_FROM = 10.0  # the least mean at which rejection is used


def poisson_log_pmf(k: Array, rate: Array, log_rate: Array | None = None) -> Array:
    """Return log P(k) for a Poisson count. Pass `log_rate` where it is more precise than `np.log(rate)`."""
    return log_gamma_density(k + 1, rate, np.log(rate) if log_rate is None else log_rate)


def _inversion_step(k: Array, remaining: Array, pmf: Array, first: Array, second: Array) -> Sequence[Array]:
    """Advance a sequential search from k to k + 1, where P(k + 1) / P(k) = (first − k · second) / (k + 1)."""
    pmf = pmf * ((first - k * second) / (k + 1))
    return (remaining > pmf) & (pmf > 1e-20), k + 1, remaining - pmf, pmf, first, second


def _by_inversion(wanted: Array, u: Array, at_zero: Array, first: Array, second: Array) -> Array:
    """Return the count whose cumulative probability first reaches u, given P(0). It is 0 where not `wanted`."""
    return repeat(_inversion_step, wanted & (u > at_zero), 0.0, u - at_zero, at_zero, first, second)


def _proposal(centre: Array, a: Array, b: Array, u: Array, used: Array) -> tuple[Array, Array]:
    """Propose a count. Also return the log of a uniform height under the envelope, up to the envelope's constant."""
    x = further_uniform(u, used) - 0.5
    inset = 0.5 - np.abs(x)
    return np.floor((2 * a / inset + b) * x + centre), np.log(further_uniform(u, used + 1) / (a / (inset * inset) + b))


def _poisson_attempt(_: Array, rate: Array, u: Array, used: Array) -> Sequence[Array]:
    """Make one rejection step. Return whether to try again, the count and the rest of the loop's state."""
    b = 0.931 + 2.53 * np.sqrt(rate)
    k, height = _proposal(rate + 0.43, -0.059 + 0.02483 * b, b, u, used)
    rejected = height + np.log(1.1239 + 1.1328 / (b - 3.4)) > poisson_log_pmf(np.abs(k), rate)
    return (k < 0) | rejected, k, rate, u, used + 2


def _poisson(rate: Array, u: Array) -> Array:
    large = rate >= _REJECTION_FROM
    return repeat(_poisson_attempt, large, _by_inversion(~large, u, np.exp(-rate), rate, 0.0) + 0 * rate, rate, u, 0.0)


def _unnormalised_log_pmf(k: Array, n: Array, p: Array) -> Array:
    """Return a binomial's log P(k), up to a term that depends on n alone."""
    return poisson_log_pmf(k, n * p) + poisson_log_pmf(n - k, n * (1 - p))


def _binomial_attempt(_: Array, n: Array, p: Array, peak: Array, u: Array, used: Array) -> Sequence[Array]:
    """Make one rejection step. `peak` is the unnormalised log-probability of the mode."""
    stddev = np.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * stddev
    k, height = _proposal(n * p + 0.5, -0.0873 + 0.0248 * b + 0.01 * p, b, u, used)
    rejected = height + np.log((2.83 + 5.1 / b) * stddev) > _unnormalised_log_pmf(np.clip(k, 0, n), n, p) - peak
    return (k < 0) | (k > n) | rejected, k, n, p, peak, u, used + 2


def _binomial_by_rejection(n: Array, p: Array, u: Array, wanted: Array) -> Array:
    return repeat(_binomial_attempt, wanted > 0, 0.0, n, p, _unnormalised_log_pmf(np.floor((n + 1) * p), n, p), u, 0.0)


def _binomial(n: Array, yes: Array, no: Array, u: Array) -> Array:
    """Draw the successes in n trials at the odds yes : no, by counting the rarer outcome."""
    rarer = np.minimum(yes, no)
    p, odds = where(rarer == 0, 0.0, rarer / (yes + no)), rarer / np.maximum(yes, no)
    large, u = n * p >= _REJECTION_FROM, where(yes > no, 1 - u, u)
    k = _by_inversion(~large, u, np.exp(n * np.log1p(-p)), n * odds, odds)
    k = only_where(large, _binomial_by_rejection, k, n, p, u, where(large, 1.0, 0.0))
    return where(yes > no, n - k, k) + 0 * p


poisson_draw = Routine("poisson_draw", _poisson, None, NONNEGATIVE, smoothness=DISCONTINUOUS, label="Poisson")
binomial_draw = Routine("binomial_draw", _binomial, None, NONNEGATIVE, smoothness=DISCONTINUOUS, label="Binomial")
