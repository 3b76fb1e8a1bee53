"""Checks functions of arrays against NumPy: values, shapes and dtypes, and gradients by finite differences."""

import warnings

import numpy as np

import scg
from scg._utils.arrays import flatten


def numbers(*shape, seed=0):
    """Distinct, and away from zero, so that no difference steps over a kink."""
    size = int(np.prod(shape))
    rng = np.random.default_rng([seed, *shape])
    magnitudes = 0.3 + 1.5 * (rng.permutation(size) + rng.uniform(0.2, 0.8, size)) / max(size, 1)
    return (magnitudes * rng.choice([-1, 1], size)).reshape(shape)


def _parts(result):
    return flatten(result)[0]


def _plain(function, values):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [np.asarray(part) for part in _parts(function(*values))]


def _weights(part):
    return np.cos(1.3 * np.arange(part.size) + 0.2).reshape(part.shape)


def _directions(value):
    """Each element of a small array; a few random directions in a large one."""
    if value.size <= 30:
        return np.eye(value.size).reshape(value.size, *value.shape)
    return np.random.default_rng(0).normal(size=(6, *value.shape)) / np.sqrt(value.size)


def _slope(function, values, k, direction, finite):
    def cost(t):
        parts = _plain(function, [x + t * direction if i == k else x for i, x in enumerate(values)])
        return sum(np.sum(part[keep] * _weights(part)[keep]) for part, keep in zip(parts, finite) if keep is not None)

    h = 1e-5
    return (8 * (cost(h) - cost(-h)) - cost(2 * h) + cost(-2 * h)) / (12 * h)


def check_against_numpy(cases, dtype, backend, per_sample=False, graph=None):
    """`cases` is {name: (function, *arrays)}. All go into one graph, in which float arrays are parameters.

    With `per_sample`, a coin that changes nothing gives them an axis of samples, in the first argument alone
    if it is "first", and in the last alone if it is "last".
    """
    g, expected = graph or scg.Graph(dtype), {}
    one = g.stochastic("coin", scg.Bernoulli(probs=0.5)) < 2
    for name, (function, *values) in cases.items():
        values = [np.asarray(x) for x in values]
        values = [x.astype(dtype).astype(float) if x.dtype.kind == "f" else x for x in values]
        nodes = [(g.param if x.dtype.kind == "f" else g.input)(f"{name}/{k}", x) for k, x in enumerate(values)]
        varying = {False: [], True: range(len(nodes)), "first": [0], "last": [len(nodes) - 1]}[per_sample]
        nodes = [np.where(one, x, False) if k in varying else x for k, x in enumerate(nodes)]
        truths, results = _plain(function, values), _parts(function(*nodes))
        assert len(results) == len(truths), name
        finite = [np.isfinite(truth) if truth.dtype.kind == "f" else None for truth in truths]
        for k, (result, truth, keep) in enumerate(zip(results, truths, finite)):
            assert result.shape == truth.shape, name
            result = g.deterministic(f"{name} {k}", result)
            assert result.dtype == {"f": dtype, "b": bool}.get(truth.dtype.kind, np.int64), name
            if keep is not None:
                result = scg.assume_continuous(result)  # Some cases step, and the slope between the steps is tested.
                g.cost(f"{name} cost {k}", (result if keep.all() else np.where(keep, result, 0)) * _weights(truth))
        expected[name] = truths, values, finite
    g.cost("nothing", 0 * g.param("spare", 1.0))

    s = scg.surrogate(g, samples=3 if per_sample else 1, backend=backend)
    found = s.sample()
    gradients = s.grad()
    rounding, differencing = (1e-11, 1e-7) if dtype == np.float64 else (1e-4, 2e-4)
    for name, (truths, values, finite) in expected.items():
        for k, truth in enumerate(truths):
            for sample in found[f"{name} {k}"]:
                if truth.dtype.kind == "f":
                    np.testing.assert_allclose(sample, truth, rounding, rounding / 10, err_msg=name)
                else:
                    np.testing.assert_array_equal(sample, truth, err_msg=name)
        for k, value in enumerate(values):
            if value.dtype.kind == "f":
                gradient, directions = gradients[f"{name}/{k}"], _directions(value)
                assert gradient.dtype == dtype and gradient.shape == value.shape, name
                slopes = [_slope(cases[name][0], values, k, d, finite) for d in directions]
                allowed = differencing * max(np.max(np.abs(slopes), initial=0), 1)
                along = [np.sum(gradient * d) for d in directions]
                np.testing.assert_allclose(along, slopes, 0, allowed, err_msg=f"gradient {k} of {name}")
