"""Models of many kinds, each at any size. The compiler has been tuned on them."""

import numpy as np

import scg
from benchmarks.workloads.base import Workload, divergence, leave_one_out, scaled, weights


def bayesian_net(scale, dtype):
    """A regression net whose weights are drawn for each sample."""
    rng, rows, inputs, hidden, samples = np.random.default_rng(0), scaled(200, scale), 13, 50, 10
    x, y = rng.standard_normal((rows, inputs)), rng.standard_normal(rows)
    params = {"m1": weights(rng, inputs, hidden), "m2": weights(rng, hidden), "b": weights(rng, hidden)}
    params |= {"s1": params["m1"] - 2, "s2": params["m2"] - 2}

    def graph(g, p):
        w1, w2 = (g.stochastic(f"w{k}", scg.Normal(p[f"m{k}"], np.exp(p[f"s{k}"]))) for k in "12")
        g.cost("error", ((np.tanh(g.input("x", x) @ w1 + p["b"]) @ w2 - y) ** 2).sum())
        g.cost("kl", divergence(np, p["m1"], p["s1"]).sum() + divergence(np, p["m2"], p["s2"]).sum())

    def by_hand(peer, p):
        lib = peer.np
        w1, w2 = (peer.named(p[f"m{k}"] + lib.exp(p[f"s{k}"]) * peer.normal(samples, *p[f"m{k}"].shape)) for k in "12")
        fitted = (lib.tanh(peer.array(x) @ w1 + p["b"]) @ w2[..., None])[..., 0]
        error = peer.named(((fitted - peer.array(y)) ** 2).sum(1))
        return error.mean() + divergence(lib, p["m1"], p["s1"]).sum() + divergence(lib, p["m2"], p["s2"]).sum()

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
        g.cost("kl", divergence(np, p["m"], p["s"]).sum())

    def by_hand(peer, p):
        effect = peer.named(p["m"] + peer.np.exp(p["s"]) * peer.normal(samples, groups))
        log_rate = effect[:, peer.array(group)] + peer.array(x) @ p["beta"]
        nll = peer.named((peer.np.exp(log_rate) - peer.array(y) * log_rate).sum(1))
        return nll.mean() + divergence(peer.np, p["m"], p["s"]).sum()

    return Workload(params, samples, dtype, graph, by_hand)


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


def mixture(scale, dtype):
    """A scored class for each point, with credit per point."""
    rng, points, classes, samples = np.random.default_rng(0), scaled(500, scale), 7, 8
    x = rng.standard_normal((points, 3))
    params = {"logits": weights(rng, points, classes), "means": rng.standard_normal((classes, 3))}

    def graph(g, p):
        z = g.stochastic("z", scg.Categorical(logits=p["logits"]), estimator="score")
        g.cost("error", ((g.input("x", x) - p["means"][z]) ** 2).sum(1))

    def by_hand(peer, p):
        log_p = p["logits"] - peer.logsumexp(p["logits"], 1)[:, None]
        z = peer.named((peer.uniform(samples, points, 1) > peer.hold(peer.np.exp(log_p)).cumsum(1)[:, :-1]).sum(-1))
        error = peer.named(((peer.array(x) - p["means"][z]) ** 2).sum(-1))
        return (log_p[peer.array(np.arange(points)), z] * leave_one_out(peer, error) + error).sum() / samples

    return Workload(params, samples, dtype, graph, by_hand)


def policy_net(scale, dtype):
    """REINFORCE with a two-layer Gaussian policy on linear dynamics."""
    rng, samples, steps, size, actions, hidden = np.random.default_rng(0), scaled(64, scale), 50, 6, 2, 33
    a, b = 0.9 * np.eye(size) + weights(rng, size, size), weights(rng, actions, size)
    params = {"w1": weights(rng, size, hidden), "b1": weights(rng, hidden), "w2": weights(rng, hidden, actions)}

    def graph(g, p):
        def step(x, _):
            u = g.stochastic("u", scg.Normal(np.tanh(x @ p["w1"] + p["b1"]) @ p["w2"], 1.0), estimator="score")
            x = x @ a + u @ b
            g.cost("c", (x**2).sum())
            return x, None

        g.scan(step, np.ones(size), length=steps)

    def by_hand(peer, p):
        def step(x, noise):
            mean = peer.np.tanh(x @ p["w1"] + p["b1"]) @ p["w2"]
            u = peer.hold(mean + noise)
            x = x @ peer.array(a) + u @ peer.array(b)
            return x, (u, -0.5 * ((u - mean) ** 2).sum(1), (x**2).sum(1))

        start = peer.array(np.ones((samples, size)))
        u, log_p, cost = peer.scan(step, start, steps, lambda: peer.normal(samples, actions))[1]
        peer.named(u), peer.named(cost)
        return (log_p.T * leave_one_out(peer, (cost.sum(0) - cost.cumsum(0) + cost).T)).sum() / samples

    return Workload(params, samples, dtype, graph, by_hand)


def recurrent(scale, dtype):
    """A gated state-space model of a batch of sequences: pathwise through a loop of matrix products."""
    rng, batch, steps, hidden, seen = np.random.default_rng(0), scaled(20, scale), 40, 47, 11
    y = rng.standard_normal((steps, batch, seen))
    params = {name: weights(rng, hidden, hidden) for name in ("gate", "move")} | {"out": weights(rng, hidden, seen)}

    def mean(lib, sigmoid, p, h):
        gate = sigmoid(h @ p["gate"])
        return gate * h + (1 - gate) * lib.tanh(h @ p["move"])

    def graph(g, p):
        def step(h, target):
            h = g.stochastic("h", scg.Normal(mean(np, scg.sigmoid, p, h), 0.3))
            g.cost("c", ((h @ p["out"] - target) ** 2).sum())
            return h, None

        g.scan(step, np.zeros((batch, hidden)), g.input("y", y))

    def by_hand(peer, p):
        def step(h, noise):
            h = mean(peer.np, peer.sigmoid, p, h) + 0.3 * noise
            return h, (h,)

        (h,) = peer.scan(step, peer.array(np.zeros((batch, hidden))), steps, lambda: peer.normal(batch, hidden))[1]
        return peer.named(((peer.named(h) @ p["out"] - peer.array(y)) ** 2).sum((1, 2))).sum()

    return Workload(params, 1, dtype, graph, by_hand)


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


MODELS = [
    *(bayesian_net, hierarchical, factorisation, mixture, policy_net, recurrent, heston),
    *(full_rank, attention, importance_weighted, gaussian_process, saturation),
]
