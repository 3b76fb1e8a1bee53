"""Declaring graphs, and the errors that a malformed one gets."""

import math

import networkx
import numpy as np
import pytest
from scipy import special, stats

import scg


@pytest.fixture
def g():
    return scg.Graph()


@pytest.fixture
def x(g):
    return g.param("x", np.array([0.5, -1.0, 2.0]))


def test_to_networkx_has_the_named_nodes_and_their_kinds(g, x):
    y = g.deterministic("y", 2 * x + g.input("data", 1))
    z = g.stochastic("z", scg.Normal(np.tanh(y), 1.0))
    g.cost("c", z * x)
    graph = g.to_networkx()
    kinds = {"x": "param", "data": "input", "y": "deterministic", "z": "stochastic", "c": "cost"}
    assert dict(graph.nodes(data="kind")) == kinds
    assert set(graph.edges) == {("x", "y"), ("data", "y"), ("y", "z"), ("z", "c"), ("x", "c")}
    assert networkx.is_directed_acyclic_graph(graph)


def test_to_networkx_marks_edges_between_steps(g):
    g.scan(lambda state, _: (g.stochastic("state", scg.Normal(state, 1.0)), None), g.param("start", 0.0), length=3)
    assert set(g.to_networkx().edges(data="carried")) == {("start", "state", False), ("state", "state", True)}


def test_types(g):
    assert g.param("whole", 3).dtype == np.float64
    assert g.input("count", np.arange(3, dtype=np.uint8)).dtype == np.int64
    single = scg.Graph(np.float32)
    w = single.param("w", np.ones(3))
    assert (w * np.arange(3.0) + np.float64(2) * (w > 0) + single.input("n", 2)).dtype == np.float32


def test_declared_arrays_are_copied(g):
    value, factor = np.ones(2), np.array([2.0, 3.0])
    g.cost("c", g.param("w", value) ** 2 * factor)
    value[:], factor[:] = 5, 7
    np.testing.assert_array_equal(scg.surrogate(g).grad()["w"], [4, 6])


def test_augmented_assignment_rebinds(g, x):
    y = x
    y += 1
    y *= 2
    g.cost("c", y + x)
    assert scg.surrogate(g).value() == pytest.approx(3 * 1.5 + 6)


def assign(x):
    x[0] = 1.0


def add_into_array(x):
    total = np.zeros(3)
    total += x


@pytest.mark.parametrize(
    ("misuse", "replacement"),
    [
        (lambda x: 1 if x[0] > 0 else 0, "np.where"),
        (lambda x: max(x[0], x[1]), "np.maximum"),
        (lambda x: float(x[0]), "astype"),
        (lambda x: math.exp(x[0]), "NumPy's functions"),
        (lambda x: np.ones(3)[np.argmax(x)], "scg.take"),
        (lambda x: [1, 2, 3][np.argmax(x)], "scg.take"),
        (lambda x: np.array([x[0], x[1]]), "scg.array"),
        (lambda x: stats.norm.logpdf(x), "scg's distributions"),
        (lambda x: special.logsumexp(x), "scg.logsumexp"),
        (assign, "np.where"),
        (add_into_array, r"x = x \+ y"),
        (lambda x: x[x > 0], "np.where"),
        (lambda x: np.where(x > 0), "three arguments"),
        (lambda x: np.copyto(np.ones(3), x), "np.where"),
        (lambda x: np.exp(x, out=np.ones(3)), "out="),
        (lambda x: np.add.at(x, 0, 1.0), "one_hot"),
        (lambda x: np.fft.fft(x), "fft"),
        (lambda x: x[: np.argmax(x)], "np.arange"),
        (lambda x: x[x[0]], r"astype\(int\)"),
        (lambda x: x[3], "out of range"),
        (lambda x: x + np.ones(4), r"\(3,\) and \(4,\)"),
        (lambda x: x @ np.ones((4, 2)), "matrix product"),
        (lambda x: x.sum(1), "axis 1"),
        (lambda x: x.reshape(2, 2), "reshape"),
        (lambda x: x + "one", "real numbers"),
        (lambda x: x * 1j, "real numbers"),
        (lambda x: x & x, "Compare first"),
        (lambda x: x + scg.Graph().param("other", 1.0), "another graph"),
    ],
)
def test_what_cannot_be_traced_fails_on_its_line_and_names_the_way_out(x, misuse, replacement):
    with pytest.raises(scg.GraphError, match=replacement) as caught:
        misuse(x)
    assert caught.value.site.file == __file__
    assert caught.value.site.line - misuse.__code__.co_firstlineno in (0, 1, 2)


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda g, x: g.param("x", 1.0), "'x' is taken"),
        (lambda g, x: g.cost(x, x), "name first"),
        (lambda g, x: g.param("p", "text"), "real numbers"),
        (lambda g, x: g.param("p", [[1, 2], [3]]), "not an array"),
        (lambda g, x: g.param("p", np.ma.array([1.0, 2.0], mask=[0, 1])), "masked"),
        (lambda g, x: g.param("p", -1.0, "positive"), "must be in"),
        (lambda g, x: g.param("p", [0.5, 0.6], "simplex"), "sum to 1"),
        (lambda g, x: g.param("p", np.ones((2, 2)), "cholesky"), "lower triangular"),
        (lambda g, x: g.param("p", 1.0, "negative"), "constraint"),
        (lambda g, x: g.stochastic("z", stats.norm()), "scg's distributions"),
        (lambda g, x: g.stochastic("z", scg.Normal(x, 1.0), shape=(2,)), "full shape"),
        (lambda g, x: g.stochastic("z", scg.Normal(x, 1.0), estimator="magic"), "estimator"),
        (lambda g, x: g.stochastic("z", scg.Normal(x, 1.0), baseline="best"), "leave_one_out"),
        (lambda g, x: g.stochastic("z", scg.Normal(x, 1.0), baseline=np.ones(2)), "broadcast"),
        (lambda g, x: scg.Graph().cost("c", x), "another graph"),
        (lambda g, x: scg.Graph().stochastic("z", scg.Normal(x, 1.0)), "another graph"),
        (lambda g, x: scg.Graph(np.float16), "float32"),
        (lambda g, x: scg.Bernoulli(), "exactly one"),
        (lambda g, x: scg.Normal(x[:, None], 1.0).log_prob(x), r"\[None, :\]"),
        (lambda g, x: scg.Normal(x, 1.0).log_prob(np.ones((3, 1))), r"\[None, :\]"),
    ],
)
def test_malformed_declarations(g, x, declare, message):
    with pytest.raises(scg.GraphError, match=message) as caught:
        declare(g, x)
    assert isinstance(caught.value, ValueError)
    assert "test_graph.py" in str(caught.value)


def test_all_pairs_can_be_asked_for(x):
    assert scg.Normal(x[:, None], 1.0).log_prob(x[None, :]).shape == (3, 3)


def test_a_failed_declaration_leaves_the_graph_usable(g, x):
    def step(carry, _):
        g.cost("c", carry)
        raise RuntimeError

    with pytest.raises(RuntimeError):
        g.scan(step, 0.0, length=2)
    g.cost("c", x)
    assert scg.surrogate(g).value() == 1.5


def test_names_are_only_text(g):
    name = 'a"\n%0 = call @abort() {θ}'
    g.cost(name + "c", g.stochastic(name + "z", scg.Normal(g.param(name, 1.0), 1.0)))
    assert scg.surrogate(g).grad() == {name: 1.0}
