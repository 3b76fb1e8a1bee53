"""What there is to measure for one program, and what each measurement costs."""

import functools
from typing import NamedTuple

from scg.compiler.calls import Calls
from scg.compiler.estimation.control_variates import DREG
from scg.compiler.estimation.counterfactuals import work
from scg.compiler.estimation.images import has_compilers_choice
from scg.compiler.pilots import critic_rows, gradient_rows
from scg.compiler.transforms.sampling import Antithetic, Sampling, Stratified
from scg.ir.expr import topological_order
from scg.ir.ops.noise import NOISE
from scg.runtime.tuning.pilot import Pilot, Size
from scg.runtime.tuning.steep import SteepnessTrial

_CRITIC_TIME, _GRADIENT_WORK = 0.12, 2**23  # that a pilot's samples aim for: nominal seconds, and elements
_WORK_OF_A_FEATURE = 3  # to form it, weigh it and add it
_FEATURE_TIME = 1.5e-8  # nominal seconds of a regression, for each entry
_FEWEST_STRATA, _MOST_STRATA, _FEWEST_GROUPS = 4, 32, 16  # in a pilot
# The elements of work that a scheme adds for each normal number, and for each uniform one.
_NOISE_WORK: dict[type, tuple[int, int]] = {Antithetic: (-8, -3), Stratified: (30, 5)}


class Scheme(NamedTuple):
    """A sampling scheme on trial."""

    name: str
    pilot: Pilot  # whose samples have that scheme. Taken one by one, they also show independent sampling.
    group: int  # So many samples in a row depend on each other.
    growth: float  # of a call's time, against independent samples


class Candidates:
    """The pilots that could matter for one program. Each is missing if there is nothing for it to decide."""

    def __init__(self, calls: Calls, is_automatic: bool) -> None:
        self._calls, self._loss, self._samples = calls, calls.stages.loss.value, calls.request.samples
        plan = self._loss.plan
        self._roots = [*plan.costs, *self._loss.terms]
        self.size = Size.of(self._roots, with_gradient=True)
        self.call_time = self.size.call_time(self._samples)
        self.controls = next((x.coefficients.size for x in self._loss.controls), 0)
        self.has_bounds = any(x.method == DREG for x in self._loss.controls)
        # A node with an estimator or a baseline of the user's choice gets independent samples too.
        drawn = (node for node in plan.choices if node.expr in plan.facts.checks.needed)
        self.chooses_sampling = is_automatic and all(map(has_compilers_choice, drawn))
        # A row's cost is nearly linear in its own small noise, which a pair then cancels. That needs no pilot.
        has_baselines = any(x.centring for x in self._loss.contributions.values())
        self.pairs_by_rule = (
            self.chooses_sampling and bool(plan.drawn_locally) and self._samples > 1 and not has_baselines
        )
        self._halves = 1 + has_baselines  # of independent samples

    @functools.cached_property
    def steepness(self) -> SteepnessTrial | None:
        trial = SteepnessTrial(self._calls, self.size) if self._loss.plan.free_pathwise else None
        return trial if trial and trial.is_needed else None

    @functools.cached_property
    def critics(self) -> Pilot | None:
        critics = self._loss.critics
        if not critics:
            return None
        size = Size.of([e for x in critics for e in (x.target, *x.deviations)])
        each = self._critic_work * _FEATURE_TIME
        count = min(max(int(_CRITIC_TIME / (each + size.interpreted_time(1) - size.interpreted_time(0))), 128), 4096)
        regression = each * count
        return Pilot(lambda: critic_rows(self._calls, count, critics), size, count, analysis_time=regression)

    @property
    def _critic_work(self) -> int:
        """The elements that critics add to a sample."""
        return sum(x.target.size * x.coefficients.shape[1] for x in self._loss.critics)

    @property
    def growth_with_critics(self) -> float:
        return self._growth(_WORK_OF_A_FEATURE * self._critic_work)

    def _growth(self, added: int) -> float:
        return self.size._replace(per_sample=self.size.per_sample + added).call_time(self._samples) / self.call_time

    @functools.cached_property
    def schemes(self) -> list[Scheme]:
        """The schemes that a call has the samples for, the cheapest first. Or else only that for fitting controls."""
        if not self.size.per_sample:
            return []
        count = min(max(_GRADIENT_WORK // self.size.for_each_sample().per_sample, 8), 512)
        count = 1 << count.bit_length() - 1
        halves = self._halves
        strata = min(self._samples // halves, count // halves // _FEWEST_GROUPS, _MOST_STRATA)
        strata = 1 << max(strata, 1).bit_length() - 1
        options = {
            Antithetic: (Antithetic(), 2, self._samples >= 2 * halves**2),
            Stratified: (Stratified((), strata * halves, halves > 1), strata * halves, strata >= _FEWEST_STRATA),
        }
        requested = self._calls.request.scheme
        found = [
            self._scheme(sampling, count, group)
            for kind, (sampling, group, is_possible) in options.items()
            if is_possible and (self.chooses_sampling or (kind is requested and self.controls))
        ]
        return found or [self._scheme(Sampling(), count, 1)] * bool(self.controls)

    def _scheme(self, sampling: Sampling, count: int, group: int) -> Scheme:
        size, runs = self.size.for_each_sample(), 1 + self.controls
        noises = [e for e in topological_order(self._roots) if e.op is NOISE]
        each = _NOISE_WORK.get(type(sampling), (0, 0))
        added = sum(each[e.attr.kind == "uniform"] * work([e]) for e in noises)
        pilot = Pilot(lambda: gradient_rows(self._calls, count, sampling, is_fitted=True), size, count, runs)
        return Scheme(sampling.name, pilot, group, self._growth(added))
