"""The text of `print(surrogate)`."""

import itertools
from collections.abc import Iterable

from scg.baselines import Learned, MovingAverage
from scg.compiler import Compiler
from scg.declarations import Node, Stochastic
from scg.errors import Error
from scg.ir.expr import CONSTANT, Expr, value_of
from scg.passes.credit import Credit

_MOST_NAMES = 12  # in one list or formula


def _listed(items: Iterable[str], separator: str = ", ") -> str:
    shown = list(itertools.islice(items, _MOST_NAMES + 1))
    return separator.join(shown if len(shown) <= _MOST_NAMES else [*shown[:-1], "…"])


def _names(nodes: Iterable[Node], separator: str = ", ") -> str:
    return _listed((node.name for node in nodes), separator)


def _given(e: Expr) -> str:
    return f"{value_of(e).item():g}" if e.op is CONSTANT and e.size == 1 else e.op.label(e)


def _baseline(baseline: object) -> str:
    if isinstance(baseline, MovingAverage):
        return f"moving average, decay {baseline.decay:g}"
    if isinstance(baseline, Learned):
        return f"learned, scale {baseline.scale:g}"
    if isinstance(baseline, Expr):
        return f"given: {_given(baseline)}"
    return "none" if baseline is None else "leave-one-out"


def _axes(credit: Credit) -> str:
    """For each axis, the widest relation that any cost term has with it."""
    node, regions = credit.declared, credit.reach
    steps = [f"step of loop {k + 1}" if len(node.scope) > 1 else "step" for k in range(len(node.scope))]
    sizes = [None] * len(steps) + list(node.log_prob.shape)
    found = []
    for axis, name in enumerate([*steps, *(f"axis {a}" for a in range(node.log_prob.ndim))]):
        links = [next((link for link in region if link.axis == axis), None) for region in regions]
        kinds = {"mixed" if link is None else "causal" if link.later else "independent" for link in links}
        widest = next(kind for kind in ("mixed", "causal", "independent") if kind in kinds)
        if sizes[axis] != 1:
            found.append(f"{name} {widest}" + " in some terms" * (widest == "mixed" and len(kinds) > 1))
    return ", ".join(found)


def _term(compiler: Compiler, node: Stochastic) -> str:
    estimator, deps = compiler.plan.choices[node].estimator, _names(compiler.results.structure.deps.of(node))
    given, cost = f"{node.name}{' | ' + deps if deps else ''}", f"Q̂[{node.name}]"
    if estimator.name == "enumerate":
        return f"Σ p({given})·{cost}"
    if estimator.name != "score":
        return f"{estimator.name}({given}; {cost})"
    return f"log p({given})·" + (cost if node.baseline is None else f"({cost} − b[{node.name}])")


def report(compiler: Compiler) -> str:
    structure, plan, costs = compiler.results.structure, compiler.plan, set(compiler.results.costs)
    try:
        loss, refusal = compiler.loss, None
    except Error as error:
        loss, refusal = None, error
    credits = {node: c for node, c in loss.credits.items() if node.log_density in loss.varying} if loss else {}
    summed = dict.fromkeys(node for node, _ in reversed(plan.marginals.sums)) if plan.marginals else {}

    body = _names(compiler.results.costs, " + ")
    if summed:
        body = f"E[{body}], summed exactly over {_names(summed)}"
    formula = [_listed((_term(compiler, node) for node in credits), " + "), body]
    lines = [f"L = {' + '.join(filter(None, formula)) or 0}"]
    scheme = "" if compiler.results.scheme.name == "iid" else f", {compiler.results.scheme.name}"
    lines.append(
        f"samples: {compiler.results.samples}{scheme}; gradient in: {_names(compiler.results.wrt) or 'nothing'}"
    )
    if biased := [node for node, choice in plan.choices.items() if choice.estimator.biased]:
        lines.append(f"biased by design, through: {_names(biased)}")
    if refusal:
        lines.append(f"refused: {refusal}")
    for node in structure.stochastic:
        reached = _names((cost for cost in structure.downstream.of(node) if cost in costs), " + ")
        (estimator, reason), credit = plan.choices[node], credits.get(node)
        rows = {
            "DEPS": _names(structure.deps.of(node)) or "none",
            "Q̂": reached or "0",
            "estimator": f"{estimator.name} ({reason}{'; biased' * estimator.biased})",
            "baseline": "not needed" if loss else "",
            "analytic": "its entropy stands in for its own log_prob in the costs" * (node in plan.analytic),
        }
        if node in summed:
            relation = "causal" if "forward algorithm" in reason else "independent"
            steps = len(node.scope)
            rows["credit"] = ", ".join(
                f"step {relation}" if a < steps else f"axis {a - steps} independent" for a in node.axes
            )
        if credit and loss:
            if node in loss.baselines.used:
                rows["baseline"] = _baseline(loss.baselines.used[node])
            if credit.has_draw_baselines:
                rows["baseline"] = "VIMCO, for each draw of the logsumexp" + f"; {rows['baseline']}" * (
                    not credit.is_centred
                )
            rows["credit"] = _axes(credit)
            if plan.own_terms[node]:
                rows["dropped"] = "the zero-mean score of its own log_prob in the costs"
        shape = list(node.expr.shape) or ""
        lines += ["", f"{node.name} ~ {type(node.distribution).__name__}{shape}"]
        # The hat takes no column of its own.
        lines += [f"  {key:<{11 if key == 'Q̂' else 10}} {text}" for key, text in rows.items() if text]
    return "\n".join(lines)
