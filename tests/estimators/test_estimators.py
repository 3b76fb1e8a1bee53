"""Measure-valued derivatives, DisARM, REBAR, the relaxations, VIMCO and analytic entropies."""

import itertools

import numpy as np
import pytest
from scipy import integrate, special, stats

import scg
from tests.support import DTYPES, assert_mean, assert_unbiased, compiled, gradients, slope

COSTS = {"square": np.square, "bump": lambda x: np.exp(-(x**2)), "wave": lambda x: np.cos(5 * x)}
VARIANCES = [  # for x ~ N(1, 1), by quadrature: score, pathwise, measure-valued
    ("square", "loc", (30, 4, 1.093)),
    ("square", "scale", (136, 12, 8)),
    ("bump", "loc", (0.1758, 0.2117, 0.01257)),
    ("wave", "loc", (0.5, 12.5, 0.2957)),
]


@pytest.mark.parametrize(("cost", "name", "variances"), VARIANCES)
def test_the_variances_of_mohamed_et_al(cost, name, variances):
    for estimator, variance in zip(("score", "pathwise", "measure_valued"), variances):
        g, ones = scg.Graph(), np.ones(2 * 10**6)  # each element is one sample
        x = g.stochastic("x", scg.Normal(g.param("loc", ones), g.param("scale", ones)), None, estimator, None)
        g.cost("c", COSTS[cost](x))
        assert scg.surrogate(g, samples=1, wrt=[name]).grad(seed=0)[name].var() == pytest.approx(variance, rel=0.03)


@pytest.mark.parametrize("through", [lambda f, x: f(x), lambda f, x: scg.blackbox(f, x, vectorized=True)])
def test_measure_valued_through_a_jump_and_a_black_box(through):
    def build(g, t):
        x = g.stochastic("x", scg.Normal(t, 1 + t), (3,), "measure_valued")
        g.cost("c", through(lambda x: x.sum(-1) > 0.5, x))

    assert_unbiased(build, lambda t: stats.norm.sf(0.5, 3 * t, np.sqrt(3) * (1 + t)))


def test_measure_valued_in_a_loop_that_stops():
    def build(g, t):
        def step(clock, _):
            g.cost("c", 1.0)
            return clock + g.stochastic("gap", scg.Exponential(t), estimator="measure_valued"), None

        g.scan(step, 0.0, length=25, until=lambda clock: clock > 2)

    assert_unbiased(build, lambda t: 2 * t + 1, 1.5, samples=64)


@pytest.mark.parametrize("estimator", ["measure_valued", "enumerate", "disarm"])
def test_a_black_box_with_state_cannot_be_run_again(estimator):
    def build(g, t):
        b = g.stochastic("b", scg.Bernoulli(logits=t), estimator=estimator)
        g.cost("c", scg.blackbox(lambda seen, b: seen.append(b) or sum(seen), b, state=list))

    with pytest.raises(scg.BiasError, match="cannot be rewound"):
        compiled(build).grad()


@pytest.mark.parametrize("estimator", ["measure_valued", "disarm", "rebar"])
def test_an_estimator_is_refused_for_other_distributions(estimator):
    with pytest.raises(scg.BiasError, match="it is only for"):
        compiled(lambda g, t: g.cost("c", g.stochastic("x", scg.Uniform(0, t), estimator=estimator))).grad()


def three_coins(estimator, **settings):
    def build(g, t):
        g.cost("c", (g.stochastic("b", scg.Bernoulli(logits=t), (3,), estimator, **settings).sum() - 0.6) ** 2)

    return build, lambda t: 3 * special.expit(t) * special.expit(-t) + (3 * special.expit(t) - 0.6) ** 2


def by_hand(estimator, t=0.3):
    """One gradient in each row, as in the papers. REBAR has a temperature of ½, and z̃ = z."""
    u, p = np.random.default_rng(0).random((10**6, 3)), special.expit(t)
    b, twin = 1.0 * (u < p), 1.0 * (1 - u < p)

    def cost(x):
        return (x.sum(1, keepdims=True) - 0.6) ** 2

    if estimator == "disarm":
        return (0.5 * (cost(b) - cost(twin)) * (b - twin) * max(p, 1 - p)).sum(1)
    soft = special.expit(2 * (t - special.logit(u)))
    given_b = np.where(b, p * (1 - u / p) / (1 - u), (1 - p) * (1 - (1 - u) / (1 - p)) / u)  # dz̃ / dt
    slopes = 2 * (soft.sum(1, keepdims=True) - 0.6) * 2 * soft * (1 - soft) * (1 - given_b)
    return ((cost(b) - cost(soft)) * (b - p) + slopes).sum(1)


