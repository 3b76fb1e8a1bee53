"""Finds the elements of a draw that a sample discards, so that their scores need not add noise.

Vectorised code draws for every agent, and then keeps some: `(1 - ill) * infected`, or `np.where(ill, 0, infected)`.
"""

from collections.abc import Container

from scg.compiler.estimation.counterfactuals import Ancestry
from scg.graph.declarations import Stochastic
from scg.ir.expr import BOOL, Expr
from scg.ir.flow import Flow
from scg.ir.ops import elementwise as ew
from scg.ir.ops.markers import NAMED
from scg.ir.ops.shapes import broadcast

_LONGEST = 8  # operations from the draw to its mask


def kept_elements(flow: Flow, terms: Container[Expr], ancestry: Ancestry, node: Stochastic) -> Expr | None:
    """Return where the draw can affect the terms, whose flow this is, or None if that may be everywhere.

    The result does not depend on the draw itself.
    """
    e, bit = node.expr, ancestry.bits[node.name]
    for _ in range(_LONGEST * (not node.distribution.event_shape)):
        if len(users := flow.users.get(e, [])) != 1 or e in terms:
            break
        i, e = users[0]
        others = [x for k, x in enumerate(e.args) if k != i]
        if e.shape != node.expr.shape or e.loops != node.expr.loops or any(ancestry(x) & bit for x in others):
            break
        if e.op is ew.where and i:
            return broadcast(e.args[0] if i == 1 else ~e.args[0], e.shape)
        is_product = e.op is ew.multiply or (e.op is ew.bitwise_and and e.dtype == BOOL)
        if is_product and (ancestry(others[0]) or others[0].loops):  # A fixed factor is seldom 0.
            return broadcast(others[0] != 0, e.shape)
        if not (isinstance(e.op, ew.Elementwise) or e.op is NAMED):
            break
    return None
