"""Models whose JAX version has an edge: a library routine, or algebra that the graph does not spell out.

The compiler has been tuned on them.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from numpy.lib.stride_tricks import sliding_window_view

import scg
from benchmarks.workloads.base import Workload, divergence, leave_one_out, scaled, weights

HALF_LOG_TAU = float(0.5 * np.log(2 * np.pi))


def drawn(rng, **shapes):
    return {name: weights(rng, *shape) for name, shape in shapes.items()}


def to_go(costs):
    return jax.lax.cumsum(costs, 0, reverse=True)


def choose(log_p, uniform):
    """A class on the last axis, by its distribution function."""
    return (uniform[..., None] > jnp.exp(jax.lax.stop_gradient(log_p)).cumsum(-1)[..., :-1]).sum(-1)


def conv_vae(scale, dtype):
    """Two strided convolutions down; up by repeating pixels and convolving."""
    rng, batch, latent, thin, thick = np.random.default_rng(0), scaled(17, scale), 9, 7, 13
    images, flat = 1.0 * (rng.random((batch, 20, 28, 1)) < 0.3), 5 * 7 * thick
    params = drawn(rng, c1=(3, 3, 1, thin), b1=(thin,), c2=(3, 3, thin, thick), b2=(thick,), wm=(flat, latent))
    params |= drawn(rng, ws=(flat, latent), wd=(latent, flat), c3=(3, 3, thick, thin), b3=(thin,), c4=(3, 3, thin, 1))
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
        return (nll + peer.named(divergence(jnp, m, s).sum(1))).sum()

    return Workload(params, 1, dtype, graph, by_hand, jax_only=True)


def hidden_markov(scale, dtype):
    """A Markov posterior over a batch of chains, summed out, with drawn emission means and transitions."""
    rng, batch, steps, states, size = np.random.default_rng(0), scaled(21, scale), 61, 9, 3
    xs = rng.standard_normal((steps, batch, size))
    params = drawn(rng, prior=(states, states), post=(states, states), w=(size, states))
    params |= {"m": rng.standard_normal((states, size)), "s": np.full((states, size), -2)}

    def graph(g, p):
        q_means = scg.Normal(p["m"], np.exp(p["s"]))
        means, transitions = g.stochastic("means", q_means), g.stochastic("transitions", scg.Normal(p["prior"], 0.1))

        def step(before, x):
            q = scg.Categorical(logits=p["post"][before] + x @ p["w"])
            state = g.stochastic("state", q, estimator="enumerate")
            log_p = scg.Categorical(logits=transitions[before]).log_prob(state)
            g.cost("free_energy", q.log_prob(state) - log_p - scg.Normal(means[state], 1.0).log_prob(x).sum(1))
            return state, None

        g.scan(step, np.zeros(batch, int), g.input("xs", xs))
        g.cost("kl", scg.kl(q_means, scg.Normal(0.0, 1.0)))

    def by_hand(peer, p):
        x, means = peer.array(xs), peer.named(p["m"] + jnp.exp(p["s"]) * peer.normal(states, size))
        evidence, moves = x @ p["w"], jnp.exp(p["post"])  # q(j | i) = moves[i, j] * lifts[j] / totals[i]
        lifts = jnp.exp(evidence := evidence - peer.hold(evidence.max(-1, keepdims=True)))
        totals = lifts @ moves.T

        def step(before, row):
            return row[0] * ((before / row[1]) @ moves), before

        last, before = jax.lax.scan(step, jnp.zeros((batch, states), dtype).at[:, 0].set(1), (lifts, totals))
        after = jnp.concatenate([before[1:], last[None]])
        pairs = moves * jnp.einsum("tbi,tbj->ij", before / totals, lifts)
        nll = 0.5 * ((x**2).sum(-1)[..., None] + (means**2).sum(1)) - x @ means.T + size * HALF_LOG_TAU
        energy = peer.named((after * (evidence + nll) - before * jnp.log(totals)).sum(-1)).sum()
        transitions = peer.named(p["prior"] + 0.1 * peer.normal(states, states))
        energy += (pairs * (p["post"] - jax.nn.log_softmax(transitions))).sum()
        return energy + peer.named(divergence(jnp, p["m"], p["s"])).sum()

    return Workload(params, 1, dtype, graph, by_hand, jax_only=True)


def full_mixture(scale, dtype):
    """A Gaussian mixture with full covariances and enumerated assignments: each point looks up its factor."""
    rng, points, classes, size = np.random.default_rng(0), scaled(1000, scale), 7, 5
    x = rng.standard_normal((points, size))
    params = drawn(rng, local=(points, classes), mix=(classes,), lower=(classes, size, size), diagonal=(classes, size))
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
        means, eye = peer.named(p["m"] + jnp.exp(p["s"]) * peer.normal(classes, size)), jnp.eye(size, dtype=dtype)
        factors = jnp.tril(p["lower"], -1) + jnp.exp(p["diagonal"])[:, :, None] * eye
        inverses = jax.scipy.linalg.solve_triangular(factors, jnp.broadcast_to(eye, factors.shape), lower=True)
        white = (peer.array(x) @ inverses.reshape(-1, size).T).reshape(points, classes, size)
        nll = 0.5 * ((white - (inverses * means[:, None]).sum(2)) ** 2).sum(2) + (p["diagonal"] + HALF_LOG_TAU).sum(1)
        log_q, shares = jax.nn.log_softmax(p["local"]), peer.named(p["mix"] + 0.1 * peer.normal(classes))
        energy = peer.named((jnp.exp(log_q) * (nll + log_q - jax.nn.log_softmax(shares))).sum(1))
        return energy.sum() + peer.named(divergence(jnp, p["m"], p["s"])).sum()

    return Workload(params, 1, dtype, graph, by_hand, jax_only=True)


def moment_matching(scale, dtype):
    """A generator trained by kernel MMD, with three bandwidths: all pairwise distances."""
    rng, points, size, hidden = np.random.default_rng(0), scaled(255, scale**0.5), 7, 33
    data = 0.5 + rng.standard_normal((points + 12, size))
    params = {k: 5 * v for k, v in drawn(rng, w0=(5, hidden), b0=(hidden,), w1=(hidden, size), b1=(size,)).items()}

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
    params = {k: 5 * v for k, v in drawn(rng, entity=(entities, 31), relation=(37, 11), core=(31, 11, 31)).items()}
    signs = np.array([-1.0] + [1.0] * wrong)

    def graph(g, p):
        rows = g.stochastic("rows", scg.Categorical(logits=np.zeros(facts)), shape=(batch,))
        head, relation, tail = g.input("triples", triples)[rows].T
        negatives = g.stochastic("negatives", scg.Categorical(probs=popularity), shape=(batch, wrong))
        tails = p["entity"][np.concatenate([tail[:, None], negatives], axis=1)]
        scores = np.einsum("irj,bi,br,bnj->bn", p["core"], p["entity"][head], p["relation"][relation], tails)
        g.cost("loss", scg.softplus(signs * scores).mean())

    def by_hand(peer, p):
        rows = peer.named(jax.random.randint(peer.split(), (batch,), 0, facts, "int32"))
        head, relation, tail = peer.array(triples)[rows].T
        edges = peer.array(popularity.cumsum()[:-1])
        negatives = peer.named(jnp.searchsorted(edges, peer.uniform(batch, wrong), method="scan_unrolled"))
        found = p["entity"][jnp.concatenate([head[:, None], tail[:, None], negatives], axis=1)]
        mixed = (found[:, 0] @ p["core"].reshape(31, -1)).reshape(batch, 11, 31)
        query = (mixed * p["relation"][relation][:, :, None]).sum(1)
        return peer.named(peer.softplus(peer.array(signs) * (query[:, None] * found[:, 1:]).sum(2)).mean())

    return Workload(params, 1, dtype, graph, by_hand, jax_only=True)


def particle_filter(scale, dtype):
    """The bound of a bootstrap filter, with scored resampling: as many classes as draws, and gathers."""
    rng, particles, steps, samples, size = np.random.default_rng(0), scaled(101, scale), 35, 5, 3
    ys, log_count = rng.standard_normal((steps, size)), float(np.log(particles))
    params = {"a": 0.7 * np.eye(size) + weights(rng, size, size), "drift": np.full(size, -1), "noise": 0.0}

    def graph(g, p):
        def step(x, y):
            x = g.stochastic("x", scg.Normal(np.tanh(x @ p["a"]), np.exp(p["drift"])))
            log_w = scg.Normal(x, np.exp(p["noise"])).log_prob(y).sum(1)
            g.cost("nll", log_count - scg.logsumexp(log_w))
            return x[g.stochastic("parents", scg.Categorical(logits=log_w), shape=(particles,))], None

        g.scan(step, np.zeros((particles, size)), g.input("ys", ys))

    def by_hand(peer, p):
        search = jax.vmap(lambda edges, u: jnp.searchsorted(edges, u, method="scan_unrolled"))

        def step(state, noise):
            x = jnp.tanh(state[0] @ p["a"]) + jnp.exp(p["drift"]) * noise[0]
            squares = ((x - peer.array(ys)[state[1]]) ** 2).sum(2)
            log_w = -0.5 * squares * jnp.exp(-2 * p["noise"]) - size * (p["noise"] + HALF_LOG_TAU)
            total = peer.logsumexp(log_w, 1)
            parents = search(peer.hold(jnp.exp(log_w - total[:, None])).cumsum(1)[:, :-1], noise[1])
            log_p = jnp.take_along_axis(log_w, parents, 1).sum(1) - particles * total
            return (jnp.take_along_axis(x, parents[..., None], 1), state[1] + 1), (x, parents, log_count - total, log_p)

        def noise():
            return peer.normal(samples, particles, size), peer.uniform(samples, particles)

        *values, log_p = peer.scan(step, (jnp.zeros((samples, particles, size), dtype), 0), steps, noise)[1]
        nll = peer.named(values)[2]
        return ((log_p.T * leave_one_out(peer, (to_go(nll) - nll).T)).sum() + nll.sum()) / samples

    return Workload(params, samples, dtype, graph, by_hand, jax_only=True)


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
        factor = jnp.linalg.cholesky(kernel(jnp, p, p["z"], p["z"]) + 1e-2 * jnp.eye(points, dtype=dtype))
        sides = jnp.concatenate([p["m"][:, None], jnp.tril(p["l"]), kernel(jnp, p, p["z"], peer.array(x))], 1)
        m, root, a = jnp.split(solve_triangular(factor, sides, lower=True), [1, points + 1], 1)
        variance = jnp.exp(p["log_var"]) + ((root.T @ a) ** 2 - a**2).sum(0)
        f = peer.named(m[:, 0] @ a + jnp.sqrt(variance) * peer.normal(samples, rows))
        kl = 0.5 * ((root**2).sum() + (m**2).sum() - points) + jnp.log(jnp.diag(factor) / abs(jnp.diag(p["l"]))).sum()
        return peer.named((peer.softplus(f) - peer.array(y) * f).sum(1)).mean() + peer.named(kl)

    return Workload(params, samples, dtype, graph, by_hand, jax_only=True)


def tabular_mdp(scale, dtype):
    """REINFORCE on 2,000 states, with a dense table of transitions whose rows are looked up and drawn from."""
    rng, samples, steps, states, actions = np.random.default_rng(0), int(100 * scale), 50, 2000, 2
    transitions = rng.random((states, actions, states)) ** 4
    transitions /= transitions.sum(-1, keepdims=True)
    edges = transitions.cumsum(-1).astype(dtype)  # ahead of time, where the graph sums each row that it draws from
    rewards, discounts = rng.random((states, actions)), 0.95 ** np.arange(steps)

    def graph(g, p):
        table, reward = g.input("transitions", transitions), g.input("rewards", rewards)

        def step(state, discount):
            action = g.stochastic("action", scg.Categorical(logits=p["logits"][state]))
            g.cost("loss", -discount * reward[state, action])
            return g.stochastic("next", scg.Categorical(probs=table[state, action])), None

        g.scan(step, 0, discounts)

    def by_hand(peer, p):
        log_p, table = jax.nn.log_softmax(p["logits"]), peer.array(edges)

        def step(state, uniform):
            action = choose(log_p[state], uniform[0])
            after = (uniform[1][:, None] > table[state, action]).sum(1).clip(max=states - 1)
            return after, (state, action)

        state, action = peer.named(peer.scan(step, jnp.zeros(samples, int), steps, lambda: peer.uniform(2, samples))[1])
        loss = peer.named(-peer.array(discounts[:, None]) * peer.array(rewards)[state, action])
        return (log_p[state, action] * leave_one_out(peer, to_go(loss).T).T).sum() / samples

    return Workload({"logits": weights(rng, states, actions)}, samples, dtype, graph, by_hand, jax_only=True)


def long_trajectory(scale, dtype):
    """One path of 10,000 scalar steps: a noisy pendulum under a saturating PD controller."""
    steps, dt = int(10_000 * scale), 0.01

    def advance(lib, p, state, shock):
        angle, speed = state
        torque = 3 * lib.tanh(p["bias"] - p["kp"] * angle - p["kd"] * speed)
        speed = speed + dt * (torque - 9.8 * lib.sin(angle) - 0.1 * speed) + 0.5 * dt**0.5 * shock
        angle = angle + dt * speed
        return (angle, speed), ((angle - 0.2) ** 2 + 0.01 * torque**2) / steps

    def graph(g, p):
        def step(state, _):
            state, cost = advance(np, p, state, g.stochastic("shock", scg.Normal(0.0, 1.0)))
            g.cost("error", cost)
            return state, None

        g.scan(step, (0.0, 0.0), length=steps)

    def by_hand(peer, p):
        start, shocks = (jnp.zeros((), dtype),) * 2, peer.named(peer.normal(steps))
        return peer.named(jax.lax.scan(lambda state, shock: advance(jnp, p, state, shock), start, shocks)[1]).sum()

    return Workload({"kp": 1.0, "kd": 0.5, "bias": 0.1}, 1, dtype, graph, by_hand, jax_only=True)


MODELS = [
    *(conv_vae, hidden_markov, full_mixture, moment_matching, knowledge_graph),
    *(particle_filter, sparse_gp, tabular_mdp, long_trajectory),
]
