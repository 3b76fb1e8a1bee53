"""Sends tasks to an executor's workers, and the job that the tasks share to each worker only once.

An executor cannot address a worker. So a task travels without the job, and returns a cache miss from a process that
lacks it, or lacks the present values of what its black boxes read. One task then goes out again with those, and the
others wait for that one.
"""

import _thread
import contextlib
import functools
import gc
import queue
import time
import uuid
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from scg import limits, pickling
from scg._utils import locks
from scg._utils.variables.adoption import agreed, assign, differing
from scg._utils.variables.digest import Digest
from scg._utils.variables.snapshot import Snapshot, Variable
from scg.errors import GraphError
from scg.pickling import Process, this_process

_MAX_JOBS, _MEMORY_FRACTION = 32, 1 / 16  # a worker's cache, besides the latest job: a caller may die unannounced
_LARGE_JOB = 2**24  # bytes
_RELEASE_ROUNDS, _RELEASE_SECONDS = 6, 0.01  # an eviction task sleeps, so that other workers take the next


class Job(Protocol):
    """A callable that workers cache, and that answers each task's request."""

    user_code: Any  # the black boxes' callables, which may be replaced

    def __call__(self, request: Any) -> Any: ...


@dataclass
class _CachedJob:
    """A job in a worker's cache."""

    job: Job
    version: bytes  # the digest of its `user_code`
    size: int = 0  # of its pickle


class _JobCache:
    """The jobs that this process keeps for its callers, with least-recently-used eviction."""

    def __init__(self) -> None:
        self.jobs: dict[uuid.UUID, _CachedJob] = {}  # the least recently used first

    def keep(self, token: uuid.UUID, cached: _CachedJob) -> None:
        self.jobs[token] = cached
        while len(self.jobs) > _MAX_JOBS:
            del self.jobs[next(iter(self.jobs))]

    def make_room(self) -> None:
        while sum(cached.size for cached in self.jobs.values()) > limits.memory() * _MEMORY_FRACTION:
            self.release(next(iter(self.jobs)))

    def release(self, token: uuid.UUID) -> None:
        if self.jobs.pop(token, None) is not None:
            gc.collect()  # a graph has cycles


_worker, _NOTHING = _JobCache(), Snapshot()
_own: weakref.WeakValueDictionary[uuid.UUID, _CachedJob] = (
    weakref.WeakValueDictionary()
)  # for threads, and after a fork


def as_executor(executor: Any) -> Executor:
    """Return a `concurrent.futures.Executor` for the user's `executor=`, which may be a Dask client."""
    if hasattr(executor, "get_executor"):  # a Dask client
        executor = executor.get_executor(pure=False)
    if not isinstance(executor, Executor):
        raise GraphError(f"`executor` must be a Dask `Client` or a `concurrent.futures.Executor`, not {executor!r}.")
    return executor


class _Done(NamedTuple):
    """A task's result, and the process that computed it."""

    process: Process
    result: Any


class _CacheMiss(NamedTuple):
    """The answer of a process that could not run a task: whether it lacks the job or its callables, and variables."""

    process: Process
    job: bool
    user_code: bool
    variables: tuple[Variable, ...]


@dataclass(repr=False)
class _Task:
    """A request for a worker. It is one opaque object, as Dask would search through the arguments of a function."""

    token: uuid.UUID
    caller: Process
    version: bytes
    digests: Mapping[Variable, Digest]
    request: Any
    pickled: bytes | None = None  # the job
    changes: bytes | None = None  # its callables or None, and the values of some variables

    def __call__(self) -> _Done | _CacheMiss:
        if self.caller == this_process():
            return _Done(self.caller, _own[self.token].job(self.request))
        with locks.RECEIVING:
            cached = self._receive()
        return cached if isinstance(cached, _CacheMiss) else _Done(this_process(), cached.job(self.request))

    def _receive(self) -> _CachedJob | _CacheMiss:
        """Update this process from what the task carries. Return its job, or what is still missing."""
        cached = _worker.jobs.pop(self.token, None) or _own.get(self.token)
        if cached is None and self.pickled:
            _worker.make_room()
            job, version = pickling.loads(self.pickled)
            cached = _CachedJob(job, version, len(self.pickled))
        if cached is not None:
            _worker.keep(self.token, cached)
        stale = self._stale()
        if self.changes and cached and (stale or cached.version != self.version):
            user_code, values = pickling.loads(self.changes)
            if user_code is not None:
                cached.job.user_code, cached.version = user_code, self.version
            assign({x: values[x] for x in stale if x in values}, self.digests)
            stale = [x for x in stale if x not in values]
        if cached is None or cached.version != self.version or stale:
            return _CacheMiss(
                this_process(), cached is None, cached is not None and cached.version != self.version, (*stale,)
            )
        agreed.update(self.digests)
        return cached

    def _stale(self) -> list[Variable]:
        """Return the variables whose values here differ from the caller's."""
        if agreed == self.digests:
            return []
        # A resource that agreed before is not compared again: the black box may have used it since.
        for x in [x for x, digest in agreed.items() if digest.is_complete or self.digests.get(x) != digest]:
            del agreed[x]
        return differing({x: digest for x, digest in self.digests.items() if x not in agreed})


