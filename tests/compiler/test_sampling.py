"""Antithetic and Sobol samples."""

import numpy as np
import pytest
from scipy import special, stats

import scg
from tests.support import BACKENDS, DTYPES, assert_mean, assert_unbiased, compiled, gradients, slope

SCHEMES = ("antithetic", "sobol")


def uniforms(g, t):
    g.scan(lambda carry, _: (carry, g.stochastic("u", scg.Uniform(0, 1), (2,))), 0.0, length=3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_antithetic_pairs_mirror_each_other(dtype):
    def build(g, t):
        uniforms(g, t)
        g.stochastic("z", scg.Normal(0, 1))

    draws = compiled(build, dtype=dtype, samples=5001, sampling="antithetic").sample()
    np.testing.assert_allclose(draws["u"][:-1:2] + draws["u"][1::2], 1, rtol=1e-6)
    np.testing.assert_array_equal(draws["z"][:-1:2], -draws["z"][1::2])


@pytest.mark.parametrize("backend", BACKENDS)
def test_sobol_points_are_a_net_across_tiles_and_steps(backend):
    u = compiled(uniforms, samples=4096, sampling="sobol", backend=backend).sample()["u"].reshape(4096, 6)
    assert np.all(np.sort(np.floor(4096 * u), 0) == np.arange(4096)[:, None])
    assert np.all(np.histogram2d(*u[:, :2].T, 64, [[0, 1]] * 2)[0] == 1)
    assert stats.qmc.discrepancy(u) < 1.5 * stats.qmc.discrepancy(stats.qmc.Sobol(6, rng=0).random(4096))


def test_each_sobol_point_alone_is_uniform():
    s = compiled(uniforms, samples=4, sampling="sobol")
    u = np.array([s.sample(seed=k)["u"] for k in range(4000)]).reshape(4000, 4, 6)
    assert min(stats.kstest(column, "uniform").pvalue for column in u.reshape(4000, -1).T) > 1e-4
    assert_mean(u[..., :-1] * u[..., 1:], 0.25)


def test_sobol_errors_fall_faster_than_the_root():
    def build(g, t):
        g.cost("c", np.cos(g.stochastic("x", scg.Normal(t, 0.5), (2,)).sum()))

    few, many = (gradients(compiled(build, samples=n, sampling="sobol")).var() for n in (64, 4096))
    assert many < few / 64**1.7


def test_dimensions_beyond_the_table_are_independent():
    def build(g, t):
        g.cost("c", g.stochastic("x", scg.Normal(t, 1), (30_000,)) ** 2 * g.stochastic("y", scg.Uniform(0, 2)))

    assert_unbiased(build, lambda t: 30_000 * t**2, samples=4, sampling="sobol")


@pytest.mark.parametrize("sampling", SCHEMES)
@pytest.mark.parametrize("samples", [1, 2, 3, 4, 7, 2500])
def test_baselines_stay_unbiased(sampling, samples):
    def build(g, t):
        g.cost("c", 2 + g.stochastic("b", scg.Bernoulli(logits=t), estimator="score"))

    s = compiled(build, samples=samples, sampling=sampling)
    draws = [s.grad()["t"] for _ in range(max(40_000 // samples, 200))]
    assert assert_mean(draws, slope(special.expit, 0.3)) < 0.002


def test_leave_one_out_needs_a_second_pair():
    with pytest.raises(scg.GraphError, match="at least 3 samples"):
        compiled(
            lambda g, t: g.stochastic("b", scg.Poisson(t), baseline="leave_one_out"), samples=2, sampling="antithetic"
        )
