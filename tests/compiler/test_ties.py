"""A function written in cases gets its true derivative where they meet, or a refusal. A kink keeps its convention."""

import numpy as np
import pytest

import scg
from tests.support import BACKENDS, DTYPES, compiled, slope


def relu(x):
    return np.maximum(x, 0)


def huber(x):
    inner = np.minimum(np.abs(x), 1.0)
    return 0.5 * inner**2 + (np.abs(x) - inner)


# Each with its first and second derivative at 0. None: it has no second.
SMOOTH = {
    "softplus by where": (lambda x: np.where(x > 0, x, 0) + np.log1p(np.exp(-np.abs(x))), 0.5, 0.25),
    "softplus by an indicator": (lambda x: (x >= 0) * x + np.log1p(np.exp(-np.abs(x))), 0.5, 0.25),
    "softplus by maximum": (lambda x: relu(x) + np.log1p(np.exp(-np.abs(x))), 0.5, 0.25),
    "softplus by heaviside": (lambda x: np.heaviside(x, 0.3) * x + np.log1p(np.exp(-np.abs(x))), 0.5, 0.25),
    "logaddexp": (lambda x: np.maximum(2 * x, -x) + np.log1p(np.exp(-np.abs(2 * x - -x))), 0.5, 2.25),
    "sigmoid": (lambda x: np.where(x >= 0, 1, np.exp(-np.abs(x))) / (1 + np.exp(-np.abs(x))), 0.25, 0),
    "elu": (lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))), 1, None),
    "elu of a negated argument": (lambda x: np.where(-x < 0, x, np.expm1(-relu(-x))), 1, None),
    "signed logarithm": (lambda x: np.sign(x) * np.log1p(np.abs(x)), 1, None),
    "signed logarithm by copysign": (lambda x: np.copysign(np.log1p(np.abs(x)), x), 1, None),
    "signed logarithm by where": (lambda x: np.where(x > 0, 1, -1) * np.log1p(np.abs(x)), 1, None),
    "two strict tests": (lambda x: (x > 0) * np.sin(x) + (x < 0) * x, 1, 0),
    "select": (lambda x: np.select([x < 0, x > 0], [np.expm1(x), x + x * x / 2]), 1, 1),
    "nested rectifiers": (lambda x: relu(relu(x)) - relu(np.minimum(-x, -2 * x) + relu(x)), 1, 0),
    "square of abs": (lambda x: np.abs(x) ** 2, 0, 2),
    "abs of a square": (lambda x: np.abs(-x * x), 0, 2),
    "halves of a square": (lambda x: relu(x) ** 2 + np.minimum(x, 0) ** 2, 0, 2),
    "huber": (huber, 0, 1),
    "abs of a formula with an untaken branch": (lambda x: np.abs(np.sinc(x) * x) ** 2, 0, 2),
    "series in a band": (lambda x: np.where(np.abs(x) < 1e-6, 1 + x / 2 + x * x / 6, np.expm1(x) / x), 1 / 2, 1 / 3),
    "needless special case": (lambda x: np.where(x == 0, 0.0, x + x * x), 1, 2),
}


def derivative(function, order, at=0.0, **options):
    s = compiled(lambda g, t: g.cost("c", function(t)), at, **options)
    return (s.grad() if order == 1 else s.hvp({"t": np.ones_like(at)}))["t"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", SMOOTH)
def test_cases_that_meet_at_the_parameter_give_the_true_derivative(name, backend):
    function, first, second = SMOOTH[name]
    assert derivative(function, 1, backend=backend) == pytest.approx(first, abs=1e-12)
    if second is not None:
        assert derivative(function, 2, backend=backend) == pytest.approx(second, abs=1e-12)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["softplus by where", "elu", "signed logarithm"])
def test_after_a_product_and_within_a_loop(name, dtype):
    function, first, _ = SMOOTH[name]
    data = np.array([[1.0, -2.0], [-3.0, 0.5], [0.0, 0.0]])

    def build(g, t):
        g.cost("product", function(data @ t))
        g.cost("elements", function(t[0] - 2 * t[1]))
        g.cost("loop", g.scan(lambda x, row: (x + row * t, function(x + row * t)), np.zeros(2), data)[1])

    truth = first * (data.sum(0) + [1, -2] + data.cumsum(0).sum(0))
    np.testing.assert_allclose(compiled(build, np.zeros(2), dtype).grad()["t"], truth, rtol=1e-6)


