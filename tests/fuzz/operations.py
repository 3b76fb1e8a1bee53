"""The operations of random graphs. Add a row for each new one.

Every value is a matrix that broadcasts to the graph's one shape. Axes count from the end, so that each row
runs unchanged on nodes and, with a leading axis of outcomes, in plain NumPy. Its first argument, `w`, is the
world that runs it, and supplies what differs: `graphs.Declaring` for nodes, and `truth.Outcomes` for NumPy.
"""

import numpy as np

from tests.fuzz.rows import Hazard, jump, kink, merged, rows, unproven


def weights(height, width):
    return np.cos(1.7 * np.arange(height * width) + 0.4).reshape(height, width)


def fill(w, x):
    return np.broadcast_to(x, x.shape[:-2] + w.shape)


def transposed(w, x):
    return np.swapaxes(fill(w, x), -1, -2).reshape(x.shape[:-2] + w.shape)


def shifted(w, x):
    return np.concatenate([x[..., 1:, :], 0.5 * x[..., :1, :]], -2)


def huber(w, x):
    return np.where(np.abs(x) <= 0.6, 0.5 * x**2, 0.6 * (np.abs(x) - 0.3))


def best_of_row(w, x):
    x = fill(w, x) + weights(*w.shape)
    return np.take_along_axis(np.sin(x), np.argmax(x, -1)[..., None], -1)


def moving_sum(w, x):
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(1, 0)], "edge")
    return np.lib.stride_tricks.sliding_window_view(padded, 2, -1) @ np.array([0.4, 0.9])


def ridge(w, x):
    x = np.tanh(fill(w, x) + weights(*w.shape))
    return x @ x.mT + 0.5 * np.eye(w.shape[0])


def pair(*entries):
    """A 2 × 2 matrix for each element."""
    stacked = np.stack(np.broadcast_arrays(*entries), -1)
    return stacked.reshape(*stacked.shape[:-1], 2, 2)


