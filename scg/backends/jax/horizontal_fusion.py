"""Horizontal fusion: runs independent operations of one kind as one, such as those that a Python loop declared.

XLA takes milliseconds to compile each kernel, and a GPU microseconds to start it.
"""

from collections import Counter
from collections.abc import Hashable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from scg.backends.base import Item, inputs_of, results_of
from scg.backends.jax.operations import literal
from scg.ir.expr import BOOL, CONSTANT, Expr, Primitive, rewrite, topological_order, value_of
from scg.ir.ops.elementwise import add, bitwise_or
from scg.ir.ops.noise import NOISE
from scg.ir.regions import LoopRun

_FEWEST = 32  # operations that repay stacking their arguments

ADD_ALL = Primitive("add_all")  # any number of arguments, of one shape. On booleans it is `or`.


def join_sums(roots: Sequence[Expr]) -> list[Expr]:
    """Make one operation of each long chain of additions whose partial sums nothing else reads."""

    def adds(e: Expr) -> bool:
        is_sum = e.op is add or (e.op is bitwise_or and e.dtype == BOOL)
        return is_sum and e.args[0].shape == e.args[1].shape

    everything = topological_order(roots)
    readers = Counter([*roots, *(arg for e in everything for arg in e.args)])
    partial = {
        x for e in filter(adds, everything) for x in e.args if adds(x) and readers[x] == 1 and x.loops == e.loops
    }
    terms: dict[Expr, list[Expr]] = {}

    def join(e: Expr, args: list[Expr]) -> Expr:
        if adds(e):
            fewer, more = sorted((terms.pop(x) if x in partial else [new] for x, new in zip(e.args, args)), key=len)
            more += fewer
            terms[e] = more
            if e not in partial and len(more) >= _FEWEST:
                return ADD_ALL.make(*more)
        return e.with_args(args)

    return rewrite(roots, join)


def fusion_groups(items: Sequence[Item]) -> list[list[Item]]:
    """Return the items in groups, each after all that it reads. Members differ only in their arguments' values."""
    depths: dict[Expr, int] = {}
    groups: dict[tuple[int, Hashable], list[Item]] = {}
    for item in items:
        depth = 1 + max((depths.get(e, 0) for e in inputs_of(item)), default=0)
        depths.update(dict.fromkeys(results_of(item), depth))
        groups.setdefault((depth, _kind(item)), []).append(item)
    in_order = (groups[key] for key in sorted(groups, key=lambda key: key[0]))
    return [part for group in in_order for part in ([group] if _pays(group) else [[item] for item in group])]


def _kind(item: Item) -> Hashable:
    """Return a key that is equal for operations that can run as one."""
    if isinstance(item, LoopRun) or item.op is ADD_ALL:
        return item
    if item.op is NOISE:  # of any stream
        return NOISE, item.attr.kind, item.shape, item.dtype, *map(id, item.args)
    return item.op, item.attr, *((arg.shape, arg.dtype) for arg in item.args)


def _pays(group: Sequence[Item]) -> bool:
    """Return whether to fuse the group. Two draws already repay it, as Philox is a hundred operations."""
    return len(group) >= _FEWEST or (isinstance(group[0], Expr) and group[0].op is NOISE)


class StackedValues(dict[Expr, Array]):
    """The traced value of each expression. Those of a group stay in one stack, until one is needed alone."""

    def __init__(self, given: dict[Expr, Array]) -> None:
        super().__init__(given)
        self._stacks: list[Array] = []
        self._rows: dict[Expr, tuple[int, int]] = {}

    def __missing__(self, e: Expr) -> Array:
        number, row = self._rows[e]
        self[e] = self._stacks[number][row]
        return self[e]

    def add_stack(self, members: Sequence[Expr], stack: Array) -> None:
        """Record that the members' values are the rows of the stack."""
        self._rows.update((e, (len(self._stacks), row)) for row, e in enumerate(members))
        self._stacks.append(stack)

    def stacked(self, members: Sequence[Expr]) -> Array:
        """Return the members' values on a leading axis, taking rows of existing stacks where it can."""
        places: dict[Hashable, list[int]] = {}
        for k, e in enumerate(members):
            places.setdefault(self._source(e), []).append(k)
        pieces = [self._piece([members[k] for k in found]) for found in places.values()]
        return _taken(jnp.concatenate(pieces), np.argsort(np.concatenate(list(places.values()))).tolist())

    def _source(self, e: Expr) -> Hashable:
        """Return the number of the stack that holds e; else CONSTANT for a known number, or None."""
        return self._rows[e][0] if e in self._rows else CONSTANT if e.op is CONSTANT and e.size == 1 else None

    def _piece(self, members: Sequence[Expr]) -> Array:
        """Return the stacked values of members that all have one source."""
        source = self._source(members[0])
        if isinstance(source, int):
            return _taken(self._stacks[source], [self._rows[e][1] for e in members])
        if source is CONSTANT:
            return literal(np.stack([value_of(e) for e in members]))
        return jnp.stack([self[e] for e in members])


def _taken(stack: Array, rows: list[int]) -> Array:
    return stack if rows == list(range(len(stack))) else stack[np.array(rows)]
