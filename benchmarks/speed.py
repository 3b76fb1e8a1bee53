"""scg's calls, beside the same estimator written by hand: `python -m benchmarks.speed [SUITE, MODEL or PATTERN ...]`.

A speed-up is the fastest peer's median time over scg's, in this run. It counts only if scg's gradients
agree with JAX's.
"""

import argparse
import fnmatch
import warnings
from typing import NamedTuple

import jax
import numpy as np

import scg
from benchmarks.peers import RATE, REPEATS, STEPS, peers_of
from benchmarks.timing import median_times, print_row, seconds
from benchmarks.workloads import JAX_ONLY, SUITES, WORKLOADS

BUILDERS = WORKLOADS | JAX_ONLY
CALLS = ["grad", "value_and_grad", "hvp", "estimate", "sample", "fit"]
_CLOSE = 1.5  # A peer whose gradient takes longer than this times the best is not tried for the other calls.


class Row(NamedTuple):
    name: str
    time: float  # of scg's gradient
    peer: str
    first: float  # seconds of the first gradient, from the declaration on
    jax_first: float
    speedups: dict


def scg_calls(s, params):
    return {
        "grad": lambda: s.grad(params),
        "value_and_grad": lambda: s.value_and_grad(params),
        "hvp": lambda: s.hvp(params, params),
        "estimate": lambda: s.estimate(params, repeats=REPEATS),
        "sample": lambda: s.sample(params),
        "fit": lambda: scg.fit(s, STEPS, scg.Adam(RATE), params),
    }


def agree(ours, theirs, draws):
    """Whether two gradients' means agree, for each parameter, along the direction of an independent draw."""
    direction = theirs()
    a, b = (
        np.array(
            [[np.vdot(grad[k], direction[k]) for k in direction] for grad in (call() for _ in range(draws))], float
        )
        for call in (ours, theirs)
    )
    rounding = [1000 * np.finfo(x.dtype).eps * np.vdot(x, x) for x in direction.values()]  # if there is no noise
    return np.all(abs(a.mean(0) - b.mean(0)) <= 6 * np.sqrt((a.var(0) + b.var(0)) / draws) + rounding)


def measure(name, calls=CALLS, rounds=3):
    """Time a workload's calls beside its peers', after checking that the gradients agree."""
    jax.clear_caches()
    w = BUILDERS[name]()
    first = seconds(lambda: w.surrogate().grad())  # with the defaults, and so with their pilots
    ours, peers = scg_calls(w.textbook(), w.params), peers_of(w)
    ours["grad"]()
    jax_first = [seconds(peer["grad"][0]) for peer in peers.values()][0]
    times = median_times({name: peer["grad"][0] for name, peer in peers.items()} | {"scg": ours["grad"]}, rounds)
    if not agree(ours["grad"], peers["jax"]["grad"][0], draws=int(np.clip(0.3 / times["jax"], 20, 1000))):
        raise SystemExit(f"{name}: scg's gradient disagrees with JAX's")
    time = times.pop("scg")
    best, best_jax = min(times, key=times.get), min((x for x in times if x != "torch"), key=times.get)
    close = {best_jax} | {peer for peer in ("torch",) if times.get(peer, np.inf) < _CLOSE * times[best]}
    speedups = {"grad": times[best] / time}
    for call in (x for x in calls if x != "grad"):
        rivals = {(peer, k): way for peer in close for k, way in enumerate(peers[peer][call])} | {"scg": ours[call]}
        try:
            for way in reversed(rivals.values()):
                way()
        except scg.BiasError:  # such as the second derivative of a kink, which the peers get wrong
            speedups[call] = np.nan
            continue
        times = median_times(rivals, rounds)
        speedups[call] = 1 / times.pop("scg") * min(times.values())
    return Row(name, time, best.split(",")[0], first, jax_first, speedups)


def geometric_mean(values):
    return np.exp(np.nanmean(np.log(values)))


def selected(word):
    """Return the names of the workloads in a suite, of a model at all its sizes, or that match a pattern."""
    names = list(SUITES.get(word, ())) or fnmatch.filter(BUILDERS, word) or fnmatch.filter(BUILDERS, f"{word}/*")
    if not names:
        raise SystemExit(f"{word!r} names no model, and none of the suites {list(SUITES)}")
    return names


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=["headline"], help=f"of {list(SUITES)}, or as heston or '*/1/float32'"
    )
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=CALLS)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # the diagnostics of `estimate`
    calls, rows = list(dict.fromkeys(["grad", *args.calls])), []
    print_row("Workload", "grad, µs", "Peer", *calls, "First, s", "JAX's, s")
    print(f"|---|--:|---|{'--:|' * (len(calls) + 2)}")
    for name in (name for x in args.names for name in selected(x)):
        rows.append(row := measure(name, calls, args.rounds))
        ratios = ("refused" if np.isnan(x) else f"{x:.1f}" for x in row.speedups.values())
        print_row(name, f"{1e6 * row.time:,.0f}", row.peer, *ratios, f"{row.first:.2f}", f"{row.jax_first:.2f}")
    for title, summary in (("Geometric mean", geometric_mean), ("Least", np.nanmin)):
        print_row(title, "", "", *(f"{summary([row.speedups[x] for row in rows]):.1f}" for x in calls), "", "")


if __name__ == "__main__":
    main()
