"""Elementwise operations, loads and stores on vectors of a fixed number of lanes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from scg.backends.native import vector_math as vm
from scg.backends.native.llvm import Function, Module, literal, ramp, suffix, type_of
from scg.ir import elementwise as ew
from scg.ir.expr import (
    ARGUMENT,
    BITS,
    BOOL,
    CONSTANT,
    FLOAT32,
    FLOAT64,
    INT,
    Expr,
    Owner,
    Primitive,
    argument,
    ordered,
    value_of,
)
from scg.ir.shapes import scalar_of

BYTE = np.dtype(np.int8)
_MOST_INLINED = 300  # math functions in one program; later ones are called, to keep compile time down

# The instruction for floats, then the one for integers and booleans.
_ARITHMETIC: dict[Primitive, tuple[str, str]] = {
    ew.add: ("fadd", "add"),
    ew.subtract: ("fsub", "sub"),
    ew.multiply: ("fmul", "mul"),
    ew.divide: ("fdiv", ""),
    vm.remainder: ("frem", "srem"),
    vm.quotient: ("", "sdiv"),
    ew.less: ("fcmp olt", "icmp slt"),
    ew.less_equal: ("fcmp ole", "icmp sle"),
    ew.equal: ("fcmp oeq", "icmp eq"),
    ew.not_equal: ("fcmp une", "icmp ne"),
    ew.bitwise_and: ("", "and"),
    ew.bitwise_or: ("", "or"),
    ew.bitwise_xor: ("", "xor"),
    ew.left_shift: ("", "shl"),
    ew.right_shift: ("", "ashr"),
}
_UNSIGNED = {"icmp slt": "icmp ult", "icmp sle": "icmp ule", "ashr": "lshr"}
_INTRINSICS = {op: op.name for op in (ew.sqrt, ew.floor, ew.ceil, ew.rint, ew.trunc, vm.fma)}
_COMPOSED: dict[Primitive, Callable[..., Expr]] = {
    op: getattr(vm, op.name)
    for op in (ew.exp, ew.expm1, ew.log, ew.log1p, ew.tanh, ew.sin, ew.cos, ew.ndtr, ew.mod, ew.floor_divide)
}
# Called once per lane.
_C_LIBRARY: dict[Primitive, str] = {
    op: op.name.replace("arc", "a")
    for op in (ew.tan, ew.sinh, ew.cosh, ew.arcsin, ew.arccos, ew.arctan, ew.arctan2, ew.arcsinh, ew.arccosh)
} | {ew.arctanh: "atanh", ew.power: "pow", ew.gammaln: "lgamma"}
_C_LIBRARY |= {op: op.name for op in (ew.cbrt, ew.hypot, ew.erf, vm.erfc)}
_OTHERS = (ew.CAST, ew.where, ew.negative, ew.invert, ew.absolute, ew.maximum, ew.minimum)


def is_native(e: Expr) -> bool:
    if e.op in (ew.left_shift, ew.right_shift):
        return scalar_of(e.args[1]) in range(64)
    return any(e.op in table for table in (_ARITHMETIC, _OTHERS, _COMPOSED, _INTRINSICS, _C_LIBRARY))


def cycles(e: Expr) -> int:
    """Roughly, for one vector."""
    return 200 if e.op in _C_LIBRARY else 15 if e.op in _COMPOSED else 4 if e.op is ew.divide else 1


@functools.cache
def traced(function: Callable[..., Any], dtype: np.dtype, *dtypes: np.dtype) -> list[Expr]:
    """The function's results for scalar arguments, which are numbered. `dtype` is that of its floats."""
    owner = Owner(dtype)
    results = function(*(argument(owner, k, (), t) for k, t in enumerate(dtypes)))
    return results if isinstance(results, list) else [results]


