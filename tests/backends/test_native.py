"""The native back end's own arithmetic, draws and products."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import stats

import scg
from scg.backends.native.kernels import gemm
from scg.ir.ops.noise import philox
from tests.support import BACKENDS, DTYPES, evaluate

RANGES = {
    np.exp: (-110, 90),
    np.expm1: (-40, 90),
    np.log: (0, 4),
    np.log1p: (-1, 4),
    np.tanh: (-20, 20),
    np.sin: (-100, 100),
    np.cos: (-100, 100),
    np.sinh: (-5, 5),
    np.cosh: (-5, 5),
    np.arcsin: (-1, 1),
    np.arccos: (-1, 1),
    np.arctan: (-4, 4),
    np.arcsinh: (-4, 4),
    np.arctanh: (-1, 1),
    lambda x: np.exp(-np.abs(x)): (-110, 1),
}


def hard_values(dtype, low, high):
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    sizes = np.exp(rng.uniform(np.log(info.smallest_subnormal), np.log(info.max) - 1e-3, 20_000))
    edges = np.array([0, np.inf, np.nan, 1, info.max, info.tiny, info.smallest_subnormal, np.log(info.max), 745, 1e4])
    turns = np.arange(1, 2000) * np.pi / 2
    values = [rng.uniform(low, high, 50_000), rng.uniform(-750, 750, 5000), sizes, -sizes, edges, -edges, turns]
    return np.concatenate(values).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("function", RANGES)
def test_elementary_functions_are_within_4_ulp(function, dtype):
    assert_within_4_ulp(function, hard_values(dtype, *RANGES[function]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("function", [np.power, np.hypot, np.arctan2])
def test_functions_of_two_arguments_are_within_4_ulp(function, dtype):
    x, y = hard_values(dtype, -1, 3), hard_values(dtype, -70, 70)
    assert_within_4_ulp(
        function, np.tile(x, 3), np.concatenate([y[::-1], np.roll(y, 7), np.resize(y[:999] / 50, len(y))])
    )
    edges = np.array([0, np.inf, np.nan, 0.5, 1, 2, 3], dtype)
    assert_within_4_ulp(function, *np.meshgrid(*[np.concatenate([edges, -edges])] * 2))


def test_whole_powers_are_exact():
    x, p = np.meshgrid(np.arange(1.0, 12), np.arange(15.0))
    np.testing.assert_array_equal(evaluate(np.power, x, p), x**p)


def assert_within_4_ulp(function, *args):
    dtype = args[0].dtype
    with np.errstate(all="ignore"):
        exact = function(*(x.astype(np.longdouble) for x in args))
        rounded = exact.astype(dtype)
    ours, finite = evaluate(function, *args, dtype=dtype), np.isfinite(rounded)
    np.testing.assert_array_equal(ours[~finite], rounded[~finite])
    with np.errstate(over="ignore"):
        assert np.max(np.abs(ours[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))) <= 4


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ([0] * 4, [0] * 2, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_philox_gives_the_known_answers_of_random123(counter, key, expected):
    assert " ".join(f"{word:08x}" for word in philox(counter, key)) == expected


def draws(samples, dtype, backend="native"):
    g = scg.Graph(dtype)
    g.stochastic("u", scg.Uniform(0.0, 1.0), shape=(3,))
    g.stochastic("x", scg.Normal(0.0, 1.0), shape=(3,))
    g.stochastic("y", scg.Normal(0.0, 1.0), shape=(3,))
    return scg.surrogate(g, samples, backend=backend).sample(seed=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_draws_are_independent_and_do_not_depend_on_the_tiling(dtype):
    many, few = draws(100_000, dtype), draws(37, dtype, "autograd")
    np.testing.assert_array_equal(many["u"][:37], few["u"])
    np.testing.assert_allclose(many["x"][:37], few["x"], atol=20 * np.finfo(dtype).eps)
    assert stats.kstest(many["u"].ravel(), "uniform").pvalue > 1e-4
    assert stats.kstest(many["x"].ravel(), "norm").pvalue > 1e-4
    columns = np.hstack([many["u"], many["x"], many["y"], many["x"] ** 2, np.roll(many["x"], 16, 0) ** 2])
    assert np.abs(np.corrcoef(columns.T) - np.eye(15)).max() < 5 / np.sqrt(100_000)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 3), (3, 2)),
        ((17, 33), (33, 65)),
        ((257, 5), (5, 3)),
        ((3, 1100), (1100, 129)),
        ((3001, 37), (37, 65)),
        ((900, 301), (301, 203)),
        ((4, 9, 20), (4, 20, 18)),
        ((5, 1, 3, 4), (6, 4, 2)),
        ((3, 0), (0, 4)),
    ],
)
def test_matrix_products_and_their_gradients(left, right, dtype):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-3, 4, left), rng.integers(-3, 4, right)  # so that any order of sums is exact
    weights = rng.integers(-3, 4, (a @ b).shape)
    g = scg.Graph(dtype)
    g.cost("c", g.deterministic("product", g.param("a", a) @ g.param("b", b)) * weights)
    native, reference = (scg.surrogate(g, 1, backend=backend) for backend in BACKENDS)
    np.testing.assert_array_equal(native.sample()["product"][0], a @ b)
    np.testing.assert_equal(native.grad(), reference.grad())


@pytest.mark.parametrize("samples", [1, 50])
def test_work_on_a_looked_up_row_moves_to_the_table(samples, monkeypatch):
    def results():
        g, rng = scg.Graph(), np.random.default_rng(0)
        table = g.param("table", rng.normal(size=(5, 3, 3)))
        unused = np.where(np.arange(5) == 4, np.nan, 1.0)  # a row that no sample reaches

        def step(state, _):
            row = table[state] * scg.take(unused, state)
            move = g.stochastic("move", scg.Categorical(logits=(row @ row.T)[1]), estimator="score")
            g.cost("c", np.cumsum(np.exp(row), 0)[move, 2] + np.linalg.slogdet(row)[1] + np.sin(table[move]).sum())
            return (state + 5 * (state < 0) + move) % 4 - 5 * (move == 1), None

        g.scan(step, 0, length=12)
        s = scg.surrogate(g, samples)
        return [*s.grad(seed=1).values(), *s.hvp(s.params, seed=1).values(), *s.sample(seed=1).values()]

    moved = results()
    monkeypatch.setattr("scg.compiler.transforms.per_sample.hoist_over_gathers", lambda roots, samples: roots)
    for ours, plain in zip(moved, results()):
        np.testing.assert_allclose(ours, plain, 1e-9, 1e-9)


def test_large_products_go_to_blas(monkeypatch):
    monkeypatch.setattr(gemm, "BLAS_FROM", 100)
    a = np.arange(600.0).reshape(20, 30) % 7
    np.testing.assert_array_equal(evaluate(lambda a: (a + 1).T @ a[::-1], a), (a + 1).T @ a[::-1])


def test_long_float32_sums_stay_accurate():
    g = scg.Graph(np.float32)
    g.cost("c", g.param("t", 1.0) * g.stochastic("u", scg.Uniform(1.0, 1.001)))
    assert scg.surrogate(g, 20_000_000, seed=0).grad()["t"] == pytest.approx(1.0005, abs=1e-6)


@pytest.mark.parametrize("size", [1, 7, 8, 9, 31, 100_001])
def test_reductions_over_odd_sizes(size):
    x = np.random.default_rng(size).normal(size=(3, size))

    def summary(x):
        return np.concatenate([x.sum(1), x.max(1), np.exp(x).min(1), [x.mean(0).std()]])

    np.testing.assert_allclose(evaluate(summary, x), summary(x), rtol=1e-10)


def test_surrogates_in_garbage_cycles_are_freed_safely():
    code = """if True:
        import gc
        from tests.support import compiled
        for k in range(30):
            s = compiled(lambda g, t: g.cost("c", t * k * t))
            s.cycle, _ = s, s.grad()
            gc.collect(k % 3)
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("rows", [8191, 8192, 20_003])
def test_long_arrays_with_a_short_last_axis(rows):
    x = np.random.default_rng(0).random((rows, 3))
    for function in (
        lambda x: np.exp(x) / x.sum(1, keepdims=True),
        lambda x: np.sin(x).max(0),
        lambda x: (x * x[0]).sum(),
    ):
        np.testing.assert_allclose(evaluate(function, x), function(x), rtol=1e-12)


@pytest.mark.parametrize("size", [3, 5, 7])
def test_spare_lanes_do_not_reach_a_sum(size):
    x = np.arange(1.0, size + 1)
    assert evaluate(lambda x, y: (x / y * x).sum(), x, x, dtype=np.float32) == x.sum()
