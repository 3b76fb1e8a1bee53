"""Instructions, loads and stores on vectors of a fixed number of lanes."""

from typing import Any

import numpy as np

from scg.backends.native import vector_math as vm
from scg.backends.native.llvm import Function, literal, ramp, suffix, type_of
from scg.ir import elementwise as ew
from scg.ir.expr import (
    BITS,
    BOOL,
    FLOAT32,
    FLOAT64,
    INT,
    Primitive,
)

BYTE = np.dtype(np.int8)

# The instruction for floats, then the one for integers and booleans.
ARITHMETIC: dict[Primitive, tuple[str, str]] = {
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
        name = ARITHMETIC[op][dtype.kind != "f"]
        name = _UNSIGNED.get(name, name) if dtype.kind in "ub" else name
        return self.f.pure(f"{name} {self.type(dtype)} {x}, {y}")

    def any(self, mask: str) -> str:
        bits = self.f.pure(f"bitcast {self.type(BOOL)} {mask} to i{self.count}")
        return self.f.pure(f"icmp ne i{self.count} {bits}, 0")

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
