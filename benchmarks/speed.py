"""One gradient from scg, beside the same estimator written by hand: `python -m benchmarks.speed [WORKLOAD ...]`.

A speed-up is the fastest peer's median time over scg's, in this run. It counts only if scg's gradients
agree with JAX's.
"""

import argparse

import numpy as np

import scg
from benchmarks.peers import peer_calls
from benchmarks.timing import median_times, seconds
from benchmarks.workloads import WORKLOADS


def scg_call(w, params):
    g = scg.Graph(np.dtype(w.dtype))
    w.graph(g, {name: g.param(name, value) for name, value in params.items()})
    s = scg.surrogate(g, samples=w.samples, seed=0)
    return lambda: s.grad(params)


def agree(ours, theirs, draws):
    """Per parameter, the two means agree along the direction of an independent draw."""
    direction = theirs()
    a, b = (
        np.array([[np.vdot(grad[k], direction[k]) for k in direction] for grad in (call() for _ in range(draws))])
        for call in (ours, theirs)
    )
    return np.all(abs(a.mean(0) - b.mean(0)) <= 6 * np.sqrt((a.var(0) + b.var(0)) / draws))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    print("| Workload | scg, µs | Fastest peer, µs | Speed-up | First call, s | JAX's first call, s |")
    print("|---|--:|--:|--:|--:|--:|")
    speedups = []
    for name in parser.parse_args().names:
        w = WORKLOADS[name]()
        params = {key: np.asarray(value, w.dtype) for key, value in w.params.items()}
        calls = peer_calls(w, params) | {"scg": scg_call(w, params)}
        first = {peer: seconds(call) for peer, call in calls.items()}
        times = median_times(calls)
        if not agree(calls["scg"], calls["jax"], draws=int(np.clip(0.5 / times["jax"], 20, 1000))):
            raise SystemExit(f"{name}: scg's gradient disagrees with JAX's")
        ours = times.pop("scg")
        best = min(times, key=times.get)
        speedups.append(times[best] / ours)
        cells = [
            f"{1e6 * ours:,.0f}",
            f"{1e6 * times[best]:,.0f} ({best.split()[0].strip(',')})",
            f"{speedups[-1]:.1f}",
        ]
        print(f"| {name} | {' | '.join(cells)} | {first['scg']:.2f} | {first['jax']:.2f} |", flush=True)
    print(f"\nGeometric mean of the speed-ups: {np.exp(np.mean(np.log(speedups))):.1f}")


if __name__ == "__main__":
    main()
