"""Measures how much rounding can move a cost. Its size does not tell: large terms may have cancelled in it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from scg.backends.base import Arguments
from scg.backends.reference import Reference
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import ARGUMENT, Expr
from scg.ir.flow import Flow, differentiable
from scg.ir.ops.elementwise import add, log, subtract
from scg.ir.ops.reductions import MATMUL, SUM
from scg.uncertainty.plain_sampling import sample_rows, with_fixed_noise

_MAGNIFIED, _RUNS, _SAMPLES = 16, 4, 4


class _Jittered(Reference):
    """An interpreter that adds random relative errors of `size` epsilons to the operands of sums and logarithms.

    It perturbs only operations that a float parameter or input reaches differentiably.
    """

    def __init__(self, results: Sequence[Expr]) -> None:
        super().__init__(results)
        flow = Flow(results)
        self.moved = flow.downstream((e for e in flow.order if e.op is ARGUMENT and e.is_float), differentiable)
        self.rng, self.size = np.random.default_rng(0), 0

    def evaluate(self, e: Expr, args: Sequence[Any]) -> Any:
        if self.size and e in self.moved and e.op in (add, subtract, log, SUM, MATMUL):
            error = self.size * np.finfo(e.dtype).eps
            args = [(x * self.rng.normal(1, error, x.shape)).astype(x.dtype) for x in args]
        return super().evaluate(e, args)


def resolution(graph: FrozenGraph, cost: Expr, arguments: Arguments) -> float:
    """Return the typical rounding error of a cost, from runs with magnified random errors.

    It takes a quantile, since an error may now and then flip a discrete draw.
    """
    program, arguments = _Jittered(sample_rows(graph, [cost], _SAMPLES)), with_fixed_noise(arguments)
    (plain,), program.size = program(arguments), _MAGNIFIED
    with np.errstate(invalid="ignore"):  # it may also leave a domain
        changes = np.nan_to_num([program(arguments)[0] - plain for _ in range(_RUNS)], posinf=0, neginf=0)
    return float(np.quantile(np.abs(changes), 0.7)) / _MAGNIFIED
