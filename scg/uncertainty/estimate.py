"""Estimates a gradient or a Hessian-vector product with standard errors, from independent replications of a call."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from scg.display.progress import Progress
from scg.display.table import Table, Tabular
from scg.errors import caller
from scg.runtime.replicator import Replicator
from scg.runtime.signature import checked_count, checked_positive
from scg.uncertainty.columns import columns_of
from scg.uncertainty.moments import ENOUGH_EFFECTIVE_SIZE, Moments, tolerance_scales
from scg.uncertainty.rare_events import RareEventMonitor
from scg.uncertainty.saturation import SaturationMonitor

_MOST_WORK, _MOST_REPLICATIONS = 2**33, 10**6  # without `max_repeats`
_MOST_ROWS = 8  # of one parameter, in the table


@dataclass(repr=False, eq=False)
class Estimate(Tabular):
    """The result of `Surrogate.estimate`: means over the repeats and their standard errors, in float64.

    It prints as a table.

    Attributes:
        grad: The mean gradient, by parameter name. With a `vector`, it is the gradient of the slope along that vector:
            the Hessian-vector product.
        stderr: The standard error of each element of `grad`.
        cost: The mean total cost.
        cost_stderr: The standard error of `cost`.
        repeats: How many independent calls were averaged.
        reached: Whether the precision that `rtol` and `atol` ask for was reached. It is None without them.
        doubts: Sentences on why an error bar may be too small, or why the run stopped short.
        reached_length: For each loop with `until` and a length, by its line of source, the fraction of the samples that
            took all its steps.
        order: That of the derivative: 2 with a `vector`, and otherwise 1.
    """

    grad: dict[str, np.ndarray]
    stderr: dict[str, np.ndarray]
    cost: float
    cost_stderr: float
    repeats: int
    reached: bool | None
    doubts: list[str]
    reached_length: dict[str, float]
    order: int = 1

    def parts(self) -> Sequence[str | Table]:
        rows = [("cost", f"{self.cost:.6g}", f"{self.cost_stderr:.2g}")]
        for param, values in self.grad.items():
            errors, name = self.stderr[param], f"∂ {param}" if self.order == 1 else f"(H v) {param}"
            if values.size > _MOST_ROWS:
                label = f"{name}, root mean square of {values.size:,}"
                rows.append((label, f"{_rms(values):.6g}", f"{_rms(errors):.2g}"))
            else:
                rows += [(element(name, k), f"{x:.6g}", f"{errors[k]:.2g}") for k, x in np.ndenumerate(values)]
        outcome = {None: "", True: " The precision was reached.", False: " The precision was not reached."}
        table = Table(("", "estimate", "standard error"), rows, (1, 2))
        cut_short = (
            f"{100 * fraction:.3g}% of the samples reached the length of the loop at {loop}"
            for loop, fraction in self.reached_length.items()
        )
        return [table, f"{self.repeats:,} repeats.{outcome[self.reached]}", *cut_short, *self.doubts]


def element(name: str, index: Sequence[Any]) -> str:
    """Return the label of an array's element, such as "w[1, 2]"."""
    return f"{name}[{', '.join(map(str, index))}]" if index else name


def _rms(x: np.ndarray) -> float:
    return math.sqrt(np.mean(np.square(x)))


