"""Each call that users make, on a small and a large graph: `python -m benchmarks.interfaces`.

The model is Bayesian logistic regression with a gamma prior on the weights' precision, and a Bernoulli
indicator of an outlier for each row, which is marginalised.
"""

import numpy as np

import scg
from benchmarks.timing import median_times, seconds


def regression(rows, columns):
    rng, g = np.random.default_rng(0), scg.Graph()
    x, y = g.input("x", rng.normal(size=(rows, columns))), g.input("y", rng.random(rows) < 0.5)
    q = scg.Normal(g.param("loc", np.zeros(columns)), g.param("scale", np.full(columns, 0.1), "positive"))
    q_precision = scg.Gamma(g.param("shape", 2.0, "positive"), 1.0)
    q_outlier = scg.Bernoulli(logits=g.param("outlier", np.full(rows, -2.0)))
    w, precision, outlier = (g.stochastic(name, d) for name, d in zip("wpo", (q, q_precision, q_outlier)))
    g.cost("data", -scg.Bernoulli(logits=(1 - outlier) * (x @ w)).log_prob(y))
    g.cost("weights", scg.kl(q, scg.Normal(0.0, precision**-0.5)))
    g.cost("precision", scg.kl(q_precision, scg.Gamma(1.0, 1.0)))
    g.cost("outliers", scg.kl(q_outlier, scg.Bernoulli(probs=0.05)))
    return g


def calls_on(g):
    s = scg.surrogate(g, samples=64, seed=0)
    params = s.params
    calls = {
        "value": lambda: s.value(params),
        "grad": lambda: s.grad(params),
        "hvp": lambda: s.hvp(params, params),
        "sample": lambda: s.sample(params, names=["w", "o"]),
        "fit, 100 steps": lambda: scg.fit(s, 100),
    }
    for sampling in ("antithetic", "sobol"):
        calls[f"grad, {sampling}"] = scg.surrogate(g, samples=64, seed=0, sampling=sampling).grad
    return calls


def main():
    sizes, columns = [(30, 3), (3001, 97)], []
    for size in sizes:
        calls = calls_on(regression(*size))
        first = {name: seconds(call) for name, call in calls.items()}
        columns.append({name: f"{1e6 * time:,.0f} | {first[name]:.2f}" for name, time in median_times(calls).items()})
    print(
        f"| Call | {' | '.join(f'{rows} × {width}, µs | First call, s' for rows, width in sizes)} |\n|---|{'--:|' * 4}"
    )
    for name in columns[0]:
        print(f"| {name} | {' | '.join(column[name] for column in columns)} |")


if __name__ == "__main__":
    main()
