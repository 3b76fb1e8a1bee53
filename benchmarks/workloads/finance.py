"""Sensitivities of prices and exposures, by Monte Carlo."""

import numpy as np

import scg
from benchmarks.workloads.base import (
    Workload,
    leave_one_out,
    scaled,
)


def asian(samples=20_000, steps=252):
    """Delta, rho and vega of an Asian call: pathwise through a long loop."""

    def advance(lib, p, carry, noise):
        log_price = carry[0] + (p["r"] - 0.5 * p["v"] ** 2) / steps + p["v"] / steps**0.5 * noise
        return log_price, carry[1] + lib.exp(log_price)

    def payoff(lib, p, total):
        gain = p["s0"] * total / steps - 100
        return lib.exp(-p["r"]) * lib.maximum(gain, lib.zeros_like(gain))

    def graph(g, p):
        def step(carry, _):
            return advance(np, p, carry, g.stochastic("noise", scg.Normal(0.0, 1.0))), None

        g.cost("price", payoff(np, p, g.scan(step, (0.0, 0.0), length=steps)[0][1]))

    def by_hand(peer, p):
        zero = peer.array(np.zeros(samples))
        last, noise = peer.scan(
            lambda carry, noise: (advance(peer.np, p, carry, noise), (noise,)),
            (zero, zero), steps, lambda: peer.normal(samples),
        )  # fmt: skip
        return peer.named((noise, payoff(peer.np, p, last[1])))[1].mean()

    return Workload({"s0": 100.0, "r": 0.05, "v": 0.2}, samples, "float64", graph, by_hand)


def heston(scale, dtype):
    """A smoothed call under stochastic volatility."""
    samples, steps = scaled(2000, scale), 100

    def advance(lib, p, state, first, second):
        log_price, log_variance = state
        deviation = lib.exp(0.5 * log_variance) * steps**-0.5
        shock = p["rho"] * first + lib.sqrt(1 - p["rho"] ** 2) * second
        pull = p["kappa"] * (p["level"] - log_variance) / steps
        return log_price - 0.5 * deviation**2 + deviation * first, log_variance + pull + 0.05 * shock

    def graph(g, p):
        def step(state, _):
            return advance(np, p, state, *g.stochastic("noise", scg.Normal(0.0, 1.0), shape=(2,))), None

        g.cost("price", scg.softplus(20 * (np.exp(g.scan(step, (0.0, -3.0), length=steps)[0][0]) - 1)))

    def by_hand(peer, p):
        zero = peer.array(np.zeros(samples))
        last, (noise,) = peer.scan(
            lambda state, noise: (advance(peer.np, p, state, noise[0], noise[1]), (noise,)),
            (zero, zero - 3), steps, lambda: peer.normal(2, samples),
        )  # fmt: skip
        peer.named(noise)
        return peer.named(peer.softplus(20 * (peer.np.exp(last[0]) - 1))).mean()

    return Workload({"rho": -0.5, "kappa": 2.0, "level": -3.2}, samples, dtype, graph, by_hand)


