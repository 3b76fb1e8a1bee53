"""Which estimator the compiler picks, and what it refuses."""

import numpy as np
import pytest
from scipy import integrate, special, stats

import scg
from tests.support import DTYPES, assert_unbiased, compiled, has_no_jump

JUMPS = {
    "comparison": lambda x: x > 0.2,
    "floor": np.floor,
    "round": np.round,
    "sign": np.sign,
    "mod": lambda x: x % 1.5,
    "floor_divide": lambda x: x // 1.5,
    "argmax": lambda x: np.argmax(scg.array([x, -x])),
    "arctan2": lambda x: np.arctan2(x, -1.0),
    "cast": lambda x: np.astype(x + np.float64(0), int),
    "heaviside": lambda x: np.heaviside(x, 0.5),
    "pole": lambda x: np.arctan(1 / x),
    "negative power": lambda x: np.tanh(x**-3),
    "tan": lambda x: np.arctan(np.tan(np.pi * x / 2)),
    "branches that differ": lambda x: np.where(x > 0.5, x, 0.0),
    "branches that agree at one of two boundaries": lambda x: np.where((x > 0) & (x < 1), x, 0.0),
}
UNSOLVED = {"arctan2", "pole", "negative power", "tan"}
CONTINUOUS = {
    "abs": np.abs,
    "clip": lambda x: np.clip(x, -0.5, 1.0),
    "relu": lambda x: np.where(x > 0, x, 0.0),
    "relu as a product": lambda x: (x - 1) * (x > 1),
    "leaky relu": lambda x: np.where(x < 0, 0.1 * x, x),
    "elu": lambda x: np.where(x > 0, x, np.exp(x) - 1),
    "huber": lambda x: np.where(np.abs(x) < 1, 0.5 * x**2, np.abs(x) - 0.5),
    "softmax": lambda x: np.exp(x) / (np.exp(x) + np.exp(-x)),
    "softsign": lambda x: x / (1 + np.abs(x)),
    "layer norm": lambda x: x / np.sqrt(np.var(scg.array([x, 1.0, 2 * x])) + 1e-5),
    "pendulum": lambda x: np.sin(x) / (4 / 3 - 0.1 * np.cos(x) ** 2),
    "square in a longer product": lambda x: 1 / (1 + 0.5 * x * x),
    "guarded division": lambda x: np.where(x > 1, 1 / x, x),
    "root of a truncation": lambda x: x * np.sqrt(np.maximum(x, 0)),
    "by the user's word": lambda x: np.sin(scg.assume_continuous(np.floor(x) + x % 1)),
}


def normal_mean(function):
    def mean(t):
        return integrate.trapezoid(y * stats.norm.pdf(x, t), x)

    x = (np.arange(-3500, 3500) + 0.5) / 500  # so that a jump at a round number lies midway between two points
    y = np.vectorize(function, [float])(x)
    return mean


def after_a_normal(function, **settings):
    return lambda g, t: g.cost("c", function(g.stochastic("x", scg.Normal(t, 1.0), **settings)))


@pytest.mark.parametrize("name", JUMPS)
def test_a_jump_is_solved_or_scored_and_never_left_out(name):
    function = JUMPS[name]
    assert compiled(after_a_normal(function)).estimator("x") == ("score" if name in UNSOLVED else "pathwise")
    assert_unbiased(after_a_normal(function), normal_mean(function), samples=20_000)
    with pytest.raises(scg.BiasError, match="Remove the estimator of 'x'"):
        compiled(after_a_normal(function, estimator="pathwise")).grad()


@pytest.mark.parametrize("function", CONTINUOUS.values(), ids=CONTINUOUS)
def test_ordinary_models_stay_pathwise(function):
    assert has_no_jump(compiled(after_a_normal(function)))
    assert_unbiased(after_a_normal(function), normal_mean(function), samples=2000)


def test_a_refusal_shows_the_path_and_the_rewrite():
    def build(g, t):
        barrier = g.deterministic("barrier", 2 * t)
        x = g.stochastic("x", scg.VonMises(0.0, 1.0))
        g.cost("c", x + np.sin(3 * x) > barrier)  # here

    with pytest.raises(scg.BiasError, match="Let 't' act through .* t → barrier → less. That is not solved") as caught:
        compiled(build).grad()
    assert str(caught.value).endswith("# here")


def test_a_parameter_outside_wrt_is_not_refused():
    def build(g, t):
        g.cost("c", t * (g.stochastic("x", scg.Normal(0.0, 1.0)) > g.param("barrier", 0.5)))

    assert_unbiased(build, lambda t: t * stats.norm.sf(0.5), wrt=["t"])


def test_a_discrete_node_cannot_be_pathwise():
    with pytest.raises(scg.BiasError, match="no derivative"):
        compiled(lambda g, t: g.cost("c", g.stochastic("b", scg.Bernoulli(probs=t), estimator="pathwise"))).grad()


