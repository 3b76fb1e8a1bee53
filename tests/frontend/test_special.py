"""The ufuncs of `scipy.special` on nodes: values against SciPy, and gradients against its differences."""

import mpmath
import numpy as np
import pytest
from scipy import special

import scg
from scg.ir.ops.special import trigamma
from scg.ir.protocol import HANDLERS
from tests.support import BACKENDS, DTYPES, evaluate, slope

LINE, POSITIVE = [-8.5, -1.25, -(2**-10), 0.0, 0.375, 3.0], [2**-6, 0.5, 1.0, 2.25, 11.0, 30.0]
UNIT, SHAPE = [2**-20, 0.125, 0.5, 0.625, 0.75, 0.96875], [0.75, 0.25, 3.0, 1.0, 20.0, 7.5]
OFF_POLES = [-2.5, -0.25, 0.5, 1.0, 4.75, 20.0]
ARGUMENTS = {
    "expit log_expit erf erfc erfcx ndtr log_ndtr exprel expm1 exp2 exp10 cosm1 i0 i1": [LINE],
    "logit ndtri erfinv erfcinv": [UNIT],
    "ndtri_exp": [np.negative(POSITIVE)],
    "gamma gammaln psi rgamma cbrt i0e i1e": [OFF_POLES],
    "loggamma log1p entr": [POSITIVE],
    "beta betaln rel_entr kl_div gammainc gammaincc chdtr chdtrc": [SHAPE, POSITIVE],
    "binom": [np.add(SHAPE, POSITIVE), POSITIVE],
    "xlogy xlog1py": [LINE, POSITIVE],
    "huber pseudo_huber stdtr boxcox boxcox1p": [SHAPE, LINE],
    "gammaincinv gammainccinv stdtrit": [SHAPE, UNIT],
    "betainc betaincc betaincinv betainccinv": [SHAPE, SHAPE[::-1], [0.03125, *UNIT[1:]]],
    "pdtr pdtrc": [np.add(SHAPE, 0.125), POSITIVE],
}
TABLE = {getattr(special, name): np.array(args) for names, args in ARGUMENTS.items() for name in names.split()}


def test_the_table_is_whole():
    theirs = {f for f in vars(special).values() if isinstance(f, np.ufunc)}
    assert theirs & HANDLERS.keys() == TABLE.keys()


@pytest.mark.parametrize("function", TABLE, ids=lambda f: f.__name__)
@pytest.mark.parametrize(("backend", "dtype"), [(b, d) for b in BACKENDS for d in DTYPES])
def test_values_and_gradients(function, backend, dtype):
    args, g = TABLE[function], scg.Graph(dtype)
    g.cost("result", function(*(g.param(str(k), x) for k, x in enumerate(args))))
    s = scg.surrogate(g, 1, wrt=["1"] if "pdtr" in function.__name__ else None, backend=backend)
    result = s.sample()["result"][0]
    assert result.dtype == dtype
    np.testing.assert_allclose(result, function(*args), rtol=1e-12 if dtype == np.float64 else 1e-5, atol=1e-37)
    for name, gradient in s.grad().items():
        for row, found in zip(args.T, gradient):
            k = int(name)
            truth = slope(lambda x, row=row, k=k: function(*row[:k], x, *row[k + 1 :]), row[k])
            floor = 1e-11 * abs(function(*row) / (row[k] or 1))  # the rounding of the differences themselves
            assert found == pytest.approx(truth, rel=2e-4, abs=floor * (1 if dtype == np.float64 else 1e5) + 1e-12), row


def normal_quantile(log_p):
    return mpmath.findroot(lambda z: EXACT["log_ndtr"](z) / log_p - 1, special.ndtri_exp(float(log_p)), tol=1e-40)


