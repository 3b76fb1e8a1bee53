"""Distributions whose elements are vectors, against `scipy.stats` and against known moments."""

import numpy as np
import pytest
from scipy import special, stats

import scg
from tests.support import BACKENDS, DTYPES, assert_mean, assert_unbiased, compiled

ROOT = np.array([[1.0, 0, 0], [0.5, 2, 0], [-0.75, 0.25, 0.5]])
PROPORTIONS, LOC = np.array([0.125, 0.5, 0.375]), np.array([0.5, -1.0, 2.0])
WEIGHTS = np.array([1.0, -2.0, 0.5])


def root(t):
    return ROOT + t * np.tri(3)


def covariance(t):
    return root(t) @ root(t).T


def normal(t):
    return stats.multivariate_normal(t * LOC, covariance(t))


def proportions(t):
    return scg.softmax(t * LOC)


def multinomial(n, p=proportions):
    return lambda t: scg.Multinomial(n, probs=3 * p(t)), lambda t: stats.multinomial(n, p(t))


def dirichlet(total):
    return lambda t: scg.Dirichlet(total * (PROPORTIONS + t)), lambda t: stats.dirichlet(total * (PROPORTIONS + t))


PAIRS = {
    "covariance": (lambda t: scg.MultivariateNormal(t * LOC, covariance(t)), normal),
    "precision": (lambda t: scg.MultivariateNormal(t * LOC, precision_matrix=np.linalg.inv(covariance(t))), normal),
    "scale_tril": (lambda t: scg.MultivariateNormal(t * LOC, scale_tril=root(t)), normal),
    "independent": (
        lambda t: scg.Independent(scg.Normal(t * LOC, PROPORTIONS + t), 1),
        lambda t: stats.multivariate_normal(t * LOC, (PROPORTIONS + t) ** 2),
    ),
    "Dirichlet": dirichlet(3.0),
    "sparse Dirichlet": dirichlet(0.5),
    "sharp Dirichlet": dirichlet(1000.0),
    "OneHotCategorical": (lambda t: scg.OneHotCategorical(logits=t * LOC), multinomial(1)[1]),
    "Multinomial": multinomial(7),
    "large Multinomial": multinomial(1000),
    "masked Multinomial": multinomial(40, lambda t: scg.softmax(t * LOC + [0, -np.inf, 0])),
}
T = 0.25


def moments(d):
    mean = d.mean() if callable(d.mean) else d.mean
    return mean, d.cov() if callable(d.cov) else d.cov


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize(("backend", "dtype"), [(b, d) for b in BACKENDS for d in DTYPES])
def test_values_and_draws(name, backend, dtype):
    ours, theirs = PAIRS[name][0], PAIRS[name][1](T)
    values = np.round(theirs.rvs(5, random_state=0) * 2**20) / 2**20  # which float32 holds
    if "Dirichlet" in name:
        values = np.maximum(values, 2**-20)
        values[range(5), values.argmax(1)] += 1 - values.sum(1)
    mean, cov = moments(theirs)
    log_prob = (
        theirs.logpmf(values) if hasattr(theirs, "logpmf") else theirs.logpdf(values.T if "Dir" in name else values)
    )
    truths = {"log_prob": log_prob, "mean": mean, "variance": np.diag(cov), "entropy": theirs.entropy()}

    def answers(d):
        return {"log_prob": d.log_prob(values), "mean": d.mean, "variance": d.variance, "entropy": d.entropy()}

    g = scg.Graph(dtype)
    d = ours(g.input("t", T))
    for key, node in answers(d).items():
        g.deterministic(key, node)
    g.deterministic("own", d.log_prob(g.stochastic("x", d, (20_000, 3))))
    found = {key: value[0] for key, value in scg.surrogate(g, 1, seed=0, backend=backend).sample().items()}
    for key, plain in answers(ours(T)).items():
        np.testing.assert_allclose(plain, truths[key], rtol=1e-9, atol=1e-12)
        np.testing.assert_allclose(found[key], truths[key], rtol=1e-9 if dtype == np.float64 else 5e-5, atol=1e-12)
        assert found[key].dtype == dtype
    offsets = found["x"] - mean
    assert_mean(found["x"], mean)
    assert_mean(offsets[:, :, None] * offsets[:, None, :], cov)
    assert_mean(found["own"], -truths["entropy"])


