"""Boundary terms, against closed forms and against simulations in plain NumPy."""

import autograd
import numpy as np
import pytest
from scipy import integrate, special, stats

import scg
from scg import Normal
from tests.support import assert_mean, compiled, gradients, slope, verify_stages

pdf, cdf, sf = stats.norm.pdf, stats.norm.cdf, stats.norm.sf
T = 0.3


def normal(g, name="z", shape=None, loc=0.0, scale=1.0):
    return g.stochastic(name, Normal(loc, scale), shape=shape)


def over_normal(function):
    return integrate.quad(lambda x: pdf(x) * function(x), -9, 9, points=[0], epsabs=1e-12)[0]


def surrogate(cost, at=T, **options):
    return compiled(lambda g, t: g.cost("c", cost(g, t)), at, **{"samples": 2048, "backend": "autograd", **options})


def assert_close(draws, truth):
    assert assert_mean(draws, truth) <= 0.05 * abs(truth) + 2e-3, "too noisy to tell"


def autoregression(g, drift=0.0):
    return g.scan(lambda c, _: (normal(g, loc=0.8 * c + drift),) * 2, 0.0, length=3)[1]


def uniform(g, low=0.0, high=1.0):
    return g.stochastic("u", scg.Uniform(low, high))


def mixture(g, weights, loc, scale):
    return g.stochastic("m", scg.MixtureSameFamily(scg.Categorical(probs=weights), Normal(loc, scale)))


def written_twice(z, t):
    return (z[0] - z[1] > t) & (np.exp(z[0]) > np.exp(z[1] + t))


def discounted(g, drift):
    return g.scan(lambda c, w: (c + w * normal(g, loc=drift), None), 0.0, xs=WEIGHTS)[0]


def vector_walk(g):
    step = scg.MultivariateNormal(np.zeros(2), covariance_matrix=[[1, 0.5], [0.5, 1]])
    return g.scan(lambda c, _: (c + g.stochastic("z", step), None), np.zeros(2), length=4)[0]


def walk_with_pauses(g):
    """Each of 6 steps is standard normal, or else 0, with probability ½."""

    def step(c, _):
        return c + np.where(normal(g, "moves") > 0, normal(g), 0), None

    return g.scan(step, -1.0, length=6)[0]


def orientation(a):
    """This is ±1 / √2, with the sign of a − 1."""
    gram = scg.array([[2.0, a + 1], [a + 1, a * a + 1]])
    return np.linalg.solve(np.linalg.cholesky(gram), scg.array([1.0, a]))[1]


WEIGHTS, UNITS = 0.8 ** np.arange(100), np.repeat([1, 1e8], 20)

