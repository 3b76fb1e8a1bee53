"""The compiled programs that a surrogate's calls run, each built when it is first needed."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from scg.backends.base import Arguments, Backend, Program, compiling
from scg.compiler.calls import Calls, GivenNodes
from scg.compiler.estimation.loss import Loss
from scg.compiler.estimation.plan import Plan
from scg.compiler.estimation.running_state import AVERAGES
from scg.compiler.estimation.zero_probabilities import ZeroProbability, exceeds_rounding
from scg.compiler.request import Request
from scg.compiler.status import ERROR, ZERO_PROBABILITIES
from scg.compiler.transforms.replications import replicated
from scg.errors import BiasError, NumericalError
from scg.graph.declarations import Input, Node, Param
from scg.ir.expr import Expr
from scg.runtime.distributed.program import DistributedProgram
from scg.runtime.failures.rerun import explain_call, explain_sample

Built = TypeVar("Built")


class _Compiled(Generic[Built]):
    """A cached property. That of `functools` has a lock of its own in Python 3.11, which deadlocks with ours."""

    def __init__(self, build: Callable[["Programs"], Built]) -> None:
        self.build = build

    def __get__(self, programs: "Programs", owner: type) -> Built:
        built = vars(programs)[self.build.__name__] = programs.once(self, partial(self.build, programs))
        return built


class Programs:
    """One request's programs on one back end, and the state that its calls share. See `Calls` for their results."""

    def __init__(self, calls: Calls, backend: Backend, executor: Executor | None = None) -> None:
        self.calls, self.request, self.backend, self.executor = calls, calls.request, backend, executor
        self.averages: np.ndarray | None = None  # the running state, once a call has observed something
        self._built: dict[Hashable, Any] = {}

    def __reduce__(self) -> Any:
        """A copy compiles anew, and has no executor."""
        return _restored, (type(self), self.request, self.backend, self.averages)

    def once(self, key: Hashable, build: Callable[[], Built]) -> Built:
        """Return what `build` gave when this key was first asked for. One thread builds at a time."""
        if key not in self._built:
            with compiling():
                if key not in self._built:
                    self._built[key] = build()
        return self._built[key]

    @_Compiled
    def plan(self) -> Plan:
        return self.calls.stages.plan.value

    @_Compiled
    def loss(self) -> Loss:
        return self.calls.stages.loss.value

    @_Compiled
    def value_program(self) -> Program:
        return self._program(self.calls.value, 0)

    @_Compiled
    def gradient_program(self) -> Program:
        return self._program(self.calls.gradient, 1)

    @_Compiled
    def loss_program(self) -> Program:
        return self._program(partial(self.calls.gradient, with_loss=True), 1)

    @_Compiled
    def curvature_program(self) -> Program:
        return self._program(partial(self.calls.gradient, derivative=2), 2)

    @_Compiled
    def sums_program(self) -> Program:
        """See `replicated`. The derivative is of the request's order. One that is not finite shows in its sums."""
        status, *gradients = self.calls.gradient(derivative=self.request.order, finite=False)
        return self.backend(replicated(status, gradients[: len(self.request.wrt)]))

    def sample_program(self, nodes: tuple[Node, ...], given: GivenNodes) -> Program:
        return self.once((nodes, given), lambda: self._program(partial(self.calls.sample, nodes, given), None))

    def _program(self, build: Callable[[int | None], list[Expr]], derivative: int | None) -> Program:
        if self.executor is None:
            return self.backend(build(None))
        defaults: Arguments = {x.name: x.value for x in self.request.graph.nodes.values() if isinstance(x, Input)}
        return DistributedProgram(
            self.executor, self.backend, self.calls.tiling(derivative), build, defaults, derivative is None
        )

    def current_averages(self) -> Arguments:
        """Return the running state as an argument, if the programs take one."""
        size = self.loss.state.size
        if not size:
            return {}
        return {AVERAGES: np.zeros(size, self.request.dtype) if self.averages is None else self.averages}

    # --- after a call that went wrong

    def examine(self, arguments: Arguments, status: np.ndarray, derivative: int) -> None:
        """Raise if the status shows that the results cannot be trusted."""
        if status[ERROR]:
            raise self.explain(arguments, derivative)
        if status[ZERO_PROBABILITIES]:
            self.check_zero_probabilities(arguments, float(status[ZERO_PROBABILITIES]))

    def explain(self, arguments: Arguments, derivative: int) -> NumericalError:
        """Return the error of a failed call for the value (0), the gradient (1) or a Hessian-vector product (2)."""
        return explain_call(self.calls, arguments, derivative)

    def explain_sample(self, arguments: Arguments, nodes: tuple[Node, ...], given: GivenNodes) -> NumericalError:
        return explain_sample(self.calls, arguments, nodes, given)

    def check_zero_probabilities(self, arguments: Arguments, count: float) -> None:
        """Raise if one of the probabilities that were exactly 0 has a derivative."""

        def moved_by(program: Program) -> Param | None:
            slopes = zip(itertools.cycle(self.request.wrt), program(arguments))
            return next((param for param, slope in slopes if exceeds_rounding(slope, count)), None)

        param, zeros = moved_by(self._slopes_program), self.loss.zero_probabilities
        if param is not None:
            *_, culprit, reason = next((x for x in zeros if moved_by(self._slopes([x]))), zeros[0])
            raise BiasError(
                f"The gradient in {param.name!r} would be biased. In {culprit.context.describe(culprit)}, "
                f"{reason.replace('{param}', repr(param.name))}.",
                culprit.site,
            )

    @_Compiled
    def _slopes_program(self) -> Program:
        return self._slopes(self.loss.zero_probabilities)

    @compiling()
    def _slopes(self, zeros: Sequence[ZeroProbability]) -> Program:
        return self.backend(self.calls.zero_probability_slopes(zeros))


def _restored(cls: type[Programs], request: Request, backend: Backend, averages: np.ndarray | None) -> Programs:
    programs = cls(Calls(request), backend)
    programs.averages = averages
    return programs
