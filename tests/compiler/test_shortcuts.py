"""Ways in which the compiler saves work, each at a size that sets it off, against NumPy.

`tests/backends/test_optimisations.py` checks that those of the native back end fire.
"""

import functools

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special, stats

import scg
from scg.backends.native.runtime.autotuner import ThreadAutotuner
from scg.compiler.estimation.counterfactuals import work
from scg.ir.expr import topological_order
from scg.ir.ops.linalg import SOLVE
from scg.ir.ops.loops import STACK
from tests.support import BACKENDS, DTYPES, compiled, evaluate, slope


def whole_numbers(*shape, density=1.0):
    """With which any order of sums is exact."""
    rng = np.random.default_rng(shape)
    return rng.integers(-3, 4, shape) * (rng.random(shape) < density) * 1.0


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "inner", "columns", "transposed"), [(101, 531, 203, False), (300, 67, 97, True)])
def test_a_product_is_the_same_whether_or_not_zeros_are_skipped(rows, inner, columns, transposed, dtype):
    rng, g = np.random.default_rng(0), scg.Graph(dtype)
    a, b = g.input("a", np.zeros((inner, rows) if transposed else (rows, inner))), rng.normal(size=(inner, columns))
    g.deterministic("c", (a.T if transposed else a) @ g.input("b", b))
    s = scg.surrogate(g, 1)

    def product(a, b):
        return s.sample(inputs={"a": a.T if transposed else a, "b": b})["c"][0]

    sparse = rng.normal(size=(rows, inner)) * (rng.random((rows, inner)) < 0.02)
    sparse[3], sparse[5, 7] = 0, np.nan
    mixed = np.where(np.arange(rows)[:, None] < 20, sparse, 1.0)
    np.testing.assert_array_equal(product(sparse, b)[:20], product(mixed, b)[:20])
    for spoilt in (1.0, np.inf, np.nan):
        b[-1, -1] = spoilt
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(product(sparse, b), sparse @ b, atol=100 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", DTYPES)
def test_sparse_products_add_up_over_a_loop(dtype):
    xs, weights = whole_numbers(3, 130, 200, density=0.03), whole_numbers(130, 150)

    def build(g, t):
        g.scan(lambda _, x: (0.0, g.cost("c", (x @ t) * weights)), 0.0, g.input("xs", xs))

    found = compiled(build, np.ones((200, 150)), dtype, samples=1).grad()["t"]
    np.testing.assert_array_equal(found, xs.sum(0).T @ weights)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(67, 131), (256, 256), (5, 33, 70), (4, 2051)])
def test_transposed_operands(shape, dtype):
    x, y = whole_numbers(*shape), whole_numbers(*shape[:-2], *shape[:-3:-1])
    for function in (lambda x, y: x.mT * y + y, lambda x, y: x.mT @ y.mT, lambda x, y: x.mT.ravel() + y.ravel()):
        np.testing.assert_array_equal(evaluate(function, x, y, dtype=dtype), function(x, y))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(15, 9), (17, 37), (300, 21), (33, 1601), (2000, 70)])
def test_sums_over_an_outer_axis(shape, dtype):
    def summary(x):
        return np.concatenate([x.sum(0), (x * x).sum(0), x.max(0), np.sum(x > 0, 0), [x.sum()]])

    x = whole_numbers(*shape)
    np.testing.assert_array_equal(evaluate(summary, x, dtype=dtype), summary(x))


def test_the_differences_of_all_pairs_are_computed_again():
    x = whole_numbers(70, 3)
    s = compiled(lambda g, t: g.cost("c", np.sum((t[:, None] - t) ** 2, -1) ** 2), x, samples=1)
    gaps = x[:, None] - x
    np.testing.assert_array_equal(s.grad()["t"], 8 * np.sum(np.sum(gaps**2, -1, keepdims=True) * gaps, 1))


@pytest.mark.parametrize("channels", [1, 7, 16])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_and_its_gradient(channels, stride):
    x, filters = whole_numbers(5, 12, 19, channels), whole_numbers(3, 3, channels, 4)

    def convolved(x):
        windows = sliding_window_view(np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0))), (3, 3), (1, 2))
        return np.einsum("bhwcij,ijco->bhwo", windows[:, ::stride, ::stride], filters)

    np.testing.assert_array_equal(evaluate(convolved, x), convolved(x))
    gradient = compiled(lambda g, t: g.cost("c", convolved(t) ** 2), x, samples=1).grad()["t"]
    direction = np.random.default_rng(0).integers(-3, 4, x.shape)
    assert np.sum(gradient * direction) == 2 * np.sum(convolved(x) * convolved(direction))


