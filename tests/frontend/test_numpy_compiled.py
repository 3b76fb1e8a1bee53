"""What the compiler makes of NumPy's functions: credit, jumps, second derivatives, loops, size and errors."""

import tracemalloc

import numpy as np
import pytest
from numpy import linalg as la
from numpy.lib.stride_tricks import sliding_window_view as windows
from scipy.special import ndtr

import scg
from scg.backends.native import Native
from scg.backends.reference import Reference
from scg.compiler.transforms.differentiate import vjp
from scg.frontend.linalg import solve_lower
from scg.ir.expr import constant
from tests.numpy_cases import check_against_numpy, numbers
from tests.support import BACKENDS, assert_unbiased, compiled, has_no_jump, slope

W = numbers(3, 3) + 3 * np.eye(3)
ROWS = "axis 0 independent, axis 1 independent, axis 2 mixed"
ALL = "axis 0 independent, axis 1 independent, axis 2 independent"
CAUSAL = "axis 0 independent, axis 1 independent, axis 2 causal"
STACK = "axis 0 independent, axis 1 mixed, axis 2 mixed"
CREDIT = {
    "einsum": (lambda b: np.einsum("ati,ij->jat", b, W), ROWS),
    "quadratic form": (lambda b: np.einsum("...i,ij,...j", b, W, b), ROWS),
    "tensordot": (lambda b: np.tensordot(W, b, (0, 2)), ROWS),
    "outer": (lambda b: np.einsum("ati,jk->atijk", b, W), ALL),
    "pad": (lambda b: np.pad(b, ((0, 0), (0, 0), (2, 1)), "reflect"), ROWS),
    "tile": (lambda b: np.tile(b, 2), ROWS),
    "tile on a new axis": (lambda b: np.tile(b, (2, 1, 1, 1)), ALL),
    "repeat": (lambda b: np.repeat(b, 2, -1), ROWS),
    "roll": (lambda b: np.roll(b, 1, -1), ROWS),
    "sort": (np.sort, ROWS),
    "quantile": (lambda b: np.quantile(b, [0.2, 0.7], -1), ROWS),
    "windows": (lambda b: windows(b, 2, -1) @ W[0, :2], ROWS),
    "a range of indices": (lambda b: b[:, np.arange(3)], ALL),
    "interp": (lambda b: np.interp(b, np.arange(20), numbers(20)), ALL),
    "tril": (np.tril, ALL),
    "norm": (lambda b: la.norm(b, axis=-1), ROWS),
    "cumprod": (lambda b: np.cumprod(b + 1, -1), CAUSAL),
    "running maximum": (lambda b: np.maximum.accumulate(b, -1), CAUSAL),
    "diagonal": (la.diagonal, STACK),
    "det": (lambda b: la.det(b + W), STACK),
    "cholesky": (lambda b: la.cholesky(b + 4 * np.eye(3)), STACK),
    "columns of a solution": (lambda b: la.solve(W, b), "axis 0 independent, axis 1 mixed, axis 2 independent"),
    "solve_lower": (lambda b: solve_lower(W, b[..., None]), ROWS),
}


@pytest.mark.parametrize(("function", "axes"), CREDIT.values(), ids=CREDIT)
def test_axes_that_are_not_mixed_keep_their_credit(function, axes):
    def build(g, t):
        g.cost("c", np.sin(function(g.stochastic("b", scg.Bernoulli(logits=t), (5, 3, 3), "score"))))

    assert f"credit     {axes}\n" in f"{compiled(build)}\n"


