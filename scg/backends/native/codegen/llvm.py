"""Writes LLVM IR as text, and compiles it. No name or other text of the user's ever goes into it.

The IR has no instruction of one CPU's own, so the same code compiles for x86-64 and Arm. Vector widths follow the CPU's
registers, so sums can differ in their last bits between kinds of CPU.
"""

import functools
import itertools
import struct
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import llvmlite.binding as binding
import numpy as np

from scg._utils import locks

VECTOR_BYTES = 64  # at most, on every CPU: LLVM splits what is too wide
_LONG_PROGRAM, _HOT_LINE = 100_000, 50  # lines; cycles per line in one run
Index = str | int  # an i64: a register, or a number known now

_SCALARS = {
    "float64": "double",
    "float32": "float",
    "int64": "i64",
    "uint64": "i64",
    "int8": "i8",
    "bool": "i1",
}


@functools.cache
def type_of(dtype: np.dtype, lanes: int = 1) -> str:
    """Return LLVM's type for a scalar, or for a vector of so many lanes."""
    return _SCALARS[dtype.name] if lanes == 1 else f"<{lanes} x {_SCALARS[dtype.name]}>"


def suffix(dtype: np.dtype, lanes: int) -> str:
    """Return the type as an intrinsic's name spells it, such as `v8f64`."""
    return f"{f'v{lanes}' if lanes > 1 else ''}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"


def literal(value: Any, dtype: np.dtype, lanes: int = 1) -> str:
    """Return a constant with this value in every lane."""
    if dtype.kind == "f":
        text = "0x" + struct.pack(">d", dtype.type(value)).hex()
    else:
        text = str(int(value) - 2**64 * (value >= 2**63))
    return text if lanes == 1 else f"splat ({type_of(dtype)} {text})"


def ramp(lanes: int, step: int = 1, bits: int = 64, start: int = 0) -> str:
    """Return the constant integer vector start, start + step, start + 2 · step and so on."""
    return str(start) if lanes == 1 else f"<{', '.join(f'i{bits} {start + k * step}' for k in range(lanes))}>"


class Module:
    """An LLVM module that is being written. `str` gives its text."""

    def __init__(self, target: "Target", work: float = 0) -> None:
        self.target = target
        self.work = work  # cycles in one run
        self.functions: list[Function] = []
        self.declarations: dict[str, str] = {}
        self.inlined = 0  # math functions so far
        self._shared: dict[Hashable, str] = {}

    def function(self, params: str, returns: str = "void", name: str | None = None) -> "Function":
        """Add a function, with its parameters given in LLVM's syntax, and return its builder."""
        self.functions.append(Function(self, name or f"@f{len(self.functions)}", params, returns))
        return self.functions[-1]

    def shared(self, build: Callable[..., "Function"], *args: Hashable) -> str:
        """Return the name of the function that `build(module, *args)` writes, which is called only the first time."""
        if (build, args) not in self._shared:
            self._shared[build, args] = build(self, *args).name
        return self._shared[build, args]

    @property
    def is_cold(self) -> bool:
        """Whether the module is so long, and each line runs so seldom, that optimising it would never pay."""
        lines = sum(len(f.lines) for f in self.functions)
        return lines > _LONG_PROGRAM and self.work < _HOT_LINE * lines

    def __str__(self) -> str:
        # A CPU's own tuning schedules the instructions once more, which takes long and gains nothing here.
        attributes = 'attributes #0 = { nounwind "prefer-vector-width"="512" "tune-cpu"="generic" }'
        return "\n".join([*self.declarations.values(), *map(str, self.functions), attributes])


