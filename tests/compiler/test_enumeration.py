"""Exact sums over finite supports, and when the default takes them."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import scg
from tests.support import BACKENDS, DTYPES, assert_unbiased, compiled, slope

RNG = np.random.default_rng(0)
DATA, CENTRES, MOVES = RNG.normal(size=(6, 2)), RNG.normal(size=(3, 2)), RNG.normal(size=(3, 3))


def assert_exact(build, mean, at=0.3, **options):
    """The value and both derivatives, from one sample."""
    s = compiled(build, at, **{"samples": 1, **options})
    rel = 1e-4 if options.get("dtype") == np.float32 else 1e-6
    value, gradient = s.value_and_grad()
    assert value == pytest.approx(mean(at), rel) == s.value()
    assert gradient["t"] == pytest.approx(slope(mean, at), rel)
    assert s.hvp({"t": 1.0})["t"] == pytest.approx(slope(lambda t: slope(mean, t), at), 100 * rel, abs=1e-6)
    return s


@pytest.mark.parametrize("one_hot", [False, True])
@pytest.mark.parametrize(("backend", "dtype"), [(b, d) for b in BACKENDS for d in DTYPES])
def test_a_mixture_model_is_exact_by_default(one_hot, backend, dtype):
    def build(g, t):
        q = (scg.OneHotCategorical if one_hot else scg.Categorical)(logits=t * DATA @ CENTRES.T)
        z = g.stochastic("z", q)
        centres = z @ (t * CENTRES) if one_hot else (t * CENTRES)[z]
        g.cost("elbo", q.log_prob(z).sum() - scg.Normal(centres, 1.0).log_prob(DATA).sum() + t**3)

    def mean(t):
        log_q = special.log_softmax(t * DATA @ CENTRES.T, -1)
        return (np.exp(log_q) * (log_q - stats.norm.logpdf(DATA[:, None], t * CENTRES).sum(-1))).sum() + t**3

    s = assert_exact(build, mean, backend=backend, dtype=dtype)
    assert s.estimator("z") == "enumerate" and "summed exactly over z" in str(s)


@pytest.mark.parametrize("samples", [1, 5000])
def test_a_binomial(samples):
    def build(g, t):
        g.cost("c", np.sqrt(g.stochastic("n", scg.Binomial([3, 6], logits=t))))

    counts = np.arange(7)[:, None]
    assert_exact(
        build, lambda t: (stats.binom.pmf(counts, [3, 6], special.expit(t)) * counts**0.5).sum(), samples=samples
    )


def test_an_unrolled_chain_takes_linear_time():
    def build(g, t):
        state = 0.0
        for k in range(120):
            state = g.stochastic(f"s{k}", scg.Bernoulli(probs=np.where(state > 0, 1 - t, t)))
            g.cost(f"c{k}", state)

    assert_exact(build, lambda t: sum(1 - (1 - 2 * t) ** k for k in range(1, 121)) / 2, 0.01)


def test_a_few_coupled_nodes_are_summed_together_and_many_are_scored():
    def build(count):
        return lambda g, t: g.cost("c", sum(g.stochastic(f"b{k}", scg.Bernoulli(probs=t)) for k in range(count)) ** 2)

    assert_exact(build(4), lambda t: 4 * t + 12 * t**2)
    s = compiled(build(30))
    assert {s.estimator(f"b{k}") for k in range(24)} == {"score"}  # the last few add next to nothing


def test_many_coupled_nodes_can_be_asked_for():
    def build(g, t):
        g.cost("c", sum(g.stochastic(f"b{k}", scg.Bernoulli(probs=t), estimator="enumerate") for k in range(20)) ** 2)

    assert_unbiased(build, lambda t: 20 * t + 380 * t**2, samples=8)


def chain_mean(t, steps, step_cost, last_cost):
    """By listing every path."""
    total = 0.0
    for path in itertools.product(range(3), repeat=steps):
        pairs = list(zip((1, *path), path))
        chance = np.prod([special.softmax(t * MOVES[j] * (1 + k))[i] for k, (j, i) in enumerate(pairs)])
        total += chance * (sum(step_cost(t, k, *pair) for k, pair in enumerate(pairs)) + last_cost(path[-1]))
    return total


@pytest.mark.parametrize("chains", [(), (2,)])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_markov_chain_is_exact_by_default(chains, backend):
    def build(g, t):
        def step(carry, k):
            state, total = carry
            q = scg.Categorical(logits=(t * MOVES)[state] * (1 + k))
            new = g.stochastic("state", q)
            g.cost("entropy", q.log_prob(new))
            return (new, total + np.sin(t * state - new)), new

        (last, total), states = g.scan(step, (np.ones(chains, int), 0.0), np.arange(4))
        g.cost("outside", total.sum() + (last**2).sum() + (scg.take(CENTRES[:, 0], states).T * DATA[:4, 0]).sum())

    def step_cost(t, k, old, new):
        log_q = special.log_softmax(t * MOVES[old] * (1 + k))[new]
        return log_q + np.sin(t * old - new) + CENTRES[new, 0] * DATA[k, 0]

    s = assert_exact(build, lambda t: np.prod(chains) * chain_mean(t, 4, step_cost, np.square), backend=backend)
    assert "forward algorithm" in str(s)


def test_terms_that_join_two_steps_go_one_at_a_time():
    def build(g, t):
        def step(state, _):
            new = g.stochastic("state", scg.Bernoulli(probs=np.where(state > 0, 1 - t, t)), estimator="enumerate")
            return new, new

        states = g.scan(step, 0.0, length=3)[1]
        g.cost("c", states[0] * states[2] + states.sum())

    assert_unbiased(build, lambda t: t * (t**2 + (1 - t) ** 2) + sum(1 - (1 - 2 * t) ** k for k in (1, 2, 3)) / 2)


def test_coupled_elements_are_far_quieter_than_scored():
    def variance(estimator):
        def build(g, t):
            g.cost("c", g.stochastic("b", scg.Bernoulli(probs=t), (200,), estimator).sum() ** 2)

        return assert_unbiased(build, lambda t: 200 * t + 200 * 199 * t**2, samples=64, repeats=400)

    assert variance("enumerate") < variance("score") / 50


def test_a_scored_child_keeps_its_own_gradient():
    def build(g, t):
        b = g.stochastic("b", scg.Bernoulli(probs=t), estimator="enumerate")
        g.cost("c", b + g.stochastic("n", scg.Poisson(1 + t + b)) ** 2)

    assert_unbiased(build, lambda t: t + (1 + 2 * t) + (1 + t) ** 2 + t * (3 + 2 * t))


@pytest.mark.parametrize("shape", [(), (2,)])
def test_an_impossible_outcome_is_seen(shape):
    def build(g, t):
        g.cost("c", (1 + 3 * g.stochastic("b", scg.Bernoulli(probs=t), shape, "enumerate").sum()) ** 2)

    assert compiled(build, 0.0).grad()["t"] == 15 * np.prod(shape)


def test_a_masked_class_may_cost_anything_unless_its_chance_moves():
    def build(g, t):
        z = g.stochastic("z", scg.Categorical(probs=scg.array([t, 1 - t, g.param("zero", 0.0)])))
        g.cost("c", scg.take([1.0, 3.0, np.nan], z) * t)

    assert_exact(build, lambda t: t * (3 - 2 * t), wrt=["t"])
    with pytest.raises(scg.BiasError, match="probability exactly 0"):
        compiled(build).grad()


def test_an_index_that_a_rare_outcome_takes_out_of_range():
    def build(g, t):
        g.cost("c", scg.take([1.0, 2.0], g.stochastic("z", scg.Categorical(logits=scg.array([0, 0, t])))))

    assert compiled(build, -np.inf).value() == 1.5
    with pytest.raises(scg.NumericalError, match="An index must be in"):
        compiled(build, -99.0).grad()


@pytest.mark.parametrize(
    ("cost", "settings", "reason"),
    [
        (lambda b: b.sum() ** 2, {}, "its elements are coupled"),
        (lambda b: scg.blackbox(np.sum, b), {}, "would repeat a black box"),
        (lambda b: b, {"baseline": 0.5}, "it is discrete"),
    ],
)
def test_why_the_default_scores(cost, settings, reason):
    s = compiled(lambda g, t: g.cost("c", cost(g.stochastic("b", scg.Bernoulli(logits=t), (5,), **settings))))
    assert s.estimator("b") == "score" and reason in str(s)


@pytest.mark.parametrize(
    ("distribution", "shape"),
    [(lambda t: scg.Binomial(10**12, probs=t), ()), (lambda t: scg.Bernoulli(probs=t), (10**6,))],
)
def test_past_the_limit_it_is_refused(distribution, shape):
    def build(estimator):
        return lambda g, t: g.cost("c", np.sin(g.stochastic("z", distribution(t), shape, estimator).sum()))

    assert compiled(build(None)).estimator("z") == "score"
    with pytest.raises(scg.GraphError, match="'z' would evaluate its costs .* The limit is"):
        compiled(build("enumerate")).grad()


def test_an_endless_support_is_refused():
    s = compiled(lambda g, t: g.cost("c", g.stochastic("n", scg.Poisson(t), estimator="enumerate")))
    assert s.value() >= 0
    with pytest.raises(scg.BiasError, match="no fixed, finite list of outcomes"):
        s.grad()


def test_steps_after_until_still_count_in_a_cost_on_the_outputs():
    def build(g, t):
        def step(count, _):
            return count + 1, g.stochastic("z", scg.Bernoulli(probs=t))

        g.cost("c", (g.scan(step, 0, length=5, until=lambda count: count >= 2)[1] - t - 1) ** 2)

    assert_exact(build, lambda t: 2 * (t**3 + (1 - t) * (1 + t) ** 2) + 3 * (1 + t) ** 2)


def test_a_count_of_integers_is_split_like_a_sum_of_floats():
    def build(g, t):
        def step(hits, _):
            return hits + 2 * (g.stochastic("z", scg.Categorical(probs=scg.array([t, 1 - t])), (7,)) == 0).sum(), None

        g.cost("c", g.scan(step, 0, length=3)[0])

    assert_exact(build, lambda t: 42 * t)


@pytest.mark.parametrize("estimator", ["enumerate", "measure_valued", "disarm", "rebar"])
def test_a_loop_of_no_steps(estimator):
    def build(g, t):
        def step(total, _):
            return np.sin(total + g.stochastic("b", scg.Bernoulli(logits=t), estimator=estimator)), None

        g.cost("c", g.scan(step, t, length=0)[0])

    assert compiled(build).grad()["t"] == 1


def test_a_chain_is_exact_over_many_tiles():
    def build(g, t):
        def step(state, _):
            state = g.stochastic("state", scg.Bernoulli(probs=np.where(state > 0, 1 - t, t)))
            g.cost("c", state)
            return state, None

        g.scan(step, 0.0, length=20)

    assert_exact(build, lambda t: sum(1 - (1 - 2 * t) ** k for k in range(1, 21)) / 2, samples=5001)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: scg.Bernoulli(probs=x), "`probs` of Bernoulli must be in"),
        (lambda x: scg.Bernoulli(logits=np.sqrt(1 - x)), "`logits` of Bernoulli must be in"),
        (lambda x: scg.Categorical(probs=scg.array([x, 1 - x])), "`probs` of Categorical must be in"),
        (lambda x: scg.Categorical(logits=np.where(x > 1, -np.inf, x * np.arange(2))), "The largest of `logits`"),
    ],
)
def test_a_summed_out_node_still_has_its_arguments_checked(make, message):
    def build(g, t):
        g.cost("c", g.scan(lambda state, _: (g.stochastic("z", make(t + state)), None), 0, length=30)[0])

    s = compiled(build)
    assert s.estimator("z") == "enumerate"
    for call in (s.grad, s.value):
        with pytest.raises(scg.NumericalError, match=message):
            call()


def test_a_probability_near_1_keeps_its_complement_in_a_table_of_outcomes():
    def build(g, t):
        exposure = 40 + g.stochastic("b", scg.Bernoulli(logits=t), estimator="enumerate")
        g.cost("c", scg.Bernoulli(probs=1 - np.exp(-exposure)).log_prob(0.0))

    assert compiled(build, 0.0).grad()["t"] == pytest.approx(-0.25)
