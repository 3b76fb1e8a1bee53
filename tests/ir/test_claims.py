"""What each primitive declares holds numerically: its smoothness, derivative, range and lowering.

Each is followed along lines whose grids hit 0, ±1 and ties exactly. Between two neighbouring points, the value must
change by the integral of the declared derivative. A jump misses that by its height, and a kink by a part of the step.
The derivative must follow the second derivative in the same way, which finds a curvature jump.
"""

import inspect
import itertools

import numpy as np
import pytest

from scg.backends.reference import Reference
from scg.compiler.analysis.far_field import is_ramp, saturates
from scg.compiler.transforms.differentiate import vjp
from scg.ir.decompose.iterate import at, iterate
from scg.ir.expr import BOOL, FLOAT32, FLOAT64, INT, Context, argument, constant, topological_order
from scg.ir.flow import Flow
from scg.ir.interval import REAL, Interval
from scg.ir.ops import elementwise as ew
from scg.ir.ops import linalg, lookup, loops, markers, reductions, routines, running, sorting, windows
from scg.ir.ops.samples import PerSample
from scg.ir.ranges import find_ranges
from scg.ir.smoothness import DISCONTINUOUS, SMOOTH, ArgumentFacts, SmoothExcept, anywhere, at_zero
from tests.ir.primitives import PRIMITIVES

POINTS = 1025
WIDE, POSITIVE, NEGATIVE, FRACTION = (Interval.closed(*x) for x in ((-4, 4), (1, 5), (-5, -1), (0.25, 0.75)))

# Their derivatives are on purpose not those of their values.
OWN_DERIVATIVE = {"within", "special_case", "unknown_slope", "detach", "stop_gradient", "offset"}
OWN_DERIVATIVE |= {"log_gamma", "von_mises_angle"}  # Rejection samplers: the derivative holds a quantile fixed.
OWN_DERIVATIVE |= {"beta_tail", "log_betainc"}  # Two of their arguments are one variable.
# Those that assume valid arguments get positive ones, unless they need more.
FIRST_ARGUMENTS = {"zeta": Interval.closed(2, 6), "binomial_draw": Interval.closed(3, 3)}
FIRST_ARGUMENTS |= {"binomial_beside": Interval.closed(3, 3)}


def assert_follows_its_derivative(e, facts, values, derivatives, step):
    declared = e.op.smoothness
    has_pole = any(not facts.range_of(x).excludes_zero for x in declared.poles(e, facts))
    with np.errstate(all="ignore"):
        misfit = np.abs(np.diff(values) - step * (derivatives[1:] + derivatives[:-1]) / 2)
        relative = misfit / step / (1 + np.maximum(np.abs(derivatives[1:]), np.abs(derivatives[:-1])))
    if declared.may_be_discontinuous(e, facts) or has_pole:
        assert not np.mean(relative > 2e-3) > 0.2, "the derivative is wrong"
        return
    assert not np.isnan(values).any(), "it is NaN within its domain"
    assert np.mean(relative < 2e-3) > 0.8, "the derivative is wrong"
    relative = relative[~np.isnan(relative)]  # A derivative that is NaN at a point is refused there.
    if declared.cusps(e, facts):
        assert np.abs(np.diff(values)).max() < 0.2 * (1 + np.abs(values).max()), "it jumps"
    else:
        assert relative.max() < 1, "it jumps"
        assert declared.kinks(e, facts) or relative.max() < 2e-3, "it has a kink"


def assert_follows_its_second_derivative(e, facts, derivatives, second, step):
    """Some partials are differences, so the tolerance is wider than for first derivatives."""
    declared = e.op.smoothness
    with np.errstate(all="ignore"):
        misfit = np.abs(np.diff(derivatives) - step * (second[1:] + second[:-1]) / 2)
        relative = misfit / step / (1 + np.maximum(np.abs(second[1:]), np.abs(second[:-1])))
    assert not np.mean(relative > 5e-3) > 0.2, "the second derivative is wrong"
    breaks = declared.may_be_discontinuous, declared.poles, declared.kinks, declared.cusps
    if not any(may_meet(e, facts) for may_meet in breaks):
        assert np.mean(np.isnan(relative)) < 0.01, "the second derivative is NaN"
        assert declared.curvature_jumps(e, facts) or np.nanmax(relative) < 5e-3, "its curvature jumps"