def test_a_jump_in_held_parameters_and_discrete_draws_is_allowed():
    def build(g, t):
        g.cost("c", np.where(g.stochastic("b", scg.Bernoulli(logits=t)) > scg.stop_gradient(t), 2 * t, 0.0))

    assert_unbiased(build, lambda t: 2 * t * special.expit(t))


def test_a_jump_in_a_scored_density_marks_its_parents():
    def build(g, t):
        x = g.stochastic("x", scg.Normal(t, 1.0))
        g.cost("c", g.stochastic("b", scg.Bernoulli(probs=np.where(x > 0, 0.9, 0.2))))

    assert_unbiased(build, lambda t: 0.2 + 0.7 * stats.norm.cdf(t))


@pytest.mark.parametrize(
    "distribution",
    [
        lambda t: scg.Bernoulli(probs=1 - t),
        lambda t: scg.Categorical(probs=scg.array([t, 1 - t])),
        lambda t: scg.Poisson(t),
    ],
)
def test_an_outcome_of_probability_zero_is_not_missed(distribution):
    s = compiled(lambda g, t: g.cost("c", g.stochastic("z", distribution(t), estimator="score")), 0.0)
    with pytest.raises(scg.BiasError, match="probability exactly 0"):
        s.grad()
    assert np.isfinite(s.grad({"t": 0.2})["t"])


@pytest.mark.parametrize("form", ["logits", "probs"])
def test_masked_classes_stay_legal(form):
    def build(g, t):
        scores = scg.array([t, 0.0, 1.0])
        masked = np.where([True, True, False], scores, -np.inf) if form == "logits" else np.exp(scores) * [1, 1, 0]
        g.cost("c", g.stochastic("z", scg.Categorical(**{form: masked})))

    assert_unbiased(build, lambda t: special.expit(-t))


ZERO_IN_LOG_SPACE = {
    "classes": lambda g, p: g.stochastic("z", scg.Categorical(logits=np.log(p))),
    "coin": lambda g, p: g.stochastic("z", scg.Bernoulli(logits=special.logit(p / 2)[0])),
    "logsumexp": lambda g, p: scg.logsumexp(np.log(p)[:2]),
    "mixture": lambda g, p: scg.logsumexp(scg.Categorical(probs=p).log_prob(np.arange(2))),
    "entropy": lambda g, p: scg.Categorical(probs=p).entropy(),
    "faint": lambda g, p: g.stochastic("z", scg.Bernoulli(probs=1e-9 * p[0]), estimator="score"),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cost", ZERO_IN_LOG_SPACE.values(), ids=ZERO_IN_LOG_SPACE)
def test_nor_is_one_in_log_space(cost, dtype):
    with pytest.raises((scg.BiasError, scg.NumericalError)):
        compiled(lambda g, p: g.cost("c", cost(g, p)), [0.0, 0.5, 0.5], dtype).grad()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_probability_that_only_rounds_to_one_is_legal(dtype):
    s = compiled(lambda g, t: g.cost("c", g.stochastic("b", scg.Bernoulli(probs=special.ndtr(t)))), 9.0, dtype)
    assert abs(s.grad()["t"]) < 1e-15


@pytest.mark.parametrize(
    ("cost", "mean"),
    [
        (lambda x: np.where(np.sqrt(x) < 1, 1 - np.sqrt(x), 0), lambda x: (0 < x < 1) * (1 - abs(x) ** 0.5)),
        (lambda x: x * np.exp(-0.5 * np.log(x * x)), np.sign),
        (lambda x: scg.Poisson(np.where(x > 0, 5.0, 1.0)).entropy(), None),
    ],
)
def test_well_hidden_jumps(cost, mean):
    assert_unbiased(after_a_normal(cost), normal_mean(mean or cost), at=1.0, samples=5000)


def test_a_nodes_own_draw_is_never_outside_its_support():
    def build(g, t):
        q = scg.Uniform(0.0, t)
        g.cost("c", np.exp(q.log_prob(z := g.stochastic("z", q))) * z**2)

    assert_unbiased(build, lambda t: t / 3)


def test_a_comparison_that_the_ranges_decide_is_no_jump():
    def build(g, t):
        g.cost("c", np.exp(scg.Exponential(1.0).log_prob(np.exp(t) * g.stochastic("x", scg.Exponential(1.0)))))

    assert_unbiased(build, lambda t: special.expit(-t))


def test_a_last_carry_that_is_a_draw_hides_the_initial_one():
    def walk(step, **options):
        return lambda g, t: g.cost("c", g.scan(lambda x, _: (step(g, x), None), t, **options)[0] > 0)

    def drawn(g, x):
        return g.stochastic("x", scg.Normal(x, 1.0), estimator="score")

    assert_unbiased(walk(drawn, length=4), lambda t: stats.norm.cdf(t / 2))
    assert_unbiased(walk(lambda g, x: x + drawn(g, 0.0), length=4), lambda t: stats.norm.cdf(t / 2))
    with pytest.raises(scg.BiasError):  # The loop may take no step, and then t itself is tested.
        compiled(walk(drawn, length=4, until=lambda x: np.sin(x) > 0.9), dtype=np.float32).grad()
