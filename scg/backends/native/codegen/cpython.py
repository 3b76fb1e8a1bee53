"""CPython C-API glue. Native code runs without the GIL, and takes it to call back or to hear of Ctrl-C.

It calls Python through the C API, so that an exception or Ctrl-C passes out as itself. If Python raises, the exception
stays pending and the slot STOP is set. Every function then returns as soon as it looks there, and ctypes raises the
exception.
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
    """Emit the address of slot k of the call's header."""
    return f.advance("%main", k, 8)


def entry(module: Module, body: Function) -> None:
    """Write the function `entry`, which runs the body with the GIL released."""
    f = module.function("ptr %main", name="@entry")
    _release_gil(f)
    f.do(f"store i64 0, ptr {slot(f, STOP)}")
    f.call(body.name, ["%main", f.fresh(f"load ptr, ptr {slot(f, LOCALS)}")], [0])
    _acquire_gil(f)


def return_if_stopped(f: Function) -> None:
    """Emit an early return for when Python has raised an exception."""
    stop = f.fresh(f"load atomic i64, ptr {slot(f, STOP)} monotonic, align 8")
    with f.when(f.fresh(f"icmp ne i64 {stop}, 0")):
        f.ret("")


def call_back(f: Function, request: Index) -> None:
    """Emit a call to Python that asks for the host call with this number."""
    f.call(f.module.shared(_caller), ["%main"], [request])
    return_if_stopped(f)


def poll(f: Function, local: str = "%local") -> None:
    """Emit a check that lets Python run its signal handlers, if it has not lately."""
    f.call(f.module.shared(_poller), ["%main", local], [0])


def poll_in_loop(f: Function, iteration: Index, iterations: int, cycles: float, step: int = 1) -> None:
    """Emit a `poll` in some iterations of a loop, each of which takes so many cycles.

    A short loop leaves that to the code around it. The loop may advance by a `step` that is a power of two.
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
    """Write the function that takes the GIL, calls the callback, and sets STOP if that raises."""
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
    """Write the function behind `poll`.

    Only the calling thread has a state in Python, so only it polls. It is the one with the first local memory.
    """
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
