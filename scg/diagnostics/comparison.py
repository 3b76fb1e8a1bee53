"""What `compare` found, as tables and as a plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from scg._utils.extras import require
from scg._utils.files import FilePath
from scg.diagnostics.shapley import ShapleyEffect
from scg.display.table import Table, Tabular
from scg.estimators.baselines import Baseline

_MOST_BARS, _MOST_SHARES, _LONGEST_LABEL = 30, 20, 48
_PLAIN, _DECLARED, _BEST = "#8fa3b8", "#3b4a5a", "#1b9e77"


class Measurement(NamedTuple):
    """The variance and the time of one call of `grad`.

    Attributes:
        variance: The gradient's variance, summed over its elements.
        stderr: The standard error of `variance`.
        seconds: The time of a call.
        doubtful: Whether the variance rests on a few repeats, or is zero though a draw could change the gradient.
        misses_slope: Whether the samples miss a steep slope, so that the true variance is far larger.
    """

    variance: float
    stderr: float
    seconds: float
    doubtful: bool
    misses_slope: bool = False

    @property
    def product(self) -> float:
        """Variance × time, which is in proportion to the time that a given precision takes."""
        return self.variance * self.seconds


class Candidate(NamedTuple):
    """One setting that `compare` considered, which is one row of its table.

    Attributes:
        node: The node whose setting this is, or None for a row about the whole graph.
        estimator: The estimator's name, or the title of a row about the whole graph.
        baseline: The baseline's name, which is empty if the estimator takes none.
        measured: The measurement, or None if the setting was refused or skipped.
        note: A remark, such as "in use" or the reason for a refusal.
    """

    node: str | None
    estimator: str
    baseline: str
    measured: Measurement | None
    note: str = ""

    @property
    def label(self) -> str:
        """The row's title in a plot."""
        setting = ", ".join(filter(None, [self.estimator, self.baseline]))
        return setting if self.node is None else f"{self.node}: {setting}"


def _source(keyword: Any) -> str:
    """Return the code for a value of `estimator=` or `baseline=`."""
    return f"scg.{keyword!r}" if isinstance(keyword, Baseline) else repr(keyword)


def baseline_text(baseline: Baseline) -> str:
    """Return a baseline's name in the table."""
    if baseline.expr is not None:
        return "your own"
    return _source(baseline.keyword).strip("'").removeprefix("scg.") if baseline.subtracts else "no baseline"


