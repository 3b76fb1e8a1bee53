"""Monitors each term of the costs, because one that a rare event switches on leaves no trace in their sum."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from scg.backends.base import Arguments, Backend, Program
from scg.compiler.analysis.far_field import saturates
from scg.compiler.analysis.terms import Term, unstacked
from scg.graph.declarations import Param
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import Expr
from scg.ir.flow import Flow
from scg.ir.ops.elementwise import logaddexp, power
from scg.ir.ops.markers import LOG_DENSITY, STOCHASTIC
from scg.ir.ops.reductions import LOGSUMEXP
from scg.ir.ops.shapes import concatenate, scalar_of
from scg.uncertainty.exactness import Exactness, is_event
from scg.uncertainty.moments import Moments
from scg.uncertainty.plain_sampling import block_size, sample_rows, with_fixed_noise
from scg.uncertainty.value_ranges import ranges_at

_MOST_ELEMENTS = 64  # of a term whose elements are watched one by one; a larger one is watched as a sum
_LARGEST_BLOCK = 1024
_FEW_EVENTS = 2.5  # An event that is expected this often may well not happen at all.


class CostTerms:
    """The random terms of the costs, with a column for each element that is monitored.

    Log-densities are left out: they have no rare values of their own, yet many are constant.

    Attributes:
        has_gradient: Whether a parameter reaches each column.
        has_switch: Whether each column depends on an operation that a rare event could switch.
    """

    def __init__(
        self,
        graph: FrozenGraph,
        terms: Sequence[Term],
        wrt: Sequence[Param],
        backend: Backend,
    ) -> None:
        flow = Flow([term.value for term in terms])
        random, reached = flow.random(), flow.downstream(param.expr for param in wrt)
        self.terms = [
            t for t in terms if t.value in random and t.value.size and unstacked(t.expr).op is not LOG_DENSITY
        ]
        self.columns = [_watched(term) for term in self.terms]
        self.sizes = np.array([e.size for e in self.columns], int)
        switched = flow.downstream(filter(_may_switch, random))
        self.has_gradient, self.has_switch = (
            np.repeat(np.array([t.value in which for t in self.terms], bool), self.sizes)
            for which in (reached, switched)
        )
        self.graph, self.backend, self.block = graph, backend, min(block_size(graph), _LARGEST_BLOCK)

    @cached_property
    def program(self) -> Program:
        """A program that samples a block of rows, with all columns."""
        return self.backend(self._rows(self.block))

    @cached_property
    def exactness(self) -> Exactness:
        return Exactness(self._rows(1))

    def widths(self, arguments: Arguments) -> np.ndarray:
        """Return the width of the range in which each column must lie, at these arguments."""
        return np.repeat([high - low for low, high in ranges_at(self.columns, arguments)], self.sizes)

    def describe(self, column: int) -> str:
        """Return the start of a sentence that names a column's term and its line of source."""
        e = self.terms[int(np.searchsorted(self.sizes.cumsum(), column, "right"))].expr
        return f"A term of the costs, in {self.graph.context.describe(e)} at {e.site},"

    def _rows(self, count: int) -> list[Expr]:
        return sample_rows(self.graph, [concatenate(self.columns, 0)], count)


def _may_switch(e: Expr) -> bool:
    """Return whether e can be constant in most samples and differ in a few, as a jump or an exponential can."""
    is_exponential = e.op in (logaddexp, LOGSUMEXP) or (e.op is power and scalar_of(e.args[1]) is None)
    return is_event(e) or saturates(e.op) or is_exponential or (e.op is STOCHASTIC and e.context.is_discrete(e))


def _watched(term: Term) -> Expr:
    """Return a term's columns: its elements, or their sum if it is large or in a loop.

    Many steps of a loop are never reached, and would look like rare events.
    """
    apart = term.value.size <= _MOST_ELEMENTS and unstacked(term.expr) is term.expr
    return (term.value if apart else term.value.sum()).ravel()


class RareEventMonitor:
    """Finds terms of the costs that have hardly varied, at the arguments of one call.

    It draws samples of its own, until all terms have varied enough or it has as many as the run that it judges.
    """

    def __init__(self, terms: CostTerms, arguments: Arguments) -> None:
        self.terms, self.arguments, self.moments = terms, arguments, Moments()
        # By column. One that cannot vary counts as having done so.
        self.varied_often, self.varied_at_all = np.zeros((2, terms.sizes.sum()), bool)

    def diagnostic(self, samples: int) -> str | None:
        """Return a warning if a term that a parameter reaches has not varied often in so many samples."""
        return self._diagnostic(self._unsettled(self.terms.has_gradient, self.varied_often, samples), samples)

    def cost_diagnostic(self, samples: int, stderr: float) -> str | None:
        """Return a warning if a term has hardly varied at all, yet could move the cost by more than `stderr`."""
        unsettled = self._unsettled(self.terms.has_switch, self.varied_at_all, samples)
        if unsettled.any():
            unsettled &= self._widths * _FEW_EVENTS > stderr * samples
        return self._diagnostic(unsettled, samples)

    @cached_property
    def _widths(self) -> np.ndarray:
        return self.terms.widths(self.arguments)

    def _unsettled(self, watched: np.ndarray, settled: np.ndarray, samples: int) -> np.ndarray:
        """Sample until all `watched` columns are `settled`, up to `samples`. Return those that are not.

        `settled` is `varied_often` or `varied_at_all`, which this updates in place.
        """
        moments = self.moments
        while (watched > settled).any() and moments.count < samples:
            first = not moments.count
            moments.add(self.terms.program(with_fixed_noise(self.arguments, moments.count))[0])
            self.varied_often |= moments.is_reliable
            if first and not self.varied_often.all():
                self.varied_often |= self.terms.exactness.fixed(self.arguments)[0][0] | (self._widths == 0)
            self.varied_at_all |= self.varied_often | moments.effective_size_exceeds(_FEW_EVENTS)
        return watched > settled

    def _diagnostic(self, unsettled: np.ndarray, samples: int) -> str | None:
        if not unsettled.any():
            return None
        return (
            f"{self.terms.describe(int(unsettled.argmax()))} has varied in few or none of {samples:,} samples. "
            "If a rare event moves it, the error bars miss that."
        )
