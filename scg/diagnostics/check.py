"""Tests a surrogate's gradient against a reference that does not use the surrogate loss."""

import contextlib
import dataclasses
import functools
import math
import time
from collections.abc import Iterator

import numpy as np

from scg.compiler.analysis.terms import split_terms
from scg.diagnostics.differences import CostFunction
from scg.diagnostics.directions import FEW_ELEMENTS, Pilot, directions
from scg.diagnostics.references import EnumeratedReference, SampledReference, enumerated_reference, total_cost
from scg.diagnostics.rounding import resolution
from scg.diagnostics.sequential import FIRST_ANALYSIS, SHARP_BEND, SequentialTest
from scg.diagnostics.variants import continuity_assumptions, other_estimators, without_marginalisation
from scg.diagnostics.verdict import FAILED, INCONCLUSIVE, PASSED, Check, Finding
from scg.errors import Error, GraphError, NumericalError
from scg.graph.transform import with_default_estimators, with_stopped_params
from scg.ir.expr import Expr
from scg.runtime.replicator import Replicator
from scg.runtime.signature import Values, checked_positive, checked_seed
from scg.surrogate import Surrogate
from scg.uncertainty.columns import columns_of
from scg.uncertainty.estimate import Replications
from scg.uncertainty.moments import Moments, tolerance_scales
from scg.uncertainty.plain_sampling import block_size
from scg.uncertainty.rare_events import CostTerms, RareEventMonitor

_TARGET = 0.25  # of `rtol`: the bound at which a direction needs no more samples
_RARE_COUNT = 8  # An event that is expected this often fails to happen once in 3,000 runs.
_MOST_REPLICATIONS = 1024  # in a round
_SMALL_BLOCK = 256  # samples; below it, each is so much work that a call's overhead does not count
_STEP_SAMPLES = 32
_PILOT_ROUNDS, _SCREENING_ROUNDS = 4, 128
_PATIENCE, _CLEAR = 32, 4  # to confirm a failure: how many times its rounds at most, and how many standard errors
_RARE_OUTCOME = (
    "The two differ, but not clearly once the outcomes that the gradient sums exactly are sampled too. "
    "Some may be too rare for the reference to have met."
)


def check(
    surrogate: Surrogate,
    params: Values = None,
    inputs: Values = None,
    seed: int | None = None,
    rtol: float = 0.05,
    atol: float = 0.0,
    seconds: float = 20.0,
) -> Check:
    """Test a gradient for bias, against finite differences of the expected cost.

    The expected cost is enumerated if the graph is small and discrete, and otherwise sampled with common random
    numbers. The check fails if the two slopes differ beyond doubt along some direction. It passes if it rules out a
    bias beyond the tolerance along all. Otherwise it is inconclusive.

    Args:
        surrogate: The compiled graph, from `scg.surrogate`. Its random stream and moving averages stay as they are.
        params: The parameters to check at, by name. Those that are left out take their defaults.
        inputs: The inputs, likewise.
        seed: Fixes the result, unless time runs out. By default it is the surrogate's.
        rtol: The bias to rule out, as a fraction of the slope.
        atol: A bias that is small enough whatever the slope. A slope of zero needs it.
        seconds: About how long to sample at most. Compiling does not count.

    Returns:
        The verdict, and the evidence along each direction.

    For this cost, the compiler's own choice is unbiased, and the straight-through estimator is not:

    >>> for estimator in (None, scg.StraightThrough()):
    ...     g = scg.Graph()
    ...     b = g.stochastic("b", scg.Bernoulli(logits=g.param("t", 1.0)), estimator=estimator)
    ...     _ = g.cost("c", b**3)
    ...     print(scg.check(scg.surrogate(g), seed=0).verdict)
    passed
    failed
    """
    if not isinstance(surrogate, Surrogate):
        raise GraphError(f"`check` takes the result of `scg.surrogate(g)`, not {surrogate!r}.")
    rtol, seconds = checked_positive(rtol, "rtol"), checked_positive(seconds, "seconds")
    least_slope = checked_positive(atol, "atol", or_zero=True) / rtol
    rng = np.random.default_rng(surrogate.seed if seed is None else checked_seed(seed))
    return _Checker(surrogate, params, inputs, rng).run(rtol, least_slope, seconds)


class _OutOfTime(Exception):
    """The time for sampling is over, so the evidence so far must decide."""


