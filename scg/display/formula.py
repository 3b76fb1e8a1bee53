"""Writes the surrogate loss L as a formula: in plain text, in MathML and in LaTeX."""

import html
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from scg.display.description import Description, Treatment
from scg.display.text import first_few, shortened, visible
from scg.graph.declarations import Node, Stochastic


class Notation(NamedTuple):
    """How to write a name, and a template for each part of the formula."""

    name: Callable[[str], str]
    comma: str
    plus: str
    more: str
    zero: str
    start: str
    given: str
    cost: str
    baseline: str
    minus_baseline: str
    score: str
    enumerated: str
    other: str
    control: str  # a control variate that reads no cost
    marginalised: str


PLAIN = Notation(
    name=visible,
    comma=", ",
    plus=" + ",
    more="…",
    zero="0",
    start="L = ",
    given="{} | {}",
    cost="Q̂[{}]",
    baseline="b[{}]",
    minus_baseline="({} − {})",
    score="log p({draw})·{cost}",
    enumerated="Σ p({draw})·{cost}",
    other="{estimator}({draw}; {cost})",
    control="{estimator}({draw})",
    marginalised="E[{costs}], summed exactly over {nodes}",
)


def _fenced(inside: str, fences: str = "()") -> str:
    """Return MathML within brackets that do not stretch."""
    return f'<mo stretchy="false">{fences[0]}</mo>{inside}<mo stretchy="false">{fences[1]}</mo>'


_THIN = '<mspace width="0.2em"></mspace>'
MATHML = Notation(
    name=lambda name: f"<mtext>{html.escape(shortened(visible(name)))}</mtext>",
    comma="<mo>,</mo>",
    plus='<mo form="infix">+</mo>',
    more="<mi>…</mi>",
    zero="<mn>0</mn>",
    start='<mi>L</mi><mo form="infix">=</mo>',
    given='{}<mo stretchy="false" lspace="0.25em" rspace="0.25em">|</mo>{}',
    cost='<msub><mi style="font-style: italic">Q̂</mi>{}</msub>',
    baseline="<msub><mi>b</mi>{}</msub>",
    minus_baseline=_fenced("{}<mo>−</mo>{}"),
    score=f"<mi>log</mi>{_THIN}<mi>p</mi>{_fenced('{draw}')}{_THIN}{{cost}}",
    enumerated=f"<mo>∑</mo><mi>p</mi>{_fenced('{draw}')}{_THIN}{{cost}}",
    other="{estimator}" + _fenced("{draw}<mo>;</mo>{cost}"),
    control="{estimator}" + _fenced("{draw}"),
    marginalised='<msub><mi mathvariant="normal">E</mi><mrow>{nodes}</mrow></msub>' + _fenced("{costs}", "[]"),
)

# MathJax, KaTeX and TeX disagree on escapes within \text, so these characters are written outside it.
_TEX_SYMBOLS = {c: f"\\{c}" for c in "#$%&_{}"} | {c: f"{{{c}}}" for c in "<>|"}
_TEX_SYMBOLS |= {"\\": r"{\backslash}", "^": r"{\hat{\ }}", "~": r"{\sim}"}


def latex_text(text: str) -> str:
    """Return LaTeX that shows the text literally in math mode."""
    pieces = re.split(f"([{re.escape(''.join(_TEX_SYMBOLS))}])", text)
    return "".join(_TEX_SYMBOLS.get(piece, rf"\text{{{piece}}}") for piece in pieces if piece)


LATEX = Notation(
    name=lambda name: latex_text(shortened(visible(name))),
    comma=", ",
    plus=" + ",
    more=r"\ldots",
    zero="0",
    start="L = ",
    given=r"{} \mid {}",
    cost=r"\hat{{Q}}_{{{}}}",
    baseline="b_{{{}}}",
    minus_baseline="({} - {})",
    score=r"\log p({draw})\,{cost}",
    enumerated=r"\sum p({draw})\,{cost}",
    other="{estimator}({draw}; {cost})",
    control="{estimator}({draw})",
    marginalised=r"\mathrm{{E}}_{{{nodes}}}[{costs}]",
)


def term(notation: Notation, treatment: Treatment, draw: str, cost: str, baseline: str) -> str:
    """Return a node's own term of L, from parts that are already in the notation."""
    if treatment.notation == "score":
        factor = notation.minus_baseline.format(cost, baseline) if treatment.baseline else cost
        return notation.score.format(draw=draw, cost=factor)
    if not treatment.reads_cost:
        return notation.control.format(estimator=notation.name(treatment.estimator), draw=draw)
    template = notation.enumerated if treatment.notation == "expectation" else notation.other
    costs = notation.comma.join([cost, baseline] if treatment.baseline else [cost])
    return template.format(estimator=notation.name(treatment.estimator), draw=draw, cost=costs)


def boundary_term(notation: Notation, draw: str, cost: str) -> str:
    """Return the term for the thresholds that a draw carries, from parts that are already in the notation."""
    return notation.other.format(estimator=notation.name("boundary"), draw=draw, cost=cost)


def formula(description: Description, notation: Notation) -> list[str]:
    """Return the formula of L in pieces, between which a line may break."""

    def names(nodes: Iterable[Node]) -> list[str]:
        return first_few((notation.name(node.name) for node in nodes), notation.more)

    def terms_of(node: Stochastic, treatment: Treatment) -> Iterator[str]:
        name, deps = notation.name(node.name), notation.comma.join(names(description.graph.deps.of(node)))
        draw, cost = notation.given.format(name, deps) if deps else name, notation.cost.format(name)
        if treatment.has_term:
            yield term(notation, treatment, draw, cost, notation.baseline.format(name))
        if treatment.thresholds:
            yield boundary_term(notation, draw, cost)

    treatments = ((node, x) for node, x in description.treatments.items() if x.has_term or x.thresholds)
    terms = (text for pair in treatments for text in terms_of(*pair))
    costs = names(description.costs)
    if description.marginalised:
        marginalised = notation.comma.join(names(description.marginalised))
        costs = [notation.marginalised.format(costs=notation.plus.join(costs), nodes=marginalised)]
    first, *rest = [*first_few(terms, notation.more), *costs] or [notation.zero]
    return [notation.start + first, *(notation.plus + addend for addend in rest)]
