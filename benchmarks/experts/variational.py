"""Gradients of an ELBO, mostly near its optimum, where noise decides the result of training."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jax.flatten_util import ravel_pytree
from jax.scipy.special import digamma, gammaln, logsumexp
from jax.scipy.stats import norm
from scipy.optimize import minimize

import scg
from benchmarks.experts.base import Model, antithetic, independent
from benchmarks.workloads.base import kl_to_standard_normal


def optimum(loss, params):
    """Return the parameters that minimise a loss with fixed noise."""
    start, unflatten = ravel_pytree(params)
    f = jax.jit(jax.value_and_grad(lambda x: loss(unflatten(x), random.key(1))))
    return jax.tree.map(np.asarray, unflatten(minimize(f, start, jac=True, method="L-BFGS-B").x))


def prior_kl(mean, log_scale):
    return kl_to_standard_normal(jnp, mean, log_scale).sum()


def standard_prior(g, name, mean, log_scale):
    """Declare a draw from a diagonal guide, with its two terms of the ELBO."""
    q = scg.Normal(mean, np.exp(log_scale))
    w = g.stochastic(name, q)
    g.cost(f"log q/p {name}", q.log_prob(w) - scg.Normal(0.0, 1.0).log_prob(w))
    return w


def logistic(rows, samples=16, columns=30):
    """Bayesian logistic regression on correlated features."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, columns)) @ (0.15 * rng.standard_normal((columns, columns)) + np.eye(columns) / 2)
    y = 1.0 * (rng.logistic(size=rows) < x @ rng.normal(0, 0.5, columns))

    def declare(g, p):
        g.cost("y", -scg.Bernoulli(logits=x @ standard_prior(g, "w", p["m"], p["s"])).log_prob(y))

    def local(p, key, samples=samples):
        logits = x @ p["m"] + jnp.sqrt(x**2 @ jnp.exp(2 * p["s"])) * antithetic(key, samples, rows)
        return (jax.nn.softplus(logits) - y * logits).mean(0).sum() + prior_kl(p["m"], p["s"])

    params = optimum(partial(local, samples=256), {"m": np.zeros(columns), "s": np.zeros(columns)})
    return Model(params, samples, declare, {"local reparameterisation, antithetic": jax.grad(local)})


def full_rank(rows, samples=16):
    """A decay curve with unknown noise, under a correlated guide."""
    time = np.linspace(0, 4, rows)
    y = 2 * np.exp(-0.8 * time) + 0.5 + np.random.default_rng(0).normal(0, 0.2, rows)

    def curve(lib, u):
        return lib.exp(u[0] - lib.exp(u[1]) * time) + u[2]

    def factor(lib, p):
        return lib.exp(p["s"])[:, None] * (lib.tril(p["tilt"], -1) + np.eye(4))

    def declare(g, p):
        q = scg.MultivariateNormal(p["m"], scale_tril=factor(np, p))
        u = g.stochastic("u", q)
        g.cost("log q/p", q.log_prob(u) - scg.Normal(0.0, 1.0).log_prob(u).sum())
        g.cost("y", -scg.Normal(curve(np, u), np.exp(u[3])).log_prob(y))

    def log_joint(u):
        return norm.logpdf(u).sum() + norm.logpdf(y, curve(jnp, u), jnp.exp(u[3])).sum()

    def plain(p, key):
        noise = antithetic(key, 4096, 4)
        return -jax.vmap(log_joint)(p["m"] + noise @ factor(jnp, p).T).mean() - p["s"].sum()

    def landing(p, key, draw):
        u, held = p["m"] + draw(key, samples, 4) @ factor(jnp, p).T, lax.stop_gradient(p)
        white = jax.scipy.linalg.solve_triangular(factor(jnp, held), (u - held["m"]).T, lower=True)
        return (norm.logpdf(white).sum(0) - jax.vmap(log_joint)(u)).mean()

    experts = {
        "sticking the landing": jax.grad(partial(landing, draw=independent)),
        "sticking the landing, antithetic": jax.grad(partial(landing, draw=antithetic)),
    }
    params = optimum(plain, {"m": np.zeros(4), "s": np.full(4, -3.0), "tilt": np.zeros((4, 4))})
    return Model(params, samples, declare, experts)


