"""scg beside the rest of a program: Ctrl-C, threads, forks and leaks."""

import gc
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import scg
from tests.support import compiled


def square(g, t):
    g.cost("c", g.stochastic("x", scg.Normal(t, 1.0), estimator="pathwise") ** 2)


def walk(g, t):
    """Takes hours, unless `far` is small."""
    far = g.input("far", 1e15)
    step = lambda x, _: (x + np.exp(g.stochastic("x", scg.Normal(t, 1.0))), None)  # noqa: E731
    g.cost("c", g.scan(step, 0.0, length=10**12, until=lambda x: x > far)[0])


def pairs(g, t):
    x = g.stochastic("x", scg.Normal(t, 1.0), shape=(10**6,))
    g.cost("c", np.cos(x[:, None] - x).sum())


def in_another_process(code, **environment):
    script = f"from tests.runtime.test_citizen import *\n{code}"
    inherited = {name: x for name, x in os.environ.items() if not name.endswith("_NUM_THREADS")}
    return subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120, env=inherited | environment)


def interrupt(call):
    timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        call()
    timer.join()


def test_ctrl_c_stops_calls_that_would_take_hours():
    in_another_process("""
signal.signal(signal.SIGINT, signal.default_int_handler)
for build, samples in ((square, 10**12), (pairs, 1), (walk, 1), (walk, 10**5)):
    s = compiled(build, samples=samples)
    s.programs.value_program
    before = build is walk and s.value(inputs={"far": 5}, seed=1)
    interrupt(s.value)
    interrupt(s.value)
    assert build is not walk or s.value(inputs={"far": 5}, seed=1) == before
""")


def test_the_process_can_end_during_a_daemons_call():
    in_another_process("""
import time
s = compiled(square, samples=10**12)
s.programs.value_program
threading.Thread(target=s.value, daemon=True).start()
time.sleep(0.2)
""")


def test_a_fork_in_the_middle_of_other_threads_work():
    in_another_process("""
import multiprocessing, time
s = compiled(square, samples=10**6)
expected, going = s.grad(seed=1), True
def work():
    while going:
        compiled(square, samples=10**5).grad()
        time.sleep(0.01)
def child():
    assert s.grad(seed=1) == expected == compiled(square, samples=10**6).grad(seed=1)
thread = threading.Thread(target=work)
thread.start()
children = [multiprocessing.get_context("fork").Process(target=child, daemon=True) for _ in range(2)]
for process in children:
    process.start()
    process.join(20)
going = False
assert [process.exitcode for process in children] == [0, 0]
""")


def test_a_fork_never_finds_another_thread_inside_llvm():
    """It would inherit llvmlite's lock. Each stage of a program's life lingers there for a fork to come."""
    in_another_process("""
import multiprocessing, time
from llvmlite.binding.ffi import register_lock_callback
def linger():
    if not inside.is_set():
        inside.set()
        time.sleep(0.2)
def work(stage):
    stage()
    inside.set()
kept = [compiled(square)]
register_lock_callback(linger, lambda: None)
for stage in (lambda: kept[0].programs.gradient_program, lambda: kept[0].grad(), lambda: (kept.clear(), gc.collect())):
    inside = threading.Event()
    thread = threading.Thread(target=work, args=[stage])
    thread.start()
    inside.wait()
    child = multiprocessing.get_context("fork").Process(target=lambda: compiled(square).grad(), daemon=True)
    child.start()
    child.join(30)
    thread.join()
    assert child.exitcode == 0
""")


@pytest.mark.parametrize(
    ("limit", "environment"),
    [
        ("", {"OMP_NUM_THREADS": "1"}),
        ("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", {}),
        ("import threadpoolctl; threadpoolctl.threadpool_limits(1)", {}),
    ],
)
def test_limits_on_threads(limit, environment):
    code = f"{limit}\ncompiled(square, samples=10**6).grad(); print(threading.active_count())"
    assert in_another_process(code, **environment) == "1\n"


def test_threads_may_make_their_first_calls_at_once():
    def calls(s):
        return [lambda: s.estimator("x"), lambda: s.grad(seed=1), lambda: s.hvp({"t": 1}, seed=1), lambda: str(s)] * 2

    expected = [call() for call in calls(compiled(square))]
    with ThreadPoolExecutor(8) as pool:
        for _ in range(3):
            assert list(pool.map(lambda call: call(), calls(compiled(square)), timeout=60)) == expected


def test_a_dropped_surrogate_leaves_nothing_behind():
    def use():
        s = compiled(square, samples=10**5)
        scg.fit(s, 2)
        return [weakref.ref(x) for x in (s.programs.gradient_program, s.graph.context)]

    use()
    threads, remains = threading.active_count(), use()
    gc.collect()
    assert [x() for x in remains] == [None, None] and threading.active_count() == threads


def test_calls_keep_no_objects():
    s = compiled(lambda g, t: g.cost("c", scg.blackbox(abs, g.stochastic("x", scg.Normal(t, 1.0)))), samples=2)
    counts = []
    for _ in range(3):
        for _ in range(1000):
            s.grad()
        gc.collect()
        counts.append(sys.getallocatedblocks())
    assert counts[2] - counts[1] < 100


def test_float32_sums_stay_accurate_over_many_samples():
    """A running float32 sum of them would stall at 2²⁴."""
    cost, gradient = compiled(square, 1.0, np.float32, samples=10**8).value_and_grad()
    assert abs(cost - 2) < 5 * np.sqrt(6e-8) and abs(gradient["t"] - 2) < 5 * np.sqrt(4e-8)
