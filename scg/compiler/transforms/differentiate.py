"""Reverse-mode differentiation, which records autograd's backward pass as expressions.

autograd traces the program with expressions as its values, so the cotangents that it computes are expressions too. Each
primitive supplies its own vector-Jacobian product, as autograd's stock rules are wrong for some shapes and dtypes, or
cannot be recorded. That of a loop is another loop, which runs backwards.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import autograd.builtins
from autograd import make_vjp
from autograd.extend import Box, VSpace, defvjp_argnums, primitive

from scg.compiler.transforms.singularities import ChainRule, Cotangent
from scg.ir.expr import BOOL, Expr, derived_from, deriving_from, rewrite, topological_order
from scg.ir.flow import Flow, differentiable
from scg.ir.ops import elementwise as ew
from scg.ir.ops.loops import AT_STEP, LAST, LOOP, STACK, STEPS, TOTAL, LoopId, carry, make_loop, stack, step_number
from scg.ir.ops.markers import PIN, Marker
from scg.ir.ops.shapes import ASSEMBLE, Rearrangement, full, scalar_of
from scg.ir.regions import LoopRun, region

_MOST_PIECES = 64  # that one assembly takes by merging; merging without end would take quadratic time
_CHEAP = {ew.add, ew.subtract, ew.multiply, ew.negative, ew.absolute, ew.where, ew.CAST}
_MOST_REMATERIALISED = 4  # operations, to save one stack


def is_zero(e: Expr) -> bool:
    return scalar_of(e) == 0


def _add(x: Expr, y: Expr) -> Expr:
    """Add two cotangents. Those of x[0], x[1], ... go into one array, rather than each into zeros of its own."""
    if is_zero(x) or is_zero(y):
        return y if is_zero(x) else x
    rest, last = x.args if x.op is ew.add and x.args[0].shape == x.args[1].shape else (None, x)
    if last.op is y.op is ASSEMBLE and last.attr.shape == y.attr.shape and len(last.args) < _MOST_PIECES:
        merged = ASSEMBLE.make(*last.args, *y.args, attr=(y.attr.shape, last.attr.windows + y.attr.windows))
        return merged if rest is None else rest + merged
    return x + y


def _accumulate(x: Cotangent, y: Cotangent) -> Cotangent:
    if x.is_zero or y.is_zero:
        return y if x.is_zero else x
    return Cotangent(_add(x.value, y.value), None if x.used is None or y.used is None else x.used | y.used)


def _zero(like: Expr) -> Cotangent:
    return Cotangent(full(like.shape, 0, like.dtype))


def _mask(g: Cotangent) -> Expr:
    """Return the cotangent's `used` as an array, also where it is implicit."""
    return full(g.value.shape, not g.is_zero, BOOL) if g.is_zero or g.used is None else g.used


class _ExprBox(Box):
    __slots__ = ()


class _CotangentSpace(VSpace):
    def __init__(self, x: Expr | Cotangent) -> None:
        self.like = x.value if isinstance(x, Cotangent) else x

    def zeros(self) -> Cotangent:
        return _zero(self.like)

    _add = _mut_add = staticmethod(_accumulate)


_ExprBox.register(Expr)
_CotangentSpace.register(Expr)
_CotangentSpace.register(Cotangent)


@primitive
def _traced(*args: Expr, result: Any, pull_back: Callable[..., Any]) -> Any:
    """Tell autograd of one operation. The forward pass is built already, so this only returns its `result`."""
    return result


defvjp_argnums(_traced, lambda argnums, ans, args, kwargs: lambda g: kwargs["pull_back"](ans, argnums, g))


def vjp(outputs: Sequence[Expr], cotangents: Sequence[Expr], wrt: Sequence[Expr]) -> list[Expr]:
    """Return the cotangents of `wrt`, which may be any expressions: they are taken as independent leaves."""
    return [g.value for g in Backward(outputs, wrt).run(outputs, list(map(Cotangent, cotangents)), wrt)]


