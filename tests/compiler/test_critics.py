"""Critics, and the score function for steep draws. The gradient's mean must not depend on any coefficient."""

import numpy as np
import pytest
from scipy import special

import scg
from tests.support import assert_mean, compiled, gradients, slope
from tests.tunings import force

NODES, WEIGHTS = special.roots_hermitenorm(60)
WEIGHTS = WEIGHTS / WEIGHTS.sum()
SCALES = np.array([1.0, 0.0, 2.0])


def forced(build, at=0.3, scored="", samples=2048):
    s = compiled(build, at, samples=samples, sampling="iid", backend="autograd")
    return force(s, 0.5, critics=True, scored=frozenset(scored))


def branching(g, t, length=3, shape=(), **options):
    def step(n, _):
        born = g.stochastic("k", scg.Poisson(t * (1 + n)), shape, **options)
        g.cost("c", 1.0 * born)
        return 1.0 * born, None

    g.scan(step, np.zeros(shape), length=length)


def mean_of_branching(t, length=3):
    return sum((length - k) * t ** (k + 1) for k in range(length))


def until_a_success(g, t, length=None):
    def step(_, __):
        g.cost("c", t)
        return g.stochastic("k", scg.Poisson(3 * t)), None

    g.scan(step, 0, length=length, until=lambda k: k > 0)


def two_draws(g, t):
    """The second draw follows the first, and each subtracts the other's surprise."""

    def step(total, _):
        first = g.stochastic("k", scg.Poisson(t))
        return total + g.stochastic("j", scg.Poisson(t * first)), None

    g.cost("c", g.scan(step, 0.0, length=2)[0] ** 2)


def classes(g, t):
    worth = scg.take(
        np.array([1.0, 2.0, 4.0]), g.stochastic("k", scg.Categorical(probs=np.stack([t, t, 1 - 2 * t])), 2)
    )
    g.cost("c", worth.prod())


def nested(g, t):
    g.scan(lambda x, _: (x, branching(g, t)), 0.0, length=2)


@pytest.mark.parametrize(
    ("build", "mean"),
    [
        (branching, mean_of_branching),
        (lambda g, t: branching(g, t, shape=2), lambda t: 2 * mean_of_branching(t)),
        (nested, lambda t: 2 * mean_of_branching(t)),
        (lambda g, t: until_a_success(g, t, 3), lambda t: t * (1 + np.exp(-3 * t) + np.exp(-6 * t))),
        (until_a_success, lambda t: t / (1 - np.exp(-3 * t))),
        (two_draws, lambda t: 2 * (t**2 + t**3) + 4 * t**4),
        (classes, lambda t: (4 - 5 * t) ** 2),
    ],
)
def test_any_coefficients_keep_the_mean(build, mean):
    s = force(compiled(build, samples=4096, sampling="iid"), 0.5, critics=True, scored=frozenset("k"))
    assert "a critic fitted on" in str(s)
    truth = slope(mean, 0.3)
    assert assert_mean(gradients(s, 60), truth) < 0.02 * max(abs(truth), 1)


def test_a_fitted_critic_lowers_the_variance():
    def drawn(**options):
        return gradients(compiled(lambda g, t: branching(g, t, 20, **options), at=0.8, samples=64), 30)

    fitted, plain = drawn(), drawn(estimator="score")
    assert_mean(fitted, slope(lambda t: mean_of_branching(t, 20), 0.8))
    assert fitted.var() < 0.2 * plain.var()


@pytest.mark.parametrize("options", [{"estimator": "score"}, {"baseline": 2.0}, {"baseline": None}])
def test_a_chosen_estimator_or_baseline_gets_no_critic(options):
    assert "critic" not in str(forced(lambda g, t: branching(g, t, **options)))


def test_a_stage_prints_with_its_critic():
    assert "coefficients_critic_0" in forced(branching).stage("loss")


def cold(x):
    """The compiler suspects it for its gain, but its mean is easy to find."""
    return np.tanh(20 * (0.05 * x))


def mean_of(function):
    return lambda t: np.sum(WEIGHTS @ function(t, NODES[:, None]))