def bayesian_net(hidden, samples=4, rows=100, inputs=50):
    """A Bayesian neural network with one hidden layer, early in its training."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, inputs))
    y = np.sin(x[:, 0]) + 0.3 * rng.standard_normal(rows)
    params = {"m1": rng.normal(0, 0.1, (inputs, hidden)), "m2": rng.normal(0, 0.1, hidden)}
    params |= {"s1": np.full((inputs, hidden), -2.0), "s2": np.full(hidden, -2.0)}

    def declare(g, p):
        w1, w2 = (standard_prior(g, f"w{k}", p[f"m{k}"], p[f"s{k}"]) for k in "12")
        g.cost("y", -scg.Normal(np.tanh(x @ w1) @ w2, 0.3).log_prob(y))

    def local(p, key):
        def layer(h, k, key, *shape):
            return h @ p[f"m{k}"] + jnp.sqrt(h**2 @ jnp.exp(2 * p[f"s{k}"])) * random.normal(key, (samples, *shape))

        first, second = random.split(key)
        out = layer(jnp.tanh(layer(x, 1, first, rows, hidden)), 2, second, rows)
        return -norm.logpdf(y, out, 0.3).mean(0).sum() + sum(prior_kl(p[f"m{k}"], p[f"s{k}"]) for k in "12")

    return Model(params, samples, declare, {"local reparameterisation": jax.grad(local)}, repeats=100)


def importance_weighted(draws, samples=1, rows=32, width=10):
    """The importance-weighted bound of a linear Gaussian model, under an amortised guide."""
    rng = np.random.default_rng(0)
    x = rng.normal(0, 2**0.5, (rows, width))
    params = {"a": np.eye(width) / 2 + rng.normal(0, 0.02, (width, width)), "s": np.full(width, -0.3)}

    def declare(g, p):
        q = scg.Normal(x @ p["a"], np.exp(p["s"]))
        z = g.stochastic("z", q, shape=(draws, rows, width))
        log_weights = scg.Normal(0.0, 1.0).log_prob(z) + scg.Normal(z, 1.0).log_prob(x) - q.log_prob(z)
        g.cost("bound", np.log(draws) - scg.logsumexp(log_weights.sum(-1), axis=0))

    def doubly(p, key):
        z, held = x @ p["a"] + jnp.exp(p["s"]) * random.normal(key, (draws, rows, width)), lax.stop_gradient(p)
        log_weights = (norm.logpdf(z) + norm.logpdf(x, z) - norm.logpdf(z, x @ held["a"], jnp.exp(held["s"]))).sum(-1)
        return -(lax.stop_gradient(jnp.exp(2 * (log_weights - logsumexp(log_weights, 0)))) * log_weights).sum()

    return Model(params, samples, declare, {"doubly reparameterised": jax.grad(doubly)})


def polls(states, samples=8, ages=6, columns=3):
    """A hierarchical logistic regression. Each answer looks up the effects of its state and of its age group."""
    rng, rows = np.random.default_rng(0), 25 * states
    state, age = rng.integers(states, size=rows), rng.integers(ages, size=rows)
    x = rng.standard_normal((rows, columns))
    truth = x @ rng.normal(0, 0.5, columns) + rng.normal(0, 0.8, states)[state] + rng.normal(0, 0.5, ages)[age]
    y, ends = 1.0 * (rng.logistic(size=rows) < truth), np.cumsum([0, columns, states, ages, 2])

    def parts(vector):
        return [vector[a:b] for a, b in zip(ends, ends[1:])]

    def declare(g, p):
        guides = [scg.Normal(m, np.exp(s)) for m, s in zip(parts(p["m"]), parts(p["s"]))]
        draws = [g.stochastic(name, q) for name, q in zip(("slopes", "by_state", "by_age", "log_spread"), guides)]
        slopes, by_state, by_age, log_spread = draws
        scales = 1.0, np.exp(log_spread[0]), np.exp(log_spread[1]), 1.0
        g.cost("log q", sum(q.log_prob(z).sum() for q, z in zip(guides, draws)))
        g.cost("prior", -sum(scg.Normal(0.0, scale).log_prob(z).sum() for scale, z in zip(scales, draws)))
        g.cost("y", -scg.Bernoulli(logits=x @ slopes + by_state[state] + by_age[age]).log_prob(y))

    def local(p, key, samples=samples):
        """Draw each answer's logit. All else has a closed form."""
        m, v = parts(p["m"]), parts(jnp.exp(2 * p["s"]))
        mean, variance = x @ m[0] + m[1][state] + m[2][age], x**2 @ v[0] + v[1][state] + v[2][age]
        logits = mean + jnp.sqrt(variance) * antithetic(key, samples, rows)
        precisions, log_scales = (1, *jnp.exp(2 * v[3] - 2 * m[3]), 1), (0, *m[3], 0)
        prior = sum(((m[k] ** 2 + v[k]) * precisions[k] / 2 + log_scales[k]).sum() for k in range(4))
        return (jax.nn.softplus(logits) - y * logits).mean(0).sum() + prior - p["s"].sum()

    params = optimum(partial(local, samples=32), {"m": np.zeros(ends[-1]), "s": np.full(ends[-1], -1.0)})
    return Model(params, samples, declare, {"local reparameterisation, antithetic": jax.grad(local)})


