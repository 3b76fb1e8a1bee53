"""Collects the boundary terms of L."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from scg.compiler.analysis.terms import total
from scg.compiler.estimation.counterfactuals import work
from scg.compiler.estimation.sample_site import leave_one_out_mean, zero_with_slope_of
from scg.compiler.estimation.zero_probabilities import ZeroProbability, find_zero_probabilities
from scg.compiler.request import Request
from scg.compiler.thresholds.coupled import coupled_term
from scg.compiler.thresholds.fallback import Fallback
from scg.compiler.thresholds.formulas import Formulas
from scg.compiler.thresholds.integrated import integrated_terms
from scg.compiler.thresholds.paths import Path, movers
from scg.compiler.thresholds.searched import Margins, searched_term
from scg.compiler.thresholds.selection import Thresholds
from scg.compiler.thresholds.split import Split, by_carrier, links
from scg.compiler.thresholds.surfaces import Surface
from scg.compiler.thresholds.watches import narrow_bands, roots_near_ends, unseen_crossings
from scg.compiler.thresholds.windows import WINDOW
from scg.graph.declarations import Stochastic, stack_steps
from scg.ir.expr import Expr, derived_from
from scg.ir.flow import Flow
from scg.ir.ops import elementwise as ew
from scg.ir.ops.markers import detach


class BoundaryTerm(NamedTuple):
    """What some surfaces of one carrier add to L."""

    node: Stochastic
    jumps: Sequence[Expr]
    method: str  # in words
    terms: Sequence[Expr]
    watched: Sequence[ZeroProbability]
    overruns: Sequence[tuple[Expr, Expr]] = ()  # see `Reevaluation`
    work: int = 0  # the elements that it adds to a sample


def boundary_terms(
    thresholds: Thresholds, detached: Collection[Stochastic], varying: set[Expr]
) -> Iterator[BoundaryTerm]:
    """Yield the terms of the solved jumps that the gradient passes, which is through the `varying` expressions."""
    formulas, facts = thresholds.formulas, thresholds.facts
    if formulas is None:
        return

    def moves(surface: Surface) -> bool:
        formulas.start_again()
        return not varying.isdisjoint(formulas.expressions(surface.piece.margin))

    overruns = [flag for flag in facts.checks.cut_short if flag in facts.checks.overruns]
    weights = np.random.default_rng(0)

    def uneven(watched: Iterable[ZeroProbability]) -> list[ZeroProbability]:
        """The call sums their derivatives, which must not cancel, as those of `x > 0` and `x < 0` would."""
        return [x._replace(scaled=x.scaled * weights.uniform(1, 2, x.scaled.shape)) for x in watched]

    for solved in thresholds.integrated:
        for k, own in enumerate(x for x in solved.surfaces if moves(x.surface)):
            node = own.surface.carrier.node
            with derived_from(own.jump):
                terms = integrated_terms(formulas, own, solved, node not in detached, facts.request.order)
                bands = [] if k else narrow_bands(formulas, [x.surface for x in solved.surfaces], own.jump)
                watched = uneven([*unseen_crossings(formulas, own.surface, own.jump), *bands])
            yield BoundaryTerm(node, [own.jump], "integrated out", terms, watched, work=8 * solved.term.size)
    for group in thresholds.coupled:
        if any(moves(surface) for _, surface in group.surfaces):
            jumps = list(dict.fromkeys(jump for jump, _ in group.surfaces))
            with derived_from(jumps[0]):
                found = coupled_term(formulas, group, group.node not in detached, overruns)
                watched = uneven(x for jump, own in group.surfaces for x in unseen_crossings(formulas, own, jump))
                watched += uneven(x for jump, own in group.surfaces for x in narrow_bands(formulas, [own], jump))
            some = f", at {found.picked} places picked by their density" * (found.picked < found.among)
            some = f", for {WINDOW} steps everywhere, and to the end{some[1:]}" if found.has_windows else some
            method = f"both sides are run on the same noise{some}"
            yield BoundaryTerm(
                group.node, jumps, method, [found.term], watched + found.watched, found.overruns, found.work
            )
    if fallback := thresholds.fallback:
        jumps = [*fallback.searched, *fallback.split]
        if any(x in varying for jump in jumps for x in jump.args):
            with derived_from(jumps[0]):
                made = list(_fallback_terms(formulas, fallback, facts.request, detached, varying, overruns))
            yield from (x._replace(watched=uneven(x.watched)) for x in made)


def _fallback_terms(
    formulas: Formulas,
    fallback: Fallback,
    request: Request,
    detached: Collection[Stochastic],
    varying: set[Expr],
    overruns: Sequence[Expr],
) -> Iterator[BoundaryTerm]:
    graph, cost = formulas.graph, total(fallback.terms, request.dtype)
    own = {(x.value, x.is_periodic): x for margins in fallback.searched.values() for x in margins}
    margins = Margins(graph, list(own.values())) if own else None
    needed, at_kinks, watched = Flow([cost]).upstream([cost]), list[Expr](), list[ZeroProbability]()
    each = work(needed)
    if request.order > 1:
        scored = [node for node in detached if node.expr in needed]
        weight, moving = _likelihood_ratio(scored, request), [margins.all] if margins else []
        at_kinks, watched = [*moving, cost * weight], find_zero_probabilities(graph, scored, set(), varying)
    if surfaces := [x for own in fallback.split.values() for x in own]:
        split, carriers = Split(formulas, surfaces, next(iter(fallback.split))), by_carrier(surfaces)
        moved_weight = _likelihood_ratio([x for x in scored if x not in carriers], request) * ew.exp(split.log_weight)
        *moving, moved_cost, moved_weight = split.moved([*moving, cost, moved_weight])
        at_kinks, each = [*moving, moved_cost * moved_weight], each * (2 + links(formulas, surfaces))
        has_others = not request.scheme.needs_plan and request.samples >= request.scheme.min_for_leave_one_out
        baseline = detach(leave_one_out_mean(cost)) if has_others else 0.0
        # L already holds these costs, with draws that do not move. This term takes them out again.
        terms = [(moved_cost - baseline) * moved_weight - (cost - baseline) * weight]
        watched += split.watched
        watched += [x for jump, own in fallback.split.items() for y in own for x in unseen_crossings(formulas, y, jump)]
        for node in carriers:
            jumps = [jump for jump, own in fallback.split.items() if node in by_carrier(own)]
            method = "the draw moves so that it stays on its side"
            yield BoundaryTerm(node, jumps, method, terms, watched, work=each * len(terms))
            terms, watched = [], []
    if margins:
        jumps = list(fallback.searched)
        path = Path(graph, movers(graph, (x for jump in jumps for x in jump.args)))
        found = searched_term(path, margins, cost, overruns, jumps[0], at_kinks)
        watched += [x for jump, surface in fallback.fixed for x in roots_near_ends(formulas, surface, jump)]
        method = "searched for along a random path through the noise"
        yield BoundaryTerm(
            path.nodes[-1], jumps, method, [found.term], watched + found.watched, found.overruns, 6 * each
        )


def _likelihood_ratio(nodes: Iterable[Stochastic], request: Request) -> Expr:
    """Return 1, with the derivatives of the nodes' joint density over its value."""
    return ew.exp(zero_with_slope_of(total([stack_steps(x.log_density, x.scope) for x in nodes], request.dtype)))