class Function:
    """Appends instructions to one LLVM function. Values are strings: the names of registers, or constants."""

    def __init__(self, module: Module, name: str, params: str, returns: str) -> None:
        self.module, self.name, self.params, self.returns = module, name, params, returns
        self._variables: list[str] = []
        self.lines: list[str] = []
        self._names = itertools.count()
        self._known: dict[str, str] = {}  # pure instructions that dominate this point

    def __str__(self) -> str:
        last = "ret void" if self.returns == "void" else f"ret {self.returns} zeroinitializer"
        head = f"define {self.returns} {self.name}({self.params}) #0 {{"
        return "\n".join([head, *self._variables, *self.lines, last, "}"])

    def do(self, instruction: str) -> None:
        """Append an instruction that has no result."""
        self.lines.append(instruction)

    def fresh(self, instruction: str) -> str:
        """Append an instruction, and return the register that holds its result."""
        name = f"%v{next(self._names)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        """Do as `fresh`, but reuse the result of an equal instruction that dominates this point."""
        if instruction not in self._known:
            self._known[instruction] = self.fresh(instruction)
        return self._known[instruction]

    def variable(self, type_: str, value: str | None = None) -> str:
        """Return a pointer to a mutable variable on the stack. LLVM later moves it into a register."""
        name = f"%v{next(self._names)}"
        self._variables.append(f"{name} = alloca {type_}, align {VECTOR_BYTES}")
        if value is not None:
            self.do(f"store {type_} {value}, ptr {name}")
        return name

    def external(self, returns: str, name: str, *args: tuple[str, str]) -> str:
        """Declare an intrinsic or a C function, and return the text of a call to it. Arguments are (type, value)."""
        self.module.declarations[name] = f"declare {returns} @{name}({', '.join(t for t, _ in args)})"
        return f"call {returns} @{name}({', '.join(f'{t} {value}' for t, value in args)})"

    def call(self, name: str, pointers: Sequence[str], numbers: Sequence[Index]) -> None:
        """Call a function with no result, whose parameters are pointers and then i64s."""
        self.do(f"call void {name}({', '.join([*(f'ptr {x}' for x in pointers), *(f'i64 {x}' for x in numbers)])})")

    def copy(self, target: str, source: str, size: Index) -> None:
        """Copy `size` bytes."""
        args = ("ptr", target), ("ptr", source), ("i64", str(size)), ("i1", "false")
        self.do(self.external("void", "llvm.memcpy.p0.p0.i64", *args))

    def prefetch(self, pointer: str) -> None:
        """Ask for the data at the pointer to be brought into the nearest cache. An invalid address does no harm."""
        self.do(self.external("void", "llvm.prefetch.p0", ("ptr", pointer), ("i32", "0"), ("i32", "3"), ("i32", "1")))

    def shuffle(self, type_: str, first: str, second: str, picks: Sequence[int]) -> str:
        """Return a vector of the `picks` among the lanes of two vectors, which are numbered in a row."""
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {k}' for k in picks)}>"
        return self.pure(f"shufflevector {type_} {first}, {type_} {second}, {mask}")

    def splat(self, value: Index, scalar: str, lanes: int) -> str:
        """Return a vector with the value, of type `scalar`, in every lane."""
        if lanes == 1:
            return str(value)
        vector = f"<{lanes} x {scalar}>"
        first = self.pure(f"insertelement {vector} poison, {scalar} {value}, i32 0")
        return self.pure(f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer")

    # --- index arithmetic

    def affine(self, *terms: tuple[Index, int], plus: Index = 0) -> Index:
        """Return Σ index · factor + plus over the (index, factor) terms, folding what is known now."""
        total: Index = 0
        for index, factor in (*terms, (plus, 1)):
            if factor and index != 0:
                term = index * factor if isinstance(index, int) else index
                if isinstance(index, str) and factor != 1:
                    term = self.pure(f"mul nsw i64 {index}, {factor}")
                both_known = isinstance(total, int) and isinstance(term, int)
                total = total + term if both_known else self.pure(f"add nsw i64 {total}, {term}") if total else term  # type: ignore[operator]
        return total

    def smin(self, a: Index, b: Index) -> Index:
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        return self.pure(self.external("i64", "llvm.smin.i64", ("i64", str(a)), ("i64", str(b))))

    def smax(self, a: Index, b: Index) -> Index:
        return self.pure(self.external("i64", "llvm.smax.i64", ("i64", str(a)), ("i64", str(b))))

    def unravel(self, number: Index, sizes: Sequence[int]) -> list[Index]:
        """Return the indices of a flat position in a C-ordered array of shape `sizes`."""
        digits: list[Index] = []
        for size in reversed(sizes):
            digits.append(0 if size == 1 else self.pure(f"urem i64 {number}, {size}"))
            number = self.pure(f"udiv i64 {number}, {size}")
        return digits[::-1]

    def advance(self, pointer: str, count: Index, size: int = 1) -> str:
        """Return the pointer moved on by `count` elements of `size` bytes."""
        return self.pure(f"getelementptr [{size} x i8], ptr {pointer}, i64 {count}") if count else pointer

    def first_lanes(self, count: Index, lanes: int, from_end: bool = False) -> str:
        """Return a mask that is true in the first `count` lanes, or the last ones if `from_end`."""
        limit = self.splat(self.pure(f"trunc i64 {self.smin(count, lanes)} to i32"), "i32", lanes)
        numbers = ramp(lanes, -1, 32, lanes - 1) if from_end else ramp(lanes, bits=32)
        return self.pure(f"icmp slt <{lanes} x i32> {numbers}, {limit}")

    # --- control

    def label(self) -> str:
        """Return a new name for a basic block."""
        return f"b{next(self._names)}"

    def jump(self, target: str, condition: str = "true") -> None:
        """Branch to the target if the condition holds, and else go on."""
        onward = self.label()
        self.do(f"br i1 {condition}, label %{target}, label %{onward}\n{onward}:")

    def land(self, label: str) -> None:
        """Start the basic block with this label, falling through into it."""
        self.do(f"br label %{label}\n{label}:")

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Keep `pure` from reusing, after the block, what is computed within it."""
        size = len(self._known)
        yield
        while len(self._known) > size:
            self._known.popitem()

    @contextmanager
    def when(self, condition: str) -> Iterator[None]:
        """Run the block only if the condition holds."""
        then, end = self.label(), self.label()
        self.do(f"br i1 {condition}, label %{then}, label %{end}\n{then}:")
        with self.scope():
            yield
        self.land(end)

    @contextmanager
    def repeat(self) -> Iterator[str]:
        """Run the block in an endless loop. Yield the label to jump to in order to leave it."""
        top, end = self.label(), self.label()
        self.land(top)
        with self.scope():
            yield end
        self.do(f"br label %{top}\n{end}:")

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Index]:
        """Run the block as `for i in range(start, stop, step)`, and yield i. The range must not be empty."""
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and start + step >= stop:
            yield start
            return
        counter = self.variable("i64", str(start))
        with self.repeat() as end:
            i = self.fresh(f"load i64, ptr {counter}")
            yield i
            following = self.fresh(f"add nsw i64 {i}, {step}")
            self.do(f"store i64 {following}, ptr {counter}")
            self.jump(end, self.fresh(f"icmp sge i64 {following}, {stop}"))

    def ret(self, value: str) -> None:
        """Return from the generated function."""
        self.do(f"ret {self.returns} {value}\n{self.label()}:")


