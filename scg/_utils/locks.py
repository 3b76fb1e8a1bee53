"""The locks of the whole process. A fork waits for them all, or the child could inherit one that nobody will release.

A thread that holds one takes only those listed after it. So does a fork.
"""

import os
import threading

RECEIVING = threading.RLock()  # the jobs that a worker keeps
COMPILING = threading.RLock()  # autograd's traces, which all threads share
BLAS_LIMIT = threading.RLock()  # the number of BLAS's threads
STDERR = threading.RLock()  # while it is redirected
LLVM = threading.RLock()  # around llvmlite's own. It is the last, as the collector may free machine code anywhere.

for _lock in (LLVM, STDERR, BLAS_LIMIT, COMPILING, RECEIVING):  # before a fork, the last registered runs first
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
