"""Bayesian regression, by variational inference."""

import numpy as np

import scg
from benchmarks.workloads.base import (
    HEADLINE_RNG,
    Workload,
    kl_to_standard_normal,
    leave_one_out,
    scaled,
    weights,
)


def logistic(samples=50, batch=32, features=31):
    """Bayesian logistic regression, at the sizes of Mohamed et al. (2019)."""
    x = HEADLINE_RNG.standard_normal((batch, features))  # rows times their labels of ±1

    def kl(lib, p):
        return (0.5 * (p["m"] ** 2 + lib.exp(2 * p["s"])) - p["s"]).sum()

    def graph(g, p):
        w = g.stochastic("w", scg.Normal(p["m"], np.exp(p["s"])))
        g.cost("nll", scg.softplus(-(g.input("x", x) @ w)) * (569 / batch))
        g.cost("kl", kl(np, p))

    def by_hand(peer, p):
        w = p["m"] + peer.np.exp(p["s"]) * peer.normal(samples, features)
        return peer.named(peer.softplus(-(peer.named(w) @ peer.array(x.T))) * (569 / batch)).sum() / samples + kl(
            peer.np, p
        )

    return Workload({"m": np.zeros(features), "s": np.zeros(features)}, samples, "float64", graph, by_hand)


def bayesian_net(scale, dtype):
    """A regression net whose weights are drawn for each sample."""
    rng, rows, inputs, hidden, samples = np.random.default_rng(0), scaled(200, scale), 13, 50, 10
    x, y = rng.standard_normal((rows, inputs)), rng.standard_normal(rows)
    params = {"m1": weights(rng, inputs, hidden), "m2": weights(rng, hidden), "b": weights(rng, hidden)}
    params |= {"s1": params["m1"] - 2, "s2": params["m2"] - 2}

    def graph(g, p):
        w1, w2 = (g.stochastic(f"w{k}", scg.Normal(p[f"m{k}"], np.exp(p[f"s{k}"]))) for k in "12")
        g.cost("error", ((np.tanh(g.input("x", x) @ w1 + p["b"]) @ w2 - y) ** 2).sum())
        g.cost(
            "kl", kl_to_standard_normal(np, p["m1"], p["s1"]).sum() + kl_to_standard_normal(np, p["m2"], p["s2"]).sum()
        )

    def by_hand(peer, p):
        lib = peer.np
        w1, w2 = (peer.named(p[f"m{k}"] + lib.exp(p[f"s{k}"]) * peer.normal(samples, *p[f"m{k}"].shape)) for k in "12")
        fitted = (lib.tanh(peer.array(x) @ w1 + p["b"]) @ w2[..., None])[..., 0]
        error = peer.named(((fitted - peer.array(y)) ** 2).sum(1))
        return (
            error.mean()
            + kl_to_standard_normal(lib, p["m1"], p["s1"]).sum()
            + kl_to_standard_normal(lib, p["m2"], p["s2"]).sum()
        )

    return Workload(params, samples, dtype, graph, by_hand)


def hierarchical(scale, dtype):
    """Poisson counts with an effect for each group, which each row looks up."""
    rng, rows, groups, samples = np.random.default_rng(0), scaled(3000, scale), scaled(85, scale), 8
    group, x, y = rng.integers(groups, size=rows), rng.standard_normal((rows, 3)), rng.poisson(2, rows) * 1.0
    params = {"m": weights(rng, groups), "s": np.full(groups, -1), "beta": weights(rng, 3)}

    def graph(g, p):
        effect = g.stochastic("effect", scg.Normal(p["m"], np.exp(p["s"])))
        log_rate = effect[g.input("group", group)] + g.input("x", x) @ p["beta"]
        g.cost("nll", (np.exp(log_rate) - g.input("y", y) * log_rate).sum())
        g.cost("kl", kl_to_standard_normal(np, p["m"], p["s"]).sum())

    def by_hand(peer, p):
        effect = peer.named(p["m"] + peer.np.exp(p["s"]) * peer.normal(samples, groups))
        log_rate = effect[:, peer.array(group)] + peer.array(x) @ p["beta"]
        nll = peer.named((peer.np.exp(log_rate) - peer.array(y) * log_rate).sum(1))
        return nll.mean() + kl_to_standard_normal(peer.np, p["m"], p["s"]).sum()

    return Workload(params, samples, dtype, graph, by_hand)


