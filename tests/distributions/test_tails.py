"""Both tails of each distribution, through its own methods and as users write them."""

import math

import mpmath as mp
import numpy as np
import pytest
from scipy import special

import scg
from tests import exact
from tests.exact import compare, expit, member
from tests.support import DTYPES, compiled


def our_two_normals(weight, loc):
    weights = scg.Categorical(probs=scg.array([weight, 1 - weight]))
    return scg.MixtureSameFamily(weights, scg.Normal(scg.array([loc, 0.0]), np.array([1.0, 2.0])))


def mirrored(rate):
    return scg.TransformedDistribution(scg.Exponential(rate), scg.AffineTransform(0.0, -1.0))


def their_mirrored(rate):
    d = exact.exponential(rate)
    return exact.SimpleNamespace(cdf=lambda x: d.sf(-x), sf=lambda x: d.cdf(-x))


def by_logit(family, *fixed):
    return lambda x: family(*fixed, expit(x), expit(-x))


# Our family, the exact one, the arguments, and values from far in one tail to far in the other.
TAILS = {
    "Normal": (scg.Normal, exact.normal, (0.5, 2), [-1e4, -30, 0.5, 25, 200]),
    "Laplace": (scg.Laplace, exact.laplace, (0.5, 2), [-3000, 1, 90, 3000]),
    "Logistic": (scg.Logistic, exact.logistic, (0.5, 2), [-3000, 1, 90, 3000]),
    "Gumbel": (scg.Gumbel, exact.gumbel, (0.5, 2), [-20, 1, 90, 3000]),
    "Cauchy": (scg.Cauchy, exact.cauchy, (0.5, 2), [-1e30, 1, 1e20]),
    "StudentT": (scg.StudentT, exact.student, (300, 0.5, 2), [-2000, 1, 40, 1e6]),
    "LogNormal": (scg.LogNormal, exact.log_normal, (0.5, 0.25), [1e-9, 1, 40, 1e9]),
    "HalfNormal": (scg.HalfNormal, exact.half_normal, (2,), [1e-12, 1, 30, 200]),
    "TruncatedNormal": (
        lambda m, s: scg.TruncatedNormal(m, s, low=1.0),
        lambda m, s: exact.truncated(m, s, 1, mp.inf),
        (0.5, 2),
        [1 + 2**-14, 3, 30, 200],
    ),
    "Uniform": (scg.Uniform, exact.uniform, (-3, 0), [-2.5, -1e-20]),
    "Exponential": (scg.Exponential, exact.exponential, (2,), [1e-30, 1, 37, 3000]),
    "Weibull": (scg.Weibull, exact.weibull, (2, 30), [1e-15, 1.5, 2.25, 3]),
    "Pareto": (scg.Pareto, exact.pareto, (2, 30), [2.25, 100, 1e15]),
    "Kumaraswamy": (scg.Kumaraswamy, exact.kumaraswamy, (30, 40), [1e-15, 0.875, 1 - 2**-40]),
    "Gamma": (scg.Gamma, exact.gamma, (30.5, 2), [1e-15, 12, 70, 3000]),
    "InverseGamma": (scg.InverseGamma, exact.inverse_gamma, (30.5, 2), [1e-3, 0.0625, 1e15]),
    "Beta": (scg.Beta, exact.beta, (30.5, 40.25), [1e-15, 0.375, 1 - 2**-40]),
    "mixture": (our_two_normals, exact.two_normals, (0.25, 1), [-200, 0.5, 12, 200]),
    "mirrored": (mirrored, their_mirrored, (2,), [-3000, -1, -1e-30]),
}
COUNTS = {
    "Poisson": (scg.Poisson, exact.poisson, (900.5,), [3, 890, 1300, 4000]),
    "Binomial": (lambda x: scg.Binomial(2000, logits=x), by_logit(exact.binomial, 2000), (0.25,), [2, 1100, 1990]),
    "near 1": (lambda x: scg.Binomial(20, logits=x), by_logit(exact.binomial, 20), (50,), [2, 19]),
    "Geometric": (lambda p: scg.Geometric(probs=p), lambda p: exact.negative_binomial(1, 1 - p), (0.25,), [0, 4000]),
    "NegativeBinomial": (
        lambda r, p: scg.NegativeBinomial(r, probs=p),
        exact.negative_binomial,
        (30.5, 0.25),
        [0, 10, 60, 800],
    ),
    "Bernoulli": (lambda x: scg.Bernoulli(logits=x), by_logit(exact.binomial, 1), (-800,), [0]),
    "Categorical": (lambda x: scg.Categorical(logits=scg.array([0, x])), by_logit(exact.binomial, 1), (800,), [0]),
}
AS_WRITTEN = {
    "sf": lambda d, x: 1 - d.cdf(x),
    "log_sf": lambda d, x: np.log(1 - d.cdf(x)),
    "log_cdf": lambda d, x: np.log1p(-d.sf(x)),
}


