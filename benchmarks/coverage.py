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
    "tanh(x / 1e-6)": (lambda x: np.tanh(x / 1e-6), 2 * stats.norm.pdf(AT)),
    "exp(x²/3)": (lambda x: np.exp(x * x / 3), 2 * AT * np.sqrt(3) * np.exp(AT**2)),  # with no variance
}
RUNS = [
    ("x > 0", "iid", {}),
    ("cos x", "iid", {}),
    ("x > 0", "antithetic", {}),
    ("cos x", "antithetic", {}),
    ("x > 0", "sobol", {}),
    ("cos x", "sobol", {}),
    ("x > 0", "stratified", {}),
    ("cos x", "auto", {}),
    ("exp x", "auto", {}),
    ("a critic", "auto", {}),
    ("local draws", "auto", {}),
    ("sticking the landing", "auto", {}),
    ("tanh(x / 1e-6)", "auto", {}),
    ("x > 0", "iid", {"repeats": 10, "rtol": 0.03}),
    ("x > 3", "iid", {"rtol": 0.5}),
    ("exp x", "iid", {}),
    ("exp(x²/3)", "iid", {}),
]


def counts(g, t):
    """The third moment of a sum of ten Poisson counts."""
    total = g.scan(lambda x, _: (x + g.stochastic("x", scg.Poisson(t)), None), 0.0, length=10)[0]
    return total**3


def rows(g, t):
    return np.cos(np.ones((20, 4)) @ g.stochastic("x", scg.Normal(t, 0.5), shape=4))


def guide(g, t):
    q = scg.Normal(t, 1.0)
    return q.log_prob(x := g.stochastic("x", q)) + np.cosh(x)


MODELS = {  # on which the default uses a method, with the derivative of their mean
    "a critic": (counts, 10 * (3 * (10 * AT) ** 2 + 6 * 10 * AT + 1)),
    "local draws": (rows, -80 * np.sin(4 * AT) * np.exp(-0.5)),
    "sticking the landing": (guide, np.sinh(AT) * np.exp(0.5)),
}


def surrogate(cost, **options):
    g = scg.Graph()
    t = g.param("t", AT)
    estimator = "score" if ">" in cost else None  # by default a threshold is integrated out, which leaves no noise
    if cost in MODELS:
        g.cost("c", MODELS[cost][0](g, t))
    else:
        g.cost("c", COSTS[cost][0](g.stochastic("x", scg.Normal(t, 1.0), estimator=estimator)))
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
        covered = np.mean([abs(r.grad["t"] - (COSTS | MODELS)[cost][1]) < 1.96 * r.stderr["t"] for r in results])
        rows.append(
            (
                cost,
                s.estimator("x"),
                s.programs.request.sampling,
                options or "",
                covered,
                np.mean([bool(r.doubts) for r in results]),
            )
        )
    print(tabulate(rows, ("cost", "estimator", "sampling", "options", "covered", "doubted"), floatfmt=".1%"))
    s = surrogate("x > 0", samples=1024)
    print("check:", dict(collections.Counter(scg.check(s, seed=k, rtol=0.2).verdict for k in range(args.checks))))


if __name__ == "__main__":
    main()
