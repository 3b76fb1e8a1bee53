"""Distributions on the real line."""

import math
from typing import Any

import numpy as np
from scipy import special

from scg.distributions.base import Distribution, as_float
from scg.ir.expr import Array, Expr, Shape
from scg.ir.interval import POSITIVE
from scg.ir.noise import Noise

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Normal(Distribution):
    pathwise = True

    def __init__(self, loc: Array, scale: Array) -> None:
        self.loc = self.argument("loc", loc)
        self.scale = self.argument("scale", scale, POSITIVE)

    def draw(self, noise: Noise, shape: Shape) -> Expr:
        return self.loc + self.scale * noise.normal(shape)

    def log_density(self, value: Array) -> Array:
        return -0.5 * np.square((value - self.loc) / self.scale) - (np.log(self.scale) + _LOG_SQRT_2PI)

    @property
    def mean(self) -> Any:
        return self._filled(self.loc)

    @property
    def variance(self) -> Any:
        return self._filled(np.square(self.scale))

    def entropy(self) -> Any:
        return self._filled(np.log(self.scale) + (0.5 + _LOG_SQRT_2PI))

    def cdf(self, value: Array) -> Any:
        return special.ndtr((as_float(value) - self.loc) / self.scale)

    def icdf(self, value: Array) -> Any:
        return self.loc + self.scale * special.ndtri(as_float(value))


class Uniform(Distribution):
    pathwise = True

    def __init__(self, low: Array, high: Array) -> None:
        self.low, self.high = self.argument("low", low), self.argument("high", high)
        self.width = self.require("`high - low`", self.high - self.low, POSITIVE)

    def draw(self, noise: Noise, shape: Shape) -> Expr:
        return self.icdf(noise.uniform(shape))

    def log_density(self, value: Array) -> Array:
        return -np.log(self.width) + 0 * np.clip(value, 0, 1)  # a NaN value stays NaN

    def bounds(self) -> tuple[Array, Array]:
        return self.low, self.high

    @property
    def mean(self) -> Any:
        return self.low + 0.5 * self.width

    @property
    def variance(self) -> Any:
        return np.square(self.width) / 12

    def entropy(self) -> Any:
        return np.log(self.width)

    def cdf(self, value: Array) -> Any:
        return np.clip((as_float(value) - self.low) / self.width, 0.0, 1.0)

    def icdf(self, value: Array) -> Any:
        return self.low + self.width * as_float(value)


class Exponential(Distribution):
    pathwise = True

    def __init__(self, rate: Array) -> None:
        self.rate = self.argument("rate", rate, POSITIVE)

    def draw(self, noise: Noise, shape: Shape) -> Expr:
        return -np.log(noise.uniform(shape)) / self.rate

    def log_density(self, value: Array) -> Array:
        return np.log(self.rate) - self.rate * value

    def bounds(self) -> tuple[Array, Array]:
        return 0.0, np.inf

    @property
    def mean(self) -> Any:
        return 1 / self.rate

    @property
    def variance(self) -> Any:
        return np.square(1 / self.rate)

    def entropy(self) -> Any:
        return 1 - np.log(self.rate)

    def cdf(self, value: Array) -> Any:
        return -np.expm1(-self.rate * np.maximum(as_float(value), 0.0))

    def icdf(self, value: Array) -> Any:
        return -np.log1p(-as_float(value)) / self.rate
