"""A primitive that someone adds is right or refused, whether or not it declares its smoothness."""

import numpy as np
import pytest
from scipy import special, stats

import scg
from scg.ir.expr import Primitive
from scg.ir.ops.elementwise import Elementwise
from scg.ir.smoothness import SMOOTH, SmoothExcept, at_tie, at_zero
from tests.support import BACKENDS, assert_mean, compiled, pathwise_noise

KINKED = SmoothExcept(kinks=at_zero)


def relu(**declaration):
    return Elementwise("added_relu", lambda x: np.maximum(x, 0), [lambda y, x: x > 0], **declaration)


def in_two_pieces(name, function, partial):
    return Elementwise(name, function, [partial], smoothness=SmoothExcept(curvature_jumps=at_zero), lower=function)


elu = in_two_pieces("added_elu", lambda x: np.where(x > 0, x, np.expm1(x)), lambda y, x: np.where(x > 0, 1.0, y + 1))
signed_square = in_two_pieces("added_signed_square", lambda x: x * np.abs(x), lambda y, x: 2 * np.abs(x))
squared_relu = in_two_pieces("added_squared_relu", lambda x: np.maximum(x, 0) ** 2, lambda y, x: 2 * np.maximum(x, 0))


class ReluOfArray(Primitive):
    ignores_leading_axes = True

    def evaluate(self, e, x):
        return np.maximum(x, 0)

    def vjp(self, e, i, g, masked):
        return np.where(e.args[0] > 0, g, 0.0)


def relu_of_array(**declaration):
    op = ReluOfArray("added_relu_of_array")
    vars(op).update(declaration)
    return op.make


KINDS = pytest.mark.parametrize("kind", [relu, relu_of_array])


def after_a_draw(f, at=0.3, estimator=None, **options):
    options = {"samples": 4096, "backend": "autograd", **options}
    return compiled(
        lambda g, t: g.cost("c", f(g.stochastic("x", scg.Normal(t, 1.0), estimator=estimator))), at, **options
    )


def of_the_parameter(f, at=0.3):
    return compiled(lambda g, t: g.cost("c", f(t)), at, samples=1, backend="autograd")


@KINDS
@pytest.mark.parametrize("declaration", [{}, {"smoothness": KINKED}], ids=["undeclared", "declared"])
def test_both_derivatives_are_unbiased_after_a_draw(kind, declaration):
    s = after_a_draw(kind(**declaration))
    assert ("declares no smoothness" in str(s)) == (not declaration)
    assert ("pathwise" in str(s)) == bool(declaration)
    assert assert_mean([s.grad(seed=k)["t"] for k in range(20)], stats.norm.cdf(0.3)) < 0.01
    assert assert_mean([s.hvp({"t": 1.0}, seed=k)["t"] for k in range(20)], stats.norm.pdf(0.3)) < 0.02


@KINDS
@pytest.mark.parametrize("inner", [lambda g, t: t, lambda g, t: t + pathwise_noise(g)])
def test_a_parameter_may_not_reach_one_that_is_undeclared(kind, inner):
    s = compiled(lambda g, t: g.cost("c", kind()(inner(g, t))), backend="autograd")
    for call in (s.grad, lambda: s.hvp({"t": 1.0})):
        with pytest.raises(scg.BiasError, match="smoothness=SMOOTH.*declares no smoothness .`added_relu"):
            call()


def test_a_declared_kink_refuses_only_the_second_derivative_beside_a_draw():
    f = relu(smoothness=KINKED)
    s = compiled(lambda g, t: g.cost("c", f(t + pathwise_noise(g))), 9.0, backend="autograd")
    assert s.grad()["t"] == 1
    with pytest.raises(scg.BiasError, match="a kink"):
        s.hvp({"t": 1.0})


def test_a_promise_of_continuity_holds_for_one_that_is_undeclared():
    assert of_the_parameter(lambda t: scg.assume_continuous(relu()(t))).grad()["t"] == 1


@KINDS
def test_a_staircase_shows_through_one_that_is_undeclared(kind):
    with pytest.raises(scg.BiasError, match="staircase"):
        of_the_parameter(lambda t: t + kind()(np.floor(t) - 50)).grad()


def test_declared_kinks_agree_on_their_side_of_a_tie():
    f = relu(smoothness=KINKED)
    greater = Elementwise(
        "added_greater",
        lambda a, b: np.maximum(a, b),
        [lambda _, a, b: a > b, lambda _, a, b: b > a],
        smoothness=SmoothExcept(kinks=at_tie),
    )
    for identity in (
        lambda t: f(t) - f(-t),
        lambda t: f(t) + np.minimum(t, 0),
        lambda t: 2 * f(t) - np.abs(t),
        lambda t: greater(t + 1, 1.0) - greater(1 - t, 1.0),
    ):
        assert of_the_parameter(identity, 0.0).grad()["t"] == 1
    assert of_the_parameter(lambda t: f(t) ** 2 + f(-t) ** 2, 0.0).hvp({"t": 1.0})["t"] == 2


