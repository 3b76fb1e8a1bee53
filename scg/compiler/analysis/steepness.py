"""Finds where a pathwise derivative may be too steep for any number of samples to show its mean.

These are suspicions, read from the graph's form. A pilot run then looks at the numbers.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from scg.compiler.analysis.far_field import is_sigmoidal
from scg.graph.declarations import Stochastic
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import CONSTANT, Expr
from scg.ir.flow import differentiable
from scg.ir.ops import elementwise as ew
from scg.ir.ops.loops import CARRY
from scg.ir.ops.markers import STOCHASTIC, Marker
from scg.ir.ops.reductions import LOGSUMEXP, MATMUL, SUM
from scg.ir.ops.shapes import Rearrangement, scalar_of

_FOLDING = (ew.sin, ew.cos, ew.tan, ew.mod, ew.wrap, ew.power, ew.absolute)
_BINARY = (ew.multiply, MATMUL, ew.divide, ew.minimum, ew.maximum)
_SINGULAR_IN = {ew.log: 0, ew.sqrt: 0, ew.cbrt: 0, ew.power: 0, ew.divide: 1}
_NEAR_ZERO, _HIGH_GAIN = 1e-2, 20
_NEARBY = 6  # operations from a gain to a function that levels off
_DEEP = 16  # nonlinear operations in a row, which can stretch a small change beyond measure


class Suspects(NamedTuple):
    """The operations that pathwise derivatives pass, by the way in which they may fail."""

    sharp: list[Expr]  # may act as a jump, or have a derivative with no mean: a cold sigmoid, a root at 0
    stretching: list[Expr]  # the ends of long chains and the carries of loops that may be chaotic

    @property
    def all(self) -> list[Expr]:
        return self.sharp + self.stretching


def find_suspects(graph: FrozenGraph, costs: Iterable[Expr], pathwise: Iterable[Stochastic]) -> Suspects:
    """Return the suspects that lie between the draws of these nodes and the costs, on a path from a parameter."""
    flow, draws = graph.flow, {node.expr for node in pathwise}

    def passes(e: Expr, i: int) -> bool:
        return differentiable(e, i) and (e.op is not STOCHASTIC or e in draws)

    # A derivative also reaches the costs through the probabilities and the densities of the other draws.
    needed = flow.upstream(costs := list(costs))
    others = [node for node in graph.stochastic if node.expr in needed and node.expr not in draws]
    ends = [e for x in others for e in (x.log_density, getattr(x.distribution, "probs", None)) if isinstance(e, Expr)]
    live = flow.downstream(draws, passes) & flow.upstream([*costs, *(e for e in ends if e in flow.users)], passes)
    if not live:
        return Suspects([], [])
    moving = flow.downstream((param.expr for param in graph.params), passes)
    distance, depth, sharp, deepest = dict[Expr, int](), dict[Expr, int](), [], None
    for e in (e for e in flow.order if e in live):
        inputs = [x for i, x in flow.edges[e] if x in live and passes(e, i)]
        is_free = isinstance(e.op, Marker | Rearrangement)
        nearest = min((distance.get(x, _NEARBY) + (not is_free) for x in inputs), default=_NEARBY)
        distance[e] = 0 if _is_gain(e, graph) else nearest
        depth[e] = max((depth.get(x, 0) for x in inputs), default=0) + _folds(e, live)
        if e in moving and (_is_singular(e, graph, live) or (nearest < _NEARBY and _levels_off(e, live))):
            sharp.append(e)
        deepest = e if e in moving and depth[e] >= _DEEP and _folds(e, live) else deepest
    carries = [e for e in flow.order if e.op is CARRY and e in live and e in moving]
    carries = [e for e in carries if _steps(graph, e) >= _DEEP // 2 and may_be_chaotic(graph, e)]
    return Suspects(sharp, carries if deepest is None else [*carries, deepest])


def may_be_chaotic(graph: FrozenGraph, carry: Expr) -> bool:
    """Whether a carry feeds itself in a way that can make pathwise derivatives explode."""
    cycle = graph.flow.downstream([carry], differentiable) & graph.flow.upstream([carry], differentiable)
    return any(_folds(e, cycle) for e in cycle)


def _steps(graph: FrozenGraph, e: Expr) -> int:
    return math.prod(frame.loop.attr.planned_length for frame in graph.scope_of(e))


def _folds(e: Expr, varying: set[Expr]) -> bool:
    """Whether e can both stretch its input and bring it back, as chaos needs."""
    return e.op in _FOLDING or is_sigmoidal(e.op) or (e.op in _BINARY and varying.issuperset(e.args))


def _is_singular(e: Expr, graph: FrozenGraph, live: set[Expr]) -> bool:
    """Whether e's derivative grows without bound at 0, and its argument may reach that or come close."""
    if e.op not in _SINGULAR_IN or (argument := e.args[_SINGULAR_IN[e.op]]) not in live:
        return False
    if e.op is ew.power and (scalar_of(e.args[1]) or 0) >= 1:
        return False
    floor, is_open = graph.ranges[argument].magnitude().low
    return floor < _NEAR_ZERO and not (is_open and floor == 0)


def _is_gain(e: Expr, graph: FrozenGraph) -> bool:
    """Whether e scales a draw by a number that is large, or is set in each call, as a temperature is."""
    if e.op is STOCHASTIC:
        node: Any = graph.nodes[e.attr]
        return any((scalar_of(ew.as_expr(x)) or 0) >= _HIGH_GAIN for x in node.distribution.dispersions)
    if e.op not in (ew.multiply, ew.divide):
        return False
    is_quotient = e.op is ew.divide
    for x in (x for x in e.args[is_quotient:] if x not in graph.random):
        sizes = graph.ranges[x].magnitude()
        is_large = sizes.low[0] * _HIGH_GAIN <= 1 if is_quotient else sizes.high[0] >= _HIGH_GAIN
        if is_large and (is_quotient or x.size == 1 or x.op is CONSTANT):  # An array of factors is a layer's weights.
            return True
    return False


def _levels_off(e: Expr, live: set[Expr]) -> bool:
    """Whether e is a sigmoid of some kind: built in, clipped, written as a quotient, or a softmax."""
    if e.op is ew.divide:
        return e.args[1] in live and e.args[1].op in (ew.add, SUM)
    if e.op in (ew.minimum, ew.maximum):
        return any(x.op in (ew.minimum, ew.maximum) and x.op is not e.op and x in live for x in e.args)
    if e.op is ew.exp:
        return e.args[0].op is ew.subtract and e.args[0].args[1].op is LOGSUMEXP
    return is_sigmoidal(e.op)
