"""Turns the outline of a graph into the deterministic graph that ends in L."""

import functools
import operator
import re
from typing import cast

from scg.display.description import Description, Treatment, names
from scg.display.diagram import Arrow, Diagram, Mark
from scg.display.formula import PLAIN, boundary_term, term
from scg.display.outline import LONGEST_SUBSCRIPT, Outline
from scg.display.summary import readable
from scg.display.text import first_few, shortened, visible
from scg.graph.declarations import Stochastic
from scg.graph.frozen import members

_LONGEST_DEPS = 16  # characters in a term; its arrows show them anyway


def loss_diagram(description: Description, outline: Outline) -> Diagram:
    """Return the diagram of the surrogate loss. It changes the outline's marks to show their estimators."""
    for e, mark in outline.results():
        mark.varies |= e in description.varying
    selected = set(description.costs)
    for node, mark in outline.marks.items():
        if isinstance(node, Stochastic):
            treatment = description.treatments[node]
            given = outline.baselines.get(node)
            mark.role = treatment._replace(reason="", baseline="given" if given else treatment.baseline and "implicit")
            if given:
                given.notes = _in_parts(treatment.baseline)
            mark.warns = treatment.biased
            if treatment.pathwise or not treatment.is_drawn:
                mark.kind = "rewritten"
                mark.notes += _estimator(treatment) if treatment.pathwise else ["every outcome"]
        elif node.kind == "cost":
            mark.role = node in selected
            mark.notes += [] if mark.role else ["not selected"]
        elif node.kind == "param":
            mark.role = mark.varies
    return readable(outline.diagram, lambda diagram: _LossDiagramBuilder(description, diagram).diagram)


def _in_parts(baseline: str) -> list[str]:
    """Split a baseline's description into short lines."""
    return re.split("[,;] ", baseline)


def _estimator(treatment: Treatment) -> list[str]:
    return [visible(treatment.estimator), *["biased"] * treatment.biased]