# Each is a cost, and its mean as a function of t.
FIRST = {
    "comparison": (lambda g, t: normal(g) > t, sf),
    "moving support": (lambda g, t: uniform(g, 0.0, t) > 0.1, lambda t: 1 - 0.1 / t),
    "two roots": (lambda g, t: normal(g) ** 2 > t, lambda t: stats.chi2.sf(t, 1)),
    "gamma": (lambda g, t: g.stochastic("x", scg.Gamma(2.0, 1.0)) > t, lambda t: stats.gamma.sf(t, 2)),
    "wide log-normal": (
        lambda g, t: g.stochastic("x", scg.LogNormal(t, 20.0)) > 1e-6,
        lambda t: sf(np.log(1e-6), t, 20),
    ),
    "sum of many": (lambda g, t: normal(g, shape=20).sum() > t, lambda t: sf(t, 0, 20**0.5)),
    "any": (lambda g, t: np.any(normal(g, shape=3) > t), lambda t: 1 - cdf(t) ** 3),
    "long maximum": (lambda g, t: normal(g, shape=20).max() < t + 2, lambda t: cdf(t + 2) ** 20),
    "squared count": (lambda g, t: (normal(g, shape=12) > t).sum() ** 2, lambda t: 12 * sf(t) + 132 * sf(t) ** 2),
    "argmax": (lambda g, t: np.argmax(normal(g, shape=2) + t * np.arange(2)), lambda t: cdf(t / 2**0.5)),
    "floor": (lambda g, t: np.floor(uniform(g) + t) ** 2, lambda t: t),
    "stochastic rounding of a whole number": (lambda g, t: np.floor(uniform(g) + (t - T)), lambda t: t),
    "rounding beside a constant": (
        lambda g, t: np.ceil(np.maximum(normal(g) - t, 0) + 1),
        lambda t: sf(t + np.arange(9)).sum(),
    ),
    "heaviside": (lambda g, t: np.heaviside(normal(g) - t, 0.5), sf),
    "equality as a guard": (lambda g, t: np.where((x := normal(g) - t) != 0, np.sign(x), 0), lambda t: 2 * sf(t)),
    "black box after a shift": (lambda g, t: scg.blackbox(np.square, t + normal(g), vectorized=True), np.square),
    "a later step": (lambda g, t: ((y := autoregression(g))[0] > t) * y[1], lambda t: 0.8 * pdf(t)),
    "one surface in two forms": (lambda g, t: written_twice(normal(g, shape=2), t), lambda t: sf(t, 0, 2**0.5)),
    "one surface at two sizes": (lambda g, t: ((z := normal(g)) + 1e6 > t + 1e6) & (z > t), sf),
    "sign of a product": (
        lambda g, t: normal(g, "x", loc=t) * normal(g, loc=1.0) > 0,
        lambda t: cdf(t) * cdf(1) + sf(t) * sf(1),
    ),
    "sign of a ratio": (lambda g, t: (normal(g, "x") + t) / np.exp(normal(g)) > 0, cdf),
    "slope 0 at the root": (lambda g, t: (normal(g) - t) ** 3 > 0, sf),
    "double root": (lambda g, t: np.maximum(normal(g) - t, 0) ** 2 > 0, sf),
    "slope ∞ at the root": (lambda g, t: np.sqrt(np.maximum(normal(g) - t, 0)) > 0, sf),
    "small first element": (
        lambda g, t: normal(g, "x", 2) + np.array([1e-9, 1]) * normal(g, shape=2) > t,
        lambda t: sf(t) + sf(t, 0, 2**0.5),
    ),
    "last draws that cancel": (lambda g, t: normal(g, "x") + ((z := normal(g, shape=12)) - z.mean()).sum() > t, sf),
    "margins in two units": (
        lambda g, t: ((UNITS * normal(g, shape=40) > UNITS * t) @ (1.0 * (UNITS > 1))) ** 2,
        lambda t: 20 * sf(t) + 380 * sf(t) ** 2,
    ),
    "Gram matrix by hand": (lambda g, t: orientation(np.exp(normal(g, loc=t))), lambda t: 2**0.5 * cdf(t)),
    "small last draw": (lambda g, t: normal(g, "x") + 1e-4 * normal(g) > t, sf),
    "discounted sum": (
        lambda g, t: discounted(g, t) > 1,
        lambda t: sf(1, t * WEIGHTS.sum(), np.linalg.norm(WEIGHTS)),
    ),
    "scale that may be 0": (
        lambda g, t: normal(g, "x") + normal(g, scale=np.maximum(normal(g, "s"), 0)) > t,
        lambda t: over_normal(lambda s: sf(t, 0, np.hypot(1, max(s, 0)))),
    ),
    "spike and slab": (
        lambda g, t: normal(g, "x") + mixture(g, [0.3, 0.7], 0.0, np.array([1, 0.0])) > t,
        lambda t: 0.7 * sf(t) + 0.3 * sf(t, 0, 2**0.5),
    ),
    "normal vector in a loop": (lambda g, t: vector_walk(g).sum() > t, lambda t: sf(t, 0, 12**0.5)),
    "steps that may be 0": (
        lambda g, t: walk_with_pauses(g) > t,
        lambda t: stats.binom.pmf(k := np.arange(1, 7), 6, 0.5) @ sf(t, -1, k**0.5),
    ),
    "clipped factor": (
        lambda g, t: normal(g, "x") + np.maximum(y := normal(g, "y"), 0) * (normal(g) + y) > t,
        lambda t: over_normal(lambda y: sf(t, max(y, 0) ** 2, np.hypot(1, max(y, 0)))),
    ),
    "guarded logarithm": (
        lambda g, t: np.where((z := normal(g, loc=t)) > 0, z * np.log(z), 0),
        lambda t: integrate.quad(lambda z: pdf(z - t) * z * np.log(z), 0, 9, epsabs=1e-12)[0],
    ),
}


