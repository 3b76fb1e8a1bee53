"""Chooses each stochastic node's estimator, and finds the graphs whose gradient would be biased.

A jump in a continuous draw marks its arguments: no derivative may arrive there. The mark travels upstream
until a stochastic node absorbs it by not being pathwise. If it reaches a parameter, the gradient is refused.
For second derivatives a kink is a jump too.
"""

from collections.abc import Iterable, Sequence
from enum import Enum
from functools import cache, cached_property
from typing import NamedTuple

from scg.compiler.analysis.jumps import Jumps
from scg.compiler.analysis.probes import StepKind
from scg.compiler.analysis.staircases import Staircases, passes_slope
from scg.errors import BiasError
from scg.estimators import ESTIMATORS, Estimator
from scg.graph.declarations import Cost, Param, Stochastic
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import BOOL, Expr
from scg.ir.flow import differentiable
from scg.ir.ops import elementwise as ew
from scg.ir.ops.host import BLACKBOX
from scg.ir.ops.lookup import GATHER
from scg.ir.ops.loops import AT_STEP, CARRY, LAST, STACK, carry_parts, runs_in_full
from scg.ir.ops.markers import CONTINUOUS, FORMULA, FORMULA_INPUT, NAMED, STOCHASTIC
from scg.ir.ops.noise import NOISE
from scg.ir.ops.reductions import CUMSUM, SUM
from scg.ir.ops.shapes import Rearrangement, scalar_of
from scg.ir.smoothness import HOW_TO_DECLARE

_KEEPING_ANGLES = (ew.add, ew.subtract, ew.negative, ew.wrap, NAMED, SUM, CUMSUM, GATHER, CARRY, AT_STEP, LAST, STACK)

_JUMP_REWRITE = (
    "for `x > t` with x ~ Normal(0, 1), write `y > 0` with y ~ Normal(-t, 1), and for `t * np.exp(x) > k`, "
    "draw y ~ Normal(np.log(t), 1)"
)
_BLACK_BOX_REWRITE = "for `blackbox(f, t + x)` with x ~ Normal(0, 1), write `blackbox(f, y)` with y ~ Normal(t, 1)"


class Choice(NamedTuple):
    estimator: Estimator
    reason: str


class _Exposure(Enum):
    """How an expression reaches a cost or a log-density."""

    LINEAR = 1  # so that an infinity here is one there, and an error of its own
    ANY = 2
    PERIODIC = 3  # through a sine or cosine, to which a whole turn makes no difference
    FORMULA = 4  # within one of our own continuous formulas
    TRUSTED = 5  # through `assume_continuous`


_SKIPPED = (_Exposure.TRUSTED, _Exposure.FORMULA)


def _exposure_of_argument(e: Expr, i: int, how: _Exposure, order: int) -> _Exposure:
    if how is _Exposure.TRUSTED or (e.op is CONTINUOUS and e.attr >= order):
        return _Exposure.TRUSTED
    if e.op is FORMULA or (how is _Exposure.FORMULA and e.op is not FORMULA_INPUT):
        return _Exposure.FORMULA
    if how is _Exposure.LINEAR and e.op is ew.exclude and i == 0:
        return _Exposure.TRUSTED
    if how is _Exposure.LINEAR and (e.op is CARRY or e.op.is_linear(e, i)):
        return how
    if e.op in (ew.sin, ew.cos, ew.versine):
        return _Exposure.PERIODIC
    whole_multiple = e.op is ew.multiply and (scalar_of(e.args[1 - i]) or 0.5) % 1 == 0
    keeps_angles = e.op in _KEEPING_ANGLES or isinstance(e.op, Rearrangement) or whole_multiple
    keeps_angles |= e.op is ew.CAST and e.is_float
    return how if how is _Exposure.PERIODIC and keeps_angles else _Exposure.ANY


class _Mark(NamedTuple):
    jump: Expr
    via: Expr | None  # the marked expression that passed the mark on
    density_of: Stochastic | None  # the scored node in whose log-density the jump is


