"""Lowers one operation to JAX: by its own rule, by tracing the library's formula for it, or else on the host."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from scg.backends.formulas import interpret, noise_formula, trace_formula
from scg.backends.jax import arrays, elementwise
from scg.backends.jax.arrays import LoweringRule
from scg.backends.jax.callback import callback
from scg.ir.decompose import special_functions
from scg.ir.decompose.formulas import Formula
from scg.ir.expr import BITS, CONSTANT, FLOAT64, Expr, Primitive, value_of
from scg.ir.ops.elementwise import CAST, Elementwise
from scg.ir.ops.routines import REPEAT, Routine
from scg.ir.ops.shapes import scalar_of


def apply(e: Expr, args: Sequence[Array]) -> Array:
    """Trace one operation, given the values of its arguments."""
    return (lowering_rule(e.op) or _on_host)(e, *args)


def lowering_rule(op: Primitive) -> LoweringRule | None:
    """Return the rule that traces a primitive into JAX, or None if it must run on the host."""
    if function := elementwise.function_of(op):
        return lambda e, *args: function(*args)
    # JAX's own special functions lose digits in the tails and next to roots.
    if formula := op.body if isinstance(op, Routine) else special_functions.FORMULAS.get(op):
        return functools.partial(_in_float64, formula)
    return _RULES.get(op)


def _on_host(e: Expr, *args: Array) -> Array:
    """Trace a callback to the operation's NumPy function."""
    is_elementwise = isinstance(e.op, Elementwise)
    operands = jnp.broadcast_arrays(*args) if is_elementwise else args
    like = jax.ShapeDtypeStruct(
        operands[0].shape if is_elementwise else e.shape, e.dtype
    )  # a traced formula's is scalar
    return callback(lambda *x: [e.op.evaluate(e, *x)], [like], *operands, elementwise=is_elementwise)[0]


def literal(x: np.ndarray) -> Array:
    """Return a constant hidden from XLA, which would make (x + a) + b into x + (a + b), and fold arrays slowly."""
    return lax.optimization_barrier(jnp.asarray(x)) if x.dtype.kind == "f" else jnp.asarray(x)


def _trace_on_arrays(results: Sequence[Expr], args: Sequence[Array]) -> list[Array]:
    """Trace a formula of scalars on arrays, element by element."""
    return interpret(results, args, lambda e: jnp.asarray(value_of(e)), apply)


def _on_floats(formula: Callable[..., Any], count: int) -> list[Expr]:
    return trace_formula(formula, FLOAT64, *[FLOAT64] * count)


def _in_float64(formula: Formula, e: Expr, *args: Array) -> Array:
    (result,) = _trace_on_arrays(_on_floats(formula, len(args)), [x.astype(FLOAT64) for x in args])
    return jnp.broadcast_to(result, jnp.broadcast_shapes(*(x.shape for x in args))).astype(e.dtype)


def _repeat(e: Expr, *args: Array) -> Array:
    """Trace an elementwise loop, in which all elements go round for as long as any needs to."""
    step = _on_floats(e.attr, len(args) - 1)

    def advance(before: list[Array]) -> list[Array]:
        going, *state = before
        again, result, *rest = _trace_on_arrays(step, state)
        return jnp.broadcast_arrays(going & again, jnp.where(going, result, state[0]), *rest)

    start = jnp.broadcast_arrays(*args)
    runs_once = scalar_of(step[0]) is False
    return (advance(start) if runs_once else lax.while_loop(lambda state: state[0].any(), advance, start))[1]


def draws(noises: Sequence[Expr], key: Array, start: Array) -> Array:
    """Trace draws that differ in their streams alone, and return them on a leading axis."""
    numbers = noise_formula(noises[0].attr.kind, noises[0].dtype)

    def draw(stream: Array) -> Array:
        return arrays.noise(noises[0], start, lambda blocks: _trace_on_arrays(numbers, [blocks, stream, key]))

    return jax.vmap(draw)(jnp.asarray(np.array([e.attr.stream for e in noises], BITS)))


_RULES: dict[Primitive, LoweringRule] = {
    **arrays.RULES,
    CONSTANT: lambda e: literal(value_of(e)),
    CAST: lambda e, x: elementwise.cast(x, e.dtype),
    REPEAT: _repeat,
}
