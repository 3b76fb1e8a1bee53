"""Baselines: what an estimator subtracts from Q̂, to lower its variance and leave its mean."""

import copy
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np

from scg.errors import GraphError
from scg.estimators.site import SampleSite
from scg.ir.expr import CONSTANT, Array, Expr, value_of
from scg.ir.ops.markers import detach


class Baseline:
    """What is subtracted from a node's Q̂. A subclass defines `value`, and `__str__` for `print(s)`.

    That the value does not depend on an element's own draw is the subclass's promise.

    Attributes:
        expr: The node that it reads, if any. The graph fits its shape to the draw's, checks it and draws it.
        is_trained: Whether it calls `node.train`. It then runs even if no gradient is wanted through the draw.
        compares_draws: Whether it may use other draws of the same call. The compiler then keeps some samples
            independent of each other, and gives the draws under a `logsumexp` a baseline each (VIMCO).
    """

    expr: Array = None
    is_trained = False
    is_default = False  # The compiler may then sum the node out, and need no baseline at all.
    subtracts = True
    compares_draws = False
    needs_other_samples = False

    def value(self, node: SampleSite, cost: Expr) -> Expr | None:
        """Return what to subtract from `cost`, or None for nothing."""
        raise NotImplementedError(f"{type(self).__name__} must define `value(node, cost)`.")

    def fit(self, node: SampleSite, target: Expr) -> None:
        """Train what `value` is made from. The target is the cost, unless the estimator has a better one."""

    def resolved(self, node: SampleSite, is_needed: bool) -> "Baseline":
        """Return the baseline to use. None `is_needed` if each term of the cost has a baseline of its own already."""
        return self

    def with_expr(self, expr: Expr) -> "Baseline":
        """Return a copy that reads another node."""
        changed = copy.copy(self)
        vars(changed)["expr"] = expr
        return changed

    @property
    def keyword(self) -> Any:
        """What a user passes as `baseline=` to get it."""
        return self

    def __str__(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class NoBaseline(Baseline):
    """`baseline=None`."""

    subtracts, keyword = False, None

    def value(self, node: SampleSite, cost: Expr) -> None:
        return None

    def __str__(self) -> str:
        return ""


class LeaveOneOut(Baseline):
    """The mean Q̂ of the other samples (RLOO)."""

    compares_draws, needs_other_samples, keyword = True, True, "leave_one_out"

    def value(self, node: SampleSite, cost: Expr) -> Expr:
        return node.leave_one_out_mean(cost)

    def __str__(self) -> str:
        return "leave-one-out"


class Automatic(Baseline):
    """The default: leave-one-out, or a moving average if there are too few samples for that."""

    is_default, compares_draws, keyword = True, True, "auto"

    def resolved(self, node: SampleSite, is_needed: bool) -> Baseline:
        return NoBaseline() if not is_needed else LeaveOneOut() if node.can_leave_one_out else MovingAverage()


@dataclass(frozen=True)
class MovingAverage(Baseline):
    """A baseline that is the average Q̂ of earlier calls. It works with one sample.

    Args:
        decay: The factor, in [0, 1), by which each call's weight shrinks with each later call.
    """

    decay: float = 0.9

    def __post_init__(self) -> None:
        if not 0 <= self.decay < 1:
            raise GraphError(f"The decay of a moving average must be in [0, 1), but is {self.decay}.")

    def value(self, node: SampleSite, cost: Expr) -> Expr:
        return node.running_mean(cost, self.decay)

    def __str__(self) -> str:
        return f"moving average, decay {self.decay:g}"

    def __repr__(self) -> str:
        return f"MovingAverage({self.decay:g})"


@dataclass(frozen=True, eq=False)
class Given(Baseline):
    """A number or a node that the user passed as `baseline=`."""

    expr: Array = field()

    def value(self, node: SampleSite, cost: Expr) -> Expr:
        return node.stacked(self.expr)

    def __str__(self) -> str:
        is_number = self.expr.op is CONSTANT and self.expr.size == 1
        return f"given: {value_of(self.expr).item():g}" if is_number else f"given: {self.expr.op.label(self.expr)}"


@dataclass(frozen=True, eq=False)
class Learned(Baseline):
    """A critic: `scale * expr` is subtracted, and the same gradient trains `expr` towards Q̂ / scale by least squares.

    Args:
        expr: The critic's output, a node. Those of its parameters that no cost or distribution uses are trained.
        scale: The size of Q̂, so that the critic's output can stay near 1.
    """

    expr: Array = field()
    scale: float = 1.0
    is_trained = True

    def __post_init__(self) -> None:
        if self.expr is None:
            raise GraphError("A learned baseline needs the critic's output, as a node: got None.")
        if not (isinstance(self.scale, Real) and 0 < abs(float(self.scale)) < float("inf")):
            raise GraphError(f"The scale of a learned baseline must be a finite number, not zero: got {self.scale}.")

    def value(self, node: SampleSite, cost: Expr) -> Expr:
        return self.scale * node.stacked(self.expr)

    def fit(self, node: SampleSite, target: Expr) -> None:
        node.train(np.square(node.stacked(self.expr) - detach(target) / self.scale))

    def __str__(self) -> str:
        return f"learned, scale {self.scale:g}"


def as_baseline(keyword: Any, what: str = "A baseline") -> Baseline:
    """Parse what a user passed as `baseline=`."""
    if isinstance(keyword, str):
        named = {cls.keyword: cls for cls in (Automatic, LeaveOneOut)}
        if keyword not in named:
            raise GraphError(f'{what} is {keyword!r}, but the named ones are "auto" and "leave_one_out".')
        return named[keyword]()
    return keyword if isinstance(keyword, Baseline) else NoBaseline() if keyword is None else Given(keyword)
