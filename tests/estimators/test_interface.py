"""A user's estimators and baselines reach all that the built-in ones do."""

import pickle

import numpy as np
import pytest

import scg
from tests.support import assert_mean, assert_unbiased, compiled, gradients


class Reinforce(scg.Estimator):
    name, order = "reinforce", 2

    def loss(self, node):
        return node.term(node.log_prob, node.centred(node.cost))


def importance_bound(estimator):
    """VIMCO applies to its draws."""

    def build(g, t):
        q = scg.Bernoulli(logits=t)
        z = g.stochastic("z", q, shape=5, estimator=estimator)
        g.cost("c", -scg.logsumexp(scg.Normal(z, 1.0).log_prob(2.0) - q.log_prob(z)))

    return build


def elbo(estimator):
    """Its elements share their downstream cost."""

    def build(g, t):
        q = scg.Normal(t, 1.0)
        z = g.stochastic("z", q, shape=3, estimator=estimator)
        g.cost("c", q.log_prob(z).sum() - scg.Normal(z.sum(), 1.0).log_prob(np.arange(4.0)).sum())

    return build


@pytest.mark.parametrize("estimator", [scg.Score(), Reinforce()], ids=lambda x: x.name)
@pytest.mark.parametrize("model", [importance_bound, elbo])
def test_an_instance_behaves_as_its_name(model, estimator):
    named, instance = compiled(model("score")), compiled(model(estimator))
    assert instance.grad(seed=1) == named.grad(seed=1)
    assert instance.hvp({"t": 1.0}, seed=1) == named.hvp({"t": 1.0}, seed=1)
    assert instance.stage("packed") == named.stage("packed")
    assert (str(instance) == str(named)) == (estimator.name == "score")
    assert pickle.loads(pickle.dumps(instance)).grad(seed=1) == named.grad(seed=1)


def test_a_name_gives_no_treatment():
    class Misnamed(scg.Score):
        name = "enumerate"

    assert compiled(importance_bound(Misnamed())).grad(seed=1) == compiled(importance_bound("score")).grad(seed=1)


def test_second_derivatives_use_the_estimators_log_weight():
    class Unnormalised(scg.Score):
        def log_weight(self, node):
            return node.log_prob + node.distribution.rate

    def build(g, t):
        g.cost("c", g.stochastic("n", scg.Poisson(t), estimator=Unnormalised(), baseline=None))

    s = compiled(build, 1.0, samples=4096)  # Its mean is now t·exp(t − 1).
    assert_mean([s.hvp({"t": 1.0})["t"] for _ in range(20)], 3)


class TrainedScore(scg.Pathwise):
    """Subtracts the score times a parameter, which is trained towards the mean cost."""

    name, is_trained = "trained_score", True

    def __init__(self, coefficient):
        self.coefficient = coefficient

    def loss(self, node):
        node.train((self.coefficient - node.running_mean(node.cost, 0.5)) ** 2)
        return -(node.running_mean(node.cost, 0.5) * node.score).sum()


def test_a_pathwise_estimator_can_hold_state_and_train():
    def build(g, t):
        estimator = TrainedScore(g.param("coefficient", 0.0))
        g.cost("c", 5 + g.stochastic("x", scg.Normal(t, 1.0), estimator=estimator) ** 2)

    s = compiled(build, 1.0, samples=4096)
    assert s.grad()["coefficient"] == 0 and s.grad()["coefficient"] == pytest.approx(-14, abs=0.5)
    assert_mean(gradients(s, 30), 2)
    critic_alone = compiled(build, 1.0, samples=4096, wrt=["coefficient"])
    assert [critic_alone.grad() for _ in range(2)][1]["coefficient"] == pytest.approx(-14, abs=0.5)
    assert s.estimator("x") == "pathwise" and "trained_score(x | t; Q̂[x])" in str(s)


def test_a_pathwise_estimator_cannot_try_other_values():
    class Trying(scg.Pathwise):
        def loss(self, node):
            return node.term(node.value, node.change(0.0))

    with pytest.raises(scg.GraphError, match="cannot try other values"):
        compiled(lambda g, t: g.cost("c", g.stochastic("x", scg.Normal(t, 1.0), estimator=Trying()))).grad()


def test_mixing_one_step_with_all_steps_is_refused():
    class Mixing(scg.Estimator):
        def loss(self, node):
            return node.term(node.log_prob, node.cost * node.value)

    def build(g, t):
        def step(*_):
            return g.cost("c", g.stochastic("n", scg.Poisson(t), estimator=Mixing())), None

        g.scan(step, 0.0, length=3)

    with pytest.raises(scg.GraphError, match="mixes an array of one step"):
        compiled(build).grad()


class HalfOfOthers(scg.Baseline):
    compares_draws = True

    def value(self, node, cost):
        return 0.5 * node.leave_one_out_mean(cost)


def counts(baseline):
    return lambda g, t: g.cost("c", 10 + g.stochastic("n", scg.Poisson(t), baseline=baseline))


@pytest.mark.parametrize("sampling", ["iid", "antithetic", "sobol"])
def test_a_users_baseline(sampling):
    assert_unbiased(counts(HalfOfOthers()), lambda t: t, 2.0, repeats=40, sampling=sampling)
    assert "baseline   HalfOfOthers" in str(compiled(counts(HalfOfOthers())))


def test_samples_that_are_not_independent_are_not_compared():
    class Undeclared(HalfOfOthers):
        compares_draws = False

    for options in ({"sampling": "sobol"}, {"samples": 1}):
        with pytest.raises(scg.GraphError, match="no independent samples"):
            compiled(counts(Undeclared()), **options).grad()


def custom(base=scg.Estimator, **members):
    return type("Custom", (base,), members)()


SLIPS = {
    "does not broadcast": {"baseline": custom(scg.Baseline, value=lambda self, node, cost: cost[:, None])},
    "must return its term": {"estimator": custom(loss=lambda self, node: None)},
    "must set `is_trained`": {"estimator": custom(loss=lambda self, node: node.train(node.cost))},
    "only for LogNormal": {"estimator": custom(scg.Pathwise, families=(scg.LogNormal,))},
}


@pytest.mark.parametrize("message", SLIPS)
def test_a_slip_that_would_change_the_gradient_is_refused(message):
    def build(g, t):
        g.cost("c", g.stochastic("x", scg.Normal(t, 1.0), shape=4, **{"estimator": "score", **SLIPS[message]}))

    with pytest.raises(scg.Error, match=message):
        compiled(build).grad()


def test_state_ignores_the_steps_after_a_loop_has_stopped():
    baseline = custom(scg.Baseline, value=lambda self, node, cost: np.exp(node.running_mean(np.log(cost), 0.5)))

    def build(g, t):
        def step(k, _):
            g.cost("c", 1 + g.stochastic("n", scg.Poisson(t), baseline=baseline))
            return k + 1, None

        g.scan(step, 0, length=5, until=lambda k: k >= 2)

    s = compiled(build, 1.0, samples=256)
    assert_mean([s.grad()["t"] for _ in range(30)], 2)


@pytest.mark.parametrize("family", [scg.Poisson, lambda rate: scg.Geometric(probs=1 / (1 + rate))])
def test_a_density_that_shares_nothing_with_the_log_probability(family):
    """In float32, a mixture of counts traces the two apart."""

    def build(g, t):
        mixture = scg.MixtureSameFamily(scg.Categorical(logits=np.zeros(2)), family(t * np.array([1.0, 3.0])))
        g.cost("c", g.stochastic("n", mixture))

    assert_unbiased(build, lambda t: 2 * t, 1.0, repeats=40, dtype=np.float32)
