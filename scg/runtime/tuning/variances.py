"""Compares estimators by the variance of each sample's gradient, and fits the coefficients of control variates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Rows = Sequence[np.ndarray]  # for each parameter, the gradient's elements in each sample

_FLOOR = 1e-4  # of a parameter's plain variance, so that one exact gradient does not outweigh all the others
_WORTHWHILE = 0.7  # The pilot's own noise could explain a smaller gain.
_REWEIGHTINGS = 3


class ControlFit(NamedTuple):
    coefficients: np.ndarray
    variance: float  # as a share of that of independent samples with no control, in the geometric mean over parameters


def variance(x: np.ndarray) -> float:
    """Return the summed variance of the columns, or 0 if rounding could explain it."""
    found = float(x.var(0).sum())
    return 0.0 if found <= 1e-13 * np.square(x).mean(0).sum() else found


def fit_controls(plain: Rows, controls: Sequence[Rows], group: int) -> ControlFit:
    """Return the coefficients with the least variance, for the means of groups of so many samples in a row.

    Parameters have different units, and optimisers scale each by itself. So each counts by its relative change.
    """

    def averaged(x: np.ndarray) -> np.ndarray:
        x = _group_sums(x, group)
        return ((x - x.mean(0)) / np.sqrt(max(len(x) - 1, 1) * group)).ravel()

    noisy = [k for k, x in enumerate(plain) if variance(x)]
    before = np.array([variance(plain[k]) for k in noisy])
    columns = (np.array([averaged(rows[k]) for rows in (plain, *controls)]) for k in noisy)
    grams = np.array([x @ x.T for x in columns]).reshape(len(noisy), 1 + len(controls), 1 + len(controls))

    def shares(coefficients: np.ndarray) -> np.ndarray:
        weights = np.append(1.0, coefficients)
        return np.maximum(grams @ weights @ weights / before, 0) + _FLOOR

    none = best = np.zeros(len(controls))
    if not noisy or not np.isfinite(grams).all():
        return ControlFit(none, 1.0)
    for _ in range(_REWEIGHTINGS * bool(controls)):
        gram = np.tensordot(1 / (shares(best) * before), grams, 1)
        best = -np.linalg.lstsq(gram[1:, 1:], gram[1:, 0], rcond=1e-9)[0]
    fits = [ControlFit(x, float(np.exp(np.log(shares(x)).mean()))) for x in (none, best)]
    return fits[is_worthwhile(fits[1].variance, fits[0].variance)]


def _group_sums(rows: np.ndarray, group: int) -> np.ndarray:
    return rows.reshape(len(rows) // group, group, rows.shape[1]).sum(1)


def cancels_by_chance(rows: np.ndarray, group: int) -> bool:
    """Whether a gradient takes a few values, and yet all groups of samples have the same sum.

    A step at the very centre of a draw does that to antithetic pairs. Next to it, their variance rests on rare events.
    """
    return not variance(_group_sums(rows, group)) and 1 < len(np.unique(rows, axis=0)) < len(rows) // 4


def is_worthwhile(new: float, old: float) -> bool:
    return new < _WORTHWHILE * old
