"""The JAX back end: the same program through `jax.jit`, on JAX's default device.

- `runtime` splits a program at its black boxes, and compiles the parts between them.
- `tracing` simplifies the program, and traces its regions and loops in the groups that `horizontal_fusion` finds.
- `operations` lowers each operation by a rule from `elementwise` or `arrays`, or else through a `callback` to NumPy.
- `opaque` wraps a traced program as one JAX primitive, for use inside a user's own JAX code.
"""

from scg.backends.jax.runtime import Jax

__all__ = ["Jax"]
