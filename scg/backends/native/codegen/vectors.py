"""Instructions, loads and stores on vectors of a fixed number of lanes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from scg.backends.native.codegen import vector_math as vm
from scg.backends.native.codegen.llvm import Function, Index, literal, suffix, type_of
from scg.ir.expr import (
    BITS,
    BOOL,
    FLOAT32,
    FLOAT64,
    INT,
    Primitive,
)
from scg.ir.ops import elementwise as ew

BYTE = np.dtype(np.int8)
SHUFFLED_STRIDE = 4  # Up to this stride, a load reads the whole span and shuffles its lanes out of it.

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


class VectorBuilder:
    """Emits instructions on vectors of `count` lanes, of which only the first `used` touch memory.

    Values are the names of registers. With one lane they are plain scalars.
    """

    def __init__(self, f: Function, count: int, used: int | None = None) -> None:
        self.f, self.count, self.used = f, count, used or count
        self.mask: str | None = None  # the lanes that a contiguous load reads, if known only at run time; slow

    def type(self, dtype: np.dtype) -> str:
        return type_of(dtype, self.count)

    def number(self, value: Any, dtype: np.dtype) -> str:
        """Return a constant with this value in every lane."""
        return literal(value, dtype, self.count)

    def select(self, condition: str, first: str, second: str, dtype: np.dtype) -> str:
        t = self.type(dtype)
        return self.f.pure(f"select {self.type(BOOL)} {condition}, {t} {first}, {t} {second}")

    def intrinsic(self, name: str, dtype: np.dtype, *args: str) -> str:
        """Call `llvm.<name>`, whose arguments and result all have this dtype."""
        t = self.type(dtype)
        return self.f.pure(self.f.external(t, f"llvm.{name}.{suffix(dtype, self.count)}", *((t, x) for x in args)))

    def binary(self, op: Primitive, x: str, y: str, dtype: np.dtype) -> str:
        """Apply an operation of `ARITHMETIC`, or a maximum or minimum that keeps NaN, to operands of this dtype."""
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
        """Return a scalar that says whether any lane of the mask is true."""
        bits = self.f.pure(f"bitcast {self.type(BOOL)} {mask} to i{self.count}")
        return self.f.pure(f"icmp ne i{self.count} {bits}, 0")

    def reduce(self, op: Primitive, x: str, dtype: np.dtype) -> str:
        """Return the sum, maximum or minimum of the lanes, as a scalar."""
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
        """Cast a vector from one dtype to another."""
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

    def load(self, pointer: str, dtype: np.dtype, stride: int = 1, offsets: Sequence[Index] | None = None) -> str:
        """Load lane k from `pointer + k · stride + offsets[k]`, in elements.

        Lanes that are not in use repeat the last that is. With zeros, LLVM would take 0 / 0 for zero there.
        """
        if dtype == BOOL:
            bytes_ = self.load(pointer, BYTE, stride, offsets)
            return self.binary(ew.not_equal, bytes_, self.number(0, BYTE), BYTE)
        f, t, scalar, align = self.f, self.type(dtype), type_of(dtype), dtype.itemsize
        if self.count == 1 or (stride == 0 and offsets is None):
            value = f.fresh(f"load {scalar}, ptr {f.advance(pointer, offsets[0] if offsets else 0, align)}")
            return f.splat(value, scalar, self.count)
        if self.mask is not None:
            name, place = f"llvm.masked.load.{suffix(dtype, self.count)}.p0", ("ptr", f"align {align} {pointer}")
            return f.fresh(f.external(t, name, place, (self.type(BOOL), self.mask), (t, "zeroinitializer")))
        if offsets is None and 0 < stride <= SHUFFLED_STRIDE:
            span = (self.used - 1) * stride + 1
            whole = f.fresh(f"load {type_of(dtype, span)}, ptr {pointer}, align {align}")
            picks = [min(k * stride, span - 1) for k in range(self.count)]
            return f.shuffle(type_of(dtype, span), whole, "poison", picks)
        values = [f.fresh(f"load {scalar}, ptr {x}") for x in self.addresses(pointer, dtype, stride, offsets)]
        vector = "poison"
        for k in range(self.count):
            vector = f.pure(f"insertelement {t} {vector}, {scalar} {values[min(k, self.used - 1)]}, i32 {k}")
        return vector

    def store(self, x: str, pointer: str, dtype: np.dtype, stride: int = 1) -> None:
        """Store lane k at `pointer + k · stride`, in elements."""
        if dtype == BOOL:
            return self.store(self.convert(x, BOOL, BYTE), pointer, BYTE, stride)
        f, t, align = self.f, self.type(dtype), dtype.itemsize
        if stride == 1 or self.count == 1:
            x = x if self.used == self.count else f.shuffle(t, x, "poison", range(self.used))
            f.do(f"store {type_of(dtype, self.used)} {x}, ptr {pointer}, align {align}")
        else:
            for value, address in zip(self.extract(x, dtype), self.addresses(pointer, dtype, stride)):
                f.do(f"store {type_of(dtype)} {value}, ptr {address}")

    def extract(self, x: str, dtype: np.dtype) -> list[str]:
        """Return the lanes in use, as scalars."""
        if self.count == 1:
            return [x]
        return [self.f.pure(f"extractelement {self.type(dtype)} {x}, i32 {k}") for k in range(self.used)]

    def addresses(
        self, pointer: str, dtype: np.dtype, stride: int, offsets: Sequence[Index] | None = None
    ) -> list[str]:
        """Return `pointer + k · stride + offsets[k]` for each lane k in use."""
        starts = (self.f.advance(pointer, k * stride, dtype.itemsize) for k in range(self.used))
        return [self.f.advance(x, offset, dtype.itemsize) for x, offset in zip(starts, offsets or [0] * self.used)]
