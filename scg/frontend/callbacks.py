"""Tests whether a user's function is elementwise, so that it can be applied to a whole array and then masked."""

from collections.abc import Callable, Hashable, Sequence

from scg.ir.expr import CONSTANT, Array, Context, Expr, argument, topological_order, value_of
from scg.ir.ops.elementwise import Elementwise, as_expr
from scg.ir.ops.shapes import BROADCAST

_PROBE = ("probe",)


def applied_elementwise(function: Callable[[Array], Array], x: Array, context: Context) -> Array | None:
    """Apply a function of a vector to all of x, or return None if it may not be elementwise.

    It is traced on vectors of two lengths. It must do the same to both, and never mix their elements.
    """
    probes = [argument(context, _PROBE, (length,), as_expr(x).dtype) for length in (2, x.size + 3)]
    try:
        results = [as_expr(function(probe)) for probe in probes]
    except Exception:  # it may well work on just the elements that it is meant for
        return None
    if any(result.shape not in ((), probe.shape) for probe, result in zip(probes, results)):
        return None
    traces = [topological_order([result]) for result in results]
    shared = set(traces[0]) & set(traces[1])
    short, long = ([e for e in trace if e not in shared] for trace in traces)
    steps = _length_free_trace(short, probes[0])
    if steps is None or steps != _length_free_trace(long, probes[1]):
        return None
    if x.ndim == 1 or all(e.shape == probes[0].shape for e in short):
        return function(x)
    return function(x.ravel()).reshape(x.shape)


def _length_free_trace(trace: Sequence[Expr], probe: Expr) -> list[Hashable] | None:
    """Return the operations in a form that omits the vector's length, or None if one mixes its elements."""
    axes = {probe: 0}  # where the vector's axis lies, in each expression that depends on it
    numbers = {e: k for k, e in enumerate(trace)}
    steps: list[Hashable] = []
    for e in trace:
        moved = {e.op.axes(e, i).get(axes[arg], -1) for i, arg in enumerate(e.args) if arg in axes}
        if len(moved) == 1 and -1 not in moved:
            axes[e] = moved.pop()
        elif e.op is CONSTANT and e.size and ((value := value_of(e)) == value.flat[0]).all():
            steps.append(value.flat[0].tobytes())
        elif moved or not (e is probe or e.op is BROADCAST or isinstance(e.op, Elementwise)):
            return None
        steps.append((e.op, *(numbers.get(arg, id(arg)) for arg in e.args)))
    return steps
