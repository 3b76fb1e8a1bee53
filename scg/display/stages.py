"""The text of each stage of the compiler, for `Surrogate.stage`."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from scg.backends.base import compiling
from scg.compiler.analysis.facts import Facts
from scg.compiler.estimation.loss import Loss
from scg.compiler.estimation.plan import Plan
from scg.compiler.pipeline import Stages
from scg.compiler.request import Request
from scg.compiler.sample_program import Averages, SampleProgram
from scg.compiler.thresholds.selection import Thresholds
from scg.compiler.transforms.averaging import Batched
from scg.display.text import visible
from scg.errors import GraphError
from scg.graph.declarations import Node
from scg.ir.expr import Expr
from scg.ir.printer import print_program
from scg.runtime.programs import Programs

NATIVE_STAGES = ("simplified", "sharded", "schedule", "llvm")
STAGES = (*Stages._fields, *NATIVE_STAGES)


@compiling()
def stage_text(programs: Programs, name: str) -> str:
    """Return what the stage has found or decided, as comments, and then its program."""
    value = stage_value(programs, name)
    if isinstance(value, str):
        return value
    results = results_of(value)
    return "\n".join([*(f"# {visible(line)}" for line in _comments(value)), *[print_program(results)] * bool(results)])


def stage_value(programs: Programs, name: str) -> Any:
    if not isinstance(name, str) or name not in STAGES:
        raise GraphError(f"There is no stage {name!r}. In order, they are: {', '.join(STAGES)}.")
    if name not in NATIVE_STAGES:
        return getattr(programs.calls.stages, name).value
    from scg.backends.native import lowering_stages  # slow to import

    return lowering_stages(programs.calls.stages.packed.value)[name]()


def results_of(value: Any) -> dict[str, Expr]:
    """Return the expressions that a stage's value stands for, by name."""
    match value:
        case Request(graph=graph):
            return {cost.name: graph.stacked[cost] for cost in value.costs}
        case Plan(is_rewritten=True):
            return _numbered("cost", value.costs)
        case Facts() | Thresholds() | Plan():
            return {}
        case Loss():
            costs = _numbered("cost", value.plan.costs)
            auxiliary = _numbered("auxiliary", (e for x in value.contributions.values() for e in x.auxiliary))
            return costs | _numbered("term", value.terms) | auxiliary
        case SampleProgram():
            parts = {name: objective.parts for name, objective in value.objectives.items() if objective.wrt}
            return dict(value.values) | {k: e for name in parts for k, e in _numbered(name, parts[name]).items()}
        case Batched():
            return {name: value.mean(e) for name, e in results_of(value.program).items()}
        case Averages():
            gradients = ((name, *pair) for name, own in value.gradients.items() for pair in own.items())
            return dict(value.means) | {f"gradient of {name} in {param.attr.name}": g for name, param, g in gradients}
    status, *others = value
    return {"status": status} | _numbered("result", others)


def _numbered(name: str, values: Iterable[Expr]) -> dict[str, Expr]:
    return {f"{name} {k}": e for k, e in enumerate(values)}


def _comments(value: Any) -> Iterator[str]:
    match value:
        case Facts():
            graph, smoothness = value.request.graph, value.smoothness
            for node in graph.stochastic:
                obstacle = smoothness.obstacle(node)
                yield f"{node.name}: " + (f"cannot be pathwise, as {obstacle}" if obstacle else "can be pathwise")
            tainted = [param for param in graph.params if param.expr in smoothness.taints]
            yield f"parameters that reach a jump: {_names(tainted)}"
            yield f"cost terms: {len(value.terms)}; requirements that each call checks: {len(value.checks.violations)}"
        case Thresholds():
            solved = [(x.jump, x.surface, "integrated") for term in value.integrated for x in term.surfaces]
            solved += [(*pair, "coupled") for group in value.coupled for pair in group.surfaces]
            for jump, surface, how in solved:
                count = np.broadcast_to(surface.piece.mask, surface.piece.shape).sum()
                roots = f"roots in {surface.carrier.node.name}: {count * len(surface.roots):,}"
                yield f"`{jump.op.label(jump)}` at line {jump.site.line}: {roots}, {how}"
            for how in ("searched", "split") if value.fallback else ():
                yield from (f"`{e.op.label(e)}` at line {e.site.line}: {how}" for e in getattr(value.fallback, how))
            yield from _comments(value.facts)
        case Plan():
            yield from (f"{node.name}: {x.estimator.name} ({x.reason})" for node, x in value.choices.items())
            if value.closed_forms:
                yield f"integrated out of some terms: {_names(dict.fromkeys(x.node for x in value.closed_forms))}"
            if value.drawn_locally:
                yield f"drawn anew for each row: {_names(value.drawn_locally)}"
            yield "the costs become these:" if value.is_rewritten else "the costs stay as declared"
        case Loss():
            nodes = dict.fromkeys([*value.contributions, *(x.node for x in value.boundaries)])
            yield f"L is the sum of the costs and the terms. Nodes with terms: {_names(nodes)}"
        case Batched(program=SampleProgram(tiling=tiling)):
            in_tiles = f"{tiling.tiles} tiles of {tiling.size}, and " * bool(tiling.tiles)
            yield f"samples: {in_tiles}{tiling.rest} outside any loop"


def _names(nodes: Iterable[Node]) -> str:
    return ", ".join(node.name for node in nodes) or "none"
