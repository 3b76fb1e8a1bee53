"""The interface that each back end implements, and the checks that they share."""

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
    """Let one thread compile at a time, with the garbage collector paused.

    A large graph makes millions of small objects, none of them garbage, and scanning them again and again would take a
    third of the time.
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
    """Raise GraphError if `needed` bytes do not fit, naming the node behind the largest of the `stored` arrays."""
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
    """Return the memory that e's NumPy function holds besides its result. LAPACK takes one matrix at a time."""
    if not e.op.calls_lapack:
        return 0
    return _LAPACK_COPIES * 8 * max(math.prod(arg.shape[-2:]) for arg in e.args)


class Binding(NamedTuple):
    """The arrays that a bound call reads and writes in place.

    They are aligned and C-ordered, with the declared shapes and dtypes. No result shares memory with an argument.
    """

    arguments: Mapping[Hashable, np.ndarray]
    results: Sequence[np.ndarray]


class Program:
    """A compiled function from named arguments to a list of arrays."""

    def __call__(self, arguments: Arguments) -> list[np.ndarray]:
        """Return the results as new arrays. The arguments must have their declared shapes and dtypes."""
        raise NotImplementedError

    def repeat(self, arguments: Arguments, calls: range) -> list[np.ndarray]:
        """Run once for each value of the argument CALL, and return the results stacked on a leading axis."""
        return [np.array(column) for column in zip(*(self({**arguments, CALL: call}) for call in calls))]

    def bind(self, bindings: Sequence[Binding]) -> list[Callable[[], None]]:
        """Return a function for each binding, which runs the program on those very arrays.

        They suit a tight loop, and must all be called from one thread.
        """
        return [partial(self._into, binding) for binding in bindings]

    def _into(self, binding: Binding) -> None:
        for target, result in zip(binding.results, self(binding.arguments)):
            target[...] = result


Backend = Callable[[Sequence[Expr]], Program]