@pytest.mark.parametrize("name", FIRST)
def test_the_gradient_is_unbiased(name):
    cost, mean = FIRST[name]
    backend = "native" if name == "discounted sum" else "autograd"
    assert_close(gradients(surrogate(cost, backend=backend), 20), slope(mean, T))


def hinge(scale):
    """The mean of max(scale · z − 0.5, 0)."""
    return scale * pdf(0.5 / scale) - 0.5 * sf(0.5 / scale)


# Each is a cost, and the second derivative of its mean at T.
SECOND = {
    "call": (lambda g, t: np.maximum(normal(g) + t, 0), pdf(T)),
    "digital": (lambda g, t: normal(g) > t, T * pdf(T)),
    "digital with two draws": (lambda g, t: normal(g, "x") + normal(g) > t, T / 2 * pdf(T, 0, 2**0.5)),
    "one volatility of a basket": (
        lambda g, t: np.maximum((normal(g, shape=2) * scg.array([t, 1.0])).sum() - 0.5, 0),
        slope(lambda t: slope(lambda t: hinge(np.hypot(t, 1)), t), T),
    ),
    "bounded last draw": (lambda g, t: normal(g, "y") + special.ndtr(normal(g)) > t, pdf(T - 1) - pdf(T)),
    "mixture": (lambda g, t: np.maximum(mixture(g, [0.5, 0.5], t * np.array([1.0, -1.0]), 1.0), 0), pdf(T)),
    "step at a kink": (lambda g, t: np.minimum(normal(g) + t, 0) >= 0, -T * pdf(T)),
    "kink at a kink": (lambda g, t: abs(np.minimum(normal(g) + t, 0) * normal(g, "y")), pdf(T) * (2 / np.pi) ** 0.5),
    "kink of a kink": (lambda g, t: abs(np.maximum(normal(g, loc=t), 0)), pdf(T)),
    "kink within a step": (
        lambda g, t: normal(g) + np.maximum(normal(g, "y", loc=t), 0) > 0,
        over_normal(lambda x: (x * x - 1) * cdf(max(x + T, 0))),
    ),
}


@pytest.mark.parametrize("name", SECOND)
def test_the_second_derivative_is_unbiased(name):
    cost, truth = SECOND[name]
    s = surrogate(cost, samples=20_000)
    assert_close([s.hvp({"t": 1.0}, seed=k)["t"] for k in range(20)], truth)


def test_a_second_derivative_is_refused_where_the_density_has_an_edge():
    with pytest.raises(scg.BiasError):
        surrogate(lambda g, t: uniform(g, 0.0, g.stochastic("y", scg.Uniform(0.1, 2.0))) > t).hessian()


@pytest.mark.parametrize(
    ("cost", "reason"),
    [
        (lambda g, t: np.maximum(normal(g), 0) + g.stochastic("b", scg.Bernoulli(probs=0.5)) > t, "no continuous draw"),
        (lambda g, t: normal(g, "x", 2) + g.param("s", [1e-9, 1], "positive") * normal(g, shape=2) > t, "much less"),
        (lambda g, t: normal(g, "x") + g.param("s", 1e-9, "positive") * np.exp(normal(g)) > t, "much less"),
        (lambda g, t: discounted(g, 0.0) > t, "so much less than other draws"),
        (lambda g, t: np.sin(normal(g, "x")) + (t - T) * normal(g) > t, "a factor of exactly 0"),
        (
            lambda g, t: np.floor(x := np.sin(normal(g, "x")) + t + (t - T) * normal(g)) * (x > 0),
            "a factor of exactly 0",
        ),
        (lambda g, t: np.sin(((z := normal(g, shape=12)) > t).sum() + (z > 2 * t - T).sum()), "coincide"),
    ],
)
def test_a_refusal_gives_its_reason(cost, reason):
    with pytest.raises(scg.BiasError, match=reason):
        surrogate(cost).grad()


