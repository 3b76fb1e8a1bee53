"""Second derivatives at steps: each carrier moves with the parameters so that it stays between the same two roots.

It keeps its quantile within that cell, and the sample is weighted by the cell's probability. No sample then crosses a
step, so derivatives of any order are pathwise. A root may depend on earlier carriers, which have moved too. So the
roots are computed again from the moved draws, once for each link in the longest such chain.
"""

import functools
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from scg.compiler.analysis.smoothness import Smoothness
from scg.compiler.analysis.terms import total
from scg.compiler.estimation.zero_probabilities import ZeroProbability
from scg.compiler.thresholds.carriers import Coordinate
from scg.compiler.thresholds.copies import with_values
from scg.compiler.thresholds.dependence import NONE
from scg.compiler.thresholds.formulas import Formulas
from scg.compiler.thresholds.second_order import has_smooth_root
from scg.compiler.thresholds.surfaces import Surface
from scg.compiler.thresholds.tables import Table
from scg.compiler.thresholds.watches import NARROW, drifting_ties, roots_near_ends
from scg.distributions.base import is_infinite
from scg.distributions.degenerate import structural_zeros
from scg.graph.declarations import Stochastic, at_steps, stack_steps
from scg.ir.expr import Expr, argument, derived_from, topological_order
from scg.ir.flow import differentiable
from scg.ir.ops import elementwise as ew
from scg.ir.ops.loops import LAST, LoopId, carry, make_loop, step_number
from scg.ir.ops.markers import STOCHASTIC, detach
from scg.ir.ops.shapes import concatenate, reshape

MOST_LINKS = 64  # Time and memory grow with their square.


def by_carrier(surfaces: Sequence[Surface]) -> dict[Stochastic, list[Surface]]:
    found: dict[Stochastic, list[Surface]] = {}
    for surface in surfaces:
        found.setdefault(surface.carrier.node, []).append(surface)
    return found


def links(formulas: Formulas, surfaces: Sequence[Surface]) -> int:
    """Return a bound on the length of a chain of roots, each of which depends on the carrier of the one before."""
    count = 0
    for node in by_carrier(surfaces):
        numbers = (formulas.latest(leaf, node).ravel() for x in surfaces for leaf in formulas.leaves(x.margin))
        count += len(np.unique(np.concatenate([[NONE], *numbers]))) - 1
    return count


def split_conflicts(
    formulas: Formulas, smoothness: Smoothness, node: Stochastic, surfaces: Sequence[Surface], needed: Collection[Expr]
) -> Iterator[str]:
    """Yield each reason why a node cannot be kept between its roots. The costs are made of what is `needed`."""
    flow, continuous, own = formulas.graph.flow, smoothness.jumps.continuous, by_carrier(surfaces)[node]
    if not all(isinstance(x.carrier, Coordinate) and x.carrier.has_cdf for x in own):
        yield f"{node.name!r} has no distribution function"
    if any(structural_zeros(x) is not None for x in node.distribution.dispersions):
        yield f"a part of {node.name!r} may be a point mass"
    moved = flow.downstream(
        [node.expr],
        lambda e, i: differentiable(e, i) and not (e.op is STOCHASTIC and smoothness.stops_taint(smoothness.nodes[e])),
    )
    in_own_density = flow.upstream([node.log_prob], lambda e, i: e.op is not STOCHASTIC)
    for jump in smoothness.breaks.keys() - smoothness.solved.keys():
        if not moved.isdisjoint(jump.args) and (jump in needed or jump not in in_own_density):
            yield f"{node.name!r} also reaches a jump that cannot be solved"
    # Where other noise takes a root across another, or across an end of the support, a cell opens that no sample shows.
    ends = [x for x in node.distribution.bounds() if not is_infinite(x)]
    noisy = [x for x in own if any(e in continuous for e in formulas.expressions(x.margin))]
    if any(isinstance(x, Expr) and x in continuous for x in ends) or (ends and noisy):
        yield f"other draws may take its root across an end of the support of {node.name!r}"
    table = Table(formulas, node, own, ())
    positions, counts = np.unique(table.positions, return_counts=True)
    for x in noisy:
        used = np.broadcast_to(x.carrier.position, x.piece.shape)[np.broadcast_to(x.piece.mask, x.piece.shape)]  # type: ignore[attr-defined]
        if not has_smooth_root(x) or np.isin(used, positions[counts > 1]).any():
            yield f"other draws may take two roots in {node.name!r} across each other"
    order = list(formulas.graph.stochastic)
    for surface in own:
        before = flow.upstream(e for e in formulas.expressions(surface.margin) if e in flow.users)
        for other in (x for x in by_carrier(surfaces) if x is not node and x.expr in before):
            is_earlier = order.index(other) < order.index(node) or (node.scope and other.scope == node.scope)
            is_late = other.scope and surface.carrier.element.carries_passed  # type: ignore[attr-defined]
            if not is_earlier or is_late or other in surface.piece.skipped:
                yield f"the roots in {node.name!r} and in {other.name!r} may depend on each other"


