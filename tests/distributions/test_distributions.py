"""One table of distributions against `scipy.stats`: values, draws and gradients."""

import functools
import warnings

import numpy as np
import pytest
from scipy import stats

import scg
from scg.estimators import ESTIMATORS
from tests.families import DISCRETE, FAMILIES
from tests.support import BACKENDS, DTYPES, assert_mean

LEVELS = np.array([1e-3, 0.1, 0.35, 0.5, 0.8, 0.99], np.float32).astype(float)
NODES, WEIGHTS = np.polynomial.legendre.leggauss(200)
NO_CLOSED_FORM = {
    "VonMises": {"cdf", "icdf"},
    "NegativeBinomial": {"entropy"},
    "mixture": {"entropy", "icdf"},
    **dict.fromkeys(["exp", "sigmoid", "tanh"], {"mean", "variance", "entropy"}),
}
every_family = pytest.mark.parametrize("name", FAMILIES)
everywhere = pytest.mark.parametrize(("backend", "dtype"), [(b, d) for b in BACKENDS for d in DTYPES])


def rows_of(name):
    """Numbers that both dtypes hold exactly."""
    return np.array(FAMILIES[name].rows, np.float32).astype(float)


def their_answers(name, row):
    d = FAMILIES[name].theirs(*row)
    values = np.append(d.ppf(LEVELS), [d.support()[0] - 1, d.support()[1] + 1])
    values = np.where(np.isfinite(values), values, values[0]).astype(np.float32).astype(float)
    values[-1] += 0.5 * (name in DISCRETE and "Bernoulli" not in name)
    methods = {"mean": d.mean, "variance": d.var, "entropy": d.entropy}
    if name in DISCRETE:  # SciPy's own sums stop too early
        methods["entropy"] = lambda: stats.entropy(d.pmf(np.arange(d.ppf(1 - 1e-15) + 2)))
    if name == "TruncatedNormal":  # SciPy's is NaN with an infinite end
        methods["entropy"] = lambda: -d.expect(d.logpdf)
    if name == "VonMises":  # the circular ones
        methods["variance"] = lambda: d.expect(lambda x: 1 - np.cos(x - row[0]), points=row[:1])
        methods["mean"] = lambda: row[0]
    skipped = NO_CLOSED_FORM.get(name, set()) | ({"icdf"} if name in DISCRETE else set())
    found = {
        "log_prob": (values, d.logpmf(values) if name in DISCRETE else d.logpdf(values)),
        "cdf": (values, d.cdf(values)),
        "icdf": (LEVELS, d.ppf(LEVELS)),
    } | {key: (None, method()) for key, method in methods.items() if key not in skipped}
    return {key: found[key] for key in found if key not in skipped}


@functools.cache
def expected(name):
    """For each method and row: its argument, and SciPy's answer."""
    with warnings.catch_warnings(action="ignore"):
        answers = [their_answers(name, row) for row in rows_of(name)]
    return {key: [found[key] for found in answers] for key in answers[0]}


def answer(distribution, key, x):
    member = getattr(distribution, key)
    return member if key in ("mean", "variance") else member() if x is None else member(x)


def assert_close(ours, theirs, key, row, dtype):
    if key in ("mean", "variance") and not np.isfinite(theirs):
        assert not np.isfinite(ours)
        return
    rtol, atol = (1e-7, 1e-9) if dtype == np.float64 else (2e-5, 2e-6)
    if key not in ("log_prob", "entropy"):
        atol = 1e-37 if key == "variance" else atol * np.abs(row[row != 0]).min(initial=1)
    np.testing.assert_allclose(ours, theirs, rtol, atol, err_msg=f"{key} for {row}")


@every_family
def test_values_on_plain_arrays(name):
    for key, answers in expected(name).items():
        for row, (x, theirs) in zip(rows_of(name), answers):
            assert_close(answer(FAMILIES[name].ours(*row), key, x), theirs, key, row, np.float64)
    for key in NO_CLOSED_FORM.get(name, ()):
        with pytest.raises(scg.GraphError, match=f"no closed form for its {key}"):
            answer(FAMILIES[name].ours(*rows_of(name)[0]), key, 0.5 if "cdf" in key else None)


@functools.cache
def cells(name, k):
    """Upper ends of about 40 cells, and their probabilities."""
    theirs = FAMILIES[name].theirs(*rows_of(name)[k])
    ends = np.unique(theirs.ppf(np.r_[2e-4, 2e-3, np.linspace(0, 1, 41)[1:-1], 1 - 2e-3, 1 - 2e-4]))
    ends = ends if name in DISCRETE else np.unique(ends.astype(np.float32)).astype(float)
    return ends, np.diff(np.r_[0, theirs.cdf(ends), 1])