def test_lookups_of_large_tables_in_gradients_and_estimates():
    g, rng, truth = scg.Graph(), np.random.default_rng(0), {}
    for name in "ab":
        table, truth[name] = g.param(name, np.zeros((9001, 9))), np.zeros((9001, 9))
        for k, shape in enumerate([(40,), (7, 5), (40,)]):
            index, weights = rng.integers(30, size=shape), rng.integers(-3, 4, (*shape, 9))
            g.cost(f"{name}{k}", table[g.input(f"index {name}{k}", index)] * weights)
            np.add.at(truth[name], index, weights)
    s = scg.surrogate(g, 1)
    for _ in range(2):
        np.testing.assert_equal(s.grad(), truth)
        np.testing.assert_equal(s.estimate(repeats=40).grad, truth)


@pytest.mark.parametrize("shape", [(256,), (1000,), (2, 301)])
def test_long_running_sums_and_their_gradients(shape):
    x, weights = whole_numbers(*shape), np.arange(shape[-1]) % 5 * 1.0
    np.testing.assert_array_equal(evaluate(lambda x: np.cumsum(x, -1), x), np.cumsum(x, -1))
    gradient = compiled(lambda g, t: g.cost("c", np.cumsum(t, -1) * weights), x, samples=1).grad()["t"]
    np.testing.assert_array_equal(gradient, np.broadcast_to(np.cumsum(weights[::-1])[::-1], shape))


def test_a_long_sort_is_stable():
    x = whole_numbers(2, 1500)
    x[0, ::7], x[1] = np.nan, np.random.default_rng(0).random(1500)
    for rows in (x, x[[1, 1]]):
        np.testing.assert_array_equal(evaluate(np.argsort, rows), np.argsort(rows, kind="stable"))


@pytest.mark.parametrize(("size", "columns"), [(20, 1), (70, 1), (70, 40), (70, 150)])
def test_solutions_through_an_inverse(size, columns):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(size, size)) + 20 * np.eye(size), rng.normal(size=(size, columns))
    np.testing.assert_allclose(evaluate(np.linalg.solve, a, b), np.linalg.solve(a, b), atol=1e-14)
    covariance = a @ a.T
    found = evaluate(lambda c, x: scg.MultivariateNormal(np.zeros(size), c).log_prob(x), covariance, b.T)
    np.testing.assert_allclose(found, stats.multivariate_normal(cov=covariance).logpdf(b.T), 1e-12)


@pytest.mark.parametrize(("dtype", "jitter"), [(np.float32, 1e-4), (np.float64, 1e-10)])
@pytest.mark.parametrize(("points", "samples"), [(50, 1), (50, 300), (100, 60), (12, 3000)])
def test_a_gaussian_process_keeps_its_small_variance(points, samples, dtype, jitter):
    grid, g = np.linspace(0, 3, points), scg.Graph(dtype)
    kernel = (np.exp(-0.5 * (grid[:, None] - grid) ** 2) + jitter * np.eye(points)).astype(dtype)
    cross = g.deterministic("cross", np.exp(-0.5 * (g.stochastic("x", scg.Uniform(0.0, 3.0)) - grid) ** 2))
    g.deterministic("weights", np.linalg.solve(g.input("kernel", kernel), cross))
    found = scg.surrogate(g, samples).sample(seed=0)
    cross = found["cross"].astype(float)
    exact = np.linalg.solve(kernel.astype(float), cross.T).T
    ours, truth = (1 - np.sum(cross * x, 1) for x in (found["weights"], exact))
    np.testing.assert_allclose(ours, truth, rtol=0, atol=0.02 * jitter)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("draws", "is_node"), [(1, True), (1, False), (100, True), (100, False)])