class _Checker:
    """One run of `check`. Each round adds one observation to the sequential test of each direction.

    Attributes:
        true_graph: The graph whose expected cost is the reference. Relaxed nodes draw from their discrete
            distributions, and what `stop_gradient` wraps stays at the given parameters.
        fixed: For each parameter, which elements of its gradient no draw reaches.
        paired: Whether a round is one call of `grad` with the same noise as the reference.
        replications: How many calls of the gradient a round averages.
        exact: Whether the reference is enumerated.
        cost_range: The widest range of the sampled costs in a round, which is taken to bound a jump.
    """

    def __init__(self, surrogate: Surrogate, params: Values, inputs: Values, rng: np.random.Generator) -> None:
        self.surrogate, self.params, self.inputs, self.rng = surrogate, surrogate.complete_params(params), inputs, rng
        self.arguments = surrogate.signature.arguments(self.params, inputs)
        surrogate.grad(self.params, inputs, 0)  # raises what any call would
        graph, request = surrogate.graph, surrogate.programs.request
        own_draws = [x for x in graph.stochastic if x.estimator and x.estimator.has_own_draw]
        self.true_graph = with_stopped_params(with_default_estimators(graph, own_draws), self.params)
        self.costs = [cost for cost in self.true_graph.costs if cost.name in {x.name for x in request.costs}]
        self.needed = self.true_graph.flow.upstream(self.true_graph.stacked[cost] for cost in self.costs)

        # A round of one call can share its noise with the reference, and for pathwise nodes most of it cancels.
        block, columns = block_size(graph), columns_of(surrogate.programs)
        self.fixed = columns.by_name(columns.fixed(self.arguments))
        self.paired = block < max(2 * surrogate.samples, _SMALL_BLOCK)
        once = self.paired or all(x.all() for x in self.fixed.values())
        self.replications = 1 if once else min(block // surrogate.samples, _MOST_REPLICATIONS, columns.block)
        exact = enumerated_reference(self.true_graph, self.costs)
        if exact is not None and _is_finite(exact, self.params, inputs):
            self.reference: EnumeratedReference | SampledReference = exact
        elif self.paired:
            self.reference = SampledReference(self.true_graph, self.costs, surrogate.samples, request.sampling)
        else:
            self.reference = SampledReference(self.true_graph, self.costs, block, "iid")
        self.exact = self.reference is exact
        self.replicator = surrogate.replicator(self.params, inputs, self._seed())
        self.resolution = resolution(self.true_graph, total_cost(self.true_graph, self.costs), self.arguments)
        self.cost_range = 0.0

    def run(self, rtol: float, least_slope: float, seconds: float) -> Check:
        """Choose directions and steps, gather evidence, and judge it. `rtol` refers to at least `least_slope`."""
        wrt = self.surrogate.signature.wrt
        unused = [repr(param.name) for param in wrt if param.expr not in self.needed]
        notes = [f"Not checked, as the costs do not depend on them: {', '.join(unused)}."] * bool(unused)
        self.seconds = seconds  # that are left for sampling
        tests = list(self._tests(least_slope))
        self.reference(self.params, self.inputs, 0)  # compiles
        self.deadline = time.monotonic() + self.seconds
        with contextlib.suppress(_OutOfTime):
            self._choose_steps(tests)
            self._gather(tests, rtol)
        findings = [test.judge(self._rare_event_bound(test), rtol, len(tests)) for test in tests]
        if diagnostic := self._hidden_event(tests, findings):
            notes.append(diagnostic)
            findings = [x._replace(verdict=INCONCLUSIVE, bound=math.inf, note="a rare event") for x in findings]
        outcomes = f"the exact sum over {self.reference.samples:,} outcome{'s' * (self.reference.samples > 1)}"
        return Check(findings, outcomes if self.exact else "finite differences with common random numbers", notes)

    def _seed(self) -> int:
        return int(self.rng.integers(2**63))

    def _costs(self, seeds: list[int], moved: dict[str, np.ndarray]) -> np.ndarray:
        """Return the reference's sampled costs for these seeds, with some parameters moved."""
        if time.monotonic() > self.deadline:
            raise _OutOfTime
        return np.concatenate([self.reference(self.params | moved, self.inputs, seed) for seed in seeds])

    # --- the directions

    def _tests(self, least_slope: float) -> Iterator[SequentialTest]:
        """Yield a test for each direction. Short pilot runs choose those of large parameters."""
        wrt = [param for param in self.surrogate.signature.wrt if param.expr in self.needed]
        large = any(param.expr.size > FEW_ELEMENTS for param in wrt)
        alternatives = list(other_estimators(self.surrogate, self.true_graph)) if large else []
        rounds = _SCREENING_ROUNDS if alternatives else _PILOT_ROUNDS
        own, *others = (
            self._pilot(s, rounds, self.seconds / 3 / (1 + len(alternatives))) for s in [self.surrogate, *alternatives]
        )
        sizes = tolerance_scales(*([own[param.name][k] for param in wrt] for k in range(2)))
        for param, size in zip(wrt, sizes):
            pilots = [other[param.name] for other in others if other]
            for direction in directions(param, self.params[param.name], own[param.name], pilots, self.rng):
                # A slope that happens to cancel is judged against the size that it would have with random signs.
                typical = math.sqrt(np.sum(np.square(size * direction.vector)))
                yield SequentialTest(
                    dataclasses.replace(direction, resolution=self.resolution), max(typical, least_slope)
                )

    def _pilot(self, s: Surrogate, rounds: int, seconds: float) -> dict[str, Pilot]:
        """Estimate the gradient of `s` roughly. The result is empty if `s` is an alternative that raises an error."""
        run = Replications(s.replicator(self.params, self.inputs, self._seed()))
        try:
            run.extend(2)
            start = time.monotonic()
            while run.moments.count < max(rounds * self.replications, 32) and time.monotonic() < start + seconds:
                run.extend(run.moments.count + self.replications)
            self.seconds -= time.monotonic() - start
        except Error:
            if s is self.surrogate:
                raise
            return {}
        means, errors = run.columns.by_name(run.moments.mean), run.columns.by_name(run.moments.stderr)
        return {name: Pilot(means[name], errors[name]) for name in means}

    # --- the evidence

    def _choose_steps(self, tests: list[SequentialTest]) -> None:
        for test in tests:
            test.direction.choose_step(*self._step_search_arguments(test))

    def _refine(self, test: SequentialTest) -> bool:
        """Search for a shorter step, and return whether there is one.

        This ignores the deadline, as no gradient may fail without it.
        """
        deadline, self.deadline = self.deadline, math.inf
        found = test.direction.refine(*self._step_search_arguments(test))
        self.deadline = deadline
        return found

    def _step_search_arguments(self, test: SequentialTest) -> tuple[CostFunction, np.ndarray, bool]:
        """Return the arguments of `Direction.choose_step` and `Direction.refine`.

        Where the cost can jump, one sample says little of how its mean bends, so more seeds are used.
        """
        seeds = self._step_seeds if test.direction.param.expr in self._discontinuous else self._step_seeds[:1]
        costs = functools.partial(self._costs, seeds)
        return costs, costs({}), self.exact

    @functools.cached_property
    def _step_seeds(self) -> list[int]:
        """The seeds whose samples choose the steps of all directions."""
        return [self._seed() for _ in range(1 if self.exact else -(-_STEP_SAMPLES // self.reference.samples))]

    def _gather(self, tests: list[SequentialTest], rtol: float) -> None:
        """Run rounds until all directions have passed with room to spare or can gain no more, or one has failed.

        The interim analyses come at powers of two.
        """
        active = [test for test in tests if test.direction.step]
        passed: set[SequentialTest] = set()
        while active:
            urgent = [test for test in active if test not in passed] or active
            self._round(urgent)
            for test in [x for x in urgent if x.rounds >= FIRST_ANALYSIS and x.rounds.bit_count() == 1]:
                rare_event_bound = self._rare_event_bound(test)
                finding = test.judge(rare_event_bound, rtol, len(tests))
                (passed.add if finding.verdict == PASSED else passed.discard)(test)
                if finding.verdict == FAILED:
                    if not self._refine(test):
                        return
                    test.restart()
                elif finding.verdict == PASSED and finding.bound <= _TARGET * rtol:
                    active.remove(test)
                elif finding.note.startswith(SHARP_BEND) or test.bends(_TARGET * rtol):
                    if test.direction.step > test.direction.finest_step:
                        passed.discard(test)
                        test.shorten()
                    else:
                        active.remove(test)
                elif math.isfinite(finding.bound) and test.has_converged(rare_event_bound, _TARGET * rtol):
                    active.remove(test)

    def _round(self, tests: list[SequentialTest]) -> None:
        """Sample the gradient and the reference anew, and add them to each test."""
        seed = self._seed()
        costs = functools.partial(self._costs, [seed])
        centre = costs({})
        self.cost_range = max(self.cost_range, np.ptp(centre))
        if self.paired:
            gradient = self.surrogate.grad(self.params, self.inputs, seed)
        else:
            gradient = self._mean_gradient(self.replicator)
        for test in tests:
            test.add(gradient, costs, centre, self.exact)

    def _mean_gradient(self, replicator: Replicator) -> dict[str, np.ndarray]:
        """Return the mean gradient over one round of replications."""
        return columns_of(replicator.programs).by_name(replicator.sums(self.replications)[1].centre)

    def _rare_event_bound(self, test: SequentialTest) -> float:
        """Return what events could add to the slope, if they are too rare for the rounds so far to have shown them."""
        if not test.rounds:
            return 0.0
        direction, reference = test.direction, self.reference
        if isinstance(reference, SampledReference):  # jumps that no step has crossed
            crossings = test.rounds * reference.samples * 2 * direction.step
            misses_jumps = direction.param.expr in self._discontinuous and not test.sees_jumps
            return _RARE_COUNT * self.cost_range / crossings if misses_jumps else 0.0
        if self.fixed[direction.param.name][direction.vector != 0].all():
            return 0.0
        costs, weights = reference.outcomes(self.params, self.inputs)
        mean = np.mean(costs * weights)

        def centred(moved: dict[str, np.ndarray]) -> np.ndarray:
            costs, weights = reference.outcomes(self.params | moved, self.inputs)
            return (costs - mean) * weights

        found, order = direction.differences(centred, centred({})), np.argsort(weights)
        samples = test.rounds * self.replications * self.surrogate.samples
        rarest = order[np.cumsum(weights[order]) / len(order) * samples < _RARE_COUNT]
        return math.inf if found is None else np.abs(found[0][rarest]).sum() / len(order)

    @functools.cached_property
    def _discontinuous(self) -> set[Expr]:
        """The expressions whose change can make a sample's cost jump, although its noise stays the same."""
        plan, truth = self.surrogate.programs.plan, self.true_graph
        detached = (node.expr for node, x in plan.choices.items() if x.estimator.biased or not x.estimator.pathwise)
        before = plan.request.graph.flow.upstream([*detached, *plan.facts.smoothness.solved])
        nodes = (truth.nodes[node.name].expr for node in plan.request.graph.nodes.values() if node.expr in before)
        return truth.flow.upstream([*nodes, *continuity_assumptions(truth)])

    # --- what the samples cannot have shown

    def _hidden_event(self, tests: list[SequentialTest], findings: list[Finding]) -> str | None:
        """Return a note if a steep function or a rare event makes a sampled reference untrustworthy."""
        rounds = max((test.rounds for test in tests), default=0)
        if self.exact or not rounds:
            return None
        graph, programs = self.true_graph, self.surrogate.programs
        terms = split_terms([graph.stacked[cost] for cost in self.costs], graph.random)
        watched = CostTerms(graph, terms, self.surrogate.signature.wrt, programs.backend)
        failures = [(test, finding) for test, finding in zip(tests, findings) if finding.verdict == FAILED]
        saturation = columns_of(programs).saturation(self.arguments)
        return (
            saturation.diagnostic(rounds * self.replications * self.surrogate.samples)
            or RareEventMonitor(watched, self.arguments).diagnostic(rounds * self.reference.samples)
            or (_RARE_OUTCOME if failures and not self._fails_without_marginalisation(failures, rounds) else None)
        )

    def _fails_without_marginalisation(self, failures: list[tuple[SequentialTest, Finding]], rounds: int) -> bool:
        """Return whether a failure persists when the nodes that the gradient marginalises are sampled too.

        Marginalising counts outcomes that may be too rare for a sampled reference, which would then be the one at
        fault.
        """
        sampled = without_marginalisation(self.surrogate)
        if sampled is None:
            return True
        try:
            sampled.grad(self.params, self.inputs)
        except Error:  # The score is refused where a probability is 0.
            return True
        replicator, along = sampled.replicator(self.params, self.inputs, self._seed()), Moments()
        deadline = max(self.deadline, time.monotonic() + self.seconds / 4)
        while along.count < _PATIENCE * rounds and (along.count < FIRST_ANALYSIS or time.monotonic() < deadline):
            gradient = self._mean_gradient(replicator)
            along.add(np.array([[test.along(gradient) for test, _ in failures]]))
            if along.count >= FIRST_ANALYSIS and any(
                abs(mean - x.reference) > max(_CLEAR * math.hypot(error, x.stderr), abs(mean - x.gradient))
                for mean, error, (_, x) in zip(along.mean, along.stderr, failures)
            ):
                return True
        return False


def _is_finite(reference: EnumeratedReference, params: Values, inputs: Values) -> bool:
    """Return whether all outcomes can be evaluated. One that cannot happen may break a requirement."""
    try:
        return bool(np.isfinite(reference(params, inputs, 0)).all())
    except NumericalError:
        return False
