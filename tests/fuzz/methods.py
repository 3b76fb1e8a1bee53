"""The rows that the variance reductions look for, and the names of those that a surrogate uses."""

import numpy as np
from scipy import stats

import scg
from scg.compiler.analysis.terms import unstacked
from scg.compiler.estimation.control_variates import CONTROLS
from tests.fuzz.operations import fill, weights
from tests.fuzz.rows import Row, kink, merged, rows


def looked_up(x, size, axis):
    """The first two indices are the same."""
    return np.take(x, np.array([1, 1, 0])[:size] % x.shape[axis], axis)


def halves(w, x, y):
    """The first column and the others, each with a shift and a scale of its own."""
    x, y = fill(w, x), np.tanh(fill(w, y))
    return np.concatenate([x[..., :1] * y[..., :1] + 0.3, y[..., 1:] - x[..., 1:]], -1)


def density(ours, theirs, row=Row):
    """A prior's log-density at x, around y. Sums may broadcast it, which needs a factor other than 1."""
    return row(lambda w, x, y: 0.6 * ours(y, 1.3).log_prob(x), meant=lambda w, x, y: 0.6 * theirs.logpdf(x, y, 1.3))


# Each takes x and y, and is affine in x.
PROJECTIONS = {
    "regression": lambda w, x, y: weights(w.shape[0], x.shape[-1]) @ np.swapaxes(x[..., :1, :], -1, -2),
    "regression_by_sum": lambda w, x, y: (np.cos(y + weights(*w.shape)) * x).sum(-1, keepdims=True),
    "layer": lambda w, x, y: np.cos(y.mean(-1, keepdims=True) + weights(w.shape[0], x.shape[-2])) @ x,
    "rows_of_a_table": lambda w, x, y: looked_up(x, w.shape[0], -2),
    "columns_of_a_table": lambda w, x, y: looked_up(x, w.shape[1], -1),
    "table_by_row": lambda w, x, y: np.swapaxes(looked_up(x[..., :1, :], w.shape[0], -1), -1, -2),
}
AFFINE = {
    "times": lambda w, x, y: x * y,
    "taken_from": lambda w, x, y: y - x,
    "masked": lambda w, x, y: w.mask * x + y,
    "either": lambda w, x, y: np.where(weights(*w.shape) > 0, x, 1.4 * y),
    "observed": lambda w, x, y: np.where(weights(*w.shape) > 0, x * np.where(weights(*w.shape) > 0, 1.2, np.nan), 0.3),
    "halves": halves,
}
POLYNOMIALS = {
    "squared": lambda w, x, y: 0.5 * x**2,
    "squared_error": lambda w, x, y: 0.5 * np.square(x - y),
    "parabola": lambda w, x, y: 0.5 * x * (1.3 - weights(*w.shape) * x),
    "bilinear": lambda w, x, y: x * y,
}
DENSITIES = {
    "normal_prior": density(scg.Normal, stats.norm),
    "prior_of_a_scale": Row(
        lambda w, x, y: 0.6 * scg.Normal(0.2, np.exp(0.2 * x)).log_prob(np.tanh(y)),
        meant=lambda w, x, y: 0.6 * stats.norm.logpdf(np.tanh(y), 0.2, np.exp(0.2 * x)),
    ),
    "laplace_prior": density(scg.Laplace, stats.laplace, kink),
    "logistic_prior": density(scg.Logistic, stats.logistic),
}
OTHERS = {
    "seems_cold": lambda w, x: np.tanh(20 * (0.06 * x + 0.01)),  # The compiler suspects it, but the truth is smooth.
    "logsumexp_of_columns": lambda w, x: w.logsumexp(x, -2, keepdims=True),
}
ROWS = merged(*map(rows, (PROJECTIONS, AFFINE, POLYNOMIALS, DENSITIES, OTHERS)))
KL = Row(lambda w, x: 0.6 * scg.kl(scg.Normal(x, 1.0), scg.Normal(0.2, 1.0)), meant=lambda w, x: 0.3 * (x - 0.2) ** 2)


def methods_of(s, order):
    """Return the variance reductions of the surrogate's latest call with no seed."""
    tuned = s.schedule.latest
    programs = tuned.programs if order == 1 else s._programs_of(order)
    loss, plan, request = programs.loss, programs.plan, programs.request
    sizes = tuned.coefficients[CONTROLS] if loss.controls else ()
    found = {
        "closed forms": any(unstacked(x.sampled.expr) is not x.node.log_prob for x in plan.closed_forms),
        "entropies": any(unstacked(x.sampled.expr) is x.node.log_prob for x in plan.closed_forms),
        "local draws": plan.drawn_locally,
        "local draws of several nodes": len(plan.drawn_locally) > 1,
        "critics": request.critics and loss.critics,
        "critics with masked scores": request.critics and any(x.is_masked for x in loss.contributions.values()),
        "steep draws scored": any(plan.node(name).distribution.pathwise for name in request.scored),
        "steep draws scored after a shift or scale": any(plan.node(name).is_image for name in request.scored),
        f'{request.sampling} by sampling="auto"': s.sampling == "auto",
    }
    return {name for name, is_used in found.items() if is_used} | {x.method for x in loss.controls if sizes[x.slot]}
