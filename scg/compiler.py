"""Joins the analyses and passes into the programs that a surrogate's calls run."""

import functools
import gc
import threading
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from scg.analysis.smoothness import Smoothness
from scg.analysis.structure import Structure
from scg.backends.diagnosis import Diagnosis
from scg.declarations import Cost, Node, Param, Stochastic
from scg.errors import BiasError, GraphError, NumericalError
from scg.ir.elementwise import cast
from scg.ir.expr import Expr, argument, constant, rewrite
from scg.ir.flow import differentiable
from scg.ir.loops import AT_STEP, Loop
from scg.ir.samples import ROW
from scg.ir.shapes import concatenate, reshape
from scg.passes.checks import Checks
from scg.passes.differentiate import is_zero
from scg.passes.edges import Edge, find_edges, is_slope
from scg.passes.loss import Loss, critic_params, drawn, total
from scg.passes.tiles import Objective, Tiling, tile_size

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
        backend: Callable[[Sequence[Expr]], Program],
    ) -> None:
        self.structure, self.costs, self.wrt, self.samples, self.backend = (
            structure,
            costs,
            wrt,
            samples,
            backend,
        )
        self.dtype = structure.owner.dtype
        self._sample_programs: dict[Hashable, Program] = {}

    @cached_property
    @_compiling()
    def smoothness(self) -> Smoothness:
        return Smoothness(self.structure, self.costs)

    @cached_property
    @_compiling()
    def loss(self) -> Loss:
        return Loss(self.structure, self.smoothness.choices, self.costs, self.wrt, self.samples)

    @cached_property
    @_compiling()
    def value_program(self) -> Program:
        """Gives the status."""
        (cost, failed), _ = self._average([self._total_cost, self._checks.failed])
        return self.backend([self._status(cost, failed)])

    @cached_property
    @_compiling()
    def gradient_program(self) -> Program:
        """Gives the status, the gradients, and the new moving averages if there are any."""
        return self.backend(self._gradient_results(with_loss=False))

    @cached_property
    @_compiling()
    def loss_program(self) -> Program:
        """Gives the same, and L last."""
        return self.backend(self._gradient_results(with_loss=True))

    @_compiling()
    def sample_program(self, nodes: tuple[Node, ...], given: tuple[tuple[Stochastic, bool], ...]) -> Program:
        """Gives the status and the nodes' values. `given` says for some nodes whether each sample has its own."""
        if (nodes, given) not in self._sample_programs:
            values, checks, fixed = self._sampled(nodes, given)
            *rows, failed = self._tiling(self.samples).collect(self._drawn([*values, checks.failed], fixed))
            status = self._status(constant(0, self.dtype), failed.any())
            self._sample_programs[nodes, given] = self.backend([status, *rows])
        return self._sample_programs[nodes, given]

    # --- after a call that went wrong

    def explain(self, arguments: Arguments, gradient: bool) -> NumericalError:
        costs = [self.structure.lifted[cost].sum() for cost in self.costs]
        subjects = [f"The {cost}" for cost in self.costs] + ["The sum of the costs"]
        if gradient:
            subjects += [f"The gradient in {param.name!r}" for param in self.wrt]
        values = [*costs, self._total_cost]
        return self._diagnose(arguments, self._checks, values, subjects, self._objectives if gradient else ())

    def explain_sample(
        self, arguments: Arguments, nodes: tuple[Node, ...], given: tuple[tuple[Stochastic, bool], ...]
    ) -> NumericalError:
        _, checks, fixed = self._sampled(nodes, given)
        return self._diagnose(arguments, checks, fixed=fixed)

    def check_edges(self, arguments: Arguments, hits: float) -> None:
        """Raises if one of the probabilities that were exactly 0 has a slope."""

        def sloped(program: Program) -> Param | None:
            return next((p for p, g in zip(self.wrt, program(arguments)) if is_slope(g, hits)), None)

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
        values: Sequence[Expr] = (),
        subjects: Sequence[str] = (),
        objectives: Sequence[Objective] = (),
        fixed: dict[Expr, Expr] | None = None,
    ) -> NumericalError:
        # A sample does not depend on how many others there are, and most faults show in the first few.
        samples = self._tile
        while True:
            samples = min(samples, self.samples)
            means, gradients = self._average([checks.failed, *values], objectives, samples, fixed)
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
    def _tile(self) -> int:
        return tile_size(self.structure)

    def _tiling(self, samples: int) -> Tiling:
        return Tiling(self.structure, samples, self._tile)

    @cached_property
    def _cost_parts(self) -> list[Expr]:
        """The total cost, with what is the same in all samples apart."""
        if not self.costs:
            raise GraphError("There is no cost. Declare one with `g.cost(name, expr)`, and keep it in `costs=`.")
        costs = [self.structure.lifted[cost] for cost in self.costs]
        groups = ([c for c in costs if (c in self.structure.random) == random] for random in (True, False))
        return [total(group, self.dtype) for group in groups if group]

    @property
    def _total_cost(self) -> Expr:
        return total(self._cost_parts, self.dtype)

    @cached_property
    def _checks(self) -> Checks:
        return Checks(self.structure, [self.structure.lifted[cost] for cost in self.costs])

    @cached_property
    def _objectives(self) -> list[Objective]:
        """L in the model's parameters, and the critics' squared error in their own."""
        parts = self._cost_parts
        if refusal := self.smoothness.refusal(self.wrt):
            raise refusal
        critics = critic_params(self.structure) if self.loss.critic_errors else set()
        objectives = [
            (
                [*parts, total(self.loss.score_terms, self.dtype)],
                [p.expr for p in self.wrt if p not in critics],
            ),
            ([total(self.loss.critic_errors, self.dtype)], [p.expr for p in self.wrt if p in critics]),
        ]
        return [Objective(parts, wrt) for parts, wrt in objectives]

    @cached_property
    def _has_a_path(self) -> set[Expr]:
        """What the costs could have a derivative in. If that is zero, it has cancelled."""
        densities = [score.node.log_density for score in self.loss.scores]
        return self.structure.flow.upstream(
            [*map(self.structure.lifted.__getitem__, self.costs), *densities], differentiable
        )

    @cached_property
    def _edges(self) -> list[Edge]:
        scored = [score.node for score in self.loss.scores]
        return find_edges(self.structure, scored, self._checks.needed, self.loss.varying)

    @cached_property
    def _edge_program(self) -> Program:
        return self._slopes(self._edges)

    @_compiling()
    def _slopes(self, edges: Sequence[Edge]) -> Program:
        return self.backend(self._average([], [self._edge_mass(edges)])[1])

    def _edge_mass(self, edges: Sequence[Edge]) -> Objective:
        return Objective([total([edge.mass for edge in edges], self.dtype)], [p.expr for p in self.wrt])

    def _gradient_results(self, with_loss: bool) -> list[Expr]:
        objectives, loss = self._objectives, self.loss
        hits = total([cast(edge.hits, self.dtype) for edge in self._edges], self.dtype)
        extras = [] if loss.observed is None else [loss.observed]
        extras += [total(objectives[0].parts, self.dtype)] if with_loss else []
        values = [self._total_cost, self._checks.failed, hits, *extras]
        # The slopes at the edges are usually found by a second run, when needed. Black boxes must run once.
        edges = [self._edge_mass(self._edges)] if self._edges and self.structure.owner.black_boxes else []
        (cost, failed, hits, *extras), gradients = self._average(values, [*objectives, *edges])
        if edges:
            hits = hits * (sum(is_slope(g, hits) for g in gradients[len(self.wrt) :]) > 0)
        gradients = self._in_order(gradients, objectives)
        if loss.observed is not None:
            extras[0] = loss.decay * loss.averages + (1 - loss.decay) * extras[0]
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
        self, roots: Sequence[Expr], fixed: dict[Expr, Expr] | None, pathwise: Collection[str] = ()
    ) -> list[Expr]:
        return rewrite(roots, functools.partial(drawn, pathwise=pathwise), fixed)

    def _average(
        self,
        values: Sequence[Expr],
        objectives: Sequence[Objective] = (),
        samples: int | None = None,
        fixed: dict[Expr, Expr] | None = None,
    ) -> tuple[list[Expr], list[Expr]]:
        choices = self.smoothness.choices if objectives else {}
        pathwise = frozenset(node.name for node, choice in choices.items() if choice.estimator == "pathwise")
        roots = [*(cast(e, self.dtype) for e in values), *(part for parts, _ in objectives for part in parts)]
        new = iter(self._drawn(roots, fixed, pathwise))
        values = [next(new) for _ in values]
        objectives = [Objective([next(new) for _ in parts], wrt) for parts, wrt in objectives]
        return self._tiling(samples or self.samples).average(values, objectives)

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
