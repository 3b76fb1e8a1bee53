"""How native code deals with Python: it runs without the GIL, and takes it to call back or to hear of Ctrl-C.

If Python raises, the exception stays pending and the slot STOP is set. Every function then returns as soon as
it looks there, and ctypes raises the exception.
"""

from scg.backends.native.codegen.llvm import Function, Index, Module
from scg.backends.native.codegen.memory import PARAMS

# The first slots of `%main`. The addresses of arguments, constants and results follow.
CALLBACK, DISPATCH, MAILBOX, LOCALS, LOCAL_SIZE, STOP = range(6)
THREAD_STATE, REQUEST, LAST_POLL, FIRST_ARRAY = range(8, 12)  # written often, so on a cache line of their own
NO_REQUEST = -1  # Python runs its signal handlers, and nothing else
POLL_CYCLES = 2**24  # of work between two looks at the clock
_POLLS_PER_SECOND = 10  # at most, as the GIL may be long in coming


def slot(f: Function, k: int) -> str:
    return f.advance("%main", k, 8)


def entry(module: Module, body: Function) -> None:
    f = module.function("ptr %main", name="@entry")
    _release_gil(f)
    f.do(f"store i64 0, ptr {slot(f, STOP)}")
    f.call(body.name, ["%main", f.fresh(f"load ptr, ptr {slot(f, LOCALS)}")], [0])
    _acquire_gil(f)


def return_if_stopped(f: Function) -> None:
    stop = f.fresh(f"load atomic i64, ptr {slot(f, STOP)} monotonic, align 8")
    with f.when(f.fresh(f"icmp ne i64 {stop}, 0")):
        f.ret("")


def call_back(f: Function, request: Index) -> None:
    f.call(f.module.shared(_caller), ["%main"], [request])
    return_if_stopped(f)


def poll(f: Function, local: str = "%local") -> None:
    f.call(f.module.shared(_poller), ["%main", local], [0])


def poll_in_loop(f: Function, iteration: Index, iterations: int, cycles: float, step: int = 1) -> None:
    """For a loop whose turns take that many cycles each. A short one is left to the code around it.

    It may take a power of two of them at a time.
    """
    if iterations * cycles > POLL_CYCLES:
        mask = (1 << int(POLL_CYCLES / cycles).bit_length()) - 1 & -step
        with f.when(f.fresh(f"icmp eq i64 {f.fresh(f'and i64 {iteration}, {mask}')}, {mask}")):
            poll(f)
            return_if_stopped(f)


def _release_gil(f: Function) -> None:
    f.do(f"store ptr {f.fresh(f.external('ptr', 'PyEval_SaveThread'))}, ptr {slot(f, THREAD_STATE)}")


def _acquire_gil(f: Function) -> None:
    f.do(f.external("void", "PyEval_RestoreThread", ("ptr", f.fresh(f"load ptr, ptr {slot(f, THREAD_STATE)}"))))


def _caller(module: Module) -> Function:
    f = module.function("ptr %main, i64 %request")
    return_if_stopped(f)
    f.do(f"store i64 %request, ptr {slot(f, REQUEST)}")
    _acquire_gil(f)
    result = f.fresh(f.external("ptr", "PyObject_CallNoArgs", ("ptr", f.fresh(f"load ptr, ptr {slot(f, CALLBACK)}"))))
    with f.when(f.fresh(f"icmp eq ptr {result}, null")):
        f.do(f"store atomic i64 1, ptr {slot(f, STOP)} monotonic, align 8")
    f.do(f.external("void", "Py_DecRef", ("ptr", result)))
    _release_gil(f)
    return f


def _poller(module: Module) -> Function:
    """Only the calling thread has a state in Python. It is the one with the first local memory."""
    f = module.function(PARAMS)
    with f.when(f.fresh(f"icmp eq ptr %local, {f.fresh(f'load ptr, ptr {slot(f, LOCALS)}')}")):
        time = f.variable("[2 x i64]")
        f.fresh(f.external("i32", "timespec_get", ("ptr", time), ("i32", "1")))
        seconds, nanoseconds = (f.fresh(f"load i64, ptr {f.advance(time, k, 8)}") for k in range(2))
        now = f.affine(
            (seconds, _POLLS_PER_SECOND), plus=f.fresh(f"udiv i64 {nanoseconds}, {10**9 // _POLLS_PER_SECOND}")
        )
        with f.when(f.fresh(f"icmp ne i64 {now}, {f.fresh(f'load i64, ptr {slot(f, LAST_POLL)}')}")):
            f.do(f"store i64 {now}, ptr {slot(f, LAST_POLL)}")
            call_back(f, NO_REQUEST)
    return f
