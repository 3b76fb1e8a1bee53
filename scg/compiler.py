"""Joins the analyses and passes into the programs that a surrogate's calls run."""

import functools
import gc
import itertools
import operator
import threading
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from scg.analysis.structure import Structure
from scg.backends.diagnosis import Diagnosis
from scg.declarations import Cost, Node, Param, Stochastic
from scg.errors import BiasError, GraphError, NumericalError
from scg.ir.elementwise import cast
from scg.ir.expr import Expr, argument, constant, rewrite
from scg.ir.flow import differentiable
from scg.ir.loops import AT_STEP, Loop
from scg.ir.noise import NOISE
from scg.ir.samples import ROW
from scg.ir.shapes import concatenate, reshape
from scg.passes.checks import Checks
from scg.passes.differentiate import is_zero
from scg.passes.edges import Edge, find_edges, is_slope, unseen_edge
from scg.passes.loss import Loss, critic_params, drawn, total
from scg.passes.plan import Plan
from scg.passes.tiles import Objective, Tiling, tile_size
from scg.sampling import SCHEMES, Sampling, Sobol

Arguments = Mapping[Hashable, Any]
Program = Callable[[Arguments], list[np.ndarray]]

_NO_GRADIENT = (
    "The gradient in {!r} is zero: it reaches the costs only through steps, such as comparisons or rounding, "
    "and no continuous draw smooths them."
)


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
    """Each program is built when it is first needed.

    A program's first result is its status: the mean cost; a number that is not zero if a requirement failed
    or a result is not finite; and how many probabilities were exactly 0, per sample.
    """

    def __init__(
        self,
        structure: Structure,
        costs: Sequence[Cost],
        wrt: Sequence[Param],
        samples: int,
        sampling: str,
        backend: Callable[[Sequence[Expr]], Program],
        order: int,
    ) -> None:
        self.structure, self.costs, self.wrt, self.order = structure, costs, wrt, order
        self.samples, self.scheme, self.backend = samples, SCHEMES[sampling], backend
        self.dtype = structure.owner.dtype
        self._sample_programs: dict[Hashable, Program] = {}

    @cached_property
    @_compiling()
    def plan(self) -> Plan:
        return Plan(self.structure, self.costs, self._checks, self.samples, self.order)

    @cached_property
    @_compiling()
    def loss(self) -> Loss:
        if refusal := self.plan.smoothness.refusal(self.wrt):
            raise refusal
        return Loss(self.plan, self.wrt, self.samples >= self.scheme.least_with_others)

    @cached_property
    @_compiling()
    def value_program(self) -> Program:
        """Gives the status."""
        (cost, failed), _ = self._average([self._total_cost, self._failed(gradient=False)])
        return self.backend([self._status(cost, failed)])

    @cached_property
    @_compiling()
    def gradient_program(self) -> Program:
        """Gives the status, the gradients, and the new moving averages if there are any."""
        return self.backend(self._gradient_results(self._objectives))

    @cached_property
    @_compiling()
    def loss_program(self) -> Program:
        """Gives the same, and L last."""
        return self.backend(self._gradient_results(self._objectives, with_loss=True))

    @cached_property
    @_compiling()
    def curvature_program(self) -> Program:
        """Gives the same, with the Hessian times the arguments ("along", name) in place of the gradients."""
        return self.backend(self._gradient_results(self._curvatures))

    @_compiling()
    def sample_program(self, nodes: tuple[Node, ...], given: tuple[tuple[Stochastic, bool], ...]) -> Program:
        """Gives the status and the nodes' values. `given` says for some nodes whether each sample has its own."""
        if (nodes, given) not in self._sample_programs:
            values, checks, fixed = self._sampled(nodes, given)
            *rows, failed = self._tiling(self.samples, 0).collect(self._drawn([*values, checks.failed], fixed))
            status = self._status(constant(0, self.dtype), failed.any())
            self._sample_programs[nodes, given] = self.backend([status, *rows])
        return self._sample_programs[nodes, given]

    # --- after a call that went wrong

    def explain(self, arguments: Arguments, derivative: int) -> NumericalError:
        """For a call that gave the value, the gradient or the Hessian's product: derivative 0, 1 or 2."""
        costs = [self.structure.lifted[cost].sum() for cost in self.costs]
        subjects = [f"The {cost}" for cost in self.costs] + [
            "The sum of the costs, over all enumerated outcomes," if self.plan.marginals else "The sum of the costs"
        ]
        objectives = () if not derivative else self._objectives if derivative == 1 else self._curvatures
        subjects += [
            f"The {('gradient', 'second derivative')[derivative - 1]} in {p.name!r}" for p in self.wrt if derivative
        ]
        values = [self._failed(derivative > 0), *costs, self._total_cost]
        return self._diagnose(arguments, self._checks, values, subjects, objectives)

    def explain_sample(
        self, arguments: Arguments, nodes: tuple[Node, ...], given: tuple[tuple[Stochastic, bool], ...]
    ) -> NumericalError:
        _, checks, fixed = self._sampled(nodes, given)
        return self._diagnose(arguments, checks, [checks.failed], fixed=fixed)

    def check_edges(self, arguments: Arguments, hits: float) -> None:
        """Raises if one of the probabilities that were exactly 0 has a slope."""

        def sloped(program: Program) -> Param | None:
            return next((p for p, g in zip(itertools.cycle(self.wrt), program(arguments)) if is_slope(g, hits)), None)

        param = sloped(self._edge_program)
        if param is not None:
            culprit = next((e for e in self._edges if sloped(self._slopes([e]))), self._edges[0]).culprit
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
        samples = self._tile_size(objectives)
        while True:
            samples = min(samples, self.samples)
            means, gradients = self._average(values, objectives, samples, fixed)
            results = [*means, *self._in_order(gradients, objectives)]
            error = Diagnosis(results, checks.culprits).explain(arguments, dict(enumerate(subjects, 1)))
            if error or samples == self.samples:
                return error or NumericalError(
                    "A cost or a gradient was not finite, but a rerun did not show why. Either a value lies at "
                    "the very edge of overflow, or a black box is not a function of its arguments and `rng`."
                )
            samples *= 16

    # --- the parts

    @cached_property
    def _sampling(self) -> Sampling:
        if self.scheme is not Sobol:
            return self.scheme()
        nodes = (node for node, choice in self.plan.choices.items() if not choice.estimator.flows)
        compares = any(map(self.plan.may_use_other_samples, nodes))
        return Sobol([e for e in self.structure.flow.order if e.op is NOISE], self.samples, 2 if compares else 1)

    def _tile_size(self, objectives: Sequence[Objective]) -> int:
        return tile_size(self.structure, self.loss.work if objectives else self.plan.work)

    def _tiling(self, samples: int, size: int) -> Tiling:
        return Tiling(self.structure, samples, size or tile_size(self.structure, 0), self._sampling)

    def _parts(self, costs: Sequence[Expr]) -> list[Expr]:
        """Their total, with what is the same in all samples apart."""
        if not self.costs:
            raise GraphError("There is no cost. Declare one with `g.cost(name, expr)`, and keep it in `costs=`.")
        is_random = self.plan.ancestry if self.plan.is_rewritten else self.structure.random.__contains__
        groups = ([c for c in costs if bool(is_random(c)) == random] for random in (True, False))
        return [total(group, self.dtype) for group in groups if group]

    @cached_property
    def _total_cost(self) -> Expr:
        return total(self._parts(self.plan.values), self.dtype)

    def _failed(self, gradient: bool) -> Expr:
        return functools.reduce(operator.or_, self.loss.failures if gradient else (), self._checks.failed)

    @cached_property
    def _checks(self) -> Checks:
        return Checks(self.structure, [self.structure.lifted[cost] for cost in self.costs])

    @cached_property
    def _objectives(self) -> list[Objective]:
        """L in the model's parameters, and the critics' squared error in their own."""
        parts, errors = self._parts(self.plan.objective), self.loss.baselines.critic_errors
        critics = critic_params(self.structure) if errors else set()
        return [
            Objective([*parts, total(self.loss.terms, self.dtype)], [p.expr for p in self.wrt if p not in critics]),
            Objective([total(errors, self.dtype)], [p.expr for p in self.wrt if p in critics]),
        ]

    @cached_property
    def _curvatures(self) -> list[Objective]:
        """The expected cost does not depend on a critic."""
        model, critics = self._objectives
        return [self._along(model), Objective([], critics.wrt)]

    def _along(self, objective: Objective) -> Objective:
        along = [argument(e.owner, ("along", e.attr[0]), e.shape, e.dtype) for e in objective.wrt]
        return objective._replace(along=along)

    @cached_property
    def _has_a_path(self) -> set[Expr]:
        """What the costs could have a derivative in. If that is zero, it has cancelled."""
        densities = [node.log_density for node in self.plan.held if node.expr in self._checks.needed]
        return self.structure.flow.upstream([*self.plan.costs, *densities], differentiable)

    @cached_property
    def _edges(self) -> list[Edge]:
        loss, blind, unseen = self.loss, [], list(self.loss.unseen)
        for node, (chances, costs, _) in self.plan.marginals.sums if self.plan.marginals else ():
            unseen.append((node, chances, costs))
        for node in self.plan.held:
            estimator = loss.estimator(node) if node in loss.credits else self.plan.choices[node].estimator
            if node.expr in self._checks.needed and not estimator.sees_impossible_outcomes(node.distribution):
                blind.append(node)
        edges = [unseen_edge(*x) for x in unseen if x[0].distribution.edges() and x[0].log_density in loss.varying]
        return edges + find_edges(self.structure, blind, self._checks.needed, loss.varying)

    @cached_property
    def _edge_program(self) -> Program:
        return self._slopes(self._edges)

    @_compiling()
    def _slopes(self, edges: Sequence[Edge]) -> Program:
        return self.backend(self._average([], self._edge_masses(edges))[1])

    def _edge_masses(self, edges: Sequence[Edge]) -> list[Objective]:
        """Second derivatives also miss a probability that is 0 with no slope, but curves."""
        mass = Objective([total([edge.mass for edge in edges], self.dtype)], [p.expr for p in self.wrt])
        return [mass] if self.order == 1 else [mass, self._along(mass)]

    def _gradient_results(self, objectives: Sequence[Objective], with_loss: bool = False) -> list[Expr]:
        baselines = self.loss.baselines
        hits = total([cast(edge.hits, self.dtype) for edge in self._edges], self.dtype)
        extras = [baselines.observed] if baselines.size else []
        extras += [total(objectives[0].parts, self.dtype)] if with_loss else []
        values = [self._total_cost, self._failed(gradient=True), hits, *extras]
        # The slopes at the edges are usually found by a second run, when needed. Black boxes must run once.
        edges = self._edge_masses(self._edges) if self._edges and self.structure.owner.black_boxes else []
        (cost, failed, hits, *extras), gradients = self._average(values, [*objectives, *edges])
        if edges:
            hits = hits * (sum(is_slope(g, hits) for g in gradients[len(self.wrt) :]) > 0)
        gradients = self._in_order(gradients, objectives)
        if baselines.size:
            extras[0] = baselines.updated(extras[0])
        for param, gradient in zip(self.wrt, gradients):
            if is_zero(gradient) and param.expr in self._checks.needed and param.expr not in self._has_a_path:
                warnings.warn_explicit(_NO_GRADIENT.format(param.name), UserWarning, *param.site)
        return [self._status(cost, failed, hits, gradients), *gradients, *extras]

    def _status(self, cost: Expr, failed: Expr, hits: Any = 0.0, gradients: Sequence[Expr] = ()) -> Expr:
        # Zero times a number is zero, and NaN otherwise.
        trouble = total([cast(failed, self.dtype), *(x * 0.0 for x in (cost, *gradients))], self.dtype)
        entries = (cost, trouble, hits if isinstance(hits, Expr) else constant(hits, self.dtype))
        return concatenate([reshape(entry, (1,)) for entry in entries], 0)

    def _in_order(self, gradients: Sequence[Expr], objectives: Sequence[Objective]) -> list[Expr]:
        by_param = dict(zip((e for objective in objectives for e in objective.wrt), gradients))
        return [by_param[param.expr] for param in self.wrt] if objectives else []

    def _drawn(
        self, roots: Sequence[Expr], fixed: dict[Expr, Expr] | None, flowing: Collection[str] = ()
    ) -> list[Expr]:
        return rewrite(roots, functools.partial(drawn, flowing=flowing), fixed)

    def _average(
        self,
        values: Sequence[Expr],
        objectives: Sequence[Objective] = (),
        samples: int | None = None,
        fixed: dict[Expr, Expr] | None = None,
    ) -> tuple[list[Expr], list[Expr]]:
        flowing = {node.name for node, choice in self.plan.choices.items() if choice.estimator.flows}
        roots = [
            *(cast(e, self.dtype) for e in values),
            *(part for objective in objectives for part in objective.parts),
        ]
        new = iter(self._drawn(roots, self.loss.baselines.stand_ins if objectives else fixed, flowing))
        values = [next(new) for _ in values]
        drawn_objectives = [x._replace(parts=[next(new) for _ in x.parts]) for x in objectives]
        return self._tiling(samples or self.samples, self._tile_size(objectives)).average(values, drawn_objectives)

    def _sampled(
        self, nodes: Sequence[Node], given: Sequence[tuple[Stochastic, bool]]
    ) -> tuple[list[Expr], Checks, dict[Expr, Expr]]:
        fixed = {}
        for node, per_sample in given:
            shape = (self.samples,) * per_sample + self.structure.lifted[node].shape
            value = argument(self.structure.owner, ("given", node.name), shape, node.expr.dtype)
            value = ROW.make(value) if per_sample else value
            for frame in node.scope:
                value = AT_STEP.make(value, Loop.of(frame.loop).step)
            fixed[node.expr] = value
        values = [self.structure.lifted[node] for node in nodes]
        return values, Checks(self.structure, values, fixed), fixed
