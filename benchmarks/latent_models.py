"""Four models with discrete latents: as scg graphs, by hand in JAX, and in NumPyro.

A model gives its logits and likelihood once, as functions of a NumPy-like module, and each library wires them up.
"""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import TraceEnum_ELBO, TraceGraph_ELBO
from sklearn.datasets import load_digits

import scg

SAMPLES = 8
rng = np.random.default_rng(0)


def weights(rows, columns):
    return rng.normal(size=(rows, columns)) / np.sqrt(rows)


def digits(count):
    return (load_digits().data[:count] > 7).astype(np.float32)


def layered(params, data, latents, guide, prior, likelihood, enumerable=False):
    """`latents` maps each name to its family. `guide` and `prior` give a latent's logits from the others' values."""
    return SimpleNamespace(**locals(), is_chain=False)


def mixture(points=1000, classes=10):
    centres = 3 * rng.normal(size=(classes, 2))
    data = (centres[rng.integers(classes, size=points)] + rng.normal(size=(points, 2))).astype(np.float32)
    return layered(
        {
            "centres": rng.normal(size=(classes, 2)),
            "weights": np.zeros(classes),
            "q": 0.1 * rng.normal(size=(points, classes)),
        },
        data,
        {"z": "Categorical"},
        guide=lambda xp, p, x, values, name: p["q"],
        prior=lambda xp, p, values, name: p["weights"],
        likelihood=lambda xp, p, values: ("Normal", p["centres"][values["z"]]),
        enumerable=True,
    )


def belief_net(images=50):
    params = {"up1": weights(64, 32), "up2": weights(32, 16), "down1": weights(32, 64), "down2": weights(16, 32)}
    params |= {name: np.zeros(size) for name, size in {"q1": 32, "q2": 16, "p0": 64, "p1": 32, "p2": 16}.items()}
    return layered(
        params,
        digits(images),
        {"h1": "Bernoulli", "h2": "Bernoulli"},
        guide=lambda xp, p, x, values, name: (
            x @ p["up1"] + p["q1"] if name == "h1" else values["h1"] @ p["up2"] + p["q2"]
        ),
        prior=lambda xp, p, values, name: values["h2"] @ p["down2"] + p["p1"] if name == "h1" else p["p2"],
        likelihood=lambda xp, p, values: ("Bernoulli", values["h1"] @ p["down1"] + p["p0"]),
    )


def categorical_vae(images=50, variables=8, classes=10, hidden=64):
    """Several coupled latents for each image, as in Jang et al. (2017)."""
    codes = variables * classes
    params = {
        "e1": weights(64, hidden),
        "e2": weights(hidden, codes),
        "d1": weights(codes, hidden),
        "d2": weights(hidden, 64),
    }

    def decode(xp, p, values):
        one_hot = (values["z"][..., None] == xp.arange(classes)) * 1.0
        return "Bernoulli", xp.tanh(one_hot.reshape(*one_hot.shape[:-2], codes) @ p["d1"]) @ p["d2"] + p["bias"]

    return layered(
        params | {"bias": np.zeros(64), "prior": np.zeros((variables, classes))},
        digits(images),
        {"z": "Categorical"},
        guide=lambda xp, p, x, values, name: (xp.tanh(x @ p["e1"]) @ p["e2"]).reshape(images, variables, classes),
        prior=lambda xp, p, values, name: p["prior"],
        likelihood=decode,
    )


