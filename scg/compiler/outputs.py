"""Joins the analyses and passes into the results of a call, as expressions."""

import functools
import itertools
import operator
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from scg.compiler.analysis.checks import Checks, stopping_scopes, takes_steps
from scg.compiler.analysis.ties import Ties
from scg.compiler.estimation.loss import Loss, critic_params, drawn, total
from scg.compiler.estimation.plan import Plan
from scg.compiler.estimation.zero_probabilities import (
    ZeroProbability,
    exceeds_rounding,
    find_zero_probabilities,
    rounding_logs,
    unseen_outcomes,
)
from scg.compiler.rewrites.broadcasts import broadcast_late
from scg.compiler.rewrites.lookups import hoist_over_gathers
from scg.compiler.rewrites.ties import break_ties
from scg.compiler.transforms.sampling import SCHEMES, Sampling, Sobol
from scg.compiler.transforms.tiles import Objective, Tiling, tile_size
from scg.distributions.base import family
from scg.errors import GraphError, Site
from scg.estimators.enumeration import TABULATED
from scg.graph.declarations import Cost, Node, Param, Scope, Stochastic, at_steps, stack_steps
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import BOOL, Array, Expr, argument, constant, rewrite
from scg.ir.flow import Flow
from scg.ir.ops.elementwise import cast
from scg.ir.ops.noise import NOISE
from scg.ir.ops.samples import ROW
from scg.ir.ops.shapes import concatenate, reshape

Given = tuple[tuple[Stochastic, bool], ...]  # nodes whose values are fixed, and whether each sample has its own


