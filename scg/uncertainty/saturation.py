"""Monitors the continuous functions that saturate, such as tanh.

With a widely spread argument, such a function acts as a step, whose whole slope lies where few samples land. The
replications then agree, and are wrong. Nothing in the results shows that, so the functions themselves are sampled.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from scg.backends.base import Arguments, Backend, Program
from scg.compiler.analysis.far_field import is_ramp, saturates
from scg.compiler.estimation.loss import Loss
from scg.distributions.discrete import Bernoulli, Classes
from scg.graph.declarations import Stochastic, stack_steps
from scg.ir.expr import Expr, derived_from
from scg.ir.flow import differentiable
from scg.ir.ops import elementwise as ew
from scg.ir.ops import special as sp
from scg.ir.ops.markers import FORMULA, FORMULA_INPUT, NAMED
from scg.ir.ops.reductions import LOGSUMEXP
from scg.uncertainty.moments import min_effective_size
from scg.uncertainty.plain_sampling import block_size, sample_rows, with_fixed_noise
from scg.uncertainty.slope_counters import ArgumentSlopeCounter, SlopeCounter, ValueSlopeCounter
from scg.uncertainty.value_ranges import ranges_at

_LEAST_SAMPLES, _LARGEST_BLOCK = 16, 256


def is_distribution_function(e: Expr) -> bool:
    """Return whether e is a CDF or the like, whose shape parameter sets the scale on which it saturates."""
    return e.op is sp.stdtr or e.op.smoothness.has_shape_parameters


class SaturatingFunctions:
    """The functions in the costs and the densities that may saturate, and whose arguments are random.

    Attributes:
        by_argument: Those that change near an argument of 0, and so are judged by their arguments.
        by_value: Other formulas that may act as a step, which are judged by their values.
        differentiated: Those of both kinds that a pathwise gradient passes through.
        watched: The flattened expression to sample for each of `by_argument`, and then of `by_value`.
    """

    def __init__(self, loss: Loss, backend: Backend) -> None:
        graph, plan = loss.plan.request.graph, loss.plan
        flow, detached, random = graph.flow, {node.expr for node in plan.detached}, graph.random

        def carries_derivative(e: Expr, i: int) -> bool:
            return differentiable(e, i) and e not in detached

        densities = [node.log_density for node in plan.detached if node.expr in plan.facts.checks.needed]
        in_score = flow.upstream((e for e in densities if e in flow.edges), carries_derivative)
        needed = in_score | flow.upstream(plan.request.stacked_costs, carries_derivative)
        used = [e for e in flow.order if e in needed and e in random and e.loops <= graph.scopes.keys()]
        pathwise = flow.downstream(
            (node.expr for node in graph.stochastic if node.expr not in detached), carries_derivative
        )
        moved = pathwise & loss.varying

        found = [(function, e) for e in used if (function := _saturating_part(e, random)) is not None]
        found += [
            (e, e.args[0]) for node in plan.detached for e in _probabilities(node, random) if e.args[0] in in_score
        ]
        self.by_argument = list(dict.fromkeys(function for function, _ in found))
        # A ramp in a cost is only a kink. In a density, its slope is a probability, and that is a step.
        self.differentiated = {f for f, e in found if e in moved and (e in in_score or not is_ramp(f.op))}
        continuous = moved - flow.downstream(detached)  # A detached draw may rightly split the values.
        self.by_value = [e for e in used if e in continuous and _may_be_a_step(e, moved)]
        self.differentiated.update(self.by_value)

        watched = [*(e.args[0] for e in self.by_argument), *self.by_value]
        self.watched = [stack_steps(e, graph.scope_of(e)).ravel() for e in watched]
        self.graph, self.backend, self.block = graph, backend, min(block_size(graph), _LARGEST_BLOCK)

    @cached_property
    def program(self) -> Program:
        """A program that samples a block of rows of each of `watched`."""
        return self.backend(sample_rows(self.graph, self.watched, self.block))


def _saturating_part(e: Expr, random: set[Expr]) -> Expr | None:
    """Return e if it saturates, or a saturating function implicit in it, as softplus is in logaddexp. Else None."""
    with derived_from(e):
        if e.op is ew.logaddexp:
            return ew.softplus(e.args[0] - e.args[1])
        if e.op is LOGSUMEXP:
            return ew.softplus(e.args[0] - e)
        if e.op is ew.power and e.args[1] in random:
            return ew.exp(e.args[1] * ew.log(e.args[0]))
    return e if saturates(e.op) else None


def _probabilities(node: Stochastic, random: set[Expr]) -> list[Expr]:
    """Return the sigmoid or exp of a discrete node's random logits, which its density holds only implicitly."""
    d = node.distribution
    if not (isinstance(d, Bernoulli | Classes) and isinstance(d.logits, Expr) and d.logits in random):
        return []
    with derived_from(node.expr):
        return [(ew.exp if isinstance(d, Classes) else ew.sigmoid).make(d.logits)]


