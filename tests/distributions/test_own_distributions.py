"""A user's distribution is checked like the library's."""

import numpy as np
import pytest

import scg
from tests.support import assert_unbiased, compiled


class Ramp(scg.Distribution):
    """The density rises linearly from 0 to `top`."""

    def __init__(self, top):
        self.top = self.argument("top", top, "positive")

    def draw(self, noise, shape):
        return self.top * np.sqrt(noise.uniform(shape))

    def log_density(self, value):
        return np.log(2 * value / self.top**2)

    def bounds(self):
        return 0, self.top


class Steps(scg.Distribution):
    """Uniform on (0, 1) with probability p, else on (1, 2)."""

    def __init__(self, p):
        self.p = self.argument("p", p, (0, 1))

    def draw(self, noise, shape):
        return noise.uniform(shape) + (noise.uniform(shape) > self.p)

    def log_density(self, value):
        return np.log(np.where(value < 1, self.p, 1 - self.p))

    def bounds(self):
        return 0, 2


def drawing(cls, cost=lambda x: x):
    return lambda g, t: g.cost("c", cost(g.stochastic("x", cls(t), (3,))))


def test_it_is_pathwise_where_it_can_be():
    assert compiled(drawing(Ramp)).estimator("x") == "pathwise"
    assert_unbiased(drawing(Ramp), lambda t: 2 * t)


def test_a_moving_support_cannot_be_scored():
    with pytest.raises(scg.BiasError, match="support moves"):
        compiled(drawing(Ramp, lambda x: x > 0.1)).grad()


def test_a_jump_in_its_sampler_makes_it_scored():
    assert compiled(drawing(Steps)).estimator("x") == "score"
    assert_unbiased(drawing(Steps), lambda t: -3 * t)


def test_its_arguments_and_bounds_are_checked():
    class TooNarrow(Steps):
        def bounds(self):
            return 0, 1

    with pytest.raises(scg.NumericalError, match="`p` of Steps must be in"):
        compiled(drawing(Steps), 1.5).grad()
    with pytest.raises(scg.NumericalError, match="outside its own `bounds`"):
        compiled(drawing(TooNarrow)).grad()
    assert Ramp(2).log_prob(3) == -np.inf


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"bounds": scg.Distribution.bounds}, r"must define `bounds\(\)`"),
        ({"draw": lambda self, noise, shape: noise.uniform(())}, "`draw` of Broken gave shape"),
        ({"log_density": lambda self, value: value.sum()}, "one number per element"),
    ],
)
def test_a_malformed_one_is_refused(members, message):
    with pytest.raises(scg.GraphError, match=message):
        compiled(drawing(type("Broken", (Ramp,), members)))


def test_a_discrete_one_is_enumerated():
    class Die(scg.Distribution):
        discrete = True

        def __init__(self, tilt):
            self.classes = scg.Categorical(logits=self.argument("tilt", tilt) * np.arange(6))

        def draw(self, noise, shape):
            return 1.0 + self.classes.draw(noise, shape)

        def log_density(self, value):
            return self.classes.log_prob(value - 1)

        def bounds(self):
            return 1, 6

    assert compiled(drawing(Die), 0.0).grad()["t"] == pytest.approx(3 * 35 / 12)


@pytest.mark.parametrize("at", [0.0, 1.0])
def test_a_discrete_one_is_refused_at_the_end_of_its_domain(at):
    class Coin(Steps):
        discrete = True

        def draw(self, noise, shape):
            return np.floor(super().draw(noise, shape))

        def bounds(self):
            return 0, np.inf

    with pytest.raises(scg.BiasError, match="probability exactly 0"):
        compiled(drawing(Coin), at).grad()
