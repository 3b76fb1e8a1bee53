"""Emits what is subtracted from Q̂."""

from functools import cached_property
from typing import Any

import numpy as np

from scg.estimators.baselines import Learned, MovingAverage
from scg.graph.declarations import Stochastic, stack_steps
from scg.ir.expr import Context, Expr, argument, constant
from scg.ir.ops.elementwise import absorbing_mul, minimum, where
from scg.ir.ops.lookup import gather, positions
from scg.ir.ops.loops import FIRST_HORIZON
from scg.ir.ops.markers import detach
from scg.ir.ops.samples import LEAVE_ONE_OUT_SUM
from scg.ir.ops.shapes import concatenate, full, pad_rank, reshape, scalar_of, take_range

AVERAGES = ("averages",)  # the name of the argument that holds all moving averages


def leave_one_out_mean(x: Expr, active: Expr | None = None) -> Expr:
    """Over the independent samples of the tile that have come this far."""
    active = constant(1, x.dtype) if active is None else active
    share = 1 / LEAVE_ONE_OUT_SUM.make(active, context=x.context)
    return (
        LEAVE_ONE_OUT_SUM.make(x) * share
        if scalar_of(active) == 1
        else absorbing_mul(LEAVE_ONE_OUT_SUM.make(active * x), share)
    )


class Baselines:
    def __init__(self, context: Context, can_leave_one_out: bool) -> None:
        self.context, self.can_leave_one_out = context, can_leave_one_out
        self.used: dict[Stochastic, Any] = {}
        self.critic_errors: list[Expr] = []
        self._observed: list[Expr] = []  # what a call adds to the decaying sums
        self._decays: list[float] = []
        self._past: list[Expr] = []  # stand-ins, until the size of all sums together is known

    def of(self, node: Stochastic, cost: Expr, is_centred: bool = False) -> Expr | None:
        baseline = node.baseline
        if isinstance(baseline, str) and baseline == "auto":
            baseline = None if is_centred else "leave_one_out" if self.can_leave_one_out else MovingAverage()
        self.used[node] = baseline
        if baseline is None:
            return None
        stops = any(frame.active is not None for frame in node.scope)
        active = stack_steps(constant(1, self.context.dtype), node.scope if stops else ())
        active = reshape(active, active.shape + (1,) * (cost.ndim - active.ndim))
        if isinstance(baseline, str):
            return leave_one_out_mean(cost, active)
        if isinstance(baseline, MovingAverage):  # a ratio of two decaying sums: of Q̂, and of the weight behind it
            weighted, weight = (self._decaying_sum(node, x, baseline.decay) for x in (active * cost, active))
            return where(weight > 0, weighted / weight, 0.0)
        assert node.given_baseline is not None
        given = stack_steps(pad_rank(node.given_baseline, node.log_prob.ndim), node.scope)
        if not isinstance(baseline, Learned):
            return given
        self.critic_errors.append(active * np.square(given - detach(cost) / baseline.scale))
        return baseline.scale * given

    def _decaying_sum(self, node: Stochastic, observed: Expr, decay: float) -> Expr:
        """In a loop with no length, the steps past the first horizon share the average of the last one within it."""
        longer = {a: observed.shape[a] for a, frame in enumerate(node.scope) if frame.loop.attr.horizon}
        for axis, size in longer.items():
            observed = take_range(observed, axis, range(min(size, FIRST_HORIZON)))
        self._observed.append(observed)
        self._decays.append(decay)
        past = argument(self.context, object(), observed.shape, observed.dtype)
        self._past.append(past)
        for axis, size in longer.items():
            past = gather(past, minimum(positions(size, axis - past.ndim), past.shape[axis] - 1), axis)
        return past

    # --- once all nodes have theirs: the sums are one argument and one result of the program

    @cached_property
    def size(self) -> int:
        return sum(e.size for e in self._observed)

    @property
    def observed(self) -> Expr:
        return concatenate([e.ravel() for e in self._observed], 0)

    @property
    def stand_ins(self) -> dict[Expr, Expr]:
        ends = np.cumsum([e.size for e in self._past]).tolist()
        return {e: reshape(self._sums[end - e.size : end], e.shape) for e, end in zip(self._past, ends)}

    def updated(self, mean_observed: Expr) -> Expr:
        decay = concatenate([full((e.size,), x, e.dtype) for x, e in zip(self._decays, self._observed)], 0)
        return decay * self._sums + (1 - decay) * mean_observed

    @cached_property
    def _sums(self) -> Expr:
        return argument(self.context, AVERAGES, (self.size,), self.context.dtype)