def _may_be_a_step(e: Expr, moved: set[Expr]) -> bool:
    """Return whether e has a form that can act as a step: x / (|x| + tiny), a clipped line, or ramp minus ramp."""
    inner = [_unmarked(arg).op for arg in e.args if arg in moved]
    if e.op in (ew.maximum, ew.minimum):
        return (ew.minimum if e.op is ew.maximum else ew.maximum) in inner
    if e.op is ew.subtract:
        return sum(map(is_ramp, inner)) == 2
    return (e.op is ew.divide and len(inner) == 2) or e.op is ew.arctan2 or is_distribution_function(e)


def _unmarked(e: Expr) -> Expr:
    """Return e without the markers that only name it or delimit a formula."""
    while e.op in (NAMED, FORMULA, FORMULA_INPUT):
        e = e.args[0]
    return e


class SaturationMonitor:
    """Samples the saturating functions at the arguments of one call, as far as each question needs."""

    def __init__(self, functions: SaturatingFunctions, arguments: Arguments) -> None:
        self.functions, self.arguments, self.count = functions, arguments, 0

    @cached_property
    def may_hide_noise(self) -> bool:
        """Whether a function is saturated in most samples, though a draw could change it."""
        return any(x.is_mostly_saturated and x not in self._always_saturated for x in self._by_argument)

    def diagnostic(self, samples: int) -> str | None:
        """Return a warning if too few of so many samples land on the slope of a function that is differentiated."""
        if not self.functions.differentiated:
            return None
        while counter := next(self._lacking(min_effective_size(samples)), None):
            if self.count >= samples:
                e = counter.function.source
                return (
                    f"`{e.op.label(e)}`, in {self.functions.graph.context.describe(e)} at {e.site}, is so steep "
                    f"that few or none of {samples:,} samples land on its slope. The gradient and its error bars miss "
                    'that rare event. Soften it, or give the draws in it `estimator="score"`.'
                )
            for counter, rows in zip(self._counters, self._draw()):
                counter.add(rows)
        return None

    def _lacking(self, least: float) -> Iterator[SlopeCounter]:
        """Yield the counters of differentiated steep functions with fewer than `least` samples on their slopes."""
        watched = (counter for counter in self._counters if counter.function in self.functions.differentiated)
        return (
            counter for counter in watched if counter.has_fewer_than(least) and counter not in self._always_saturated
        )

    def _draw(self) -> list[np.ndarray]:
        """Sample a new block of each watched expression."""
        self.count += self.functions.block
        return self.functions.program(with_fixed_noise(self.arguments, self.count))

    @cached_property
    def _counters(self) -> list[SlopeCounter]:
        """A counter for each watched function, started on a first few samples."""
        functions = self.functions
        blocks = [self._draw() for _ in range(0, _LEAST_SAMPLES, functions.block) if functions.watched]
        firsts = (np.concatenate(rows) for rows in zip(*blocks))
        return [
            *(ArgumentSlopeCounter(e, next(firsts)) for e in functions.by_argument),
            *(ValueSlopeCounter(e, next(firsts)) for e in functions.by_value),
        ]

    @property
    def _by_argument(self) -> list[ArgumentSlopeCounter]:
        return [counter for counter in self._counters if isinstance(counter, ArgumentSlopeCounter)]

    @cached_property
    def _always_saturated(self) -> set[SlopeCounter]:
        """The counters of the functions that no draw can bring out of saturation, such as tanh(x + 50)."""
        ranges = ranges_at(self.functions.watched, self.arguments)
        return {
            counter
            for counter, (low, high) in zip(self._by_argument, ranges)
            if (low > 0 or high < 0) and counter.is_saturated(np.array([low, high])).all()
        }
