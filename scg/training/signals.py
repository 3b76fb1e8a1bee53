"""Gives a run time to save when a signal ends it."""

import signal
import threading
from typing import Any

_USUAL_HANDLERS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGHUP: signal.SIG_DFL,
}


class SignalGuard:
    """A context in which SIGTERM and SIGHUP raise `SystemExit`, so that the run can save on its way out.

    By default, a job scheduler's SIGTERM or a closed terminal's SIGHUP would end the process at once. A handler that
    the user installed stays. Once `are_deferred` is set, Ctrl-C is ignored, and the others wait for the context's end.
    """

    def __init__(self, wanted: bool) -> None:
        numbers = _USUAL_HANDLERS if wanted and threading.current_thread() is threading.main_thread() else ()
        self._numbers = [number for number in numbers if signal.getsignal(number) is _USUAL_HANDLERS[number]]
        self.are_deferred = False  # during the save on the way out
        self._deferred: list[int] = []

    def __enter__(self) -> "SignalGuard":
        for number in self._numbers:
            signal.signal(number, self._handle)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        for number in self._numbers:
            signal.signal(number, _USUAL_HANDLERS[number])
        if self._deferred and kind is not SystemExit:
            raise SystemExit(128 + self._deferred[0])

    def _handle(self, number: int, frame: Any) -> None:
        if not self.are_deferred:
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
        self._deferred += [number] * (number != signal.SIGINT)
