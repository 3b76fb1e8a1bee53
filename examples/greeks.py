"""Delta, vega and gamma of European, digital and Asian calls: `python -m examples.greeks`.

Differentiating along a path gives 0 for a digital's Greeks, and for every gamma. The compiler sees the jump or
the kink, and uses the score function there. For that, the parameters must be inside the distribution.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import norm, sem

import scg
from examples.report import check_estimates, save

STRIKE, RATE, VOLATILITY = 100.0, 0.05, 0.2  # the options expire in a year
OPTIONS = {"European": (1, False), "digital": (1, True), "Asian": (12, False)}  # dates averaged; is it digital?


def build(dates, digital):
    """The discounted payoff. The average is geometric, as that has a formula."""
    g = scg.Graph()
    spot, volatility = g.param("spot", STRIKE, "positive"), g.param("volatility", VOLATILITY, "positive")

    def step(last, _):
        law = scg.Normal(last + (RATE - volatility**2 / 2) / dates, volatility / np.sqrt(dates))
        log_price = g.stochastic("log_price", law)
        return log_price, log_price

    _, path = g.scan(step, np.log(spot), length=dates)
    average = np.exp(path.mean())
    g.cost("payoff", np.exp(-RATE) * (average > STRIKE if digital else np.maximum(average - STRIKE, 0)))
    return g


def simulated_greeks(s, spot):
    """Each with its standard error."""
    first = s.estimate({"spot": spot})
    gammas = [s.hvp({"spot": 1.0}, {"spot": spot})["spot"] for _ in range(100)]
    delta, vega = ((first.grad[name], first.stderr[name]) for name in ("spot", "volatility"))
    return delta, vega, (np.mean(gammas), sem(gammas))


def exact_greeks(dates, digital, spot, h=1e-4):
    """Differences of the Black-Scholes price. The logarithm of a geometric average is normal, like that of a price."""

    def price(spot, volatility=VOLATILITY):
        times = np.arange(1, dates + 1) / dates
        mean = np.log(spot) + (RATE - volatility**2 / 2) * times.mean()
        spread = volatility * np.sqrt(np.minimum.outer(times, times).mean())
        d2 = (mean - np.log(STRIKE)) / spread
        call = np.exp(mean + spread**2 / 2) * norm.cdf(d2 + spread) - STRIKE * norm.cdf(d2)
        return np.exp(-RATE) * (norm.cdf(d2) if digital else call)

    down, up, dh = price(spot * (1 - h)), price(spot * (1 + h)), spot * h
    vega = (price(spot, VOLATILITY + h) - price(spot, VOLATILITY - h)) / (2 * h)
    return (up - down) / (2 * dh), vega, (up - 2 * price(spot) + down) / dh**2


def main():
    spots, curve, results = np.linspace(80, 120, 5), np.linspace(70, 130, 100), []
    figure, rows = plt.subplots(3, 3, figsize=(10, 8), sharex=True, layout="constrained")
    for (option, terms), row in zip(OPTIONS.items(), rows):
        s = scg.surrogate(build(*terms), samples=10_000, seed=0)
        print(f"{option}: {s}", end="\n\n")
        found = np.array([simulated_greeks(s, spot) for spot in spots])
        for k, (greek, axes) in enumerate(zip(["delta", "vega", "gamma"], row)):
            means, errors = found[:, k].T
            results.append((f"the {option} {greek}", means, errors, exact_greeks(*terms, spots)[k]))
            axes.plot(curve, exact_greeks(*terms, curve)[k], "k", linewidth=0.8, label="Black-Scholes")
            axes.errorbar(spots, means, 2 * errors, fmt=".", label="scg ± 2 standard errors")
            axes.set_title(f"{option} {greek}")
    figure.supxlabel("spot")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=2)
    save(figure, "greeks")
    for result in results:
        check_estimates(*result)


if __name__ == "__main__":
    main()
