"""Costs that only seem to jump are pathwise, and their near misses are not."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import scg
from tests.support import assert_unbiased

X = np.linspace(0.1, 5, 6)
GAPS, EYE = X[:, None] - X, np.eye(6)
F, H = np.array([[1.0, 1.0], [0.0, 0.9]]), np.array([[1.0, 0.5]])
solve, norm, exp = np.linalg.solve, np.linalg.norm, np.exp


def model(cost, **options):
    """The surrogate of `cost(g, t, u)`, for a positive parameter t and three draws u."""
    g = scg.Graph(options.pop("dtype", np.float64))
    u = g.stochastic("u", scg.Normal(g.param("m", np.zeros(3)), 0.3))
    g.cost("c", cost(g, g.param("t", 0.5, "positive"), u))
    return scg.surrogate(g, seed=0, backend="autograd", **options)


def sees_a_jump(cost, order=1, **options):
    return bool(model(cost, **options)._programs_of(order).calls.stages.facts.value.smoothness.taints)


def cases(smooth, rough):
    """One test for each named cost: the `smooth` ones must be proved so, and the `rough` ones must not."""
    params = [pytest.param(x, group is rough, id=name) for group in (smooth, rough) for name, x in group.items()]
    return pytest.mark.parametrize(("cost", "jumps"), params)


def filtered(update, start=1.0):
    def cost(g, t, u):
        def step(v, _):
            v = v + exp(u[0])
            return update(v, t, u[1]), 1 / (v + t)

        return g.scan(step, start, length=5)[1]

    return cost


def epidemic(flows, start=(99.0, 1.0, 0.0), packed=tuple, **options):
    def cost(g, t, u):
        def step(state, _):
            s, i, r = state
            total = s + i + r if packed is tuple else state.sum()
            return packed(flows(s, i, r, t * exp(u[0]) * s * i / total, u[1] * i)), i

        return g.scan(step, start if packed is tuple else np.array(start), length=5, **options)[1]

    return cost


def closed(s, i, r, new, gone):
    return [s - new, i + new - gone, r + gone]


@cases(
    {
        "gain": filtered(lambda v, r, h: (1 - v / (v + r)) * v),
        "difference": filtered(lambda v, r, h: v - v**2 / (v + r)),
        "loading": filtered(lambda v, r, h: v - (v * h / (h * h * v + r)) ** 2 * (h * h * v + r)),
        "decay": filtered(lambda v, r, h: v - scg.sigmoid(h) * v),
        "total": epidemic(closed),
        "total of an array": epidemic(closed, packed=scg.array),
        "total until": epidemic(closed, until=lambda state: False),
        "total with deaths": epidemic(lambda *x: [y - 0.1 * z + 1 for y, z in zip(closed(*x), x)]),
        "share": lambda g, t, u: 1 / (1 - t / (t + exp(u))),
    },
    {
        "too much gain": filtered(lambda v, r, h: (1 - 1.1 * v / (v + r)) * v),
        "signed loading": filtered(lambda v, r, h: (1 - v * h / (h * h * v + r)) * v),
        "negative start": filtered(lambda v, r, h: (1 - v / (v + r)) * v, -2.0),
        "slow drift": filtered(lambda v, r, h: (1 - v / (v + r)) * v - 1e-3, 1e6),
        "leak": epidemic(lambda s, i, r, new, gone: [s - new, i + new - gone, r + 0.9 * gone]),
        "emigration": epidemic(lambda s, i, r, new, gone: [s - new - 1, i + new - gone, r + gone]),
        "leak in an array": epidemic(lambda s, i, r, new, gone: [s - new, i + new - gone, i + gone], packed=scg.array),
        "another's share": lambda g, t, u: 1 / (1 - exp(u)[:, None] / (t + exp(u))),
        "reversed share": lambda g, t, u: 1 / (1 - exp(u)[::-1] / (t + exp(u))),
    },
)
def test_signs_and_sums(cost, jumps):
    assert sees_a_jump(cost) == jumps


def gp(kernel):
    return lambda g, t, u: solve(kernel(g.input("x", X), exp(u[0]), exp(u[1]), u) + t * EYE, X)


def matern(d, order, a=1.0):
    r = order**0.5 * d
    return (1 + a * r + r**2 / 3 if order == 5 else 1 + a * r) * exp(-(order**0.5) * d)


def squares(z, twice=2):
    return np.sum(z**2, 1)[:, None] + np.sum(z**2, 1) - twice * z @ z.T


def kalman(update, noise=lambda u: np.diag(exp(u[:2]))):
    def cost(g, t, u):
        def step(p, _):
            p = F @ p @ F.T + noise(u)
            s = H @ p @ H.T + t * np.eye(1)
            return update(p, p @ H.T @ np.linalg.inv(s), s, t), 1 / s

        return g.scan(step, np.eye(2), length=5)[1]

    return cost


def two_sensors(g, t, u):
    def step(p, _):
        p = F @ p @ F.T + exp(u[0]) * np.eye(2)
        gain = solve(p + np.diag(t * exp(u[1:])), p).T
        return p - gain @ p, gain

    return g.scan(step, np.eye(2), length=5)[1]


def one_sensor(g, t, u):
    def step(p, _):
        p = F @ p @ F.T + exp(u[0]) * np.eye(2)
        s = H[0] @ p @ H[0] + t
        return p - np.outer(p @ H[0], p @ H[0]) / s, 1 / np.sqrt(s)

    return g.scan(step, np.eye(2), length=5)[1]


def first_state(g, t, u):
    def step(p, _):
        p = F @ p @ F.T + exp(u[0]) * np.eye(2)
        gain = p[:, 0] / (p[0, 0] + t)
        return p - np.outer(gain, p[0]), gain

    return g.scan(step, np.eye(2), length=5)[1]


@cases(
    {
        "squared exponential": gp(lambda x, a, b, u: a**2 * exp(-0.5 * (GAPS / b) ** 2)),
        "of an input": gp(lambda x, a, b, u: a * exp(-((x[:, None] - x) ** 2) / (2 * b**2)) + b),
        "relevance": gp(lambda x, a, b, u: exp(-(((z := x[:, None] * u)[:, None] - z) ** 2).sum(-1))),
        "expanded": gp(lambda x, a, b, u: exp(-0.5 * squares(x[:, None] * u))),
        "clipped": gp(lambda x, a, b, u: exp(-np.sqrt(np.maximum(squares(x[:, None] * u), 0)))),
        "matern 3/2": gp(lambda x, a, b, u: a * matern(abs(GAPS) / b, 3)),
        "matern 5/2": gp(lambda x, a, b, u: a * matern(abs(x[:, None] - x) / b, 5)),
        "periodic": gp(lambda x, a, b, u: exp(-2 * np.sin(np.pi * abs(GAPS) / a) ** 2 / b) * exp(-abs(GAPS))),
        "rational": gp(lambda x, a, b, u: (1 + GAPS**2 / (2 * a * b)) ** -a),
        "autoregressive": gp(lambda x, a, b, u: scg.sigmoid(u[0]) ** abs(GAPS) + a * np.minimum(x[:, None] ** 2, x**2)),
        "polynomial": gp(lambda x, a, b, u: (a * np.outer(x, x) + b) ** 3),
        "weighted gram": gp(lambda x, a, b, u: (z := x[:, None] + u) * exp(u) @ z.T),
        "kalman": kalman(lambda p, k, s, r: (np.eye(2) - k @ H) @ p),
        "symmetric kalman": kalman(lambda p, k, s, r: p - k @ s @ k.T),
        "joseph": kalman(lambda p, k, s, r: (a := np.eye(2) - k @ H) @ p @ a.T + r * k @ k.T),
        "two sensors": two_sensors,
        "one sensor": one_sensor,
        "first state": first_state,
    },
    {
        "growing": gp(lambda x, a, b, u: exp(GAPS**2 / b)),
        "signed scale": gp(lambda x, a, b, u: exp(-(GAPS**2) * u[0])),
        "signed amplitude": gp(lambda x, a, b, u: u[0] * exp(-(GAPS**2))),
        "clipped too soon": gp(lambda x, a, b, u: exp(-np.maximum(squares(x[:, None] * u, 3), 0))),
        "cubic": gp(lambda x, a, b, u: exp(-(abs(GAPS) ** 3) / b)),
        "quartic": gp(lambda x, a, b, u: exp(-(((x[:, None] - x) / b) ** 4))),
        "scale per column": gp(lambda x, a, b, u: exp(-(GAPS**2) / (b + x**2))),
        "other points": gp(lambda x, a, b, u: exp(-((x[:, None] - x[::-1]) ** 2) / b)),
        "sum of points": gp(lambda x, a, b, u: exp(-((x[:, None] + x) ** 2) / b)),
        "not matern": gp(lambda x, a, b, u: matern(abs(GAPS) / b, 3, 1.5)),
        "periodic in a plane": gp(lambda x, a, b, u: exp(-(np.sin(np.hypot(GAPS, X[:, None] ** 2 - X**2) / a) ** 2))),
        "signed weights": gp(lambda x, a, b, u: (z := x[:, None] + u) * u @ z.T),
        "difference": gp(lambda x, a, b, u: exp(-(GAPS**2)) - a * exp(-abs(GAPS))),
        "twice the gain": kalman(lambda p, k, s, r: p - 2 * k @ H @ p),
        "signed noise": kalman(lambda p, k, s, r: p - k @ H @ p, lambda u: np.diag(u[:2])),
    },
)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_semidefinite_matrices(cost, jumps, dtype):
    assert sees_a_jump(cost, dtype=dtype) == jumps


def nearest(g, t, u):
    points = X.reshape(3, 2)
    centres = u[:, None] * [t, 1.0]
    return ((points - centres[((points[:, None] - centres) ** 2).sum(-1).argmin(1)]) ** 2).sum(-1)


@cases(
    {
        "pinball": lambda g, t, u: (u - t) * (0.3 - (u < t)),
        "call": lambda g, t, u: exp(-t) * (exp(u) > t) * (exp(u) - t),
        "two indicators": lambda g, t, u: (u > t) * u + (u <= t) * t,
        "huber": lambda g, t, u: (abs(u) <= t) * u**2 / 2 + (abs(u) > t) * t * (abs(u) - t / 2),
        "soft threshold": lambda g, t, u: np.sign(u) * np.maximum(abs(u) - t, 0),
        "maximum": lambda g, t, u: (t * u)[np.argmax(t * u)],
        "rows": lambda g, t, u: (x := u[:, None] * X - t)[np.arange(3), x.argmin(1)],
        "function of the maximum": lambda g, t, u: exp(t * u)[u.argmax()],
        "nearest centre": nearest,
    },
    {
        "other level": lambda g, t, u: (u - t) * (0.3 - (u < 2 * t)),
        "rebate": lambda g, t, u: 0.9 * (u > t) * (u - t) + 0.1 * (u > t),
        "shared boundary": lambda g, t, u: 2 * (u > 0) * (3 * (2 * u > 0)),
        "gap at an atom": lambda g, t, u: 1.0 * ((x := np.maximum(u, 0) - t) > 0) + (x < 0),
        "other element": lambda g, t, u: (0.5 * (u > t))[::-1] * (u - t),
        "carried": lambda g, t, u: g.scan(lambda c, x: (1.0 * (x > t), c * (x - t)), 0.0, u)[1],
        "hard threshold": lambda g, t, u: np.sign(u) * np.maximum(abs(u) + t, 0),
        "largest magnitude": lambda g, t, u: u[np.argmax(abs(u))],
        "other table": lambda g, t, u: (u + X[:3])[np.argmax(u)],
        "position too": lambda g, t, u: u[np.argmax(u)] + np.argmax(u),
        "mask too": lambda g, t, u: u[np.argmax(u)] + X[:3] * (u == u.max(keepdims=True)),
        "neighbour": lambda g, t, u: u[np.argmax(u) - 1],
        "other rows": lambda g, t, u: (x := u[:, None] * X[:3] + u)[x.argmin(1), np.arange(3)],
    },
)
def test_steps_of_height_zero(cost, jumps):
    assert sees_a_jump(cost) == jumps
    assert sees_a_jump(cost, order=2)


def drawn(cost, shape):
    return lambda g, t, u: cost(t * g.stochastic("x", scg.Normal(u[0], 1.0), shape=shape) + 0.01, g)


def sharpe(x):
    return x.mean() / x.std()


def path(g, t, u):
    def step(x, _):
        x = 0.9 * x + t * g.stochastic("shock", scg.Normal(u[0], 1.0))
        return x, x

    return sharpe(g.scan(step, 0.0, length=20)[1])


@cases(
    {
        "sharpe": drawn(lambda x, g: sharpe(x), 6),
        "portfolio": drawn(lambda x, g: sharpe(exp(x) @ g.param("w", np.ones(3))), (20, 3)),
        "correlated": lambda g, t, u: sharpe(g.stochastic("r", scg.MultivariateNormal(u, np.eye(3) + 1), (9, 3))[:, 0]),
        "path": path,
        "direction": lambda g, t, u: exp(u / norm(u)),
        "reciprocal": drawn(lambda x, g: (x @ x) ** -0.5, 5),
        "layer norm": drawn(lambda x, g: (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True), (2, 4)),
        "cosine": drawn(lambda x, g: x[0] @ x[1] / (norm(x[0]) * norm(x[1])), (2, 3)),
    },
    {
        "few returns": drawn(lambda x, g: sharpe(x), 5),
        "direction in a plane": lambda g, t, u: u[:2] / norm(u[:2]),
        "few for a reciprocal": drawn(lambda x, g: 1 / norm(x), 4),
        "high power": drawn(lambda x, g: sharpe(x) ** 4, 10),
        "exponential": drawn(lambda x, g: exp(sharpe(x)), 50),
        "one draw": lambda g, t, u: (x := u[0] * np.arange(20)) / norm(x),
        "one draw in a loop": lambda g, t, u: sharpe(g.scan(lambda c, x: (c, x * u[0]), 0.0, np.arange(20))[1]),
        "masked": drawn(lambda x, g: (y := x * g.input("mask", np.arange(20) % 2)) / norm(y), 20),
        "rectified": drawn(lambda x, g: (y := np.maximum(x, 0)) / norm(y), 20),
        "cancelled": drawn(lambda x, g: (y := x - x * (np.arange(20) > 0)) / norm(y), 20),
        "short axis": drawn(lambda x, g: x / norm(x, axis=1, keepdims=True), (20, 2)),
        "other row": drawn(lambda x, g: x / norm(x, axis=1), (3, 3)),
        "collapsed": lambda g, t, u: (y := g.param("w", 0.0) * u + u[0]) / norm(y),
        "scales of zero": lambda g, t, u: (x := g.stochastic("x", scg.Normal(0, g.input("s", X - 0.1)))) / norm(x),
        "mean": drawn(lambda x, g: 1 / x.mean(), 50),
    },
)
def test_zeros_that_many_dimensions_avoid(cost, jumps):
    assert sees_a_jump(cost) == jumps


def test_second_derivatives_need_more_dimensions():
    assert [sees_a_jump(drawn(lambda x, g: sharpe(x), n), order=2) for n in (9, 10)] == [True, False]


def test_the_gradient_of_a_sharpe_ratio_is_unbiased():
    def build(g, t):
        g.cost("c", sharpe(t + g.stochastic("x", scg.Normal(0.0, 1.0), shape=7)))

    assert_unbiased(build, lambda t: t * 3.5**0.5 * 0.75 * np.pi**0.5 / 2, repeats=20)  # Γ(5/2) / Γ(3)


# --- facts about inputs


def saturation(g, t, u):
    return g.input("weight", X) / (exp(u[0]) + t + g.input("dose", X))


def test_a_constraint_on_an_input_serves_proofs_and_is_checked():
    s = model(lambda g, t, u: t / (exp(u[0]) + g.input("dose", X, (0, np.inf))))
    assert s.estimator("u") == "pathwise"
    for call in (s.value, s.grad, s.sample):
        with pytest.raises(scg.NumericalError, match="By its constraint.*'dose'"):
            call(inputs={"dose": X - 1})
    with pytest.raises(scg.GraphError, match="input 'k' must be in"):
        scg.Graph().input("k", [0, 1], "positive")


@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [("simplex", [0.5, 0.5], [0.5, 0.6]), ("cholesky", np.eye(2), np.ones((2, 2))), ("cholesky", [[1]], [[0]])],
)
def test_a_constraint_that_is_no_range_is_checked_too(constraint, good, bad):
    s = model(lambda g, t, u: t * g.input("x", good, constraint))
    assert np.isfinite(s.value())
    with pytest.raises(scg.NumericalError, match="By its constraint"):
        s.value(inputs={"x": bad})


def test_only_the_sign_that_a_proof_needs_is_checked_and_only_for_a_derivative():
    s = model(saturation)
    assert s.estimator("u") == "pathwise" and np.isfinite(s.grad(inputs={"weight": -X, "dose": 0 * X})["t"])
    assert np.isfinite(s.value(inputs={"dose": X - 1}))
    for call in (s.grad, s.estimate, s.hessian, lambda inputs: scg.fit(s, 2, data=inputs)):
        with pytest.raises(scg.NumericalError, match="sign of its default.*'dose'"):
            call(inputs={"dose": X - 1})


def test_no_sign_is_assumed_where_the_score_function_works_or_the_default_has_none():
    s = model(saturation, wrt=["m"])
    assert np.isfinite(s.grad(inputs={"dose": X - 1})["m"]).all()
    with pytest.raises(scg.BiasError):
        model(lambda g, t, u: 1 / (exp(u[0]) + t + g.input("dose", X - 1))).grad()


def test_jax_and_workers_check_an_assumed_sign():
    with ThreadPoolExecutor(2) as pool, pytest.raises(scg.NumericalError, match="sign of its default"):
        model(saturation, executor=pool).grad(inputs={"dose": X - 1})
    pytest.importorskip("jax")
    assert np.isnan(model(saturation).to_jax()({}, 0, {"dose": X - 1})[1]["t"])
