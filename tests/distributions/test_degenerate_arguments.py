"""Arguments that are 0, that have underflowed, or that float32 cannot hold."""

import numpy as np
import pytest
from scipy import special, stats

import scg
from tests.support import DTYPES, assert_mean, assert_unbiased, compiled

MASK = np.array([0.0, 1.0])
# Each is made from a scale or a concentration, and has the constant that it draws when that is 0.
DISPERSED = {
    **{
        f.__name__: (lambda s, f=f: f(2.0, s), 2)
        for f in (scg.Normal, scg.Laplace, scg.Logistic, scg.Gumbel, scg.Cauchy)
    },
    "StudentT": (lambda s: scg.StudentT(3, 2.0, s), 2),
    "LogNormal": (lambda s: scg.LogNormal(0.0, s), 1),
    "TruncatedNormal": (lambda s: scg.TruncatedNormal(2.0, s, 0.0, 4.0), 2),
    "HalfNormal": (scg.HalfNormal, 0),
    "Weibull": (lambda s: scg.Weibull(s, 2), 0),
    "Uniform": (lambda s: scg.Uniform(2.0, 2.0 + s), 2),
    "Gamma": (lambda s: scg.Gamma(s, 2), 0),
    "InverseGamma": (lambda s: scg.InverseGamma(3, s), 0),
    "Chi2": (scg.Chi2, 0),
    "Beta": (lambda s: scg.Beta(2, s), 1),
    "NegativeBinomial": (lambda s: scg.NegativeBinomial(s, probs=0.75), 0),
    "exp": (lambda s: scg.TransformedDistribution(scg.Normal(0.0, s), scg.ExpTransform()), 1),
}


@pytest.mark.parametrize("name", DISPERSED)
def test_a_spread_of_zero_draws_the_constant(name):
    make, constant = DISPERSED[name]
    g = scg.Graph()
    g.stochastic("plain", make(0.0))
    g.stochastic("x", make(g.input("spread", MASK)))
    s = scg.surrogate(g, 50, seed=0, backend="native" if name == "Gamma" else "autograd")
    found = s.sample()
    assert np.all(found["plain"] == constant) and np.all(found["x"][:, 0] == constant) and found["x"][:, 1].std() > 0
    with pytest.raises(scg.NumericalError, match="must be in"):
        s.sample(inputs={"spread": -MASK})


@pytest.mark.parametrize(
    ("name", "estimator"),
    [
        (n, e)
        for n in DISPERSED
        for e in ("pathwise", "score")
        if (n, e) not in [("NegativeBinomial", "pathwise"), ("Uniform", "score")]
    ],
)
def test_a_constant_element_adds_nothing_to_the_gradient(name, estimator):
    def gradient(mask):
        def build(g, t):
            x = g.stochastic("x", DISPERSED[name][0](t * g.input("mask", mask)), estimator=estimator)
            g.cost("c", np.tanh(x - 1) * g.input("weight", np.array([1.0 - mask[0], 1.0])))

        return compiled(build, 0.8, samples=64, backend="autograd").grad()["t"]

    assert gradient(MASK) == pytest.approx(gradient(np.ones(2))) != 0


def test_a_constant_element_adds_nothing_to_a_measure_valued_derivative():
    def build(g, t):
        g.cost("c", g.stochastic("x", scg.Weibull(MASK * t, 1 + t), estimator="measure_valued"))

    assert_unbiased(build, lambda t: t * special.gamma(1 + 1 / (1 + t)), 1.3)


def test_a_constant_element_adds_nothing_to_the_curvature():
    s = compiled(lambda g, t: g.cost("c", g.stochastic("x", scg.Gamma(MASK * t * t, 1))), 1.3, samples=1024)
    assert_mean([s.hvp({"t": 1.0})["t"] for _ in range(20)], 2)


def test_a_dirichlet_with_an_absent_class():
    for estimator in ("pathwise", "score"):

        def build(g, t, estimator=estimator):
            g.cost(
                "c",
                g.stochastic("x", scg.Dirichlet(t * np.array([0, 1, 0]) + np.array([0, 0, 2])), estimator=estimator)[
                    :2
                ],
            )

        assert_unbiased(build, lambda t: t / (t + 2), 1.5)
    with pytest.raises(scg.NumericalError, match="sum"):
        scg.Dirichlet(np.zeros(2))


def test_a_digital_option_on_jumps_that_may_not_happen():
    def build(g, t):
        n = g.stochastic("n", scg.Poisson(0.5))
        g.cost("c", g.stochastic("jumps", scg.Normal(t * n, t * np.sqrt(n))) > 0.5)

    n = np.arange(1, 20)
    assert_unbiased(build, lambda t: stats.poisson.pmf(n, 0.5) @ stats.norm.sf(0.5, t * n, t * np.sqrt(n)))