def autocallable(scale, dtype):
    """Greeks of a note on the worst of three assets, with coupons, an early call and a knock-in: likelihood ratios."""
    samples, dates, assets, dt, coupon = scaled(1001, scale), 13, 3, 0.25, 0.02
    factor, times = np.linalg.cholesky(0.5 + 0.5 * np.eye(assets)), dt * np.arange(1, dates + 1)

    def observe(worst, alive, knocked):
        paid = alive * (coupon * (worst > 0.8) + (worst > 1.05))
        return paid, alive * (worst <= 1.05), knocked | (worst < 0.65)

    def redemption(lib, p, worst, alive, knocked):
        return lib.exp(-p["rate"] * dates * dt) * alive * lib.where(knocked, lib.clip(worst, None, 1.0), 1.0)

    def graph(g, p):
        drift, root = (p["rate"] - 0.5 * p["vol"] ** 2) * dt, dt**0.5 * p["vol"][:, None] * factor

        def step(state, time):
            log_price = g.stochastic("log_price", scg.MultivariateNormal(state[0] + drift, scale_tril=root))
            paid, *flags = observe(np.exp(log_price.min()), *state[1:])
            g.cost("paid", np.exp(-p["rate"] * time) * paid)
            return (log_price, *flags), None

        log_price, *flags = g.scan(step, (np.log(p["spot"]), 1.0, False), times)[0]
        g.cost("redemption", redemption(np, p, np.exp(log_price.min()), *flags))

    def by_hand(peer, p):
        lib, one = peer.np, peer.array(np.ones(samples))
        drift = (p["rate"] - 0.5 * p["vol"][:, None] ** 2) * dt
        root, start = dt**0.5 * p["vol"][:, None] * peer.array(factor), lib.log(p["spot"])[:, None] * one

        def step(state, noise):
            log_price = state[0] + peer.stop_gradient(drift) + peer.stop_gradient(root) @ noise
            paid, *flags = observe(lib.exp(lib.amin(log_price, 0)), *state[1:])
            return (log_price, *flags), (log_price, paid)

        last, (path, paid) = peer.scan(
            step, (peer.stop_gradient(start), one, one < 0), dates, lambda: peer.normal(*start.shape)
        )
        paid = lib.exp(-p["rate"] * peer.array(times[:, None])) * paid
        final = redemption(lib, p, lib.exp(lib.amin(last[0], 0)), *last[1:])
        peer.named((path, paid, final))
        white = lib.linalg.inv(root) @ (path - lib.concatenate([start[None], path[:-1]]) - drift)
        log_p, total = -0.5 * (white**2).sum(1) - lib.log(lib.diag(root)).sum(), paid.sum(0) + final
        return (log_p.T * leave_one_out(peer, (total - paid.cumsum(0) + paid).T)).sum() / samples + total.mean()

    return Workload({"spot": [1.0, 0.97, 1.02], "vol": [0.2, 0.25, 0.3], "rate": 0.03}, samples, dtype, graph, by_hand)


def swap_exposure(scale, dtype):
    """The CVA of a netted book of swaps under Hull-White rates, and its sensitivity to each point of two curves."""
    rng, samples, dates, dt, swaps = np.random.default_rng(0), scaled(251, scale), 21, 0.5, 9
    times, ends = dt * np.arange(1, dates + 1), np.linspace(4, dates - 1, swaps).astype(int)
    notionals, strikes, index = rng.normal(0.5, 1, swaps), rng.normal(0.03, 0.003, swaps), np.arange(dates)[:, None]
    fixed = ((index <= ends) * strikes * dt + (index == ends)) @ notionals
    book = np.diag((index < ends) @ notionals) - (index < index.T) * fixed  # on each date, in bonds of each maturity
    params = {"zero": np.full(dates, 0.03), "hazard": np.full(dates, 0.02), "pull": 0.1, "vol": 0.01}

    def transition(lib, p):
        return lib.exp(-p["pull"] * dt), p["vol"] * lib.sqrt(-lib.expm1(-2 * p["pull"] * dt) / (2 * p["pull"]))

    def losses(lib, p, t, book, x):
        spans = lib.concatenate([t[None], lib.clip(t - t[:, None], 0, None)])  # from today, then from each date
        loading = -lib.expm1(-p["pull"] * spans) / p["pull"]
        convexity = 0.5 * (p["vol"] / p["pull"]) ** 2 * (spans - loading - 0.5 * p["pull"] * loading**2)
        level = -p["zero"] * t - convexity[0]
        bonds = lib.exp(level - level[:, None] + convexity[1:] - loading[1:] * x[..., None])
        exposure = lib.exp(level - dt * (x.cumsum(-1) - 0.5 * x)) * lib.clip((book * bonds).sum(-1), 0, None)
        return 0.6 * exposure * lib.exp(-dt * p["hazard"].cumsum(0)) * lib.expm1(dt * p["hazard"])

    def graph(g, p):
        decay, sigma = transition(np, p)
        x = g.scan(lambda x, _: (g.stochastic("x", scg.Normal(decay * x, sigma)),) * 2, 0.0, length=dates)[1]
        g.cost("loss", losses(np, p, times, g.input("book", book), x))

    def by_hand(peer, p):
        decay, sigma = transition(peer.np, p)

        def step(x, noise):
            x = decay * x + sigma * noise
            return x, (x,)

        (x,) = peer.scan(step, peer.array(np.zeros(samples)), dates, lambda: peer.normal(samples))[1]
        return peer.named(losses(peer.np, p, peer.array(times), peer.array(book), peer.named(x).T)).sum() / samples

    return Workload(params, samples, dtype, graph, by_hand)


MODELS = [heston, autocallable, swap_exposure]
JAX_ONLY = []
