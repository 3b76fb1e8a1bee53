"""Collects the boundary terms of L."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from scg.compiler.estimation.zero_probabilities import ZeroProbability
from scg.compiler.thresholds.coupled import coupled_term
from scg.compiler.thresholds.integrated import integrated_terms
from scg.compiler.thresholds.searched import searched_term
from scg.compiler.thresholds.selection import Thresholds
from scg.compiler.thresholds.surfaces import Surface
from scg.compiler.thresholds.watches import narrow_bands, unseen_crossings
from scg.compiler.thresholds.windows import WINDOW
from scg.graph.declarations import Stochastic
from scg.ir.expr import Expr, derived_from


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
    if (searched := thresholds.searched) and any(x in varying for jump in searched.jumps for x in jump.args):
        with derived_from(searched.jumps[0]):
            result = searched_term(formulas.graph, searched, list(detached), facts.request.order, overruns)
        method = "searched for along a random path through the noise"
        yield BoundaryTerm(
            searched.nodes[-1], searched.jumps, method, [result.term], result.watched, result.overruns, result.work
        )