def in_slices(g, t):
    z = g.stochastic("z", scg.Normal(0.0, 1.0), 2)
    g.cost("c", cold(1 + t * z[0]) * cold(z[1] - t))


def standard(function, shape=()):
    return lambda g, t: g.cost("c", function(t, g.stochastic("z", scg.Normal(0.0, 1.0), shape)))


@pytest.mark.parametrize(
    ("function", "shape", "at"),
    [
        (lambda t, z: cold(t + z), (), 0.3),
        (lambda t, z: cold((1 - z) / (1 + t)) + t * np.cos(z), (), 0.3),
        (lambda t, z: cold(t + (1 + t) * SCALES * z), 3, 0.3),
        (lambda t, z: cold(0.5 + t + t * z), (), 0.0),
    ],
)
def test_a_steep_draw_is_scored_after_its_shift_and_scale_even_if_that_is_zero(function, shape, at):
    s = forced(standard(function, shape), at, "z")
    assert s.estimator("z") == "score" and "too steep" in str(s)
    assert assert_mean(gradients(s, 30), slope(mean_of(function), at)) < 0.02


def test_each_slice_of_a_steep_draw_has_its_own_shift_and_scale():
    first, second = mean_of(lambda t, z: cold(1 + t * z)), mean_of(lambda t, z: cold(z - t))
    assert assert_mean(gradients(forced(in_slices, scored="z"), 30), slope(lambda t: first(t) * second(t), 0.3)) < 0.02


def test_a_matrix_product_of_the_same_size_is_no_scale():
    s = forced(standard(lambda t, z: cold((t + np.eye(2)) @ z + t), (2, 1)), scored="z")
    assert_mean(gradients(s, 30), slope(mean_of(lambda t, z: 2 * cold(t + np.hypot(t, 1 + t) * z)), 0.3))


@pytest.mark.parametrize("function", [lambda t, z: cold(t + z), lambda t, z: cold((1 + t) * z + 0.5) + t])
def test_a_steep_element_with_no_scale_of_its_own_keeps_its_derivative(function):
    s = forced(lambda g, t: g.cost("c", function(t, g.stochastic("z", scg.Normal(0.0, SCALES)))), scored="z")
    assert assert_mean(gradients(s, 30), slope(mean_of(lambda t, z: function(t, SCALES * z)), 0.3)) < 0.02


@pytest.mark.parametrize("shifted", [SCALES > 0, True])
def test_before_a_jump_such_an_element_must_not_move(shifted):
    def build(g, t):
        y = g.stochastic("z", scg.Normal(0.0, g.input("scales", SCALES))) + shifted * t
        g.cost("c", scg.blackbox(np.sin, y, like=y, vectorized=True))

    s = compiled(build, samples=2048, backend="autograd")
    if shifted is True:
        with pytest.raises(scg.BiasError, match="probability exactly 0"):
            s.grad()
    else:
        assert assert_mean(gradients(s, 30), np.cos(0.3) * (np.exp(-0.5) + np.exp(-2))) < 0.02


def test_a_log_normal_surprise_stays_within_reach_of_the_samples():
    def build(g, t):
        g.cost("c", np.log(g.stochastic("z", scg.LogNormal(t, 10.0))))

    assert assert_mean(gradients(forced(build, scored="z"), 30), 1.0) < 0.02


def test_before_a_jump_a_scale_that_is_zero_is_refused_only_if_it_moves():
    def build(g, t, scales):
        y = 0.5 + scales(t) * g.stochastic("z", scg.Normal(0.0, 1.0), 3)
        g.cost("c", scg.blackbox(np.sin, y, like=y, vectorized=True))

    s = compiled(lambda g, t: build(g, t, lambda t: t * SCALES), samples=2048, backend="autograd")
    assert assert_mean(gradients(s, 30), slope(mean_of(lambda t, z: np.sin(0.5 + t * SCALES * z)), 0.3)) < 0.05
    with pytest.raises(scg.BiasError, match="probability exactly 0"):
        compiled(lambda g, t: build(g, t, lambda t: t), at=0.0, backend="autograd").grad()
