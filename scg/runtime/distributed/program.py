"""A program whose samples are split into parts that run on workers. No part splits a tile of samples.

The parts, and the order in which their results are added, depend on the graph and the number of samples
alone. Only their packing into tasks adapts, so results do not depend on the workers.
"""

import contextvars
import functools
import itertools
import math
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from scg.backends.base import Arguments, Backend, Program, check_memory, compiling
from scg.compiler.transforms.tiles import Tiling, part_arguments
from scg.ir.expr import ARGUMENT, Expr, topological_order
from scg.ir.ops.host import LEDGER, Ledger
from scg.ir.ops.noise import CALL
from scg.pickling import boxes_in, user_code
from scg.runtime.distributed.workers import Workers

_MAX_PARTS, _MAX_PIECES, _MAX_ELEMENTS = 1024, 2**16, 2**26  # per call; in flight; in their results
_FEW_PARTS = 128  # below which each sample's black boxes run as tasks of their own
_MIN_TASKS, _MAX_TASKS = 4, 1024
_FIRST_GUESS, _TASK_SECONDS, _BYTES_PER_SECOND = 30.0, 0.002, 2**28  # the work of a call; a task's overhead


class _Piece(NamedTuple):
    """The unit of work: one part of the samples of one call."""

    call: int
    part: range
    recorded: range | None = None  # if set, only these samples' black boxes are wanted


class _PartRunner:
    """The job that a worker keeps between calls. It compiles and runs the program for each size of part."""

    def __init__(self, backend: Backend, results: dict[int, list[Expr]], defaults: Arguments) -> None:
        self.backend, self.results, self.defaults = backend, results, defaults
        self.programs: dict[int, Program] = {}  # like the results, by the number of samples
        self.boxes = boxes_in(topological_order([e for some in results.values() for e in some]))
        self.user_code = user_code(self.boxes)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"programs": {}}

    def __call__(self, request: tuple[dict[Hashable, Any], Sequence[_Piece]]) -> tuple[list[Any], float]:
        """Return the pieces' results, and the seconds that they took."""
        changed, pieces = request
        for box, (function, filled, factory) in zip(self.boxes, self.user_code):  # the program stays as it is
            vars(box).update(function=function, arguments=filled)
            if box.state:
                box.state.factory = factory  # for this thread
        for piece in pieces:
            self._program(len(piece.part))
        arguments, start = {**self.defaults, **changed}, time.perf_counter()
        return [self._answer(arguments, piece) for piece in pieces], time.perf_counter() - start

    def _answer(self, arguments: Arguments, piece: _Piece) -> Any:
        """Return a piece's results, or only what its black boxes returned if it asks for that record."""
        if piece.recorded is None:
            return self.run(arguments, piece, None)
        ledger = Ledger(piece.recorded, {})
        self.run(arguments, piece, ledger)
        return ledger.entries

    def run(self, arguments: Arguments, piece: _Piece, ledger: Ledger | None) -> list[np.ndarray]:
        """Run one piece. A ledger records the black boxes' results, or replays them."""
        context = contextvars.copy_context()
        context.run(LEDGER.set, ledger)
        own = {**arguments, CALL: piece.call, **part_arguments(piece.part.start, piece.recorded)}
        return context.run(self._program(len(piece.part)), own)

    def _program(self, count: int) -> Program:
        if count not in self.programs:
            with compiling():
                self.programs[count] = self.programs.get(count) or self.backend(self.results[count])
        return self.programs[count]


