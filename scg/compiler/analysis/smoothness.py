"""Finds the draws and parameters that reach a jump, and so the graphs whose gradient would be biased.

A jump in a continuous draw taints its arguments: no derivative may arrive there. The taint travels upstream until a
stochastic node stops it, by not being pathwise. If it reaches a parameter, the gradient is refused. For second
derivatives a kink is a jump too.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from enum import Enum
from functools import cache, cached_property
from typing import NamedTuple

from scg.compiler.analysis.jumps import Jumps
from scg.compiler.analysis.probes import StepKind
from scg.compiler.analysis.staircases import Staircases, passes_slope
from scg.errors import BiasError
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

_MOVE_INTO_A_DISTRIBUTION = (
    "Let {param} act through the arguments of a distribution: for `f(g(t) + x)` with x ~ Normal(0, 1), write `f(y)` "
    "with y ~ Normal(g(t), 1). Or leave it out of `wrt=`."
)
_ADD_A_DRAW = "Add a draw that enters the jump once, as e does in `f(x) + e > t`; that smooths it. Or keep it exact."
_SHOW_THE_SIGN = (
    'If the divisor cannot reach zero, show that: give its parameters and inputs constraint="positive", or write it '
    "with `np.exp` or `scg.softplus`."
)


class _Use(Enum):
    """How an expression reaches a cost or a log-density."""

    LINEAR = 1  # so that an infinity here is one there, and an error of its own
    ANY = 2
    PERIODIC = 3  # through a sine or cosine, to which a whole turn makes no difference
    FORMULA = 4  # within one of our own continuous formulas
    TRUSTED = 5  # through `assume_continuous`


_SKIPPED = (_Use.TRUSTED, _Use.FORMULA)


def _use_of_argument(e: Expr, i: int, how: _Use, order: int) -> _Use:
    """Return how argument i is used, given how e is."""
    if how is _Use.TRUSTED or (e.op is CONTINUOUS and e.attr >= order):
        return _Use.TRUSTED
    if e.op is FORMULA or (how is _Use.FORMULA and e.op is not FORMULA_INPUT):
        return _Use.FORMULA
    if how is _Use.LINEAR and e.op is ew.exclude and i == 0:
        return _Use.TRUSTED
    if how is _Use.LINEAR and (e.op is CARRY or e.op.is_linear(e, i)):
        return how
    if e.op in (ew.sin, ew.cos, ew.versine):
        return _Use.PERIODIC
    whole_multiple = e.op is ew.multiply and (scalar_of(e.args[1 - i]) or 0.5) % 1 == 0
    keeps_angles = e.op in _KEEPING_ANGLES or isinstance(e.op, Rearrangement) or whole_multiple
    keeps_angles |= e.op is ew.CAST and e.is_float
    return how if how is _Use.PERIODIC and keeps_angles else _Use.ANY


class _Taint(NamedTuple):
    """Why no derivative may arrive at an expression."""

    jump: Expr
    via: Expr | None  # the tainted expression that passed the taint on
    density_of: Stochastic | None  # the score-function node in whose log-density the jump is


class Smoothness:
    """Walks upstream from the costs, and taints all that can move a sample across a jump."""

    def __init__(
        self,
        graph: FrozenGraph,
        costs: Sequence[Cost],
        order: int,
        jumps: Jumps | None = None,
        why_unsolved: Callable[[Expr], str | None] = lambda jump: "",
        detached: Collection[Stochastic] = (),
    ) -> None:
        """A jump for which `why_unsolved` gives None gets a boundary term. The `detached` nodes are not pathwise."""
        self.graph, self.flow, self.order = graph, graph.flow, order
        self.nodes = {node.expr: node for node in graph.stochastic}
        self.log_probs = {node.log_prob: node for node in graph.stochastic}
        self.jumps, self._why_unsolved, self._detached = jumps or Jumps(graph), why_unsolved, detached
        self.breaks: dict[Expr, None] = {}  # all jumps that the costs meet
        self.solved: dict[Expr, None] = {}  # those of them that taint nothing
        movers = [*(param.expr for param in graph.params), *self.nodes]
        self.moving = self.flow.downstream(movers, differentiable)
        self.taints: dict[Expr, _Taint] = {}
        self._reasons: dict[Expr, str] = {}  # why a jump is not solved
        self.uses: set[tuple[Expr, _Use]] = set()
        self.pending: list[tuple[Expr, _Use, Stochastic | None]] = []
        self.pending += [(graph.stacked[cost], _Use.LINEAR, None) for cost in costs]
        self._costs, self._staircases = costs, cache(self._find_staircases)
        while self.pending:
            self._examine(*self.pending.pop())

    def obstacle(self, node: Stochastic) -> str | None:
        """Return why a pathwise derivative of the node would be wrong, or None if it would be right."""
        if not node.distribution.pathwise:
            return "it is discrete" if node.distribution.discrete else "its draw has no derivative"
        if node in self._detached:
            return "it carries a threshold, and has no distribution function"
        if node.expr not in self.taints:
            return None
        jump = self.taints[node.expr].jump
        if self._drawn_by.get(jump) is node:
            return f"its draw holds {self._kind(jump)}"
        reason = self._reasons.get(jump)
        return f"it reaches {self._kind(jump)} at {jump.site}" + (
            f", which is not solved, as {reason}" if reason else ""
        )

    def refusal(self, wrt: Sequence[Param]) -> BiasError | None:
        """Return why the gradient in these parameters would be biased, or None."""
        reached = {e for e, _ in self.uses}
        for node in self.graph.stochastic:
            if node.estimator is not None and node.expr in reached:
                why = node.estimator.refusal(node.distribution)
                if why or node.estimator.order < self.order:
                    return BiasError(
                        f"The {node} cannot use the estimator {node.estimator.name!r}, as "
                        f"{why or 'it gives first derivatives only'}. Leave the choice to the compiler.",
                        node.site,
                    )
        biased = (self._refuse(param) for param in wrt if param.expr in self.taints)
        return next(biased, None) or self._refuse_staircase(wrt)

    def step_of(self, switch: Expr, wrt: Sequence[Param]) -> StepKind:
        """Return what a comparison, a rounding or the like does to the costs as these parameters move it."""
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
        return {e for e, how in self.uses if how not in _SKIPPED}

    @cached_property
    def written(self) -> set[Expr]:
        """What the costs are made of, but for the insides of our own continuous formulas."""
        inside = {e for e, how in self.uses if how is _Use.FORMULA}
        return set(self.flow.order) - (inside - {e for e, how in self.uses if how is not _Use.FORMULA})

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

    def _examine(self, e: Expr, how: _Use, within: Stochastic | None) -> None:
        """Visit an expression that the costs use in this way, or the log-density of the node `within` does."""
        owner = self.log_probs.get(e)
        if owner is not None and owner is not within:  # a node's own draw is always within its support
            self.pending.append((owner.log_density, how, within))
            return
        if (e, how) in self.uses:
            return
        self.uses.add((e, how))
        if e.op is STOCHASTIC:
            node = self.nodes[e]
            if self.stops_taint(node):
                self.pending += [(x, _Use.ANY, node) for x in (node.log_density, node.log_prob)]
            else:
                self.pending.append((e.args[0], how if how is _Use.PERIODIC else _Use.ANY, None))
            return
        if e.op is BLACKBOX:
            self.breaks[e] = None
            self._taint(e.args, e, within)
        elif how not in _SKIPPED and not (how is _Use.PERIODIC and e.op is ew.wrap):
            kinks = self.jumps.kinks(e) if self.order > 1 else ()
            self._taint_jump([*self.jumps.steps(e), *self.jumps.poles(e), *kinks], e, within)
        for i, source in self.flow.edges[e]:
            onward = _use_of_argument(e, i, how, self.order)
            parts = [source] if onward in _SKIPPED or self.order > 1 else self.jumps.what_matters(e, i, source)
            self.pending += [(part, onward, within) for part in parts]

    def _taint_jump(self, args: Sequence[Expr], jump: Expr, within: Stochastic | None) -> None:
        """Taint a jump's arguments. One within a sampler taints the draw instead, unless it is in the noise alone."""
        if not args:
            return
        self.breaks[jump], node = None, self._drawn_by.get(jump)
        if node is None and not self.jumps.poles(jump) and jump not in self._in_densities:
            if (reason := self._why_unsolved(jump)) is None:
                self.solved[jump] = None
                # A baseline of the user's own says that they mean the node to use the score function.
                sources = self.flow.upstream(args, differentiable) if self._with_baselines else ()
                self._taint([e for e in self._with_baselines if e in sources], jump, within)
                return
            self._reasons[jump] = reason
        if node is None or node.estimator is not None:
            self._taint(args, jump, within)
        elif not self.moving.isdisjoint(args):
            self._taint([node.expr], jump, within)

    @cached_property
    def _with_baselines(self) -> list[Expr]:
        """A node whose support moves is left out, as the score function would be refused for it."""
        own = (e for e, node in self.nodes.items() if node.estimator is None and not node.baseline.is_default)
        return [e for e in own if self.moving.isdisjoint(e.args[1:])]

    @cached_property
    def _in_densities(self) -> set[Expr]:
        """What lies between each draw and its own density. A jump there, as at the end of a support, has no gap."""
        found: set[Expr] = set()
        for e, node in self.nodes.items():
            parts = self.flow.upstream([node.log_prob, node.log_density], lambda x, i: x.op not in (STOCHASTIC, CARRY))
            found |= self.flow.downstream([e], lambda x, i, parts=parts: x in parts)  # type: ignore[misc]
        return found

    @cached_property
    def _drawn_by(self) -> dict[Expr, Stochastic]:
        """The node of each expression that lies between a node's noise and its draw."""
        noises = (e for e in self.flow.order if e.op is NOISE)
        within = self.flow.downstream(noises, lambda e, i: e.op is not STOCHASTIC)
        return {
            e: node
            for node in self.nodes.values()
            for e in self.flow.upstream(node.expr.args[:1], lambda e, i: e in within)
            if e in within
        }

    def _taint(self, args: Iterable[Expr], jump: Expr, within: Stochastic | None) -> None:
        """Taint these expressions, and all whose derivative would reach them."""
        pending: list[tuple[Expr, Expr | None]] = [(arg, None) for arg in args if arg.is_float]
        while pending:
            e, via = pending.pop()
            if e in self.taints:
                continue
            self.taints[e] = _Taint(jump, via, within)
            node = self.nodes.get(e)
            if node is not None and self.stops_taint(node):
                self.pending += [(x, _Use.ANY, node) for x in (node.log_density, node.log_prob)]
            elif e.op is LAST and e.args[0].attr.length and runs_in_full(e.args[0]):  # never the initial value itself
                pending.append((carry_parts(e.args[0], e.args[1].attr.position)[2], e))
            else:
                pending += [(source, e) for i, source in self.flow.edges[e] if differentiable(e, i)]

    def stops_taint(self, node: Stochastic) -> bool:
        """Whether jumps may follow the node. They may after a relaxation too, whose bias is the user's choice."""
        if node.estimator is not None:
            return node.estimator.biased or not node.estimator.pathwise
        return not node.distribution.pathwise or node.expr in self.taints or node in self._detached

    def _kind(self, jump: Expr) -> str:
        if not jump.op.smoothness.is_declared:
            return f"a primitive that declares no smoothness (`{jump.op.label(jump)}`)"
        if jump.op is BLACKBOX or jump.dtype == BOOL:
            return "a black box" if jump.op is BLACKBOX else "a comparison"
        return f"a {'kink' if self.order > 1 and self.jumps.kinks(jump) else 'jump'} (`{jump.op.label(jump)}`)"

    def _refuse(self, param: Param) -> BiasError:
        jump, via, density_of = self.taints[param.expr]
        path, forced = [param.name], self._drawn_by.get(jump)
        while via is not None:
            if via.op is NAMED or via.op is STOCHASTIC:
                path.append(via.attr)
                forced = forced or self.nodes.get(via)
            via = self.taints[via].via
        route = " → ".join(path if len(path) < 9 else [*path[:4], "…", *path[-4:]])
        what = f"{'gradient' if self.order == 1 else 'second derivative'} in {param.name!r}"
        place, reason = self.graph.context.describe(jump), self._reasons.get(jump)
        verdict, remedy = f"The {what} would be biased.", _MOVE_INTO_A_DISTRIBUTION.format(param=repr(param.name))
        if not jump.op.smoothness.is_declared:
            remedy = HOW_TO_DECLARE
        elif forced is not None:
            remedy = f"Remove the estimator of {forced.name!r}, so that the compiler can choose one that allows a jump."
        elif density_of is not None and jump.site == density_of.site:
            why = density_of.estimator.reason if density_of.estimator else self.obstacle(density_of)
            place = f"the log-density of {density_of.name!r}, which is not pathwise ({why}) and whose support moves"
            remedy = "Let it be pathwise, or use a distribution with a fixed support."
        elif jump.op is not BLACKBOX:
            word = "assume_continuous" if self.order == 1 else "assume_continuous(expr, order=2)"
            promise = f"If the result has no such break, say so with `scg.{word}`."
            verdict = f"The compiler cannot show that the {what} is unbiased."
            remedy = f"{_ADD_A_DRAW} {remedy}" if reason and self.order == 1 else remedy
            remedy = f"{_SHOW_THE_SIGN} {promise}" if self.jumps.poles(jump) else f"{remedy} {promise}"
        cause = f"Its derivative reaches {self._kind(jump)} in {place}, by the path {route} → {jump.op.label(jump)}."
        unsolved = f" That is not solved for a draw, as {reason}." if reason and forced is None else ""
        return BiasError(f"{verdict} {remedy} {cause}{unsolved}", jump.site)
