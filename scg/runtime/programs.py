"""The programs that a surrogate's calls run, and those that explain a call that went wrong."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from scg.backends.base import Arguments, Backend, Program, compiling
from scg.compiler.estimation.loss import Loss
from scg.compiler.estimation.plan import Plan
from scg.compiler.estimation.running_state import AVERAGES
from scg.compiler.estimation.zero_probabilities import ZeroProbability, exceeds_rounding
from scg.compiler.outputs import Given, Results
from scg.compiler.transforms.replications import repeated
from scg.errors import BiasError, NumericalError
from scg.graph.declarations import Input, Node, Param
from scg.ir.expr import Expr
from scg.runtime.distributed.program import DistributedProgram
from scg.runtime.failures.rerun import Rerun

Built = TypeVar("Built")


class _Compiled(Generic[Built]):
    """A cached property. That of `functools` has a lock of its own in Python 3.11, which deadlocks with ours."""

    def __init__(self, build: Callable[["Programs"], Built]) -> None:
        self.build = build

    def __get__(self, programs: "Programs", owner: type) -> Built:
        built = vars(programs)[self.build.__name__] = programs.once(self, partial(self.build, programs))
        return built


class Programs:
    """Each program is built when it is first needed. Its first result is the status."""

    def __init__(self, results: Results, backend: Backend, executor: Executor | None = None) -> None:
        self.results, self.backend, self.executor = results, backend, executor
        self.averages: np.ndarray | None = None  # the moving averages, once a call has observed something
        self._built: dict[Hashable, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(Programs(self.results.unplanned(), self.backend)) | {"averages": self.averages}

    def once(self, key: Hashable, build: Callable[[], Built]) -> Built:
        if key not in self._built:
            with compiling():
                if key not in self._built:
                    self._built[key] = build()
        return self._built[key]

    @_Compiled
    def plan(self) -> Plan:
        return self.results.plan

    @_Compiled
    def loss(self) -> Loss:
        return self.results.loss

    @_Compiled
    def value_program(self) -> Program:
        return self._program(self.results.value_results, 0)

    @_Compiled
    def gradient_program(self) -> Program:
        return self._program(self.results.gradient_results, 1)

    @_Compiled
    def loss_program(self) -> Program:
        return self._program(partial(self.results.gradient_results, with_loss=True), 1)

    @_Compiled
    def curvature_program(self) -> Program:
        return self._program(partial(self.results.gradient_results, derivative=2), 2)

    @_Compiled
    def sums_program(self) -> Program:
        """See `repeated`. A gradient that is not finite shows in its sums."""
        status, *gradients = self.results.gradient_results(None, finite=False)
        return self.backend(repeated(status, gradients[: len(self.results.wrt)]))

    def sample_program(self, nodes: tuple[Node, ...], given: Given) -> Program:
        return self.once(
            (nodes, given), lambda: self._program(partial(self.results.sample_results, nodes, given), None)
        )

    def _program(self, build: Callable[[int | None], list[Expr]], derivative: int | None) -> Program:
        if self.executor is None:
            return self.backend(build(None))
        defaults: Arguments = {x.name: x.value for x in self.results.graph.nodes.values() if isinstance(x, Input)}
        return DistributedProgram(
            self.executor, self.backend, self.results.tiling(derivative), build, defaults, derivative is None
        )

    def current_averages(self) -> Arguments:
        """As an argument, if the programs take one."""
        size = self.loss.baselines.size
        return (
            {AVERAGES: np.zeros(size, self.results.dtype) if self.averages is None else self.averages} if size else {}
        )

    def examine(self, arguments: Arguments, status: np.ndarray, derivative: int) -> None:
        """Raises if the status shows that the results cannot be trusted."""
        _, trouble, edge_hits, *_ = status.tolist()
        if trouble:
            raise self.explain(arguments, derivative)
        if edge_hits:
            self.check_edges(arguments, edge_hits)

    # --- after a call that went wrong

    def explain(self, arguments: Arguments, derivative: int) -> NumericalError:
        """For a call that gave the value, the gradient or the Hessian's product: derivative 0, 1 or 2."""
        costs = [self.results.graph.lifted[cost].sum() for cost in self.results.costs]
        subjects = [f"The {cost}" for cost in self.results.costs] + [
            "The sum of the costs, over all enumerated outcomes," if self.plan.marginals else "The sum of the costs"
        ]
        objectives = () if not derivative else self.results.objectives if derivative == 1 else self.results.curvatures
        subjects += [
            f"The {('gradient', 'second derivative')[derivative - 1]} in {p.name!r}"
            for p in self.results.wrt
            if derivative
        ]
        values = [self.results.checks.failed() | self.results.failed(derivative > 0), *costs, self.results.total_cost]
        return Rerun(self.results, arguments, self.results.checks, values, subjects, objectives).error()

    def explain_sample(self, arguments: Arguments, nodes: tuple[Node, ...], given: Given) -> NumericalError:
        _, checks, fixed = self.results.sampled(nodes, given)
        return Rerun(self.results, arguments, checks, [checks.failed()], fixed=fixed).error()

    def check_edges(self, arguments: Arguments, hits: float) -> None:
        """Raises if one of the probabilities that were exactly 0 has a slope."""

        def sloped(program: Program) -> Param | None:
            return next(
                (p for p, g in zip(itertools.cycle(self.results.wrt), program(arguments)) if exceeds_rounding(g, hits)),
                None,
            )

        param = sloped(self._edge_program)
        if param is not None:
            culprit = next((e for e in self.results.edges if sloped(self._slopes([e]))), self.results.edges[0]).culprit
            raise BiasError(
                f"The gradient in {param.name!r} would be biased. In {culprit.context.describe(culprit)}, an outcome "
                f"has probability exactly 0, yet that probability changes with {param.name!r}: no sample can show "
                "what the outcome costs. Start inside the domain, or make the logits themselves the parameters.",
                culprit.site,
            )

    @_Compiled
    def _edge_program(self) -> Program:
        return self._slopes(self.results.edges)

    @compiling()
    def _slopes(self, edges: Sequence[ZeroProbability]) -> Program:
        return self.backend(self.results.average([], self.results.edge_masses(edges))[1])
