"""The text of `print(surrogate)`."""

from scg.display.description import Description, declaration
from scg.display.formula import PLAIN, formula
from scg.runtime.programs import Compiler


def report(compiler: Compiler, most_nodes: int | None = None) -> str:
    description = Description(compiler)
    lines = ["".join(formula(description, PLAIN)), *description.remarks()]
    for node in description.structure.stochastic[:most_nodes]:
        rows = description.facts(node)
        lines += ["", declaration(node)]
        # The hat takes no column of its own.
        lines += [f"  {key:<{11 if key == 'Q̂' else 10}} {text}" for key, text in rows.items() if text]
    return "\n".join(lines)
