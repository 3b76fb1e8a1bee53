"""An (s, S) inventory policy under Poisson demand: `python -m examples.inventory`.

When the stock is below s, pay a fee and order up to S. With whole units, the cost is a staircase in s, and has
no slope to follow. So training orders at random, by a threshold that hardens as it goes.
"""

import matplotlib.pyplot as plt
import numpy as np

import scg
from examples.report import check, save

DEMAND, FEE, HOLDING, BACKLOG = 10.0, 64.0, 1.0, 9.0  # a day; an order; a unit left over, or owed, for a day
DAYS, STEPS = 200, 1000


def stock_cost(stock):
    return np.maximum(HOLDING * stock, -BACKLOG * stock)


def build():
    """The mean cost of a day."""
    g = scg.Graph()
    reorder, top, softness = g.param("reorder", 15.0), g.param("top", 25.0), g.input("softness", 1.0)

    def step(stock, _):
        order = g.stochastic("order", scg.Bernoulli(logits=(reorder - stock) / softness))
        stock = np.where(order, top, stock) - g.stochastic("demand", scg.Poisson(DEMAND))
        g.cost("day", (FEE * order + stock_cost(stock)) / DAYS)
        return stock, None

    g.scan(step, 0.0, length=DAYS)
    return g


def simulate(reorder, top):
    """The same for a hard threshold, in plain NumPy. All policies meet the same demands."""
    stock, total = 0.0, 0.0
    for demand in np.random.default_rng(0).poisson(DEMAND, (DAYS, 200, 1, 1)):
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
        scg.Adam(lambda step: 0.2 * (1 - step / STEPS)),
        inputs=lambda step: {"softness": 2 * 0.1 ** (step / STEPS)},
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
