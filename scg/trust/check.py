"""Tests a surrogate's gradient against a reference that does not use L."""

import functools
import math
import time
from collections.abc import Iterator

import numpy as np

from scg.analysis.structure import Structure
from scg.analysis.terms import split_terms
from scg.errors import Error, GraphError, NumericalError
from scg.estimators import ESTIMATORS, Estimator
from scg.ir.markers import CONTINUOUS
from scg.signature import Values, checked_seed
from scg.surrogate import Surrogate
from scg.trust.directions import FEW_ELEMENTS, Pilot, directions
from scg.trust.doubts import columns_of
from scg.trust.estimate import Repeats, checked_positive
from scg.trust.moments import yardsticks
from scg.trust.rare import Terms, Watch
from scg.trust.references import Enumerated, Sampled, enumerated, is_users_own
from scg.trust.restate import with_settings, with_true_draws
from scg.trust.rows import block_size
from scg.trust.trial import FIRST_LOOK, Trial
from scg.trust.verdict import FAILED, INCONCLUSIVE, PASSED, Check, Finding

_AIM = 0.25  # of `rtol`: the bound at which a direction needs no more samples
_UNSEEN = 8  # An event that is expected this often fails to happen once in 3,000 runs.
_MOST_REPEATS = 1024  # in a round
_SMALL_BLOCK = 256  # samples; below it, each is so much work that a call's overhead does not count
_PILOT_ROUNDS, _SCREENING_ROUNDS = 4, 128


def check(
    surrogate: Surrogate,
    params: Values = None,
    inputs: Values = None,
    seed: int | None = None,
    rtol: float = 0.05,
    seconds: float = 20.0,
) -> Check:
    """Compares the gradient with the slope of the expected cost, which is enumerated or sampled.

    It fails if they differ beyond doubt, and passes if it rules out a relative bias of `rtol`. Otherwise, after
    about `seconds` of sampling, it is inconclusive. A correct gradient fails once in 1,000 checks at most.
    """
    if not isinstance(surrogate, Surrogate):
        raise GraphError(f"`check` takes the result of `scg.surrogate(g)`, not {surrogate!r}.")
    rng = np.random.default_rng(surrogate.seed if seed is None else checked_seed(seed))
    return _Checker(surrogate, params, inputs, rng).run(
        checked_positive(rtol, "rtol"), checked_positive(seconds, "seconds")
    )


