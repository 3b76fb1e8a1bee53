"""The steps of a native program, other than its kernels: fills, calls back to Python, and loops."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from scg.backends.native.interpreter import (
    DISPATCH,
    POLL_CYCLES,
    STOP,
    call_back,
    poll,
    poll_in_loop,
    return_if_stopped,
    slot,
)
from scg.backends.native.lanes import BYTE, Lanes
from scg.backends.native.llvm import VECTOR_BYTES, Function, Index, Module, literal, type_of
from scg.backends.native.memory import PARAMS, Area, Buffer, View, counter
from scg.ir.expr import BOOL, Expr

_CALLS_PER_FUNCTION = 100  # LLVM's time grows faster than a function's size


@dataclass
class Emission:
    """What steps need to know while they write their code."""

    module: Module
    threaded: bool  # whether work may be shared out here
    host_calls: list["HostCall"]

    def spread(self, f: Function, function: Function, chunks: int) -> None:
        """Calls the function for each chunk. The chunks are the same with and without threads."""
        if self.threaded and chunks > 1:
            dispatch, *rest = (f.fresh(f"load ptr, ptr {slot(f, k)}") for k in range(DISPATCH, STOP))
            f.do(
                f"call void {dispatch}({', '.join(f'ptr {x}' for x in (*rest, '%main', function.name))}, i64 {chunks})"
            )
            return
        with f.loop(0, chunks) as chunk:
            f.do(f"call void {function.name}(ptr %main, ptr %local, i64 {chunk})")


class Step:
    work = 0.0  # in cycles, roughly
    calls_back = False

    def views(self) -> Iterable[View]:
        raise NotImplementedError

    def buffers(self) -> Iterable[Buffer]:
        return (buffer for view in self.views() for buffer in view.buffers)

    def emit(self, f: Function, out: Emission) -> None:
        raise NotImplementedError


@dataclass(eq=False)
class Block(Step):
    area: Area
    steps: list[Step] = field(default_factory=list)

    def finish(self) -> None:
        self.area.lay_out([list(step.buffers()) for step in self.steps])
        self.work = sum(step.work for step in self.steps)
        self.calls_back = any(step.calls_back for step in self.steps)

    def views(self) -> Iterable[View]:
        return (view for step in self.steps for view in step.views())

    def emit(self, f: Function, out: Emission) -> None:
        unpolled = 0.0
        for start in range(0, len(self.steps), _CALLS_PER_FUNCTION):
            part = f if len(self.steps) <= _CALLS_PER_FUNCTION else out.module.function(PARAMS)
            for step in self.steps[start : start + _CALLS_PER_FUNCTION]:
                with part.forgetting():
                    step.emit(part, out)
                    if (unpolled := unpolled + step.work) > POLL_CYCLES:
                        poll(part)
                        return_if_stopped(part)
                        unpolled = 0.0
            if part is not f:
                out.spread(f, part, 1)
                return_if_stopped(f)


@dataclass(eq=False)
class Fill(Step):
    """Sets a whole buffer."""

    view: View
    value: Any

    def views(self) -> Iterable[View]:
        return [self.view]

    def emit(self, f: Function, out: Emission) -> None:
        whole = View(self.view.buffer, self.view.dtype, (), ())
        fill(f, whole.address(f), whole.buffer.size // whole.dtype.itemsize, self.value, whole.dtype)


def fill(f: Function, pointer: str, count: Index, value: Any, dtype: np.dtype) -> None:
    dtype = BYTE if dtype == BOOL else dtype
    number = f"{type_of(dtype)} {literal(value, dtype)}"
    if count == 1:
        f.do(f"store {number}, ptr {pointer}")
    elif count != 0:
        f.do(f"call void {f.module.shared(_filler, dtype)}(ptr {pointer}, i64 {count}, {number})")


def _filler(module: Module, dtype: np.dtype) -> Function:
    f = module.function(f"ptr %start, i64 %count, {type_of(dtype)} %value")
    lanes = Lanes(f, VECTOR_BYTES // dtype.itemsize)
    value = f.splat("%value", type_of(dtype), lanes.count)
    with f.loop(0, "%count", lanes.count) as k:
        lanes.mask = f.first_lanes(f.affine((k, -1), plus="%count"), lanes.count)
        lanes.store(value, f.advance("%start", k, dtype.itemsize), dtype)
    return f


@dataclass(eq=False)
class HostCall(Step):
    """An operation with no native form runs as its NumPy function."""

    expr: Expr
    args: Sequence[View]
    result: View
    calls_back = True

    def views(self) -> Iterable[View]:
        return [*self.args, self.result]

    def emit(self, f: Function, out: Emission) -> None:
        out.host_calls.append(self)
        call_back(f, len(out.host_calls) - 1)


@dataclass(eq=False)
class SharedLoop(Step):
    """A loop of independent steps, which threads may share out. Each has the body's memory to itself."""

    body: Block
    step: Buffer
    length: int

    def __post_init__(self) -> None:
        self.work, self.calls_back = self.body.work * self.length, self.body.calls_back

    def views(self) -> Iterable[View]:
        return self.body.views()

    def emit(self, f: Function, out: Emission) -> None:
        chunk = out.module.function(PARAMS)
        return_if_stopped(chunk)
        poll_in_loop(chunk, "%chunk", self.length, self.body.work)
        chunk.do(f"store i64 %chunk, ptr {counter(self.step).address(chunk)}")
        self.body.emit(chunk, Emission(out.module, False, out.host_calls))
        # The user's Python is never called from two threads.
        Emission(out.module, out.threaded and not self.calls_back, out.host_calls).spread(f, chunk, self.length)
        return_if_stopped(f)


