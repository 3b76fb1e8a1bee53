"""Runs the pilots that are worth their work, and returns the programs and coefficients that they favour."""

import functools
import math
from collections.abc import Hashable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from scg.backends.base import Arguments, Backend, compiling
from scg.compiler.calls import Calls
from scg.compiler.estimation.control_variates import CONTROLS, DREG
from scg.compiler.estimation.images import CompilersScore
from scg.compiler.estimation.running_state import AVERAGES
from scg.compiler.pilots import critic_rows, gradient_rows
from scg.compiler.request import Request
from scg.compiler.transforms.sampling import Antithetic, Sampling
from scg.runtime.growth import programs_for
from scg.runtime.programs import Programs
from scg.runtime.tuning.pilot import Pilot, Size
from scg.runtime.tuning.regression import fit_critic
from scg.runtime.tuning.steep import SteepnessTrial, Verdict
from scg.runtime.tuning.variances import cancels_by_chance, fit_controls, is_worthwhile

AUTO = "auto"
# The nominal seconds that each pilot may take before a first gradient, by how much it can gain.
_FOR_STEEPNESS, _FOR_CRITICS, _FOR_BOUNDS, _FOR_VARIANCES = 2.0, 0.4, 0.25, 0.04
_SHARE = 0.15  # of the calls' own work, that each may take besides
_CRITIC_ROWS, _GRADIENT_WORK = 2**16, 2**23
_HOST_TIME = 3e-4  # for a trial's statistics
_FEATURE_TIME = 1.5e-8  # of the regression, for each entry


class Options(NamedTuple):
    """What pilots decide about the program itself. Each set of options is compiled once."""

    sampling: str = Sampling.name
    critics: bool = False
    scored: frozenset[str] = frozenset()


class Tuning(NamedTuple):
    """All that the pilots have decided. `findings` has what each of them measured, in words."""

    options: Options = Options()
    coefficients: Mapping[Hashable, np.ndarray] = {}
    findings: Mapping[str, str] = {}
    critics_gain: float = 1.0  # the variance of Q̂ over what they leave of it


class Budget(NamedTuple):
    """What the pilots may take: a part of the allowance for a first gradient, and a share of so many calls' work."""

    allowance: float = 1.0
    calls: int = 1


