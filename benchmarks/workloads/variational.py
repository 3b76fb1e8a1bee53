"""Variational autoencoders and normalising flows."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import gammaln

import scg
from benchmarks.workloads.base import (
    HEADLINE_RNG,
    LOG_ROOT_TAU,
    Workload,
    kl_to_standard_normal,
    layers,
    leave_one_out,
    named_weights,
    net,
    scaled,
    weights,
)


def vae(batch=100, pixels=784, hidden=200, latent=20):
    """A Gaussian variational autoencoder, mostly matrix products."""
    images = (HEADLINE_RNG.random((batch, pixels)) < 0.13).astype("float32")
    params = {
        "w1": weights(HEADLINE_RNG, pixels, hidden), "b1": weights(HEADLINE_RNG, hidden),
        "wm": weights(HEADLINE_RNG, hidden, latent), "ws": weights(HEADLINE_RNG, hidden, latent),
        "w2": weights(HEADLINE_RNG, latent, hidden), "b2": weights(HEADLINE_RNG, hidden),
        "w3": weights(HEADLINE_RNG, hidden, pixels), "b3": weights(HEADLINE_RNG, pixels),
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
    """A sigmoid belief net: binary latents, a cost for each image, leave-one-out baseline."""
    images = (HEADLINE_RNG.random((batch, pixels)) < 0.13).astype("float32")
    params = {"we": weights(HEADLINE_RNG, pixels, latent), "be": weights(HEADLINE_RNG, latent)}
    params |= {"wd": weights(HEADLINE_RNG, latent, pixels), "bd": weights(HEADLINE_RNG, pixels)}

    def graph(g, p):
        x = g.input("x", images)
        q = scg.Bernoulli(logits=x @ p["we"] + p["be"])
        z = g.stochastic("z", q, estimator="score")
        g.cost("nll", -scg.Bernoulli(logits=z @ p["wd"] + p["bd"]).log_prob(x) / batch)
        g.cost("log_q", q.log_prob(z) / batch)

    def by_hand(peer, p):
        x = peer.array(images)
        a = x @ p["we"] + p["be"]
        z = peer.real(peer.uniform(samples, batch, latent) < peer.sigmoid(peer.stop_gradient(a)))
        log_q = peer.named(peer.named(z) * a - peer.softplus(a)).sum(-1)
        logits = (z.reshape(-1, latent) @ p["wd"] + p["bd"]).reshape(samples, batch, pixels)
        nll = peer.named(peer.softplus(logits) - x * logits).sum(-1)
        return (log_q * leave_one_out(peer, nll + log_q) + nll).mean()

    return Workload(params, samples, "float32", graph, by_hand)


def importance_weighted(scale, dtype):
    """An importance-weighted autoencoder with ReLU layers."""
    rng, batch, draws, pixels, hidden, latent = np.random.default_rng(0), scaled(33, scale), 5, 197, 99, 9
    x = 1.0 * (rng.random((batch, pixels)) < 0.2)
    shapes = {"w1": (pixels, hidden), "wm": (hidden, latent), "w2": (latent, hidden), "w3": (hidden, pixels)}
    params = {name: weights(rng, *shape) for name, shape in shapes.items()} | {"s": np.zeros(latent)}

    def graph(g, p):
        images = g.input("x", x)
        q = scg.Normal(np.maximum(images @ p["w1"], 0) @ p["wm"], np.exp(p["s"]))
        z = g.stochastic("z", q, shape=(draws, batch, latent))
        likelihood = scg.Bernoulli(logits=np.maximum(z @ p["w2"], 0) @ p["w3"]).log_prob(images).sum(-1)
        g.cost("bound", -scg.logsumexp(likelihood + (scg.Normal(0.0, 1.0).log_prob(z) - q.log_prob(z)).sum(-1), 0))

    def by_hand(peer, p):
        images, noise = peer.array(x), peer.normal(draws, batch, latent)
        z = peer.named(peer.relu(images @ p["w1"]) @ p["wm"] + peer.np.exp(p["s"]) * noise)
        logits = peer.relu(z @ p["w2"]) @ p["w3"]
        ratio = (images * logits - peer.softplus(logits)).sum(-1) + (0.5 * (noise**2 - z**2) + p["s"]).sum(-1)
        return peer.named(-peer.logsumexp(ratio, 0)).sum()

    return Workload(params, 1, dtype, graph, by_hand)


def topic_model(scale, dtype):
    """ProdLDA: an encoder of word counts, and a batch-normalised product of topics."""
    rng, documents, words, hidden, topics = np.random.default_rng(0), scaled(64, scale), 1003, 101, 23
    counts = 1.0 * rng.poisson(0.1, (documents, words))
    shapes = {"w": (words, hidden), "b": (hidden,), "wm": (hidden, topics), "ws": (hidden, topics)}
    params = {name: weights(rng, *shape) for name, shape in shapes.items()} | {"topics": weights(rng, topics, words)}

    def normalised(lib, logits):
        centred = logits - logits.mean(0)
        return centred / lib.sqrt((centred**2).mean(0) + 1e-5)

    def graph(g, p):
        x = g.input("counts", counts)
        h = scg.softplus(x @ p["w"] + p["b"])
        q = scg.Normal(h @ p["wm"], np.exp(h @ p["ws"]))
        logits = normalised(np, scg.softmax(g.stochastic("z", q)) @ p["topics"])
        g.cost("nll", -(x * scg.log_softmax(logits)).sum(1))
        g.cost("kl", scg.kl(q, scg.Normal(0.0, 1.0)).sum(1))

    def by_hand(peer, p):
        lib, x = peer.np, peer.array(counts)
        h = peer.softplus(x @ p["w"] + p["b"])
        m, s = h @ p["wm"], h @ p["ws"]
        z = peer.named(m + lib.exp(s) * peer.normal(documents, topics))
        logits = normalised(lib, lib.exp(z - peer.logsumexp(z, 1)[:, None]) @ p["topics"])
        nll = peer.named(x.sum(1) * peer.logsumexp(logits, 1) - (x * logits).sum(1))
        return (nll + peer.named(kl_to_standard_normal(lib, m, s).sum(1))).sum()

    return Workload(params, 1, dtype, graph, by_hand)


def single_cell(scale, dtype):
    """scVI on a panel of genes: an autoencoder of negative binomial counts, with each cell's observed depth."""
    rng, cells, genes, hidden, latent = np.random.default_rng(0), scaled(63, scale), 313, 65, 11
    counts = 1.0 * rng.poisson(rng.gamma(2.0, 0.5, (cells, genes)) * rng.lognormal(0, 1, genes))
    data = {"counts": counts, "features": np.log1p(counts), "log_depth": np.log(counts.sum(1, keepdims=True))}
    params = layers(rng, "encode", genes, hidden, 2 * latent) | layers(rng, "decode", latent, hidden, genes)
    log_factorials = gammaln(counts + 1).sum(1)

    def graph(g, p):
        x, features, log_depth = (g.input(name, value) for name, value in data.items())
        m, s = np.split(net(scg.softplus, p, "encode", features), 2, axis=1)
        q = scg.Normal(m, np.exp(s))
        log_mean = log_depth + scg.log_softmax(net(scg.softplus, p, "decode", g.stochastic("z", q)))
        fitted = scg.NegativeBinomial(np.exp(p["log_shape"]), logits=log_mean - p["log_shape"])
        g.cost("nll", -fitted.log_prob(x).sum(1))
        g.cost("kl", scg.kl(q, scg.Normal(0.0, 1.0)).sum(1))

    def by_hand(peer, p):
        lib, (x, features, log_depth) = peer.np, map(peer.array, data.values())
        out, shape = net(peer.softplus, p, "encode", features), lib.exp(p["log_shape"])
        m, s = out[:, :latent], out[:, latent:]
        scores = net(peer.softplus, p, "decode", peer.named(m + lib.exp(s) * peer.normal(cells, latent)))
        logits = scores + (log_depth - peer.logsumexp(scores, 1)[:, None]) - p["log_shape"]
        nll = ((x + shape) * peer.softplus(logits) - x * logits - peer.lgamma(x + shape)).sum(1)
        nll = peer.named(nll + peer.lgamma(shape).sum() + peer.array(log_factorials))
        return (nll + peer.named(kl_to_standard_normal(lib, m, s).sum(1))).sum()

    return Workload(params | {"log_shape": 0.7 + weights(rng, genes)}, 1, dtype, graph, by_hand)


