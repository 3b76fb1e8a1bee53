"""Runs the pilots that are worth their work, and returns the programs and coefficients that they favour."""

import math
from collections.abc import Hashable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from scg.backends.base import Arguments, Backend, compiling
from scg.compiler.calls import Calls
from scg.compiler.estimation.control_variates import CONTROLS
from scg.compiler.estimation.running_state import AVERAGES
from scg.compiler.request import Request
from scg.compiler.transforms.sampling import Antithetic, Sampling
from scg.runtime.growth import programs_for
from scg.runtime.programs import Programs
from scg.runtime.tuning.candidates import Candidates, Scheme
from scg.runtime.tuning.pilot import Pilot
from scg.runtime.tuning.regression import fit_critic
from scg.runtime.tuning.steep import Verdict
from scg.runtime.tuning.variances import ControlFit, cancels_by_chance, fit_controls, is_worthwhile

AUTO = "auto"
# The nominal seconds that each pilot may take before a first gradient, by how much it can gain.
_FOR_STEEPNESS, _FOR_CRITICS, _FOR_BOUNDS, _FOR_VARIANCES = 2.0, 0.4, 0.25, 0.07
_CLEARLY = 8  # as the critics' gain in Q̂ overstates that in the gradient
_SHARE = 0.05  # of the calls' own work, that each may take besides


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
        wanted = self.programs(tuning.options._replace(sampling=self.plain.sampling)).loss.coefficients
        return {e.attr.name: np.zeros(e.shape, e.dtype) for e in wanted} | {
            e.attr.name: np.asarray(x, e.dtype)
            for e in wanted
            if (x := tuning.coefficients.get(e.attr.name)) is not None and x.shape == e.shape
        }

    def _candidates(self, options: Options) -> Candidates:
        programs = self.programs(options._replace(sampling=self.plain.sampling))
        return programs.once(Candidates, lambda: Candidates(programs.calls, self.is_automatic))

    @property
    def may_tune(self) -> bool:
        """A black box may have side effects or take any time, so no pilot calls one."""
        request = self.base.request
        return bool(request.costs and request.wrt and request.graph.stochastic) and not request.graph.has_black_boxes

    @property
    def may_be_steep(self) -> bool:
        """Whether a trial of steepness is needed, and cheap enough for any call to wait for."""
        trial = self._candidates(self.plain).steepness if self.may_tune else None
        return trial is not None and trial.first_look.time <= _FOR_STEEPNESS

    def is_trial_cheap(self, calls: int) -> bool:
        """Whether a compiled trial of steepness is needed, and takes a small share of the time of so many calls."""
        found = self._candidates(self.plain) if self.may_be_steep else None
        if found is None or found.steepness is None:
            return False
        return found.steepness.first_look.compiled_time < 2 * _SHARE * calls * found.call_time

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
        plain = self._candidates(self.plain)
        spent = budget.calls * plain.call_time

        def fits(allowance: float, *pilots: Pilot) -> bool:
            return sum(x.time for x in pilots) <= budget.allowance * allowance + _SHARE * spent

        if plain.steepness and fits(_FOR_STEEPNESS, plain.steepness.first_look):
            tuning = self.with_steepness(arguments, tuning)
        may_change = previous is None or previous.options != tuning.options or spent >= plain.size.compile_time
        critics = self._candidates(tuning.options._replace(critics=False)).critics
        is_wanted = previous is None or tuning.options.critics  # What has not paid waits for a share of the work.
        if critics and (may_change or tuning.options.critics) and fits(_FOR_CRITICS * is_wanted, critics):
            tuning = self.with_critics(arguments, tuning, may_change)

        found = self._candidates(tuning.options)
        schemes, chooses = found.schemes, may_change and found.chooses_sampling
        if not chooses:  # Only the controls are left to fit, for the scheme in use.
            own = [x for x in schemes if x.name == tuning.options.sampling] or schemes[:1]
            schemes = own if found.controls and not keeps_slope else []
        allowance = (_FOR_BOUNDS if found.has_bounds else _FOR_VARIANCES) * (previous is None or found.controls > 0)
        while schemes and not fits(allowance, *(x.pilot for x in schemes)):
            schemes = schemes[:-1]
        if schemes:
            return self._with_least_variance(arguments, tuning, schemes, chooses, keeps_slope)
        is_paired = previous is None and found.pairs_by_rule
        return tuning._replace(options=tuning.options._replace(sampling=Antithetic.name)) if is_paired else tuning

    def with_steepness(self, arguments: Arguments, tuning: Tuning, is_frequent: bool = False) -> Tuning:
        """Return the tuning with the score function on the nodes that are too steep at these arguments."""
        trial = self._candidates(self.plain).steepness
        verdict = trial(self._with_zeros(arguments, self.plain), is_frequent) if trial else Verdict()
        if verdict.scored != tuning.options.scored:
            tuning = Tuning(self.plain._replace(scored=verdict.scored))
        return _noting(tuning, "steepness", verdict.finding)

    @np.errstate(all="ignore")
    def with_critics(self, arguments: Arguments, tuning: Tuning, may_change: bool = True) -> Tuning:
        """Return the tuning with critics that are fitted at these arguments, if they pay for their work."""
        options = tuning.options._replace(critics=False, sampling=self.plain.sampling)
        found = self._candidates(options)
        assert found.critics
        rows, fits = iter(found.critics(self._with_zeros(arguments, options))), {}
        for x in self.programs(options).loss.critics:
            own = [next(rows) for _ in range(2 + len(x.states) + len(x.deviations))]
            fits[x.coefficients.attr.name] = fit_critic(x, own)
        before, after = sum(x.variance_before for x in fits.values()), sum(x.variance_after for x in fits.values())
        share = after / before if 0 < before < math.inf else 1.0
        pays = is_worthwhile(share * found.growth_with_critics, 1) if may_change else tuning.options.critics
        coefficients = {**tuning.coefficients, **{name: x.coefficients for name, x in fits.items()}}
        tuning = Tuning(tuning.options._replace(critics=pays), coefficients, tuning.findings, 1 / max(share, 1e-12))
        return _noting(tuning, "critics", f"critics leave {share:.2g} of the variance of Q̂" if pays else "")

    def critics_pay_in_one_call(self, tuning: Tuning) -> bool:
        """Whether fitting the critics for a single call would clearly lower its variance × work."""
        found = self._candidates(tuning.options._replace(critics=False))
        return found.critics is not None and tuning.critics_gain > _CLEARLY * (1 + found.critics.time / found.call_time)

    @np.errstate(all="ignore")
    def _with_least_variance(
        self, arguments: Arguments, tuning: Tuning, schemes: list[Scheme], chooses: bool, keeps_slope: bool
    ) -> Tuning:
        """Fit the control variates under each scheme. If it `chooses`, take the one with the least variance × work."""
        size, dtype = self._candidates(tuning.options).controls, self.base.request.dtype
        arguments = self._with_zeros(arguments, tuning.options) | self.arguments(tuning)
        fits: dict[str, tuple[float, ControlFit]] = {}
        for name, pilot, group, growth in schemes:
            units = np.eye(1 + size * (not keeps_slope), size, -1, dtype)  # The first has only zeros.
            plain, *others = (pilot(arguments | {CONTROLS: unit})[1:] for unit in units)
            controls = [[x - y for x, y in zip(rows, plain)] for rows in others]
            fits = {Sampling.name: (1.0, fit_controls(plain, controls, 1))} | fits
            if not (chooses and any(cancels_by_chance(rows, group) for rows in plain)):
                fits[name] = growth, fit_controls(plain, controls, group)
        sampling = Sampling.name if chooses else tuning.options.sampling
        for name in fits if chooses else ():
            if is_worthwhile(fits[name][0] * fits[name][1].variance, fits[sampling][0] * fits[sampling][1].variance):
                sampling = name
        best = fits.get(sampling, fits[Sampling.name])[1]
        methods = [f"{sampling} samples"] * (chooses and sampling != Sampling.name)
        methods += ["control variates"] * bool(best.coefficients.any())
        finding = f"{' and '.join(methods)} leave {best.variance:.2g} of the variance" if methods else ""
        options = tuning.options._replace(sampling=sampling)
        tuning = tuning._replace(options=options, coefficients={**tuning.coefficients, CONTROLS: best.coefficients})
        return _noting(tuning, "variance", finding)

    def _with_zeros(self, arguments: Arguments, options: Options) -> dict[Hashable, Any]:
        """Add zeros for the coefficients and the moving averages, so that no history reaches a pilot."""
        options = options._replace(sampling=self.plain.sampling)
        averages = np.zeros(self.programs(options).loss.state.size, self.base.request.dtype)
        return {**arguments, **self.arguments(Tuning(options)), AVERAGES: averages}


def _noting(tuning: Tuning, topic: str, finding: str) -> Tuning:
    findings = {**tuning.findings, topic: finding}
    return tuning._replace(findings={key: text for key, text in findings.items() if text})