DATA = np.array([[1.0, 2.0], [-1.0, 1.0], [0.5, -3.0]])


def ramp(x):
    return np.where(x > 0, x, 0)


# Each with a derivative's order, and its value where both elements are 0.
OF_A_PAIR = {
    "two products": (lambda t: ramp(DATA @ t) - ramp(-DATA @ t), 1, DATA.sum(0)),
    "two sums": (lambda t: ramp((DATA * t).sum(1)) - ramp((-DATA * t).sum(1)), 1, DATA.sum(0)),
    "two squared products": (lambda t: relu(DATA @ t) ** 2 + relu(-DATA @ t) ** 2, 2, 2 * DATA.T @ DATA),
    "argmax and max": (lambda t: t[np.argmax(t)] + np.log(np.exp(t - t.max()).sum()), 1, [0.5, 0.5]),
    "sort and maximum": (lambda t: np.sort(t)[0] + np.maximum(t[0], t[1]), 1, [1, 1]),
    "max and where": (lambda t: t.max() + np.where(t[0] < t[1], t[0], t[1]), 1, [1, 1]),
    "min and where": (lambda t: t.min() + np.where(t[0] < t[1], t[1], t[0]), 1, [1, 1]),
    "max of a negation": (lambda t: t.max() * -(-t).max(), 2, [[0, 1], [1, 0]]),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", OF_A_PAIR)
def test_switches_that_only_a_reduction_relates(name, backend):
    function, order, truth = OF_A_PAIR[name]
    s = compiled(lambda g, t: g.cost("c", function(t)), np.zeros(2), backend=backend)
    np.testing.assert_allclose(s.grad()["t"] if order == 1 else s.hessian()["t"]["t"], truth, atol=1e-12)


def test_the_report_shows_where_ties_are_broken():
    assert "ties are broken" in str(compiled(lambda g, t: g.cost("c", SMOOTH["elu"][0](t))))
    assert "ties" not in str(compiled(lambda g, t: g.cost("c", relu(t))))


def test_a_scale_of_zero_ties_every_draw():
    def build(g, t):
        g.cost("c", SMOOTH["softplus by where"][0](t * g.stochastic("x", scg.Normal(1.0, 1.0))))

    assert compiled(build, 0.0, samples=64, sampling="antithetic").grad()["t"] == pytest.approx(0.5)


def safely_divided(x):
    safe = np.where(x == 0, 1.0, x)
    return np.where(x == 0, 1.0, np.expm1(safe) / safe)


SPECIAL_CASES = [
    lambda x: np.where(x == 0, 1.0, np.expm1(x) / x),
    lambda x: np.where(x != 0, np.expm1(x) / x, 1.0),
    lambda x: np.where(np.abs(x) > 0, np.expm1(x) / x, 1.0),
    lambda x: np.expm1(x) / (x + (x == 0)) + (x == 0),
    safely_divided,
    lambda x: np.where(x**2 > 0, np.expm1(x) / x, 1.0),
    lambda x: np.where(x, np.expm1(x) / x, 1.0),
    lambda x: np.nan_to_num(np.expm1(x) / x, nan=1.0),
    lambda x: np.where(x > 0, np.expm1(x) / x, np.where(x < 0, np.expm1(x) / x, 1.0)),
    lambda x: np.where(np.all(x[..., None] * np.ones(2) == 0, -1), 1.0, np.expm1(x) / x),
    lambda x: np.where((x == 0)[..., None], 1.0, (np.expm1(x) / x)[..., None]),
    lambda x: np.where(np.abs(x) < 1e-8, 1.0, np.expm1(x) / x),
    lambda x: np.where(np.isclose(x, 0), 1.0, np.expm1(x) / x),
]


@pytest.mark.parametrize("function", SPECIAL_CASES)
def test_a_special_case_at_the_parameter_is_refused_there_alone(function):
    with pytest.raises(scg.NumericalError, match="special.case"):
        derivative(function, 1)
    assert derivative(function, 1, at=1.0) == pytest.approx(1)
    # Neither a masked element nor the diagonal of a table of differences moves.
    assert derivative(lambda t: function(t * np.array([0.0, 1.0])), 1, at=1.0) == pytest.approx(1)
    slopes = derivative(lambda t: function(t[:, None] - t), 1, at=np.array([1.0, 0.0]))
    np.testing.assert_allclose(slopes, np.array([1, -1]) * 2 / np.e)


def equal_rates(t):
    return np.where(t[0] == t[1], np.exp(-t[0]), (np.exp(-t[0]) - np.exp(-t[1])) / (t[1] - t[0]))


def rodrigues(t):
    angle = np.linalg.norm(t)
    return np.sin(angle) * t / np.where(angle > 0, angle, 1)


@pytest.mark.parametrize("function", [equal_rates, rodrigues])
def test_a_special_case_of_two_parameters(function):
    with pytest.raises(scg.NumericalError, match="special.case"):
        derivative(function, 1, np.zeros(2))
    at = np.array([1.0, 0.5])
    truth = [slope(lambda h, move=move: function(at + h * move).sum(), 0.0) for move in np.eye(2)]
    np.testing.assert_allclose(derivative(function, 1, at), truth)


def test_a_special_case_gives_no_curvature():
    with pytest.raises(scg.NumericalError, match="special.case"):
        derivative(lambda t: np.where(t == 0, 1, np.sin(t) / t), 2)


def test_a_named_constant_leaves_a_special_case_one():
    def build(g, t):
        x = t - g.deterministic("centre", 1.0)
        g.cost("c", np.where(x == g.deterministic("zero", 0.0), 1.0, np.expm1(x) / x))

    with pytest.raises(scg.NumericalError, match="special.case"):
        compiled(build, 1.0).grad()
    assert compiled(build, 2.0).grad()["t"] == pytest.approx(1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.sign(x) * np.sqrt(x * x),
        lambda x: np.where(x > 0, 1, -1) * (x**2) ** 0.5,
        lambda x: np.copysign(np.hypot(0.6 * x, 0.8 * x), x),
    ],
)
def test_a_signed_root_is_refused_where_it_passes_through_zero(function):
    with pytest.raises(scg.NumericalError, match="special.case"):
        derivative(function, 1)
    assert derivative(lambda t: function(t * np.array([0.0, 1.0])), 1, at=-2.0) == pytest.approx(1)
    assert derivative(lambda t: function(np.array([[0.0], [1.0]]) @ t), 1, at=np.ones(1)) == pytest.approx(1)


