"""Finds a node's own log-probability, or a KL, that a cost counts once for each row of the data."""

import math
from collections.abc import Iterator, Sequence

from scg.errors import GraphError
from scg.graph.declarations import Cost
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import Expr
from scg.ir.flow import Flow
from scg.ir.ops import elementwise as ew
from scg.ir.ops.loops import CARRY, LAST, STACK
from scg.ir.ops.markers import CONTINUOUS, LOG_DENSITY, NAMED, STOP_GRADIENT
from scg.ir.ops.reductions import SUM
from scg.ir.ops.shapes import RESHAPE, SLICE, TRANSPOSE, scalar_of

_KEEPING_FACTORS = (NAMED, CONTINUOUS, SUM, RESHAPE, TRANSPOSE, SLICE, STACK, LAST, ew.negative, ew.CAST)
_MOST_FACTORS = 8  # with which one expression is visited


def refuse_repeated_log_probs(graph: FrozenGraph, costs: Sequence[Cost]) -> None:
    """Raise if a sum broadcasts a node's own log-probability, or a KL, into a cost with a factor of 1.

    Any other factor, such as one over the number of rows, shows that the user means the copies.
    """
    flow = graph.flow
    classes = _equivalence_classes(flow)
    log_probs = {classes.get(node.log_prob): f"The log-probability of the {node}" for node in graph.stochastic}
    own = {e: log_probs[key] for e, key in classes.items() if key in log_probs}
    own |= {e: "A `kl`" for e in flow.order if e.op is LOG_DENSITY and e.attr == "kl"}
    holders = flow.downstream(own)
    for cost in costs:
        pending: list[tuple[Expr, float, Expr | None]] = [(cost.expr, 1.0, None)]  # with the sum that repeats it
        seen: dict[tuple[Expr, bool], set[float]] = {}
        while pending:
            e, factor, broadcasting_sum = pending.pop()
            factors = seen.setdefault((e, broadcasting_sum is None), set())
            if e not in holders or factor in factors or len(factors) >= _MOST_FACTORS:
                continue
            factors.add(factor)
            if e in own and broadcasting_sum is not None and math.isclose(factor, 1):
                copies = _count(broadcasting_sum) // min(_count(arg) for arg in broadcasting_sum.args if arg in holders)
                raise GraphError(
                    f"{own[e]} counts {copies:,} times in the {cost}, as a sum broadcasts it against a larger "
                    "addend. For an ELBO, sum the likelihood first, as in `q.log_prob(z) - likelihood.sum()`, or give "
                    "each term a cost of its own. If you mean each copy, write `np.broadcast_to` on it.",
                    broadcasting_sum.site,
                )
            for part, scale in _addends(e, flow):
                repeats = e.op in (ew.add, ew.subtract) and _is_broadcast(part, e)
                pending.append(
                    (part, factor * abs(scale), e if repeats and broadcasting_sum is None else broadcasting_sum)
                )


def _equivalence_classes(flow: Flow) -> dict[Expr, int]:
    """Number the expressions, so that those which differ only in names and `stop_gradient` share a number."""
    classes: dict[Expr, int] = {}
    numbers: dict[object, int] = {}
    for e in flow.order:
        if e.op is NAMED or e.op is STOP_GRADIENT:
            classes[e] = classes[e.args[0]]
        else:
            key = (e.op, e.attr, *(classes[arg] for arg in e.args)) if e.args else e
            classes[e] = numbers.setdefault(key, len(numbers))
    return classes


def _is_broadcast(part: Expr, total: Expr) -> bool:
    """Return whether the sum repeats this addend. Adding it to a carry at each step counts as intended."""
    accumulates = any(arg.op is CARRY for arg in total.args)
    return part.size < total.size if accumulates else _count(part) < _count(total)


def _count(e: Expr) -> int:
    """Return the number of e's elements, over all steps of its loops."""
    return e.size * math.prod(loop_id.length for loop_id in e.loops)


def _addends(e: Expr, flow: Flow) -> Iterator[tuple[Expr, float]]:
    """Yield the arguments that e sums, each with its factor, if that is a constant scalar."""
    if e.op in (ew.add, ew.subtract):
        yield from ((arg, 1.0) for arg in e.args)
    elif e.op is CARRY:
        yield from ((source, 1.0) for _, source in flow.edges[e])
    elif e.op in _KEEPING_FACTORS:
        yield e.args[-1], 1.0
    elif e.op is ew.where:
        yield from ((arg, 1.0) for arg in e.args[1:])
    elif e.op is ew.multiply:
        yield from ((x, number) for x, y in (e.args, e.args[::-1]) if (number := scalar_of(y)))
    elif e.op is ew.divide and (number := scalar_of(e.args[1])):
        yield e.args[0], 1 / number
