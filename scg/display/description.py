"""Describes what a surrogate does at each node. Its text, formula, table and picture all read this."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from scg.compiler.analysis.influence import DownstreamTerms
from scg.compiler.analysis.terms import unstacked
from scg.compiler.estimation.contribution import Contribution
from scg.compiler.estimation.control_variates import CONTROLS
from scg.compiler.estimation.plan import Marginals
from scg.compiler.thresholds.terms import BoundaryTerm
from scg.compiler.transforms.per_sample import find_ties
from scg.display.text import first_few, visible
from scg.errors import Error, Site
from scg.graph.declarations import Node, Param, Stochastic
from scg.ir.expr import BOOL, Expr
from scg.ir.flow import Flow
from scg.ir.ops.markers import STOCHASTIC
from scg.runtime.tuning.schedule import Tuned


class Treatment(NamedTuple):
    """How the gradient passes one stochastic node.

    Attributes:
        estimator: The estimator's name, which is empty if the compiler gave up before it chose.
        reason: Why that estimator was chosen.
        notation: How its term is written, such as "score" or "expectation".
        biased: Whether the estimator is biased by design.
        pathwise: Whether the gradient passes through the draw itself.
        has_term: Whether the node adds a term of its own to the surrogate loss L.
        reads_cost: Whether that term uses the downstream cost Q̂.
        baseline: What that term subtracts, if anything.
        is_marginalised: Whether the node is marginalised out of some costs.
        is_drawn: Whether it is sampled at all, and not marginalised out of every cost.
    """

    estimator: str = ""
    reason: str = ""
    notation: str = ""
    biased: bool = False
    pathwise: bool = False
    has_term: bool = False
    reads_cost: bool = False
    baseline: str = ""
    thresholds: tuple[str, ...] = ()  # that it carries, each with its method
    is_marginalised: bool = False
    is_drawn: bool = True


class Description:
    """The plan and the loss in words. If the compiler refuses the graph, this holds as much as it had decided."""

    def __init__(self, tuned: Tuned) -> None:
        self._tuned, programs = tuned, tuned.programs
        self._programs, self.request, self.graph = programs, programs.request, programs.request.graph
        self.costs = self.request.costs
        self.refusal = tuned.refusal
        self._plan = self._loss = None
        try:
            self._plan = programs.plan
            self._loss = programs.loss
        except Error as error:
            self.refusal = error
        if self._plan:  # Its graph may be a rewritten copy.
            self.graph, self.costs = self._plan.request.graph, self._plan.request.costs
        self._selected = set(self.costs)
        self._marginals = self._plan.marginals if self._plan else Marginals()
        self.marginalised = dict.fromkeys(node for node, _ in reversed(self._marginals.sums))
        self._drawn_locally = set(self._plan.drawn_locally if self._plan else ())
        self._never_drawn = set(self._marginals.summed_out)
        self.varying = self._loss.varying if self._loss else set()  # the expressions that the gradient passes
        contributions = self._loss.contributions.items() if self._loss else ()
        self._contributions = {node: x for node, x in contributions if node.log_density in self.varying}
        self._boundaries: dict[Stochastic, list[BoundaryTerm]] = {}
        for boundary in self._loss.boundaries if self._loss else ():
            self._boundaries.setdefault(boundary.node, []).append(boundary)
        self.treatments = {node: self._treatment(node) for node in self.graph.stochastic}

    def remarks(self) -> list[str]:
        """Return the lines about the surrogate as a whole."""
        scheme = "" if self.request.sampling == "iid" else f", {self.request.sampling}"
        lines = [f"samples: {self.request.samples}{scheme}; gradient in: {names(self.request.wrt) or 'nothing'}"]
        biased = names(node for node, treatment in self.treatments.items() if treatment.biased)
        if biased:
            lines.append(f"biased by design, through: {biased}")
        lines += [f"pilot: {finding}" for finding in self._tuned.tuning.findings.values()]
        if self._loss and self.costs and (sites := self._programs.once("tie sites", self._tie_sites)):
            lines.append(f"ties are broken consistently at: {', '.join(first_few(f'line {x.line}' for x in sites))}")
        if self.refusal:
            lines += [f"refused: {self.refusal.args[0]}", f"  at {self.refusal.site}"]
        return list(map(visible, lines))

    def _tie_sites(self) -> list[Site]:
        """Return the user's lines at which the derivative's rule for a tie is not the operation's own."""
        ties = find_ties(self._programs.calls.stages.inlined.value)
        return sorted({e.site for e in [*(x.site for x in ties.coupled | ties.points.keys()), *ties.by_position]})

    def facts(self, node: Stochastic) -> dict[str, str]:
        """Return the lines about one node, by heading. Those that do not apply to it are empty."""
        treatment, plan, own = self.treatments[node], self._plan, self._contributions.get(node)
        reached = (cost for cost in self.graph.downstream.of(node) if cost in self._selected)
        dropped = plan and own and not treatment.pathwise and plan.own_terms[node]
        estimator = f"{treatment.estimator} ({treatment.reason}{'; biased' * treatment.biased})"
        lanes = own.reevaluation.lanes if own else 0
        no_baseline = "" if self.refusal else "none" if own and own.centring else "not needed"
        return {
            "DEPS": names(self.graph.deps.of(node)) or "none",
            "Q̂": names(reached, " + ") or "0",
            "estimator": visible(estimator) if treatment.estimator else "",
            "coupling": f"{lanes} alternative paths, each from a step picked by its weight" if lanes else "",
            "baseline": treatment.baseline or no_baseline,
            "threshold": "; ".join(first_few(self._thresholds(node))),
            "analytic": self._closed_forms(node),
            "local": "each row of a cost draws its own projection of it" * (node in self._drawn_locally),
            "control": "; ".join(self._controls(node)),
            "credit": self._downstream_axes(node),
            "mask": "the elements that a sample discards get no score" * bool(own and own.is_masked),
            "dropped": "the zero-mean score of its own log_prob in the costs" if dropped else "",
        }

    def _closed_forms(self, node: Stochastic) -> str:
        terms = [x.sampled for x in self._plan.closed_forms if x.node is node] if self._plan else []
        others = sum(unstacked(term.expr) is not node.log_prob for term in terms)
        parts = ["its entropy stands in for its own log_prob in the costs"] * (others < len(terms))
        return "; ".join(parts + [f"it is integrated out of {others} cost term{'s' * (others > 1)}"] * bool(others))

    def _controls(self, node: Stochastic) -> Iterator[str]:
        """Yield the fitted control variates that are in use."""
        for x in self._loss.controls if self._loss else ():
            if x.node is node and (size := self._tuned.coefficients.get(CONTROLS, {x.slot: 0})[x.slot]):
                yield f"{x.method}, times {size:.2f}"
        for critic in self._loss.critics if self._loss and self.request.critics else ():
            if node in critic.nodes:
                counts = {"state": len(critic.states), "surprise": len(critic.deviations)}
                yield "a critic fitted on " + " and ".join(f"{n} {x}{'s' * (n > 1)}" for x, n in counts.items() if n)

    def _thresholds(self, node: Stochastic) -> list[str]:
        """Return each jump that is solved for the node, with the method for its gap."""
        pairs = ((jump, x.method) for x in self._boundaries.get(node, ()) for jump in x.jumps)
        lines = (f"{_name_of(jump)} at line {jump.site.line}: {method}" for jump, method in pairs)
        return list(dict.fromkeys(lines))

    def threshold_params(self, nodes: Iterable[Stochastic]) -> set[Param]:
        """Return the parameters that move these nodes' thresholds other than through a draw."""
        jumps = [jump for node in nodes for x in self._boundaries.get(node, ()) for jump in x.jumps]
        sources = Flow(jumps).upstream(jumps, lambda e, i: e.op is not STOCHASTIC)
        return {param for param in self.graph.params if param.expr in sources}

    def _treatment(self, node: Stochastic) -> Treatment:
        if self._plan is None:
            return Treatment()
        (estimator, reason), own = self._plan.choices[node], self._contributions.get(node)
        return Treatment(
            estimator.name,
            reason,
            estimator.notation,
            estimator.biased,
            estimator.pathwise,
            has_term=own is not None,
            reads_cost=bool(own and own.downstream),
            baseline=_baseline(own) if own else "",
            thresholds=tuple(self._thresholds(node)),
            is_marginalised=node in self.marginalised,
            is_drawn=node not in self._never_drawn,
        )

    def _downstream_axes(self, node: Stochastic) -> str:
        """Return, axis by axis, how the elements of the node's downstream cost depend on its own."""
        own, steps = self._contributions.get(node), len(node.scope)
        if own and own.downstream:
            return _axes(node, own.downstream.reach)
        relation = "causal" if node in self._marginals.chains else "independent"
        axes = node.axes if node in self.marginalised else ()
        return ", ".join(f"step {relation}" if a < steps else f"axis {a - steps} independent" for a in axes)