def assert_declares_a_constant_part(e, facts, derivatives):
    """A derivative that is 0 only by rounding, as that of `tanh` far out, is tiny just beside."""
    is_zero = derivatives == 0
    in_plateau = np.convolve(is_zero, np.ones(3), "same") == 3
    beside = np.convolve(in_plateau, np.ones(5), "same") > 0
    if np.any(np.abs(derivatives[beside]) > 1e-12):
        declared = e.op.smoothness
        breaks = declared.jumps, declared.kinks, declared.curvature_jumps
        assert any(may_meet(e, facts) for may_meet in breaks), "it is constant in part"


def assert_in_range(values, interval):
    """An open end may be reached by rounding."""
    values = 1.0 * values[np.isfinite(values)]
    slack = 1e-12 * (1 + np.abs(values))
    assert np.all((interval.low[0] <= values + slack) & (values - slack <= interval.high[0])), "it leaves its range"


def assert_same(lowered, values):
    assert np.allclose(lowered, values, rtol=1e-9, atol=1e-12, equal_nan=True), "its lowering differs"


# --- elementwise primitives


def argument_types(op):
    if isinstance(op.function, np.ufunc):
        return [FLOAT64 if any(types[0] == "d" for types in op.function.types) else INT] * op.function.nin
    count = len(op.partials or inspect.signature(op.function).parameters)
    first = BOOL if isinstance(op, type(ew.where)) else INT if op.name == "bitwise_count" else FLOAT64
    return [first] + [FLOAT64] * (count - 1)


def boxes(e):
    """Ranges for the arguments, within the declared domain."""
    declared, count = e.op.smoothness, len(e.args)
    is_limited = declared.is_declared and declared.assumes_valid or declared.has_shape_parameters
    choices = [[POSITIVE, FRACTION] if is_limited else [WIDE, POSITIVE, NEGATIVE, FRACTION] for _ in e.args]
    if isinstance(e.op, routines.Routine):  # Its noise is uniform.
        choices[1:] = [[FRACTION]] * (count - 1)
    if e.op.name in FIRST_ARGUMENTS:
        choices[0] = [FIRST_ARGUMENTS[e.op.name]]
    k = -1 if declared.has_shape_parameters else 0
    choices[k] = [box for box in choices[k] if box.within(declared.domain_of(e).interior)] or [Interval.closed(2, 6)]
    if count > 2:
        return sorted({tuple(x[i % len(x)] for x in choices) for i in range(4)})
    return itertools.product(*choices)


def check_elementwise(op):
    context = Context(FLOAT64)
    args = [argument(context, k, (POINTS,), dtype) for k, dtype in enumerate(argument_types(op))]
    e = op.make(*args)
    moving = [i for i in range(len(args)) if op.differentiable(e, i) and op.name not in OWN_DERIVATIVE]
    lowered = op.lower(e)
    partials = [vjp([e], [np.ones_like(e)], [args[i]])[0] for i in moving]
    program = Reference([e, e if lowered is None else lowered, *partials])
    seconds = {i: Reference([vjp([x], [np.ones_like(x)], [args[i]])[0] for x in partials]) for i in moving}
    for number, box in enumerate(boxes(e)):
        facts = ArgumentFacts(dict(zip(args, box)).__getitem__)
        for i, share in itertools.product(range(len(args)), (0.5, 0.8125)[: len(args)]):
            line = np.linspace(0, 1, POINTS)
            points = [x.low[0] + (x.high[0] - x.low[0]) * (line if k == i else share) for k, x in enumerate(box)]
            given = {k: np.broadcast_to(x, POINTS).astype(args[k].dtype) for k, x in enumerate(points)}
            values, by_lowering, *derivatives = (np.array(x) for x in program(given))
            assert_same(by_lowering, values)
            if op.name != "within" and all(x.dtype != INT for x in args):
                assert_in_range(values, op.interval(e, *box))
            if i in moving and not np.isneginf(values).all():
                step, k = points[i][1] - points[i][0], moving.index(i)
                assert_follows_its_derivative(e, facts, values, derivatives[k], step)
                assert_declares_a_constant_part(e, facts, derivatives[k])
                if not op.smoothness.has_shape_parameters or (number, share) == (0, 0.5):  # Those are slow.
                    for first, second in zip(derivatives, seconds[i](given)):  # the mixed ones too
                        assert_follows_its_second_derivative(e, facts, first, second, step)
            elif op.partials is None and not op.smoothness.jumps(e, facts):
                assert np.ptp(1.0 * values) == 0, "it jumps"


