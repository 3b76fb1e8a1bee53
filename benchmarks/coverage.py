"""How often `estimate`'s nominal 95% intervals hold the truth, and `check` fails a correct gradient.

python -m benchmarks.coverage
"""

import argparse
import collections
import warnings

import numpy as np
from scipy import stats
from tabulate import tabulate

import scg

AT = 0.3
COSTS = {  # of x ~ Normal(t, 1), with the derivative of their mean
    "x > 0": (lambda x: x > 0, stats.norm.pdf(AT)),
    "cos x": (np.cos, -np.exp(-0.5) * np.sin(AT)),
    "x > 3": (lambda x: x > 3, stats.norm.pdf(3 - AT)),
    "exp x": (np.exp, np.exp(AT + 0.5)),
    "exp(x²/3)": (lambda x: np.exp(x * x / 3), 2 * AT * np.sqrt(3) * np.exp(AT**2)),  # with no variance
}
RUNS = [
    ("x > 0", "iid", {}),
    ("cos x", "iid", {}),
    ("x > 0", "antithetic", {}),
    ("cos x", "antithetic", {}),
    ("x > 0", "sobol", {}),
    ("cos x", "sobol", {}),
    ("x > 0", "iid", {"repeats": 10, "rtol": 0.03}),
    ("x > 3", "iid", {"rtol": 0.5}),
    ("exp x", "iid", {}),
    ("exp(x²/3)", "iid", {}),
]


def surrogate(cost, **options):
    g = scg.Graph()
    estimator = "score" if ">" in cost else None  # by default a threshold is integrated out, which leaves no noise
    g.cost("c", COSTS[cost][0](g.stochastic("x", scg.Normal(g.param("t", AT), 1.0), estimator=estimator)))
    return scg.surrogate(g, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--checks", type=int, default=100)
    args, rows = parser.parse_args(), []
    warnings.simplefilter("ignore")  # they are counted
    for cost, sampling, options in RUNS:
        s = surrogate(cost, sampling=sampling)
        results = [s.estimate(seed=k, **options) for k in range(args.trials)]
        covered = np.mean([abs(r.grad["t"] - COSTS[cost][1]) < 1.96 * r.stderr["t"] for r in results])
        rows.append(
            (cost, s.estimator("x"), sampling, options or "", covered, np.mean([bool(r.doubts) for r in results]))
        )
    print(tabulate(rows, ("cost", "estimator", "sampling", "options", "covered", "doubted"), floatfmt=".1%"))
    s = surrogate("x > 0", samples=1024)
    print("check:", dict(collections.Counter(scg.check(s, seed=k, rtol=0.2).verdict for k in range(args.checks))))


if __name__ == "__main__":
    main()