def neural_process(scale, dtype):
    """A latent for each curve, from the mean code of its points; its prior sees only the first of them."""
    rng, curves, points, context, hidden, latent = np.random.default_rng(0), scaled(15, scale), 41, 17, 63, 21
    x = rng.uniform(-2, 2, (curves, points, 1))
    pairs = np.concatenate([x, np.sin(2 * x + rng.uniform(0, 6, (curves, 1, 1)))], 2)
    params = layers(rng, "encode", 2, hidden, hidden) | layers(rng, "pool", hidden, hidden, 2 * latent)
    params |= layers(rng, "decode", 1 + latent, hidden, hidden, 2)

    def beliefs(relu, sigmoid, p, pairs):
        codes = net(relu, p, "encode", pairs)
        outs = [net(relu, p, "pool", seen.mean(1)) for seen in (codes, codes[:, :context])]
        return [(out[:, :latent], 0.1 + 0.9 * sigmoid(out[:, latent:])) for out in outs]

    def predict(lib, relu, softplus, p, pairs, z):
        z = lib.broadcast_to(z[:, None], (curves, points, latent))
        out = net(relu, p, "decode", lib.concatenate([pairs[..., :1], z], 2))
        return out[..., 0], 0.1 + 0.9 * softplus(out[..., 1])

    def graph(g, p):
        data, relu = g.input("pairs", pairs), lambda x: np.maximum(x, 0)
        q, prior = (scg.Normal(*belief) for belief in beliefs(relu, scg.sigmoid, p, data))
        fitted = scg.Normal(*predict(np, relu, scg.softplus, p, data, g.stochastic("z", q)))
        g.cost("nll", -fitted.log_prob(data[..., 1]).sum(1))
        g.cost("kl", scg.kl(q, prior).sum(1))

    def by_hand(peer, p):
        lib, data = peer.np, peer.array(pairs)
        (m, s), (m0, s0) = beliefs(peer.relu, peer.sigmoid, p, data)
        mean, sigma = predict(lib, peer.relu, peer.softplus, p, data, peer.named(m + s * peer.normal(curves, latent)))
        nll = peer.named((0.5 * ((data[..., 1] - mean) / sigma) ** 2 + lib.log(sigma) + LOG_ROOT_TAU).sum(1))
        return (nll + peer.named((0.5 * ((s**2 + (m - m0) ** 2) / s0**2 - 1) - lib.log(s / s0)).sum(1))).sum()

    return Workload(params, 1, dtype, graph, by_hand)