class DistributedProgram(Program):
    """A program that runs the parts of its samples on an executor, and combines their results.

    Args:
        executor: Where the parts run.
        backend: What compiles the program, on each worker.
        tiling: How the samples are grouped.
        build: Gives the results for a part of that many samples, which `part_arguments` places in the call.
        defaults: The arguments that workers keep, so that a call sends only those that differ.
        by_sample: Whether all results but the first have the samples on a leading axis. Otherwise they are means.
    """

    def __init__(
        self,
        executor: Executor,
        backend: Backend,
        tiling: Tiling,
        build: Callable[[int], list[Expr]],
        defaults: Arguments,
        by_sample: bool = False,
    ) -> None:
        build = functools.cache(build)
        some = build(tiling.rest or tiling.size)
        fitting = _MAX_PARTS if by_sample else _MAX_ELEMENTS // sum(e.size for e in some) + 2  # results, at once
        self.samples, self.parts, self.by_sample = tiling.samples, tiling.parts(min(fitting, _MAX_PARTS)), by_sample
        self.block = math.ceil(min(fitting, _MAX_PIECES) / len(self.parts))  # calls
        self.job = _PartRunner(backend, {len(part): build(len(part)) for part in self.parts}, defaults)
        operations = topological_order([e for results in self.job.results.values() for e in results])
        self.read = {e.attr.name for e in operations if e.op is ARGUMENT}
        self.result_bytes = sum(e.nbytes for part in self.parts for e in self.job.results[len(part)])
        self.workers = Workers(executor, self.job)
        # A slow simulator comes with few samples. Smaller groups would cost variance, so instead workers record
        # what it gives for single samples, and the groups run here on those records.
        boxes = self.job.boxes
        self.records = bool(boxes) and not any(box.vectorized for box in boxes) and tiling.tiles < _FEW_PARTS
        self.seconds: float | None = None  # of work in a call

    def __call__(self, arguments: Arguments) -> list[np.ndarray]:
        return next(self._calls(arguments, [int(arguments[CALL])]))

    def repeat(self, arguments: Arguments, calls: range) -> list[np.ndarray]:
        blocks = (self._calls(arguments, calls[k : k + self.block]) for k in range(0, len(calls), self.block))
        return [np.array(column) for column in zip(*itertools.chain.from_iterable(blocks))]

    def _calls(self, arguments: Arguments, calls: Sequence[int]) -> Iterator[list[np.ndarray]]:
        """Run some calls together, and return an iterator over each one's combined results."""
        check_memory(2 * self.result_bytes, self.job.results[len(self.parts[0])])  # the parts, then joined
        changed = {
            name: x for name, x in arguments.items() if name in self.read and x is not self.job.defaults.get(name)
        }
        tasks = self._task_count(len(calls), sum(np.asarray(x).nbytes for x in changed.values()))
        pieces = [_Piece(call, part) for call in calls for part in self.parts]
        answers: Iterator[list[np.ndarray]]
        if self.records and len(pieces) < 2 * tasks:
            size = math.ceil(self.samples * len(calls) / tasks)
            slices = [x._replace(recorded=x.part[k : k + size]) for x in pieces for k in range(0, len(x.part), size)]
            entries = {
                key: rows
                for answer in self._run_on_workers(changed, slices, len(slices))
                for key, rows in answer.items()
            }
            answers = (self.job.run(arguments, piece, Ledger(range(0), entries)) for piece in pieces)
        else:
            answers = self._run_on_workers(changed, pieces, tasks)
        return (self._joined(list(itertools.islice(answers, len(self.parts)))) for _ in calls)

    def _task_count(self, calls: int, argument_bytes: int) -> int:
        """Choose a count that balances all tasks' overhead with one task's length, not knowing how many workers run."""
        overhead = _TASK_SECONDS + argument_bytes / _BYTES_PER_SECOND
        best = math.sqrt((_FIRST_GUESS if self.seconds is None else self.seconds) * calls / overhead)
        return min(2 ** round(math.log2(max(best, _MIN_TASKS))), _MAX_TASKS)

    def _run_on_workers(self, changed: Arguments, pieces: Sequence[_Piece], tasks: int) -> Iterator[Any]:
        """Pack the pieces into tasks, run them, and note how long a call's work took."""
        size = math.ceil(len(pieces) / tasks)
        answers, seconds = zip(
            *self.workers.map([(changed, pieces[k : k + size]) for k in range(0, len(pieces), size)])
        )
        self.seconds = sum(seconds) / len({piece.call for piece in pieces})
        return itertools.chain.from_iterable(answers)

    def _joined(self, answers: Sequence[list[np.ndarray]]) -> list[np.ndarray]:
        """Combine the parts' results, by weighted means or by concatenation."""

        def mean(column: Sequence[np.ndarray]) -> np.ndarray:
            with np.errstate(all="ignore"):
                partial_means = (x * np.float64(len(part) / self.samples) for x, part in zip(column, self.parts))
                return np.array(sum(partial_means), column[0].dtype)

        status, *others = zip(*answers)
        return [mean(status), *map(np.concatenate if self.by_sample else mean, others)]
