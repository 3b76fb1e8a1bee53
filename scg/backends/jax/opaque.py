"""Lets a 64-bit computation run inside a user's transformations, whatever the user's settings are.

Tracing under `jax.enable_x64` is not enough: JAX traces again when it batches or lowers, long after, and would then
narrow half of the types. So the computation is one opaque JAX primitive, whose rules each restore the settings.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from scg.backends.jax.tracing import Vmaps, settings

Computation = Callable[..., list[jax.Array]]  # takes the `Vmaps` around it, then arrays

_OPAQUE = Primitive("scg")
_OPAQUE.multiple_results = True


class OpaqueCall:
    """A computation as a function of its arrays. JAX can `jit`, `vmap` and `scan` it, but not differentiate it."""

    def __init__(self, computation: Computation) -> None:
        self.jitted = jax.jit(computation, static_argnums=0)
        self.mapped = functools.cache(functools.partial(_mapped, computation))

    def __call__(self, *args: Any) -> list[jax.Array]:
        return _OPAQUE.bind(*vary_together(args), opaque=self)


def _varying(types: Iterable[Any]) -> frozenset[Hashable]:
    """Return the axes of a `shard_map` along which one of these types differs between devices."""
    return frozenset().union(*(x.manual_axis_type.varying for x in types))


def vary_together(args: Sequence[Any]) -> list[Any]:
    """Under `shard_map`, mark each argument as varying wherever one of them is. JAX then sums its cotangents there."""
    types = [jax.typeof(x) for x in args]
    axes = _varying(types)
    lacking = (tuple(axes - _varying([x])) for x in types)
    return [lax.pcast(x, own, to="varying") if own else x for x, own in zip(args, lacking)]


def _local(types: Iterable[Any]) -> list[ShapedArray]:
    """Return the types as one device sees them. The computation has no collective, so it need not know what varies."""
    return [x.update(manual_axis_type=jax.sharding.ManualAxisType()) for x in types]


def _mapped(computation: Computation, axes: tuple[int | None, ...], size: int) -> OpaqueCall:
    """Return the computation under a `vmap` of this size, over these axes of its arguments."""

    def mapped(vmaps: Vmaps, *args: jax.Array) -> list[jax.Array]:
        vmaps = vmaps.nested(size)
        return jax.vmap(functools.partial(computation, vmaps), axes, axis_name=vmaps.axes[-1])(*args)

    return OpaqueCall(mapped)


@_OPAQUE.def_impl
def _run(*args: jax.Array, opaque: OpaqueCall) -> list[jax.Array]:
    with settings():
        return opaque.jitted(Vmaps(), *args)


@_OPAQUE.def_abstract_eval
def _types(*args: ShapedArray, opaque: OpaqueCall) -> list[ShapedArray]:
    with settings():
        results = opaque.jitted.eval_shape(Vmaps(), *_local(args))
    varying = jax.sharding.ManualAxisType(varying=_varying(args))
    return [ShapedArray(x.shape, x.dtype, sharding=x.sharding, manual_axis_type=varying) for x in results]


def _lower(context: mlir.LoweringRuleContext, *args: Any, opaque: OpaqueCall) -> Any:
    context = context.replace(avals_in=_local(context.avals_in), avals_out=_local(context.avals_out))
    with settings():
        return mlir.lower_fun(functools.partial(opaque.jitted, Vmaps()))(context, *args)


def _batch(args: Sequence[jax.Array], axes: Sequence[int | None], opaque: OpaqueCall) -> tuple[Any, list[int]]:
    size = next(x.shape[axis] for x, axis in zip(args, axes) if axis is not None)
    results = opaque.mapped(tuple(axes), size)(*args)
    return results, [0] * len(results)


mlir.register_lowering(_OPAQUE, _lower, cacheable=False)
batching.primitive_batchers[_OPAQUE] = _batch
