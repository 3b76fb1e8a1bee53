"""Runs independent replications of one call for a derivative, for error bars."""

import numpy as np

from scg.backends.base import Arguments
from scg.compiler.status import COST, CUT_SHORT, ERROR, ZERO_PROBABILITIES
from scg.compiler.transforms.replications import MOST_REPEATS, REPEATS, Sums, pooled, power_sums
from scg.errors import Site
from scg.ir.ops.noise import CALL, SEED, stream_of
from scg.runtime.programs import Programs

_MOST_ELEMENTS = 2**21  # of the rows held at once


@np.errstate(over="ignore", under="ignore", invalid="ignore")
def sums_of(rows: np.ndarray) -> Sums:
    """Return the power sums of the rows about their mean."""
    first = rows[0].astype(float)
    return pooled(np.array([[len(rows)]]), Sums(*(x[None] for x in (first, *power_sums(rows - first)))))


class Replicator:
    """Each replication gives a row: the cost, then each parameter's gradient. Moving averages do not learn.

    With programs of order 2, a Hessian-vector product takes the gradient's place, and the arguments hold its vector.
    """

    def __init__(self, programs: Programs, arguments: Arguments) -> None:
        self.programs, self._done = programs, 0
        self.arguments = {**arguments, **programs.current_averages(), SEED: stream_of(arguments[SEED], arguments[CALL])}
        self.width = 1 + sum(param.value.size for param in programs.request.wrt)
        self.most_rows = max(_MOST_ELEMENTS // self.width, 1)
        self._is_plain = programs.executor is None and not programs.request.graph.has_black_boxes
        self._cut_short = np.zeros(len(programs.request.graph.stopping_loops))

    def reached_length(self) -> dict[Site, float]:
        """For each loop with `until` and a length, the share of the samples so far that took all its steps."""
        shares = zip(self.programs.request.graph.stopping_loops, self._cut_short.tolist())
        return {loop.site: share / self._done for loop, share in shares if not loop.attr.horizon}

    def rows(self, count: int) -> np.ndarray:
        """Run `count` replications, and return their rows."""
        programs, calls = self.programs, range(self._done, self._done + count)
        order = programs.request.order
        program = programs.gradient_program if order == 1 else programs.curvature_program
        statuses, *results = program.repeat(self.arguments, calls)
        for k in np.flatnonzero(statuses[:, [ERROR, ZERO_PROBABILITIES]].any(1)):
            programs.examine({**self.arguments, CALL: calls[k]}, statuses[k], order)
        self._done += count
        self._cut_short += statuses[:, CUT_SHORT].sum(0)
        gradients = (x.reshape(count, x.size // count) for x in results[: len(programs.request.wrt)])
        return np.concatenate([statuses[:, [COST]], *gradients], 1)

    def sums(self, count: int) -> tuple[int, Sums]:
        """Run up to `count` replications. Return how many ran, and their power sums about their mean."""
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