@pytest.mark.parametrize("key", AS_WRITTEN)
@pytest.mark.parametrize("name", TAILS | COUNTS)
def test_both_tails(name, key):
    ours, theirs, arguments, values = (TAILS | COUNTS)[name]
    points, truth = [(*arguments, x) for x in values], member(theirs, key)
    fixed = [len(arguments)] * (name in COUNTS)
    compare(lambda *x: AS_WRITTEN[key](ours(*x[:-1]), x[-1]), truth, points, fixed=fixed, atol=1e-290, order=1)
    with mp.workdps(50):
        truths = [float(truth(*map(mp.mpf, point))) for point in points]
    np.testing.assert_allclose(getattr(ours(*arguments), key)(values), truths, rtol=1e-9, atol=1e-290)


def test_beyond_the_support():
    d = scg.Uniform(0, 1)
    assert [f([-1, 2]).tolist() for f in (d.sf, d.log_sf, d.log_cdf)] == [[1, 0], [0, -np.inf], [-np.inf, 0]]


def probit_mass(a, b):
    return mp.log(mp.ncdf(b) - mp.ncdf(a) if a < 0 else mp.ncdf(-a) - mp.ncdf(-b))


def ordinal(cdf, t):
    cumulative = np.concatenate([np.zeros(1), cdf(np.array([-1.0, 0.5]) - t), np.ones(1)])
    return scg.Categorical(probs=np.diff(cumulative)).log_prob(np.arange(3))


def by_erf(t):
    return 0.5 * (1 + special.erf(t / math.sqrt(2)))


def event(t):
    return mp.log(-mp.expm1(-t))


