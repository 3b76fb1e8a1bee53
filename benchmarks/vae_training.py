"""The demo's VAE beside the same model and schedule written by hand in JAX: `python -m benchmarks.vae_training`."""

import contextlib
import io
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

from examples import vae
from examples.digits import dense, initial_layers, load_digits


def negative_elbo(p, x, key):
    h = jax.nn.relu(dense(p, "encoder", x))
    mean, log_scale = dense(p, "mean", h), dense(p, "log_scale", h)
    z = mean + jnp.exp(log_scale) * jax.random.normal(key, mean.shape, mean.dtype)
    logits = dense(p, "pixels", jax.nn.relu(dense(p, "decoder", z)))
    kl = 0.5 * (mean**2 + jnp.exp(2 * log_scale) - 1) - log_scale
    return ((jax.nn.softplus(logits) - x * logits).sum() + kl.sum()) / len(x)


def by_hand(training, held_out, seed):
    optimizer = optax.adam(vae.LEARNING_RATE)

    @jax.jit
    def step(params, state, key, x):
        key, noise = jax.random.split(key)
        change, state = optimizer.update(jax.grad(negative_elbo)(params, x, noise), state)
        return optax.apply_updates(params, change), state, key

    params, key, rng = initial_layers(vae.LAYERS, seed), jax.random.key(seed), np.random.default_rng(seed)
    epochs = -(-vae.STEPS * vae.BATCH // len(training))
    order = np.concatenate([rng.permutation(len(training)) for _ in range(epochs)])
    state, start = optimizer.init(params), time.perf_counter()
    for rows in order.reshape(-1, vae.BATCH)[: vae.STEPS]:
        params, state, key = step(params, state, key, training[rows])
    key.block_until_ready()
    elapsed = time.perf_counter() - start
    return -np.mean([negative_elbo(params, held_out, k) for k in jax.random.split(key, 16)]), elapsed


def with_scg(training, held_out, seed):
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        params = vae.train(training, vae.STEPS, seed)
    elapsed = time.perf_counter() - start
    return vae.elbo(params, held_out), elapsed


def main():
    digits = load_digits()
    print("| Seed | Held-out ELBO, scg | By hand in JAX | Seconds, scg | JAX |\n|---|--:|--:|--:|--:|")
    for seed in range(3):
        (ours, our_time), (theirs, their_time) = with_scg(*digits, seed), by_hand(*digits, seed)
        print(f"| {seed} | {ours:.2f} | {theirs:.2f} | {our_time:.1f} | {their_time:.1f} |", flush=True)


if __name__ == "__main__":
    main()
