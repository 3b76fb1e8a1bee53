"""Boundary terms for jumps that cannot be solved: a numerical search along a random path through the noise.

A sample halves its path again and again. It keeps a half at random, and prefers one in which a margin changes its sign.
Any half may be kept, so each crossing has a known and positive probability of being found, even one of a close pair.
The gap there, over that probability, is unbiased. No margin need be monotone, or have a formula.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scg.compiler.analysis.terms import total
from scg.compiler.estimation.sample_site import zero_with_slope_of
from scg.compiler.estimation.zero_probabilities import ZeroProbability
from scg.compiler.thresholds.margins import Margin
from scg.compiler.thresholds.paths import LENGTH, Path
from scg.compiler.thresholds.watches import drifting_ties, in_many_samples
from scg.compiler.transforms.differentiate import is_zero
from scg.compiler.transforms.stable_derivatives import stable_vjp
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import BOOL, INT, Expr, constant
from scg.ir.ops import elementwise as ew
from scg.ir.ops.lookup import positions
from scg.ir.ops.loops import AT_STEP, LAST, LoopId, carry, make_loop, stack, step_number
from scg.ir.ops.markers import detach
from scg.ir.ops.noise import Noise, call_key
from scg.ir.ops.shapes import concatenate, full, reshape

HALVINGS = 26  # which leave a piece of 5e-8 standard deviations, over which a slope still has eight digits
_WIDTH = LENGTH / 2**HALVINGS
_LEAST_ODDS = 0.15 * 0.6 ** np.arange(HALVINGS) + 1e-3  # at each halving, of a half with no sign of a crossing
_MOST_COUNTED = 4  # crossings of one rounding in one half
# Over `_FAR` pieces a square root changes at least 64 times as much as over one, and a logarithm about 12 times.
_FAR, _STEEP = 4096, 32
_DRIFT = 1e-5  # the gain on a drift, whose slopes are differences
_UNBOUNDED = (
    "a threshold guards a function that grows without bound on its edge, as a logarithm does, or nearly so. Draw its "
    "argument from a distribution that holds {param}, and test that draw"
)
_TURNS_NAN = "what a threshold tests turns NaN, at a place that is not known. Keep that argument inside its domain"
_ROUGH = (
    "a threshold is searched for, but it changes its side again and again within 10⁻⁷ of the noise's spread, as it "
    'does after chaos or where rounding decides it. Put {param} inside a distribution, with estimator="score"'
)


class SearchedTerm(NamedTuple):
    term: Expr  # of L
    watched: list[ZeroProbability]
    overruns: list[tuple[Expr, Expr]]  # see `Reevaluation`


def searched_term(
    path: Path,
    margins: "Margins",
    cost: Expr,
    overruns: Sequence[Expr],
    jump: Expr,
    at_kinks: Sequence[Expr] = (),
) -> SearchedTerm:
    """Return the term of L for the breaks of a cost. `overruns` are the flags of the loops with no length.

    For second derivatives, all breaks must be kinks. `at_kinks` then holds the margins and the cost with the
    derivatives that they have in L, including those of the scores.
    """
    name, dtype = path.nodes[-1].name, cost.dtype
    start, probability = _descend(path, margins, name)

    def around(*pieces: int) -> Expr:
        return start + constant(_WIDTH * np.array(pieces), dtype)

    sides, costs, *rest = path.at(around(0, 1), [margins.all, cost, *overruns, *at_kinks])
    outer, outer_costs = path.at(around(-1, 2, -_FAR, _FAR), [margins.all, cost])
    root = _Root(margins, detach(sides), detach(outer))
    (nudged,) = path.at(around(0, 1), [margins.all], with_offsets=True)
    gradients = stable_vjp([root.margin(nudged)], [constant(1, dtype)], path.offsets)
    norm = detach(ew.sqrt(total([g * g for g in gradients if not is_zero(g)], dtype)))
    is_found = root.is_chosen.any() & (norm > 0)
    gap = detach(costs[1] - costs[0])
    if at_kinks:  # The gap is 0, and grows with the parameters. The strip that changes its side has half of it.
        sides, weighted = rest[-2:]
        gap = 0.5 * zero_with_slope_of(weighted[1] - weighted[0])
    flux = ew.where(is_found, zero_with_slope_of(root.margin(sides)) / norm, 0.0)
    # The path meets a surface at the rate of its density times the margin's mean speed, which is √(2/π) · norm.
    weight = detach(np.sign(root.slope) / (probability * LENGTH * math.sqrt(2 / math.pi)))
    near, far = (np.abs(e - costs) for e in (outer_costs[:2], outer_costs[2:]))
    is_steep = in_many_samples(is_found & ((_STEEP * near > far) & (near > 1e-9 * np.abs(costs))).any(), dtype)
    is_rough = in_many_samples(root.is_rough, dtype)
    turns_nan = (np.isnan(sides[0]) != np.isnan(sides[1])).any() | (root.is_chosen.any() & np.isnan(norm))
    is_lost = in_many_samples(~is_found & turns_nan, dtype)
    watched = [
        ZeroProbability(is_lost, ew.where(is_lost, root.all_crossed(sides), 0.0), jump, _TURNS_NAN),
        drifting_ties(root.count > 1, ew.where(is_found, _DRIFT * root.drift(sides) / norm, 0.0), True, jump, name),
        ZeroProbability(is_steep, ew.where(is_steep, flux, 0.0), jump, _UNBOUNDED),
        ZeroProbability(is_rough, ew.where(is_rough, root.all_crossed(sides), 0.0), jump, _ROUGH),
    ]
    flags = [(flag, e.any()) for flag, e in zip(overruns, rest)]
    return SearchedTerm(flux * ew.where(is_found, weight * gap, 0.0), watched, flags)


class Margins:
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
        first, second = (self._by_kind(ew.floor(e) + ew.ceil(e), ew.sign(e)) for e in (x, y))
        count = np.minimum(ew.ceil(0.5 * np.abs(first - second)), _MOST_COUNTED)
        return ew.where(np.isnan(count), ew.cast(np.isnan(x) != np.isnan(y), x.dtype), count)

    def odds(self, start: Expr, middle: Expr, end: Expr, least: Expr) -> list[Expr]:
        """Return a positive score for each half. It rises with the crossings that show, and with any that may hide."""
        first, second = np.abs(middle - start), np.abs(end - middle)
        bend, reach = np.abs(start - 2 * middle + end) / (first + second), np.minimum(first, second)
        blur = 1e-6 * (first + second)  # so that rounding in a half that is flat decides nothing
        nearness = [np.square(reach / (reach + blur + 2 * np.abs(self.offset(x)))) for x in (start, middle, end)]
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


def _descend(path: Path, margins: Margins, name: str) -> tuple[Expr, Expr]:
    """Return the start of one piece of the path, and the probability with which it was picked."""
    context, dtype = path.graph.context, margins.all.dtype
    step = step_number(LoopId(HALVINGS), context)
    (ends,) = path.at(constant([0, LENGTH], dtype), [margins.all])
    inits = [constant(0, dtype), constant(1, dtype), detach(ends[0]), detach(ends[1])]
    variables = [carry(step.attr.loop_id, k, e.shape, dtype, context) for k, e in enumerate(inits)]
    time, probability, start, end = variables
    uniforms = Noise((name, "search"), call_key(context)).uniform((HALVINGS,))
    schedule = constant(LENGTH / 2 * 0.5 ** np.arange(HALVINGS), dtype), constant(_LEAST_ODDS, dtype), uniforms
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

    Its methods take all margins at both ends of that piece, and read each on a side on which it is not flat.

    Attributes:
        slope: The chosen margin's change over one piece.
        count: How many margins pass a break here.
        is_rough: Whether one does in a neighbouring piece too.
    """

    def __init__(self, margins: Margins, sides: Expr, outer: Expr) -> None:
        slopes = [ew.where(np.isnan(e), 0.0, e) for e in (sides[0] - outer[0], outer[1] - sides[1])]
        is_steeper = np.abs(slopes[1]) > 1.5 * np.abs(slopes[0])  # not at a tie, which rounding would decide
        self._is_after = is_steeper | np.isnan(sides[0])
        self._slopes = ew.where(self._is_after, slopes[1], slopes[0])
        self._is_crossed = margins.crossings(sides[0], sides[1]) > 0
        self._is_root = self._is_crossed & (np.abs(sides[1] - sides[0]) < 8 * np.abs(self._slopes))
        size = len(self._slopes)
        self._uneven = constant(np.random.default_rng(0).uniform(1, 2, size), sides.dtype)  # so that no two cancel
        self.is_chosen = positions(size, -1) == ew.where(self._is_root, positions(size, -1), size).min()
        self.slope = ew.where(self.is_chosen, self._slopes, 0.0).sum()
        self.count = ew.cast(self._is_root, INT).sum()
        self.is_rough = (margins.crossings(outer[0], sides[0]) + margins.crossings(sides[1], outer[1])).sum() > 0

    def _values(self, sides: Expr) -> Expr:
        return ew.where(self._is_after, sides[1], sides[0])

    def margin(self, sides: Expr) -> Expr:
        return ew.where(self.is_chosen, self._values(sides), 0.0).sum()

    def drift(self, sides: Expr) -> Expr:
        """Return a sum of the other roots' distances from the chosen one, in the units of its margin."""
        distances = self._values(sides) * (self.slope / self._slopes) - self.margin(sides)
        return ew.where(self._is_root, self._uneven * distances, 0.0).sum()

    def all_crossed(self, sides: Expr) -> Expr:
        return ew.where(self._is_crossed, self._uneven * self._values(sides), 0.0).sum()
