"""Lays out a gradient call's results as columns, and tells which of their error bars to believe."""

import itertools
from dataclasses import replace
from functools import cached_property

import numpy as np

from scg.backends.base import Arguments, Program, compiling
from scg.backends.reference import Reference
from scg.compiler import outputs
from scg.compiler.analysis.terms import total
from scg.compiler.estimation.running_state import AVERAGES
from scg.compiler.transforms.sampling import Sampling
from scg.compiler.transforms.tiles import Tiling
from scg.distributions.base import family
from scg.estimators.enumeration import TABULATED
from scg.graph.declarations import stack_steps
from scg.runtime.programs import Programs
from scg.uncertainty.exactness import Exactness
from scg.uncertainty.moments import ENOUGH_EFFECTIVE_SIZE, Moments
from scg.uncertainty.plain_sampling import (
    block_size,
    calls_python_per_sample,
    sample_rows,
    with_fixed_noise,
    work_per_sample,
)
from scg.uncertainty.rare_events import CostTerms
from scg.uncertainty.saturation import SaturatingFunctions, SaturationMonitor

_CALL_OVERHEAD = 1_000  # the fixed cost of a replication, in elements of work
_BLOCK_WORK, _BLOCK_OF_CALLS = 2**30, 10  # in a block of replications: elements; replications that call Python
_SURVEY = 1024  # samples, in which to meet all outcomes


