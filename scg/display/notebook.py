"""Builds what a notebook shows for a graph and for a surrogate."""

import collections

from scg._utils.extras import MissingExtra
from scg.display.description import Description, declaration, names
from scg.display.formula import LATEX, MATHML, formula, latex_text
from scg.display.pictures import graph_picture
from scg.display.report import report
from scg.display.table import NO_MATHJAX, Table, as_html
from scg.display.text import first_few, shortened, visible
from scg.graph.declarations import Declarations, Stochastic
from scg.graph.frozen import parents
from scg.runtime.tuning.schedule import Tuned

_MOST_ROWS, _LONGEST_CELL = 30, 200
_FORMULA_STYLE = "font-size: 1.25em; line-height: 1.8; overflow-x: auto"


def graph_bundle(declared: Declarations) -> dict[str, str]:
    """Return a graph's MIME bundle: its picture if the `viz` extra is installed, and a list of its nodes."""
    try:
        return graph_picture(declared)._repr_mimebundle_() | {"text/plain": _node_list(declared)}
    except MissingExtra as error:
        return {"text/plain": f"{_node_list(declared)}\n\nThere is no picture. {error.args[0]}"}


def surrogate_bundle(tuned: Tuned) -> dict[str, str]:
    """Return a surrogate's MIME bundle, with its formula and its nodes' estimators.

    The HTML holds MathML, which browsers typeset themselves: not all notebooks run MathJax on an output.
    """
    description = Description(tuned)
    remarks = description.remarks()
    pieces = "<wbr/>".join(f"<math>{piece}</math>" for piece in formula(description, MATHML))
    typeset = f'<div class="{NO_MATHJAX}" style="{_FORMULA_STYLE}">{pieces}</div>'
    lines = r" \\ & ".join([*formula(description, LATEX), *map(latex_text, remarks)])
    rest = _rest(description)
    return {
        "text/html": typeset + as_html([*remarks, *_table(description), *rest]),
        "text/latex": rf"$\begin{{aligned}} & {lines} \end{{aligned}}$",
        "text/plain": "\n\n".join([report(tuned, _MOST_ROWS), *rest]),
    }


def _node_list(declared: Declarations) -> str:
    """Return a line for each named node, with those that it is made from."""
    lines = (
        f"{node.kind} {declaration(node) if isinstance(node, Stochastic) else visible(node.name)}"
        + (f" ← {names(sources)}" if sources else "")
        for node, sources in parents(declared).items()
    )
    return "\n".join(first_few(lines, most=_MOST_ROWS)) or "An empty graph."


def _table(description: Description) -> list[Table]:
    """Return the table of the first stochastic nodes without its empty columns, or none if there is no node."""
    rows = [
        {"node": declaration(node), **description.facts(node)} for node in description.graph.stochastic[:_MOST_ROWS]
    ]
    if not rows:
        return []
    headers = [key for key in rows[0] if any(row[key] for row in rows)]
    return [Table(headers, [[shortened(row[key], _LONGEST_CELL) for key in headers] for row in rows])]


def _rest(description: Description) -> list[str]:
    """Return a line that counts the nodes beyond the table by estimator, if there are any."""
    counts = collections.Counter(
        treatment.estimator for treatment in list(description.treatments.values())[_MOST_ROWS:]
    )
    by_estimator = ", ".join(f"{count:,} {visible(name)}" for name, count in counts.most_common())
    return [f"More stochastic nodes: {by_estimator}. print() lists them all."] if counts else []
