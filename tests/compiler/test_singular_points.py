"""0 · ∞ in the chain rule is zero where the zero is structural, and is refused where it is not."""

import numpy as np
import pytest
from scipy import special, stats

import scg
from tests.support import assert_mean, assert_unbiased, compiled, gradients, slope

# Few samples fit one tile, and many run in a loop over tiles, whose backward pass has two stages.
SETTINGS = [("native", 4), ("native", 5000), ("autograd", 4), ("autograd", 5000)]
MASK, POINTS = np.array([0.0, 1.0, 2.0]), np.array([0.0, 1.0, 1.0, 3.0])


def gradient(cost, at, backend, samples, order=1):
    """The cost is multiplied by a draw that is always 1, so that it lies within the tiles."""

    def build(g, t):
        one = g.stochastic("one", scg.Bernoulli(probs=1.0), estimator="score")
        g.cost("c", cost(t, one, g.scan))

    s = compiled(build, at, backend=backend, samples=samples)
    return (s.grad() if order == 1 else s.hvp({"t": 1.0}))["t"]


def plain_scan(step, carry, xs):
    for x in xs:
        carry, _ = step(carry, x)
    return carry, None


def matern(t, one, _):
    x = POINTS / t
    distance = np.sqrt((x[:, None] - x) ** 2) * one
    return (1 + distance) * np.exp(-distance)


def forward_algorithm(t, one, scan):
    moves = np.array([[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]])
    mass = scan(lambda mass, y: ((mass @ moves) * np.exp(-t * y * MASK), None), np.eye(3)[0] * one, np.ones(1))[0]
    return scg.logsumexp(np.log(mass))


def masked_in_a_carry(t, one, scan):
    root = scan(
        lambda x, y: (np.sqrt(x + y * (t - 0.7) * np.array([1, 0]) + t * np.array([0, 1])), None), 0 * MASK[:2], MASK
    )
    return np.where([False, True], root[0] * one, 0.0)


STRUCTURAL = {
    "root of a mask": lambda t, one, _: np.sqrt(t * MASK) * one,
    "root of a mask in the middle of a product": lambda t, one, _: np.sqrt(MASK * one * t * t),
    "power of a mask": lambda t, one, _: (t * MASK * one) ** 0.3,
    "cube root of a mask": lambda t, one, _: np.cbrt(t * MASK) * one,
    "root of a zero row": lambda t, one, _: np.sqrt(np.outer(MASK, [1, 2]) @ (t * np.ones(2))) * one,
    "logarithm of a mask": lambda t, one, _: scg.logsumexp(np.log(np.exp(t * POINTS[1:]) * MASK) * one),
    "reciprocal of a mask": lambda t, one, _: 1 / (one + 1 / (t * MASK)),
    "masked logit over a temperature": lambda t, one, _: scg.softmax(np.array([0, -np.inf, 2]) / t * one) * MASK,
    "root of a masked softmax": lambda t, one, _: np.sqrt(scg.softmax(t * MASK + np.array([0, -np.inf, 0]))) * one,
    "infinite bound": lambda t, one, _: special.ndtr((np.array([-np.inf, 1, np.inf]) - t) / t * one),
    "Matérn kernel": matern,
    "hypotenuse": lambda t, one, _: np.hypot(t * MASK, t * t * MASK) * one,
    "forward algorithm": forward_algorithm,
    "untaken branch": lambda t, one, _: np.where([False, True, True], np.sqrt(t - 0.7 + MASK) * one, 0.0) ** 2,
    "zero weight": lambda t, one, _: MASK * one * np.cbrt(t - 0.7 + MASK),
    "entry left out": lambda t, one, _: (np.cbrt(t - 0.7 + MASK) * one)[1:] ** 2,
    "entry not looked up": lambda t, one, _: scg.take(np.cbrt(t - 0.7 + MASK), np.astype(one * np.ones(1), int)),
    "column not selected": lambda t, one, _: (np.cbrt(t - 0.7 + MASK) * one) @ np.eye(3)[:, 1:],
    "loser of a maximum": lambda t, one, _: np.maximum(np.cbrt(t - 0.7 + MASK) * one, 0.5),
    "NaN in an untaken branch": lambda t, one, _: np.where(np.sqrt(t * MASK - 1) > 0, np.sqrt(t * MASK - 1), 0) * one,
    "tail of a running product": lambda t, one, _: np.cumprod(np.sqrt(t * (1.5 - MASK)) * one)[:2],
    "singular tail of a running product": lambda t, one, _: np.cumprod(np.cbrt(t + 1.3 - MASK) * one)[:2],
    "entropy of a mask": lambda t, one, _: special.xlogy(MASK * np.exp(t), MASK * np.exp(t)) * one,
    "root of high powers of a mask": lambda t, one, _: np.sqrt((t * MASK) ** 4 + (t * MASK) ** 6) * one,
    "masked after a loop": masked_in_a_carry,
}


