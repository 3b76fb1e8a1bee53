"""Tails, underflow and infinite logits: where a clamp or a naive formula gives a wrong number."""

import math

import numpy as np
import pytest
from scipy import integrate, special, stats

import scg
from tests.families import FAMILIES
from tests.support import BACKENDS, DTYPES, assert_mean, assert_unbiased, compiled, evaluate, gradients, slope

both_dtypes = pytest.mark.parametrize("dtype", DTYPES)


def value_and_slope(function, at, dtype=np.float64):
    value, gradient = compiled(lambda g, t: g.cost("c", function(t)), at, dtype).value_and_grad()
    return value, gradient["t"]


def two_classes(cls, **others):
    return lambda x: cls(**others, logits=scg.array([0.0, x]))


# Each is one coin in disguise: how to make it from a logit, and its outcomes for failure and success.
COINS = {
    "Bernoulli": (lambda x: scg.Bernoulli(logits=x), 0, 1),
    "Binomial": (lambda x: scg.Binomial(1, logits=x), 0, 1),
    "Categorical": (two_classes(scg.Categorical), 0, 1),
    "OneHotCategorical": (two_classes(scg.OneHotCategorical), [1, 0], [0, 1]),
    "Multinomial": (two_classes(scg.Multinomial, total_count=1), [1, 0], [0, 1]),
}


@both_dtypes
@pytest.mark.parametrize("name", COINS)
def test_extreme_logits(name, dtype):
    make, failure, success = COINS[name]
    log_half, rare = -math.log(2), special.expit(-1)
    rows = [  # the function, then (logit, value, slope)
        (lambda x: make(x).log_prob(failure), [(0, log_half, -0.5), (800, -800, -1), (-800, 0, 0), (-np.inf, 0, 0)]),
        (lambda x: make(x).log_prob(success), [(0, log_half, 0.5), (800, 0, 0), (-800, -800, 1)]),
        (lambda x: make(x).entropy(), [(0, -log_half, 0), (800, 0, 0), (-800, 0, 0), (-np.inf, 0, 0)]),
        (lambda x: scg.kl(make(x), make(1.0)), [(800, -np.log1p(-rare), 0), (-np.inf, -np.log(rare), 0)]),
        (lambda x: scg.kl(make(0.0), make(x)), [(0, 0, 0), (800, 400 + log_half, 0.5), (-800, 400 + log_half, -0.5)]),
        (lambda x: scg.kl(make(-np.inf), make(x)), [(-np.inf, 0, 0), (800, 800, 1)]),
    ]
    for function, points in rows:
        s = compiled(lambda g, t, function=function: g.cost("c", function(t)), dtype=dtype)
        for logit, *truths in points:
            value, gradient = s.value_and_grad({"t": logit})
            np.testing.assert_allclose([value, gradient["t"]], truths, rtol=1e-6, atol=1e-6, err_msg=str(logit))
    assert make(-np.inf).log_prob(success) == -np.inf and scg.kl(make(-800.0), make(-np.inf)) == np.inf


@both_dtypes
@pytest.mark.parametrize(
    ("function", "at", "truths"),
    [
        (lambda x: scg.Geometric(logits=x).log_prob(3), -800, (-800, 1)),
        (lambda x: scg.Geometric(logits=x).log_prob(3), 800, (-2400, -3)),
        (lambda x: scg.Geometric(logits=x).entropy(), -800, (801, -1)),
        (lambda x: scg.Geometric(logits=x).entropy(), 800, (0, 0)),
        (lambda x: scg.kl(scg.Geometric(logits=x), scg.Geometric(logits=-800.0)), -799, (1 / math.e, 1 - 1 / math.e)),
        (lambda x: scg.NegativeBinomial(2, logits=x).log_prob(3), 800, (math.log(4) - 1600, -2)),
        (lambda x: scg.NegativeBinomial(2, logits=x).log_prob(0), -np.inf, (0, 0)),
        (lambda x: scg.Binomial(1000, logits=x).log_prob(1), -800, (math.log(1000) - 800, 1)),
        (lambda x: scg.Poisson(x).log_prob(1e8), 1e8, (-10.129279, 0)),
        (lambda x: scg.Poisson(x).log_prob(0), 0, (0, -1)),
        (lambda x: scg.Poisson(x).entropy(), 1e8, (0.5 * math.log(2e8 * math.pi * math.e), 0.5e-8)),
        (lambda x: scg.Binomial(2**40, logits=x).log_prob(2**39), 0, (-0.5 * math.log(2**39 * math.pi), 0)),
        (lambda x: scg.Gamma(2**40, x).log_prob(1), 2**40, (0.5 * math.log(2**39 / math.pi), 0)),
        (lambda x: scg.Gamma(x, 1).entropy(), 2**40, (0.5 * math.log(2**41 * math.pi * math.e), 2**-41)),
        (lambda x: scg.Beta(2**40, 2**40).log_prob(x), 0.5, (0.5 * math.log(2**42 / math.pi), 0)),
        (lambda x: scg.StudentT(1e15).log_prob(x), 3, (stats.norm.logpdf(3), -3)),
        (lambda x: scg.Cauchy(0, 1).log_prob(x), 1e30, (-math.log(math.pi * 1e60), -2e-30)),
        (lambda x: scg.VonMises(0, 2.0**40).log_prob(x), 2**-20, (0.5 * math.log(2**39 / math.pi) - 0.5, -(2**20))),
        (lambda x: scg.Logistic(0, 1).log_prob(x), -800, (-800, 1)),
        (lambda x: scg.Gamma(1, x).log_prob(0), 2, (math.log(2), 0.5)),
    ],
)
def test_extreme_arguments(function, at, truths, dtype):
    np.testing.assert_allclose(
        value_and_slope(function, at, dtype), truths, rtol=1e-7 if dtype == np.float64 else 2e-6, atol=1e-11
    )


