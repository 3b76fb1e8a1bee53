"""Traces the step of `Graph.scan` into a loop."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from scg import limits
from scg._utils.arrays import flatten
from scg.errors import GraphError
from scg.graph.declarations import Declarations, Frame, Node
from scg.graph.stop_gradient import check_stopped, close_twin_carries
from scg.ir.expr import BOOL, Array, Expr, topological_order
from scg.ir.ops.elementwise import cast, promote, where
from scg.ir.ops.host import BLACKBOX
from scg.ir.ops.loops import AT_STEP, FIRST_HORIZON, LAST, LoopId, carry, make_loop, stack, step_number
from scg.ir.ops.noise import step_key
from scg.ir.ops.shapes import broadcast, reshape

ToExpr = Callable[[Array, str], Expr]


def _flatten(tree: Any, to_expr: ToExpr, what: str) -> tuple[list[Expr], Any]:
    """Return a tree's leaves and structure. Tuples and dicts are structure, and a list is an array, as in NumPy."""
    leaves, structure = flatten(tree, lambda x: isinstance(x, list))
    return [to_expr(leaf, what) for leaf in leaves], structure


def _length(xs: list[Expr], length: Any) -> int:
    """Return the one number of steps that `xs` and `length` agree on."""
    if any(x.ndim == 0 for x in xs):
        raise GraphError("Each of a loop's `xs` needs a first axis, with one entry per step.")
    lengths = {x.shape[0] for x in xs}
    if length is not None:
        if not isinstance(length, int | np.integer) or length < 0:
            raise GraphError(f"A loop's `length` must be a whole number, not {length!r}. Use `until` to stop early.")
        lengths.add(operator.index(length))
    if len(lengths) != 1:
        found = sorted(lengths) or "none. Or give `until` alone"
        raise GraphError(f"A loop needs one length, from `xs` or `length=`: got {found}.")
    limits.check(max(lengths), limits.STEPS, "The loop has {} steps")
    return lengths.pop()


def _widened(init: Expr, update: Expr) -> Expr:
    """Return the initial value in a type that can hold the update. Only a scalar may change its shape."""
    if init.shape and update.shape and init.shape != update.shape:
        raise GraphError(f"A loop's carry starts with shape {init.shape}, but the step returns {update.shape}.")
    return broadcast(promote([init, update])[0], init.shape or update.shape)


def _check_pure(stop: Expr, loop_id: LoopId, declared_within: list[Node]) -> None:
    """Refuse an `until` with randomness or state of its own, after which a loop that has stopped might go on."""
    parts = topological_order([stop], lambda e: e.args if loop_id in e.loops else ())
    boxes = [e.attr.box for e in parts if e.op is BLACKBOX and loop_id in e.loops]
    if any(type(node) is not Node for node in declared_within) or any(box.takes_rng or box.state for box in boxes):
        raise GraphError(
            "`until` must be a function of the carry alone, with no draw, cost or state of its own. "
            "Make the decision in the step, and carry it as a flag."
        )


def trace_scan(
    declared: Declarations,
    to_expr: ToExpr,
    step: Callable[[Any, Any], Any],
    init: Any,
    xs: Any,
    length: Any,
    until: Callable[[Any], Array] | None,
) -> tuple[Any, Any]:
    """Trace the step on placeholders for its carry and `x`, and return the results of `Graph.scan`."""
    if not callable(step) or not (until is None or callable(until)):
        raise GraphError("A loop's `step` and `until` are functions: `step(carry, x)` and `until(carry)`.")
    limits.check(len(declared.frames), limits.NESTED_LOOPS, "This loop is nested {} deep")
    inits, carry_structure = _flatten(init, to_expr, "a loop's initial carry")
    sequences, xs_structure = _flatten(xs, to_expr, "a loop's `xs`")
    outer = declared.frames[-1]
    if until is not None and length is None and not sequences:
        loop_id = LoopId(FIRST_HORIZON, outer.loop_id, horizon=object())
    else:
        loop_id = LoopId(_length(sequences, length), outer.loop_id)
    number = step_number(loop_id, declared)
    x = xs_structure.unflatten([AT_STEP.make(sequence, number) for sequence in sequences])

    def trace(frame: Frame) -> tuple[list[Expr], list[Expr], Any]:
        state = carry_structure.unflatten([parts[0] for parts in frame.carries])
        if until is not None:
            before = len(declared.nodes)
            stop = to_expr(until(state), "a loop's `until`")
            _check_pure(stop, loop_id, list(declared.nodes.values())[before:])
            if stop.size != 1:
                raise GraphError(f"`until` must give one truth value, not shape {stop.shape}. Use `.all()`.")
            frame.active = ~cast(reshape(stop, ()), BOOL)
        returned = step(state, x)
        if not isinstance(returned, tuple) or len(returned) != 2:
            raise GraphError("A loop's step must return a pair `(carry, y)`, where `y` may be None.")
        if loop_id.horizon and flatten(returned[1])[0]:
            raise GraphError(
                "A loop with no `length` has no `ys`, as shapes are static. Return `carry, None`, and keep what you "
                "need in the carry, or declare it as a cost or a node within the step."
            )
        updates, structure = _flatten(returned[0], to_expr, "a loop's carry")
        if structure != carry_structure:
            raise GraphError(f"A loop's carry starts as {carry_structure}, but the step returns {structure}.")
        return updates, *_flatten(returned[1], to_expr, "a loop's `y`")

    # A carry that starts as `0` and becomes a float array is traced again, with the wider type.
    while True:
        frame = Frame(step_key(outer.key, number), loop_id)
        frame.carries = [[carry(loop_id, k, e.shape, e.dtype, declared), e] for k, e in enumerate(inits)]
        nodes, scopes = len(declared.nodes), len(declared.scopes)
        declared.frames.append(frame)
        kept = False
        try:
            updates, ys, y_structure = trace(frame)
            widened = [_widened(e, update) for e, update in zip(inits, updates)]
            kept = all(new is old for new, old in zip(widened, inits))
        finally:
            declared.frames.pop()
            if not kept:
                _truncate(declared.nodes, nodes)
                _truncate(declared.scopes, scopes)
        if kept:
            break
        inits = widened

    def while_active(value: Expr, otherwise: Array) -> Expr:
        return value if frame.active is None else where(frame.active, value, otherwise)

    for parts, update in zip(frame.carries, updates):
        variable = parts[0]
        parts.append(while_active(broadcast(cast(update, variable.dtype), variable.shape), variable))
    for state, parts in frame.token_carries.items():
        parts.append(frame.tokens[state])
    close_twin_carries(declared, frame)
    # Within a loop that has stopped, one with no length would run on, and might never end.
    outer_actives = (x.active for x in declared.scope if loop_id.horizon and x.active is not None)
    frame.loop = make_loop(number, frame.carries, proceed=functools.reduce(operator.and_, outer_actives, frame.active))
    declared.scopes[loop_id] = (*declared.scope, frame)
    check_stopped(declared, frame)
    for state, parts in frame.token_carries.items():
        outer.tokens[state] = LAST.make(frame.loop, parts[0])
    last = [LAST.make(frame.loop, parts[0]) for parts in frame.carries[: len(inits)]]
    stacked = [stack(frame.loop, while_active(y, False)) for y in ys]
    return carry_structure.unflatten(last), y_structure.unflatten(stacked)


def _truncate(entries: dict[Any, Any], size: int) -> None:
    while len(entries) > size:
        entries.popitem()
