"""Calls to the user's own Python, and the per-sample objects that they may share."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from scg._utils.arrays import conform
from scg.errors import GraphError
from scg.ir.expr import FLOAT64, Expr, Shape, Type
from scg.ir.ops.samples import PerSample
from scg.ir.ops.shapes import broadcast
from scg.ir.smoothness import (
    SMOOTH,
    SmoothExcept,
    anywhere,
)


class BlackBoxState(threading.local):
    """The objects that a black box's `state=` factory has made, one for each sample of the current tile."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        self.factory = factory
        self.objects: list[Any] = []

    def __reduce__(self) -> Any:
        return BlackBoxState, (self.factory,)


class Ledger(NamedTuple):
    """A record of the black boxes' results by box, step and sample, from which a call can be replayed.

    Only the `samples` are computed, and their results are recorded. If there are none, all are read from the record.
    """

    samples: range  # if there are none, all results are taken from it
    entries: dict[tuple[int, int, int], list[np.ndarray]]


LEDGER: ContextVar[Ledger | None] = ContextVar("ledger", default=None)


@contextmanager
def _ledger() -> Iterator[Ledger | None]:
    """Yield the current ledger, and hide it meanwhile, as the user's code may call another surrogate."""
    ledger = LEDGER.get()
    token = LEDGER.set(None)
    try:
        yield ledger
    finally:
        LEDGER.reset(token)


def _is_computed(ledger: Ledger | None, first: Any, count: int) -> Any:
    """Return which of `count` samples, from number `first`, the ledger asks to be computed."""
    if ledger is None:
        return np.ones(count, bool)
    numbers = int(first) + np.arange(count)
    return (ledger.samples.start <= numbers) & (numbers < ledger.samples.stop)


class OpenStateAttr(NamedTuple):
    state: BlackBoxState
    batch_shape: Shape  # () until batching makes it (samples,)


class _OpenState(PerSample):
    """Makes the state objects for a tile. Its result is a token, which orders it before the first call with them."""

    smoothness = SMOOTH
    attr_type = OpenStateAttr

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        return attr.batch_shape, FLOAT64

    def for_samples(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool], first: Expr, count: int) -> Expr:
        return self.make(*args, first, attr=(e.attr.state, (count,)))

    def evaluate(self, e: Expr, *values: Any) -> Any:
        state = e.attr.state
        try:
            with _ledger() as ledger:
                state.objects = [state.factory() if x else None for x in _is_computed(ledger, values[-1], e.size)]
        except Exception as error:
            error.add_note(f"Raised in `state=` of a black box of {e.context.describe(e)}.\n  at {e.site}")
            raise
        return np.zeros(e.shape)


@dataclass(frozen=True, eq=False)
class BlackBox:
    """The description of one call to the user's function. No two are equal, so calls are never merged."""

    function: Callable[..., Any]
    arguments: Callable[[Sequence[Any]], Sequence[Any]]  # from the values of the nodes among them
    results: tuple[tuple[Shape, np.dtype], ...]
    returns_tuple: bool
    number: int  # among the graph's, and the stream of its random numbers
    takes_rng: bool
    vectorized: bool
    state: BlackBoxState | None

    @property
    def spans(self) -> list[range]:
        """The positions of each result in the packed row, after the token."""
        ends = itertools.accumulate((int(np.prod(shape)) for shape, _ in self.results), initial=1)
        return [range(*span) for span in itertools.pairwise(ends)]


class BlackBoxAttr(NamedTuple):
    box: BlackBox
    batch_shape: Shape  # () until batching makes it (samples,)