SMOOTH = {
    "tanh": lambda w, x: np.tanh(x),
    "sin": lambda w, x: np.sin(2 * x + 0.3),
    "square": lambda w, x: np.tanh(x + 0.2) ** 2 * 3,
    "exp": lambda w, x: np.exp(np.cos(x)),
    "softplus": lambda w, x: w.softplus(x),
    "negate": lambda w, x: 0.7 - x,
    "scale": lambda w, x: x * weights(*w.shape) / 0.8,
    "bump": lambda w, x: 2 / (1 + x * x),
    "name": lambda w, x: w.name(x),
    "sinc": lambda w, x: np.sinc(x + 0.1),
}
KINKED = {
    "abs": lambda w, x: np.abs(x - 0.21),
    "clip": lambda w, x: np.clip(x, -0.43, 0.81),
    "relu": lambda w, x: np.where(x > 0.13, x - 0.13, 0.0),
    "relu_by_product": lambda w, x: (x > 0.17) * (x - 0.17),
    "huber": huber,
    "unused_nan": lambda w, x: np.where(x > 0.11, (x - 0.11) ** 1.5, 0.0),
    "interp": lambda w, x: np.interp(x, [-0.93, 0.07, 0.61], [0.4, -0.8, 1.1]),
    "missing": unproven(lambda w, x: np.nansum(x[..., None] + np.array([0.3, np.nan]), -1)),
    "mask": lambda w, x: np.where(weights(*w.shape) > 0, x, 0.0),
}
JUMPS = {
    "step": lambda w, x: (x > 0.23) * 1.0,
    "floor": lambda w, x: np.floor(x + 0.37),
    "mod": lambda w, x: (x + 0.29) % 1.3,
    "sign_by_division": lambda w, x: (x - 0.19) / np.abs(x - 0.19),
    "broken_relu": lambda w, x: np.where(x > 0.31, x, 0.0),
    "broken_huber": lambda w, x: np.where(np.abs(x) <= 0.6, x, 0.6),
    "look_up": lambda w, x: w.take(np.array([0.5, -1.0, 2.0]), (np.clip(x + 0.77, 0, 2.5)).astype(int)),
    "best_of_row": best_of_row,
    "argsort": lambda w, x: np.argsort(fill(w, x) + weights(*w.shape), -1) * 0.7,
    "searchsorted": lambda w, x: np.searchsorted([-0.41, 0.33], x) * 0.6,
    "interp_with_a_step": lambda w, x: np.interp(x, [-0.9, 0.27, 0.27, 0.8], [0.1, 0.5, -0.6, 0.2]),
    "interp_with_an_end": lambda w, x: np.interp(x, [0.09, 0.8], [0.1, 0.5], left=-0.7),
    "nansum_of_a_root": lambda w, x: np.nansum(1 + (x[..., None] - 0.15) ** 1.5, -1),
    "sign_of_det": lambda w, x: np.linalg.slogdet(pair(x, 0.35, 0.7, 1.0))[0],
    "black_box": lambda w, x: w.blackbox(lambda v: np.round(2 * v + 0.13) / 2, x),
}
MIXING = {
    "sum_rows": lambda w, x: x.sum(-1)[..., None],
    "sum_columns": lambda w, x: x.sum(-2, keepdims=True),
    "mean": lambda w, x: x.mean((-2, -1))[..., None, None],
    "offset_sum": lambda w, x: x.sum((-2, -1), keepdims=True) + 0.9,
    "max": kink(lambda w, x: (x + weights(*w.shape)).max(-2, keepdims=True)),
    "prod": lambda w, x: np.tanh(x + 0.5).prod(-1, keepdims=True),
    "logsumexp": lambda w, x: w.logsumexp(x, -1, keepdims=True),
    "softmax": lambda w, x: np.exp(x) / np.exp(x).sum(-2, keepdims=True),
    "cumsum_rows": lambda w, x: np.cumsum(x, -1),
    "cumsum_columns": lambda w, x: np.cumsum(x, -2),
    "cumprod": lambda w, x: np.cumprod(np.tanh(x + 0.5), -1),
    "running_max": kink(lambda w, x: np.maximum.accumulate(x + weights(*w.shape), -2)),
    "sort": kink(lambda w, x: np.sort(x + weights(*w.shape), -1)),
    "median": kink(lambda w, x: np.median(x + weights(*w.shape), -2, keepdims=True)),
    "norm": kink(lambda w, x: np.linalg.norm(x + 0.31, axis=-1, keepdims=True)),
    "windows": moving_sum,
    "einsum": lambda w, x: np.einsum("...ij,jk,ik->...ik", fill(w, x), weights(*w.shape[1:] * 2), weights(*w.shape)),
    "solve": lambda w, x: np.linalg.solve(ridge(w, x), fill(w, x)),
    "cholesky": lambda w, x: np.linalg.cholesky(ridge(w, x)) @ weights(*w.shape),
    "logdet": lambda w, x: np.linalg.slogdet(ridge(w, x))[1][..., None, None],
    "det": lambda w, x: np.linalg.det(pair(np.tanh(x), 0.4, np.sin(x), 0.9)),
    "flip": lambda w, x: x[..., ::-1, ::-1],
    "roll": lambda w, x: np.roll(x, 1, -1),
    "shift": shifted,
    "neighbours": lambda w, x: np.concatenate([np.sin(x[..., 1:] * x[..., :-1] + x[..., 1:]), x[..., :1]], -1),
    "delayed_sum": lambda w, x: shifted(w, np.tanh(np.cumsum(x, -2))),
    "first_row": lambda w, x: x[..., 0, :][..., None, :],
    "transpose": transposed,
    "times_matrix": lambda w, x: fill(w, x) @ weights(w.shape[1], w.shape[1]),
    "matrix_times": lambda w, x: weights(w.shape[0], w.shape[0]) @ fill(w, x),
    "times_vector": lambda w, x: (fill(w, x) @ weights(1, w.shape[1])[0])[..., None],
}
BINARY = {
    "add": lambda w, x, y: x + y,
    "subtract": lambda w, x, y: x - 0.6 * y,
    "multiply": lambda w, x, y: x * np.tanh(y + 0.1),
    "product": lambda w, x, y: np.tanh(x + 0.5) * y,
    "divide": lambda w, x, y: x / (1.5 + np.sin(y)),
    "maximum": kink(lambda w, x, y: np.maximum(x, 0.7 * y + 0.1)),
    "larger": kink(lambda w, x, y: np.where(x > 0.7 * y + 0.1, x, 0.7 * y + 0.1)),
    "gate": jump(lambda w, x, y: np.where(x > 0.27, y, 0.0)),
    "gated_sum": jump(lambda w, x, y: np.where(x > 0.27, y.sum(-1, keepdims=True) + 0.9, 0.0)),
    "less": jump(lambda w, x, y: (x < 0.8 * y + 0.07) * 1.0),
    "gram": lambda w, x, y: fill(w, x) @ (np.swapaxes(np.tanh(fill(w, y)), -1, -2) @ weights(*w.shape)),
}
ROWS = merged(rows(SMOOTH), rows(MIXING), rows(BINARY), rows(KINKED, Hazard.KINK), rows(JUMPS, Hazard.JUMP))
