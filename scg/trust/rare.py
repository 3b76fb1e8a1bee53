"""Watches each term of the costs, because one that a rare event switches on leaves no trace in their sum."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from scg.analysis.structure import Structure
from scg.analysis.terms import Term, unstacked
from scg.backends.base import Arguments, Backend, Program
from scg.declarations import Param
from scg.ir.expr import Expr
from scg.ir.flow import Flow
from scg.ir.markers import LOG_DENSITY
from scg.ir.noise import CALL, SEED
from scg.ir.shapes import concatenate
from scg.trust.exactness import Exactness
from scg.trust.moments import Moments
from scg.trust.rows import block_size, rows_of

_MOST_ELEMENTS = 64  # of a term whose elements are watched one by one; a larger one is watched as a sum
_LARGEST_BLOCK = 1024


class Terms:
    """The random terms that a parameter reaches.

    Log-densities are left out: they have no rare values of their own, yet many are constant.
    """

    def __init__(
        self,
        structure: Structure,
        terms: Sequence[Term],
        wrt: Sequence[Param],
        backend: Backend,
    ) -> None:
        flow = Flow([term.value for term in terms])
        wanted = flow.random() & flow.downstream(param.expr for param in wrt)
        self.terms = [
            t for t in terms if t.value in wanted and t.value.size and unstacked(t.expr).op is not LOG_DENSITY
        ]
        self.columns = [_watched(term) for term in self.terms]
        self.structure, self.backend, self.block = structure, backend, min(block_size(structure), _LARGEST_BLOCK)

    @cached_property
    def program(self) -> Program:
        return self.backend(self._rows(self.block))

    @cached_property
    def exactness(self) -> Exactness:
        return Exactness(self._rows(1))

    def describe(self, column: int) -> str:
        ends = np.cumsum([e.size for e in self.columns])
        e = self.terms[int(np.searchsorted(ends, column, "right"))].expr
        return f"A term of the costs, in {self.structure.owner.describe(e)} at {e.site},"

    def _rows(self, count: int) -> list[Expr]:
        return rows_of(self.structure, [concatenate(self.columns, 0)], count)


def _watched(term: Term) -> Expr:
    """Many a step of a loop is out of reach, so steps are summed."""
    apart = term.value.size <= _MOST_ELEMENTS and unstacked(term.expr) is term.expr
    return (term.value if apart else term.value.sum()).ravel()


class Watch:
    """Draws samples of its own, as many as the run that it stands for, or until all terms have varied enough."""

    def __init__(self, terms: Terms, arguments: Arguments) -> None:
        self.terms, self.arguments, self.moments = terms, arguments, Moments()
        self.settled = np.zeros(sum(e.size for e in terms.columns), bool)

    def doubt(self, samples: int) -> str | None:
        while not self.settled.all() and self.moments.count < samples:
            first = not self.moments.count
            self.moments.add(self.terms.program({**self.arguments, SEED: 0, CALL: self.moments.count})[0])
            self.settled |= self.moments.has_hits(self.moments.usual_hits)
            if first and not self.settled.all():
                self.settled |= self.terms.exactness.fixed(self.arguments)[0][0]
        if self.settled.all():
            return None
        return (
            f"{self.terms.describe(int(self.settled.argmin()))} has varied in few or none of {samples:,} samples. "
            "If a rare event moves it, the error bars miss that."
        )
