"""Boundary terms for jumps that reach many elements or later steps: two continuations on common random numbers.

The gap at one surface takes two more evaluations of the costs. So a few surfaces are picked for each sample, in
proportion to their density, and the time stays linear in the steps. Elements on a plate axis are picked side by side.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from scg.compiler.analysis.influence import Influence, aligned
from scg.compiler.estimation.counterfactuals import CHUNK_WORK, Counterfactuals, entry
from scg.compiler.estimation.zero_probabilities import ZeroProbability
from scg.compiler.thresholds import algebra, indices
from scg.compiler.thresholds.carriers import Coordinate
from scg.compiler.thresholds.copies import with_values
from scg.compiler.thresholds.crossing import Crossing, crossings
from scg.compiler.thresholds.formulas import Formulas, Unsolvable
from scg.compiler.thresholds.surfaces import Surface
from scg.compiler.thresholds.tables import Table
from scg.compiler.thresholds.watches import drifting_ties
from scg.compiler.thresholds.windows import forgetting_carries, windows
from scg.graph.declarations import Stochastic, at_steps
from scg.ir.expr import INT, Expr, Shape, argument, constant
from scg.ir.flow import Flow
from scg.ir.ops import elementwise as ew
from scg.ir.ops.lookup import gather, positions
from scg.ir.ops.loops import LOOP, STACK, TOTAL, Loop
from scg.ir.ops.markers import detach
from scg.ir.ops.noise import Noise, call_key
from scg.ir.ops.reductions import cumsum
from scg.ir.ops.shapes import broadcast, concatenate, reshape

PICKS = 8  # surfaces for each sample, if there are more
_PICKS_AFTER_WINDOWS = 4
_CLOSED = 1e-3  # the relative importance of a surface whose sides seem to have met within its window
_BY_PROBABILITY = 0.125  # the share of the picks that goes by the roots' probability, whatever the margins' units


@dataclass(frozen=True, eq=False)
class Coupled:
    """The surfaces that one draw carries, each with its jump, and the cost terms that those reach."""

    node: Stochastic
    surfaces: Sequence[tuple[Expr, Surface]]
    terms: Sequence[Expr]
    whole_costs: Sequence[Expr] = ()  # that hold those terms and no other jump, if there are such


class CoupledTerm(NamedTuple):
    term: Expr  # of L
    picked: int  # surfaces, for each sample and each element along the plate axes
    among: int
    has_windows: bool
    watched: list[ZeroProbability]
    overruns: list[tuple[Expr, Expr]]  # see `Reevaluation`
    work: int


class _Root(NamedTuple):
    """An array of surfaces, at one of their roots."""

    surface: Surface
    carrier: Coordinate
    crossing: Crossing
    is_taken: Expr  # a formula in the carrier's variable: whether the surface's branch is taken


def coupled_term(formulas: Formulas, coupled: Coupled, is_pathwise: bool, overruns: Sequence[Expr]) -> CoupledTerm:
    """Return the term of L for all surfaces of one draw. `overruns` are the flags of the loops with no length."""
    node, roots = coupled.node, []
    for _, surface in coupled.surfaces:
        assert isinstance(surface.carrier, Coordinate)
        is_taken = _is_taken(surface)
        found = crossings(formulas, surface, is_pathwise, [other for _, other in coupled.surfaces])
        roots += [_Root(surface, surface.carrier, x, is_taken) for x in found]
    influence = Influence(coupled.terms)
    links = influence.plate_axes(node, node.expr)
    plates = sorted(set.intersection(*(set(own) for own in links.values())))
    table = Table(formulas, node, [root.surface for root in roots], plates)

    importances = detach(_importances(table, roots))
    tables = [
        table.of([getattr(root.crossing, name) for root in roots]) for name in ("root", "nudge", "flux", "weight")
    ]
    known, picks, control = constant(np.zeros(importances.shape), importances.dtype), PICKS, list[Expr]()
    is_one_per_step = np.array_equal(table.positions, np.arange(math.prod(node.stacked_shape))[:, None])
    if is_one_per_step and coupled.whole_costs and (carries := forgetting_carries(node, coupled.whole_costs)):
        points = (detach(tables[0] + side * tables[1])[:, 0] for side in (1, -1))
        gaps, is_open = (e[:, None] for e in windows(node, coupled.whole_costs, carries, *points))
        known, picks = detach(ew.where(importances > 0, gaps, 0.0)), _PICKS_AFTER_WINDOWS
        importances *= ew.where(is_open, constant(1, known.dtype), _CLOSED)
        control = [(tables[2] * detach(ew.where(importances > 0, tables[3] * known, 0.0))).sum()]
    pick, inverse_probability = _pick(node, importances, picks)
    point, nudge, flux, weight = map(pick, tables)
    is_real = inverse_probability > 0
    position = ew.where(is_real, pick(constant(table.positions, INT)), -1)
    sides = detach(concatenate([point + nudge, point - nudge], 0))
    terms = [(influence.terms[k], own) for k, own in links.items()]
    if coupled.whole_costs and not plates:  # A loop can sum these as it runs, and keep no steps.
        terms = [(_summed(cost), {}) for cost in coupled.whole_costs]
    costs, flags, work = _costs_at(node, terms, plates, concatenate([position] * 2, 0), sides, overruns)
    picks = len(position)
    gap, watched = (costs[:picks] - costs[picks:] - pick(known)) * inverse_probability * weight, list[ZeroProbability]()
    if table.shares_carriers:
        count, watched = _coinciding(formulas, coupled, roots, table, position, point, nudge)
        gap = gap / np.maximum(count, 1)
    term = sum(control, (flux * detach(ew.where(is_real, gap, 0.0))).sum())
    return CoupledTerm(term, picks, len(table.positions), bool(control), watched, list(zip(overruns, flags)), work)


def _importances(table: Table, roots: Sequence[_Root]) -> Expr:
    """Return the table of the flux that each root would have if a parameter shifted its margin.

    A parameter may as well shift the root, so some importance goes by that. Else a margin in small units would take
    all picks from one in large units.
    """
    densities = []
    for _, carrier, crossing, is_taken in roots:
        sides = (algebra.substitute(is_taken, carrier.variable, crossing.root + k * crossing.nudge) for k in (1, -1))
        is_counted = crossing.is_valid & functools.reduce(ew.bitwise_or, sides)
        densities.append((is_counted, carrier.density(crossing.root) * crossing.weight, carrier.spread, crossing.slope))
    by_margin = table.of([ew.where(is_counted, x / np.abs(slope), 0) for is_counted, x, _, slope in densities])
    units = {(spread, ew.absolute(slope)) for _, _, spread, slope in densities}
    if len(units) == 1 and all(table.formulas.emit(e).size == 1 for pair in units for e in pair):
        return by_margin
    by_root = table.of([ew.where(is_counted, x * spread, 0) for is_counted, x, spread, _ in densities])
    total = by_root.sum(0)
    return by_margin + by_root * ew.where(total > 0, _BY_PROBABILITY * by_margin.sum(0) / total, 0.0)


def _summed(cost: Expr) -> Expr:
    return TOTAL.make(cost.args[0], _summed(cost.args[1])) if cost.op is STACK else cost.sum()


def _is_taken(surface: Surface) -> Expr:
    """A condition that is no scalar formula is left out. Where it fails, the two continuations are the same."""
    is_taken = constant(True, np.dtype(bool))
    for condition in surface.piece.conditions:
        try:
            is_taken &= surface.carrier.isolate([condition])[0]
        except Unsolvable:
            continue
    return is_taken


def _pick(node: Stochastic, importance: Expr, picks: int) -> tuple["functools.partial[Expr]", Expr]:
    """Pick candidates by systematic sampling. Return what takes them from a table, and the weight of each."""
    dtype, (candidates, cells) = importance.dtype, importance.shape
    if candidates <= picks:
        return functools.partial(lambda table: table), ew.cast(importance > 0, dtype)
    running = cumsum(importance, 0)
    total = running[-1:]
    offset = ew.cast(Noise((node.name, "threshold"), call_key(node.expr.context)).uniform((cells,)), dtype)
    levels = (ew.cast(positions(picks, -2), dtype) + offset) * (total / picks)
    chosen = np.minimum((running[None] <= levels[:, None]).sum(1), candidates - 1)
    pick = functools.partial(gather, index=chosen, axis=0)
    own = pick(importance)
    return pick, ew.where(own > 0, total / (picks * own), 0.0)


def _costs_at(
    node: Stochastic,
    linked: Sequence[tuple[Expr, dict[int, int]]],
    plates: Sequence[int],
    position: Expr,
    point: Expr,
    overruns: Sequence[Expr],
) -> tuple[Expr, list[Expr], int]:
    """Return each cell's cost for each row of points, each of which replaces the element at its position.

    Each cost term is `linked` to the plate axes as `Influence.plate_axes` says.
    """
    shape, context, steps = node.stacked_shape, node.expr.context, len(node.scope)
    rows, terms = len(point), [term for term, _ in linked]
    per_cell = (rows, *(size if a in plates else 1 for a, size in enumerate(shape)))
    actual = {argument(context, object(), per_cell, e.dtype): reshape(e, per_cell) for e in (position, point)}
    own = constant(0, INT)
    for a, size in enumerate(shape):
        own = own * size + (Loop.of(node.scope[a].loop).step if a < steps else positions(size, a - len(shape)))

    def value_at(k: Expr) -> Expr:
        in_step = []
        for table in actual:
            row = entry(table, k)
            for a, frame in enumerate(node.scope):
                row = at_steps(row, (frame,)) if a in plates else row[0]
            in_step.append(row)
        return ew.where(own == in_step[0], in_step[1], node.expr)

    def summarise(results: list[Expr]) -> list[Expr]:
        parts = [
            aligned(e, {0: 0} | {a + 1: own_links[a] + 1 for a in plates}, len(shape) + 1)
            for e, (_, own_links) in zip(results, linked)
        ]
        return [sum(parts[1:], parts[0]), *results[len(terms) :]]

    reached = Flow([*terms, *overruns]).downstream([node.expr])
    counterfactuals = Counterfactuals(
        [*terms, *overruns], node.expr, lambda e: not (e.loops or e.op is LOOP or e in reached)
    )
    own_loops = {frame.loop_id for frame in node.scope}
    costs, *flags = with_values(counterfactuals.each(rows, value_at, summarise), actual, own_loops)
    work = min(rows * counterfactuals.work, max(counterfactuals.work, CHUNK_WORK))
    return reshape(broadcast(costs, per_cell), point.shape), [e.any() for e in flags], work


def _coinciding(
    formulas: Formulas,
    coupled: Coupled,
    roots: Sequence[_Root],
    table: Table,
    position: Expr,
    point: Expr,
    nudge: Expr,
) -> tuple[Expr, list[ZeroProbability]]:
    """Count the surfaces between the two sides of each pick. They share its gap, if they move together."""
    counts, drifts = [], []
    for k, (root, cells, own) in enumerate(zip(roots, table.own_cells, table.own_positions)):
        surface, x, shape = root.surface, root.carrier.variable, root.surface.piece.shape

        def spread(e: Expr, cells: np.ndarray = cells, shape: Shape = shape) -> Expr:
            picks = indices.along(len(e), -len(shape) - 1)
            return indices.take(e, (picks, cells.reshape(shape)))

        def at(formula: Expr, e: Expr, x: Expr = x) -> Expr:
            return formulas.emit(formula, {x: spread(e)})

        side = ew.floor(surface.margin) if surface.piece.is_periodic else surface.margin > 0
        above, below = point + nudge, point - nudge
        is_first_root = not k or roots[k - 1].surface is not surface
        is_crossed = (at(side, above) != at(side, below)) & (at(root.is_taken, above) | at(root.is_taken, below))
        is_crossed &= np.isfinite(at(surface.margin, above) + at(surface.margin, below)) & is_first_root
        is_crossed &= spread(position) == own.reshape(shape)
        slope = detach(at(algebra.tangent(surface.margin, {x: constant(1, x.dtype)}), point))
        density = detach(at(root.carrier.density(x), point))
        uneven = constant(np.random.default_rng(k).uniform(1, 2, shape), x.dtype)  # so that two drifts do not cancel
        drift = ew.where(is_crossed, uneven * density * at(surface.margin, point) / slope, 0.0)
        full_shape = (len(point), *shape)
        counts.append(reshape(broadcast(ew.cast(is_crossed, point.dtype), full_shape), (len(point), own.size)))
        drifts.append(reshape(broadcast(ew.cast(drift, point.dtype), full_shape), (len(point), own.size)))
    count, drift = (table.arranged(arrays).sum(1) for arrays in (counts, drifts))
    may_be_chance = any(root.surface.has_other_noise for root in roots)
    return count, [drifting_ties(count > 1, drift, may_be_chance, coupled.surfaces[0][0], coupled.node.name)]