class ResultColumns:
    """The layout of one replication as a row: the cost, then each parameter's flattened gradient.

    For second derivatives, a Hessian-vector product takes the gradient's place.
    It also caches the analyses of the columns that hold for all arguments.

    Attributes:
        spans: The slice of the row for the cost, and then for each parameter.
        layout: The name, slice and shape of each parameter.
        work: Roughly, how many elements one replication computes.
        block: How many replications to run at a time.
    """

    def __init__(self, programs: Programs) -> None:
        request = programs.plan.request  # whose graph may be a rewritten copy
        self.request, self.calls, self.backend = request, programs.calls, programs.backend
        self.plan, self.loss = programs.plan, programs.loss
        ends = list(itertools.accumulate((param.expr.size for param in request.wrt), initial=1))
        self.spans = [slice(*span) for span in itertools.pairwise([0, *ends])]
        self.layout = [(param.name, span, param.expr.shape) for param, span in zip(request.wrt, self.spans[1:])]
        self.work = _CALL_OVERHEAD + ends[-1] + request.samples * work_per_sample(request.graph)
        most = _BLOCK_OF_CALLS if calls_python_per_sample(request.graph) else _BLOCK_WORK // self.work
        self.block = max(most, 1)

    def by_name(self, row: np.ndarray) -> dict[str, np.ndarray]:
        """Split a row into the gradient of each parameter, and drop the cost."""
        return {name: row[span].reshape(shape) for name, span, shape in self.layout}

    @cached_property
    def terms(self) -> CostTerms:
        return CostTerms(self.request.graph, self.plan.terms, self.request.wrt, self.backend)

    def saturation(self, arguments: Arguments) -> SaturationMonitor:
        """Return a new monitor of the saturating functions, at these arguments."""
        return SaturationMonitor(self._saturating_functions, arguments)

    def exact(self, constant: np.ndarray, replications: int, saturation: SaturationMonitor) -> np.ndarray:
        """Return which of the `constant` columns, which have not varied in so many replications, never will."""
        smooth, arguments = self._smooth, saturation.arguments
        if (constant & smooth & self._may_saturate).any() and saturation.may_hide_noise:
            smooth = smooth & ~self._may_saturate
        if not (constant > smooth).any():
            return constant
        exact = constant & (smooth | self.fixed(arguments))
        samples = replications * self.request.samples
        if (constant > exact).any() and self._least_probability(arguments) * samples > ENOUGH_EFFECTIVE_SIZE:
            return constant  # Every outcome has shown by now.
        return exact

    def fixed(self, arguments: Arguments) -> np.ndarray:
        """Return which columns no draw reaches, or only through a factor of zero."""
        averages = np.ones(self.loss.state.size)
        coefficients = {e.attr.name: np.zeros(e.shape) for e in self.loss.coefficients}
        found = self._exactness.fixed({**coefficients, **arguments, AVERAGES: averages})
        return np.concatenate([x.ravel() for x in found])

    def diagnostics(self, moments: Moments, unreliable: np.ndarray, constant: np.ndarray, every: bool) -> list[str]:
        """Return a warning for the cost and for each parameter that has `unreliable` columns.

        Unless `every` is set, those must be half of its elements, or hold half of its variance.
        """
        sentences = []
        derivative = "gradient" if self.request.order == 1 else "second derivative"
        subjects = ["The cost", *(f"The {derivative} in {name!r}" for name, _, _ in self.layout)]
        for subject, span in zip(subjects, self.spans):
            which, squares = unreliable[span], moments.squares[span]
            count = np.count_nonzero(which)
            if not count or not (every or 2 * count >= which.size or 2 * squares[which].sum() > squares.sum()):
                continue
            where = f", in {count:,} of its {which.size:,} elements," * (which.size > 1)
            if constant[span][which].all():
                why = f"was the same in all {moments.count:,} repeats, though a draw could change it: a rare event"
            else:
                why = f"owes its variance to a few of the {moments.count:,} repeats: heavy tails or a rare event"
            sentences.append(f"{subject}{where} {why} may make its error bar too small.")
        return sentences

    def _least_probability(self, arguments: Arguments) -> float:
        """Return the probability of the rarest joint outcome of the draws, or 0 if a survey does not meet all."""
        if self._outcomes is None:
            return 0.0
        log_probs, *draws = self._outcomes(with_fixed_noise(arguments))
        firsts = np.unique(np.hstack([x.reshape(_SURVEY, -1) for x in draws]), return_index=True, axis=0)[1]
        probabilities = np.exp(log_probs[firsts], dtype=float)
        return probabilities.min() if probabilities.sum() > 1 - 16 * np.finfo(self.request.dtype).eps else 0.0

    @cached_property
    def _outcomes(self) -> Program | None:
        """A program that samples the joint log-probability and the draws.

        It is None unless the results depend on nothing random but independent samples of a few discrete draws.
        """
        request, graph = self.request, self.request.graph
        nodes = [node for node in graph.stochastic if node.expr in self.plan.facts.checks.needed]
        noiseless = set(nodes) <= set(self.plan.detached)
        noiseless &= not any(x.has_own_noise for x in self.loss.contributions.values())
        few = all(family(node.distribution) in TABULATED for node in nodes) and block_size(graph) >= _SURVEY
        if not (nodes and noiseless and few) or graph.has_black_boxes or request.sampling != "iid":
            return None
        log_prob = total([stack_steps(node.log_prob, node.scope) for node in nodes], request.dtype)
        return Reference(sample_rows(graph, [log_prob, *(graph.stacked[node] for node in nodes)], _SURVEY))

    @cached_property
    def _exactness(self) -> Exactness:
        """The exactness analysis of the same estimators, on at most two independent samples."""
        count = min(self.request.samples, 2)
        tiling = Tiling(self.request.graph, count, count, Sampling())
        with compiling():
            objectives = outputs.objectives(self.loss, self.request.order)
            program = self.calls.means({"cost": outputs.total_cost(self.plan)}, objectives)
            averages = self.calls.averages(replace(program, tiling=tiling, hoists_for=count))
        return Exactness([averages.means["cost"], *outputs.gradients_by_param(averages, self.request)])

    @cached_property
    def _smooth(self) -> np.ndarray:
        """Whether each column is free of jumps and kinks in the noise."""
        return self._by_column(self._exactness.smooth)

    @cached_property
    def _may_saturate(self) -> np.ndarray:
        """Whether the noise reaches each column through a saturating function."""
        return self._by_column(self._exactness.may_saturate)

    @cached_property
    def _saturating_functions(self) -> SaturatingFunctions:
        return SaturatingFunctions(self.loss, self.backend)

    def _by_column(self, by_result: list[bool]) -> np.ndarray:
        """Repeat a flag for the cost and for each parameter over their columns."""
        return np.repeat(by_result, [span.stop - span.start for span in self.spans])


def columns_of(programs: Programs) -> ResultColumns:
    """Return the columns of a surrogate's programs, which are analysed only once."""
    return programs.once(ResultColumns, lambda: ResultColumns(programs))
