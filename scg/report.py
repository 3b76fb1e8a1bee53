"""The text of `print(surrogate)`."""

import itertools
from collections.abc import Iterable

from scg.baselines import Learned, MovingAverage
from scg.compiler import Compiler
from scg.declarations import Node, Stochastic
from scg.ir.expr import CONSTANT, Expr, value_of
from scg.passes.loss import Score, resolve_baseline

_MOST_NAMES = 12  # in one list or formula


def _listed(items: Iterable[str], separator: str = ", ") -> str:
    shown = list(itertools.islice(items, _MOST_NAMES + 1))
    return separator.join(shown if len(shown) <= _MOST_NAMES else [*shown[:-1], "…"])


def _names(nodes: Iterable[Node], separator: str = ", ") -> str:
    return _listed((node.name for node in nodes), separator)


def _given(e: Expr) -> str:
    return f"{value_of(e).item():g}" if e.op is CONSTANT and e.size == 1 else e.op.label(e)


def _baseline(node: Stochastic, samples: int) -> str:
    baseline = resolve_baseline(node, samples)
    if isinstance(baseline, MovingAverage):
        return f"moving average, decay {baseline.decay:g}"
    if isinstance(baseline, Learned):
        return f"learned, scale {baseline.scale:g}"
    if isinstance(baseline, Expr):
        return f"given: {_given(baseline)}"
    return "none" if baseline is None else "leave-one-out"


def _axes(score: Score) -> str:
    """For each axis, the widest relation that any cost term has with it."""
    node, regions = score.node, score.reach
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


def report(compiler: Compiler) -> str:
    structure, choices, costs = compiler.structure, compiler.smoothness.choices, set(compiler.costs)
    scores = {s.node: s for s in compiler.loss.scores if s.node.log_density in compiler.loss.varying}

    def term(node: Stochastic) -> str:
        deps, weight = _names(structure.deps.of(node)), f"Q̂[{node.name}]"
        weight = weight if node.baseline is None else f"({weight} − b[{node.name}])"
        return f"log p({node.name}{' | ' + deps if deps else ''})·{weight}"

    formula = [_listed(map(term, scores), " + "), _names(compiler.costs, " + ")]
    lines = [f"L = {' + '.join(filter(None, formula)) or 0}"]
    lines.append(f"samples: {compiler.samples}; gradient in: {_names(compiler.wrt) or 'nothing'}")
    if refusal := compiler.smoothness.refusal(compiler.wrt):
        lines.append(f"refused: {refusal}")
    for node in structure.stochastic:
        reached = _names((cost for cost in structure.downstream.of(node) if cost in costs), " + ")
        rows = {
            "DEPS": _names(structure.deps.of(node)) or "none",
            "Q̂": reached or "0",
            "estimator": "{} ({})".format(*choices[node]),
            "baseline": _baseline(node, compiler.samples) if node in scores else "not needed",
        }
        if node in scores:
            rows["credit"] = _axes(scores[node])
            if scores[node].own_weight is not None:
                rows["dropped"] = "the zero-mean score of its own log_prob in the costs"
        shape = list(node.expr.shape) or ""
        lines += ["", f"{node.name} ~ {type(node.distribution).__name__}{shape}"]
        # The hat takes no column of its own.
        lines += [f"  {key:<{11 if key == 'Q̂' else 10}} {text}" for key, text in rows.items() if text]
    return "\n".join(lines)
