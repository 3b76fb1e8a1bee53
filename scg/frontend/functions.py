"""The functions that NumPy lacks, or cannot dispatch. They work on nodes and on plain arrays."""

from typing import Any

import numpy as np
from scipy import special

from scg.errors import GraphError
from scg.frontend.operands import Axis
from scg.frontend.reductions import log_sum_exp
from scg.ir.expr import Array, Expr
from scg.ir.ops import elementwise
from scg.ir.ops.elementwise import as_operand
from scg.ir.ops.markers import CONTINUOUS
from scg.ir.protocol import HANDLERS, call_on_nodes


def softplus(x: Array) -> Any:
    """log(1 + exp(x)), without overflow."""
    return elementwise.softplus(x)


def sigmoid(x: Array) -> Any:
    """1 / (1 + exp(−x)), without overflow."""
    return elementwise.sigmoid(x)


def logsumexp(x: Array, axis: Axis = None, keepdims: bool = False) -> Any:
    """log Σ exp(x), without overflow. Like SciPy's, it takes all axes by default."""
    x = as_operand(x)
    if not isinstance(x, Expr):
        return special.logsumexp(x, axis, keepdims=keepdims)
    return call_on_nodes(logsumexp, (x, axis), {"keepdims": keepdims})


HANDLERS[logsumexp] = log_sum_exp


def log_softmax(x: Array, axis: Axis = -1) -> Any:
    """x − logsumexp(x), along the last axis by default."""
    x = as_operand(x)
    return x - logsumexp(x, axis, keepdims=True)


def softmax(x: Array, axis: Axis = -1) -> Any:
    """exp(x) / Σ exp(x), along the last axis by default."""
    return np.exp(log_softmax(x, axis))


def array(nested: Any) -> Any:
    """`np.array` for nested lists that may hold nodes."""
    return as_operand(nested)


def assume_continuous(expr: Array, order: int = 1) -> Any:
    """Your word that `expr` has no jump, so that derivatives may pass through what it is made of.

    With `order=2`, also that its slope has none, as second derivatives need. If it does, they are biased.
    """
    if order not in (1, 2):
        raise GraphError(f"`order` must be 1 or 2, not {order!r}.")
    expr = as_operand(expr)
    return CONTINUOUS.make(expr, attr=order) if isinstance(expr, Expr) else expr
