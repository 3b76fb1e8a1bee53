"""What each call must find true of its samples, as expressions that run beside the costs."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from scg.analysis.structure import Structure
from scg.declarations import Param, Scope, Stochastic, lift
from scg.ir.elementwise import exp, expect, sigmoid, where
from scg.ir.expr import BOOL, CONSTANT, Array, Expr, constant
from scg.ir.interval import REAL, Interval
from scg.ir.markers import VALID_INDEX, VIOLATION


def _violation(value: Expr, domain: Interval, what: str, scope: Scope, culprit: Expr) -> Expr:
    """Whether any element is outside the domain, at any step that counts."""
    failed = ~domain.contains(value)
    for frame in scope:
        failed = failed if frame.active is None else failed & frame.active
    message = f"{what} must be in {domain}"
    return lift(VIOLATION.make(failed, value, attr=(message, id(culprit))).any(), scope).any()


class Checks:
    """The requirements on all that some roots need."""

    def __init__(self, structure: Structure, roots: Sequence[Expr], given: Collection[Expr] = ()) -> None:
        self.needed = structure.flow.upstream([*roots, *structure.tokens], lambda e, i: e not in given)
        baselines = [node.given_baseline for node in structure.stochastic if node.expr in self.needed]
        checked = self.needed | structure.flow.upstream(
            (b for b in baselines if b is not None), lambda e, i: e not in given
        )
        self.culprits: dict[int, Expr] = {}
        self.violations: list[Expr] = []
        nodes = {node.expr: node for node in structure.nodes.values() if node.expr not in given}
        seen = set()
        for e in structure.flow.order:
            node = nodes.get(e) if e in checked else None
            wanted: list[tuple[Expr, Interval, str]] = []
            if isinstance(node, Stochastic):
                wanted += node.distribution.requirements
            elif isinstance(node, Param) and node.constraint.interval is not REAL:
                wanted.append((e, node.constraint.interval, "By its constraint, the value"))
            elif e.op is VALID_INDEX and e in checked:
                wanted.append((e.args[0], Interval.closed(-e.attr, e.attr - 1), "An index"))
            scope = node.scope if node else structure.scope_of(e)
            for value, domain, what in wanted:
                if (value, domain, scope) not in seen:
                    seen.add((value, domain, scope))
                    self.culprits[id(e)] = e
                    self.violations.append(_violation(value, domain, what, scope, e))
        # A token is zero. Needing it makes each black box with state run, even one whose result is unused.
        self.failed = constant(False, BOOL)
        for flag in (*self.violations, *(token != 0 for token in structure.tokens)):
            self.failed = flag if self.failed.op is CONSTANT else self.failed | flag


class Edge(NamedTuple):
    """A probability that moves with Θ. Where it is exactly 0, its slope would be missed."""

    hits: Expr  # where it is 0, stacked over the steps
    mass: Expr  # the probability itself at those places, and a constant 0 elsewhere
    culprit: Expr


def find_edges(structure: Structure, scored: Sequence[Stochastic], needed: set[Expr], varying: set[Expr]) -> list[Edge]:
    found: list[tuple[Array, Array, Scope, Expr]] = [
        (node.distribution.edge(), True, node.scope, node.expr) for node in scored if node.log_density in varying
    ]
    for e in structure.flow.order:  # entropies and divergences
        if e.op is expect and e in needed and e.args[0] in varying:
            found.append((e.args[0], ~np.isfinite(e.args[1]), structure.scope_of(e), e))
    edges: dict[Expr, Edge] = {}
    for p, matters, scope, culprit in found:
        if isinstance(p, Expr) and p.op not in (exp, sigmoid):  # which are 0 only where their slope is
            hits = (p == 0) & matters
            edges.setdefault(hits, Edge(lift(hits, scope), lift(where(hits, p, 0.0), scope), culprit))
    return list(edges.values())
