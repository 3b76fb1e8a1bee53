"""Turns expressions for one sample into expressions for a tile of samples, on a leading axis."""

import dataclasses
from collections.abc import Sequence

from scg.ir.expr import Expr, rewrite
from scg.ir.flow import Flow
from scg.ir.loops import CARRY, LOOP, STEP, Label, Loop, carry, make_loop, step_number
from scg.ir.reductions import MATMUL
from scg.ir.samples import PerSample
from scg.ir.shapes import broadcast


class Batcher:
    def __init__(self, roots: Sequence[Expr]) -> None:
        self.roots, self.flow = roots, Flow(roots)
        self.batched = self.flow.downstream(e for e in self.flow.order if isinstance(e.op, PerSample))

    def tile(self, first: Expr, count: int) -> list[Expr]:
        """The roots for `count` samples, from number `first`. A root that they all share gains no axis."""
        labels: dict[Label, Label] = {label: dataclasses.replace(label) for label in self.flow.loops}

        def rule(e: Expr, args: list[Expr]) -> Expr:
            if e.op is STEP:
                return step_number(labels[e.attr[0]], e.owner)
            if e.op is CARRY:
                shape = (count, *e.shape) if e in self.batched else e.shape
                return carry(labels[e.attr[0]], e.attr[1], shape, e.dtype, e.owner)
            if e.op is LOOP:
                step, steps, go, *rest = args
                triples = [[broadcast(x, rest[k].shape) for x in rest[k : k + 3]] for k in range(0, len(rest), 3)]
                return make_loop(step, triples, steps, go.any() if Loop.of(e).go in self.batched else go)
            batched = [arg in self.batched for arg in e.args]
            if isinstance(e.op, PerSample):
                return e.op.spread(e, args, batched, first, count)
            # Products are always refolded, so that a weight's gradient is one product and not a sum of many.
            return e.op.batch(e, args, batched) if e in self.batched or e.op is MATMUL else e.with_args(args)

        return rewrite(self.roots, rule)
