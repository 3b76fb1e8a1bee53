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
from scg.estimators.baselines import Baseline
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
    carries: list[list[Expr]] = field(default_factory=list)  # each as [variable, init, update]
    token_carries: dict[BlackBoxState, list[Expr]] = field(default_factory=dict)
    # For `stop_gradient`: each carry's twin in which the parameters are constants, and the results that await a check.
    twin_carries: dict[Expr, list[Expr]] = field(default_factory=dict)
    stopped: list[tuple[Expr, Site]] = field(default_factory=list)
    loop: Expr = field(init=False)  # once the body is traced


Scope = tuple[Frame, ...]  # loops, outermost first


def stack_steps(e: Expr, scope: Scope) -> Expr:
    """Return the values of e at all steps of these loops, on leading axes. They are zero after `until`."""
    for frame in reversed(scope):
        e = stack(frame.loop, e if frame.active is None else where(frame.active, e, False))
    return e


def at_steps(stacked: Expr, scope: Scope) -> Expr:
    """Undo `stack_steps`: within the loops, return the entry for the current steps."""
    for frame in scope:
        stacked = AT_STEP.make(stacked, Loop.of(frame.loop).step)
    return stacked


@dataclass(eq=False)
class Node:
    """A named expression, with the loops that it was declared in. This class itself is a deterministic node."""

    kind: ClassVar[str] = "deterministic"
    name: str
    expr: Expr
    scope: Scope
    site: Site = field(default_factory=caller, kw_only=True)

    def __str__(self) -> str:
        return f"{self.kind} node {self.name!r}"


class Cost(Node):
    """A node whose sum is part of the objective."""

    kind = "cost"


@dataclass(eq=False)
class Input(Node):
    """A value that each call supplies, with its default and the set that it must lie in."""

    kind = "input"
    value: np.ndarray
    constraint: Constraint = field(default_factory=Constraint)
    labels: Labels = field(default_factory=dict, kw_only=True)  # of the default value

    def __str__(self) -> str:
        return f"{self.kind} {self.name!r}"


class Param(Input):
    """An input that the objective can be differentiated in: a member of Θ."""

    kind = "param"


@dataclass(eq=False)
class Stochastic(Node):
    """A draw from a distribution. Its estimator is None if the compiler is to choose."""

    kind = "stochastic"
    distribution: Distribution
    log_prob: Expr
    log_density: Expr  # the same without the test for the support, which the node's own draw passes
    requirements: Sequence[Requirement]
    key: Expr  # of its noise
    estimator: Estimator | None
    baseline: Baseline
    is_image: bool = False  # whether the compiler has made `expr` a shifted and scaled draw of the distribution

    @property
    def is_left_to_compiler(self) -> bool:
        """Whether it names neither an estimator nor a baseline."""
        return self.estimator is None and self.baseline.is_default

    @cached_property
    def stacked_shape(self) -> Shape:
        """The shape of its log-probability at all steps of its loops."""
        return (*(frame.loop.attr.length for frame in self.scope), *self.log_prob.shape)

    @property
    def stacked_ndim(self) -> int:
        return len(self.stacked_shape)

    @cached_property
    def axes(self) -> dict[int, int]:
        """The size of each stacked axis that has several elements."""
        return {a: size for a, size in enumerate(self.stacked_shape) if size != 1}


class Declarations(Context):
    """The mutable record of a graph while the user declares it. It is also the context of the graph's expressions."""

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
        """Record a node, and return its expression."""
        limits.check(
            len(self.nodes) + 1, limits.NAMED_NODES, f"With the {node}, the graph has {{}} named nodes", FEWER_NODES
        )
        self.nodes[node.name] = node
        return node.expr

    def check_visible(self, e: Expr, what: str) -> None:
        """Refuse an expression of another graph, or from the body of a loop that has ended."""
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
        """Return the first named node that the user built from e, in words."""
        source, seen = e.source, set()

        def inputs(x: Expr) -> Sequence[Expr]:
            return () if x in seen else x.args

        for node in self.nodes.values():
            roots = [node.expr]
            if isinstance(node, Stochastic):
                roots += [node.log_prob, *(r.value for r in node.requirements)]
                roots += [] if node.baseline.expr is None else [node.baseline.expr]
            seen.update(topological_order(roots, inputs))
            if source in seen:
                return str(node)
        return UNNAMED