class Tuner:
    """The programs of one surrogate under each set of options, and the pilots that choose among them."""

    def __init__(self, request: Request, backend: Backend, executor: Executor | None) -> None:
        self.is_automatic = request.sampling == AUTO
        self.plain = Options(Sampling.name if self.is_automatic else request.sampling)
        self.base = programs_for(Calls(replace(request, sampling=self.plain.sampling)), backend, executor)
        self._variants = {(self.plain, 1): self.base}

    def programs(self, options: Options, order: int = 1) -> Programs:
        """Return the programs under these options. Second derivatives take over only which nodes are scored."""
        options = options if order == 1 else self.plain._replace(scored=options.scored)
        if (options, order) not in self._variants:
            base, untuned = self.base, self.plain._replace(scored=options.scored)
            with compiling():
                if options == untuned:
                    calls = Calls(replace(base.request, scored=options.scored, order=order))
                else:
                    calls = self.programs(untuned).calls.tuned(options.sampling, options.critics)
                self._variants.setdefault((options, order), programs_for(calls, base.backend, base.executor))
        return self._variants[options, order]

    def arguments(self, tuning: Tuning) -> dict[Hashable, np.ndarray]:
        """Return all coefficients that the tuning's programs take. Those that no pilot has fitted are zeros."""
        wanted = self.programs(tuning.options).loss.coefficients
        return {e.attr.name: np.zeros(e.shape, e.dtype) for e in wanted} | {
            e.attr.name: np.asarray(x, e.dtype)
            for e in wanted
            if (x := tuning.coefficients.get(e.attr.name)) is not None and x.shape == e.shape
        }

    def _pilots(self, options: Options) -> "_Pilots":
        programs = self.programs(options._replace(sampling=self.plain.sampling))
        return programs.once(_Pilots, lambda: _Pilots(programs.calls, self.is_automatic))

    @property
    def may_tune(self) -> bool:
        """A black box may have side effects or take any time, so no pilot calls one."""
        request = self.base.request
        return bool(request.costs and request.wrt and request.graph.stochastic) and not request.graph.has_black_boxes

    @property
    def may_be_steep(self) -> bool:
        """Whether a trial of steepness is needed, and cheap enough for any call to wait for."""
        trial = self._pilots(self.plain).steepness if self.may_tune else None
        return trial is not None and trial.first_look.time <= _FOR_STEEPNESS

    def is_trial_cheap(self, calls: int) -> bool:
        """Whether a compiled trial of steepness is needed, and takes a small share of the time of so many calls."""
        pilots = self._pilots(self.plain) if self.may_be_steep else None
        time = _SHARE * calls * pilots.size.call_time(self.base.request.samples) if pilots else 0
        return bool(pilots and pilots.steepness and pilots.steepness.first_look.compiled_time + _HOST_TIME < time)

    def tuned(
        self, arguments: Arguments, budget: Budget, previous: Tuning | None = None, keeps_slope: bool = False
    ) -> Tuning:
        """Return the best tuning at these arguments, as far as the pilots that fit the budget can tell.

        Args:
            arguments: Those of a call.
            budget: A pilot that exceeds it is left out.
            previous: Gives what those pilots would have decided. Its options change only if the calls so far have
                taken as long as compiling again would.
            keeps_slope: Whether a pathwise gradient must stay the slope of the value from the same samples.
        """
        tuning = previous or Tuning(self.plain)
        if not self.may_tune:
            return tuning
        plain = self._pilots(self.plain)
        spent = budget.calls * plain.size.call_time(self.base.request.samples)

        def fits(pilot: Pilot | None, allowance: float, extra: float = 0.0) -> bool:
            return pilot is not None and pilot.time + extra <= budget.allowance * allowance + _SHARE * spent

        if plain.steepness and fits(plain.steepness.first_look, _FOR_STEEPNESS):
            tuning = self.with_steepness(arguments, tuning)
        may_change = previous is None or previous.options != tuning.options or spent >= plain.size.compile_time
        pilots = self._pilots(tuning.options._replace(critics=False))
        if (may_change or tuning.options.critics) and fits(pilots.critics, _FOR_CRITICS, pilots.regression_time):
            tuning = self.with_critics(arguments, tuning, may_change)
        pilots = self._pilots(tuning.options)
        if fits(pilots.gradients, _FOR_BOUNDS if pilots.has_bounds else _FOR_VARIANCES):
            tuning = self._with_least_variance(arguments, tuning, may_change, keeps_slope)
        return tuning

    def with_steepness(self, arguments: Arguments, tuning: Tuning, is_frequent: bool = False) -> Tuning:
        """Return the tuning with the score function on the nodes that are too steep at these arguments."""
        trial = self._pilots(self.plain).steepness
        verdict = trial(self._with_zeros(arguments, self.plain), is_frequent) if trial else Verdict()
        if verdict.scored != tuning.options.scored:
            tuning = Tuning(Options(tuning.options.sampling, False, verdict.scored))
        return _noting(tuning, "steepness", verdict.finding)

    def with_critics(self, arguments: Arguments, tuning: Tuning, may_change: bool = True) -> Tuning:
        """Return the tuning with critics that are fitted at these arguments, if they pay for their work."""
        options = tuning.options._replace(critics=False)
        pilots, critics = self._pilots(options), self.programs(options).loss.critics
        assert pilots.critics
        rows, fits = iter(pilots.critics(self._with_zeros(arguments, options))), {}
        with np.errstate(all="ignore"):
            for x in critics:
                own = [next(rows) for _ in range(2 + len(x.states) + len(x.deviations))]
                fits[x.coefficients.attr.name] = fit_critic(x, own)
        before, after = (sum(getattr(x, name) for x in fits.values()) for name in ("variance_before", "variance_after"))
        share = after / before if 0 < before < math.inf else 1.0
        pays = is_worthwhile(share * pilots.growth_with_critics, 1) if may_change else tuning.options.critics
        coefficients = {**tuning.coefficients, **{name: x.coefficients for name, x in fits.items()}}
        finding = f"critics {'leave' if pays else 'would leave'} {share:.2g} of the variance of Q̂"
        tuning = Tuning(options._replace(critics=pays), coefficients, tuning.findings, 1 / max(share, 1e-12))
        return _noting(tuning, "critics", finding)

    def critics_pay_in_one_call(self, tuning: Tuning) -> bool:
        """Whether fitting the critics for a single call would clearly lower its variance × work."""
        pilots = self._pilots(tuning.options._replace(critics=False))
        time = pilots.regression_time + (pilots.critics.time if pilots.critics else 0)
        return tuning.critics_gain * _SHARE > 1 + time / pilots.size.call_time(self.base.request.samples)

    def _with_least_variance(self, arguments: Arguments, tuning: Tuning, may_change: bool, keeps_slope: bool) -> Tuning:
        """Choose between independent samples and antithetic pairs, each with its best control variates."""
        pilots = self._pilots(tuning.options)
        assert pilots.gradients
        arguments = self._with_zeros(arguments, tuning.options) | self.arguments(tuning)
        units = np.eye(0 if keeps_slope else pilots.controls, dtype=self.base.request.dtype)
        with np.errstate(all="ignore"):
            plain = pilots.gradients(arguments | {CONTROLS: np.zeros(pilots.controls, units.dtype)})[1:]
            runs = (pilots.gradients(arguments | {CONTROLS: unit})[1:] for unit in units)
            controls = [[x - y for x, y in zip(rows, plain)] for rows in runs]
            single, paired = (fit_controls(plain, controls, in_pairs) for in_pairs in (False, True))
        sampling = tuning.options.sampling
        if pilots.may_pair and may_change:
            pays = is_worthwhile(paired.variance, single.variance) and not any(map(cancels_by_chance, plain))
            sampling = Antithetic.name if pays else Sampling.name
        best = paired if sampling == Antithetic.name else single
        coefficients = {**tuning.coefficients, CONTROLS: best.coefficients}
        methods = ["antithetic pairs"] * (best is paired) + ["control variates"] * bool(best.coefficients.any())
        finding = f"{' and '.join(methods)} leave {best.variance:.2g} of the variance" * bool(methods)
        tuning = tuning._replace(options=tuning.options._replace(sampling=sampling), coefficients=coefficients)
        return _noting(tuning, "variance", finding)

    def _with_zeros(self, arguments: Arguments, options: Options) -> dict[Hashable, Any]:
        """Add zeros for the coefficients and the moving averages, so that no history reaches a pilot."""
        loss = self.programs(options).loss
        return {
            **arguments,
            **self.arguments(Tuning(options)),
            AVERAGES: np.zeros(loss.state.size, loss.plan.request.dtype),
        }


