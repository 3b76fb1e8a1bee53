"""Traces formulas on scalars, such as special functions and the random number generator, for a back end to inline."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from scg.compiler.rewrites.simplify import simplify
from scg.ir.decompose.formulas import Formula
from scg.ir.expr import ARGUMENT, BITS, CONSTANT, Context, Expr, argument, constant, topological_order
from scg.ir.ops.noise import variates

Value = TypeVar("Value")


@functools.cache
def trace_formula(formula: Formula, dtype: np.dtype, *dtypes: np.dtype) -> list[Expr]:
    """Return the formula's simplified results for scalar arguments of `dtypes`, which are named 0, 1 and so on.

    `dtype` is the float type of the Python numbers in it.
    """
    context = Context(dtype)
    results = formula(*(argument(context, k, (), t) for k, t in enumerate(dtypes)))
    results = results if isinstance(results, list | tuple) else [results]
    return simplify([x if isinstance(x, Expr) else constant(x, np.result_type(x)) for x in results])


@functools.cache
def noise_formula(kind: str, dtype: np.dtype) -> list[Expr]:
    """Return the traced random numbers of one Philox block. The arguments are its number, the stream and the key."""
    return trace_formula(functools.partial(variates, kind, dtype), dtype, BITS, BITS, BITS)


def interpret(
    results: Sequence[Expr],
    args: Sequence[Value],
    literal: Callable[[Expr], Value],
    apply: Callable[[Expr, list[Value]], Value],
) -> list[Value]:
    """Run a traced formula on a back end's own values. `literal` makes a constant, and `apply` any other operation."""
    values: dict[Expr, Value] = {}
    for e in topological_order(results):
        if e.op is ARGUMENT or e.op is CONSTANT:
            values[e] = args[e.attr.name] if e.op is ARGUMENT else literal(e)
        else:
            values[e] = apply(e, [values[arg] for arg in e.args])
    return [values[e] for e in results]
