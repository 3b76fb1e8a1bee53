"""Compiles a program, and calls it."""

import ctypes
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np

from scg import limits
from scg.backends.base import Arguments, Binding, Program, check_memory, scratch_bytes
from scg.backends.native.codegen.cpython import FIRST_ARRAY, MAILBOX, NO_REQUEST, REQUEST, STOP
from scg.backends.native.codegen.llvm import VECTOR_BYTES, MachineCode, host_target
from scg.backends.native.codegen.memory import View, counter
from scg.backends.native.kernels.statements import HostCall
from scg.backends.native.lowering import LoweredProgram, lower
from scg.backends.native.runtime.autotuner import ThreadAutotuner
from scg.backends.native.runtime.blas import one_thread
from scg.backends.native.runtime.thread_pool import MAILBOX_WORDS, thread_pool
from scg.backends.native.schedule.program import Requirements
from scg.ir.expr import CONSTANT, Expr, value_of
from scg.ir.ops.host import BLACKBOX
from scg.ir.ops.reductions import MATMUL

_COPIED_BYTES = 8192  # Up to this size, copying an array is faster than asking for its address.
_ENTRY = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)


def _address(array: np.ndarray) -> int:
    """Return the address of the array's data.

    `array.ctypes` takes several times as long as the buffer protocol, which works only for a writeable array.
    """
    return (
        ctypes.addressof(ctypes.c_char.from_buffer(array.data))
        if array.flags.writeable and array.size
        else array.ctypes.data
    )


class _CallMemory:
    """A call's memory as Python sees it. Native code calls this object for an operation that runs in NumPy."""

    def __init__(self, needs: Requirements, host_calls: Sequence[HostCall], threads: int) -> None:
        self.calls, self.locals = host_calls, needs.header_bytes + needs.main_bytes
        self.is_threaded = needs.threaded
        raw = np.empty(self.locals + needs.local_bytes * threads + VECTOR_BYTES, np.uint8)
        self.bytes = raw[-raw.ctypes.data % VECTOR_BYTES :]
        self.slots = self.bytes[: needs.header_bytes].data.cast("q")
        self.arrays: dict[int, np.ndarray] = {}  # by slot

    def __call__(self) -> None:
        if self.slots[REQUEST] != NO_REQUEST:
            call = self.calls[self.slots[REQUEST]]
            args, result = [self._array(view) for view in call.args], self._array(call.result)
            with np.errstate(all="ignore"), self._thread_limits(call):
                if call.expr.op is MATMUL:
                    np.matmul(args[0], args[1], out=result)
                else:
                    result[...] = call.expr.op.evaluate(call.expr, *args)

    def _thread_limits(self, call: HostCall) -> AbstractContextManager[None]:
        """Return a context in which the host call's own threads do not fight ours."""
        if call.expr.op is BLACKBOX and self.is_threaded:
            return thread_pool().paused(self)
        return one_thread() if call.limits_blas else nullcontext()

    def point(self, slot: int, array: np.ndarray) -> np.ndarray:
        """Put the array's address in a slot of the header, and keep the array alive. Return it."""
        self.arrays[slot], self.slots[slot] = array, _address(array)
        return array

    def _array(self, view: View) -> np.ndarray:
        """Return a NumPy array on the view's memory, as it lies in the current step of any loops."""
        if view.buffer.slot is None:
            frame, start = view.buffer.locate()
            memory, start = self.bytes, start + self.locals * (frame == "%local")
        else:
            memory, start = self.arrays[view.buffer.slot], 0
        if 0 in view.shape:
            return np.empty(view.shape, view.dtype)
        offset = view.offset + sum(int(self._array(counter(c))) * stride for c, stride in view.shifts)
        size = view.dtype.itemsize
        return np.ndarray(view.shape, view.dtype, memory, start + offset * size, [s * size for s in view.strides])