def names(nodes: Iterable[Node], separator: str = ", ") -> str:
    """Return the first few nodes' names, joined."""
    return separator.join(first_few(visible(node.name) for node in nodes))


def declaration(node: Stochastic) -> str:
    """Return a node's heading, such as "x ~ Normal[3]"."""
    return visible(f"{node.name} ~ {type(node.distribution).__name__}{list(node.expr.shape) or ''}")


def _baseline(own: Contribution) -> str:
    """Return the words for what a node's term subtracts from its cost."""
    vimco = "VIMCO, for each draw of the logsumexp" if own.downstream and own.downstream.has_vimco else ""
    return "; ".join(filter(None, [vimco, visible(str(own.centring.baseline)) if own.centring else ""]))


def _axes(node: Stochastic, regions: DownstreamTerms) -> str:
    """Return, for each axis, the widest relation that any cost term has with it."""
    steps = [f"step of loop {k + 1}" if len(node.scope) > 1 else "step" for k in range(len(node.scope))]
    sizes = [None] * len(steps) + list(node.log_prob.shape)
    found = []
    for axis, name in enumerate([*steps, *(f"axis {a}" for a in range(node.log_prob.ndim))]):
        links = [next((link for link in region if link.axis == axis), None) for region in regions]
        kinds = {
            "mixed" if x is None else "causal" if x.later else "shifted" if x.shift else "independent" for x in links
        }
        widest = next(kind for kind in ("mixed", "causal", "shifted", "independent") if kind in kinds)
        if sizes[axis] != 1:
            found.append(f"{name} {widest}" + " in some terms" * (widest == "mixed" and len(kinds) > 1))
    return ", ".join(found)


def _name_of(jump: Expr) -> str:
    return "a comparison" if jump.dtype == BOOL else f"`{jump.op.label(jump)}`"