def planar_flow(scale, dtype):
    """A stack of planar flows, fitted to Neal's funnel."""
    rng, samples, size, layers = np.random.default_rng(0), scaled(250, scale), 5, 7
    params = {"w": 10 * weights(rng, layers, size), "u": weights(rng, layers, size), "b": weights(rng, layers)}

    def free_energy(lib, softplus, p, z):
        """Up to the entropy of the first draw, which is constant."""
        overlap, log_volume = (p["w"] * p["u"]).sum(1), 0
        slopes = softplus(overlap) - 1  # above -1, so that each layer has an inverse
        directions = p["u"] + ((slopes - overlap) / (p["w"] ** 2).sum(1))[:, None] * p["w"]
        for w, b, direction, slope in zip(p["w"], p["b"], directions, slopes):
            h = lib.tanh(z @ w + b)
            z, log_volume = z + h[..., None] * direction, log_volume + lib.log1p((1 - h**2) * slope)
        neck, rest = z[..., 0], z[..., 1:]
        return neck**2 / 18 + 0.5 * ((size - 1) * neck + lib.exp(-neck) * (rest**2).sum(-1)) - log_volume

    def graph(g, p):
        g.cost("free_energy", free_energy(np, scg.softplus, p, g.stochastic("z", scg.Normal(np.zeros(size), 1.0))))

    def by_hand(peer, p):
        return peer.named(free_energy(peer.np, peer.softplus, p, peer.named(peer.normal(samples, size)))).mean()

    return Workload(params, samples, dtype, graph, by_hand)