@pytest.mark.parametrize(
    "cost",
    [
        lambda g, t: g.scan(lambda c, _: (x := 4 * np.sin(c) + normal(g, loc=t), x > 0), 0.0, length=60)[1].sum(),
        lambda g, t: np.argmax(normal(g, shape=30, loc=t * np.arange(30))),
        lambda g, t: normal(g, loc=normal(g, "x", loc=t), scale=1e-4) > 0,
    ],
)
def test_the_score_stays_where_it_is_better(cost):
    assert "boundary" not in str(surrogate(cost))


def day(stock, demand, reorder):
    left = stock - demand
    return np.where(left < reorder, 3.0, left), abs(left) + 2 * (left < reorder)


def inventory(g, t):
    return g.scan(lambda stock, _: day(stock, g.stochastic("d", scg.Exponential(1.0)), t), 3.0, length=20)[1].sum()


def test_an_inventory_agrees_with_differences_of_a_simulation():
    demands = np.random.default_rng(0).exponential(size=(20, 400_000))

    def simulated(reorder):
        stock, total = 3.0, 0.0
        for demand in demands:
            stock, cost = day(stock, demand, reorder)
            total += cost
        return total

    differences = (simulated(T + 0.05) - simulated(T - 0.05)) / 0.1
    s = surrogate(inventory, backend="native")
    assert "for 8 steps everywhere" in str(s)
    draws = gradients(s, 50)
    error = np.hypot(stats.sem(differences), stats.sem(draws))
    assert abs(draws.mean() - differences.mean()) < 5 * error < 0.2 * abs(differences.mean())


@pytest.mark.parametrize("cost", [inventory, FIRST["any"][0], FIRST["floor"][0]])
def test_all_back_ends_and_the_surrogate_loss_agree(cost):
    native, reference = (surrogate(cost, samples=32, backend=x) for x in ("native", "autograd"))
    expected = reference.grad(seed=1)["t"]
    assert native.grad(seed=1)["t"] == pytest.approx(expected, rel=1e-7)
    assert autograd.grad(lambda p: reference.surrogate_loss(p, seed=1))({"t": T})["t"] == pytest.approx(expected)
    verify_stages(native)


def test_a_stopping_rule_is_a_threshold():
    def steps(g, t):
        return g.scan(lambda c, _: ((normal(g), c[1] + 1), None), (-9.0, 0.0), until=lambda c: c[0] > t)[0][1]

    assert_close(gradients(surrogate(steps, backend="native"), 20), slope(lambda t: 1 / sf(t), T))


def test_float32_shares_one_surface_between_two_roundings():
    s = surrogate(lambda g, t: (((z := normal(g, shape=12)) > t) & (z + 100 > t + 100)).sum() ** 2, dtype=np.float32)
    assert_close(gradients(s, 20), slope(FIRST["squared count"][1], T))


@pytest.mark.parametrize(("dtype", "width"), [(np.float32, 1e-6), (np.float64, 1e-9)])
@pytest.mark.parametrize(
    "cost", [lambda g, t: ((z := normal(g)) < T + t) & (z > T), lambda g, t: abs(normal(g) - T) < t]
)
def test_a_band_between_the_two_sides_is_refused(cost, dtype, width):
    with pytest.raises(scg.BiasError, match="or nearly so"):
        surrogate(cost, width, dtype=dtype).grad()


def test_a_baseline_does_not_force_the_score_on_a_moving_support():
    s = surrogate(lambda g, t: g.stochastic("u", scg.Uniform(0.0, t), baseline=0.5) > 0.1)
    assert s.grad()["t"] == pytest.approx(0.1 / T**2)


def test_an_indicator_is_exact_and_shown():
    s = surrogate(lambda g, t: normal(g) > t, samples=8)
    estimate = s.estimate()
    assert estimate.grad["t"] == pytest.approx(-pdf(T), rel=1e-12)
    assert estimate.stderr["t"] == 0
    assert "L = boundary(z" in str(s)
    assert "integrated out" in str(s)
    assert set(np.unique(s.sample()["c"])) <= {0, 1}
