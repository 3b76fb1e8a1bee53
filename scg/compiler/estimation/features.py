"""What a critic predicts from: the state before a step, and the surprises of the step's draws.

Each feature is an array that broadcasts to the cells of Q̂ at one step. A cell is an element with costs of its own.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from scg.compiler.estimation.downstream import DownstreamCosts
from scg.compiler.estimation.images import CompilersScore
from scg.compiler.estimation.mean_field import importance
from scg.compiler.estimation.moments import has_moments, mean_of
from scg.distributions.base import family
from scg.distributions.discrete import Categorical
from scg.distributions.location_scale import Normal
from scg.distributions.positive import LogNormal
from scg.graph.declarations import Stochastic
from scg.ir.decompose.formulas import standardised, upcast
from scg.ir.expr import BITS, Expr, Shape, rewrite, topological_order
from scg.ir.ops.elementwise import as_expr, cast, log, where
from scg.ir.ops.host import BLACKBOX
from scg.ir.ops.loops import LOOP, Loop, LoopId, carry_parts
from scg.ir.ops.markers import STOCHASTIC, detach
from scg.ir.ops.shapes import broadcast, full, reshape, squeezed, transpose

_MOST_PER_ARRAY, _MOST_FEATURES = 8, 16  # of states, and of surprises. A larger array is summed along its axes.
_MOST_CROWDS = 3  # carries that get weights from the mean-field model, each of which runs it again


class Surprise(NamedTuple):
    """Features of a draw less its mean given all that precedes it, and the same features of that mean."""

    node: Stochastic
    deviations: list[Expr]
    means: list[Expr]


class Features:
    """Finds the features for some nodes of one step."""

    def __init__(self, costs: DownstreamCosts, nodes: Sequence[Stochastic], cells: Shape) -> None:
        request, used = costs.plan.request, costs.influence.reach
        self._graph, self._nodes, self._cells, self._used = request.graph, nodes, cells, used
        self._costs, self._scope = costs, nodes[0].scope
        self._carries = [e for x in self._scope[-1:] for e in Loop.of(x.loop).carries if e.dtype != BITS and e in used]
        # A sum over many agents tells more if each counts by how much it matters.
        crowds = [e for e in self._carries if self._is_crowd(e)][:_MOST_CROWDS] if math.prod(cells) == 1 else []
        found = {e: importance(request, self._scope[-1], e.attr.position) for e in crowds}
        self._importance = {e: weights for e, weights in found.items() if weights is not None}

    def _is_crowd(self, e: Expr) -> bool:
        return e.size > _MOST_PER_ARRAY * math.prod(self._cells)

    def states(self) -> list[Expr]:
        """Return features of the loop's carries, and of the small draws before the loop."""
        before = self._graph.flow.upstream(node.expr for node in self._nodes) if self._scope else set()
        earlier = [x.expr for x in self._graph.stochastic if not x.scope and x.expr in before and x.expr in self._used]
        weighted = [(weights * e).sum() for e, weights in self._importance.items()]
        known = [*weighted, *self._carries, *(e for e in earlier if e.size <= _MOST_PER_ARRAY)]
        return [x for e in known for x in _features(e, self._cells)][:_MOST_FEATURES]

    def surprises(self) -> list[Surprise]:
        """Return those of the nodes, and then those of the other draws of the same step."""
        in_step = [x for x in self._graph.stochastic if x.scope == self._scope and x.expr in self._used]
        found, room = [], _MOST_FEATURES
        for node in dict.fromkeys([*self._nodes, *in_step]):
            for arrays in self._weighted_surprises(node):
                surprise = Surprise(node, *(_features(e, self._cells, node in self._nodes) for e in arrays))
                if 0 < len(surprise.deviations) <= room:
                    found.append(surprise)
                    room -= len(surprise.deviations)
        return found

    def _weighted_surprises(self, node: Stochastic) -> list[tuple[Expr, Expr]]:
        """Return a draw's deviation and its mean; for agents, once for each carry that it changes."""
        if (pair := _draw_and_mean(node)) is None:
            return []
        # Rounding must not reach the difference: counts are taken in float64, and a location is undone exactly.
        draw, mean = pair
        deviation = upcast(draw) - upcast(mean) if node.distribution.discrete else standardised(draw, mean, None)
        if node in self._nodes and (kept := self._costs.kept(node)) is not None:  # The score is masked too.
            mean = where(reshape(kept, kept.shape + (1,) * (mean.ndim - kept.ndim)), mean, 0.0)
        effects = self._effects(node) if self._is_crowd(draw) and draw.shape == node.expr.shape else ()
        return [(x * cast(deviation, x.dtype), x * cast(mean, x.dtype)) for x in effects] or [(deviation, mean)]

    def _effects(self, node: Stochastic) -> Iterator[Expr]:
        """Yield how each agent's draw would change its own entry of a carry, if it were 1 and not 0.

        Only the susceptible can be infected, say. The step's other draws count as 0, so this is known before any draw.
        """
        for carry in (e for e in self._carries if e.shape == node.expr.shape):
            update, loop_id = carry_parts(self._scope[-1].loop, carry.attr.position)[2], carry.attr.loop_id
            parts = _parts_in_step(update, loop_id)
            in_step = [e for e in parts if loop_id in e.loops]
            zeros = {e: full(e.shape, 0, e.dtype) for e in in_step if e.op is STOCHASTIC}
            if node.expr in zeros and not any(e.op in (LOOP, BLACKBOX) for e in in_step):
                zeros |= {e: e for e in parts if loop_id not in e.loops}
                ones = zeros | {node.expr: full(update.shape, 1, node.expr.dtype)}
                on, off = (cast(rewrite([update], replaced=x)[0], node.log_prob.dtype) for x in (ones, zeros))
                effect = where(np.isfinite(on - off), on - off, 0.0)
                yield detach(effect * self._importance[carry] if carry in self._importance else effect)


