"""Hoists work on a row that is looked up, as in `softmax(table[state])`, over the gather and onto the table.

If the table has fewer rows than there are look-ups, that is less work: a tabular policy's softmax is computed once for
each state, and not for each sample and step.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from scg.ir.expr import Expr, rewrite
from scg.ir.flow import Flow
from scg.ir.ops import elementwise as ew
from scg.ir.ops.lookup import GATHER, gather
from scg.ir.ops.loops import LOOP, LoopResult
from scg.ir.ops.markers import Marker
from scg.ir.ops.samples import PerSample
from scg.ir.ops.shapes import Rearrangement, broadcast, move_axis, reshape

_MOST_ELEMENTS = 2**22  # of a table
_CHEAP = (ew.add, ew.subtract, ew.multiply, ew.negative, ew.where, ew.CAST, ew.maximum, ew.minimum)


class _TableRow(NamedTuple):
    """A value that equals `table[index]`."""

    table: Expr
    index_: Expr  # a scalar within the table
    pays: bool  # whether looking it up is less work than computing it


def hoist_over_gathers(roots: Sequence[Expr], samples: int) -> list[Expr]:
    """Rewrite f(table[index]) as f(table)[index], wherever that saves work at this number of samples."""
    flow = Flow(roots)
    if not any(e.op is GATHER for e in flow.order):
        return list(roots)
    random = flow.per_sample()
    rows: dict[Expr, _TableRow] = {}

    def is_shared(e: Expr) -> bool:
        return e not in random and not e.loops

    def rule(e: Expr, args: list[Expr]) -> Expr:
        first = rows.get(e.args[0]) if e.args else None
        if e.op is GATHER and e.args[1].size == 1 and not is_shared(e.args[1]):
            size = e.args[0].shape[e.attr]
            index = ew.minimum(ew.maximum(reshape(args[1], ()), 0), size - 1)
            if first is not None and e.size == 1 and size:  # an entry of a row
                return _look_up(first.table.ravel(), first.index_ * size + index, e)
            uses = (samples if e in random else 1) * math.prod(loop_id.length for loop_id in e.loops)
            if is_shared(e.args[0]) and 0 < 2 * size <= uses:
                rows[e] = _TableRow(reshape(move_axis(args[0], e.attr, 0), (size, *e.shape)), index, False)
        elif (row := _of_rows(e, args, [rows.get(x) for x in e.args if not is_shared(x)], rows)) is not None:
            rows[e] = row
            if row.pays:
                return _look_up(row.table, row.index_, e)
        return e.with_args(args)

    return rewrite(roots, rule)


def _of_rows(
    e: Expr, args: Sequence[Expr], varying: Sequence[_TableRow | None], rows: dict[Expr, _TableRow]
) -> _TableRow | None:
    """Return e as a row of a new table, if all that varies in it are rows at one index.

    The new table is e's operation, batched over the rows.
    """
    found = [row for row in varying if row is not None]
    if not found or len(found) < len(varying) or len({row.index_ for row in found}) > 1:
        return None
    size = len(found[0].table)
    if isinstance(e.op, PerSample | LoopResult) or e.op is LOOP or not 0 < size * e.size <= _MOST_ELEMENTS:
        return None
    tables = [rows[old].table if old in rows else new for old, new in zip(e.args, args)]
    table = broadcast(e.op.batch(e, tables, [old in rows for old in e.args]), (size, *e.shape))
    is_cheap = (
        e.op in _CHEAP
        or isinstance(e.op, Rearrangement | Marker)
        or (isinstance(e.op, ew.Elementwise) and not e.is_float)
    )
    return _TableRow(table, found[0].index_, not is_cheap or any(row.pays for row in found))


def _look_up(table: Expr, index: Expr, like: Expr) -> Expr:
    """Return `table[index]`, through a `where`, so that NaN in a row that no sample uses cannot spoil the gradient."""
    return reshape(gather(ew.where(True, table, False), index, 0), like.shape)
