"""Labelled data is never paired wrongly, and errors about it name the row and the column."""

import pickle

import numpy as np
import pandas as pd
import pytest

import scg
from tests.support import compiled

rng = np.random.default_rng(0)
X = pd.DataFrame(rng.normal(size=(4, 2)), list("abcd"), ["age", "pay"])
Y, Z = (pd.Series(rng.normal(size=4), X.index) for _ in range(2))
W = pd.Series([1.0, -2.0], X.columns)
SHUFFLE, NEW = list("badc"), list("efgh")


def regression(x=X, y=Y, w=W):
    g = scg.Graph()
    mean = g.stochastic("mean", scg.Normal(g.input("x", x) @ g.param("w", w), 0.0001))
    g.cost("c", (mean - g.input("y", y)) ** 2)
    return scg.surrogate(g, backend="autograd", seed=0)


def loss(x=X, y=Y, w=W):
    return pytest.approx(((np.asarray(x) @ np.asarray(w) - np.asarray(y)) ** 2).sum(), rel=1e-3)


class OtherFrame:
    """As Polars's frames are: names for the columns, and none for the rows."""

    def __init__(self, frame):
        self.columns, self.frame = list(frame.columns), frame

    def __array__(self, dtype=None, copy=None):
        return self.frame.to_numpy(dtype)


@pytest.mark.parametrize(
    "call",
    [
        lambda s: s.value(inputs={"x": X[["pay", "age"]]}),
        lambda s: s.value(inputs={"x": OtherFrame(X[["pay", "age"]])}),
        lambda s: s.value(inputs={"x": X.rename(columns={"pay": "tax"})}),
        lambda s: s.value(inputs={"y": Y[SHUFFLE]}),
        lambda s: s.value(inputs={"y": Y.set_axis(list("bcde"))}),
        lambda s: s.value(inputs={"x": X.set_axis(NEW), "y": Y}),
        lambda s: s.grad({"w": W[::-1]}),
        lambda s: s.hvp({"w": W[::-1]}),
        lambda s: s.sample(given={"mean": Z[SHUFFLE]}),
        lambda s: scg.fit(s, 1, params={"w": W[::-1]}),
        lambda s: scg.fit(s, 1, data={"x": X[["pay", "age"]], "y": Y}),
        lambda s: scg.fit(s, 1, data={"x": X, "y": Y[SHUFFLE]}),
        lambda s: scg.fit(s, 2, inputs=lambda step: {"y": Y[SHUFFLE] if step else Y}),
    ],
)
def test_a_call_that_contradicts_the_labels_is_refused(call):
    with pytest.raises(scg.GraphError, match="paired by position"):
        call(pickle.loads(pickle.dumps(regression())))


def test_the_values_of_one_call_must_agree_though_the_defaults_are_bare():
    s = regression(X.to_numpy(), Y.to_numpy(), W.to_numpy())
    for call in (
        lambda: s.value(inputs={"x": X, "y": Y[SHUFFLE]}),
        lambda: s.value({"w": W[::-1]}, {"x": X}),
        lambda: scg.fit(s, 1, params={"w": W[::-1]}, data={"x": X}),
    ):
        with pytest.raises(scg.GraphError, match="same labels in another order"):
            call()


@pytest.mark.parametrize("cost", [lambda x, t: x @ t, lambda x, t: x[0] * t[0], lambda x, t: np.arange(2) * x])
def test_a_series_whose_order_matters_keeps_it(cost):
    s = compiled(lambda g, t: g.cost("c", cost(g.input("x", W), t)), [1.0, 0.0])
    with pytest.raises(scg.GraphError, match="'pay' meets 'age'"):
        s.value({"t": np.ones(2)}, {"x": W[::-1]})


@pytest.mark.parametrize(
    "inputs",
    [
        {"x": X.loc[SHUFFLE], "y": Y[SHUFFLE]},
        {"x": X.loc[SHUFFLE], "y": Y[SHUFFLE].to_numpy()},
        {"x": X.set_axis(NEW), "y": Z.set_axis(NEW)},
        {"x": X.set_axis(NEW)},
        {"x": X.set_axis([7, 0, 2, 5]), "y": Z.reset_index(drop=True)},
        {"x": X[["pay", "age"]].to_numpy()},
        {"x": pd.DataFrame(2 * X.to_numpy())},
        {"x": OtherFrame(2 * X)},
    ],
)
def test_new_rows_bare_arrays_and_default_labels_go_by_position(inputs):
    assert regression().value(inputs=inputs) == loss(**inputs)


