"""The interface of a statement, and those that are not kernels: blocks, fills, calls back to Python, and loops."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from scg.backends.native.codegen.cpython import (
    DISPATCH,
    POLL_CYCLES,
    STOP,
    call_back,
    poll,
    poll_in_loop,
    return_if_stopped,
    slot,
)
from scg.backends.native.codegen.llvm import VECTOR_BYTES, Function, Index, Module
from scg.backends.native.codegen.memory import PARAMS, Arena, Buffer, View, counter
from scg.backends.native.codegen.vectors import VectorBuilder
from scg.ir.expr import Expr
from scg.ir.ops.reductions import MATMUL

_CALLS_PER_FUNCTION = 100  # LLVM's time grows faster than a function's size
_CLEARED_BYTES = 2**19  # by one thread at a time
_LAPACK_THREADS_FROM = 1500  # rows of a matrix


@dataclass
class Emission:
    """What statements need to know while they write their code."""

    module: Module
    threaded: bool  # whether chunks may go to the thread pool here
    host_calls: list["HostCall"]

    def parallel_for(self, f: Function, function: Function, chunks: int) -> None:
        """Emit a call of the function for each chunk: on the thread pool if that is allowed here, else in order."""
        if self.threaded and chunks > 1:
            dispatch, *rest = (f.fresh(f"load ptr, ptr {slot(f, k)}") for k in range(DISPATCH, STOP))
            f.call(dispatch, [*rest, "%main", function.name], [chunks])
            return
        with f.loop(0, chunks) as chunk:
            f.call(function.name, ["%main", "%local"], [chunk])


class Statement:
    """One piece of a schedule, which reads and writes views."""

    work = 0.0  # in cycles, roughly
    calls_back = False  # whether it calls Python

    def views(self) -> Iterable[View]:
        """Return all that it reads or writes."""
        raise NotImplementedError

    def buffers(self) -> Iterable[Buffer]:
        """Return the buffers that must be alive while it runs."""
        return (buffer for view in self.views() for buffer in view.buffers)

    def chunks(self, threaded: bool) -> int:
        """Return how many independent pieces its work has, which threads may take in any order."""
        return 1

    def emit(self, f: Function, out: Emission) -> None:
        """Append its code to the function f."""
        raise NotImplementedError


@dataclass(eq=False)
class Block(Statement):
    """Statements that run in order, and the arena that holds their buffers."""

    arena: Arena
    statements: list[Statement] = field(default_factory=list)

    def finish(self) -> None:
        """Assign the buffers' offsets and add up the work, once all statements are there."""
        self.arena.assign_offsets([list(statement.buffers()) for statement in self.statements])
        self.work = sum(statement.work for statement in self.statements)
        self.calls_back = any(statement.calls_back for statement in self.statements)

    def views(self) -> Iterable[View]:
        return (view for statement in self.statements for view in statement.views())

    def emit(self, f: Function, out: Emission) -> None:
        unpolled = 0.0
        for start in range(0, len(self.statements), _CALLS_PER_FUNCTION):
            part = f if len(self.statements) <= _CALLS_PER_FUNCTION else out.module.function(PARAMS)
            for statement in self.statements[start : start + _CALLS_PER_FUNCTION]:
                with part.scope():
                    statement.emit(part, out)
                    if (unpolled := unpolled + statement.work) > POLL_CYCLES:
                        poll(part)
                        return_if_stopped(part)
                        unpolled = 0.0
            if part is not f:
                out.parallel_for(f, part, 1)
                return_if_stopped(f)


