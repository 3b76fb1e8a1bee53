"""Runs a graph whose loops have no length: a call that runs out of room is made again, with more.

A draw depends on its step alone, and the tiles and estimators are those of the first horizon. So a call's result does
not depend on the horizon that it ran with.
"""

import operator
from collections.abc import Callable, Hashable
from concurrent.futures import Executor
from typing import Any

import numpy as np

from scg import limits
from scg.backends.base import Arguments, Backend, Program, compiling
from scg.compiler.outputs import Given, Results
from scg.compiler.transforms.tiles import part_arguments
from scg.errors import GraphError, NumericalError
from scg.graph.declarations import Node
from scg.graph.horizons import with_horizons
from scg.ir.ops.loops import FIRST_HORIZON
from scg.runtime.programs import Programs

_HORIZONS = FIRST_HORIZON << np.arange((limits.OPEN_STEPS // FIRST_HORIZON).bit_length())
_FULL = np.append(_HORIZONS[:-1] * 4 // 5, _HORIZONS[-1])  # from which the next horizon is better
_SURVEYED = 256  # samples at a time, so that a loop that never ends is refused after so many


def has_open_loops(results: Results) -> bool:
    return any(frame.loop.attr.horizon for frame in results.stopping)


def programs_for(results: Results, backend: Backend, executor: Executor | None) -> Programs:
    return (GrowingPrograms if has_open_loops(results) else Programs)(results, backend, executor)


class GrowingPrograms(Programs):
    """Its plan and its loss are those of the first horizon. Its programs are those of the longest so far."""

    def __init__(self, results: Results, backend: Backend, executor: Executor | None = None) -> None:
        super().__init__(results, backend, executor)
        self.longest, self.horizons = Programs(results, backend, executor), dict[Hashable, int]()
        for name in ("value_program", "gradient_program", "loss_program", "curvature_program"):
            setattr(self, name, _Growing(self, operator.attrgetter(name)))

    def __getstate__(self) -> dict[str, Any]:
        return {"results": self.results.unplanned(), "backend": self.backend, "averages": self.averages}

    def __setstate__(self, state: dict[str, Any]) -> None:
        GrowingPrograms.__init__(self, state["results"], state["backend"])
        self.averages = state["averages"]

    @property
    def sums_program(self) -> Program:
        """A repeat that runs out of room counts as one that needs a closer look."""
        return self.longest.sums_program

    def sample_program(self, nodes: tuple[Node, ...], given: Given) -> Program:
        return _Trimmed(self, nodes, given)

    def explain(self, arguments: Arguments, derivative: int) -> NumericalError:
        return self.longest.explain(arguments, derivative)

    def explain_sample(self, arguments: Arguments, nodes: tuple[Node, ...], given: Given) -> NumericalError:
        return self.longest.explain_sample(arguments, *_counterparts(self.longest.results, nodes, given))

    def check_edges(self, arguments: Arguments, hits: float) -> None:
        self.longest.check_edges(arguments, hits)

    def grow(self, short: Programs, arguments: Arguments, shares: np.ndarray, given: Given) -> None:
        """After a call of one of `short`'s programs, in which these shares of the samples took all steps of a loop."""
        needed = self._needed(arguments, given, shares > 0)
        with compiling():
            if self.longest is not short:  # another thread has been here
                return
            for frame, horizon in zip(short.results.stopping, needed):
                if horizon:
                    loop_id = frame.loop.attr
                    horizon = max(horizon, 2 * loop_id.length, self.horizons.get(loop_id.horizon, 0))
                    if horizon > limits.OPEN_STEPS:
                        raise GraphError(
                            f"A sample has not stopped after {limits.OPEN_STEPS:,} steps of this loop, which is the "
                            "limit. Check that `until` comes to hold, or give the model's horizon as `length=`.",
                            frame.loop.site,
                        )
                    self.horizons[loop_id.horizon] = horizon
            self.longest = Programs(self._with_horizons(self.horizons), self.backend, self.executor)

    def _with_horizons(self, horizons: dict[Hashable, int]) -> Results:
        return self.results.on(with_horizons(self.results.graph, horizons))

    def _needed(self, arguments: Arguments, given: Given, reached: np.ndarray) -> list[int]:
        """For each loop that was too short, the horizon that this call needs, from a run of the loops alone."""
        samples = self.results.samples
        count = min(samples, _SURVEYED)

        def survey() -> Program:
            keys = (frame.loop.attr.horizon for frame in self.results.stopping)
            results = self._with_horizons(dict.fromkeys(filter(None, keys), limits.OPEN_STEPS))
            return self.backend(
                results.step_counts(_FULL, _counterparts(results, (), given)[1], count, reached.tolist())
            )

        program = self.once(("survey", given, reached.tobytes()), survey)
        full = np.zeros((np.count_nonzero(reached), len(_FULL)), bool)
        for first in range(0, samples, count):
            full |= np.array(program({**arguments, **part_arguments(first)})) > 0
            if full[:, -1].any():
                break
        found = iter((FIRST_HORIZON << full.sum(1)).tolist())
        return [next(found) if flag else 0 for flag in reached]


def _counterparts(results: Results, nodes: tuple[Node, ...], given: Given) -> tuple[tuple[Node, ...], Given]:
    by_name: dict[str, Any] = results.graph.nodes
    return tuple(by_name[node.name] for node in nodes), tuple((by_name[node.name], each) for node, each in given)


class _Growing(Program):
    def __init__(self, programs: GrowingPrograms, program_of: Callable[[Programs], Program], given: Given = ()) -> None:
        self.programs, self.program_of, self.given = programs, program_of, given

    def __call__(self, arguments: Arguments) -> list[np.ndarray]:
        while True:
            longest = self.programs.longest
            results = self.program_of(longest)(arguments)
            shares = results[0][3:] * [bool(frame.loop.attr.horizon) for frame in longest.results.stopping]
            if not shares.any():
                return results
            self.programs.grow(longest, arguments, shares, self.given)


class _Trimmed(_Growing):
    """The samples of nodes within such a loop have as many steps as the longest run took."""

    def __init__(self, programs: GrowingPrograms, nodes: tuple[Node, ...], given: Given) -> None:
        super().__init__(programs, lambda c: c.sample_program(*_counterparts(c.results, nodes, given)), given)
        self.nodes = nodes

    def __call__(self, arguments: Arguments) -> list[np.ndarray]:
        status, *rows = super().__call__(arguments)
        taken = zip(self.programs.results.open_scopes(self.nodes), rows[len(self.nodes) :])
        steps = {scope[-1]: slice(int(mask.sum(-1).max(initial=0))) for scope, mask in taken}
        windows = ((slice(None), *(steps.get(frame, slice(None)) for frame in node.scope)) for node in self.nodes)
        return [status, *(np.ascontiguousarray(x[window]) for x, window in zip(rows, windows))]