def is_plain_elementwise(op):
    return isinstance(op, ew.Elementwise) and op not in (ew.CAST, routines.REPEAT)


def is_instruction(op):
    """These exist only within a back end's formulas, and have no NumPy function."""
    try:
        op.function(*[np.ones(1)] * 3)
    except Exception as error:
        return isinstance(error, NotImplementedError)
    return False


@pytest.mark.parametrize("op", [x for x in PRIMITIVES if is_plain_elementwise(x) and not is_instruction(x)], ids=str)
def test_an_elementwise_primitive_is_as_it_declares(op):
    check_elementwise(op)


@pytest.mark.parametrize(
    "function, partial, interval, rules, complaint",
    [
        (np.fabs, lambda y, x: np.sign(x), REAL, {"smoothness": SMOOTH}, "has a kink"),
        (lambda x: x + (x > 0.3), lambda y, x: 1, REAL, {"smoothness": SmoothExcept(kinks=anywhere)}, "jumps"),
        (lambda x: abs(x - 2), lambda y, x: np.sign(x - 2), REAL, {"smoothness": SmoothExcept(kinks=at_zero)}, "kink"),
        (lambda x: x**3, lambda y, x: 3 * x * markers.detach(x), REAL, {"smoothness": SMOOTH}, "second derivative"),
        (lambda x: x * abs(x), lambda y, x: 2 * abs(x), REAL, {"smoothness": SMOOTH}, "curvature jumps"),
        (lambda x: x.clip(0) ** 2, lambda y, x: 2 * x.clip(0), REAL, {"smoothness": SMOOTH}, "constant in part"),
        (lambda x: x.clip(0) ** 4, lambda y, x: 4 * x.clip(0) ** 3, REAL, {"smoothness": SMOOTH}, "constant in part"),
        (np.sqrt, lambda y, x: 0.5 / y, REAL, {"smoothness": SMOOTH}, "NaN"),
        (np.sin, lambda y, x: -np.cos(x), REAL, {"smoothness": DISCONTINUOUS}, "derivative is wrong"),
        (np.sin, lambda y, x: np.cos(x), FRACTION, {}, "leaves its range"),
        (np.sin, lambda y, x: np.cos(x), REAL, {"lower": np.tanh}, "lowering differs"),
    ],
)
def test_a_false_claim_is_found(function, partial, interval, rules, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check_elementwise(ew.Elementwise("added_liar", lambda x: function(x), [partial], interval, **rules))


def test_those_that_saturate_and_the_ramps_are_found():
    saturating, ramps = ({op.name for op in PRIMITIVES if holds(op)} for holds in (saturates, is_ramp))
    assert saturating >= {"tanh", "sigmoid", "arctan", "exp", "expm1", "cosh", "erf", "erfc", "ndtr", "softplus"}
    assert ramps >= {"maximum", "minimum", "absolute", "softplus", "logaddexp"}
    assert not saturating & {"absolute", "maximum", "log_ndtr", "arcsinh"}
    assert not (saturating | ramps) & {"sin", "cos", "negative", "add", "multiply", "divide", "power", "log", "floor"}


# --- all others

INDEX = constant([[2, 0, 2]], INT)


def running_sum(x):
    last, rows = iterate(x.context, 3, -2, x[:1], lambda k, total: (total + at(x, -2, k),) * 2)
    return last + rows


def total_of_steps(x):
    step = loops.step_number(loops.LoopId(3), x.context)
    return loops.TOTAL.make(loops.make_loop(step), loops.AT_STEP.make(x, step))


# How to apply each to a 3 × 3 matrix, if `op.make(x)` does not.
EXAMPLES = {
    "cast": lambda x: ew.cast(ew.cast(x, FLOAT32), FLOAT64),
    "repeat": lambda x: routines.only_where(x > 0, np.square, 0.0, x),
    "reshape": np.ravel,
    "transpose": np.transpose,
    "broadcast": lambda x: np.broadcast_to(x, (2, 3, 3)),
    "slice": lambda x: x[1:, ::2],
    "assemble": lambda x: np.concatenate([x, 2 * x]),
    "windows": lambda x: windows.WINDOWS.make(x, attr=(-1, 2)),
    "overlap_add": lambda x: windows.OVERLAP_ADD.make(x, attr=(-1, 3)),
    "gather": lambda x: lookup.gather(x, INDEX, 0),
    "scatter": lambda x: lookup.SCATTER.make(x[:1], INDEX, attr=(-2, (3, 3))),
    **{op.name: lambda x, op=op: op.over(x, [0]) for op in PRIMITIVES if isinstance(op, reductions.Reduction)},
    "cumsum": lambda x: reductions.cumsum(x, 0, reverse=True),
    "matmul": lambda x: x @ x,
    "accumulate": lambda x: running.accumulate(ew.maximum, x, 0),
    "recurrence": lambda x: running.RECURRENCE.make(x, x.T, attr=(-1, False)),
    "solve": lambda x: linalg.solve(x + 8 * np.eye(3), x),
    "cholesky": lambda x: linalg.CHOLESKY.make(x @ x.T + np.eye(3)),
    "log_det": lambda x: linalg.LOG_DET.make(x + 8 * np.eye(3)),
    "spectrum": np.linalg.eigvalsh,
    "between": lambda x: sorting.between(x[0], x[1], constant(0.3, FLOAT64)),
    "formula": lambda x: markers.FORMULA.make(np.abs(x), attr=1),
    "checked": lambda x: markers.CHECKED.make(x, attr=(WIDE, "x")),
    "valid_index": lambda x: markers.VALID_INDEX.make(x, attr=(WIDE, ())),
    "violation": lambda x: markers.VIOLATION.make(x, x, attr=(WIDE, "x", 0)),
    "presumed": lambda x: BY_NAME["presumed"].make(np.exp(x)),
    **dict.fromkeys(("at_step", "last", "stack"), running_sum),
    "total": total_of_steps,
}
BY_NAME = {op.name: op for op in PRIMITIVES}
# These are no functions of float arguments, or arise only after the analyses and derivatives.
STRUCTURAL = {"constant", "argument", "step", "carry", "loop", "steps", "spectrum_vjp", "add_all", "parallel_cumsum"}


@pytest.mark.parametrize(
    "op",
    [x for x in PRIMITIVES if not (is_plain_elementwise(x) or isinstance(x, PerSample) or x.name in STRUCTURAL)],
    ids=str,
)
def test_any_other_primitive_is_as_it_declares(op):
    x = argument(Context(FLOAT64), "x", (3, 3), FLOAT64, WIDE)
    result = EXAMPLES.get(op.name, op.make)(x)
    e = next(e for e in reversed(topological_order([result])) if e.op is op)
    rng, lowered = np.random.default_rng(0), op.lower(e)
    start, direction, weights = rng.uniform(-0.5, 0.5, (3, 3)), rng.uniform(-1, 1, (3, 3)), rng.random(result.shape)
    total = (result * weights).sum()
    derivative = (vjp([total], [np.ones_like(total)], [x])[0] * direction).sum()
    has_second = op.name != "spectrum"  # which refuses it
    second = (vjp([derivative], [np.ones_like(derivative)], [x])[0] * direction).sum() if has_second else total
    e = result if e.loops else e
    program = Reference([total, derivative, second, e, e if lowered is None else lowered])
    line = np.linspace(-1, 1, 65)
    rows = [[np.array(y) for y in program({"x": start + t * direction})] for t in line]
    totals, derivatives, seconds, values, by_lowering = map(np.array, zip(*rows))
    assert_same(by_lowering, values)
    assert_in_range(values, find_ranges(Flow([e]))[e])
    if op.name not in OWN_DERIVATIVE and op is not routines.REPEAT:
        assert_follows_its_derivative(e, ArgumentFacts(), totals, derivatives, line[1] - line[0])
        if has_second:
            assert_follows_its_second_derivative(e, ArgumentFacts(), derivatives, seconds, line[1] - line[0])
