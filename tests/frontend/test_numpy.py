"""Every NumPy function on nodes against NumPy itself: values, shapes, dtypes and gradients."""

import numpy as np
import pytest
from numpy import linalg as la
from numpy.lib.stride_tricks import sliding_window_view as windows

import scg
from scg.ir import protocol
from tests.frontend.test_numpy_linalg import CASES
from tests.numpy_cases import check_against_numpy, numbers
from tests.support import evaluate

V, U, LONG = numbers(5), numbers(3, seed=1), numbers(70)
M, ROW, COLUMN, SQUARE = numbers(3, 4), numbers(4), numbers(3, 1), numbers(3, 3)
T, THIN, EMPTY = numbers(2, 3, 4), numbers(2, 1, 3), numbers(2, 0, 3)
WHOLE, MASK = np.array([[7, -3, 0, 12], [1, -1, 5, 5], [2, 0, -8, 3]]), numbers(3, 4, seed=2) > 0
GAPS = np.where([[0, 1, 0, 0], [1, 1, 1, 1], [0, 0, 1, 0]], np.nan, 0.0)
KNOTS = np.array([-1.25, -0.5, 0.125, 1.0])


def each(functions, *args, **options):
    return lambda *arrays: [f(*arrays, *args, **options) for f in functions]


def over(function, name, *settings, **options):
    return lambda *arrays: [function(*arrays, **{name: setting}, **options) for setting in settings]


def named(names):
    return [getattr(np, name) for name in names.split() if hasattr(np, name)]


def einsums(*subscripts):
    return lambda *arrays: [np.einsum(s, *arrays) for s in subscripts]


