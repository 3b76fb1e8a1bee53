"""Small graphs whose expected cost is known in closed form, as a function of one parameter t."""

import numpy as np
import pytest
from scipy import integrate, stats
from scipy.special import expit

import scg
from tests.support import assert_mean, compiled, slope


def case(at, mean=None, *, max_variance=np.inf, samples=1024, repeats=200, seeded=True):
    """Turns a graph into a test. With no `mean`, the graph must be refused."""

    def as_test(build):
        def test():
            s = compiled(build, at, samples=samples)
            if mean is None:
                with pytest.raises(scg.BiasError):
                    s.grad()
                return
            draws = np.array([s.grad(seed=k if seeded else None)["t"] for k in range(repeats)])
            truth = slope(mean, at)
            assert assert_mean(draws, truth) <= 0.05 * abs(truth), "too noisy to tell"
            assert draws.var(ddof=1) * samples <= max_variance

        return test

    return as_test


def normal_mean(f, loc, low=-np.inf):
    return integrate.quad(lambda x: f(x) * stats.norm.pdf(x, loc), low, np.inf, epsabs=1e-12)[0]


def coin(g, t, name="b", **settings):
    return g.stochastic(name, scg.Bernoulli(logits=t), **settings)


def gauss(g, t, name="x", **settings):
    return g.stochastic(name, scg.Normal(t, 1.0), **settings)


# --- The surrogate, and the choice between score function and pathwise


@case(0.3, lambda t: 4 * t**2 + 1)
def test_square_then_circle(g, t):
    x = g.deterministic("x", 2 * t)
    g.cost("c", gauss(g, x, "y", estimator="score", baseline=None) ** 2)


@case(0.3, lambda t: 4 * expit(t) + 1)
def test_circle_then_circle(g, t):
    g.cost("c", gauss(g, 2 * coin(g, t, estimator="score")) ** 2)


@case(0.8, lambda t: expit(t) * (1 - 2 * t) + t**2)
def test_parameter_in_distribution_and_cost(g, t):
    g.cost("c", (coin(g, t, estimator="score") - t) ** 2)


@case(0.3, lambda t: expit(t) + 3 * (expit(t) * expit(t + 2) + expit(-t) * expit(t)))
def test_chain_with_two_costs(g, t):
    first = coin(g, t, "first", estimator="score")
    g.cost("c1", first)
    g.cost("c2", 3 * coin(g, t + 2 * first, "second", estimator="score"))


@case(0.3, lambda t: normal_mean(expit, t))
def test_pathwise_parent_of_a_scored_node(g, t):
    g.cost("c", coin(g, gauss(g, t), estimator="score"))


@case(0.5, stats.norm.cdf)
def test_step_after_a_normal(g, t):
    g.cost("c", gauss(g, t) > 0)


@case(0.5)
def test_pathwise_forced_through_a_step(g, t):
    g.cost("c", gauss(g, t, estimator="pathwise") > 0)


@case(0.5, stats.norm.sf)
def test_parameter_is_the_threshold(g, t):
    g.cost("c", gauss(g, 0.0) > t)


@case(0.3, lambda t: 2 * stats.norm.cdf(t) - 1)
def test_step_hidden_in_a_division(g, t):
    x = gauss(g, t)
    g.cost("c", x / np.abs(x))


@case(0.3, lambda t: stats.norm.cdf(1 - t) - stats.norm.cdf(-t), samples=4096)
def test_step_hidden_in_a_density(g, t):
    g.cost("c", np.exp(scg.Uniform(0.0, 1.0).log_prob(gauss(g, t))))


@case(0.7, lambda t: t / np.sqrt(2 * np.pi))
def test_relu_written_with_where(g, t):
    y = t * gauss(g, 0.0)
    g.cost("c", np.where(y > 0, y, 0.0))


@case(2.0, lambda t: t / 2)
def test_support_moves(g, t):
    g.cost("c", g.stochastic("x", scg.Uniform(0.0, t)))


@case(2.0)
def test_score_forced_where_support_moves(g, t):
    g.cost("c", g.stochastic("x", scg.Uniform(0.0, t), estimator="score"))


@case(0.3, lambda t: integrate.quad(lambda u: stats.norm.cdf(t + u), 0, 1)[0])
def test_support_moves_with_a_parent(g, t):
    z = gauss(g, t)
    g.cost("c", g.stochastic("w", scg.Uniform(z, z + 1)) > 0)


@case(0.3, lambda t: 3 * expit(t))
def test_baseline_depends_on_the_parameter(g, t):
    g.cost("c", 3 * coin(g, t, estimator="score", baseline=t))


@case(0.3, lambda t: t, samples=2, repeats=20_000)
def test_leave_one_out_of_two(g, t):
    g.cost("c", g.stochastic("b", scg.Bernoulli(probs=t), estimator="score"))


@case(0.3, lambda t: 5 + expit(t), samples=1, repeats=40_000, seeded=False, max_variance=0.1)
def test_moving_average_with_one_sample(g, t):
    g.cost("c", 5 + coin(g, t, estimator="score"))


@case(0.0, lambda t: 3 * expit(t))
def test_logit_exactly_zero(g, t):
    g.cost("c", 3 * coin(g, t, estimator="score"))


@case(0.0)
def test_probability_exactly_zero(g, t):
    g.cost("c", 1 + 3 * g.stochastic("b", scg.Bernoulli(probs=t), estimator="score"))