def test_the_standard_deviation():
    assert scg.Gamma(4, 2).stddev == 1


def test_a_large_poisson_on_plain_float32():
    assert scg.Poisson(np.float32(1e8)).log_prob(np.float32(1e8)) == pytest.approx(-10.129279, abs=1e-6)


TINY = 0.001
UNDERFLOWING = {  # the distribution, a cost, and its mean
    "Gamma": (lambda t: scg.Gamma(t, 2), np.log, special.digamma),
    "root of a Gamma": (lambda t: scg.Gamma(t, 1), lambda x: x**TINY, lambda t: special.poch(t, TINY)),
    "Chi2": (scg.Chi2, np.log, lambda t: special.digamma(t / 2)),
    "InverseGamma": (lambda t: scg.InverseGamma(t, 2), np.log, lambda t: -special.digamma(t)),
    "Beta": (lambda t: scg.Beta(t, TINY), np.log, lambda t: special.digamma(t) - special.digamma(t + TINY)),
    "Beta near 1": (
        lambda t: scg.Beta(TINY, t),
        lambda x: np.log(1 - x),
        lambda t: special.psi(t) - special.psi(t + TINY),
    ),
    "Dirichlet": (
        lambda t: scg.Dirichlet(scg.array([t, TINY, TINY])),
        lambda x: np.log(x[0]),
        lambda t: special.digamma(t) - special.digamma(t + 2 * TINY),
    ),
    "Kumaraswamy": (lambda t: scg.Kumaraswamy(t, 1), np.log, lambda t: -1 / t),
    "Kumaraswamy near 1": (lambda t: scg.Kumaraswamy(1, t), lambda x: np.log1p(-x), lambda t: -1 / t),
    "Weibull": (lambda t: scg.Weibull(2, t), np.log, lambda t: -np.euler_gamma / t),
    "Pareto": (lambda t: scg.Pareto(2, t), np.log, lambda t: 1 / t),
}


@both_dtypes
@pytest.mark.parametrize("estimator", ["pathwise", "score"])
@pytest.mark.parametrize("name", UNDERFLOWING)
def test_concentrations_of_a_thousandth(name, estimator, dtype):
    make, cost, mean = UNDERFLOWING[name]
    assert_unbiased(
        lambda g, t: g.cost("c", cost(g.stochastic("x", make(t), estimator=estimator))), mean, TINY, dtype=dtype
    )


@both_dtypes
@pytest.mark.parametrize("name", UNDERFLOWING)
def test_their_own_log_prob_averages_to_the_entropy(name, dtype):
    make = UNDERFLOWING[name][0]

    def build(g, t):
        g.cost("c", -make(t).log_prob(g.stochastic("x", make(t))))

    assert_unbiased(build, lambda t: make(t).entropy(), TINY, dtype=dtype)


@both_dtypes
def test_a_class_drawn_from_underflowed_shares(dtype):
    def build(g, t):
        proportions = g.stochastic("shares", scg.Dirichlet(scg.array([t, 0.02])))
        g.cost("c", g.stochastic("z", scg.Categorical(probs=proportions)))

    assert_unbiased(build, lambda t: 0.02 / (t + 0.02), 0.01, samples=20_000, dtype=dtype)


