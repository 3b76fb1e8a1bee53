"""Fits a critic's coefficients to a pilot's samples, by least squares from the last step to the first."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scg.compiler.estimation.critics import Critic, basis, confined

_HELD_OUT = 4  # One sample in so many is kept from the fit, to judge it.
_BLOCKS = (12, 2)  # of steps that share their coefficients. These are tried beside a fit for each step.
_RIDGE = 1e-7
_ROUNDING = 1000  # units in the last place. A feature that varies by less is constant, and would get a huge weight.


class CriticFit(NamedTuple):
    coefficients: np.ndarray
    variance_before: float  # of Q̂, summed over the steps, on the samples that were held out
    variance_after: float


def fit_critic(critic: Critic, rows: Sequence[np.ndarray]) -> CriticFit:
    """Return the best coefficients for these `critic_rows`. They are zeros if none would lower the variance.

    Richer models need more samples. So several are fitted, and the samples that were held out choose one.
    """
    cost, active, *features = (_by_step(critic, x) for x in rows)
    zeros = np.zeros(critic.coefficients.shape)
    if not all(np.isfinite(x).all() for x in (cost, *features[len(critic.states) :])):
        return CriticFit(zeros, 1.0, 1.0)
    ranges = [_ranges(x, active, critic.steps_per_row) for x in features[: len(critic.states)]]
    states = [
        confined(x, *(np.repeat(end, critic.steps_per_row)[: len(x), None, None] for end in ends))
        for x, ends in zip(features, ranges)
    ]
    values, slopes = basis(states, len(critic.deviations))
    columns = [*values, *(slope * x for x in features[len(states) :] for slope in slopes)]
    cut = cost.shape[2] - cost.shape[2] // _HELD_OUT
    fitted, held_out = (_Data(cost, active, columns, len(values), part) for part in (slice(cut), slice(cut, None)))
    lengths = sorted({critic.steps_per_row * math.ceil(len(zeros) / blocks) for blocks in (len(zeros), *_BLOCKS)})
    is_constant_slope = np.arange(len(columns) - len(values)) % len(slopes) == 0
    simple = np.concatenate([np.arange(len(values)) < len(states), is_constant_slope])
    models = [simple, np.ones_like(simple)][: 1 + (not simple.all())]
    fits = [np.zeros((len(cost), len(columns))), *(fitted.solved(n, kept) for n in lengths for kept in models)]
    variances = [held_out.residual_variance(x) for x in fits]
    best = int(np.argmin(np.nan_to_num(variances, nan=np.inf)))
    table = np.column_stack([*(end for ends in ranges for end in ends), fits[best][:: critic.steps_per_row]])
    return CriticFit(table if best else zeros, variances[0], variances[best])


def _by_step(critic: Critic, rows: np.ndarray) -> np.ndarray:
    """Return the rows as (steps, cells, samples). The steps of outer loops count as cells."""
    rows = np.moveaxis(rows, (len(critic.scope), 0), (0, -1)) if critic.scope else np.moveaxis(rows, 0, -1)[None]
    return np.ascontiguousarray(rows[: critic.steps].reshape(critic.steps, -1, rows.shape[-1]))


def _ranges(state: np.ndarray, active: np.ndarray, length: int) -> list[np.ndarray]:
    """Return a state's least and greatest finite values, and its mean, in each block of so many steps."""
    seen, starts = (active > 0) & np.isfinite(state), np.arange(0, len(state), length)
    counts = np.add.reduceat(seen.sum((1, 2)), starts)
    low = np.minimum.reduceat(state.min((1, 2), where=seen, initial=np.inf), starts)
    high = np.maximum.reduceat(state.max((1, 2), where=seen, initial=-np.inf), starts)
    centre = np.add.reduceat(state.sum((1, 2), where=seen), starts) / np.maximum(counts, 1)
    varies = (counts > 0) & _exceeds_rounding(high - low, np.abs(high))
    return [np.where(varies, x, 0.0) for x in (low, high, centre)]


def _exceeds_rounding(variation: np.ndarray, size: np.ndarray) -> np.ndarray:
    return variation > _ROUNDING * np.spacing(size)


class _Data:
    """Q̂ and the features of some samples, as (steps, rows). The first so many `columns` are functions of the state.

    The baseline will take out the mean of each cell at each step. So that is taken out here too.
    """

    def __init__(
        self, cost: np.ndarray, active: np.ndarray, columns: Sequence[np.ndarray], values: int, part: slice
    ) -> None:
        self.cost, self.active, self.values = cost[..., part], active[..., part], values
        self._counts = np.maximum(self.active.sum(-1, keepdims=True), 1)
        self.features = np.empty((len(cost), len(columns), self.cost[0].size))
        for k, x in enumerate(columns):
            x = x[..., part]
            if k < values:
                x, size = self._centred(x), np.abs(x).max((1, 2), keepdims=True)
                x *= _exceeds_rounding(np.abs(x).max((1, 2), keepdims=True), size)
            self.features[:, k] = x.reshape(len(x), -1)

    def _centred(self, x: np.ndarray, steps: slice = slice(None)) -> np.ndarray:
        active = self.active[steps]
        return (x - (x * active).sum(-1, keepdims=True) / self._counts[steps]) * active

    @functools.cached_property
    def _grams(self) -> np.ndarray:
        return self.features @ self.features.mT

    def solved(self, length: int, kept: np.ndarray) -> np.ndarray:
        """Return the coefficients of the `kept` features at each step, where blocks of so many steps share them."""
        features, values = self.features, self.values
        starts = np.arange(0, len(features), length)
        grams = np.add.reduceat(self._grams, starts)
        scales = np.sqrt(np.maximum(np.diagonal(grams, 0, 1, 2), 1e-300))[..., None]
        scales = np.where((scales > 1e-140) & kept[:, None], scales, np.inf)  # which leaves a feature out
        inverses = np.linalg.inv(grams / scales / scales.mT + _RIDGE * np.eye(grams.shape[-1])) / scales / scales.mT
        found, later = np.zeros(features.shape[:2]), np.zeros(self.cost.shape[1:])
        for start, gram, inverse in zip(starts[::-1], grams[::-1], inverses[::-1]):
            block = slice(start, start + length)
            x, y = features[block], self._centred(self.cost[block] - later, block).reshape(-1, features.shape[2], 1)
            moments = (x @ y).sum(0)[:, 0]
            weights = inverse @ moments
            # Shrink slopes that noise alone could explain (James and Stein). They would add noise to all earlier steps.
            slopes, noise = weights[values:], (np.vdot(y, y) - weights @ moments) / max(self.active[block].sum(), 1)
            explained = slopes @ gram[values:, values:] @ slopes
            slopes *= max(1 - kept[values:].sum() * noise / explained, 0) if explained > 0 else 0
            found[block] = weights
            later = later + (slopes @ x[:, values:]).sum(0).reshape(later.shape)
        return found

    def residual_variance(self, coefficients: np.ndarray) -> float:
        weights, values = coefficients[:, None], self.values
        value, explained = (
            weights[..., part] @ self.features[:, part] for part in (slice(values), slice(values, None))
        )
        prediction = value + explained[::-1].cumsum(0)[::-1]
        return float(np.square(self._centred(self.cost - prediction.reshape(self.cost.shape))).sum())
