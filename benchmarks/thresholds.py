"""Gradients through thresholds, beside central differences with common random numbers in jitted JAX.

python -m benchmarks.thresholds [--cpu] [NAME ...]

The differences move each parameter 2% up and 2% down. Their bias is not counted against them. A gain above 1 is the
factor by which scg's variance × time is lower. The means agree if they are within 4 standard errors.
"""

import argparse
import itertools
import time

import jax
import numpy as np
from jax.flatten_util import ravel_pytree
from scipy.stats import gmean

import scg
from benchmarks.precision import compiled, distances, flat, measure
from benchmarks.threshold_models import SIZES
from benchmarks.timing import print_row

SAMPLES, REPEATS, STEP = 1024, 200, 0.02
MODELS = {make.__name__: make for make in SIZES}
COLUMNS = "Model", "Slope in", "scg", "Differences", "Agree", "ms", "Variance × time", "Gain"


def coupled_differences(model):
    """Return a call that gives central differences by name. All the shifted runs share one set of draws."""
    centre, unflatten = ravel_pytree(model.params)
    points, seeds = np.vstack([np.diag(sign * STEP * centre) + centre for sign in (1, -1)]), itertools.count()

    @jax.jit
    def slopes(seed):
        def mean_cost(point):
            return model.simulate(unflatten(point), jax.random.key(seed), SAMPLES).mean(dtype=float)

        up, down = jax.vmap(mean_cost)(points).reshape(2, -1)
        return unflatten((up - down) / (2 * STEP * centre))

    return lambda: jax.block_until_ready(slopes(next(seeds)))


def slope_names(params):
    return [
        name + (str(list(index)) if index else "")
        for name, value in sorted(params.items())
        for index in np.ndindex(np.shape(value))
    ]


def compare(title, model, clock):
    """Print a row for each slope, or the reason for a refusal. Return the gains."""
    try:
        calls = {"scg": compiled(model, SAMPLES).grad, "differences": coupled_differences(model)}
        found = measure(calls, REPEATS, clock).values()
    except scg.Error as error:
        print_row(title, f"Refused: {' '.join(str(error).split())}")
        return []
    seconds = np.array([x.seconds for x in found])
    means, variances = (np.transpose([flat(getattr(x, moment)) for x in found]) for moment in ("mean", "variance"))
    errors, prices = np.sqrt(variances / REPEATS), variances * seconds
    for name, mean, error, price, distance in zip(slope_names(model.params), means, errors, prices, distances(*found)):
        print_row(
            title,
            name,
            *(f"{m:.5g} ± {e:.2g}" for m, e in zip(mean, error)),
            f"{'yes' if distance < 4 else 'NO'} ({distance:.1f})",
            "{:.3g} / {:.3g}".format(*1000 * seconds),
            "{:.2g} / {:.2g}".format(*price),
            f"{price[1] / price[0]:.3g}",
        )
    return list(prices[:, 1] / prices[:, 0])


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=f"of {list(MODELS)}")
    parser.add_argument("--cpu", action="store_true", help="count processor time, for a busy machine")
    args = parser.parse_args(arguments)
    clock, gains = time.process_time if args.cpu else time.perf_counter, []
    print(f"{REPEATS} gradients of {SAMPLES} samples. The step is ±{STEP:.0%}. A pair is scg / differences.\n")
    print_row(*COLUMNS)
    print_row(*["---"] * len(COLUMNS))
    with jax.enable_x64(True):
        for make in map(MODELS.get, args.names):
            for size in SIZES[make]:
                gains += compare(f"{make.__name__}, {size}", make(size), clock)
    if gains:
        print(f"\nThe geometric mean of the gains is {gmean(gains):.3g}, without any refused model.")


if __name__ == "__main__":
    main()