class Results:
    """A call's first result is its status: the mean cost; a number that is not zero if a requirement failed or
    a result is not finite; and how many probabilities were exactly 0, per sample. Then, for each loop in
    `stopping`, the share of the samples that took all its steps.

    Where `part` is given, the results are those of that many samples, as `part_arguments` places them.
    """

    def __init__(
        self,
        graph: FrozenGraph,
        costs: Sequence[Cost],
        wrt: Sequence[Param],
        samples: int,
        sampling: str,
        order: int,
    ) -> None:
        self.graph, self.costs, self.wrt, self.order = graph, costs, wrt, order
        self.samples, self.scheme = samples, SCHEMES[sampling]
        self.dtype = graph.context.dtype
        self.as_written = False  # A diagnosis must see only the rows of a table that the samples reach.
        self.stopping = [scope[-1] for scope in stopping_scopes(graph)]
        self._original: Results | None = None  # whose tiles these have

    def unplanned(self) -> "Results":
        return Results(self.graph, self.costs, self.wrt, self.samples, self.scheme.name, self.order)

    def on(self, copy: FrozenGraph) -> "Results":
        """The same on a copy of the graph with other horizons, in the same tiles."""
        costs, wrt = ([copy.nodes[node.name] for node in nodes] for nodes in (self.costs, self.wrt))
        results = Results(copy, costs, wrt, self.samples, self.scheme.name, self.order)  # type: ignore[arg-type]
        results._original = self
        return results

    @cached_property
    def plan(self) -> Plan:
        return Plan(self.graph, self.costs, self.checks, self.samples, self.order)

    @cached_property
    def loss(self) -> Loss:
        if refusal := self.plan.smoothness.refusal(self.wrt):
            raise refusal
        return Loss(self.plan, self.wrt, self.samples >= self.scheme.min_for_leave_one_out)

    @cached_property
    def _sampling(self) -> Sampling:
        if self.scheme is not Sobol:
            return self.scheme()
        compares = any(map(self.plan.may_use_other_samples, self.plan.held))
        return Sobol([e for e in self.graph.flow.order if e.op is NOISE], self.samples, 2 if compares else 1)

    def tiling(self, derivative: int | None, part: int | None = None) -> Tiling:
        """For a call that gives the value or a derivative, or with None the samples themselves."""
        sized = self._original or self
        size = tile_size(sized.graph, 0 if derivative is None else sized.loss.work if derivative else sized.plan.work)
        return Tiling(self.graph, part or self.samples, size, self._sampling, part is not None)

    def _parts(self, costs: Sequence[Expr]) -> list[Expr]:
        """Their total, with what is the same in all samples apart."""
        if not self.costs:
            raise GraphError("There is no cost. Declare one with `g.cost(name, expr)`, and keep it in `costs=`.")
        flow = Flow(costs) if self.plan.is_rewritten else None
        random = self.graph.random if flow is None else flow.random()
        groups = ([c for c in costs if (c in random) == wanted] for wanted in (True, False))
        return [total(group, self.dtype) for group in groups if group]

    @cached_property
    def total_cost(self) -> Expr:
        return total(self._parts(self.plan.values), self.dtype)

    def failed(self, gradient: bool) -> Expr:
        """A node that is summed out need not be drawn for its checks: a bad argument makes its chances NaN."""
        summed = self.plan.marginals.summed_out if self.plan.marginals else ()
        own = self.checks.failed({node.expr for node in summed if family(node.distribution) in TABULATED})
        return functools.reduce(operator.or_, self.loss.failures if gradient else (), own)

    @cached_property
    def checks(self) -> Checks:
        return Checks(self.graph, [self.graph.lifted[cost] for cost in self.costs])

    @cached_property
    def objectives(self) -> list[Objective]:
        """L in the model's parameters, and the critics' squared error in their own."""
        parts, errors = self._parts(self.plan.objective), self.loss.baselines.critic_errors
        critics = critic_params(self.graph) if errors else set()
        return [
            Objective([*parts, total(self.loss.terms, self.dtype)], [p.expr for p in self.wrt if p not in critics]),
            Objective([total(errors, self.dtype)], [p.expr for p in self.wrt if p in critics]),
        ]

    @cached_property
    def curvatures(self) -> list[Objective]:
        """The expected cost does not depend on a critic."""
        model, critics = self.objectives
        return [self._along(model), Objective([], critics.wrt)]

    def _along(self, objective: Objective) -> Objective:
        along = [argument(e.context, ("along", e.attr[0]), e.shape, e.dtype) for e in objective.wrt]
        return objective._replace(along=along)

    @cached_property
    def edges(self) -> list[ZeroProbability]:
        loss, blind, unseen = self.loss, [], list(self.loss.unseen)
        for node, (probabilities, costs, _) in self.plan.marginals.sums if self.plan.marginals else ():
            unseen.append((node, probabilities, costs))
        for node in self.plan.held:
            estimator = loss.estimator(node) if node in loss.credits else self.plan.choices[node].estimator
            if node.expr in self.checks.needed and not estimator.sees_impossible_outcomes(node.distribution):
                blind.append(node)
        edges = [
            unseen_outcomes(*x)
            for x in unseen
            if x[0].distribution.vanishing_probabilities() and x[0].log_density in loss.varying
        ]
        return edges + find_zero_probabilities(self.graph, blind, self.checks.needed, loss.varying)

    def edge_masses(self, edges: Sequence[ZeroProbability]) -> list[Objective]:
        """Second derivatives also miss a probability that is 0 with no slope, but curves."""
        mass = Objective([total([edge.mass for edge in edges], self.dtype)], [p.expr for p in self.wrt])
        return [mass] if self.order == 1 else [mass, self._along(mass)]

    def value_results(self, part: int | None) -> list[Expr]:
        """The status alone."""
        values = [self.total_cost, self.failed(gradient=False), *self.checks.cut_short]
        (cost, failed, *cut_short), _ = self.average(values, part=part)
        return [self.status(cost, failed, cut_short=cut_short)]

    def sample_results(self, nodes: Sequence[Node], given: Given, part: int | None) -> list[Expr]:
        """The status, the nodes' values, and which steps were taken in each of their `open_scopes`."""
        values, checks, fixed = self.sampled(nodes, given)
        values += [stack_steps(constant(True, BOOL), scope) for scope in self.open_scopes(nodes)]
        roots = self.drawn([*values, checks.failed(), *checks.cut_short], fixed)
        results = self.tiling(None, part).collect(roots[: len(values)], roots[len(values) :])
        failed, *cut_short = results[len(values) :]
        return [self.status(constant(0, self.dtype), failed, cut_short=cut_short), *results[: len(values)]]

    @staticmethod
    def open_scopes(nodes: Sequence[Node]) -> list[Scope]:
        """Those of the loops with no length that the nodes lie in."""
        scopes = (node.scope[: k + 1] for node in nodes for k, x in enumerate(node.scope) if x.loop.attr.horizon)
        return list(dict.fromkeys(scopes))

    def step_counts(self, least: Array, given: Given, part: int, wanted: Sequence[bool]) -> list[Expr]:
        """For the `wanted` loops in `stopping`, the share of a part's samples that take at least so many steps."""
        flags = [takes_steps(scope, least) for scope in itertools.compress(stopping_scopes(self.graph), wanted)]
        roots = self.drawn([cast(flag, self.dtype) for flag in flags], self.sampled((), given)[2])
        return Tiling(self.graph, part, part, (self._original or self)._sampling, True).average(roots)[0]

    def gradient_results(
        self, part: int | None, derivative: int = 1, with_loss: bool = False, finite: bool = True
    ) -> list[Expr]:
        """The status, the gradients, the new moving averages if there are any, and L if it is asked for.

        For the second derivative, the Hessian times the arguments ("along", name) takes the gradients' place.
        Without `finite`, the status does not require the gradients to be so.
        """
        baselines, objectives = self.loss.baselines, self.objectives if derivative == 1 else self.curvatures
        hits = total([cast(edge.hits, self.dtype) for edge in self.edges], self.dtype)
        extras = [baselines.observed] if baselines.size else []
        extras += [total(objectives[0].parts, self.dtype)] if with_loss else []
        cut_short = [
            functools.reduce(operator.or_, (other for own, other in self.loss.overruns if own is flag), flag)
            for flag in self.checks.cut_short
        ]
        values = [self.total_cost, self.failed(gradient=True), hits, *cut_short, *extras]
        # The slopes at the edges are usually found by a second run, when needed. Black boxes must run once.
        edges = self.edge_masses(self.edges) if self.edges and self.graph.context.black_boxes else []
        (cost, failed, hits, *extras), gradients = self.average(values, [*objectives, *edges], part)
        cut_short, extras = extras[: len(cut_short)], extras[len(cut_short) :]
        if edges:
            hits = hits * (sum(exceeds_rounding(g, hits) for g in gradients[len(self.wrt) :]) > 0)
        gradients = self.in_order(gradients, objectives)
        if baselines.size:
            extras[0] = baselines.updated(extras[0])
        return [self.status(cost, failed, hits, gradients if finite else (), cut_short), *gradients, *extras]

    def status(
        self, cost: Expr, failed: Expr, hits: Any = 0.0, gradients: Sequence[Expr] = (), cut_short: Sequence[Expr] = ()
    ) -> Expr:
        # Zero times a number is zero, and NaN otherwise.
        trouble = total([cast(failed, self.dtype), *(x * 0.0 for x in (cost, *gradients))], self.dtype)
        entries = (cost, trouble, hits if isinstance(hits, Expr) else constant(hits, self.dtype))
        return concatenate([reshape(cast(entry, self.dtype), (1,)) for entry in (*entries, *cut_short)], 0)

    def in_order(self, gradients: Sequence[Expr], objectives: Sequence[Objective]) -> list[Expr]:
        by_param = dict(zip((e for objective in objectives for e in objective.wrt), gradients))
        return [by_param[param.expr] for param in self.wrt] if objectives else []

    def drawn(
        self,
        roots: Sequence[Expr],
        fixed: dict[Expr, Expr] | None,
        pathwise: Collection[str] = (),
        objective: slice | None = None,
    ) -> list[Expr]:
        """`objective` says which of the roots will be differentiated."""
        rounding = rounding_logs(self.graph, self.checks.needed) if objective else ()
        new = rewrite(roots, functools.partial(drawn, pathwise=pathwise, rounding=rounding), fixed)
        if objective:
            new = break_ties(new, self._ties(new, new[objective]))
        return new if self.as_written else hoist_over_gathers(broadcast_late(new), self.samples)

    def _ties(self, roots: Sequence[Expr], objective: Sequence[Expr]) -> Ties:
        smoothness, wrt = self.plan.smoothness, [param.expr for param in self.wrt]
        step_of = functools.partial(smoothness.step_of, wrt=self.wrt)
        return Ties(Flow(roots), objective, wrt, smoothness.written, step_of, self.order)

    def tie_sites(self) -> list[Site]:
        """The user's lines at which the derivative's rule for a tie is not the operation's own."""
        parts = rewrite(self.objectives[0].parts, functools.partial(drawn, pathwise=self._pathwise))
        ties = self._ties(parts, parts)
        return sorted({e.site for e in [*(x.site for x in ties.coupled | ties.points.keys()), *ties.by_position]})

    @cached_property
    def _pathwise(self) -> set[str]:
        return {node.name for node, choice in self.plan.choices.items() if choice.estimator.pathwise}

    def average(
        self,
        values: Sequence[Expr],
        objectives: Sequence[Objective] = (),
        part: int | None = None,
        fixed: dict[Expr, Expr] | None = None,
    ) -> tuple[list[Expr], list[Expr]]:
        roots = [
            *(cast(e, self.dtype) for e in values),
            *(e for objective in objectives for e in objective.parts),
        ]
        objective = slice(len(values), None) if objectives else None
        new = iter(self.drawn(roots, self.loss.baselines.stand_ins if objectives else fixed, self._pathwise, objective))
        values = [next(new) for _ in values]
        drawn_objectives = [x._replace(parts=[next(new) for _ in x.parts]) for x in objectives]
        return self.tiling(int(bool(objectives)), part).average(values, drawn_objectives)

    def sampled(self, nodes: Sequence[Node], given: Given) -> tuple[list[Expr], Checks, dict[Expr, Expr]]:
        fixed = {}
        for node, per_sample in given:
            shape = (self.samples,) * per_sample + self.graph.lifted[node].shape
            value = argument(self.graph.context, ("given", node.name), shape, node.expr.dtype)
            value = ROW.make(value) if per_sample else value
            fixed[node.expr] = at_steps(value, node.scope)
        values = [self.graph.lifted[node] for node in nodes]
        return values, Checks(self.graph, values, fixed), fixed
