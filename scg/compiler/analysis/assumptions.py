"""Assumes that inputs keep the signs of their default values, where a gradient would otherwise be refused.

Each derivative's call then checks those signs. They are never assumed just to lower the variance, as a call with other
signs would then fail where the score function gives a right result.
"""

from collections.abc import Mapping
from dataclasses import replace

from scg.compiler.analysis.smoothness import Smoothness
from scg.compiler.request import Request
from scg.graph.declarations import Input
from scg.ir.expr import Expr
from scg.ir.interval import NONNEGATIVE, POSITIVE, Interval

_SIGNS = ((POSITIVE, NONNEGATIVE), (POSITIVE.negated(), NONNEGATIVE.negated()))  # each from strong to weak
_MOST_INPUTS = 16  # Each takes up to two more searches for jumps.


def smoothness_of(request: Request) -> Smoothness:
    """Search for jumps, under the weakest assumptions that keep poles from the parameters. Its graph holds them."""
    graph = request.graph

    def search(assumed: Mapping[Expr, Interval]) -> Smoothness:
        assuming = replace(graph, assumed=assumed)
        vars(assuming).update(flow=graph.flow, stacked=graph.stacked, random=graph.random)
        return Smoothness(assuming, request.costs, request.order)

    def obstacles(found: Smoothness) -> list[Expr]:
        jumps = (found.taints[param.expr].jump for param in request.wrt if param.expr in found.taints)
        return [e for e in jumps if found.jumps.poles(e)]

    plain = Smoothness(graph, request.costs, request.order)
    if not obstacles(plain):
        return plain
    sources = graph.flow.upstream(e for e, _ in plain.uses if plain.jumps.poles(e))
    inputs = (node for node in graph.nodes.values() if type(node) is Input and node.expr in sources)
    options = {node.expr: signs for node in inputs if (signs := _signs(node))}
    assumed = {e: signs[0] for e, signs in options.items()}
    if not 0 < len(options) <= _MOST_INPUTS or obstacles(best := search(assumed)):
        return plain
    for e, signs in options.items():
        without = {other: sign for other, sign in assumed.items() if other is not e}
        for weaker in (without, *(without | {e: sign} for sign in signs[1:])):
            if not obstacles(found := search(weaker)):
                assumed, best = weaker, found
                break
    return best


def _signs(node: Input) -> list[Interval]:
    """Return the signs that an input's default value has, and that its constraint does not promise."""
    known = node.constraint.interval
    held = ([x for x in signs if x.contains(node.value).all() and not known.within(x)] for signs in _SIGNS)
    return next(filter(None, held), []) if node.value.dtype != bool else []
