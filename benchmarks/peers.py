"""Runs an estimator that is written by hand in JAX, PyTorch and autograd. PyTorch is skipped if absent."""

from importlib.util import find_spec

import autograd
import autograd.numpy as anp
import jax
import jax.numpy as jnp
import numpy as np
from autograd.tracer import getval

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)


class Eager:
    def scan(self, step, carry, length, noise):
        ys = []
        for _ in range(length):
            carry, y = step(carry, noise())
            ys.append(y)
        return carry, tuple(self.np.stack(list(column)) for column in zip(*ys))


class Autograd(Eager):
    np, array, hold = anp, staticmethod(np.asarray), staticmethod(getval)
    softplus = staticmethod(lambda x: anp.maximum(x, 0) + anp.log1p(anp.exp(-anp.abs(x))))
    sigmoid = staticmethod(lambda x: 1 / (1 + anp.exp(-x)))

    def __init__(self, dtype):
        self.normal = lambda *shape: rng.standard_normal(shape, dtype)
        self.uniform = lambda *shape: rng.random(shape, dtype)
        self.real = lambda mask: mask.astype(dtype)


class Torch(Eager):
    def __init__(self, torch, dtype):
        dtype = getattr(torch, dtype)
        self.np, self.array, self.hold = torch, torch.as_tensor, torch.detach
        self.softplus, self.sigmoid = torch.nn.functional.softplus, torch.sigmoid
        self.normal = lambda *shape: torch.randn(shape, dtype=dtype)
        self.uniform = lambda *shape: torch.rand(shape, dtype=dtype)
        self.real = lambda mask: mask.to(dtype)


class Jax:
    np, array, hold = jnp, staticmethod(jnp.asarray), staticmethod(jax.lax.stop_gradient)
    softplus, sigmoid = staticmethod(jax.nn.softplus), staticmethod(jax.nn.sigmoid)

    def __init__(self, dtype, key, draw_in_loop):
        self.key, self.draw_in_loop = key, draw_in_loop
        self.normal = lambda *shape: jax.random.normal(self.split(), shape, dtype)
        self.uniform = lambda *shape: jax.random.uniform(self.split(), shape, dtype)
        self.real = lambda mask: mask.astype(dtype)

    def split(self):
        self.key, key = jax.random.split(self.key)
        return key

    def scan(self, step, carry, length, noise):
        keys, after = jax.random.split(self.split(), length), self.key

        def draw(key):
            self.key = key
            return noise()

        if self.draw_in_loop:
            result = jax.lax.scan(lambda carry, key: step(carry, draw(key)), carry, keys)
        else:
            result = jax.lax.scan(step, carry, jax.vmap(draw)(keys))
        self.key = after
        return result


def jax_call(w, params, generator, draw_in_loop):
    @jax.jit
    def grad(params, state):
        state, key = jax.random.split(jax.random.wrap_key_data(state, impl=generator))
        peer = Jax(w.dtype, key, draw_in_loop)
        return jax.grad(lambda p: w.by_hand(peer, p))(params), jax.random.key_data(state)

    params = jax.tree.map(jnp.asarray, params)
    state = jax.random.key_data(jax.random.key(0, impl=generator))

    def call():
        nonlocal state
        result, state = grad(params, state)
        state.block_until_ready()
        return result

    return call


def torch_call(w, params):
    import torch

    peer = Torch(torch, w.dtype)
    tensors = {name: torch.tensor(value, requires_grad=True) for name, value in params.items()}
    return lambda: torch.autograd.grad(w.by_hand(peer, tensors), list(tensors.values()))


def peer_calls(w, params):
    by_autograd = autograd.grad(lambda p: w.by_hand(Autograd(w.dtype), p))
    calls = {
        "jax": jax_call(w, params, "threefry2x32", False),
        "jax rbg": jax_call(w, params, "rbg", False),
        "jax, draws in the loop": jax_call(w, params, "threefry2x32", True),
        "autograd": lambda: by_autograd(params),
    }
    return calls | ({"torch": torch_call(w, params)} if find_spec("torch") else {})
