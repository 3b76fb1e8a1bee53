"""The JAX back end against the others, and `to_jax` inside a user's own transformations."""

import contextvars
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy import linalg as la
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

import scg
from scg import limits
from scg.backends.jax import Jax, tracing
from scg.backends.jax.elementwise import function_of
from scg.backends.jax.horizontal_fusion import ADD_ALL
from scg.backends.jax.operations import lowering_rule
from scg.backends.reference import Reference
from scg.ir.expr import ARGUMENT, FLOAT64, INT, Context, Primitive, argument
from scg.ir.ops import elementwise as ew
from scg.ir.ops import host, loops, noise, reductions, samples
from tests.numpy_cases import numbers
from tests.support import DTYPES, compiled

PRIMITIVES = [x for x in gc.get_objects() if issubclass(type(x), Primitive)]


def assert_close(found, expected, rtol=1e-10):
    def check(x, y):
        np.testing.assert_allclose(x, y, rtol, rtol)

    jax.tree.map(check, found, expected)


def assert_as_reference(build, rtol=1e-10, **options):
    found, expected = (compiled(build, backend=b, **options).value_and_grad(seed=1) for b in ("jax", "autograd"))
    assert_close(found, expected, rtol)
    return found[1]


def assert_program_as_reference(function, *values, rtol=1e-12):
    context, arguments = Context(FLOAT64), dict(enumerate(map(np.asarray, values)))
    results = function(*(argument(context, k, x.shape, x.dtype) for k, x in arguments.items()))
    for e, found, expected in zip(results, Jax(results)(arguments), Reference(results)(arguments)):
        np.testing.assert_allclose(found, expected, rtol, rtol and 1e-300, err_msg=repr(e), strict=True)
        assert found.flags.writeable and found.flags.c_contiguous


# --- primitives


def test_each_primitive_has_a_lowering_rule_or_is_known_to_run_on_the_host():
    on_the_host = """log_betainc log_gammainc log_gammaincc log_stdtr
        beta betainc betaincc betainccinv betaincinv betaln binom bitwise_count det erfinv frexp gamma
        gammainc gammaincc gammainccinv gammaincinv i0 i1 spacing spectrum stdtr stdtrit zeta"""
    native_only = "copysign exponent mantissa quotient remainder two_to"
    structure = {ARGUMENT, ADD_ALL, noise.NOISE, reductions.CUMSUM, host.BLACKBOX, host.OPEN_STATE}
    structure |= {op for module in (loops, samples) for op in vars(module).values() if isinstance(op, Primitive)}

    def is_lowered(op):  # at any size
        if isinstance(op, ew.Elementwise):
            return op.lowering is not None
        return type(op).lower is not Primitive.lower and type(op).__module__ != "scg.ir.ops.linalg"

    left = {op.display_name for op in PRIMITIVES if not (lowering_rule(op) or is_lowered(op) or op in structure)}
    assert left == {*on_the_host.split(), *native_only.split()}


def test_elementwise_functions_treat_nan_and_infinity_as_numpy_does_even_under_a_long_sum():
    hard = np.array([0, 0.3, 0.5, 1, 2.5, 49, 800, 1e200, np.inf, np.nan])
    x, y = np.meshgrid(*[np.r_[hard, -hard[1:-1]]] * 2)
    ops = [op for op in PRIMITIVES if function_of(op) and isinstance(op.function, np.ufunc)]
    ops = [op for op in ops if any(types.startswith("d") for types in op.function.types)]

    def results(x, y, zeros):
        plain = [op(*(x, y)[: op.function.nin]) for op in ops]
        summed = [op(*(x.ravel()[::7, None] + zeros, 2.0)[: op.function.nin]).sum(1) for op in ops]
        return [*plain, *summed, (x[0, :, None] + zeros).max(1), (x[0, :, None] + zeros).min(1)]

    assert_program_as_reference(results, x, y, np.zeros(256), rtol=1e-11)


