"""Special functions and distributions at 0, at ties, at closed ends and near their limits, to second order."""

import mpmath as mp
import numpy as np
import pytest
from scipy import special

import scg
from tests import exact
from tests.exact import compare, expit, lower_beta, lower_gamma, member, upper_gamma, whole_line, xlogy
from tests.frontend.test_special import TABLE


def inverse(function, start):
    """Of a function of its last argument. SciPy's value is where the search starts."""

    def inverted(*args):
        guess = mp.mpf(float(start(*map(float, args))))
        return mp.findroot(lambda x: function(*args[:-1], x) - args[-1], (guess, guess + 1e-12))

    return inverted


def relative_entropy(x, y):
    return xlogy(x, x) - xlogy(x, y)


def box_cox(x, power):
    return mp.nan if x < 0 else mp.powm1(x, power) / power if power else mp.log(x)


def huber(delta, r):
    return mp.nan if delta < 0 else r * r / 2 if abs(r) <= delta else delta * (abs(r) - delta / 2)


def upper_beta(a, b, x):
    return lower_beta(b, a, 1 - x)


ZERO, NEAR_ZERO = [(0,)], [(0,), (1e-9,), (-1e-9,), (0.01,), (0.25,)]
GAMMA_ENDS, BETA_ENDS = [(1, 0), (2, 0), (3, 0)], [(1, 1, 0), (2, 2, 0), (1, 1, 1), (2, 2, 1), (3, 3, 1)]
# The exact function, the points where it must be right, and those where it may also be refused.
FUNCTIONS = {
    "expit": (expit, ZERO),
    "log_expit": (lambda x: mp.log(expit(x)), ZERO),
    "erf": (mp.erf, ZERO),
    "erfc": (mp.erfc, ZERO),
    "erfcx": (lambda x: mp.erfc(x) * mp.exp(x * x), [(0,), (100,)]),
    "ndtr": (mp.ncdf, ZERO),
    "log_ndtr": (lambda x: mp.log(mp.ncdf(x)), [(0,), (-100,), (-1e8,), (40,)]),
    "exprel": (lambda x: mp.expm1(x) / x if x else 1, NEAR_ZERO),
    "expm1": (mp.expm1, ZERO),
    "exp2": (lambda x: 2**x, ZERO),
    "exp10": (lambda x: 10**x, ZERO),
    "cosm1": (lambda x: mp.cos(x) - 1, ZERO),
    "i0": (lambda x: mp.besseli(0, x), NEAR_ZERO),
    "i1": (lambda x: mp.besseli(1, x), NEAR_ZERO),
    "i0e": (lambda x: mp.besseli(0, x) * mp.exp(-abs(x)), NEAR_ZERO[1:]),  # at 0 it has the kink of `abs`
    "i1e": (lambda x: mp.besseli(1, x) * mp.exp(-abs(x)), NEAR_ZERO),
    "logit": (lambda p: mp.log(p / (1 - p)), [(0.5,)], [(0,), (1,)]),
    "ndtri": (lambda p: mp.sqrt(2) * mp.erfinv(2 * p - 1), [(0.5,)], [(0,), (1,)]),
    "erfinv": (mp.erfinv, ZERO, [(1,)]),
    "erfcinv": (lambda x: mp.erfinv(1 - x), [(1,)], ZERO),
    "ndtri_exp": (lambda x: mp.sqrt(2) * mp.erfinv(2 * mp.exp(x) - 1), [(-np.log(2),)], ZERO),
    "gamma": (mp.gamma, [(1,), (2,)], [(0,), (-1,)]),
    "gammaln": (mp.loggamma, [(1,), (2,)], ZERO),
    "loggamma": (mp.loggamma, [(1,), (2,)], ZERO),
    "psi": (mp.digamma, [(1,)], ZERO),
    "rgamma": (mp.rgamma, [(0,), (-1,), (-2,), (0.5,), (1,)]),
    "cbrt": (mp.cbrt, [(1,)], ZERO),
    "log1p": (mp.log1p, ZERO, [(-1,)]),
    "entr": (lambda x: -xlogy(x, x), [(1,)], ZERO),
    "beta": (mp.beta, [(1, 1)], [(0, 1)]),
    "betaln": (lambda a, b: mp.log(mp.beta(a, b)), [(1, 1), (2, 1e12)], [(0, 1)]),
    "rel_entr": (relative_entropy, [(1, 1)], [(0, 1), (0, 0)]),
    "kl_div": (lambda x, y: relative_entropy(x, y) - x + y, [(1, 1)], [(0, 1), (0, 0)]),
    "binom": (mp.binomial, [(0, 0), (3, 0), (3, 3)], [(3, 4), (0, 1), (-1, 2)]),
    "xlogy": (xlogy, [(0, 1), (0, 2), (1, 1)], [(0, 0)]),
    "xlog1py": (lambda x, y: xlogy(x, 1 + y), [(0, 0), (1, 0), (0, 1)], [(0, -1)]),
    "huber": (huber, [(1, 0), (0, 1)]),
    "pseudo_huber": (lambda d, r: d * (mp.hypot(d, r) - d) if d >= 0 else mp.nan, [(1, 0), (0, 1)]),
    "boxcox": (box_cox, [(1, 0), (2, 0), (1, 1)], [(0, 1), (0, 2), (0, 3), (0, 0.5)]),
    "boxcox1p": (lambda x, p: box_cox(1 + x, p), [(0, 0), (1, 0), (0, 1)], [(-1, 1), (-1, 2)]),
    "gammainc": (lower_gamma, [(1, 1)], GAMMA_ENDS),
    "gammaincc": (upper_gamma, [(1, 1)], GAMMA_ENDS),
    "chdtr": (lambda df, x: lower_gamma(df / 2, x / 2), [(2, 2)], [(2, 0), (4, 0)]),
    "chdtrc": (lambda df, x: upper_gamma(df / 2, x / 2), [(2, 2)], [(2, 0), (4, 0)]),
    "pdtr": (lambda k, x: upper_gamma(mp.floor(k) + 1, x), [(0.5, 1)], [(0.5, 0), (1.5, 0), (2.5, 0)]),
    "pdtrc": (lambda k, x: lower_gamma(mp.floor(k) + 1, x), [(0.5, 1)], [(0.5, 0), (1.5, 0), (2.5, 0)]),
    "gammaincinv": (inverse(lower_gamma, special.gammaincinv), [(1, 0.5)]),
    "gammainccinv": (inverse(upper_gamma, special.gammainccinv), [(1, 0.5)]),
    "betainc": (lower_beta, [(1, 1, 0.5), (2, 2, 0.5)], BETA_ENDS),
    "betaincc": (upper_beta, [(1, 1, 0.5), (2, 2, 0.5)], BETA_ENDS),
    "betaincinv": (inverse(lower_beta, special.betaincinv), [(2, 2, 0.5)]),
    "betainccinv": (inverse(upper_beta, special.betainccinv), [(2, 2, 0.5)]),
    "stdtr": (exact.student_cdf, [(1, 0), (3, 0)]),
    "stdtrit": (inverse(exact.student_cdf, special.stdtrit), [(3, 0.5)]),
}


