"""Decides when a run is written to its checkpoint, and whether a checkpoint may be resumed."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scg._utils.files import remove_drafts
from scg.errors import GraphError
from scg.training import checkpoint as file
from scg.training.checkpoint import Checkpoint
from scg.training.identity import difference
from scg.training.lock import locked

_LEAST_SECONDS, _MOST_SECONDS = 1.0, 60.0  # between two checkpoints
_FRACTION_AT_RISK, _FRACTION_WRITING = 0.1, 0.02  # of the run's time: unsaved, and spent on saving


class CheckpointManager:
    """Owns the checkpoint of one run. It saves every `every` steps or, if that is None, by the clock."""

    def __init__(self, path: Path, identity: dict[str, Any], every: int | None) -> None:
        self.path, self.identity, self.every = path, identity, every
        self._started, self._due = time.monotonic(), math.inf

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the checkpoint, so that no other run resumes from it or writes it within this context."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        refusal = GraphError(
            f"The checkpoint {self.path} is in use by another run. Wait for that to end, or choose another path."
        )
        with locked(self.path, refusal) as self._owns_lock:
            remove_drafts(self.path)
            yield

    def restore(self, steps: int) -> Checkpoint | None:
        """Return the saved run, or None if there is no file. Refuse another run's, or one beyond `steps`."""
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
        """Write the checkpoint, and schedule the next so that little work is at risk and little time is spent."""
        if not self._owns_lock():  # a child that a callback forked, on its way out
            return
        start = time.monotonic()
        if self.path.exists():  # something that takes no lock may have put a file there meanwhile
            self._check(file.read(self.path, with_arrays=False).identity)
        file.write(self.path, checkpoint)
        now = time.monotonic()
        interval = min(max(_FRACTION_AT_RISK * (now - self._started), _LEAST_SECONDS), _MOST_SECONDS)
        self._due = now + max(interval, (now - start) / _FRACTION_WRITING)
