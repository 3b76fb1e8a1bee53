"""The notebooks' kinds of plot."""

import matplotlib.pyplot as plt
import numpy as np


def panels(rows, columns, width=4.0, height=3.2, **options):
    """A grid of axes."""
    size = (width * columns, height * rows)
    return plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False, **options)[1]


def lines(axes, x, curves, marker=None, **settings):
    """A line for each item of `curves`. `settings` are those of `axes.set`."""
    for label, y in curves.items():
        axes.plot(x, y, label=label, marker=marker)
    axes.set(**settings)
    axes.grid(alpha=0.3)


def legend(axes):
    """One for the whole figure, below it."""
    handles, labels = axes.get_legend_handles_labels()
    axes.figure.legend(handles, labels, loc="outside lower center", ncols=4 if len(labels) > 5 else 5, frameon=False)


def dots(axes, values, **settings):
    """A row for each item of `values`, on a log scale, where the length of a bar would mean nothing."""
    rows = np.arange(len(values))
    axes.plot(list(values.values()), rows, "o")
    for row, value in zip(rows, values.values()):
        text = f"{float(f'{value:.2g}'):,.10g}"  # two digits, and no exponent
        axes.annotate(text, (value, row), (7, 0), textcoords="offset points", va="center")
    axes.set(
        xscale="log", xmargin=0.35, yticks=rows, yticklabels=list(values), ylim=(len(rows) - 0.5, -0.5), **settings
    )
    axes.tick_params(which="minor", labelbottom=False)
    axes.grid(alpha=0.3)


def dot_rows(axes, rows, **settings):
    """A row for each item of `rows`, with a dot for each of its values by label, on a log scale."""
    places = np.arange(len(rows))
    for label, marker in zip(next(iter(rows.values())), "so|"):
        axes.plot([values[label] for values in rows.values()], places, marker, label=label, ms=9, mew=2)
    axes.set(xscale="log", yticks=places, yticklabels=list(rows), ylim=(len(rows) - 0.5, -0.5), **settings)
    axes.grid(alpha=0.3)