FAR, RATES = [-60, -9, 0.5, 9, 60], [1e-18, 0.5, 40, 900]
FORMULAS = {  # as written, the exact function, and where to compare them
    "log of ndtr": (lambda t: np.log(special.ndtr(t)), lambda t: mp.log(mp.ncdf(t)), FAR),
    "log of 1 - ndtr": (lambda t: np.log(1 - special.ndtr(t)), lambda t: mp.log(mp.ncdf(-t)), FAR),
    "by erf": (
        lambda t: np.log(by_erf(t)) + 2 * np.log(1 - by_erf(t)),
        lambda t: mp.log(mp.ncdf(t) * mp.ncdf(-t) ** 2),
        FAR,
    ),
    "probit": (lambda t: scg.Bernoulli(probs=special.ndtr(t)).log_prob(0), lambda t: mp.log(mp.ncdf(-t)), FAR),
    "probit counts": (
        lambda t: scg.Binomial(3, probs=scg.Normal(0, 1).cdf(t)).log_prob(1),
        lambda t: mp.log(3 * mp.ncdf(t) * mp.ncdf(-t) ** 2),
        FAR,
    ),
    "probit waits": (
        lambda t: scg.Geometric(probs=by_erf(t)).log_prob(2),
        lambda t: mp.log(mp.ncdf(t) * mp.ncdf(-t) ** 2),
        FAR,
    ),
    "hazard": (
        lambda t: np.exp(scg.Normal(0, 1).log_prob(t)) / (1 - scg.Normal(0, 1).cdf(t)),
        lambda t: mp.npdf(t) / mp.ncdf(-t),
        FAR,
    ),
    "factor": (lambda t: 1e20 * (1 - scg.Logistic(0, 1).cdf(t)), lambda t: 1e20 * expit(-t), [0, 45]),
    "no event": (lambda t: scg.Bernoulli(probs=1 - np.exp(-t)).log_prob(0), lambda t: -t, [0, *RATES]),
    "an event": (lambda t: scg.Bernoulli(probs=1 - np.exp(-t)).log_prob(1), event, RATES),
    "events": (
        lambda t: scg.Binomial(3, probs=-np.expm1(-t)).log_prob(1),
        lambda t: mp.log(3) + event(t) - 2 * t,
        RATES,
    ),
    "waits": (lambda t: scg.Geometric(probs=1 - np.exp(-t)).log_prob(2), lambda t: event(t) - 2 * t, RATES),
    "runs": (lambda t: scg.NegativeBinomial(1, probs=1 - np.exp(-t)).log_prob(2), lambda t: 2 * event(t) - t, RATES),
    "cloglog": (
        lambda t: scg.Bernoulli(probs=1 - np.exp(-np.exp(t))).log_prob(np.arange(2)),
        lambda t: event(mp.exp(t)) - mp.exp(t),
        [-900, -40, 0, 5],
    ),
    "a sigmoid written out": (lambda t: np.log(1 - 1 / (1 + np.exp(-t))), lambda t: mp.log(expit(-t)), FAR),
    "odds written out": (
        lambda t: scg.Bernoulli(probs=np.exp(t) / (1 + np.exp(t))).log_prob(0),
        lambda t: mp.log(expit(-t)),
        FAR,
    ),
    "a minimum": (lambda t: np.log((1 - special.ndtr(t)) ** 3), lambda t: 3 * mp.log(mp.ncdf(-t)), FAR),
    "a maximum": (
        lambda t: np.log(1 - special.ndtr(t) ** 3) + np.log(1 - special.ndtr(t) * special.ndtr(t + 1)),
        lambda t: mp.log((1 - mp.ncdf(t) ** 3) * (1 - mp.ncdf(t) * mp.ncdf(t + 1))),
        FAR[:-1],
    ),
    "a mixture": (
        lambda t: sum(np.log(1 - (w * special.ndtr(t) + (1 - w) * special.ndtr(t + 1))) for w in (0.3, t / 128)),
        lambda t: sum(mp.log(w * mp.ncdf(-t) + (1 - w) * mp.ncdf(-t - 1)) for w in (0.3, t / 128)),
        FAR[2:-1],
    ),
    "gammainc": (lambda t: np.log(1 - special.gammainc(2, t)), lambda t: mp.log1p(t) - t, RATES[1:]),
    "interval": (
        lambda t: np.log(scg.Normal(t, 1).cdf(2.0) - scg.Normal(t, 1).cdf(1.0)),
        lambda t: probit_mass(1 - t, 2 - t),
        FAR,
    ),
    "open interval": (
        lambda t: np.log(np.diff(scg.Normal(t, 1).cdf(np.array([-np.inf, 1, np.inf])))),
        lambda t: mp.log(mp.ncdf(t - 1) * mp.ncdf(1 - t)),
        FAR,
    ),
    "interval by erf": (
        lambda t: np.log(0.5 * (special.erf((t + 1) / math.sqrt(2)) - special.erf(t / math.sqrt(2)))),
        lambda t: probit_mass(t, t + 1),
        FAR,
    ),
    "interval of waits": (
        lambda t: np.log(scg.Exponential(t).cdf(2.0) - scg.Exponential(t).cdf(np.array([0.0, 1.0]))),
        lambda t: event(2 * t) + event(t) - t,
        RATES[1:],
    ),
    "ordered probit": (
        lambda t: ordinal(special.ndtr, t),
        lambda t: mp.log(mp.ncdf(-1 - t) * mp.ncdf(t - 0.5)) + probit_mass(-1 - t, 0.5 - t),
        FAR,
    ),
    "ordered logit": (
        lambda t: ordinal(scg.sigmoid, t),
        lambda t: mp.log(expit(-1 - t) * expit(t - 0.5) * (expit(0.5 - t) - expit(-1 - t))),
        FAR,
    ),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_formulas_as_users_write_them(name):
    ours, theirs, values = FORMULAS[name]
    points = [(x,) for x in values]
    compare(ours, theirs, points)
    compare(
        ours,
        theirs,
        points,
        rtol=1e-3 if name == "hazard" else 1e-4,
        atol=1e-6,
        dtype=np.float32,
        order=1,
        backend="native" if "probit" in name or name == "cloglog" else "autograd",
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_through_a_named_node_and_a_loop(dtype):
    def build(g, t):
        def step(carry, exposure):
            probability = g.deterministic("chance", 1 - np.exp(-t * exposure))
            return carry, scg.Bernoulli(probs=probability).log_prob(0) + np.log(1 - scg.Exponential(t).cdf(exposure))

        g.cost("c", g.scan(step, 0.0, np.array([20.0, 900.0]))[1])

    assert compiled(build, 1.0, dtype).grad()["t"] == pytest.approx(-1840)


def test_a_probability_that_is_negative_is_still_refused():
    with pytest.raises(scg.NumericalError):
        compiled(lambda g, t: g.cost("c", scg.Bernoulli(probs=1 - np.exp(-t)).log_prob(0)), -1.0).grad()


def test_a_users_own_tails():
    class Rayleigh(scg.Exponential):
        def _cdf(self, value):
            return 1 - np.exp(-self.rate * value**2)

    class Better(Rayleigh):
        def _log_sf(self, value):
            return -self.rate * value**2

    assert Rayleigh(1).sf(2) == pytest.approx(math.exp(-4)) and Better(1).log_sf(40) == -1600
    for family in (Rayleigh, Better):
        assert compiled(lambda g, t, f=family: g.cost("c", f(t).log_sf(40.0)), 1.0).grad()["t"] == -1600


def test_a_mixtures_weight_of_zero_keeps_its_slope():
    for key in ("cdf", "log_sf"):
        ours, theirs = (lambda w, key=key: getattr(our_two_normals(w, 1.0), key)(0.5)), member(exact.two_normals, key)
        compare(ours, lambda w, theirs=theirs: theirs(w, 1, 0.5), [(0,)])