def spike_and_slab(scale, dtype):
    """Robust regression that selects its features: score-function switches, times pathwise weights."""
    rng, rows, features, samples, df, prior = np.random.default_rng(0), scaled(250, scale), 43, 15, 4, 0.1
    x = rng.standard_normal((rows, features))
    y = x[:, :4].sum(1) + rng.standard_t(df, rows)
    params = {"logits": np.full(features, -1), "m": weights(rng, features), "s": np.full(features, -2), "noise": 0.0}
    log_peak, log_on, log_off = map(float, (scg.StudentT(df).log_prob(0.0), np.log(prior), np.log1p(-prior)))

    def graph(g, p):
        switch, slab = scg.Bernoulli(logits=p["logits"]), scg.Normal(p["m"], np.exp(p["s"]))
        fitted = g.input("x", x) @ (g.stochastic("on", switch) * g.stochastic("w", slab))
        g.cost("nll", -scg.StudentT(df, fitted, np.exp(p["noise"])).log_prob(g.input("y", y)).sum())
        g.cost("kl", scg.kl(switch, scg.Bernoulli(probs=prior)) + switch.mean * scg.kl(slab, scg.Normal(0.0, 1.0)))

    def by_hand(peer, p):
        lib, logits = peer.np, p["logits"]
        probability, log_total = peer.sigmoid(logits), peer.softplus(logits)
        on = peer.named(peer.real(peer.uniform(samples, features) < probability))
        w = peer.named(p["m"] + lib.exp(p["s"]) * peer.normal(samples, features))
        squares = ((on * w) @ peer.array(x.T) - peer.array(y)) ** 2 * (lib.exp(-2 * p["noise"]) / df)
        nll = peer.named((df + 1) / 2 * lib.log1p(squares).sum(1) + rows * (p["noise"] - log_peak))
        kl = (
            probability * (logits - log_on + log_off + kl_to_standard_normal(lib, p["m"], p["s"])) - log_total - log_off
        )
        return ((on @ logits - log_total.sum()) * leave_one_out(peer, nll) + nll).mean() + peer.named(kl).sum()

    return Workload(params, samples, dtype, graph, by_hand)


def mixed_logit(scale, dtype):
    """A panel of choices: each person's tastes vary about a drawn mean, with a drawn scale."""
    rng, people, tasks, options, traits, samples = np.random.default_rng(0), scaled(201, scale), 11, 5, 7, 5
    x, chosen = rng.standard_normal((people, tasks, options, traits)), rng.integers(options, size=(people, tasks, 1))
    shapes = {"mean": (traits,), "spread": (traits,), "taste": (people, traits)}
    params = {f"{k}_{part}": weights(rng, *shapes[k]) + at for k in shapes for part, at in (("m", 0), ("s", -1.5))}

    def graph(g, p):
        q_mean, q_taste = (scg.Normal(p[f"{k}_m"], np.exp(p[f"{k}_s"])) for k in ("mean", "taste"))
        q_spread = scg.LogNormal(p["spread_m"], np.exp(p["spread_s"]))
        population = scg.Normal(g.stochastic("mean", q_mean), g.stochastic("spread", q_spread))
        utility = np.einsum("ptok,pk->pto", g.input("x", x), g.stochastic("taste", q_taste))
        g.cost("nll", -scg.Categorical(logits=utility).log_prob(g.input("chosen", chosen[..., 0])).sum())
        g.cost("local_kl", scg.kl(q_taste, population).sum())
        g.cost("kl", scg.kl(q_mean, scg.Normal(0.0, 1.0)) + scg.kl(q_spread, scg.LogNormal(0.0, 1.0)))

    def by_hand(peer, p):
        lib, shared = peer.np, ("mean", "spread")
        mean, log_spread = (p[f"{k}_m"] + lib.exp(p[f"{k}_s"]) * peer.normal(samples, 1, traits) for k in shared)
        taste = p["taste_m"][:, None] + lib.exp(p["taste_s"])[:, None] * peer.normal(people, samples, traits)
        utility = lib.einsum("ptok,psk->ptos", peer.array(x), taste)
        picked = peer.real(peer.array(chosen) == peer.array(np.arange(options)))[..., None]
        nll = (peer.logsumexp(utility, 2) - (picked * utility).sum(2)).sum((0, 1))
        squares = (lib.exp(2 * p["taste_s"]) + (p["taste_m"] - mean) ** 2) * lib.exp(-2 * log_spread)
        local_kl = (0.5 * (squares - 1) + log_spread - p["taste_s"]).sum((1, 2))
        kl = kl_to_standard_normal(lib, p["mean_m"], p["mean_s"]) + kl_to_standard_normal(
            lib, p["spread_m"], p["spread_s"]
        )
        peer.named((mean, lib.exp(log_spread), taste, nll, local_kl, kl))
        return (nll + local_kl).mean() + kl.sum()

    return Workload(params, samples, dtype, graph, by_hand)


def saturation(scale, dtype):
    """Doses and responses: powers with drawn exponents, and an arctangent."""
    rng, rows, samples = np.random.default_rng(0), scaled(700, scale), 9
    dose, y = rng.uniform(0.1, 3, rows), rng.random(rows)

    def error(lib, x, y, half, slope):
        return lib.log1p((lib.arctan((x / half) ** slope) - y) ** 2)

    def graph(g, p):
        theta = g.stochastic("theta", scg.LogNormal(p["m"], np.exp(p["s"])))
        g.cost("c", error(np, g.input("dose", dose), y, theta[0], theta[1]).sum())

    def by_hand(peer, p):
        theta = peer.named(peer.np.exp(p["m"] + peer.np.exp(p["s"]) * peer.normal(samples, 2)))
        return peer.named(error(peer.np, peer.array(dose), peer.array(y), theta[:, :1], theta[:, 1:]).sum(1)).mean()

    return Workload({"m": np.zeros(2), "s": np.full(2, -2)}, samples, dtype, graph, by_hand)


MODELS = [bayesian_net, hierarchical, spike_and_slab, mixed_logit, saturation]
JAX_ONLY = []
