"""Finds which operations and loops can run in slabs, and what each then needs of its arguments."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from scg.backends.native.schedule.fusion import VIEWS
from scg.backends.native.sharding.axes import Cut, LongAxis, is_compiled
from scg.ir.expr import Expr
from scg.ir.ops import elementwise as ew
from scg.ir.ops.lookup import SCATTER
from scg.ir.ops.loops import CARRY, LOOP, STACK, TOTAL
from scg.ir.ops.noise import NOISE
from scg.ir.ops.reductions import MATMUL, MAX, MIN, SUM, Reduction
from scg.ir.ops.shapes import ASSEMBLE, BROADCAST, aligned_axes, scalar_of
from scg.ir.regions import LoopRun, Region

# What a slab holds of a value: its own rows; a share, of which that reduction over the slabs gives the value; or all.
Form = Cut | Reduction | None
Item = Expr | LoopRun

_SMALLER = 2  # times than its operands, or a product's shares would cost more than joining those


@dataclass(eq=False)
class Job:
    """An item of a region, done in slabs."""

    item: Item
    forms: dict[Expr, Form] = field(default_factory=dict)  # of all that it computes
    needs: dict[Expr, Sequence[Form]] = field(default_factory=dict)  # of their arguments
    reads: list[tuple[Expr, Form]] = field(default_factory=list)  # what it needs from outside

    @property
    def is_view(self) -> bool:
        """It costs nothing, and so is taken again wherever it is needed."""
        return isinstance(self.item, Expr) and self.item.op in VIEWS


def results_of(item: Item) -> Sequence[Expr]:
    return item.results if isinstance(item, LoopRun) else [item]


def is_tiled(item: Item) -> bool:
    """Whether threads share out a loop in it already."""
    return isinstance(item, LoopRun) and (item.loop_id.parallel or any(map(is_tiled, item.body.items)))


def viewed(e: Expr, form: Form, jobs: dict[Expr, Job]) -> tuple[Expr, Form]:
    """What a value is a view of, and the form in which slabs then read that."""
    while e in jobs and jobs[e].is_view:
        e, form = jobs[e].reads[0] if form == jobs[e].forms[e] else (e.args[0], None)
    return e, form


def find_jobs(region: Region, axis: LongAxis) -> dict[Expr, Job]:
    """By each of their results."""
    jobs = {}
    for item in (item for item in region.items if not is_tiled(item)):
        job = _loop_job(item, axis) if isinstance(item, LoopRun) else _plain_job(item, axis)
        if job is not None:
            jobs.update(dict.fromkeys(results_of(item), job))
    return jobs


def _plain_job(e: Expr, axis: LongAxis) -> Job | None:
    form, needs = _rule(e, axis)
    is_large = form is SUM and e.op is not SUM and _SMALLER * e.size > sum(x.size for x in e.args)
    if form is None or e.op is CARRY or is_large:
        return None
    return Job(e, {e: form}, {e: needs}, list(zip(e.args, needs)))


def _loop_job(run: LoopRun, axis: LongAxis) -> Job | None:
    """Slabs cannot meet within a loop. So it may use a sum over them only to add it up further."""
    job, wanted = Job(run), list[tuple[Expr, Form]]()
    for item in _unnested(run):
        if isinstance(item, LoopRun):
            wanted += [(item.count, None), (item.proceed, None)]
            wanted += [(x, axis.cuts.get(variable)) for variable, *ends in item.triples for x in ends]
        elif not is_compiled(item):
            return None
        else:
            job.forms[item], job.needs[item] = _of_shares(item, job.forms, run.loop_id.backward) or _rule(item, axis)
            wanted += [(x, need) for x, need in zip(item.args, job.needs[item]) if x.op is not LOOP]
    if any(job.forms.get(x) not in (None, need) for x, need in wanted) or not any(job.forms.values()):
        return None
    job.reads = [(x, need) for x, need in wanted if x not in job.forms]
    return job


def _unnested(run: LoopRun) -> Iterator[Item]:
    yield run
    for item in run.body.items:
        yield from _unnested(item) if isinstance(item, LoopRun) else [item]
    yield from run.results


def _rule(e: Expr, axis: LongAxis) -> tuple[Form, Sequence[Form]]:
    whole, cut = [None] * len(e.args), axis.cuts.get(e)
    if (across := _across(e, axis)) or cut is None:
        return across or (None, whole)
    needs = [axis.in_argument(e, i, cut) for i in range(len(e.args))]
    if e.op is NOISE:  # A slab's numbers must be one run of the stream.
        works = cut.stride(e.shape) * axis.size == e.size
    else:
        works = e.op is CARRY or e.op is BROADCAST or (all if e.op is ASSEMBLE else any)(needs)
    return (cut, needs) if works else (None, whole)


def _across(e: Expr, axis: LongAxis) -> tuple[Form, Sequence[Form]] | None:
    """For an operation that reduces the long axis."""
    if e.op is MATMUL:
        inner = e.ndim - 1, e.ndim - 2
        least = max(x.size for x in e.args) if e in axis.cuts else 0  # with a table of all pairs, that decides
        cuts = (cut for x, a in zip(e.args, inner) if (cut := axis.cuts.get(x)) and cut.axis == a and x.size >= least)
        return next(((SUM, [Cut(a, cut.inner) for a in inner]) for cut in cuts), None)
    cut = axis.cuts.get(e.args[0]) if e.op in (SUM, MAX, MIN, SCATTER) else None
    if cut is None or axis.in_result(e, 0, cut):
        return None
    if isinstance(e.op, Reduction):
        return e.op, [cut]
    values, index = e.args
    return SUM, [cut, cut if cut.axis in aligned_axes(index.shape, values.shape) else None]


def _is_guard(e: Expr) -> bool:
    """Whether it is where(x == 0, 0, x · y), as the backward pass writes a product."""
    test, zero, product = e.args
    is_product = test.op is ew.equal and product.op is ew.multiply and any(x is test.args[0] for x in product.args)
    return is_product and scalar_of(zero) == 0


def _of_shares(e: Expr, forms: dict[Expr, Form], is_backward: bool) -> tuple[Form, Sequence[Form]] | None:
    """For an operation that is linear in its arguments that are shares of sums. Slab 0 takes all of other addends.

    An infinite factor can make shares NaN where their sum would be infinite. Only a backward pass may risk that,
    as a gradient is refused either way.
    """
    shared = [i for i, x in enumerate(e.args) if forms.get(x) is SUM]
    if not shared:
        return None
    if is_backward and e.op is ew.equal and scalar_of(e.args[1]) == 0:
        return MIN, [SUM, None]  # It holds for this slab alone, which nothing but a guard accepts.
    if e.op is ew.where and _is_guard(e) and forms.get(e.args[0]) is MIN:
        return SUM, [MIN, SUM, SUM]
    if e.op in (ew.add, ew.subtract, ASSEMBLE, ew.where):
        return SUM, [None if e.op is ew.where and i == 0 else SUM for i in range(len(e.args))]
    factors = (scalar_of(x) for i, x in enumerate(e.args) if i != shared[0])
    is_scaled = e.op.is_linear(e, shared[0]) and (is_backward or all(x and math.isfinite(x) for x in factors))
    if is_scaled or e.op in (*VIEWS, SUM, STACK, TOTAL) or (e.op is ew.CAST and e.is_float):
        return SUM, [SUM if i == shared[0] else None for i in range(len(e.args))]
    return None
