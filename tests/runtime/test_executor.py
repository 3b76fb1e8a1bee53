"""Workers give the result of one process."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import scg
from scg.ir.ops.host import BLACKBOX
from tests.support import BACKENDS, compiled


def mixed(g, t):
    coin = g.stochastic("coin", scg.Bernoulli(logits=t), estimator="score")
    x = g.stochastic("x", scg.Normal(coin * g.input("shift", np.ones(3)), np.exp(g.param("s", 0.1))))
    g.cost("c", np.cos(x * t))
    g.cost("penalty", t**4)


def simulated(g, t):
    def step(position, _):
        move = g.stochastic("move", scg.Normal(t, 1.0))
        total = scg.blackbox(
            lambda moves, x, rng: moves.append(x) or sum(moves) + rng.random(), move, state=list, rng=True
        )
        g.cost("c", scg.blackbox(lambda x: float(x) ** 2, total))
        return total, None

    g.scan(step, 0.0, length=6, until=lambda position: position > 1)


def evaluated_twice(g, t):
    def step(total, _):
        coin = g.stochastic("coin", scg.Bernoulli(logits=t), estimator="measure_valued")
        g.cost("c", scg.blackbox(lambda x, rng: x + rng.random(), total + coin, rng=True))
        return total + coin, None

    g.scan(step, 0.0, length=4, until=lambda total: total > 1)


def vectorized(g, t):
    x = g.stochastic("x", scg.Normal(t, 1.0))
    g.cost("c", scg.blackbox(lambda x, rng: x * rng.random(len(x)), x, rng=True, vectorized=True))


def assert_close(ours, theirs, rtol=1e-11):
    assert ours.keys() == theirs.keys()
    for name, x in theirs.items():
        np.testing.assert_allclose(ours[name], x, rtol, strict=True)


@pytest.mark.parametrize(
    ("samples", "options"),
    [
        (1, {}),
        (2500, {"backend": "autograd"}),
        (5555, {"sampling": "antithetic"}),
        (4096, {"sampling": "sobol"}),
        (1_500_001, {"dtype": np.float32}),
    ],
)
def test_the_gradient_is_that_of_one_process(samples, options, threads):
    alone, spread = (compiled(mixed, samples=samples, executor=x, **options) for x in (None, threads))
    for _ in range(2):  # with one sample, the second has a moving average
        assert_close(spread.grad({"t": 0.7}), alone.grad({"t": 0.7}), 1e-5 if "dtype" in options else 1e-11)


@pytest.mark.parametrize("kind", ["processes", "cluster"])
def test_every_call_is_spread(kind, request):
    alone, spread = (compiled(mixed, samples=3000, executor=x) for x in (None, request.getfixturevalue(kind)))
    options = {"inputs": {"shift": [1, 2, 3]}, "seed": 5}
    given = {"coin": np.arange(3000) % 2}
    assert spread.value(**options) == pytest.approx(alone.value(**options), 1e-12)
    for call in (
        lambda s: s.grad(**options),
        lambda s: s.hvp({"t": 1.0, "s": 2.0}, **options),
        lambda s: s.sample(given=given, **options),
        lambda s: s.estimate(repeats=20, **options).stderr,
        lambda s: scg.fit(s, 3).params,
    ):
        assert_close(call(spread), call(alone))


def test_the_number_of_workers_changes_no_bit(threads, processes, cluster):
    with ThreadPoolExecutor(1) as one:
        first, *others = (
            compiled(mixed, samples=20_480, executor=x).grad() for x in (one, threads, processes, cluster)
        )
    assert others == [first] * 3


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("build", "samples"), [(simulated, 37), (evaluated_twice, 20), (vectorized, 2600)])
def test_black_boxes(build, samples, backend, processes):
    alone, spread = (compiled(build, samples=samples, backend=backend, executor=x) for x in (None, processes))
    for _ in range(2):
        assert_close(spread.grad(), alone.grad())


def test_few_samples_of_a_black_box_are_shared_out_and_run_once(threads):
    together, calls = threading.Barrier(3, timeout=30), []

    def box(x):
        calls.append(float(x))
        together.wait()
        return x

    s = compiled(
        lambda g, t: g.cost("c", scg.blackbox(box, g.stochastic("x", scg.Normal(t, 1.0)))), samples=6, executor=threads
    )
    s.grad()
    assert len(set(calls)) == len(calls) == 6


def test_the_program_is_sent_and_compiled_once_for_each_worker(processes, monkeypatch):
    def processes_and_copies(seen):
        seen.append(None)
        return np.array([os.getpid(), id(copy)], float)

    copy, sent, submit = [], [], processes.submit
    monkeypatch.setattr(processes, "submit", lambda task: sent.append(task.pickled is not None) or submit(task))
    s = compiled(
        lambda g, t: g.deterministic("where", scg.blackbox(processes_and_copies, [], like=np.ones(2))),
        samples=64,
        executor=processes,
    )
    places = np.unique(np.concatenate([s.sample()["where"] for _ in range(10)]), axis=0)
    assert len(places) == len(set(places[:, 0])) and os.getpid() not in places[:, 0] and sum(sent) <= 8 < len(sent)


def test_a_worker_killed_in_mid_call(cluster, tmp_path):
    home, flag = os.getpid(), tmp_path / "killed"

    def box(x):
        if os.getpid() != home and x > 1.5 and not flag.exists():
            flag.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return np.sin(x)

    def build(g, t):
        g.cost("c", scg.blackbox(box, g.stochastic("x", scg.Normal(t, 1.0))))

    assert_close(compiled(build, samples=200, executor=cluster).grad(), compiled(build, samples=200).grad())
    assert flag.exists()
    cluster.wait_for_workers(2)


def test_a_black_box_may_call_another_surrogate(threads):
    inner = compiled(
        lambda g, t: g.cost("c", scg.blackbox(lambda box: box[0], state=lambda: [1.0])), backend="autograd"
    )
    assert compiled(lambda g, t: g.cost("c", scg.blackbox(inner.value)), executor=threads).value() == 1


def test_a_loop_that_a_black_box_ends_stops_on_the_workers_too(threads, monkeypatch):
    def build(g, t):
        def step(_, __):
            g.cost("c", 1.0)
            return scg.blackbox(lambda seen: seen.append(0) or len(seen) == 3, state=list, like=False), None

        g.scan(step, False, length=5000, until=lambda done: done)

    steps, evaluate = [], type(BLACKBOX).evaluate
    monkeypatch.setattr(type(BLACKBOX), "evaluate", lambda *args: steps.append(0) or evaluate(*args))
    assert compiled(build, samples=4, executor=threads).value() == 3 and len(steps) <= 5 * 4


def test_errors_come_back(processes):
    def build(g, t):
        x = g.stochastic("x", scg.Normal(t, 1.0))
        g.cost("c", scg.blackbox(lambda x, n: 1 / int(n), x, g.input("n", 1)) + np.log(x + g.input("shift", 100.0)))

    s = compiled(build, executor=processes)
    with pytest.raises(ZeroDivisionError):
        s.grad(inputs={"n": 0})
    with pytest.raises(scg.NumericalError, match="log"):
        s.grad(inputs={"shift": 0})
    assert np.isfinite(s.grad()["t"])


def test_what_cannot_be_pickled_needs_threads(threads, processes):
    lock = threading.Lock()

    def build(g, t):
        g.cost("c", t * scg.blackbox(lambda: float(lock.locked())))

    assert compiled(build, executor=threads).value() == 0
    with pytest.raises(scg.GraphError, match="cannot be sent.*lock"):
        compiled(build, executor=processes).value()