EXACT = {  # SciPy's own lose digits in the tails and next to poles
    "gammaln": lambda x: mpmath.loggamma(x).real,
    "digamma": mpmath.digamma,
    "erf": mpmath.erf,
    "erfc": mpmath.erfc,
    "erfcx": lambda x: mpmath.erfc(x) * mpmath.exp(x * x),
    "ndtr": mpmath.ncdf,
    "log_ndtr": lambda x: mpmath.log(mpmath.ncdf(x)) if x < 0 else mpmath.log1p(-mpmath.ncdf(-x)),
    "ndtri": lambda p: normal_quantile(mpmath.log(p)),
    "ndtri_exp": normal_quantile,
}


@pytest.mark.parametrize("name", EXACT)
def test_the_native_forms_hold_everywhere(name):
    rng, function = np.random.default_rng(0), getattr(special, name)
    sizes = np.r_[np.exp(rng.uniform(-60, 12, 80)), rng.uniform(0, 26, 80), rng.random(80), 0.5 + 1e-13, 1 + 1e-9]
    x = np.r_[sizes, -sizes]
    x = x[np.isfinite(function(x))]
    with mpmath.workdps(60):
        exact = [float(EXACT[name](mpmath.mpf(value))) for value in x]
    np.testing.assert_allclose(evaluate(function, x), exact, rtol=1e-13, atol=1e-14 if name == "digamma" else 1e-300)
    edges = np.array([np.nan, np.inf, 0.0, 0.5, 1.0, 2.0, -1.0, 1e300, -1e300, 1e-300])
    np.testing.assert_allclose(evaluate(function, edges), function(edges), rtol=1e-13)


@pytest.mark.parametrize(
    ("function", "exact"),
    [
        (special.gammaln, EXACT["gammaln"]),
        (special.digamma, mpmath.digamma),
        (trigamma, lambda x: mpmath.psi(1, x)),
    ],
)
def test_the_quicker_forms_of_a_float32_graph_are_exact_to_its_rounding(function, exact):
    x = np.float32(np.r_[np.linspace(0.01, 12, 300), np.geomspace(1e-6, 1e12, 50), 1 + 1e-6, 2 - 1e-6, -0.5, -7.3])
    truth = [float(exact(mpmath.mpf(float(value)))) for value in x]
    allowed = 1e-8 if function is special.digamma else 0  # next to its root
    np.testing.assert_allclose(evaluate(function, x, dtype=np.float32), truth, rtol=2**-23, atol=allowed)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "error"), [(np.float64, 2e-12), (np.float32, 2e-7)])
def test_counts_and_shares_keep_their_digits_at_any_total(dtype, error, backend):
    """On both sides of the totals at which the formulas change."""
    n = np.array([3, 10, 290, 310, 5000, 9e5, 1.1e6, 1.6e7])
    k, p, lgamma = np.floor(0.25 * n + np.sqrt(n) / 2), mpmath.mpf(0.25), mpmath.loggamma

    def log_masses(k, n, p):
        families = scg.Binomial(n, probs=p), scg.NegativeBinomial(n - k, probs=p)
        return np.stack([*(x.log_prob(k) for x in families), scg.Beta(k, n - k).log_prob(p)])

    def exact(k, n):
        ways, probability = lgamma(n) - lgamma(k + 1) - lgamma(n - k), k * mpmath.log(p) + (n - k) * mpmath.log(1 - p)
        return [float(ways + probability + mpmath.log(x)) for x in (n / (n - k), 1, k / (p * (1 - p)))]

    with mpmath.workdps(40):
        truth = np.transpose([exact(*map(mpmath.mpf, pair)) for pair in zip(k, n)])
    found = evaluate(log_masses, k, n, 0.25, dtype=dtype, backend=backend)
    np.testing.assert_allclose(found, truth, rtol=error, atol=error)


def test_shape_derivatives_hold_far_out_in_a_tail():
    g = scg.Graph()
    g.cost("c", np.log(special.gammaincc(g.param("a", 3.0), 600.0)))
    assert scg.surrogate(g).grad()["a"] == pytest.approx(
        slope(lambda a: np.log(special.gammaincc(a, 600)), 3), rel=1e-9
    )
