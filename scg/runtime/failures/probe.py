"""Runs a long loop as native code, and finds the few steps that a diagnosis must see in NumPy."""

import functools
import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from scg.backends.base import compiling
from scg.ir.expr import BOOL, CONSTANT, INT, Expr, argument, constant, rewrite
from scg.ir.ops.elementwise import cast, where
from scg.ir.ops.loops import LAST, TOTAL, carry, make_loop, step_number
from scg.ir.ops.markers import VIOLATION
from scg.ir.ops.shapes import full
from scg.ir.regions import LoopRun, Region

NO_STEP = -1
_STOP = ("stop",)


class LoopReport(NamedTuple):
    """What one native run of a loop found. A step is `NO_STEP` if there is none."""

    results: dict[Expr, np.ndarray]
    violation: int  # the first step in which a requirement fails
    carries: dict[Expr, np.ndarray]  # as the step `stop` finds them
    onsets: dict[Expr, int]  # of each float carry and total: the last step before `stop` in which it got worse


def _severity(x: Expr) -> Any:
    """Return 2 if x holds a NaN, else 1 if it holds an infinity, else 0."""
    return where(np.isnan(x).any(), 2, cast(np.isinf(x).any(), INT))


def _violated(block: Region) -> Expr:
    """Return an expression for whether any requirement fails in a region, or in a loop within it."""
    flags = [e.any() for e in block.items if isinstance(e, Expr) and e.op is VIOLATION]
    inner = ((run.loop, _violated(run.body)) for run in block.items if isinstance(run, LoopRun))
    flags += [TOTAL.make(loop, cast(flag, INT)) > 0 for loop, flag in inner if flag.op is not CONSTANT]
    return functools.reduce(operator.or_, flags) if flags else constant(False, BOOL)


class LoopProbe:
    """A loop compiled on its own, with further carries that record where it goes wrong."""

    @compiling()
    def __init__(self, run: LoopRun) -> None:
        from scg.backends.native import Native  # slow to import

        context, loop_id = run.loop.context, replace(run.loop_id, parallel=False)
        self.run, self.inputs = run, list(dict.fromkeys(e for e in run.inputs if e.op is not CONSTANT))
        step, stop = step_number(loop_id, context), argument(context, _STOP, (), INT)
        new = {e: argument(context, ("outer", k), e.shape, e.dtype) for k, e in enumerate(self.inputs)}
        new[run.step] = step
        new |= {e: carry(loop_id, k, e.shape, e.dtype, context) for k, (e, _, _) in enumerate(run.triples)}
        roots = [run.count, _violated(run.body), *run.roots, *(init for _, init, _ in run.triples)]
        new |= zip(roots, rewrite(roots, replaced=new))
        carries = [[new[e] for e in parts] for parts in run.triples]

        def added(init: Expr, update: Any) -> list[Expr]:
            """Add a carry whose update is a function of its variable, and return its three parts."""
            variable = carry(loop_id, len(carries), init.shape, init.dtype, context)
            carries.append([variable, init, update(variable)])
            return carries[-1]

        def copy_at_stop(x: Expr) -> Expr:
            return added(full(x.shape, 0, x.dtype), lambda kept: where(step == stop, x, kept))[0]

        def total(y: Expr) -> list[Expr]:
            return added(full(y.shape, 0, y.dtype), lambda so_far: so_far + y)

        def onset(variable: Expr, _: Expr, update: Expr) -> Expr:
            """Add a carry for the last step before `stop` in which another carry's severity rose."""
            is_early = (stop == NO_STEP) | (step > stop if loop_id.reverse else step < stop)
            worsens = is_early & (_severity(update) > _severity(variable))
            return added(constant(NO_STEP, INT), lambda last: where(worsens, step, last))[0]

        watched = {e: parts for (e, _, _), parts in zip(run.triples, carries) if e.is_float}
        watched |= {e: total(new[e.args[1]]) for e in run.results if e.op is TOTAL and e.is_float}
        violation = added(constant(NO_STEP, INT), lambda first: where((first < 0) & new[roots[1]], step, first))[0]
        kept = [violation, *(copy_at_stop(new[e]) for e, _, _ in run.triples), *(onset(*x) for x in watched.values())]
        loop, self.watched = make_loop(step, carries, new[run.count], new[run.proceed]), list(watched)
        results = [e.with_args([loop, new[e.args[1]]]) for e in run.results]
        self.program = Native([*results, *(LAST.make(loop, e) for e in kept)])

    def __call__(self, outer: Mapping[Expr, Any], stop: int = NO_STEP) -> LoopReport:
        """Run the whole loop on the `outer` values that it reads, and record the carries at the step `stop`."""
        arguments: Any = {("outer", k): np.asarray(outer[e], e.dtype) for k, e in enumerate(self.inputs)}
        found = iter(self.program(arguments | {_STOP: stop}))
        return LoopReport(
            {e: next(found) for e in self.run.results},
            int(next(found)),
            {e: next(found) for e, _, _ in self.run.triples},
            {e: int(next(found)) for e in self.watched},
        )
