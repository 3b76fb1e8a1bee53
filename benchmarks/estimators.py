"""Variance × time at default settings, beside Pyro, NumPyro and leave-one-out written by hand in JAX.

    python -m benchmarks.estimators [--trained STEPS] [MODEL ...]

The variance is that of one call's gradient of the negative ELBO, summed over all parameters. Every library
gets the same parameters, float32 and the same number of samples. A row counts only if its mean gradient
agrees with scg's. Exact gradients have no variance, so they are compared by time.
"""

import argparse
from importlib.util import find_spec

import numpy as np

import scg
from benchmarks.latent_models import MODELS, SAMPLES, by_hand_call, graph_of, numpyro_call
from benchmarks.timing import median_times, seconds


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--trained", type=int, default=0, help="steps of Adam before measuring")
    parser.add_argument("--estimators", nargs="*", default=[], help="of scg's, to measure beside the default")
    args = parser.parse_args()
    print(
        "| Model | Library | Time, µs | Variance | Variance × seconds | Over scg's default |\n|---|---|--:|--:|--:|--:|"
    )
    for name in args.names:
        model = MODELS[name]()
        params = {key: np.asarray(value, np.float32) for key, value in model.params.items()}
        if args.trained:
            trainer = scg.surrogate(graph_of(model, params, None), SAMPLES, seed=0)
            params = scg.fit(trainer, args.trained, scg.Adam(0.003)).params
        calls, draws = calls_for(model, params, args.estimators), {}
        for library, call in calls.items():
            call()
            count = int(np.clip(2 / seconds(call), 30, 1000))
            draws[library] = np.array(
                [flat(call()) for _ in range(count + count // 2)][count // 2 :]
            )  # averages warm up
        times, ours = median_times(calls), draws["scg, default"]
        variances = {library: (x - x[0]).var(0, ddof=1).sum() for library, x in draws.items()}
        direction = flat(calls["scg, default"]())
        for library, theirs in draws.items():
            a, b = ours @ direction, theirs @ direction
            if abs(a.mean() - b.mean()) > 6 * np.sqrt(a.var() / len(a) + b.var() / len(b)) + 1e-3 * abs(a.mean()):
                raise SystemExit(f"{name}: the gradient of {library} disagrees with scg's")
            product, own = (variances[key] * times[key] for key in (library, "scg, default"))
            if variances[library] < 1e-8 * (direction @ direction):
                ratio = f"{times[library] / times['scg, default']:,.1f} in time"
            else:
                ratio = f"{product / own:,.1f}" if own else "∞"
            cells = f"{1e6 * times[library]:,.0f} | {variances[library]:.3g} | {product:.3g} | {ratio}"
            print(f"| {name} | {library} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
