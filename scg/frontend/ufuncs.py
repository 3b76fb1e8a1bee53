"""The elementwise functions of NumPy that are no primitives of their own."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from scg.errors import GraphError
from scg.ir import elementwise as ew
from scg.ir.elementwise import as_expr, cast, promote, where
from scg.ir.expr import BITS, BOOL, INT, NO_OWNER, Array, Expr
from scg.ir.protocol import HANDLERS, handles
from scg.ir.shapes import scalar_of


def _truth(x: Array) -> Expr:
    return cast(as_expr(x), BOOL)


def _on(least: str, function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*promote(operands, least))


def _bitwise(op: ew.Elementwise) -> Callable[..., Expr]:
    def handler(*operands: Array) -> Expr:
        args = promote(operands, op.least)
        if args[0].is_float:
            raise GraphError(f"`{op.name}` needs booleans or integers. Compare first, as in `(a > 0) & (b > 0)`.")
        return op.make(*args)

    return handler


def _or_on_booleans(arithmetic: ew.Elementwise, logic: ew.Elementwise) -> Callable[..., Expr]:
    def handler(x: Array, y: Array) -> Expr:
        args = promote((x, y))
        return (logic if args[0].dtype == BOOL else arithmetic).make(*args)

    return handler


def _unless_whole(op: ew.Elementwise) -> Callable[[Expr], Expr]:
    return lambda x: op.make(x) if x.is_float else x


@handles(np.power)
def _power(x: Array, p: Array) -> Expr:
    x, p = promote((x, p), "i")
    n = scalar_of(p)
    if x.is_float or n is None or n < 0 or p.ndim:
        return ew.power(x, p)
    result = np.ones_like(x)
    for bit in f"{n:b}":
        result = result * result * x if bit == "1" else result * result
    return result


@handles(np.astype)
def _astype(x: Expr, dtype: Any, copy: bool = True) -> Expr:
    """Any float is the graph's float, and any integer int64."""
    dtype = np.dtype(dtype)
    if dtype.kind not in "fiub":
        raise GraphError(f"A node holds floats, integers or booleans, not {dtype}.")
    if dtype.kind == "f":
        return cast(x, dtype if x.owner is NO_OWNER else x.owner.dtype)
    return cast(x, BOOL if dtype == BOOL else BITS if x.dtype == dtype == BITS else INT)


@handles(np.where)
def _where(condition: Array, x: Array = None, y: Array = None) -> Expr:
    if x is None or y is None:
        raise GraphError("Shapes are static, so `np.where` needs all three arguments: `np.where(mask, x, 0)`.")
    return where(condition, x, y)


@handles(np.clip)
def _clip(x: Array, a_min: Array = None, a_max: Array = None, *, min: Array = None, max: Array = None) -> Expr:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


@handles(np.round, np.around)
def _round(x: Expr, decimals: int = 0) -> Array:
    return np.rint(x * 10.0**decimals) / 10.0**decimals if decimals else np.rint(x)


@handles(np.nan_to_num)
def _nan_to_num(x: Expr, copy: bool = True, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Expr:
    if not x.is_float:
        return x
    largest = float(np.finfo(x.dtype).max)
    infinite = where(x > 0, largest if posinf is None else posinf, -largest if neginf is None else neginf)
    return where(np.isfinite(x), x, where(np.isnan(x), nan, infinite))


_BITWISE = ew.bitwise_and, ew.bitwise_or, ew.bitwise_xor, ew.invert, ew.left_shift, ew.right_shift
HANDLERS.update({op.function: _bitwise(op) for op in _BITWISE})
HANDLERS.update({op.function: _unless_whole(op) for op in (ew.floor, ew.ceil, ew.rint, ew.trunc)})
HANDLERS.update(
    {
        np.add: _or_on_booleans(ew.add, ew.bitwise_or),
        np.multiply: _or_on_booleans(ew.multiply, ew.bitwise_and),
        np.maximum: _or_on_booleans(ew.maximum, ew.bitwise_or),
        np.minimum: _or_on_booleans(ew.minimum, ew.bitwise_and),
        np.positive: lambda x: x,
        np.conjugate: lambda x: x,
        np.greater: lambda x, y: ew.less(y, x),
        np.greater_equal: lambda x, y: ew.less_equal(y, x),
        np.logical_and: lambda x, y: _truth(x) & _truth(y),
        np.logical_or: lambda x, y: _truth(x) | _truth(y),
        np.logical_xor: lambda x, y: _truth(x) ^ _truth(y),
        np.logical_not: lambda x: ~_truth(x),
        np.isnan: lambda x: x != x,
        np.isinf: lambda x: np.abs(as_expr(x, "f")) == np.inf,
        np.isfinite: lambda x: np.abs(as_expr(x, "f")) < np.inf,
        np.isposinf: lambda x: x == np.inf,
        np.isneginf: lambda x: x == -np.inf,
        np.square: _on("i", lambda x: x * x),
        np.reciprocal: lambda x: 1 / x,
        np.fabs: _on("f", np.abs),
        np.float_power: ew.power,
        np.divmod: lambda x, y: (x // y, x % y),
        np.fmax: _on("b", lambda x, y: np.maximum(where(x != x, y, x), where(y != y, x, y))),
        np.fmin: _on("b", lambda x, y: np.minimum(where(x != x, y, x), where(y != y, x, y))),
        np.heaviside: _on("f", lambda x, at_zero: where(x == 0, at_zero, 0.5 + 0.5 * np.sign(x))),
        np.exp2: lambda x: ew.power(2.0, x),
        np.log2: lambda x: np.log(x) / math.log(2),
        np.log10: lambda x: np.log(x) / math.log(10),
        np.deg2rad: lambda x: x * (math.pi / 180),
        np.radians: lambda x: x * (math.pi / 180),
        np.rad2deg: lambda x: x * (180 / math.pi),
        np.degrees: lambda x: x * (180 / math.pi),
    }
)
