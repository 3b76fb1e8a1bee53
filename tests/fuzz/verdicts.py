"""Judges one program: right, refused, or an AssertionError."""

import itertools
import warnings
from unittest.mock import patch

import numpy as np

import scg
from scg.compiler.estimation import alternatives, features
from scg.compiler.thresholds import coupled, windows
from scg.distributions import count_couplings
from tests.fuzz import generator
from tests.fuzz.families import family_of
from tests.fuzz.graphs import Declaring, Forcing
from tests.fuzz.methods import methods_of
from tests.fuzz.operations import weights
from tests.fuzz.programs import ROWS, Apply, Draw, Loop, draws_in, parameters, walk
from tests.fuzz.rows import Hazard
from tests.fuzz.truth import Truth
from tests.support import verify_stages
from tests.tunings import force

MOST_FORCED_CALLS = 64
SAMPLES, FEWEST_CALLS, MOST_CALLS, RETEST_EFFORT = 50_000, 20, 4000, 16


class Biased(AssertionError):
    pass


def along(gradient, direction):
    return sum(np.vdot(gradient[name], value) for name, value in direction.items())


def derivative(s, order, direction, **options):
    return s.grad(**options) if order == 1 else s.hvp(direction, **options)


def surrogate(program, graph, samples, **settings):
    """The graph's surrogate, with the tuning that the program forces, if any."""
    s = scg.surrogate(graph, samples, **{"sampling": program.sampling, **settings})
    if not program.is_forced:
        return s
    free = [node.name for node in s.graph.stochastic if node.estimator is None and node.baseline.is_default]
    scored = frozenset(name for k, name in enumerate(free) if program.scored >> k & 1)
    return force(s, 0.7, program.order, critics=True, scored=scored)


def exact_expectation(program, truth, direction):
    """The estimator's mean over all outcomes, or None if there are too many.

    An estimator that evaluates the costs again draws more than the outcomes, so it can only be sampled.
    """
    draws = draws_in(program.statements)
    plain = not truth.dimensions and all(
        draw.estimator in (None, "score") and family_of(draw.family).by_inversion for draw in draws
    )
    if not (draws and plain):
        return None
    possible = truth.choices[truth.run(truth.params, truth.choices, None).probability > 0]
    outcomes = len(possible)
    if outcomes > MOST_FORCED_CALLS:
        return None
    samples = 2 if program.samples > 1 and outcomes * (outcomes + 1) // 2 <= MOST_FORCED_CALLS else 1
    world = truth.run(truth.params, possible, None)
    noise = np.concatenate([u.reshape(outcomes, -1) for u in world.noise], 1)
    forcing = Forcing(program, samples, noise.shape[1])
    s, places = surrogate(program, forcing.graph, samples, sampling="iid", backend="autograd"), forcing.places()
    s = s if program.is_forced else force(s, 0.0, program.order)  # A pilot would read the noise, and fit to it.
    derivative(s, program.order, direction, inputs=places)  # so that moving averages hold something
    mean = 0.0
    for group in map(list, itertools.combinations_with_replacement(range(outcomes), samples)):
        gradient = derivative(s, program.order, direction, inputs=places | {"noise": noise[group]}, seed=0)
        mean += len(set(group)) * world.probability[group].prod() * along(gradient, direction)
    return mean