def test_xla_does_not_rewrite_arithmetic_as_if_it_were_exact():
    def results(k, n, nan, big):
        quotients = [k / 49, k / n, big / big**0.6 / big**0.6 > 0]
        hidden = [(n < 0) * nan, np.exp(big) * np.exp(-big), np.log((-n) ** (1 / n)), big * 1e10 * 0.0]
        return [*quotients, *hidden, (n + 1e18) - 1e18, nan.astype(int), k.astype(int) // 0, k.astype(int) % 0]

    assert_program_as_reference(results, np.arange(200.0), 49.0, np.nan, 1e300, rtol=0)


def test_a_maximum_finds_its_winner_though_xla_computes_the_candidates_twice():
    def build(g, t):
        p, b = g.input("a", numbers(50, 3)) * t, g.input("b", numbers(50, 3, seed=1))
        g.cost("c", (p + b).max(1).sum() + (p**2).sum())

    assert_as_reference(build, samples=1)


def test_array_operations_and_their_gradients():
    def build(g, t):
        x = g.param("x", numbers(4, 70)) + t * g.stochastic("z", scg.Normal(0.0, 1.0))
        index = g.input("index", [69, 3, 3, -1])
        parts = [x[::-2, 60:3:-7], x[:, index], np.sort(x), np.cumsum(x, 1), np.cumprod(x, 0), x @ x.T, x.max(0)]
        parts += [
            sliding_window_view(x, 3, 0),
            special.gammaln(x * x),
            special.log_ndtr(x),
            special.gammainc(2.0, x * x),
        ]
        for k, part in enumerate(parts):
            g.cost(f"c{k}", part * numbers(*part.shape))

    assert_as_reference(build, samples=3)


def test_large_matrices_also_when_they_fail():
    good = numbers(70, 70) @ numbers(70, 70).T / 70 + np.eye(70)

    def results(a):
        return [la.solve(a, a[:1] + 1), la.cholesky(a), la.det(a), *la.slogdet(a), la.eigvalsh(a)]

    assert_program_as_reference(results, np.stack([good, -good, 0 * good]), rtol=1e-7)


@pytest.mark.parametrize("dtype", DTYPES)
def test_draws_match_the_native_ones(dtype):
    def build(g, t):
        g.stochastic("u", scg.Uniform(0.0, 1.0), shape=(3,))
        g.stochastic("x", scg.Normal(0.0, 1.0), shape=(5,))
        g.stochastic("gamma", scg.Gamma(t + np.arange(2), 1.0))
        g.stochastic("count", scg.Poisson(t + np.array([0, 30])))

    found, expected = (
        compiled(build, dtype=dtype, samples=3072, backend=b).sample(seed=2**63) for b in ("jax", "native")
    )
    assert found["x"].dtype == dtype and not jax.config.jax_enable_x64
    np.testing.assert_array_equal(found["u"], expected["u"])
    assert_close(found, expected, 100 * np.finfo(dtype).eps)


# --- loops


def walk(g, t, length=30):
    def step(x, _):
        g.cost("c", x * g.stochastic("b", scg.Bernoulli(logits=t)))
        return x + 0.3 * g.stochastic("u", scg.Uniform(0.0, 1.0)), None

    g.scan(step, 0.0, length=length, until=lambda x: x > 1.5)


def test_tiles_run_side_by_side_though_their_loops_stop_at_different_steps():
    assert_as_reference(walk, samples=4500)


@pytest.mark.parametrize("room", [1, 40, 10**6])
def test_loops_whose_counts_are_known_only_at_run_time(room, monkeypatch):
    monkeypatch.setattr(tracing, "_CPU_ELEMENTS", room)

    def results(count):
        row, k, back = (loops.step_number(loops.LoopId(7, reverse=r), count.context) for r in (False, False, True))
        x = loops.carry(back.attr[0], 0, (), INT, count.context)
        independent = loops.make_loop(k, count=row)
        stopping = loops.make_loop(back, [(x, count, 2 * x + back)], count=row, proceed=x < 30)
        inner = [loops.TOTAL.make(independent, k + 1), loops.stack(independent, k + 1), loops.stack(stopping, x)]
        inner += [loops.LAST.make(stopping, x), loops.STEPS.make(stopping, back)]
        return [loops.stack(loops.make_loop(row, count=count), y) for y in inner]

    assert_program_as_reference(results, 6, rtol=0)


def test_the_compiled_code_does_not_grow_with_steps_samples_or_alike_nodes():
    def size(n):
        def build(g, t):
            walk(g, t, n)
            g.cost("many", sum(g.stochastic(f"b{k}", scg.Normal(t, 1.0 + k)) ** 4 for k in range(n)))

        f = compiled(build, samples=5000 * n).to_jax()
        return jax.jit(f).lower({"t": 0.3}, 0).as_text().count("\n")

    assert size(160) < 1.2 * size(40)


def test_alike_nodes_keep_their_own_values():
    def build(g, t):
        draws = [g.stochastic(f"b{k}", scg.Bernoulli(logits=t * k), estimator="score") for k in range(40)]
        g.cost("c", sum(np.sin(k + b * draws[7 * k % 40]) for k, b in enumerate(draws)) + draws[3])

    assert_as_reference(build)


def test_memory_does_not_grow_with_the_samples():
    def build(g, t):
        g.cost("c", g.stochastic("x", scg.Normal(t, 1.0)) ** 2)

    code = jax.jit(compiled(build, samples=10**9).to_jax()).lower({"t": 0.3}, 0).compile()
    assert code.memory_analysis().temp_size_in_bytes < 50e6


def test_a_program_that_is_too_large_is_refused_before_it_runs(monkeypatch):
    def build(g, t):
        x = g.input("x", np.ones((2000, 2000))) * t
        g.cost("c", (x @ x @ x @ x)[0])

    monkeypatch.setattr(limits, "memory", lambda: 2**26)  # any one array would fit
    with pytest.raises(scg.GraphError, match="GiB of memory"):
        compiled(build, backend="jax").grad()


def test_fit_and_repeats_give_the_native_results():
    def results(backend):
        s = compiled(lambda g, t: g.cost("c", g.stochastic("x", scg.Normal(t, 1.0)) ** 2), backend=backend)
        return scg.fit(s, 20).params, s.estimate(seed=0, repeats=37).stderr

    assert_close(results("jax"), results("native"))


# --- errors, black boxes and threads


def test_a_failed_check_and_an_unseen_outcome_raise_as_elsewhere_and_are_nan_in_a_pure_function():
    def build(g, t):
        z = g.stochastic("z", scg.Bernoulli(probs=t * t + g.param("p", 0.0)), estimator="score")
        g.cost("c", z + np.sqrt(g.input("x", 1.0)))

    s = compiled(build, backend="jax")
    with pytest.raises(scg.NumericalError, match="'z'"):
        s.grad({"t": 2.0})
    with pytest.raises(scg.BiasError, match="probability exactly 0"):
        s.grad({"t": 0.0})
    t, x, seeds = jnp.array([0.5, 2, 0, 0.5, 0.5]), jnp.array([1.0, 1, 1, -1, 1]), jnp.array([0, 0, 0, 0, -1])
    for result in jax.tree.leaves(jax.vmap(s.to_jax())({"t": t}, seeds, {"x": x})):
        assert np.isnan(result).tolist() == [False, True, True, True, True]
    assert compiled(build, wrt=["t"]).to_jax()({"t": 0.0}, 0)[1]["t"] == 0  # a probability of 0 with no slope


def episode(note):
    def build(g, t):
        def step(total, _):
            b = g.stochastic("b", scg.Bernoulli(logits=t))
            g.cost("c", scg.blackbox(note, b, state=list, rng=True))
            return total + scg.blackbox(np.negative, -b, vectorized=True), None

        g.scan(step, 0.0, length=9, until=lambda total: total > 1)

    return build


def remember(log, b, rng):
    log.append(float(b))
    return np.dot(log, np.arange(len(log))) + rng.random()


def test_black_boxes_run_once_each_in_order_on_the_callers_thread_and_in_its_context():
    who, calls = contextvars.ContextVar("who"), {"jax": [], "autograd": []}

    def note(log, b, rng):
        calls[who.get()].append((threading.get_ident(), jax.config.jax_enable_x64, remember(log, b, rng)))
        return calls[who.get()][-1][-1]

    found = {}
    for backend in calls:
        who.set(backend)
        found[backend] = compiled(episode(note), samples=8, backend=backend).grad(seed=1)
    assert_close(*found.values())
    assert calls["jax"] == calls["autograd"] != []


def test_a_black_boxs_exception_comes_out_as_itself(capfd):
    def fail(x):
        raise ZeroDivisionError("mine")

    s = compiled(lambda g, t: g.cost("c", t * scg.blackbox(fail, g.input("x", 1.0))), backend="jax")
    with pytest.raises(ZeroDivisionError, match="mine"):
        s.grad()
    assert capfd.readouterr().err == ""


def test_threads_share_a_surrogate():
    s = compiled(episode(remember), samples=8, backend="jax")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda k: s.value(seed=k), range(8))) == [s.value(seed=k) for k in range(8)]


