"""The elementwise functions of NumPy that are written in terms of primitives, or that check their operands first."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from scg.errors import GraphError
from scg.frontend.operands import as_nodes, node_dtype, promoting
from scg.ir.decompose.formulas import smooth
from scg.ir.expr import BITS, BOOL, INT, Array, Expr
from scg.ir.ops import elementwise as ew
from scg.ir.ops.elementwise import as_expr, cast, promote, where
from scg.ir.ops.lookup import pick
from scg.ir.ops.shapes import scalar_of
from scg.ir.protocol import HANDLERS, handles
from scg.ir.smoothness import (
    DISCONTINUOUS,
    SMOOTH,
)


def _truth(x: Array) -> Expr:
    return cast(as_expr(x), BOOL)


def _refusing_floats(op: ew.Elementwise, least: str, needs: str) -> Callable[..., Expr]:
    """Return a handler that promotes its operands to at least the kind `least`, and refuses floats."""

    def handler(*operands: Array) -> Expr:
        args = promote(operands, least)
        if args[0].is_float:
            raise GraphError(f"`{op.name}` needs {needs}.")
        return op.make(*args)

    return handler


def _bitwise(op: ew.Elementwise) -> Callable[..., Expr]:
    return _refusing_floats(op, op.least, "booleans or integers. Compare first, as in `(a > 0) & (b > 0)`")


def _on_integers(op: ew.Elementwise) -> Callable[..., Expr]:
    return _refusing_floats(op, "i", "integers. Write `x.astype(int)`")


def _or_on_booleans(arithmetic: ew.Elementwise, logic: ew.Elementwise) -> Callable[..., Expr]:
    """Return a handler that uses `logic` if the operands are booleans, as NumPy does, and otherwise `arithmetic`."""

    def handler(x: Array, y: Array) -> Expr:
        args = promote((x, y))
        return (logic if args[0].dtype == BOOL else arithmetic).make(*args)

    return handler


def _identity_on_integers(op: ew.Elementwise) -> Callable[[Expr], Expr]:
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
def _astype(x: Expr, dtype: Any) -> Expr:
    return x if x.dtype == dtype == BITS else cast(x, node_dtype(dtype, x))


@handles(np.where)
def _where(condition: Array, x: Array = None, y: Array = None) -> Expr:
    if x is None or y is None:
        raise GraphError("Shapes are static, so `np.where` needs all three arguments: `np.where(mask, x, 0)`.")
    return where(condition, x, y)


@handles(np.clip)
def _clip(x: Array, a_min: Array = None, a_max: Array = None, *, min: Array = None, max: Array = None) -> Expr:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    x = as_nodes(x, *(bound for bound in (low, high) if bound is not None))[0]
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


@handles(np.round, np.around)
def _round(x: Array, decimals: int = 0) -> Array:
    if decimals < 0:
        return cast(np.rint(x / 10.0**-decimals) * 10.0**-decimals, x.dtype)
    return np.rint(x * 10.0**decimals) / 10.0**decimals if decimals and x.is_float else np.rint(x)


@handles(np.nan_to_num)
def _nan_to_num(x: Expr, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Expr:
    if not x.is_float:
        return x
    largest = float(np.finfo(x.dtype).max)
    bounded = np.minimum(x, largest) if posinf is None else where(x == np.inf, posinf, x)
    bounded = np.maximum(bounded, -largest) if neginf is None else where(x == -np.inf, neginf, bounded)
    return where(np.isnan(x), nan, bounded)


@handles(np.reciprocal)
def _reciprocal(x: Expr) -> Expr:
    return 1 / x if x.is_float else where(np.abs(as_expr(x, "i")) == 1, x, 0)


@handles(np.copysign)
def _copysign(x: Array, y: Array) -> Expr:
    x, y = promote((x, y), "f")
    return where(signbit(y), -np.abs(x), np.abs(x))


@handles(np.modf)
def _modf(x: Expr) -> tuple[Array, Array]:
    x = as_expr(x, "f")
    return where(np.isinf(x), 0.0, x - np.trunc(x)), np.trunc(x)


@handles(np.frexp)
def _frexp(x: Expr) -> tuple[Expr, Expr]:
    x = as_expr(x, "f")
    exponent = _exponent(x)
    return _ldexp(x, -exponent), exponent


@handles(np.ldexp)
def _ldexp(x: Array, exponent: Array) -> Expr:
    x, exponent = as_nodes(x, exponent)
    if exponent.is_float:
        raise TypeError("the exponent must hold integers")
    x, third = promote((x, exponent), "f")[0], exponent // 3  # in parts, none of which overflows alone
    for part in (third, third, exponent - 2 * third):
        x = x * ew.power(2.0, cast(part, x.dtype))
    return x


@handles(np.sinc)
@smooth
def _sinc(x: Expr) -> Expr:
    """Use the Taylor series near zero, where the quotient's derivatives cancel."""
    angle = math.pi * x
    series = np.polyval([(-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(7))], angle * angle)
    return where(np.abs(angle) < 0.5, series, np.sin(angle) / angle)