def test_a_safe_logarithm_of_masked_data():
    def cost(t):
        x = t * np.array([1.0, 0.0])
        return np.where(x > 0, np.log(x), 0)

    assert (derivative(cost, 1, 0.5), derivative(cost, 2, 0.5)) == (2, -4)


@pytest.mark.parametrize(
    "function, at, expected",
    [
        (np.abs, 0.0, 0),
        (relu, 0.0, 0.5),
        (lambda x: np.where(x > 0, x, 0), 0.0, 0),
        (lambda x: np.abs(x) + relu(-x), 0.0, -0.5),
        (lambda x: np.clip(x, 0, 1), 0.0, 0.5),
        (lambda x: np.clip(x, 0, 1), 1.0, 0.5),
        (lambda x: np.minimum(np.abs(x), 1), 0.0, 0),
        (lambda x: np.where(np.abs(x) < 1, np.abs(x), 1), 0.0, 0),
    ],
)
def test_a_kink_keeps_its_convention(function, at, expected):
    assert derivative(function, 1, at) == expected


def test_a_guard_keeps_its_value_at_a_tie():
    def entropy(t):
        p = t * np.array([0.0, 1.0])
        return p * np.log(np.where(p > 0, p, 1.0)) + np.abs(p) + (np.abs(p) > 0)

    assert compiled(lambda g, t: g.cost("c", entropy(t)), 1.0).value_and_grad() == (2, {"t": 2})


def test_a_hypotenuse_has_no_curvature_at_the_origin():
    assert derivative(lambda t: np.hypot(t, 2 * t), 1) == 0
    with pytest.raises(scg.NumericalError):
        derivative(lambda t: np.hypot(t, 2 * t) ** 2, 2)


def test_a_tested_value_whose_slope_is_zero_times_infinity_may_move():
    g = scg.Graph()
    x = np.tanh(np.cbrt(g.param("t", 0.0)) ** 3)
    g.cost("c", np.where(x == 0, 1.0, np.expm1(x) / x))
    with pytest.raises(scg.NumericalError):
        scg.surrogate(g).grad()
