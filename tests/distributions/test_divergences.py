"""Every closed-form divergence, against quadrature or summation of SciPy's densities."""

import itertools
import warnings

import numpy as np
import pytest
from scipy import integrate, special

import scg
from tests.distributions.test_vector_distributions import PAIRS
from tests.families import CONTINUOUS, DISCRETE, FAMILIES
from tests.support import compiled, slope

# The standard pairs, as q: all p. More are known; whatever is, must be right.
STANDARD = {
    "Beta": "Beta Exponential Gamma Normal Uniform Pareto",
    "Exponential": "Exponential Gamma Gumbel Normal Beta Uniform",
    "Gamma": "Gamma Exponential Gumbel Normal Chi2",
    "Gumbel": "Gumbel Normal Gamma",
    "Laplace": "Laplace Normal",
    "Normal": "Normal Gumbel Laplace Exponential",
    "Pareto": "Pareto Exponential Gamma Normal",
    "Uniform": "Uniform Beta Exponential Gamma Gumbel Normal Pareto",
    "Weibull": "Weibull Gamma",
    "Bernoulli": "Bernoulli Poisson",
    **{name: name for name in ["Cauchy", "HalfNormal", "LogNormal", "InverseGamma", "VonMises", "tanh"]},
    **{name: name for name in ["Categorical", "Poisson", "Binomial", "Geometric", "NegativeBinomial"]},
}
INNER = {"Uniform": (0.25, 0.75), "TruncatedNormal": (0.5, 1.5, 0.25, 0.5)}
OUTER = {"Pareto": (0.125, 2.5), "Binomial": (7, 0.625), "NegativeBinomial": (3.5, 0.5)}


def by_quadrature(q, p, discrete):
    if discrete:
        counts = np.arange(q.ppf(1 - 1e-15) + 1)
        return q.pmf(counts) @ (q.logpmf(counts) - p.logpmf(counts))
    if q.support()[0] < p.support()[0] or q.support()[1] > p.support()[1]:
        return np.inf
    ends = (-np.pi, np.pi) if q.dist.name == "vonmises" else q.support()

    def integrand(x):
        log_q = q.logpdf(x)
        return np.where(log_q > -700, np.exp(log_q) * (log_q - p.logpdf(x)), 0.0)

    middle = q.median()
    return sum(integrate.tanhsinh(integrand, *half).integral for half in ((ends[0], middle), (middle, ends[1])))


@pytest.mark.parametrize("mine", FAMILIES)
def test_pairs_of_scalar_families(mine):
    first = INNER.get(mine, FAMILIES[mine].rows[0])
    for theirs in DISCRETE if mine in DISCRETE else CONTINUOUS:
        second = OUTER.get(theirs) or 1.25 * np.array(FAMILIES[theirs].rows[0])
        try:
            ours = scg.kl(FAMILIES[mine].ours(*first), FAMILIES[theirs].ours(*second))
        except scg.GraphError as error:
            assert theirs not in STANDARD.get(mine, "").split() and "q.log_prob(z) - p.log_prob(z)" in str(error)
            continue
        if ours == np.inf and mine in ("Cauchy", "mixture"):
            continue  # a Cauchy's moments diverge, which quadrature cannot show
        with warnings.catch_warnings(action="ignore"):
            truth = by_quadrature(FAMILIES[mine].theirs(*first), FAMILIES[theirs].theirs(*second), mine in DISCRETE)
        assert ours == pytest.approx(truth, rel=1e-7), theirs


@pytest.mark.parametrize("mine", STANDARD)
def test_gradients_of_the_standard_pairs(mine):
    def total(t):
        first = [
            x if k in FAMILIES[mine].fixed or mine == "NegativeBinomial" and not k else x * t for k, x in enumerate(row)
        ]
        return sum(scg.kl(FAMILIES[mine].ours(*first), p) for p in others)

    row = INNER.get(mine, FAMILIES[mine].rows[0])
    others = [FAMILIES[p].ours(*(OUTER.get(p) or 1.25 * np.array(FAMILIES[p].rows[0]))) for p in STANDARD[mine].split()]
    others = [p for p in others if np.isfinite(scg.kl(FAMILIES[mine].ours(*row), p))]
    value, gradient = compiled(lambda g, t: g.cost("c", total(t)), 1.0).value_and_grad()
    assert value == pytest.approx(total(1.0)) and gradient["t"] == pytest.approx(slope(total, 1.0), abs=1e-9)


@pytest.mark.parametrize("name", ["covariance", "scale_tril", "independent", "Dirichlet", "Multinomial"])
def test_vectors(name):
    ours, (q, p) = PAIRS[name][0], map(PAIRS[name][1], (0.25, 0.5))
    if name == "Multinomial":
        counts = np.array([n for n in itertools.product(range(8), repeat=3) if sum(n) == 7])
        truth = special.rel_entr(q.pmf(counts), p.pmf(counts)).sum()
    elif name == "Dirichlet":
        mean_log = special.digamma(q.alpha) - special.digamma(q.alpha.sum())
        truth = -q.entropy() - (p.alpha - 1) @ (mean_log - np.log(q.mean())) - p.logpdf(q.mean())
    else:
        truth = -q.entropy() - p.logpdf(q.mean) + 0.5 * np.trace(np.linalg.solve(p.cov, q.cov))
    assert scg.kl(ours(0.25), ours(0.5)) == pytest.approx(truth)
    assert compiled(lambda g, t: g.cost("c", scg.kl(ours(t), ours(0.5))), 0.25).value() == pytest.approx(truth)


def test_a_subclass_with_its_own_density_has_no_closed_form():
    class Renamed(scg.Normal):
        pass

    class Changed(scg.Normal):
        def log_density(self, value):
            return -np.abs(value)

    assert scg.kl(Renamed(0, 1), scg.Normal(1, 1)) == 0.5
    with pytest.raises(scg.GraphError, match="no closed form"):
        scg.kl(Changed(0, 1), scg.Normal(1, 1))
