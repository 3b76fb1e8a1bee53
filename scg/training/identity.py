"""Defines when two runs are the same, so that one may resume the other."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from scg.compiler.request import Request
from scg.graph.declarations import Node, Param, Stochastic
from scg.ir.expr import CONSTANT, FLOAT32, Expr, topological_order, value_of
from scg.ir.ops.loops import LoopId
from scg.pickling import source_digest
from scg.training.optimizers import Optimizer


def identity(request: Request, optimizer: Optimizer, data: dict[str, str]) -> dict[str, Any]:
    """Return a run's identity, in values that JSON can hold. `data` has the hash of each array of its data set.

    Later releases compare with it, so the form of `nodes` and `run` is part of the checkpoint format.
    """
    nodes = request.graph.nodes.values()
    run = {
        "optimiser": type(optimizer).__name__,
        "`wrt`": sorted(param.name for param in request.wrt),
        "`costs`": sorted(cost.name for cost in request.costs),
        "`data`": data,
    }
    summaries = {node.name: _summary(node) for node in nodes if node.kind != "deterministic"}
    return {"nodes": summaries, "run": run, "source": source_digest(), "formulas": _formulas(request)}


def difference(saved: Mapping[str, Any], own: Mapping[str, Any]) -> str | None:
    """Return the first difference between two identities, as the end of a sentence, or None if they match."""
    for name in {**saved["nodes"], **own["nodes"]}:
        there, here = (x["nodes"].get(name, "absent") for x in (saved, own))
        if there != here:
            return f"is of another graph: {name!r} is {there} there, but {here} here"
    if saved["source"] == own["source"]:  # another release may write the same graph in other operations
        for name, formula in own["formulas"].items():
            if saved["formulas"][name] != formula:
                return f"is of another graph: {name!r} has another formula, or other constants"
    for what, here in own["run"].items():
        if saved["run"][what] != here:
            return f"is of another run: its {what} is {saved['run'][what] or 'none'}, but here {here or 'none'}"
    return None


def _summary(node: Node) -> str:
    """Describe a node's kind, shape and type, in words that stay the same between releases."""
    details = [f"shape {list(node.expr.shape)}", *(f"{frame.loop.attr.length} steps" for frame in node.scope)]
    if isinstance(node, Param):
        details += [node.value.dtype.name, node.constraint.name]
    elif isinstance(node, Stochastic):
        details.append(type(node.distribution).__name__)
    return f"{node.kind} ({', '.join(details)})"


def _formulas(request: Request) -> dict[str, str]:
    """Return a hash of how each draw and cost is computed. Default values have no part in it."""
    digests: dict[Expr, str] = {}
    graph = request.graph
    roots = {node.name: graph.stacked[node] for node in graph.nodes.values() if node.kind in ("stochastic", "cost")}
    for e in topological_order(list(roots.values())):
        text = repr((e.op.name, e.shape, e.dtype.name, _plain(e.attr), [digests[arg] for arg in e.args]))
        digests[e] = hashlib.sha256(text.encode() + _numbers(e)).hexdigest()[:16]
    return {name: digests[e] for name, e in roots.items()}


def _numbers(e: Expr) -> bytes:
    """Return a constant's bytes, rounded to float32 as another machine may compute its last bits differently."""
    with np.errstate(all="ignore"):
        return value_of(e).astype(FLOAT32 if e.is_float else e.dtype).tobytes() if e.op is CONSTANT else b""


def _plain(attr: Any) -> Any:
    """Return an operation's attribute with None in place of any object whose text differs between processes."""
    if isinstance(attr, tuple):
        return [_plain(x) for x in attr]
    return attr.length if isinstance(attr, LoopId) else attr if isinstance(attr, str | int | float | range) else None
