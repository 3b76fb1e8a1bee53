"""What `fit` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from scg._utils.extras import require
from scg._utils.files import FilePath
from scg.display.table import Table, Tabular
from scg.training.optimizers import Arrays

_MOST_ROWS, _MOST_POINTS = 30, 2000


@dataclass(frozen=True, repr=False)
class Fit(Tabular):
    """The result of `scg.fit`. It prints as a table.

    Attributes:
        params: The final value of every parameter, by name.
        history: The mean cost at each step, before that step's update.
        resumed_at: How many of the steps came from a checkpoint.
    """

    params: Arrays
    history: np.ndarray
    resumed_at: int = 0

    def parts(self) -> Sequence[str | Table]:
        steps = len(self.history)
        last = self.history[-max(steps // 20, 1) :]
        summary = f"{steps:,} steps."
        if steps:
            summary += f" Cost: {self.history[0]:.6g} at first, {last.mean():.6g} over the last {len(last):,}."
        if self.resumed_at:
            new = steps - self.resumed_at
            summary += f" Resumed from a checkpoint, and took {f'{new:,} of them' if new else 'no step'}."
        rows = [
            (name, str(x.shape), np.array2string(x.ravel(), 200, 4, threshold=6, separator=", ").strip("[]"))
            for name, x in list(self.params.items())[:_MOST_ROWS]
        ]
        more = [f"And {len(self.params) - len(rows):,} more parameters."] * (len(self.params) > len(rows))
        return [summary, Table(("param", "shape", "value"), rows), *more]

    def plot(self, path: FilePath | None = None) -> Any:
        """Plot the cost at each step and its running mean, and return the matplotlib figure.

        It needs the `viz` extra.

        Args:
            path: A file to save the figure to, if any.
        """
        figure, axes = require("matplotlib.pyplot", "viz").subplots(figsize=(6.4, 3.6), layout="constrained")
        steps = len(self.history)
        axes.plot(self.history, color="C0", linewidth=0.8, alpha=0.3 if steps >= 100 else 1, label="each step")
        if steps >= 100:
            width, sums = steps // 50, np.concatenate([[0], np.cumsum(self.history)])
            starts = np.unique(np.linspace(0, steps - width, _MOST_POINTS).astype(int))
            means = (sums[starts + width] - sums[starts]) / width
            axes.plot(starts + (width - 1) / 2, means, color="C0", label=f"mean of {width:,} steps")
            axes.legend(frameon=False, loc="upper right")
        axes.set(xlabel="step", ylabel="cost")
        if path is not None:
            figure.savefig(path)
        return figure
