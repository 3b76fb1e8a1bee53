"""A smooth function that saturates hides its slope from the samples. No tool may certify what they show."""

import warnings

import numpy as np
import pytest
from scipy import special, stats

import scg
from tests.support import compiled

COLD, CLASSES = 1e-7, np.arange(3.0)


def gauss(g, t, name="x", **settings):
    return g.stochastic(name, scg.Normal(t, 1.0), **{"estimator": "pathwise", **settings})


def of_a_draw(cost, **options):
    return compiled(lambda g, t: g.cost("c", cost(gauss(g, t))), **options)


def estimated(s, **options):
    with warnings.catch_warnings(action="ignore"):
        return s.estimate(**options)


HIDDEN = {
    "tanh": lambda x: np.tanh(x / COLD),
    "sigmoid beside a constant slope": lambda x: scg.sigmoid(x / COLD) + 2 * x,
    "erf beside a noisy slope": lambda x: special.erf(x / COLD) + x**2,
    "within a term": lambda x: (np.arctan(x / COLD) + x) ** 2,
    "a bump": lambda x: np.exp(-((x / COLD) ** 2)) / COLD + x**2,
    "softmax": lambda x: scg.softmax(x * (CLASSES - 1) / COLD) @ (x + CLASSES) ** 2,
    "a step that no sample crosses": lambda x: 1e6 * np.tanh((x - 5) / COLD) + x**2,
    "a tiny constant in a divisor": lambda x: x / (abs(x) + COLD) + x**2,
    "the same, where no sample crosses": lambda x: (x + 5) / np.sqrt((x + 5) ** 2 + 1e-40) + 1e6 * x,
    "a clipped line": lambda x: np.clip(x / COLD, 0, 1) + x**2,
    "two soft ramps": lambda x: np.logaddexp(0, x / COLD + 1) - np.logaddexp(0, x / COLD) + x**2,
    "a power": lambda x: 2 ** -((x / COLD) ** 2) / COLD + x**2,
    "a soft maximum that no sample turns": lambda x: scg.logsumexp((x - 5) * CLASSES / COLD),
    "a distribution function": lambda x: special.gammainc(1e10, 1e10 * np.exp(x)),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_hidden_slope_is_doubted(name):
    s = of_a_draw(HIDDEN[name])
    assert estimated(s).doubts and estimated(s, atol=1.0, max_repeats=400).reached is False


@pytest.mark.parametrize("sampling", ["antithetic", "sobol"])
def test_under_coupled_samples(sampling):
    with pytest.warns(UserWarning, match="`tanh`, in .*test_saturation.py.* is so steep"):
        of_a_draw(lambda x: np.tanh(x / COLD) + x**2, sampling=sampling).estimate()


def test_underflow_is_not_exactness():
    result = estimated(of_a_draw(lambda x: 1e30 * np.exp(8 * x - 140), dtype=np.float32))
    assert result.cost == result.grad["t"] == 0 and [x[:8] for x in result.doubts] == ["The cost", "The grad"]


@pytest.mark.parametrize("estimator", ["score", "enumerate"])
@pytest.mark.parametrize("family", [scg.Bernoulli, scg.Categorical])
def test_a_cold_probability(family, estimator):
    def build(g, t):
        x = gauss(g, t)
        logits = x / COLD * (1 if family is scg.Bernoulli else CLASSES)
        g.cost("c", g.stochastic("k", family(logits=logits), estimator=estimator) + x**2)

    assert "so steep" in str(estimated(compiled(build)))


def test_in_a_loop():
    def build(g, t):
        g.cost("c", g.scan(lambda y, _: (np.tanh(gauss(g, y) / COLD) + t, None), t, length=3)[0] ** 2)

    assert "so steep" in str(estimated(compiled(build)))


def test_goes_on_until_the_slope_has_shown():
    result = of_a_draw(lambda x: np.tanh(x / 1e-4) + x**2).estimate(atol=0.2)
    assert result.reached and abs(result.grad["t"] - 2 * stats.norm.pdf(0.3) - 0.6) < 4 * result.stderr["t"]


EXACT = {
    "out of reach": (lambda x: np.tanh(x + 50) + 2 * x, 2),
    "underflow out of reach": (lambda x: np.exp(x - 1000) + 2 * x, 2),
    "a shifted soft maximum": (lambda x: scg.logsumexp(x + CLASSES), 1),
    "functions that cancel": (lambda x: np.log(np.exp(x)), 1),
}


@pytest.mark.parametrize("name", EXACT)
def test_what_no_draw_can_change_stays_exact(name):
    result = of_a_draw(EXACT[name][0]).estimate(rtol=1e-9)
    assert result.reached and result.repeats == 100 and result.grad["t"] == pytest.approx(EXACT[name][1])


SOUND = {
    "steep but seen": lambda x: np.tanh(20 * x) + np.clip(5 * x, 0, 1),
    "a soft maximum": lambda x: COLD * scg.logsumexp(x * CLASSES / COLD),
    "a rare term that is too small to matter": lambda x: x**2 + np.maximum(x, 6),
    "a ratio that is constant but for rounding": lambda x: (3 * np.exp(x)) / np.exp(x) + x**2,
}


@pytest.mark.parametrize("name", SOUND)
def test_no_doubt(name):
    assert not of_a_draw(SOUND[name]).estimate().doubts


def test_a_score_needs_no_slope():
    result = compiled(lambda g, t: g.cost("c", np.tanh(gauss(g, t, estimator="score") / COLD))).estimate(rtol=0.05)
    assert result.reached and abs(result.grad["t"] - 2 * stats.norm.pdf(0.3)) < 4 * result.stderr["t"]


def test_doubts_follow_the_temperature_of_the_call():
    s = compiled(lambda g, t: g.cost("c", np.tanh(gauss(g, t) / g.input("temperature", 1.0))))
    assert not s.estimate().doubts and estimated(s, inputs={"temperature": COLD}).doubts


def test_check_neither_passes_nor_fails_it():
    result = scg.check(of_a_draw(lambda x: np.tanh(x / 1e-9) + x, samples=256), seed=0, seconds=120)
    assert result.verdict == "inconclusive" and "so steep" in str(result)
