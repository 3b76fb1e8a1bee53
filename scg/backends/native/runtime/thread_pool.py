"""Shares a kernel's chunks among threads, within a microsecond or so.

Waking a thread takes longer than most kernels do. So while a program runs, and briefly after, workers watch a mailbox
from native code. The caller works through the chunks too, and never waits for a worker to turn up: with none, as after
a fork, it does them all.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Iterator

import numpy as np
from threadpoolctl import ThreadpoolController

from scg.backends.native.codegen.cpython import poll
from scg.backends.native.codegen.llvm import Function, MachineCode, Module, host_target

# Words of the mailbox, on separate cache lines. The chunks still to take are the range TICKETS >> 32 to
# TICKETS & 0xffffffff: the caller takes from the front and workers from the back, so data stays with a core.
TICKETS, DONE, WORK, BUSY, MAILBOX_WORDS = 8, 24, 40, 56, 72
_WORK = ("%locals", "%local_size", "%main", "%function")
_SPINS_PER_YIELD, _IDLE_SPINS = 512, 2_000_000  # about a millisecond


def _word(f: Function, k: int) -> str:
    return f.advance("%mailbox", k, 8)


def _take_chunk(f: Function, thread: str, from_front: bool, after: str) -> str:
    """Emit an attempt to claim a chunk, and to run it and then the instruction `after`. Return whether any was left."""
    tickets = f.fresh(f"load atomic i64, ptr {_word(f, TICKETS)} monotonic, align 8")
    front, back = f.fresh(f"lshr i64 {tickets}, 32"), f.fresh(f"and i64 {tickets}, {2**32 - 1}")
    left = f.fresh(f"icmp ult i64 {front}, {back}")
    with f.when(left):
        rest = f.affine((tickets, 1), plus=2**32 if from_front else -1)
        swap = f.fresh(f"cmpxchg ptr {_word(f, TICKETS)}, i64 {tickets}, i64 {rest} acquire monotonic")
        with f.when(f.fresh(f"extractvalue {{i64, i1}} {swap}, 1")):
            # The dispatch cannot end before this chunk does, so its words are safe to read now, and not before.
            locals_, size, main, function = (f.fresh(f"load ptr, ptr {_word(f, WORK + k)}") for k in range(len(_WORK)))
            local = f.advance(locals_, f.fresh(f"mul i64 {f.fresh(f'ptrtoint ptr {size} to i64')}, {thread}"))
            chunk = front if from_front else f.affine((back, 1), plus=-1)
            f.do(f"call void {function}(ptr {main}, ptr {local}, i64 {chunk})")
            f.do(f"atomicrmw add ptr {_word(f, DONE)}, i64 1 release")
            f.do(after)
    return left


def _spin(f: Function, spins: str) -> str:
    """Emit one iteration of a spin-wait, and return its count. Now and then it yields the core to another thread."""
    count = f.fresh(f"add i64 {f.fresh(f'load i64, ptr {spins}')}, 1")
    f.do(f"store i64 {count}, ptr {spins}")
    with f.when(f.fresh(f"icmp eq i64 {f.fresh(f'urem i64 {count}, {_SPINS_PER_YIELD}')}, 0")):
        f.fresh(f.external("i32", "sched_yield"))
    return count


def _module() -> Module:
    """Write `dispatch`, which posts a function's chunks and runs them until all are done, and the workers' loop."""
    module = Module(host_target())
    f = module.function(f"ptr %mailbox, {', '.join(f'ptr {x}' for x in _WORK)}, i64 %chunks", name="@dispatch")
    for k, value in enumerate(_WORK):
        f.do(f"store ptr {value}, ptr {_word(f, WORK + k)}")
    f.do(f"store atomic i64 0, ptr {_word(f, DONE)} monotonic, align 8")
    f.do(f"store atomic i64 %chunks, ptr {_word(f, TICKETS)} release, align 8")
    with f.repeat() as end:
        f.jump(end, f.fresh(f"xor i1 {_take_chunk(f, '0', True, '')}, true"))
    spins = f.variable("i64", "0")
    with f.repeat() as end:
        done = f.fresh(f"load atomic i64, ptr {_word(f, DONE)} acquire, align 8")
        f.jump(end, f.fresh(f"icmp eq i64 {done}, %chunks"))
        with f.when(f.fresh(f"icmp eq i64 {f.fresh(f'urem i64 {_spin(f, spins)}, {_IDLE_SPINS}')}, 0")):
            poll(f, "%locals")

    f = module.function("ptr %mailbox, i64 %thread", name="@work")
    spins = f.variable("i64", "0")
    with f.repeat() as end:
        _take_chunk(f, "%thread", False, f"store i64 0, ptr {spins}")
        with f.when(f.fresh(f"icmp sgt i64 {_spin(f, spins)}, {_IDLE_SPINS}")):
            busy = f.fresh(f"load atomic i64, ptr {_word(f, BUSY)} monotonic, align 8")
            f.jump(end, f.fresh(f"icmp eq i64 {busy}, 0"))
    return module


class ThreadPool:
    """The process's worker threads. One call owns them at a time, and any other runs on its own thread."""

    def __init__(self) -> None:
        # BLAS has read OMP_NUM_THREADS and its kin already, and `threadpool_limits` acts on it.
        self._blas_pools = ThreadpoolController().select(user_api="blas").lib_controllers
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        self.size = min([cores, *(pool.num_threads for pool in self._blas_pools)])
        self._machine_code = MachineCode(_module(), "dispatch", "work")
        self.dispatch = self._machine_code.addresses["dispatch"]
        self._work = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(self._machine_code.addresses["work"])
        self._start()
        os.register_at_fork(after_in_child=self._start)

    def _start(self) -> None:
        """Begin with no workers and no owner, as a new process and a forked child both must."""
        self._mailbox = np.zeros(MAILBOX_WORDS, np.int64)
        self._address = self._mailbox.ctypes.data
        self._owner: dict[None, object] = {}  # not a lock, which Ctrl-C could catch between taken and known to be
        self._awake: dict[int, threading.Event] = {}

    def acquire(self, owner: object) -> int | None:
        """Wake the workers and return the mailbox's address, or return None if another call owns them.

        Either way, `release` must follow.
        """
        if self._owner.setdefault(None, owner) is not owner:
            return None
        self._mailbox[BUSY] = 1
        for thread in range(1, min(self.size, self._blas_pools[0].num_threads) if self._blas_pools else self.size):
            awake = self._awake.get(thread) or self._start_worker(thread)
            if not awake.is_set():
                awake.set()
        return self._address

    @contextlib.contextmanager
    def paused(self, owner: object) -> Iterator[None]:
        """Let the workers go to sleep while the user's own code runs, which may want the cores."""
        is_owner = self._owner.get(None) is owner
        if is_owner:
            self._mailbox[BUSY] = 0
        yield
        if is_owner:
            self.acquire(owner)

    def _start_worker(self, number: int) -> threading.Event:
        """Start a worker thread, and return the event that wakes it."""

        def work() -> None:
            while awake.wait():
                self._work(self._address, number)
                awake.clear()

        awake = self._awake[number] = threading.Event()
        with contextlib.suppress(RuntimeError):  # the interpreter is shutting down, or has no thread to spare
            threading.Thread(target=work, name=f"scg {number}", daemon=True).start()
        return awake

    def release(self, owner: object) -> None:
        """Give up the workers, if `owner` has them."""
        if self._owner.get(None) is owner:
            self._mailbox[BUSY] = 0
            self._owner.clear()


thread_pool = functools.cache(ThreadPool)