def test_draws_from_many_classes(draws, is_node, dtype):
    weights = np.random.default_rng(0).uniform(1, 3, (2, 299))
    weights[:, ::5] = weights[0, 16:48] = weights[1, 280:] = 0
    g = scg.Graph(dtype)
    g.stochastic("z", scg.Categorical(probs=g.input("w", weights) if is_node else weights), shape=(draws, 2))
    found = scg.surrogate(g, 40_000 // draws).sample(seed=0)["z"].reshape(-1, 2)
    for own, column in zip(weights, found.T):
        counts = np.bincount(column, minlength=299)
        assert len(counts) == 299 and not counts[own == 0].any()
        assert stats.chisquare(counts[own > 0], own[own > 0] / own.sum() * 40_000).pvalue > 1e-4


def test_the_choice_of_estimator_does_not_depend_on_the_dtype():
    def estimated_work(dtype):
        def build(g, t):
            arm = g.stochastic("arm", scg.Categorical(logits=t * g.stochastic("x", scg.Normal(0.0, 1.0))))
            g.cost("c", np.sin(arm * g.stochastic("y", scg.Gamma(2.0, 1.0))))

        terms = compiled(build, np.ones(300), dtype).programs.plan.terms
        return work(e for e in topological_order([term.value for term in terms]) if e.args)

    double, single = map(estimated_work, DTYPES)
    assert double == single > 0


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_enumerated_class_has_its_matrix_solved_once(backend):
    rng = np.random.default_rng(0)
    x, logits, lower = rng.normal(size=(50, 3)), rng.normal(size=(50, 4)), np.tril(rng.normal(size=(4, 3, 3)), -1)

    def build(g, t):
        z = g.stochastic("z", scg.Categorical(logits=logits), estimator="enumerate")
        g.cost("c", scg.MultivariateNormal(np.zeros(3), scale_tril=(np.tril(t, -1) + np.eye(3))[z]).log_prob(x))

    def mean(t):
        densities = [stats.multivariate_normal(cov=f @ f.T).logpdf(x) for f in np.tril(t, -1) + np.eye(3)]
        return np.sum(special.softmax(logits, 1).T * densities)

    s, direction = compiled(build, lower, backend=backend), rng.normal(size=lower.shape)
    slope = (mean(lower + 1e-5 * direction) - mean(lower - 1e-5 * direction)) / 2e-5
    assert np.sum(s.grad()["t"] * direction) == pytest.approx(slope, rel=1e-7)
    solves = [e for e in topological_order(s.programs.calls.gradient()) if e.op is SOLVE]
    assert {e.args[0].size for e in solves} == {lower.size}


@pytest.mark.parametrize("count", [1, 3, 8, 9, 1100])
@pytest.mark.parametrize("dtype", DTYPES)
def test_few_draws_are_the_first_of_many(count, dtype):
    def drawn(count, backend):
        g = scg.Graph(dtype)
        g.stochastic("x", scg.Normal(0.0, 1.0)), g.stochastic("u", scg.Uniform(0.0, 1.0))
        return scg.surrogate(g, count, backend=backend).sample(seed=0)

    for name, many in drawn(2000, "autograd").items():
        np.testing.assert_allclose(drawn(count, "native")[name], many[:count], atol=20 * np.finfo(dtype).eps)


@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize("dtype", DTYPES)
def test_hoisted_noise_is_the_same(samples, dtype):
    def build(g, t):
        def step(x, _):
            shock = g.stochastic("shock", scg.Normal(t, 1.0)) + g.stochastic("size", scg.Gamma(2.0, 1.0))
            return 0.5 * x + shock * g.stochastic("u", scg.Uniform(0.0, 1.0)), None

        g.cost("c", g.scan(step, 0.0, length=300)[0] ** 2)

    ours, plain = (compiled(build, dtype=dtype, samples=samples, backend=backend) for backend in BACKENDS)
    for call in (lambda s: s.sample(seed=0), lambda s: s.grad(seed=0)):
        for name, expected in call(plain).items():
            np.testing.assert_allclose(call(ours)[name], expected, 1e-5, 100 * np.finfo(dtype).eps, strict=True)


def test_the_autotuner_follows_the_machine():
    def time_taken(threaded, alone):
        total = 0
        for _ in range(20_000):
            total += (seconds := threaded if autotuner.use_threads else alone)
            autotuner.record(seconds)
        return total / 20_000 / min(threaded, alone)

    autotuner = ThreadAutotuner()
    for times in [(1e-4, 2e-4), (3e-4, 2e-4), (1e-4, 1.5e-3), (1.2e-4, 1e-4)]:
        assert time_taken(*times) < 1.05, times
    autotuner = ThreadAutotuner()
    assert time_taken(1.0, 16.0) == 1  # a long call is never put at risk


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_reverse_loop_finds_cheap_values_again(backend):
    start = np.linspace(-1, 1, 31)

    def step(x, t):
        gaps = x[:, None] - x
        y = np.tanh(x * t + (gaps * gaps).mean(1))
        return y - 0.1 * (y * t + x).sum() / len(x)

    def build(g, t):
        g.cost("c", g.scan(lambda x, _: (step(x, t), None), start, length=7)[0] ** 2)

    def cost(t):
        return (functools.reduce(step, [t] * 7, start) ** 2).sum()

    s = compiled(build, samples=1, backend=backend)
    assert s.grad()["t"] == pytest.approx(slope(cost, 0.3), rel=1e-7)
    assert s.hvp({"t": 1.0})["t"] == pytest.approx(slope(lambda t: slope(cost, t), 0.3), rel=1e-5)
    stacks = (e for e in topological_order(s.programs.calls.gradient()) if e.op is STACK)
    assert max(e.size for e in stacks) == 7 * len(start)  # and not all pairs