@both_dtypes
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("side", [1, -1])
def test_a_normal_truncated_far_out(side, backend, dtype):
    def make(t):
        return scg.TruncatedNormal(t, 1, low=min(40 * side, 41 * side), high=max(40 * side, 41 * side))

    def moment(k):
        return integrate.quad(lambda u: u**k * np.exp(-40 * u - u * u / 2), 0, 1, epsabs=0)[0]

    assert make(0).mean == pytest.approx(side * 40.024969, abs=1e-6)
    s = compiled(lambda g, t: g.cost("c", g.stochastic("x", make(t))), 0.0, dtype, samples=1000, backend=backend)
    assert_mean(s.sample()["x"], side * 40.024969, rounding=0)
    variance = moment(2) / moment(0) - (moment(1) / moment(0)) ** 2
    assert make(0).variance == pytest.approx(variance) and assert_mean(gradients(s), variance) < 0.01 * variance


@both_dtypes
@pytest.mark.parametrize("form", ["node", "by hand", "scored"])
def test_a_saturated_tanh(form, dtype):
    def build(g, t):
        q = scg.TransformedDistribution(scg.Normal(t, 1), scg.TanhTransform())
        if form == "by hand":
            g.cost("c", q.log_prob(np.tanh(g.stochastic("x", q.base_dist))))
        else:
            g.cost("c", q.log_prob(g.stochastic("y", q, estimator="score" if form == "scored" else None)))

    s = compiled(build, 20.0, dtype, samples=4096)
    assert_mean([s.value() for _ in range(100)], 37.194767)
    assert assert_mean(gradients(s), 2.0) < 0.01


@both_dtypes
def test_a_squashing_correction_written_out(dtype):
    def build(g, t):
        y = np.tanh(g.stochastic("x", scg.Normal(t, 1)))
        g.cost("c", np.log(1 - y**2) + np.log1p(-scg.sigmoid(40 * t)) + np.log(1 + np.tanh(-t)))

    assert compiled(build, 30.0, dtype).grad()["t"] == pytest.approx(-44)


@pytest.mark.parametrize("estimator", ["pathwise", "score"])
def test_a_scale_below_the_rounding_of_its_loc(estimator):
    def build(g, t):
        q = scg.Normal(g.param("loc", 1e4), t)
        g.cost("c", q.log_prob(g.stochastic("x", q, estimator=estimator)))

    assert_unbiased(build, lambda t: -np.log(t), 1e-5, dtype=np.float32)


def test_rare_events_in_float32():
    s = compiled(
        lambda g, t: g.cost("c", g.stochastic("b", scg.Bernoulli(probs=t), 1000)), 3e-8, np.float32, samples=10**5
    )
    assert assert_mean([s.value() for _ in range(20)], 3e-5) < 1e-5


@pytest.mark.parametrize("name", ["Gamma", "Beta", "StudentT", "Weibull", "Pareto", "VonMises", "Poisson"])
def test_integer_arguments_count_as_floats(name):
    row = np.ceil(FAMILIES[name].rows[0]).astype(int)
    make = FAMILIES[name].ours
    for method in (lambda d: d.log_prob(1), lambda d: d.entropy(), lambda d: d.variance):
        as_floats = method(make(*row.astype(float)))
        assert method(make(*row.tolist())) == as_floats
        assert evaluate(lambda *nodes, method=method: method(make(*nodes)), *row) == pytest.approx(as_floats)


@pytest.fixture(scope="module")
def log_gammas():
    g = scg.Graph()
    g.cost("log", np.log(g.stochastic("x", scg.Gamma(g.param("a", np.ones(2000)), 1))))
    return scg.surrogate(g, 1)


@pytest.mark.parametrize("a", [1e-3, 0.3, 1.0, 4.0, 11.9, 12.0, 30.0, 1e3, 1e5])
def test_each_gamma_draw_moves_with_its_quantile(a, log_gammas):
    at = {"a": np.full(2000, a)}
    x, found = np.exp(log_gammas.sample(at, seed=0)["log"][0]), log_gammas.grad(at, seed=0)["a"]
    found, x = found[x > 1e-200], x[x > 1e-200]
    truth = slope(lambda b: np.log(stats.gamma.isf(stats.gamma.sf(x, a), b)), a)
    np.testing.assert_allclose(found, truth, rtol=1e-7)


@pytest.mark.parametrize("kappa", [0.0, 0.5, 5.0, 40.0, 1e4])
def test_each_angle_moves_with_its_quantile(kappa):
    g = scg.Graph()
    g.cost("c", g.stochastic("x", scg.VonMises(0, g.param("kappa", np.full(200, kappa)))))
    s = scg.surrogate(g, 1)
    mean_cos = special.i1e(kappa) / special.i0e(kappa)

    def moves(x):
        return integrate.quad(lambda t: (mean_cos - np.cos(t)) * np.exp(kappa * (np.cos(t) - np.cos(x))), 0, x)[0]

    np.testing.assert_allclose(s.grad(seed=0)["kappa"], [moves(x) for x in s.sample(seed=0)["x"][0]], rtol=1e-7)