PAIRINGS = {
    "difference": lambda g, t, a, b: a * t - b,
    "inner product": lambda g, t, a, b: np.dot(np.exp(a * t), b),
    "einsum": lambda g, t, a, b: np.einsum("i,i", a * t, b),
    "where": lambda g, t, a, b: np.where(a > 0, t, b),
    "column": lambda g, t, a, b: (a * t)[:, None] * X.to_numpy() - (b * t)[:, None],
    "density": lambda g, t, a, b: scg.Normal(a * t, 2.0).log_prob(b),
    "plain argument": lambda g, t, a, b: scg.Normal(a, t).log_prob(b),
    "transformed value": lambda g, t, a, b: scg.LogNormal(a * t, 1.0).log_prob(np.exp(b)),
    "draw": lambda g, t, a, b: g.stochastic("z", scg.Normal(a, t)) * b,
    "loop": lambda g, t, a, b: g.scan(lambda c, x: (c + t * x[0] * x[1], None), 0.0, (a, b))[0],
    "loop's results": lambda g, t, a, b: g.scan(lambda c, x: (c, t * x), 0.0, a)[1] * b,
    "carry": lambda g, t, a, b: g.scan(lambda c, x: (c * t, None), a, length=2)[0] * b,
    "solve": lambda g, t, a, b: np.linalg.solve(np.eye(4) + (t * a)[:, None] * (t * a), b),
}


@pytest.mark.parametrize("as_inputs", [False, True])
@pytest.mark.parametrize("cost", PAIRINGS.values(), ids=PAIRINGS)
def test_series_that_a_graph_pairs_must_agree(cost, as_inputs):
    def value(a, b):
        def build(g, t):
            g.cost("c", cost(g, t, *((g.input("a", a), g.input("b", b)) if as_inputs else (a, b))))

        return compiled(build, backend="autograd").value()

    assert value(Y, Z) == value(Y.to_numpy(), Z.to_numpy()) == value(Y, Z.set_axis(NEW).to_numpy())
    unlabelled = Y.reset_index(drop=True), Z.reset_index(drop=True)[::-1]
    for a, b in [(Y, Z[SHUFFLE]), (Y, Z.set_axis(NEW)), (Y, Y.set_axis(SHUFFLE)), unlabelled]:
        with pytest.raises(scg.GraphError, match="paired by position"):
            value(a, b)


def test_a_mask_must_agree_with_what_it_selects_from():
    assert compiled(lambda g, t: g.cost("c", (Y * t)[Z > 0]), 1.0).value() == pytest.approx(Y[Z > 0].sum())
    with pytest.raises(scg.GraphError, match="paired by position"):
        compiled(lambda g, t: g.cost("c", (Y * t)[Z[SHUFFLE] > 0]))


def test_a_training_and_a_test_set_share_only_their_columns():
    def build(test):
        def costs(g, w):
            for name, x, y in (("train", X, Y), ("test", test, Z.set_axis(test.index))):
                g.cost(name, (g.input(f"x {name}", x) @ w - y) ** 2 + 0 * np.arange(4))

        return compiled(costs, W.to_numpy(), backend="autograd")

    for index in (NEW, SHUFFLE):
        test = 2 * X.set_axis(index)
        assert build(test).value() == pytest.approx(loss().expected + loss(test, Z).expected)
    with pytest.raises(scg.GraphError, match="columns of input 'x train' and the columns of input 'x test'"):
        build(X[["pay", "age"]])


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2020-01-01", periods=4, tz="UTC"),
        pd.date_range("2020-01-01", periods=4),
        pd.MultiIndex.from_product([["a", "b"], [1, 2]]),
        pd.Index([1.5, np.nan, 0.0, 2.0]),
        pd.Index(["a", pd.NA, "c", "d"], "string"),
        pd.CategoricalIndex(list("abbc")),
    ],
)
def test_any_kind_of_index(index):
    x, y = X.set_axis(index), Y.set_axis(index)
    s = regression(x, y)
    assert s.value(inputs={"y": y.copy()}) == loss()
    with pytest.raises(scg.GraphError, match="another order"):
        s.value(inputs={"y": y[::-1]})


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (X.assign(pay=["1", "2", "n/a", "4"]), r"holds 'n/a' in row 'c' \(position 2\), column 'pay'"),
        (X.assign(pay=pd.array([1, None, 3, 4], "Int64")), "holds <NA> in row 'b'.*column 'pay'"),
        ([[1, 2], [3, 4], [5, 6], [None, 8]], "holds None in row 3, column 0"),
        (X.assign(age=1, pay=[1, 2, 3, 4.5]), "int64, but holds 4.5 in row 'd'.*column 'pay'"),
        (np.ma.masked_equal(np.arange(8).reshape(4, 2), 5), "masked entries in row 2, column 1"),
    ],
)
def test_a_bad_cell_is_named(x, message):
    s = regression(np.ones((4, 2), int))
    for call in (lambda: s.value(inputs={"x": x}), lambda: scg.fit(s, 1, data={"x": x})):
        with pytest.raises(scg.GraphError, match=message):
            call()


def test_a_nan_that_stops_a_run_is_named_by_its_row_in_the_data_set():
    x = pd.DataFrame(np.ones((50, 2)), np.arange(50) + 1000, X.columns)
    x.loc[1037, "pay"] = np.nan
    with pytest.raises(scg.NumericalError, match=r"row 1037 \(position 37\), column 'pay' of `data\['x'\]`") as caught:
        scg.fit(regression(), 20, data={"x": x})
    assert caught.value.entry == ("x", (37, 1)) and "holds nan at [" not in caught.value.args[0]
    with pytest.raises(scg.NumericalError, match=r"row 1037 \(position 1\), column 'pay' of 'x'"):
        scg.fit(regression(), 1, inputs={"x": x.iloc[36:40]})