@handles(np.isclose)
def _isclose(a: Array, b: Array, rtol: Array = 1e-5, atol: Array = 1e-8, equal_nan: bool = False) -> Expr:
    a, b, rtol, atol = promote((a, b, rtol, atol), "f")
    close = ((np.abs(a - b) <= atol + rtol * np.abs(b)) & np.isfinite(b)) | (a == b)
    return close | (np.isnan(a) & np.isnan(b)) if equal_nan else close


@handles(np.array_equal)
def _array_equal(a: Array, b: Array, equal_nan: bool = False) -> Array:
    a, b = as_nodes(a, b)
    return a.shape == b.shape and ((a == b) | (np.isnan(a) & np.isnan(b) & bool(equal_nan))).all()


@handles(np.isin)
def _isin(x: Array, candidates: Array, assume_unique: bool = False, invert: bool = False) -> Expr:
    x, candidates = promote((x, candidates), "i")
    table = np.sort(candidates.ravel())
    found = pick(table, np.searchsorted(table, x)) == x if table.size else np.zeros_like(x, bool)
    return found ^ bool(invert)


def _fmod_derivative(result: Array, x: Array, y: Array) -> Array:
    return np.rint((result - x) / y)


signbit = ew.Elementwise(
    "signbit", np.signbit, smoothness=DISCONTINUOUS, result=BOOL, lower=lambda x: (x < 0) | (1 / x < 0)
)
# These have no native form, and run as their NumPy functions. Each needs a name to be pickled by.
_exponent = ew.Elementwise(
    "frexp_exponent", lambda x: np.frexp(x)[1].astype(INT), smoothness=DISCONTINUOUS, label="frexp", result=INT
)
_bit_count = ew.Elementwise("bitwise_count", lambda x: np.bitwise_count(x).astype(INT), smoothness=DISCONTINUOUS)
_spacing = ew.Elementwise("spacing", np.spacing, smoothness=DISCONTINUOUS)
_nextafter = ew.Elementwise("nextafter", np.nextafter, [lambda *_: 1, None], smoothness=SMOOTH)
_fmod = ew.Elementwise("fmod", np.fmod, [lambda *_: 1, _fmod_derivative], smoothness=DISCONTINUOUS, least="i")
_gcd, _lcm = (ew.Elementwise(f.__name__, f, smoothness=DISCONTINUOUS) for f in (np.gcd, np.lcm))
HANDLERS.update({np.gcd: _on_integers(_gcd), np.lcm: _on_integers(_lcm)})

_BITWISE = ew.bitwise_and, ew.bitwise_or, ew.bitwise_xor, ew.invert, ew.left_shift, ew.right_shift
HANDLERS.update({op.function: _bitwise(op) for op in _BITWISE})
HANDLERS.update({op.function: _identity_on_integers(op) for op in (ew.floor, ew.ceil, ew.rint, ew.trunc)})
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
        np.square: promoting("i", lambda x: x * x),
        np.bitwise_count: _on_integers(_bit_count),
        np.logaddexp2: promoting("f", lambda x, y: np.logaddexp(x * math.log(2), y * math.log(2)) / math.log(2)),
        np.allclose: lambda a, b, **options: _isclose(a, b, **options).all(),
        np.fix: np.trunc,
        np.real: lambda x: x,
        np.imag: np.zeros_like,
        np.iscomplexobj: lambda x: False,
        np.isrealobj: lambda x: True,
        np.fabs: promoting("f", np.abs),
        np.float_power: ew.power,
        np.divmod: lambda x, y: (x // y, x % y),
        np.fmax: promoting("b", lambda x, y: np.maximum(where(x != x, y, x), where(y != y, x, y))),
        np.fmin: promoting("b", lambda x, y: np.minimum(where(x != x, y, x), where(y != y, x, y))),
        np.heaviside: promoting("f", lambda x, at_zero: where(x == 0, at_zero, 0.5 + 0.5 * np.sign(x))),
        np.exp2: lambda x: ew.power(2.0, x),
        np.log2: lambda x: np.log(x) / math.log(2),
        np.log10: lambda x: np.log(x) / math.log(10),
        np.deg2rad: lambda x: x * (math.pi / 180),
        np.radians: lambda x: x * (math.pi / 180),
        np.rad2deg: lambda x: x * (180 / math.pi),
        np.degrees: lambda x: x * (180 / math.pi),
    }
)
