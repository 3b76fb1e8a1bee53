"""Calls NumPy from inside a jitted program.

`jax.pure_callback` will not do. It copies its arguments on XLA's own threads, and so hangs once all of those are in
callbacks: with a large array on one core, every time. It also narrows 64-bit types on those threads.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

OnArrays = Callable[..., Sequence[np.ndarray]]

_CALLBACK = Primitive("scg_callback")
_CALLBACK.multiple_results = True
_CALLBACK.def_abstract_eval(lambda *args, types, **_: types)


def callback(function: OnArrays, like: Sequence[Any], *args: jax.Array, elementwise: bool = False) -> list[jax.Array]:
    """Trace a call of `function(*args)` on the host, whose results are `like` these in shape and dtype.

    Under `vmap`, an `elementwise` function is called once for the whole batch, and any other once for each row.
    """

    def as_bytes(*values: np.ndarray) -> list[np.ndarray]:  # which JAX does not narrow
        with np.errstate(all="ignore"):
            return [np.array(np.asarray(x, e.dtype)[..., None]).view(np.uint8) for x, e in zip(function(*values), like)]

    types = tuple(ShapedArray((*e.shape, e.dtype.itemsize), np.dtype(np.uint8)) for e in like)
    results = _CALLBACK.bind(*args, function=as_bytes, types=types, elementwise=elementwise)
    return [x[..., 0] != 0 if e.dtype == bool else lax.bitcast_convert_type(x, e.dtype) for x, e in zip(results, like)]


def _lower(context: mlir.LoweringRuleContext, *args: Any, function: OnArrays, **_: Any) -> Any:
    types: Any = context.avals_in, context.avals_out
    return mlir.emit_python_callback(context, function, None, args, *types, has_side_effect=False)[0]


def _batch(
    args: Sequence[jax.Array], axes: Sequence[Any], function: OnArrays, types: Sequence[ShapedArray], elementwise: bool
) -> tuple[Any, list[int]]:
    def row_by_row(*values: np.ndarray) -> list[np.ndarray]:
        return [np.stack(rows) for rows in zip(*map(function, *values))]

    size = next(x.shape[axis] for x, axis in zip(args, axes) if axis is not None)
    results = _CALLBACK.bind(
        *(batching.bdim_at_front(x, axis, size) for x, axis in zip(args, axes)),
        function=function if elementwise else row_by_row,
        types=tuple(ShapedArray((size, *t.shape), t.dtype) for t in types),
        elementwise=elementwise,
    )
    return results, [0] * len(types)


mlir.register_lowering(_CALLBACK, _lower, cacheable=False)
batching.primitive_batchers[_CALLBACK] = _batch
