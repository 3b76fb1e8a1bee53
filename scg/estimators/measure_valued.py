"""Measure-valued derivatives: the difference between the costs at two coupled points.

A density's derivative is a constant times the difference of two other densities (Pflug 1996; the table is in
Mohamed et al. 2019). The cost is only evaluated, so it may jump or be a black box.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from scg.distributions.base import Distribution, family
from scg.distributions.counts import Binomial, Geometric, Poisson
from scg.distributions.degenerate import structural_zeros
from scg.distributions.gamma import Gamma
from scg.distributions.location_scale import Normal
from scg.distributions.positive import Exponential, Weibull
from scg.estimators.base import Estimator
from scg.estimators.enumeration import TABULATED, local_expectation
from scg.estimators.site import SampleSite
from scg.ir.decompose.formulas import quiet
from scg.ir.expr import Array
from scg.ir.ops.elementwise import as_expr, cast
from scg.ir.ops.markers import detach


def _exponential(node: SampleSite) -> Array:
    return -np.log(node.uniform())


def _inverse(scale: Array) -> Array:
    """Return 1 / scale, and 0 for a point mass, whose two costs may still differ by rounding."""
    constant = structural_zeros(scale)
    return 1 / scale if constant is None else np.where(constant, 0.0, 1 / np.where(constant, 1.0, scale))


def _normal(node: SampleSite, d: Normal) -> Array:
    """Two Rayleigh tails for `loc`. For `scale`, a two-sided Maxwell, and the normal that it gives times a uniform."""
    rayleigh, z = np.sqrt(2 * _exponential(node)), node.normal()
    maxwell = np.where(z < 0, -1.0, 1.0) * np.sqrt(z * z + rayleigh * rayleigh)

    def difference(argument: Array, factor: Array, up: Array, down: Array) -> Array:
        if not node.moves(argument):
            return 0.0
        above, below = (node.change(d.loc + d.scale * z, importance=1.0) for z in (up, down))
        return node.term(argument, above - below, factor)

    by_loc = difference(d.loc, 1 / (math.sqrt(2 * math.pi) * d.scale), rayleigh, -rayleigh)
    return by_loc + difference(d.scale, _inverse(d.scale), maxwell, maxwell * node.uniform())


def _by(node: SampleSite, argument: Array, point: Array, factor: Array = 1.0) -> Array:
    """Return the term for an argument whose derivative is factor × (the cost at the point − the cost at the draw)."""
    return node.term(argument, node.change(point, importance=1.0), factor) if node.moves(argument) else 0.0


def _poisson(node: SampleSite, d: Poisson) -> Array:
    """One more event, which a rate of 0 makes impossible."""
    return _by_events(node, 1.0, d.rate, d.rate)


def _binomial(node: SampleSite, d: Binomial) -> Array:
    """Any one failure becomes a success, or any one success a failure."""
    k, odds = node.value, d.odds
    failures = detach(as_expr(np.maximum(d.total_count - k, 0)))
    events = np.stack([np.minimum(failures, 1), -np.minimum(k, 1)])
    weights = np.stack([failures * odds.p, k * odds.q])
    return _by_events(node, events, weights, np.stack([failures, k]) * (odds.p * odds.q))


def _geometric(node: SampleSite, d: Geometric) -> Array:
    """One more failure. P(count > k) is q^(k + 1), whose derivative in q is P(k) · (k + 1) / p."""
    trials = node.value + 1
    return _by_events(node, 1.0, d.odds.q * detach(trials / d.odds.p), trials * d.odds.q)


def _by_events(node: SampleSite, events: Array, weights: Array, importance: Array) -> Array:
    """Return the term for a count that changes by one event. A change with a weight of 0 is impossible."""
    k = node.value
    # A float may be too coarse to hold the count's neighbour. The next one that it does hold then stands in.
    points = k + cast(as_expr(events), k.dtype) * np.maximum(k * np.finfo(k.dtype).eps, 1)
    weights = cast(as_expr(weights), k.dtype) / detach(np.maximum(np.abs(points - k), 1))
    return node.expectation(weights, node.change(points, importance=importance))


def _by_rate(node: SampleSite, concentration: Array, rate: Array) -> Array:
    return _by(node, rate, node.value + _exponential(node) / rate, -concentration / rate)


def _gamma(node: SampleSite, d: Gamma) -> Array:
    """More concentration adds jumps y at the rate exp(−y) / y. They are drawn from Gamma(½), and weighted."""
    jump = 0.5 * np.square(node.normal())
    by_concentration = _by(node, d.concentration, node.value + jump / d.rate, np.sqrt(math.pi / jump))
    return by_concentration + _by_rate(node, d.concentration, d.rate)


def _weibull(node: SampleSite, d: Weibull) -> Array:
    """The concentration has no such pair. It takes its score, with the cost at `scale` as a baseline."""
    k, e, constant = d.concentration, d.to_exponential(node.value), structural_zeros(d.scale)
    e = e if constant is None else np.where(constant, 1.0, e)  # Any value serves there, as no point differs.
    score = (1 + np.log(e) * (1 - e)) / k
    by_scale = _by(node, d.scale, d.of_exponential(e + _exponential(node)), k * _inverse(d.scale))
    return by_scale + _by(node, k, d.scale, -score)


_LOSSES: dict[type, Callable[[SampleSite, Any], Array]] = {
    Normal: _normal,
    Poisson: _poisson,
    Binomial: _binomial,
    Geometric: _geometric,
    Exponential: lambda node, d: _by_rate(node, 1.0, d.rate),
    Gamma: _gamma,
    Weibull: _weibull,
    **dict.fromkeys(TABULATED, lambda node, _: local_expectation(node)),
}


class MeasureValued(Estimator):
    """Measure-valued derivatives, for the families with a known decomposition. It is `estimator="measure_valued"`."""

    name, families = "measure_valued", tuple(_LOSSES)
    uses_baseline = False

    def sees_impossible_outcomes(self, distribution: Distribution) -> bool:
        return distribution.discrete

    @quiet
    def loss(self, node: SampleSite) -> Array:
        return _LOSSES[family(node.distribution)](node, node.distribution)
