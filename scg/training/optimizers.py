"""Optimisers. They hold no state of their own, so one can serve many runs, or a loop of the user's."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from scg.errors import GraphError

Arrays = dict[str, np.ndarray]


class State(NamedTuple):
    step: int
    moments: dict[str, tuple[np.ndarray, ...]]


@dataclass(frozen=True)
class Optimizer:
    """`learning_rate` is a number, or a function of the step, which counts from 0."""

    learning_rate: float | Callable[[int], float] = 1e-2

    def init(self, params: Mapping[str, Any]) -> State:
        return State(0, {name: self._start(np.asarray(value) * 0.0) for name, value in params.items()})

    def update(self, params: Mapping[str, Any], grads: Mapping[str, Any], state: State) -> tuple[Arrays, State]:
        """The parameters after one step down the gradient, and the new state. The arguments stay as they are."""
        rate = self.learning_rate(state.step) if callable(self.learning_rate) else self.learning_rate
        if not 0 <= rate < math.inf:
            raise GraphError(f"The learning rate must be finite and not negative, but is {rate} at step {state.step}.")
        new, moments = dict(params), dict(state.moments)
        for name, gradient in grads.items():
            change, moments[name] = self._change(np.asarray(gradient), moments[name], float(rate), state.step + 1)
            new[name] = np.asarray(params[name] - change)
        return new, State(state.step + 1, moments)

    def _start(self, zeros: np.ndarray) -> tuple[np.ndarray, ...]:
        raise NotImplementedError

    def _change(self, gradient: Any, moments: Any, rate: float, count: int) -> tuple[Any, tuple[Any, ...]]:
        raise NotImplementedError

    def _check_decays(self, **decays: float) -> None:
        for name, decay in decays.items():
            if not 0 <= decay < 1:
                raise GraphError(f"`{name}` of {type(self).__name__} must be in [0, 1), but is {decay}.")


@dataclass(frozen=True)
class SGD(Optimizer):
    momentum: float = 0.0

    def __post_init__(self) -> None:
        self._check_decays(momentum=self.momentum)

    def _start(self, zeros: np.ndarray) -> tuple[np.ndarray, ...]:
        return (zeros,)

    def _change(self, gradient: Any, moments: Any, rate: float, count: int) -> tuple[Any, tuple[Any, ...]]:
        velocity = self.momentum * moments[0] + gradient if self.momentum else gradient
        return rate * velocity, (velocity,)


@dataclass(frozen=True)
class Adam(Optimizer):
    """Kingma and Ba (2015)."""

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    def __post_init__(self) -> None:
        self._check_decays(beta1=self.beta1, beta2=self.beta2)

    def _start(self, zeros: np.ndarray) -> tuple[np.ndarray, ...]:
        return zeros, zeros

    def _change(self, gradient: Any, moments: Any, rate: float, count: int) -> tuple[Any, tuple[Any, ...]]:
        mean = self.beta1 * moments[0] + (1 - self.beta1) * gradient
        square = self.beta2 * moments[1] + (1 - self.beta2) * gradient * gradient
        # Both start at zero. The corrections for that go into the scalars, which saves passes over the arrays.
        unbias = math.sqrt(1 - self.beta2**count)
        return rate * unbias / (1 - self.beta1**count) * mean / (np.sqrt(square) + self.epsilon * unbias), (
            mean,
            square,
        )
