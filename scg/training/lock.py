"""Keeps other processes and threads away from a path."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock


@contextmanager
def locked(path: Path, refusal: Exception) -> Iterator[Callable[[], bool]]:
    """Lock a path, or raise `refusal` if it is locked. Yield a test of whether this process owns the lock.

    The operating system frees the lock when its owner dies, and a forked child does not inherit it.
    """
    lock_file = path.with_name(f".{path.name}.lock")
    lock = filelock.FileLock(lock_file, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise refusal from None
    try:
        yield lambda: lock.is_locked
    finally:
        if lock.is_locked:
            lock_file.unlink(missing_ok=True)  # safe while it is held, as filelock accepts no lock on a deleted file
            lock.release()