class _Workspace:
    """All that one call needs while it runs. It is kept for the next, and concurrent calls each have their own.

    Small arguments and results are copied through staging arrays. Large ones are used where they lie.
    """

    def __init__(
        self, needs: Requirements, host_calls: Sequence[HostCall], machine_code: MachineCode, autotuner: ThreadAutotuner
    ) -> None:
        self.autotuner = autotuner if needs.has_fixed_work else None
        self.machine_code = machine_code  # which lives as long as anything can call it
        self.pool = thread_pool() if needs.threaded else None
        self.memory = _CallMemory(needs, host_calls, self.pool.size if self.pool else 1)
        self.mailbox = np.zeros(MAILBOX_WORDS, np.int64)
        self.unwatched = self.mailbox.ctypes.data  # a mailbox for calls that run without workers
        main, dispatch = self.memory.bytes.ctypes.data, self.pool.dispatch if self.pool else 0
        header = id(self.memory), dispatch, self.unwatched, main + self.memory.locals, needs.local_bytes
        self.memory.slots[:STOP] = np.array(header, np.longlong).data
        self.run_entry = partial(_ENTRY(machine_code.addresses["entry"]), main)
        self.results: list[tuple[int, Expr, np.ndarray | None]] = []
        self.copied: list[tuple[Hashable, np.ndarray]] = []
        self.borrowed: list[tuple[Hashable, int]] = []
        for k, e in enumerate(needs.arrays):
            slot, staging = FIRST_ARRAY + k, None
            if k >= needs.result_count and e.op is CONSTANT:
                self.memory.point(slot, np.require(value_of(e), requirements="A"))
                continue
            if e.nbytes <= _COPIED_BYTES:
                staging = self.memory.point(slot, np.empty(e.shape, e.dtype))
            if k < needs.result_count:
                self.results.append((slot, e, staging))
            elif staging is None:
                self.borrowed.append((e.attr.name, slot))
            else:
                self.copied.append((e.attr.name, staging))

    def run(self) -> None:
        """Run the program on the arrays that the slots point to, with the thread pool if it is free and pays."""
        if self.pool is None:
            return self.run_entry()
        autotuner, start = self.autotuner, time.perf_counter()
        try:
            mailbox = self.pool.acquire(self.memory) if autotuner is None or autotuner.use_threads else None
            self.memory.slots[MAILBOX] = mailbox or self.unwatched
            self.run_entry()
        finally:
            self.pool.release(self.memory)
        if autotuner is not None:
            autotuner.record(time.perf_counter() - start)


def _working_bytes(lowered: LoweredProgram) -> int:
    """Return the memory that a call needs besides its results: its buffers, and what NumPy holds in a host call."""
    needs = lowered.schedule.needs
    in_numpy = [call.expr for call in lowered.host_calls if call.expr.op is not MATMUL]  # which writes in place
    scratch = max((e.nbytes + scratch_bytes(e) for e in in_numpy), default=0)
    return needs.main_bytes + (thread_pool().size if needs.threaded else 1) * needs.local_bytes + scratch


class Native(Program):
    """A program compiled to machine code for this CPU. Several threads may call it at once."""

    def __init__(self, results: Sequence[Expr]) -> None:
        lowered: LoweredProgram = lower(results, host_target())
        self._needs, self._host_calls = lowered.schedule.needs, lowered.host_calls
        self._result_bytes = sum(e.nbytes for e in self._needs.results)
        check_memory(_working_bytes(lowered) + self._result_bytes, lowered.schedule.stored)
        self._machine_code = MachineCode(lowered.module, "entry")
        self._autotuner = ThreadAutotuner()
        self._idle: list[_Workspace] = []

    def _new_workspace(self) -> _Workspace:
        return _Workspace(self._needs, self._host_calls, self._machine_code, self._autotuner)

    def __call__(self, arguments: Arguments) -> list[np.ndarray]:
        if self._result_bytes > limits.SURELY_FITS:  # the user may have kept those of earlier calls
            check_memory(self._result_bytes, self._needs.results)
        try:
            return self._call(arguments)
        except MemoryError as error:
            raise limits.ran_out(error) from error

    def _call(self, arguments: Arguments) -> list[np.ndarray]:
        try:
            space = self._idle.pop()
        except IndexError:
            space = self._new_workspace()
        point, arrays = space.memory.point, space.memory.arrays
        for name, staging in space.copied:
            staging[...] = arguments[name]
        for name, slot in space.borrowed:
            array = arguments[name]
            point(slot, array if array.flags.c_contiguous and array.flags.aligned else array.copy())
        for slot, e, small in space.results:
            if small is None:
                point(slot, np.empty(e.shape, e.dtype))
        space.run()
        results = [arrays.pop(slot) if small is None else small.copy() for slot, _, small in space.results]
        for _, slot in space.borrowed:
            del arrays[slot]
        self._idle.append(space)
        return results

    @limits.within_memory()
    def bind(self, bindings: Sequence[Binding]) -> list[Callable[[], None]]:
        space = self._new_workspace()
        return [self._bound(space, binding) for binding in bindings]

    def _bound(self, space: _Workspace, binding: Binding) -> Callable[[], None]:
        """Return a function that points the workspace's slots at the binding's arrays, and runs the program."""
        memory, needs = space.memory, self._needs
        memory.arrays = memory.arrays.copy()
        for k, e in enumerate(needs.arrays):
            if k < needs.result_count or e.op is not CONSTANT:
                array = binding.results[k] if k < needs.result_count else binding.arguments[e.attr.name]
                assert (array.shape, array.dtype) == (e.shape, e.dtype) and array.flags.c_contiguous, e
                memory.point(FIRST_ARRAY + k, array)
        slots = memory.slots[FIRST_ARRAY:].cast("B")
        arrays, addresses = memory.arrays, slots.tobytes()

        def call() -> None:
            memory.arrays, slots[:] = arrays, addresses
            space.run()

        return call
