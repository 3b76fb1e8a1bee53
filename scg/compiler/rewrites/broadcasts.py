"""Moves work before a broadcast, so that it is done once for all the copies.

Enumeration makes many copies, as each element of a node takes the same outcome. A class's row is then looked up,
factorised and differentiated once, and not for each element.
"""

from collections.abc import Collection, Sequence

from scg.ir.expr import CONSTANT, NO_CONTEXT, Expr, Shape, rewrite, value_of
from scg.ir.ops.elementwise import Elementwise
from scg.ir.ops.linalg import CHOLESKY, DET, DET_SIGN, LOG_DET, SOLVE
from scg.ir.ops.lookup import GATHER
from scg.ir.ops.loops import AT_STEP, STACK
from scg.ir.ops.markers import Marker
from scg.ir.ops.reductions import CUMSUM, LOGSUMEXP, MATMUL, MAX, MIN, SUM
from scg.ir.ops.shapes import ASSEMBLE, BROADCAST, RESHAPE, SLICE, TRANSPOSE, broadcast, full, pad_rank, resized

# These treat all positions alike along the axes that they pass on, and broadcast their arguments there.
_ALIKE = {
    *(RESHAPE, TRANSPOSE, SLICE, ASSEMBLE, GATHER, AT_STEP, STACK),
    *(SUM, MAX, MIN, LOGSUMEXP, CUMSUM, MATMUL, SOLVE, CHOLESKY, DET, LOG_DET, DET_SIGN),
}


def unbroadcast(x: Expr) -> Expr:
    """Return x with size one on the axes along which it is known to repeat."""
    return pad_rank(x.args[0], x.ndim) if x.op is BROADCAST and x.size else x


def broadcast_late(roots: Sequence[Expr]) -> list[Expr]:
    """Move broadcasts towards the roots. Run it before differentiating: the backward pass then sums copies first."""

    def rule(old: Expr, args: list[Expr]) -> Expr:
        e = old.with_args(args)
        # By its bytes, which tell −0 from 0. Most constants differ within their first few.
        if e.op is CONSTANT and e.size > 1 and e.attr.data.startswith(memoryview(e.attr.data)[e.dtype.itemsize :]):
            return full(e.shape, value_of(e).flat[0], e.dtype)
        if e.op is BROADCAST:
            return broadcast(e.args[0], e.shape)
        once = without_copies(e)
        return e if once is None else broadcast(once, e.shape)

    return rewrite(roots, rule)


def without_copies(e: Expr) -> Expr | None:
    """Return a cheaper expression that broadcasts to e, or None."""
    if not any(x.op is BROADCAST and x.size for x in e.args):
        return None
    if isinstance(e.op, Elementwise) or (isinstance(e.op, Marker) and len(e.args) == 1):
        return e.with_args([x.args[0] if x.op is BROADCAST else x for x in e.args])
    if e.op is ASSEMBLE and e.context is NO_CONTEXT:  # It would fold into a constant, stored in full.
        return None
    if e.op not in _ALIKE or (e.op is STACK and e.args[0].attr.parallel):
        return None
    links = [
        {a: b for a, b in e.op.axes(e, i).items() if unbroadcast(x).shape[a] == 1 < x.shape[a]}
        for i, x in enumerate(e.args)
    ]
    if e.op is ASSEMBLE:  # which does not broadcast its pieces
        links = [{a: a for a in links[0] if all(a in other for other in links)}] * len(links)
    if not any(links):
        return None
    args = [broadcast(unbroadcast(x), _with_ones(x, own)) for x, own in zip(e.args, links)]
    return resized(e, args, dict.fromkeys(links[0].values(), 1))


def _with_ones(x: Expr, axes: Collection[int]) -> Shape:
    return tuple(1 if a in axes else size for a, size in enumerate(x.shape))
