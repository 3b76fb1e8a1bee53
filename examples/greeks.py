"""Delta, vega and gamma of European, digital, Asian and barrier calls: `python -m examples.greeks`.

Differentiating along a path gives 0 for a digital's Greeks and for every gamma, and misses the paths that a barrier
knocks out. The compiler finds each jump or kink, and adds the term for the paths that cross it.
"""

from functools import partial

import matplotlib.pyplot as plt
import numpy as np
from scipy.special import roots_legendre
from scipy.stats import norm, sem

import scg
from examples.report import check_estimates, save

STRIKE, BARRIER, RATE, VOLATILITY = 100.0, 130.0, 0.05, 0.2
DATES = 12  # monthly, until the options expire in a year
PAYOFFS = {
    "European": lambda path: np.maximum(path[-1] - STRIKE, 0),
    "digital": lambda path: path[-1] > STRIKE,
    "Asian": lambda path: np.maximum(np.exp(np.log(path).mean()) - STRIKE, 0),  # geometric, as that has a formula
    "barrier": lambda path: np.maximum(path[-1] - STRIKE, 0) * (path.max() < BARRIER),  # up and out
}


def build(payoff):
    g = scg.Graph()
    spot, volatility = g.param("spot", STRIKE, "positive"), g.param("volatility", VOLATILITY, "positive")
    z = g.stochastic("z", scg.Normal(0.0, 1.0), shape=DATES)
    path = spot * np.exp(np.cumsum((RATE - volatility**2 / 2) / DATES + volatility * z / np.sqrt(DATES)))
    g.cost("payoff", np.exp(-RATE) * payoff(path))
    return g


def simulated_greeks(s, spots, repeats=1000):
    """Independent estimates of each Greek, with a row for each spot."""
    slopes = [[s.grad({"spot": spot}) for _ in range(repeats)] for spot in spots]
    return {
        "delta": [[slope["spot"] for slope in row] for row in slopes],
        "vega": [[slope["volatility"] for slope in row] for row in slopes],
        "gamma": [[s.hvp({"spot": 1.0}, {"spot": spot})["spot"] for _ in range(repeats)] for spot in spots],
    }


def black_scholes(spot, volatility, times=(1.0,), digital=False):
    """The price of a call on the geometric average over the times. Its logarithm is normal, like that of a price."""
    mean = np.log(spot) + (RATE - volatility**2 / 2) * np.mean(times)
    spread = volatility * np.sqrt(np.minimum.outer(times, times).mean())
    d2 = (mean - np.log(STRIKE)) / spread
    call = np.exp(mean + spread**2 / 2) * norm.cdf(d2 + spread) - STRIKE * norm.cdf(d2)
    return np.exp(-RATE) * (norm.cdf(d2) if digital else call)


def barrier_by_quadrature(spot, volatility):
    """The price of the barrier call, by integrating over each date's log-price from the last date back."""
    nodes, weights = roots_legendre(150)

    def below_barrier(lowest):
        half = np.log(BARRIER / lowest) / 2
        return np.log(lowest) + half * (nodes + 1), half * weights

    def expected(start, ends, weighted_values):
        mean = start[:, None] + (RATE - volatility**2 / 2) / DATES
        return norm.pdf(ends, mean, volatility / np.sqrt(DATES)) @ weighted_values

    ends, widths = below_barrier(STRIKE)
    weighted_values = widths * (np.exp(ends) - STRIKE)
    starts, widths = below_barrier(STRIKE / 4)
    for _ in range(DATES - 1):
        ends, weighted_values = starts, widths * expected(starts, ends, weighted_values)
    return np.exp(-RATE) * expected(np.log(spot), ends, weighted_values)


PRICES = {
    "European": black_scholes,
    "digital": partial(black_scholes, digital=True),
    "Asian": partial(black_scholes, times=np.arange(1, DATES + 1) / DATES),
    "barrier": barrier_by_quadrature,
}


def exact_greeks(price, spots, h=1e-4):
    """Central differences of an exact price."""
    down, middle, up = (price(spots * (1 + shift), VOLATILITY) for shift in (-h, 0, h))
    return {
        "delta": (up - down) / (2 * spots * h),
        "vega": (price(spots, VOLATILITY + h) - price(spots, VOLATILITY - h)) / (2 * h),
        "gamma": (up - 2 * middle + down) / (spots * h) ** 2,
    }


def main():
    spots, curve, results = np.linspace(80, 120, 5), np.linspace(70, 130, 61), []
    figure, rows = plt.subplots(len(PAYOFFS), 3, figsize=(10, 10), layout="constrained")
    for (option, payoff), row in zip(PAYOFFS.items(), rows):
        s = scg.surrogate(build(payoff), samples=1000, seed=0)
        print(f"{option}: {s}", end="\n\n")
        exact, curves = (exact_greeks(PRICES[option], at) for at in (spots, curve))
        found = simulated_greeks(s, spots)
        for (greek, estimates), axes in zip(found.items(), row):
            # Where the compiler integrates all the noise out, only the error of the differences is left.
            means, errors = np.mean(estimates, 1), np.maximum(sem(estimates, 1), 1e-5 * abs(exact[greek]).max())
            results.append((f"the {option} {greek}", means, errors, exact[greek]))
            axes.plot(curve, curves[greek], "k", linewidth=0.8, label="exact")
            axes.errorbar(spots, means, 2 * errors, fmt=".", label="scg ± 2 standard errors")
            axes.set_title(f"{option} {greek}")
    figure.supxlabel("spot")
    figure.legend(*rows[0, 0].get_legend_handles_labels(), loc="outside upper right", ncols=2)
    save(figure, "greeks")
    for result in results:
        check_estimates(*result)


if __name__ == "__main__":
    main()