@pytest.mark.parametrize("backend, samples", SETTINGS)
@pytest.mark.parametrize("name", STRUCTURAL)
def test_a_structural_zero_wins(name, backend, samples):
    cost = STRUCTURAL[name]
    with np.errstate(all="ignore"):
        truth = slope(lambda t: np.sum(cost(t, 1.0, plain_scan)), 0.7)
    assert gradient(cost, 0.7, backend, samples) == pytest.approx(truth, rel=1e-6)


@pytest.mark.parametrize(
    "name",
    [
        "root of a mask",
        "masked logit over a temperature",
        "Matérn kernel",
        "zero weight",
        "tail of a running product",
        "entropy of a mask",
        "root of high powers of a mask",
    ],
)
def test_a_structural_zero_wins_in_second_derivatives(name):
    cost = STRUCTURAL[name]
    with np.errstate(all="ignore"):
        truth = slope(lambda at: slope(lambda t: np.sum(cost(t, 1.0, plain_scan)), at), 0.7)
    assert gradient(cost, 0.7, "native", 4, order=2) == pytest.approx(truth, rel=1e-5)


@pytest.mark.parametrize("backend, samples", SETTINGS)
def test_the_curvature_of_a_clamped_root_times_noise(backend, samples):
    def build(g, t):
        g.cost("c", np.sqrt(np.maximum(t, 0)) * t * g.stochastic("x", scg.Normal(1.0, 1e-9)))

    hessian = compiled(build, np.array([-1.0, 1.0]), backend=backend, samples=samples).hessian()["t"]["t"]
    np.testing.assert_allclose(hessian, [[0, 0], [0, 0.75]])


def test_the_curvature_of_a_power_law_of_data_with_a_zero():
    s = compiled(lambda g, t: g.cost("c", (t[0] * MASK[:2]) ** t[1]), np.ones(2))
    np.testing.assert_allclose(s.hessian()["t"]["t"], [[0, 1], [1, 0]])


def test_a_root_of_a_fourth_power_is_refused_its_curvature_at_zero():
    with pytest.raises(scg.NumericalError):
        gradient(lambda t, one, _: np.sqrt(t**4) * one, 0.0, "native", 4, order=2)


