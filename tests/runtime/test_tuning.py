"""The pilots: what they choose, when they run, and what a seeded call may not depend on."""

import pickle

import autograd
import numpy as np
import pytest
from scipy import special, stats

import scg
from scg.runtime.tuning import pilot
from tests.support import assert_mean, compiled, slope

phi = stats.norm.pdf


def normal(g, loc=0.0, **settings):
    return g.stochastic("x", scg.Normal(loc, 1.0), **settings)


def of_cost(cost, at=0.3, **options):
    return compiled(lambda g, t: g.cost("c", cost(g, t)), at, **options)


def unseeded(s, repeats=100, name="t", **options):
    return np.array([s.grad(**options)[name] for _ in range(repeats)])


# --- sampling schemes


@pytest.mark.parametrize(
    ("cost", "scheme"),
    [
        (lambda g, t: np.log(1 + np.exp(normal(g, t))), "stratified"),
        (lambda g, t: t * np.sin(normal(g, shape=2).prod() + 1), "iid"),
        (lambda g, t: t * np.sin(3 * normal(g, shape=40).sum()), "antithetic"),
        (lambda g, t: np.log(1 + np.exp(normal(g, t, estimator="pathwise"))), "iid"),
    ],
    ids=["one draw", "an even interaction", "an odd one", "as asked"],
)
def test_the_scheme_suits_the_gradient(cost, scheme):
    s = of_cost(cost, samples=256)
    assert s.programs.request.sampling == scheme and (scheme == "iid" or f"{scheme} samples leave" in str(s))


def test_samples_stay_independent():
    s = of_cost(lambda g, t: np.sin(normal(g, t)), samples=64)
    plain = of_cost(lambda g, t: np.sin(normal(g, t)), samples=64, sampling="iid")
    assert s.programs.request.sampling != "iid"
    np.testing.assert_array_equal(s.sample(seed=1)["x"], plain.sample(seed=1)["x"])


def test_pairs_that_cancel_by_chance_are_not_chosen():
    result = of_cost(lambda g, t: np.maximum(normal(g, t), 0), 0.0).estimate(rtol=0.01)
    assert result.reached and abs(result.grad["t"] - 0.5) < 4 * result.stderr["t"]


def test_an_error_bar_is_at_least_that_of_rounding():
    result = of_cost(lambda g, t: normal(g, t) ** 2 / 3).estimate()
    assert abs(result.grad["t"] - 0.2) < 4 * result.stderr["t"] < 1e-15


# --- steep derivatives


def chaos(g, t, noise="within"):
    def step(x, z):
        x = t * np.sin(x) + 0.3 * (normal(g) if z is None else z)
        return x, x**2

    return g.scan(step, 1.0, None if noise == "within" else normal(g, shape=30), length=30)[1].mean()


@pytest.fixture(scope="module")
def chaotic_slope():
    """By central differences of the mean, which is smooth though no path is. Also their standard error."""

    def energy(t, rng):
        x, total = np.ones(200_000), 0.0
        for _ in range(30):
            x = t * np.sin(x) + 0.3 * rng.standard_normal(len(x))
            total = total + x**2 / 30
        return total

    differences = (energy(4.03, np.random.default_rng(0)) - energy(3.97, np.random.default_rng(1))) / 0.06
    return differences.mean(), stats.sem(differences)


@pytest.mark.parametrize("noise", ["within", "before"])
def test_chaos_gets_the_score_function(noise, chaotic_slope):
    s = of_cost(lambda g, t: chaos(g, t, noise), 4.0, samples=1024)
    draws, (truth, error) = unseeded(s), chaotic_slope
    assert s.estimator("x") == "score" and "too steep" in str(s)
    assert abs(draws.mean() - truth) < 5 * np.hypot(stats.sem(draws), error) < 0.1 * truth


def test_chaos_is_noticed_away_from_the_declared_values(chaotic_slope):
    s = of_cost(chaos, 0.5, samples=4096)
    calm = s.grad(seed=1)
    for options in ({"seed": 1}, {}, {"seed": 2}):
        s.grad(**options)
        assert abs(s.grad({"t": 4.0}, **options)["t"] - chaotic_slope[0]) < 1.5  # 6 standard errors
    assert s.grad(seed=1) == calm and s.estimate({"t": 4.0}, repeats=4).stderr["t"] < 0.5


def test_fit_notices_chaos_on_its_way():
    g = scg.Graph()
    g.cost("c", -chaos(g, g.param("t", 0.5)))
    s = scg.surrogate(g, samples=1024, seed=0)
    assert s.estimator("x") == "pathwise"
    assert scg.fit(s, 260, scg.Adam(0.02)).params["t"] > 3 and s.estimator("x") == "score"


