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
    expr: Expr
    what: str
    entry: Entry | None = None

    def __str__(self) -> str:
        return f" It starts in {self.expr.context.describe(self.expr)}: {self.what}."


class Origins:
    """Numbers, from 1, each element in which a NaN or an infinity starts. Only the one at fault is put into words."""

    def __init__(self) -> None:
        self._starts, self._describers = [1], list[Callable[[int], Blame]]()

    def add(self, mask: np.ndarray, describe: Callable[[int], Blame]) -> np.ndarray:
        """The numbers of the mask's elements, and 0 elsewhere. `describe(k)` is for the kth of them."""
        start, origin_ids = self._starts[-1], np.zeros(mask.shape, np.int64)
        self._starts.append(start + int(np.count_nonzero(mask)))
        self._describers.append(describe)
        origin_ids[mask] = np.arange(start, self._starts[-1])
        return origin_ids

    def __getitem__(self, origin_id: int) -> Blame:
        k = bisect.bisect_right(self._starts, origin_id) - 1
        return self._describers[k](int(origin_id) - self._starts[k])


def index_of(place: Any, shape: tuple[int, ...]) -> ElementIndex:
    return tuple(map(int, np.unravel_index(place, shape)))


def at(index: ElementIndex) -> str:
    return f" at {list(index)}" if index else ""


def holding(name: Any, values: Any, index: ElementIndex) -> tuple[str, Entry | None]:
    """An argument that the user named is an entry. Others, such as a Hessian's vector, are only described."""
    words = f"{name!r} holds {np.asarray(values)[index]:g}{at(index)}"
    return words, (name, index) if isinstance(name, str) else None


def entries_behind(
    e: Expr, index: ElementIndex, steps: Mapping[Expr, int], computed: bool
) -> Iterator[tuple[Hashable, ElementIndex]]:
    """The arguments' entries that an element is a copy of; or with `computed`, an elementwise function of."""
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
    return tuple(k if size > 1 else 0 for k, size in zip(index[len(index) - e.ndim :], e.shape))
