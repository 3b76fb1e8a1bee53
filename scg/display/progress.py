"""A progress bar that costs a short run nothing."""

import sys
import time
from typing import Any

_DELAY, _INTERVAL = 1.0, 0.1  # seconds


class Progress:
    """A context that shows a bar once its work has taken a second, on a terminal or in a notebook."""

    def __init__(self, total: int, unit: str, done: int = 0) -> None:
        self.total, self.unit, self._done = total, unit, done
        self._due = time.monotonic() + _DELAY
        self._bar: Any = None

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.update(self._done - self._bar.n)
            self._bar.close()

    def show(self, done: int, cost: float | None = None) -> None:
        """Record that `done` units are complete in all, and redraw the bar if it is due."""
        self._done = done
        if time.monotonic() < self._due:
            return
        if self._bar is None:
            from tqdm import tqdm  # slow to import

            # With None, tqdm stays quiet unless it has a terminal.
            hidden = False if "ipykernel" in sys.modules else None
            self._bar = tqdm(total=self.total, initial=done, unit=self.unit, disable=hidden, mininterval=0, miniters=0)
        self._bar.total = self.total
        if cost is not None:
            self._bar.set_postfix_str(f"cost {cost:.5g}", refresh=False)
        self._bar.update(done - self._bar.n)
        self._due = time.monotonic() + _INTERVAL
