"""The programs that a surrogate's calls run, and those that explain a call that went wrong."""

import gc
import itertools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from scg.backends.diagnosis import Diagnosis
from scg.declarations import Node, Param, Stochastic
from scg.errors import BiasError, NumericalError
from scg.ir.expr import Expr, constant
from scg.passes.checks import Checks
from scg.passes.edges import Edge, is_slope
from scg.passes.loss import Loss
from scg.passes.plan import Plan
from scg.passes.results import Results
from scg.passes.tiles import Objective

Arguments = Mapping[Hashable, Any]
Program = Callable[[Arguments], list[np.ndarray]]

_LOCK = threading.RLock()


@contextmanager
def _compiling() -> Iterator[None]:
    """One thread at a time, as autograd's traces are shared by all.

    The collector rests meanwhile. A large graph makes millions of small objects, none of them garbage, and
    scanning them again and again would take a third of the time.
    """
    with _LOCK:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()


class Compiler:
    """Each program is built when it is first needed. Its first result is the status."""

    def __init__(self, results: Results, backend: Callable[[Sequence[Expr]], Program]) -> None:
        self.results, self.backend = results, backend
        self._sample_programs: dict[Hashable, Program] = {}

    @cached_property
    @_compiling()
    def plan(self) -> Plan:
        return self.results.plan

    @cached_property
    @_compiling()
    def loss(self) -> Loss:
        return self.results.loss

    @cached_property
    @_compiling()
    def value_program(self) -> Program:
        """Gives the status."""
        (cost, failed), _ = self.results.average([self.results.total_cost, self.results.failed(gradient=False)])
        return self.backend([self.results.status(cost, failed)])

    @cached_property
    @_compiling()
    def gradient_program(self) -> Program:
        """Gives the status, the gradients, and the new moving averages if there are any."""
        return self.backend(self.results.gradient_results(self.results.objectives))

    @cached_property
    @_compiling()
    def loss_program(self) -> Program:
        """Gives the same, and L last."""
        return self.backend(self.results.gradient_results(self.results.objectives, with_loss=True))

    @cached_property
    @_compiling()
    def curvature_program(self) -> Program:
        """Gives the same, with the Hessian times the arguments ("along", name) in place of the gradients."""
        return self.backend(self.results.gradient_results(self.results.curvatures))

    @_compiling()
    def sample_program(self, nodes: tuple[Node, ...], given: tuple[tuple[Stochastic, bool], ...]) -> Program:
        """Gives the status and the nodes' values. `given` says for some nodes whether each sample has its own."""
        if (nodes, given) not in self._sample_programs:
            values, checks, fixed = self.results.sampled(nodes, given)
            *rows, failed = self.results.tiling(self.results.samples, 0).collect(
                self.results.drawn([*values, checks.failed()], fixed)
            )
            status = self.results.status(constant(0, self.results.dtype), failed.any())
            self._sample_programs[nodes, given] = self.backend([status, *rows])
        return self._sample_programs[nodes, given]

    # --- after a call that went wrong

    def explain(self, arguments: Arguments, derivative: int) -> NumericalError:
        """For a call that gave the value, the gradient or the Hessian's product: derivative 0, 1 or 2."""
        costs = [self.results.structure.lifted[cost].sum() for cost in self.results.costs]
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
        return self._diagnose(arguments, self.results.checks, values, subjects, objectives)

    def explain_sample(
        self, arguments: Arguments, nodes: tuple[Node, ...], given: tuple[tuple[Stochastic, bool], ...]
    ) -> NumericalError:
        _, checks, fixed = self.results.sampled(nodes, given)
        return self._diagnose(arguments, checks, [checks.failed()], fixed=fixed)

    def check_edges(self, arguments: Arguments, hits: float) -> None:
        """Raises if one of the probabilities that were exactly 0 has a slope."""

        def sloped(program: Program) -> Param | None:
            return next(
                (p for p, g in zip(itertools.cycle(self.results.wrt), program(arguments)) if is_slope(g, hits)), None
            )

        param = sloped(self._edge_program)
        if param is not None:
            culprit = next((e for e in self.results.edges if sloped(self._slopes([e]))), self.results.edges[0]).culprit
            raise BiasError(
                f"The gradient in {param.name!r} would be biased. In {culprit.owner.describe(culprit)}, an outcome "
                f"has probability exactly 0, yet that probability changes with {param.name!r}: no sample can show "
                "what the outcome costs. Start inside the domain, or make the logits themselves the parameters.",
                culprit.site,
            )

    @_compiling()
    def _diagnose(
        self,
        arguments: Arguments,
        checks: Checks,
        values: Sequence[Expr],
        subjects: Sequence[str] = (),
        objectives: Sequence[Objective] = (),
        fixed: dict[Expr, Expr] | None = None,
    ) -> NumericalError:
        # A sample does not depend on how many others there are, and most faults show in the first few.
        samples = self.results.tile_size(objectives)
        while True:
            samples = min(samples, self.results.samples)
            means, gradients = self.results.average(values, objectives, samples, fixed)
            results = [*means, *self.results.in_order(gradients, objectives)]
            error = Diagnosis(results, checks.culprits).explain(arguments, dict(enumerate(subjects, 1)))
            if error or samples == self.results.samples:
                return error or NumericalError(
                    "A cost or a gradient was not finite, but a rerun did not show why. Either a value lies at "
                    "the very edge of overflow, or a black box is not a function of its arguments and `rng`."
                )
            samples *= 16

    @cached_property
    def _edge_program(self) -> Program:
        return self._slopes(self.results.edges)

    @_compiling()
    def _slopes(self, edges: Sequence[Edge]) -> Program:
        return self.backend(self.results.average([], self.results.edge_masses(edges))[1])
