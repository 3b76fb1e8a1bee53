"""Seven models at their usual sizes."""

import numpy as np

import scg
from benchmarks.workloads.base import Workload, leave_one_out, weights

rng = np.random.default_rng(0)


def mixed(samples):
    """A coin shifts a normal: score function and pathwise in one small graph."""

    def graph(g, p):
        b = g.stochastic("b", scg.Bernoulli(logits=p["a"]), estimator="score")
        x = g.stochastic("x", scg.Normal(p["m"] + 2 * b, np.exp(p["s"])))
        g.cost("c", (x - 1) ** 2 + scg.softplus(x))

    def by_hand(peer, p):
        b = peer.real(peer.uniform(samples) < peer.sigmoid(peer.hold(p["a"])))
        x = p["m"] + 2 * b + peer.np.exp(p["s"]) * peer.normal(samples)
        cost = (x - 1) ** 2 + peer.softplus(x)
        peer.named((b, x, cost))
        return ((b * p["a"] - peer.softplus(p["a"])) * leave_one_out(peer, cost) + cost).mean()

    return Workload({"a": 0.2, "m": 0.1, "s": -0.3}, samples, "float64", graph, by_hand)


def logistic(samples=50, batch=32, features=31):
    """Bayesian logistic regression, at the sizes of Mohamed et al. (2019)."""
    x = rng.standard_normal((batch, features))  # rows times their labels of ±1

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


def vae(batch=100, pixels=784, hidden=200, latent=20):
    """A Gaussian variational autoencoder, mostly matrix products."""
    images = (rng.random((batch, pixels)) < 0.13).astype("float32")
    params = {
        "w1": weights(rng, pixels, hidden), "b1": weights(rng, hidden),
        "wm": weights(rng, hidden, latent), "ws": weights(rng, hidden, latent),
        "w2": weights(rng, latent, hidden), "b2": weights(rng, hidden),
        "w3": weights(rng, hidden, pixels), "b3": weights(rng, pixels),
    }  # fmt: skip

    def graph(g, p):
        x = g.input("x", images)
        h = np.tanh(x @ p["w1"] + p["b1"])
        q = scg.Normal(h @ p["wm"], np.exp(h @ p["ws"]))
        logits = np.tanh(g.stochastic("z", q) @ p["w2"] + p["b2"]) @ p["w3"] + p["b3"]
        g.cost("nll", -scg.Bernoulli(logits=logits).log_prob(x) / batch)
        g.cost("kl", scg.kl(q, scg.Normal(0.0, 1.0)) / batch)

    def by_hand(peer, p):
        x, lib = peer.array(images), peer.np
        h = lib.tanh(x @ p["w1"] + p["b1"])
        m, s = h @ p["wm"], h @ p["ws"]
        z = m + lib.exp(s) * peer.normal(batch, latent)
        logits = lib.tanh(z @ p["w2"] + p["b2"]) @ p["w3"] + p["b3"]
        kl = 0.5 * (m * m + lib.exp(2 * s) - 1) - s
        nll = peer.softplus(logits) - x * logits
        peer.named((z, nll, kl))
        return (nll.sum() + kl.sum()) / batch

    return Workload(params, 1, "float32", graph, by_hand)


def belief_net(samples=4, batch=100, pixels=784, latent=200):
    """A sigmoid belief net: binary latents, credit per image, leave-one-out baseline."""
    images = (rng.random((batch, pixels)) < 0.13).astype("float32")
    params = {"we": weights(rng, pixels, latent), "be": weights(rng, latent)}
    params |= {"wd": weights(rng, latent, pixels), "bd": weights(rng, pixels)}

    def graph(g, p):
        x = g.input("x", images)
        q = scg.Bernoulli(logits=x @ p["we"] + p["be"])
        z = g.stochastic("z", q, estimator="score")
        g.cost("nll", -scg.Bernoulli(logits=z @ p["wd"] + p["bd"]).log_prob(x) / batch)
        g.cost("log_q", q.log_prob(z) / batch)

    def by_hand(peer, p):
        x = peer.array(images)
        a = x @ p["we"] + p["be"]
        z = peer.real(peer.uniform(samples, batch, latent) < peer.sigmoid(peer.hold(a)))
        log_q = peer.named(peer.named(z) * a - peer.softplus(a)).sum(-1)
        logits = (z.reshape(-1, latent) @ p["wd"] + p["bd"]).reshape(samples, batch, pixels)
        nll = peer.named(peer.softplus(logits) - x * logits).sum(-1)
        return (log_q * leave_one_out(peer, nll + log_q) + nll).mean()

    return Workload(params, samples, "float32", graph, by_hand)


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


def cartpole(samples=256, steps=200):
    """REINFORCE on cart-pole with a linear policy: cost-to-go, leave-one-out baseline."""

    def logit(w, state):
        return sum(w[i] * state[i] for i in range(4))

    def advance(lib, state, push):
        x, speed, angle, spin = state
        cos, sin = lib.cos(angle), lib.sin(angle)
        force = (20 * push - 10 + 0.05 * spin * spin * sin) / 1.1
        turn = (9.8 * sin - cos * force) / (0.5 * (4 / 3 - 0.1 * cos * cos / 1.1))
        pull = force - 0.05 * turn * cos / 1.1
        return x + 0.02 * speed, speed + 0.02 * pull, angle + 0.02 * spin, spin + 0.02 * turn

    def upright(state):
        return (abs(state[0]) < 2.4) & (abs(state[2]) < 0.2095)

    def graph(g, p):
        def step(carry, _):
            state, alive = carry[0], carry[1] * upright(carry[0])
            push = g.stochastic("push", scg.Bernoulli(logits=logit(p["w"], state)), estimator="score")
            g.cost("c", -alive)
            return (advance(np, state, push), alive), None

        start = g.stochastic("start", scg.Uniform(-0.05, 0.05), shape=(4,))
        g.scan(step, (tuple(start[i] for i in range(4)), 1.0), length=steps)

    def by_hand(peer, p):
        def step(carry, noise):
            state, alive = carry[0], carry[1] * peer.real(upright(carry[0]))
            a = logit(p["w"], state)
            push = peer.real(noise < peer.sigmoid(peer.hold(a)))
            return (advance(peer.np, state, push), alive), (push, push * a - peer.softplus(a), -alive)

        start = tuple(0.1 * peer.uniform(samples) - 0.05 for _ in range(4))
        alive = peer.array(np.ones(samples))
        _, (push, log_p, cost) = peer.scan(step, (start, alive), steps, lambda: peer.uniform(samples))
        peer.named((start, push, cost))
        to_go = cost.sum(0) - cost.cumsum(0)
        return (log_p.T * leave_one_out(peer, to_go.T)).sum() / samples

    return Workload({"w": np.array([0.1, 0.5, 2.0, 1.0])}, samples, "float64", graph, by_hand)


WORKLOADS = {
    "mixed_16": lambda: mixed(16),
    "mixed_1e6": lambda: mixed(10**6),
    "logistic": logistic,
    "vae": vae,
    "belief_net": belief_net,
    "asian": asian,
    "cartpole": cartpole,
}
