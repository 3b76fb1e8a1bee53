"""Whatever is proved of a random formula must hold for its values."""

import random

import numpy as np

import scg
from scg.compiler.analysis.jumps import Jumps
from tests.support import has_no_jump

X = np.array([0.1, 0.5, 1.7, 2.0, 4.0])


def formula(rng, leaves, forms, size):
    """Source code in which later parts reuse earlier ones."""
    parts = list(leaves)
    for _ in range(size):
        parts.append("(" + rng.choice(forms).format(rng.choice(parts[-2:]), rng.choice(parts), rng.choice(parts)) + ")")
    return parts[-1]


def jumps_of(g):
    return Jumps(scg.surrogate(g).graph)


def recurrence(step):
    """A graph that divides by two carries and by their sum, and those three."""
    g, seen = scg.Graph(), []
    h, p = g.stochastic("h", scg.Normal(0, 1)), np.exp(g.stochastic("z", scg.Normal(0, 1)))

    def traced(state, _):
        seen[:] = [*state, state[0] + state[1]]
        return step(*state, h, p), sum(h / x for x in seen)

    g.cost("c", g.scan(traced, (2.0, 0.5), length=4)[1])
    return g, seen


@np.errstate(all="ignore")
def test_the_ranges_of_a_recurrence(count=60):
    forms = ["{0} + {1}", "{0} - {1}", "{0} * {1}", "{0} / ({0} + {1})", "{1} - {0} * {1}", "1 - {0}", "{0} ** 2"]
    narrowed = 0
    for rng in map(random.Random, range(count)):
        flow, loss = (formula(rng, ["h", "np.float64(0.5)", "p", "a", "b"], forms, rng.randint(1, 3)) for _ in range(2))
        update = rng.choice([f"a - {flow}, b + {flow}", f"a - {flow}, b + {flow} + {loss}", f"{flow}, {loss}"])
        step = eval(f"lambda a, b, h, p: ({update})")
        g, seen = recurrence(step)
        ranges, plain = jumps_of(g).ranges, scg.surrogate(g).graph.ranges
        draws, state = np.random.default_rng(0).normal(size=(2, 200)), np.array([2.0, 0.5])
        narrowed += any(ranges[e] != plain[e] for e in seen)
        for _ in range(3):
            state = step(*state, draws[0], np.exp(draws[1]))
            rounding = 1e-6 * (1 + abs(state[0]) + abs(state[1]))
            for e, x in zip(seen, [*state, sum(state)]):
                assert not np.any((x < ranges[e].low[0] - rounding) | (x > ranges[e].high[0] + rounding)), update
    assert narrowed > count / 10


@np.errstate(all="ignore")
def test_the_eigenvalues_of_a_kernel(count=200):
    leaves = [
        "a",
        "h",
        "2.0",
        "x",
        "x[:, None]",
        "np.eye(5)",
        "(x[:, None] * x)",
        "abs(X[:, None] - X)",
        "(x[:, None] - x)",
    ]
    forms = ["{0} + {1}", "{0} - {1}", "{0} * {1}", "{0} / {1}", "{0} ** 2", "abs({0})", "abs({0}) ** 0.5", "-{0}"]
    forms += ["np.exp(-{0})", "np.exp({0})", "np.sin({0})", "np.cos({0})", "1 / (a + {0})", "np.minimum({0}, {1})"]
    proved = 0
    for rng in map(random.Random, range(count)):
        source = formula(rng, leaves, forms, rng.randint(1, 4))
        kernel, g = eval(f"lambda x, a, h: np.broadcast_to({source}, (5, 5))"), scg.Graph()
        matrix = g.cost("k", kernel(g.input("x", X), g.param("a", 1.0, "positive"), g.param("h", 1.0)))
        if jumps_of(g).matrices.kernels.is_semidefinite(matrix):
            proved += 1
            for *x, a, h in np.random.default_rng(0).normal(size=(10, 7)):
                k = kernel(np.array(x), np.exp(a), h)
                if np.isfinite(k).all():
                    assert np.allclose(k, k.T) and np.linalg.eigvalsh(k)[0] >= -1e-9 * abs(k).max(), source
    assert proved > count / 20


@np.errstate(all="ignore")
def test_the_height_of_a_step(count=100):
    leaves = [
        "0.3",
        "y",
        "x",
        "(1.0 * (2 * x > 2))",
        "(1.0 * (x <= 1))",
        "np.sign(x - 1)",
        "(x - 1)",
        "(1.0 * (x > 1))",
    ]
    forms = [
        "{0} + {1}",
        "{0} - {1}",
        "{0} * {1}",
        "{0} * (x - 1)",
        "np.maximum({0}, {1})",
        "np.where(x < 1, {0}, {1})",
    ]
    proved = 0
    for rng in map(random.Random, range(count)):
        source = formula(rng, leaves, forms, rng.randint(1, 4))
        cost, g = eval(f"lambda x, y: {source}"), scg.Graph()
        g.cost("c", cost(*g.stochastic("x", scg.Normal(g.param("t", [0.0, 0.0]), 1))))
        if has_no_jump(scg.surrogate(g)):
            proved += 1
            assert np.allclose(cost(1 - 1e-12, X - 1.2), cost(1 + 1e-12, X - 1.2)), source
    assert proved > count / 10
