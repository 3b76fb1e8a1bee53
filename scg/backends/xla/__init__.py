"""The JAX back end: the same program through `jax.jit`, on JAX's default device."""

from scg.backends.xla.runtime import Jax

__all__ = ["Jax"]