class Split:
    """Moves the carriers of some surfaces.

    Attributes:
        log_weight: Zero, with the derivatives of the logarithm of the cells' probability. It needs `moved`.
        watched: Roots that lie too close to each other, or to an end of the support.
    """

    def __init__(self, formulas: Formulas, surfaces: Sequence[Surface], jump: Expr) -> None:
        groups, self._links, self.watched = by_carrier(surfaces), links(formulas, surfaces), list[ZeroProbability]()
        cells = [self._cells(formulas, node, own, jump) for node, own in groups.items()]
        self._nearest = concatenate([e.ravel() for e in cells], 0)
        self._ends = argument(self._nearest.context, object(), self._nearest.shape, self._nearest.dtype)
        self._draws, weights, start = dict[Expr, Expr](), [], 0
        for node, e in zip(groups, cells):
            ends = reshape(self._ends[start : (start := start + e.size)], (2, *node.stacked_shape))
            with derived_from(node.expr):
                self._draws[node.expr], weight = _within(node, *(at_steps(ends[k], node.scope) for k in range(2)))
            weights.append(stack_steps(weight, node.scope))
        self.log_weight = total(weights, self._ends.dtype)

    def moved(self, roots: Sequence[Expr]) -> list[Expr]:
        """Return expressions with the same values, whose derivatives are those of the moved draws."""
        ends = self._nearest
        if self._links:
            step = step_number(LoopId(self._links), ends.context)
            variable = carry(step.attr.loop_id, 0, ends.shape, ends.dtype, ends.context)
            ends = LAST.make(make_loop(step, [(variable, ends, *self._given([self._nearest], variable))]), variable)
        return self._given(roots, ends)

    def _given(self, roots: Sequence[Expr], ends: Expr) -> list[Expr]:
        new: dict[Expr, Expr] = {}
        for e in topological_order(roots, lambda e: [self._draws[e]] if e in self._draws else e.args):
            with derived_from(e):
                new[e] = new[self._draws[e]] if e in self._draws else e.with_args([new[x] for x in e.args])
        return with_values([new[e] for e in roots], {self._ends: ends})

    def _cells(self, formulas: Formulas, node: Stochastic, surfaces: Sequence[Surface], jump: Expr) -> Expr:
        """Return the nearest root below each element of the draw, and then that above it. Infinity stands for none."""
        roots = [(x, root) for x in surfaces for root in x.roots_around_sample()]
        table = Table(formulas, node, [x for x, _ in roots], range(node.stacked_ndim))
        valid = [formulas.static(x.piece.mask) & x.carrier.can_be(root) for x, root in roots]
        values = table.of([ew.where(ok, root, 0.0) for ok, (_, root) in zip(valid, roots)])
        is_valid = table.of([ew.cast(ok, values.dtype) for ok in valid]) > 0
        offsets = detach(table.of([root - x.carrier.sampled for x, root in roots]))
        narrow = NARROW * detach(table.of([x.carrier.spread for x, _ in roots]))
        found = []
        for side in (-1, 1):
            distances = ew.where(is_valid & (side * offsets > 0), side * offsets, np.inf)
            least = distances.min(0)
            is_nearest = (distances == least) & (least < np.inf)
            nearest = ew.where(is_nearest, values, 0.0).sum(0) / np.maximum(ew.cast(is_nearest, values.dtype).sum(0), 1)
            found.append(ew.where(least < np.inf, nearest, side * np.inf)[None])
            if len(values) > 1:
                is_close = distances < least + narrow
                is_tied = is_close & (is_close.sum(0) > 1)
                self.watched.append(drifting_ties(is_tied, values - nearest, False, jump, node.name))
        self.watched += [x for surface in surfaces for x in roots_near_ends(formulas, surface, jump)]
        return concatenate(found, 0)


def _within(node: Stochastic, low: Expr, high: Expr) -> tuple[Expr, Expr]:
    """Return the draw at its quantile between two ends, and the logarithm of its weight."""
    distribution, sampled = node.distribution, detach(node.expr.args[0])
    cdf = functools.partial(distribution.plain_tail, upper=False, log=False)
    below, above = (
        ew.where(np.isfinite(end), cdf(ew.where(np.isfinite(end), end, sampled)), float(k))
        for k, end in enumerate((low, high))
    )
    probability, quantile = above - below, detach(cdf(sampled))
    # A sample so far out that its cell's probability rounds to 0 stays where it is.
    is_plain = detach(probability) > 0
    ratio = ew.where(is_plain, probability / detach(probability), 1.0)
    target = below + (quantile - detach(below)) * ratio
    density, draw = detach(ew.exp(distribution.log_prob_of_any_shape(sampled))), sampled
    for _ in range(2):  # Each of Newton's steps makes one more derivative right.
        error = target - cdf(draw)
        draw = draw + ew.where(is_plain & (density > 0), (error - detach(error)) / density, 0.0)
    return draw, ew.log(ratio)
