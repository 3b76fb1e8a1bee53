"""The passes that turn a program's expressions into LLVM IR."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from scg.backends.base import compiling
from scg.backends.native.codegen import cpython
from scg.backends.native.codegen.llvm import Module, Target, host_target
from scg.backends.native.codegen.memory import PARAMS
from scg.backends.native.kernels.statements import Emission, HostCall
from scg.backends.native.noise_hoisting import hoist_noise
from scg.backends.native.schedule.printer import format_schedule
from scg.backends.native.schedule.program import Schedule, schedule_program
from scg.backends.native.sharding import shard_program
from scg.compiler.rewrites.simplify import simplify
from scg.ir.expr import Expr


class LoweredProgram(NamedTuple):
    """A program as LLVM IR, with the schedule that it was written from."""

    schedule: Schedule
    module: Module
    host_calls: list[HostCall]  # the operations that it leaves to NumPy, by the number with which it asks for them


def lower(results: Sequence[Expr], target: Target, until: str = "llvm") -> Any:
    """Run the native passes in order, and return what the pass named `until` gives."""
    passes: dict[str, Callable[[Any], Any]] = {
        "simplified": lambda exprs: simplify(hoist_noise(exprs)),
        "sharded": lambda exprs: shard_program(exprs, target),
        "schedule": lambda exprs: schedule_program(exprs, target),
        "llvm": lambda schedule: emit_llvm(schedule, target),
    }
    program: Any = results
    for name in list(passes)[: list(passes).index(until) + 1]:
        program = passes[name](program)
    return program


def emit_llvm(schedule: Schedule, target: Target) -> LoweredProgram:
    """Write the schedule's statements into a module, behind a function `entry` that Python can call."""
    emission = Emission(Module(target, schedule.block.work), schedule.needs.threaded, [])
    body = emission.module.function(PARAMS)
    schedule.block.emit(body, emission)
    cpython.entry(emission.module, body)
    return LoweredProgram(schedule, emission.module, emission.host_calls)


def lowering_stages(results: Sequence[Expr]) -> dict[str, Callable[[], Sequence[Expr] | str]]:
    """Return, for each stage that `Native` compiles through on this CPU, a function that gives the program there.

    "simplified" and "sharded" give expressions, and "schedule" and "llvm" give text.

    Args:
        results: The expressions that the program computes.
    """

    def after(name: str) -> Any:
        with compiling():
            return lower(results, host_target(), until=name)

    return {
        "simplified": lambda: list(after("simplified")),
        "sharded": lambda: list(after("sharded")),
        "schedule": lambda: format_schedule(after("schedule")),
        "llvm": lambda: str(after("llvm").module),
    }
