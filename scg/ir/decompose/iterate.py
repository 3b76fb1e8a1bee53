"""Writes a loop for a primitive's lowering, so that compile time does not grow with an axis."""

from collections.abc import Callable, Sequence

from scg.ir.expr import Context, Expr
from scg.ir.ops.loops import AT_STEP, LAST, LoopId, carry, make_loop, stack, step_number
from scg.ir.ops.shapes import broadcast, move_axis, reshape, with_size


def at(x: Expr, axis: int, step: Expr) -> Expr:
    """Return the slice of x at position `step` of an axis, which is counted from the end and keeps size one."""
    return reshape(AT_STEP.make(move_axis(x, axis, 0), step), with_size(x.shape, axis, 1))


def iterate(
    context: Context,
    length: int,
    axis: int,
    start: Expr,
    body: Callable[[Expr, Expr], Sequence[Expr]],
    reverse: bool = False,
) -> tuple[Expr, Expr]:
    """Build a loop of `body(step, state) -> (state, y)`, and return the last state and all the ys.

    Each y has size one on `axis`, along which they are joined.
    """
    loop_id = LoopId(length, reverse=reverse)
    step, state = step_number(loop_id, context), carry(loop_id, 0, start.shape, start.dtype, context)
    update, y = body(step, state)
    loop = make_loop(step, [(state, start, broadcast(update, start.shape))])
    cut = y.ndim + axis
    ys = stack(loop, reshape(y, y.shape[:cut] + y.shape[cut + 1 :]))
    return LAST.make(loop, state), move_axis(ys, 0, axis)
