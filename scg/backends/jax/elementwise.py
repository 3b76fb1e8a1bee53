"""The elementwise primitives in JAX, with NumPy's answers at NaN, infinity and zero.

XLA rewrites arithmetic as if it were exact. No flag stops that inside a user's own `jit`, so where a rewrite would
change more than the last bit of a smooth result, the rules here hide its pattern.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special as jsp

from scg.ir.decompose import machine
from scg.ir.expr import BOOL, INT, Primitive
from scg.ir.ops import elementwise as ew
from scg.ir.ops import special

Function = Callable[..., Array]

# The ufuncs that `jax.numpy` has under the same name, with the same meaning.
_SAME = frozenset(
    getattr(np, name)
    for names in (
        "add subtract negative absolute floor ceil trunc mod fmod gcd lcm nextafter",
        "expm1 log log1p sqrt cbrt hypot sin cos tan sinh cosh tanh",
        "arcsin arccos arctan arctan2 arcsinh arccosh arctanh",
        "less less_equal equal not_equal bitwise_and bitwise_or bitwise_xor invert left_shift right_shift",
    )
    for name in names.split()
)


def _opaque(x: Array) -> Array:
    """Return x with its origin hidden from XLA. Else exp(a) · exp(b) would lose its overflow, and log(aᵇ) its NaN."""
    return jnp.where(jnp.isnan(x), jnp.nan, x)


def _multiply(x: Array, y: Array) -> Array:
    """Multiply, so that XLA never fuses the product with a sum.

    XLA computes a value anew in each kernel that reads it, and would fuse in some of them only. Then no element would
    equal the maximum, whose gradient would be lost.
    """
    return _opaque(x * y) if x.dtype.kind == "f" else x * y


def _divide(x: Array, y: Array) -> Array:
    """Divide, and keep XLA from rewriting the quotient.

    It would multiply by a shared divisor's reciprocal, so that 49 / 49 < 1, and make a / b / c into a / (b · c).
    """
    return _opaque(x / jnp.where(jnp.isnan(x), x, y))


def _floor_divide(x: Array, y: Array) -> Array:
    if x.dtype.kind != "f":
        return jnp.where(y == 0, 0, x // y)
    return jnp.where(y == 0, x / y, x // y)


def _extreme(beats: Function) -> Function:
    """Return a maximum or minimum that keeps NaN. XLA's own loses it on the CPU, if a long sum follows."""
    return lambda x, y: jnp.where(beats(x, y) | jnp.isnan(x), x, y)


def _exprel(x: Array) -> Array:
    return jnp.where(x == 0, 1, jnp.where(x == math.inf, x, jnp.expm1(x) / x))


def cast(x: Array, dtype: np.dtype) -> Any:
    if x.dtype == BOOL:  # XLA would make a product with it a selection, and False times NaN zero
        return jnp.where(x, dtype.type(1), dtype.type(0))
    if x.dtype.kind == "f" and dtype == INT:  # NaN and the too large become the least integer, which is no valid index
        return jnp.where(abs(x) < 2.0**63, x.astype(INT), np.iinfo(INT).min)
    return x.astype(dtype)


_FUNCTIONS: dict[Primitive, Function] = {
    ew.where: jnp.where,
    ew.multiply: _multiply,
    ew.divide: _divide,
    ew.floor_divide: _floor_divide,
    ew.exp: lambda x: _opaque(jnp.exp(x)),
    ew.power: lambda x, p: _opaque(x**p),
    ew.maximum: _extreme(jnp.greater),
    ew.minimum: _extreme(jnp.less),
    ew.rint: jnp.round,
    special.exprel: _exprel,
    special.i0e: jsp.i0e,
    special.i1e: jsp.i1e,
    machine.fma: lambda a, b, c: a * b + c,
    machine.lgamma: lax.lgamma,
}


def function_of(op: Primitive) -> Function | None:
    """Return the JAX function for an elementwise primitive, or None if it has none."""
    if isinstance(op, ew.Elementwise) and op not in _FUNCTIONS and op.function in _SAME:
        return getattr(jnp, op.function.__name__)
    return _FUNCTIONS.get(op)
