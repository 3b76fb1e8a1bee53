"""Writes the text of `print(surrogate)`."""

from scg.display.description import Description, declaration
from scg.display.formula import PLAIN, formula
from scg.runtime.tuning.schedule import Tuned


def report(tuned: Tuned, most_nodes: int | None = None) -> str:
    """Return the formula, the remarks, and a paragraph for each stochastic node up to `most_nodes`."""
    description = Description(tuned)
    lines = ["".join(formula(description, PLAIN)), *description.remarks()]
    for node in description.graph.stochastic[:most_nodes]:
        rows = description.facts(node)
        lines += ["", declaration(node)]
        # The hat takes no column of its own.
        lines += [f"  {key:<{11 if key == 'Q̂' else 10}} {text}" for key, text in rows.items() if text]
    return "\n".join(lines)
