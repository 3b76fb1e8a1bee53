"""Variance × time at default settings, beside Pyro, NumPyro and leave-one-out written by hand in JAX.

    python -m benchmarks.estimators [--trained STEPS] [MODEL ...]

The variance is that of one call's gradient of the negative ELBO, summed over all parameters. Every library
gets the same parameters, float32 and the same number of samples. A row counts only if its mean gradient
agrees with scg's. Exact gradients have no variance, so they are compared by time.
"""

import argparse
from importlib.util import find_spec
from typing import NamedTuple

import jax
import numpy as np

import scg
from benchmarks.latent_models import MODELS, SAMPLES, by_hand_call, graph_of, numpyro_call
from benchmarks.timing import median_times, print_row, seconds

DEFAULT = "scg, default"


class Row(NamedTuple):
    time: float
    variance: float
    exact: bool  # but for rounding

    @property
    def product(self):
        return self.variance * self.time


def flat(gradient):
    return np.concatenate([np.ravel(gradient[name]) for name in sorted(gradient)]).astype(float)


def calls_for(model, params, estimators):
    calls = {}
    for estimator in (None, *estimators):
        s = scg.surrogate(graph_of(model, params, estimator), SAMPLES, seed=0)
        calls[f"scg, {estimator or 'default'}"] = lambda s=s: s.grad(params)
    calls["JAX by hand"] = by_hand_call(model, params)
    for enumerated in (False, True)[: 1 + model.enumerable]:
        kind = "enumerating" if enumerated else "TraceGraph"
        calls[f"NumPyro, {kind}"] = numpyro_call(model, params, enumerated)
        if find_spec("pyro"):
            from benchmarks.latent_models_in_pyro import pyro_call

            calls[f"Pyro, {kind}"] = pyro_call(model, params, enumerated)
    return calls


def draws_of(call, budget):
    """About `budget` seconds of gradients, after half as many in which moving averages warm up."""
    call()
    count = int(np.clip(budget / seconds(call), 30, 1000))
    return np.array([flat(call()) for _ in range(count + count // 2)][count // 2 :])


def measure(name, trained=0, estimators=(), budget=2.0, rounds=3):
    """A row for each library."""
    model = MODELS[name]()
    params = {key: np.asarray(value, np.float32) for key, value in model.params.items()}
    if trained:
        trainer = scg.surrogate(graph_of(model, params, None), SAMPLES, seed=0)
        params = scg.fit(trainer, trained, scg.Adam(0.003)).params
    with jax.enable_x64(False):  # importing the speed benchmark turns it on
        calls = calls_for(model, params, estimators)
        draws = {library: draws_of(call, budget) for library, call in calls.items()}
        times = median_times(calls, rounds)
    direction, rows = flat(calls[DEFAULT]()), {}
    for library, theirs in draws.items():
        a, b = draws[DEFAULT] @ direction, theirs @ direction
        if abs(a.mean() - b.mean()) > 6 * np.sqrt(a.var() / len(a) + b.var() / len(b)) + 1e-3 * abs(a.mean()):
            raise SystemExit(f"{name}: the gradient of {library} disagrees with scg's")
        variance = (theirs - theirs[0]).var(0, ddof=1).sum()
        rows[library] = Row(times[library], variance, variance < 1e-8 * (direction @ direction))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--trained", type=int, default=0, help="steps of Adam before measuring")
    parser.add_argument("--estimators", nargs="*", default=[], help="of scg's, to measure beside the default")
    args = parser.parse_args()
    print_row("Model", "Library", "Time, µs", "Variance", "Variance × seconds", "Over scg's default")
    print("|---|---|--:|--:|--:|--:|")
    for name in args.names:
        rows = measure(name, args.trained, args.estimators)
        own = rows[DEFAULT]
        for library, row in rows.items():
            if row.exact:
                ratio = f"{row.time / own.time:,.1f} in time"
            else:
                ratio = f"{row.product / own.product:,.1f}" if own.product else "∞"
            print_row(name, library, f"{1e6 * row.time:,.0f}", f"{row.variance:.3g}", f"{row.product:.3g}", ratio)


if __name__ == "__main__":
    main()