def _parts_in_step(e: Expr, loop_id: LoopId) -> list[Expr]:
    """Return what e is made from, as far back as the step's draws and the values from outside the loop."""
    return topological_order([e], lambda x: x.args if loop_id in x.loops and x.op is not STOCHASTIC else ())


def _draw_and_mean(node: Stochastic) -> tuple[Expr, Expr] | None:
    """Return a draw as floats, and its mean. A class is its one-hot vector, and a log-normal draw its logarithm."""
    d: Any = node.distribution
    dtype = node.log_prob.dtype
    if node.estimator is not None and node.estimator.has_own_draw:
        return None
    if family(d) is LogNormal:  # Its own mean may rest on draws that no run sees.
        return None if node.is_image or d.is_users_own else (log(node.expr), mean_of(Normal(d.loc, 1.0), node.expr))
    if isinstance(node.estimator, CompilersScore) and node.is_image:
        return None if node.estimator.mean is None else (node.expr, broadcast(node.estimator.mean, node.expr.shape))
    if family(d) is Categorical and not d.is_users_own and d.classes <= _MOST_PER_ARRAY:
        one_hot = cast(node.expr[..., None] == np.arange(d.classes), dtype)
        return one_hot, broadcast(cast(as_expr(d.probs), dtype), one_hot.shape)
    return (cast(node.expr, dtype), mean_of(d, node.expr)) if has_moments(d) else None


def _features(e: Expr, cells: Shape, is_aligned: bool = False) -> list[Expr]:
    """Return a few arrays that broadcast to the cells of Q̂, and sum up e.

    An array that `is_aligned` starts with the cells' axes. Of any other, the first or last axes are taken for those if
    their sizes fit. A wrong guess only makes a poor feature.
    """
    x: Any = cast(e, e.context.dtype)
    plates = squeezed(cells)
    if not is_aligned:
        x = reshape(x, squeezed(x.shape))
        if plates and x.shape[: len(plates)] != plates and x.shape[-len(plates) :] == plates:
            x = np.moveaxis(x, range(-len(plates), 0), range(len(plates)))
        fits = x.shape[: len(plates)] == plates
        x = reshape(x, (cells if fits else (1,) * len(cells)) + x.shape[len(plates) * fits :])
    kept = [a for a, size in enumerate(cells) if size != 1]
    rest = [a for a in range(x.ndim) if a not in kept]
    while math.prod(x.shape[a] for a in rest) > _MOST_PER_ARRAY:
        x = x.sum(max(rest, key=x.shape.__getitem__), keepdims=True)
    shape = tuple(x.shape[a] if a in kept else 1 for a in range(len(cells)))
    table = reshape(transpose(x, rest + kept), (math.prod(x.shape[a] for a in rest), *shape))
    return list(table) if e.size else []
