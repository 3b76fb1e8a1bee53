"""Tells a result that cannot vary between samples from one that has merely not varied yet."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from scg.backends.base import Arguments
from scg.backends.reference import Reference
from scg.compiler.analysis.far_field import saturates
from scg.ir.expr import Expr
from scg.ir.flow import Flow
from scg.ir.interval import Interval
from scg.ir.ops import elementwise as ew
from scg.ir.ops.markers import OFFSET, Marker
from scg.ir.ops.noise import CALL, SEED
from scg.ir.ops.reductions import MATMUL
from scg.ir.ops.routines import REPEAT
from scg.ir.ranges import find_ranges
from scg.ir.smoothness import ArgumentFacts
from scg.uncertainty.saturation import is_distribution_function

_TINY_DIVISOR = 1e-3


class Exactness(Reference):
    """An interpreter for a batched program that puts NaN in every element that a draw could change."""

    def __init__(self, results: Sequence[Expr]) -> None:
        super().__init__(results)
        self._roots, self._flow = results, Flow(results)
        self._random = self._flow.per_sample()

    @functools.cached_property
    def smooth(self) -> list[bool]:
        """Whether each result has no jump or kink in the noise. If such a one is the same in many draws, it is in all.

        Antithetic pairs make a linear gradient constant in this way. It holds only while no function has saturated.
        """
        eventful = self._flow.downstream(filter(self._is_event, self._random), lambda e, _: e.op is not OFFSET)
        return [e not in eventful for e in self._roots]

    @functools.cached_property
    def may_saturate(self) -> list[bool]:
        """Whether the noise reaches each result through a function that levels off, such as tanh."""
        reached = self._flow.downstream(e for e in self._random if saturates(e.op))
        return [e in reached for e in self._roots]

    def _is_event(self, e: Expr) -> bool:
        """Return whether e may jump or have a kink, or is steep enough to act as if it did."""
        if e.op is ew.divide and e.args[1] in self._random:  # x / √(x² + tiny) is a step in all but name
            floor, is_open = self._ranges[e.args[1]].magnitude().low
            return 0 < floor < _TINY_DIVISOR and not is_open
        return is_event(e) or is_distribution_function(e.source)

    @functools.cached_property
    def _ranges(self) -> dict[Expr, Interval]:
        return find_ranges(self._flow)

    def fixed(self, arguments: Arguments) -> list[np.ndarray]:
        """Return for each element of each result whether no draw can change it."""
        return [~np.isnan(x) for x in self({**arguments, SEED: 0, CALL: 0})]

    def evaluate(self, e: Expr, args: Sequence[Any]) -> Any:
        if e not in self._random:
            return super().evaluate(e, args)
        if not e.is_float:  # wholly unknown; True keeps a loop going
            return np.ones(e.shape, e.dtype)

        def unknown(i: int) -> np.ndarray:
            arg = e.args[i]
            return np.isnan(args[i]) if arg.is_float else np.full(arg.shape, arg in self._random)

        if e.op is ew.where:
            return np.where(unknown(0) & (args[1] != args[2]), np.nan, np.where(*args)).astype(e.dtype)
        if e.op is MATMUL:
            left, right = unknown(0), unknown(1)
            product = np.matmul(np.where(left, 0, args[0]), np.where(right, 0, args[1]))
            if left.any():
                product[left.astype(e.dtype) @ (args[1] != 0).astype(e.dtype) > 0] = np.nan
            if right.any():
                product[(args[0] != 0).astype(e.dtype) @ right.astype(e.dtype) > 0] = np.nan
            return product
        if e.op in (ew.multiply, ew.absorbing_mul, ew.outcome_mul):
            return np.where((args[0] == 0) | (args[1] == 0), 0, args[0] * args[1])
        if isinstance(e.op, ew.Elementwise) and e.op is not REPEAT:
            spoilt = functools.reduce(operator.or_, map(unknown, range(len(args))))
            return np.where(spoilt, np.nan, super().evaluate(e, args)).astype(e.dtype, copy=False)
        passes_nan = isinstance(e.op, Marker) or e.op.linear
        if passes_nan and all(arg.is_float or arg not in self._random for arg in e.args):
            return super().evaluate(e, args)
        return np.full(e.shape, np.nan, e.dtype)


def is_event(e: Expr) -> bool:
    """Return whether e may jump, or join two pieces, for some arguments, by its primitive's declaration."""
    declared, nothing_known = e.op.smoothness, ArgumentFacts()
    if isinstance(e.op, Marker):  # A formula's kinks are those of the operations inside it.
        return not e.is_float
    breaks = declared.may_be_discontinuous, declared.kinks, declared.curvature_jumps
    return not e.is_float or any(may_meet(e, nothing_known) for may_meet in breaks)