class Target(NamedTuple):
    """The CPU to compile for, as LLVM names it."""

    triple: str
    cpu: str
    features: str

    @functools.cache  # noqa: B019, as there are few targets
    def lanes(self, dtype: np.dtype) -> int:
        """Return how many elements of this dtype one vector register holds."""
        features = self.features.split(",")
        return (64 if "+avx512f" in features else 32 if "+avx" in features else 16) // dtype.itemsize

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 16 if self.triple.startswith("x86") and self.lanes(np.dtype(np.int8)) < 64 else 32

    def prepare(self, module: Module) -> tuple[Any, Any]:
        """Return the module parsed and optimised, and LLVM's target machine to compile it with."""
        machine = binding.Target.from_triple(self.triple).create_target_machine(
            self.cpu, self.features, opt=0 if module.is_cold else 2, jit=True
        )
        parsed = binding.parse_assembly(str(module), binding.create_context())
        parsed.triple, parsed.data_layout = self.triple, str(machine.target_data)
        # The code is written fused and vectorised. It needs only its variables put in registers.
        with (
            binding.create_pipeline_tuning_options() as options,
            binding.create_new_module_pass_manager() as passes,
        ):
            passes.add_sroa_pass()
            passes.add_simplify_cfg_pass()
            with binding.create_pass_builder(machine, options) as builder:
                passes.run(parsed, builder)
        return parsed, machine


@functools.cache
def host_target() -> Target:
    """Return the CPU that this process runs on."""
    with locks.LLVM:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        features = binding.get_host_cpu_features().flatten()
        return Target(binding.get_process_triple(), binding.get_host_cpu_name(), features)


def _free(engine: Any) -> None:
    with locks.LLVM:
        engine.close()


class MachineCode:
    """A compiled module, with the `addresses` of the named functions. They are valid for as long as this lives.

    llvmlite is used only under `locks.LLVM`. A fork waits for every lock in `locks`, in the order in which threads take
    them, because a child that inherits a held lock, llvmlite's own included, hangs.
    """

    def __init__(self, module: Module, *names: str) -> None:
        with locks.LLVM:
            engine = binding.create_mcjit_compiler(*host_target().prepare(module))
            # Holds the engine outside any garbage cycle, in which its context could be freed before it: a crash.
            weakref.finalize(self, _free, engine).atexit = False
            engine.finalize_object()
            self.addresses: dict[str, int] = {name: engine.get_function_address(name) for name in names}
