"""Finds where a parameter reaches a step that no continuous draw smooths.

The objective is then a staircase. Its slope between the steps is a true derivative, but leaves the steps out, so it
can lead away from the optimum. Cases that meet, such as the value at an `argmin`, make no step.
"""

from collections.abc import Iterator
from functools import cache

from scg.analysis.boundaries import branches_agree
from scg.analysis.probes import Step, Surroundings
from scg.analysis.structure import Structure
from scg.ir import elementwise as ew
from scg.ir.expr import BOOL, Expr, constant
from scg.ir.shapes import scalar_of

_TINY = 1e-6  # A threshold below this may stand for 0.
_SINGULAR_AT_ZERO = {(ew.divide, 1), (ew.log, 0), (ew.sqrt, 0), (ew.power, 0)}  # with the argument


class Staircases:
    def __init__(self, structure: Structure, moving: set[Expr], watched: set[Expr], ends: set[Expr]) -> None:
        """See `Surroundings` for the arguments."""
        self.structure, self.graph = structure, Surroundings(structure.flow, structure.ranges, moving, watched, ends)
        self.step_of = cache(self._step_of)

    def _step_of(self, switch: Expr) -> Step:
        if self._is_tolerance(switch):
            return Step.NO_BOUNDARY
        cases = list(self._cases(switch))
        if all(pair is not None and branches_agree(switch, *pair) for pair in cases):
            return Step.CANCELS
        return self.graph.step_of(switch)

    def _cases(self, test: Expr) -> Iterator[tuple[Expr, Expr] | None]:
        """For each use of a test, the two values that it chooses between, if it does just that."""
        if test in self.graph.ends:
            yield None
        for user in self.graph.users(test):
            if user.op is ew.where and user.dtype != BOOL:
                yield user.args[1], user.args[2]
            elif user.op is ew.CAST and user not in self.graph.ends:
                for product in self.graph.users(user):
                    other = product.args[product.args[0] is user] if product.op is ew.multiply else user
                    yield None if other is user else (other, constant(0, other.dtype))
            else:
                yield None

    def _is_tolerance(self, test: Expr) -> bool:
        """A tiny threshold that ends an iteration, or keeps a divisor or a logarithm from 0."""
        if test.op not in (ew.less, ew.less_equal) or not any(0 < (scalar_of(x) or 0) <= _TINY for x in test.args):
            return False
        flow = self.structure.flow
        stops = {frame.active for scope in self.structure.scopes.values() for frame in scope}
        if not stops.isdisjoint(flow.downstream([test], lambda e, i: not e.is_float)):
            return True
        tested = flow.upstream(test.args, lambda e, i: e.op is ew.absolute)
        guarded = flow.downstream(tested, lambda e, i: e.op is ew.where and i > 0)
        return any((user.op, i) in _SINGULAR_AT_ZERO for e in guarded for i, user in flow.users[e])