def test_an_angle_that_wraps_is_scored():
    def build(g, t):
        g.cost("c", g.stochastic("x", scg.VonMises(t, 1.0)))

    assert compiled(build).estimator("x") == "score"
    density = stats.vonmises(1.0).pdf
    assert_unbiased(build, lambda t: integrate.quad(lambda x: x * density(x - t), -np.pi, np.pi)[0], 2.5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda t: scg.Binomial(t, probs=0.5), "must be a whole number"),
        (lambda t: scg.Gamma(-t, 1), r"`concentration` of Gamma must be in \[0, inf\)"),
        (lambda t: scg.Geometric(probs=0 * t), "`probs` of Geometric"),
        (lambda t: scg.TruncatedNormal(low=t, high=-t), "`high - low`"),
        (lambda t: scg.TransformedDistribution(scg.Normal(0, 1), scg.AffineTransform(0, 0 * t)), "AffineTransform"),
        (lambda t: scg.MixtureSameFamily(scg.Categorical(probs=[1]), scg.Poisson(scg.array([-t]))), "`rate`"),
    ],
)
def test_arguments_outside_their_domain(make, message):
    with pytest.raises(scg.NumericalError, match=message):
        make(0.3)
    with pytest.raises(scg.NumericalError, match=message):
        compiled(lambda g, t: g.stochastic("x", make(t))).sample()


@pytest.mark.parametrize("name", ["Gamma", "StudentT", "VonMises", "Poisson", "Binomial", "NegativeBinomial"])
@pytest.mark.parametrize("backend", BACKENDS)
def test_no_argument_keeps_a_sampler_going_for_ever(name, backend):
    hard = [np.nan, np.inf, -np.inf, -1.0, 0.0, 5e-324, 1 - 1e-16, 1e15, 1e308]
    grids = np.meshgrid(*[hard] * len(FAMILIES[name].rows[0]))
    g = scg.Graph()
    g.stochastic("x", FAMILIES[name].ours(*(g.input(f"{k}", grid) for k, grid in enumerate(grids))))
    with pytest.raises(scg.NumericalError):
        scg.surrogate(g, backend=backend).sample()


@pytest.mark.parametrize(
    "function",
    [
        lambda t: np.log((1 - np.exp(3 * t)) / (1 - np.exp(t))),
        lambda t: np.sqrt((1 - np.exp(t)) / -t),
        lambda t: ((1 - np.exp(t)) ** np.array([2.0, 3.0])).sum(),
        lambda t: np.log(-t * np.exp(t) * -2),
        lambda t: (-np.exp(t)) ** np.array([3.0]) @ np.ones(1),
    ],
)
def test_negative_factors_survive_cancellation(function):
    assert value_and_slope(function, 0.5) == pytest.approx((function(0.5), slope(function, 0.5)))


@both_dtypes
def test_a_coin_from_a_saturated_beta_draw(dtype):
    def build(g, t):
        probability = g.stochastic("chance", scg.Beta(t, 0.01))
        g.cost("c", g.stochastic("b", scg.Bernoulli(probs=probability), estimator="score"))

    assert_unbiased(build, lambda t: t / (t + 0.01), 0.01, samples=20_000, dtype=dtype)


def test_stretching_a_half_line_does_not_move_its_end():
    def build(g, t):
        stretched = scg.TransformedDistribution(scg.Gamma(2, 1), scg.AffineTransform(0, t))
        g.cost("c", g.stochastic("x", stretched) > 1)

    assert_unbiased(build, lambda t: stats.gamma.sf(1 / t, 2))


@pytest.mark.parametrize("loc", [0.0, 1.0])
@pytest.mark.parametrize("form", ["node", "by hand", "scored"])
def test_a_saturated_tanh_stretched_to_an_action_range(form, loc):
    def build(g, t):
        q = scg.TransformedDistribution(scg.Normal(t, 1), [scg.TanhTransform(), scg.AffineTransform(loc, 3)])
        if form == "by hand":
            y = np.tanh(g.stochastic("x", q.base_dist)) * 3
            g.cost("c", q.log_prob(y + loc if loc else y))
        else:
            g.cost("c", q.log_prob(g.stochastic("y", q, estimator="score" if form == "scored" else None)))

    assert_unbiased(build, lambda t: 2 * t, 20.0)