class _BlackBox(PerSample):
    """Calls the user's function, and gives one float64 row: a token, then the flattened results.

    The token orders the calls that share a state. The arguments are the previous token, whether the sample is active,
    the random key, the nodes passed, and once batched the first sample's number.
    """

    smoothness = SmoothExcept(jumps=anywhere, assumes_valid=True)
    attr_type = BlackBoxAttr

    def label(self, e: Expr) -> str:
        return f"blackbox({getattr(e.attr.box.function, '__name__', '...')})"

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        return (*attr.batch_shape, 1 + sum(map(len, attr.box.spans))), FLOAT64

    def differentiable(self, e: Expr, i: int) -> bool:
        return False

    def for_samples(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool], first: Expr, count: int) -> Expr:
        rows = (broadcast(new, (count, *old.shape)) for new, old in zip(args, e.args))
        return self.make(*rows, first, attr=(e.attr.box, (count,)))

    def evaluate(self, e: Expr, *values: Any) -> Any:
        _, active, keys, *nodes, first = values
        if LEDGER.get() is None:
            return self._call(e, active, keys, nodes, first)
        with _ledger() as ledger:
            computed = active & _is_computed(ledger, first, len(active))
            packed = self._call(e, computed, keys, nodes, first)
        assert ledger is not None
        for row in np.flatnonzero(computed if ledger.samples else active).tolist():
            key = e.attr.box.number, int(keys[0]), int(first) + row
            if ledger.samples:  # several, if an estimator evaluates the costs again
                ledger.entries.setdefault(key, []).append(packed[row].copy())
            else:
                packed[row] = ledger.entries[key].pop(0)
        return packed

    def _call(self, e: Expr, active: Any, keys: Any, nodes: list[Any], first: Any) -> np.ndarray:
        """Call the function for the active samples, and return their packed rows. Other rows are zero."""
        box: BlackBox = e.attr.box
        packed, samples = np.zeros(e.shape), np.flatnonzero(active)
        nodes = [np.array(node) for node in nodes]  # the function may keep or change what it is given
        columns = [packed[:, span.start : span.stop] for span in box.spans]
        calls: list[Any] = [samples] if box.vectorized and samples.size else samples.tolist()
        for rows in calls:
            args = box.arguments([node[rows] for node in nodes])
            if box.state:
                objects = box.state.objects
                args = [[objects[k] for k in rows] if box.vectorized else objects[rows], *args]
            options = {}
            if box.takes_rng:
                sample = int(first) + (0 if box.vectorized else rows)
                options["rng"] = np.random.default_rng([int(keys[0]), box.number, sample])
            try:
                with np.errstate(divide="warn", over="warn", invalid="warn"):
                    returned = box.function(*args, **options)
            except Exception as error:
                error.add_note(f"Raised in {self._where(e)}\n  at {e.site}")
                raise
            for column, result in zip(columns, self._checked(e, returned, np.shape(rows))):
                column[rows] = result
        return packed

    def _where(self, e: Expr) -> str:
        return f"{self.label(e)} of {e.context.describe(e)}."

    def _checked(self, e: Expr, returned: Any, lead: Shape) -> list[Any]:
        """Check what the function returned against its declared types, and return each result flattened."""
        box: BlackBox = e.attr.box
        results = returned if box.returns_tuple else [returned]
        flat = []
        try:
            if box.results and (not isinstance(results, tuple | list) or len(results) != len(box.results)):
                raise GraphError(f"The result must be a tuple of {len(box.results)}, as `like` is.")
            for result, (shape, dtype) in zip(results if box.results else (), box.results):
                if not (isinstance(result, float) and lead + shape == () and dtype.kind == "f"):
                    result = conform(result, lead + shape, dtype, "The result, by `like`,").reshape(*lead, -1)
                    if dtype.kind == "i" and np.abs(result).max(initial=0) > 2**53:
                        raise GraphError("An integer result must not exceed 2**53.")
                flat.append(result)
        except GraphError as error:
            raise GraphError(f"{error.args[0]} In {self._where(e)}", e.site) from None
        return flat


OPEN_STATE, BLACKBOX = _OpenState("open_state", "state"), _BlackBox("blackbox")