def test_the_sweep_is_whole():
    assert {getattr(special, name) for name in FUNCTIONS} == TABLE.keys()


def sweep(ours, theirs, regular, singular=(), **settings):
    compare(ours, theirs, regular, **settings)
    if singular:
        compare(ours, theirs, singular, may_refuse=True, **settings)
    # A slope that is infinite in one argument would have the call refused, and hide a wrong one in another.
    for k in set(range(len(regular[0]))) - set(settings.get("fixed", ())) if singular and len(regular[0]) > 1 else ():
        compare(ours, theirs, singular, may_refuse=True, fixed=set(range(len(regular[0]))) - {k})


@pytest.mark.parametrize("name", FUNCTIONS)
def test_special_functions(name):
    sweep(getattr(special, name), *FUNCTIONS[name], fixed=[0] * ("pdtr" in name))


def counted(ours, theirs, *counts):
    return lambda p: ours(*counts, probs=p), lambda p: theirs(*counts, p)


def by_logit(ours, theirs, *counts):
    return lambda x: ours(*counts, logits=x), lambda x: theirs(*counts, expit(x))


def coin(*_, **odds):
    return scg.Bernoulli(**odds)


def classes(_, logits):
    return scg.Categorical(logits=scg.array([0.0, logits]))


CENTRE = [(0, 1, 0)]
# Our family, the exact one, and points as above. Each has the family's arguments, and then a value.
CONTINUOUS = {
    "Normal": (scg.Normal, exact.normal, CENTRE),
    "Laplace": (scg.Laplace, exact.laplace, CENTRE),
    "Logistic": (scg.Logistic, exact.logistic, CENTRE),
    "Gumbel": (scg.Gumbel, exact.gumbel, CENTRE),
    "Cauchy": (scg.Cauchy, exact.cauchy, CENTRE),
    "StudentT": (scg.StudentT, exact.student, [(5, 0, 1, 0), (200, 0, 1, 0)]),
    "LogNormal": (scg.LogNormal, exact.log_normal, [(0, 1, 1)]),
    "HalfNormal": (scg.HalfNormal, exact.half_normal, [(1, 1)], [(1, 0)]),
    "TruncatedNormal": (
        scg.TruncatedNormal,
        exact.truncated,
        [(0, 1, -1, 1, 0), (0, 1, 0, 2, 1)],
        [(0, 1, 0, 2, 0), (0, 1, -1, 1, 1)],
    ),
    "Uniform": (scg.Uniform, exact.uniform, [(0, 1, 0.5)], [(0, 1, 0), (0, 1, 1)]),
    "Exponential": (scg.Exponential, exact.exponential, [(1, 1)], [(1, 0)]),
    "Weibull": (scg.Weibull, whole_line(exact.weibull), [(1, 1, 1)], [(1, 1, 0), (1, 2, 0)]),
    "Pareto": (scg.Pareto, exact.pareto, [(1, 5, 2)], [(1, 5, 1)]),
    "Kumaraswamy": (scg.Kumaraswamy, whole_line(exact.kumaraswamy), [(1, 1, 0.5)], [(1, 2, 0), (2, 1, 1)]),
    "Gamma": (scg.Gamma, whole_line(exact.gamma), [(1, 1, 1), (100, 1, 100)], [(1, 1, 0), (2, 1, 0)]),
    "InverseGamma": (scg.InverseGamma, exact.inverse_gamma, [(6, 1, 1)]),
    "Beta": (scg.Beta, whole_line(exact.beta), [(1, 1, 0.5), (2, 2, 0.5)], [(1, 2, 0), (2, 1, 1)]),
    "VonMises": (scg.VonMises, exact.von_mises, [(0, 0, 0), (0, 0, 1), (0, 0.01, 0), (0, 200, 0)]),
}
DISCRETE = {
    "Bernoulli": (*counted(coin, exact.binomial, 1), [(0.5, 0)], [(0, 0), (1, 0)]),
    "Bernoulli by logits": (*by_logit(coin, exact.binomial, 1), [(0, 0)]),
    "Categorical": (*by_logit(classes, exact.binomial, 1), [(0, 0)]),
    "Binomial": (*counted(scg.Binomial, exact.binomial, 4), [(0.5, 2), (0.5, 0)], [(0, 0), (0, 1), (1, 3)]),
    "Binomial by logits": (*by_logit(scg.Binomial, exact.binomial, 4), [(0, 2)]),
    "Poisson": (scg.Poisson, exact.poisson, [(1, 0), (1, 1)], [(0, 0), (0, 1)]),
    "Geometric": (
        lambda p: scg.Geometric(probs=p),
        lambda p: exact.negative_binomial(1, 1 - p),
        [(0.5, 0)],
        [(1, 0), (1, 1)],
    ),
    "NegativeBinomial": (
        lambda r, p: scg.NegativeBinomial(r, probs=p),
        exact.negative_binomial,
        [(1, 0.5, 0), (1, 0.5, 1)],
        [(1, 0, 0), (1, 0, 1), (0, 0.5, 0)],
    ),
}
FAMILIES = CONTINUOUS | DISCRETE


