"""Models with discrete latent variables, which are marginalised or use the score function."""

import numpy as np

import scg
from benchmarks.workloads.base import (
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


def mixed(samples):
    """A coin shifts a normal: score function and pathwise in one small graph."""

    def graph(g, p):
        b = g.stochastic("b", scg.Bernoulli(logits=p["a"]), estimator="score")
        x = g.stochastic("x", scg.Normal(p["m"] + 2 * b, np.exp(p["s"])))
        g.cost("c", (x - 1) ** 2 + scg.softplus(x))

    def by_hand(peer, p):
        b = peer.real(peer.uniform(samples) < peer.sigmoid(peer.stop_gradient(p["a"])))
        x = p["m"] + 2 * b + peer.np.exp(p["s"]) * peer.normal(samples)
        cost = (x - 1) ** 2 + peer.softplus(x)
        peer.named((b, x, cost))
        return ((b * p["a"] - peer.softplus(p["a"])) * leave_one_out(peer, cost) + cost).mean()

    return Workload({"a": 0.2, "m": 0.1, "s": -0.3}, samples, "float64", graph, by_hand)


def mixture(scale, dtype):
    """A class for each point, by the score function with a cost for each point."""
    rng, points, classes, samples = np.random.default_rng(0), scaled(500, scale), 7, 8
    x = rng.standard_normal((points, 3))
    params = {"logits": weights(rng, points, classes), "means": rng.standard_normal((classes, 3))}

    def graph(g, p):
        z = g.stochastic("z", scg.Categorical(logits=p["logits"]), estimator="score")
        g.cost("error", ((g.input("x", x) - p["means"][z]) ** 2).sum(1))

    def by_hand(peer, p):
        log_p = p["logits"] - peer.logsumexp(p["logits"], 1)[:, None]
        z = peer.named(
            (peer.uniform(samples, points, 1) > peer.stop_gradient(peer.np.exp(log_p)).cumsum(1)[:, :-1]).sum(-1)
        )
        error = peer.named(((peer.array(x) - p["means"][z]) ** 2).sum(-1))
        return (log_p[peer.array(np.arange(points)), z] * leave_one_out(peer, error) + error).sum() / samples

    return Workload(params, samples, dtype, graph, by_hand)


def occupancy(scale, dtype):
    """Which species live at which sites, from visits that may miss them: drawn effects, and presence marginalised."""
    rng, sites, species, visits, samples = np.random.default_rng(0), scaled(151, scale), 19, 5, 3
    land, days = rng.standard_normal((sites, 7)), rng.standard_normal((visits, sites, 3))
    land[:, 0] = days[..., 0] = 1
    seen = 1.0 * (rng.random((sites, species)) < 0.4) * (rng.random((visits, sites, species)) < 0.35)
    sure, shapes = seen.max(0), {"niche": (land.shape[-1], species), "detect": (days.shape[-1], species)}
    params = {f"{k}_{part}": weights(rng, *shapes[k]) + at for k in shapes for part, at in (("m", 0), ("s", -1.5))}

    def graph(g, p):
        q = {k: scg.Normal(p[f"{k}_m"], np.exp(p[f"{k}_s"])) for k in shapes}
        prior = scg.Bernoulli(logits=g.input("land", land) @ g.stochastic("niche", q["niche"]))
        detection = scg.Bernoulli(logits=g.input("days", days) @ g.stochastic("detect", q["detect"]))
        q_hidden, known = scg.Bernoulli(logits=p["hidden"]), g.input("sure", sure)
        present = known + (1 - known) * g.stochastic("unseen", q_hidden)
        g.cost("nll", -prior.log_prob(present) - present * detection.log_prob(g.input("seen", seen)).sum(0))
        g.cost("entropy", (known - 1) * q_hidden.entropy())
        g.cost("kl", sum(scg.kl(x, scg.Normal(0.0, 1.0)).sum() for x in q.values()))

    def by_hand(peer, p):
        lib, known, probability = peer.np, peer.array(sure), peer.sigmoid(p["hidden"])
        niche, detect = (p[f"{k}_m"] + lib.exp(p[f"{k}_s"]) * peer.normal(samples, *shapes[k]) for k in shapes)
        suited, noticed = peer.array(land) @ niche, peer.array(np.concatenate(days)) @ detect
        noticed = noticed.reshape(samples, *seen.shape)
        base, extra = peer.softplus(suited), (peer.softplus(noticed) - peer.array(seen) * noticed).sum(1) - suited
        unseen = peer.real(peer.uniform(samples, sites, species) < probability)
        entropy = (known - 1) * (peer.softplus(p["hidden"]) - probability * p["hidden"])
        kl = sum(kl_to_standard_normal(lib, p[f"{k}_m"], p[f"{k}_s"]).sum() for k in shapes)
        peer.named((niche, detect, unseen, base + (known + (1 - known) * unseen) * extra, entropy, kl))
        return (base + (known + (1 - known) * probability) * extra).sum() / samples + entropy.sum() + kl

    return Workload(params | {"hidden": weights(rng, sites, species) - 1}, samples, dtype, graph, by_hand)


def semi_supervised(scale, dtype):
    """The unlabelled bound of Kingma's M2 autoencoder: a marginalised class, and a style drawn given it."""
    rng, batch, pixels, hidden, classes, latent = np.random.default_rng(0), scaled(31, scale), 197, 63, 7, 11
    images = 1.0 * (rng.random((batch, pixels)) < 0.2)
    params = layers(rng, "classify", pixels, hidden, classes) | layers(rng, "embed", pixels, hidden)
    params |= layers(rng, "encode", hidden + classes, 2 * latent)
    params |= layers(rng, "decode", latent + classes, hidden, pixels)

    def graph(g, p):
        x = g.input("images", images)
        q_label = scg.OneHotCategorical(logits=net(scg.softplus, p, "classify", x))
        label = g.stochastic("label", q_label, estimator="enumerate")
        features = scg.softplus(net(None, p, "embed", x))
        m, s = np.split(net(None, p, "encode", np.concatenate([features, label], 1)), 2, axis=1)
        q = scg.Normal(m, np.exp(s))
        logits = net(scg.softplus, p, "decode", np.concatenate([g.stochastic("style", q), label], 1))
        g.cost("bound", scg.kl(q, scg.Normal(0.0, 1.0)).sum(1) - scg.Bernoulli(logits=logits).log_prob(x).sum(1))
        g.cost("label_kl", np.log(classes) - q_label.entropy())

    def by_hand(peer, p):
        lib, x, encode, decode = peer.np, peer.array(images), p["encode_w0"], p["decode_w0"]
        scores, features = net(peer.softplus, p, "classify", x), peer.softplus(net(None, p, "embed", x))
        log_q = scores - peer.logsumexp(scores, 1)[:, None]
        out, probability = features @ encode[:hidden] + (encode[hidden:] + p["encode_b0"])[:, None], lib.exp(log_q)
        m, s = out[..., :latent], out[..., latent:]
        style = m + lib.exp(s) * peer.normal(batch, latent)
        h = peer.softplus(style @ decode[:latent] + (decode[latent:] + p["decode_b0"])[:, None])
        logits = h @ p["decode_w1"] + p["decode_b1"]
        bound = kl_to_standard_normal(lib, m, s).sum(-1) + (peer.softplus(logits) - x * logits).sum(-1)
        label, row = (
            (peer.uniform(batch, 1) > peer.stop_gradient(probability).cumsum(1)[:, :-1]).sum(1),
            peer.array(np.arange(batch)),
        )
        peer.named((label, style[label, row], bound[label, row]))
        return (probability * bound.T).sum() + peer.named(float(np.log(classes)) + (probability * log_q).sum(1)).sum()

    return Workload(params, 1, dtype, graph, by_hand)


def full_mixture(scale, dtype):
    """A Gaussian mixture with full covariances and enumerated assignments: each point looks up its factor."""
    rng, points, classes, size = np.random.default_rng(0), scaled(1000, scale), 7, 5
    x = rng.standard_normal((points, size))
    params = named_weights(
        rng, local=(points, classes), mix=(classes,), lower=(classes, size, size), diagonal=(classes, size)
    )
    params |= {"m": rng.standard_normal((classes, size)), "s": np.full((classes, size), -2)}

    def graph(g, p):
        q_means, q = scg.Normal(p["m"], np.exp(p["s"])), scg.Categorical(logits=p["local"])
        means, z = g.stochastic("means", q_means), g.stochastic("z", q, estimator="enumerate")
        factors = np.tril(p["lower"], -1) + np.exp(p["diagonal"])[:, :, None] * np.eye(size)
        g.cost("nll", -scg.MultivariateNormal(means[z], scale_tril=factors[z]).log_prob(g.input("x", x)))
        prior = scg.Categorical(logits=g.stochastic("shares", scg.Normal(p["mix"], 0.1)))
        g.cost("kl_z", q.log_prob(z) - prior.log_prob(z))
        g.cost("kl", scg.kl(q_means, scg.Normal(0.0, 1.0)))

    def by_hand(peer, p):
        jax, jnp = peer.jax, peer.np
        means, eye = peer.named(p["m"] + jnp.exp(p["s"]) * peer.normal(classes, size)), jnp.eye(size, dtype=dtype)
        factors = jnp.tril(p["lower"], -1) + jnp.exp(p["diagonal"])[:, :, None] * eye
        inverses = jax.scipy.linalg.solve_triangular(factors, jnp.broadcast_to(eye, factors.shape), lower=True)
        white = (peer.array(x) @ inverses.reshape(-1, size).T).reshape(points, classes, size)
        nll = 0.5 * ((white - (inverses * means[:, None]).sum(2)) ** 2).sum(2) + (p["diagonal"] + LOG_ROOT_TAU).sum(1)
        log_q, shares = jax.nn.log_softmax(p["local"]), peer.named(p["mix"] + 0.1 * peer.normal(classes))
        energy = peer.named((jnp.exp(log_q) * (nll + log_q - jax.nn.log_softmax(shares))).sum(1))
        return energy.sum() + peer.named(kl_to_standard_normal(jnp, p["m"], p["s"])).sum()

    return Workload(params, 1, dtype, graph, by_hand, jax_only=True)


MODELS = [mixture, occupancy, semi_supervised]
JAX_ONLY = [full_mixture]
