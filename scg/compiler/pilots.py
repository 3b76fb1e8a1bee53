"""What the pilot runs compute. Unlike a call, each returns its values for every sample, on a leading axis."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from scg.compiler import outputs
from scg.compiler.analysis.terms import total
from scg.compiler.calls import Calls
from scg.compiler.estimation.critics import Critic
from scg.compiler.estimation.zero_probabilities import exceeds_rounding
from scg.compiler.sample_program import Objective
from scg.compiler.transforms.differentiate import is_zero, vjp
from scg.compiler.transforms.sampling import Sampling
from scg.compiler.transforms.tiles import Tiling, tile_size
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import Expr, constant
from scg.ir.ops.elementwise import where
from scg.ir.ops.loops import stack
from scg.ir.ops.shapes import full

_MOST_ELEMENTS = 128  # of a gradient or a watched value. Evenly spaced ones stand for a larger array.


def gradient_rows(
    calls: Calls, samples: int, sampling: Sampling, watched: Sequence[Expr] = (), is_fitted: bool = False
) -> list[Expr]:
    """Return the cost, the gradient of L in each of the model's parameters, and the `watched` values.

    Unless it `is_fitted`, all coefficients are zeros. The cost is NaN where a call would be refused, as a probability
    of 0 has a derivative.
    """
    loss = calls.stages.loss.value
    graph, dtype = loss.plan.request.graph, loss.plan.request.dtype
    values = [outputs.total_cost(loss.plan), *(_thinned(_at_all_steps(graph, e)) for e in watched)]
    objective = outputs.objectives(loss)["L"]
    zeros = total([x.scaled for x in loss.zero_probabilities], dtype)
    objective = objective._replace(parts=[zeros, total(objective.parts, dtype)])
    cost, *roots, zeros, summed = _inlined(calls, values, {"L": objective}, () if is_fitted else loss.coefficients)
    slopes, gradients = (vjp([e], [constant(1, dtype)], objective.wrt) for e in (zeros, summed))
    for slope in (slope for slope in slopes if not is_zero(slope)):
        cost = where(exceeds_rounding(slope, 1), np.nan, cost)
    return _rows(calls, samples, sampling, [cost, *map(_thinned, gradients), *roots])


def critic_rows(calls: Calls, samples: int, critics: Sequence[Critic]) -> list[Expr]:
    """Return for each critic its Q̂, which steps are taken, its states and its surprises."""
    values: list[Expr] = []
    for critic in critics:
        values += [critic.target, *map(critic.stacked, [1.0, *critic.states, *critic.deviations])]
    return _rows(calls, samples, Sampling(), _inlined(calls, values, {}))


def _inlined(
    calls: Calls, values: Sequence[Expr], objectives: dict[str, Objective], zeros: Sequence[Expr] = ()
) -> list[Expr]:
    """The moving averages are zeros too, so that no history reaches a pilot."""
    program = calls.means({str(k): e for k, e in enumerate(values)}, objectives)
    fixed = {e: full(e.shape, 0, e.dtype) for e in (*program.placeholders, *zeros)}
    return calls.stages.ties.given(calls.stages.outputs, replace(program, placeholders=fixed, hoists_for=0)).roots


def _rows(calls: Calls, samples: int, sampling: Sampling, values: Sequence[Expr]) -> list[Expr]:
    """The tiles are large, as a run is often interpreted, and it then pays for each one."""
    graph = calls.request.graph
    return Tiling(graph, samples, 16 * tile_size(graph, calls.stages.loss.value.work), sampling).collect(values)


def _at_all_steps(graph: FrozenGraph, e: Expr) -> Expr:
    """Return e at all steps of its loops, with NaN at those that a sample does not take."""
    for frame in reversed(graph.scope_of(e)):
        e = stack(frame.loop, e if frame.active is None else where(frame.active, e, np.nan))
    return e


def _thinned(e: Expr) -> Expr:
    return e.ravel()[:: max(math.ceil(e.size / _MOST_ELEMENTS), 1)]