class _LossDiagramBuilder:
    """Adds L and its terms to a diagram. A mark that summarises several draws gets one term for them all."""

    def __init__(self, description: Description, outline: Diagram) -> None:
        self.description, self.tails = description, outline.tails()
        self.marks = list(outline.marks)
        self.arrows = dict.fromkeys(outline.arrows, True)  # and whether a derivative may pass
        self.costs = {node: mark for mark in outline.marks if mark.kind == "cost" and mark.role for node in mark.nodes}
        biased = any(treatment.biased for treatment in description.treatments.values())
        notes = ["refused"] if description.refusal else ["biased"] * biased
        self.loss = self._add(Mark("loss", ["L"], notes, warns=bool(notes)))
        self.sum: Mark | None = None
        self.in_sum: set[Mark] = set()
        for mark in outline.marks:
            if isinstance(mark.role, Treatment):
                self._treat(mark)
        for cost in dict.fromkeys(self.costs.values()):
            self.arrows[Arrow(cost, self.sum if self.sum and cost in self.in_sum else self.loss)] = True
        caption = ("gradient", "The gradient of L flows back along these arrows. Grey ones carry constants.")
        if description.refusal:
            caption = ("warning", f"Refused: {visible(description.refusal.args[0])}")
        self.diagram = Diagram(self.marks, list(self.arrows), [caption, *outline.captions], self._gradient())

    def _treat(self, draw: Mark) -> None:
        """Add the noise, the probability or the term that a draw's estimator needs, and redirect its arrows."""
        nodes = cast(list[Stochastic], draw.nodes)
        treatment = self.description.treatments[nodes[0]]
        name = shortened(draw.lines[0], LONGEST_SUBSCRIPT)
        parents = [tail for tail in self.tails[draw] if tail.kind != "baseline"]
        if treatment.pathwise:
            self._add(Mark("noise", ["ε"], clusters=draw.clusters), heads=[draw])
        for parent in () if treatment.pathwise else parents:
            self.arrows[Arrow(parent, draw)] = False
            if not treatment.is_drawn:
                del self.arrows[Arrow(parent, draw)]
        deps = names(self.description.graph.deps.of(nodes[0])) if len(nodes) == 1 else "…" * bool(parents)
        given = PLAIN.given.format(name, deps if len(deps) <= _LONGEST_DEPS else "…") if deps else name
        if treatment.is_marginalised:
            self.sum = self.sum or self._add(Mark("term", ["Σ p·cost"], ["exact sum"], varies=True), heads=[self.loss])
            probability = Mark("term", [f"p({given})"], clusters=draw.clusters, varies=True)
            self._add(probability, [*parents, draw], [self.sum])
            self.in_sum.update(self._reached(nodes))
        if treatment.thresholds:
            notes = [part for text in first_few(treatment.thresholds, most=2) for part in re.split("[:,] ", text)]
            boundary = Mark("term", [boundary_term(PLAIN, given, "Q̂")], notes, draw.clusters, varies=True)
            movers = self.description.threshold_params(nodes)
            self._add(boundary, [draw, *(x for x in self.marks if not movers.isdisjoint(x.nodes))], [self.loss])
            self.arrows |= {Arrow(cost, boundary): False for cost in self._reached(nodes)}
        if treatment.has_term:
            text = term(PLAIN, treatment, given, "Q̂", "b")
            own = Mark("term", [text], _estimator(treatment), draw.clusters, varies=True, warns=treatment.biased)
            self._add(own, [*parents, draw], [self.loss])
            if treatment.reads_cost:
                notes = ["cost-to-go" if nodes[0].scope else "sum of costs"]
                self._add(Mark("factor", [PLAIN.cost.format(name)], notes, draw.clusters), self._reached(nodes), [own])
            if treatment.baseline:
                self._subtract_baseline(draw, name, own)

    def _subtract_baseline(self, draw: Mark, name: str, own: Mark) -> None:
        """Point a draw's baseline at its term. A user's expression has a mark already; any other gets one."""
        given = [tail for tail in self.tails[draw] if tail.kind == "baseline"]
        for mark in given:
            del self.arrows[Arrow(mark, draw)]
            self.arrows[Arrow(mark, own)] = False
        if not given:
            kinds = {self.description.treatments[cast(Stochastic, node)].baseline for node in draw.nodes}
            notes = _in_parts(kinds.pop()) if len(kinds) == 1 else ["several kinds"]
            self._add(Mark("factor", [PLAIN.baseline.format(name)], notes, draw.clusters), heads=[own])

    def _reached(self, nodes: list[Stochastic]) -> list[Mark]:
        """Return the marks of the selected costs that are downstream of any of these nodes."""
        downstream = self.description.graph.downstream
        bits = functools.reduce(operator.or_, (downstream.bits[node.expr] for node in nodes))
        return list(dict.fromkeys(self.costs[cost] for cost in members(bits, downstream.nodes) if cost in self.costs))

    def _add(self, mark: Mark, tails: list[Mark] | None = None, heads: list[Mark] | None = None) -> Mark:
        """Add a mark with arrows from `tails` and to `heads`, and return it."""
        self.marks.append(mark)
        self.arrows |= {Arrow(tail, mark): True for tail in tails or ()}
        self.arrows |= {Arrow(mark, head): True for head in heads or ()}
        return mark

    def _gradient(self) -> set[Arrow]:
        """Return the arrows on differentiable paths from a parameter to L."""
        arrows = [arrow for arrow, passes in self.arrows.items() if passes and arrow.tail.varies]
        while True:
            fed, feeding = {arrow.head for arrow in arrows}, {arrow.tail for arrow in arrows} | {self.loss}
            kept = [a for a in arrows if a.head in feeding and (a.tail in fed or a.tail.kind == "param")]
            if kept == arrows:
                return set(kept)
            arrows = kept
