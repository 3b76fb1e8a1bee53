"""Loops, against the same loop in Python."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

import scg
from tests.support import BACKENDS, DTYPES, assert_unbiased, compiled, slope


def python_scan(step, carry, xs=None, length=None, until=None):
    ys = []
    for k in range(len(xs) if length is None else length):
        update, y = step(carry, None if xs is None else xs[k])
        stopped = until is not None and until(carry)
        carry = carry if stopped else update
        ys.append(None if y is None else y * (not stopped))
    return carry, np.array(ys)


def tuple_carry(scan, t):
    (a, b), ys = scan(lambda c, x: ((c[1], np.sin(c[0] * t + x)), c[0] * x), (t, 0), np.arange(5.0))
    return a * b + (ys**2).sum()


def dict_carry(scan, t):
    def step(c, _):
        return {"v": np.tanh(np.roll(c["v"], 1) * t + c["n"]), "n": c["n"] + 1}, None

    return scan(step, {"v": np.arange(3.0), "n": 0}, length=4)[0]["v"] @ np.arange(3.0)


def differentiated_xs(scan, t):
    return scan(lambda c, x: (np.cos(c @ x), c), np.ones(2), t * np.arange(12.0).reshape(3, 2, 2))[1].sum()


def nested(scan, t):
    def outer(c, x):
        inner, ys = scan(lambda d, _: (np.sin(d * t + x), d * c), c, length=3)
        return inner, ys.sum()

    last, ys = scan(outer, 0.5, np.arange(4.0))
    return last + ys @ np.arange(4.0)


def stops_early(scan, t):
    last, ys = scan(lambda c, _: (c * (1 + t), np.sin(c)), 1.0, length=30, until=lambda c: scg.stop_gradient(c) > 5)
    return last + ys @ np.arange(30.0)


def stops_at_once(scan, t):
    return scan(lambda c, _: (c * t, None), t**2, length=3, until=lambda c: c > 0)[0]


def no_steps(scan, t):
    return scan(lambda c, _: (c * t, None), t**2, length=0)[0]


def scalar_becomes_an_array(scan, t):
    return (scan(lambda c, _: (c * t + np.arange(3), None), 0, length=3)[0] ** 2).sum()


LOOPS = [tuple_carry, dict_carry, differentiated_xs, nested, stops_early, stops_at_once, no_steps]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("loop", [*LOOPS, scalar_becomes_an_array])
def test_value_and_gradient(loop, backend):
    value, gradient = compiled(lambda g, t: g.cost("c", loop(g.scan, t)), backend=backend).value_and_grad()
    assert value == pytest.approx(loop(python_scan, 0.3))
    assert gradient["t"] == pytest.approx(slope(lambda t: loop(python_scan, t), 0.3))


def walk(g, t, length=6, until=None, **settings):
    def step(total, _):
        total = total + g.stochastic("b", scg.Bernoulli(logits=t), estimator="score", **settings)
        g.cost("c", total**2)
        return total, None

    g.scan(step, 0.0, length=length, until=until)


def test_cost_to_go_and_leave_one_out_per_step():
    s = compiled(walk, samples=8)
    drawn = s.sample(seed=0)
    assert drawn["b"].shape == drawn["c"].shape == (8, 6)
    to_go = drawn["c"][:, ::-1].cumsum(1)[:, ::-1]
    assert s.grad(seed=0)["t"] == pytest.approx(((drawn["b"] - expit(0.3)) * (to_go - to_go.mean(0))).sum() / 7)
    assert "step causal" in str(s)


def test_a_total_kept_in_the_carry_is_credited_like_costs_in_the_loop():
    def build(g, t):
        def step(carry, _):
            level = carry[0] + g.stochastic("b", scg.Bernoulli(logits=t), estimator="score")
            return (level, carry[1] + level**2), None

        g.cost("c", g.scan(step, (0.0, 0.0), length=6)[0][1])

    s = compiled(build, samples=8)
    b = s.sample(seed=0)["b"]
    to_go = (b.cumsum(1) ** 2)[:, ::-1].cumsum(1)[:, ::-1]
    assert s.grad(seed=0)["t"] == pytest.approx(((b - expit(0.3)) * (to_go - to_go.mean(0))).sum() / 7)


def test_after_until_costs_are_zero():
    drawn = compiled(lambda g, t: walk(g, t, 20, lambda total: total >= 2), samples=50).sample(seed=0)
    assert drawn["b"].sum(1).tolist() == [2] * 50
    assert (drawn["c"] == 4).sum(1).tolist() == [1] * 50


@pytest.mark.parametrize("baseline", ["auto", None, scg.MovingAverage()])
def test_a_random_stopping_time(baseline):
    """The walk stops at its first head, which costs 1; that comes within 6 steps or not at all."""

    def build(g, t):
        walk(g, t, until=lambda total: total > 0, baseline=baseline)

    assert_unbiased(build, lambda t: 1 - expit(-t) ** 6, at=-1.5)


def test_the_bias_check_passes_through_the_carry():
    def build(g, t, **settings):
        def step(carry, _):
            g.cost("c", carry[0] > 0)
            return (carry[1], g.stochastic("x", scg.Normal(t, 1.0), **settings)), None

        g.scan(step, (0.0, 0.0), length=5)

    assert_unbiased(build, lambda t: 3 * stats.norm.cdf(t))
    with pytest.raises(scg.BiasError):
        compiled(lambda g, t: build(g, t, estimator="pathwise")).grad()


def test_a_deadline_in_a_parameter():
    def build(g, t):
        def step(clock, _):
            g.cost("c", 1.0)
            return clock + g.stochastic("gap", scg.Exponential(1.0)), None

        g.scan(step, 0.0, length=9, until=lambda clock: clock > t)

    assert_unbiased(build, lambda t: 1 + stats.gamma.cdf(t, np.arange(1, 9)).sum(), at=2.0)


def test_nested_loops_draw_afresh():
    def build(g, t):
        def inner(total, _):
            return total + g.stochastic("x", scg.Normal(t, 1.0)), None

        g.cost("c", g.scan(lambda total, _: g.scan(inner, total, length=4), 0.0, length=3)[0] ** 2)

    drawn = compiled(build, samples=5).sample()["x"]
    assert drawn.shape == (5, 3, 4) and len(np.unique(drawn)) == 60
    assert_unbiased(build, lambda t: 144 * t**2 + 12)


def test_given_fixes_each_step():
    costs = compiled(walk, samples=2).sample(given={"b": [1, 0, 0, 1, 1, 0]})["c"]
    assert costs.tolist() == [[1, 1, 1, 4, 9, 9]] * 2


def test_the_step_is_traced_once_whatever_the_length():
    calls = []

    def build(g, t):
        g.cost("c", g.scan(lambda c, _: (calls.append(0) or c + t, None), 0.0, length=10**6)[0])

    assert compiled(build, samples=1).grad()["t"] == 10**6
    assert len(calls) == 1


def test_a_finished_tile_stops_early():
    def build(g, t):
        g.cost("c", t * g.scan(lambda c, _: (c + 1, None), 0, length=10**12, until=lambda c: c == 7)[0])

    assert compiled(build).grad()["t"] == 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"step": lambda c, x: c}, "pair"),
        ({"step": lambda c, x: ((c, c), None)}, "carry starts as"),
        ({"step": lambda c, x: (c[:1], None), "init": np.ones(2)}, "carry starts with shape"),
        ({"length": None}, "one length"),
        ({"xs": np.ones(4)}, "one length"),
        ({"length": 2.5}, "whole number"),
        ({"xs": 1.0}, "first axis"),
        ({"init": np.ones(2), "until": lambda c: c > 0}, "one truth value"),
    ],
)
def test_malformed_loops(arguments, message):
    with pytest.raises(scg.GraphError, match=message):
        scg.Graph().scan(**{"step": lambda c, x: (c, None), "init": 0.0, "length": 3, **arguments})


def test_a_node_cannot_leak_out_of_its_loop():
    g, leaked = scg.Graph(), []
    g.scan(lambda c, _: (leaked.append(c + 1) or c, None), 0.0, length=2)
    with pytest.raises(scg.GraphError, match="loop that has ended"):
        g.cost("c", leaked[0])


def test_until_cannot_draw():
    g = scg.Graph()
    with pytest.raises(scg.GraphError, match="carry it as a flag"):
        g.scan(lambda c, _: (c, None), 0, length=4, until=lambda c: g.stochastic("stop", scg.Bernoulli(probs=0.5)))
    with pytest.raises(scg.GraphError, match="carry it as a flag"):
        g.scan(lambda c, _: (c, None), 0, length=4, until=lambda c: scg.blackbox(lambda rng: 0.0, rng=True))


def test_a_cost_depends_on_what_stops_the_loop():
    def build(g, t):
        def step(done, _):
            g.cost("c", 1.0)
            return g.stochastic("b", scg.Bernoulli(logits=t)), None

        g.scan(step, 0.0, length=4, until=lambda done: done > 0)

    assert compiled(build).deps("c") == {"b"}


def test_an_index_is_not_checked_after_until():
    def build(g, t):
        k = g.input("k", 5)
        g.cost("c", t + g.scan(lambda c, _: (c + t[k], None), 0.0, length=3, until=lambda c: k > 2)[0])

    assert compiled(build, np.ones(3)).value() == 3


@pytest.mark.parametrize("dtype", DTYPES)
def test_look_ups_in_a_large_table(dtype):
    visits = np.random.default_rng(0).integers(0, 500, 300)

    def build(g, table):
        z = g.stochastic("z", scg.Normal(table, 1.0))

        def step(total, k):
            return total + table[k, 0] - 2 * table[:, 1][k // 2] + z[k, 0], None

        g.cost("c", g.scan(step, 0.0, visits)[0])

    expected = 2 * np.stack([np.bincount(visits, minlength=500), -np.bincount(visits // 2, minlength=500)], 1)
    np.testing.assert_allclose(compiled(build, np.zeros((500, 2)), dtype, samples=300).grad()["t"], expected, 1e-5)