@case(0.0, lambda t: normal_mean(lambda x: x**1.5, t, low=0))
def test_nan_in_the_unused_branch(g, t):
    x = gauss(g, t)
    g.cost("c", np.where(x > 0, x**1.5, 0.0))


@case(0.0, lambda t: ((1 - t) ** 2 + 1) / 2)
def test_missing_data_under_a_mask(g, t):
    y = g.input("y", np.array([np.nan, 1.0]))
    g.cost("c", np.where(np.isnan(y), 0.0, (y - gauss(g, t)) ** 2 / 2))


@case(1.0, lambda t: t**2 + 5 * t)
def test_scalar_cost_beside_an_array_cost(g, t):
    g.cost("penalty", t**2)
    g.cost("c", gauss(g, t, shape=(5,)))


@case(1.0, lambda t: 5 * t)
def test_where_broadcasts_a_reused_input(g, t):
    x = gauss(g, t)
    g.cost("c", np.where(np.array([True, False, True]), x, 0.0) + x)


@case(0.3, lambda t: 1100 * t, samples=64, repeats=60)
def test_deeper_than_the_recursion_limit(g, t):
    total = 0.0
    for i in range(1100):
        total = total + g.stochastic(f"b{i}", scg.Bernoulli(probs=t), estimator="score")
    g.cost("c", total)


# --- Each element is credited with all that it influences, and with little else

PLAIN = {"estimator": "score", "baseline": None}


@case(0.0, lambda t: 100 * (1 + expit(t)), max_variance=100)
def test_independent_elements(g, t):
    g.cost("c", np.sum(coin(g, t, shape=(100,), **PLAIN) + 1))


@case(0.0, lambda t: 50 * (2 * expit(t) + 2 * expit(t) ** 2), max_variance=250)
def test_rows_of_a_matrix_product(g, t):
    b = coin(g, t, shape=(50, 2), **PLAIN)
    g.cost("c", 50 * np.mean((b @ np.ones((2, 1))) ** 2))


@case(0.0, lambda t: 100 * (1 + 3 * expit(t)), max_variance=250)
def test_table_look_up(g, t):
    z = g.stochastic("z", scg.Categorical(logits=t * np.array([0.0, 1.0])), shape=(100,), **PLAIN)
    g.cost("c", scg.take(np.array([1.0, 4.0]), z))


@case(0.3, lambda t: 2 * t + 2 * t**2)
def test_elements_coupled_by_a_sum(g, t):
    b = g.stochastic("b", scg.Bernoulli(probs=t), shape=(2,), estimator="score")
    g.cost("c", b * b.sum())


@case(0.3, lambda t: 3 * t + 6 * t**2)
def test_elements_coupled_by_an_outer_product(g, t):
    b = g.stochastic("b", scg.Bernoulli(probs=t), shape=(3,), estimator="score")
    g.cost("c", b[:, None] * b)


@case(0.3, lambda t: 1 + 2 * expit(t))
def test_event_axis_is_one_draw(g, t):
    z = g.stochastic("z", scg.OneHotCategorical(logits=t * np.array([0.0, 1.0])), **PLAIN)
    g.cost("c", z * np.array([1.0, 3.0]))


# --- Loops, stopping times and black boxes


@case(0.3, lambda t: 15 * t)
def test_outputs_are_causal(g, t):
    def step(total, _):
        total = total + g.stochastic("b", scg.Bernoulli(probs=t), estimator="score")
        return total, total

    g.cost("c", g.scan(step, 0.0, length=5)[1])


@case(0.3, lambda t: 80_200 * t, samples=256, repeats=50)
def test_cost_to_go_over_400_steps(g, t):
    def step(total, _):
        total = total + g.stochastic("b", scg.Bernoulli(probs=t), estimator="score")
        g.cost("c", total)
        return total, None

    g.scan(step, 0.0, length=400)


@case(0.8, lambda t: sum(t ** (2 * k) for k in range(10)))
def test_pathwise_through_the_carry(g, t):
    last, _ = g.scan(lambda x, _: (gauss(g, t * x), None), 0.0, length=10)
    g.cost("c", last**2)


@case(2.0, lambda t: 3 * t + 1)
def test_arrivals_until_a_deadline(g, t):
    def step(clock, _):
        g.cost("c", 1.0)
        return clock + g.stochastic("gap", scg.Exponential(t)), None

    g.scan(step, 0.0, length=60, until=lambda clock: clock > 3)


@case(0.5, stats.norm.cdf, samples=256)
def test_black_box_after_a_normal(g, t):
    g.cost("c", scg.blackbox(lambda x: 1.0 if x > 0 else 0.0, gauss(g, t)))


@case(0.3, samples=16)
def test_parameter_enters_a_black_box(g, t):
    g.cost("c", scg.blackbox(lambda a, b: float(a * b), t, gauss(g, 1.0)))


@case(0.3, samples=16)
def test_black_box_noise_meets_a_threshold(g, t):
    g.cost("c", scg.blackbox(lambda rng: rng.normal(), rng=True) > t)


@case(0.3, lambda t: 6 * t, samples=128)
def test_black_box_with_state(g, t):
    def push(memory, action):
        memory.append(float(action))
        return sum(memory)

    for i in range(3):
        action = g.stochastic(f"a{i}", scg.Bernoulli(probs=t))
        g.cost(f"c{i}", scg.blackbox(push, action, state=list))
