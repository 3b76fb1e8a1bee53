"""Chooses the samples that a diagnosis runs again, so that it takes little time and memory.

A sample does not depend on how many others there are. Most faults show in the first few, and native code finds a
later one.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from scg.backends.base import Arguments, Program, compiling
from scg.compiler import outputs
from scg.compiler.analysis.checks import Checks
from scg.compiler.calls import Calls, GivenNodes
from scg.compiler.sample_program import Objective
from scg.compiler.status import ERROR, status
from scg.compiler.transforms.tiles import part_arguments
from scg.errors import GraphError, NumericalError
from scg.graph.declarations import Input, Node
from scg.ir.expr import Expr, topological_order
from scg.ir.ops.host import BLACKBOX
from scg.runtime.failures.blame import holding, index_of
from scg.runtime.failures.diagnosis import Diagnosis, TooSlow

_MOST_ELEMENTS = 2**21  # of an array with the samples that are diagnosed together, unless a pair has more
_FAILED = "failed"
_MOST_PARTS = 256  # that one round of the search tries


def explain_call(calls: Calls, arguments: Arguments, derivative: int) -> NumericalError:
    """Return the error of a failed call for the value (0), the gradient (1) or a Hessian-vector product (2)."""
    request, plan = calls.request, calls.stages.plan.value
    loss, checks = calls.stages.loss.value if derivative else None, plan.facts.checks
    values = {f"The {cost}": request.graph.stacked[cost].sum() for cost in request.costs}
    of_all = ", over all enumerated outcomes," * bool(plan.marginals.sums)
    values[f"The sum of the costs{of_all}"] = outputs.total_cost(plan)
    kind = "gradient" if derivative == 1 else "second derivative"
    return _Rerun(
        calls,
        arguments,
        checks,
        {_FAILED: checks.failed() | outputs.failed(plan, loss), **values},
        outputs.objectives(loss, derivative) if loss else {},
        [f"The {kind} in {param.name!r}" for param in request.wrt if derivative],
    ).error()


def explain_sample(calls: Calls, arguments: Arguments, nodes: Sequence[Node], given: GivenNodes) -> NumericalError:
    """Return the error of a failed call of `sample`."""
    _, checks, fixed = calls.sampled(nodes, given)
    return _Rerun(calls, arguments, checks, {_FAILED: checks.failed()}, {}, fixed=fixed).error()


class _Rerun:
    """Searches a failed call's samples for the cause, and words the error.

    The first of `values` is whether a requirement fails. The others are costs, keyed by their names in an error, and
    `gradient_names` names the gradients of the `objectives` likewise. `fixed` has the draws that `sample` was given.
    """

    def __init__(
        self,
        calls: Calls,
        arguments: Arguments,
        checks: Checks,
        values: Mapping[str, Expr],
        objectives: Mapping[str, Objective],
        gradient_names: Sequence[str] = (),
        fixed: Mapping[Expr, Expr] | None = None,
    ) -> None:
        self.calls, self.request, self.arguments, self.checks = calls, calls.request, arguments, checks
        self.values, self.objectives, self.fixed = values, objectives, fixed or {}
        self.subjects = [*values, *gradient_names]
        self.leaves = [node for node in self.request.graph.nodes.values() if isinstance(node, Input)]
        self.program = functools.cache(self._program)
        operations = topological_order(list(values.values()))
        self.group = max(
            _MOST_ELEMENTS // max(max(e.size for e in operations), 1), self.request.scheme.min_for_leave_one_out
        )
        self.group += self.group % 2  # samples come in pairs
        if any(e.op is BLACKBOX and e.attr.box.vectorized and e.attr.box.takes_rng for e in operations):
            self.group = self.request.samples  # its random numbers depend on the tile

    def error(self) -> NumericalError:
        """Return the first error that a diagnosis finds, or a guess if that would take too much time or memory."""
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
        """Return an error that names the first NaN among the arguments, else the first infinity."""
        for test in (np.isnan, np.isinf):
            for node in (node for node in self.leaves if node.expr in self.checks.needed):
                values = self.arguments[node.name]
                if (bad := test(values)).any():
                    words, entry = holding(node.name, values, index_of(np.argmax(bad), bad.shape))
                    return NumericalError(f"{message} The cause may be that {words}.", node.site, entry)
        return NumericalError(message)

    def _parts(self, samples: range) -> list[range]:
        """Split samples into runs of whole tiles, or a single tile into groups that can be diagnosed together."""
        parts = self.calls.tiling(int(bool(self.objectives)), len(samples)).parts(_MOST_PARTS)
        if len(parts) == 1:
            starts = range(0, max(len(samples) - self.request.scheme.min_for_leave_one_out + 1, 1), self.group)
            parts = [range(*span) for span in zip(starts, [*starts[1:], len(samples)])]
        return [samples[part.start : part.stop] for part in parts]

    def _suspects(self) -> Iterator[range]:
        """Yield the first group of samples, and then the one at which a search for the failure ends."""
        first = samples = range(self.request.samples)
        while len(parts := self._parts(first)) > 1:
            first = parts[0]
        yield first
        while len(parts := self._parts(samples)) > 1:
            samples = next(filter(self._fails, parts[:-1]), parts[-1])
        if samples != first:
            yield samples

    @compiling()
    def _means(self, count: int) -> list[Expr]:
        """Return the values' means over a part of so many samples, and then the gradients."""
        program = self.calls.means(self.values, self.objectives, count)
        # Nothing is hoisted, as a diagnosis must see only the rows of a table that the samples reach.
        program = replace(program, placeholders={**program.placeholders, **self.fixed}, hoists_for=0)
        averages = self.calls.averages(program)
        return [*averages.means.values(), *outputs.gradients_by_param(averages, self.request)]

    @compiling()
    def _program(self, count: int) -> Program:
        """Compile a native test of whether a part of so many samples fails."""
        from scg.backends.native import Native  # slow to import

        failed, *others = self._means(count)
        return Native([status(failed, failed, finite=others)])

    def _fails(self, samples: range) -> bool:
        """Return whether these samples fail, by native code."""
        return bool(self.program(len(samples))({**self.arguments, **part_arguments(samples.start)})[0][ERROR])

    def _diagnose(self, samples: range) -> NumericalError | None:
        """Interpret these samples, and return their error, or None if they are sound."""
        means = self._means(len(samples))
        arguments = {**self.arguments, **part_arguments(samples.start)}
        inputs = [x.name for x in self.leaves if type(x) is Input]
        # The costs go first and alone, as their gradients would hold far more memory.
        for count in dict.fromkeys((len(self.values), len(means))):
            with compiling():
                diagnosis = Diagnosis(means[:count], self.checks.culprits, inputs)
            if error := diagnosis.explain(arguments, dict(enumerate(self.subjects[1:count], 1))):
                return error
        return None
