"""How an expression looks like an array to Python and NumPy, and what it must refuse."""

import functools
import inspect
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from scg._utils.labels import labels_of, note_pairing
from scg.errors import GraphError
from scg.ir.unsupported import way_round

# NumPy's and SciPy's functions, and their versions for expressions.
HANDLERS: dict[Any, Callable[..., Any]] = {}

_NO_OUT = "Nodes never change, so `out=` and `array += node` cannot work. Write `x = x + y`."
# NumPy's keywords that concern only how an array is stored.
_ABOUT_MEMORY = frozenset({"copy", "subok", "device", "overwrite_input"})


def handles(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register the decorated function as what these NumPy or SciPy functions do on expressions."""

    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def call_on_nodes(function: Any, args: Any, kwargs: dict[str, Any], name: str | None = None) -> Any:
    """Call the handler of a NumPy function, and turn its failures into errors that name that function."""
    name, handler = name or function.__name__, HANDLERS.get(function)
    if handler is None:
        raise GraphError(f"`{name}` does not work on nodes. {way_round(function)}")
    if kwargs.pop("out", None) is not None:
        raise GraphError(_NO_OUT)
    try:
        return handler(*args, **kwargs)
    except GraphError:
        raise
    except (TypeError, ValueError, IndexError, ZeroDivisionError, MemoryError) as error:  # from NumPy's own checks
        if keyword := re.search(r"unexpected keyword argument '(\w+)'", str(error)):
            way = "`np.where(mask, result, other)`" if keyword[1] == "where" else "other functions"
            raise GraphError(f"`{name}` on a node does not take `{keyword[1]}=`. Get its effect by {way}.") from None
        reason = re.sub(r"^[\w.<>]+\(\) ", "", str(error))  # without the name of our handler
        raise GraphError(f"`{name}` on a node: {reason}") from error


@functools.cache
def _signature(function: Any) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except ValueError:  # a function in C, before NumPy 2.4
        return None


def _in_one_form(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Pass required arguments by position and optional ones by name, so a handler lists only what it supports."""
    signature = _signature(function)
    if signature is None:
        return args, kwargs
    positional: list[Any] = []
    named: dict[str, Any] = {}
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        parameter = signature.parameters[name]
        if parameter.kind is parameter.VAR_POSITIONAL:
            positional += value
        elif parameter.kind is parameter.VAR_KEYWORD:
            named |= value
        elif parameter.default is parameter.empty or parameter.kind is parameter.POSITIONAL_ONLY:
            positional.append(value)
        elif value is not parameter.default and name not in _ABOUT_MEMORY:
            named[name] = value
    return positional, named


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(self, *args, **kwargs)


def _refused(name: str, instead: str) -> Callable[..., NoReturn]:
    def method(*args: Any, **kwargs: Any) -> NoReturn:
        raise GraphError(f"`x.{name}()` does not work on nodes. {instead}")

    return method


class ArrayProtocol(NDArrayOperatorsMixin):
    """The operators and methods of a NumPy array, each forwarded to the handler of its NumPy function."""

    __slots__ = ()
    shape: tuple[int, ...]
    __pandas_priority__ = 5000  # `series * node` is ours, not pandas's

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if method == "__call__":
            return call_on_nodes(ufunc, args, kwargs)
        return call_on_nodes(getattr(np.ufunc, method), (ufunc, *args), kwargs, f"{ufunc.__name__}.{method}")

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return call_on_nodes(function, *_in_one_form(function, args, kwargs))

    # `x += y` rebinds x.
    __iadd__, __isub__, __imul__ = _method(np.add), _method(np.subtract), _method(np.multiply)
    __itruediv__, __ifloordiv__, __imod__ = _method(np.divide), _method(np.floor_divide), _method(np.mod)
    __ipow__, __imatmul__ = _method(np.power), _method(np.matmul)
    __iand__, __ior__, __ixor__ = _method(np.bitwise_and), _method(np.bitwise_or), _method(np.bitwise_xor)
    __ilshift__, __irshift__ = _method(np.left_shift), _method(np.right_shift)

    sum, mean, prod, cumsum = _method(np.sum), _method(np.mean), _method(np.prod), _method(np.cumsum)
    max, min, argmax, argmin = _method(np.max), _method(np.min), _method(np.argmax), _method(np.argmin)
    var, std, any, all = _method(np.var), _method(np.std), _method(np.any), _method(np.all)
    ravel, flatten, squeeze = _method(np.ravel), _method(np.ravel), _method(np.squeeze)
    swapaxes, take, repeat = _method(np.swapaxes), _method(np.take), _method(np.repeat)
    dot, round, copy, choose = _method(np.dot), _method(np.round), _method(np.copy), _method(np.choose)
    cumprod, diagonal, trace = _method(np.cumprod), _method(np.diagonal), _method(np.trace)
    argsort, argpartition, searchsorted = _method(np.argsort), _method(np.argpartition), _method(np.searchsorted)
    conj, conjugate, nonzero = _method(np.conjugate), _method(np.conjugate), _method(np.nonzero)
    sort = _refused("sort", "Nodes never change: write `x = np.sort(x)`.")
    partition = _refused("partition", "Nodes never change: write `x = np.partition(x, k)`.")
    fill = _refused("fill", "Nodes never change: write `x = np.full_like(x, value)`.")
    resize = _refused("resize", "Nodes never change: write `x = np.resize(x, shape)`.")
    put, view = _refused("put", way_round(np.put)), _refused("view", "Use `x.reshape` or `x.astype`.")
    __round__ = round
    T = property(_method(np.transpose))
    mT = property(_method(np.matrix_transpose))
    real, imag, flat = property(_method(np.real)), property(_method(np.imag)), property(_method(np.ravel))

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Any:
        return call_on_nodes(np.clip, (self, min, max), {"out": out})

    def compress(self, condition: Any, axis: int | None = None, out: Any = None) -> Any:
        return call_on_nodes(np.compress, (condition, self, axis), {"out": out})

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return call_on_nodes(np.astype, (self, dtype), {})

    def reshape(self, *shape: Any, order: str = "C") -> Any:
        return call_on_nodes(np.reshape, (self, shape[0] if len(shape) == 1 else shape, order), {})

    def transpose(self, *axes: Any) -> Any:
        return call_on_nodes(np.transpose, (self, axes[0] if len(axes) == 1 else axes or None), {})

    def __getitem__(self, index: Any) -> Any:
        result = call_on_nodes(operator.getitem, (self, index), {})
        if not isinstance(index, ArrayProtocol) and (labels := labels_of(index)) and np.asarray(index).dtype == bool:
            note_pairing(self, labels)
        return result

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
            "`np.array([a, b])`, `scg.take(table, node)` for `table[node]`, `np.broadcast_to(node, shape)` for "
            "`np.full(shape, node)`, scg's distributions for `scipy.stats`, `scg.logsumexp` or `scg.softmax` for "
            "SciPy's, and `frame.to_numpy() @ node` for `frame @ node`. Other code can run in `scg.blackbox`."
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

    item = tolist = tobytes = __float__

    def __index__(self) -> NoReturn:
        raise GraphError(
            f"{self!r} has no value yet, so it cannot become a Python integer. "
            "Use `scg.take(table, node)` for `table[node]`, and `node.astype(int)` for `int(node)`."
        )