@pytest.mark.parametrize(
    ("name", "key"),
    [(name, key) for name in FAMILIES for key in ["log_prob"] + ["cdf", "log_sf"] * (name != "VonMises")],
)
def test_densities_and_tails(name, key):
    ours, theirs, *points = FAMILIES[name]
    fixed = [len(points[0][0]) - 1] * (name in (*DISCRETE, "Laplace"))  # its kink is crossed one way at a time
    sweep(lambda *x: getattr(ours(*x[:-1]), key)(x[-1]), member(theirs, key), *points, fixed=fixed, atol=1e-8)


def truncated_moment(key):
    def moment(loc, scale, low, high):
        a, b = (low - loc) / scale, (high - loc) / scale
        mass = mp.ncdf(b) - mp.ncdf(a)
        shift, edge = (mp.npdf(a) - mp.npdf(b)) / mass, (a * mp.npdf(a) - b * mp.npdf(b)) / mass
        entropy = mp.log(mp.sqrt(2 * mp.pi * mp.e) * scale * mass) + edge / 2
        return {"mean": loc + scale * shift, "variance": scale**2 * (1 + edge - shift**2), "entropy": entropy}[key]

    return moment


def mean_cos(kappa):
    return mp.besseli(1, kappa) / mp.besseli(0, kappa) if kappa >= 0 else mp.nan


