"""The JAX back end: the same program through `jax.jit`, on JAX's default device."""

from scg.backends.jax.runtime import Jax

__all__ = ["Jax"]
