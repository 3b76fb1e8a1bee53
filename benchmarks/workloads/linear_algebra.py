"""Gaussian processes and full covariances, which need triangular factors and solves."""

import numpy as np

import scg
from benchmarks.workloads.base import (
    Workload,
    scaled,
    weights,
)


def full_rank(scale, dtype):
    """Softmax regression under a Gaussian with a full covariance."""
    rng, rows, features, classes, samples = np.random.default_rng(0), scaled(300, scale), 17, 5, 16
    size, x = features * classes, rng.standard_normal((rows, features))
    y = np.eye(classes)[rng.integers(classes, size=rows)]
    params = {"m": weights(rng, size), "factor": 0.1 * np.eye(size) + 0.1 * weights(rng, size, size)}

    def graph(g, p):
        w = g.stochastic("w", scg.MultivariateNormal(p["m"], scale_tril=np.tril(p["factor"])))
        g.cost("nll", -(y * scg.log_softmax(g.input("x", x) @ w.reshape(features, classes))).sum())
        g.cost("kl", 0.5 * (w**2).sum() - np.log(np.diag(p["factor"])).sum())

    def by_hand(peer, p):
        lib = peer.np
        w = peer.named(p["m"] + peer.normal(samples, size) @ lib.tril(p["factor"]).T)
        logits = lib.einsum("nf,sfc->scn", peer.array(x), w.reshape(samples, features, classes))
        nll = peer.named(peer.logsumexp(logits, 1).sum(1) - (peer.array(y.T) * logits).sum((1, 2)))
        return (nll + 0.5 * (w**2).sum(1)).mean() - lib.log(lib.diag(p["factor"])).sum()

    return Workload(params, samples, dtype, graph, by_hand)


def gaussian_process(scale, dtype):
    """Classification with a latent function, through the Cholesky factor of its kernel."""
    rng, points, samples = np.random.default_rng(0), scaled(61, scale**0.5), 12
    x, y = rng.standard_normal((points, 2)), rng.choice([-1.0, 1.0], points)
    distances = ((x[:, None] - x) ** 2).sum(-1)

    def factor(lib, array, p):
        return lib.linalg.cholesky(lib.exp(-lib.exp(p["rate"]) * array(distances)) + array(0.1 * np.eye(points)))

    def graph(g, p):
        white = g.stochastic("white", scg.Normal(p["m"], np.exp(p["s"])))
        g.cost("nll", scg.softplus(y * (factor(np, np.asarray, p) @ white)).sum())

    def by_hand(peer, p):
        white = peer.named(p["m"] + peer.np.exp(p["s"]) * peer.normal(samples, points))
        return peer.named(peer.softplus(peer.array(y) * (white @ factor(peer.np, peer.array, p).T)).sum(1)).mean()

    return Workload({"m": weights(rng, points), "s": np.zeros(points), "rate": 0.0}, samples, dtype, graph, by_hand)


def sparse_gp(scale, dtype):
    """An unwhitened sparse variational GP classifier: learned inducing points, `solve` and `slogdet`."""
    rng, samples, size = np.random.default_rng(0), 7, 5
    rows, points = scaled(301, scale**0.75), scaled(45, scale**0.35)
    x = rng.standard_normal((rows, size))
    y = 1.0 * (np.sin(x.sum(1)) > 0)
    params = {"z": rng.standard_normal((points, size)), "length": np.zeros(size), "log_var": 0.0}
    params |= {"m": 10 * weights(rng, points), "l": 0.5 * np.eye(points) + 0.2 * weights(rng, points, points)}

    def kernel(lib, p, a, b):
        a, b = a / lib.exp(p["length"]), b / lib.exp(p["length"])
        return lib.exp(p["log_var"] - 0.5 * ((a**2).sum(1)[:, None] + (b**2).sum(1)[None, :] - 2 * a @ b.T))

    def graph(g, p):
        kzz, kzx = kernel(np, p, p["z"], p["z"]) + 1e-2 * np.eye(points), kernel(np, p, p["z"], g.input("x", x))
        a, cov = np.linalg.solve(kzz, kzx), np.tril(p["l"]) @ np.tril(p["l"]).T
        variance = np.exp(p["log_var"]) + np.sum(a * ((cov - kzz) @ a), axis=0)
        f = g.stochastic("f", scg.Normal(a.T @ p["m"], np.sqrt(variance)))
        g.cost("nll", -scg.Bernoulli(logits=f).log_prob(g.input("y", y)).sum())
        fit = np.trace(np.linalg.solve(kzz, cov)) + p["m"] @ np.linalg.solve(kzz, p["m"])
        g.cost("kl", 0.5 * (fit - points + np.linalg.slogdet(kzz)[1] - np.linalg.slogdet(cov)[1]))

    def by_hand(peer, p):
        jax, jnp = peer.jax, peer.np
        factor = jnp.linalg.cholesky(kernel(jnp, p, p["z"], p["z"]) + 1e-2 * jnp.eye(points, dtype=dtype))
        sides = jnp.concatenate([p["m"][:, None], jnp.tril(p["l"]), kernel(jnp, p, p["z"], peer.array(x))], 1)
        m, root, a = jnp.split(jax.scipy.linalg.solve_triangular(factor, sides, lower=True), [1, points + 1], 1)
        variance = jnp.exp(p["log_var"]) + ((root.T @ a) ** 2 - a**2).sum(0)
        f = peer.named(m[:, 0] @ a + jnp.sqrt(variance) * peer.normal(samples, rows))
        kl = 0.5 * ((root**2).sum() + (m**2).sum() - points) + jnp.log(jnp.diag(factor) / abs(jnp.diag(p["l"]))).sum()
        return peer.named((peer.softplus(f) - peer.array(y) * f).sum(1)).mean() + peer.named(kl)

    return Workload(params, samples, dtype, graph, by_hand, jax_only=True)


MODELS = [full_rank, gaussian_process]
JAX_ONLY = [sparse_gp]
