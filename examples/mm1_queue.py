"""How the wait in an M/M/1 queue responds to the service rate: `python -m examples.mm1_queue`.

The mean wait is continuous in the draws, so its gradient is pathwise. Whether a wait is long jumps, so for its
chance the compiler integrates out the gap before each arrival. One graph gives both.
"""

import matplotlib.pyplot as plt
import numpy as np

import scg
from examples.report import check_estimates, save

ARRIVAL, LONG, WARM_UP, CUSTOMERS = 1.0, 1.0, 150, 100

# The steady state's wait is λ / (μ (μ − λ)), and exceeds t with chance λ / μ · exp(−(μ − λ) t). Their slopes in μ:
SLOPES = {
    "mean wait": lambda mu: -ARRIVAL * (2 * mu - ARRIVAL) / (mu * (mu - ARRIVAL)) ** 2,
    "chance of a long wait": lambda mu: -ARRIVAL / mu * np.exp((ARRIVAL - mu) * LONG) * (LONG + 1 / mu),
}


def build():
    g = scg.Graph()
    rate = g.param("rate", 2.0, "positive")

    def step(wait, weight):
        g.cost("mean wait", weight * wait)
        g.cost("chance of a long wait", weight * (wait > LONG))
        service = g.stochastic("service", scg.Exponential(rate))
        gap = g.stochastic("gap", scg.Exponential(ARRIVAL))
        return np.maximum(wait + service - gap, 0), None  # Lindley's recursion

    g.scan(step, 0.0, xs=np.repeat([0, 1 / CUSTOMERS], [WARM_UP, CUSTOMERS]))
    return g


def main():
    g, rates, curve, results = build(), np.linspace(1.5, 3, 4), np.linspace(1.45, 3.05, 100), []
    figure, panels = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    for (cost, slope), axes in zip(SLOPES.items(), panels):
        s = scg.surrogate(g, samples=1000, costs=[cost], seed=0)
        print(s, end="\n\n")
        found = [s.estimate({"rate": rate}) for rate in rates]
        means, errors = np.transpose([(each.grad["rate"], each.stderr["rate"]) for each in found])
        results.append((f"the slope of the {cost}", means, errors, slope(rates)))

        axes.plot(curve, slope(curve), "k", linewidth=0.8, label="formula")
        axes.errorbar(rates, means, 2 * errors, fmt=".", label="scg ± 2 standard errors")
        axes.set(xlabel="service rate", title=f"Slope of the {cost}")
        axes.legend()
    save(figure, "mm1_queue")
    for result in results:
        check_estimates(*result)


if __name__ == "__main__":
    main()
