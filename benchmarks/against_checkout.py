"""The defaults of this checkout of scg, beside those of another, such as the last release.

python -m benchmarks.against_checkout OTHER [--cpu] [--seeds 3] [--gradients [NAME ...]] [--training [NAME ...]]

Each checkout's `scg` runs in a process of its own, on the models of this one, and the two take turns. The first table
has the variance × time of a gradient, with every `estimator=` and `baseline=` dropped. The second has the median time
to train an example to a target, at each checkout's best learning rate. A gain above 1 is in this checkout's favour.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

import scg
from benchmarks.precision import distances, measure, with_settings
from benchmarks.timing import print_row
from benchmarks.training_tasks import TASKS, best_rate, time_to_target
from benchmarks.workloads import HEADLINE
from examples import mm1_queue

HERE = Path(__file__).parents[1]
GRADIENTS = [*HEADLINE, "mm1_queue"]  # which is an example that does not train


def warm_up():
    """Load the compiler, so that no model's first gradient pays for that. Return the folder that it came from."""
    g = scg.Graph()
    g.cost("c", np.sin(g.stochastic("x", scg.Normal(g.param("loc", 0.0), 1.0))))
    scg.fit(scg.surrogate(g), 2)
    return Path(scg.__file__).resolve().parent


@contextmanager
def running(checkout):
    """Yield `run(function, *arguments)`, which calls a function in a process that has this checkout's `scg`."""
    package = (checkout / "scg").resolve()
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        # The process starts with our path. The link puts the checkout's package on it, without its benchmarks.
        Path(folder, "scg").symlink_to(package)
        with mock.patch.object(sys, "path", [folder, *sys.path]):
            if (loaded := pool.submit(warm_up).result()) != package:
                raise SystemExit(f"The process for {checkout} loaded scg from {loaded}.")
        yield lambda function, *arguments: pool.submit(unless_refused, function, *arguments).result()


def unless_refused(function, *arguments):
    try:
        return function(*arguments)
    except scg.BiasError:
        return None


def default_gradient(name, clock):
    """Return the `Measurement` of a model's default gradient, and the seconds of the first from the declaration on."""
    workload, start = HEADLINE[name]() if name in HEADLINE else None, clock()
    with with_settings():
        s = workload.surrogate() if workload else scg.surrogate(mm1_queue.build(), samples=1000, seed=0)
    s.grad()
    first = clock() - start
    repeats = 2000 if s.samples < 100 and sum(x.size for x in s.params.values()) < 1000 else 200  # if they are cheap
    return measure({name: s.grad}, repeats, clock)[name], first


def pair(form, values):
    return " / ".join(format(value, form) for value in values)


def is_refused(name, results):
    """Return whether either checkout refused a model, and if so print its row."""
    if refusing := [label for label, result in zip(("here", "by the other"), results) if result is None]:
        print_row(name, f"Refused {' and '.join(refusing)}")
    return bool(refusing)


def compare_gradients(name, checkouts, clock):
    results = [run(default_gradient, name, clock) for run in checkouts]
    if not is_refused(name, results):
        (ours, theirs), firsts = zip(*results)
        print_row(
            name,
            f"{distances(ours, theirs).max():.1f}",
            pair(",.1f", (1e6 * ours.seconds, 1e6 * theirs.seconds)),
            pair(".3g", (ours.noise, theirs.noise)),
            f"{theirs.price / ours.price:.3g}",
            f"{min(theirs.totals / ours.totals) * theirs.seconds / ours.seconds:.3g}",
            pair(".2f", firsts),
        )


def compare_training(name, checkouts, clock, seeds):
    rates = [run(best_rate, name, clock) for run in checkouts]
    if not is_refused(name, rates):
        runs = [
            [run(time_to_target, name, rate, seed, clock) for run, rate in zip(checkouts, rates)]
            for seed in range(1, seeds + 1)
        ]
        steps, warm, cold = np.median(runs, axis=0).T
        cells = (cell for x in (warm, cold) for cell in (pair(".3g", x), f"{float(x[1]) / float(x[0]):.2f}"))
        print_row(name, pair(".2g", rates), pair(",.0f", steps), *cells)


def print_head(*columns):
    print()
    print_row(*columns)
    print_row(*["---"] * len(columns))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    parser.add_argument("--cpu", action="store_true", help="count processor time, for a busy machine")
    parser.add_argument("--seeds", type=int, default=3, help="of training, besides the one that picks the rate")
    parser.add_argument("--gradients", nargs="*", choices=GRADIENTS, default=GRADIENTS)
    parser.add_argument("--training", nargs="*", choices=list(TASKS), default=list(TASKS))
    args = parser.parse_args(arguments)
    if not (args.other / "scg" / "__init__.py").is_file():
        parser.error(f"{args.other} is not the root of a checkout: it has no package scg")
    if args.seeds < 1:
        parser.error("--seeds must be at least 1")
    clock = time.process_time if args.cpu else time.perf_counter
    print("A pair is this checkout / the other. Means are apart by so many standard errors, in their worst element.")
    with running(HERE) as ours, running(args.other) as theirs:
        if args.gradients:
            print_head("Gradient", "Apart", "µs", "Variance", "Gain", "In the worst parameter", "First, s")
        for name in args.gradients:
            compare_gradients(name, (ours, theirs), clock)
        if args.training:
            print_head("Training", "Rate", "Steps", "Seconds", "Gain", "With compilation", "Gain")
        for name in args.training:
            compare_training(name, (ours, theirs), clock, args.seeds)


if __name__ == "__main__":
    main()
