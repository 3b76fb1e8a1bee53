"""Chooses the axis, the rows of a slab, and the rounds that are worth it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from scg.backends.native.codegen.elementwise import is_native
from scg.backends.native.codegen.llvm import Target
from scg.backends.native.sharding.axes import Cut, LongAxis
from scg.backends.native.sharding.costs import TO_COPY, TO_JOIN, TO_KEEP, RoundCosts, operations, work
from scg.backends.native.sharding.phases import Rounds, in_rounds
from scg.backends.native.sharding.propagation import Job, find_jobs, is_tiled, viewed
from scg.ir.expr import NO_CONTEXT, Context, Expr
from scg.ir.flow import Flow
from scg.ir.ops.loops import STACK
from scg.ir.regions import Region

_LEAST_WORK, _LEAST_GAIN = 100_000, 0.1  # cycles; a share of them
_MOST_AXES, _MOST_TRIES, _SHORTEST = 12, 3, 8
_COUNTS, _FEW, _MANY = [2, 4, 6, 8, 16, 32, 64, 128, 256], 8, 16  # of slabs
_SMALL_SLAB, _CACHED_SLAB, _LARGE_STEP = 50_000, 400_000, 4_000_000  # cycles
_NEARLY_BEST = 1.04


class Plan(NamedTuple):
    region: Region
    roots: Sequence[Expr]
    context: Context
    size: int  # of the axis
    rows: int  # of a slab
    jobs: dict[Expr, Job]
    rounds: dict[Job, int]
    gain: float  # in cycles, on two threads


class Chooser:
    def __init__(self, region: Region, roots: Sequence[Expr], target: Target) -> None:
        self.region, self.roots, self.target = region, roots, target
        self.works = {item: {e: work(e, target) * times for e, times in operations(item)} for item in region.items}
        self.totals = {item: sum(works.values()) for item, works in self.works.items()}
        self.total = sum(self.totals.values())

    def best(self) -> Plan | None:
        """For the region, or else for the body of a loop that has most of its work. None if slabs would not pay."""
        if self.total <= _LEAST_WORK:
            return None
        plans = (plan for plan in map(self._plan, self._axes()) if plan and plan.gain > _LEAST_GAIN * self.total)
        plan, main = max(plans, key=lambda plan: plan.gain, default=None), max(self.totals, key=self.totals.__getitem__)
        if isinstance(main, Expr) or is_tiled(main) or 2 * self.totals[main] < self.total:
            return plan
        is_covered = plan and main.results[0] in plan.jobs
        return plan if is_covered else Chooser(main.body, main.roots, self.target).best() or plan

    def _axes(self) -> Iterator[LongAxis]:
        """Those of the heaviest operations, and those that reshapes merge into them, if they reach much of the work."""
        works = Counter({e: x for item, own in self.works.items() if not is_tiled(item) for e, x in own.items()})
        if 4 * works.total() < self.total:
            return
        flow, tried, pending = Flow(self.roots), list[LongAxis](), [e for e, _ in works.most_common(_MOST_AXES)][::-1]
        while pending and len(tried) < _MOST_AXES:
            e = pending.pop()
            for a, size in enumerate(e.shape):
                if size >= _SHORTEST and not any(x.size == size and x.cuts.get(e) == Cut(a) for x in tried):
                    tried.append(axis := LongAxis(flow, e, a))
                    pending += axis.unmerged[:1]
                    if 4 * sum(works[x] for x in axis.cuts) > self.total:
                        yield axis

    def _plan(self, axis: LongAxis) -> Plan | None:
        """Rounds that lose time are dropped. That changes what the others take and give, so all is weighed again."""
        jobs = find_jobs(self.region, axis)
        for _ in range(_MOST_TRIES):
            rounds = in_rounds(self.region, self.roots, jobs)
            costs = self._costs(axis.size, jobs, rounds)
            if not costs or not (rows := _rows(max(costs.values(), key=lambda x: x.usual))):
                break
            gains = {k: x.usual - x.time(rows) for k, x in costs.items()}
            if min(gains.values()) > 0:
                context = next((e.context for e in axis.cuts if e.context is not NO_CONTEXT), NO_CONTEXT)
                return Plan(
                    self.region, self.roots, context, axis.size, rows, jobs, rounds.numbers, sum(gains.values())
                )
            jobs = {e: job for e, job in jobs.items() if job.is_view or gains[rounds.numbers[job]] > 0}
        return None

    def _costs(self, size: int, jobs: dict[Expr, Job], rounds: Rounds) -> dict[int, RoundCosts]:
        costs = defaultdict[int, RoundCosts](lambda: RoundCosts(size, self.total, self.target))
        for job, number in rounds.numbers.items():
            costs[number].add(job, self.works[job.item])
        ends = {viewed(e, None, jobs)[0] for e in self.roots if not e.loops}
        for e, is_whole in rounds.kept.items():
            each = TO_COPY if e in ends else TO_JOIN if is_whole else 0 if e.op is STACK else TO_KEEP
            costs[rounds.numbers[jobs[e]]].keep(e, jobs[e].forms[e], each)
        reads = ((*viewed(*read, jobs), number) for job, number in rounds.numbers.items() for read in job.reads)
        for x, form, number in dict.fromkeys(reads):
            if isinstance(form, Cut) and x in self.works and x not in jobs and is_native(x):
                costs[number].keep(x, form, TO_JOIN)  # it could have stayed in a register
        return costs


def _rows(costs: RoundCosts) -> int:
    """Of the most slabs that cost little more than the best number. Large steps alone could keep many cores busy."""
    size, least = costs.size, _FEW if costs.heaviest > _LARGE_STEP else 2
    counts = [n for n in _COUNTS if n == 2 or costs.usual > n * (_SMALL_SLAB if n <= _MANY else _CACHED_SLAB)]
    choices = {math.ceil(size / n / unit) * unit for n in counts for unit in (1, 8, 16)}
    times = {rows: costs.time(rows) for rows in choices if rows > 1 and math.ceil(size / rows) >= least}
    good = (rows for rows, time in times.items() if time <= _NEARLY_BEST * min(times.values()))
    return min(good, key=lambda rows: (-math.ceil(size / rows), times[rows], rows), default=0)