def test_functions_on_the_host_do_not_hang_on_one_core():
    code = """if True:
        import os
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import numpy as np
        from scipy.special import i0
        from tests.support import evaluate
        x = np.linspace(0, 1, 10**6)
        assert np.array_equal(evaluate(i0, x, backend="jax"), i0(x))
    """
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_the_users_settings_neither_matter_nor_change():
    def build(g, t):
        g.cost("c", (t + np.ones((2, 3))) * np.arange(3) * 1e-60)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.disable_jit():
        gradient = compiled(build, backend="jax").grad()["t"]
        assert (jax.config.jax_numpy_rank_promotion, jax.config.jax_enable_x64) == ("raise", False)
    assert gradient.dtype == np.float64 and gradient == pytest.approx(6e-60, rel=1e-14, abs=0)


# --- to_jax


@pytest.fixture(scope="module")
def model():
    """A surrogate whose least cost is at w = x + 1 and t = −∞, and its function."""

    def build(g, t):
        z = g.stochastic("z", scg.Normal(g.param("w", np.zeros(2)), 0.1))
        g.cost("fit", np.cumsum((z - g.input("x", [0, 1]) - 1) ** 2))
        g.cost("coin", g.stochastic("b", scg.Bernoulli(logits=t), estimator="score"))

    s = compiled(build)
    return s, s.to_jax()


