"""Groups sharded operations into phases. A barrier lies between two, where a sum over all rows is needed, say."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from scg.backends.base import inputs_of, results_of
from scg.backends.native.sharding.propagation import ShardedOp
from scg.ir.expr import Expr
from scg.ir.regions import Region


class Phases(NamedTuple):
    """The phase of each sharded operation, and the values that outlive theirs."""

    numbers: dict[ShardedOp, int]  # counted from the last phase; a view has none
    kept: dict[Expr, bool]  # what is needed after its phase, and whether it is then needed whole


def assign_phases(region: Region, roots: Sequence[Expr], sharded_ops: dict[Expr, ShardedOp]) -> Phases:
    """Put each sharded operation in the latest phase that it can run in, so that little is kept between phases."""
    phases = Phases({}, {})
    part_in = defaultdict[Expr, set[int]](set)  # the phases that read its shards
    whole_before = dict.fromkeys(roots, 0)  # the earliest phase that needs it whole; 0 for the end

    def need_whole(values: Iterable[Expr], number: int) -> None:
        whole_before.update((x, max(whole_before.get(x, 0), number)) for x in values)

    for item in reversed(region.items):
        results = results_of(item)
        sharded_op, parts = sharded_ops.get(results[0]), set[int]().union(*(part_in[e] for e in results))
        wholes = [whole_before[e] for e in results if e in whole_before]
        if sharded_op is not None and not sharded_op.is_view:
            phases.numbers[sharded_op] = max([*parts, *(k + 1 for k in wholes)])
            parts = {phases.numbers[sharded_op]}
            phases.kept.update((e, e in whole_before) for e in results if e in whole_before or part_in[e] != parts)
        elif wholes:
            need_whole(inputs_of(item), max(wholes))
        for x, placement in sharded_op.reads if sharded_op and parts else ():
            if x in sharded_ops and sharded_ops[x].placements[x] == placement:
                part_in[x] |= parts
            else:
                need_whole([x], max(parts))
    return phases
