"""`check` passes what is right, fails what is slightly wrong, and says when it cannot tell."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

import scg
from tests.support import compiled


def checked(build, at=0.3, dtype=np.float64, rtol=0.2, seconds=120, **options):
    """The time limit is far off, so that a verdict does not depend on the machine."""
    return scg.check(compiled(build, at, dtype, **{"samples": 256, **options}), seed=0, rtol=rtol, seconds=seconds)


def normal(g, loc, scale=1.0, **settings):
    return g.stochastic("x", scg.Normal(loc, scale), **settings)


def flips_until_heads(g, t):
    def step(_, __):
        g.cost("flips", 1.0)
        return g.stochastic("heads", scg.Bernoulli(probs=t), estimator="score"), None

    g.scan(step, 0.0, length=3, until=lambda heads: heads > 0)


def three_kinds(g, t):
    k = g.stochastic("k", scg.Binomial(3, probs=t), estimator="score")
    z = g.stochastic("z", scg.OneHotCategorical(logits=np.array([0, -np.inf, 0]) + t * np.array([0, 0, 1])))
    g.cost("c", k + z[2] + g.stochastic("j", scg.Categorical(probs=scg.array([1 - t, t])), shape=(2,)).prod())


@pytest.mark.parametrize(
    ("build", "at", "truth"),
    [
        (flips_until_heads, 0.3, -1 - 2 * 0.7),
        (three_kinds, 0.3, 3 + expit(0.3) * expit(-0.3) + 0.6),
        (lambda g, t: g.cost("c", 3 * g.stochastic("b", scg.Bernoulli(probs=t))), 0.0, 3),
        (lambda g, t: g.cost("c", (1e6 + t * t) - 1e6), 0.3, 0.6),
        (lambda g, t: g.cost("c", np.sin(1e6 * t)), 0.0, 1e6),
        (lambda g, t: g.cost("c", np.exp(-((t - 1e4) ** 2))), 1e4 + 1, -2 / np.e),
    ],
    ids=["until", "kinds", "edge of the domain", "cancellation", "tiny scale", "large offset"],
)
def test_small_discrete_graphs_are_enumerated(build, at, truth):
    result = checked(build, at)
    assert result.ok and result and "exact sum" in result.reference
    assert result.findings[0].reference == pytest.approx(truth, rel=1e-5)


UNBIASED = {
    "a step": (lambda g, t: g.cost("c", normal(g, t) > 0), 0.3, stats.norm.pdf(0.3)),
    "small units": (lambda g, t: g.cost("c", normal(g, t, 1e-5) > 0), 0.0, 1e5 * stats.norm.pdf(0)),
    "large units": (lambda g, t: g.cost("c", normal(g, t, 1e4) > 0), 0.0, 1e-4 * stats.norm.pdf(0)),
    "counts": (lambda g, t: g.cost("c", g.stochastic("n", scg.Poisson(t)) ** 2), 3.0, 7),
    "a black box": (
        lambda g, t: g.cost(
            "c", scg.blackbox(lambda x, rng: x + rng.random(len(x)), normal(g, t), rng=True, vectorized=True)
        ),
        0.3,
        1,
    ),
}


@pytest.mark.parametrize("name", UNBIASED)
def test_passes_by_finite_differences(name):
    build, at, truth = UNBIASED[name]
    result = checked(build, at)
    (finding,) = result.findings
    assert result.ok and "finite differences" in result.reference, result
    assert abs(finding.gradient / truth - 1) < finding.bound <= 0.05


FINE = {  # the parameter, the scale of the noise, and the dtype
    "float32": (100.0, 0.05, np.float32),
    "a large offset": (1e9, 0.01, np.float64),
    "at zero": (0.0, 1e-6, np.float32),
}


@pytest.mark.parametrize("name", FINE)
def test_passes_a_step_that_is_narrow_beside_the_parameter(name):
    at, scale, dtype = FINE[name]
    result = checked(lambda g, t: g.cost("c", normal(g, t, scale) > at), at, dtype)
    assert result.ok and abs(result.findings[0].reference * scale / stats.norm.pdf(0) - 1) < result.findings[0].bound


@pytest.mark.parametrize("scale", [1e-2, 1e-5, 1e-7])
def test_a_bend_near_the_precision_does_not_fail(scale):
    result = checked(lambda g, t: g.cost("c", normal(g, t, scale) > 100), 100.0, np.float32, seconds=0.5)
    assert result.verdict != "failed", result


@pytest.mark.parametrize(("at", "dtype"), [(1e7, np.float32), (1e17, np.float64)])
def test_a_wave_that_the_parameter_cannot_resolve_is_inconclusive(at, dtype):
    assert checked(lambda g, t: g.cost("c", np.sin(t)), at, dtype).verdict == "inconclusive"


def test_passes_fine_bends_with_constraints_and_mixed_scales():
    g = scg.Graph()
    p, t = g.param("p", 1 - 1e-10, (0, 1)), g.param("t", [1e9, 1.0, 0.0])
    g.cost("c", np.log1p(-p) + np.tanh((t - np.array([1e9, 1, 0])) / np.array([1e-2, 1e-10, 1e-14])).sum())
    result = scg.check(scg.surrogate(g), seed=0, seconds=120)
    assert [x.reference for x in result.findings] == pytest.approx([-1e10, 1e2, 1e10, 1e14], rel=0.01) and result.ok


def test_passes_a_ripple_that_a_usual_step_would_skip():
    result = checked(lambda g, t: g.cost("c", normal(g, t) + 1e-12 * np.sin(1e12 * t)), 0.0)
    assert result.ok and result.findings[0].reference == pytest.approx(2, rel=0.01)


def test_fails_a_bias_on_a_fine_scale():
    def build(g, t):
        g.cost("c", g.stochastic("b", scg.Bernoulli(logits=(t - 1e9) * 100), estimator=Scaled(1.1)))

    assert checked(build, 1e9).verdict == "failed"


def test_float32_with_constraints_and_a_zero():
    g = scg.Graph(np.float32)
    factor = g.param("factor", np.array([[1.0, 0.0], [0.5, 2.0]]), "cholesky")
    x = g.stochastic("x", scg.MultivariateNormal(g.param("loc", [0.0, 1.0]), scale_tril=factor))
    g.cost("c", x @ x + g.param("w", [0.2, 0.8], "simplex")[0] + np.log(g.param("small", 1e-3, "positive")) / 1e3)
    result = scg.check(scg.surrogate(g, samples=4096), seed=0, rtol=0.2, seconds=120)
    assert result.ok, result
    assert [x.direction for x in result.findings if "factor" in x.direction] == [
        f"factor[{k}]" for k in ("0, 0", "1, 0", "1, 1")
    ]


def test_selections_arguments_and_critics():
    g = scg.Graph()
    t, scale = g.param("t", 5.0), g.input("scale", 1.0)
    b = g.stochastic("b", scg.Bernoulli(logits=t + g.param("u", 0.0)), baseline=scg.Learned(g.param("critic", 0.0)))
    g.cost("kept", scale * b)
    g.cost("dropped", 7 * b)
    s = scg.surrogate(g, samples=256, wrt=["t", "critic"], costs=["kept"])
    result = scg.check(s, {"t": 0.0}, {"scale": 2.0}, seed=0, seconds=120)
    assert result.ok and "'critic'" in result.notes[0]
    assert [x.reference for x in result.findings] == pytest.approx([0.5])


def test_leaves_the_surrogate_as_it_was():
    first, second = (compiled(flips_until_heads, samples=1) for _ in range(2))
    scg.check(first, seconds=0.1)
    assert [first.grad()["t"] for _ in range(20)] == [second.grad()["t"] for _ in range(20)]


@pytest.mark.parametrize("cost", [lambda x: x > 0, lambda x: x**2 + 0.1 * (x > 0), lambda x: np.where(x > 0, x + 1, x)])
def test_fails_a_false_promise_of_continuity(cost):
    result = checked(lambda g, t: g.cost("c", 0.1 * t + scg.assume_continuous(cost(normal(g, t)))), rtol=0.05)
    assert result.verdict == "failed" and not result.ok and "check failed" in str(result)


@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize("continuous", [False, True])
def test_fails_a_gumbel_softmax(hard, continuous):
    def build(g, t):
        b = g.stochastic("b", scg.Bernoulli(logits=t), estimator=scg.GumbelSoftmax(2.0, hard))
        g.cost("c", normal(g, b) if continuous else b)

    (finding,) = checked(build).findings
    assert finding.verdict == "failed" and finding.reference == pytest.approx(expit(0.3) * expit(-0.3), rel=0.03)


class Scaled(scg.Estimator):
    def __init__(self, factor):
        self.factor = factor

    def loss(self, node):
        return node.term(node.log_prob, node.centred(node.cost), self.factor)


class Shifted(scg.Distribution):
    """A normal whose draw moves with `loc` by a factor that its density lacks."""

    def __init__(self, loc, factor):
        self.loc, self.factor = self.argument("loc", loc), factor

    def draw(self, noise, shape):
        return self.factor * self.loc + noise.normal(shape)

    def log_density(self, value):
        return -0.5 * (value - self.loc) ** 2

    def bounds(self):
        return -np.inf, np.inf


def own_estimator(g, t, factor):
    g.cost("c", g.stochastic("b", scg.Bernoulli(logits=t), estimator=Scaled(factor)))


def own_distribution(g, t, factor):
    g.cost("c", g.stochastic("x", Shifted(t, factor), estimator="score"))


@pytest.mark.parametrize("build", [own_estimator, own_distribution])
@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "passed"), (1.03, "failed")])
def test_a_users_own_class(build, factor, verdict):
    assert checked(lambda g, t: build(g, t, factor), rtol=0.05).verdict == verdict


@pytest.mark.parametrize("build", [own_estimator, own_distribution])
def test_fails_one_element_of_many(build):
    factor = np.where(np.arange(100) == 37, 1.04, 1.0)
    result = checked(lambda g, t: build(g, t, factor), np.ones(100), rtol=0.05)
    assert [x.direction for x in result.findings if x.verdict == "failed"] == ["t[37]"], result


def test_passes_a_network():
    g, rng = scg.Graph(np.float32), np.random.default_rng(0)
    z = normal(g, rng.normal(size=(50, 10)) @ g.param("a", rng.normal(size=(10, 40)) / 3))
    g.cost("c", np.square(np.maximum(z, 0) @ g.param("b", rng.normal(size=(40, 50)) / 6) - 1).mean())
    result = scg.check(scg.surrogate(g, samples=1), seed=0, rtol=0.2, seconds=120)
    assert result.ok and len(result.findings) == 4, result


def rare_coin(g, t, estimator):
    return 1e8 * g.stochastic("b", scg.Bernoulli(logits=t - 19), estimator=estimator)


def rare_class(g, t, promise=lambda x: x):
    k = g.stochastic("k", scg.Categorical(logits=np.array([0, 0, -19.0])), estimator="enumerate")
    return g.input("values", [1.0, 2.0, 1e8])[k] * promise(normal(g, t))


def test_a_rare_outcome_that_is_summed_exactly_does_not_fail():
    result = checked(lambda g, t: g.cost("c", rare_class(g, t)))
    assert result.verdict == "inconclusive" and "too rare" in str(result), result


def test_a_bias_beside_an_exact_sum_fails():
    def build(g, t):
        g.cost("c", rare_class(g, t, lambda x: scg.assume_continuous(x + (x > 0))))

    assert checked(build).verdict == "failed"


UNDECIDED = {
    "the gradient misses a rare outcome": lambda g, t: g.cost("c", t + rare_coin(g, t, "score")),
    "the reference misses it": lambda g, t: g.cost("c", normal(g, t) + rare_coin(g, t, "enumerate")),
    "both do": lambda g, t: g.cost("c", normal(g, t) > 7),
    "a kink at the parameter": lambda g, t: g.cost("c", np.maximum(t, 0.3) + np.maximum(0.3, t) ** 2),
    "noise": lambda g, t: g.cost("c", 1e4 + normal(g, t, estimator="score", baseline=None)),
}


@pytest.mark.parametrize("name", UNDECIDED)
def test_inconclusive(name):
    result = checked(UNDECIDED[name], seconds=0.4)
    assert result.verdict == "inconclusive" and not result.ok and "inconclusive" in str(result), result


def test_a_slope_of_zero_needs_atol():
    s = compiled(lambda g, t: g.cost("c", normal(g, t) ** 2), 0.0, samples=256)
    assert not scg.check(s, seconds=0.2).ok and scg.check(s, atol=0.1, seconds=120).ok


def test_a_slow_black_box_is_cut_short():
    calls = []
    s = compiled(lambda g, t: g.cost("c", scg.blackbox(lambda x: calls.append(x) or float(x), normal(g, t))), samples=2)
    assert scg.check(s, seconds=1e-9).verdict == "inconclusive" and len(calls) < 50


def test_refusals_and_bad_arguments():
    with pytest.raises(scg.BiasError):
        checked(lambda g, t: g.cost("c", normal(g, t, estimator="pathwise") > 0))
    with pytest.raises(scg.GraphError, match="scg.surrogate"):
        scg.check(scg.Graph())
    with pytest.raises(scg.GraphError, match="seconds"):
        checked(flips_until_heads, seconds=0)
