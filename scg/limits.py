"""The sizes past which a graph is refused, before it takes the machine's memory or hours."""

import contextlib
import os
import resource
from pathlib import Path

from scg.errors import GraphError

SAMPLES = STEPS = ELEMENTS = 2**40  # of a call; of a loop; of an array in one sample
NAMED_NODES, OPERATIONS, NESTED_LOOPS = 100_000, 1_000_000, 16
INDICES = 2**28  # along an axis that an operation counts through
HESSIAN_ROWS = 2**14
BRANCHES_HELD, BRANCHES_WORK = 2**28, 2**36  # elements that a node's estimator may keep, and compute, per sample


def check(size: int, limit: int, what: str, remedy: str = "") -> None:
    """`what` has braces where the size goes, after anything that the user named."""
    if size > limit:
        start, _, end = what.rpartition("{}")
        raise GraphError(f"{start}{size:,}{end}, but the limit is {limit:,}. {remedy}".strip())


def memory() -> int:
    """The bytes that this process may have: those of the machine, its container or its `ulimit -v`."""
    caps = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    with contextlib.suppress(OSError, ValueError):
        caps.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(cap for cap in caps if cap > 0)
