"""What each call must find true of its samples, as expressions that run beside the costs."""

import functools
import operator
from collections.abc import Collection, Container, Iterator, Mapping, Sequence

import numpy as np

from scg.graph.declarations import Input, Param, Scope, Stochastic, stack_steps
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import BOOL, INT, Array, Expr, constant
from scg.ir.interval import POSITIVE, REAL, Interval
from scg.ir.ops.elementwise import cast, where
from scg.ir.ops.loops import TOTAL
from scg.ir.ops.markers import NEVER, STOCHASTIC, VALID_INDEX, VIOLATION

_ASSUMPTION = (
    "The gradient divides by something that is shown to keep its sign only while this input keeps the sign of its "
    "default. So the value"
)
_NEAR_ONE = Interval.closed(0.9999, 1.0001)


def _constraints(node: Input) -> Iterator[tuple[Array, Interval, str]]:
    """Yield (value, domain, description) for what the constraint of an input or a parameter requires.

    A parameter need only lie in its range, so that a finite difference may move one element of it.
    """
    e, constraint = node.expr, node.constraint
    if constraint.interval is not REAL:
        yield e, constraint.interval, "By its constraint, the value"
    if constraint.name == "simplex" and not isinstance(node, Param):
        yield e.sum(-1), _NEAR_ONE, "By its constraint, the sum along the last axis"
    if constraint.name == "cholesky" and not isinstance(node, Param):
        yield np.linalg.diagonal(e), POSITIVE, "By its constraint, the diagonal"
        yield np.triu(e, 1), Interval.closed(0.0, 0.0), "By its constraint, a value above the diagonal"


def _violation(value: Expr, domain: Interval, what: str, scope: Scope, culprit: Expr) -> Expr:
    """Return where the value is outside the domain, at a step that counts."""
    failed = ~domain.contains(value)
    for frame in scope:
        failed = failed if frame.active is None else failed & frame.active
    return VIOLATION.make(failed, value, attr=(domain, what, id(culprit)))


def _is_certain(index: Expr, valid: Interval, graph: FrozenGraph, given: Collection[Expr]) -> bool:
    """Return whether ranges prove an index valid. They know nothing of given values, or of the NaN in a cast."""
    if given or not graph.ranges[index].within(valid):
        return False
    parts = graph.flow.upstream([index], lambda e, i: e.op is not STOCHASTIC and e.dtype != BOOL)
    return all(e.op is STOCHASTIC or not e.is_float for e in parts)


def takes_steps(scope: Scope, least: Array) -> Expr:
    """Return whether any run of the innermost loop takes at least so many steps. It needs no stack."""
    *outer, frame = scope
    flag = TOTAL.make(frame.loop, cast(frame.active, INT)) >= least
    for frame in reversed(outer):
        flag = TOTAL.make(frame.loop, cast(flag if frame.active is None else flag & frame.active, INT)) > 0
    return flag


class Checks:
    """The requirements on all that some roots need: arguments' domains, constraints, indices and loops' room.

    Attributes:
        broken_assumptions: For each input whose sign a proof has `assumed`, whether it has another. Only a derivative
            needs these.
    """

    def __init__(
        self,
        graph: FrozenGraph,
        roots: Sequence[Expr],
        given: Collection[Expr] = (),
        assumed: Mapping[Expr, Interval] | None = None,
    ) -> None:
        self.needed = graph.flow.upstream([*roots, *graph.tokens], lambda e, i: e not in given)
        baselines = [node.baseline.expr for node in graph.stochastic if node.expr in self.needed]
        checked = self.needed | graph.flow.upstream(
            (b for b in baselines if b is not None), lambda e, i: e not in given
        )
        self.culprits: dict[int, Expr] = {}
        self._tokens = graph.tokens
        self._requirers: dict[Expr, list[Expr]] = {}  # for each flag, what has that requirement
        self.indices: list[Expr] = []  # NaN where an index is out of range, else zero
        nodes = {node.expr: node for node in graph.nodes.values() if node.expr not in given}
        flags: dict[tuple[Expr, Interval, Scope], Expr] = {}
        for e in graph.flow.order:
            node = nodes.get(e) if e in checked else None
            scope = node.scope if node else ()
            wanted: list[tuple[Expr, Interval, str]] = []
            if isinstance(node, Stochastic):
                wanted += node.requirements
            elif isinstance(node, Input):
                wanted += _constraints(node)
            elif e.op is VALID_INDEX and e in checked:
                valid, scope = e.attr
                wanted += [] if _is_certain(e.args[0], valid, graph, given) else [(e.args[0], valid, "An index")]
            for value, domain, what in wanted:
                if (value, domain, scope) not in flags:
                    self.culprits[id(e)] = e
                    failed = _violation(value, domain, what, scope, e)
                    flags[value, domain, scope] = (
                        stack_steps(failed.sum(), scope).sum() > 0
                    )  # a count, which shards can sum
                    self.indices += [stack_steps(where(failed, np.nan, 0.0), scope)] if e.op is VALID_INDEX else []
                self._requirers.setdefault(flags[value, domain, scope], []).append(e)
        self.broken_assumptions: list[Expr] = []
        for e, sign in (assumed or {}).items():
            self.culprits[id(e)] = e
            self.broken_assumptions.append(_violation(e, sign, _ASSUMPTION, (), e).sum() > 0)
        # For each loop with `until`, whether it takes all its steps. With no length, it has then run out of room.
        self.cut_short: list[Expr] = []
        self.overruns: set[Expr] = set()
        for scope in graph.stopping_scopes:
            loop, loop_id = scope[-1].loop, scope[-1].loop.attr
            flag = takes_steps(scope, loop_id.length) if scope[-1].active in checked else constant(False, BOOL)
            if loop_id.horizon and scope[-1].active in checked:
                self.culprits[id(loop)] = loop
                flag = VIOLATION.make(flag, flag, attr=(NEVER, "A loop with no length ran out of room", id(loop)))
                self._requirers[flag] = [loop]
                self.overruns.add(flag)
            self.cut_short.append(flag)

    @property
    def violations(self) -> list[Expr]:
        """For each requirement, whether it fails."""
        return list(self._requirers)

    def failed(self, apart_from: Container[Expr] = ()) -> Expr:
        """Return whether any requirement fails, apart from those that only these draws have."""
        flags = [flag for flag, requirers in self._requirers.items() if any(e not in apart_from for e in requirers)]
        # A token is zero. Needing it makes each black box with state run, even one whose result is unused.
        flags += [token != 0 for token in self._tokens]
        return functools.reduce(operator.or_, flags) if flags else constant(False, BOOL)
