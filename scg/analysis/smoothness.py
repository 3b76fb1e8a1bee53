"""Chooses each stochastic node's estimator, and finds the graphs whose gradient would be biased.

A jump in a continuous draw marks its arguments: no derivative may arrive there. The mark travels upstream
until a stochastic node absorbs it by being scored. If it reaches a parameter, the gradient is refused.
"""

from collections.abc import Iterable, Sequence
from enum import Enum
from typing import NamedTuple

from scg.analysis.boundaries import branches_agree, tests_in
from scg.analysis.structure import Structure
from scg.declarations import Cost, Param, Stochastic
from scg.errors import BiasError
from scg.ir import elementwise as ew
from scg.ir.expr import BOOL, Expr, constant
from scg.ir.flow import differentiable
from scg.ir.host import BLACKBOX
from scg.ir.interval import Interval
from scg.ir.loops import CARRY
from scg.ir.markers import CONTINUOUS, NAMED, STOCHASTIC
from scg.ir.noise import NOISE
from scg.ir.shapes import ASSEMBLE, Rearrangement


class Choice(NamedTuple):
    estimator: str
    reason: str


class _Exposure(Enum):
    """How an expression reaches a cost or a log-density."""

    LINEAR = 1  # so that an infinity here is one there, and an error of its own
    ANY = 2
    TRUSTED = 3  # through `assume_continuous`


class _Mark(NamedTuple):
    jump: Expr
    via: Expr | None  # the marked expression that passed the mark on
    density_of: Stochastic | None  # the scored node in whose log-density the jump is


