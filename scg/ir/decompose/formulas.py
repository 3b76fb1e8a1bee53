"""Helpers for the library's own formulas, which are written once in NumPy.

The same formula then runs on plain arrays, and is traced on expressions for the back ends.
"""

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
    """Declare that a formula written in cases is continuous, so that the search for jumps skips its inside.

    The search resumes at its arguments, so every node that it uses must be one of them. It may have kinks.
    """

    @functools.wraps(formula)
    @quiet
    def marked(*args: Any, **options: Any) -> Any:
        result = formula(*(FORMULA_INPUT.make(x) if isinstance(x, Expr) else x for x in args), **options)
        return FORMULA.make(result, attr=order) if isinstance(result, Expr) else result

    return marked


def smooth(formula: Formula) -> Formula:
    """Declare that a formula written in cases is continuous, and that its derivative is too."""
    return continuous(formula, order=2)


def upcast(x: Array) -> Any:
    """Convert to float64, for a formula whose terms cancel by more than float32 would survive."""
    return cast(x, FLOAT64)


def downcast(x: Array) -> Any:
    """Convert a float expression back to its graph's float type."""
    return cast(x, x.context.dtype) if isinstance(x, Expr) and x.is_float else x


def in_float64(formula: Formula) -> Formula:
    """Make a formula compute in float64, and return its result in the float type of its arguments."""

    @functools.wraps(formula)
    @quiet
    def in_double(*args: Array) -> Any:
        nodes = [x for x in args if isinstance(x, Expr)]
        dtype = promote(nodes, "f")[0].dtype if nodes else np.result_type(*args, 1.0)
        return cast(formula(*map(upcast, args)), dtype)[()]

    return in_double


def standardised(x: Array, loc: Array, scale: Array) -> Any:
    """Return (x − loc) / scale, where either may be None. For a draw loc + scale · z, it compiles to z itself."""
    for undo, operand in ((np.subtract, loc), (np.divide, scale)):
        if operand is not None:
            x = undo(x, operand)
            x = UNDOING.make(x) if isinstance(x, Expr) else x
    return x


def polynomial(x: Array, coefficients: Sequence[Array]) -> Any:
    """Evaluate a polynomial by Horner's rule. The constant term comes first."""
    return functools.reduce(lambda total, c: total * x + c, coefficients[::-1])


def differences(function: Formula, args: Sequence[Array], k: int, step: Array) -> Any:
    """Return the derivative in argument k, by central differences of fourth order."""
    left2, left, right, right2 = (function(*args[:k], args[k] + n * step, *args[k + 1 :]) for n in (-2, -1, 1, 2))
    return (8 * (right - left) - (right2 - left2)) / (12 * step)