def angle_entropy(kappa):
    return mp.log(2 * mp.pi * mp.besseli(0, kappa)) - kappa * mean_cos(kappa)


def student_entropy(df):
    return (df + 1) / 2 * (mp.psi(0, (df + 1) / 2) - mp.psi(0, df / 2)) + mp.log(mp.sqrt(df) * mp.beta(df / 2, 0.5))


def gamma_entropy(a):
    return a + mp.loggamma(a) + (1 - a) * mp.psi(0, a)


def beta_entropy(a, b):
    return mp.log(mp.beta(a, b)) - (a - 1) * mp.psi(0, a) - (b - 1) * mp.psi(0, b) + (a + b - 2) * mp.psi(0, a + b)


def entropy_of(family, count):
    return lambda *args: -sum(mp.exp(x) * x for x in map(family(*args).log_prob, range(count)) if x != -mp.inf)


def coins(p, q):
    return relative_entropy(p, q) + relative_entropy(1 - p, 1 - q)


def bernoulli(p):
    return scg.Bernoulli(probs=p)


SYMMETRIC, ANGLES = [(0, 1, -1, 1), (0, 1, 0, 2), (0, 1, -2, 0)], [(0,), (0.01,), (200,)]
HALF, ENDS = [(0.5,)], [(0,), (1,)]
MOMENTS = {
    "truncated mean": (lambda *x: scg.TruncatedNormal(*x).mean, truncated_moment("mean"), SYMMETRIC),
    "truncated variance": (lambda *x: scg.TruncatedNormal(*x).variance, truncated_moment("variance"), SYMMETRIC),
    "truncated entropy": (lambda *x: scg.TruncatedNormal(*x).entropy(), truncated_moment("entropy"), SYMMETRIC),
    "half-line mean": (
        lambda m, s, low: scg.TruncatedNormal(m, s, low).mean,
        lambda *x: truncated_moment("mean")(*x, 1e3),
        [(0, 1, 0)],
    ),
    "truncated median": (
        lambda m, u: scg.TruncatedNormal(m, 1, -1, 1).icdf(u),
        inverse(lambda m, x: exact.truncated(m, 1, -1, 1).cdf(x), lambda *_: 0.0),
        [(0, 0.5)],
    ),
    "Laplace median": (
        lambda u: scg.Laplace(0, 1).icdf(u),
        lambda u: mp.log(2 * min(u, 1 - u)) * mp.sign(0.5 - u),
        HALF,
    ),
    "Cauchy median": (lambda u: scg.Cauchy(0, 1).icdf(u), lambda u: mp.tan(mp.pi * (u - 0.5)), HALF),
    "angle's variance": (lambda k: scg.VonMises(0, k).variance, lambda k: 1 - mean_cos(k), ANGLES),
    "angle's entropy": (lambda k: scg.VonMises(0, k).entropy(), angle_entropy, ANGLES),
    "StudentT entropy": (lambda df: scg.StudentT(df).entropy(), student_entropy, [(1,), (21,), (200,)]),
    "Gamma entropy": (lambda a: scg.Gamma(a, 1).entropy(), gamma_entropy, [(1,), (10.5,), (100,)]),
    "Beta entropy": (lambda a, b: scg.Beta(a, b).entropy(), beta_entropy, [(1, 1)]),
    "Dirichlet entropy": (lambda *a: scg.Dirichlet(scg.array(a)).entropy(), beta_entropy, [(1, 1)]),
    "Weibull variance": (
        lambda k: scg.Weibull(1, k).variance,
        lambda k: mp.gamma(1 + 2 / k) - mp.gamma(1 + 1 / k) ** 2,
        [(1,), (200,)],
    ),
    "Normal stddev": (lambda s: scg.Normal(0, s).stddev, lambda s: s if s >= 0 else mp.nan, [(1,)], ZERO),
    "Bernoulli variance": (lambda p: bernoulli(p).variance, lambda p: p * (1 - p), HALF + ENDS),
    "Bernoulli entropy": (lambda p: bernoulli(p).entropy(), lambda p: mp.log(2) - coins(p, 0.5), HALF, ENDS),
    "entropy by logits": (lambda x: coin(logits=x).entropy(), lambda x: mp.log(2) - coins(expit(x), 0.5), ZERO),
    "Categorical entropy": (lambda x: classes(1, x).entropy(), lambda x: mp.log(2) - coins(expit(x), 0.5), ZERO),
    "Poisson entropy": (lambda r: scg.Poisson(r).entropy(), entropy_of(exact.poisson, 40), [(1,)], ZERO),
    "Binomial entropy": (
        lambda p: scg.Binomial(4, probs=p).entropy(),
        entropy_of(lambda p: exact.binomial(4, p), 5),
        HALF,
        ENDS,
    ),
    "Multinomial entropy": (
        lambda x: scg.Multinomial(4, logits=scg.array([0, x])).entropy(),
        entropy_of(lambda x: exact.binomial(4, expit(x)), 5),
        ZERO,
    ),
    "Geometric entropy": (
        lambda p: scg.Geometric(probs=p).entropy(),
        lambda p: (mp.log(2) - coins(p, 0.5)) / p,
        HALF,
        [(1,)],
    ),
    "kl of coins": (lambda p, q: scg.kl(bernoulli(p), bernoulli(q)), coins, [(0.5, 0.5)], [(0, 0.5), (0, 0), (1, 1)]),
    "kl of counts": (
        lambda a, b: scg.kl(scg.Poisson(a), scg.Poisson(b)),
        lambda a, b: relative_entropy(a, b) - a + b,
        [(1, 1)],
        [(0, 1), (0, 0)],
    ),
    "kl of waits": (
        lambda p, q: scg.kl(scg.Geometric(probs=p), scg.Geometric(probs=q)),
        lambda p, q: coins(p, q) / p,
        [(0.5, 0.5)],
        [(1, 0.5), (1, 1)],
    ),
    "kl of angles": (
        lambda m, a, b: scg.kl(scg.VonMises(m, a), scg.VonMises(0, b)),
        lambda m, a, b: mp.log(2 * mp.pi * mp.besseli(0, b)) - b * mean_cos(a) * mp.cos(m) - angle_entropy(a),
        [(0, 0, 0), (0, 0, 1), (1, 1, 0)],
    ),
    "kl of Laplaces": (
        lambda m, s: scg.kl(scg.Laplace(m, s), scg.Laplace(0, 1)),
        lambda m, s: abs(m) + s * mp.exp(-abs(m) / s) - mp.log(s) - 1,
        [(0, 1), (0, 2)],
    ),
    "kl to a Laplace": (
        lambda m: scg.kl(scg.Normal(m, 1), scg.Laplace(0, 1)),
        lambda m: 2 * mp.npdf(m) + m * mp.erf(m / mp.sqrt(2)) + mp.log(2 / mp.sqrt(2 * mp.pi * mp.e)),
        ZERO,
    ),
    "kl to a Beta": (
        lambda a, high: scg.kl(scg.Uniform(0, high), scg.Beta(a, 1)),
        lambda a, high: (1 - a) * (mp.log(high) - 1) - mp.log(a * high) if high <= 1 else mp.nan,
        [(1, 0.5)],
        [(1, 1), (2, 1)],
    ),
}