class Lanes:
    """Values are the names of registers. `mask`, if set, says which lanes may touch memory."""

    def __init__(self, f: Function, count: int) -> None:
        self.f, self.count = f, count
        self.mask: str | None = None

    def type(self, dtype: np.dtype) -> str:
        return type_of(dtype, self.count)

    def number(self, value: Any, dtype: np.dtype) -> str:
        return literal(value, dtype, self.count)

    def select(self, condition: str, first: str, second: str, dtype: np.dtype) -> str:
        t = self.type(dtype)
        return self.f.pure(f"select {self.type(BOOL)} {condition}, {t} {first}, {t} {second}")

    def intrinsic(self, name: str, dtype: np.dtype, *args: str) -> str:
        t = self.type(dtype)
        return self.f.pure(self.f.external(t, f"llvm.{name}.{suffix(dtype, self.count)}", *((t, x) for x in args)))

    def binary(self, op: Primitive, x: str, y: str, dtype: np.dtype) -> str:
        if op is ew.maximum or op is ew.minimum:
            if dtype.kind != "f":
                return self.intrinsic(f"s{op.name[:3]}", dtype, x, y)
            x, y = (x, y) if y.startswith("%") else (y, x)  # for a constant, the test for NaN then folds away
            wins = self.binary(ew.less, *((y, x) if op is ew.maximum else (x, y)), dtype)
            return self.select(self.binary(ew.not_equal, x, x, dtype), x, self.select(wins, x, y, dtype), dtype)
        name = _ARITHMETIC[op][dtype.kind != "f"]
        name = _UNSIGNED.get(name, name) if dtype.kind in "ub" else name
        return self.f.pure(f"{name} {self.type(dtype)} {x}, {y}")

    def across(self, op: Primitive, x: str, dtype: np.dtype) -> str:
        """The sum, maximum or minimum of the lanes."""
        if self.count == 1:
            return x
        scalar, args = type_of(dtype), [(self.type(dtype), x)]
        if dtype.kind != "f":
            name = "add" if op is ew.add else f"s{op.name[:3]}"
        else:
            name = f"f{op.name}"
            args = [(scalar, "-0.0"), *args] if op is ew.add else args
        call = self.f.external(scalar, f"llvm.vector.reduce.{name}.{suffix(dtype, self.count)}", *args)
        return self.f.pure(call.replace("call", "call reassoc", 1) if name == "fadd" else call)

    def apply(self, e: Expr, args: Sequence[str]) -> str:
        op, dtype, f = e.op, e.args[-1].dtype, self.f
        if op in _ARITHMETIC or op is ew.maximum or op is ew.minimum:
            return self.binary(op, args[0], args[1], dtype)
        if op is ew.where:
            return self.select(args[0], args[1], args[2], dtype)
        if op is ew.CAST:
            return self.convert(args[0], dtype, e.dtype)
        if op is ew.negative and e.is_float:
            return f.pure(f"fneg {self.type(dtype)} {args[0]}")
        if op is ew.negative:
            return self.binary(ew.subtract, self.number(0, dtype), args[0], dtype)
        if op is ew.invert:
            return self.binary(ew.bitwise_xor, args[0], self.number(-1, dtype), dtype)
        if op is ew.absolute and not e.is_float:
            return self.binary(ew.maximum, args[0], self.binary(ew.subtract, self.number(0, INT), args[0], INT), INT)
        if op is ew.absolute or op in _INTRINSICS:
            return self.intrinsic(_INTRINSICS.get(op, "fabs"), dtype, *args)
        if op in _C_LIBRARY:
            return self._call(f.module.shared(_lane_by_lane, _C_LIBRARY[op], dtype, self.count, len(args)), dtype, args)
        if op in _COMPOSED:
            return self._composed(e, args)
        return self._bit_field(op, args[0], dtype)

    def replay(self, results: Sequence[Expr], args: Sequence[str]) -> list[str]:
        """Emits a traced function in line. What it shares with earlier ones is not computed again."""
        values: dict[Expr, str] = {}
        for e in ordered(results):
            if e.op is ARGUMENT or e.op is CONSTANT:
                values[e] = args[e.attr[0]] if e.op is ARGUMENT else self.number(value_of(e).item(), e.dtype)
            else:
                values[e] = self.apply(e, [values[arg] for arg in e.args])
        return [values[e] for e in results]

    def convert(self, x: str, source: np.dtype, target: np.dtype) -> str:
        f, before, after = self.f, self.type(source), self.type(target)
        if before == after:
            return x
        if target == BOOL:
            return self.binary(ew.not_equal, x, self.number(0, source), source)
        if source == BOOL:
            return self.select(x, self.number(1, target), self.number(0, target), target)
        if source == BITS:  # random bits, which fit the mantissa: most CPUs cannot convert 64-bit lanes
            if target == FLOAT32:
                narrow = self.type(INT).replace("i64", "i32")
                return f.pure(f"sitofp {narrow} {f.pure(f'trunc {before} {x} to {narrow}')} to {after}")
            shifted = self.binary(ew.bitwise_or, x, self.number(0x433 << 52, BITS), BITS)
            return self.binary(
                ew.subtract,
                f.pure(f"bitcast {before} {shifted} to {after}"),
                self.number(2**52, target),
                target,
            )
        if source == INT:
            return f.pure(f"sitofp {before} {x} to {after}")
        if target == INT:  # NaN and the too large become the least integer, which is no valid index
            fits = self.binary(ew.less, self.intrinsic("fabs", source, x), self.number(2**63, source), source)
            return self.select(fits, f.pure(f"fptosi {before} {x} to {after}"), self.number(-(2**63), INT), INT)
        return f.pure(f"{'fpext' if target == FLOAT64 else 'fptrunc'} {before} {x} to {after}")

    def _call(self, name: str, dtype: np.dtype, args: Sequence[str]) -> str:
        return self.f.pure(f"call {self.type(dtype)} {name}({', '.join(f'{self.type(dtype)} {x}' for x in args)})")

    def _composed(self, e: Expr, args: Sequence[str]) -> str:
        function, module, inner = _COMPOSED[e.op], self.f.module, e.args[0]
        if e.op is ew.log1p and _is(inner, ew.exp, ew.negative, ew.absolute):
            function = vm.log1p_of_fraction
        module.inlined += 1
        if module.inlined > _MOST_INLINED:
            return self._call(module.shared(_out_of_line, function, e.dtype, self.count, len(args)), e.dtype, args)
        return self.inline(function, e.dtype, args)

    def inline(self, function: Callable[..., Expr], dtype: np.dtype, args: Sequence[str]) -> str:
        (result,) = self.replay(traced(function, dtype if dtype.kind == "f" else FLOAT64, *[dtype] * len(args)), args)
        if function not in (vm.sin, vm.cos):
            return result
        f, t = self.f, self.type(dtype)
        limit = self.number(vm.largest_angle(dtype), dtype)
        large = self.binary(ew.less, limit, self.intrinsic("fabs", dtype, args[0]), dtype)
        chosen = f.variable(t, result)
        with f.when(
            f.pure(f"icmp ne i{self.count} {f.pure(f'bitcast {self.type(BOOL)} {large} to i{self.count}')}, 0")
        ):
            exact = self._call(f.module.shared(_lane_by_lane, function.__name__, dtype, self.count, 1), dtype, args)
            f.do(f"store {t} {self.select(large, exact, result, dtype)}, ptr {chosen}")
        return f.fresh(f"load {t}, ptr {chosen}")

    def _bit_field(self, op: Primitive, x: str, dtype: np.dtype) -> str:
        f, info, floats = self.f, np.finfo(dtype), self.type(dtype)
        digits, bias, word = int(info.nmant), int(info.maxexp) - 1, f"i{8 * dtype.itemsize}"
        words = word if self.count == 1 else f"<{self.count} x {word}>"

        def on_bits(value: str, *steps: tuple[str, int]) -> str:
            value = f.pure(f"bitcast {floats} {value} to {words}")
            for name, operand in steps:
                value = f.pure(f"{name} {words} {value}, {operand if self.count == 1 else f'splat ({word} {operand})'}")
            return f.pure(f"bitcast {words} {value} to {floats}")

        # Added to 2^digits, a small whole number lands in the low bits of the mantissa.
        offset = self.number(2**digits + bias, dtype)
        if op is vm.two_to:
            return on_bits(self.binary(ew.add, x, offset, dtype), ("shl", digits))
        if op is vm.exponent:
            return self.binary(
                ew.subtract, on_bits(x, ("lshr", digits), ("or", (bias + digits) << digits)), offset, dtype
            )
        assert op is vm.mantissa, op
        return on_bits(x, ("and", 2**digits - 1), ("or", bias << digits))

    # --- memory, in which a boolean is a byte

    def load(self, pointer: str, dtype: np.dtype, stride: int = 1, offsets: str | None = None) -> str:
        """Lane k from `pointer + k · stride + offsets[k]`, in elements. A masked lane is zero."""
        if dtype == BOOL:
            bytes_ = self.load(pointer, BYTE, stride, offsets)
            return self.binary(ew.not_equal, bytes_, self.number(0, BYTE), BYTE)
        f, t, name, align = self.f, self.type(dtype), suffix(dtype, self.count), dtype.itemsize
        if self.count == 1 or (stride == 0 and offsets is None):
            value = f.fresh(f"load {type_of(dtype)}, ptr {f.advance(pointer, offsets or 0, align)}")
            return f.splat(value, type_of(dtype), self.count)
        contiguous = stride == 1 and offsets is None
        if contiguous and self.mask is None:
            return f.fresh(f"load {t}, ptr {pointer}, align {align}")
        name, place = self._masked("load" if contiguous else "gather", name, pointer, dtype, stride, offsets)
        return f.fresh(f.external(t, name, place, self._mask_operand(), (t, "zeroinitializer")))

    def store(self, x: str, pointer: str, dtype: np.dtype, stride: int = 1) -> None:
        if dtype == BOOL:
            return self.store(self.convert(x, BOOL, BYTE), pointer, BYTE, stride)
        f, t = self.f, self.type(dtype)
        if self.count == 1 or (stride == 1 and self.mask is None):
            return f.do(f"store {t} {x}, ptr {pointer}, align {dtype.itemsize}")
        name, place = self._masked(
            "store" if stride == 1 else "scatter", suffix(dtype, self.count), pointer, dtype, stride, None
        )
        return f.do(f.external("void", name, (t, x), place, self._mask_operand()))

    def _mask_operand(self) -> tuple[str, str]:
        return self.type(BOOL), self.mask or self.number(1, BOOL)

    def _masked(
        self, kind: str, name: str, pointer: str, dtype: np.dtype, stride: int, offsets: str | None
    ) -> tuple[str, tuple[str, str]]:
        """A masked intrinsic's name, and its address operand."""
        if kind in ("load", "store"):
            return f"llvm.masked.{kind}.{name}.p0", ("ptr", f"align {dtype.itemsize} {pointer}")
        steps = ramp(self.count, stride)
        steps = steps if offsets is None else self.binary(ew.add, offsets, steps, INT)
        pointers = self.f.pure(f"getelementptr {type_of(dtype)}, ptr {pointer}, {self.type(INT)} {steps}")
        return f"llvm.masked.{kind}.{name}.v{self.count}p0", (
            f"<{self.count} x ptr>",
            f"align {dtype.itemsize} {pointers}",
        )


