"""What one stochastic node adds to the surrogate loss."""

from collections.abc import Sequence
from typing import NamedTuple

from scg.compiler.estimation.downstream import DownstreamCost
from scg.compiler.estimation.running_state import DecayingSum
from scg.estimators.baselines import Baseline
from scg.ir.expr import Expr


class Centring(NamedTuple):
    """The baseline that an estimator has asked for."""

    baseline: Baseline
    subtracted: Expr | None


class Reevaluation(NamedTuple):
    """What follows from evaluating the costs at other values of a node."""

    failures: Sequence[Expr] = ()  # whether a requirement fails there
    overruns: Sequence[tuple[Expr, Expr]] = ()  # a loop's flag in `Checks.overruns`, and the same flag there
    expectations: Sequence[tuple[Expr, Expr]] = ()  # the probabilities and costs of sums over outcomes
    work: int = 0  # the elements that it adds to a sample
    lanes: int = 0  # of coupled alternatives, if those stand in for trying each step's


class Contribution(NamedTuple):
    """All that an estimator and its baseline give for one node."""

    terms: Sequence[Expr]  # of L
    log_weight: Expr | None  # which takes the terms' place for second derivatives
    downstream: DownstreamCost | None  # None for a pathwise node whose estimator reads no cost
    centring: Centring | None
    reevaluation: Reevaluation
    sums: Sequence[DecayingSum]  # its state between calls
    auxiliary: Sequence[Expr]  # objectives that train the parameters which no cost uses
    has_own_noise: bool  # besides the node's draw
    is_masked: bool = False  # whether the elements that a sample discards get no score
