"""The functions that NumPy lacks, or cannot dispatch. They work on nodes and on plain arrays."""

from typing import Any

import numpy as np
from scipy import special

from scg.errors import GraphError
from scg.frontend.operands import Axis
from scg.frontend.reductions import log_sum_exp
from scg.ir.expr import Array, Expr, topological_order
from scg.ir.ops import elementwise
from scg.ir.ops.elementwise import Elementwise, as_operand
from scg.ir.ops.markers import CONTINUOUS, STOCHASTIC
from scg.ir.protocol import HANDLERS, call_on_nodes


def softplus(x: Array) -> Any:
    """Return log(1 + exp(x)) for each element, without overflow.

    Args:
        x: A node or a plain array.

    Example:
        >>> scg.softplus(np.array([0.0, 1000.0])).round(3).tolist()
        [0.693, 1000.0]
    """
    return elementwise.softplus(x)


def sigmoid(x: Array) -> Any:
    """Return the logistic function 1 / (1 + exp(−x)) of each element, without overflow.

    Args:
        x: A node or a plain array.

    Example:
        >>> scg.sigmoid(np.array([-1000.0, 0.0])).tolist()
        [0.0, 0.5]
    """
    return elementwise.sigmoid(x)


def logsumexp(x: Array, axis: Axis = None, keepdims: bool = False) -> Any:
    """Return log Σ exp(x), without overflow.

    Args:
        x: A node or a plain array.
        axis: The axis or axes to sum over. As in SciPy, the default is all of them.
        keepdims: Whether to keep those axes, with size one.

    Example:
        >>> round(float(scg.logsumexp([1000.0, 1000.0])), 3)
        1000.693
    """
    x = as_operand(x)
    if not isinstance(x, Expr):
        return special.logsumexp(x, axis, keepdims=keepdims)
    return call_on_nodes(logsumexp, (x, axis), {"keepdims": keepdims})


HANDLERS[logsumexp] = log_sum_exp


def log_softmax(x: Array, axis: Axis = -1) -> Any:
    """Return x − logsumexp(x): the log-probabilities that logits stand for.

    Args:
        x: The logits, as a node or a plain array.
        axis: The axis or axes to normalise over.
    """
    x = as_operand(x)
    return x - logsumexp(x, axis, keepdims=True)


def softmax(x: Array, axis: Axis = -1) -> Any:
    """Return exp(x) / Σ exp(x): the probabilities that logits stand for.

    Args:
        x: The logits, as a node or a plain array.
        axis: The axis or axes to normalise over.

    Example:
        >>> scg.softmax(np.log([1.0, 3.0])).round(3).tolist()
        [0.25, 0.75]
    """
    return np.exp(log_softmax(x, axis))


def array(nested: Any) -> Any:
    """Stack nested lists into one array, as `np.array` does. The result is a node if any item is.

    Args:
        nested: Lists or tuples of nodes, numbers and arrays.

    Example:
        >>> t = scg.Graph().param("t", 0.5)
        >>> scg.array([[1.0, t], [t, 1.0]]).shape
        (2, 2)
    """
    return as_operand(nested)


def assume_continuous(expr: Array, order: int = 1) -> Any:
    """Return `expr`, with your promise that it is continuous, so that the bias check lets derivatives through it.

    Use it where the cases of `np.where` meet. If `expr` does have a discontinuity, the gradient is silently biased.
    Where a parameter lies exactly between two cases, it is that of the case that is taken.

    Args:
        expr: A node. A plain array is returned as it is.
        order: 1 if the value is continuous; 2 if its first derivative is too, as second derivatives need.

    Example:
        >>> g = scg.Graph()
        >>> t = g.param("t", 2.0)
        >>> _ = g.cost("c", scg.assume_continuous(np.where(t > 1, t**3, t)))
        >>> float(scg.surrogate(g).grad()["t"])
        12.0
    """
    if order not in (1, 2):
        raise GraphError(f"`order` must be 1 or 2, not {order!r}.")
    expr = as_operand(expr)
    if not isinstance(expr, Expr):
        return expr
    for e in topological_order([expr], lambda e: e.args if e.is_float and e.op is not STOCHASTIC else ()):
        if isinstance(e.op, Elementwise) and e.is_float and e.op.partials is None and not e.op.smoothness.is_declared:
            raise GraphError(f"`{e.op.label(e)}` has no partial derivatives, so none can pass through it.")
    return CONTINUOUS.make(expr, attr=order)
