"""Variance × time of scg's default gradient, beside the best estimator that an expert derives by hand in jitted JAX.

python -m benchmarks.efficiency [--cpu] [--explain] [NAME ...]

scg gets each model as a practitioner first writes it. Where the expert has several estimators, the best in this run
counts. A gain above 1 is the factor by which scg's variance × time is lower. Compiling and fitting are not timed.
"""

import argparse
import time

import jax
from scipy.stats import gmean

import scg
from benchmarks.experts import SIZES
from benchmarks.experts.base import jitted
from benchmarks.precision import compiled, distances, measure
from benchmarks.timing import print_row

MODELS = {make.__name__: make for make in SIZES}
COLUMNS = "Model", "Best expert", "Agree", "µs", "Variance", "Gain"
AGREEMENT = 6  # standard errors, in the worst of up to 10,000 elements
LARGEST_GAIN = 100  # that counts in the mean, which an exact gradient would otherwise decide


def beside_experts(model, calls, **options):
    """Return the measurements of `calls` and of the model's experts, by label, and the label of the best expert."""
    experts = {label: jitted(expert, model.params) for label, expert in model.experts.items()}
    found = measure(calls | experts, model.repeats, **options)
    return found, min(experts, key=lambda label: found[label].price)


def compare(title, model, clock, explain):
    """Print a model's row. Return the gain, which is 0 if scg refuses the model or any two means disagree."""
    try:
        s = compiled(model, model.samples)
        found, best = beside_experts(model, {"scg": s.grad}, clock=clock)
    except scg.Error as error:
        print_row(title, f"Refused: {' '.join(str(error).split())}")
        return 0.0
    ours, theirs = found["scg"], found[best]
    distance, gain = max(distances(x, theirs).max() for x in found.values()), theirs.price / ours.price
    print_row(
        title,
        best,
        f"{'yes' if distance < AGREEMENT else 'NO'} ({distance:.1f})",
        f"{1e6 * ours.seconds:,.0f} / {1e6 * theirs.seconds:,.0f}",
        f"{ours.noise:.2g} / {theirs.noise:.2g}",
        f"{gain:.3g}",
    )
    if explain:
        print(f"\n{s}\n")
    return gain if distance < AGREEMENT else 0.0


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=f"of {list(MODELS)}")
    parser.add_argument("--cpu", action="store_true", help="count processor time, for a busy machine")
    parser.add_argument("--explain", action="store_true", help="print each surrogate, with the methods that it uses")
    args = parser.parse_args(arguments)
    if unknown := set(args.names) - set(MODELS):
        parser.error(f"{sorted(unknown)} are not among {list(MODELS)}")
    clock = time.process_time if args.cpu else time.perf_counter
    print("A pair is scg / expert. The variance is that of a call, in the geometric mean over the parameters.\n")
    print_row(*COLUMNS)
    print_row(*["---"] * len(COLUMNS))
    with jax.enable_x64(True):
        gains = [
            min(compare(f"{name}, {size}", MODELS[name](size), clock, args.explain), LARGEST_GAIN)
            for name in args.names
            for size in SIZES[MODELS[name]]
        ]
    print(f"\nThe geometric mean of the gains, each counted as {LARGEST_GAIN} at most, is {gmean(gains):.3g}.")
    print(f"The least is {min(gains):.3g}.")


if __name__ == "__main__":
    main()