@pytest.mark.parametrize("name", MOMENTS)
def test_moments_entropies_and_divergences(name):
    sweep(*MOMENTS[name])


NO_DIVERGENCE = ("StudentT", "Logistic", "Kumaraswamy", "Uniform", "Pareto", "TruncatedNormal")  # or a moving support


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in (*NO_DIVERGENCE, "NegativeBinomial")])
def test_a_divergence_curves_as_the_fisher_information_where_both_sides_agree(name):
    ours, theirs, (point, *_), *_ = FAMILIES[name]
    at = np.array(point[:-1], float)

    def information(i, j):
        def score(x, k):
            return mp.diff(lambda t: theirs(*at[:k], t, *at[k + 1 :]).log_prob(x), at[k] + 1e-9, h=1e-12)

        def term(x):
            return mp.exp(theirs(*at).log_prob(x)) * score(x, i) * score(x, j)

        support = [max(-6.0 if name == "Gumbel" else -mp.inf, x) for x in theirs(*at).support]
        return (
            mp.fsum(map(term, range(min(support[1], 40) + 1)))
            if name in DISCRETE
            else mp.quad(term, support, maxdegree=4)
        )

    g = scg.Graph()
    t = g.param("t", np.r_[at, at])
    g.cost("c", scg.kl(ours(*t[: len(at)]), ours(*t[len(at) :])))
    s = scg.surrogate(g, 1, backend="autograd")
    with mp.workdps(20):
        fisher = np.array([[float(information(i, j)) for i in range(len(at))] for j in range(len(at))])
    np.testing.assert_allclose([s.value(), *s.grad()["t"]], 0, atol=1e-12)
    np.testing.assert_allclose(s.hessian()["t"]["t"], np.kron([[1, -1], [-1, 1]], fisher), rtol=1e-4, atol=1e-4)


