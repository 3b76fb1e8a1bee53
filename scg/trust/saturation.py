"""Watches the smooth functions that level off, such as tanh.

With a wide argument, one is a step whose whole slope lies where few samples land. The repeats then agree, and are
wrong. Nothing in the results shows that, so the arguments themselves are sampled.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from scg.backends.base import Arguments, Backend, Program
from scg.declarations import Stochastic, lift
from scg.distributions.discrete import Bernoulli, Classes
from scg.ir import elementwise as ew
from scg.ir import special as sp
from scg.ir.expr import Expr, derived_from
from scg.ir.flow import differentiable
from scg.ir.noise import CALL, SEED
from scg.passes.results import Results
from scg.trust.moments import usual_hits
from scg.trust.reach import ranges_at
from scg.trust.rows import block_size, rows_of

# Each changes near 0, on a scale of 1. Far from it, the first kind is level, and the slope of the second kind is.
_STEPS = (ew.tanh, ew.sigmoid, ew.arctan, ew.exp, ew.expm1, ew.cosh, sp.erf, sp.erfc, sp.ndtr)
_RAMPS = (ew.softplus,)
SATURATING = _STEPS + _RAMPS

_SLOPED = 1e-3, 3.0  # the sizes of an argument that count as a hit; the winner of a cold softmax has less
_WIDE = 10  # the standard deviation from which an argument can step over those
_WITHIN_REACH = 6  # standard deviations
_MOST_ELEMENTS = 64  # of a function whose elements are judged one by one
_LEAST_SAMPLES, _LARGEST_BLOCK = 16, 256


class Saturating:
    """The functions in the costs and the densities that level off, and whose arguments are random."""

    def __init__(self, results: Results, backend: Backend) -> None:
        structure, plan = results.structure, results.plan
        flow, held = structure.flow, {node.expr for node in plan.held}

        def carries_slope(e: Expr, i: int) -> bool:
            return differentiable(e, i) and e not in held

        densities = [node.log_density for node in plan.held if node.expr in results.checks.needed]
        scored = flow.upstream((e for e in densities if e in flow.edges), carries_slope)
        used = scored | flow.upstream(plan.costs, carries_slope)
        found = [e for e in flow.order if e.op in SATURATING and e in used]
        found += [e for node in plan.held if node.log_density in scored for e in _chances(node)]
        self.functions = [
            e for e in dict.fromkeys(found) if e.args[0] in structure.random and e.loops <= structure.scopes.keys()
        ]
        # A ramp in a cost is only a kink. In a density, its slope is a probability, and that is a step.
        pathwise = flow.downstream((node.expr for node in structure.stochastic if node.expr not in held), carries_slope)
        moved = pathwise & results.loss.varying
        self.differentiated = {e for e in self.functions if e.args[0] in moved and (e in scored or e.op in _STEPS)}
        self.operands = [lift(e.args[0], structure.scope_of(e)).ravel() for e in self.functions]
        self.structure, self.backend, self.block = structure, backend, min(block_size(structure), _LARGEST_BLOCK)

    @cached_property
    def program(self) -> Program:
        return self.backend(rows_of(self.structure, self.operands, self.block))


def _chances(node: Stochastic) -> list[Expr]:
    """These densities are written in logits, so the function that gives their slope is out of sight."""
    d = node.distribution
    if not (isinstance(d, Bernoulli | Classes) and isinstance(d.logits, Expr)):
        return []
    with derived_from(node.expr):
        return [(ew.exp if isinstance(d, Classes) else ew.sigmoid).make(d.logits)]


@np.errstate(all="ignore")
def _is_level(e: Expr, x: np.ndarray) -> np.ndarray:
    """Where rounding leaves the function at its limit."""
    shape = ew.sigmoid.function if e.op in _RAMPS else e.op.function  # type: ignore[attr-defined]
    x = x.astype(e.dtype)
    return shape(x) == shape(np.copysign(np.inf, x).astype(e.dtype))


class _Tally:
    """The samples of one function's argument, by element. A 0 is left out: it marks a step after `until`."""

    def __init__(self, function: Expr, operand: Expr, first: np.ndarray) -> None:
        self.function, self.operand, self.hits = function, operand, np.zeros(operand.size, int)
        self._first, self._counted = first, np.isfinite(first) & (first != 0)
        count, x = np.maximum(self._counted.sum(0), 1), np.where(self._counted, first, 0)
        with np.errstate(over="ignore", invalid="ignore"):
            mean = x.sum(0, dtype=float) / count
            deviation = np.sqrt(np.square(x - mean).sum(0, where=self._counted) / count)
        self.varies = deviation > 0
        self.cold = (deviation > _WIDE) & (np.abs(mean) < _WITHIN_REACH * deviation)
        self.add(first)

    def add(self, rows: np.ndarray) -> None:
        sizes = np.abs(rows)
        self.hits += ((sizes > _SLOPED[0]) & (sizes < _SLOPED[1])).sum(0)

    def lacks_hits(self, least: float) -> bool:
        if self.cold.size <= _MOST_ELEMENTS:
            return bool((self.hits[self.cold] < least).any())
        return 2 * self.cold.sum() > self.varies.sum() and self.hits[self.cold].sum() < least

    @property
    def is_mostly_level(self) -> bool:
        level = (_is_level(self.function, self._first) & self._counted).sum(0)
        return bool((self.varies & (2 * level > self._counted.sum(0))).any())


class Saturation:
    """At the arguments of one call. It draws samples of its own, and only when a question needs them."""

    def __init__(self, saturating: Saturating, arguments: Arguments) -> None:
        self.saturating, self.arguments, self.count = saturating, arguments, 0

    @cached_property
    def may_hide_noise(self) -> bool:
        """Whether a function is level in most samples, though a draw could change it."""
        return any(tally.is_mostly_level and tally not in self._always_level for tally in self._tallies)

    def doubt(self, samples: int) -> str | None:
        """About a pathwise gradient from so many samples."""
        if not self.saturating.differentiated:
            return None
        while tally := next(self._lacking(usual_hits(samples)), None):
            if self.count >= samples:
                e = tally.function
                return (
                    f"`{e.op.name}`, in {self.saturating.structure.owner.describe(e)} at {e.site}, is so steep that "
                    f"few or none of {samples:,} samples land on its slope. The gradient and its error bars miss "
                    'that rare event. Soften it, or give the draws in it `estimator="score"`.'
                )
            for tally, rows in zip(self._tallies, self._draw()):
                tally.add(rows)
        return None

    def _lacking(self, least: float) -> Iterator[_Tally]:
        watched = (tally for tally in self._tallies if tally.function in self.saturating.differentiated)
        return (tally for tally in watched if tally.lacks_hits(least) and tally not in self._always_level)

    def _draw(self) -> list[np.ndarray]:
        self.count += self.saturating.block
        return self.saturating.program({**self.arguments, SEED: 0, CALL: self.count})

    @cached_property
    def _tallies(self) -> list[_Tally]:
        functions, operands = self.saturating.functions, self.saturating.operands
        blocks = [self._draw() for _ in range(0, _LEAST_SAMPLES, self.saturating.block) if functions]
        return [_Tally(e, x, np.concatenate(rows)) for e, x, rows in zip(functions, operands, zip(*blocks))]

    @cached_property
    def _always_level(self) -> set[_Tally]:
        ranges = ranges_at(self.saturating.operands, self.arguments)
        return {
            tally
            for tally, (low, high) in zip(self._tallies, ranges)
            if (low > 0 or high < 0) and _is_level(tally.function, np.array([low, high])).all()
        }
