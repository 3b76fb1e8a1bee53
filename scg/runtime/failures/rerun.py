"""Chooses the samples that a diagnosis runs again, so that it takes little time and memory.

A sample does not depend on how many others there are. Most faults show in the first few, and native code finds a
later one.
"""

import copy
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from scg.backends.base import Arguments, Program, compiling
from scg.compiler.analysis.checks import Checks
from scg.compiler.outputs import Results
from scg.compiler.transforms.tiles import Objective, part_arguments
from scg.errors import GraphError, NumericalError
from scg.graph.declarations import Input
from scg.ir.expr import Expr, topological_order
from scg.ir.ops.host import BLACKBOX
from scg.runtime.failures.blame import holding, index_of
from scg.runtime.failures.diagnosis import Diagnosis, TooSlow

_MOST_ELEMENTS = 2**21  # of an array with the samples that are diagnosed together, unless a pair has more
_MOST_PARTS = 256  # that one round of the search tries


class Rerun:
    """The first of the `values` is whether a requirement fails. `subjects` name the others, then the gradients."""

    def __init__(
        self,
        results: Results,
        arguments: Arguments,
        checks: Checks,
        values: Sequence[Expr],
        subjects: Sequence[str] = (),
        objectives: Sequence[Objective] = (),
        fixed: dict[Expr, Expr] | None = None,
    ) -> None:
        self.results, self.arguments, self.checks, self.fixed = copy.copy(results), arguments, checks, fixed
        self.values, self.subjects, self.objectives = values, subjects, objectives
        self.results.as_written = True
        self.leaves = [node for node in results.graph.nodes.values() if isinstance(node, Input)]
        self.program = functools.cache(self._program)
        operations = topological_order(values)
        self.group = max(
            _MOST_ELEMENTS // max(max(e.size for e in operations), 1), results.scheme.min_for_leave_one_out
        )
        self.group += self.group % 2  # samples come in pairs
        if any(e.op is BLACKBOX and e.attr[0].vectorized and e.attr[0].takes_rng for e in operations):
            self.group = results.samples  # its random numbers depend on the tile

    def error(self) -> NumericalError:
        try:
            return next(filter(None, map(self._diagnose, self._suspects())), None) or NumericalError(
                "A cost or a gradient was not finite, but a rerun did not show why. Either a value lies at "
                "the very edge of overflow, or a black box is not a function of its arguments and `rng`."
            )
        except (GraphError, MemoryError, TooSlow) as error:  # the graph is sound, so a refusal is for its size
            lacking = "time" if isinstance(error, TooSlow) else "memory"
        return self._guess(
            "A cost or a gradient was not finite, or a requirement failed, and a rerun to show why would take too "
            f"much {lacking}. Try smaller arrays or shorter loops."
        )

    def _guess(self, message: str) -> NumericalError:
        """Names the first NaN among the arguments, else the first infinity."""
        for test in (np.isnan, np.isinf):
            for node in (node for node in self.leaves if node.expr in self.checks.needed):
                values = self.arguments[node.name]
                if (bad := test(values)).any():
                    words, entry = holding(node.name, values, index_of(np.argmax(bad), bad.shape))
                    return NumericalError(f"{message} The cause may be that {words}.", node.site, entry)
        return NumericalError(message)

    def _parts(self, samples: range) -> list[range]:
        """Runs of whole tiles; or those of a tile's samples that may be diagnosed together."""
        parts = self.results.tiling(int(bool(self.objectives)), len(samples)).parts(_MOST_PARTS)
        if len(parts) == 1:
            starts = range(0, max(len(samples) - self.results.scheme.min_for_leave_one_out + 1, 1), self.group)
            parts = [range(*span) for span in zip(starts, [*starts[1:], len(samples)])]
        return [samples[part.start : part.stop] for part in parts]

    def _suspects(self) -> Iterator[range]:
        first = samples = range(self.results.samples)
        while len(parts := self._parts(first)) > 1:
            first = parts[0]
        yield first
        while len(parts := self._parts(samples)) > 1:
            samples = next(filter(self._fails, parts[:-1]), parts[-1])
        if samples != first:
            yield samples

    @compiling()
    def _means(self, count: int, objectives: Sequence[Objective]) -> list[Expr]:
        means, gradients = self.results.average(self.values, objectives, count, self.fixed)
        return [*means, *self.results.in_order(gradients, objectives)]

    @compiling()
    def _program(self, count: int) -> Program:
        from scg.backends.native import Native  # slow to import

        failed, *others = self._means(count, self.objectives)
        return Native([self.results.status(failed, failed, gradients=others)])

    def _fails(self, samples: range) -> bool:
        return bool(self.program(len(samples))({**self.arguments, **part_arguments(samples.start)})[0][1])

    def _diagnose(self, samples: range) -> NumericalError | None:
        means = self._means(len(samples), self.objectives)
        arguments, inputs = (
            {**self.arguments, **part_arguments(samples.start)},
            [x.name for x in self.leaves if type(x) is Input],
        )
        # The costs go first and alone, as their gradients would hold far more memory.
        for count in dict.fromkeys((len(self.values), len(means))):
            with compiling():
                diagnosis = Diagnosis(means[:count], self.checks.culprits, inputs)
            if error := diagnosis.explain(arguments, dict(enumerate(self.subjects[: count - 1], 1))):
                return error
        return None