def estimate(
    replicator: Replicator, repeats: int, rtol: float | None, atol: float | None, max_repeats: int | None
) -> Estimate:
    """Carry out `Surrogate.estimate`, and issue its diagnostics as one warning at the user's line."""
    repeats = checked_count(repeats, "repeats", 2)
    if max_repeats is not None:
        repeats = min(repeats, checked_count(max_repeats, "max_repeats", 2))
    with Progress(repeats, "repeat") as progress:
        run = Replications(replicator, progress)
        if rtol is None and atol is None:
            run.extend(repeats)
            reached, diagnostics = None, run.diagnostics()
        else:
            rtol, atol = (
                0.0 if x is None else checked_positive(x, n, True) for x, n in ((rtol, "rtol"), (atol, "atol"))
            )
            most = max_repeats or max(min(_MOST_WORK // run.columns.work, _MOST_REPLICATIONS), 10 * repeats)
            reached, diagnostics = _until_precise(run, repeats, most, rtol, atol)
    if diagnostics:
        warnings.warn_explicit(" ".join(diagnostics), UserWarning, *caller())
    mean, stderr, by_name = run.moments.mean, run.stderr, run.columns.by_name
    fractions = {str(site): fraction for site, fraction in replicator.reached_length().items()}
    results = by_name(mean), by_name(stderr), mean.item(0), stderr.item(0)
    return Estimate(*results, run.moments.count, reached, diagnostics, fractions, replicator.programs.request.order)


class Replications:
    """The running moments of a call's replications, and the monitors that judge their error bars."""

    def __init__(self, replicator: Replicator, progress: Progress | None = None) -> None:
        self.replicator, self.arguments, self.progress = replicator, replicator.arguments, progress
        self.columns, self.moments = columns_of(replicator.programs), Moments()

    @property
    def samples(self) -> int:
        return self.moments.count * self.columns.request.samples

    @property
    def stderr(self) -> np.ndarray:
        """The standard errors. Where a method has removed all the noise that the graph has, rounding is left."""
        stderr, rounding = self.moments.stderr, np.finfo(self.columns.request.dtype).eps * np.abs(self.moments.mean)
        if (stderr >= rounding).all():
            return stderr
        is_fixed = not self.columns.plan.closed_forms and self.columns.fixed(self.arguments)
        return np.where(is_fixed, stderr, np.maximum(stderr, rounding))

    @cached_property
    def rare_events(self) -> RareEventMonitor:
        return RareEventMonitor(self.columns.terms, self.arguments)

    @cached_property
    def saturation(self) -> SaturationMonitor:
        return self.columns.saturation(self.arguments)

    def extend(self, count: int) -> None:
        """Run replications until there are `count` in all."""
        while self.moments.count < count:
            if self.progress and self.moments.count:
                self.progress.total = count
                self.progress.show(self.moments.count)
            self.moments.draw(self.replicator, min(count - self.moments.count, self.columns.block))

    def unreliable(self, suspect: np.ndarray, constant: np.ndarray) -> np.ndarray:
        """Return which of the `suspect` or `constant` columns cannot be shown to be exact."""
        return (suspect | constant) & ~self.columns.exact(constant, self.moments.count, self.saturation)

    def diagnostics(self) -> list[str]:
        """Return the reasons to distrust the error bars that hold whatever the tolerance."""
        found = self._result_diagnostics()
        hidden = self.saturation.diagnostic(self.samples)
        terms = self.columns.plan.terms
        has_parts = len(terms) > 1 or any(term.value.size > 1 for term in terms)  # A lone term shows in the cost.
        if has_parts and not (found or hidden):
            hidden = self.rare_events.cost_diagnostic(self.samples, self.moments.stderr.item(0))
        return [*found, *filter(None, [hidden])]

    def _result_diagnostics(self) -> list[str]:
        """Return the warnings that the results' own moments give, with no monitor of rare events."""
        moments, columns = self.moments, self.columns
        suspect = ~moments.is_reliable
        if not suspect.any():
            return []
        constant = moments.is_constant(columns.request.dtype)
        # Proving a column exact is slow, so first see whether it could matter.
        if not columns.diagnostics(moments, suspect | constant, constant, every=False):
            return []
        return columns.diagnostics(moments, self.unreliable(suspect, constant), constant, every=False)


def _until_precise(run: Replications, count: int, most: int, rtol: float, atol: float) -> tuple[bool, list[str]]:
    """Grow the run from `count` to at most `most` replications. Return whether it is precise, and its diagnostics.

    Interim analyses are few, and accept only variances with a large effective sample size. So a variance that is small
    by luck hardly ever ends the run.
    """
    moments, columns = run.moments, run.columns
    while True:
        run.extend(count)
        means, errors = ([x[span] for span in columns.spans[1:]] for x in (moments.mean, moments.stderr))
        all_constant = moments.is_constant(columns.request.dtype)
        unreliable = run.unreliable(~moments.effective_size_exceeds(ENOUGH_EFFECTIVE_SIZE), all_constant)
        constant, hidden = all_constant[1:], None
        unreliable[0] = False  # the tolerances are the gradient's
        allowed = atol + rtol * np.concatenate([[], *tolerance_scales(means, errors)])
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            excess = np.max(moments.stderr[1:] / allowed, initial=0, where=~constant)
        if excess <= 1 and not unreliable.any():
            if not (constant.all() and columns.fixed(run.arguments)[1:].all()):
                hidden = run.saturation.diagnostic(run.samples) or run.rare_events.diagnostic(run.samples)
            if hidden is None:
                return True, run.diagnostics()
        if count >= most:
            break
        count = min(math.ceil(count * min(max(1.1 * min(excess, 10) ** 2, 1.25 if excess > 1 else 2), 8)), most)
    hidden = hidden or run.saturation.diagnostic(run.samples)
    shortfall = f"The precision was not reached in {count:,} repeats"
    if excess > 1:
        shortfall += f": a standard error is {excess:.3g} times too large. Raise `max_repeats`, `samples` or `rtol`"
        shortfall += ", or give `atol` if the gradient may be zero" * (not atol)
    found = columns.diagnostics(moments, unreliable, all_constant, every=True)
    return False, [f"{shortfall}.", *found, *filter(None, [hidden])]