STEEP = {
    "a cold tanh beside a smooth cost": (
        lambda g, t: np.tanh((x := normal(g, t)) / 1e-6) + 10 * np.sin(x),
        2 * phi(0.3) + 10 * np.cos(0.3) * np.exp(-0.5),
    ),
    "a tiny constant": (lambda g, t: (x := normal(g, t)) / (abs(x) + 1e-9), 2 * phi(0.3)),
    "under a root": (lambda g, t: (x := normal(g, t)) / np.sqrt(x * x + 1e-14), 2 * phi(0.3)),
    "a clip": (lambda g, t: np.clip(1e7 * normal(g, t), 0, 1), phi(0.3)),
    "a temperature that is an input": (lambda g, t: scg.sigmoid((normal(g) - t) / g.input("tau", 1e-7)), -phi(0.3)),
    "a softmax": (
        lambda g, t: scg.softmax(normal(g, t * np.array([1.0, 0])) / 1e-6)[0],
        phi(0.3 / 2**0.5) / 2**0.5,
    ),
    "one for each element": (
        lambda g, t: scg.sigmoid(normal(g, t, shape=3) / g.input("tau", np.full(3, 1e-7))),
        3 * phi(0.3),
    ),
    "a coin's logits": (lambda g, t: g.stochastic("b", scg.Bernoulli(logits=normal(g, t) / 1e-6)), phi(0.3)),
    "a logarithm": (lambda g, t: np.log(normal(g, t) ** 2), 2 * 2**0.5 * special.dawsn(0.3 / 2**0.5)),
}


@pytest.mark.parametrize("name", STEEP)
def test_a_slope_that_no_sample_shows(name):
    cost, truth = STEEP[name]
    s = of_cost(cost, samples=1024)
    assert assert_mean(unseeded(s), truth) < 0.02 * abs(truth) and s.estimator("x") == "score"


def test_a_score_that_a_call_would_refuse_is_not_chosen():
    def cost(g, t):
        z = g.stochastic("x", scg.Normal(t, np.array([1.0, 0.0])))
        return scg.sigmoid(300 * z) + z

    assert_mean(unseeded(of_cost(cost, samples=1024)), 2 + phi(0.3), rounding=1e-4)


def test_a_critic_gives_no_weight_to_a_state_that_varies_only_by_rounding():
    def build(g, t):
        def step(level, _):
            coin = g.stochastic("b", scg.Bernoulli(logits=t + level))
            g.cost("c", np.sin(coin + level))
            return np.tanh(level + coin), None

        g.scan(step, np.array([0.1, 0.7]), length=6)

    s = compiled(build, samples=2049)
    tuning = s.schedule.seeded(s.signature.defaults).tuning
    assert tuning.options.critics and all((np.abs(x) < 1e6).all() for x in tuning.coefficients.values())


def test_a_jax_function_drops_its_critics_as_a_seeded_call_does(monkeypatch):
    s = compiled(walk)
    assert s.schedule.seeded(s.signature.defaults).tuning.options.critics
    monkeypatch.setattr(type(s.schedule.tuner), "critics_pay_in_one_call", lambda *_: False)  # or it fits them anew
    for t in (0.3, 0.31, 2.0):
        assert s.to_jax()({"t": t}, 1)[1]["t"] == pytest.approx(s.grad({"t": t}, seed=1)["t"])


def test_a_trial_needs_no_baseline_that_the_call_lacks():
    s = of_cost(lambda g, t: np.tanh(normal(g, t) / 1e-6), samples=2, sampling="antithetic")
    assert assert_mean(unseeded(s, 4000), 2 * phi(0.3)) < 0.02


def test_second_derivatives_follow():
    s = of_cost(lambda g, t: np.tanh(normal(g, t) / 1e-6), samples=4096)
    assert assert_mean([s.hvp({"t": 1.0})["t"] for _ in range(50)], -0.6 * phi(0.3)) < 0.01


@pytest.mark.parametrize(
    "cost",
    [
        lambda g, t: scg.sigmoid(normal(g, t) / g.input("tau", 0.3)),
        lambda g, t: np.sqrt((normal(g, t, shape=3) ** 2).sum()),
        lambda g, t: np.sqrt(np.maximum(np.exp(3 * normal(g, t)) - 1, 0) + 1e-3),
        chaos,
    ],
    ids=["a warm sigmoid", "a norm", "a tail that is heavier still for the score", "a loop that contracts"],
)
def test_a_sound_pathwise_gradient_stays(cost):
    assert of_cost(cost).estimator("x") == "pathwise"


def without_noise_in_each_step(g, t):
    return g.scan(lambda x, _: (t * np.sin(x), x**2), np.sin(normal(g)), length=100)[1].mean()


@pytest.mark.parametrize(
    ("cost", "at", "message"),
    [
        (lambda g, t: scg.sigmoid((np.exp(normal(g)) - t) / 1e-9), 1.0, "acts as a jump"),
        (without_noise_in_each_step, 4.0, "explodes"),
    ],
)
def test_a_useless_gradient_with_no_substitute_is_refused(cost, at, message):
    s = of_cost(cost, at)
    for call in (s.grad, lambda: s.grad(seed=0), lambda: scg.fit(s, 2)):
        with pytest.raises(scg.BiasError, match=message):
            call()
    assert message in str(s) and np.isfinite(s.value(seed=0))