@every_family
@everywhere
def test_values_and_draws_in_a_graph(name, backend, dtype):
    g, rows, count = scg.Graph(dtype), rows_of(name), 40_000
    for k, row in enumerate(rows):
        d = FAMILIES[name].ours(*(g.input(f"argument {k} {j}", value) for j, value in enumerate(row)))
        for key, answers in expected(name).items():
            x = answers[k][0]
            g.deterministic(f"{key} {k}", answer(d, key, None if x is None else g.input(f"x {key} {k}", x)))
        g.deterministic(f"own {k}", d.log_prob(g.stochastic(f"draw {k}", d, (count,))))
    found = {key: value[0] for key, value in scg.surrogate(g, 1, seed=0, backend=backend).sample().items()}

    for k, row in enumerate(rows):
        for key, answers in expected(name).items():
            assert found[f"{key} {k}"].dtype == dtype
            assert_close(found[f"{key} {k}"], answers[k][1], key, row, dtype)
        draws = found[f"draw {k}"]
        assert np.isfinite(found[f"own {k}"]).all() and draws.dtype == (int if name == "Categorical" else dtype)
        if name == "VonMises":
            assert np.all(np.abs(draws) <= np.pi + 1e-6)
            draws = row[0] + (draws - row[0] + np.pi) % (2 * np.pi) - np.pi
        ends, probabilities = cells(name, k)
        observed = np.bincount(np.searchsorted(ends, draws), minlength=len(probabilities))
        possible = probabilities > 1e-12
        assert not observed[~possible].any()
        if possible.sum() > 1:
            fit = stats.chisquare(observed[possible], count * probabilities[possible], sum_check=False)
            assert fit.pvalue > 1e-5, row


def bump(name, theirs):
    """A bounded cost, which has a mean whatever the tails, and which is sensitive to every argument."""
    if name == "VonMises":
        return lambda x: np.cos(x - 1) + np.sin(2 * x)
    low, high = theirs.ppf([0.2, 0.7])
    return lambda x: np.tanh((x - high) / (high - low or 1.0))


def mean_of(cost, theirs, discrete):
    if discrete:
        counts = np.arange(theirs.ppf(1 - 1e-12) + 20)
        return theirs.pmf(counts) @ cost(counts)
    if getattr(getattr(theirs, "dist", None), "name", None) == "vonmises":  # Its quantiles are slow to find.
        angles = np.linspace(-np.pi, np.pi, 20_000, endpoint=False)
        return 2 * np.pi * np.mean(theirs.pdf(angles) * cost(angles))
    return 0.5 * WEIGHTS @ cost(theirs.ppf(0.5 * (NODES + 1)))


@functools.cache
def true_derivatives(name, k):
    """The cost, and the derivative of its mean in each argument that is inside its domain."""
    family, row = FAMILIES[name], rows_of(name)[k]
    cost, derivatives = bump(name, family.theirs(*row)), {}
    spread = np.diff(family.theirs(*row).ppf([0.2, 0.7]))[0] or 1.0
    for j in set(np.flatnonzero(np.isfinite(row))) - set(family.fixed):
        h = 1e-4 * (min(abs(row[j]), max(spread, 1e-3 * abs(row[j]))) or spread) * (np.arange(len(row)) == j)
        up, down = (mean_of(cost, family.theirs(*at), name in DISCRETE) for at in (row + h, row - h))
        derivatives[j] = (up - down) / (2 * h[j])
    return cost, derivatives


def inner_rows(name):
    """Those with no probability of exactly 0."""
    at_edge = [name in DISCRETE and "logits" not in name and (0 in row or row[-1] == 1) for row in rows_of(name)]
    return np.flatnonzero(np.logical_not(at_edge))


def estimators_of(name):
    """All that accept it."""
    d = FAMILIES[name].ours(*FAMILIES[name].rows[0])
    valid = [key for key, estimator in ESTIMATORS.items() if estimator.refusal(d) is None]
    return [key for key in valid if (name, key) != ("mixture", "pathwise")]  # as its weights move


@pytest.mark.parametrize(("name", "estimator"), [(name, e) for name in FAMILIES for e in estimators_of(name)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients(name, estimator, dtype):
    family, g, truths = FAMILIES[name], scg.Graph(dtype), {}
    for k in inner_rows(name):
        if estimator == "enumerate" and rows_of(name)[k][0] > 1000:
            continue  # as slow as it is long
        cost, derivatives = true_derivatives(name, k)
        arguments = [v if j in family.fixed else g.param(f"{k} {j}", v) for j, v in enumerate(rows_of(name)[k])]
        x = g.stochastic(f"x {k}", family.ours(*arguments), None, estimator)
        g.cost(f"cost {k}", cost(x))
        refused = family.moving_support if estimator == "score" else ()
        truths |= {f"{k} {j}": slope for j, slope in derivatives.items() if j not in refused}
    telling = 0.05 * max(map(abs, true_derivatives(name, 0)[1].values()))
    s = scg.surrogate(g, 2048, wrt=truths)
    draws = [s.grad(seed=seed) for seed in range(60)]
    reference = scg.surrogate(g, 2048, wrt=truths, backend="autograd").grad(seed=0)
    for key, truth in truths.items():
        error = assert_mean([gradient[key] for gradient in draws], truth, rounding=1e-4)
        assert abs(reference[key] - draws[0][key]) <= (1e-6 if dtype == np.float64 else 0.1) * error + 1e-5 * abs(truth)
        assert error < telling or not key.startswith("0 "), "too noisy to tell"
    if estimator == "score":
        for j in family.moving_support:
            with pytest.raises(scg.BiasError, match="support moves"):
                scg.surrogate(g, wrt=[f"0 {j}"]).grad()
