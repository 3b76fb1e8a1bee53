"""Simulations in which a parameter moves a threshold, each written plainly for scg and again in JAX.

`declare(g, p)` writes the model into a graph. `simulate(p, key, n)` returns the costs of n samples in JAX. Its noise
depends on the key alone, so that one key gives common random numbers.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax, random

import scg


class Model(NamedTuple):
    params: dict
    declare: Callable
    simulate: Callable


def ruin(claims):
    """An insurer pays out any reserve above a barrier. The cost is a penalty at ruin, less the dividends until then."""

    def declare(g, p):
        def step(reserve, _):
            reserve = reserve + p["premium"] * g.stochastic("gap", scg.Exponential(1.0))
            dividend = np.maximum(reserve - p["barrier"], 0)
            reserve = reserve - dividend - g.stochastic("claim", scg.LogNormal(-0.3, 0.8))
            g.cost("loss", 50 * (reserve < 0) - dividend)
            return reserve, None

        g.scan(step, 5.0, length=claims, until=lambda reserve: reserve < 0)

    def simulate(p, key, n):
        def step(carry, noise):
            (before, loss), (gap, claim) = carry, noise
            reserve = before + p["premium"] * gap
            dividend = jnp.maximum(reserve - p["barrier"], 0)
            reserve = jnp.where(before < 0, before, reserve - dividend - claim)
            return (reserve, loss + jnp.where(before < 0, 0, 50 * (reserve < 0) - dividend)), None

        a, b = random.split(key)
        noise = random.exponential(a, (claims, n)), jnp.exp(-0.3 + 0.8 * random.normal(b, (claims, n)))
        return lax.scan(step, (jnp.full(n, 5.0), jnp.zeros(n)), noise)[0][1]

    return Model({"premium": 1.3, "barrier": 10.0}, declare, simulate)


def replacement(years):
    """A part is replaced at a set age for 1, or at an earlier failure for 5. The cost is that of a year."""

    def declare(g, p):
        def step(clock, _):
            life = g.stochastic("life", scg.Weibull(2.0, 2.5))
            clock = clock + np.minimum(life, p["age"])
            g.cost("repairs", np.where(life < p["age"], 5.0, 1.0) * (clock < years) / years)
            return clock, None

        g.scan(step, 0.0, until=lambda clock: clock >= years)

    def simulate(p, key, n):
        def step(state):
            count, clock, total = state
            life = 2 * random.exponential(random.fold_in(key, count), (n,)) ** (1 / 2.5)
            clock = clock + jnp.minimum(life, p["age"])
            return count + 1, clock, total + jnp.where(life < p["age"], 5.0, 1.0) * (clock < years) / years

        return lax.while_loop(lambda state: state[1].min() < years, step, (0, jnp.zeros(n), jnp.zeros(n)))[2]

    return Model({"age": 1.7}, declare, simulate)


def deadline(stages):
    """The chance that a project is late. Each of three crews starts a stage once it and its neighbour end the last."""
    due = 1.9 * stages

    def declare(g, p):
        durations = g.stochastic("durations", scg.Exponential(1 / p["mean"]), shape=(stages, 3))
        finish = durations[0]
        for stage in range(1, stages):
            finish = np.maximum(finish, np.roll(finish, 1)) + durations[stage]
        g.cost("late", finish.max() > due)

    def simulate(p, key, n):
        def step(finish, noise):
            return jnp.maximum(finish, jnp.roll(finish, 1, 0)) + p["mean"][:, None] * noise, None

        return lax.scan(step, jnp.zeros((3, n)), random.exponential(key, (stages, 3, n)))[0].max(0) > due

    return Model({"mean": np.array([0.8, 1.0, 1.2])}, declare, simulate)


def balking(customers):
    """The revenue from each arrival at a queue. A customer joins if the service is worth its price and the wait."""

    def declare(g, p):
        def step(wait, _):
            joins = g.stochastic("worth", scg.LogNormal(1.5, 0.5)) > p["price"] + wait
            g.cost("revenue", p["price"] * joins / customers)
            work = wait + np.where(joins, g.stochastic("service", scg.Exponential(p["rate"])), 0)
            return np.maximum(work - g.stochastic("gap", scg.Exponential(1.0)), 0), None

        g.scan(step, 0.0, length=customers)

    def simulate(p, key, n):
        def step(carry, noise):
            (wait, revenue), (worth, (service, gap)) = carry, noise
            joins = worth > p["price"] + wait
            wait = jnp.maximum(wait + jnp.where(joins, service / p["rate"], 0) - gap, 0)
            return (wait, revenue + p["price"] * joins / customers), None

        a, b = random.split(key)
        noise = jnp.exp(1.5 + 0.5 * random.normal(a, (customers, n))), random.exponential(b, (customers, 2, n))
        return lax.scan(step, (jnp.zeros(n), jnp.zeros(n)), noise)[0][1]

    return Model({"price": 2.0, "rate": 1.0}, declare, simulate)


def autocallable(dates):
    """A three-year note on the worse of two shares. It repays with a coupon on the first date that both are above a
    trigger. If there is none, it repays in full unless the worse share ends below 70%.
    """
    dt, rate, factor = 3 / dates, 0.03, np.linalg.cholesky([[1, 0.6], [0.6, 1]])
    times = dt * np.arange(1, dates + 1)
    redemptions, discount = np.exp(-rate * times) * (100 + 8 * times), np.exp(-rate * 3)

    def declare(g, p):
        def step(carry, redemption):
            prices, alive = carry
            z = factor @ g.stochastic("z", scg.Normal(0.0, 1.0), shape=2)
            prices = prices * np.exp((rate - p["vol"] ** 2 / 2) * dt + p["vol"] * np.sqrt(dt) * z)
            called = alive & (prices.min() >= p["trigger"])
            g.cost("early", redemption * called)
            return (prices, alive & ~called), None

        (prices, alive), _ = g.scan(step, (np.full(2, 100.0), True), xs=redemptions)
        g.cost("at maturity", discount * alive * np.where(prices.min() < 70, prices.min(), 100))

    def simulate(p, key, n):
        def step(carry, x):
            (prices, alive, paid), (z, redemption) = carry, x
            prices = prices * jnp.exp((rate - p["vol"] ** 2 / 2) * dt + p["vol"] * np.sqrt(dt) * z)
            called = alive & (prices.min(0) >= p["trigger"])
            return (prices, alive & ~called, paid + redemption * called), None

        start = jnp.full((2, n), 100.0), jnp.ones(n, bool), jnp.zeros(n)
        (prices, alive, paid), _ = lax.scan(step, start, (factor @ random.normal(key, (dates, 2, n)), redemptions))
        return paid + discount * alive * jnp.where(prices.min(0) < 70, prices.min(0), 100)

    return Model({"trigger": 105.0, "vol": 0.25}, declare, simulate)


def auction(bidders):
    """The revenue of a second-price auction with a reserve price. The bids share a common factor."""

    def declare(g, p):
        quality = g.stochastic("quality", scg.LogNormal(0.0, 0.3))
        bids = np.sort(quality * g.stochastic("taste", scg.LogNormal(0.0, 0.5), shape=bidders))
        g.cost("revenue", np.where(bids[-1] >= p["reserve"], np.maximum(bids[-2], p["reserve"]), 0))

    def simulate(p, key, n):
        def step(top, bid):  # quicker than JAX's sort
            return (jnp.maximum(top[0], bid), jnp.maximum(top[1], jnp.minimum(top[0], bid))), None

        z = random.normal(key, (bidders + 1, n))
        (first, second), _ = lax.scan(step, (jnp.zeros(n), jnp.zeros(n)), jnp.exp(0.3 * z[0] + 0.5 * z[1:]))
        return jnp.where(first >= p["reserve"], jnp.maximum(second, p["reserve"]), 0)

    return Model({"reserve": 2.0}, declare, simulate)


SIZES = {
    ruin: (20, 200),
    replacement: (10, 100),
    deadline: (4, 16),
    balking: (50, 500),
    autocallable: (6, 36),
    auction: (3, 30),
}
