"""Past a limit, a graph is refused before anything large is allocated."""

import numpy as np
import pytest

import scg
from scg import limits
from scg.backends.native.runtime.program import Native
from tests.runtime.test_citizen import in_another_process
from tests.support import BACKENDS, compiled


def normal(g, t, shape=None):
    return g.stochastic("x", scg.Normal(t, 1.0), shape)


def loop(length):
    return lambda g, t: g.cost("c", g.scan(lambda x, _: (np.sin(x * normal(g, t)), None), 1.0, length=length)[0])


def nested(depth):
    def within(g, x, depth):
        return g.scan(lambda x, _: (within(g, x, depth - 1), None), x, length=1)[0] if depth else 2 * x

    return lambda g, t: g.cost("c", within(g, t, depth))


def wide(g, t):
    g.cost("c", normal(g, t, (10**8,)) ** 4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, t: g.cost("c", np.sort(normal(g, t, (10**12,)))[0]), "GiB of memory.*node '[xc]'.*1000000000000"),
        (loop(10**12), "GiB of memory.*node '[xc]'.*1000000000000"),
        (loop(10**30), "steps, but the limit"),
        (lambda g, t: g.cost("{c}", np.broadcast_to(t, (10**7, 10**7))), "'{c}' has 100,000,000,000,000 elements"),
        (lambda g, t: g.cost("c", scg.one_hot(t > 0, 10**10)), "10,000,000,000 entries"),
        (nested(400), "nested 17 deep"),
    ],
)
def test_refusals(build, message, backend):
    with pytest.raises(scg.GraphError, match=message):
        compiled(build, backend=backend).grad()


def test_the_deepest_nesting_works():
    assert compiled(nested(16)).grad() == {"t": 2}


def test_too_many_samples():
    with pytest.raises(scg.GraphError, match="GiB of memory.*node '[xc]'"):
        compiled(lambda g, t: g.cost("c", normal(g, t)), samples=10**12).sample()
    with pytest.raises(scg.GraphError, match="samples, but the limit"):
        compiled(normal, samples=10**30)


@pytest.mark.parametrize(
    ("limit", "message"), [("NAMED_NODES", "'c19'.* 21 named"), ("OPERATIONS", "'c29'.*operations")]
)
def test_too_many_nodes(limit, message, monkeypatch):
    monkeypatch.setattr(f"scg.limits.{limit}", 20)
    with pytest.raises(scg.GraphError, match=f"{message}.*g.scan"):
        compiled(lambda g, t: [g.cost(f"c{k}", t + k) for k in range(30)])


def test_a_cap_on_the_process_counts():
    in_another_process("""
import resource
from tests.test_limits import wide
resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32))
with pytest.raises(scg.GraphError, match="limit here is 4.0"):
    compiled(wide).grad()
""")


def kernel(function, rows):
    def build(g, t):
        x = g.input("x", np.arange(float(rows)))
        g.cost("c", function(np.exp(-t * np.abs(x[:, None] - x))).sum())

    return build


def log_det(a):
    return np.linalg.slogdet(a)[1]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("function", [log_det, np.linalg.cholesky, np.linalg.inv])
@pytest.mark.parametrize(("rows", "call"), [(10**6, "grad"), (4000, "value")])
def test_a_factorisation_counts_with_its_copies(function, rows, call, backend, monkeypatch):
    monkeypatch.setattr(limits, "free_memory", lambda: 300 * 2**20)  # two matrices of 4,000 rows
    with pytest.raises(scg.GraphError, match="needs .* GiB of memory"):
        getattr(compiled(kernel(function, rows), backend=backend), call)()


def test_what_the_process_holds_counts():
    in_another_process("""
import resource
from tests.test_limits import *
s = compiled(lambda g, t: g.cost("c", normal(g, t)), samples=2**24)
s.sample()
resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32))
held = np.empty(limits.free_memory() - 2**27, np.uint8)
with ThreadPoolExecutor(1) as pool:
    for call in (
        s.sample,
        compiled(normal, samples=2**25, executor=pool).sample,
        compiled(lambda g, t: g.cost("c", g.param("w", np.ones(8000)) * t)).hessian,
    ):
        with pytest.raises(scg.GraphError, match="needs .* of which 0.. are free"):
            call()
del held
assert len(s.sample()["x"]) == 2**24
""")


def test_an_allocation_that_fails_all_the_same_is_a_graph_error(monkeypatch):
    s = compiled(loop(3))
    monkeypatch.setattr(Native, "_call", lambda *_: np.empty(2**60, np.uint8))
    with pytest.raises(scg.GraphError, match="ran out of memory"):
        s.grad()
