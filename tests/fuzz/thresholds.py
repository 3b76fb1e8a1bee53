"""Jumps as models have them, which a parameter can move from either side.

The rows are like those in `operations`, with two operands. Mostly `x` is a fresh draw and `y` a parameter.
"""

import numpy as np

from tests.fuzz.families import WORTH, spread
from tests.fuzz.operations import fill, weights
from tests.fuzz.rows import Hazard, merged, rows


def options(*entries):
    return np.stack(np.broadcast_arrays(*entries), -1)


def path(w, x, y):
    """A random walk down each column, with a drift."""
    return np.cumsum(fill(w, 0.6 * x + 0.3 * y), -2)


def two_costs(w, x, y):
    w.cost(np.where(x > y + 0.11, 0.8, 0.1 * np.sin(x)))
    return (y - x < -0.11) * np.cos(y)


PLAIN = {
    "above": lambda w, x, y: (x > y + 0.11) * 1.0,
    "scaled_above": lambda w, x, y: (x * spread(y) > 0.43) * np.cos(x),
    "digital": lambda w, x, y: np.where(spread(y) * np.exp(0.3 * spread(-y) * np.minimum(x, 9)) > 1.1, 1.0, 0.0),
    "reorder": lambda w, x, y: np.where(x < y + 0.21, 1.3 + y - x, 0.0),
    "between": lambda w, x, y: ((x > y - 0.71) & (x < 0.5 * y + 0.83)) * 1.0,
    "near": lambda w, x, y: (np.abs(x - y) < 0.67) * 1.0,
    "outside": lambda w, x, y: ((x - 0.2) ** 2 > 0.5 * spread(y)) * 1.0,
    "wavy": lambda w, x, y: (x + 0.8 * np.sin(2 * x) > y + 0.21) * 1.0,
    "sign_of_sum": lambda w, x, y: np.sign(x + y - 0.57) * 0.5,
    "heaviside": lambda w, x, y: np.heaviside(x - y - 0.09, 0.5),
    "copysign": lambda w, x, y: np.copysign(0.5 * np.cos(x), x + y - 0.49),
    "tariff": lambda w, x, y: np.select([x < y - 0.33, x < y + 0.69], [0.2 * x, 1.0 + 0 * x], -0.4),
    "remainder": lambda w, x, y: np.fmod(x + y + 0.03, 1.3),
    "floor_of_sum": lambda w, x, y: 0.6 * np.floor(x + y + 0.37),
    "batches": lambda w, x, y: 0.4 * np.ceil((x + 0.07) / spread(y)),
    "rounded": lambda w, x, y: np.sin(np.round(1.3 * x - y + 0.03)),
    "bins": lambda w, x, y: 0.6 * np.searchsorted([-0.41, 0.33, 0.94], x - y),
    "choice": lambda w, x, y: w.take(WORTH, np.argmax(options(x, y + 0.19, 0.1 - 0.5 * x), -1)),
    "winner": lambda w, x, y: 0.7 * np.argmax(fill(w, x) + y * weights(*w.shape), -1)[..., None],
    "any_above": lambda w, x, y: np.any(x > y + 0.51, -1, keepdims=True) * 1.0,
    "all_below": lambda w, x, y: np.all(x + y < 1.07, (-2, -1), keepdims=True) * 1.0,
    "total_above": lambda w, x, y: ((x * spread(y)).sum((-2, -1), keepdims=True) > 0.63) * 1.0,
    "knock_out": lambda w, x, y: (path(w, x, y).max(-2, keepdims=True) < 0.71) * np.cos(x),
    "record": lambda w, x, y: (np.maximum.accumulate(path(w, x, y), -2) > 0.53 - 0.4 * y) * 1.0,
    "first_passage": lambda w, x, y: 0.7 * np.argmax(path(w, x, y) > 0.33, -2)[..., None, :],
    "shifted_black_box": lambda w, x, y: w.blackbox(lambda v: np.sin(v) + (v > 0.39), spread(y) * x + y),
}
# One surface is tested twice, so its gap must count once.
SHARED = {
    "same_test_twice": lambda w, x, y: (x > y + 0.11) * (1.5 - (x > y + 0.11) * 0.6),
    "two_forms": lambda w, x, y: (x > y + 0.11) * (np.exp(0.2 * (y - x + 0.11)) < 1) * 1.0,
    "rescaled_test": lambda w, x, y: np.where(x + y > 0.59, np.where(2 * x > 1.18 - 2 * y, 1.0, -2.0), 0.3),
    "both_sides": lambda w, x, y: np.sin((x > y + 0.11) * 1.0 + 2.0 * (x <= y + 0.11)),
    "two_costs": two_costs,
    "floor_and_test": lambda w, x, y: np.cos(np.floor(x - y + 0.23)) * (x - y + 0.23 > 0),
    "argmax_and_test": lambda w, x, y: np.argmax(options(x, y + 0.19), -1) * (x < y + 0.19) * 1.0,
    "one_test_for_all": lambda w, x, y: (fill(w, x[..., :1, :1] - y[..., :1, :1]) > 0.11).prod(-1, keepdims=True) * 1.0,
    "each_and_any": lambda w, x, y: (x > y + 0.31) * 0.5 * (x - y > 0.31).any(-1, keepdims=True),
}
# What is tested takes one value with positive probability.
ATOMS = {
    "clipped_above": lambda w, x, y: (np.clip(x, -0.43, 0.91) > y + 0.05) * 1.0,
    "in_stock": lambda w, x, y: (np.maximum(x + y - 0.53, 0) > 0) * 1.0,
    "sold_out": lambda w, x, y: (np.maximum(y + 0.27 - x, 0) == 0) * 1.0,
    "at_capacity": lambda w, x, y: (np.minimum(x + y, 0.77) >= 0.77) * np.cos(x),
    "at_a_moving_floor": lambda w, x, y: (np.maximum(x, y + 0.11) <= y + 0.11) * 1.0,
    "clipped_floor": lambda w, x, y: 0.7 * np.floor(np.clip(x + y + 0.15, 0, 2)),
    "tied_at_zero": lambda w, x, y: 1.0 * np.argmax(np.maximum(options(x - y - 0.45, y - x - 0.25), 0), -1),
    "masked_noise": lambda w, x, y: (w.mask * x + y > 0.29) * 1.0,
    "wait_after_wait": lambda w, x, y: (np.maximum(x + y - 0.3, 0) + 0.6 * x[..., ::-1, ::-1] > 0.41) * 1.0,
}
# A second derivative meets these as a first one meets a jump.
KINKS = {
    "call": lambda w, x, y: np.maximum(spread(y) * x - 0.29, 0),
    "newsvendor": lambda w, x, y: np.minimum(x, y + 0.41) - 0.3 * np.abs(x - y - 0.41),
    "best_option": lambda w, x, y: options(x, y + 0.19, 0.1 - 0.5 * x).max(-1),
    "middle_option": lambda w, x, y: np.sort(options(x, y + 0.19, 0.1 - 0.5 * x), -1)[..., 1],
    "schedule": lambda w, x, y: np.interp(x - y, [-0.93, 0.07, 0.61], [0.4, -0.8, 1.1]),
    "lookback": lambda w, x, y: path(w, x, y).max(-2, keepdims=True),
}
ROWS = merged(rows(merged(PLAIN, SHARED, ATOMS), Hazard.JUMP), rows(KINKS, Hazard.KINK))
