"""Hands autograd a loss whose derivatives the compiled programs supply."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from autograd.extend import defvjp_argnum, defvjp_argnums, primitive
from autograd.tracer import getval

from scg.errors import BiasError

Curvature = Callable[[dict[str, Any]], Mapping[str, np.ndarray]]  # the Hessian times a vector


def traced_loss(
    params: Mapping[str, Any], value: Any, gradient: Mapping[str, np.ndarray], curvature: Curvature | None
) -> Any:
    """Return `value` as a function of `params` that autograd can differentiate, twice if there is a `curvature`.

    `params` may hold autograd's boxes. One that is not in `gradient` has derivatives of zero.
    """

    def known(results: Mapping[str, np.ndarray], k: int) -> np.ndarray:
        name = list(params)[k]
        return results[name] if name in results else np.zeros(np.shape(getval(params[name])), value.dtype)

    def derivative(k: int, *args: Any) -> Any:
        """Return the gradient in parameter k, as a value that autograd can try to differentiate again."""
        return _derivative(*args, value=known(gradient, k), pull_back=functools.partial(second, list(params)[k]))

    def second(name: str, argnums: Sequence[int], args: Sequence[Any], g: Any) -> list[Any]:
        """Pull the cotangent g of one parameter's gradient back, by a Hessian-vector product."""
        if curvature is None:
            _refuse(1)
        product = curvature({name: getval(g)}) if name in gradient else {}
        return [_product(g, *args, value=known(product, k)) for k in argnums]

    return _loss(*params.values(), value=value, derivative=derivative)


def _refuse(order: int) -> NoReturn:
    """Refuse a derivative beyond `order`, which would be biased."""
    remedy = " Pass `order=2` for second derivatives." * (order == 1)
    raise BiasError(f"L has unbiased derivatives up to order {order}. One more would be biased.{remedy}")


def _known_value() -> Any:
    """Make an autograd primitive that returns its `value` keyword, and only records what that depends on."""
    return primitive(lambda *args, value, **rules: value)


_loss, _derivative, _product = _known_value(), _known_value(), _known_value()
defvjp_argnum(_loss, lambda k, ans, args, rules: lambda g: g * rules["derivative"](k, *args))
defvjp_argnums(_derivative, lambda argnums, ans, args, rules: lambda g: rules["pull_back"](argnums, args, g))
defvjp_argnum(_product, lambda *_: lambda g: _refuse(2))