@dataclass(repr=False)
class _Release:
    """A task that evicts a job from the worker that runs it."""

    token: uuid.UUID

    def __call__(self) -> Process:
        with locks.RECEIVING:
            _worker.release(self.token)
        time.sleep(_RELEASE_SECONDS)
        return this_process()


def _release(executor: Executor, token: uuid.UUID, holders: set[Process]) -> None:
    """Send out eviction tasks until each holder has run one. Some may have died, and the executor may be closed."""
    with contextlib.suppress(Exception):
        for attempt in range(_RELEASE_ROUNDS):
            futures = [executor.submit(_Release(token)) for _ in range(len(holders) * 2**attempt)]
            holders -= {future.result() for future in futures}


def _release_later(caller: Process, executor: Executor, token: uuid.UUID, holders: set[Process]) -> None:
    """Evict a job from a new raw thread: the garbage collector may call this while any lock is held."""
    if holders and caller == this_process():
        _thread.start_new_thread(_release, (executor, token, holders))


class Workers:
    """A handle on an executor's workers, which cache one job for as long as the handle lives."""

    def __init__(self, executor: Executor, job: Job) -> None:
        self.executor, self.token, self.holders = executor, uuid.uuid4(), set[Process]()
        self.cached = _own[self.token] = _CachedJob(job, b"")
        self.watches = bool(job.user_code) and not isinstance(executor, ThreadPoolExecutor)
        weakref.finalize(self, _release_later, this_process(), executor, self.token, self.holders).atexit = False

    @functools.cached_property
    def _pickled(self) -> bytes:
        pickled = _dumps((self.cached.job, self.cached.version), "The graph")
        if len(pickled) > _LARGE_JOB:
            gc.collect()  # which frees the workers of dropped surrogates that are caught in cycles
        return pickled

    def _supplies(self, miss: _CacheMiss, snapshot: Snapshot) -> tuple[bytes | None, bytes | None]:
        """Return the pickled job and the pickled changes that a cache miss asks for, each None if it is not needed."""
        user_code = self.cached.job.user_code if miss.user_code else None
        values = {x: snapshot.values[x] for x in miss.variables}
        names = ", ".join(f"`{x}`" for x in values)
        what = f"What a black box reads differs on a worker ({names}), and" if values else "The graph"
        changes = _dumps((user_code, values), what) if user_code or values else None
        return self._pickled if miss.job else None, changes

    def map(self, requests: Sequence[Any]) -> list[Any]:
        """Return `job(request)` for each request, computed on the workers."""
        answers: list[Any] = [None] * len(requests)
        pending: dict[Future[Any], tuple[int, _CacheMiss | None]] = {}
        waiting: dict[_CacheMiss | None, list[int]] = {}  # for the task that takes to that worker what it lacks
        finished: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        snapshot = Snapshot(self.cached.job.user_code) if self.watches else _NOTHING
        self.cached.version = snapshot.own
        task = functools.partial(_Task, self.token, this_process(), snapshot.own, snapshot.digests)

        def submit(k: int, to: _CacheMiss | None = None) -> None:
            future = self.executor.submit(task(requests[k], *(self._supplies(to, snapshot) if to else ())))
            pending[future] = k, to
            future.add_done_callback(finished.put)

        try:
            for k in range(len(requests)):
                submit(k)
            while pending:
                future = finished.get()
                (k, to), answer = pending.pop(future), future.result()
                self.holders |= {answer.process} - {this_process()}
                if isinstance(answer, _Done):
                    answers[k] = answer.result
                elif answer in waiting and answer != to:
                    waiting[answer].append(k)
                else:
                    waiting.setdefault(answer, [])
                    submit(k, answer)
                if isinstance(answer, _Done) or answer != to:
                    for other in waiting.pop(to, ()):
                        submit(other)
        finally:
            for future in pending:
                future.cancel()
        return answers


def _dumps(thing: Any, what: str) -> bytes:
    try:
        return pickling.dumps(thing)
    except Exception as error:
        raise GraphError(
            f"{what} cannot be sent to another process: {error}. Have a black box make such an object "
            "itself, or through `state=`."
        ) from error