KNOTS, DATA = [-1.0, 0.0, 2.0], np.array([1.0, np.nan, 2.0])
CONTINUOUS = {
    "sort": np.sort,
    "partition": lambda x: np.partition(x, 1),
    "median": np.median,
    "quantile at a random level": lambda x: np.quantile(x, scg.sigmoid(x[0])),
    "interp": lambda x: np.interp(x, KNOTS, x),
    "interp on random knots": lambda x: np.interp(0.3, np.sort(x), KNOTS),
    "running maximum": np.maximum.accumulate,
    "over a running product": lambda x: 1 / np.cumprod(np.exp(x)),
    "over a norm": lambda x: x / (la.norm(x) + 1e-9),
    "over a norm of several draws": lambda x: x / la.norm(x),
    "missing data": lambda x: np.nanmean((DATA - np.tanh(x @ W)) ** 2),
    "nan_to_num": lambda x: np.nan_to_num(DATA - x),
    "over a median": lambda x: 1 / np.median(np.exp(x)),
    "over a curve": lambda x: 1 / np.interp(x, KNOTS, [1, 3, 2]),
    "fmax": lambda x: np.fmax(x, DATA),
    "sinc": np.sinc,
    "pad": lambda x: np.pad(x, 2, "median"),
}
JUMPS = {
    "argsort": np.argsort,
    "sorted by another": lambda x: x[np.argsort(-x * x)],
    "a step before a sort": lambda x: np.sort(x * (x > 1)),
    "a step in a list": lambda x: np.interp(x, KNOTS, [x[0] > 0, 1, 2]),
    "searchsorted": lambda x: np.searchsorted(np.arange(40), x),
    "digitize": lambda x: np.digitize(x, KNOTS),
    "interp with an end": lambda x: np.interp(x, KNOTS, KNOTS, right=0),
    "interp with a repeated knot": lambda x: np.interp(x, [0, 0, 1], KNOTS),
    "over a curve through zero": lambda x: 1 / np.interp(x, KNOTS, [1, -3, 2]),
    "over a signed running product": lambda x: 1 / np.cumprod(x),
    "over a norm that may vanish": lambda x: x / la.norm(x[:1]),
    "nansum of a root": lambda x: np.nansum(1 + np.sqrt(x)),
    "nansum of a chosen root": lambda x: np.nansum(np.where(DATA > 0, 1 + np.sqrt(x), 0)),
    "nansum of a random gap": lambda x: np.nansum(np.where(x > 0, 1, np.nan)),
    "copysign": lambda x: np.copysign(1, x),
    "fmod": lambda x: np.fmod(x, 1),
    "modf": lambda x: np.modf(x)[0],
    "frexp": lambda x: np.frexp(x)[0],
    "count_nonzero": lambda x: np.count_nonzero(np.maximum(x, 0)),
    "isclose": lambda x: np.isclose(x, 0, atol=1),
    "select": lambda x: np.select([x > 0], [x + 1]),
}


@pytest.mark.parametrize("name", CONTINUOUS | JUMPS)
def test_jumps_are_seen_and_kinks_are_none(name):
    s = compiled(lambda g, t: g.cost("c", (CONTINUOUS | JUMPS)[name](g.stochastic("x", scg.Normal(t, 1.0), (3,)))))
    assert has_no_jump(s) == (name in CONTINUOUS)


def test_the_larger_of_two_by_sorting():
    def build(g, t):
        g.cost("c", np.sort(g.stochastic("x", scg.Normal(t * np.array([1, 0]), np.sqrt(0.5))))[-1])

    assert_unbiased(build, lambda t: t * ndtr(t) + np.exp(-t * t / 2) / np.sqrt(2 * np.pi))


@pytest.mark.parametrize("backend", BACKENDS)
def test_knots_that_a_call_repeats_are_refused(backend):
    def build(g, t):
        g.cost("c", np.interp(g.stochastic("x", scg.Normal(t, 1.0)), g.input("xp", KNOTS), KNOTS))

    with pytest.raises(scg.NumericalError, match="`xp` of `interp`"):
        compiled(build, backend=backend).grad(inputs={"xp": [0.0, 0.0, 1.0]})


TWICE = {
    "cholesky": (la.cholesky, W),
    "inv": (la.inv, W),
    "solve_lower": (lambda x: solve_lower(x, x), W),
    "logabsdet": (lambda x: la.slogdet(x)[1], W),
    "det": (la.det, numbers(3, 3)),
    "det of rank one": (la.det, np.ones((3, 3))),
    "cumprod with zeros": (lambda x: np.cumprod(x, 1), np.triu(W) / 2),
    "logaddexp": (np.logaddexp.accumulate, W),
    "windows": (lambda x: np.convolve(x[0], x[1]), W),
    "bincount": (lambda x: np.bincount([2, 0, 2], x[0] ** 2), W),
}


