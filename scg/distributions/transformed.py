"""A distribution passed through invertible elementwise functions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from scg.distributions.base import Distribution, TwoTailed, as_float, is_infinite
from scg.distributions.degenerate import any_of, nonstructural_zero_guards
from scg.errors import GraphError
from scg.ir.decompose.formulas import quiet, smooth, standardised
from scg.ir.expr import Array, Expr, Shape
from scg.ir.interval import POSITIVE
from scg.ir.ops.elementwise import sigmoid, softplus, where
from scg.ir.ops.noise import Noise
from scg.ir.ops.shapes import broadcast_shapes


class Transform:
    """An invertible elementwise function y = f(x). It increases, except where `direction` is negative."""

    direction: Array = 1.0

    def __call__(self, x: Array) -> Any:
        """Return y = f(x).

        Args:
            x: A node or a plain array.
        """
        raise NotImplementedError

    def inv(self, y: Array) -> Any:
        """Return the x for which f(x) = y.

        Args:
            y: A node or a plain array, within the range of f.
        """
        raise NotImplementedError

    def log_abs_det_jacobian(self, x: Array, y: Array = None) -> Any:
        """Return log |dy / dx| for each element.

        Args:
            x: The point before the transform.
            y: Ignored. It is accepted as in `torch.distributions`.
        """
        raise NotImplementedError


def _log_magnitude(x: Array) -> Array:
    return np.log(np.abs(x))


class AffineTransform(Transform):
    """The map y = loc + scale · x of the real line onto itself, with |dy / dx| = |scale|.

    Args:
        loc: The shift.
        scale: The factor. It may be negative, but not 0.
    """

    def __init__(self, loc: Array, scale: Array) -> None:
        self.loc, self.scale = as_float(loc), as_float(scale)
        self.direction = self.scale

    def __call__(self, x: Array) -> Any:
        return self.loc + self.scale * x

    def inv(self, y: Array) -> Any:
        return standardised(y, self.loc, self.scale)

    def log_abs_det_jacobian(self, x: Array, y: Array = None) -> Any:
        return smooth(_log_magnitude)(self.scale)


class ExpTransform(Transform):
    """The map y = exp(x) of the real line onto y > 0, with dy / dx = y. It takes no arguments."""

    def __call__(self, x: Array) -> Any:
        return np.exp(x)

    def inv(self, y: Array) -> Any:
        return np.log(y)

    def log_abs_det_jacobian(self, x: Array, y: Array = None) -> Any:
        return x


class SigmoidTransform(Transform):
    """The map y = 1 / (1 + exp(−x)) of the real line onto (0, 1), with dy / dx = y (1 − y). It takes no arguments."""

    def __call__(self, x: Array) -> Any:
        return sigmoid(x)

    def inv(self, y: Array) -> Any:
        return special.logit(y)

    def log_abs_det_jacobian(self, x: Array, y: Array = None) -> Any:
        return -softplus(x) - softplus(-x)


class TanhTransform(Transform):
    """The map y = tanh(x) of the real line onto (−1, 1), with dy / dx = 1 − y². It takes no arguments."""

    def __call__(self, x: Array) -> Any:
        return np.tanh(x)

    def inv(self, y: Array) -> Any:
        return np.arctanh(y)

    def log_abs_det_jacobian(self, x: Array, y: Array = None) -> Any:
        return math.log(4) - softplus(2 * x) - softplus(-2 * x)


@smooth
def _change_of_variables(log_density: Array, log_jacobian: Array) -> Array:
    """Return log_density − log_jacobian, or −∞ where the first is: at an end of the support, both may be infinite."""
    return where(log_density == -np.inf, log_density, log_density - log_jacobian)


@smooth
def _by_direction(direction: Array, rising: Array, falling: Array) -> Array:
    """Return `rising` where the transform increases, and `falling` where it decreases."""
    return where(direction > 0, rising, falling)


class TransformedDistribution(TwoTailed):
    """The distribution of y = f(x), for an invertible elementwise f and x from a continuous base distribution.

    Density: p(x) / |f′(x)| at x = f⁻¹(y), on the image of the base's support.

    `log_prob` of a draw reuses its x, so it stays precise where y has saturated. The mean, the variance and the
    entropy have closed forms only if all the transforms are affine.

    Args:
        base_distribution: The distribution p of x. If its events are vectors, their support must be unbounded.
        transforms: A transform, or a list of them that are applied in order: `AffineTransform`, `ExpTransform`,
            `SigmoidTransform` or `TanhTransform`.

    Example:
        >>> d = scg.TransformedDistribution(scg.Normal(0.0, 1.0), [scg.TanhTransform(), scg.AffineTransform(1.0, 2.0)])
        >>> [float(end) for end in d.bounds()], float(d.cdf(1.0))
        ([-1.0, 3.0], 0.5)
    """

    def __init__(self, base_distribution: Distribution, transforms: Transform | Sequence[Transform]) -> None:
        self.adopt(base_distribution)
        base = self.base_dist = base_distribution
        self.transforms: list[Any] = list(transforms) if isinstance(transforms, list | tuple) else [transforms]
        if not all(isinstance(t, Transform) for t in self.transforms):
            raise GraphError(f"A transform is an object such as `scg.TanhTransform()`: got {transforms!r}.")
        if base.discrete or (base.event_shape and not all(map(is_infinite, base.bounds()))):
            raise GraphError(f"{base} has no density to transform. Apply the function to its draw instead.")
        shape = base.batch_shape + base.event_shape
        for t in self._affine:
            self.require("The size of `scale` in an AffineTransform", np.abs(t.scale), POSITIVE)
            shape = broadcast_shapes(shape, t.loc.shape, t.scale.shape)
        batch_ndim = len(shape) - len(base.event_shape)
        if shape[batch_ndim:] != base.event_shape:
            raise GraphError(f"An AffineTransform of shape {shape} does not fit {base}.")
        self.batch_shape, self.event_shape = shape[:batch_ndim], base.event_shape
        self.dispersions = base.dispersions
        self.regular_at_ends = len(self._affine) == len(self.transforms) and base.regular_at_ends

    @property
    def pathwise(self) -> bool:
        return self.base_dist.pathwise

    @property
    def _affine(self) -> list[AffineTransform]:
        return [t for t in self.transforms if isinstance(t, AffineTransform)]

    @property
    def _direction(self) -> Array:
        return math.prod(t.direction for t in self.transforms)

    def _forward(self, x: Array) -> Array:
        for transform in self.transforms:
            x = transform(x)
        return x

    def _backward(self, y: Array) -> tuple[Array, Array]:
        """Return the value before the transforms, and log |dy / dx| for each element."""
        log_jacobian = np.zeros(self.event_shape)
        for transform in reversed(self.transforms):
            y = transform.inv(y)
            log_jacobian = log_jacobian + transform.log_abs_det_jacobian(y)
        return y, log_jacobian

    def draw(self, noise: Noise, shape: Shape) -> Array:
        return self._forward(self.base_dist.draw(noise, shape))

    def log_density(self, value: Array) -> Array:
        x, log_jacobian = self._backward(value)
        log_jacobian = self._mask_point_masses(value, log_jacobian).sum(self.event_axes)
        return _change_of_variables(self.base_dist.log_density(x), log_jacobian)

    def _location(self) -> Array:
        return self._forward(self.base_dist._location())

    def outside(self, value: Array) -> Array:
        """Test the bounds, and also the base's own support, which may have gaps as a mixture's does."""
        beyond = super().outside(value)
        if type(self.base_dist).outside is Distribution.outside:
            return beyond
        return any_of([beyond, self.base_dist.outside(self._backward(value)[0])])

    def vanishing_probabilities(self) -> tuple[Array, ...]:
        shifts = (p for x in self.dispersions for t in self._affine for p in nonstructural_zero_guards(x, t.loc))
        return *self.base_dist.vanishing_probabilities(), *self._location_guards(), *shifts

    @quiet
    def bounds(self) -> tuple[Array, Array]:
        low, high = self.base_dist.bounds()
        for t in self.transforms:
            if not (isinstance(t, AffineTransform) and is_infinite(low) and is_infinite(high)):
                ends = _image(t, low), _image(t, high)
                low, high = (
                    _by_direction(t.direction, *pair) if t in self._affine else pair[0] for pair in (ends, ends[::-1])
                )
        return low, high

    def _require_affine(self, what: str) -> None:
        if len(self._affine) < len(self.transforms):
            self._raise_no_closed_form(what)

    def _mean(self) -> Array:
        self._require_affine("mean")
        return self._forward(self.base_dist.mean)

    def _variance(self) -> Array:
        self._require_affine("variance")
        return self.base_dist.variance * np.square(self._direction)

    def _entropy(self) -> Array:
        self._require_affine("entropy")
        return self.base_dist.entropy() + self._backward(0.0)[1].sum(self.event_axes)

    def _tail(self, value: Array, upper: bool, log: bool = False) -> Array:
        x, direction = self._backward(value)[0], self._direction
        if not isinstance(direction, Expr) and np.all(direction > 0):
            return self.base_dist.plain_tail(x, upper, log)
        return _by_direction(
            direction, self.base_dist.plain_tail(x, upper, log), self.base_dist.plain_tail(x, not upper, log)
        )

    def _log_tail(self, value: Array, upper: bool) -> Array:
        return self._tail(value, upper, log=True)

    def _icdf(self, u: Array) -> Array:
        return self._forward(self.base_dist.icdf(_by_direction(self._direction, u, 1 - u)))


def _image(transform: Transform, end: Array) -> Array:
    """Map an end of a support, in a form that shows the bias check that `loc` cannot move ±∞, nor `scale` 0."""
    if isinstance(transform, AffineTransform) and is_infinite(end):
        return _by_direction(transform.scale, end, -end)
    if isinstance(transform, AffineTransform) and not isinstance(end, Expr) and not np.any(end):
        return transform.loc + end
    return transform(end)
