"""Helpers for the library's own formulas, which run on nodes and on plain arrays alike."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from scg.ir.expr import FLOAT64, Array, Expr
from scg.ir.ops.elementwise import cast, promote
from scg.ir.ops.markers import FORMULA, FORMULA_INPUT, UNDOING

Formula = Callable[..., Any]

quiet = np.errstate(all="ignore")  # the branch of `where` that is not taken may overflow


def continuous(formula: Formula, order: int = 1) -> Formula:
    """For a formula whose cases meet: the bias check skips it, and goes on at its arguments.

    It may have kinks, so second derivatives take it for a jump.
    """

    @functools.wraps(formula)
    @quiet
    def marked(*args: Any, **options: Any) -> Any:
        result = formula(*(FORMULA_INPUT.make(x) if isinstance(x, Expr) else x for x in args), **options)
        return FORMULA.make(result, attr=order) if isinstance(result, Expr) else result

    return marked


def smooth(formula: Formula) -> Formula:
    """The same, for a formula whose cases meet with the same slope."""
    return continuous(formula, order=2)


def upcast(x: Array) -> Any:
    """In float64, for a formula whose terms cancel by more than float32 would survive."""
    return cast(x, FLOAT64)


def downcast(x: Array) -> Any:
    """Back in the graph's own float type."""
    return cast(x, x.context.dtype) if isinstance(x, Expr) and x.is_float else x


def in_float64(formula: Formula) -> Formula:
    """Widens the arguments, and gives the result their type."""

    @functools.wraps(formula)
    @quiet
    def in_double(*args: Array) -> Any:
        nodes = [x for x in args if isinstance(x, Expr)]
        dtype = promote(nodes, "f")[0].dtype if nodes else np.result_type(*args, 1.0)
        return cast(formula(*map(upcast, args)), dtype)[()]

    return in_double


def standardised(x: Array, loc: Array, scale: Array) -> Any:
    """(x − loc) / scale, where either may be None. For a draw loc + scale · z, the compiler makes that z itself."""
    for undo, operand in ((np.subtract, loc), (np.divide, scale)):
        if operand is not None:
            x = undo(x, operand)
            x = UNDOING.make(x) if isinstance(x, Expr) else x
    return x


def polynomial(x: Array, coefficients: Sequence[Array]) -> Any:
    """The constant term comes first."""
    return functools.reduce(lambda total, c: total * x + c, coefficients[::-1])


def differences(function: Formula, args: Sequence[Array], k: int, step: Array) -> Any:
    """The derivative in argument k, by central differences of fourth order."""
    left2, left, right, right2 = (function(*args[:k], args[k] + n * step, *args[k + 1 :]) for n in (-2, -1, 1, 2))
    return (8 * (right - left) - (right2 - left2)) / (12 * step)
