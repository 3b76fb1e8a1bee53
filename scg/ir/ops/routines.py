"""Elementwise functions with loops and branches, such as rejection samplers, written once in NumPy.

On arrays they run as they are. The native back end traces them, and a vector then goes round a loop for as long as any
of its lanes needs to.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from scg.ir.decompose.formulas import Formula, in_float64, upcast
from scg.ir.expr import BOOL, FLOAT64, Array, Expr, constant
from scg.ir.ops.elementwise import Elementwise
from scg.ir.smoothness import (
    DISCONTINUOUS,
)

LoopBody = Callable[..., Sequence[Array]]


class Routine(Elementwise):
    """An elementwise primitive that compiles to one out-of-line function in float64.

    Its `body` must terminate whatever its arguments hold, NaN included.
    """

    def __init__(self, name: str, body: Formula, *rules: Any, **named_rules: Any) -> None:
        super().__init__(name, in_float64(body), *rules, **named_rules)
        self.body = body


def _repeat_on_arrays(step: LoopBody, going: Any, *state: Any) -> np.ndarray:
    """Run `repeat` on NumPy arrays. Each step computes only the elements that are still going."""
    going, *rest = np.broadcast_arrays(going, *map(upcast, state))
    result, places = np.array(rest[0], order="C"), np.arange(going.size).reshape(going.shape)
    while (places := places[going]).size:
        going, *rest = np.broadcast_arrays(*step(*(x[going] for x in rest)))
        result.flat[places] = rest[0]
    return result[()]


class _Repeat(Elementwise):
    def evaluate(self, e: Expr, *values: Any) -> Any:
        return _repeat_on_arrays(e.attr, *values)


REPEAT = _Repeat("repeat", _repeat_on_arrays, smoothness=DISCONTINUOUS)  # attr is the step


def repeat(step: LoopBody, going: Array, *state: Array) -> Any:
    """Run `while going: going, *state = step(*state)` in each element, in float64. Return the first of the state."""
    if not any(isinstance(x, Expr) for x in (going, *state)):
        return _repeat_on_arrays(step, going, *state)
    going = going if isinstance(going, Expr) else constant(going, BOOL)
    return REPEAT.make(going, *(upcast(x) if isinstance(x, Expr) else constant(x, FLOAT64) for x in state), attr=step)


def only_where(condition: Array, function: Formula, otherwise: Array, *args: Array) -> Any:
    """Return `where(condition, function(*args), otherwise)`, with no work where the condition fails."""
    return repeat(_once(function), condition, otherwise, *args)


@functools.cache
def _once(function: Formula) -> LoopBody:
    return lambda _, *args: (False, function(*args), *args)
