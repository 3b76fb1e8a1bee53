"""NumPy's functions at 0, at ties and at closed ends, to second order, against mpmath: right, or refused."""

import itertools

import mpmath as mp
import numpy as np
import pytest

import scg
from scg.ir.ops.elementwise import Elementwise
from scg.ir.protocol import HANDLERS

STEP = mp.mpf(10) ** -30


def lse(*xs):
    return mp.log(mp.fsum(map(mp.exp, xs)))


def variance(*xs):
    return mp.fsum((x - mp.fsum(xs) / len(xs)) ** 2 for x in xs) / len(xs)


def matrix(x, y):
    return scg.array([[2 + x, y], [y, 1 + x * y]])


ONE_ARGUMENT = {
    np.negative: lambda x: -x,
    np.absolute: abs,
    np.fabs: abs,
    np.square: lambda x: x * x,
    np.reciprocal: lambda x: 1 / x,
    np.sqrt: mp.sqrt,
    np.cbrt: lambda x: mp.sign(x) * mp.cbrt(abs(x)),
    np.exp2: lambda x: 2**x,
    np.log2: lambda x: mp.log(x, 2),
    np.sinc: mp.sincpi,
    np.deg2rad: mp.radians,
    np.nan_to_num: lambda x: x,
    scg.sigmoid: mp.sigmoid,
    scg.softplus: lambda x: lse(0, x),
    **{getattr(np, name): getattr(mp, name) for name in ("exp", "expm1", "log", "log1p", "log10")},
    **{getattr(np, name): getattr(mp, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{getattr(np, f"arc{name}"): getattr(mp, f"a{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
}
TWO_ARGUMENTS = {
    np.add: lambda x, y: x + y,
    np.subtract: lambda x, y: x - y,
    np.multiply: lambda x, y: x * y,
    np.divide: lambda x, y: x / y,
    np.power: mp.power,
    np.hypot: mp.hypot,
    np.maximum: max,
    np.minimum: min,
    np.fmax: max,
    np.fmin: min,
    np.logaddexp: lse,
    np.logaddexp2: lambda x, y: mp.log(2**x + 2**y, 2),
}
FORMULAS = {
    "arctan2": (lambda x, y: np.arctan2(x, 1 + y * y), lambda x, y: mp.atan2(x, 1 + y * y)),
    "powers": (lambda x, y: x**0 + x**1 + x**2 * y**3 + y**1.5, lambda x, y: 1 + x + x**2 * y**3 + y**1.5),
    "logsumexp": (lambda x, y: scg.logsumexp([x, y, 0.0]), lambda x, y: lse(x, y, 0)),
    "softmax": (lambda x, y: scg.softmax([x, y, -np.inf])[0], lambda x, y: mp.sigmoid(x - y)),
    "running logaddexp": (
        lambda x, y: np.logaddexp.accumulate(scg.array([x, y, 0.0])).sum(),
        lambda x, y: x + lse(x, y) + lse(x, y, 0),
    ),
    "prod": (lambda x, y: np.prod(scg.array([x, y, 1 + x])), lambda x, y: x * y * (1 + x)),
    "cumprod": (lambda x, y: np.cumprod(scg.array([x, y, 1 + x])).sum(), lambda x, y: x + x * y * (2 + x)),
    "var": (lambda x, y: np.var(scg.array([x, y, 0.0])), lambda x, y: variance(x, y, 0)),
    "std": (lambda x, y: np.std(scg.array([x, y])) ** 2, variance),
    "norm": (lambda x, y: np.linalg.norm(scg.array([x, y])) ** 2, lambda x, y: x * x + y * y),
    "1-norm": (lambda x, y: np.linalg.norm(x[None], 1) ** 2 + y, lambda x, y: x * x + y),
    "3-norm": (lambda x, y: np.linalg.norm(scg.array([x, y]), 3) ** 3, lambda x, y: abs(x) ** 3 + abs(y) ** 3),
    "largest magnitude": (lambda x, y: np.linalg.norm(scg.array([x, -x]), np.inf) ** 2 + y, lambda x, y: x * x + y),
    "ptp": (lambda x, y: np.ptp(scg.array([x, y])) ** 2, lambda x, y: (x - y) ** 2),
    "max and min": (lambda x, y: (v := scg.array([x, y])).max() * v.min(), lambda x, y: x * y),
    "max, median and min": (
        lambda x, y: (v := scg.array([x, y, 0.0])).max() + np.median(v) + v.min(),
        lambda x, y: x + y,
    ),
    "sort": (lambda x, y: (np.sort(scg.array([x, y, 0.0])) ** 2).sum(), lambda x, y: x * x + y * y),
    "running max": (lambda x, y: np.maximum.accumulate(scg.array([x, -x]))[1] ** 2 + y, lambda x, y: x * x + y),
    "clip": (lambda x, y: np.clip(x, y, y) * x, lambda x, y: x * y),
    "interp": (lambda x, y: np.interp(x, [-2, 0, 1, 3], [-2, 0, 1, 3]) * y, lambda x, y: x * y),
    "polyval": (lambda x, y: np.polyval([y, 2, 1], x), lambda x, y: y * x * x + 2 * x + 1),
    "vander": (lambda x, y: np.vander(scg.array([x, y]), 3).sum(), lambda x, y: x * x + x + y * y + y + 2),
    "linspace": (lambda x, y: (np.linspace(x, y, 3) ** 2).sum(), lambda x, y: x * x + (x + y) ** 2 / 4 + y * y),
    "det": (lambda x, y: np.linalg.det(scg.array([[x, y], [y, x]])), lambda x, y: x * x - y * y),
    "slogdet": (
        lambda x, y: np.linalg.slogdet(matrix(x, y))[1],
        lambda x, y: mp.log(abs((2 + x) * (1 + x * y) - y * y)),
    ),
    "inv": (lambda x, y: np.linalg.inv(matrix(x, y))[0, 1], lambda x, y: -y / ((2 + x) * (1 + x * y) - y * y)),
    "cholesky": (
        lambda x, y: np.linalg.cholesky(matrix(x, y))[1, 1],
        lambda x, y: mp.sqrt(1 + x * y - y * y / (2 + x)),
    ),
    "eigvalsh": (
        lambda x, y: (np.linalg.eigvalsh(scg.array([[x, y], [y, 1.0]])) ** 2).sum(),
        lambda x, y: x * x + 2 * y * y,
    ),
}
CASES = {
    **{
        f.__name__: (lambda x, y, f=f: f(x) * (1 + y), lambda x, y, f=g: f(x) * (1 + y))
        for f, g in ONE_ARGUMENT.items()
    },
    **{f.__name__: (f, g) for f, g in TWO_ARGUMENTS.items()},
    **FORMULAS,
}
POINTS = [(0, 0), (1, 1), (-1, -1), (0, 1), (1, 0), (0, 2)]
DIRECTIONS = [(1, 0), (0, 1), (1, 0.5), (-1, 2)]


def true_derivative(function, point, direction, order):
    """From each side on which the function is real. None if there is no side, or if two disagree or are infinite."""
    found = []
    for side in (1, -1):
        try:
            values = [function(*(x + side * k * STEP * d for x, d in zip(point, direction))) for k in range(3)]
        except ZeroDivisionError:
            return None
        if all(mp.im(x) == 0 for x in values):
            found.append((side * (values[1] - values[0]) / STEP, (values[2] - 2 * values[1] + values[0]) / STEP**2))
    agree = found and all(abs(found[0][k] - found[-1][k]) < 1e-9 and abs(found[0][k]) < 1e6 for k in range(order))
    return float(mp.re(found[0][order - 1])) if agree else None


@pytest.mark.parametrize("name", CASES)
@mp.workdps(100)
def test_derivatives_are_right_or_refused(name):
    ours, theirs = CASES[name]
    g = scg.Graph()
    g.cost("c", ours(*g.param("t", np.zeros(2))))
    s, compared = scg.surrogate(g, samples=1, backend="autograd"), 0
    for point, order in itertools.product(POINTS, (1, 2)):
        truths = [true_derivative(theirs, point, direction, order) for direction in DIRECTIONS]
        if None in truths:
            continue
        try:
            found = s.grad({"t": point})["t"] if order == 1 else s.hessian({"t": point})["t"]["t"]
        except (scg.NumericalError, scg.GraphError):
            continue
        along = [found @ d if order == 1 else d @ found @ d for d in np.array(DIRECTIONS)]
        np.testing.assert_allclose(along, truths, atol=1e-9, err_msg=f"derivative {order} at {point}")
        compared += 1
    assert compared >= 2 or name in ("arccosh",)


def test_the_sweep_has_each_of_numpys_differentiable_primitives():
    swept = {
        *ONE_ARGUMENT,
        *TWO_ARGUMENTS,
        np.arctan2,
        np.float_power,
        np.mod,
        np.fmod,
        np.nextafter,
    }  # The last three step.
    primitives = (f for f, op in HANDLERS.items() if isinstance(op, Elementwise) and op.partials)
    assert {f for f in primitives if getattr(np, f.__name__, None) is f} <= swept
