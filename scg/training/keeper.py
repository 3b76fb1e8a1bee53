"""Decides when a run is written to its checkpoint, and whether a checkpoint may be resumed."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from scg.errors import GraphError
from scg.training import checkpoint as file
from scg.training.checkpoint import Checkpoint
from scg.training.identity import difference

_LEAST_SECONDS, _MOST_SECONDS = 1.0, 60.0  # between two checkpoints
_SHARE_AT_RISK, _SHARE_WRITING = 0.1, 0.02  # of the run's time


class Keeper:
    def __init__(self, path: Path, identity: dict[str, Any], every: int | None) -> None:
        self.path, self.identity, self.every = path, identity, every
        self._started, self._due = time.monotonic(), math.inf

    def resumed(self, steps: int) -> Checkpoint | None:
        if not self.path.exists():
            return None
        saved = file.read(self.path)
        self._check(saved.identity)
        if len(saved.history) > steps:
            raise self._refusal(f"has {len(saved.history):,} steps, more than the {steps:,} asked for in all")
        return saved

    def _check(self, identity: dict[str, Any]) -> None:
        if cause := difference(identity, self.identity):
            raise self._refusal(cause)

    def _refusal(self, cause: str) -> GraphError:
        return GraphError(
            f"The checkpoint {self.path} {cause}. It is left as it is. Choose another path, and pass "
            "`params=scg.load(old_path)` to start from its parameters."
        )

    def is_due(self, step: int) -> bool:
        return step % self.every == 0 if self.every else time.monotonic() >= self._due

    def save(self, checkpoint: Checkpoint) -> None:
        start = time.monotonic()
        if self.path.exists():  # another process may have taken the path meanwhile
            self._check(file.read(self.path, with_arrays=False).identity)
        file.write(self.path, checkpoint)
        now = time.monotonic()
        interval = min(max(_SHARE_AT_RISK * (now - self._started), _LEAST_SECONDS), _MOST_SECONDS)
        self._due = now + max(interval, (now - start) / _SHARE_WRITING)


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """A job scheduler's SIGTERM, or a closed terminal's SIGHUP, would end the process with no time to save."""

    def leave(number: int, frame: Any) -> NoReturn:
        raise SystemExit(128 + number)

    numbers = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    unhandled = [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]
    try:
        for number in unhandled:
            signal.signal(number, leave)
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)
