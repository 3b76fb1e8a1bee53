"""Independent repeats of one call."""

import numpy as np

from scg.backends.base import Arguments
from scg.compiler.transforms.replications import MOST_REPEATS, REPEATS, Sums, pooled, power_sums
from scg.errors import Site
from scg.ir.ops.noise import CALL, SEED, stream_of
from scg.runtime.programs import Programs

_MOST_ELEMENTS = 2**21  # of the rows held at once


@np.errstate(over="ignore", under="ignore", invalid="ignore")
def sums_of(rows: np.ndarray) -> Sums:
    """About their mean."""
    first = rows[0].astype(float)
    return pooled(np.array([[len(rows)]]), Sums(*(x[None] for x in (first, *power_sums(rows - first)))))


class Replicator:
    """A repeat is a row: the cost, then each parameter's gradient. The moving averages stay as they are now."""

    def __init__(self, programs: Programs, arguments: Arguments) -> None:
        self.programs, self._done = programs, 0
        self.arguments = {**arguments, **programs.current_averages(), SEED: stream_of(arguments[SEED], arguments[CALL])}
        self.width = 1 + sum(param.value.size for param in programs.results.wrt)
        self.most_rows = max(_MOST_ELEMENTS // self.width, 1)
        self._is_plain = programs.executor is None and not programs.results.graph.context.black_boxes
        self._cut_short = np.zeros(len(programs.results.stopping))

    def reached_length(self) -> dict[Site, float]:
        """For each loop with `until` and a length, the share of the samples so far that took all its steps."""
        shares = zip(self.programs.results.stopping, self._cut_short.tolist())
        return {frame.loop.site: share / self._done for frame, share in shares if not frame.loop.attr.horizon}

    def rows(self, count: int) -> np.ndarray:
        """The next so many."""
        programs, calls = self.programs, range(self._done, self._done + count)
        statuses, *results = programs.gradient_program.repeat(self.arguments, calls)
        for k in np.flatnonzero(statuses[:, 1:3].any(1)):
            programs.examine({**self.arguments, CALL: calls[k]}, statuses[k], 1)
        self._done += count
        self._cut_short += statuses[:, 3:].sum(0)
        gradients = (x.reshape(count, x.size // count) for x in results[: len(programs.results.wrt)])
        return np.concatenate([statuses[:, :1], *gradients], 1)

    def sums(self, count: int) -> tuple[int, Sums]:
        """Over as many of the next so many as suit: their number, and their sums about their mean."""
        if self._is_plain:
            count = min(count, MOST_REPEATS)
            counts, *sums = self.programs.sums_program({**self.arguments, CALL: self._done, REPEATS: count})
            if not counts[0] and np.isfinite(sums[0]).all():
                self._done += count
                self._cut_short += counts[1:]
                return count, Sums(*sums)
            self._is_plain = False
        count = min(count, self.most_rows)
        return count, sums_of(self.rows(count))
