"""`hvp`, `hessian` and `surrogate_loss(order=2)`."""

import autograd
import numpy as np
import pytest
from scipy import special, stats

import scg
from tests.compiler.test_bias_rules import CONTINUOUS as WITHOUT_JUMPS
from tests.compiler.test_bias_rules import after_a_normal, normal_mean
from tests.distributions.test_distributions import bump, mean_of
from tests.families import CONTINUOUS, FAMILIES
from tests.support import BACKENDS, assert_mean, compiled, pathwise_noise


def curvature(mean, at, h=0.01):
    return (16 * (mean(at + h) + mean(at - h)) - mean(at + 2 * h) - mean(at - 2 * h) - 30 * mean(at)) / (12 * h * h)


def products(s, repeats=100):
    return np.array([s.hvp({"t": 1.0})["t"] for _ in range(repeats)])


def assert_curves(build, mean, at=0.3, samples=4096, **options):
    draws, truth = products(compiled(build, at, samples=samples, **options)), curvature(mean, at)
    assert assert_mean(draws, truth, rounding=1e-4) <= 0.05 * abs(truth) + 0.01, "too noisy to tell"
    return draws.var() * samples


HIDDEN_KINKS = {
    "root of a square": lambda x: np.sqrt(x * x),
    "power of a square": lambda x: (x * x) ** 0.5,
    "norm": lambda x: np.linalg.norm(scg.array([x, 2 * x])),
    "hypot": lambda x: np.hypot(x, 0.0),
    "triangle wave": lambda x: np.arcsin(np.sin(2 * x)),
    "through a logarithm": lambda x: np.exp(0.5 * np.log(x * x)),
    "Cholesky factor": lambda x: np.linalg.cholesky(np.reshape(x * x, (1, 1)))[0, 0],
    "determinant": lambda x: np.exp(np.linalg.slogdet(np.reshape(x, (1, 1)))[1]),
    "incomplete gamma": lambda x: special.gammainc(0.5, x * x),
    "incomplete beta": lambda x: special.betainc(0.5, 1.0, x * x / (1 + x * x)),
    "max": lambda x: scg.array([x, 1 - x]).max(),
    "sort": lambda x: np.sort(scg.array([x, 1 - x]))[0],
    "interp": lambda x: np.interp(x, [0, 1, 2], [0, 2, 1]),
    "Laplace density": lambda x: scg.Laplace(0.5, 1).log_prob(x),
    "uniform cdf": lambda x: scg.Uniform(0, 1).cdf(x),
    "the user's word, for jumps only": lambda x: scg.assume_continuous(np.abs(x)),
}


@pytest.mark.parametrize("name", [*WITHOUT_JUMPS, *HIDDEN_KINKS])
def test_a_kink_counts_as_a_jump(name):
    function = (WITHOUT_JUMPS | HIDDEN_KINKS)[name]
    assert_curves(after_a_normal(function), normal_mean(function))


def test_a_kink_that_a_parameter_moves_needs_its_boundary_term():
    def call(**settings):
        return lambda g, t: g.cost("c", np.maximum(g.stochastic("x", scg.Normal(0, 1), **settings) - t, 0))

    assert_curves(call(), lambda t: stats.norm.pdf(t) - t * stats.norm.sf(t))
    s = compiled(call(estimator="pathwise"))
    assert np.isfinite(s.grad()["t"])
    with pytest.raises(scg.BiasError, match=r"second derivative in 't' .* a kink \(`maximum`\)"):
        s.hvp({"t": 1.0})


def test_the_users_word_for_a_smooth_join():
    def build(g, t):
        g.cost("c", scg.assume_continuous(np.maximum(pathwise_noise(g) + t, 0) ** 2, order=2))

    assert_mean(products(compiled(build)), 2 * stats.norm.cdf(0.3))


@pytest.mark.parametrize("estimator", ["measure_valued", "disarm", "rebar"])
def test_first_order_estimators_are_refused(estimator):
    s = compiled(lambda g, t: g.cost("c", g.stochastic("b", scg.Bernoulli(logits=t), estimator=estimator)))
    with pytest.raises(scg.BiasError, match="first derivatives only"):
        s.hessian()