class _Checker:
    def __init__(self, surrogate: Surrogate, params: Values, inputs: Values, rng: np.random.Generator) -> None:
        self.surrogate, self.params, self.inputs, self.rng = surrogate, surrogate.complete_params(params), inputs, rng
        self.arguments = surrogate.signature.arguments(self.params, inputs)
        surrogate.grad(self.params, inputs, 0)  # raises what any call would
        declared, results = surrogate.structure, surrogate.compiler.results
        own_draws = [x for x in declared.stochastic if x.estimator and type(x.estimator).draw is not Estimator.draw]
        self.truth = with_true_draws(declared, own_draws)
        self.costs = [cost for cost in self.truth.costs if cost.name in {x.name for x in results.costs}]
        self.needed = self.truth.flow.upstream(self.truth.lifted[cost] for cost in self.costs)

        # A round of one call can share its noise with the reference, and for pathwise nodes most of it cancels.
        block, columns = block_size(declared), columns_of(surrogate.compiler)
        self.fixed = columns.by_name(columns.fixed(self.arguments))
        self.paired = block < max(2 * surrogate.samples, _SMALL_BLOCK)
        once = self.paired or all(x.all() for x in self.fixed.values())
        self.repeats = 1 if once else min(block // surrogate.samples, _MOST_REPEATS, columns.block)
        exact = enumerated(self.truth, self.costs)
        if exact is not None and _is_finite(exact, self.params, inputs):
            self.reference: Enumerated | Sampled = exact
        elif self.paired:
            self.reference = Sampled(self.truth, self.costs, surrogate.samples, results.scheme.name)
        else:
            self.reference = Sampled(self.truth, self.costs, block, "iid")
        self.exact = self.reference is exact
        self.draw = surrogate.repeater(self.params, inputs, self._seed())
        self.spread = 0.0  # of the sampled costs

    def run(self, rtol: float, seconds: float) -> Check:
        wrt = self.surrogate.signature.wrt
        unused = [repr(param.name) for param in wrt if param.expr not in self.needed]
        notes = [f"Not checked, as the costs do not depend on them: {', '.join(unused)}."] * bool(unused)
        self.reference(self.params, self.inputs, 0)  # compiles
        self.seconds, self.deadline = seconds, time.monotonic() + seconds
        trials = list(self._trials())
        findings = self._decide(trials, rtol)
        if not self.exact and (doubt := self._hidden_event(max((trial.rounds for trial in trials), default=0))):
            notes.append(doubt)
            findings = [x._replace(verdict=INCONCLUSIVE, bound=math.inf, note="a rare event") for x in findings]
        outcomes = f"the exact sum over {self.reference.samples:,} outcome{'s' * (self.reference.samples > 1)}"
        return Check(findings, outcomes if self.exact else "finite differences with common random numbers", notes)

    def _seed(self) -> int:
        return int(self.rng.integers(2**63))

    def _costs(self, seed: int, moved: dict[str, np.ndarray]) -> np.ndarray:
        return self.reference(self.params | moved, self.inputs, seed)

    # --- the directions

    def _trials(self) -> Iterator[Trial]:
        wrt = [param for param in self.surrogate.signature.wrt if param.expr in self.needed]
        rivals = list(self._rivals()) if any(param.expr.size > FEW_ELEMENTS for param in wrt) else []
        rounds = _SCREENING_ROUNDS if rivals else _PILOT_ROUNDS
        own, *others = (self._pilot(s, rounds, self.seconds / 3 / (1 + len(rivals))) for s in [self.surrogate, *rivals])
        sizes = yardsticks(*([own[param.name][k] for param in wrt] for k in range(2)))
        for param, size in zip(wrt, sizes):
            pilots = [other[param.name] for other in others if other]
            for direction in directions(param, self.params[param.name], own[param.name], pilots, self.rng):
                # A slope that happens to cancel is held to the size that it would have with random signs.
                yield Trial(direction, math.sqrt(np.sum(np.square(size * direction.vector))))

    def _rivals(self) -> Iterator[Surrogate]:
        """Other estimators of the same gradient. They do not judge, but point to the elements that deserve a look."""
        structure, s = self.truth, self.surrogate
        own = [node for node in structure.stochastic if is_users_own(node.distribution)]
        chosen = [x for x in s.structure.stochastic if x.estimator and x.estimator not in ESTIMATORS.values()]
        score = {"estimator": ESTIMATORS["score"], "baseline": "auto"}
        flowing = {node.name for node, choice in s.compiler.plan.choices.items() if choice.estimator.flows}
        candidates = [
            {node.name: {"estimator": None, "baseline": "auto"} for node in chosen},
            # A density that does not fit its draws has a score whose mean is not zero, and so a baseline matters.
            {node.name: score if node.name in flowing else score | {"baseline": None} for node in own},
            dict.fromkeys(flowing, score) if _has_promises(structure) else {},
        ]
        for settings in filter(None, candidates):
            names = [cost.name for cost in self.costs]
            yield Surrogate(with_settings(structure, settings), max(s.samples, 16), s.wrt, names, 0, "iid", "native")

    def _pilot(self, s: Surrogate, rounds: int, seconds: float) -> dict[str, Pilot]:
        run = Repeats(s.compiler, s.repeater(self.params, self.inputs, self._seed()), self.arguments)
        try:
            run.extend(2)
            end = time.monotonic() + seconds
            while run.moments.count < max(rounds * self.repeats, 32) and time.monotonic() < end:
                run.extend(run.moments.count + self.repeats)
        except Error:
            if s is self.surrogate:
                raise
            return {}
        finally:
            run.close()
        means, errors = run.columns.by_name(run.moments.mean), run.columns.by_name(run.moments.stderr)
        return {name: Pilot(means[name], errors[name]) for name in means}

    # --- the evidence

    def _decide(self, trials: list[Trial], rtol: float) -> list[Finding]:
        costs = functools.partial(self._costs, self._seed())
        centre = costs({})
        for trial in trials:
            if time.monotonic() < self.deadline:
                trial.direction.choose_step(costs, centre, self.exact)
        active = [trial for trial in trials if trial.direction.step]
        while active and time.monotonic() < self.deadline:
            self._round(active)
            for trial in [x for x in active if x.rounds >= FIRST_LOOK and x.rounds.bit_count() == 1]:
                finding = trial.judge(self._unseen(trial), rtol, len(trials))
                if finding.verdict == FAILED:
                    active.clear()
                    break
                if finding.verdict == PASSED and finding.bound <= _AIM * rtol:
                    active.remove(trial)
                elif trial.bends(_AIM * rtol):
                    trial.shorten()
        return [trial.judge(self._unseen(trial), rtol, len(trials)) for trial in trials]

    def _round(self, trials: list[Trial]) -> None:
        seed = self._seed()
        if self.paired:
            gradient = self.surrogate.grad(self.params, self.inputs, seed)
        else:
            gradient = {name: rows.mean(0, float) for name, rows in self.draw(self.repeats)[1].items()}
        costs = functools.partial(self._costs, seed)
        centre = costs({})
        self.spread = max(self.spread, np.ptp(centre))
        for trial in trials:
            direction = trial.direction
            found = direction.differences(costs, centre)
            if found is None:
                trial.shorten()
            else:
                trial.add(gradient[direction.param.name], found.mean(1), direction.rounding(centre, found[0].mean()))

    def _unseen(self, trial: Trial) -> float:
        """What events could add to the slope, if they are too rare for the rounds so far to have shown them."""
        if not trial.rounds:
            return 0.0
        direction, reference = trial.direction, self.reference
        if isinstance(reference, Sampled):  # jumps that no step has crossed
            crossings = trial.rounds * reference.samples * 2 * direction.step
            return _UNSEEN * self.spread / crossings if self._may_jump else 0.0
        if self.fixed[direction.param.name][direction.vector != 0].all():
            return 0.0
        costs, weights = reference.outcomes(self.params, self.inputs)
        mean = np.mean(costs * weights)

        def centred(moved: dict[str, np.ndarray]) -> np.ndarray:
            costs, weights = reference.outcomes(self.params | moved, self.inputs)
            return (costs - mean) * weights

        found, order = direction.differences(centred, centred({})), np.argsort(weights)
        samples = trial.rounds * self.repeats * self.surrogate.samples
        rarest = order[np.cumsum(weights[order]) / len(order) * samples < _UNSEEN]
        return math.inf if found is None else np.abs(found[0][rarest]).sum() / len(order)

    @functools.cached_property
    def _may_jump(self) -> bool:
        choices = self.surrogate.compiler.plan.choices.values()
        return _has_promises(self.truth) or any(x.estimator.biased or not x.estimator.flows for x in choices)

    def _hidden_event(self, rounds: int) -> str | None:
        structure = self.truth
        terms = split_terms([structure.lifted[cost] for cost in self.costs], structure.random)
        watched = Terms(structure, terms, self.surrogate.signature.wrt, self.surrogate.compiler.backend)
        return Watch(watched, self.arguments).doubt(rounds * self.reference.samples) if rounds else None


def _has_promises(structure: Structure) -> bool:
    return any(e.op is CONTINUOUS and e in structure.random for e in structure.flow.order)


def _is_finite(reference: Enumerated, params: Values, inputs: Values) -> bool:
    """An outcome that cannot happen may break a requirement."""
    try:
        return bool(np.isfinite(reference(params, inputs, 0)).all())
    except NumericalError:
        return False