def test_curvature_jumps_agree_on_their_side_of_a_tie():
    for square in (
        lambda t: signed_square(t) + 2 * np.maximum(-t, 0) ** 2,
        lambda t: t * t + signed_square(t) + signed_square(-t),
        lambda t: t * t + elu(t) - np.where(t > 0, t, np.expm1(t)),
        lambda t: t * t + 2 * special.i1e(t) + signed_square(t),
    ):
        assert of_the_parameter(square, 0.0).hvp({"t": 1.0})["t"] == pytest.approx(2)


def test_a_curvature_jump_leaves_second_derivatives_pathwise():
    s = compiled(lambda g, t: g.cost("c", elu(t + g.stochastic("x", scg.Normal(0.0, 1.0)))), 0.0, samples=4096)
    assert assert_mean([s.hvp({"t": 1.0}, seed=k)["t"] for k in range(20)], np.exp(0.5) * stats.norm.cdf(-1)) < 0.01


def test_a_curvature_jump_adds_nothing_to_first_derivatives():
    assert "sided" not in str(of_the_parameter(lambda t: elu(t) + elu(-t), 0.0).stage("ties"))


@pytest.mark.parametrize(
    "f", [relu(), relu(smoothness=KINKED), squared_relu], ids=["undeclared", "a kink", "a curvature jump"]
)
def test_a_value_that_is_0_in_every_sample_is_not_called_exact(f):
    s = after_a_draw(f, -7.0, samples=16)
    with pytest.warns(UserWarning):
        assert s.estimate(repeats=20).cost == 0


def test_estimate_finds_out_that_it_saturates():
    softsign = in_two_pieces("added_softsign", lambda x: x / (1 + np.abs(x)), lambda y, x: (1 + np.abs(x)) ** -2)
    for step in (softsign, lambda x: elu(x + 1) - elu(x)):
        with pytest.warns(UserWarning, match="is so steep"):
            after_a_draw(lambda x, step=step: step(1e7 * x) + x**2, estimator="pathwise", samples=64).estimate(
                repeats=20
            )


@KINDS
@pytest.mark.parametrize("backend", [*BACKENDS, "jax"])
def test_it_runs_on_every_back_end_as_its_numpy_function(kind, backend):
    if backend == "jax":
        pytest.importorskip("jax")
    s, reference = (after_a_draw(kind(), samples=64, backend=x) for x in (backend, "autograd"))
    assert s.value(seed=1) == pytest.approx(reference.value(seed=1))
    assert s.grad(seed=1)["t"] == pytest.approx(reference.grad(seed=1)["t"])


def test_one_that_is_declared_continuous_needs_a_derivative():
    with pytest.raises(ValueError, match="needs its partial derivatives"):
        Elementwise("added_square", lambda x: x * x, smoothness=SMOOTH)


@pytest.mark.parametrize(
    "wrong",
    [
        {"function": 3},
        {"function": lambda x, y: x},
        {"function": np.add},
        {"partials": lambda y, x: 2 * x},
        {"partials": [lambda x: 2 * x]},
        {"partials": [2.0]},
        {"interval": (0, 1)},
        {"smoothness": at_zero},
        {"smoothness": SmoothExcept(kinks=at_tie)},
        {"lower": lambda y, x: x * x},
        {"least": "float"},
        {"linear": 0},
        {"masks": (1,)},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_a_bad_argument_names_the_primitive_at_once(wrong):
    with pytest.raises((TypeError, ValueError), match="the primitive `added_square`"):
        Elementwise("added_square", **{"function": lambda x: x * x, "partials": [lambda y, x: 2 * x], **wrong})


@pytest.mark.parametrize(
    "field, value",
    [("kinks", True), ("jumps", lambda x: x == 0), ("domain", (0, 1)), ("poles", [0]), ("poles_outside", (0, 1))],
)
def test_a_bad_declaration_of_smoothness_is_refused_at_once(field, value):
    with pytest.raises(TypeError, match=f"`{field}` of SmoothExcept"):
        SmoothExcept(**{field: value})


class _Centred(Primitive):
    def evaluate(self, e, x):
        return x - x.mean()


centred = _Centred("added_centred")
without_partials = Elementwise("added_without_partials", lambda x: np.maximum(x, 0))


def test_a_primitive_of_a_whole_array_does_not_mix_the_samples():
    g = scg.Graph()
    g.cost("c", centred.make(g.stochastic("x", scg.Normal(g.param("t", 0.0), 1.0), shape=2)) ** 2)
    with pytest.raises(NotImplementedError, match="`added_centred` needs a `batch` method"):
        scg.surrogate(g, samples=4).grad()


def test_a_promise_of_continuity_needs_derivatives():
    t = scg.Graph().param("t", 0.3)
    with pytest.raises(scg.GraphError, match="no partial derivatives"):
        scg.assume_continuous(2 * without_partials(t))
