"""Formats tables of text, for a terminal and for a notebook."""

import html
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

NO_MATHJAX = "tex2jax_ignore mathjax_ignore"  # CSS classes; else a notebook typesets a name that holds a dollar sign


class Table(NamedTuple):
    """Rows of cells that are text already."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    numbers: Sequence[int] = ()  # the columns to align on the right

    def formatted(self, style: str) -> str:
        """Return the table in one of tabulate's formats, such as "simple" or "html"."""
        from tabulate import tabulate  # slow to import

        sides = ["right" if k in self.numbers else "left" for k in range(len(self.headers))]
        text = tabulate(self.rows, self.headers, style, disable_numparse=True, colalign=sides if self.rows else None)
        # Jupyter's own default is the right.
        return re.sub("<(t[dh])>", r'<\1 style="text-align: left">', text) if style == "html" else text


def as_html(parts: Sequence[str | Table]) -> str:
    """Return the HTML for a sequence of paragraphs and tables."""
    body = (f"<p>{html.escape(part)}</p>" if isinstance(part, str) else part.formatted("html") for part in parts)
    return f'<div class="{NO_MATHJAX}">{"".join(body)}</div>'


class Tabular:
    """A result that shows as paragraphs and tables."""

    def parts(self) -> Sequence[str | Table]:
        """Return the paragraphs and tables that show this result, in order."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return "\n\n".join(part if isinstance(part, str) else part.formatted("simple") for part in self.parts())

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/html": as_html(self.parts())}