def test_a_branching_process_that_dies_out():
    def build(g, t):
        def step(n, _):
            return g.stochastic("n", scg.NegativeBinomial(t * n, probs=0.5)), None

        g.cost("c", g.scan(step, 1.0, length=2)[0])

    assert_unbiased(build, lambda t: t * t, 1.0)


def scored(g, distribution):
    return g.stochastic("x", distribution, estimator="score")


def weights_at_zero(t):
    return scg.MixtureSameFamily(scg.Categorical(probs=scg.array([1 - t, t])), scg.Normal(np.array([[0, 5]]), 1))


def wrapped(distribution):
    return scg.TransformedDistribution(distribution, scg.AffineTransform(0.0, 1.0))


def spike_and_slab(t):
    return scg.MixtureSameFamily(scg.Categorical(logits=scg.array([t, 0])), scg.Normal(0, MASK))


REFUSED = {  # at t = 0
    "a moving location": lambda g, t: scored(g, scg.Normal(t, MASK)),
    "locations that move apart": lambda g, t: scored(g, scg.Normal(t * np.array([1, -1]), 0.0))[0],
    "a moving scale": lambda g, t: abs(scored(g, scg.Normal(0, t))),
    "a location at a scale that only touches 0": lambda g, t: scored(g, scg.Normal(t, t * t)),
    "a shift there": lambda g, t: scored(
        g, scg.TransformedDistribution(scg.Normal(0, t * t), scg.AffineTransform(t, 1))
    ),
    "a moving scale of a pair": lambda g, t: g.stochastic("x", scg.Weibull(t, 2), estimator="measure_valued"),
    "a moving concentration": lambda g, t: g.stochastic("x", scg.Gamma(t, 1)),
    "a moving share": lambda g, t: g.stochastic("x", scg.Dirichlet(scg.array([t, 1])))[0],
    "a moving count": lambda g, t: g.stochastic("x", scg.NegativeBinomial(t, probs=0.5)),
    "a wrapped location": lambda g, t: scored(g, wrapped(scg.Independent(scg.Normal(t, MASK), 1))),
    "a moving transform": lambda g, t: scored(
        g, scg.TransformedDistribution(scg.Normal(0, MASK), scg.AffineTransform(t, 1))
    ),
    "a spike in a mixture": lambda g, t: g.stochastic("x", spike_and_slab(t)) ** 2,
    "a density": lambda g, t: scg.Normal(t, MASK).log_prob(0.0),
    "its own density": lambda g, t: scg.Normal(t, MASK).log_prob(g.stochastic("x", scg.Normal(t, MASK))),
    "a step for a cdf": lambda g, t: scg.Normal(0, g.input("s", MASK)).cdf(g.stochastic("x", scg.Normal(t, 1))),
    "a step over a divisor": lambda g, t: np.tanh(
        g.stochastic("x", scg.Normal(t, 1)) / g.stochastic("y", scg.Gamma(g.input("n", MASK), 1))
    ),
    "a transformed mixture": lambda g, t: g.stochastic("x", wrapped(weights_at_zero(t))),
    "independent mixtures": lambda g, t: g.stochastic("x", wrapped(scg.Independent(weights_at_zero(t), 1))),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_no_draw_can_show_is_refused(name):
    with pytest.raises((scg.BiasError, scg.NumericalError)):
        compiled(lambda g, t: g.cost("c", REFUSED[name](g, t)), 0.0, backend="autograd").grad()


def test_a_draw_is_positive_to_proofs_unless_its_concentration_can_vanish():
    def estimator(concentration):
        def build(g, t):
            g.cost("c", np.tanh(1 / g.stochastic("x", scg.Gamma(concentration(g, t), 1))))

        return compiled(build).estimator("x")

    assert estimator(lambda g, t: t) == estimator(lambda g, t: np.exp(t) + g.input("n", 0.0)) == "pathwise"
    assert estimator(lambda g, t: np.clip(g.input("n", 0.0), 1, 5)) == "pathwise"
    assert estimator(lambda g, t: t * g.input("n", 0.0)) == "score"


def gamma(g, t):
    return g.stochastic("x", scg.Gamma(t, 1))


def proportion(g, t):
    return g.stochastic("x", scg.Beta(t, 1))


TINY = {  # a cost, whose mean has the slope of ψ(t), or of −1 / t, times a number; and that number
    "Poisson": (lambda g, t: scg.Poisson(gamma(g, t)).log_prob(2), 2),
    "Exponential": (lambda g, t: scg.Exponential(gamma(g, t)).log_prob(2), 1),
    "Exponential's cdf": (lambda g, t: np.log(scg.Exponential(gamma(g, t)).cdf(2)), 1),
    "Gamma's rate": (lambda g, t: scg.Gamma(2, gamma(g, t)).log_prob(2), 2),
    "Gamma's concentration": (lambda g, t: scg.Gamma(gamma(g, t), 1).log_prob(2), 1),
    "Beta's concentrations": (lambda g, t: scg.Beta(x := gamma(g, t), 2 * x).log_prob(0.5), 1),
    "Dirichlet": (lambda g, t: scg.Dirichlet(gamma(g, t) * np.ones(3)).log_prob(np.ones(3) / 3), 2),
    "a precision": (lambda g, t: scg.Normal(0, 1 / np.sqrt(gamma(g, t))).log_prob(2), 0.5),
    "a variance": (lambda g, t: scg.Normal(0, np.sqrt(gamma(g, t))).log_prob(0), -0.5),
    "a count": (lambda g, t: scg.NegativeBinomial(gamma(g, t), probs=0.5).log_prob(2), 1),
    "Bernoulli": (lambda g, t: scg.Bernoulli(probs=proportion(g, t)).log_prob(1), 1),
    "Binomial": (lambda g, t: scg.Binomial(2, probs=proportion(g, t)).log_prob(2), 2),
    "Geometric": (lambda g, t: scg.Geometric(probs=proportion(g, t)).log_prob(0), 1),
    "NegativeBinomial": (lambda g, t: scg.NegativeBinomial(2, probs=1 - proportion(g, t)).log_prob(0), 2),
    "Categorical": (lambda g, t: scg.Categorical(probs=scg.array([gamma(g, t), 1])).log_prob(0), 1),
    "Multinomial": (
        lambda g, t: scg.Multinomial(2, probs=g.stochastic("x", scg.Dirichlet(scg.array([t, 1])))).log_prob([1, 1]),
        1,
    ),
    "a drawn wait": (lambda g, t: np.log(g.stochastic("y", scg.Exponential(gamma(g, t)))), -1),
    "a drawn offset": (lambda g, t: (q := scg.Normal(0, gamma(g, t))).log_prob(g.stochastic("y", q)), -1),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", TINY)
def test_a_draw_that_underflowed_as_an_argument(name, dtype):
    """Half of the draws are below the least float. The logarithms make all but a millionth of the slope."""
    cost, factor = TINY[name]
    settings = {
        "samples": 512,
        "repeats": 20,
        "dtype": dtype,
        "backend": "native" if name == "Dirichlet" else "autograd",
    }
    assert_unbiased(lambda g, t: g.cost("c", cost(g, t)), lambda t: -factor / t, 0.001, **settings)


def test_a_draw_whose_concentration_underflowed():
    assert_unbiased(lambda g, t: g.cost("c", g.stochastic("y", scg.Gamma(gamma(g, t), 1))), lambda t: t, 0.01, 2**15)


N = 20_000_001


@pytest.mark.parametrize("given", ["input", "constant"])
@pytest.mark.parametrize(
    ("log_prob", "at", "truth"),
    [
        (lambda t, n, k: scg.Binomial(n, logits=t).log_prob(k), 17.0, N * special.expit(-17) - 1),
        (lambda t, n, k: scg.Poisson(t).log_prob(n), 2e7, 1 / 2e7),
        (lambda t, n, k: scg.NegativeBinomial(n, logits=t).log_prob(k), 0.0, -0.5),
        (
            lambda t, n, k: scg.Multinomial(n, logits=scg.array([t, 0])).log_prob(scg.array([k, 1])),
            17.0,
            N * special.expit(-17) - 1,
        ),
    ],
)
def test_integer_counts_in_float32(log_prob, at, truth, given):
    def build(g, t):
        counts = (g.input("n", N), g.input("k", N - 1)) if given == "input" else (N, N - 1)
        g.cost("c", log_prob(t, *counts))

    assert compiled(build, at, np.float32, backend="autograd").grad()["t"] == pytest.approx(truth, rel=1e-4)


@pytest.mark.parametrize(
    ("cost", "mean"),
    [(np.subtract, lambda t: N * special.expit(-t)), (np.equal, lambda t: np.exp(N * special.log_expit(t)))],
)
def test_large_count_draws_in_float32(cost, mean):
    def build(g, t):
        n = g.input("n", N)
        g.cost("c", cost(n, g.stochastic("k", scg.Binomial(n, logits=t))))

    assert_unbiased(build, mean, 17.0, dtype=np.float32)


def test_a_wrapper_checks_the_bounds_of_a_users_class():
    class Misdeclared(scg.Normal):
        def bounds(self):
            return 0, np.inf

    with pytest.raises(scg.NumericalError, match="outside its own `bounds`"):
        compiled(lambda g, t: g.stochastic("x", wrapped(Misdeclared(t, 1))), samples=100).sample()
