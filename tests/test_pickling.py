"""Graphs and surrogates in other processes."""

import copy
import gc
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import scg
from scg import pickling
from scg.ir.expr import Primitive
from tests.families import FAMILIES
from tests.support import compiled


def everything():
    g, offset = scg.Graph(), 0.25
    t, table = g.param("t", 0.3, "positive"), g.input("table", np.arange(4.0))

    class Shifted(scg.Normal):
        def __init__(self, loc):
            super().__init__(loc + offset, 1.0)

    def step(total, _):
        k = g.stochastic("k", scg.Categorical(logits=t * table), estimator="score", baseline=scg.MovingAverage())
        seen = scg.blackbox(lambda log, k: log.append(k) or len(log) * offset + 0 * len(repr(g)), k, state=list)
        g.cost("c", table[k] * seen)
        return total + table[k], None

    g.scan(step, 0.0, length=5, until=lambda total: total > 4)
    x = g.stochastic("x", scg.MultivariateNormal(t * np.ones(2), scale_tril=np.eye(2) * t))
    g.cost("d", np.linalg.norm(x) * g.stochastic("y", Shifted(t)) + g.stochastic("b", scg.Bernoulli(logits=t)))
    return g


def test_a_copy_of_a_surrogate_goes_on_where_it_was():
    s = scg.surrogate(everything())
    s.grad()
    copies = pickle.loads(pickle.dumps(s)), copy.deepcopy(s)
    for _ in range(2):
        assert [x.value_and_grad() for x in copies] == [s.value_and_grad()] * 2
    assert str(copies[0]) == str(s)
    with pytest.raises(scg.NumericalError, match="test_pickling.py"):
        copies[0].grad({"t": -1.0})


def test_a_copy_of_a_graph_can_grow():
    g = everything()
    twin = pickle.loads(pickle.dumps(g))
    twin.cost("more", twin.stochastic("z", scg.Normal(twin.param("u", 1.0), 1.0)))
    ours, theirs = (scg.surrogate(x).grad(seed=1) for x in (twin, g))
    assert ours == {"t": pytest.approx(theirs["t"], 1e-12), "u": 1} and list(theirs) == ["t"]


def test_in_a_spawned_process():
    s = scg.surrogate(everything())
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(s.grad, seed=3).result() == s.grad(seed=3)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_draw_apart_unless_the_surrogate_has_a_seed():
    def build(g, t):
        g.cost("c", np.sin(g.stochastic("x", scg.Normal(t, 1.0))))

    context, free, seeded = multiprocessing.get_context("fork"), compiled(build, seed=None), compiled(build)
    queue = context.SimpleQueue()
    child = context.Process(target=lambda: queue.put(free.value()))
    child.start()
    child.join()
    with ProcessPoolExecutor(1, context) as pool:
        sent = [pool.submit(free.value).result() for _ in range(2)]
        assert len({*sent, queue.get(), free.value()}) == 4
        assert pool.submit(seeded.value).result() == seeded.value()


@pytest.mark.parametrize("name", FAMILIES)
def test_every_distribution(name):
    def build(g, t):
        d = FAMILIES[name].ours(*(x + 0 * t for x in FAMILIES[name].rows[0]))
        g.cost("c", d.log_prob(g.stochastic("x", d)))

    s = compiled(build, backend="autograd")
    assert pickle.loads(pickle.dumps(s)).value() == s.value()


def test_a_graph_deeper_than_python_can_recurse():
    g = scg.Graph()
    x = g.param("t", 0.0)
    for _ in range(5000):
        x = x + 1
    g.cost("c", x)
    assert scg.surrogate(pickle.loads(pickle.dumps(g)), backend="autograd").value() == 5000


def test_every_primitive_has_a_name_to_travel_by():
    named = pickling.library_objects()
    unnamed = [x.name for x in gc.get_objects() if issubclass(type(x), Primitive) and id(x) not in named]
    assert [name for name in unnamed if not name.startswith(("sided_", "added_"))] == []  # made on demand, or by tests


def test_another_version_is_refused(monkeypatch):
    data = pickle.dumps(scg.Graph())
    monkeypatch.setattr(pickling, "source_digest", lambda: "another")
    with pytest.raises(scg.GraphError, match="another version"):
        pickle.loads(data)