UNARY = named(
    "negative positive conjugate absolute fabs sign square reciprocal cbrt exp exp2 expm1 sin cos tan sinh cosh tanh "
    "arctan arcsinh deg2rad radians rad2deg degrees floor ceil rint trunc isnan isinf isfinite signbit logical_not "
    "modf frexp isposinf isneginf sinc real imag fix"
)
BINARY = named(
    "add subtract multiply divide floor_divide mod fmod divmod maximum minimum fmax fmin hypot arctan2 logaddexp "
    "logaddexp2 copysign heaviside less less_equal greater greater_equal equal not_equal logical_and logical_or "
    "logical_xor nextafter"
)
UFUNCS = {
    "unary": (each(UNARY), numbers(2, 1, 2) * 0.8),
    "unary empty": (each(UNARY), EMPTY),
    "positive": (each(named("sqrt log log2 log10 log1p arcsin arccos arctanh")), np.abs(U) / 2),
    "arccosh": (np.arccosh, 1 + np.abs(U)),
    "spacing": (lambda x: np.spacing(x) / np.spacing(0.5 * x), U),
    "binary": (each(BINARY), COLUMN, numbers(2, seed=3)),
    "binary with a number": (each(BINARY, 0.77), U),
    "powers": (each(named("power float_power")), np.abs(COLUMN), ROW),
    "ldexp": (np.ldexp, ROW, WHOLE // 4),
    "ldexp of numbers": (lambda n: np.ldexp(0.3, n), WHOLE),
    "unary on integers": (each(named("negative absolute sign square invert bitwise_count floor sin signbit")), WHOLE),
    "reciprocal of integers": (np.reciprocal, [1, -1, 2, -7]),
    "on integers": (
        each(named("gcd lcm fmod mod floor_divide divide left_shift right_shift bitwise_and bitwise_or bitwise_xor")),
        WHOLE,
        [2, 3, 1, 4],
    ),
    "on booleans": (each(named("add multiply maximum minimum bitwise_xor equal")), MASK, MASK[0]),
    "round": (over(np.round, "decimals", 0, 1, -1), 7 * V),
    "round integers": (over(np.around, "decimals", 0, 2, -1), WHOLE),
    "sinc near zero": (lambda x: np.sinc(x * np.array([0, 1e-9, 1e-3, 0.08, 0.3])), V),
    "nan": (lambda x: [np.nan_to_num(x + GAPS, nan=2.0), np.fmax(x + GAPS, 0.1), np.fmin(0.1, x + GAPS)], M),
    "infinities": (lambda x: np.nan_to_num(x + [np.inf, 0, -np.inf], posinf=3, neginf=-4), U),
    "isclose": (lambda x: [np.isclose(x, M, atol=1e-4), np.allclose(x, 1), np.isclose(x + GAPS, GAPS, 0, 1, True)], M),
    "array_equal": (lambda n: [np.array_equal(n, WHOLE), np.array_equal(n, WHOLE[::-1])], WHOLE),
    "isin": (lambda n, m: [np.isin(n, m), np.isin(n, [5, 0], invert=True), np.isin(n, [])], WHOLE, [12, -3, 4]),
    "outer": (lambda x, y: [np.subtract.outer(x, y), np.maximum.outer(V, x), np.less.outer(x, y)], THIN, U),
}

SUMS = named("sum mean prod var std any all count_nonzero nansum nanprod nanmean nanvar nanstd")
EXTREMES = named("max min amax amin ptp nanmax nanmin")
FOLDS = named("add multiply maximum minimum fmax fmin logaddexp logaddexp2 hypot logical_or logical_and logical_xor")
REDUCTIONS = {
    "all axes": (each(SUMS + EXTREMES), M),
    "negative axis": (each(SUMS + EXTREMES, -2), T),
    "tuple": (each(SUMS + EXTREMES, axis=(-1, 0), keepdims=True), T),
    "no axes": (each([np.sum, np.mean, np.max, np.all], ()), U),
    "size one": (each([np.sum, np.mean, np.prod, np.var, np.max, np.any, np.argmin], 1), THIN),
    "empty axis": (each([np.sum, np.prod, np.any, np.all, np.count_nonzero], 1), EMPTY),
    "beside an empty axis": (each(SUMS + EXTREMES + [np.argmax], -1), EMPTY),
    "scalar": (each([np.sum, np.mean, np.max, np.prod, np.argmax, np.cumsum]), 0.7),
    "scalar with an axis": (each([np.sum, np.max, np.any], -1), 0.7),
    "integers": (each(SUMS + EXTREMES + [np.argmax, np.argmin], 0), WHOLE),
    "booleans": (each([np.sum, np.mean, np.prod, np.max, np.min, np.all, np.argmax], 1), MASK),
    "by position": (lambda x: [np.sum(x, 0, None, None, True, 2.0), x.max(1, None, True), x.var(0, None, None, 1)], M),
    "by name": (lambda x: [np.sum(a=x), np.std(a=x, correction=1), x.var(mean=0.5), np.sum(x > 0, dtype=float)], M),
    "where": (each([np.sum, np.mean, np.prod, np.var, np.std, np.all, np.any], where=MASK[0], axis=1), M),
    "where a node": (lambda x, m: [x.sum(0, where=m), np.mean(M, where=m), np.sum(M, where=m)], M, MASK),
    "initial": (lambda x, a: [f(x, -1, initial=a, where=MASK) for f in (np.sum, np.prod, np.max, np.min)], M, 0.1),
    "initial of nothing": (each([np.max, np.min, np.sum], 1, initial=2.0), EMPTY),
    "argmax": (lambda x: [x.argmax(), np.argmin(x, -2), np.argmax(x, keepdims=True), x.argmin(0, keepdims=True)], T),
    "missing": (lambda x: each(named("nansum nanprod nanmean nanvar nanmax nanmin nanmedian"), 1)(x + GAPS), M),
    "missing in running": (lambda x: [np.nancumsum(x + GAPS, 0), np.nancumprod(x + GAPS)], M),
    "reduce": (each([f.reduce for f in FOLDS]), M),
    "reduce integers": (each([f.reduce for f in named("gcd lcm bitwise_and bitwise_or bitwise_xor")], -1), WHOLE),
    "average": (lambda x, w: [np.average(x, -1, w**2), np.average(x, weights=x**2), np.average(M, 1, w**2)], M, ROW),
    "average returned": (lambda x, w: [np.average(x, (2, 1), w**2, True), np.average(x, 0, returned=True)], T, M.T),
    "cov": (lambda x: [np.cov(x), np.cov(x, rowvar=False, bias=True), np.cov(x[0]), np.cov(x[0], ROW, ddof=2)], M),
    "cov weighted": (lambda x, w: np.cov(x, fweights=[1, 2, 1, 3], aweights=w**2), M, ROW),
    "corrcoef": (lambda x: [np.corrcoef(x), np.corrcoef(x[0], x[1])], M),
}

RUNNING = {
    "cumsum": (over(np.cumsum, "axis", None, 0, -1), T),
    "cumprod": (over(np.cumprod, "axis", 0, -2), T),
    "cumprod flat": (lambda x: x.cumprod(), M),
    "size one": (each([np.cumsum, np.cumprod], 1), THIN),
    "empty": (lambda x: [f(x, axis) for f in (np.cumsum, np.cumprod) for axis in (1, 2)], EMPTY),
    "integers": (each([np.cumsum, np.cumprod, np.maximum.accumulate], 1), WHOLE),
    "booleans": (each([np.cumsum, np.cumprod, np.minimum.accumulate, np.diff]), MASK),
    "initial": (each([np.cumulative_sum, np.cumulative_prod], axis=-1, include_initial=True), M),
    "accumulate": (each([f.accumulate for f in named("add multiply maximum minimum logaddexp")], -1), M),
    "accumulate logic": (each([f.accumulate for f in named("logical_or logical_and logical_xor")]), MASK),
    "from minus infinity": (lambda x: np.logaddexp.accumulate(x + [-np.inf, -np.inf, 0, -np.inf, 0]), V),
    "diff": (lambda x: [np.diff(x), np.diff(x, 2, 1), np.diff(x, 0), np.diff(x, 5, 0)], T),
    "diff with ends": (lambda x, a, b: [np.diff(x, prepend=a, append=b), np.diff(M, 1, 0, a)], M, 0.4, COLUMN),
    "ediff1d": (lambda x: np.ediff1d(x, [1.0, 2.0], x[0, 0]), M),
    "trapezoid": (lambda y, x: [np.trapezoid(y), np.trapezoid(y, x, axis=0), np.trapezoid(M, dx=x[0])], M, U),
    "gradient": (lambda y: [np.gradient(y), np.gradient(y, 0.5, axis=-1, edge_order=2), np.gradient(y[0, :2])], M),
    "gradient uneven": (lambda y, x: over(np.gradient, "edge_order", 1, 2)(y, 2.0, x), M, KNOTS),
}

PRODUCTS = {
    "matmul": (lambda a, b: [a @ b, b.T @ a.mT, a @ b[:, 0], a[0, 0] @ b, la.matmul(a[:, None], b)], T, numbers(4, 2)),
    "dot": (lambda a, b: [np.dot(a, b.T), b.T.dot(a), np.dot(a, a.mT), np.dot(2.0, a), b[0].dot(b[1])], T, M),
    "dot empty": (lambda a: [np.dot(a.mT, a), a @ SQUARE, np.tensordot(a, a, (1, 1))], EMPTY),
    "integers": (lambda n, m: [n @ n.T, m @ m.T, np.einsum("ij,kj", m, m), np.einsum("ij,kj", n, M)], WHOLE, MASK),
    "inner": (lambda a, b: [np.inner(a, b), np.vdot(a[0], b), np.outer(a, U), la.outer(U, b[0])], T, M),
    "vecdot": (lambda a, b: [np.vecdot(a, b), la.vecdot(a, b, axis=-2), np.vecdot(a, b, keepdims=True)], T, M),
    "matvec": (lambda a, v: [f(a, v) for f in named("matvec")] + [f(v, a.mT) for f in named("vecmat")], T, T[:, 0]),
    "tensordot": (over(np.tensordot, "axes", 2, 0, ([-1, 1], [1, 0]), (1, 0)), T, M),
    "tensordot of linalg": (la.tensordot, T, M),
    "kron": (lambda a, b: [np.kron(a, b), np.kron(b[0, 0], a), np.kron(np.eye(2), a)], SQUARE[:2], THIN),
    "cross": (lambda a, b: [np.cross(a, b), la.cross(b, U), np.cross(M, b, axisa=0, axisc=0)], THIN, U[::-1]),
    "multi_dot": (lambda a, v: [la.multi_dot([a, a.T, SQUARE, v]), la.multi_dot([v, a, ROW])], M, U),
    "einsum one": (einsums("ijk", "kji", "ijk->", "ijk->ki", "...k->k...", "i...->...", "Bab"), T),
    "einsum repeated": (einsums("iij", "iji->ij", "iii->i", "...ii->...i", "iii"), numbers(3, 3, 3)),
    "einsum two": (einsums("bij,kj", "bij,ij->b", "bij, kj -> kbi", "...j,...j", "abc,de->ad", "bij,ik->bjk"), T, M),
    "einsum stacks": (einsums("bij,bkj->bik", "aij,bkj->kbia", "bij,bij->j", "...ij,...kj", "aij,bij"), T, T[::-1]),
    "einsum three": (einsums("i,ij,kj->k", "i,ij,ij->", "a,bc,bc->ab", "i,ij,ik->jk"), U, M, numbers(3, 4, seed=5)),
    "einsum sublists": (lambda a, b: [np.einsum(a, [..., 1], b, [0, 1]), np.einsum(a, [5, 1, 2], [2, 5])], T, M),
    "einsum options": (lambda a: np.einsum(",ij,jk", 2.0, a, M, optimize="greedy", dtype=float), SQUARE),
    "einsum size one": (einsums("aij,bi->ab", "aij,ji->ai", "aij,jk->aik"), THIN, M),
    "einsum empty": (einsums("aij,bik->ajbk", "aij,akj->aik", "aij,aij->a"), EMPTY, EMPTY),
    "convolve": (
        lambda a, v: [over(np.convolve, "mode", "full", "same", "valid")(*p) for p in ((a, v), (v, a))],
        V,
        ROW,
    ),
    "correlate": (
        lambda a, v: [over(np.correlate, "mode", "full", "same", "valid")(*p) for p in ((a, v), (v, a))],
        V,
        ROW,
    ),
    "convolve a number": (lambda a: [np.convolve(a, 2.0), np.convolve(U, a, "same"), np.correlate(a, a)], V),
    "convolution layer": (
        lambda x, w: np.einsum("bchwij,ocij->bohw", windows(x, (2, 3), (2, 3))[:, :, ::2], w),
        numbers(2, 2, 5, 6),
        numbers(3, 2, 2, 3),
    ),
}

PADDINGS = ["constant", "edge", "wrap", "reflect", "symmetric", "linear_ramp", "maximum", "minimum", "mean", "median"]
SHAPES = {
    "reshape": (
        lambda x: [x.reshape(4, -1), np.reshape(x, (6, 4), order="F"), x.ravel("F"), x.flatten(), x.flat[3]],
        T,
    ),
    "axes": (lambda x: [x.T, x.mT, x.swapaxes(0, -1), np.moveaxis(x, [0, -1], [-1, 1]), np.rollaxis(x, 2)], T),
    "axes of linalg": (la.matrix_transpose, T),
    "size one": (lambda x: [x.squeeze(), np.squeeze(x, -2), np.expand_dims(x, (0, -1)), np.copy(x), x.conj()], THIN),
    "atleast": (each(named("atleast_1d atleast_2d atleast_3d")), 0.5, U),
    "broadcast": (lambda x, y: [np.broadcast_arrays(x, y, 1.5), np.broadcast_to(x, (2, 3, 0))], COLUMN, ROW),
    "plain integers beside a node": (
        lambda x: [f(x, [1, 2, 3])[1] * 0.5 * x for f in named("broadcast_arrays meshgrid atleast_2d")],
        U,
    ),
    "meshgrid": (lambda x, y: [np.meshgrid(x, y, V), np.meshgrid(x, y, indexing="ij", sparse=True)], U, ROW),
    "flip": (lambda x: [np.flip(x), np.flip(x, (0, -1)), np.fliplr(x), np.flipud(x), np.rot90(x, -1, (2, 0))], T),
    "roll": (lambda x: [np.roll(x, 5), np.roll(x, -1, -1), np.roll(x, (1, 7), (0, 2)), np.roll(x, (1, 1), 1)], T),
    "roll by a node": (lambda x, k: [np.roll(x, k, 1), np.roll(x, (k, 1), (0, 1))], M, -5),
    "repeat": (lambda x: [x.repeat(2), np.repeat(x, [2, 0, 1], -2), np.repeat(x, 0, 0), np.repeat(x[0, 0], 3)], M),
    "resize": (over(np.resize, "new_shape", (2, 2), (3, 5), 0), M),
    "empty": (lambda x: [np.roll(x, 1, 1), np.tile(x, 2), np.repeat(x, 2, 1), np.flip(x), np.pad(x, 1), x.T], EMPTY),
    "windows": (lambda x: [windows(x, (2, 2)), windows(x, 4, -1), windows(x, (2, 2), (1, 1)), windows(x, 1, 0)], M),
    "like": (each([np.zeros_like, np.ones_like]), WHOLE),
    "like another": (lambda x: [np.zeros_like(x, float), np.ones_like(x, bool, shape=2), np.empty_like(x) * 0], WHOLE),
    "shape alone": (lambda x: x[np.triu_indices_from(x, 1)] * x[np.tril_indices_from(x, -1)] / np.size(x, 0), SQUARE),
    "shape and type": (lambda x: x[np.diag_indices_from(x)].astype(np.result_type(x, 1)) * np.ndim(x), SQUARE),
    "real": (lambda x: x.real * np.isrealobj(x) + x.imag + np.iscomplexobj(x), U),
    "concatenate": (lambda x, y: [np.concatenate([x, y, M], -1), np.concatenate((x, WHOLE, y), None)], M, COLUMN),
    "concatenate empty": (lambda x, y: np.concatenate([x, y, x], 1), EMPTY, THIN),
    "stack": (lambda x: [np.stack([x, M, 2 * x], -2), np.stack([x > 0], dtype=float), np.stack(x, 1)], M),
    "stacks": (lambda x: [each(named("hstack vstack dstack column_stack"))([a, -a]) for a in (x, x[0], x[0, 0])], M),
    "block": (lambda x, y: [np.block([[x, y], [np.ones(4), y[0, 0]]]), np.block([y[0], 2.0])], M, COLUMN),
    "append": (
        lambda x: [np.append(x, 1.5), np.append(M, x, 0), np.delete(x, [0, -1], 1), np.delete(x, np.s_[::5])],
        M,
    ),
    "insert": (lambda x, v: [np.insert(x, 1, v, 1), np.insert(x, [3, 0, 0], v), np.insert(M, [1], v[0], 0)], M, U),
    "compress": (lambda x: [np.compress([1, 0, 1], x, 0), x.compress([False, True])], M),
    "split": (lambda x: [np.split(x, 2, -1), np.split(x, [1, 1, 9], 1), np.array_split(x, 3, 2), np.unstack(x)], T),
    "splits": (each([np.hsplit, np.vsplit, np.dsplit], [1]), T),
    "pad": (over(np.pad, "mode", *PADDINGS, pad_width=((1, 2), (5, 0))), M),
    "pad integers": (over(np.pad, "mode", *PADDINGS, pad_width=2), WHOLE),
    "pad size one": (over(np.pad, "mode", "reflect", "wrap", "edge", pad_width=(2, 1)), COLUMN),
    "pad with nodes": (
        lambda x, c: [np.pad(x, 1, constant_values=(c, 2)), np.pad(x, 2, "linear_ramp", end_values=c)],
        M,
        0.4,
    ),
    "pad odd": (over(np.pad, "mode", "reflect", "symmetric", pad_width=2, reflect_type="odd"), M),
    "pad by part": (lambda x: np.pad(x, (1, 2), "mean", stat_length=((1, 2), (3, 9))), M),
    "diag": (lambda x: [over(np.diag, "k", 0, 1, -2, 5)(a) for a in (x, x[0])] + [np.diagflat(x[:2, :2], 1)], M),
    "diagonal": (lambda x: [x.diagonal(), np.diagonal(x, -1, -1, 0), x.trace(1, 1, 2), la.diagonal(x), la.trace(x)], T),
    "triangles": (lambda x: [np.tril(x), np.triu(x, 1), np.tril(x[0, 0], -1), np.triu(x > 0, -1)], T),
    "triangles of nothing": (each([np.tril, np.triu, np.diagonal, np.trace]), EMPTY),
}

INDEXING = {
    "basic": (lambda x: [x[1], x[-1, ::-2], x[..., None, 1:3], x[:, 5:], x[()], x[0, 1, -2], x[::-1, :, 3:0:-2]], T),
    "arrays": (lambda x: [x[[1, 1, 0]], x[:, [0, 2], [1, -1]], x[[0, 1], :, [[2], [3]]], x[1, :, [0, 3]], x[[]]], T),
    "ranges": (lambda x: [x[:, [2, 1, 0]], x[..., [0, 2]], x[0, :, [3, 1]], x[None, [1]], x[np.ix_([1], [0, 2])]], T),
    "masks": (lambda x: [x[:, MASK], x[..., MASK[0]], x[[True, False], 1]], T),
    "nodes": (lambda x, k: [x[k], x[:, k, k], x[np.arange(2), k[0]], x[k[0, 0], ..., -1]], T, [[1, -1], [0, 1]]),
    "take": (lambda x, k: [np.take(x, k, -1, mode="wrap"), x.take(k, mode="clip"), x.take([[0], [2]], 1)], M, WHOLE),
    "take_along_axis": (lambda x, k: [np.take_along_axis(a, k, -1) for a in (x, M, x[:1])], M, WHOLE % 4 - 1),
    "take_along_axis flat": (lambda x: np.take_along_axis(x, np.array([11, 0, 0]), None), M),
    "choose": (lambda x, k: [np.choose(k, [x, 2.5, ROW], mode="wrap"), (k > 0).choose([x, -x])], M, WHOLE),
    "bincount": (
        lambda w, k: [np.bincount(k, w, 6), np.bincount(k, minlength=99), np.bincount([0, 2, 2, 1, 0], w)],
        V,
        [4, 0, 4, 1, 4],
    ),
    "unravel_index": (lambda x: over(np.unravel_index, "order", "C", "F")(x.argmax(), x.shape), T),
    "apply_along_axis": (lambda x: [np.apply_along_axis(f, -2, x) for f in (np.sum, np.diag)], T),
    "select": (lambda x: np.select([x < -1, x < 0.5, MASK], [x * x, ROW, 1], default=x[0]), M),
    "piecewise": (lambda x: np.piecewise(x, [x < 0, x < -1], [np.sin, 2.0, np.log]), M),
    "piecewise, stacked": (lambda x: np.piecewise(x, np.stack([x < 0, x > 1]), [np.sin, 2.0, np.exp]), M),
    "hypot of one": (lambda x: np.hypot.reduce(x[None]), M),
    "gcd of one": (lambda x: np.gcd.reduce((10 * x[None]).astype(int)), M),
}

METHODS = ["linear", "lower", "higher", "nearest", "midpoint", "hazen", "inverted_cdf", "median_unbiased"]
SORTING = {
    "sort": (over(np.sort, "axis", -1, 0, 1, None), T),
    "argsort": (lambda x: [x.argsort(), np.argsort(x, 0, "stable"), np.argsort(x, None, stable=True)], T),
    "long": (each([np.sort, np.argsort, np.median]), LONG),
    "ties": (lambda n: [np.argsort(n, None, stable=True), np.sort(n), np.sort(n > 0, 0)], WHOLE),
    "nan": (lambda x: [np.sort(x + GAPS), np.argsort(x + GAPS, stable=True), np.median(x + GAPS, 1)], M),
    "size one": (each([np.sort, np.argsort, np.median], 1), THIN),
    "empty": (lambda x: [np.sort(x, 1), np.argsort(x, 1), np.sort(x), np.median(x, -1)], EMPTY),
    "partition": (lambda x: [np.partition(x, 2)[..., 2], x.argpartition(-1, 0)[-1]], M),
    "searchsorted": (lambda a, v: [np.sort(a).searchsorted(v), np.searchsorted(a, v, sorter=a.argsort())], LONG, M),
    "searchsorted ties": (over(np.searchsorted, "side", "left", "right"), np.arange(-4, 28) // 3, WHOLE),
    "searchsorted short": (
        lambda v: [np.searchsorted(a, v + GAPS, "right") for a in ([0, 5, 5], [], np.sort(LONG))],
        WHOLE,
    ),
    "digitize": (lambda n: [over(np.digitize, "right", False, True)(n, bins) for bins in ([0, 5], [7, 1, -3])], WHOLE),
    "median": (lambda x: [np.median(x), np.median(x, (0, -1), keepdims=True), np.median(x, 1)], T),
    "median of integers": (np.median, WHOLE),
    "quantile": (over(np.quantile, "method", *METHODS, q=[0, 0.3, 0.5, 1], axis=-1), M),
    "quantile a node": (lambda x, q: [np.quantile(x, q, 0), np.percentile(LONG, 100 * q[0])], M, [[0.21], [0.83]]),
    "nanquantile": (lambda x: [np.nanquantile(x + GAPS, [0.3, 1], 1), np.nanpercentile(x + GAPS, 40)], M),
    "interp": (
        lambda x, fp: [np.interp(x, KNOTS, fp), np.interp(x, KNOTS, ROW, fp[0], 2), np.interp(V, KNOTS, fp)],
        M,
        ROW,
    ),
    "interp all nodes": (np.interp, M, KNOTS, ROW),
    "interp long": (np.interp, V, np.sort(LONG), LONG),
    "interp with a step": (lambda x: [np.interp(x, [-1, 0, 0, 1], ROW), np.interp(x + GAPS, [0, 1], [2, 3])], M),
    "interp one point": (np.interp, V, [0.1], [2.0]),
    "interp periodic": (
        lambda x, xp, fp: [np.interp(x, knots, fp, period=1.75) for knots in (xp, KNOTS)],
        M,
        KNOTS,
        ROW,
    ),
    "polyval": (lambda p, x: [np.polyval(p, x), np.polyval([2, 0, 1], x), np.polyval(p, 2)], U, M),
    "vander": (lambda x: [np.vander(x), np.vander(x, 4, True), np.vander(x, 0)], U),
    "linspace": (
        lambda a, b: [np.linspace(a, b, 4, axis=-1), np.linspace(0, a, 3, False, True), np.linspace(a, b, 1)],
        0.5,
        U,
    ),
    "logspace": (lambda a, b: [np.logspace(a, b, 3, base=2), np.geomspace(a, b * b, 4, endpoint=False)], 0.5, U),
}

NORMS = {
    "vectors": (over(la.norm, "ord", None, 1, 2, 3, 0.5, 0, -1, np.inf, -np.inf, axis=-2), T),
    "matrices": (over(la.norm, "ord", None, "fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf, axis=(2, 1)), T),
    "whole": (lambda x: [la.norm(x), la.norm(x, keepdims=True), la.norm(x[0], 2), la.norm(x[0, 0], 1)], T),
    "standard": (lambda x: [la.vector_norm(x, axis=(0, 2), ord=3), la.matrix_norm(x, keepdims=True, ord="nuc")], T),
    "integers": (la.norm, WHOLE),
    "empty": (over(la.norm, "axis", None, 1, 2), EMPTY),
    "distances": (lambda x: la.norm(x[:, None] - x, axis=-1), M),
    "spectra": (lambda x: [la.svdvals(x), la.eigvalsh(x[..., 1:]), la.eigvalsh(x[0, :, 1:], "U")], T),
}

# Where autograd's own rules give a wrong shape, a wrong value, NaN or nothing.
AUTOGRADS_FAULTS = {
    "where": (lambda c, x, y: np.where(c, x, y), MASK, COLUMN, 0.4),
    "clip": (lambda x, a, b: [np.clip(x, a, b), x.clip(max=b), np.clip(M, a, None), x.clip(0.1)], ROW, COLUMN, 1.1),
    "solve": (la.solve, SQUARE + 4 * np.eye(3), numbers(2, 3, 1)),
    "einsum": (einsums("...ij,...ij->...i", "aij,aij->j"), THIN, numbers(1, 4, 3)),
    "full": (lambda x, v: [np.full_like(x, v), np.full_like(x, v[0], shape=(2, 1))], M, ROW),
    "transpose": (lambda x: [np.transpose(x, (-1, 0, -2)), x.transpose(1, -1, 0)], T),
    "repeat": (over(np.repeat, "axis", -1, -2, repeats=3), M),
    "tile": (over(np.tile, "reps", 2, (2, 1), (2, 1, 3), (), 0), M),
    "sum where": (lambda x: np.sum(x, 0, where=MASK), M),
    "astype": (lambda x: x * (3 * x).astype(int), M),
    "integer input": (lambda x, n: [x * n, x / (n + 20), np.abs(x) ** (n % 3)], M, WHOLE),
    "zeros in a product": (each([np.prod, np.cumprod], 1), M * [[1, 0, 1, 1], [0, 1, 0, 1], [1, 1, 1, 0]]),
    "all minus infinity": (lambda x: np.exp(scg.logsumexp(x + [[-np.inf], [0], [0]], 1)), M),
    "unused branch": (lambda x: np.where(x > 0, np.sqrt(x) + np.log(x), 0), M),
    "unused tail": (lambda x: np.cumprod(np.sqrt(x * [1, 1, -1, 1]))[:2], np.abs(ROW)),
    "tanh far out": (lambda x: np.tanh(800 * x), U),
}

TABLES = {
    "ufuncs": UFUNCS,
    "reductions": REDUCTIONS,
    "running": RUNNING,
    "products": PRODUCTS,
    "shapes": SHAPES,
    "indexing": INDEXING,
    "sorting": SORTING,
    "norms": NORMS,
    "autograd's faults": AUTOGRADS_FAULTS,
}


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize(
    ("backend", "dtype", "per_sample"),
    [
        ("native", np.float64, True),
        ("native", np.float32, False),
        ("autograd", np.float64, False),
        ("autograd", np.float32, "first"),
    ],
)
def test_against_numpy(table, backend, dtype, per_sample):
    check_against_numpy(TABLES[table], dtype, backend, per_sample)


def test_the_tables_reach_every_function_and_every_real_ufunc(monkeypatch):
    reached, call = set(), protocol.call_on_nodes
    monkeypatch.setattr(protocol, "call_on_nodes", lambda f, *args: reached.add(f) or call(f, *args))
    for function, *values in (case for table in (*TABLES.values(), CASES) for case in table.values()):
        g = scg.Graph()
        function(*(g.input(f"x{k}", x) for k, x in enumerate(values)))
    ufuncs = {f for f in vars(np).values() if isinstance(f, np.ufunc)} - {np.isnat}
    functions = {f for f in protocol.HANDLERS if str(getattr(f, "__module__", "")).startswith("numpy")}
    assert (ufuncs | functions) - reached == set()


FIRST = np.array([[True, True, False], [False, True, True]])
PIECES = {
    "centred": lambda v: v - v.mean(),
    "running sum": np.cumsum,
    "reversed": lambda v: v[::-1],
    "over its length": lambda v: v / len(v),
    "by position": lambda v: v * np.arange(v.size),
    "its largest": np.max,
    "its third": lambda v: v[2],
    "values": np.array([4.0, 3.0, 2.0, 1.0]),
}


@pytest.mark.parametrize("piece", PIECES.values(), ids=PIECES)
def test_a_piece_sees_only_the_selected_elements(piece):
    x = np.array([[3.0, 1.0, -10.0], [-2.0, 5.0, 0.5]])
    found = evaluate(lambda x: np.piecewise(x, [FIRST], [piece, np.sin]), x, backend="autograd")
    np.testing.assert_allclose(found, np.piecewise(x, [FIRST], [piece, np.sin]))
    with pytest.raises(scg.GraphError, match="element by element"):
        evaluate(lambda x: np.piecewise(x, [x > 0], [piece, np.sin]), x)


@pytest.mark.parametrize(
    "piece",
    [
        np.ones_like,
        lambda v: 2.5,
        lambda v: np.polyval([1, 2, 3], v),
        lambda v: np.interp(v, [0, 1, 4], [1, 0, 2]),
        lambda v: (v[:, None] ** np.arange(3)).sum(1),
        lambda v: scg.Normal(0.0, 2.0).log_prob(v),
    ],
)
def test_an_elementwise_piece_takes_a_condition_that_is_a_node(piece):
    for x in (np.array([[3.0, 1.0, -10.0], [-2.0, 5.0, 0.5]]), np.array(2.0)):
        found = evaluate(lambda x: np.piecewise(x, [x > 0], [piece, np.sin]), x, backend="autograd")
        np.testing.assert_allclose(found, np.piecewise(x, [x > 0], [piece, np.sin]))


class Metres(np.ndarray):
    def __add__(self, other):
        return NotImplemented


@pytest.mark.parametrize("kind", [np.matrix, Metres])
def test_an_array_with_arithmetic_of_its_own_is_refused(kind):
    g, array = scg.Graph(), np.eye(2).view(kind)
    t = g.param("t", np.ones((2, 2)))
    for use in (lambda: array * t, lambda: t * array, lambda: array @ t, lambda: g.input("x", array)):
        with pytest.raises(scg.GraphError, match="arithmetic of its own"):
            use()
