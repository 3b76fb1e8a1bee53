"""State-space models of sequences."""

import numpy as np
from scipy.special import gammaln

import scg
from benchmarks.workloads.base import (
    LOG_ROOT_TAU,
    Workload,
    cost_to_go,
    kl_to_standard_normal,
    leave_one_out,
    named_weights,
    scaled,
    weights,
)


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


def epidemic(scale, dtype):
    """The rates of an SEIRS model with a drifting contact rate, from daily cases: a long loop with few samples."""
    rng, days, samples = np.random.default_rng(0), scaled(180, scale), 11
    cases, prior = 1.0 * rng.poisson(40, days), np.log([0.4, 0.25, 0.2, 0.01])
    start, log_factorials = (0.98, 0.01, 0.01, 0.0), gammaln(cases + 1)

    def advance(lib, rates, state, shock):
        (contact, onset, recovery, waning), (susceptible, exposed, infectious, drift) = rates, state
        infections, onsets = -susceptible * lib.expm1(-contact * lib.exp(drift) * infectious), onset * exposed
        susceptible = susceptible - infections + waning * (1 - susceptible - exposed - infectious)
        infectious = infectious + onsets - recovery * infectious
        return (susceptible, exposed + infections - onsets, infectious, 0.9 * drift + 0.05 * shock), 1 + 1e4 * onsets

    def graph(g, p):
        q = scg.LogNormal(p["m"], np.exp(p["s"]))
        rates = g.stochastic("rates", q)

        def step(state, seen):
            state, expected = advance(np, rates, state, g.stochastic("shock", scg.Normal(0.0, 1.0)))
            g.cost("nll", -scg.Poisson(expected).log_prob(seen))
            return state, None

        g.scan(step, start, g.input("cases", cases))
        g.cost("kl", scg.kl(q, scg.LogNormal(prior, 1.0)))

    def by_hand(peer, p):
        lib = peer.np
        rates = tuple(peer.named(lib.exp(p["m"][:, None] + lib.exp(p["s"])[:, None] * peer.normal(4, samples))))

        def step(state, shock):
            state, expected = advance(lib, rates, state, shock)
            return state, (shock, expected)

        state = tuple(peer.array(np.full(samples, x)) for x in start)
        shock, expected = peer.scan(step, state, days, lambda: peer.normal(samples))[1]
        nll = expected - peer.array(cases[:, None]) * lib.log(expected) + peer.array(log_factorials[:, None])
        kl = kl_to_standard_normal(lib, p["m"] - peer.array(prior), p["s"])
        peer.named((shock, nll, kl))
        return nll.sum() / samples + kl.sum()

    return Workload({"m": prior, "s": np.full(4, -2.5)}, samples, dtype, graph, by_hand)


def hidden_markov(scale, dtype):
    """A Markov posterior over a batch of chains, marginalised, with drawn emission means and transitions."""
    rng, batch, steps, states, size = np.random.default_rng(0), scaled(21, scale), 61, 9, 3
    xs = rng.standard_normal((steps, batch, size))
    params = named_weights(rng, prior=(states, states), post=(states, states), w=(size, states))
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
        jax, jnp = peer.jax, peer.np
        x, means = peer.array(xs), peer.named(p["m"] + jnp.exp(p["s"]) * peer.normal(states, size))
        evidence, moves = x @ p["w"], jnp.exp(p["post"])  # q(j | i) = moves[i, j] * lifts[j] / totals[i]
        lifts = jnp.exp(evidence := evidence - peer.stop_gradient(evidence.max(-1, keepdims=True)))
        totals = lifts @ moves.T

        def step(before, row):
            return row[0] * ((before / row[1]) @ moves), before

        last, before = jax.lax.scan(step, jnp.zeros((batch, states), dtype).at[:, 0].set(1), (lifts, totals))
        after = jnp.concatenate([before[1:], last[None]])
        pairs = moves * jnp.einsum("tbi,tbj->ij", before / totals, lifts)
        nll = 0.5 * ((x**2).sum(-1)[..., None] + (means**2).sum(1)) - x @ means.T + size * LOG_ROOT_TAU
        energy = peer.named((after * (evidence + nll) - before * jnp.log(totals)).sum(-1)).sum()
        transitions = peer.named(p["prior"] + 0.1 * peer.normal(states, states))
        energy += (pairs * (p["post"] - jax.nn.log_softmax(transitions))).sum()
        return energy + peer.named(kl_to_standard_normal(jnp, p["m"], p["s"])).sum()

    return Workload(params, 1, dtype, graph, by_hand, jax_only=True)


def particle_filter(scale, dtype):
    """The bound of a bootstrap filter, with score-function resampling: as many classes as draws, and gathers."""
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
        jax, jnp = peer.jax, peer.np
        search = jax.vmap(lambda cumulative, u: jnp.searchsorted(cumulative, u, method="scan_unrolled"))

        def step(state, noise):
            x = jnp.tanh(state[0] @ p["a"]) + jnp.exp(p["drift"]) * noise[0]
            squares = ((x - peer.array(ys)[state[1]]) ** 2).sum(2)
            log_w = -0.5 * squares * jnp.exp(-2 * p["noise"]) - size * (p["noise"] + LOG_ROOT_TAU)
            total = peer.logsumexp(log_w, 1)
            parents = search(peer.stop_gradient(jnp.exp(log_w - total[:, None])).cumsum(1)[:, :-1], noise[1])
            log_p = jnp.take_along_axis(log_w, parents, 1).sum(1) - particles * total
            return (jnp.take_along_axis(x, parents[..., None], 1), state[1] + 1), (x, parents, log_count - total, log_p)

        def noise():
            return peer.normal(samples, particles, size), peer.uniform(samples, particles)

        *values, log_p = peer.scan(step, (jnp.zeros((samples, particles, size), dtype), 0), steps, noise)[1]
        nll = peer.named(values)[2]
        return ((log_p.T * leave_one_out(peer, (cost_to_go(peer, nll) - nll).T)).sum() + nll.sum()) / samples

    return Workload(params, samples, dtype, graph, by_hand, jax_only=True)


MODELS = [recurrent, epidemic]
JAX_ONLY = [hidden_markov, particle_filter]
