"""Poisson and binomial draws that stay close to a given draw at nearby arguments.

A rejection sampler is not monotone in its noise. On common noise, a small change of its arguments now and then turns
down another proposal, and the two draws then differ by a standard deviation. Here the second draw keeps the events of
the first, and only adds or removes a few (superposition and thinning). It has exactly its own distribution.

Each function takes the arguments of its sampler, then those of the first draw but for the noise, and then that draw.
"""

from collections.abc import Sequence

import numpy as np

from scg.distributions.count_samplers import REJECTION_FROM, binomial_draw, poisson_draw
from scg.ir.expr import Array
from scg.ir.interval import NONNEGATIVE
from scg.ir.ops.elementwise import where
from scg.ir.ops.noise import further_uniform
from scg.ir.ops.routines import Routine, repeat
from scg.ir.smoothness import DISCONTINUOUS

_MOST_REMOVED = 256  # trials, as they go one by one
_UNUSED = 2.0**40  # the number of a further uniform that no rejection sampler reaches


def _is_near(mean: Array, moved: Array) -> Array:
    """Return whether to keep the first draw's events. Else common noise is closer, and inversion always is."""
    return (mean >= REJECTION_FROM) & (moved * moved < mean)


def _poisson_beside(rate: Array, u: Array, old_rate: Array, k: Array) -> Array:
    is_near, v = _is_near(old_rate, rate - old_rate), further_uniform(u, 0 * u + _UNUSED)
    kept_rate = where(is_near, np.minimum(rate, old_rate), 0.0)
    k = where(is_near, k, 0.0)
    kept = k - binomial_draw.body(k, old_rate - kept_rate, kept_rate, v)
    return kept + poisson_draw.body(rate - kept_rate, where(is_near, v, u))


def _remove_trial(k: Array, n: Array, wanted: Array, u: Array) -> Sequence[Array]:
    """Remove one of n trials at random, of which k are successes."""
    is_success = further_uniform(u, n - wanted + (_UNUSED + 1)) * n < k
    return n - 1 > wanted, where(is_success, k - 1, k), n - 1, wanted, u


def _binomial_beside(
    n: Array, yes: Array, no: Array, u: Array, old_n: Array, old_yes: Array, old_no: Array, k: Array
) -> Array:
    old_total, rise = old_yes + old_no, yes * old_no - old_yes * no
    rarer = np.minimum(old_yes, old_no) / old_total
    moved = np.abs(n - old_n) * rarer + n * np.abs(rise) / (old_total * (yes + no))
    is_near = _is_near(old_n * rarer, moved) & (old_n - n <= _MOST_REMOVED)
    shared = where(is_near, np.minimum(n, old_n), 0.0)
    k = repeat(_remove_trial, is_near & (old_n > n), where(is_near, k, 0.0), old_n, n, u)
    # Some of the shared failures become successes, or the other way round.
    turning, staying = where(rise > 0, shared - k, k), where(rise > 0, no, yes) * old_total
    turned = binomial_draw.body(turning, np.abs(rise), staying, further_uniform(u, 0 * u + _UNUSED))
    added = binomial_draw.body(n - shared, yes, no, where(is_near, further_uniform(u, 0 * u + (_UNUSED + 1)), u))
    return k + where(rise > 0, turned, -turned) + added


poisson_beside = Routine("poisson_beside", _poisson_beside, None, NONNEGATIVE, smoothness=DISCONTINUOUS)
binomial_beside = Routine("binomial_beside", _binomial_beside, None, NONNEGATIVE, smoothness=DISCONTINUOUS)
COUPLINGS = {poisson_draw: poisson_beside, binomial_draw: binomial_beside}
