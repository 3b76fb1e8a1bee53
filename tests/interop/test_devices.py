"""`to_jax()` on several devices. Their number is fixed when JAX starts, so the checks run in another process."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy import special

import scg
from tests.runtime.test_citizen import in_another_process
from tests.support import compiled

Y, SEEDS = np.array([1.0, -5.0], np.float32), np.array([3, 4], np.int32)
SHARED, SPLIT = P(), P("d")


def squared_error(g, t):
    g.cost("c", (t - g.input("y", 0.0)) ** 2)


def looped_gamma(g, t):
    y = g.input("y", 0.0)

    def step(total, _):
        x = g.stochastic("x", scg.Gamma(np.exp(t), 1.0))
        g.cost("c", x * y + special.i0(t))
        return total + x, None

    g.scan(step, 0.0, length=4, until=lambda total: total > abs(y))


def boxed(g, t):
    g.cost("c", scg.blackbox(lambda x, y: (x - y) ** 2, g.stochastic("x", scg.Normal(t, 1.0)), g.input("y", 0.0)))


def check(build, samples=16, thorough=False):
    s = compiled(build, samples=samples)
    f, mesh = s.to_jax(), jax.make_mesh((2,), ("d",), (AxisType.Auto,))

    def right(ts=(0.0, 0.0), seeds=SEEDS, ys=Y):
        return np.array([s.grad({"t": t}, {"y": y}, seed)["t"] for t, seed, y in zip(ts, seeds, ys)]) / 2

    def mean(t, seed, y):
        return lax.pmean(f({"t": t.sum()}, seed.sum(), {"y": y.sum()})[0], "d")

    def sharded(function=mean, specs=(SHARED, SPLIT, SPLIT), mesh=mesh, **options):
        return jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=P(), **options)

    def slope(function, t=0.0, seeds=SEEDS, ys=Y):
        return jax.jit(jax.grad(function))(t, seeds, ys)

    def close(found, expected):
        np.testing.assert_allclose(found, expected, 1e-5)

    def rows(t, seeds, ys):
        return jax.vmap(lambda seed, y: f({"t": t}, seed, {"y": y})[0])(seeds, ys).mean()

    whole = right().sum()
    close(slope(sharded()), whole)
    close(slope(sharded(lambda *args: lax.pmean(rows(*args), "d"))), whole)
    close(slope(rows, 0.0, *jax.device_put((SEEDS, Y), NamedSharding(mesh, P("d")))), whole)
    if thorough:
        close(jax.grad(sharded())(0.0, SEEDS, Y), whole)
        close(slope(sharded(check_vma=False)), whole)
        close(jax.jit(sharded(jax.grad(mean)))(0.0, SEEDS, Y), whole)
        close(slope(sharded(specs=(SHARED, SPLIT, SHARED)), ys=Y[:1]), right(ys=Y[[0, 0]]).sum())
        close(slope(sharded(specs=(SPLIT, SHARED, SHARED)), Y / 8, SEEDS[:1], Y[:1]), right(Y / 8, [3, 3], Y[[0, 0]]))
        close(slope(lambda *args: jax.vmap(mean, (None, 0, 0), axis_name="d")(*args)[0]), whole)
        close(jax.grad(lambda t: jax.pmap(mean, "d", in_axes=(None, 0, 0))(t, SEEDS, Y).mean())(jnp.zeros(())), whole)
        large = sharded(lambda t, _, y: lax.pmean(f({"t": t}, 2**40, {"y": y[0]})[0], "d"))
        close(slope(large), right(seeds=[2**40] * 2).sum())
        with jax.set_mesh(explicit := jax.make_mesh((2,), ("d",), (AxisType.Explicit,))):
            close(slope(sharded(mesh=explicit), 0.0, *jax.device_put((SEEDS, Y), P("d"))), whole)
    return whole


def test_the_gradient_is_that_of_all_devices():
    code = """
from tests.interop.test_devices import *
assert check(squared_error, thorough=True) == 4
check(looped_gamma)
check(boxed)
"""
    in_another_process(code, JAX_NUM_CPU_DEVICES="2")
