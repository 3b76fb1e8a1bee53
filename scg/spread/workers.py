"""Gets tasks to an executor's workers, and what the tasks need to each worker once.

An executor cannot address a worker. So a task travels bare, and comes back undone from a process that lacks
its job. One task then goes out again with the job, and the others wait for that one.
"""

import functools
import os
import queue
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from scg import locks, pickling
from scg.errors import GraphError

_MOST_JOBS = 32  # that a worker keeps
_HOST = uuid.uuid4()  # with the process id, which a fork changes, this tells workers apart
_own: WeakValueDictionary[uuid.UUID, Any] = WeakValueDictionary()  # what threads find without any pickling
_received: dict[uuid.UUID, Any] = {}  # the least recently used first


def as_executor(executor: Any) -> Executor:
    if hasattr(executor, "get_executor"):  # a Dask client
        executor = executor.get_executor(pure=False)
    if not isinstance(executor, Executor):
        raise GraphError(f"`executor` must be a Dask `Client` or a `concurrent.futures.Executor`, not {executor!r}.")
    return executor


class _Lacking(NamedTuple):
    host: uuid.UUID
    process: int


@dataclass(repr=False)
class _Task:
    """One object, as Dask would look through the arguments of a function."""

    token: uuid.UUID
    request: Any
    pickled: bytes | None

    def __call__(self) -> Any:
        job = _own.get(self.token) or self._receive()
        return _Lacking(_HOST, os.getpid()) if job is None else job(self.request)

    def _receive(self) -> Any:
        with locks.RECEIVING:
            job = _received.pop(self.token, None) or (self.pickled and pickling.loads(self.pickled))
            if job:
                _received[self.token] = job
            if len(_received) > _MOST_JOBS:
                del _received[next(iter(_received))]
            return job


class Workers:
    def __init__(self, executor: Executor, job: Callable[[Any], Any]) -> None:
        self.executor, self.job, self.token = executor, job, uuid.uuid4()
        _own[self.token] = job

    @functools.cached_property
    def _pickled(self) -> bytes:
        try:
            return pickling.dumps(self.job)
        except Exception as error:
            raise GraphError(
                f"The graph cannot be sent to another process: {error}. Have a black box make such an object "
                "itself, or through `state=`."
            ) from error

    def map(self, requests: Sequence[Any]) -> list[Any]:
        """`job(request)` for each."""
        answers: list[Any] = [None] * len(requests)
        pending: dict[Future[Any], tuple[int, _Lacking | None]] = {}
        waiting: dict[_Lacking | None, list[int]] = {}  # for the task that takes the job to that worker
        finished: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()

        def submit(k: int, to: _Lacking | None = None) -> None:
            future = self.executor.submit(_Task(self.token, requests[k], to and self._pickled))
            pending[future] = k, to
            future.add_done_callback(finished.put)

        try:
            for k in range(len(requests)):
                submit(k)
            while pending:
                future = finished.get()
                (k, to), answer = pending.pop(future), future.result()
                if not isinstance(answer, _Lacking):
                    answers[k] = answer
                    for other in waiting.pop(to, ()):
                        submit(other)
                elif answer in waiting:
                    waiting[answer].append(k)
                else:
                    waiting[answer] = []
                    submit(k, answer)
        finally:
            for future in pending:
                future.cancel()
        return answers