@pytest.mark.parametrize("name", FAMILIES)
def test_every_distribution(name):
    family, row = FAMILIES[name], np.array(FAMILIES[name].rows[0], float)
    moving = 0.5 * np.abs(row) * [k not in family.fixed for k in range(len(row))] * np.cos(np.arange(len(row)))
    cost = bump(name, family.theirs(*row))

    def build(g, t):
        g.cost("c", cost(g.stochastic("x", family.ours(*(x + t * m if m else x for x, m in zip(row, moving))))))

    assert_curves(build, lambda t: mean_of(cost, family.theirs(*(row + t * moving)), name not in CONTINUOUS), 0.0)


BASELINES = {"none": None, "others": "auto", "average": scg.MovingAverage(), "given": 50.0}


def test_baselines_keep_the_mean_and_cut_the_variance():
    def variance(baseline):
        def build(g, t):
            def step(total, _):
                return total + g.stochastic("n", scg.Poisson(t), baseline=baseline), None

            g.cost("c", 50 + g.scan(step, 0.0, length=2)[0] ** 2)

        return assert_curves(build, lambda t: 2 * t + 4 * t**2, 1.0)

    found = {name: variance(baseline) for name, baseline in BASELINES.items()}
    assert max(found[name] for name in ("others", "average", "given")) < found["none"] / 3


def test_coupled_enumeration_falls_back_on_the_score():
    def build(g, t):
        g.cost("c", g.stochastic("b", scg.Bernoulli(probs=t), (3,), "enumerate").sum() ** 2)

    assert_curves(build, lambda t: 3 * t + 6 * t**2)


def test_a_probability_that_leaves_zero_without_a_slope():
    s = compiled(lambda g, t: g.cost("c", g.stochastic("n", scg.Poisson(t * t))), 0.0)
    assert s.grad()["t"] == 0
    with pytest.raises(scg.BiasError, match="probability exactly 0"):
        s.hvp({"t": 1.0})


def test_an_unused_branch_gives_no_nan():
    def build(g, t):
        y = g.input("y", [np.nan, 1.0])
        g.cost("c", np.where(np.isnan(y), 0.0, (y - g.stochastic("x", scg.Normal(t, 1))) ** 4))

    assert_curves(build, lambda t: (1 - t) ** 4 + 6 * (1 - t) ** 2)


