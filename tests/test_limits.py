"""Past a limit, a graph is refused before anything large is allocated."""

import numpy as np
import pytest

import scg
from tests.support import BACKENDS, compiled
from tests.test_citizen import in_another_process


def normal(g, t, shape=None):
    return g.stochastic("x", scg.Normal(t, 1.0), shape)


def loop(length):
    return lambda g, t: g.cost("c", g.scan(lambda x, _: (np.sin(x * normal(g, t)), None), 1.0, length=length)[0])


def nested(depth):
    def within(g, x, depth):
        return g.scan(lambda x, _: (within(g, x, depth - 1), None), x, length=1)[0] if depth else 2 * x

    return lambda g, t: g.cost("c", within(g, t, depth))


def wide(g, t):
    g.cost("c", normal(g, t, (10**8,)) ** 2)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, t: g.cost("c", np.sort(normal(g, t, (10**12,)))[0]), "GiB of memory.*node '[xc]'.*1000000000000"),
        (loop(10**12), "GiB of memory.*node 'x'.*1000000000000"),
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
