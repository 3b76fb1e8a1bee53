"""Simulations and policies: long chains of draws. In JAX, steps lie on the first axis and samples on the last."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random

import scg
from benchmarks.experts.base import Model, antithetic, independent


def centred(x):
    """Return each sample less the mean of the others."""
    return (x - x.mean(-1, keepdims=True)) * x.shape[-1] / (x.shape[-1] - 1)


def to_go(cost):
    return cost[::-1].cumsum(0)[::-1]


def with_regression(simulate, params, samples):
    """Return the score-function estimator, less a linear fit of the cost-to-go on each step's state and surprises.

    `simulate(p, key, n)` gives for each step: features of the state, surprises (sums of draws less their means),
    costs, and by parameter the scores and the slopes of those means. The fit uses other samples, and is not timed.
    """

    def features(states, surprises):
        return jnp.concatenate([jnp.ones_like(states[:, :1]), states, surprises], 1)

    states, surprises, costs, _, _ = simulate(params, random.key(99), 4096)
    x, fits, rest, count = np.asarray(features(states, surprises)), [], 0.0, surprises.shape[1]
    for t in reversed(range(len(costs))):
        rest = rest + np.asarray(costs[t])
        fits.insert(0, np.linalg.lstsq(x[t].T, rest, rcond=1e-10)[0])
        rest = rest - fits[0][-count:] @ x[t, -count:]
    fits = np.array(fits)[..., None]

    def expert(p, key):
        states, surprises, costs, scores, slopes = simulate(p, key, samples)
        explained = (fits[:, -count:] * surprises).sum(1)
        residual = to_go(costs - explained) + explained - (fits * features(states, surprises)).sum(1)
        return {k: (scores[k] * residual + (fits[:, -count:] * slopes[k]).sum(1)).sum(0).mean() for k in p}

    return expert


def epidemic(days, samples=512, people=10_000, recovery=0.18):
    """The share who fall ill in a chain-binomial model."""
    params = {"contact": 0.4}

    def declare(g, p):
        def step(carry, _):
            well, ill = carry
            new = g.stochastic("new", scg.Binomial(well, probs=1 - np.exp(-p["contact"] * ill / people)))
            g.cost("ill", new / people)
            return (well - new, ill + new - g.stochastic("cured", scg.Binomial(ill, probs=recovery))), None

        g.scan(step, (0.99 * people, 0.01 * people), length=days)

    def simulate(p, key, n):
        def step(state, key):
            chance = jnp.stack([-jnp.expm1(-p["contact"] * state[1] / people), jnp.full(n, recovery)])
            new, cured = draws = random.binomial(key, state, chance)
            surprise, slope = draws - state * chance, (1 - chance[0]) * state[1] / people
            score = jnp.where(state[1] > 0, surprise[0] * slope / (chance[0] * (1 - chance[0])), 0)
            slopes = jnp.stack([state[0] * slope, jnp.zeros(n)])
            result = state / people, surprise, new / people, {"contact": score}, {"contact": slopes}
            return state + jnp.stack([-new, new - cured]), result

        return lax.scan(step, jnp.array([[0.99], [0.01]]) * jnp.full(n, people), random.split(key, days))[1]

    return Model(params, samples, declare, {"regression controls": with_regression(simulate, params, samples)})


def random_walk(steps, samples=1024):
    """A walk that steps up with probability exp(−x / scale)."""

    def declare(g, p):
        def step(x, _):
            return x + 2 * g.stochastic("up", scg.Bernoulli(probs=np.exp(-x / p["scale"]))) - 1, None

        g.cost("c", g.scan(step, 0.0, length=steps)[0] ** 2)

    def triples(p, key):
        """Follow one alternative path on the same noise, which each step replaces in proportion to its weight."""

        def step(carry, noise):
            x, other, total = carry
            chance = jnp.exp(-x / p["scale"])
            up = noise[0] < chance
            weight = jnp.where(up, 0, chance * x / p["scale"] ** 2 / (1 - chance))
            x, other = x + 2 * up - 1, other + 2 * (noise[0] < jnp.exp(-other / p["scale"])) - 1
            total = jnp.where(other == x, 0, total) + weight
            return (x, jnp.where(noise[1] * total < weight, x + 2, other), total), None

        (x, other, total), _ = lax.scan(step, (jnp.zeros(samples),) * 3, random.uniform(key, (steps, 2, samples)))
        return {"scale": (total * (other**2 - x**2)).mean()}

    return Model({"scale": 2.0 * steps}, samples, declare, {"stochastic triples": triples})


def chaos(steps, samples=4096):
    """A noisy map that stretches, so that pathwise derivatives grow without bound."""

    def declare(g, p):
        def step(x, _):
            x = p["gain"] * np.sin(x) + 0.3 * g.stochastic("z", scg.Normal(0.0, 1.0))
            g.cost("c", x**2 / steps)
            return x, None

        g.scan(step, 1.0, length=steps)

    def score_of_the_state(p, key):
        def step(x, z):
            return (after := p["gain"] * jnp.sin(x) + 0.3 * z), (z * jnp.sin(x) / 0.3, after**2 / steps)

        score, cost = lax.scan(step, jnp.ones(samples), random.normal(key, (steps, samples)))[1]
        return {"gain": (score * centred(to_go(cost))).sum(0).mean()}

    return Model({"gain": 4.0}, samples, declare, {"score of the state": score_of_the_state})


def contagion(agents, samples=128, days=30, outside=0.01):
    """An agent-based model: the mean share who are ill, where each agent catches an illness from its contacts."""
    contacts = np.triu(np.random.default_rng(0).random((agents, agents)) < 6 / agents, 1)
    contacts, start = 1.0 * (contacts | contacts.T), 1.0 * (np.arange(agents) < agents / 5)
    params = {"transmission": 0.08, "recovery": 0.2}

    def declare(g, p):
        def step(ill, _):
            risk = 1 - np.exp(-outside - p["transmission"] * (contacts @ ill))
            infected = g.stochastic("infected", scg.Bernoulli(probs=risk))
            recovered = g.stochastic("recovered", scg.Bernoulli(probs=p["recovery"]), shape=agents)
            ill = ill * (1 - recovered) + (1 - ill) * infected
            g.cost("ill", ill.mean() / days)
            return ill, None

        g.scan(step, start, length=days)

    def simulate(p, key, n):
        """One draw serves each agent. The features pool agents, by their contacts and by those who are ill."""
        pools = np.stack([np.ones(agents), contacts.sum(0), contacts.sum(0) ** 2]) / agents

        def step(ill, noise):
            exposure, share = contacts @ ill, ill.mean(0)

            def pooled(x):
                return jnp.vstack([pools @ x, share * x.mean(0), (exposure * x).mean(0)])

            escape = jnp.exp(-outside - p["transmission"] * exposure)
            chance = jnp.where(ill, 1 - p["recovery"], 1 - escape)
            after, slopes = 1.0 * (noise < chance), {"transmission": (1 - ill) * exposure * escape, "recovery": -ill}
            scores = {k: (x * (after - chance) / (chance * (1 - chance))).sum(0) for k, x in slopes.items()}
            cost = after.mean(0) / days
            return after, (pooled(ill), pooled(after - chance), cost, scores, jax.tree.map(pooled, slopes))

        return lax.scan(step, start[:, None] * jnp.ones(n), random.uniform(key, (days, agents, n)))[1]

    return Model(params, samples, declare, {"regression controls": with_regression(simulate, params, samples)})


def gene_network(volume, samples=128, steps=50, tau=0.1):
    """A reaction network by tau-leaping: the final concentration of a dimer that represses its own gene.

    The species are mRNA, protein and dimer. Their counts grow with the volume.
    """
    params = {"transcription": 8.0, "translation": 2.0, "binding": 0.02}
    changes = np.array([[1, 0, 0, -1, 0, 0], [0, 1, -2, 0, -1, 0], [0, 0, 1, 0, 0, -1.0]])
    start = volume * np.array([2.0, 5.0, 0.0])

    def propensities(lib, p, counts):
        mrna, protein, dimer = counts
        transcription = p["transcription"] * volume / (1 + dimer / (10 * volume))
        binding = p["binding"] * protein * lib.maximum(protein - 1, 0) / volume
        return lib.stack([transcription, p["translation"] * mrna, binding, mrna, 0.3 * protein, 0.2 * dimer])

    def declare(g, p):
        def step(counts, _):
            firings = g.stochastic("firings", scg.Poisson(tau * propensities(np, p, counts)))
            return np.maximum(counts + changes @ firings, 0), None

        g.cost("dimer", g.scan(step, start, length=steps)[0][2] / volume)

    def simulate(p, key, n):
        """The features are quadratic in the counts, and so the surprises' weights are linear in them."""

        def step(counts, x):
            (key, last), rates, state = x, tau * propensities(jnp, p, counts), counts / volume

            def weighted(firings):
                change = changes @ firings / volume
                return jnp.vstack([change, (change[:, None] * state).reshape(-1, n)])

            firings = random.poisson(key, rates)
            after = jnp.maximum(counts + changes @ firings, 0)
            scores = {k: (firings - rates)[i] / p[k] for i, k in enumerate(params)}
            slopes = {k: weighted(np.eye(6)[:, [i]] * rates / p[k]) for i, k in enumerate(params)}
            features = jnp.vstack([state, state**2, state * jnp.roll(state, 1, 0)])
            return after, (features, weighted(firings - rates), last * after[2] / volume, scores, slopes)

        return lax.scan(step, start[:, None] * jnp.ones(n), (random.split(key, steps), np.eye(steps)[-1]))[1]

    return Model(params, samples, declare, {"regression controls": with_regression(simulate, params, samples)}, 100)