class Backward:
    """The backward pass from some outputs to some leaves. It may be run in stages, with the same result."""

    def __init__(self, outputs: Sequence[Expr], wrt: Sequence[Expr]) -> None:
        flow, leaves = Flow(outputs), set(wrt)
        useful = flow.upstream(outputs, lambda e, i: e not in leaves and differentiable(e, i))
        self.live = useful & flow.downstream(wrt, differentiable)
        self.rule = ChainRule(flow, outputs, self.live)

    def run(
        self, outputs: Sequence[Expr], cotangents: Sequence[Cotangent], wrt: Sequence[Expr], held: Sequence[Expr] = ()
    ) -> list[Cotangent]:
        """Return the cotangents of `wrt`, given those of the outputs. The `held` expressions count as constants."""

        def forward(leaves: Any) -> Any:
            boxes = {e: leaves[k] for k, e in enumerate(wrt) if e in self.live}
            for item in region(outputs, {*wrt, *held}).items:
                if isinstance(item, LoopRun):
                    self._trace_loop(item, boxes)
                elif item in self.live:
                    args = [boxes.get(x) if differentiable(item, i) else None for i, x in enumerate(item.args)]
                    if any(arg is not None for arg in args):
                        boxes[item] = _traced(*args, result=item, pull_back=self._pull_back)
            # The leaves go out too, or autograd would warn of outputs that depend on none of them.
            return autograd.builtins.tuple([*(boxes.get(e, e) for e in outputs), leaves])

        with derived_from(None):
            return list(make_vjp(forward)(tuple(wrt))[0]((*cotangents, tuple(map(_zero, wrt)))))

    def _pull_back(self, e: Expr, argnums: Sequence[int], g: Cotangent) -> list[Cotangent]:
        if g.is_zero:
            return [_zero(e.args[i]) for i in argnums]
        deriving_from.set(e.source)
        return [self.rule.pull_back(e, i, g) for i in argnums]

    def _trace_loop(self, run: LoopRun, boxes: dict[Expr, Any]) -> None:
        """Tell autograd of a whole loop as one operation, whose pullback builds the reverse loop."""
        results = tuple(result for result in run.results if result in self.live)
        carries = [parts for parts in run.triples if parts[0] in self.live]
        items = (e for e in run.body.items if isinstance(e, Expr))
        slices = [e for e in items if e.op is AT_STEP and e.args[1] is run.step and e in self.live]
        captures = [e for e in run.body.captures if e in boxes]
        inputs = [*(init for _, init, _ in carries), *(e.args[0] for e in slices), *captures]
        if not results or not any(e in boxes for e in inputs):
            return

        def pull_back(_: Any, argnums: Sequence[int], gs: Sequence[Cotangent]) -> list[Cotangent]:
            arriving = {result: g for result, g in zip(results, gs) if not g.is_zero}
            cotangents = self._reverse_loop(run, arriving, carries, slices, captures)
            return [cotangents[k] for k in argnums]

        traced = _traced(*map(boxes.get, inputs), result=results, pull_back=pull_back)
        boxes.update((result, traced[k]) for k, result in enumerate(results))

    def _reverse_loop(
        self,
        run: LoopRun,
        arriving: dict[Expr, Cotangent],
        carries: Sequence[Sequence[Expr]],
        slices: Sequence[Expr],
        captures: Sequence[Expr],
    ) -> list[Cotangent]:
        """Build the reverse loop. Return the cotangents of the initial carries, sliced arrays and captures."""
        context, positions = run.loop.context, itertools.count()
        loop_id = LoopId(run.loop_id.length, reverse=not run.loop_id.reverse, backward=True)
        step = step_number(loop_id, context)
        variables = [variable for variable, _, _ in carries]
        adjoints = [
            Cotangent(*(carry(loop_id, next(positions), e.shape, t, context) for t in (e.dtype, BOOL)[: 1 + has_mask]))
            for e, has_mask in ((e, e in self.rule.tracked) for e in variables)
        ]
        outputs, seeds = [update for _, _, update in carries], list(adjoints)
        for result, g in arriving.items():
            if result.op is not LAST:
                at_step = AT_STEP if result.op is STACK else PIN
                outputs.append(result.args[1])
                seeds.append(g.map(lambda x, at_step=at_step: at_step.make(x, step)))  # type: ignore[misc]
        found = self.run(outputs, seeds, [*variables, *slices, *captures], run.body.captures)
        replayed = iter(_replay(run, step, [x for g in found for x in (g.value, g.used) if x is not None]))
        found = [g.map(lambda _: next(replayed)) for g in found]

        carried = []
        for variable, adjoint, update in zip(variables, adjoints, found):
            start = arriving.get(LAST.make(run.loop, variable), _zero(variable))
            carried.append((adjoint.value, start.value, update.value))
            carried += [] if adjoint.used is None else [(adjoint.used, _mask(start), _mask(update))]
        count = run.count if scalar_of(run.proceed) else STEPS.make(run.loop, run.step)
        loop = make_loop(step, carried, count)
        per_slice, per_capture = found[len(carries) : len(carries) + len(slices)], found[len(carries) + len(slices) :]
        return [
            *(adjoint.map(partial(LAST.make, loop)) for adjoint in adjoints),
            *(_zero(e.args[0]) if g.is_zero else g.map(partial(stack, loop)) for e, g in zip(slices, per_slice)),
            *(g if g.is_zero else g.summed(partial(TOTAL.make, loop)) for g in per_capture),
        ]