def hidden_markov(steps=25, states=5):
    """The guide is a Markov chain too: its logits are a row of `moves`, plus the step's own."""
    data = (np.repeat(rng.integers(states, size=steps // 5), 5) + rng.normal(size=steps) / 2).astype(np.float32)
    params = {name: weights(states, states) for name in ("moves", "prior")}
    params |= {"means": np.linspace(0, states, states), "own": 0.1 * rng.normal(size=(steps, states))}
    return SimpleNamespace(params=params, data=data, is_chain=True, enumerable=True)


MODELS = {model.__name__: model for model in (mixture, belief_net, categorical_vae, hidden_markov)}


def observed(library, family, argument):
    return library.Normal(argument, 1.0) if family == "Normal" else library.Bernoulli(logits=argument)


def graph_of(model, params, estimator):
    g = scg.Graph(np.float32)
    p, x = {name: g.param(name, value) for name, value in params.items()}, g.input("x", model.data)
    if model.is_chain:

        def step(state, row):
            q = scg.Categorical(logits=p["moves"][state] + row[0])
            z = g.stochastic("z", q, estimator=estimator)
            log_p = scg.Categorical(logits=p["prior"][state]).log_prob(z) + scg.Normal(p["means"][z], 1.0).log_prob(
                row[1]
            )
            g.cost("elbo", q.log_prob(z) - log_p)
            return z, None

        g.scan(step, 0, (p["own"], x))
        return g
    values = {}
    for name, family in model.latents.items():
        q = getattr(scg, family)(logits=model.guide(np, p, x, values, name))
        values[name] = g.stochastic(name, q, estimator=estimator)
        g.cost(f"log q({name})", q.log_prob(values[name]))
    for name, family in model.latents.items():
        g.cost(f"log p({name})", -getattr(scg, family)(logits=model.prior(np, p, values, name)).log_prob(values[name]))
    g.cost("log p(x)", -observed(scg, *model.likelihood(np, p, values)).log_prob(x))
    return g


def jitted(loss, params):
    @jax.jit
    def step(params, key):
        key, now = jax.random.split(key)
        return jax.grad(loss)(params, now), key

    on_device, state = jax.device_put(params), {"key": jax.random.key(0)}

    def call():
        gradient, state["key"] = jax.block_until_ready(step(on_device, state["key"]))
        return gradient

    return call


# --- by hand: leave-one-out for each image or step, without the zero-mean score of log q


def jax_draw(family, key, logits):
    if family == "Categorical":
        return jax.random.categorical(key, logits)
    return (jax.random.uniform(key, logits.shape, logits.dtype) < jax.nn.sigmoid(logits)).astype(logits.dtype)


def jax_log_prob(family, argument, value):
    if family == "Categorical":
        return (jax.nn.log_softmax(argument) * jax.nn.one_hot(value, argument.shape[-1], dtype=argument.dtype)).sum(-1)
    return -0.5 * (value - argument) ** 2 if family == "Normal" else value * argument - jax.nn.softplus(argument)


def score_term(log_q, cost):
    """Return the score-function term with a leave-one-out baseline. The samples are on the first axis."""
    return (log_q * jax.lax.stop_gradient(cost - cost.mean(0))).sum() / (SAMPLES - 1)


def by_hand_call(model, params):
    x, stop_gradient = jnp.asarray(model.data), jax.lax.stop_gradient

    def per_row(terms):
        return terms.reshape(SAMPLES, len(x), -1).sum(-1)

    def layers(p, key):
        values, log_q = {}, {}
        for (name, family), own in zip(model.latents.items(), jax.random.split(key, len(model.latents))):
            logits = model.guide(jnp, p, x, values, name)
            full = logits if values else jnp.broadcast_to(logits, (SAMPLES, *logits.shape))
            values[name] = jax_draw(family, own, stop_gradient(full))
            log_q[name] = per_row(jax_log_prob(family, logits, values[name]))
        cost = -per_row(jax_log_prob(*model.likelihood(jnp, p, values), x))
        priors = {
            n: per_row(jax_log_prob(f, model.prior(jnp, p, values, n), values[n])) for n, f in model.latents.items()
        }
        first, *later = model.latents
        upper = sum(stop_gradient(log_q[name]) for name in later) - sum(
            priors.values()
        )  # all that a later layer reaches
        total = cost + stop_gradient(log_q[first]) + upper
        return (
            total.sum() / SAMPLES
            + score_term(log_q[first], total)
            + sum(score_term(log_q[name], upper) for name in later)
        )

    def chain(p, key):
        def step(state, row):
            z = jnp.argmax(stop_gradient(p["moves"])[state] + row, -1)
            return z, (state, z)

        noise = jax.random.gumbel(key, (len(x), SAMPLES, len(p["means"])), x.dtype)
        before, z = (
            s.T for s in jax.lax.scan(step, jnp.zeros(SAMPLES, int), stop_gradient(p["own"])[:, None] + noise)[1]
        )
        log_q = jax_log_prob("Categorical", p["moves"][before] + p["own"], z)
        costs = (
            stop_gradient(log_q)
            - jax_log_prob("Categorical", p["prior"][before], z)
            - jax_log_prob("Normal", p["means"][z], x)
        )
        return costs.sum() / SAMPLES + score_term(log_q, jnp.cumsum(costs[:, ::-1], 1)[:, ::-1])

    return jitted(chain if model.is_chain else layers, params)


# --- in a probabilistic language


def programs(model, language, library, xp, p, x, enumerated, settings, markov):
    """The model and the guide, in the words that Pyro and NumPyro share."""
    infer = {"enumerate": "parallel"} if enumerated else settings

    def latent(family, logits, batch_axes):
        d = getattr(library, family)(logits=logits)
        return d.to_event(batch_axes) if batch_axes else d

    def layers_guide():
        values = {}
        with language.plate("rows", len(x)):
            for name, family in model.latents.items():
                logits = model.guide(xp, p, x, values, name)
                values[name] = language.sample(
                    name, latent(family, logits, int(not model.enumerable)), infer=dict(infer)
                )

    def layers_model():
        values = {}
        with language.plate("rows", len(x)):
            for name, family in reversed(model.latents.items()):
                logits = model.prior(xp, p, values, name)
                values[name] = language.sample(name, latent(family, logits, int(not model.enumerable)))
            language.sample("x", observed(library, *model.likelihood(xp, p, values)).to_event(1), obs=x)

    def chain_guide():
        state = 0
        for t in markov(range(len(x))):
            state = language.sample(
                f"z{t}", library.Categorical(logits=p["moves"][state] + p["own"][t]), infer=dict(infer)
            )

    def chain_model():
        state = 0
        for t in markov(range(len(x))):
            state = language.sample(f"z{t}", library.Categorical(logits=p["prior"][state]))
            language.sample(f"x{t}", library.Normal(p["means"][state], 1.0), obs=x[t])

    return (chain_model, chain_guide) if model.is_chain else (layers_model, layers_guide)


def numpyro_call(model, params, enumerated):
    """Enumeration is exact, so it needs one particle."""
    elbo = TraceEnum_ELBO(max_plate_nesting=int(not model.is_chain)) if enumerated else TraceGraph_ELBO(SAMPLES)
    markov = iter
    if enumerated:
        from numpyro.contrib.funsor import markov

    def loss(p, key):
        return elbo.loss(
            key, {}, *programs(model, numpyro, dist, jnp, p, jnp.asarray(model.data), enumerated, {}, markov)
        )

    return jitted(loss, params)