# Each is a step in x where z is 0, and continuous where z is ½.
STEPS = {
    "root of a precision": lambda x, z: special.expit(x * np.sqrt(1 / z)),
    "exponential of a logarithm": lambda x, z: special.expit(x * np.exp(-np.log(z))),
    "noisy divisor": lambda x, z: np.tanh(x / (np.exp(0.1 * x) * z)),
    "Hill exponent": lambda x, z: 1 / (1 + np.exp(-x) ** (1 / z)),
    "quantile": lambda x, z: special.expit(x * special.ndtri(0.5 * z)),
    "xlogy": lambda x, z: special.expit(special.xlogy(x, z)),
    "xlogy of a clamped draw": lambda x, z: special.expit(special.xlogy(np.maximum(x, 0), z)),
    "clamped exponent": lambda x, z: z ** np.maximum(x, 0),
    "interpolation": lambda x, z: np.interp(x / z, [0.0, 1.0], [0.0, 1.0]),
    "sort": lambda x, z: np.sort(np.stack([x / z, 0 * x, 0 * x + 1], -1), -1)[..., 1],
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_that_an_infinite_factor_makes_is_refused(name):
    def build(g, t):
        g.cost("c", STEPS[name](g.stochastic("x", scg.Normal(t, 1.0), estimator="pathwise"), g.input("z", 0.5)))

    s, grid = compiled(build, samples=4096, backend="autograd"), np.linspace(-9, 9, 18001)
    with pytest.raises(scg.NumericalError):
        s.grad(inputs={"z": 0.0})
    truth = np.trapezoid(STEPS[name](0.3 + grid, 0.5) * grid * stats.norm.pdf(grid), grid)
    assert_mean(gradients(s, 20), truth)


@pytest.mark.parametrize(
    "settings", [{"sampling": "sobol"}, {"sampling": "antithetic"}, {"estimator": "score"}], ids=str
)
@pytest.mark.parametrize("family", [scg.Normal, scg.Gamma, scg.VonMises])
def test_such_a_step_is_refused_however_the_draw_is_made(family, settings):
    def build(g, t):
        x = g.stochastic("x", family(t, 1 + t), estimator=settings.get("estimator"))
        g.cost("c", np.clip((np.sin(x) - t) / g.input("z", 0.5), -1, 1))

    s = compiled(build, backend="autograd", sampling=settings.get("sampling", "iid"))
    assert np.isfinite(s.grad()["t"])
    with pytest.raises(scg.NumericalError, match="`divide`, multiply"):
        s.grad(inputs={"z": 0.0})


def test_a_masked_logit_over_a_temperature_leaves_a_later_tie_its_side():
    def curvature(square):
        def build(g, t):
            d = scg.Categorical(logits=np.array([0.5, -np.inf, 0.0]) / np.exp(t))
            g.cost("c", square(t * np.tanh(d.log_prob(g.stochastic("k", d, estimator="enumerate")))))

        return compiled(build, 0.0, backend="autograd").hvp({"t": 1.0})["t"]

    assert curvature(lambda y: np.abs(y) ** 2) == pytest.approx(curvature(np.square))


def test_a_zero_base_under_an_exponent_that_is_never_zero_is_no_step():
    def build(g, t):
        g.cost("c", g.input("data", MASK[:2]) ** g.stochastic("x", scg.HalfNormal(t)))

    assert compiled(build).grad()["t"] == 0


def test_a_weight_of_zero_keeps_its_mixed_derivative():
    s = compiled(lambda g, t: g.cost("c", special.xlogy(t[0], t[1])), np.array([0.0, 2.0]))
    np.testing.assert_allclose(s.hessian()["t"]["t"], [[0, 0.5], [0.5, 0]])


# Each has the slope 1 at 0, which the chain rule gives as 0 · ∞.
MOVING = {
    "square of a root": lambda t: np.sqrt(t) ** 2,
    "product of powers": lambda t: t**0.3 * t**0.7,
    "cube of a cube root": lambda t: np.cbrt(t) ** 3,
    "cube root of a cube": lambda t: np.cbrt(t * t * t),
    "reciprocal twice": lambda t: 1 / (1 + 1 / t),
    "exponential of a clamped logarithm": lambda t: np.exp(np.minimum(np.log(t), 0.0)),
    "quantile and back": lambda t: special.erf(special.erfinv(t - 1)),
}


@pytest.mark.parametrize("backend, samples", SETTINGS[:3])
@pytest.mark.parametrize("name", MOVING)
def test_a_zero_that_moves_is_refused_whatever_follows(name, backend, samples):
    with pytest.raises((scg.NumericalError, scg.BiasError)):
        gradient(lambda t, one, _: np.where([True, False], MOVING[name](t) * one, 0.0), 0.0, backend, samples)


def test_a_zero_that_moves_is_refused_in_a_loop():
    def cost(t, one, scan):
        return np.where([True, False], scan(lambda x, _: (np.sqrt(x), None), t * one * np.ones(2), MASK[:1])[0] ** 2, 0)

    with pytest.raises(scg.NumericalError, match="derivative of `sqrt`"):
        gradient(cost, 0.0, "native", 4)


@pytest.mark.parametrize("norm", [np.linalg.norm, lambda x: np.sqrt((x * x).sum())])
def test_a_norm_has_the_slope_of_a_kink_at_zero_and_no_curvature(norm):
    assert np.array_equal(compiled(lambda g, t: g.cost("c", norm(t)), np.zeros(2)).grad()["t"], [0, 0])
    with pytest.raises(scg.NumericalError):
        compiled(lambda g, t: g.cost("c", norm(t) ** 2), np.zeros(2)).hessian()


def test_a_cholesky_factor_from_a_rectangular_mask():
    mask = np.array([[1.0, 1, 0, 1], [0, 1, 1, 1]])

    def build(g, t):
        rows = g.stochastic("w", scg.Normal(t, 1.0), shape=mask.shape) * mask + 1
        g.cost("c", np.linalg.cholesky(rows @ rows.T) ** 2)  # whose sum is the trace

    assert_unbiased(build, lambda t: mask.sum() * (t + 1) ** 2, repeats=20, backend="autograd")
