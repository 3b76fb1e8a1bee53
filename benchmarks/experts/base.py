"""The `Model` type, and what experts' estimators share."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import random


class Model(NamedTuple):
    params: dict
    samples: int
    declare: Callable  # (g, p) writes the model into a graph
    experts: dict  # label: (p, key) -> the gradient, from as many samples
    repeats: int = 200  # the calls from which a variance is measured


def independent(key, samples, *shape):
    return random.normal(key, (samples, *shape))


def antithetic(key, samples, *shape):
    half = random.normal(key, (samples // 2, *shape))
    return jnp.concatenate([half, -half])


def jitted(expert, params):
    """Return a call without arguments that gives an expert's gradient from fresh noise."""

    @jax.jit
    def grad(params, state):
        state, key = random.split(state)
        return expert(params, key), state

    params, state = jax.tree.map(lambda value: jnp.asarray(value, float), params), random.PRNGKey(0)

    def call():
        nonlocal state
        result, state = jax.block_until_ready(grad(params, state))
        return result

    return call
