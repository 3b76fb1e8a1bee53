"""Advice for the NumPy functions that do not work on nodes."""

from typing import Any

import numpy as np
from numpy import linalg

_WAYS: dict[str, tuple[Any, ...]] = {
    "Nodes never change: use `np.where(mask, new, old)`.": (
        np.copyto, np.put, np.putmask, np.place, np.put_along_axis,
    ),
    "Nodes never change: use `np.where(np.eye(n, dtype=bool), value, x)`.": (np.fill_diagonal,),
    "Shapes are static: keep the mask, and use `np.where(mask, x, 0)`.": (
        np.nonzero, np.flatnonzero, np.argwhere, np.extract, np.trim_zeros,
    ),
    "Shapes are static: count with `np.bincount(x, minlength=n)`, or test with `np.isin`.": (
        np.unique, np.unique_all, np.unique_counts, np.unique_inverse, np.unique_values,
        np.intersect1d, np.union1d, np.setdiff1d, np.setxor1d,
    ),
    "Use `np.bincount(np.digitize(x, edges), minlength=len(edges) + 1)`.": (
        np.histogram, np.histogram2d, np.histogramdd, np.histogram_bin_edges,
    ),
    "Use `np.bincount(index, values, minlength=n)`, or sum `scg.one_hot(index, n) * values`.": (
        np.ufunc.at, np.ufunc.reduceat,
    ),
    "Solve the normal equations: `np.linalg.solve(a.T @ a, a.T @ b)`.": (linalg.lstsq, linalg.pinv, np.polyfit),
    "Use `np.linalg.cholesky` for a square root, `slogdet` for a determinant, or `eigvalsh` or `svdvals`.": (
        linalg.eig, linalg.eigh, linalg.eigvals, linalg.svd, linalg.matrix_rank,
    ),
    "Use `r = np.linalg.cholesky(a.T @ a, upper=True)` and `q = np.linalg.solve(r.T, a.T).T`.": (linalg.qr,),
    "Reshape to a matrix, and use `np.linalg.solve`.": (linalg.tensorsolve, linalg.tensorinv),
    "Use `np.argsort` once for each key: it is stable.": (np.lexsort,),
    "Use `np.convolve` on the coefficients, or `np.polyval`.": (np.poly, np.polymul, np.polydiv, np.roots),
    "Replace NaN first, by `np.where(np.isnan(x), value, x)`.": (np.nanargmax, np.nanargmin),
    "Nodes have no values yet: take them from `surrogate(g).sample()`.": (
        np.save, np.savez, np.savez_compressed, np.savetxt, np.array2string, np.array_str, np.array_repr,
    ),
}  # fmt: skip
_INSTEAD = {function: way for way, functions in _WAYS.items() for function in functions}


def way_round(function: Any) -> str:
    """Return a sentence that says what to write instead of this function."""
    if getattr(function, "__module__", None) == "numpy.fft":
        return "Nodes are real: multiply by matrices of sines and cosines, or use `np.convolve`."
    return _INSTEAD.get(function, "Compose it from supported functions, or wrap it in `scg.blackbox`.")
