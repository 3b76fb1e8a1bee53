"""Finds out, while a short program is in use, whether threads make it faster.

That depends on how far apart the cores are and on what else they run. Between the chiplets of one CPU, passing data can
cost more than sharing the work saves, and a virtual machine's cores move. The chunks, and so the results, are the same
either way.
"""

import statistics
from collections import deque

_TRIAL, _LEAST_REST = 7, 40  # calls
_LONGEST = 0.02  # seconds of a call; threads always repay a longer one
_CLEARLY_FASTER, _HOPELESS, _FRACTION_LOST = 0.95, 1.6, 0.01


class ThreadAutotuner:
    """Now and then runs a few calls the other way, with or without threads, and keeps the faster.

    A call of 20 ms or more is never tried without threads. Trials are spaced so that they lose about 1% of the time.
    """

    def __init__(self) -> None:
        self.use_threads = True
        self._times: deque[float] = deque(maxlen=_TRIAL)
        self._left = 2 * _TRIAL
        self._to_beat: float | None = None  # during a trial

    def record(self, seconds: float) -> None:
        """Take the time of the latest call, and set `use_threads` for the next."""
        self._times.append(seconds)
        self._left -= 1
        to_beat = self._to_beat
        if to_beat is not None and (self._left <= 0 or seconds > _HOPELESS * to_beat):
            times = list(self._times)[min(self._left - _TRIAL, -1) :]
            self.use_threads ^= statistics.median(times) > _CLEARLY_FASTER * to_beat
            self._left = max(round((sum(times) / to_beat - len(times)) / _FRACTION_LOST), _LEAST_REST)
            self._to_beat = None
        elif self._left <= 0:
            self._left, usual = _TRIAL, statistics.median(self._times)
            if usual > 0 and (usual < _LONGEST or not self.use_threads):
                self.use_threads, self._to_beat = not self.use_threads, usual