def _replay(run: LoopRun, step: Expr, roots: Sequence[Expr]) -> list[Expr]:
    """Make the reverse loop's expressions read the forward values that they need from stacks.

    So only a little arithmetic is done twice, and never a draw or a black box.
    """
    level = {run.loop_id}.union(*(result.loops for result in run.results))

    # A result of an inner reverse loop may read forward values alone. It must still come from the one replayed loop.
    late: set[Expr] = set()
    if any(isinstance(item, LoopRun) for item in run.body.items):
        forward = set(topological_order([run.loop, *run.roots], lambda e: e.args if e.loops or e is run.loop else ()))
        for e in topological_order(roots, lambda e: () if e in forward or run.loop_id not in e.loops else e.args):
            if e not in forward and (e.op is LOOP or not late.isdisjoint(e.args)):
                late.add(e)

    def is_forward(e: Expr) -> bool:
        rereads = e.op is AT_STEP or (isinstance(e.op, Rearrangement | Marker) and e.op is not ASSEMBLE)
        return run.loop_id in e.loops and e.loops <= level and e.op is not LOOP and not rereads and e not in late

    def reached(is_leaf: Callable[[Expr], bool]) -> list[Expr]:
        return topological_order(roots, lambda e: e.args if run.loop_id in e.loops and not is_leaf(e) else ())

    recomputed = _rematerialised(run.loop_id, list(filter(is_forward, reached(is_forward))), is_forward)
    replaced = {}
    for e in reached(lambda e: is_forward(e) and e not in recomputed):
        if run.loop_id not in e.loops:
            replaced[e] = e
        elif is_forward(e) and e not in recomputed:
            replaced[e] = step if e is run.step else AT_STEP.make(stack(run.loop, e, zero_filled=False), step)
    return rewrite(roots, replaced=replaced)


def _rematerialised(loop_id: LoopId, needed: Sequence[Expr], is_forward: Callable[[Expr], bool]) -> set[Expr]:
    """Return the forward values that the reverse loop computes again, so that fewer are stacked.

    Each takes a few instructions from other needed values, or from far smaller ones: 1 − y² beside y, say. A comparison
    or an index is never among them, as a back end may round the same formula differently the second time.
    """
    wanted, costs, recomputed = set(needed), dict[Expr, float](), set()

    def is_cheap(e: Expr) -> bool:
        return e.op in _CHEAP and e.is_float

    def inputs(e: Expr) -> Sequence[Expr]:
        return e.args if loop_id in e.loops and (is_cheap(e) or not is_forward(e)) else ()

    for e in topological_order(needed, inputs):
        cost = sum(costs[x] for x in inputs(e) if 4 * x.size > e.size or not is_forward(e))
        if is_forward(e):
            cost = cost + 1 if is_cheap(e) and cost < _MOST_REMATERIALISED else math.inf
            recomputed |= {e} if cost < math.inf else set()
        costs[e] = 0 if e in wanted else cost
    return recomputed