def test_pathwise_as_asked_is_never_replaced():
    assert of_cost(lambda g, t: np.tanh(normal(g, t, estimator="pathwise") / 1e-9)).grad()["t"] == 0


# --- seeded calls, and when pilots run


def elbo(g, t):
    """At t = (1, log ½), the guide is the posterior."""
    q = scg.Laplace(t[0], np.exp(t[1]))
    z = g.stochastic("z", q)
    g.cost("c", q.log_prob(z) + 2 * np.abs(z - 1))


def walk(g, t):
    def step(x, _):
        return x + 2 * g.stochastic("up", scg.Bernoulli(logits=t - x / 10)) - 1, None

    g.cost("c", g.scan(step, 0.0, length=20)[0] ** 2)


POSTERIOR, COLD = np.array([1.0, np.log(0.5)]), np.array([3.0, -6.0])


def test_a_seeded_gradient_is_the_slope_of_its_value():
    s, at = compiled(elbo, POSTERIOR), np.array([0.9, -0.5])
    assert "sticking the landing" in str(s)
    for params in ({"t": at}, {"t": POSTERIOR}):
        value, gradient = s.value_and_grad(params, seed=3)
        assert value == pytest.approx(s.value(params, seed=3))
        assert gradient["t"][1] == pytest.approx(
            slope(lambda x, t=params["t"]: s.value({"t": [t[0], x]}, seed=3), params["t"][1]), abs=1e-6
        )
        np.testing.assert_allclose(autograd.grad(s.surrogate_loss)(params, seed=3)["t"], gradient["t"])


@pytest.mark.parametrize("at", [0.3, 0.31, 1.5])
def test_a_seeded_call_has_no_history(at):
    fresh, used = compiled(walk, samples=512), compiled(walk, samples=512, seed=None)
    assert "critic" in str(used)
    for t in (-1.0, at, 2.0):
        used.grad({"t": t}), used.grad({"t": t + 1}, seed=0), used.estimate({"t": t}, repeats=20)
    expected = fresh.grad({"t": at}, seed=5)
    assert used.grad({"t": at}, seed=5) == pickle.loads(pickle.dumps(used)).grad({"t": at}, seed=5) == expected
    assert compiled(walk, samples=512, backend="autograd").grad({"t": at}, seed=5)["t"] == pytest.approx(expected["t"])


def test_the_landing_does_not_hurt_from_a_cold_start_and_follows_the_parameters():
    s = compiled(elbo, COLD, sampling="iid")
    assert unseeded(s, 48).std(0).max() < 0.01  # The score of so narrow a guide has a deviation of 100.
    assert unseeded(s, 100, params={"t": POSTERIOR}).std(0).max() < 1e-6


def test_fit_measures_again_and_resumes_to_the_same_bits(tmp_path):
    def train(steps, **options):
        return scg.fit(s := compiled(elbo, COLD), steps, scg.Adam(0.02), **options), s

    whole, s = train(1500)
    assert "sticking the landing" in str(s) and np.abs(whole.params["t"] - POSTERIOR).max() < 0.05
    for steps in (40, 1024, 1100, 1500):
        resumed, _ = train(steps, checkpoint=tmp_path / "run.npz")
    assert resumed.history.tobytes() == whole.history.tobytes()
    assert scg.fit(compiled(elbo, COLD, samples=1), 1510, checkpoint=tmp_path / "run.npz").resumed_at == 1500


def test_fit_keeps_its_critics_in_a_checkpoint(tmp_path):
    whole = scg.fit(compiled(walk), 40)
    scg.fit(compiled(walk), 9, checkpoint=tmp_path / "run.npz")
    assert scg.fit(compiled(walk), 40, checkpoint=tmp_path / "run.npz").params == whole.params


def network(g, w):
    q = scg.Normal(np.tanh(g.input("x", np.ones((100, 500))) @ w), 1.0)
    g.cost("c", scg.softplus(np.tanh(g.stochastic("z", q)) @ w.T))
    g.cost("kl", scg.kl(q, scg.Normal(0.0, 1.0)))


@pytest.mark.parametrize(
    ("build", "at"),
    [
        (network, np.zeros((500, 300))),
        (lambda g, t: g.cost("c", scg.blackbox(np.sin, normal(g, t), vectorized=True)), 0.3),
        (lambda g, t: g.cost("c", np.tanh(1e3 * normal(g, t, estimator="score"))), 0.3),
    ],
    ids=["a large network", "a black box", "named estimators"],
)
def test_no_pilot_runs_for(build, at, monkeypatch):
    monkeypatch.delattr(pilot.Pilot, "__call__")
    assert np.isfinite(compiled(build, at, samples=4, backend="autograd").grad()["t"]).all()
