"""Rewrites a region by a plan: each round of jobs becomes a parallel loop over the slabs."""

import dataclasses
import math

import numpy as np

from scg.backends.native.sharding.axes import Cut
from scg.backends.native.sharding.planner import Plan
from scg.backends.native.sharding.propagation import Form, Item, Job, results_of
from scg.ir.expr import BOOL, INT, Expr, Shape, constant, derived_from, deriving_from, topological_order
from scg.ir.ops.elementwise import CAST, cast, where
from scg.ir.ops.lookup import SCATTER
from scg.ir.ops.loops import AT_STEP, LoopId, carry, make_loop, stack, step_number
from scg.ir.ops.noise import NOISE
from scg.ir.ops.reductions import SUM
from scg.ir.ops.shapes import concatenate, move_axis, reshape, resized, take_range, with_size
from scg.ir.ops.windows import WINDOWS
from scg.ir.regions import LoopRun


def built(plan: Plan) -> dict[Expr, Expr]:
    """What to put in the place of the region's roots."""
    builder = _Builder(plan)
    with derived_from(None):
        for item in plan.region.items:
            builder.add(item)
        return {e: builder.whole(e) for e in plan.roots}


class _Round:
    """One loop over the slabs. The last slab steps back, and so may start with rows that the one before has."""

    def __init__(self, plan: Plan) -> None:
        self.size, self.rows, self.count = plan.size, plan.rows, math.ceil(plan.size / plan.rows)
        self.step = step_number(LoopId(self.count, parallel=True), plan.context)
        self.loop, self.overlap = make_loop(self.step), self.count * self.rows - self.size
        self.start = np.minimum(self.step * self.rows, self.size - self.rows) if self.overlap else self.step * self.rows

    def shape(self, e: Expr, form: Form) -> Shape:
        if not isinstance(form, Cut):
            return e.shape
        return with_size(e.shape, form.axis - e.ndim, e.shape[form.axis] // self.size * self.rows)

    def taken(self, x: Expr, form: Form) -> Expr:
        """A slab's part of the whole value."""
        if not isinstance(form, Cut):
            return x if form is None else where(self.step == 0, x, constant(0, x.dtype))
        apart, axis = _apart(x, form, self.size)
        windows = move_axis(WINDOWS.make(apart, attr=(axis - apart.ndim, self.rows)), axis, 0)
        return reshape(move_axis(AT_STEP.make(windows, self.start), -1, axis), self.shape(x, form))

    def joined(self, part: Expr, form: Form, shape: Shape) -> Expr:
        """The whole value."""
        if not isinstance(form, Cut):
            slabs = stack(self.loop, part)
            return reshape(take_range(slabs, 0, range(1)) if form is None else form.over(slabs, [0]), shape)
        apart, axis = _apart(part, form, self.rows)
        slabs = move_axis(stack(self.loop, apart), 0, axis)
        if self.overlap:
            first, last = (take_range(slabs, axis, x) for x in (range(self.count - 1), range(self.count)[-1:]))
            pieces = first, take_range(last, axis + 1, range(self.overlap, self.rows))
            slabs = concatenate([x.reshape(with_size(apart.shape, axis - apart.ndim, -1)) for x in pieces], axis)
        return reshape(slabs, shape)

    def operation(self, e: Expr, job: Job, args: list[Expr]) -> Expr:
        form = job.forms[e]
        if form is SUM and self.overlap:
            args = [self._once(x, need) if isinstance(need, Cut) else x for x, need in zip(args, job.needs[e])]
        if not isinstance(form, Cut):
            return e.with_args(args)
        shape = self.shape(e, form)
        if e.op is NOISE:
            kind, stream, _, dtype = e.attr
            return NOISE.make(args[0], args[1] + self.start * form.stride(e.shape), attr=(kind, stream, shape, dtype))
        if e.op is SCATTER:
            return SCATTER.make(*args, attr=(e.attr[0], shape))
        return resized(e, args, {form.axis: shape[form.axis]})

    def _once(self, x: Expr, cut: Cut) -> Expr:
        """With zeros in the rows that belong to the slab before."""
        if x.op is CAST:  # A kernel is quicker to sum what it widens last.
            return cast(self._once(x.args[0], cut), x.dtype)
        rows = np.arange(x.shape[cut.axis]) // cut.inner % self.rows
        numbers = constant(rows.reshape(-1, *[1] * (x.ndim - 1 - cut.axis)), INT)
        is_own = numbers >= self.step * self.rows - self.start
        return is_own & x if x.dtype == BOOL else where(is_own, x, constant(0, x.dtype))


def _apart(x: Expr, cut: Cut, size: int) -> tuple[Expr, int]:
    """With the long axis as one of its own; and which that is."""
    outer = x.shape[cut.axis] // (size * cut.inner)
    before = x.shape[: cut.axis] + (outer,) * (outer > 1)
    return reshape(x, (*before, size, *(cut.inner,) * (cut.inner > 1), *x.shape[cut.axis + 1 :])), len(before)


class _Builder:
    def __init__(self, plan: Plan) -> None:
        self.jobs = plan.jobs
        rounds = {number: _Round(plan) for number in set(plan.rounds.values())}
        self.rounds = {job: rounds[number] for job, number in plan.rounds.items()}
        self.wholes: dict[Expr, Expr] = {e: e for e in plan.region.captures}
        self.parts: dict[Expr, Expr] = {}  # of the jobs' results, each in its own round

    def add(self, item: Item) -> None:
        job = self.jobs.get(results_of(item)[0])
        if job is None or not job.is_view:
            made: dict[Expr, Expr] = {}
            self._rebuild(item, job, made)
            (self.parts if job else self.wholes).update((e, made[e]) for e in results_of(item))

    def whole(self, e: Expr) -> Expr:
        def is_view(x: Expr) -> bool:
            return x not in self.wholes and self.jobs[x].is_view

        for x in topological_order([e], lambda x: x.args if is_view(x) else ()) if e not in self.wholes else ():
            if is_view(x):
                self.wholes[x] = x.with_args([self.wholes[arg] for arg in x.args])
            elif x not in self.wholes:
                job = self.jobs[x]
                self.wholes[x] = self.rounds[job].joined(self.parts[x], job.forms[x], x.shape)
        return self.wholes[e]

    def _part(self, e: Expr, form: Form, here: _Round) -> Expr:
        views = []
        while (job := self.jobs.get(e)) and job.is_view and job.forms[e] == form:
            views.append((e, job))
            e, form = job.reads[0]
        if job is None or job.forms[e] != form:
            part = here.taken(self.whole(e), form)
        elif self.rounds[job] is here:
            part = self.parts[e]
        else:
            part = AT_STEP.make(stack(self.rounds[job].loop, self.parts[e]), here.step)
        for view, job in reversed(views):
            part = here.operation(view, job, [part, *map(self.whole, view.args[1:])])
        return part

    def _rebuild(self, item: Item, job: Job | None, made: dict[Expr, Expr]) -> None:
        """In its job's slabs, or else whole. A loop gets a new label, and loses its unused carries."""

        def operand(x: Expr, need: Form) -> Expr:
            if job is None:
                return made[x] if x in made else self.whole(x)
            if x not in made:
                return self._part(x, need, self.rounds[job])
            return made[x] if job.forms[x] == need else self.rounds[job].taken(made[x], need)

        if isinstance(item, Expr):
            deriving_from.set(item.source)
            args = [operand(x, job.needs[item][i] if job else None) for i, x in enumerate(item.args)]
            made[item] = self.rounds[job].operation(item, job, args) if job else item.with_args(args)
            return
        loop_id, context = dataclasses.replace(item.loop_id), item.loop.context
        made[item.step] = step_number(loop_id, context)
        for k, (x, _, _) in enumerate(item.triples):
            made[x] = carry(loop_id, k, self.rounds[job].shape(x, job.forms[x]) if job else x.shape, x.dtype, context)
        for inner in item.body.items:
            if isinstance(inner, LoopRun) or inner.args:
                self._rebuild(inner, job, made)
        triples = [[operand(x, job.forms[triple[0]] if job else None) for x in triple] for triple in item.triples]
        loop = make_loop(made[item.step], triples, operand(item.count, None), operand(item.proceed, None))
        for e in item.results:
            made[e] = e.op.make(loop, operand(e.args[1], job.needs[e][1] if job else None), attr=e.attr)
