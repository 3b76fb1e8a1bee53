"""State that outlives a call: the decaying sums behind moving averages and tuned coefficients."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from scg.graph.declarations import Scope
from scg.ir.expr import Array, Context, Expr, argument
from scg.ir.ops.elementwise import cast, minimum, where
from scg.ir.ops.lookup import gather, positions
from scg.ir.ops.loops import FIRST_HORIZON
from scg.ir.ops.shapes import broadcast, concatenate, full, reshape, take_range

AVERAGES = ("averages",)  # the name of the argument that holds all decaying sums


class DecayingSum(NamedTuple):
    """After each call it becomes decay · itself + (1 − decay) · the mean of `observed` over the samples."""

    observed: Expr
    decay: float
    past: Expr  # a placeholder for its value before the call


def decaying_sum(observed: Expr, decay: float, scope: Scope, context: Context) -> tuple[DecayingSum, Expr]:
    """Return a new sum of an array that is stacked over a scope's steps, and its value before the call.

    In a loop with no length, the steps past the first horizon share the sum of the last step within it. So the size of
    the state does not change as the loop grows.
    """
    longer = {a: observed.shape[a] for a, frame in enumerate(scope) if frame.loop.attr.horizon}
    for axis, size in longer.items():
        observed = take_range(observed, axis, range(min(size, FIRST_HORIZON)))
    value = past = argument(context, object(), observed.shape, observed.dtype)
    for axis, size in longer.items():
        value = gather(value, minimum(positions(size, axis - value.ndim), value.shape[axis] - 1), axis)
    return DecayingSum(observed, decay, past), value


class Remembered:
    """A decaying sum whose value is read before it is known what it observes. It is the compiler's `Memory`."""

    def __init__(self, size: int, decay: float, context: Context, sums: list[DecayingSum]) -> None:
        self.value = argument(context, object(), (size,), context.dtype)
        self._sums, self._position = sums, len(sums)
        sums.append(DecayingSum(self.value, decay, self.value))

    def observe(self, x: Array) -> None:
        x = broadcast(cast(x, self.value.dtype), self.value.shape)
        observed = where(np.isfinite(x), x, self.value)  # One overflow must not spoil all later calls.
        self._sums[self._position] = self._sums[self._position]._replace(observed=observed)


@dataclass(frozen=True, eq=False)
class RunningState:
    """All decaying sums, as one vector that a program takes and returns. Checkpoints store it in this order."""

    context: Context
    sums: Sequence[DecayingSum]

    @cached_property
    def size(self) -> int:
        return sum(x.observed.size for x in self.sums)

    @property
    def observed(self) -> Expr:
        """What one sample adds."""
        return concatenate([x.observed.ravel() for x in self.sums], 0)

    @property
    def placeholders(self) -> dict[Expr, Expr]:
        """The part of the vector that each sum's placeholder stands for."""
        ends = np.cumsum([x.past.size for x in self.sums]).tolist()
        return {x.past: reshape(self._vector[end - x.past.size : end], x.past.shape) for x, end in zip(self.sums, ends)}

    def updated(self, mean_observed: Expr) -> Expr:
        """Return the vector for the next call."""
        decay = concatenate([full((x.observed.size,), x.decay, x.observed.dtype) for x in self.sums], 0)
        return decay * self._vector + (1 - decay) * mean_observed

    @property
    def _vector(self) -> Expr:
        return argument(self.context, AVERAGES, (self.size,), self.context.dtype)