def poisson_factors(users, samples=4, rank=4):
    """A Poisson matrix factorisation with Gamma(1, 1) priors and Gamma guides, after coordinate ascent.

    The parameters' first rows belong to the users, and the rest to half as many items.
    """
    rng, rows = np.random.default_rng(0), users + users // 2

    def rates(factors):
        return factors[..., :users, :] @ factors[..., users:, :].swapaxes(-1, -2)

    y = 1.0 * rng.poisson(rates(rng.exponential(size=(rows, rank))))

    def allotted(shape, rate):
        """Return the counts that each factor is expected to explain, and the sums of the means that it multiplies."""
        typical, mean = jnp.exp(digamma(shape)) / rate, shape / rate
        counts = jax.grad(lambda z: (y * jnp.log(rates(z))).sum())(typical) * typical
        return counts, jax.grad(lambda z: rates(z).sum())(mean)

    def ascend(_, guide):
        shape = 1 + allotted(*guide)[0]
        for half in (np.arange(rows) < users, np.arange(rows) >= users):
            guide = shape, jnp.where(half[:, None], 1 + allotted(shape, guide[1])[1], guide[1])
        return guide

    guide = lax.fori_loop(0, 200, ascend, tuple(rng.uniform(1, 2, (2, rows, rank))))
    params = {"log_shape": np.log(guide[0]), "log_rate": np.log(guide[1])}

    def declare(g, p):
        factors = []
        for name, part in {"users": slice(users), "items": slice(users, None)}.items():
            q = scg.Gamma(np.exp(p["log_shape"][part]), np.exp(p["log_rate"][part]))
            factors.append(z := g.stochastic(name, q))
            g.cost(f"log q/p {name}", q.log_prob(z) - scg.Gamma(1.0, 1.0).log_prob(z))
        g.cost("y", -scg.Poisson(factors[0] @ factors[1].T).log_prob(y))

    def drawn(p, key):
        shape, rate = jnp.exp(p["log_shape"]), jnp.exp(p["log_rate"])
        return shape, rate, random.gamma(key, shape, (samples, rows, rank)) / rate

    def landing(p, key):
        shape, rate, z = drawn(p, key)
        log_ratio = lax.stop_gradient(shape - 1) * jnp.log(z) - lax.stop_gradient(rate - 1) * z
        return (log_ratio.sum() + (rates(z) - y * jnp.log(rates(z))).sum()) / samples

    def beyond_the_bound(p, key):
        """Draw only what the closed-form bound of coordinate ascent leaves out."""
        shape, rate, z = drawn(p, key)
        counts, mean_log = lax.stop_gradient(allotted(shape, rate)[0]), digamma(shape) - jnp.log(rate)
        kl = (shape - 1) * digamma(shape) - gammaln(shape) + jnp.log(rate) + shape / rate - shape
        gap = ((y * jnp.log(rates(z))).sum() - (counts * jnp.log(z)).sum()) / samples
        return (kl - counts * mean_log).sum() + rates(shape / rate).sum() - gap

    experts = {"sticking the landing": jax.grad(landing), "conjugate bound as control": jax.grad(beyond_the_bound)}
    return Model(params, samples, declare, experts, 100)


SIZES = {
    logistic: (500,),
    full_rank: (200,),
    bayesian_net: (100,),
    importance_weighted: (64,),
    polls: (10, 200),
    poisson_factors: (20, 120),
}
