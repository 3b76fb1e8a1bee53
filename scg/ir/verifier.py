"""Checks the rules that every pass must keep. The tests run it on each stage; a call never does."""

from collections.abc import Iterator, Sequence

from scg.ir.expr import BOOL, INT, NO_CONTEXT, Expr, topological_order
from scg.ir.ops.elementwise import Elementwise
from scg.ir.ops.loops import CARRY, LAST, LOOP, STEP, Loop, LoopId, LoopResult


class InvalidProgram(AssertionError):
    """A pass has broken a rule of the IR. That is a bug in scg, or in a primitive that was added to it."""


def verify(results: Sequence[Expr]) -> None:
    """Raise `InvalidProgram` unless these are the results of a whole, well-formed program."""
    order = topological_order(results)
    loops: dict[LoopId, Expr] = {}
    for e in order:
        for fault in _faults(e, loops):
            raise InvalidProgram(f"{e!r}, from {e.site}: {fault}.")
    if len({e.context for e in order} - {NO_CONTEXT}) > 1:
        raise InvalidProgram("The program mixes the expressions of several graphs.")
    for e in results:
        if e.loops or e.op is LOOP:
            raise InvalidProgram(f"The result {e!r} has no value outside its loop.")
    for e in order:
        if e.op is CARRY and not any(e is variable for variable in Loop.of(loops[e.attr.loop_id]).carries):
            raise InvalidProgram(f"{e!r} is not among the carries of its loop.")


def _faults(e: Expr, loops: dict[LoopId, Expr]) -> Iterator[str]:
    if e.context.interned.get(e.op.key(e.args, e.attr)) is not e:
        yield "it is not in its context's table, so an equal expression could be another object"
    if (e.shape, e.dtype) != e.op.infer(e.args, e.attr):
        yield "its type is not the one that its arguments give"
    if e.loops != e.op.free_loops(e.args, e.attr):
        yield "its loops are not those of its arguments"
    is_result = isinstance(e.op, LoopResult)
    if [arg.op is LOOP for arg in e.args] != [is_result and i == 0 for i in range(len(e.args))]:
        yield "a loop may only be the first argument of its results, and must be that"
    elif e.op is LAST and not (e.args[1].op is CARRY and e.args[1].attr.loop_id is e.args[0].attr):
        yield "`last` takes a carry of its own loop"
    if e.op is LOOP:
        if loops.setdefault(e.attr, e) is not e:
            yield "two loops have one id, so a pass that changed one did not give it a new id"
        yield from _loop_faults(e.attr, Loop.of(e))
    if isinstance(e.op, Elementwise) and len({arg.dtype for arg in e.args if arg.is_float}) > 1:
        yield "its arguments have different float types, which only `cast` may bridge"


def _loop_faults(loop_id: LoopId, loop: Loop) -> Iterator[str]:
    if loop.step.op is not STEP or loop.step.attr.loop_id is not loop_id:
        yield "its first argument is not its own step number"
    if (loop.count_.shape, loop.count_.dtype, loop.proceed.shape, loop.proceed.dtype) != ((), INT, (), BOOL):
        yield "its count must be one integer, and its continue condition one boolean"
    if any(loop_id in e.loops for e in (loop.count_, *loop.inits)):
        yield "its count or an initial value reads its own variables"
    for k, (variable, *values) in enumerate(zip(loop.carries, loop.inits, loop.updates)):
        if variable.op is not CARRY or (variable.attr.loop_id, variable.attr.position) != (loop_id, k):
            yield f"carry {k} is not its own variable of that position"
        if any((e.shape, e.dtype) != (variable.shape, variable.dtype) for e in values):
            yield f"carry {k} changes its type"