def steering(steps, samples=32, hidden=16, dt=0.1):
    """A network draws the speed and the turn of a vehicle, which should drive to the origin."""
    rng = np.random.default_rng(0)
    params = {"w1": rng.normal(0, 0.5, (hidden, 4)), "w2": rng.normal(0, 0.2, (2, hidden)), "log_std": np.full(2, -1.0)}
    start = np.array([-2.0, 1.0, 0.5])

    def policy(lib, p, state):
        x, y, heading = state
        return p["w2"] @ lib.tanh(p["w1"] @ lib.stack([x, y, lib.cos(heading), lib.sin(heading)]))

    def move(lib, state, action):
        speed, turn = lib.tanh(action)
        state = state + dt * lib.stack([speed * lib.cos(state[2]), speed * lib.sin(state[2]), 2 * turn])
        return state, ((state[:2] ** 2).sum(0) + 0.1 * (action**2).sum(0)) / steps

    def declare(g, p):
        def step(state, _):
            action = g.stochastic("action", scg.Normal(policy(np, p, state), np.exp(p["log_std"])))
            state, cost = move(np, state, action)
            g.cost("c", cost)
            return state, None

        g.scan(step, start, length=steps)

    def pathwise(p, key, draw):
        def step(state, z):
            return move(jnp, state, policy(jnp, p, state) + jnp.exp(p["log_std"])[:, None] * z)

        noise = jnp.moveaxis(draw(key, samples, steps, 2), 0, -1)
        return lax.scan(step, start[:, None] * jnp.ones(samples), noise)[1].sum(0).mean()

    experts = {f"pathwise, {x.__name__}": jax.grad(partial(pathwise, draw=x)) for x in (independent, antithetic)}
    return Model(params, samples, declare, experts)