@dataclass(repr=False, eq=False)
class Comparison(Tabular):
    """The result of `scg.compare`. It prints as tables.

    Attributes:
        rows: Each setting with its variance and time. The graph as declared comes first.
        shares: Each source's share of the variance, with its standard error. A source is a stochastic node, or a black
            box's `rng`.
        best: For each node that should change, the keywords to give `g.stochastic`.
        winner: The row of the graph with those changes.
        samples: The number of samples in one gradient.
        notes: Remarks, such as what there was no time for.
    """

    rows: list[Candidate]
    shares: dict[str, ShapleyEffect]
    best: dict[str, dict[str, Any]]
    winner: Candidate
    samples: int
    notes: list[str]

    @property
    def setting(self) -> str:
        """The advice in `best`, as lines of Python."""
        return "\n".join(
            f"g.stochastic({name!r}, ..., {', '.join(f'{key}={_source(value)}' for key, value in keywords.items())})"
            for name, keywords in self.best.items()
        )

    def parts(self) -> Sequence[str | Table]:
        rows = []
        for row in self.rows:
            m, numbers = row.measured, ["", "", "", ""]
            if m is not None:
                error = f"{m.stderr / m.variance:.0%}" if m.variance else ""
                numbers = [f"{m.variance:.3g}", error, f"{1e3 * m.seconds:.3g}", f"{1e3 * m.product:.3g}"]
            marks = ["best" * (row is self.winner), row.note, "variance doubtful" * bool(m and m.doubtful)]
            rows.append((row.node or "", row.estimator, row.baseline, *numbers, "; ".join(filter(None, marks))))
        headers = ("node", "estimator", "baseline", "variance", "±", "time (ms)", "variance × time", "")
        parts: list[str | Table] = [f"One gradient with samples={self.samples}.", Table(headers, rows, (3, 4, 5, 6))]
        if self.shares:
            shares = [(name, f"{x.share:.1%}", f"{x.stderr:.1%}") for name, x in self._largest_shares().items()]
            parts.append(Table(("node", "share of the variance", "±"), shares, (1, 2)))
        advice = ["The best setting:", *self.setting.splitlines()] if self.best else ["No change is clearly better."]
        return [*parts, *self.notes, *advice]

    def plot(self, path: FilePath | None = None) -> Any:
        """Plot variance, time and their product, with the shares below, and return the matplotlib figure.

        It needs the `viz` extra.

        Args:
            path: A file to save the figure to, if any.
        """
        rows = [row for row in self.rows if row.measured]
        rows = [row for k, row in enumerate(rows) if k < _MOST_BARS or row is self.winner]
        shares = self._largest_shares()
        heights = [0.9 + 0.27 * n for n in (len(rows), len(shares)) if n]
        figure = require("matplotlib.pyplot", "viz").figure(figsize=(10, sum(heights) + 0.2), layout="constrained")
        grid = figure.add_gridspec(len(heights), 3, height_ratios=heights)
        colors = [_BEST if row is self.winner else _DECLARED if row is self.rows[0] else _PLAIN for row in rows]
        labels = [row.label + " (biased)" * ("biased" in row.note) + " (best)" * (row is self.winner) for row in rows]
        numbers = np.array([(m.variance, 1e3 * m.seconds, 1e3 * m.product) for row in rows if (m := row.measured)])
        for k, title in enumerate(("Variance", "Time (ms)", "Variance × time")):
            _dots(
                _panel(figure, grid[0, k], f"{title}, log scale", [""] * len(rows) if k else labels),
                numbers[:, k],
                colors,
            )
        if shares:
            axes = _panel(figure, grid[1, :], "Share of the variance (%), with standard errors", list(shares))
            values, errors = 100 * np.array(list(shares.values())).T
            axes.barh(range(len(shares)), values, 0.6, xerr=errors, color=_DECLARED, ecolor=_PLAIN)
            axes.set_xlim(0, 100)
        if path is not None:
            figure.savefig(path)
        return figure

    def _largest_shares(self) -> dict[str, ShapleyEffect]:
        return dict(sorted(self.shares.items(), key=lambda item: -item[1].share)[:_MOST_SHARES])


def _panel(figure: Any, place: Any, title: str, labels: list[str]) -> Any:
    """Add axes with one labelled row for each setting or node, from the top down."""
    axes = figure.add_subplot(place)
    short = [x if len(x) <= _LONGEST_LABEL else f"{x[:10]}…{x[11 - _LONGEST_LABEL :]}" for x in labels]
    axes.set_yticks(range(len(labels)), short, parse_math=False)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.set_title(title, loc="left", fontsize="medium")
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    return axes


def _dots(axes: Any, values: np.ndarray, colors: list[str]) -> None:
    """Draw labelled dots on a log scale. That has no place for zero, which sits at the far left."""
    positive = values[values > 0] if values.any() else np.ones(1)
    low, span = positive.min(), max(positive.max() / positive.min(), 4)
    low, high = low / span ** (0.1 if values.all() else 0.3), low * span**1.3
    axes.set(xscale="log", xlim=(low, high), xticks=[])
    axes.minorticks_off()
    axes.spines["bottom"].set_visible(False)
    axes.grid(axis="y", color="0.92")
    shown = np.maximum(values, low)
    axes.scatter(shown, range(len(values)), c=colors, zorder=3, clip_on=False)
    for k, (value, x) in enumerate(zip(values, shown)):
        axes.annotate(f"{value:.2g}", (x, k), (6, 0), textcoords="offset points", va="center", fontsize="small")
