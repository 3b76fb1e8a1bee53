"""Puts jobs into rounds. Slabs meet between two rounds, where a sum over all rows is needed, say."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from scg.backends.native.sharding.propagation import Job, results_of
from scg.ir.expr import Expr
from scg.ir.regions import LoopRun, Region


class Rounds(NamedTuple):
    numbers: dict[Job, int]  # counted from the last round; a view has none
    kept: dict[Expr, bool]  # what is needed after its round, and whether it is then needed whole


def in_rounds(region: Region, roots: Sequence[Expr], jobs: dict[Expr, Job]) -> Rounds:
    """Each job runs as late as it can, so that little is kept."""
    rounds = Rounds({}, {})
    part_in = defaultdict[Expr, set[int]](set)  # the rounds that read its slabs
    whole_before = dict.fromkeys(roots, 0)  # the earliest round that needs it whole; 0 for the end

    def need_whole(values: Iterable[Expr], number: int) -> None:
        whole_before.update((x, max(whole_before.get(x, 0), number)) for x in values)

    for item in reversed(region.items):
        results = results_of(item)
        job, parts = jobs.get(results[0]), set[int]().union(*(part_in[e] for e in results))
        wholes = [whole_before[e] for e in results if e in whole_before]
        if job is not None and not job.is_view:
            rounds.numbers[job] = max([*parts, *(k + 1 for k in wholes)])
            parts = {rounds.numbers[job]}
            rounds.kept.update((e, e in whole_before) for e in results if e in whole_before or part_in[e] != parts)
        elif wholes:
            need_whole(item.inputs if isinstance(item, LoopRun) else item.args, max(wholes))
        for x, form in job.reads if job and parts else ():
            if x in jobs and jobs[x].forms[x] == form:
                part_in[x] |= parts
            else:
                need_whole([x], max(parts))
    return rounds
