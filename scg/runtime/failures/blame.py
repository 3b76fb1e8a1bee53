"""Says where a bad value started, and which entry of an input or a parameter holds it."""

import bisect
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from scg.errors import Entry
from scg.ir.expr import ARGUMENT, Expr
from scg.ir.ops.elementwise import CAST, Elementwise
from scg.ir.ops.loops import AT_STEP
from scg.ir.ops.markers import Marker
from scg.ir.ops.shapes import BROADCAST, RESHAPE, SLICE, TRANSPOSE

ElementIndex = tuple[int, ...]


class Blame(NamedTuple):
    """Where a NaN or an infinity starts: the operation, the cause in words, and the argument's entry if any."""

    expr: Expr
    what: str
    entry: Entry | None = None

    def __str__(self) -> str:
        return f" It starts in {self.expr.context.describe(self.expr)}: {self.what}."


class Origins:
    """Gives an id, from 1, to each element in which a NaN or an infinity starts.

    Indexing by an id returns its `Blame`. That is built on demand, as only the origin at fault needs words.
    """

    def __init__(self) -> None:
        self._starts, self._describers = [1], list[Callable[[int], Blame]]()

    def add(self, mask: np.ndarray, describe: Callable[[int], Blame]) -> np.ndarray:
        """Return new ids for the mask's elements, and 0 elsewhere. `describe(k)` must explain the kth of them."""
        start, origin_ids = self._starts[-1], np.zeros(mask.shape, np.int64)
        self._starts.append(start + int(np.count_nonzero(mask)))
        self._describers.append(describe)
        origin_ids[mask] = np.arange(start, self._starts[-1])
        return origin_ids

    def __getitem__(self, origin_id: int) -> Blame:
        k = bisect.bisect_right(self._starts, origin_id) - 1
        return self._describers[k](int(origin_id) - self._starts[k])


def index_of(place: Any, shape: tuple[int, ...]) -> ElementIndex:
    """Return the index of the element at a flat position."""
    return tuple(map(int, np.unravel_index(place, shape)))


def at(index: ElementIndex) -> str:
    """Return " at [i, j]" for a message, or nothing for a scalar."""
    return f" at {list(index)}" if index else ""


def holding(name: Any, values: Any, index: ElementIndex) -> tuple[str, Entry | None]:
    """Return words for what an argument holds at an index, and its entry if it is a parameter or an input."""
    words = f"{name!r} holds {np.asarray(values)[index]:g}{at(index)}"
    return words, (name, index) if isinstance(name, str) else None


def entries_behind(
    e: Expr, index: ElementIndex, steps: Mapping[Expr, int], computed: bool
) -> Iterator[tuple[Hashable, ElementIndex]]:
    """Yield the name and index of each argument's entry that an element of e is a copy of.

    With `computed`, also follow elementwise operations. `steps` has the current step of each loop under way.
    """
    pending, seen = [(e, _unbroadcast(index, e))], set()
    while pending:
        e, index = key = pending.pop()
        if key in seen:
            continue
        seen.add(key)
        if e.op is ARGUMENT:
            yield e.attr.name, index
        elif e.op is RESHAPE:
            pending.append((e.args[0], index_of(np.ravel_multi_index(index, e.shape) if index else 0, e.args[0].shape)))
        elif e.op is TRANSPOSE:
            pending.append((e.args[0], tuple(index[e.attr.index(a)] for a in range(e.ndim))))
        elif e.op is SLICE:
            whole = e.ndim - len(e.attr)
            pending.append((e.args[0], index[:whole] + tuple(r[k] for r, k in zip(e.attr, index[whole:]))))
        elif e.op is AT_STEP and e.args[1] in steps:
            pending.append((e.args[0], (steps[e.args[1]], *index)))
        elif e.op is BROADCAST or isinstance(e.op, Marker) or e.op is CAST:
            pending.append((e.args[0], _unbroadcast(index, e.args[0])))
        elif computed and isinstance(e.op, Elementwise):
            pending += [(arg, _unbroadcast(index, arg)) for arg in reversed(e.args)]


def _unbroadcast(index: ElementIndex, e: Expr) -> ElementIndex:
    """Return the index into e of the element that broadcasting puts at `index`."""
    return tuple(k if size > 1 else 0 for k, size in zip(index[len(index) - e.ndim :], e.shape))