@pytest.mark.parametrize("x64", [False, True])
def test_the_function_gives_the_surrogates_numbers_under_any_transformation(model, x64):
    (s, f), params, inputs = model, {"t": 0.5}, {"x": np.array([2, 3])}
    expected = s.value_and_grad(params, inputs, seed=1)
    with jax.enable_x64(x64):
        assert_close(f(params, 2**70, inputs), s.value_and_grad(params, inputs, seed=2**70))
        rows = jax.vmap(jax.jit(f), (None, 0, None))(params, jnp.arange(2), inputs)
        _, steps = jax.lax.scan(lambda p, k: (p, f(p, k, inputs)), params, jnp.arange(2))
        for found in (rows, steps):
            assert found[0].dtype == (np.float64 if x64 else np.float32)
            assert_close(jax.tree.map(lambda x: x[1], found), expected, 1e-10 if x64 else 1e-7)


def test_a_jitted_optax_loop_finds_the_optimum(model):
    (s, f), optimizer = model, optax.chain(optax.clip_by_global_norm(10), optax.adam(0.05))

    def step(carry, key):
        params, state = carry
        updates, state = optimizer.update(f(params, key)[1], state)
        return (optax.apply_updates(params, updates), state), None

    start = jax.tree.map(jnp.asarray, s.params)
    (params, _), _ = jax.lax.scan(step, (start, optimizer.init(start)), jax.random.split(jax.random.key(0), 300))
    np.testing.assert_allclose(params["w"], [1, 2], atol=0.05)
    assert params["t"] < -3


def test_jax_grad_gives_the_estimate_and_refuses_what_would_be_biased(model):
    s, f = model
    assert_close(jax.grad(lambda t: 3 * f({"t": 2 * t}, 1)[0])(0.25), 6 * s.grad({"t": 0.5}, seed=1)["t"], 1e-6)
    for twice in (jax.grad(lambda t: f({"t": t}, 1)[1]["t"]), jax.grad(jax.grad(lambda t: f({"t": t}, 1)[0]))):
        with pytest.raises(scg.BiasError, match="hvp"):
            twice(0.5)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jacfwd(lambda t: f({"t": t}, 1)[0])(0.5)
    g = compiled(lambda g, t: g.cost("c", t * g.input("x", 1.0))).to_jax()
    with pytest.raises(scg.GraphError, match="no derivative in 'x'"):
        jax.grad(lambda x: g({}, 0, {"x": x})[0])(1.0)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (({"typo": 1.0}, 0), "no param named 'typo'"),
        (({"x": np.zeros(2)}, 0), "only the input 'x'"),
        (({"w": np.zeros(3)}, 0), r"must have shape \(2,\)"),
        (({}, 0, {"x": np.full(2, 0.5)}), "declared as int64"),
        ((np.zeros(2), 0), "in a dict"),
        (({}, 0.5), "A seed must be"),
        (({}, np.arange(2)), "A seed must be"),
    ],
)
def test_bad_arguments_are_named_with_and_without_jit(model, args, message):
    for f in (model[1], jax.jit(model[1])):
        with pytest.raises(scg.GraphError, match=message):
            f(*args)


def test_a_bias_that_the_compiler_sees_is_raised_at_once():
    s = compiled(lambda g, t: g.cost("c", g.stochastic("x", scg.Normal(t, 1.0), estimator="pathwise") > 0))
    with pytest.raises(scg.BiasError):
        s.to_jax()


def test_moving_averages_are_passed_by_hand():
    s = compiled(lambda g, t: g.cost("c", 5 + g.stochastic("b", scg.Bernoulli(logits=t), estimator="score")), samples=1)
    f, first = s.to_jax(), s.value_and_grad(seed=0)
    *found, averages = f.with_averages(f.averages, {}, 0)
    assert_close((tuple(found), f({}, 0)), (first, first))
    cost, gradient, _ = next(x for k in range(20) if (x := f.with_averages(averages, {}, k))[0] != first[0])
    assert gradient["t"] == pytest.approx((cost - first[0]) * (cost - 5 - special.expit(0.3)))
    np.testing.assert_array_equal(f.with_averages(averages, {"t": np.nan}, 1)[2], averages)
    s.grad()
    assert_close(s.to_jax()({}, 0), s.value_and_grad(seed=0))
    assert s.grad(seed=0) != first[1]


def test_black_boxes_work_in_the_function_too():
    s = compiled(episode(remember), samples=8)
    costs, gradients = jax.jit(jax.vmap(s.to_jax(), (None, 0)))({}, jnp.arange(3))
    for k in range(3):
        assert_close((costs[k], {"t": gradients["t"][k]}), s.value_and_grad(seed=k), 1e-6)