def conv_vae(scale, dtype):
    """Two strided convolutions down; up by repeating pixels and convolving."""
    rng, batch, latent, thin, thick = np.random.default_rng(0), scaled(17, scale), 9, 7, 13
    images, flat = 1.0 * (rng.random((batch, 20, 28, 1)) < 0.3), 5 * 7 * thick
    params = named_weights(rng, c1=(3, 3, 1, thin), b1=(thin,), c2=(3, 3, thin, thick), b2=(thick,), wm=(flat, latent))
    params |= named_weights(
        rng, ws=(flat, latent), wd=(latent, flat), c3=(3, 3, thick, thin), b3=(thin,), c4=(3, 3, thin, 1)
    )
    border = ((0, 0), (1, 1), (1, 1), (0, 0))

    def encode(lib, conv, relu, p, x):
        h = relu(conv(relu(conv(x, p["c1"], 2) + p["b1"]), p["c2"], 2) + p["b2"]).reshape(batch, -1)
        return h @ p["wm"], h @ p["ws"]

    def decode(lib, conv, relu, p, z):
        def up(h):
            return lib.repeat(lib.repeat(h, 2, axis=1), 2, axis=2)

        h = relu(z @ p["wd"]).reshape(batch, 5, 7, thick)
        return conv(up(relu(conv(up(h), p["c3"], 1) + p["b3"])), p["c4"], 1)

    def graph(g, p):
        def conv(x, filters, stride):
            patches = sliding_window_view(np.pad(x, border), (3, 3), axis=(1, 2))[:, ::stride, ::stride]
            return np.einsum("bhwcij,ijco->bhwo", patches, filters)

        x, tools = g.input("images", images), (np, conv, lambda h: np.maximum(h, 0), p)
        m, s = encode(*tools, x)
        q = scg.Normal(m, np.exp(s))
        g.cost("nll", -scg.Bernoulli(logits=decode(*tools, g.stochastic("z", q))).log_prob(x).sum((1, 2, 3)))
        g.cost("kl", scg.kl(q, scg.Normal(0.0, 1.0)).sum(1))

    def by_hand(peer, p):
        jax, jnp = peer.jax, peer.np

        def conv(x, filters, stride):
            if dtype == "float32":
                layout = ("NHWC", "HWIO", "NHWC")
                return jax.lax.conv_general_dilated(x, filters, (stride,) * 2, border[1:3], dimension_numbers=layout)
            (_, h, w, _), x = x.shape, jnp.pad(x, border)  # XLA has no library convolution for float64.
            shifts = [x[:, i : i + h, j : j + w] for i in range(3) for j in range(3)]
            patches = jnp.concatenate([jax.lax.slice(y, (0,) * 4, y.shape, (1, stride, stride, 1)) for y in shifts], -1)
            return patches @ filters.reshape(-1, filters.shape[-1])

        x, tools = peer.array(images), (jnp, conv, peer.relu, p)
        m, s = encode(*tools, x)
        logits = decode(*tools, peer.named(m + jnp.exp(s) * peer.normal(batch, latent)))
        nll = peer.named((peer.softplus(logits) - x * logits).sum((1, 2, 3)))
        return (nll + peer.named(kl_to_standard_normal(jnp, m, s).sum(1))).sum()

    return Workload(params, 1, dtype, graph, by_hand, jax_only=True)


MODELS = [importance_weighted, topic_model, single_cell, neural_process, planar_flow]
JAX_ONLY = [conv_vae]