def _is(e: Expr, *ops: Primitive) -> bool:
    """Whether e is these operations, each applied to the next."""
    for op in ops:
        if e.op is not op:
            return False
        e = e.args[0]
    return True


def _vector_function(module: Module, dtype: np.dtype, lanes: int, arity: int) -> tuple[Function, list[str]]:
    t, args = type_of(dtype, lanes), [f"%x{k}" for k in range(arity)]
    return module.function(", ".join(f"{t} {x}" for x in args), t), args


def _out_of_line(module: Module, function: Callable[..., Expr], dtype: np.dtype, lanes: int, arity: int) -> Function:
    f, args = _vector_function(module, dtype, lanes, arity)
    f.give(Lanes(f, lanes).inline(function, dtype, args))
    return f


def _lane_by_lane(module: Module, name: str, dtype: np.dtype, lanes: int, arity: int) -> Function:
    f, args = _vector_function(module, dtype, lanes, arity)
    vector = Lanes(f, lanes)
    slots = [f.variable(vector.type(FLOAT64), vector.convert(x, dtype, FLOAT64)) for x in args]
    with f.loop(0, lanes) as k:
        operands = [("double", f.fresh(f"load double, ptr {f.advance(slot, k, 8)}")) for slot in slots]
        f.do(f"store double {f.fresh(f.external('double', name, *operands))}, ptr {f.advance(slots[0], k, 8)}")
    f.give(vector.convert(f.fresh(f"load {vector.type(FLOAT64)}, ptr {slots[0]}"), FLOAT64, dtype))
    return f
