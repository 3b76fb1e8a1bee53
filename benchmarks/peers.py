"""Runs an estimator that is written by hand in JAX and in PyTorch, as the peer of each of scg's calls."""

from functools import partial
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import optax

jax.config.update("jax_enable_x64", True)
REPEATS, STEPS, RATE = 100, 100, 1e-5  # of `estimate` and `fit`


class _Peer:
    """The array library, random numbers and loops that a workload's `by_hand` may use. It lasts for one call."""

    def __init__(self, dtype):
        self.dtype, self.values = dtype, []

    def named(self, value):
        self.values.append(value)
        return value

    def array(self, x):
        return self.np.asarray(x.astype(self.dtype, copy=False) if x.dtype.kind == "f" else x)


class _Jax(_Peer):
    jax = jax  # for the workloads that only JAX runs
    np, stop_gradient, logsumexp = jnp, staticmethod(jax.lax.stop_gradient), staticmethod(jax.nn.logsumexp)
    softplus, sigmoid, relu, lgamma = map(staticmethod, (jax.nn.softplus, jax.nn.sigmoid, jax.nn.relu, jax.lax.lgamma))

    def __init__(self, dtype, key, draw_in_loop):
        super().__init__(dtype)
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

    def scan_over(self, step, carry, xs):
        return jax.lax.scan(step, carry, xs)[1]


class _Torch(_Peer):
    def __init__(self, torch, dtype, arrays):
        super().__init__(dtype)
        self.np, self.stop_gradient, self.logsumexp, self.arrays = torch, torch.detach, torch.logsumexp, arrays
        self.softplus, self.sigmoid, self.relu = torch.nn.functional.softplus, torch.sigmoid, torch.relu
        self.lgamma, dtype = torch.lgamma, getattr(torch, dtype)
        self.normal = lambda *shape: torch.randn(shape, dtype=dtype)
        self.uniform = lambda *shape: torch.rand(shape, dtype=dtype)
        self.real = lambda mask: mask.to(dtype)
        self.used = 0

    def array(self, x):
        """Return x as a tensor, which is converted on the first call alone."""
        if self.used == len(self.arrays):
            self.arrays.append(super().array(x))
        self.used += 1
        return self.arrays[self.used - 1]

    def scan(self, step, carry, length, noise):
        return self._loop(step, carry, (noise() for _ in range(length)))

    def scan_over(self, step, carry, xs):
        return self._loop(step, carry, zip(*xs))[1]

    def _loop(self, step, carry, xs):
        ys = []
        for x in xs:
            carry, y = step(carry, x)
            ys.append(y)
        return carry, tuple(self.np.stack(list(column)) for column in zip(*ys))


def jax_calls(w, generator, draw_in_loop):
    """Return the JAX versions of each of scg's calls, in lists by the call's name."""
    params, optimizer = jax.tree.map(jnp.asarray, w.params), optax.adam(RATE)

    def loss(p, key):
        return w.by_hand(_Jax(w.dtype, key, draw_in_loop), p)

    def hvp(point_and_vector, key):  # Were they one argument, XLA would share the products of both.
        return jax.jvp(partial(jax.grad(loss), key=key), *((x,) for x in point_and_vector))[1]

    def sample(p, key):
        w.by_hand(peer := _Jax(w.dtype, key, draw_in_loop), p)
        return peer.values

    def estimate(over, p, key):
        draws = over(partial(jax.value_and_grad(loss), p), jax.random.split(key, REPEATS))
        return jax.tree.map(lambda x: (x.mean(0), x.std(0) / REPEATS**0.5), draws)

    def running_estimate(p, key):
        def add(sums, key):
            draw = jax.value_and_grad(loss)(p, key)
            return (jax.tree.map(jnp.add, sums[0], draw), jax.tree.map(lambda s, x: s + x * x, sums[1], draw)), None

        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(jax.value_and_grad(loss), p, key))
        return jax.lax.scan(add, (zeros, zeros), jax.random.split(key, REPEATS))[0]

    def step(state, key):
        cost, gradient = jax.value_and_grad(loss)(state[0], key)
        change, moments = optimizer.update(gradient, state[1])
        return (optax.apply_updates(state[0], change), moments), cost

    def with_key(function, argument, state):
        state, key = jax.random.split(jax.random.wrap_key_data(state, impl=generator))
        return function(argument, key), jax.random.key_data(state)

    def call_of(function, argument=params):
        jitted, state = jax.jit(partial(with_key, function)), jax.random.key_data(jax.random.key(0, impl=generator))

        def call():
            nonlocal state
            result, state = jitted(argument, state)
            state.block_until_ready()
            return result

        return call

    jitted_step, start = jax.jit(partial(with_key, step), donate_argnums=0), jax.random.key(0, impl=generator)

    def fit():
        state, key, costs = (jax.tree.map(jnp.copy, params), optimizer.init(params)), jax.random.key_data(start), []
        for _ in range(STEPS):
            (state, cost), key = jitted_step(state, key)
            costs.append(cost)
        return jax.block_until_ready(state), costs

    estimates = [running_estimate]
    if sum(x.size for x in w.params.values()) < 20_000 and w.samples < 2000:  # else all repeats at once fill the memory
        estimates.append(partial(estimate, lambda f, keys: jax.vmap(f)(keys)))
    return {
        "grad": [call_of(jax.grad(loss))],
        "value_and_grad": [call_of(jax.value_and_grad(loss))],
        "hvp": [call_of(hvp, (params, params))],
        "estimate": list(map(call_of, estimates)),
        "sample": [call_of(sample)],
        "fit": [fit],
    }


def torch_calls(w):
    import torch

    tensors, arrays = {name: torch.tensor(value, requires_grad=True) for name, value in w.params.items()}, []
    leaves = list(tensors.values())

    def grad(**options):
        return torch.autograd.grad(w.by_hand(_Torch(torch, w.dtype, arrays), tensors), leaves, **options)

    def hvp():
        slope = sum((g * x.detach()).sum() for g, x in zip(grad(create_graph=True), leaves))
        return torch.autograd.grad(slope, leaves, allow_unused=True)

    def estimate():
        sums, squares = ([torch.zeros_like(x) for x in leaves] for _ in range(2))
        for _ in range(REPEATS):
            for total, square, x in zip(sums, squares, grad()):
                total.add_(x), square.addcmul_(x, x)

    @torch.no_grad()
    def sample():
        return w.by_hand(_Torch(torch, w.dtype, arrays), tensors)

    return {
        "grad": [grad],
        "value_and_grad": [grad],
        "hvp": [hvp],
        "estimate": [estimate],
        "sample": [sample],
        "fit": [],
    }


def peers_of(w):
    """Return each peer's calls for a workload, by the peer's name. PyTorch is skipped if it is absent."""
    peers = {"jax": jax_calls(w, "threefry2x32", False), "jax, rbg": jax_calls(w, "rbg", False)}
    if "scan" in str(
        jax.make_jaxpr(lambda p, key: w.by_hand(_Jax(w.dtype, key, True), p))(w.params, jax.random.key(0))
    ):
        peers["jax, draws in the loop"] = jax_calls(w, "threefry2x32", True)
    return peers | ({"torch": torch_calls(w)} if find_spec("torch") and not w.jax_only else {})
