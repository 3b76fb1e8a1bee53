"""Boundary terms for jumps that cannot be solved: a numerical search along a random path through the noise.

A sample halves its path again and again. It keeps a half at random, and prefers one in which a margin changes its sign.
Any half may be kept, so each crossing has a known and positive probability of being found, even one of a close pair.
The gap there, over that probability, is unbiased. No margin need be monotone, or have a formula.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from scg.compiler.analysis.terms import total
from scg.compiler.estimation.counterfactuals import work
from scg.compiler.estimation.zero_probabilities import ZeroProbability
from scg.compiler.thresholds.margins import Margin
from scg.compiler.thresholds.paths import LENGTH, Path
from scg.compiler.thresholds.watches import drifting_ties, in_many_samples
from scg.compiler.transforms.differentiate import is_zero, vjp
from scg.graph.declarations import Stochastic, stack_steps
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import BOOL, INT, Expr, constant
from scg.ir.flow import Flow
from scg.ir.ops import elementwise as ew
from scg.ir.ops.lookup import positions
from scg.ir.ops.loops import AT_STEP, LAST, LoopId, carry, make_loop, stack, step_number
from scg.ir.ops.markers import detach
from scg.ir.ops.noise import Noise, call_key
from scg.ir.ops.shapes import concatenate, full, reshape

HALVINGS = 26  # which leave a piece of 5e-8 standard deviations, over which a slope still has eight digits
_WIDTH = LENGTH / 2**HALVINGS
_LEAST_ODDS, _DECAY = 0.15, 0.6  # of a half that shows no sign of a crossing; and their factor for each halving
_MOST_COUNTED = 4  # crossings of one rounding in one half
# Over `_FAR` pieces a square root changes at least 64 times as much as over one, and a logarithm about 12 times.
_FAR, _STEEP = 4096, 32
_DRIFT = 1e-5  # the gain on a drift, whose slopes are differences
_UNBOUNDED = (
    "a threshold guards a function that grows without bound on its edge, as a logarithm does, or nearly so. Draw its "
    "argument from a distribution that holds {param}, and test that draw"
)
_ROUGH = (
    "a threshold is searched for, but it changes its side again and again within 10⁻⁷ of the noise's spread, as it "
    'does after chaos or where rounding decides it. Put {param} inside a distribution, with estimator="score"'
)


@dataclass(frozen=True, eq=False)
class Searched:
    """The cost terms that an unsolvable jump reaches, with all their jumps."""

    terms: Sequence[Expr]
    jumps: Sequence[Expr]
    margins: Sequence[Margin]
    nodes: Sequence[Stochastic]  # whose noise moves those


class SearchedTerm(NamedTuple):
    term: Expr  # of L
    watched: list[ZeroProbability]
    overruns: list[tuple[Expr, Expr]]  # see `Reevaluation`
    work: int


def searched_term(
    graph: FrozenGraph, searched: Searched, detached: Sequence[Stochastic], order: int, overruns: Sequence[Expr]
) -> SearchedTerm:
    """Return the term of L. For second derivatives, all the jumps must be kinks."""
    path, margins, dtype = Path(graph, searched.nodes), _Margins(graph, searched.margins), graph.context.dtype
    start, probability = _descend(path, margins, searched.nodes[0].name)
    cost = total(searched.terms, dtype)
    scores = total(_log_densities(graph, searched, detached) if order > 1 else [], dtype)

    def around(*steps: int) -> Expr:
        return start + constant(_WIDTH * np.array(steps), dtype)

    sides, costs, scores, *flags = path.at(around(0, 1), [margins.all, cost, scores, *overruns], with_offsets=True)
    outer, outer_costs = path.at(around(-1, 2, -_FAR, _FAR), [margins.all, cost])
    root = _Root(margins, sides, detach(outer))
    gradients = vjp([root.margin], [constant(1, dtype)], path.offsets)
    norm = detach(ew.sqrt(total([g * g for g in gradients if not is_zero(g)], dtype)))
    is_found = root.is_chosen.any() & (norm > 0)
    # The path meets a surface at the rate of its density times the margin's mean speed, which is √(2/π) · norm.
    flux = ew.where(is_found, (root.margin - detach(root.margin)) / norm, 0.0)
    weight = detach(np.sign(root.slope) / (probability * LENGTH * math.sqrt(2 / math.pi)))
    if order == 1:
        gap = detach(costs[1] - costs[0])
    else:  # Across a kink the gap is 0, and grows with the parameters. The strip that changes its side has half of it.
        weighted = costs + detach(costs) * (scores - detach(scores))
        gap = 0.5 * (weighted[1] - weighted[0] - detach(weighted[1] - weighted[0]))
    jump, name = searched.jumps[0], searched.nodes[-1].name
    drift = ew.where(is_found, _DRIFT * root.drift / norm, 0.0)
    is_rough = in_many_samples(root.is_rough, dtype)
    near, far = (np.abs(e - costs) for e in (outer_costs[:2], outer_costs[2:]))
    is_steep = in_many_samples(is_found & ((_STEEP * near > far) & (near > 1e-9 * np.abs(costs))).any(), dtype)
    watched = [
        ZeroProbability(is_steep, ew.where(is_steep, flux, 0.0), jump, _UNBOUNDED),
        drifting_ties(root.count > 1, drift, True, jump, name),
        ZeroProbability(is_rough, ew.where(is_rough, root.crossed_margins, 0.0), jump, _ROUGH),
    ]
    moved = Flow([cost, margins.all]).downstream(node.expr for node in searched.nodes)
    term = flux * ew.where(is_found, weight * gap, 0.0)
    return SearchedTerm(term, watched, list(zip(overruns, (e.any() for e in flags))), 6 * work(moved))


def _log_densities(graph: FrozenGraph, searched: Searched, detached: Sequence[Stochastic]) -> list[Expr]:
    """Return those of the nodes that are not pathwise and follow a kink, so that their scores jump there."""
    after, needed = graph.flow.downstream(searched.jumps), Flow(searched.terms).upstream(searched.terms)
    return [stack_steps(x.log_density, x.scope) for x in detached if x.expr in needed and x.log_density in after]


class _Margins:
    """All margins, at all steps of their loops, as one vector."""

    def __init__(self, graph: FrozenGraph, margins: Sequence[Margin]) -> None:
        arrays = [_stacked(graph, ew.cast(x.value, graph.context.dtype)).ravel() for x in margins]
        self.all = concatenate(arrays, 0)
        self._is_periodic = np.repeat([x.is_periodic for x in margins], [e.size for e in arrays])

    def _by_kind(self, periodic: Expr, plain: Expr) -> Expr:
        return ew.where(self._is_periodic, periodic, plain) if self._is_periodic.any() else plain

    def offset(self, x: Expr) -> Expr:
        """Return how far each margin lies above the nearest value at which it breaks."""
        return self._by_kind(x - ew.rint(x), x)

    def crossings(self, x: Expr, y: Expr) -> Expr:
        """Return how many breaks lie between two values of each margin. To reach one counts as crossing it."""
        first, second = (self._by_kind(ew.floor(e) + ew.ceil(e), np.sign(e)) for e in (x, y))
        count = np.minimum(ew.ceil(0.5 * np.abs(first - second)), _MOST_COUNTED)
        return ew.where(np.isnan(count), ew.cast(np.isnan(x) != np.isnan(y), x.dtype), count)

    def odds(self, start: Expr, middle: Expr, end: Expr, least: Expr) -> list[Expr]:
        """Return a positive score for each half. It rises with the crossings that show, and with any that may hide."""
        first, second = np.abs(middle - start), np.abs(end - middle)
        bend, reach = np.abs(start - 2 * middle + end) / (first + second), np.minimum(first, second)
        nearness = [np.square(reach / (reach + 2 * np.abs(self.offset(x)))) for x in (start, middle, end)]
        found = []
        for k, half in enumerate(((start, middle), (middle, end))):
            hidden = np.square(4 * bend * (nearness[k] + nearness[k + 1]))
            found.append(ew.sqrt((self.crossings(*half) + ew.where(np.isnan(hidden), 0.0, hidden)).sum() + least**2))
        return found


def _stacked(graph: FrozenGraph, e: Expr) -> Expr:
    """Return e at all steps up to the one at which `until` holds, whose test may be the jump. Later ones are zero."""
    scope = graph.scope_of(e)
    for depth, frame in reversed(list(enumerate(scope))):
        e = stack(frame.loop, e)
        if frame.active is not None:
            was_active = concatenate([full((1,), True, BOOL), stack(frame.loop, frame.active)[:-1]], 0)
            for outer in scope[:depth]:
                was_active = was_active if outer.active is None else was_active & outer.active
            e = ew.where(reshape(was_active, e.shape[:1] + (1,) * (e.ndim - 1)), e, 0.0)
    return e


def _descend(path: Path, margins: _Margins, name: str) -> tuple[Expr, Expr]:
    """Return the start of one piece of the path, and the probability with which it was picked."""
    context, dtype = path.graph.context, margins.all.dtype
    step = step_number(LoopId(HALVINGS), context)
    (ends,) = path.at(constant([0, LENGTH], dtype), [margins.all])
    inits = [constant(0, dtype), constant(1, dtype), detach(ends[0]), detach(ends[1])]
    variables = [carry(step.attr.loop_id, k, e.shape, dtype, context) for k, e in enumerate(inits)]
    time, probability, start, end = variables
    levels = np.arange(HALVINGS)
    uniforms = Noise((name, "search"), call_key(context)).uniform((HALVINGS,))
    schedule = constant(LENGTH / 2.0 ** (levels + 1), dtype), constant(_LEAST_ODDS * _DECAY**levels, dtype), uniforms
    half, least, uniform = (AT_STEP.make(e, step) for e in schedule)
    middle = detach(path.at((time + half)[None], [margins.all])[0][0])
    left, right = margins.odds(start, middle, end, least)
    is_left = uniform * (left + right) < left
    updates = [
        ew.where(is_left, time, time + half),
        probability * ew.where(is_left, left, right) / (left + right),
        ew.where(is_left, start, middle),
        ew.where(is_left, middle, end),
    ]
    loop = make_loop(step, list(zip(variables, inits, updates)))
    return LAST.make(loop, time), LAST.make(loop, probability)


class _Root:
    """Finds a margin that passes its break within the last piece. Others may jump over theirs, as a result of it.

    Attributes:
        margin: Its value, on a side on which it is not flat.
        slope: Its change over one piece there.
        count: How many margins pass a break here.
        drift: The sum of the others' distances from it, in its own units.
    """

    def __init__(self, margins: _Margins, sides: Expr, outer: Expr) -> None:
        before, after = detach(sides[0]), detach(sides[1])
        slopes = [ew.where(np.isnan(e), 0.0, e) for e in (before - outer[0], outer[1] - after)]
        is_after = np.abs(slopes[1]) > np.abs(slopes[0])
        slope, value = ew.where(is_after, slopes[1], slopes[0]), ew.where(is_after, sides[1], sides[0])
        is_crossed = margins.crossings(before, after) > 0
        is_root = is_crossed & (np.abs(after - before) < 8 * np.abs(slope))
        number = positions(len(slope), -1)
        self.is_chosen = number == ew.where(is_root, number, len(slope)).min()
        self.margin, self.slope = (ew.where(self.is_chosen, e, 0.0).sum() for e in (value, slope))
        self.count = ew.cast(is_root, INT).sum()
        uneven = constant(np.random.default_rng(0).uniform(1, 2, slope.shape), slope.dtype)
        self.drift = ew.where(is_root, uneven * (value * (self.slope / slope) - self.margin), 0.0).sum()
        self.is_rough = (margins.crossings(outer[0], before) + margins.crossings(after, outer[1])).sum() > 0
        self.crossed_margins = ew.where(is_crossed, uneven * value, 0.0).sum()
