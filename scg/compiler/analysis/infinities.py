"""Finds the expressions that may hold an infinity on purpose, such as a masked logit."""

from collections.abc import Container

import numpy as np

from scg.ir.expr import ARGUMENT, CONSTANT, Expr, value_of
from scg.ir.flow import Flow
from scg.ir.ops.elementwise import Elementwise, sqrt
from scg.ir.ops.reductions import MATMUL


def may_be_infinite(flow: Flow, poles: Container[Expr] | None = None) -> set[Expr]:
    """Return what an infinite constant, an input or a pole reaches, short of a matrix product. Overflow is left out.

    `poles` narrows the operations that may meet their pole. By default, all that have one may.
    """
    starts = (e for e in flow.order if _may_start_infinity(e) and (poles is None or not e.args or e in poles))
    return flow.downstream(starts, lambda e, i: e.is_float and e.op is not MATMUL)


def _may_start_infinity(e: Expr) -> bool:
    """Return whether an infinity may start at e. Parameters and draws are taken to be finite."""
    if e.op is CONSTANT:
        return e.is_float and bool(np.isinf(value_of(e)).any())
    if e.op is ARGUMENT:
        return e.is_float and getattr(getattr(e.context, "nodes", {}).get(e.attr.name), "kind", None) == "input"
    return isinstance(e.op, Elementwise) and e.op is not sqrt and e.op.is_ever_singular(e)
