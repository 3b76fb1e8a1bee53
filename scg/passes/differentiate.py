"""Records autograd's backward pass as expressions.

autograd traces the program with expressions as its values, so the cotangents that it computes are
expressions too. Each primitive supplies its own vector-Jacobian product, and a loop's is another loop.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import autograd.builtins
from autograd import make_vjp
from autograd.extend import Box, VSpace, defvjp_argnums, primitive

from scg.ir import elementwise as ew
from scg.ir.expr import Expr, derived_from, deriving_from, ordered, rewrite
from scg.ir.flow import Flow, differentiable
from scg.ir.loops import AT_STEP, LAST, LOOP, STACK, STEPS, TOTAL, Label, carry, make_loop, stack, step_number
from scg.ir.markers import PIN, Marker
from scg.ir.reductions import MATMUL
from scg.ir.regions import LoopRun, region
from scg.ir.shapes import ASSEMBLE, Rearrangement, full, scalar_of

_MOST_PIECES = 64  # that one assembly takes by merging; merging without end would take quadratic time
_CHEAP = {ew.add, ew.subtract, ew.multiply, ew.negative, ew.absolute, ew.where, ew.CAST}
_MOST_REDONE = 4  # operations, to save one stack


def is_zero(e: Expr) -> bool:
    return scalar_of(e) == 0


def _add(x: Expr, y: Expr) -> Expr:
    """The cotangents of x[0], x[1], ... go into one array, rather than each into zeros of its own."""
    if is_zero(x) or is_zero(y):
        return y if is_zero(x) else x
    rest, last = x.args if x.op.name == "add" and x.args[0].shape == x.args[1].shape else (None, x)
    if last.op is y.op is ASSEMBLE and last.attr[0] == y.attr[0] and len(last.args) < _MOST_PIECES:
        merged = ASSEMBLE.make(*last.args, *y.args, attr=(y.attr[0], last.attr[1] + y.attr[1]))
        return merged if rest is None else rest + merged
    return x + y


class _ExprBox(Box):
    __slots__ = ()


class _ExprSpace(VSpace):
    def __init__(self, value: Expr) -> None:
        self.shape, self.dtype = value.shape, value.dtype

    def zeros(self) -> Expr:
        return full(self.shape, 0, self.dtype)

    _add = _mut_add = staticmethod(_add)


_ExprBox.register(Expr)
_ExprSpace.register(Expr)


@primitive
def _traced(*args: Expr, result: Any, pull_back: Callable[..., Any]) -> Any:
    """The forward pass has been built already, so autograd needs only to be told of each step."""
    return result


defvjp_argnums(_traced, lambda argnums, ans, args, kwargs: lambda g: kwargs["pull_back"](ans, argnums, g))


def vjp(outputs: Sequence[Expr], cotangents: Sequence[Expr], wrt: Sequence[Expr]) -> list[Expr]:
    """The cotangents of `wrt`, which may be any expressions: they are taken as independent leaves."""
    with derived_from(None):
        return _Backward(outputs, wrt).run(outputs, cotangents, wrt, ())


class _Backward:
    def __init__(self, outputs: Sequence[Expr], wrt: Sequence[Expr]) -> None:
        flow, leaves = Flow(outputs), set(wrt)
        useful = flow.upstream(outputs, lambda e, i: e not in leaves and differentiable(e, i))
        self.live = useful & flow.downstream(wrt, differentiable)
        ignorable = [(e, arg) for e in self.live for i, arg in flow.edges[e] if e.op.masks(e, i)]
        self.masked = flow.upstream((arg for _, arg in ignorable), differentiable)
        # Masking a matrix product takes a pass over an operand, so only `where` gets it.
        self.in_branch = flow.upstream((arg for e, arg in ignorable if e.op is ew.where), differentiable)

    def run(
        self, outputs: Sequence[Expr], cotangents: Sequence[Expr], wrt: Sequence[Expr], held: Sequence[Expr]
    ) -> list[Expr]:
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

        zeros = tuple(full(e.shape, 0, e.dtype) for e in wrt)
        return list(make_vjp(forward)(tuple(wrt))[0]((*cotangents, zeros)))

    def _pull_back(self, e: Expr, argnums: Sequence[int], g: Expr) -> list[Expr]:
        if is_zero(g):
            return [full(e.args[i].shape, 0, e.args[i].dtype) for i in argnums]
        deriving_from.set(e.source)
        masked = e in (self.in_branch if e.op is MATMUL else self.masked)
        return [e.op.vjp(e, i, g, masked) for i in argnums]

    def _trace_loop(self, run: LoopRun, boxes: dict[Expr, Any]) -> None:
        results = tuple(result for result in run.results if result in self.live)
        triples = [triple for triple in run.triples if triple[0] in self.live]
        items = (e for e in run.body.items if isinstance(e, Expr))
        slices = [e for e in items if e.op is AT_STEP and e.args[1] is run.step and e in self.live]
        captures = [e for e in run.body.captures if e in boxes]
        inputs = [*(init for _, init, _ in triples), *(e.args[0] for e in slices), *captures]
        if not results or not any(e in boxes for e in inputs):
            return

        def pull_back(_: Any, argnums: Sequence[int], gs: Sequence[Expr]) -> list[Expr]:
            arriving = {result: g for result, g in zip(results, gs) if not is_zero(g)}
            cotangents = self._reverse_loop(run, arriving, triples, slices, captures)
            return [cotangents[k] for k in argnums]

        traced = _traced(*map(boxes.get, inputs), result=results, pull_back=pull_back)
        boxes.update((result, traced[k]) for k, result in enumerate(results))

    def _reverse_loop(
        self,
        run: LoopRun,
        arriving: dict[Expr, Expr],
        triples: Sequence[Sequence[Expr]],
        slices: Sequence[Expr],
        captures: Sequence[Expr],
    ) -> list[Expr]:
        """The cotangents of the initial carries, of the sliced sequences and of the captured values."""
        owner = run.loop.owner
        label = Label(run.label.length, reverse=not run.label.reverse, backward=True)
        step = step_number(label, owner)
        variables = [triple[0] for triple in triples]
        adjoints = [carry(label, k, e.shape, e.dtype, owner) for k, e in enumerate(variables)]
        outputs, seeds = [update for _, _, update in triples], list(adjoints)
        for result, g in arriving.items():
            if result.op is not LAST:
                outputs.append(result.args[1])
                seeds.append((AT_STEP if result.op is STACK else PIN).make(g, step))
        wrt = [*variables, *slices, *captures]
        cotangents = _replay(run, step, self.run(outputs, seeds, wrt, run.body.captures))

        starts = [arriving.get(LAST.make(run.loop, e), full(e.shape, 0, e.dtype)) for e in variables]
        count = run.count if scalar_of(run.go) else STEPS.make(run.loop, run.step)
        loop = make_loop(step, list(zip(adjoints, starts, cotangents)), count)
        per_slice, per_capture = (
            cotangents[len(triples) :][part] for part in (slice(len(slices)), slice(len(slices), None))
        )
        return [
            *(LAST.make(loop, adjoint) for adjoint in adjoints),
            *(full((label.length, *g.shape), 0, g.dtype) if is_zero(g) else stack(loop, g) for g in per_slice),
            *(g if is_zero(g) else TOTAL.make(loop, g) for g in per_capture),
        ]


def _replay(run: LoopRun, step: Expr, roots: Sequence[Expr]) -> list[Expr]:
    """Makes expressions of the reverse loop read the forward values that they need from stacks.

    So only a little arithmetic is done twice, and never a draw or a black box.
    """
    level = {run.label}.union(*(result.loops for result in run.results))

    def is_forward(e: Expr) -> bool:
        rereads = e.op is AT_STEP or (isinstance(e.op, Rearrangement | Marker) and e.op is not ASSEMBLE)
        return run.label in e.loops and e.loops <= level and e.op is not LOOP and not rereads

    def reached(is_leaf: Callable[[Expr], bool]) -> list[Expr]:
        return ordered(roots, lambda e: e.args if run.label in e.loops and not is_leaf(e) else ())

    redone = _redone(run.label, list(filter(is_forward, reached(is_forward))), is_forward)
    replaced = {}
    for e in reached(lambda e: is_forward(e) and e not in redone):
        if run.label not in e.loops:
            replaced[e] = e
        elif is_forward(e) and e not in redone:
            replaced[e] = step if e is run.step else AT_STEP.make(stack(run.loop, e, zero_filled=False), step)
    return rewrite(roots, replaced=replaced)


def _redone(label: Label, needed: Sequence[Expr], is_forward: Callable[[Expr], bool]) -> set[Expr]:
    """What takes a few instructions, from other needed values or from far smaller ones: 1 − y² beside y, say.

    A comparison or an index is never among them, as a back end may round the same formula otherwise a second time.
    """
    wanted, costs, redone = set(needed), dict[Expr, float](), set()

    def is_cheap(e: Expr) -> bool:
        return e.op in _CHEAP and e.is_float

    def inputs(e: Expr) -> Sequence[Expr]:
        return e.args if label in e.loops and (is_cheap(e) or not is_forward(e)) else ()

    for e in ordered(needed, inputs):
        cost = sum(costs[x] for x in inputs(e) if 4 * x.size > e.size or not is_forward(e))
        if is_forward(e):
            cost = cost + 1 if is_cheap(e) and cost < _MOST_REDONE else math.inf
            redone |= {e} if cost < math.inf else set()
        costs[e] = 0 if e in wanted else cost
    return redone
