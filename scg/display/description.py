"""What a surrogate does at each node. Its text, formula, table and picture all read this."""

from collections.abc import Iterable
from typing import NamedTuple

from scg.compiler.estimation.sample_site import Credit
from scg.display.text import first_few, visible
from scg.errors import Error
from scg.estimators.baselines import Learned, MovingAverage
from scg.graph.declarations import Node, Stochastic
from scg.ir.expr import CONSTANT, Expr, value_of
from scg.runtime.programs import Programs


class Treatment(NamedTuple):
    """How the gradient passes one stochastic node."""

    estimator: str = ""  # none, if the compiler gave up before it chose
    reason: str = ""
    biased: bool = False
    pathwise: bool = False  # through the draw itself
    has_term: bool = False  # of its own in L
    baseline: str = ""  # what that term subtracts, if anything
    is_summed: bool = False  # out of some costs
    is_drawn: bool = True  # for the others


class Description:
    def __init__(self, programs: Programs) -> None:
        self.results, self.graph = programs.results, programs.results.graph
        self.costs, self._selected = self.results.costs, set(self.results.costs)
        self.refusal: Error | None = None
        self._plan = self._loss = None
        try:
            self._plan = programs.plan
            self._loss = programs.loss
        except Error as error:
            self.refusal = error
        marginals = self._plan.marginals if self._plan else None
        self.summed = dict.fromkeys(node for node, _ in reversed(marginals.sums)) if marginals else {}
        self._summed_out = set(marginals.summed_out if marginals else ())
        self._credits = self._loss.credits if self._loss else {}
        self.varying = self._loss.varying if self._loss else set()  # the expressions that the gradient passes
        self.treatments = {node: self._treatment(node) for node in self.graph.stochastic}

    def remarks(self) -> list[str]:
        """On the surrogate as a whole."""
        scheme = "" if self.results.scheme.name == "iid" else f", {self.results.scheme.name}"
        lines = [f"samples: {self.results.samples}{scheme}; gradient in: {names(self.results.wrt) or 'nothing'}"]
        biased = names(node for node, treatment in self.treatments.items() if treatment.biased)
        if biased:
            lines.append(f"biased by design, through: {biased}")
        if self._loss and self.costs and (sites := self.results.tie_sites()):
            lines.append(f"ties are broken consistently at: {', '.join(first_few(f'line {x.line}' for x in sites))}")
        if self.refusal:
            lines += [f"refused: {self.refusal.args[0]}", f"  at {self.refusal.site}"]
        return list(map(visible, lines))

    def facts(self, node: Stochastic) -> dict[str, str]:
        """By heading. Those that do not apply to the node are empty."""
        how, plan = self.treatments[node], self._plan
        reached = (cost for cost in self.graph.downstream.of(node) if cost in self._selected)
        analytic, dropped = plan and node in plan.analytic, plan and how.has_term and plan.own_terms[node]
        return {
            "DEPS": names(self.graph.deps.of(node)) or "none",
            "Q̂": names(reached, " + ") or "0",
            "estimator": how.estimator and visible(f"{how.estimator} ({how.reason}{'; biased' * how.biased})"),
            "baseline": how.baseline or ("" if self.refusal else "none" if self._is_centred(node) else "not needed"),
            "analytic": "its entropy stands in for its own log_prob in the costs" if analytic else "",
            "credit": self._credit(node),
            "dropped": "the zero-mean score of its own log_prob in the costs" if dropped else "",
        }

    def _treatment(self, node: Stochastic) -> Treatment:
        if self._plan is None:
            return Treatment()
        estimator, reason = self._plan.choices[node]
        has_term = node in self._credits and node.log_density in self.varying
        return Treatment(
            estimator.name,
            reason,
            estimator.biased,
            estimator.pathwise,
            has_term,
            baseline=self._baseline(node) if has_term else "",
            is_summed=node in self.summed,
            is_drawn=node not in self._summed_out,
        )

    def _is_centred(self, node: Stochastic) -> bool:
        """Whether its estimator takes a baseline."""
        return self._loss is not None and self.treatments[node].has_term and node in self._loss.baselines.used

    def _baseline(self, node: Stochastic) -> str:
        assert self._loss is not None
        parts = ["VIMCO, for each draw of the logsumexp"] * self._credits[node].has_draw_baselines
        return "; ".join(filter(None, [*parts, _baseline_name(self._loss.baselines.used.get(node))]))

    def _credit(self, node: Stochastic) -> str:
        how, steps = self.treatments[node], len(node.scope)
        if how.has_term:
            return _axes(self._credits[node])
        marginals = self._plan and self._plan.marginals
        relation = "causal" if marginals and node in marginals.chains else "independent"
        axes = node.axes if how.is_summed else ()
        return ", ".join(f"step {relation}" if a < steps else f"axis {a - steps} independent" for a in axes)


def names(nodes: Iterable[Node], separator: str = ", ") -> str:
    return separator.join(first_few(visible(node.name) for node in nodes))


def declaration(node: Stochastic) -> str:
    return visible(f"{node.name} ~ {type(node.distribution).__name__}{list(node.expr.shape) or ''}")


def _baseline_name(baseline: object) -> str:
    if isinstance(baseline, MovingAverage):
        return f"moving average, decay {baseline.decay:g}"
    if isinstance(baseline, Learned):
        return f"learned, scale {baseline.scale:g}"
    if isinstance(baseline, Expr):
        is_number = baseline.op is CONSTANT and baseline.size == 1
        return (
            f"given: {value_of(baseline).item():g}" if is_number else f"given: {visible(baseline.op.label(baseline))}"
        )
    return "" if baseline is None else "leave-one-out"


def _axes(credit: Credit) -> str:
    """For each axis, the widest relation that any cost term has with it."""
    node, regions = credit.declared, credit.reach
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
