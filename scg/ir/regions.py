"""Schedules expressions into straight-line regions and nested loops, for back ends and differentiation."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from scg.ir.expr import Expr, topological_order
from scg.ir.ops.loops import CARRY, LOOP, Loop, LoopId, LoopResult, carry_parts


@dataclass(eq=False)
class Region:
    """A straight-line sequence of operations and loops."""

    items: list["Expr | LoopRun"]  # each after all that it reads
    captures: list[Expr]  # read here, computed outside


class LoopRun:
    """One execution of a loop, which gives all the results that a region needs from it.

    Attributes:
        count: The most steps to take.
        proceed: The continue condition, which is tested after each step.
        triples: (variable, initial value, update) for each carry that those results need.
        body: The region that computes one step.
        inputs: What must be computed before the loop starts.
    """

    def __init__(self, loop: Expr, results: Sequence[Expr]) -> None:
        self.loop, self.results = loop, results
        self.loop_id: LoopId = loop.attr
        self.step, self.count, self.proceed = Loop.of(loop)[:3]
        enclosing = frozenset().union(*(result.loops for result in results))

        def outside(e: Expr) -> bool:
            return e.loops <= enclosing

        roots = [self.proceed, *(result.args[1] for result in results)]
        live = _live(roots, outside, {self.loop_id: loop}, self.loop_id)
        positions = sorted(e.attr.position for e in live if e.op is CARRY and e.attr.loop_id is self.loop_id)
        self.triples = [carry_parts(loop, position) for position in positions]
        self.roots = roots + [update for _, _, update in self.triples]
        self.body = _arrange(self.roots, live, outside, enclosing | {self.loop_id})
        self.inputs = [self.count, *(init for _, init, _ in self.triples), *self.body.captures]


def region(roots: Sequence[Expr], given: Collection[Expr] = ()) -> Region:
    """Return the region that computes the roots from the `given` expressions."""
    level = frozenset().union(*(root.loops for root in roots))
    return _arrange(roots, _live(roots, given.__contains__, {}, None), given.__contains__, level)


def _live(
    roots: Sequence[Expr], outside: Callable[[Expr], bool], loops: dict[LoopId, Expr], own: LoopId | None
) -> list[Expr]:
    """Return all that the roots need, including the bodies of inner loops."""

    def inputs(e: Expr) -> Sequence[Expr]:
        if outside(e):
            return ()
        if isinstance(e.op, LoopResult):
            loop, y = e.args
            loops[loop.attr] = loop
            return (*loop.args[1:3], y)
        if e.op is CARRY and e.attr.loop_id in loops:
            return carry_parts(loops[e.attr.loop_id], e.attr.position)[2 if e.attr.loop_id is own else 1 :]
        return e.args

    return topological_order(roots, inputs)


def _arrange(
    roots: Sequence[Expr], live: Sequence[Expr], outside: Callable[[Expr], bool], level: frozenset[LoopId]
) -> Region:
    """Order the expressions at one level of loop nesting. Each inner loop becomes one `LoopRun`."""
    results: dict[Expr, list[Expr]] = {}
    for e in live:
        if isinstance(e.op, LoopResult) and e.loops <= level and not outside(e):
            results.setdefault(e.args[0], []).append(e)
    runs = {loop: LoopRun(loop, wanted) for loop, wanted in results.items()}

    def inputs(e: Expr) -> Sequence[Expr]:
        if e.op is LOOP:
            return runs[e].inputs
        if outside(e):
            return ()
        return e.args[:1] if isinstance(e.op, LoopResult) else e.args

    arranged = Region([], [])
    for e in topological_order(roots, inputs):
        if e.op is LOOP:
            arranged.items.append(runs[e])
        elif outside(e):
            arranged.captures.append(e)
        elif not isinstance(e.op, LoopResult):
            arranged.items.append(e)
    return arranged
