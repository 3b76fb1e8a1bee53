"""What a back end makes of a list of expressions."""

import gc
import heapq
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from scg import limits
from scg._utils import locks
from scg.errors import GraphError
from scg.ir.expr import UNNAMED, Expr, topological_order
from scg.ir.ops.noise import CALL
from scg.ir.regions import LoopRun

Arguments = Mapping[Hashable, Any]
Item = Expr | LoopRun  # of a region

_LAPACK_COPIES = 2  # of a matrix, in float64


def inputs_of(item: Item) -> Sequence[Expr]:
    """Return the values that an operation or a whole loop reads."""
    return item.inputs if isinstance(item, LoopRun) else item.args


def results_of(item: Item) -> Sequence[Expr]:
    """Return the values that an operation or a whole loop computes."""
    return item.results if isinstance(item, LoopRun) else [item]


@contextmanager
def compiling() -> Iterator[None]:
    """One thread at a time.

    The collector rests meanwhile. A large graph makes millions of small objects, none of them garbage, and
    scanning them again and again would take a third of the time.
    """
    with locks.COMPILING, limits.within_memory():
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()


def check_memory(needed: int, stored: Iterable[Expr]) -> None:
    """Refuses a program before it allocates, in the name of the node with the largest of the arrays."""
    if shortage := limits.shortage(needed):
        large = heapq.nlargest(20, stored, lambda e: e.nbytes)  # what the compiler made of several nodes has no name
        near = (e for array in large for e in topological_order([array])[:-6:-1])
        largest, culprit = large[0], next((e for e in near if e.context.describe(e) != UNNAMED), large[0])
        raise GraphError(
            f"This call {shortage} "
            f"Its largest arrays come from {culprit.context.describe(culprit)}: up to {list(largest.shape)}, with the "
            "samples and steps that are held at once. Use smaller arrays, shorter loops or fewer samples.",
            culprit.site,
        )


def scratch_bytes(e: Expr) -> int:
    """What its NumPy function holds meanwhile, besides the result. LAPACK takes a stack's matrices one by one."""
    if not e.op.calls_lapack:
        return 0
    return _LAPACK_COPIES * 8 * max(math.prod(arg.shape[-2:]) for arg in e.args)


class Binding(NamedTuple):
    """Aligned C-ordered arrays of the declared shapes and dtypes. No result shares memory with an argument."""

    arguments: Mapping[Hashable, np.ndarray]
    results: Sequence[np.ndarray]


class Program:
    def __call__(self, arguments: Arguments) -> list[np.ndarray]:
        """New arrays. The arguments must have their declared shapes and dtypes."""
        raise NotImplementedError

    def repeat(self, arguments: Arguments, calls: range) -> list[np.ndarray]:
        """The results for each value of the argument CALL, on a leading axis."""
        return [np.array(column) for column in zip(*(self({**arguments, CALL: call}) for call in calls))]

    def bind(self, bindings: Sequence[Binding]) -> list[Callable[[], None]]:
        """For a loop on one thread: a function for each binding, which reads and writes those very arrays."""
        return [partial(self._into, binding) for binding in bindings]

    def _into(self, binding: Binding) -> None:
        for target, result in zip(binding.results, self(binding.arguments)):
            target[...] = result


Backend = Callable[[Sequence[Expr]], Program]
