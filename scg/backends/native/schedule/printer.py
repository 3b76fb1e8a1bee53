"""Prints a schedule: its statements in order, what each computes and stores, and which run in parallel.

    kernel for i1 < 3, i0 < 256; vector axis i0, 8 lanes; parallel in 2 chunks
      v0: float64 = multiply(b0[i1, i0], 'w'[i1])
      result0[i1] += v0

Loops are listed from the outermost. `v0` stays in a register, `b0` is a buffer, and `'w'` is an argument.
A buffer's indices are listed from the outermost in memory, and a last `+n` is an offset in elements.
"""

import itertools
from collections.abc import Iterable, Iterator

from scg.backends.native.codegen.cpython import FIRST_ARRAY
from scg.backends.native.codegen.memory import Buffer, View
from scg.backends.native.kernels.fused import FusedKernel
from scg.backends.native.kernels.gemm import Gemm
from scg.backends.native.kernels.loop_nest import JAM_STEPS, Lookup, Operand
from scg.backends.native.kernels.noise import NoiseKernel
from scg.backends.native.kernels.sparse_gemm import SparseGemm
from scg.backends.native.kernels.statements import Block, Fill, HostCall, ParallelLoop, SerialLoop, Statement
from scg.backends.native.kernels.transpose import Transpose
from scg.backends.native.schedule.program import Schedule
from scg.ir.expr import CONSTANT, Expr, Primitive, value_of
from scg.ir.ops import elementwise as ew

_ASSIGNMENTS: dict[Primitive | None, str] = {None: "=", ew.add: "+=", ew.maximum: "max=", ew.minimum: "min="}


def format_schedule(schedule: Schedule) -> str:
    """Return the schedule as text, after a line on the memory and threads that it needs."""
    needs = schedule.needs
    memory = f"{needs.main_bytes:,} bytes of buffers, and {needs.local_bytes:,} for each thread"
    head = f"# {memory}; {'uses the thread pool' if needs.threaded else 'runs on one thread'}"
    return "\n".join([head, *_Printer(schedule).block(schedule.block, needs.threaded)])


class _Printer:
    """Names buffers in the order in which they appear."""

    def __init__(self, schedule: Schedule) -> None:
        self.needs, self.names = schedule.needs, dict[Buffer, str]()
        self.numbers, self.loop_numbers = itertools.count(), itertools.count()

    def block(self, block: Block, threaded: bool) -> Iterator[str]:
        for statement in block.statements:
            head, body = self._statement(statement, threaded)
            chunks = statement.chunks(threaded)
            yield head + f"; parallel in {chunks} chunks" * (threaded and chunks > 1 and not statement.calls_back)
            yield from (f"  {line}" for line in body)

    def _statement(self, x: Statement, threaded: bool) -> tuple[str, Iterable[str]]:
        """Return a statement's first line, and the lines to indent below it."""
        if isinstance(x, FusedKernel):
            return _kernel_head(x), self._kernel_body(x)
        if isinstance(x, ParallelLoop):
            return f"independent loop for {self._new_step(x.step)} < {x.length}", self.block(x.body, False)
        if isinstance(x, SerialLoop):
            step = self._new_step(x.step)
            self.names |= {x.read_row: f"{step}.old", x.write_row: f"{step}.new", x.steps_taken: f"{step}.count"}
            until = "" if x.proceed is None else f", while {self._element(x.proceed)}"
            return f"serial loop for {step} < {x.length}{', reversed' * x.reverse}{until}", self.block(x.body, threaded)
        if isinstance(x, Gemm):
            c, a, b = map(self._array, (x.c, x.a, x.b))
            probes = "; skips zeros if most are" * (isinstance(x, SparseGemm) and x.may_skip_zeros(threaded))
            form = "gemm, transposed," if x.is_transposed else "gemm"
            return f"{form} {c} {'+=' if x.add else '='} {a} @ {b}; {x.lanes} lanes{probes}", ()
        if isinstance(x, Transpose):
            return f"transpose {self._array(x.target)} = {self._array(x.source)}; blocks of {x.lanes}", ()
        if isinstance(x, NoiseKernel):
            return f"noise {self._array(x.result)} = {x.expr.attr.kind}(key {self._element(x.key)})", ()
        if isinstance(x, HostCall):
            return f"numpy {self._array(x.result)} = {x.expr.op.name}({', '.join(map(self._array, x.args))})", ()
        assert isinstance(x, Fill), x
        return f"fill {self._array(x.view)} = {x.value}", ()

    def _kernel_body(self, kernel: FusedKernel) -> Iterator[str]:
        registers: dict[Expr, str] = {}

        def operand(x: Operand, lookup: Lookup | None = None) -> str:
            if isinstance(x, Expr):
                return registers.get(x) or repr(value_of(x).item())
            indices = [(x.strides[axis], f"i{axis}") for _, axis in kernel.loops if x.strides[axis]]
            indices += [(lookup.stride, operand(lookup.index_))] if lookup else []
            return self._element(x, [name for _, name in sorted(indices, key=lambda index: -abs(index[0]))])

        for e, args, lookup in kernel.computes:
            value = operand(args[0], lookup) if lookup else f"{e.op.name}({', '.join(map(operand, args))})"
            registers[e] = f"v{len(registers)}"
            yield f"{registers[e]}: {e.dtype} = {value}"
        for write in kernel.writes:
            yield f"{operand(write.target, write.lookup)} {_ASSIGNMENTS[write.combine]} {operand(write.value)}"

    def _new_step(self, counter: Buffer) -> str:
        self.names[counter] = f"step{next(self.loop_numbers)}"
        return self.names[counter]

    def _name(self, buffer: Buffer) -> str:
        if buffer.slot is None:
            return self.names.get(buffer) or self.names.setdefault(buffer, f"b{next(self.numbers)}")
        k, count = buffer.slot - FIRST_ARRAY, self.needs.result_count
        e = self.needs.arrays[k]
        return f"result{k}" if k < count else f"constant{k - count}" if e.op is CONSTANT else e.op.label(e)

    def _element(self, view: View, indices: Iterable[str] = ()) -> str:
        parts = [*(self._name(shift.counter) for shift in view.shifts), *indices]
        parts += [f"{view.offset:+}"] if view.offset else []
        return self._name(view.buffer) + (f"[{', '.join(parts)}]" if parts else "")

    def _array(self, view: View) -> str:
        return f"{self._element(view)}<{view.dtype} {'×'.join(map(str, view.shape)) or 'scalar'}>"


def _kernel_head(kernel: FusedKernel) -> str:
    if not kernel.loops:
        return "kernel on scalars"
    parts = [f"kernel for {', '.join(f'i{axis} < {size}' for size, axis in kernel.loops)}"]
    parts.append(f"vector axis i{kernel.loops[-1][1]}, {kernel.lanes} lanes")
    if kernel.jammed_depth is not None:
        parts.append(f"i{kernel.loops[kernel.jammed_depth][1]} jammed by {JAM_STEPS}")
    return "; ".join(parts)
