"""What the user has declared: named nodes, and the loops that they sit in."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from scg import limits
from scg._utils.labels import ConstantLabels, Labels
from scg.distributions.base import Distribution, Requirement
from scg.distributions.constraints import Constraint
from scg.errors import GraphError, Site, caller
from scg.estimators import Estimator
from scg.estimators.baselines import Learned
from scg.ir.expr import UNNAMED, Context, Expr, Shape, topological_order
from scg.ir.ops.elementwise import where
from scg.ir.ops.host import BlackBoxState
from scg.ir.ops.loops import AT_STEP, Loop, LoopId, stack
from scg.ir.ops.noise import call_key

FEWER_NODES = "Use arrays or `g.scan` in place of a Python loop."


@dataclass(eq=False)
class Frame:
    """The top level of a graph, or the body of one of its loops."""

    key: Expr  # of the noise, different at each step
    loop_id: LoopId | None = None
    active: Expr | None = None  # false once `until` holds
    tokens: dict[BlackBoxState, Expr] = field(default_factory=dict)  # of the latest black box with each state
    triples: list[list[Expr]] = field(default_factory=list)  # the carries: variable, init, update
    token_carries: dict[BlackBoxState, list[Expr]] = field(default_factory=dict)
    # For `stop_gradient`: each carry's twin with the parameters held, and the results that await a check.
    held_carries: dict[Expr, list[Expr]] = field(default_factory=dict)
    stopped: list[tuple[Expr, Site]] = field(default_factory=list)
    loop: Expr = field(init=False)  # once the body is traced


Scope = tuple[Frame, ...]  # loops, outermost first


def stack_steps(e: Expr, scope: Scope) -> Expr:
    """The values of e at all steps, on leading axes; zero at steps after `until`."""
    for frame in reversed(scope):
        e = stack(frame.loop, e if frame.active is None else where(frame.active, e, False))
    return e


def at_steps(stacked: Expr, scope: Scope) -> Expr:
    """The reverse of `stack_steps`: within the loops, the entry for the current steps."""
    for frame in scope:
        stacked = AT_STEP.make(stacked, Loop.of(frame.loop).step)
    return stacked


@dataclass(eq=False)
class Node:
    kind: ClassVar[str] = "deterministic"
    name: str
    expr: Expr
    scope: Scope
    site: Site = field(default_factory=caller, init=False)

    def __str__(self) -> str:
        return f"{self.kind} node {self.name!r}"


class Cost(Node):
    kind = "cost"


@dataclass(eq=False)
class Input(Node):
    kind = "input"
    value: np.ndarray
    labels: Labels = field(default_factory=dict, kw_only=True)  # of the default value

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}"


@dataclass(eq=False)
class Param(Input):
    kind = "param"
    constraint: Constraint


@dataclass(eq=False)
class Stochastic(Node):
    kind = "stochastic"
    distribution: Distribution
    log_prob: Expr
    log_density: Expr  # the same without the test for the support, which the node's own draw passes
    requirements: Sequence[Requirement]
    key: Expr  # of its noise
    estimator: Estimator | None
    baseline: Any

    @cached_property
    def stacked_shape(self) -> Shape:
        """That of its log-probability at all steps of its loops."""
        return (*(frame.loop.attr.length for frame in self.scope), *self.log_prob.shape)

    @property
    def stacked_ndim(self) -> int:
        return len(self.stacked_shape)

    @cached_property
    def axes(self) -> dict[int, int]:
        """The size of each stacked axis that has several elements."""
        return {a: size for a, size in enumerate(self.stacked_shape) if size != 1}

    @property
    def given_baseline(self) -> Expr | None:
        """The user's own expression in the baseline, if there is one."""
        given = self.baseline.expr if isinstance(self.baseline, Learned) else self.baseline
        return given if isinstance(given, Expr) else None


class Declarations(Context):
    def __init__(self, dtype: np.dtype) -> None:
        super().__init__(dtype)
        self.nodes: dict[str, Node] = {}
        self.frames = [Frame(call_key(self))]  # the top level, then the loops being traced
        self.scopes: dict[LoopId, Scope] = {}  # of each finished loop
        self.states: dict[Any, BlackBoxState] = {}  # by factory
        self.black_boxes = 0
        self.constant_labels = ConstantLabels()

    @property
    def scope(self) -> Scope:
        return tuple(self.frames[1:])

    def add(self, node: Node) -> Expr:
        limits.check(
            len(self.nodes) + 1, limits.NAMED_NODES, f"With the {node}, the graph has {{}} named nodes", FEWER_NODES
        )
        self.nodes[node.name] = node
        return node.expr

    def check_visible(self, e: Expr, what: str) -> None:
        if isinstance(e.context, Declarations) and e.context is not self:
            raise GraphError(f"{what} uses a node of another graph. Declare that node again in this one.")
        limits.check(e.size, limits.ELEMENTS, f"{what} has {{}} elements")
        if not e.loops <= {frame.loop_id for frame in self.frames}:
            raise GraphError(
                f"{what} uses a node from inside a loop that has ended. Return it from the step, as part of "
                "the carry or of `y`."
            )

    def is_discrete(self, e: Expr) -> bool:
        node = self.nodes.get(e.attr)
        return isinstance(node, Stochastic) and node.distribution.discrete and getattr(node.estimator, "hard", True)

    def describe(self, e: Expr) -> str:
        """The first named node that the user built from e."""
        source, seen = e.source, set()

        def inputs(x: Expr) -> Sequence[Expr]:
            return () if x in seen else x.args

        for node in self.nodes.values():
            roots = [node.expr]
            if isinstance(node, Stochastic):
                roots += [node.log_prob, *(r.value for r in node.requirements)]
                roots += [] if node.given_baseline is None else [node.given_baseline]
            seen.update(topological_order(roots, inputs))
            if source in seen:
                return str(node)
        return UNNAMED
