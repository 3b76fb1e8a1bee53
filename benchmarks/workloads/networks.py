"""Neural networks and embeddings, with noise in their weights, their inputs or their batches."""

import numpy as np

import scg
from benchmarks.workloads.base import (
    Workload,
    named_weights,
    scaled,
    weights,
)


def attention(scale, dtype):
    """Self-attention and layer norm, after multiplicative noise."""
    rng, batch, length, width = np.random.default_rng(0), scaled(9, scale), 27, 36
    x = rng.standard_normal((batch, length, width))
    params = {name: weights(rng, width, width) for name in "qkvo"} | {"s": -2.0}

    def error(lib, logsumexp, p, h):
        scores = (h @ p["q"]) @ lib.swapaxes(h @ p["k"], -1, -2) / width**0.5
        h = h + lib.exp(scores - logsumexp(scores, -1)[..., None]) @ (h @ p["v"])
        h = h - h.mean(-1)[..., None]
        return (lib.tanh((h / lib.sqrt((h**2).mean(-1)[..., None] + 1e-5)) @ p["o"]) ** 2).sum()

    def graph(g, p):
        noise = g.stochastic("noise", scg.Normal(1.0, np.exp(p["s"])), shape=x.shape)
        g.cost("c", error(np, scg.logsumexp, p, g.input("x", x) * noise))

    def by_hand(peer, p):
        noise = peer.named(1 + peer.np.exp(p["s"]) * peer.normal(*x.shape))
        return peer.named(error(peer.np, peer.logsumexp, p, peer.array(x) * noise))

    return Workload(params, 1, dtype, graph, by_hand)


def factorisation(scale, dtype):
    """Ratings, from embeddings of users and items."""
    rng, ratings, users, items = np.random.default_rng(0), scaled(5000, scale), scaled(300, scale), scaled(200, scale)
    user, item, y = rng.integers(users, size=ratings), rng.integers(items, size=ratings), rng.standard_normal(ratings)
    params = {"u": weights(rng, users, 21), "v": weights(rng, items, 21), "s": -2.0}

    def graph(g, p):
        u, v = (g.stochastic(f"{k}_drawn", scg.Normal(p[k], np.exp(p["s"]))) for k in "uv")
        g.cost("error", (((u[g.input("user", user)] * v[g.input("item", item)]).sum(1) - y) ** 2).sum())

    def by_hand(peer, p):
        u, v = (peer.named(p[k] + peer.np.exp(p["s"]) * peer.normal(*p[k].shape)) for k in "uv")
        return peer.named((((u[peer.array(user)] * v[peer.array(item)]).sum(1) - peer.array(y)) ** 2).sum())

    return Workload(params, 1, dtype, graph, by_hand)


def moment_matching(scale, dtype):
    """A generator trained by kernel MMD, with three bandwidths: all pairwise distances."""
    rng, points, size, hidden = np.random.default_rng(0), scaled(255, scale**0.5), 7, 33
    data = 0.5 + rng.standard_normal((points + 12, size))
    params = {
        k: 5 * v for k, v in named_weights(rng, w0=(5, hidden), b0=(hidden,), w1=(hidden, size), b1=(size,)).items()
    }

    def discrepancy(lib, squares, p, z, y):
        def kernel(a, b):
            d = squares(a, b)
            return sum(lib.exp(-d / (2 * width**2)) for width in (1.0, 2.0, 4.0)).mean()

        x = lib.tanh(z @ p["w0"] + p["b0"]) @ p["w1"] + p["b1"]
        return kernel(x, x) - 2 * kernel(x, y)

    def graph(g, p):
        def squares(a, b):
            return ((a[:, None, :] - b[None, :, :]) ** 2).sum(-1)

        z = g.stochastic("z", scg.Normal(0.0, 1.0), shape=(points, 5))
        g.cost("mmd", discrepancy(np, squares, p, z, g.input("data", data)))

    def by_hand(peer, p):
        jnp = peer.np

        def squares(a, b):
            return (a**2).sum(1)[:, None] + (b**2).sum(1) - 2 * a @ b.T

        return peer.named(discrepancy(jnp, squares, p, peer.named(peer.normal(points, 5)), peer.array(data)))

    return Workload(params, 1, dtype, graph, by_hand, jax_only=True)


def knowledge_graph(scale, dtype):
    """TuckER: a big table, a small drawn batch, negatives from a skewed law, and an einsum of four operands."""
    rng, entities, facts, batch, wrong = np.random.default_rng(0), scaled(10_000, scale), scaled(30_000, scale), 63, 5
    triples = rng.integers([entities, 37, entities], size=(facts, 3))
    popularity = np.arange(1, entities + 1) ** -0.75
    popularity /= popularity.sum()
    params = {
        k: 5 * v for k, v in named_weights(rng, entity=(entities, 31), relation=(37, 11), core=(31, 11, 31)).items()
    }
    signs = np.array([-1.0] + [1.0] * wrong)

    def graph(g, p):
        rows = g.stochastic("rows", scg.Categorical(logits=np.zeros(facts)), shape=(batch,))
        head, relation, tail = g.input("triples", triples)[rows].T
        negatives = g.stochastic("negatives", scg.Categorical(probs=popularity), shape=(batch, wrong))
        tails = p["entity"][np.concatenate([tail[:, None], negatives], axis=1)]
        scores = np.einsum("irj,bi,br,bnj->bn", p["core"], p["entity"][head], p["relation"][relation], tails)
        g.cost("loss", scg.softplus(signs * scores).mean())

    def by_hand(peer, p):
        jax, jnp = peer.jax, peer.np
        rows = peer.named(jax.random.randint(peer.split(), (batch,), 0, facts, "int32"))
        head, relation, tail = peer.array(triples)[rows].T
        cumulative = peer.array(popularity.cumsum()[:-1])
        negatives = peer.named(jnp.searchsorted(cumulative, peer.uniform(batch, wrong), method="scan_unrolled"))
        found = p["entity"][jnp.concatenate([head[:, None], tail[:, None], negatives], axis=1)]
        mixed = (found[:, 0] @ p["core"].reshape(31, -1)).reshape(batch, 11, 31)
        query = (mixed * p["relation"][relation][:, :, None]).sum(1)
        return peer.named(peer.softplus(peer.array(signs) * (query[:, None] * found[:, 1:]).sum(2)).mean())

    return Workload(params, 1, dtype, graph, by_hand, jax_only=True)


MODELS = [attention, factorisation]
JAX_ONLY = [moment_matching, knowledge_graph]
