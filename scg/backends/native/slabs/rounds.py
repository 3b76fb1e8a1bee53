"""Puts jobs into rounds. Slabs meet between two rounds, where a sum over all rows is needed, say."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from scg.backends.native.slabs.jobs import Job, results_of
from scg.ir.expr import Expr
from scg.ir.regions import LoopRun, Region


class Rounds(NamedTuple):
    numbers: dict[Job, int]  # counted from the last round; a view has none
    kept: dict[Expr, bool]  # what is needed after its round, and whether it is then needed whole


def in_rounds(region: Region, roots: Sequence[Expr], jobs: dict[Expr, Job]) -> Rounds:
    """Each job runs as late as it can, so that little is kept."""
    rounds = Rounds({}, {})
    part_in = defaultdict[Expr, set[int]](set)
    whole_before = defaultdict[Expr, set[int]](set, {e: {0} for e in roots})
    for item in reversed(region.items):
        results = results_of(item)
        job = jobs.get(results[0])
        parts, wholes = ({k for e in results for k in table[e]} for table in (part_in, whole_before))
        if job is not None and not job.is_view:
            rounds.numbers[job] = max(parts | {k + 1 for k in wholes})
            parts, wholes = {rounds.numbers[job]}, set()
            rounds.kept.update((e, bool(whole_before[e])) for e in results if whole_before[e] or part_in[e] != parts)
        for x, form in job.reads if job else ():
            (part_in if x in jobs and jobs[x].forms[x] == form else whole_before)[x] |= parts
        for x in item.inputs if isinstance(item, LoopRun) else item.args:
            whole_before[x] |= wholes
    return rounds
