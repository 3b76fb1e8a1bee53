"""That each optimisation of the native back end fires, as seen in the printed schedule or LLVM IR.

Nothing here is compiled. `tests/compiler/test_shortcuts.py` checks the results of such programs.
"""

import re

import numpy as np
import pytest
from scipy import special

import scg
from scg.backends.native import Native, lowering_stages
from scg.backends.native.codegen.llvm import Target, host_target
from scg.backends.native.lowering import lower
from scg.ir.expr import FLOAT32, FLOAT64, Context, argument, topological_order
from scg.ir.ops.loops import LOOP
from tests.support import compiled


@pytest.fixture(autouse=True)
def avx2(monkeypatch):
    """Decisions depend on the registers, so those are the same on every machine."""
    monkeypatch.setattr(Target, "lanes", lambda _, dtype: 32 // dtype.itemsize)
    monkeypatch.setattr(Target, "registers", 16)


def program(function, *shapes, dtype=FLOAT64):
    """The function's results, for arguments of these shapes that are named x, y and z."""
    context = Context(dtype)
    results = function(*(argument(context, name, shape, dtype) for name, shape in zip("xyz", shapes)))
    return results if isinstance(results, list) else [results]


def schedule(function, *shapes, **options):
    return lowering_stages(program(function, *shapes, **options))["schedule"]()


def llvm(function, *shapes, **options):
    return lowering_stages(program(function, *shapes, **options))["llvm"]()


def gradient_stages(build, at, samples=1):
    return lowering_stages(compiled(build, at, samples=samples).programs.calls.gradient())


def gradient_schedule(build, at, samples=1):
    return gradient_stages(build, at, samples)["schedule"]()


def first_kernel(text):
    return re.search("kernel .*", text)[0]


def heads(text):
    """The first word of each outermost statement."""
    return re.findall(r"^\w+", text, re.MULTILINE)


@pytest.fixture
def unsharded(monkeypatch):
    monkeypatch.setattr("scg.backends.native.sharding.planner._LEAST_WORK", np.inf)


def network(g, w):
    g.cost("c", np.tanh(np.tanh(g.input("x", np.ones((1009, 33))) @ w) @ w.T))


def recurrence(g, w):
    g.cost("c", g.scan(lambda h, _: (np.tanh(h @ w.T), None), np.ones((4, 16)), length=9)[0])


# --- the stages


def test_a_schedule_shows_loops_values_and_stores():
    assert schedule(lambda x, y: (np.exp(x) * y).sum(0), (3, 200), (3, 1)).splitlines() == [
        "# 1,600 bytes of buffers, and 64 for each thread; runs on one thread",
        "kernel for i0 < 3, i1 < 200; vector axis i1, 8 lanes; i0 jammed by 16",
        "  v0: float64 = exp('x'[i0, i1])",
        "  v1: float64 = multiply(v0, 'y'[i0])",
        "  b0[i1] += v1",
        "kernel for i0 < 200; vector axis i0, 8 lanes",
        "  result0[i0] = b0[i0]",
    ]


def test_the_printed_llvm_is_what_is_compiled(monkeypatch):
    results, modules = program(lambda x: np.tanh(x @ x).sum(), (9, 9)), []
    monkeypatch.setattr("scg.backends.native.runtime.program.MachineCode", lambda module, _: modules.append(module))
    Native(results)
    assert lowering_stages(results)["llvm"]() == str(modules[0])


def test_the_text_is_the_same_for_a_graph_that_is_declared_again():
    first, second = (gradient_stages(network, np.ones((33, 41))) for _ in range(2))
    assert list(first) == ["simplified", "sharded", "schedule", "llvm"]
    assert (first["schedule"](), first["llvm"]()) == (second["schedule"](), second["llvm"]())


# --- on expressions


def test_a_long_batch_is_sharded():
    def has_loop(stage):
        return any(e.op is LOOP for e in topological_order(stages[stage]()))

    stages = gradient_stages(network, np.ones((33, 41)))
    assert has_loop("sharded") and not has_loop("simplified")
    assert "independent loop for step0 < 16; parallel in 16 chunks" in stages["schedule"]()


@pytest.mark.parametrize(("length", "is_hoisted"), [(300, True), (30, False)])
def test_a_long_loop_has_its_noise_hoisted(length, is_hoisted):
    def build(g, t):
        g.cost("c", g.scan(lambda h, _: (g.stochastic("x", scg.Normal(t * h, 1.0)), None), 0.0, length=length)[0] ** 2)

    assert ("\n  noise " not in gradient_schedule(build, 0.3)) == is_hoisted


# --- fusion


def test_a_value_sinks_to_its_user():
    text = schedule(lambda x, y: np.exp(x) * y.sum() + np.sin(x).sum(), (100,), (7,))
    assert "exp(" in text.split("kernel")[-1]


def test_light_work_merges_into_the_kernel_that_uses_it():
    def function(x, y):
        both = np.exp(x) + np.sin(x)
        return [both * y.sum(), both * both]

    assert schedule(function, (100,), (7,)).count("i0 < 100") == 1


def test_the_differences_of_all_pairs_are_rematerialised():
    def function(x):
        gaps = x[:, None] - x
        return gaps / (gaps * gaps).sum(1, keepdims=True)

    assert schedule(function, (70,)).count("subtract(") == 2


# --- loops and vectors


@pytest.mark.parametrize(("shape", "axis"), [((200, 3), "i0"), ((3, 200), "i1")])
def test_vectors_run_along_the_long_axis(shape, axis):
    assert f"vector axis {axis}" in first_kernel(schedule(lambda x: np.exp(x).sum(shape.index(3)), shape))


def test_a_sum_over_an_outer_axis_is_jammed():
    assert "i0 jammed by 16" in schedule(lambda x: x.sum(0), (100, 64))


def test_a_sum_that_stays_in_registers_needs_no_fill():
    assert "fill" not in schedule(lambda x: x.sum(0), (16, 64))
    assert "fill" in schedule(lambda x: x.sum(0), (17, 64))


def test_the_loop_that_a_sum_runs_over_moves_inwards():
    assert "for i1 < 7, i0 < 5, i2 < 64" in schedule(lambda x, y: np.maximum(x, y).sum(0), (5, 7, 64), (64,))


def test_a_large_sum_runs_in_parallel_with_partial_results(unsharded):
    text = schedule(lambda x: np.exp(x).sum(), (100_000,))
    assert "parallel in 16 chunks" in text and "kernel for i0 < 16;" in text


def test_a_remainder_needs_no_mask_or_scalar_store():
    text = llvm(np.negative, (1001,))
    assert text.count("store <8 x double>") == 1 and "store double" not in text and "masked" not in text


def test_a_short_remainder_updates_only_its_own_lanes():
    assert "store <2 x double>" in llvm(lambda x: x.sum(0), (100, 18))


def test_a_small_stride_is_loaded_whole_and_shuffled():
    assert "load <15 x double>" in llvm(lambda x: -x[::2], (128,))


def test_a_count_is_first_added_up_in_float32():
    assert "fadd <16 x float>" in llvm(lambda x: (x > 0).sum(), (4096,), dtype=FLOAT32)


# --- layouts


def test_a_large_transposed_operand_is_copied_in_blocks():
    assert heads(schedule(lambda x, y: x.T * y + y, (128, 128), (128, 128))) == ["transpose", "kernel"]


@pytest.mark.parametrize(("uses", "is_copied"), [(50, True), (1, False)])
def test_an_operand_that_is_reused_in_another_order_is_copied(uses, is_copied):
    assert len(heads(schedule(lambda x, y: x * y.T, (uses, 16, 32), (32, 16)))) == 1 + is_copied


def test_an_assembly_is_laid_out_as_its_main_piece_is_written():
    def function(x, y):
        return np.concatenate([np.exp(x.T), y], 2).sum()

    assert "vector axis i0" in first_kernel(schedule(function, (40, 20, 32), (32, 20, 1)))


# --- destination passing


def test_a_product_is_written_straight_into_its_part_of_a_result():
    text = schedule(lambda x, y: np.concatenate([(x @ y).ravel(), x.sum(0)]), (8, 8), (8, 8))
    assert "gemm result0<" in text


def test_the_samples_of_all_tiles_are_written_straight_into_the_result():
    g = scg.Graph()
    g.stochastic("x", scg.Normal(0.0, 1.0))
    s = scg.surrogate(g, 2**16)
    text = lowering_stages(s.programs.calls.sample([s.graph.nodes["x"]], ()))["schedule"]()
    assert re.search(r"^  .*result\d\[step0", text, re.MULTILINE)


def test_the_gradient_of_a_large_table_is_scattered_straight_into_the_result():
    text = gradient_schedule(lambda g, t: g.cost("c", t[g.input("i", np.arange(40))] ** 2), np.ones((9001, 9)))
    assert re.search(r"fill result\d<.*; parallel in 2 chunks", text) and re.search(r"result\d\[.*\] \+=", text)


def test_a_product_adds_straight_into_the_total_of_its_loop():
    assert re.search(r"^  gemm.* \+= ", gradient_schedule(recurrence, np.ones((16, 16))), re.MULTILINE)


# --- matrix products


def test_an_operand_that_stays_the_same_is_transposed_before_its_loop():
    assert re.search(
        r"^transpose .* = 't'.*\nserial loop", gradient_schedule(recurrence, np.ones((16, 16))), re.MULTILINE
    )


def test_a_narrow_product_is_computed_transposed():
    assert "gemm, transposed," in schedule(lambda x, y: np.tanh(x.T @ y), (30, 200), (30, 2))


def test_scattered_panels_are_packed(unsharded):
    assert "%packed" in llvm(np.matmul, (100, 300), (300, 50))
    assert "%packed" not in llvm(np.matmul, (100, 30), (30, 50))


def test_a_large_product_looks_for_zeros(unsharded):
    stages = lowering_stages(program(np.matmul, (100, 500), (500, 200)))
    assert "skips zeros" in stages["schedule"]() and "%list" in stages["llvm"]()
    assert "%list" not in llvm(np.matmul, (10, 50), (50, 20))


def test_a_huge_product_is_left_to_blas_and_its_threads(unsharded):
    text = schedule(lambda x: np.tanh(x @ x), (1024, 1024))
    assert heads(text) == ["numpy", "kernel"] and "runs on one thread" in text


@pytest.mark.parametrize(("rows", "is_limited"), [(1499, True), (1500, False)])
def test_lapack_takes_one_thread_for_a_modest_matrix(rows, is_limited):
    (call,) = lower(program(np.linalg.det, (rows, rows)), host_target()).host_calls
    assert call.limits_blas == is_limited


# --- elementwise functions


def test_softplus_skips_the_cases_that_its_arguments_rule_out():
    known, unknown = (llvm(f, (64,)) for f in (lambda x: np.exp(-np.abs(x)), lambda x: np.exp(-np.sqrt(x))))
    assert "llvm.floor" in unknown and "llvm.floor" not in known
    known, unknown = (llvm(lambda x: np.log1p(np.exp(-f(x))), (64,)) for f in (np.abs, np.sqrt))  # noqa: B023
    assert "lshr" in unknown and "lshr" not in known


@pytest.mark.parametrize("function", [special.gammaln, special.digamma])
def test_a_float32_graph_takes_shorter_series(function):
    single, double = (len(re.findall("= (call|f[am])", llvm(function, (), dtype=t))) for t in (FLOAT32, FLOAT64))
    assert single < 0.9 * double


# --- compile time


def test_late_math_functions_are_called_and_not_inlined(monkeypatch):
    monkeypatch.setattr("scg.backends.native.codegen.elementwise._MOST_INLINED", 1)
    assert llvm(lambda x: np.tanh(np.tanh(np.tanh(x))), ()).count("call double @f") == 2


def test_a_long_program_that_does_little_is_not_optimised(monkeypatch):
    monkeypatch.setattr("scg.backends.native.codegen.llvm._LONG_PROGRAM", 10)
    short, long = (lower(program(np.tanh, (n,)), host_target()).module for n in (1, 10_000))
    assert short.is_cold and not long.is_cold
