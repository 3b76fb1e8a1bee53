"""Schedules a whole program, and finds what it needs from the runtime."""

from collections.abc import Sequence
from typing import NamedTuple

from scg.backends.native.codegen.cpython import FIRST_ARRAY
from scg.backends.native.codegen.llvm import Target
from scg.backends.native.codegen.memory import Arena, Buffer, View, padded
from scg.backends.native.kernels.statements import Block
from scg.backends.native.schedule.buffers import BufferAssignment, ProgramInfo
from scg.backends.native.schedule.fusion import Store
from scg.backends.native.schedule.scheduler import Scheduler
from scg.ir.expr import ARGUMENT, CONSTANT, Expr
from scg.ir.regions import region

_THREADS_FROM = 100_000  # cycles


class Requirements(NamedTuple):
    """The memory and threads that one call needs. Its memory is a header, a main part, and a part for each thread."""

    arrays: list[Expr]  # what the header's slots point to, from FIRST_ARRAY on: results, then arguments and constants
    result_count: int
    header_bytes: int
    main_bytes: int
    local_bytes: int  # for each thread
    threaded: bool  # whether it hands chunks to the thread pool
    has_fixed_work: bool  # whether all calls take the same steps, so that their times can be compared

    @property
    def results(self) -> list[Expr]:
        return self.arrays[: self.result_count]


class Schedule(NamedTuple):
    """A program as a tree of statements that read and write buffers."""

    block: Block
    needs: Requirements
    stored: list[Expr]  # the values that take memory, to name in an error if there is too little


def schedule_program(results: Sequence[Expr], target: Target) -> Schedule:
    """Return the statements that compute the simplified results, each into an array of the caller's."""
    arrays: list[Expr] = []
    external: dict[Expr, View] = {}

    def in_new_slot(e: Expr) -> View:
        arrays.append(e)
        return View.dense(Buffer(e.nbytes, slot=FIRST_ARRAY + len(arrays) - 1), e.dtype, e.shape)

    def external_view(e: Expr) -> View:
        assert e.op is ARGUMENT or e.op is CONSTANT, e
        if e not in external:
            external[e] = in_new_slot(e)
        return external[e]

    stores = [Store(e, in_new_slot(e)) for e in results]
    info, arena = ProgramInfo(target, external_view), Arena()
    block = Scheduler(BufferAssignment(info, arena, may_split=True)).schedule(region(results), stores)
    header = padded(8 * (FIRST_ARRAY + len(arrays)))
    arena.within = Buffer(arena.size, Arena(), offset=header)
    threaded = block.work > _THREADS_FROM and not info.uses_blas  # BLAS's threads would fight the pool's
    needs = Requirements(
        arrays, len(results), header, arena.size, padded(info.local_size), threaded, info.has_fixed_work
    )
    return Schedule(block, needs, [*results, *info.stored])
