"""Lowers the elementwise primitives on vectors: to instructions, to traced formulas, or to the C library."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from scg.backends.formulas import interpret, trace_formula
from scg.backends.native.codegen import vector_math as vm
from scg.backends.native.codegen.llvm import Function, Module, type_of
from scg.backends.native.codegen.vectors import ARITHMETIC, VectorBuilder
from scg.ir.decompose import special_functions
from scg.ir.decompose.machine import fma, lgamma
from scg.ir.expr import (
    BOOL,
    FLOAT64,
    INT,
    Expr,
    Primitive,
    value_of,
)
from scg.ir.ops import elementwise as ew
from scg.ir.ops.routines import REPEAT, Routine
from scg.ir.ops.shapes import scalar_of

_MOST_INLINED = 300  # math functions in one program; later ones are called, to keep compile time down

_INTRINSICS = {op: op.name for op in (ew.sqrt, ew.floor, ew.ceil, ew.rint, ew.trunc, fma, vm.copysign)}
_ELEMENTARY: dict[Primitive, Callable[..., Expr]] = {
    op: getattr(vm, op.name)
    for op in (
        *(ew.exp, ew.expm1, ew.log, ew.log1p, ew.power, ew.hypot, ew.mod, ew.floor_divide),
        *(ew.sin, ew.cos, ew.tan, ew.arcsin, ew.arccos, ew.arctan, ew.arctan2),
        *(ew.sinh, ew.cosh, ew.tanh, ew.arcsinh, ew.arctanh),
    )
}
_LIBM = (ew.arccosh, ew.cbrt, lgamma)  # called once per lane
_OTHERS = (ew.CAST, ew.where, ew.negative, ew.invert, ew.absolute, ew.maximum, ew.minimum, REPEAT)


def has_vector_lowering(e: Expr) -> bool:
    """Return whether e is an elementwise operation that `ElementwiseBuilder` can emit."""
    if e.op in (ew.left_shift, ew.right_shift):
        return scalar_of(e.args[1]) in range(64)
    tables = ARITHMETIC, _OTHERS, _ELEMENTARY, _INTRINSICS, _LIBM, special_functions.FORMULAS
    return isinstance(e.op, Routine) or any(e.op in table for table in tables)


def cycles(e: Expr) -> int:
    """Return a rough cost of the operation for one vector."""
    if e.op in _LIBM or isinstance(e.op, Routine):
        return 200
    return 60 if e.op in special_functions.FORMULAS else 15 if e.op in _ELEMENTARY else 4 if e.op is ew.divide else 1


class ElementwiseBuilder(VectorBuilder):
    """Emits elementwise expressions on vectors."""

    finite_math = False  # whether all numbers are known to be normal, small and within their functions' domains

    def apply(self, e: Expr, args: Sequence[str]) -> str:
        """Emit one operation, given the registers that hold its arguments."""
        op, dtype, f = e.op, e.args[-1].dtype, self.f
        if op in ARITHMETIC or op is ew.maximum or op is ew.minimum:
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
        if op in _LIBM:
            return self._call_libm(op.name, dtype, args)
        if op in _ELEMENTARY:
            return self._elementary(e, args)
        if op in special_functions.FORMULAS or isinstance(op, Routine):
            body = op.body if isinstance(op, Routine) else special_functions.FORMULAS[op]
            body = special_functions.COARSE.get(body, body) if e.context.dtype != FLOAT64 else body
            name = f.module.shared(_out_of_line, body, FLOAT64, self.count, len(args))
            result = self._call(name, FLOAT64, [self.convert(x, dtype, FLOAT64) for x in args])
            return self.convert(result, FLOAT64, dtype)
        if op is REPEAT:
            return self._repeat(e, args)
        return self._bit_field(op, args[0], dtype)

    def emit_formula(self, results: Sequence[Expr], args: Sequence[str]) -> list[str]:
        """Inline a traced formula. What it shares with earlier ones is not computed again."""
        return interpret(results, args, lambda e: self.number(value_of(e).item(), e.dtype), self.apply)

    def _repeat(self, e: Expr, args: Sequence[str]) -> str:
        """Emit a loop that goes round while any lane needs to. A lane that has finished keeps its result."""
        f, types = self.f, [self.type(arg.dtype) for arg in e.args]
        slots = [f.variable(t, x) for t, x in zip(types, args)]
        with f.repeat() as end:
            going, *state = (f.fresh(f"load {t}, ptr {slot}") for t, slot in zip(types, slots))
            f.jump(end, f.pure(f"xor i1 {self.any(going)}, true"))
            again, result, *rest = self.emit_formula(trace_formula(e.attr, FLOAT64, *[FLOAT64] * len(state)), state)
            kept = self.binary(ew.bitwise_and, going, again, BOOL), self.select(going, result, state[0], FLOAT64)
            for t, x, slot in zip(types, (*kept, *rest), slots):
                f.do(f"store {t} {x}, ptr {slot}")
        return f.fresh(f"load {types[1]}, ptr {slots[1]}")

    def _call(self, name: str, dtype: np.dtype, args: Sequence[str]) -> str:
        return self.f.pure(f"call {self.type(dtype)} {name}({', '.join(f'{self.type(dtype)} {x}' for x in args)})")

    def _elementary(self, e: Expr, args: Sequence[str]) -> str:
        """Emit a function of `vector_math`, in a quicker form if its argument's range is known, as in softplus."""
        function, module, inner = _ELEMENTARY[e.op], self.f.module, e.args[0]
        if e.op is ew.log1p and _is_chain(inner, ew.exp, ew.negative, ew.absolute):
            function = vm.log1p_of_fraction
        elif e.op is ew.log and self.finite_math:
            function = vm.log_of_normal
        elif _is_chain(e, ew.exp, ew.negative, ew.absolute):
            function = vm.exp_of_negative
        module.inlined += 1
        if module.inlined > _MOST_INLINED and not self.finite_math:
            return self._call(module.shared(_out_of_line, function, e.dtype, self.count, len(args)), e.dtype, args)
        return self.inline(function, e.dtype, args)

    def inline(self, function: Callable[..., Expr], dtype: np.dtype, args: Sequence[str]) -> str:
        """Emit a formula in line, with a branch to the C library for any arguments that it does not cover."""

        def emitted(formula: Callable[..., Any]) -> str:
            return self.emit_formula(
                trace_formula(formula, dtype if dtype.kind == "f" else FLOAT64, *[dtype] * len(args)), args
            )[0]

        if function not in vm.LIBM_FALLBACKS or self.finite_math:
            return emitted(function)
        f, t, result, needs_libm = self.f, self.type(dtype), emitted(function), emitted(vm.LIBM_FALLBACKS[function])
        chosen = f.variable(t, result)
        with f.when(self.any(needs_libm)):
            exact = self._call_libm(function.__name__, dtype, args)
            f.do(f"store {t} {self.select(needs_libm, exact, result, dtype)}, ptr {chosen}")
        return f.fresh(f"load {t}, ptr {chosen}")

    def _call_libm(self, name: str, dtype: np.dtype, args: Sequence[str]) -> str:
        """Call the C library's function with this NumPy name, once for each lane."""
        name = name.replace("arc", "a").replace("power", "pow")
        return self._call(self.f.module.shared(_scalarised, name, dtype, self.count, len(args)), dtype, args)

    def _bit_field(self, op: Primitive, x: str, dtype: np.dtype) -> str:
        """Emit `two_to`, `exponent` or `mantissa`, which work on a float's bits."""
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


