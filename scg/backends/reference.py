"""The reference back end: runs the program that autograd recorded, as it is, one NumPy call at a time."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from scg import limits
from scg.backends.base import Arguments, Program, check_memory, inputs_of, results_of, scratch_bytes
from scg.ir.expr import ARGUMENT, CONSTANT, Expr, topological_order
from scg.ir.ops.loops import CARRY, LAST, STACK, STEP, STEPS
from scg.ir.ops.shapes import ASSEMBLE, Rearrangement
from scg.ir.regions import LoopRun, Region, region

Environment = dict[Expr, Any]


def _last_uses(block: Region, roots: Sequence[Expr]) -> list[list[Expr]]:
    """Return, for each item, the region's own values that can be freed after it."""
    unread = {e for item in block.items for e in results_of(item) if e.op not in (CARRY, STEP)}.difference(roots)
    backwards = []
    for item in reversed(block.items):
        backwards.append(list(unread.intersection(inputs_of(item))))
        unread.difference_update(backwards[-1])
    return backwards[::-1]


def _own_bytes(e: Expr) -> int:
    """Return the memory that NumPy allocates for e, which is none for a view."""
    is_view = e.op in (ARGUMENT, CONSTANT) or isinstance(e.op, Rearrangement) and e.op is not ASSEMBLE
    return 0 if is_view else e.nbytes


class Reference(Program):
    """An interpreter. A subclass can watch or change a run through `evaluate`, `forget`, `hand_over` and `gather`."""

    def __init__(self, results: Sequence[Expr]) -> None:
        self.results, self.program = results, region(results)
        self._check_memory()

    def _check_memory(self) -> None:
        needed = max(self._peak_bytes(self.program), sum(e.nbytes + _own_bytes(e) for e in self.results))
        check_memory(needed, [*self.results, *filter(_own_bytes, topological_order(self.results))])

    @functools.cached_property
    def _dead(self) -> dict[Region, list[list[Expr]]]:
        """The values to free after each item of each region."""
        blocks = [(self.program, self.results)]
        for block, _ in blocks:
            blocks += [(run.body, run.roots) for run in block.items if isinstance(run, LoopRun)]
        return {block: _last_uses(block, roots) for block, roots in blocks}

    def _peak_bytes(self, block: Region) -> int:
        held = peak = 0
        for item, dead in zip(block.items, self._dead[block]):
            held += sum(map(_own_bytes, results_of(item)))
            peak = max(peak, held + (self._peak_bytes(item.body) if isinstance(item, LoopRun) else scratch_bytes(item)))
            held -= sum(map(_own_bytes, dead))
        return peak

    def __call__(self, arguments: Arguments) -> list[np.ndarray]:
        leaves = (e for e in self.program.items if isinstance(e, Expr) and e.op is ARGUMENT)
        values = {e: np.asarray(arguments[e.attr.name], e.dtype) for e in leaves}
        with np.errstate(all="ignore"), limits.within_memory():
            self._run(self.program, values)
            return [np.array(values[e], e.dtype, order="C") for e in self.results]

    def evaluate(self, e: Expr, args: Sequence[Any]) -> Any:
        """Return the value of one operation, given those of its arguments."""
        return np.asarray(e.op.evaluate(e, *args))

    def forget(self, e: Expr, values: Environment) -> None:
        """Free a value that nothing reads any more."""
        del values[e]

    def hand_over(self, moves: Sequence[tuple[Expr, Expr]], values: Environment) -> None:
        """Do nothing: a hook that is called before values pass into, around or out of a loop.

        Each move is a (source, target) pair, and all of them happen at once.
        """

    def gather(self, result: Expr, rows: Any, y: Any, outer: Environment) -> None:
        """Add one step's value `y` to the rows of a loop's stack, or to its total."""
        outer[result][rows] += y

    def _run(self, block: Region, values: Environment) -> None:
        for item, dead in zip(block.items, self._dead[block]):
            if isinstance(item, LoopRun):
                self._run_loop(item, values)
            elif item.op not in (ARGUMENT, CARRY, STEP):
                values[item] = self.evaluate(item, [values[arg] for arg in item.args])
            for e in dead:
                self.forget(e, values)

    def _run_step(self, run: LoopRun, step: int, values: Environment) -> None:
        values[run.step] = np.asarray(step, run.step.dtype)
        self._run(run.body, values)

    def _run_loop(self, run: LoopRun, outer: Environment) -> None:
        def move(moves: Sequence[tuple[Expr, Expr]], sources: Environment, targets: Environment) -> None:
            self.hand_over(moves, sources)
            targets.update([(target, sources[source]) for source, target in moves])

        values = {e: outer[e] for e in run.body.captures}
        move([(init, variable) for variable, init, _ in run.triples], outer, values)
        outer.update((result, np.zeros(result.shape, result.dtype)) for result in run.results)
        for step in range(int(outer[run.count]))[:: -1 if run.loop_id.reverse else 1]:
            self._run_step(run, step, values)
            for result in run.results:
                if result.op is STEPS:
                    outer[result] += 1
                elif result.op is not LAST:
                    self.gather(result, step if result.op is STACK else ..., values[result.args[1]], outer)
            proceed = values[run.proceed]
            move([(update, variable) for variable, _, update in run.triples], values, values)
            if not proceed:
                break
        move([(result.args[1], result) for result in run.results if result.op is LAST], values, outer)