@dataclass(eq=False)
class Fill(Statement):
    """Sets all memory from the view's first element to its last.

    A value other than zero is written in whole vectors, so the view must then end its buffer.
    """

    view: View
    value: Any

    def __post_init__(self) -> None:
        last = sum((size - 1) * stride for size, stride in zip(self.view.shape, self.view.strides))
        self.size = 0 if 0 in self.view.shape else (last + 1) * self.view.dtype.itemsize
        self.work = self.size / 16

    def views(self) -> Iterable[View]:
        return [self.view]

    def chunks(self, threaded: bool) -> int:
        return -(-self.size // _CLEARED_BYTES) if self.value == 0 else 1

    def emit(self, f: Function, out: Emission) -> None:
        view, dtype, size = self.view, self.view.dtype, self.size
        if (chunks := self.chunks(out.threaded)) > 1:
            g = out.module.function(PARAMS)
            start = g.affine(("%chunk", _CLEARED_BYTES))
            _clear(g, g.advance(view.address(g), start), g.smin(g.affine((start, -1), plus=size), _CLEARED_BYTES))
            return out.parallel_for(f, g, chunks)
        if self.value == 0:
            return _clear(f, view.address(f), size)
        vec = VectorBuilder(f, VECTOR_BYTES // dtype.itemsize)
        with f.loop(0, size, VECTOR_BYTES) as k:  # into the padding, too
            vec.store(vec.number(self.value, dtype), f.advance(view.address(f), k), dtype)


def _clear(f: Function, pointer: str, size: Index) -> None:
    f.do(f.external("void", "llvm.memset.p0.i64", ("ptr", pointer), ("i8", "0"), ("i64", str(size)), ("i1", "false")))


@dataclass(eq=False)
class HostCall(Statement):
    """An operation with no native lowering, which runs as its NumPy function."""

    expr: Expr
    args: Sequence[View]
    result: View
    calls_back = True

    def views(self) -> Iterable[View]:
        return [*self.args, self.result]

    @property
    def limits_blas(self) -> bool:
        """Whether it is a factorisation of under 1,500 rows, for which LAPACK is kept on one thread.

        NumPy and SciPy each bring a pool of threads that spin after their work. Beside each other and ours, they
        take ten times as long as one thread does.
        """
        return self.expr.op.calls_lapack and max(self.expr.args[0].shape[-2:]) < _LAPACK_THREADS_FROM

    @property
    def uses_blas_threads(self) -> bool:
        return self.expr.op is MATMUL or (self.expr.op.calls_lapack and not self.limits_blas)

    def emit(self, f: Function, out: Emission) -> None:
        out.host_calls.append(self)
        call_back(f, len(out.host_calls) - 1)


@dataclass(eq=False)
class ParallelLoop(Statement):
    """A loop of independent steps, each of which is a chunk. The body's buffers are local to a thread."""

    body: Block
    step: Buffer
    length: int

    def __post_init__(self) -> None:
        self.work, self.calls_back = self.body.work * self.length, self.body.calls_back

    def views(self) -> Iterable[View]:
        return self.body.views()

    def chunks(self, threaded: bool) -> int:
        return self.length

    def emit(self, f: Function, out: Emission) -> None:
        chunk = out.module.function(PARAMS)
        return_if_stopped(chunk)
        poll_in_loop(chunk, "%chunk", self.length, self.body.work)
        chunk.do(f"store i64 %chunk, ptr {counter(self.step).address(chunk)}")
        self.body.emit(chunk, Emission(out.module, False, out.host_calls))
        # The user's Python is never called from two threads.
        Emission(out.module, out.threaded and not self.calls_back, out.host_calls).parallel_for(f, chunk, self.length)
        return_if_stopped(f)


@dataclass(eq=False)
class SerialLoop(Statement):
    """A loop whose steps run in order, until `count` are done or `proceed` is false.

    Carries are double-buffered: a step reads the row numbered in `read_row` and writes that in `write_row`, and then
    the two swap.
    """

    body: Block
    step: Buffer
    length: int
    reverse: bool
    count: View
    proceed: View | None
    read_row: Buffer
    write_row: Buffer
    steps_taken: Buffer
    zero_filled: Sequence[View]  # stacks whose rows for steps not taken must be zero

    def __post_init__(self) -> None:
        self.work, self.calls_back = self.body.work * self.length, self.body.calls_back

    def views(self) -> Iterable[View]:
        assert self.body.arena.within is not None
        own = map(counter, (self.read_row, self.write_row, self.steps_taken, self.body.arena.within))
        return [*self.body.views(), self.count, *own, *self.zero_filled]

    def emit(self, f: Function, out: Emission) -> None:
        def set_(buffer: Buffer, value: Index) -> None:
            f.do(f"store i64 {value}, ptr {counter(buffer).address(f)}")

        count, taken = self.count.read(f), f.variable("i64", "0")
        set_(self.read_row, 0)
        with f.repeat() as end:
            k = f.fresh(f"load i64, ptr {taken}")
            f.jump(end, f.fresh(f"icmp sge i64 {k}, {count}"))
            poll_in_loop(f, k, self.length, self.body.work)
            following = f.affine((k, 1), plus=1)
            parity = f.pure(f"and i64 {following}, 1")
            set_(self.step, f.affine((following, -1), plus=count) if self.reverse else k)
            set_(self.write_row, parity)
            self.body.emit(f, out)
            set_(self.read_row, parity)
            f.do(f"store i64 {following}, ptr {taken}")
            if self.proceed is not None:
                f.jump(end, f.fresh(f"icmp eq i8 {f.fresh(f'load i8, ptr {self.proceed.address(f)}')}, 0"))
        steps = f.fresh(f"load i64, ptr {taken}")
        set_(self.steps_taken, steps)
        for stack in self.zero_filled:
            row = stack.strides[0] * stack.dtype.itemsize
            _clear(f, f.advance(stack.address(f), steps, row), f.affine((steps, -row), plus=self.length * row))
