"""Black boxes read the caller's variables in any process, and workers keep no more than they need."""

import gc
import multiprocessing
import pickle
import sys
import time
import types
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import scg
from scg.runtime.distributed import workers
from tests import simulator
from tests.support import compiled

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


@pytest.fixture
def forked():
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        pool.submit(int).result()
        yield pool


def boxed(function, executor=None, **options):
    return compiled(lambda g, t: g.deterministic("y", scg.blackbox(function, **options)), executor=executor, samples=8)


def set_targets(monkeypatch, target):
    monkeypatch.setattr(simulator, "TARGET", target)
    monkeypatch.setitem(simulator.SETTINGS["inner"], "target", target)
    monkeypatch.setattr(simulator.Plant, "gain", target)
    monkeypatch.setattr(simulator, "helper", lambda: target)
    monkeypatch.setattr(simulator.with_default, "__defaults__", (target,))
    simulator.TABLE[1] = target


@pytest.mark.parametrize("kind", ["processes", "forked", "cluster"])
def test_a_modules_variables_are_the_callers_in_each_call(kind, request, monkeypatch):
    s = boxed(simulator.everything, request.getfixturevalue(kind), like=np.ones(9), state=simulator.make_state)
    for target in (5.0, -2.0, 0.0):
        set_targets(monkeypatch, target)
        np.testing.assert_array_equal(s.sample()["y"], np.full((8, 9), target))


@pytest.mark.parametrize("kind", ["processes", "forked"])
def test_a_closure_an_argument_and_a_factory_may_change_without_a_new_program(kind, request, monkeypatch):
    def build(g, t):
        box = scg.blackbox(
            lambda state, more: state + more[0] + scale + inner.value(), extra, state=lambda: Local.start
        )
        g.cost("c", box)

    class Local:
        start = 0

    inner = compiled(lambda g, t: g.cost("c", scg.blackbox(simulator.from_global)), backend="autograd")
    scale, extra, pool = 0, [0], request.getfixturevalue(kind)
    s = compiled(build, executor=pool)
    for k in range(3):
        scale, extra[0], Local.start = k, 10 * k, 100 * k
        monkeypatch.setattr(simulator, "TARGET", 1000.0 * k)
        assert s.value() == 1111 * k


def test_a_function_may_wrap_a_callable_object(processes, monkeypatch):  # noqa: F811
    monkeypatch.setattr(simulator, "TARGET", 5.0)
    assert set(boxed(simulator.wraps_an_object, processes).sample()["y"]) == {5.0}


def test_a_pool_that_forks_during_the_first_call(monkeypatch):
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        s = boxed(simulator.from_global, pool)
        for target in (1.0, 2.0):
            monkeypatch.setattr(simulator, "TARGET", target)
            assert set(s.sample()["y"]) == {target}


def test_nothing_is_sent_while_nothing_changes(monkeypatch):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pool.submit(int).result()
        set_targets(monkeypatch, 3.0)
        s, sent, submit = (
            boxed(simulator.everything, pool, like=np.ones(9), state=simulator.make_state),
            [],
            pool.submit,
        )
        s.sample()
        monkeypatch.setattr(pool, "submit", lambda task: sent.append((task.pickled, task.changes)) or submit(task))
        s.sample()
        assert set(sent) == {(None, None)}
        simulator.TABLE[1] = 4
        s.sample()
        assert {pickled for pickled, _ in sent} == {None} and sum(changes is not None for _, changes in sent) == 1


def test_a_change_that_cannot_be_sent_is_refused(processes, monkeypatch):  # noqa: F811
    s = boxed(simulator.from_guarded, processes)
    assert not s.sample()["y"].any()
    monkeypatch.setitem(simulator.GUARDED, "target", 5.0)
    with pytest.raises(scg.GraphError, match="simulator.GUARDED.*cannot be sent"):
        s.sample()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_keeps_what_its_initializer_loaded(method):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method), simulator.load) as pool:
        assert set(boxed(simulator.from_model, pool).sample()["y"]) == {3.0}


def test_a_value_that_a_worker_inherited_may_become_none(monkeypatch):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        monkeypatch.setattr(simulator, "MODEL", 4.0)
        pool.submit(int).result()
        monkeypatch.undo()
        assert set(boxed(simulator.from_model, pool).sample()["y"]) == {-1.0}


def test_a_class_inherits_again_once_its_own_attribute_is_deleted(processes, monkeypatch):  # noqa: F811
    s = boxed(simulator.SmallPlant().read, processes)
    monkeypatch.setattr(simulator.SmallPlant, "gain", 2.0)
    assert set(s.sample()["y"]) == {2.0}
    monkeypatch.undo()
    assert set(s.sample()["y"]) == {0.0}


def test_a_module_that_workers_cannot_import(processes, monkeypatch):  # noqa: F811
    module = types.ModuleType("only_here")
    monkeypatch.setitem(sys.modules, "only_here", module)
    exec("def make(): return lambda: TARGET", vars(module))
    s = boxed(module.make(), processes)
    for module.TARGET in (1.0, 2.0):
        assert set(s.sample()["y"]) == {module.TARGET}


def test_workers_keep_generators_of_their_own(processes):  # noqa: F811
    s = boxed(simulator.noise, processes)
    assert len(np.unique([s.sample()["y"] for _ in range(4)])) == 32


def test_a_pickled_surrogate_takes_the_variables_along(processes, monkeypatch):  # noqa: F811
    s = boxed(simulator.from_global)
    for target in (5.0, 6.0):
        monkeypatch.setattr(simulator, "TARGET", target)
        assert set(processes.submit(s.sample).result()["y"]) == {target}
    data = pickle.dumps(s)
    monkeypatch.setattr(simulator, "TARGET", 7.0)
    assert set(pickle.loads(data).sample()["y"]) == {7.0}


def test_a_pickled_surrogate_does_not_spoil_a_workers_next_call(monkeypatch):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        s = boxed(simulator.from_import, pool)
        assert not s.sample()["y"].any()
        monkeypatch.setattr(simulator, "TARGET", 5.0)
        pool.submit(s.sample).result()
        monkeypatch.undo()
        assert not s.sample()["y"].any()


def jobs_held():
    time.sleep(0.02)
    return set(workers._worker.jobs)


@pytest.mark.parametrize("kind", ["processes", "cluster"])
def test_workers_free_a_program_with_its_surrogate(kind, request):
    def held():
        futures = [workers.as_executor(pool).submit(jobs_held) for _ in range(8)]
        return set().union(*(future.result() for future in futures))

    pool = request.getfixturevalue(kind)
    kept, dropped = (compiled(lambda g, t: g.cost("c", t), executor=pool) for _ in range(2))
    assert kept.value() == dropped.value()
    ours, theirs = (s.programs.value_program.workers.token for s in (kept, dropped))
    assert {ours, theirs} <= held()
    gc.disable()  # a user's loop does not wait for the collector
    try:
        del dropped
        assert any(theirs not in held() for _ in range(50)) and ours in held()
    finally:
        gc.enable()
