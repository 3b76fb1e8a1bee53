"""What the compiler hands to an estimator or a baseline: one stochastic node, and the costs that follow it."""

from collections.abc import Callable
from typing import Any, Protocol

from scg.ir.expr import Array, Expr


class Memory(Protocol):
    """A vector that an estimator keeps between calls. It starts as zeros, and a checkpoint keeps it."""

    value: Expr  # before this call, so that it is independent of this call's samples

    def observe(self, x: Array) -> None:
        """Move the vector towards the mean of x over the samples. Call it once. Only finite entries count."""


class SampleSite(Protocol):
    """One stochastic node, as `Estimator.loss` and `Baseline.value` see it.

    Its arrays are of two kinds. The draw, its distribution and fresh noise belong to one step of the node's loops.
    Costs cover all steps, on leading axes. Outside loops the two kinds are the same. Within them, combine costs with
    costs, and join the two kinds with `term` or `stacked`.
    """

    distribution: Any
    value: Expr  # the draw
    log_prob: Expr  # of each element of the draw

    # --- at one step

    def uniform(self) -> Expr:
        """Return fresh noise on (0, 1), shaped like the draw."""

    def normal(self) -> Expr:
        """Return fresh standard normal noise, shaped like the draw."""

    def moves(self, argument: Array) -> bool:
        """Whether any gradient is wanted through an argument of the distribution."""

    def at_fixed_draws(self, x: Array) -> Array:
        """Return x with no derivative through any draw, or through a carry or a loop's result that holds one."""

    # --- at all steps

    @property
    def cost(self) -> Expr:
        """Q̂ of each element: the sum of the costs that it can influence."""

    @property
    def advantage(self) -> Expr:
        """Q̂ less the node's baseline, and less what else the compiler finds to be independent of each element."""

    @property
    def score(self) -> Expr:
        """Zero, with the derivative of `at_fixed_draws(log_prob)`. It is for control variates.

        Its mean is zero unless the support moves. It is not the whole score after a random carry.
        """

    @property
    def log_prob_weight(self) -> Expr | None:
        """The coefficient of each element's own log-probability in the costs, as in an ELBO. None if there is none."""

    @property
    def active(self) -> Expr:
        """1 at the steps that a sample takes, and 0 after `until` has stopped it. It broadcasts against `cost`."""

    def stacked(self, x: Array) -> Expr:
        """Return the values at all steps of an array that broadcasts against one step's `log_prob`."""

    def centred(self, cost: Expr, refine: Callable[[Expr], Expr] | None = None) -> Expr:
        """Return a cost less the node's baseline. Call it once, and only for a weight whose derivative has mean 0.

        `refine` makes the result from that difference. A critic is then trained towards itself plus the result.
        """

    def less_mean(self, x: Expr) -> Expr:
        """Return a cost-shaped control less its mean in other samples or calls, unless the node has no baseline."""

    def discounted(self, discount: float) -> Expr:
        """Return Q̂, with each cost shrunk by the discount for each step of the innermost loop since the draw."""

    def later(self, x: Expr, decay: float) -> Expr:
        """Return x[t + 1] + decay · x[t + 2] + …, for a cost-shaped x, over the steps that the innermost loop takes."""

    def change(self, point: Array, jointly: bool = False, importance: Array = None) -> Expr:
        """Return, for each element, how Q̂ would change if that element alone took its value from `point`.

        All other noise stays the same (common random numbers). With `jointly`, all elements of a step move at once.
        That takes one evaluation, or one for each step of a loop in which they influence later steps. A point with an
        extra leading axis is several, and the result has that axis too.

        With `importance`, a long loop takes linear time, and the result is an unbiased estimate from a few coupled
        alternatives. It is roughly the size of the weight that each point's change will get, at one step. It affects
        only the variance, and 1 will do.
        """

    def relaxed(self, point: Expr) -> tuple[Array, Array]:
        """Return Q̂ with all elements at a point between their outcomes, and its derivative in each element.

        Both cover only the cost terms that are continuous in the node.
        """

    def control(self, output: Expr, source: Expr, point: Expr) -> tuple[Expr, Expr]:
        """Return what `relaxed` does, for an `output` of one step in place of the costs, where `source` is the point.

        An output that is not continuous in its source is refused.
        """

    def check_work(self, points: int) -> None:
        """Refuse more points than `change` would take, before any of them is built."""

    # --- terms of L

    def term(self, weight: Array, cost: Array, factor: Array = None) -> Expr:
        """Return Σ weight · factor · cost over the elements and steps. Only the weight is differentiated.

        The weight and the factor belong to one step, and the cost covers all steps.
        """

    def expectation(self, probabilities: Expr, changes: Expr) -> Expr:
        """Return `term` for outcomes on a leading axis, some of which may be impossible and so cost anything."""

    # --- other samples, earlier calls and training

    @property
    def can_leave_one_out(self) -> bool:
        """Whether a call has the independent samples that `leave_one_out_mean` needs."""

    def leave_one_out_mean(self, x: Expr) -> Expr:
        """Return the mean of a cost-shaped array over the other samples of the tile that took each step."""

    def running_mean(self, x: Expr, decay: float) -> Expr:
        """Return the mean of a cost-shaped array over earlier calls, or 0 before any.

        Each call's weight shrinks by `decay` with each later call. A checkpoint keeps this state.
        """

    def memory(self, size: int, decay: float) -> Memory:
        """Return a new vector. A call with no seed makes it decay · itself + (1 − decay) · what it has observed."""

    def train(self, error: Expr) -> None:
        """Add an auxiliary objective: the sum of a cost-shaped array over the steps taken.

        Its gradient goes to the parameters that no cost or distribution uses, such as a critic's.
        """