@pytest.mark.parametrize("estimator", ["disarm", "rebar"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_as_quiet_as_by_hand(estimator, dtype):
    build, mean = three_coins(estimator, baseline=None)
    draws, theirs = gradients(compiled(build, dtype=dtype, samples=1), 40_000), by_hand(estimator)
    assert_mean(theirs, slope(mean, 0.3))
    assert_mean(draws, slope(mean, 0.3))
    assert_mean((draws - slope(mean, 0.3)) ** 2, theirs.var())


@pytest.mark.parametrize("estimator", ["disarm", "rebar", "measure_valued"])
def test_infinite_logits(estimator):
    def build(g, t):
        b = g.stochastic("b", scg.Bernoulli(logits=t + np.array([0, -np.inf, np.inf, 800])), estimator=estimator)
        g.cost("c", b.sum() ** 2)

    assert_unbiased(build, lambda t: 4 + 5 * special.expit(t))


def test_rebar_leaves_out_the_terms_that_jump():
    def build(g, t):
        z = g.stochastic(
            "z", scg.OneHotCategorical(logits=t * np.array([0, 1, 0]) + [0, 0, -np.inf]), estimator="rebar"
        )
        g.cost("c", (z[1] > 0.3) + z[1] ** 3 + g.stochastic("n", scg.Poisson(1 + z[1])))

    assert_unbiased(build, lambda t: 3 * special.expit(t))


def test_rebar_leaves_out_a_cholesky_factor():
    def build(g, t):
        rows = scg.array([[g.stochastic("b", scg.Bernoulli(logits=t), estimator="rebar") - 0.4, 0.0], [1.0, 1.0]])
        g.cost("c", np.linalg.cholesky(rows @ rows.T)[1, 0])  # the sign of b − 0.4

    assert_unbiased(build, lambda t: 2 * special.expit(t))


WORTH = np.array([1.0, -2.0, 0.5, 7.0])


def relaxed(estimator, classes):
    def build(g, t):
        logits = t * WORTH + np.array([0, 0, 0, -np.inf])
        d = scg.OneHotCategorical(logits=logits) if classes else scg.Bernoulli(logits=logits)
        g.cost("c", g.stochastic("z", d, estimator=estimator(g)) @ WORTH)

    def mean(t):
        return (special.softmax if classes else special.expit)(t * WORTH[:3]) @ WORTH[:3]

    return build, mean


@pytest.mark.parametrize("classes", [False, True])
@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_cold_gumbel_softmax_is_nearly_unbiased(classes, hard, dtype):
    build, mean = relaxed(lambda g: scg.GumbelSoftmax(g.param("temperature", 0.005), hard), classes)
    assert_unbiased(build, mean, samples=20_000, dtype=dtype)
    s = compiled(build, dtype=dtype, samples=1000)
    assert np.isin(s.sample()["z"], (0, 1)).all() == hard
    assert s.estimator("z") == "gumbel_softmax" and "biased by design" in str(s)


def test_a_warm_one_has_the_gradient_of_its_relaxed_cost():
    def build(g, t):
        g.cost("c", g.stochastic("b", scg.Bernoulli(logits=t), estimator=scg.GumbelSoftmax(2.0)))

    assert_unbiased(build, lambda t: integrate.quad(lambda u: special.expit((t + special.logit(u)) / 2), 0, 1)[0])


@pytest.mark.parametrize("classes", [False, True])
def test_straight_through_is_exact_for_a_linear_cost(classes):
    build, mean = relaxed(lambda g: scg.StraightThrough(), classes)
    s = compiled(build)
    assert s.grad()["t"] == pytest.approx(slope(mean, 0.3)) and np.isin(s.sample()["z"], (0, 1)).all()


def test_a_relaxation_checks_its_arguments():
    with pytest.raises(scg.GraphError, match="only for Bernoulli, OneHotCategorical"):
        compiled(lambda g, t: g.stochastic("z", scg.Poisson(t), estimator=scg.StraightThrough()))
    with pytest.raises(scg.NumericalError, match="temperature"):
        compiled(relaxed(lambda g: scg.GumbelSoftmax(g.input("temperature", 0.0)), True)[0]).grad()


@pytest.mark.parametrize("samples", [1, 4])
def test_an_importance_weighted_bound_gets_a_baseline_per_draw(samples):
    offsets = np.array([50.0, -30.0])

    def bound(baseline):
        def build(g, t):
            q = scg.Bernoulli(logits=t)
            z = g.stochastic("z", q, (2, 5), baseline=baseline, estimator="score")
            log_weights = offsets[:, None] + 1.5 * z - q.log_prob(z)
            g.cost("bound", -np.mean(scg.logsumexp(log_weights, 1) - np.log(5)))

        return build

    def mean(t):
        z, p = np.array(list(itertools.product((0, 1), repeat=5))), special.expit(t)
        return -stats.bernoulli.pmf(z, p).prod(1) @ special.logsumexp(1.5 * z - stats.bernoulli.logpmf(z, p), 1)

    s = compiled(bound("auto"), samples=samples)
    draws = gradients(s, 20_000)
    assert assert_mean(draws, slope(mean, 0.3)) < 0.01 and "VIMCO" in str(s)
    assert draws.var() < gradients(compiled(bound(None), samples=samples), 1000).var() / 100


def test_a_dominant_or_impossible_draw_does_not_spoil_it():
    def build(g, t):
        z = g.stochastic("z", scg.Bernoulli(logits=t), (3,))
        g.cost("c", scg.logsumexp(np.where([True, True, False], 900 * z, -np.inf)))

    assert_unbiased(
        build, lambda t: 900 * (1 - special.expit(-t) ** 2) + np.log(2) * (1 - 2 * special.expit(t) * special.expit(-t))
    )


@pytest.mark.parametrize(
    "make", [lambda t: scg.Gamma(t, 2), lambda t: scg.Geometric(probs=t), lambda t: scg.Beta(t, 2)]
)
def test_an_entropy_stands_in_for_a_sampled_log_prob(make):
    s = compiled(lambda g, t: g.cost("c", t * make(t).log_prob(g.stochastic("x", make(t), (3,)))))
    assert s.grad()["t"] == pytest.approx(slope(lambda t: -3 * t * make(t).entropy(), 0.3)) and "entropy" in str(s)


def test_but_not_where_the_sample_cancels_the_prior():
    def build(g, t):
        q = scg.Geometric(probs=t)
        z = g.stochastic("z", q)
        g.cost("c", q.log_prob(z) - scg.Geometric(probs=0.3).log_prob(z))

    assert abs(compiled(build).grad()["t"]) < 1e-12


def test_bounds_within_a_loop_get_their_baselines_too():
    def build(g, t):
        def step(carry, _):
            g.cost("c", scg.logsumexp(np.log1p(g.stochastic("z", scg.Bernoulli(probs=t), (2,)))))
            return carry, None

        g.scan(step, 0.0, length=3)

    assert_unbiased(build, lambda t: 3 * stats.binom.pmf(range(3), 2, t) @ np.log([2, 3, 4]))
    assert "VIMCO" in str(compiled(build))


def test_a_black_box_after_a_bound_runs_once_per_sample():
    def build(g, t):
        bound = scg.logsumexp(g.stochastic("z", scg.Bernoulli(logits=t), (3,)))
        g.cost("c", scg.blackbox(lambda x: calls.append(x) or x, bound))

    calls = []
    compiled(build, samples=10).grad()
    assert len(calls) == 10


def test_rebar_with_a_masked_outcome_in_its_own_log_prob():
    def build(g, t):
        q = scg.Bernoulli(logits=t + np.array([0, -np.inf]))
        g.cost("c", q.log_prob(g.stochastic("b", q, estimator="rebar")))

    assert_unbiased(build, lambda t: -stats.bernoulli.entropy(special.expit(t)), 1.0)
