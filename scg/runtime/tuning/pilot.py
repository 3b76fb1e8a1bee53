"""Runs a pilot's program, and counts what that will cost before anything is built."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from scg.backends.base import Arguments, Program, compiling
from scg.backends.reference import Reference
from scg.compiler.estimation.counterfactuals import work
from scg.ir.expr import Expr
from scg.ir.flow import Flow
from scg.ir.ops.markers import Marker
from scg.ir.ops.noise import CALL, NOISE, SEED, stream_of
from scg.ir.ops.routines import Routine

# Nominal seconds. Only their ratios matter.
_TO_BUILD, _TO_COMPILE = 4e-5, 4e-4  # each operation
_LEAST_COMPILE, _LEAST_CALL = 0.05, 5e-6
_INTERPRETED_OPERATION, _INTERPRETED_ELEMENT, _COMPILED_ELEMENT = 2.5e-6, 1e-9, 6e-11
_DRAW = 40  # operations, for the generator; as many times that for a sampler that loops
_WITH_GRADIENT = 3  # times the work of the values alone
_SEED = stream_of("pilot")


class Size(NamedTuple):
    """How much a program computes."""

    operations: int
    steps: int  # that an interpreter takes, for each operation in each step of its loops
    per_sample: int  # elements
    shared: int  # elements that all samples share

    @classmethod
    def of(cls, roots: Sequence[Expr], with_gradient: bool = False) -> "Size":
        flow = Flow(roots)
        random, operations = flow.per_sample(), [e for e in flow.order if e.args and not isinstance(e.op, Marker)]
        weights = [_DRAW if e.op is NOISE else _DRAW**2 // 8 if isinstance(e.op, Routine) else 1 for e in operations]
        steps = sum(w * math.prod(x.planned_length for x in e.loops) for w, e in zip(weights, operations))
        draws = work(e for e in random if e.op is NOISE or isinstance(e.op, Routine)) * _DRAW // 4
        counts = (
            len(operations),
            steps,
            work(e for e in operations if e in random) + draws,
            work(e for e in operations if e not in random),
        )
        return cls(*(x * (_WITH_GRADIENT if with_gradient else 1) for x in counts))

    @property
    def compile_time(self) -> float:
        return _LEAST_COMPILE + self.operations * _TO_COMPILE

    def call_time(self, samples: int) -> float:
        """Return the time of a compiled call."""
        return _LEAST_CALL + (self.per_sample * samples + self.shared) * _COMPILED_ELEMENT

    def interpreted_time(self, samples: int) -> float:
        return self.steps * _INTERPRETED_OPERATION + (self.per_sample * samples + self.shared) * _INTERPRETED_ELEMENT

    def for_each_sample(self) -> "Size":
        """Return the size if nothing is shared, as when each sample gets a gradient of its own."""
        return self._replace(per_sample=self.per_sample + self.shared, shared=0)


class Pilot:
    """A program that is built when it first runs. It is interpreted if compiling would take longer than its `runs`."""

    def __init__(
        self, build: Callable[[], list[Expr]], size: Size, samples: int, runs: int = 1, analysis_time: float = 3e-4
    ) -> None:
        self._build, self.samples, self._programs = build, samples, dict[bool, Program]()
        self._results: list[Expr] = []
        self.compiled_time = runs * size.call_time(samples) + analysis_time  # once it is compiled
        interpreted = runs * size.interpreted_time(samples) + analysis_time
        self._is_interpreted = interpreted < size.compile_time + self.compiled_time
        self.time = size.operations * _TO_BUILD + min(interpreted, size.compile_time + self.compiled_time)

    def __call__(self, arguments: Arguments, is_frequent: bool = False) -> list[np.ndarray]:
        """Return the rows in float64. A pilot that `is_frequent` is compiled in any case."""
        is_interpreted = self._is_interpreted and not is_frequent
        if is_interpreted not in self._programs:
            with compiling():
                self._results = self._results or self._build()
                self._programs[is_interpreted] = (Reference if is_interpreted else _native)(self._results)
        rows = self._programs[is_interpreted]({**arguments, SEED: _SEED, CALL: 0})
        return [np.asarray(x, float) for x in rows]


def _native(results: Sequence[Expr]) -> Program:
    from scg.backends.native import Native  # slow to import

    return Native(results)