def lorenz(steps, samples=64, sites=8, dt=0.01):
    """The mean energy of the Lorenz 96 system with noise. Its chaos only shows after some hundred steps."""
    start, spread = np.random.default_rng(0).normal(2, 3, sites), dt**0.5

    def drift(lib, x, forcing):
        return x + dt * ((lib.roll(x, -1, 0) - lib.roll(x, 2, 0)) * lib.roll(x, 1, 0) - x + forcing)

    def declare(g, p):
        def step(x, _):
            x = g.stochastic("x", scg.Normal(drift(np, x, p["forcing"]), spread))
            g.cost("energy", (x**2).mean() / steps)
            return x, None

        g.scan(step, start, length=steps)

    def damped(p, key, rate):
        """Each step hands a share of the pathwise derivative to the score function, which stops its growth."""

        def step(carry, z):
            x, tangent = jax.jvp(partial(drift, jnp), (carry[0], p["forcing"]), (carry[1], 1.0))
            x, score, tangent = x + spread * z, rate * dt * (tangent * z).sum(0) / spread, (1 - rate * dt) * tangent
            return (x, tangent), (score, (x**2).mean(0), 2 * (x * tangent).mean(0))

        first = start[:, None] * jnp.ones(samples), jnp.zeros((sites, samples))
        score, cost, slope = lax.scan(step, first, jnp.moveaxis(antithetic(key, samples, steps, sites), 0, -1))[1]
        # The halves are each other's antithetic twins, so each takes its baseline from itself alone.
        advantage = centred(to_go(cost).reshape(steps, 2, -1)).reshape(steps, -1)
        return {"forcing": (slope + score * advantage).mean()}

    experts = {
        "pathwise, antithetic": partial(damped, rate=0.0),
        "damped pathwise and score": partial(damped, rate=10.0),
    }
    return Model({"forcing": 8.0}, samples, declare, experts, 100)


SIZES = {
    epidemic: (60,),
    random_walk: (200,),
    chaos: (100,),
    contagion: (20, 200),
    gene_network: (1, 30),
    steering: (20, 200),
    lorenz: (100, 1000),
}
