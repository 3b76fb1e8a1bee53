"""Declares a call to opaque Python."""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from scg._utils.arrays import as_array, flatten
from scg.errors import GraphError
from scg.graph.declarations import Declarations
from scg.ir.expr import BOOL, FLOAT64, Expr, constant
from scg.ir.ops.elementwise import cast
from scg.ir.ops.host import BLACKBOX, OPEN_STATE, BlackBox, BlackBoxState
from scg.ir.ops.loops import carry
from scg.ir.ops.shapes import reshape, take_range

# A black box need not take any node, and then nothing else says which graph it belongs to.
_latest: ContextVar[Callable[[], Declarations | None]] = ContextVar("latest_graph", default=lambda: None)


def declaring_in(declared: Declarations) -> None:
    """Note the graph that a black box with no node among its arguments would join."""
    _latest.set(weakref.ref(declared))


def blackbox(
    fn: Callable[..., Any],
    *args: Any,
    like: Any = 0.0,
    rng: bool = False,
    vectorized: bool = False,
    state: Callable[[], Any] | None = None,
) -> Any:
    """Return the result of opaque Python, `fn(*args)`, as a node. It is called for each sample, and has no derivative.

    Args:
        fn: A function of NumPy arrays, such as a simulator.
        *args: Nodes and other values, also within tuples, lists and dicts.
        like: An example of the result: an array, a tuple of them, or None for no result.
        rng: Whether to pass a seeded `np.random.Generator` too, as `rng=`.
        vectorized: Whether to pass many samples at once, on a leading axis of each node. `fn` must then keep the
            rows independent.
        state: A function that makes an object once for each sample, which `fn` then gets first. Calls with the same
            function share that object, and run once each, in order.

    Example:
        >>> g = scg.Graph()
        >>> coin = g.stochastic("coin", scg.Bernoulli(probs=g.param("p", 0.5)), estimator="enumerate")
        >>> _ = g.cost("c", scg.blackbox(lambda heads: 3.0 if heads else 1.0, coin))
        >>> float(scg.surrogate(g).grad()["p"])
        2.0
    """
    if not callable(fn) or not (state is None or callable(state)):
        raise GraphError("`blackbox` takes a function first, and as `state=` a function that makes the state.")
    # What holds no node is passed as it is, so the user's own list or dict stays that object.
    leaves, structure = flatten(args, lambda x: x is not args and not _holds_node(x))
    slots = [k for k, leaf in enumerate(leaves) if isinstance(leaf, Expr)]
    nodes = [leaves[k] for k in slots]
    leaves = [_frozen(x) if isinstance(x, np.ndarray) else None if isinstance(x, Expr) else x for x in leaves]
    declared = next((node.context for node in nodes if isinstance(node.context, Declarations)), _latest.get()())
    if declared is None:
        raise GraphError("`blackbox` belongs to a graph: make an `scg.Graph` first.")
    for node in nodes:
        declared.check_visible(node, "A black box")

    def arguments(values: Sequence[Any]) -> Any:
        filled = leaves.copy()
        for slot, value in zip(slots, values):
            filled[slot] = value
        return structure.unflatten(filled)

    examples = like if isinstance(like, tuple) else () if like is None else (like,)
    examples = tuple(x if isinstance(x, Expr) else as_array(x, "`like`") for x in examples)
    results = tuple((x.shape, declared.dtype if x.dtype.kind == "f" else x.dtype) for x in examples)
    shared = None if state is None else declared.states.setdefault(state, BlackBoxState(state))
    declared.black_boxes += 1
    box = BlackBox(fn, arguments, results, isinstance(like, tuple), declared.black_boxes, rng, vectorized, shared)

    frame = declared.frames[-1]
    running = (f.active for f in declared.frames if f.active is not None)
    active = functools.reduce(operator.and_, running, constant(True, BOOL))
    token = constant(0, FLOAT64) if shared is None else _token(declared, shared)
    packed = BLACKBOX.make(token, active, frame.key, *nodes, attr=(box, ()))
    if shared is not None:
        frame.tokens[shared] = packed[0]
    values = [cast(reshape(take_range(packed, 0, span), s), dtype) for span, (s, dtype) in zip(box.spans, results)]
    return tuple(values) if box.returns_tuple else values[0] if values else None


def _holds_node(tree: Any) -> bool:
    return any(isinstance(leaf, Expr) for leaf in flatten(tree)[0])


def _frozen(array: np.ndarray) -> np.ndarray:
    """Return a read-only copy, as all samples share the array."""
    copy = array.copy()
    copy.flags.writeable = False
    return copy


def _token(declared: Declarations, state: BlackBoxState) -> Expr:
    """Return what the next call with this state depends on: the call before it, through any loops between."""
    top = declared.frames[0]
    token = top.tokens.setdefault(state, OPEN_STATE.make(top.key, attr=(state, ())))
    for frame in declared.frames[1:]:
        if state not in frame.tokens:
            assert frame.loop_id is not None
            variable = frame.tokens[state] = carry(frame.loop_id, len(frame.carries), (), FLOAT64, declared)
            frame.token_carries[state] = [variable, token]
            frame.carries.append(frame.token_carries[state])
        token = frame.tokens[state]
    return token