@dataclass(eq=False)
class SerialLoop(Step):
    """Each carry has two rows. A step reads row `now` and writes row `then`, and the two swap."""

    body: Block
    step: Buffer
    length: int
    reverse: bool
    count: View
    go: View | None
    now: Buffer
    then: Buffer
    taken: Buffer
    zero_filled: Sequence[View]  # stacks whose rows for steps not taken must be zero

    def __post_init__(self) -> None:
        self.work, self.calls_back = self.body.work * self.length, self.body.calls_back

    def views(self) -> Iterable[View]:
        assert self.body.area.within is not None
        own = map(counter, (self.now, self.then, self.taken, self.body.area.within))
        return [*self.body.views(), self.count, *own, *self.zero_filled]

    def emit(self, f: Function, out: Emission) -> None:
        def set_(buffer: Buffer, value: Index) -> None:
            f.do(f"store i64 {value}, ptr {counter(buffer).address(f)}")

        count, taken = self.count.read(f), f.variable("i64", "0")
        set_(self.now, 0)
        with f.repeat() as end:
            k = f.fresh(f"load i64, ptr {taken}")
            f.jump(end, f.fresh(f"icmp sge i64 {k}, {count}"))
            poll_in_loop(f, k, self.length, self.body.work)
            following = f.affine((k, 1), plus=1)
            parity = f.pure(f"and i64 {following}, 1")
            set_(self.step, f.affine((following, -1), plus=count) if self.reverse else k)
            set_(self.then, parity)
            self.body.emit(f, out)
            set_(self.now, parity)
            f.do(f"store i64 {following}, ptr {taken}")
            if self.go is not None:
                f.jump(end, f.fresh(f"icmp eq i8 {f.fresh(f'load i8, ptr {self.go.address(f)}')}, 0"))
        steps = f.fresh(f"load i64, ptr {taken}")
        set_(self.taken, steps)
        for stack in self.zero_filled:
            row = stack.strides[0]
            fill(
                f,
                stack.address(f, (steps, row)),
                f.affine((steps, -row), plus=self.length * row),
                0,
                stack.dtype,
            )
