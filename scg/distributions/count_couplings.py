"""Poisson and binomial draws at the same quantile as a given draw, whose arguments are nearby.

A rejection sampler is not monotone in its noise. On common noise, a small change of its arguments now and then turns
down another proposal, and the two draws then differ by a standard deviation. Inversion keeps them as close as they can
be, but would need distribution functions. Their *changes* are cheap, though. So the first draw k gets a uniform
*position* within its own probability, (u − P(count < k)) / P(k), which is followed as the arguments change.

Each routine takes the arguments of its sampler, then those of the first draw but for the noise, and then that draw.
Where the arguments are far apart or the variance is small, it is the sampler itself.
"""

from collections.abc import Callable, Sequence

import numpy as np

from scg.distributions.count_samplers import binomial_draw, poisson_draw
from scg.ir.expr import Array
from scg.ir.interval import NONNEGATIVE
from scg.ir.ops.elementwise import where
from scg.ir.ops.noise import further_uniform
from scg.ir.ops.routines import Routine, only_where, repeat
from scg.ir.smoothness import DISCONTINUOUS

LEAST_VARIANCE = 3.0  # Below it, the samplers invert.
_MOST_STEPS = 1024  # trials or events between two draws, as they go one by one
_UNUSED = 2.0**40  # the number of a further uniform that no rejection sampler reaches
# Over one standard deviation, this Gauss-Legendre rule misplaces less than 1e-10 of the probability.
_NODES, _WEIGHTS = (x.tolist() for x in np.polynomial.legendre.leggauss(6))


def _is_near(variance: Array, moved: Array) -> Array:
    """Return whether the mean has moved little enough. This must not depend on the first draw."""
    return (variance >= LEAST_VARIANCE) & (moved * moved <= np.minimum(variance, _MOST_STEPS**2))


def _position(u: Array) -> Array:
    return further_uniform(u, 0 * u + _UNUSED)


def _shifted(position: Array, k: Array, start: Array, shift: Array, log_rest: Callable[[Array], Array]) -> Array:
    """Return the position once a rate or a probability x has shifted. P(k) is x^k · exp(log_rest(the shift so far)).

    For both families, the derivative of P(count < k) in x is −P(k) · k / x.
    """

    def ratio(d: Array) -> Array:
        return np.exp(k * np.log1p(d / start) + log_rest(d))

    points = (shift * (0.5 + 0.5 * x) for x in _NODES)
    passed = sum(weight * ratio(d) / (start + d) for weight, d in zip(_WEIGHTS, points))
    return (position + 0.5 * shift * k * passed) / ratio(shift)


def _has_to_move(k: Array, position: Array, first: Array, second: Array) -> Array:
    """An end of the support stops it, and so does a probability that is lost in rounding."""
    return ((position < 0) & (k > 0)) | ((position >= 1) & (position < 1e20) & (first - k * second > 0.5 * second))


def _search_step(k: Array, position: Array, first: Array, second: Array) -> Sequence[Array]:
    """Move one count towards the position, where P(k + 1) / P(k) = (first − k · second) / (k + 1)."""
    is_up = position > 0
    lower = where(is_up, k, k - 1)
    ratio = (first - lower * second) / (lower + 1)
    k, position = where(is_up, k + 1, lower), where(is_up, (position - 1) / ratio, 1 + position * ratio)
    return _has_to_move(k, position, first, second), k, position, first, second


def _count_at(*state: Array) -> Array:
    """Return the count whose probability holds the position."""
    return repeat(_search_step, _has_to_move(*state), *state)


def _at_new_rate(k: Array, u: Array, old_rate: Array, rate: Array) -> Array:
    return _count_at(k, _shifted(_position(u), k, old_rate, rate - old_rate, np.negative), rate, 0 * rate)


def _poisson_beside(rate: Array, u: Array, old_rate: Array, k: Array) -> Array:
    is_near = _is_near(old_rate, rate - old_rate)
    k = only_where(is_near & (rate != old_rate), _at_new_rate, k, k, u, old_rate, rate)
    return only_where(~is_near, poisson_draw.body, k, rate, u)


def _trial_step(offset: Array, first_k: Array, n: Array, wanted: Array, p: Array, q: Array) -> Sequence[Array]:
    """Add or remove one trial. The offset is the count's change so far, plus its position."""
    change = np.floor(offset)
    k, position, is_added = first_k + change, offset - change, wanted > n
    succeeds = position >= q
    added = where(succeeds, (position - q) * (k + 1) / p, k + position * (n + 1 - k) / q) / (n + 1)
    was_success = position * n < k
    removed = where(was_success, q + p * position * n / k, q * (position * n - k) / (n - k))
    change = change + where(is_added, where(succeeds, 1.0, 0.0), where(was_success, -1.0, 0.0))
    offset = change + np.clip(where(is_added, added, removed), 0, 1 - 2.0**-40)  # so that floor finds the change
    n = n + where(is_added, 1.0, -1.0)
    return np.abs(wanted - n) > 0.5, offset, first_k, n, wanted, p, q


def _at_new_odds(k: Array, position: Array, n: Array, p: Array, q: Array, shift: Array) -> Array:
    odds = (p + shift) / (q - shift)
    return _count_at(k, _shifted(position, k, p, shift, lambda d: (n - k) * np.log1p(-d / q)), n * odds, odds)


def _binomial_beside(
    n: Array, yes: Array, no: Array, u: Array, old_n: Array, old_yes: Array, old_no: Array, k: Array
) -> Array:
    p, q = old_yes / (old_yes + old_no), old_no / (old_yes + old_no)
    shift = where((yes == old_yes) & (no == old_no), 0.0, (yes * q - no * p) / (yes + no))
    is_near = _is_near(n * p * q, n * shift) & (np.abs(n - old_n) <= _MOST_STEPS)
    offset = repeat(_trial_step, is_near & (n != old_n), _position(u), k, old_n, n, p, q)
    k = k + np.floor(offset)
    k = only_where(is_near & (shift != 0), _at_new_odds, k, k, offset - np.floor(offset), n, p, q, shift)
    return only_where(~is_near, binomial_draw.body, k, n, yes, no, u)


poisson_beside = Routine("poisson_beside", _poisson_beside, None, NONNEGATIVE, smoothness=DISCONTINUOUS)
binomial_beside = Routine("binomial_beside", _binomial_beside, None, NONNEGATIVE, smoothness=DISCONTINUOUS)
COUPLINGS = {poisson_draw: poisson_beside, binomial_draw: binomial_beside}
