"""Memory, growth, Ctrl-C, leaks and workers: `python -m benchmarks.scaling [SECTION ...]`."""

import argparse
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import scg
from benchmarks.timing import median_times, print_row, seconds
from benchmarks.workloads import HEADLINE
from benchmarks.workloads.base import Workload
from benchmarks.workloads.discrete import mixed
from benchmarks.workloads.finance import asian
from scg.runtime.distributed.workers import as_executor


def megabytes(field):
    """`VmRSS` is the memory in use, and `VmHWM` its peak. They need Linux."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def in_a_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def chain(nodes):
    def graph(g, p):
        x = p["t"]
        for k in range(nodes):
            x = g.stochastic(f"x{k}", scg.Normal(np.tanh(x) + p["t"], 1.0))
        g.cost("c", x**2)

    return Workload({"t": 0.3}, 16, "float64", graph, None)


def _cost_of(build, size):
    """Seconds of the first gradient and of a later one, and the megabytes that they add to the peak."""
    before, made = megabytes("VmHWM"), []
    first = seconds(lambda: made.append(build(**size).surrogate()) or made[0].grad())
    return first, min(seconds(made[0].grad) for _ in range(3)), megabytes("VmHWM") - before


def growth():
    print("| Graph | Size | First gradient, s | Later ones, ms | Added memory, MB |\n|---|---|--:|--:|--:|")
    for build, name, sizes in (
        (mixed, "samples", (10**5, 10**7, 10**8)),
        (asian, "steps", (252, 2520)),
        (chain, "nodes", (100, 1000)),
    ):
        for size in sizes:
            first, later, memory = in_a_new_process(_cost_of, build, {name: size})
            print(f"| {build.__name__} | {size:,} {name} | {first:.2f} | {1e3 * later:,.2f} | {memory:.0f} |")


def _gradient(w, library):
    if library == "scg":
        return w.surrogate().grad
    from benchmarks.peers import jax_calls

    return jax_calls(w, "threefry2x32", False)["grad"][0]


def _peaks(name, library):
    """Return the process's peak memory, and what three gradients add to it once the library has run a tiny one."""
    _gradient(mixed(2), library)()
    w = HEADLINE[name]()
    before, call = megabytes("VmHWM"), _gradient(w, library)
    for _ in range(3):
        call()
    return megabytes("VmHWM"), megabytes("VmHWM") - before


def memory():
    print("| Workload | scg's peak, MB | Added | JAX's peak, MB | Added |\n|---|--:|--:|--:|--:|")
    for name in HEADLINE:
        print_row(name, *(f"{x:.0f}" for library in ("scg", "jax") for x in in_a_new_process(_peaks, name, library)))


def start():
    timed = "import time; start = time.perf_counter(); import scg; print(time.perf_counter() - start)"
    times = [float(subprocess.check_output([sys.executable, "-c", timed])) for _ in range(9)]
    print(f"`import scg`: {np.median(times):.2f} s")


def interrupt():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    s, delays = mixed(10**12).surrogate(), []
    s.programs.gradient_program  # noqa: B018, as that compiles
    for wait in np.linspace(0.2, 0.3, 10):
        threading.Timer(wait, os.kill, (os.getpid(), signal.SIGINT)).start()
        begun = time.perf_counter()
        try:
            s.grad()
        except KeyboardInterrupt:
            delays.append(time.perf_counter() - begun - wait)
    print(f"Ctrl-C stops a call of 10¹² samples within {max(delays):.2f} s")


def leaks():
    def after(action, count):
        for _ in range(count):
            action()
        gc.collect()
        return megabytes("VmRSS"), threading.active_count()

    for what, action, count in (
        ("surrogates", lambda: mixed(20_000).surrogate().grad(), 1000),
        ("calls", mixed(16).surrogate().grad, 10**6),
    ):
        (memory, threads), (memory_then, threads_then) = after(action, count // 10), after(action, count)
        print(f"{count:,} {what} add {memory_then - memory:.1f} MB and {threads_then - threads} threads")


def _simulate(x):
    total = 0.0
    for k in range(100_000):
        total += k % 7
    return x * x + 0 * total


def workers():
    from distributed import Client

    def pool(count):
        return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))

    def cluster(count):
        return Client(n_workers=count, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)

    g = scg.Graph()
    g.cost("c", scg.blackbox(_simulate, g.stochastic("x", scg.Normal(g.param("t", 0.3), 1.0))))
    print(
        "| Executor | One worker, s | Two, s | Speed-up | Least call, ms | Each task, ms |\n|---|--:|--:|--:|--:|--:|"
    )
    for name, make in (("`ProcessPoolExecutor`", pool), ("Dask", cluster)):
        times = []
        for count in (1, 2):
            with make(count) as executor:
                slow = scg.surrogate(g, 512, executor=executor)
                times.append(np.median([seconds(slow.grad) for _ in range(6)][1:]))
                if count == 2:
                    quick = mixed(16).surrogate(executor=executor)
                    quick.grad()
                    call = median_times({"call": quick.grad})["call"]
                    task = (
                        min(seconds(lambda: list(as_executor(executor).map(abs, range(200)))) for _ in range(3)) / 200
                    )
        print_row(name, *(f"{x:.2f}" for x in (*times, times[0] / times[1], 1e3 * call, 1e3 * task)))


def main():
    sections = {f.__name__: f for f in (start, growth, memory, interrupt, leaks, workers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(sections), help=f"of {list(sections)}")
    for name in parser.parse_args().names:
        sections[name]()
        print(flush=True)


if __name__ == "__main__":
    main()
