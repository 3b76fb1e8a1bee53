"""`np.linalg` on nodes: small and large matrices, shared and per sample; failures; poles."""

import numpy as np
import pytest
from numpy import linalg as la

import scg
from scg.frontend.linalg import solve_lower
from tests.numpy_cases import check_against_numpy, numbers
from tests.support import BACKENDS, DTYPES, assert_unbiased, compiled, evaluate, has_no_jump


def regular(*stack, n):
    """Well conditioned, and in need of row exchanges."""
    return np.roll(numbers(*stack, n, n) / n + 2 * np.eye(n), 1, -1)


def definite(*stack, n):
    """Its triangles differ, to show which one is read."""
    return numbers(*stack, n, n) / n + 3 * np.eye(n)


def singular(n, rank):
    return np.rint(2 * numbers(n, rank)) @ np.rint(2 * numbers(rank, n, seed=1)) / n


CASES = {
    "cholesky": (la.cholesky, definite(2, n=3)),
    "cholesky upper": (lambda a: la.cholesky(a, upper=True), definite(n=4)),
    "cholesky 1": (la.cholesky, definite(2, n=1)),
    "cholesky large": (la.cholesky, definite(2, n=66)),
    "cholesky empty": (la.cholesky, definite(0, n=2)),
    "solve_lower": (solve_lower, definite(2, 1, n=3), numbers(2, 3, 2)),
    "solve_lower shared": (solve_lower, definite(n=4), numbers(5, 4, 1)),
    "solve_lower large": (solve_lower, definite(n=66), numbers(66, 1)),
    "solve_lower large stack": (solve_lower, definite(2, n=66), numbers(66, 2)),
    "solve": (la.solve, regular(n=4), numbers(4)),
    "solve stack": (la.solve, regular(2, n=3), numbers(3)),
    "solve broadcast": (la.solve, regular(2, 1, n=2), numbers(3, 2, 2)),
    "solve few": (la.solve, regular(n=4), numbers(2, 4, 1)),
    "solve large": (la.solve, regular(2, n=30), numbers(30, 1)),
    "solve empty": (la.solve, regular(n=2), numbers(2, 0)),
    "solve factor": (lambda a, b: la.solve(la.cholesky(a).T, la.solve(la.cholesky(a), b)), definite(n=3), numbers(3)),
    "inv": (la.inv, regular(2, n=3)),
    "inv integers": (la.inv, [[0, 2], [1, 1]]),
    "det": (la.det, regular(2, n=4)),
    "det 1": (la.det, regular(n=1)),
    "det empty": (la.det, numbers(2, 0, 0)),
    "det large": (la.det, regular(n=17) / 2),
    "det singular": (la.det, singular(4, 3)),
    "det of rank one": (la.det, singular(4, 1)),
    "det of zeros": (la.det, np.zeros((2, 2))),
    "det nilpotent": (la.det, np.eye(5, k=1)),
    "det large nilpotent": (la.det, np.eye(18, k=1)),
    "slogdet": (la.slogdet, numbers(3, 3, 3)),
    "slogdet large": (la.slogdet, regular(n=18)),
    "slogdet singular": (la.slogdet, np.ones((3, 3))),
    "matrix_power": (lambda a: [la.matrix_power(a, n) for n in (0, 1, 5, -2)], regular(2, n=2)),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "per_sample"), [(np.float64, "first"), (np.float64, "last"), (np.float32, False)])
def test_against_numpy(dtype, per_sample, backend):
    cases = {name: case for name, case in CASES.items() if per_sample != "last" or len(case) > 2}
    check_against_numpy(cases, dtype, backend, per_sample)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("stack", [(), (1,), (2, 1)])
def test_solve_lower_on_plain_arrays(stack, dtype):
    lower, b = definite(*stack, n=4).astype(dtype), numbers(3, 4, 2).astype(dtype)
    x = solve_lower(lower, b)
    assert x.dtype == dtype
    np.testing.assert_allclose(x, la.solve(np.tril(lower), b), atol=10 * np.finfo(dtype).eps)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("function", "n"), [(la.cholesky, 2), (la.cholesky, 70), (la.inv, 2), (la.inv, 20)])
def test_a_failure_is_nan_in_its_own_matrix_and_names_the_node(function, n, backend):
    stack = np.stack([np.eye(n), np.ones((n, n))])
    good, bad = evaluate(function, stack, backend=backend)
    assert np.array_equal(good, np.eye(n)) and np.isnan(bad).all()

    def build(g, t, used):
        g.cost("c", np.where(used, g.deterministic("factor", function(t * stack))[:, 0, 0], 0))

    with pytest.raises(scg.NumericalError, match="'factor'"):
        compiled(lambda g, t: build(g, t, [True, True]), 1.0, backend=backend).grad()
    slope = compiled(lambda g, t: build(g, t, [True, False]), 1.0, backend=backend).grad()["t"]
    assert slope == pytest.approx(0.5 if function is la.cholesky else -1)


def ridge(x):
    return x @ x.T + 0.1 * np.eye(2)


ESTIMATORS = {
    "inv": (la.inv, "score"),
    "inv of positive entries": (lambda x: la.inv(np.exp(x)), "score"),
    "inv of a Gram matrix": (lambda x: la.inv(x @ x.T), "score"),
    "inv of a square": (lambda x: la.inv(x @ x + np.eye(2)), "score"),
    "inv of a difference": (lambda x: la.inv(x @ x.T + -np.eye(2)), "score"),
    "inv with a number added": (lambda x: la.inv(x @ x.T + 1), "score"),
    "inv of a triangle": (lambda x: la.inv(np.tril(x) + np.eye(2)), "score"),
    "sign": (lambda x: la.slogdet(x).sign, "score"),
    "over det": (lambda x: 1 / la.det(x), "score"),
    "over det by its log": (lambda x: la.det(x) * np.exp(-la.slogdet(x)[1]), "score"),
    "det": (la.det, "pathwise"),
    "logabsdet": (lambda x: la.slogdet(x).logabsdet, "pathwise"),
    "right-hand side": (lambda x: la.solve(regular(n=2), x), "pathwise"),
    "ridge": (lambda x: la.inv(ridge(x)), "pathwise"),
    "over det of a ridge": (lambda x: 1 / np.sqrt(la.det(2 * np.pi * ridge(x))), "pathwise"),
    "low rank": (lambda x: la.inv(np.outer(x[0], x[0]) + np.diag(np.exp(x[1]))), "pathwise"),
    "sandwich": (lambda x: la.inv(x @ np.diag([1.0, 2.0]) @ x.T / 2 + definite(n=2)), "pathwise"),
    "scaled": (lambda x: la.inv(np.exp(x[0]) * regular(n=2)), "pathwise"),
    "unit triangle": (lambda x: la.inv(np.tril(x, -1) + np.diag(np.exp(x[0]))), "pathwise"),
    "by Cholesky": (lambda x: la.solve(la.cholesky(np.exp(x) + 9).T, x), "pathwise"),
}


@pytest.mark.parametrize(("cost", "estimator"), ESTIMATORS.values(), ids=ESTIMATORS)
def test_a_matrix_that_may_turn_singular_is_a_pole(cost, estimator):
    s = compiled(lambda g, t: g.cost("c", cost(g.stochastic("x", scg.Normal(t, 1.0), shape=(2, 2)))))
    assert has_no_jump(s) == (estimator == "pathwise")


def test_the_mean_of_a_random_determinant():
    def build(g, t):
        g.cost("c", la.det(g.stochastic("x", scg.Normal(t * np.eye(3), 1.0))))

    assert_unbiased(build, lambda t: t**3, at=0.8)
