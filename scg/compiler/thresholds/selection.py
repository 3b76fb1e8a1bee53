"""The stage that decides which jumps get boundary terms. Any other jump taints the draws and parameters before it."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from scg.compiler.analysis.facts import Facts, analyse
from scg.compiler.analysis.smoothness import Smoothness
from scg.compiler.analysis.terms import split_terms
from scg.compiler.thresholds.carriers import Coordinate, GaussianDraw, Projection
from scg.compiler.thresholds.coupled import Coupled
from scg.compiler.thresholds.factors import Factors
from scg.compiler.thresholds.fallback import Fallback, Planner
from scg.compiler.thresholds.formulas import Formulas, Unsolvable
from scg.compiler.thresholds.integrated import Integrated, integrate
from scg.compiler.thresholds.margins import margin_of, may_turn_nan
from scg.compiler.thresholds.pieces import Piece
from scg.compiler.thresholds.preference import is_ranking, why_score_is_better
from scg.compiler.thresholds.second_order import second_order_conflicts
from scg.compiler.thresholds.surfaces import NO_DRAW, Solver, Surface
from scg.graph.declarations import Stochastic
from scg.ir.expr import BOOL, Expr
from scg.ir.flow import Flow, differentiable
from scg.ir.ops import elementwise as ew
from scg.ir.ops.host import BLACKBOX
from scg.ir.ops.loops import AT_STEP, STACK, Loop, stack
from scg.ir.ops.markers import STOCHASTIC
from scg.ir.ops.shapes import broadcast

_MOST_JUMPS = 200  # Beyond so many, the time to compile their terms would not be linear in the graph.
_MOST_STEPS = 2**22  # of nested loops, over which indices are formed
_MOST_COUPLED_DRAWS = 16  # each of which copies all that follows it


@dataclass(frozen=True, eq=False)
class Thresholds:
    """The facts once some jumps are solved, and so taint nothing."""

    facts: Facts
    formulas: Formulas | None = None
    integrated: Sequence[Integrated] = ()
    coupled: Sequence[Coupled] = ()
    fallback: Fallback | None = None
    tried: Sequence[Facts] = ()  # the graph as declared and as rewritten, if a parameter reaches a jump in each

    @property
    def refused(self) -> set[str]:
        """The names of the parameters that still reach a jump."""
        return {param.name for param in self.facts.request.wrt if param.expr in self.facts.smoothness.taints}


def solve_thresholds(facts: Facts, may_defer: bool = False) -> Thresholds:
    """Solve each jump for one of its draws, where that can be done and the cost terms allow it."""
    movers = {param.expr for param in facts.request.graph.params} | facts.smoothness.nodes.keys()
    if movers.isdisjoint(facts.smoothness.taints) or len(facts.smoothness.breaks) > _MOST_JUMPS:
        return Thresholds(facts)
    selection = _Selection(facts, may_defer)
    while (found := selection.attempt()) is None:
        pass
    return found


def search_thresholds(thresholds: Thresholds) -> Thresholds:
    """If a parameter still reaches a jump, choose again, with the fallback for the jumps that are not solved."""
    for k, facts in enumerate(thresholds.tried):
        found = solve_thresholds(analyse(facts.request), may_defer=True)
        if not found.refused:
            return found
        thresholds = found if not k and found.refused <= thresholds.refused else thresholds  # for the message
    return thresholds


class _Selection:
    """Starts from all jumps. Each attempt that meets a conflict gives some up, which taints more draws."""

    def __init__(self, facts: Facts, may_defer: bool) -> None:
        self.facts, self.graph, self.order = facts, facts.smoothness.graph, facts.request.order
        self.jumps, self.formulas = facts.smoothness.jumps, Formulas(self.graph)
        self.factors = Factors(self.formulas, self.jumps.continuous)
        self.unsolved: dict[Expr, str] = {}  # with the reason
        self.may_defer, self.deferred = may_defer, dict[Expr, str]()  # left to the fallback, with the reason
        self.detached: set[Stochastic] = set()  # carriers that cannot be pathwise
        self.projecting = set(filter(GaussianDraw.suits, self.graph.stochastic))
        self.terms = [term.value for term in facts.terms]
        self.flow = Flow(self.terms)
        # The score function would be right too. Then a boundary term must also be the better choice.
        self.has_fallback = not any(param.expr in facts.smoothness.taints for param in facts.request.wrt)
        self.reached = functools.cache(lambda e: self.flow.downstream([e]))
        self._whole = functools.cache(self._solve_whole)
        self._planner = Planner(self.formulas, facts.request.costs, self._whole)
        self._integrate = functools.cache(self._try_to_integrate)

    def attempt(self) -> Thresholds | None:
        request, before = self.facts.request, self._progress
        smoothness = Smoothness(self.graph, request.costs, self.order, self.jumps, self._obstacle, self.detached)
        self.smoothness, self.is_pathwise = smoothness, lambda node: not smoothness.stops_taint(node)
        self.projecting = set(filter(self.is_pathwise, self.projecting))
        moving = self.graph.flow.downstream(
            (param.expr for param in self.graph.params),
            lambda e, i: differentiable(e, i) and (e.op is not STOCHASTIC or self.is_pathwise(smoothness.nodes[e])),
        )
        integrated, coupled_terms, deferred_terms = [], {}, {}
        for term in self.terms:
            jumps = tuple(jump for jump in smoothness.solved if term in self.reached(jump))
            if not any(arg in moving for jump in jumps for arg in jump.args):
                continue
            if not self.deferred.keys().isdisjoint(jumps):
                deferred_terms[term] = jumps
                continue
            found = self._integrate(term, jumps, frozenset(self.projecting))
            if isinstance(found, Integrated):
                integrated.append(found)
                conflicts = second_order_conflicts(found, smoothness, self.flow) if self.order > 1 else ()
                reasons = (f"for second derivatives, {x}" for x in conflicts)
                self._check(jumps, [term], [x.surface for x in found.surfaces], reasons)
            elif self.order > 1:
                self._give_up(jumps, f"for second derivatives, {found}")
            else:
                coupled_terms[term] = jumps
        coupled, fallback = self._couple(coupled_terms), self._fall_back(deferred_terms)
        if len(coupled) == 1 and not (integrated or fallback) and smoothness.breaks.keys() == smoothness.solved.keys():
            coupled = [replace(coupled[0], whole_costs=self._by_steps(jump for jump, _ in coupled[0].surfaces))]
        if before != self._progress:
            return None
        return Thresholds(replace(self.facts, smoothness=smoothness), self.formulas, integrated, coupled, fallback)

    @property
    def _progress(self) -> list[int]:
        return [len(x) for x in (self.unsolved, self.deferred, self.detached, self.projecting)]

    def _by_steps(self, jumps: Iterable[Expr]) -> list[Expr]:
        """Return the addends of the costs that these jumps reach. A sum over a loop's steps becomes their stack."""
        terms = split_terms(self.facts.request.stacked_costs, self.graph.random, steps_only=True)
        reached, found = Flow([term.value for term in terms]).downstream(jumps), []
        for term in (term for term in terms if term.value in reached):
            e = term.expr
            if e.op is STACK and not term.factors and term.value is not e:
                weight = AT_STEP.make(broadcast(term.weight, e.shape), Loop.of(e.args[0]).step)
                found.append(stack(e.args[0], ew.absorbing_mul(weight, e.args[1])))
            else:
                found.append(term.value)
        return found

    def _obstacle(self, jump: Expr) -> str | None:
        """Return why a jump cannot have a boundary term, as far as that shows before it is solved."""
        if jump in self.unsolved:
            return self.unsolved[jump]
        if self._is_too_long:
            return "a loop has too many steps"
        if jump not in self.flow.users:
            return "it lies in a log-density alone"
        sources = self.graph.flow.upstream(jump.args, lambda e, i: e.op is not STOCHASTIC or self._passes(e))
        for node in self.graph.stochastic:
            if node.expr in sources and node.estimator is not None and node.estimator.pathwise:
                return f"{node.name!r} is to use exactly the estimator {node.estimator.name!r}"
        guards = (e for e in self.reached(jump) if e.op is ew.where and e.args[0] in self.reached(jump))
        is_guard = jump.dtype == BOOL and any(not self.jumps.may_be_nan.isdisjoint(e.args[1:]) for e in guards)
        if not isinstance(jump.op, ew.Elementwise):
            self._give_up([jump], f"the places where `{jump.op.label(jump)}` breaks are not known")
        elif may_turn_nan(jump, self.jumps):
            self._give_up([jump], "its argument may turn NaN")
        elif is_guard:
            self._give_up([jump], "it guards a function that may be infinite on its edge")
        return self.unsolved.get(jump)

    @functools.cached_property
    def _is_too_long(self) -> bool:
        steps = (math.prod(frame.loop.attr.length for frame in scope) for scope in self.graph.scopes.values())
        return max(steps, default=0) > _MOST_STEPS

    def _passes(self, e: Expr) -> bool:
        node = self.facts.smoothness.nodes[e]
        return node.distribution.pathwise and (node.estimator is None or node.estimator.pathwise)

    def _give_up(self, jumps: Iterable[Expr], reason: str) -> None:
        """Leave the jumps to the fallback, if there is one. Its search would not notice a staircase."""
        is_staircase = reason.endswith(NO_DRAW) and self.order == 1
        for jump in jumps:
            (self.deferred if self.may_defer and not is_staircase else self.unsolved).setdefault(jump, reason)

    def _try_to_integrate(
        self, term: Expr, jumps: tuple[Expr, ...], projecting: frozenset[Stochastic]
    ) -> Integrated | str:
        reached = set().union(*map(self.reached, jumps))
        for allowed in dict.fromkeys([projecting, frozenset()]):
            try:
                found = integrate(Solver(self.formulas, self.jumps, allowed), term, set(jumps), reached)
            except Unsolvable as failure:
                reason = str(failure)
                continue
            carriers = [x.surface.carrier for x in found.surfaces]
            projections = [x for x in carriers if isinstance(x, Projection)]
            # Carriers of two kinds may disagree on which side of a shared surface is the upper one.
            is_mixed = any(x.node is y.node for x in projections for y in carriers if isinstance(y, Coordinate))
            if is_mixed or (self.order > 1 and any(x.moves_others for x in projections)):
                continue
            for x in projections if self.order > 1 else ():
                x.is_conditional = self._is_moved(self.formulas.emit(x.direction))
            return found
        return reason

    def _is_moved(self, e: Expr) -> bool:
        params = {param.expr for param in self.graph.params}
        return not params.isdisjoint(Flow([e]).order)

    def _solve_whole(self, jump: Expr) -> list[Surface] | str:
        self.formulas.start_again()
        try:
            margin, is_periodic = margin_of(self.formulas.expanded(self.formulas.array(jump)))
            shape = (*(frame.loop.attr.length for frame in self.graph.scope_of(jump)), *jump.shape)
            return Solver(self.formulas, self.jumps).surfaces(Piece(margin, shape, is_periodic))
        except Unsolvable as failure:
            return str(failure)

    def _couple(self, terms: dict[Expr, tuple[Expr, ...]]) -> list[Coupled]:
        """Group the surfaces of these terms' jumps by the draw that carries them."""
        by_node: dict[Stochastic, list[tuple[Expr, Surface]]] = {}
        jumps = list(dict.fromkeys(jump for own in terms.values() for jump in own))
        for jump in jumps:
            if isinstance(surfaces := self._whole(jump), str):
                self._give_up([jump], surfaces)
            for surface in () if isinstance(surfaces, str) else surfaces:
                by_node.setdefault(surface.carrier.node, []).append((jump, surface))
        if len(by_node) > _MOST_COUPLED_DRAWS:
            self._give_up(jumps, "too many draws decide thresholds that affect each other. Use arrays or `g.scan`")
        groups, everything = [], [surface for pairs in by_node.values() for _, surface in pairs]
        for node, pairs in by_node.items():
            own_jumps = list(dict.fromkeys(jump for jump, _ in pairs))
            own_terms = [term for term, own in terms.items() if not set(own).isdisjoint(own_jumps)]
            groups.append(group := Coupled(node, pairs, own_terms))
            self._check(own_jumps, own_terms, [x for _, x in pairs], self._coupled_conflicts(group), everything)
        return groups

    def _fall_back(self, terms: dict[Expr, tuple[Expr, ...]]) -> Fallback | None:
        if not terms:
            return None
        fallback, failed = self._planner.plan(self.smoothness, terms)
        for jump, reason in failed.items():
            first = self.deferred.get(jump, reason)
            self.unsolved[jump] = reason if first.endswith(reason) else f"{first}; and {reason}"
        return fallback

    # --- what would make a boundary term wrong, or worse than the score function

    def _check(
        self,
        jumps: Sequence[Expr],
        terms: Sequence[Expr],
        surfaces: Sequence[Surface],
        own_conflicts: Iterator[str],
        others: Sequence[Surface] = (),
    ) -> None:
        conflicts = (self._conflict(surface, terms, [*surfaces, *others]) for surface in surfaces)
        if reason := next(filter(None, conflicts), None) or next(own_conflicts, None):
            self._give_up(jumps, reason)

    def _conflict(self, surface: Surface, terms: Sequence[Expr], others: Sequence[Surface]) -> str | None:
        carrier, node = surface.carrier, surface.carrier.node
        after = self.reached(node.expr)
        for jump in self.smoothness.breaks:  # One could share the surface, and its gap would be counted too.
            is_unsolved = jump not in self.smoothness.solved and jump.op is not BLACKBOX
            if is_unsolved and jump in after and not self.reached(jump).isdisjoint(terms):
                return f"{node.name!r} also reaches a jump that cannot be solved, at {jump.site}"
        for other in others:  # These two could be one surface, which would then count twice.
            rival = other.carrier.node
            is_skipped = rival is not node and rival in surface.piece.skipped and self._moves(rival, surface)
            if is_skipped and self._moves(node, other):
                return f"it cannot be solved for {rival.name!r}, as another case or jump is"
        if self.has_fallback and (reason := why_score_is_better(self.factors, surface)):
            return reason
        if not isinstance(carrier, Coordinate):
            return None
        try:
            _ = carrier.log_density
        except Unsolvable:
            return f"the density of {node.name!r} is not a formula of each element"
        if not carrier.has_cdf and (surface.piece.is_periodic or self.order > 1):
            return f"{node.name!r} has no distribution function"
        if not carrier.has_cdf and self.is_pathwise(node):
            self.detached.add(node)
        return None

    def _moves(self, node: Stochastic, surface: Surface) -> bool:
        return not self.reached(node.expr).isdisjoint(self.formulas.expressions(surface.piece.margin))

    def _coupled_conflicts(self, group: Coupled) -> Iterator[str]:
        if self.has_fallback and is_ranking(group):
            yield "so many elements compete to decide it that the score function is cheaper"
        needed = self.flow.upstream(group.terms)
        for box in (e for e in needed if e.op is BLACKBOX and (e in self.reached(group.node.expr) or e.loops)):
            if box.attr.box.state or self.has_fallback:
                yield "its two sides would each run a black box again"