class Smoothness:
    def __init__(self, structure: Structure, costs: Sequence[Cost]) -> None:
        self.structure, self.flow = structure, structure.flow
        self.nodes = {node.expr: node for node in structure.stochastic}
        sources = [e for e in self.flow.order if e.op is NOISE or e.op is BLACKBOX]
        sources += [node.expr for node in structure.stochastic if not node.distribution.discrete]
        discrete = {node.expr for node in structure.stochastic if node.distribution.discrete}
        self.continuous = self.flow.downstream(sources, lambda e, i: differentiable(e, i) and e not in discrete)
        self.marks: dict[Expr, _Mark] = {}
        self.exposed: set[tuple[Expr, _Exposure]] = set()
        self.pending: list[tuple[Expr, _Exposure, Stochastic | None]] = []
        self.pending += [(structure.lifted[cost], _Exposure.LINEAR, None) for cost in costs]
        while self.pending:
            self._examine(*self.pending.pop())
        self.choices = {node: self._choose(node) for node in structure.stochastic}

    def refusal(self, wrt: Sequence[Param]) -> BiasError | None:
        """Why the gradient in these parameters would be biased, if it would."""
        reached = {e for e, _ in self.exposed}
        for node in self.structure.stochastic:
            if node.estimator == "pathwise" and not node.distribution.pathwise and node.expr in reached:
                return BiasError(
                    f"The {node} cannot be pathwise, as a draw of {node.distribution} has no derivative. "
                    'Use estimator="score", or leave the choice to the compiler.',
                    node.site,
                )
        return next((self._refuse(param) for param in wrt if param.expr in self.marks), None)

    def _examine(self, e: Expr, how: _Exposure, within: Stochastic | None) -> None:
        if (e, how) in self.exposed:
            return
        self.exposed.add((e, how))
        if e.op is STOCHASTIC:
            node = self.nodes[e]
            if self._choose(node).estimator == "score":
                self.pending.append((node.log_prob, _Exposure.ANY, node))
            else:
                self.pending.append((e.args[0], _Exposure.ANY, None))
            return
        if e.op is BLACKBOX:
            self._mark(e.args, e, within)
        elif how is not _Exposure.TRUSTED:
            jumps = e.op.jumps(e, self._range)
            if any(arg in self.continuous for arg in jumps):
                self._mark(jumps, e, within)
            self._mark([arg for arg in e.op.poles(e, self._range) if not self._keeps_sign(arg)], e, within)
        for i, source in self.flow.edges[e]:
            if (
                how is _Exposure.TRUSTED
                or e.op is CONTINUOUS
                or how is _Exposure.LINEAR
                and e.op is ew.exclude
                and i == 0
            ):
                onward = _Exposure.TRUSTED
            else:
                onward = how if e.op is CARRY or e.op.is_linear(e, i) else _Exposure.ANY
            if onward is _Exposure.TRUSTED:
                self.pending.append((source, onward, within))
            else:
                self.pending += [(part, onward, within) for part in self._what_matters(e, i, source)]

    def _range(self, e: Expr) -> Interval:
        return self.structure.ranges[e]

    def _what_matters(self, e: Expr, i: int, source: Expr) -> Iterable[Expr]:
        """The argument, less the comparisons in it that switch between branches that agree."""
        if e.op is ew.where and i == 0:
            condition, first, second = e.args
        elif e.op is ew.multiply and source.op is ew.CAST and source.args[0].dtype == BOOL:
            condition, first, second = source.args[0], e.args[1 - i], constant(0, e.dtype)
            if first.op is ew.CAST and first.args[0].dtype == BOOL:
                return [source]
        else:
            return [source]
        parts: list[Expr] = []
        for test in tests_in(condition):
            harmless = any(arg in self.continuous for arg in test.args) and branches_agree(test, first, second)
            parts += test.args if harmless else [test]
        return parts

    def _keeps_sign(self, e: Expr) -> bool:
        """Whether no continuous draw can take e to zero."""
        factors, seen = [e], {e}
        while factors:
            e = factors.pop()
            if e not in self.continuous or self._range(e).excludes_zero:
                continue
            moves = isinstance(e.op, Rearrangement) and e.op is not ASSEMBLE
            if not (moves or e.op in (ew.multiply, ew.divide, ew.negative, ew.absolute, ew.sqrt, ew.power, NAMED)):
                return False
            fresh = {arg for arg in e.args[: 1 if e.op is ew.power else None] if arg not in seen}
            seen |= fresh
            factors += fresh
        return True

    def _mark(self, args: Iterable[Expr], jump: Expr, within: Stochastic | None) -> None:
        pending: list[tuple[Expr, Expr | None]] = [(arg, None) for arg in args if arg.is_float]
        while pending:
            e, via = pending.pop()
            if e in self.marks:
                continue
            self.marks[e] = _Mark(jump, via, within)
            node = self.nodes.get(e)
            if node is not None and self._choose(node).estimator == "score":
                self.pending.append((node.log_prob, _Exposure.ANY, node))
            else:
                pending += [(source, e) for i, source in self.flow.edges[e] if differentiable(e, i)]

    def _choose(self, node: Stochastic) -> Choice:
        if node.estimator is not None:
            return Choice(node.estimator, "as asked")
        if not node.distribution.pathwise:
            return Choice("score", "it is discrete" if node.distribution.discrete else "its draw has no derivative")
        if node.expr in self.marks:
            jump = self.marks[node.expr].jump
            return Choice("score", f"it reaches {_kind(jump)} at {jump.site}")
        return Choice("pathwise", "no jump follows it")

    def _refuse(self, param: Param) -> BiasError:
        jump, via, density_of = self.marks[param.expr]
        path, forced = [param.name], None
        while via is not None:
            if via.op is NAMED or via.op is STOCHASTIC:
                path.append(via.attr)
                forced = forced or self.nodes.get(via)
            via = self.marks[via].via
        route = " → ".join(path if len(path) < 9 else [*path[:4], "…", *path[-4:]])
        place = self.structure.owner.describe(jump)
        if forced is not None:
            remedy = f'Remove estimator="pathwise" from {forced.name!r}, so that it can be scored.'
        elif density_of is not None and jump.site == density_of.site:
            why = self._choose(density_of).reason
            place = f"the log-density of {density_of.name!r}, which is scored ({why}) and whose support moves"
            remedy = "Let it be pathwise, with no jump after it, or use a distribution with a fixed support."
        else:
            remedy = (
                f"Move {param.name!r} into a distribution: for `x > t` with x ~ Normal(0, 1), write `y > 0` with "
                "y ~ Normal(-t, 1). Or leave it out of `wrt=`."
            )
            if jump.op.poles(jump, self._range):
                remedy += ' If the divisor cannot reach zero, show that by `exp`, or by constraint="positive".'
            if jump.op is not BLACKBOX:
                remedy += " If the result has no jump after all, say so with `scg.assume_continuous`."
        return BiasError(
            f"The gradient in {param.name!r} would be biased. Its derivative reaches {_kind(jump)} in {place}, "
            f"by the path {route} → {jump.op.label(jump)}. {remedy}",
            jump.site,
        )


def _kind(jump: Expr) -> str:
    if jump.op is BLACKBOX:
        return "a black box"
    return "a comparison" if jump.dtype == BOOL else f"a jump (`{jump.op.label(jump)}`)"