@pytest.mark.parametrize(("function", "at"), TWICE.values(), ids=TWICE)
def test_a_derivative_can_be_differentiated(function, at):
    x, direction = scg.Graph().param("x", at), numbers(3, 3, seed=1)
    (first,) = vjp([np.sin(function(x) + 0.3).sum()], [constant(1, x.dtype)], [x])
    (second,) = vjp([first], [constant(direction, x.dtype)], [x])
    truth = slope(lambda t: Reference([first])({"x": at + 0.1 * t * direction})[0], 0.0) / 0.1
    for backend in (Native, Reference):
        np.testing.assert_allclose(backend([second])({"x": at})[0], truth, atol=1e-8)


@pytest.mark.parametrize("backend", BACKENDS)
def test_within_a_loop(backend):
    g = scg.Graph()

    def step(x):
        mixed = la.solve(x @ x.T + np.eye(3), np.cumprod(np.sort(x), 0)) + la.cholesky(x @ x.T + np.eye(3))
        return np.tanh(windows(np.pad(mixed, ((0, 0), (1, 1))), 3, 1) @ x[0] + la.det(x))

    def looped(x):
        if isinstance(x, np.ndarray):
            return step(step(step(x)))
        return g.scan(lambda state, _: (step(state), None), x, length=3)[0]

    check_against_numpy({"loop": (looped, numbers(3, 3) / 2)}, np.float64, backend, per_sample=True, graph=g)


def test_long_axes_take_little_memory_and_stay_right():
    """Large enough for threads, which must not add overlapping windows at once."""
    cases = {
        "convolve": (lambda x, v: np.convolve(x, v) / 1e3, numbers(20_000), numbers(1000)),
        "cumprod": (lambda x: np.cumprod(1 + x / 1e3), numbers(20_000)),
        "tile": (lambda x: np.roll(np.tile(x, 2), 7), numbers(20_000)),
    }
    tracemalloc.start()
    try:
        check_against_numpy(cases, np.float64, "native")
        assert tracemalloc.get_traced_memory()[1] < 40e6  # all windows would take 160 MB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (np.unique, "`unique`.*bincount"),
        (la.eigh, "`eigh`.*cholesky"),
        (lambda x: la.lstsq(x, x), "`lstsq`.*normal equations"),
        (np.unwrap, "`unwrap`.*blackbox"),
        (np.subtract.reduce, "`subtract.reduce`.*scan"),
        (lambda x: np.add.reduceat(x, [0]), "`add.reduceat`.*bincount"),
        (lambda x: x.sort(), r"x = np.sort\(x\)"),
        (lambda x: x.nonzero(), "np.where"),
        (lambda x: np.sum(x, 0, None, np.ones(3)), "out="),
        (lambda x: np.exp(x, where=W > 0), "does not take `where=`"),
        (lambda x: np.sort(x, order="name"), "does not take `order=`"),
        (lambda x: np.quantile(x, 0.5, weights=W), "does not take `weights=`"),
        (lambda x: np.quantile(x, 1.5), "range"),
        (lambda x: np.max(x, where=W > 0), "initial="),
        (lambda x: np.sum(x, where=x), "booleans"),
        (lambda x: x.ravel("K"), "'C', 'F'"),
        (lambda x: np.pad(x, 1, "edge", constant_values=1), "constant_values"),
        (lambda x: np.pad(x, -1), "widths"),
        (lambda x: np.repeat(x, x.argmax()), "static"),
        (lambda x: np.bincount(x.argmax(0)), "minlength"),
        (lambda x: np.einsum("ij,j", x, np.ones(4)), "do not fit"),
        (lambda x: np.einsum("i", x), "do not fit"),
        (lambda x: np.einsum("ij->k", x), "output"),
        (lambda x: np.interp(x, [1, 0], [0, 1]), "increasing"),
        (lambda x: windows(x, 4, 0), "larger"),
        (lambda x: la.solve(x, np.ones((5, 3))), r"b\[..., None\]"),
        (lambda x: la.det(x[:2]), "square"),
        (lambda x: la.norm(x, 3), "`ord`"),
        (lambda x: np.gcd(x, 2), "integers"),
    ],
)
def test_what_is_not_supported_says_so(misuse, message):
    with pytest.raises(scg.GraphError, match=message) as caught:
        misuse(scg.Graph().param("x", W))
    assert caught.value.site.file == __file__
