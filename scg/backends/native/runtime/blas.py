"""Keeps the BLAS of NumPy and SciPy on one thread for a while. `HostCall.limits_blas` says when, and why."""

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from threadpoolctl import ThreadpoolController

from scg._utils import locks


@functools.cache
def _pools() -> Any:
    import scipy.linalg  # noqa: F401, as that loads SciPy's

    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def one_thread() -> Iterator[None]:
    """Limit BLAS to one thread within the block. threadpoolctl's own `limit` takes as long as a small factorisation."""
    with locks.BLAS_LIMIT, ExitStack() as restore:
        for pool in _pools():
            restore.callback(pool.set_num_threads, pool.num_threads)
            pool.set_num_threads(1)
        yield
