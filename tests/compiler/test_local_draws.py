"""Local reparameterisation: each row of a cost draws its own projection of a normal node."""

import numpy as np
import pytest

import scg
from tests.support import assert_mean, assert_unbiased, compiled, gradients, slope

X = 0.6 + 0.5 * np.cos(1.7 * np.arange(36.0)).reshape(12, 3)
GROUPS, SEEN = np.arange(12) % 3, np.arange(12) % 4 > 0
LOOK_UP, COVARIANCE = np.eye(3)[GROUPS], 0.5 + np.eye(3)
LOCAL = "each row of a cost draws its own projection of it"


def weights(g, t, shape=3, name="w", **options):
    return g.stochastic(name, scg.Normal(t, 2 * t), shape, **options)


def cosines(x):
    """The mean of Σ cos(x @ w), for the `weights` w."""
    return lambda t: np.sum(np.cos(t * x.sum(1)) * np.exp(-2 * t**2 * (x**2).sum(1)))


def regression(g, t, **options):
    g.cost("c", np.cos(X @ weights(g, t, **options)))


def look_up(g, t, **options):
    g.cost("c", np.cos(weights(g, t, **options)[GROUPS]))


def with_intercepts(g, t, **options):
    g.cost("c", np.cos(X @ weights(g, t, **options) + weights(g, t, name="b", **options)[GROUPS]))


def missing_rows(g, t, **options):
    g.cost("c", np.cos(np.where(SEEN, np.where(SEEN[:, None], X, np.nan) @ weights(g, t, **options), 0.0)))


def correlated(g, t, **options):
    w = g.stochastic("w", scg.MultivariateNormal(t, scale_tril=t * np.linalg.cholesky(COVARIANCE)), **options)
    g.cost("c", np.cos(X @ w))


def two_layers(g, t, **options):
    hidden = np.exp(0.3 * X @ weights(g, t, (3, 2), **options))
    g.cost("c", (hidden @ weights(g, t, 2, "v", **options)) ** 3)


def mean_of_two_layers(t):
    """Given the hidden units h, the output is normal. Each unit is log-normal."""
    h1, h2, h3 = (np.exp(0.3 * k * t * X.sum(1) + 0.18 * (k * t) ** 2 * (X**2).sum(1)) for k in (1, 2, 3))
    return np.sum(t**3 * (2 * h3 + 6 * h2 * h1) + 12 * t**3 * (2 * h3 + 2 * h2 * h1))


@pytest.mark.parametrize(
    ("build", "mean"),
    [
        (regression, cosines(X)),
        (look_up, cosines(LOOK_UP)),
        (with_intercepts, cosines(np.hstack([X, LOOK_UP]))),
        (missing_rows, cosines(X[SEEN])),
        (correlated, lambda t: np.sum(np.cos(t * X.sum(1)) * np.exp(-(t**2) * np.diag(X @ COVARIANCE @ X.T) / 2))),
        (two_layers, mean_of_two_layers),
    ],
)
def test_rows_draw_for_themselves_with_less_variance(build, mean):
    settings = {"samples": 256, "repeats": 50, "sampling": "iid", "backend": "autograd"}
    local = assert_unbiased(build, mean, **settings)
    shared = gradients(compiled(lambda g, t: build(g, t, estimator="pathwise"), samples=256, backend="autograd"), 50)
    assert local < 0.5 * 256 * shared.var()
    assert str(compiled(build, sampling="iid")).count(LOCAL) == 1 + (build in (with_intercepts, two_layers))


def used_twice(g, t):
    w = weights(g, t)
    g.cost("c", np.cos(X @ w - w[GROUPS]))


def neighbours(g, t):
    rows = X @ weights(g, t)
    g.cost("c", np.cos(rows[1:] + rows[:-1]))


def through_a_child(g, t):
    w = weights(g, t)
    g.cost("c", np.cos(X @ w + g.stochastic("child", scg.Normal(w[GROUPS], 0.0), estimator="pathwise")))


@pytest.mark.parametrize(
    ("build", "matrix"),
    [
        (used_twice, X - LOOK_UP),
        (neighbours, X[1:] + X[:-1]),
        (through_a_child, X + LOOK_UP),
        (lambda g, t: g.cost("c", np.cos((X @ weights(g, t)).mean())), X.mean(0, keepdims=True)),
        (lambda g, t: g.cost("c", np.cos(np.cumsum(0.1 * weights(g, t)[GROUPS]))), 0.1 * LOOK_UP.cumsum(0)),
        (lambda g, t: regression(g, t, estimator="pathwise"), X),
    ],
)
def test_rows_that_meet_in_one_element_share_their_draw(build, matrix):
    s = compiled(build, samples=1024, sampling="iid", backend="autograd")
    assert LOCAL not in str(s)
    assert_mean(gradients(s, 30), slope(cosines(matrix), 0.3))


def test_a_seeded_gradient_is_the_slope_of_the_seeded_value():
    s = compiled(two_layers)
    assert s.grad(seed=1)["t"] == pytest.approx(slope(lambda t: s.value({"t": t}, seed=1), 0.3))


def test_a_scale_of_zero_has_its_derivative():
    s = compiled(lambda g, t: g.cost("c", np.sin(X @ weights(g, t))), at=0.0, backend="autograd")
    assert LOCAL in str(s) and s.grad()["t"] == pytest.approx(X.sum())


@pytest.mark.parametrize("in_scale", [True, False])
def test_the_infinite_slope_of_a_root_is_not_hidden(in_scale):
    def build(g, t):
        w = g.stochastic("w", scg.Normal(0.0, np.sqrt(t) if in_scale else 1.0), 3)
        g.cost("c", np.cos(1 + (X if in_scale else np.sqrt(t) * X) @ w))

    with pytest.raises(scg.NumericalError, match="derivative of `sqrt`"):
        compiled(build, at=0.0, backend="autograd").grad()


def test_sobol_points_keep_the_shared_draws():
    s = compiled(regression, samples=1024, sampling="sobol", backend="autograd")
    assert LOCAL not in str(s) and assert_mean(gradients(s, 10), slope(cosines(X), 0.3)) < 0.02
