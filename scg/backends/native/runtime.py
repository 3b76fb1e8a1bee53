"""Compiles a program, and calls it."""

import ctypes
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from scg.backends.native import steps
from scg.backends.native.fusion import Store
from scg.backends.native.llvm import VECTOR_BYTES, MachineCode, Module, Target, host
from scg.backends.native.memory import PARAMS, Area, Buffer, View, counter, padded
from scg.backends.native.schedule import Program, Scheduler
from scg.backends.native.threads import MAILBOX_WORDS, team
from scg.ir.expr import ARGUMENT, CONSTANT, Expr, value_of
from scg.ir.reductions import MATMUL
from scg.ir.regions import region
from scg.passes.simplify import simplify

_THREADS_FROM = 100_000  # cycles
_COPIED_BYTES = 8192  # Up to this size, copying an array is faster than asking for its address.
_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_int64)


def _address(array: np.ndarray) -> int:
    """`array.ctypes` takes several times as long as the buffer protocol, which needs something to write to."""
    return (
        ctypes.addressof(ctypes.c_char.from_buffer(array.data))
        if array.flags.writeable and array.size
        else array.ctypes.data
    )


class Code:
    """A program as LLVM IR, and the memory that it needs."""

    def __init__(self, results: Sequence[Expr], target: Target) -> None:
        self.arrays: list[Expr] = []  # what each slot from FIRST_ARRAY on points to: the results come first
        self._places: dict[Expr, View] = {}
        results = simplify(results)
        stores = [Store(e, self._slot(e)) for e in results]
        program, area = Program(self._outside), Area()
        block = Scheduler(program, area, {}, may_split=True).schedule(region(results), stores)
        self.results, self.size, self.local_size = len(results), area.size, padded(program.local_size)
        self.threaded = block.work > _THREADS_FROM and not program.uses_blas
        self.header = padded(8 * (steps.FIRST_ARRAY + len(self.arrays)))
        area.within = Buffer(area.size, Area(), offset=self.header)

        self.module, self.host_calls = Module(target.wide_registers, block.work), []  # type: ignore[var-annotated]
        entry = self.module.function(PARAMS, "i32", "@entry")
        block.emit(entry, steps.Emission(self.module, self.threaded, self.host_calls))

    def _slot(self, e: Expr) -> View:
        self.arrays.append(e)
        buffer = Buffer(e.size * e.dtype.itemsize, slot=steps.FIRST_ARRAY + len(self.arrays) - 1)
        return View.dense(buffer, e.dtype, e.shape)

    def _outside(self, e: Expr) -> View:
        assert e.op is ARGUMENT or e.op is CONSTANT, e
        if e not in self._places:
            self._places[e] = self._slot(e)
        return self._places[e]


class _Workspace:
    """The memory of one call. It is kept for the next."""

    def __init__(self, code: Code) -> None:
        self.host_calls, self.locals = code.host_calls, code.header + code.size
        raw = np.empty(self.locals + code.local_size * (team().size if code.threaded else 1) + VECTOR_BYTES, np.uint8)
        self.memory = raw[-raw.ctypes.data % VECTOR_BYTES :]
        self.main = self.memory.ctypes.data
        self.slots = self.memory[: code.header].view(np.int64)
        self.mailbox = np.zeros(MAILBOX_WORDS, np.int64)  # which no helper watches
        self.callback = _CALLBACK(self._call_back) if code.host_calls else None
        self.error: BaseException | None = None
        self.slots[: steps.FIRST_ARRAY] = (
            ctypes.c_int64.from_buffer(self.callback).value if self.callback else 0,
            team().dispatch if code.threaded else 0,
            self.mailbox.ctypes.data,
            self.main + self.locals,
            code.local_size,
        )
        self.arrays: dict[int, np.ndarray] = {}
        self.results: list[tuple[int, Expr, np.ndarray | None]] = []
        self.copied: list[tuple[Hashable, np.ndarray]] = []
        self.borrowed: list[tuple[Hashable, int]] = []
        for k, e in enumerate(code.arrays):
            slot, staging = steps.FIRST_ARRAY + k, None
            if k >= code.results and e.op is CONSTANT:
                self.point(slot, np.require(value_of(e), requirements="A"))
                continue
            if e.size * e.dtype.itemsize <= _COPIED_BYTES:
                staging = self.point(slot, np.empty(e.shape, e.dtype))
            if k < code.results:
                self.results.append((slot, e, staging))
            elif staging is None:
                self.borrowed.append((e.attr[0], slot))
            else:
                self.copied.append((e.attr[0], staging))

    def point(self, slot: int, array: np.ndarray) -> np.ndarray:
        self.arrays[slot], self.slots[slot] = array, _address(array)
        return array

    def _array(self, view: View) -> np.ndarray:
        if view.buffer.slot is None:
            frame, start = view.buffer.locate()
            memory, start = self.memory, start + self.locals * (frame == "%local")
        else:
            memory, start = self.arrays[view.buffer.slot], 0
        if 0 in view.shape:
            return np.empty(view.shape, view.dtype)
        offset = view.offset + sum(int(self._array(counter(c))) * stride for c, stride in view.shifts)
        size = view.dtype.itemsize
        return np.ndarray(view.shape, view.dtype, memory, start + offset * size, [s * size for s in view.strides])

    def _call_back(self, number: int) -> int:
        try:
            call = self.host_calls[number]
            args, result = [self._array(view) for view in call.args], self._array(call.result)
            with np.errstate(all="ignore"):
                if call.expr.op is MATMUL:
                    np.matmul(args[0], args[1], out=result)
                else:
                    result[...] = call.expr.op.evaluate(call.expr, *args)
        except BaseException as error:  # it cannot pass through native frames
            self.error = error
            return 1
        return 0


class Native:
    def __init__(self, results: Sequence[Expr]) -> None:
        self._code = Code(results, host())
        self._machine_code = MachineCode(self._code.module)
        del self._code.module
        self._entry = _ENTRY(self._machine_code.address("entry"))
        self._team = team() if self._code.threaded else None
        self._idle: list[_Workspace] = []

    def __call__(self, arguments: Mapping[Hashable, Any]) -> list[np.ndarray]:
        """The arguments must have their declared shapes and dtypes."""
        try:
            space = self._idle.pop()
        except IndexError:
            space = _Workspace(self._code)
        for name, staging in space.copied:
            staging[...] = arguments[name]
        for name, slot in space.borrowed:
            array = arguments[name]
            space.point(slot, array if array.flags.c_contiguous and array.flags.aligned else array.copy())
        for slot, e, small in space.results:
            if small is None:
                space.point(slot, np.empty(e.shape, e.dtype))

        mailbox = self._team and self._team.hire()
        try:
            if self._team:
                space.slots[steps.MAILBOX] = mailbox or space.mailbox.ctypes.data
            failed = self._entry(space.main, space.main + space.locals, 0)
        finally:
            if mailbox and self._team:
                self._team.dismiss()
        if failed:
            assert space.error is not None
            raise space.error

        results = [space.arrays.pop(slot) if small is None else small.copy() for slot, _, small in space.results]
        for _, slot in space.borrowed:
            del space.arrays[slot]
        self._idle.append(space)
        return results
