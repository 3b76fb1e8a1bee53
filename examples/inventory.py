"""An (s, S) inventory policy under continuous demand: `python -m examples.inventory`.

When the stock is below s, pay a fee and order up to S. Along any one path of demands, the cost is a staircase
in s. Its mean is smooth, and the compiler finds the slope from the days on which the stock lands on the threshold.
"""

import matplotlib.pyplot as plt
import numpy as np

import scg
from examples.report import check, save

FEE, HOLDING, BACKLOG = 64.0, 1.0, 9.0  # an order; a unit left over, or owed, for a day
SHAPE, RATE = 4.0, 0.4  # of a day's demand, which is gamma with a mean of 10
DAYS, STEPS = 100, 300


def stock_cost(stock):
    return np.maximum(HOLDING * stock, -BACKLOG * stock)


def build():
    """The mean cost of a day."""
    g = scg.Graph()
    reorder, top = g.param("reorder", 15.0), g.param("top", 25.0)

    def step(stock, _):
        order = stock < reorder
        stock = np.where(order, top, stock) - g.stochastic("demand", scg.Gamma(SHAPE, RATE))
        g.cost("day", (FEE * order + stock_cost(stock)) / DAYS)
        return stock, None

    g.scan(step, top, length=DAYS)
    return g


def simulate(reorder, top):
    """The same in plain NumPy. All policies meet the same demands."""
    stock, total = top, 0.0
    for demand in np.random.default_rng(0).gamma(SHAPE, 1 / RATE, (DAYS, 400, 1, 1)):
        order = stock < reorder
        stock = np.where(order, top, stock) - demand
        total += (FEE * order + stock_cost(stock)) / DAYS
    return total.mean(0)


def plot(reorders, tops, costs, path):
    figure, axes = plt.subplots(layout="constrained")
    mesh = axes.pcolormesh(reorders, tops, costs, cmap="Blues", vmax=1.2 * costs.min())
    figure.colorbar(mesh, label="mean cost of a day", extend="max")
    axes.plot(*np.transpose(path), "C1o-", markevery=[-1], label="scg's descent")
    axes.plot(reorders.flat[costs.argmin()], tops.flat[costs.argmin()], "w*", mec="k", ms=12, label="best of the grid")
    axes.set(xlabel="s: order when the stock is below", ylabel="S: order up to")
    axes.legend()
    return figure


def main():
    s, path = scg.surrogate(build(), samples=128, seed=0), []
    print(s, end="\n\n")
    scg.fit(
        s,
        STEPS,
        scg.Adam(lambda step: 0.5 * (1 - step / STEPS)),
        callback=lambda step, params, cost: path.append((params["reorder"], params["top"])),
    )

    reorders, tops = np.meshgrid(np.arange(0, 17), np.arange(22, 53))
    costs, (reorder, top) = simulate(reorders, tops), path[-1]
    ours = simulate(reorder, top).item()
    save(plot(reorders, tops, costs, path), "inventory")
    claim = f"s = {reorder:.1f}, S = {top:.1f} costs {ours:.2f}, within 0.5% of the grid's best, {costs.min():.2f}"
    check(ours < 1.005 * costs.min(), claim)


if __name__ == "__main__":
    main()
