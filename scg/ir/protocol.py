"""How an expression looks like an array to Python and NumPy, and what it must refuse."""

import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from scg.errors import GraphError

# NumPy's and SciPy's functions, and their versions for expressions.
HANDLERS: dict[Any, Callable[..., Any]] = {}

_INSTEAD: dict[Any, str] = {
    np.copyto: "Nodes never change: use `np.where(mask, new, old)`.",
    np.put: "Nodes never change: use `np.where(mask, new, old)`.",
    np.putmask: "Nodes never change: use `np.where(mask, new, old)`.",
    np.nonzero: "Shapes are static: keep the mask, and use `np.where(mask, x, 0)`.",
}
_NO_OUT = "Nodes never change, so `out=` and `array += node` cannot work. Write `x = x + y`."
_UFUNC_METHODS: dict[tuple[np.ufunc, str], Callable[..., Any]] = {
    (np.add, "reduce"): np.sum,
    (np.multiply, "reduce"): np.prod,
    (np.maximum, "reduce"): np.max,
    (np.minimum, "reduce"): np.min,
    (np.add, "accumulate"): np.cumsum,
}


def handles(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def call_on_nodes(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    handler = HANDLERS.get(function)
    if handler is None:
        instead = _INSTEAD.get(function, "Compose it from supported functions, or wrap it in `scg.blackbox`.")
        raise GraphError(f"`{function.__name__}` does not work on nodes. {instead}")
    if kwargs.pop("out", None) is not None:
        raise GraphError(_NO_OUT)
    try:
        return handler(*args, **kwargs)
    except GraphError:
        raise
    except (TypeError, ValueError, IndexError) as error:  # NumPy's own checks of axes, shapes and keywords
        reason = re.sub(r"^[\w.<>]+\(\) ", "", str(error))  # without the name of our handler
        raise GraphError(f"`{function.__name__}` on a node: {reason}") from error


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(self, *args, **kwargs)


class ArrayProtocol(NDArrayOperatorsMixin):
    __slots__ = ()
    shape: tuple[int, ...]
    __pandas_priority__ = 5000  # `series * node` is ours, not pandas's

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "__call__":
            return call_on_nodes(ufunc, args, kwargs)
        if (ufunc, method) in _UFUNC_METHODS:
            return _UFUNC_METHODS[ufunc, method](*args, **{"axis": 0, **kwargs})
        instead = "Sum `scg.one_hot(index, n) * value` instead." if method == "at" else "Use broadcasting."
        raise GraphError(f"`{ufunc.__name__}.{method}` does not work on nodes. {instead}")

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return call_on_nodes(function, args, kwargs)

    # `x += y` rebinds x.
    __iadd__, __isub__, __imul__ = _method(np.add), _method(np.subtract), _method(np.multiply)
    __itruediv__, __ifloordiv__, __imod__ = _method(np.divide), _method(np.floor_divide), _method(np.mod)
    __ipow__, __imatmul__ = _method(np.power), _method(np.matmul)
    __iand__, __ior__, __ixor__ = _method(np.bitwise_and), _method(np.bitwise_or), _method(np.bitwise_xor)

    sum, mean, prod, cumsum = _method(np.sum), _method(np.mean), _method(np.prod), _method(np.cumsum)
    max, min, argmax, argmin = _method(np.max), _method(np.min), _method(np.argmax), _method(np.argmin)
    var, std, any, all = _method(np.var), _method(np.std), _method(np.any), _method(np.all)
    ravel, flatten, squeeze = _method(np.ravel), _method(np.ravel), _method(np.squeeze)
    swapaxes, take, repeat = _method(np.swapaxes), _method(np.take), _method(np.repeat)
    dot, clip, round, copy = _method(np.dot), _method(np.clip), _method(np.round), _method(np.copy)
    __round__ = round
    T = property(_method(np.transpose))
    mT = property(_method(np.matrix_transpose))

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return call_on_nodes(np.astype, (self, dtype), {})

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        return call_on_nodes(np.reshape, (self, shape[0] if len(shape) == 1 else shape, order), {})

    def transpose(self, *axes: Any) -> Any:
        return call_on_nodes(np.transpose, (self, axes[0] if len(axes) == 1 else axes or None), {})

    def __getitem__(self, index: Any) -> Any:
        return call_on_nodes(operator.getitem, (self, index), {})

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar node has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise GraphError(
            "Nodes never change, so `x[i] = y` cannot work. "
            "Use `np.where(np.arange(len(x)) == i, y, x)`, or `scg.array` on a list of the parts."
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise GraphError(
            f"{self!r} has no value yet, so it cannot become a NumPy array. Write `scg.array([a, b])` for "
            "`np.array([a, b])`, `scg.take(table, node)` for `table[node]`, scg's distributions for "
            "`scipy.stats`, `scg.logsumexp` or `scg.softmax` for SciPy's, and `frame.to_numpy() @ node` for "
            "`frame @ node`. Other code can run in `scg.blackbox`."
        )

    def __bool__(self) -> NoReturn:
        raise GraphError(
            f"{self!r} has no value yet, so `if`, `and`, `or`, `not`, `max` and `min` cannot test it. "
            "Use `np.where(condition, a, b)`, `&`, `|`, `~`, `np.maximum` or `np.minimum`."
        )

    def __float__(self) -> NoReturn:
        raise GraphError(
            f"{self!r} has no value yet, so it cannot become a Python number. Use `node.astype(float)`, "
            "NumPy's functions for those of `math`, or `surrogate(g).sample()` to see values."
        )

    item = tolist = __float__

    def __index__(self) -> NoReturn:
        raise GraphError(
            f"{self!r} has no value yet, so it cannot become a Python integer. "
            "Use `scg.take(table, node)` for `table[node]`, and `node.astype(int)` for `int(node)`."
        )
