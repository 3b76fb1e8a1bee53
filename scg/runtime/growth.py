"""Runs a graph whose loops have no length: a call that runs out of room is made again, with more.

A draw depends on its step alone, and the tiles and estimators are those of the first horizon. So a call's result does
not depend on the horizon that it ran with.
"""

import math
import operator
import threading
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

from scg import limits
from scg.backends.base import Arguments, Backend, Program
from scg.compiler.calls import Calls, GivenNodes, open_scopes
from scg.compiler.request import Request
from scg.compiler.status import CUT_SHORT
from scg.compiler.transforms.tiles import part_arguments
from scg.errors import GraphError, NumericalError
from scg.graph.declarations import Node
from scg.graph.transform import with_horizons
from scg.ir.ops.loops import FIRST_HORIZON
from scg.ir.ops.noise import CALL
from scg.runtime.programs import Programs

_HORIZONS = FIRST_HORIZON << np.arange((limits.OPEN_STEPS // FIRST_HORIZON).bit_length())
_FULL = np.append(_HORIZONS[:-1] * 4 // 5, _HORIZONS[-1])  # from which the next horizon is better
_SURVEYED = 256  # samples at a time, so that a loop that never ends is refused after so many
_MOST_PATIENCE = 128  # calls. A try of the first horizon that fails costs about two.
_MOST_SPARE = 4  # A room of up to so many times the need is not worth compiling another.

Horizons = dict[Hashable, int]  # by `LoopId.horizon`


def has_open_loops(request: Request) -> bool:
    return any(loop.attr.horizon for loop in request.graph.stopping_loops)


def programs_for(calls: Calls, backend: Backend, executor: Executor | None) -> Programs:
    return (GrowingPrograms if has_open_loops(calls.request) else Programs)(calls, backend, executor)


class _Room(NamedTuple):
    """The programs of the graph with these horizons. A loop that is not among them has the first horizon."""

    horizons: Horizons
    programs: Programs


def _steps(horizons: Horizons) -> int:
    """Return the steps that these horizons allow if the loops nest, as a multiple of those at the first horizon."""
    return math.prod(horizon // FIRST_HORIZON for horizon in horizons.values())


class GrowingPrograms(Programs):
    """Its plan and its loss are those of the first horizon. Its programs are those of the room that a call needs.

    A call takes time in proportion to its room. So now and then one starts from the first horizon again, less and
    less often while that proves too short.
    """

    def __init__(self, calls: Calls, backend: Backend, executor: Executor | None = None) -> None:
        super().__init__(calls, backend, executor)
        self.first = self.usual = _Room({}, Programs(calls, backend, executor))
        self._rooms: dict[Programs, _Room] = {}  # those that have run
        self._patience = self._calls_left = 0  # in the usual room, between two tries of the first
        self._thread = threading.local()  # Its `room` holds this thread's last call, which may need explaining.
        for name in ("value_program", "gradient_program", "loss_program", "curvature_program"):
            setattr(self, name, _Growing(self, operator.attrgetter(name)))

    @property
    def _keys(self) -> list[Hashable]:
        """For each loop with `until`, its key among the horizons, or None if it has a length."""
        return [loop.attr.horizon for loop in self.request.graph.stopping_loops]

    @property
    def sums_program(self) -> Program:
        """A repeat that runs out of room counts as one that needs a closer look."""
        return self.usual.programs.sums_program

    def sample_program(self, nodes: tuple[Node, ...], given: GivenNodes) -> Program:
        return _Trimmed(self, nodes, given)

    @property
    def _last(self) -> Programs:
        return getattr(self._thread, "room", self.usual).programs

    def explain(self, arguments: Arguments, derivative: int) -> NumericalError:
        return self._last.explain(arguments, derivative)

    def explain_sample(self, arguments: Arguments, nodes: tuple[Node, ...], given: GivenNodes) -> NumericalError:
        return self._last.explain_sample(arguments, *_counterparts(self._last.request, nodes, given))

    def check_zero_probabilities(self, arguments: Arguments, count: float) -> None:
        self._last.check_zero_probabilities(arguments, count)

    def run(
        self, program_of: Callable[[Programs], Program], calls: Iterable[Arguments], given: GivenNodes
    ) -> list[list[np.ndarray]]:
        """Return the results of each call. The room only grows meanwhile, so the last one holds them all."""
        start = room = self.usual if self._calls_left > 0 else self.first
        found = []
        for arguments in calls:
            while True:
                results = program_of(room.programs)(arguments)
                self._rooms[room.programs] = room
                shares = results[0][CUT_SHORT] * list(map(bool, self._keys))
                if not shares.any():
                    break
                room = self._room_for(self._grown(room, self._needed(arguments, given, shares > 0)))
            found.append(results)
        self.usual = self._thread.room = room
        if start is not self.first:
            self._calls_left -= 1
        elif room is self.first:
            self._patience = max(self._patience - 1, 0)
        else:
            self._patience = self._calls_left = min(4 * self._patience + 2, _MOST_PATIENCE)
        return found

    def _grown(self, short: _Room, needed: list[int]) -> Horizons:
        """Return the horizons to try next: at least twice as long for each loop that was too short."""
        horizons = dict(short.horizons)
        for loop, horizon in zip(short.programs.request.graph.stopping_loops, needed):
            if horizon:
                loop_id = loop.attr
                horizons[loop_id.horizon] = max(horizon, 2 * loop_id.length, horizons.get(loop_id.horizon, 0))
                if horizons[loop_id.horizon] > limits.OPEN_STEPS:
                    raise GraphError(
                        f"A sample has not stopped after {limits.OPEN_STEPS:,} steps of this loop, which is the "
                        "limit. Check that `until` comes to hold, or give the model's horizon as `length=`.",
                        loop.site,
                    )
        return horizons

    def _room_for(self, needed: Horizons) -> _Room:
        """Return the smallest room that has run and suits, or else a new one."""
        for room in sorted(self._rooms.copy().values(), key=lambda room: _steps(room.horizons)):
            is_enough = all(room.horizons.get(key, 0) >= horizon for key, horizon in needed.items())
            if is_enough and _steps(room.horizons) <= _MOST_SPARE * _steps(needed):
                return room
        return self.once(
            frozenset(needed.items()),
            lambda: _Room(needed, Programs(self._with_horizons(needed), self.backend, self.executor)),
        )

    def _with_horizons(self, horizons: Horizons) -> Calls:
        return self.calls.on(with_horizons(self.request.graph, horizons))

    def _needed(self, arguments: Arguments, given: GivenNodes, reached: np.ndarray) -> list[int]:
        """For each loop that was too short, the horizon that this call needs, from a run of the loops alone."""
        samples = self.request.samples
        count = min(samples, _SURVEYED)

        def survey() -> Program:
            calls = self._with_horizons(dict.fromkeys(filter(None, self._keys), limits.OPEN_STEPS))
            own_given = _counterparts(calls.request, (), given)[1]
            return self.backend(calls.step_counts(_FULL, own_given, count, reached.tolist()))

        program = self.once(("survey", given, reached.tobytes()), survey)
        full = np.zeros((np.count_nonzero(reached), len(_FULL)), bool)
        for first in range(0, samples, count):
            full |= np.array(program({**arguments, **part_arguments(first)})) > 0
            if full[:, -1].any():
                break
        found = iter((FIRST_HORIZON << full.sum(1)).tolist())
        return [next(found) if flag else 0 for flag in reached]


def _counterparts(request: Request, nodes: tuple[Node, ...], given: GivenNodes) -> tuple[tuple[Node, ...], GivenNodes]:
    """Return the nodes of the same names in the request's graph."""
    by_name: Any = request.graph.nodes
    return tuple(by_name[node.name] for node in nodes), tuple((by_name[node.name], each) for node, each in given)


class _Growing(Program):
    """A program that moves to a larger room when a call needs one."""

    def __init__(
        self, programs: GrowingPrograms, program_of: Callable[[Programs], Program], given: GivenNodes = ()
    ) -> None:
        self.programs, self.program_of, self.given = programs, program_of, given

    def __call__(self, arguments: Arguments) -> list[np.ndarray]:
        return self.programs.run(self.program_of, [arguments], self.given)[0]

    def repeat(self, arguments: Arguments, calls: range) -> list[np.ndarray]:
        rows = self.programs.run(self.program_of, ({**arguments, CALL: call} for call in calls), self.given)
        return [np.array(column) for column in zip(*rows)]


class _Trimmed(Program):
    """The samples of nodes within such a loop have as many steps as the longest run took."""

    def __init__(self, programs: GrowingPrograms, nodes: tuple[Node, ...], given: GivenNodes) -> None:
        self.whole = _Growing(programs, lambda c: c.sample_program(*_counterparts(c.request, nodes, given)), given)
        self.programs, self.nodes = programs, nodes

    def __call__(self, arguments: Arguments) -> list[np.ndarray]:
        status, *rows = self.whole(arguments)
        taken = zip(open_scopes(self.nodes), rows[len(self.nodes) :])
        steps = {scope[-1]: slice(int(mask.sum(-1).max(initial=0))) for scope, mask in taken}
        windows = ((slice(None), *(steps.get(frame, slice(None)) for frame in node.scope)) for node in self.nodes)
        return [status, *(np.ascontiguousarray(x[window]) for x, window in zip(rows, windows))]