class Smoothness:
    def __init__(self, graph: FrozenGraph, costs: Sequence[Cost], order: int) -> None:
        self.graph, self.flow, self.order = graph, graph.flow, order
        self.nodes = {node.expr: node for node in graph.stochastic}
        self.log_probs = {node.log_prob: node for node in graph.stochastic}
        self.jumps = Jumps(graph)
        movers = [*(param.expr for param in graph.params), *self.nodes]
        self.moving = self.flow.downstream(movers, differentiable)
        self.marks: dict[Expr, _Mark] = {}
        self.exposed: set[tuple[Expr, _Exposure]] = set()
        self.pending: list[tuple[Expr, _Exposure, Stochastic | None]] = []
        self.pending += [(graph.lifted[cost], _Exposure.LINEAR, None) for cost in costs]
        self._costs, self._staircases = costs, cache(self._find_staircases)
        while self.pending:
            self._examine(*self.pending.pop())
        self.choices = {node: self._choose(node) for node in graph.stochastic}

    def refusal(self, wrt: Sequence[Param]) -> BiasError | None:
        """Why the gradient in these parameters would be biased, if it would."""
        reached = {e for e, _ in self.exposed}
        for node in self.graph.stochastic:
            if node.estimator is not None and node.expr in reached:
                why = node.estimator.refusal(node.distribution)
                if why or node.estimator.order < self.order:
                    return BiasError(
                        f"The {node} cannot use the estimator {node.estimator.name!r}, as "
                        f"{why or 'it gives first derivatives only'}. Leave the choice to the compiler.",
                        node.site,
                    )
        biased = (self._refuse(param) for param in wrt if param.expr in self.marks)
        return next(biased, None) or self._refuse_staircase(wrt)

    def step_of(self, switch: Expr, wrt: Sequence[Param]) -> StepKind:
        """What a comparison, a rounding or the like does to the costs as these parameters move it."""
        if not self.jumps.switches(switch):  # A continuous draw reaches it, so its cases meet, or it is refused.
            return StepKind.CANCELS
        return self._staircases(tuple(wrt), switch not in self._watched).step_of(switch)

    def _find_staircases(self, wrt: tuple[Param, ...], past_promises: bool) -> Staircases:
        watched = self.written if past_promises else self._watched
        # A use that the search for jumps looked past still matters.
        skipped = (x for e in watched if e.op in (ew.where, ew.multiply) for x in e.args)
        past = self.flow.upstream(skipped, lambda x, i: x.dtype == BOOL or x.op in (ew.CAST, ew.multiply))
        return Staircases(self.graph, self._costs, wrt, watched | past)

    @cached_property
    def _watched(self) -> set[Expr]:
        return {e for e, how in self.exposed if how not in _SKIPPED}

    @cached_property
    def written(self) -> set[Expr]:
        """What the costs are made of, but for the insides of our own continuous formulas."""
        inside = {e for e, how in self.exposed if how is _Exposure.FORMULA}
        return set(self.flow.order) - (inside - {e for e, how in self.exposed if how is not _Exposure.FORMULA})

    def _refuse_staircase(self, wrt: Sequence[Param]) -> BiasError | None:
        moving = self.flow.downstream((param.expr for param in wrt), passes_slope)
        moved = (e for e in self.flow.order if e in self._watched and not moving.isdisjoint(e.args))
        step = next((e for e in moved if self.step_of(e, wrt) is StepKind.FOUND), None)
        if step is None:
            return None
        sources = self.flow.upstream(step.args, passes_slope)
        name = next(param.name for param in wrt if param.expr in sources)
        return BiasError(
            f"The objective is a staircase in {name!r}, which reaches {self._kind(step)} in "
            f"{self.graph.context.describe(step)} with no continuous draw to smooth it. The slope between the steps "
            "leaves them out, and can lead away from the optimum. Add noise: make the decision a draw, such as "
            "`scg.Bernoulli(logits=(t - x) / temperature)` for `t > x`. Or, if that slope is what you want, hold the "
            "decision with `scg.stop_gradient`, as in `scg.stop_gradient(t) > x`. If the result has no step after "
            "all, say so with `scg.assume_continuous`.",
            step.site,
        )

    def _examine(self, e: Expr, how: _Exposure, within: Stochastic | None) -> None:
        owner = self.log_probs.get(e)
        if owner is not None and owner is not within:  # a node's own draw is always within its support
            self.pending.append((owner.log_density, how, within))
            return
        if (e, how) in self.exposed:
            return
        self.exposed.add((e, how))
        if e.op is STOCHASTIC:
            node = self.nodes[e]
            if self._absorbs(node):
                self.pending.append((node.log_prob, _Exposure.ANY, node))
            else:
                self.pending.append((e.args[0], how if how is _Exposure.PERIODIC else _Exposure.ANY, None))
            return
        if e.op is BLACKBOX:
            self._mark(e.args, e, within)
        elif how not in _SKIPPED and not (how is _Exposure.PERIODIC and e.op is ew.wrap):
            kinks = self.jumps.kinks(e) if self.order > 1 else ()
            self._mark_jump([*self.jumps.steps(e), *self.jumps.poles(e), *kinks], e, within)
        for i, source in self.flow.edges[e]:
            onward = _exposure_of_argument(e, i, how, self.order)
            parts = [source] if onward in _SKIPPED or self.order > 1 else self.jumps.what_matters(e, i, source)
            self.pending += [(part, onward, within) for part in parts]

    def _mark_jump(self, args: Sequence[Expr], jump: Expr, within: Stochastic | None) -> None:
        """A jump within a sampler makes its node scored, unless it is a jump in the noise alone."""
        node = self._drawn_by.get(jump) if args else None
        if node is None or node.estimator is not None:
            self._mark(args, jump, within)
        elif not self.moving.isdisjoint(args):
            self._mark([node.expr], jump, within)

    @cached_property
    def _drawn_by(self) -> dict[Expr, Stochastic]:
        """What lies between each node's noise and its draw."""
        noises = (e for e in self.flow.order if e.op is NOISE)
        within = self.flow.downstream(noises, lambda e, i: e.op is not STOCHASTIC)
        return {
            e: node
            for node in self.nodes.values()
            for e in self.flow.upstream(node.expr.args[:1], lambda e, i: e in within)
            if e in within
        }

    def _mark(self, args: Iterable[Expr], jump: Expr, within: Stochastic | None) -> None:
        pending: list[tuple[Expr, Expr | None]] = [(arg, None) for arg in args if arg.is_float]
        while pending:
            e, via = pending.pop()
            if e in self.marks:
                continue
            self.marks[e] = _Mark(jump, via, within)
            node = self.nodes.get(e)
            if node is not None and self._absorbs(node):
                self.pending.append((node.log_prob, _Exposure.ANY, node))
            elif e.op is LAST and e.args[0].attr.length and runs_in_full(e.args[0]):  # never the initial value itself
                pending.append((carry_parts(e.args[0], e.args[1].attr[1])[2], e))
            else:
                pending += [(source, e) for i, source in self.flow.edges[e] if differentiable(e, i)]

    def _absorbs(self, node: Stochastic) -> bool:
        """A relaxation does too: its bias is the user's choice."""
        estimator = self._choose(node).estimator
        return estimator.biased or not estimator.pathwise

    def _choose(self, node: Stochastic) -> Choice:
        if node.estimator is not None:
            return Choice(node.estimator, "as asked")
        score = ESTIMATORS["score"]
        if not node.distribution.pathwise:
            return Choice(score, "it is discrete" if node.distribution.discrete else "its draw has no derivative")
        if node.expr in self.marks:
            jump = self.marks[node.expr].jump
            if self._drawn_by.get(jump) is node:
                return Choice(score, f"its draw holds {self._kind(jump)}")
            return Choice(score, f"it reaches {self._kind(jump)} at {jump.site}")
        return Choice(ESTIMATORS["pathwise"], "no jump follows it")

    def _kind(self, jump: Expr) -> str:
        if not jump.op.smoothness.is_declared:
            return f"a primitive that declares no smoothness (`{jump.op.label(jump)}`)"
        if jump.op is BLACKBOX or jump.dtype == BOOL:
            return "a black box" if jump.op is BLACKBOX else "a comparison"
        return f"a {'kink' if self.order > 1 and self.jumps.kinks(jump) else 'jump'} (`{jump.op.label(jump)}`)"

    def _refuse(self, param: Param) -> BiasError:
        jump, via, density_of = self.marks[param.expr]
        path, forced = [param.name], self._drawn_by.get(jump)
        while via is not None:
            if via.op is NAMED or via.op is STOCHASTIC:
                path.append(via.attr)
                forced = forced or self.nodes.get(via)
            via = self.marks[via].via
        route = " → ".join(path if len(path) < 9 else [*path[:4], "…", *path[-4:]])
        place = self.graph.context.describe(jump)
        if not jump.op.smoothness.is_declared:
            remedy = HOW_TO_DECLARE
        elif forced is not None:
            remedy = f'Remove estimator="pathwise" from {forced.name!r}, so that it can be scored.'
        elif density_of is not None and jump.site == density_of.site:
            why = self._choose(density_of).reason
            place = f"the log-density of {density_of.name!r}, which is not pathwise ({why}) and whose support moves"
            remedy = "Let it be pathwise, with no jump after it, or use a distribution with a fixed support."
        else:
            example = _BLACK_BOX_REWRITE if jump.op is BLACKBOX else _JUMP_REWRITE
            remedy = f"Move {param.name!r} into a distribution: {example}. Or leave it out of `wrt=`."
            if self.jumps.poles(jump):
                remedy += ' If the divisor cannot reach zero, show that by `exp`, `+ 1e-9` or constraint="positive".'
            if jump.op is not BLACKBOX:
                word = "assume_continuous" if self.order == 1 else "assume_continuous(expr, order=2)"
                remedy += f" If the result has no such break after all, say so with `scg.{word}`."
        return BiasError(
            f"The {'gradient' if self.order == 1 else 'second derivative'} in {param.name!r} would be biased. "
            f"Its derivative reaches {self._kind(jump)} in {place}, "
            f"by the path {route} → {jump.op.label(jump)}. {remedy}",
            jump.site,
        )
