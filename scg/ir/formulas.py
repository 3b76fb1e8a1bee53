"""Decorators for the library's own formulas, which run on nodes and on plain arrays alike."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from scg.ir.elementwise import as_operand, cast, promote
from scg.ir.expr import FLOAT64, Array, Expr, constant
from scg.ir.markers import VOUCHED, VOUCHED_FROM

Formula = Callable[..., Any]

quiet = np.errstate(all="ignore")  # the branch of `where` that is not taken may overflow


def continuous(formula: Formula, order: int = 1) -> Formula:
    """For a formula whose cases meet: the bias check skips it, and goes on at its arguments.

    It may have kinks, so second derivatives take it for a jump.
    """

    @functools.wraps(formula)
    @quiet
    def vouched(*args: Any, **options: Any) -> Any:
        result = formula(*(VOUCHED_FROM.make(x) if isinstance(x, Expr) else x for x in args), **options)
        return VOUCHED.make(result, attr=order) if isinstance(result, Expr) else result

    return vouched


def smooth(formula: Formula) -> Formula:
    """The same, for a formula whose cases meet with the same slope."""
    return continuous(formula, order=2)


def in_float64(formula: Formula) -> Formula:
    """For a formula whose terms cancel by more than float32 would survive."""

    @functools.wraps(formula)
    @quiet
    def widened(*args: Array, **options: Any) -> Any:
        args = tuple(map(as_operand, args))
        nodes = [x for x in args if isinstance(x, Expr)]
        if not nodes:
            result = formula(*(np.asarray(x, FLOAT64) for x in args), **options)
            return np.asarray(result, np.result_type(*args, 1.0))[()]
        wide = (cast(x, FLOAT64) if isinstance(x, Expr) else constant(x, FLOAT64) for x in args)
        return cast(formula(*wide, **options), promote(nodes, "f")[0].dtype)

    return widened