def _noting(tuning: Tuning, topic: str, finding: str) -> Tuning:
    findings = {**tuning.findings, topic: finding}
    return tuning._replace(findings={key: text for key, text in findings.items() if text})


class _Pilots:
    """The pilots that could matter for one program. Each is None if there is nothing for it to decide."""

    def __init__(self, calls: Calls, is_automatic: bool) -> None:
        self._calls, self._loss = calls, calls.stages.loss.value
        plan, samples = self._loss.plan, calls.request.samples
        self.size = Size.of([*plan.costs, *self._loss.terms], with_gradient=True)
        self.controls = next((x.coefficients.size for x in self._loss.controls), 0)
        self.has_bounds = any(x.method == DREG for x in self._loss.controls)
        has_baselines = any(x.centring for x in self._loss.contributions.values())
        drawn = (node for node in plan.choices if node.expr in plan.facts.checks.needed)
        is_ours = all(isinstance(x.estimator, CompilersScore | None) and x.baseline.is_default for x in drawn)
        self.may_pair = (
            is_automatic and is_ours and samples >= (2 * Antithetic.min_for_leave_one_out if has_baselines else 2)
        )

    @functools.cached_property
    def steepness(self) -> SteepnessTrial | None:
        trial = SteepnessTrial(self._calls, self.size) if self._loss.plan.free_pathwise else None
        return trial if trial and trial.is_needed else None

    @functools.cached_property
    def critics(self) -> Pilot | None:
        critics = self._loss.critics
        if not critics:
            return None
        count = _count(_CRITIC_ROWS / max(x.downstream.cost.size for x in critics), 128, 1024)
        size = Size.of([e for x in critics for e in (x.downstream.cost, *x.deviations)])
        return Pilot(lambda: critic_rows(self._calls, count, critics), size, count)

    @property
    def _critic_work(self) -> int:
        """The elements that critics add to a sample."""
        return sum(x.downstream.cost.size * x.coefficients.shape[1] for x in self._loss.critics)

    @property
    def regression_time(self) -> float:
        return self._critic_work * self.critics.samples * _FEATURE_TIME if self.critics else 0.0

    @property
    def growth_with_critics(self) -> float:
        samples, size = self._calls.request.samples, self.size
        return size._replace(per_sample=size.per_sample + self._critic_work).call_time(samples) / size.call_time(
            samples
        )

    @functools.cached_property
    def gradients(self) -> Pilot | None:
        if not (self.controls or self.may_pair) or not self.size.per_sample:
            return None
        size = self.size.for_each_sample()
        count = _count(_GRADIENT_WORK / size.per_sample, 8, 512)
        return Pilot(lambda: gradient_rows(self._calls, count, Antithetic()), size, count, 1 + self.controls)


def _count(wanted: float, least: int, most: int) -> int:
    """Return an even number of samples within these bounds."""
    return min(max(int(wanted) // 2 * 2, least), most)
