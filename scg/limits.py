"""The sizes past which a graph is refused, before it takes the machine's memory or hours."""

import contextlib
import os
import resource
from collections.abc import Iterator
from pathlib import Path

from scg.errors import GraphError

SAMPLES = STEPS = ELEMENTS = 2**40  # per call; per loop; per array in one sample
NAMED_NODES, OPERATIONS, NESTED_LOOPS = 100_000, 1_000_000, 16
INDICES = 2**28  # along an axis that an operation counts through
OPEN_STEPS = 2**20  # of a loop with no length
HESSIAN_ROWS = 2**14
# The elements that a node's estimator may keep, and may compute, in each sample.
COUNTERFACTUAL_MEMORY, COUNTERFACTUAL_WORK = 2**28, 2**36
SURELY_FITS = 2**26  # bytes, up to which free memory is not checked
_RESERVE = 2**28  # bytes of address space, for the stacks and buffers of threads and of BLAS


def check(size: int, limit: int, what: str, remedy: str = "") -> None:
    """Raise `GraphError` if a size exceeds its limit. The size replaces the last "{}" in `what`."""
    if size > limit:
        start, _, end = what.rpartition("{}")
        raise GraphError(f"{start}{size:,}{end}, but the limit is {limit:,}. {remedy}".strip())


def memory() -> int:
    """Return the bytes that this process may have: the least of the machine's, its container's and `ulimit -v`."""
    caps = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    with contextlib.suppress(OSError, ValueError):
        caps.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(cap for cap in caps if cap > 0)


def free_memory() -> int:
    """Return the bytes of `memory()` that this process does not use. `ulimit -v` also counts those only mapped."""
    mapped = resident = of_files = 0
    with contextlib.suppress(OSError):
        pages = Path("/proc/self/statm").read_text().split()[:3]
        mapped, resident, of_files = (int(count) * os.sysconf("SC_PAGE_SIZE") for count in pages)
    free, cap = memory() - (resident - of_files), resource.getrlimit(resource.RLIMIT_AS)[0]
    return max(min(free, cap - mapped - _RESERVE) if cap > 0 else free, 0)


def shortage(needed: int) -> str | None:
    """Return the end of an error message if `needed` more bytes do not fit in memory, and otherwise None."""
    if needed <= SURELY_FITS or needed <= (free := free_memory()):
        return None
    return (
        f"needs {needed / 2**30:,.1f} GiB of memory, but the limit here is {memory() / 2**30:,.1f}, "
        f"of which {free / 2**30:,.1f} are free."
    )


def check_free(needed: int, what: str, remedy: str = "") -> None:
    """Raise `GraphError` if `needed` more bytes do not fit in memory."""
    if words := shortage(needed):
        raise GraphError(f"{what} {words} {remedy}".strip())


def ran_out(error: MemoryError) -> GraphError:
    """Return the error for a failed allocation that no estimate foresaw, as when the user keeps earlier results."""
    return GraphError(
        f"This ran out of memory, whose limit here is {memory() / 2**30:,.1f} GiB. "
        f"{str(error) or 'An allocation failed'}. Use smaller arrays, shorter loops or fewer samples."
    )


@contextlib.contextmanager
def within_memory() -> Iterator[None]:
    """Turn a `MemoryError` in the block into a `GraphError` that says what to do."""
    try:
        yield
    except MemoryError as error:
        raise ran_out(error) from error
