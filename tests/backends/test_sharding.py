"""Programs that the native back end shards, at sizes where it does so by itself."""

import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special
from threadpoolctl import threadpool_limits

import scg
from scg.backends.native import sharding
from scg.backends.native.codegen.llvm import Target
from scg.backends.native.sharding.rewrite import apply_plan
from tests.support import BACKENDS, DTYPES, compiled

ROWS = 1009  # a prime, so that the last shard overlaps the one before


@pytest.fixture
def plans(monkeypatch):
    """Those that were built. They depend on the width of a register, so that is the same on every machine."""
    made = []
    monkeypatch.setattr(Target, "lanes", lambda _, dtype: 32 // dtype.itemsize)
    monkeypatch.setattr(sharding, "apply_plan", lambda plan: made.append(plan) or apply_plan(plan))
    return made


def numbers(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def network(g, w):
    hidden = np.tanh(g.input("x", numbers(ROWS, 33)) @ w)
    g.cost("c", (g.stochastic("y", scg.Normal(hidden @ w.T, 1.0)) ** 2).mean())


def in_two_phases(g, w):
    """The backward pass needs a mean over all rows."""
    last, _ = g.scan(lambda h, _: (np.tanh(np.tanh(h @ w) @ w.T), None), g.input("x", numbers(ROWS, 33)), length=9)
    g.cost("c", np.log(np.exp(last).mean()))


def rollout(g, w):
    def step(h, t):
        scale = 1 + np.exp(w[0, 0] - t)
        h = g.stochastic("h", scg.Normal(np.tanh(h @ w @ w.T), scale))
        g.cost("c", (h**2).mean() + np.log(scale))
        return h, h

    g.cost("end", np.sin(g.scan(step, g.input("x", numbers(ROWS, 33)), np.arange(3.0))[1] @ w).mean())


def choices(g, w):
    table, rows = w[:, :20], np.arange(ROWS) % 33
    choice = g.stochastic("choice", scg.Categorical(logits=np.tanh(g.input("x", numbers(ROWS, 33)) @ w) @ w.T @ table))
    g.cost("c", np.sin(choice + table[rows].sum(1)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("build", [network, in_two_phases, rollout, choices])
def test_shards_agree_with_the_reference(build, dtype, plans):
    ours, theirs = (compiled(build, numbers(33, 41) / 6, dtype, samples=1, backend=backend) for backend in BACKENDS)
    for call in (lambda s: s.grad(seed=1), lambda s: s.hvp(s.params, seed=1)):
        found, expected = call(ours)["t"], call(theirs)["t"]
        assert plans.pop().size == ROWS
        np.testing.assert_allclose(found, expected, rtol=0, atol=300 * np.finfo(dtype).eps * np.abs(expected).max())


def test_the_gradient_of_a_regression(plans):
    x, y, w = numbers(ROWS, 33), numbers(ROWS, 41), numbers(33, 41) / 6
    s = compiled(lambda g, w: g.cost("c", (np.tanh(g.input("x", x) @ w) - y) ** 2), w, samples=1)
    value, gradient = s.value_and_grad()
    fitted = np.tanh(x @ w)
    assert value == pytest.approx(((fitted - y) ** 2).sum(), rel=1e-13) and plans[0].size % plans[0].rows
    np.testing.assert_allclose(gradient["t"], x.T @ (2 * (fitted - y) * (1 - fitted**2)), atol=1e-11)


@pytest.mark.parametrize("build", [network, rollout])
def test_samples_keep_their_rows_and_threads_change_no_bit(build, plans):
    ours, theirs = (compiled(build, numbers(33, 41) / 6, samples=1, backend=backend) for backend in BACKENDS)
    found = ours.sample(seed=1) | ours.grad(seed=1)
    assert len(plans) == 2
    for name, expected in theirs.sample(seed=1).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-12)
    with threadpool_limits(1):
        np.testing.assert_equal(ours.sample(seed=1) | ours.grad(seed=1), found)


def test_shards_within_the_repeats_of_an_estimate(plans):
    def build(g, w):
        noisy = g.stochastic("x", scg.Normal(g.input("mean", numbers(ROWS, 131)), 1.0))
        g.cost("c", np.tanh(np.tanh(noisy @ w) @ w).mean())

    ours, theirs = (compiled(build, numbers(131, 131) / 11, samples=1, backend=backend) for backend in BACKENDS)
    found, expected = (s.estimate(repeats=3, seed=1) for s in (ours, theirs))
    assert any(e.loops for e in plans[0].roots)
    np.testing.assert_allclose(found.grad["t"], expected.grad["t"], atol=1e-14)


def test_rows_that_two_shards_hold_count_once_even_if_infinite(plans):
    def reductions(x, w):
        chances = special.expit(np.tanh(x @ w) @ w.T)
        table = np.where(x > 3, -np.inf, np.log(chances))
        return np.stack([np.exp(chances.T @ table / ROWS)[0], (table > -1).sum(0), table.max(0), table.min(0)])

    x, w = np.minimum(numbers(ROWS, 33), 2), numbers(33, 41) / 6
    g = scg.Graph()
    g.deterministic("result", reductions(g.input("x", x), g.input("w", w)))
    s = scg.surrogate(g, 1)
    s.sample()
    x[ROWS - plans[0].rows, 0] = 4
    np.testing.assert_allclose(s.sample(inputs={"x": x})["result"][0], reductions(x, w), rtol=1e-12)


@pytest.mark.parametrize("scaled", [lambda total, p: total * np.log(p), lambda total, p: -total / p])
def test_a_sum_within_a_loop_meets_an_infinite_factor_whole(scaled, plans):
    """A shard whose rows are all masked has a partial sum of 0."""
    x, w, chances, g = numbers(ROWS, 33), numbers(33, 41) / 6, np.array([0.5, 0.0, 1.0]), scg.Graph()

    def step(h, p):
        h = np.tanh(np.tanh(h @ w) @ w.T)
        return h, scaled((h**2 * (np.arange(ROWS)[:, None] < 100)).sum(), p)

    g.deterministic("ys", g.scan(step, g.input("x", x), g.input("chances", chances))[1])
    found = scg.surrogate(g, 1).sample()["ys"][0]
    for y, p in zip(found, chances):
        with np.errstate(divide="ignore"):
            x, expected = step(x, p)
        assert y == pytest.approx(expected, rel=1e-12)


def test_a_bad_argument_is_found_in_any_row_of_a_loop(plans):
    def build(g, w):
        scale = g.input("scale", np.ones((ROWS, 1)))
        step = lambda h, t: (g.stochastic("h", scg.Normal(np.tanh(h @ w @ w.T), scale + t)), None)  # noqa: E731
        g.cost("c", g.scan(step, numbers(ROWS, 33), np.arange(3.0))[0] ** 2)

    s = compiled(build, numbers(33, 41) / 6, samples=1)
    s.grad()
    for row in (0, ROWS - plans[0].rows, ROWS - 1):
        with pytest.raises(scg.NumericalError, match="'h'"):
            s.grad(inputs={"scale": np.where(np.arange(ROWS)[:, None] == row, -0.5, 1)})


def test_a_black_box_sees_the_whole_batch_once(plans):
    seen = []

    def build(g, w):
        x = g.stochastic("x", scg.Normal(numbers(ROWS, 33), 1.0))
        y = np.tanh(np.tanh(x @ w) @ w.T)
        g.cost("c", scg.blackbox(lambda y: seen.append(y.shape) or y.sum(), y))

    s = compiled(build, numbers(33, 41) / 6, samples=2)
    s.value()
    seen.clear()
    s.value()
    assert plans and seen == [(ROWS, 33)] * 2


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_layers_of_a_tall_batch_are_never_held_whole(plans):
    x = numbers(100_003, 2)

    def build(g, w):
        g.cost("c", np.tanh(np.tanh(g.input("x", x) @ w[:2]) @ w))

    s = compiled(build, numbers(64, 64) / 8, samples=1)
    assert peak_bytes(s.grad) < len(x) * 64 * 8


def test_shards_do_not_store_a_large_table_that_fits_no_phase(plans):
    def build(g, x):
        g.cost("c", special.erf(np.sin(sliding_window_view(x, 1000) * numbers(1000))).sum())

    assert peak_bytes(compiled(build, numbers(20_000), samples=1).grad) < 40e6  # the table would take 150 MB


def test_a_loop_that_needs_all_rows_in_each_step_is_sharded_within(plans):
    x, w, g = numbers(ROWS, 33), numbers(33, 41) / 6, scg.Graph()
    step = lambda h, _: (np.tanh(np.tanh((h - h.mean(0)) @ w) @ w.T), None)  # noqa: E731
    g.deterministic("last", g.scan(step, g.input("x", x), length=3)[0])
    for _ in range(3):
        x = step(x, None)[0]
    np.testing.assert_allclose(scg.surrogate(g, 1).sample()["last"][0], x, atol=1e-13)
    assert any(e.loops for e in plans[0].roots)
