"""Finds where a parameter reaches a jump that no continuous draw smooths.

The objective is then a staircase. Its derivative between the steps is a true one, but leaves the steps out, so it can
lead away from the optimum. Cases that meet, such as the value at an `argmin`, make no step.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import cache

import numpy as np

from scg.compiler.analysis.boundaries import branches_agree
from scg.compiler.analysis.probes import TINY, StepKind, Surroundings
from scg.graph.declarations import Cost, Frame, Input, Param
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import BOOL, Expr, constant
from scg.ir.flow import differentiable
from scg.ir.ops import elementwise as ew
from scg.ir.ops.loops import CARRY, LAST
from scg.ir.ops.markers import FORMULA, FORMULA_INPUT, NAMED, STOCHASTIC, STOP_GRADIENT
from scg.ir.ops.shapes import scalar_of

_TOLERANCE = 1e-3  # An error up to this ends an iteration.


def passes_slope(e: Expr, i: int) -> bool:
    """Return whether a derivative passes along input i of e without going through a stochastic node."""
    return differentiable(e, i) and e.op is not STOCHASTIC


class Staircases:
    """Decides for each switch, such as a comparison or a rounding, whether it makes the objective jump.

    Call `step_of(switch)`. It tries a few known patterns and a symbolic proof, and then probes numerically.
    """

    def __init__(self, graph: FrozenGraph, costs: Sequence[Cost], wrt: Sequence[Param], watched: set[Expr]) -> None:
        """A jump is followed from its switch through the `watched` expressions only."""
        flow, params, self.graph = graph.flow, [param.expr for param in wrt], graph
        own = {cost.expr for cost in costs}
        stacks = flow.upstream((graph.stacked[cost] for cost in costs), lambda e, i: e not in own and i == 1) - own
        # Our own continuous formulas make no step, but pass on one that enters them.
        formulas = flow.upstream((e for e in watched if e.op is FORMULA), lambda e, i: e.op is not FORMULA_INPUT)
        inputs = (node for node in graph.nodes.values() if isinstance(node, Input) and node.value.ndim == 1)
        self.surroundings = Surroundings(
            flow,
            graph.ranges,
            moving=flow.downstream(params, passes_slope),
            changing=flow.downstream(params, lambda e, i: e.op not in (STOCHASTIC, STOP_GRADIENT)),
            watched=(watched | formulas) - stacks,
            costs=own,
            densities={node.log_density for node in graph.stochastic},
            rising={node.expr for node in inputs if type(node) is Input and (np.diff(1.0 * node.value) > 0).all()},
        )
        self.step_of = cache(self._step_of)

    def _step_of(self, switch: Expr) -> StepKind:
        users = self.surroundings.users(switch)
        guards = {user for user in users if self._guards_a_pole(switch, user)}
        if guards.issuperset(users) or self._ends_an_iteration(switch):
            return StepKind.NO_BOUNDARY
        if all(pair is not None and branches_agree(switch, *pair) for pair in self._cases(users)):
            return StepKind.CANCELS
        return self.surroundings._replace(
            watched=self.surroundings.watched - guards if guards else self.surroundings.watched
        ).step_of(switch)

    def _cases(self, users: Collection[Expr]) -> Iterator[tuple[Expr, Expr] | None]:
        """Yield for each use of a test the two values that it chooses between, or None if it does something else."""
        for user in users:
            if user.op is ew.where and user.dtype != BOOL:
                yield user.args[1], user.args[2]
            elif user.op is ew.CAST and user not in self.surroundings.densities:
                for product in self.surroundings.users(user):
                    other = product.args[product.args[0] is user] if product.op is ew.multiply else user
                    yield None if other is user else (other, constant(0, other.dtype))
            else:
                yield None

    def _guards_a_pole(self, test: Expr, user: Expr) -> bool:
        """Return whether the test only keeps `user` from a pole, which is no staircase.

        Examples are `where(x > 0, log(x), 0)` and `y / where(abs(x) > 1e-9, x, 1)`.
        """
        if user.op is not ew.where or test.op not in (ew.less, ew.less_equal) or not _is_below(test, TINY):
            return False
        flow = self.graph.flow
        tested = flow.upstream(test.args, lambda e, i: e.op in (ew.absolute, ew.sqrt, NAMED))
        branches = flow.upstream(user.args[1:], lambda e, i: isinstance(e.op, ew.Elementwise) and e not in tested)
        uses = [(x, i) for e in tested for i, x in flow.users[e] if x in branches]
        if not tested.isdisjoint(user.args[1:]):
            uses += [(x, i) for e in flow.downstream([user], lambda e, i: e.op is ew.sqrt) for i, x in flow.users[e]]
        return any(_has_pole(*use) for use in uses)

    def _ends_an_iteration(self, test: Expr) -> bool:
        """Return whether the test compares an error with a tolerance, to stop a loop that has no draws or costs."""
        flow = self.graph.flow
        if test.op not in (ew.less, ew.less_equal) or not test.loops:
            return False
        decided = flow.downstream([test], lambda e, i: not e.is_float)
        frames = {scope[-1] for scope in self.graph.scopes.values() if scope[-1].active in decided}
        simulates = any(not frames.isdisjoint(x.scope) for x in (*self.graph.costs, *self.graph.stochastic))
        simulates = simulates or any(map(self._counts_its_steps, frames))
        is_given = any(not x.args and x.op is not CARRY and scalar_of(x) is None for x in test.args)
        sizes = flow.upstream(test.args, lambda e, i: not _is_size(e) and e.op not in (ew.add, ew.subtract))
        return (
            bool(frames) and not simulates and (is_given or _is_below(test, _TOLERANCE)) and any(map(_is_size, sizes))
        )

    def _counts_its_steps(self, frame: Frame) -> bool:
        """Return whether a watched result gains a fixed amount at each step, like a clock, and cannot converge."""
        flow = self.graph.flow
        for carry in (e.args[1] for e in self.surroundings.watched if e.op is LAST and e.args[0] is frame.loop):
            updates = flow.upstream([carry], _passes_update)
            sums = (e for e in updates if e.op in (ew.add, ew.subtract) and any(arg is carry for arg in e.args))
            if any(frame.loop_id not in arg.loops for e in sums for arg in e.args):
                return True
        return False


def _passes_update(e: Expr, i: int) -> bool:
    """Return whether input i of e is a carry's update, or is passed on unchanged."""
    return i == 1 if e.op is CARRY else e.op in (ew.where, ew.CAST, NAMED)


def _is_below(test: Expr, most: float) -> bool:
    """Return whether one side of the comparison is a constant from 0 to `most`."""
    return any(x is not None and 0 <= x <= most for x in map(scalar_of, test.args))


def _has_pole(e: Expr, i: int) -> bool:
    """Return whether e is unbounded where its argument i is 0."""
    is_reciprocal = e.op is ew.power and (scalar_of(e.args[1]) or 0) < 0
    return e.op is ew.divide if i else e.op is ew.log or is_reciprocal


def _is_size(e: Expr) -> bool:
    """Return whether e is an absolute value or a square."""
    is_square = e.op is ew.multiply and e.args[0] is e.args[1] or e.op is ew.power and scalar_of(e.args[1]) == 2
    return e.op is ew.absolute or is_square