@pytest.mark.parametrize(
    ("name", "estimator"),
    [(n, e) for n in PAIRS for e in ("score", "pathwise") if e == "score" or n[-1] != "l" or "_" in n],
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients(name, estimator, dtype):
    ours, theirs = PAIRS[name]

    def second_moment(t):
        mean, cov = moments(theirs(t))
        return WEIGHTS @ cov @ WEIGHTS + (WEIGHTS @ mean - 1) ** 2

    def build(g, t):
        g.cost("c", (g.stochastic("x", ours(t), estimator=estimator) @ WEIGHTS - 1) ** 2)

    assert_unbiased(build, second_moment, T, samples=8192, dtype=dtype)


def test_batches_of_matrices_and_of_totals():
    covariances, x = np.stack([covariance(0.0), covariance(1.0)]), np.arange(12.0).reshape(4, 1, 3)
    theirs = np.stack([stats.multivariate_normal(LOC, c).logpdf(x[:, 0]) for c in covariances], -1)
    np.testing.assert_allclose(scg.MultivariateNormal(LOC, covariances).log_prob(x), theirs)
    s = compiled(lambda g, t: g.stochastic("n", scg.Multinomial([0, 3, 500], logits=t * np.arange(5)), (2, 3, 5)))
    assert np.all(s.sample()["n"].sum(-1) == [0, 3, 500])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"covariance_matrix": [[1, 2], [2, 1]]}, "must be positive definite"),
        ({"precision_matrix": [[1, 0.5], [0, 1]]}, "must be symmetric"),
        ({"scale_tril": [[1, 0.5], [0, 1]]}, "must be lower triangular"),
        ({"scale_tril": [[1, 0], [0, -1]]}, "diagonal of `scale_tril`"),
    ],
)
def test_a_bad_matrix_is_named(arguments, message):
    with pytest.raises(scg.NumericalError, match=message):
        scg.MultivariateNormal([0, 0], **arguments)
    ((name, matrix),) = arguments.items()
    for use in (lambda g, d: g.stochastic("x", d), lambda g, d: d.log_prob([0, 1])):
        with pytest.raises(scg.NumericalError, match=message):
            compiled(lambda g, t, use=use: g.cost("c", use(g, scg.MultivariateNormal(0, **{name: t}))), matrix).grad()


def test_a_mixture_of_vectors():
    def mixture(t):
        components = scg.Independent(scg.Normal(t * ROOT[:2], 0.5), 1)
        return scg.MixtureSameFamily(scg.Categorical(logits=t * LOC[:2]), components)

    weights = special.softmax(LOC[:2])
    truth = np.log(weights @ stats.norm.pdf(PROPORTIONS, ROOT[:2], 0.5).prod(-1))
    assert mixture(1.0).log_prob(PROPORTIONS) == pytest.approx(truth)
    assert_unbiased(
        lambda g, t: g.cost("c", g.stochastic("x", mixture(t))),
        lambda t: special.softmax(t * LOC[:2]) @ ROOT[:2].sum(1) * t,
    )


def test_a_mixture_is_pathwise_only_if_its_weights_stay():
    def build(moving):
        def graph(g, t):
            weights = scg.Categorical(logits=LOC * (t if moving else 1))
            g.cost("c", g.stochastic("x", scg.MixtureSameFamily(weights, scg.Gamma(t * PROPORTIONS, 1))))

        return graph

    assert [compiled(build(moving)).estimator("x") for moving in (False, True)] == ["pathwise", "score"]
    assert_unbiased(build(False), lambda t: t * special.softmax(LOC) @ PROPORTIONS)
    assert_unbiased(build(True), lambda t: t * special.softmax(t * LOC) @ PROPORTIONS, samples=8192)