def two_parameters(backend="native"):
    g = scg.Graph()
    a, w = g.param("a", 0.3), g.param("w", [[0.5, -0.2]])
    g.cost("c", g.stochastic("n", scg.Poisson(a)) * g.stochastic("x", scg.Normal(w, 1)).prod() + np.sin(a * w).sum())
    return scg.surrogate(g, samples=3000, seed=0, backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_hessian(backend):
    def mean(v):
        return v[0] * v[1] * v[2] + autograd.numpy.sin(v[0] * v[1:]).sum()

    s, truth = two_parameters(backend), autograd.hessian(mean)(np.array([0.3, 0.5, -0.2]))
    draws = [s.hessian() for _ in range(30)]
    for a, b, block in [("a", "a", truth[0, 0]), ("a", "w", truth[:1, 1:]), ("w", "w", truth[None, 1:, None, 1:])]:
        assert draws[0][a][b].shape == block.shape
        assert_mean([h[a][b] for h in draws], block)
    np.testing.assert_allclose(draws[0]["a"]["w"], draws[0]["w"]["a"])


def test_autograd_differentiates_the_loss_twice_and_no_more():
    s = two_parameters()
    hessian = s.hessian(seed=3)

    def loss(w):
        return s.surrogate_loss({"w": w}, seed=3, order=2)

    w = s.params["w"]
    np.testing.assert_allclose(autograd.grad(loss)(w), s.grad(seed=3)["w"])
    np.testing.assert_allclose(autograd.hessian(loss)(w), hessian["w"]["w"])
    np.testing.assert_allclose(s.hvp({"w": [[1, 0]]}, seed=3)["w"], hessian["w"]["w"][0, 0])
    with pytest.raises(scg.BiasError, match="up to order 2"):
        autograd.jacobian(autograd.hessian(loss))(w)


@pytest.mark.parametrize("vector", [{"b": 1.0}, {"w": 1.0}, [1.0]])
def test_a_bad_vector_is_refused(vector):
    with pytest.raises(scg.GraphError):
        two_parameters().hvp(vector)


@pytest.mark.parametrize("estimator", ["score", None])
def test_masks_stay_legal(estimator):
    def build(g, t):
        b = g.stochastic("b", scg.Bernoulli(probs=t * np.array([1.0, 0.0])), estimator=estimator)
        z = g.stochastic("z", scg.Categorical(logits=t * np.arange(3) + [0, -np.inf, 0]), estimator=estimator)
        g.cost("c", t * b.sum() ** 2 + np.log(t * scg.take([1.0, 0.0, 2.0], z)))

    assert_curves(build, lambda t: t * t + np.log(t) + np.log(2) * special.expit(2 * t))


@pytest.mark.parametrize("sampling", ["antithetic", "sobol"])
@pytest.mark.parametrize("samples", [2, 4])
def test_coupled_samples_are_not_each_others_baseline(sampling, samples):
    def build(g, t):
        a, b = (g.stochastic(name, scg.Bernoulli(logits=t), baseline=0.25) for name in "ab")
        g.cost("c", a * b)

    assert assert_mean(products(compiled(build, 0.0, samples=samples, sampling=sampling), 10_000), 0.125) < 0.01


def test_a_critic_has_no_curvature():
    def build(g, t):
        g.cost("c", g.stochastic("n", scg.Poisson(t), baseline=scg.Learned(g.param("critic", 1.0))) ** 2)

    s = compiled(build, samples=4096)
    assert_mean(products(s), 2.0)
    assert s.hessian()["critic"] == {"t": 0, "critic": 0}


def masked_probability(form):
    return lambda g, x, m: g.stochastic("y", scg.Bernoulli(probs=form(m * scg.sigmoid(x))), estimator="score")


# Each is a function of a continuous x and of a mask m. A logarithm or a power in it reaches 0, but not by x.
WITHOUT_CUSPS = {
    "impossible": masked_probability(lambda p: p),
    "sure": masked_probability(lambda p: 1 - p),
    "by exposure": masked_probability(lambda p: 1 - np.exp(-p)),
    "by expm1": masked_probability(lambda p: -np.expm1(-p)),
    "a rate": lambda g, x, m: scg.Poisson(m * np.exp(x)).log_prob(0.0),
    "a scale": lambda g, x, m: g.stochastic("y", scg.Weibull(m * scg.sigmoid(x), 2.0), estimator="score"),
    "whole exponents": lambda g, x, m: np.sin(x) ** np.arange(3),
    "drawn exponents": lambda g, x, m: np.sin(x) ** g.stochastic("y", scg.Categorical(probs=[0.5, 0.5])),
}


@pytest.mark.parametrize("name", WITHOUT_CUSPS)
def test_a_zero_that_no_draw_moves_is_no_cusp(name):
    def build(g, t):
        g.cost("c", WITHOUT_CUSPS[name](g, t + pathwise_noise(g), np.array([0.0, 1.0])))

    assert np.isfinite(compiled(build, backend="autograd").hvp({"t": 1.0})["t"])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.log(1 - np.exp(-x * x)),
        lambda x: np.log1p(-(1 - np.tanh(x) ** 2)),
        lambda x: (x * x) ** np.array([1.0, 0.5]),
    ],
)
def test_a_zero_that_a_draw_reaches_is_a_cusp(f):
    s = compiled(lambda g, t: g.cost("c", f(t + pathwise_noise(g))), backend="autograd")
    with pytest.raises(scg.BiasError):
        s.hvp({"t": 1.0})