def sampled_expectation(s, order, direction, effort):
    calls = effort * min(max(SAMPLES // s.samples, FEWEST_CALLS), MOST_CALLS)
    draws = np.array([along(derivative(s, order, direction), direction) for _ in range(calls)])
    return draws.mean(), draws.std(ddof=1) / np.sqrt(calls)


def assert_agrees(s, reference, order, direction, expected):
    if order == 1:
        value, found = s.value_and_grad(seed=1)
        np.testing.assert_allclose(value, reference.value(seed=1), rtol=1e-9, atol=1e-10)
    else:
        found = s.hvp(direction, seed=1)
    for name in found:  # second derivatives of a gamma draw are differences, which magnify rounding
        np.testing.assert_allclose(found[name], expected[name], rtol=1e-8 if order == 1 else 1e-6, atol=1e-9)


def may_refuse(program, truth, error):
    """Whether the program holds something for which that error is right."""
    if isinstance(error, scg.NumericalError):
        return truth.is_singular()
    hazards = set()
    for statement in walk(program.statements):
        match statement:
            case Apply(op):
                hazards.add(ROWS[op].hazard)
            case Draw(family):
                hazards.add(family_of(family).hazard)
            case Loop(until=True):
                hazards.add(Hazard.JUMP)
    return bool(hazards - {None, Hazard.KINK if program.order == 1 else None})


def coupling_in_short_loops(judge):
    """Most programs take coupled alternatives and couple their counts, though they are too small to need it."""

    def patched(program, *args, **options):
        sizes = {"LANES": 1 + program.samples % 2, "MOST_EXACT": 0 if program.stride == 1 else 32}
        with patch.multiple(alternatives, **sizes), patch.object(count_couplings, "LEAST_VARIANCE", 0.3):
            return judge(program, *args, **options)

    return patched


@coupling_in_short_loops
def judge(program, exact_only=False, with_jax=False, methods=None):
    """Returns "exact", "sampled", "no truth", or the error with which the graph was rightly refused.

    `methods` is a counter, to which it adds the variance reductions of the gradients that were sampled.
    """
    truth = Truth(program, parameters(program))
    if truth.is_unstable:
        return "no truth"
    try:
        # Graphs this small would never need to pick among their surfaces, fill a window, or sum a critic's features.
        with (
            patch.multiple(coupled, PICKS=3, _PICKS_AFTER_WINDOWS=2),
            patch.object(windows, "WINDOW", 2),
            patch.object(features, "_MOST_PER_ARRAY", 8 if program.mask_is_input else 1),
        ):
            return compare(program, truth, exact_only, with_jax, methods)
    except (scg.BiasError, scg.NumericalError) as error:
        if program.scored and (isinstance(error, scg.BiasError) or may_refuse(program, truth, error)):
            # The score function does not suit every draw, and no pilot would have chosen it then.
            return judge(program._replace(scored=0), exact_only, with_jax, methods)
        if may_refuse(program, truth, error):
            return error
        raise


def compare(program, truth, exact_only, with_jax, methods):
    # No two elements move alike, so that ties come apart.
    direction = {"a": np.array(0.8), "b": 1.5 + 0.7 * weights(*program.shape)}
    graph = Declaring(program, program.samples).graph
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The gradient in .* is zero")
        reference = surrogate(program, graph, program.samples, backend="autograd")
        expected = derivative(reference, program.order, direction, seed=1)
        exact = exact_expectation(program, truth, direction)
        if exact_only and exact is None:
            return "no truth"
        slope, doubt = truth.slope(direction)
        if exact is not None and not abs(exact - slope) <= 10 * doubt + 1e-6 * (1 + abs(slope)):
            raise Biased(f"the estimator's exact mean is {exact}, but the gradient is {slope}")
        if exact_only:
            return "exact"

        verify_stages(reference, program.order, ("loss", "hoisted", "packed", "simplified"))
        s, *others = (
            surrogate(program, graph, program.samples, seed=0, backend=backend)
            for backend in ("native", "jax")[: 1 + with_jax]
        )
        for compiled in (s, *others):
            assert_agrees(compiled, reference, program.order, direction, expected)

    # A first look at three standard errors; what fails it is judged at five, on 16 times the fresh samples.
    mean, error = sampled_expectation(s, program.order, direction, 1)
    if not abs(mean - slope) <= 3 * np.hypot(error, doubt) + 1e-6:
        (mean, error), (slope, doubt) = (
            sampled_expectation(s, program.order, direction, RETEST_EFFORT),
            truth.slope(direction, RETEST_EFFORT),
        )
        # Differences that disagree by more than their value have not resolved the function, so they bound nothing.
        if doubt < 1 + abs(slope) and not abs(mean - slope) <= 5 * np.hypot(error, doubt) + 1e-6:
            raise Biased(f"the estimator's mean is {mean} ± {error}, but the gradient is {slope} ± {doubt}")
    if doubt > 0.05 * (1 + abs(slope)):
        return "no truth"
    if methods is not None:
        methods.update(methods_of(s, program.order))
    return "sampled" if exact is None else "exact"


def fuzz(check, graphs, seed, all_scored=False, only=None):
    """Calls `check` on random programs. A failure is reported with its program."""
    for number in range(graphs):
        program = generator.program(seed, number, all_scored, only)
        try:
            check(program)
        except Exception as error:
            error.add_note(f"Graph {number} of seed {seed}: {program}")
            raise