def dirichlet_of(t):
    return scg.Dirichlet(np.array([0.25, 0.75]) / t).log_prob(np.array([0.25, 0.75]))


LIMITS = {  # as functions of t, which is 0 at the limit
    "Poisson": (
        lambda t: scg.NegativeBinomial(1 / t, logits=np.log(4 * t)).log_prob(7.0),
        lambda t: exact.negative_binomial(1 / t, 4 * t / (1 + 4 * t)).log_prob(7),
    ),
    "Poisson by probs": (
        lambda t: scg.NegativeBinomial(1 / t, probs=4 * t / (1 + 4 * t)).log_prob(7.0),
        lambda t: exact.negative_binomial(1 / t, 4 * t / (1 + 4 * t)).log_prob(7),
    ),
    "Poisson's tail": (
        lambda t: scg.NegativeBinomial(1 / t, logits=np.log(4 * t)).log_cdf(2.0),
        lambda t: mp.log(
            sum(mp.exp(exact.negative_binomial(1 / t, 4 * t / (1 + 4 * t)).log_prob(k)) for k in range(3))
        ),
    ),
    "Normal": (lambda t: scg.StudentT(1 / t).log_prob(2.0), lambda t: exact.student(1 / t, 0, 1).log_prob(2)),
    "Normal's cdf": (lambda t: scg.StudentT(1 / t).cdf(0.75), lambda t: exact.student_cdf(1 / t, 0.75)),
    "Normal's tail": (lambda t: scg.StudentT(1 / t).log_sf(0.75), lambda t: mp.log(exact.student_cdf(1 / t, -0.75))),
    "Normal's entropy": (lambda t: scg.StudentT(1 / t).entropy(), lambda t: student_entropy(1 / t)),
    "Gamma": (lambda t: scg.Gamma(1 / t, 1 / t).log_prob(1.0), lambda t: exact.gamma(1 / t, 1 / t).log_prob(1)),
    "Gamma's entropy": (lambda t: scg.Gamma(1 / t, 1).entropy(), lambda t: gamma_entropy(1 / t)),
    "kl of Gammas": (
        lambda t: scg.kl(scg.Gamma(1 / t, 1 / t), scg.Gamma(2, 2)),
        lambda t: 2 - mp.log(4) - mp.psi(0, 1 / t) - 2 * mp.log(t) - gamma_entropy(1 / t),
    ),
    "InverseGamma": (
        lambda t: scg.InverseGamma(1 / t, 1 / t).log_prob(1.0),
        lambda t: exact.inverse_gamma(1 / t, 1 / t).log_prob(1),
    ),
    "Beta": (
        lambda t: scg.Beta(0.25 / t, 0.75 / t).log_prob(0.25),
        lambda t: exact.beta(0.25 / t, 0.75 / t).log_prob(0.25),
    ),
    "Beta's entropy": (lambda t: scg.Beta(2, 1 / t).entropy(), lambda t: beta_entropy(2, 1 / t)),
    "Dirichlet": (dirichlet_of, lambda t: exact.beta(0.25 / t, 0.75 / t).log_prob(0.25)),
    "angle": (lambda t: scg.VonMises(0, 1 / t).log_prob(0.0), lambda t: exact.von_mises(0, 1 / t).log_prob(0)),
    "angle's entropy": (lambda t: scg.VonMises(0, 1 / t).entropy(), lambda t: angle_entropy(1 / t)),
    "Kumaraswamy's mean": (lambda t: scg.Kumaraswamy(1, 1 / t).mean, lambda t: t / (1 + t)),
}


@pytest.mark.parametrize("name", LIMITS)
def test_shape_derivatives_near_a_limit(name):
    compare(*LIMITS[name], [(1e-2,), (1e-4,), (1e-6,), (1e-8,), (1e-10,)], rtol=1e-3, order=1)
    compare(*LIMITS[name], [(1e-2,), (1e-5,)][: 1 if name == "Poisson's tail" else 2], rtol=1e-5)  # by differences