def _is_chain(e: Expr, *ops: Primitive) -> bool:
    """Return whether e is the first of the operations, applied to the second, and so on."""
    for op in ops:
        if e.op is not op:
            return False
        e = e.args[0]
    return True


def _vector_function(module: Module, dtype: np.dtype, lanes: int, arity: int) -> tuple[Function, list[str]]:
    t, args = type_of(dtype, lanes), [f"%x{k}" for k in range(arity)]
    return module.function(", ".join(f"{t} {x}" for x in args), t), args


def _out_of_line(module: Module, function: Callable[..., Expr], dtype: np.dtype, lanes: int, arity: int) -> Function:
    """Write a formula as a function of its own, which many kernels can call."""
    f, args = _vector_function(module, dtype, lanes, arity)
    f.ret(ElementwiseBuilder(f, lanes).inline(function, dtype, args))
    return f


def _scalarised(module: Module, name: str, dtype: np.dtype, lanes: int, arity: int) -> Function:
    """Write a function on vectors that calls the C function `name` on each lane, in float64."""
    f, args = _vector_function(module, dtype, lanes, arity)
    vector = VectorBuilder(f, lanes)
    slots = [f.variable(vector.type(FLOAT64), vector.convert(x, dtype, FLOAT64)) for x in args]
    with f.loop(0, lanes) as k:
        operands = [("double", f.fresh(f"load double, ptr {f.advance(slot, k, 8)}")) for slot in slots]
        f.do(f"store double {f.fresh(f.external('double', name, *operands))}, ptr {f.advance(slots[0], k, 8)}")
    f.ret(vector.convert(f.fresh(f"load {vector.type(FLOAT64)}, ptr {slots[0]}"), FLOAT64, dtype))
    return f
