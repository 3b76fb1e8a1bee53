"""The reference back end: runs the program that autograd recorded, as it is, one NumPy call at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from scg.backends.base import Arguments, Program, check_memory
from scg.ir.expr import ARGUMENT, Expr, ordered
from scg.ir.loops import CARRY, LAST, STACK, STEP, STEPS
from scg.ir.regions import LoopRun, Region, region
from scg.ir.shapes import Rearrangement

Values = dict[Expr, Any]


class Reference(Program):
    def __init__(self, results: Sequence[Expr]) -> None:
        self.results, self.program = results, region(results)
        stored = [*results, *(e for e in ordered(results) if not isinstance(e.op, Rearrangement))]
        check_memory(max((e.nbytes for e in stored), default=0), stored)

    def __call__(self, arguments: Arguments) -> list[np.ndarray]:
        leaves = (e for e in self.program.items if isinstance(e, Expr) and e.op is ARGUMENT)
        values = {e: np.asarray(arguments[e.attr[0]], e.dtype) for e in leaves}
        with np.errstate(all="ignore"):
            self._run(self.program, values)
        return [np.array(values[e], e.dtype, order="C") for e in self.results]

    def evaluate(self, e: Expr, args: Sequence[Any]) -> Any:
        return np.asarray(e.op.evaluate(e, *args))

    def hand_over(self, source: Expr, target: Expr, value: Any) -> None:
        """Called when a value passes into, around or out of a loop."""

    def _run(self, block: Region, values: Values) -> None:
        for item in block.items:
            if isinstance(item, LoopRun):
                self._run_loop(item, values)
            elif item.op not in (ARGUMENT, CARRY, STEP):
                values[item] = self.evaluate(item, [values[arg] for arg in item.args])

    def _run_loop(self, run: LoopRun, outer: Values) -> None:
        values = {e: outer[e] for e in run.body.captures}
        for variable, init, _ in run.triples:
            values[variable] = outer[init]
            self.hand_over(init, variable, outer[init])
        outer.update((result, np.zeros(result.shape, result.dtype)) for result in run.results)
        for step in range(int(outer[run.count]))[:: -1 if run.label.reverse else 1]:
            values[run.step] = np.asarray(step, run.step.dtype)
            self._run(run.body, values)
            for result in run.results:
                if result.op is STEPS:
                    outer[result] += 1
                elif result.op is not LAST:
                    outer[result][step if result.op is STACK else ...] += values[result.args[1]]
                    self.hand_over(result.args[1], result, values[result.args[1]])
            go = values[run.go]
            for (variable, _, update), value in [(triple, values[triple[2]]) for triple in run.triples]:
                values[variable] = value
                self.hand_over(update, variable, value)
            if not go:
                break
        for result in run.results:
            if result.op is LAST:
                outer[result] = values[result.args[1]]
                self.hand_over(result.args[1], result, outer[result])
