"""Optimisers. They hold no state of their own, so one can serve many runs, or a loop of the user's.

Like constraints, they are written in NumPy, so that one formula serves twice: `update` runs it on arrays, and `fit`
traces it on nodes and compiles it for the surrogate's back end.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from scg.errors import GraphError, NumericalError
from scg.ir.expr import Array

Arrays = dict[str, np.ndarray]


class State(NamedTuple):
    """What an optimiser remembers between updates.

    Attributes:
        step: The number of updates so far.
        moments: The running averages of each parameter's gradient, by the parameter's name.
    """

    step: int
    moments: dict[str, tuple[np.ndarray, ...]]


def _decayed(average: Array, decay: float) -> Array:
    """Return `decay * average`, with subnormal numbers flushed to zero.

    Where a gradient stays zero, its average would otherwise come to rest on one, and arithmetic on those is slow.
    """
    return np.where(np.abs(average) < np.finfo(average.dtype).tiny, 0, decay * average)


def overflowed(old: Array, new: Array) -> Array:
    """Return which elements were finite and no longer are. A parameter may hold −∞ from the start, as a mask."""
    return (np.abs(old) < np.inf) & ~(np.abs(new) < np.inf)


def overflow_error(name: str) -> NumericalError:
    return NumericalError(
        f"The optimiser's update of param {name!r} is not finite. "
        "Lower the learning rate, scale the costs down, or set `clip_norm=` in `fit`."
    )


@dataclass(frozen=True)
class Optimizer:
    """A first-order update rule. A subclass sets `moments`, and defines `change` and perhaps `rates`.

    Attributes:
        learning_rate: A number, or a function of the step, which counts from 0.
        moments: How many arrays of state the rule keeps for each parameter.
    """

    learning_rate: float | Callable[[int], float] = 1e-2
    moments: ClassVar[int]

    def init(self, params: Mapping[str, Any]) -> State:
        """Return the state before the first update, for a training loop of your own.

        Args:
            params: The parameters' values, by name.
        """
        zeros = {name: np.zeros(np.shape(x), np.result_type(np.asarray(x), 0.0)) for name, x in params.items()}
        return State(0, {name: (x,) * self.moments for name, x in zeros.items()})

    def update(self, params: Mapping[str, Any], grads: Mapping[str, Any], state: State) -> tuple[Arrays, State]:
        """Take one step down the gradient. It changes no argument, and knows nothing of constraints.

        Args:
            params: The parameters' values, by name.
            grads: The gradient, by name. A parameter that it leaves out stays as it is.
            state: What `init` or the last `update` returned.

        Returns:
            The new parameters and the new state.

        Raises:
            NumericalError: If a parameter or a moment stops being finite.
        """
        rates = [float(x) for x in self.rates(self.rate_at(state.step), state.step + 1)]
        new, moments = dict(params), dict(state.moments)
        for name, gradient in grads.items():
            with np.errstate(all="ignore"):
                change, moments[name] = self.change(np.asarray(gradient), moments[name], *rates)
                new[name] = np.asarray(params[name] - change)
            # An infinite moment would silently hold its parameter still for ever.
            for before, after in zip((params[name], *state.moments[name]), (new[name], *moments[name])):
                if not np.isfinite(after).all() and overflowed(before, after).any():
                    raise overflow_error(name)
        return new, State(state.step + 1, moments)

    def rate_at(self, step: int) -> float:
        """Return the learning rate at a step, and refuse one that is negative or not finite."""
        rate = self.learning_rate(step) if callable(self.learning_rate) else self.learning_rate
        try:
            if 0 <= rate < math.inf:
                return float(rate)
        except (TypeError, ValueError):
            pass
        raise GraphError(f"The learning rate must be a finite number, not negative, but is {rate!r} at step {step}.")

    def rates(self, rate: Array, count: Array) -> Sequence[Array]:
        """Return the scalars that `change` takes, given the learning rate and the update's number, from 1."""
        return (rate,)

    def change(self, gradient: Array, moments: Sequence[Array], *rates: Array) -> tuple[Array, tuple[Array, ...]]:
        """Return what to subtract from one parameter, and its new moments. It must work on nodes too."""
        raise NotImplementedError

    def _check_decays(self, **decays: float) -> None:
        for name, decay in decays.items():
            if not 0 <= decay < 1:
                raise GraphError(f"`{name}` of {type(self).__name__} must be in [0, 1), but is {decay}.")


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent: v ← momentum · v + gradient, then θ ← θ − learning_rate · v.

    Args:
        learning_rate: A number, or a function of the step, which counts from 0.
        momentum: The fraction of the velocity v that each step keeps, in [0, 1).
    """

    momentum: float = 0.0
    moments = 1

    def __post_init__(self) -> None:
        self._check_decays(momentum=self.momentum)

    def change(self, gradient: Array, moments: Sequence[Array], *rates: Array) -> tuple[Array, tuple[Array, ...]]:
        velocity = _decayed(moments[0], self.momentum) + gradient if self.momentum else gradient
        return rates[0] * velocity, (velocity,)


@dataclass(frozen=True)
class Adam(Optimizer):
    """The Adam optimiser of Kingma and Ba (2015): θ ← θ − learning_rate · m / (√v + epsilon).

    m and v are bias-corrected moving averages of the gradient and of its square.

    Args:
        learning_rate: A number, or a function of the step, which counts from 0.
        beta1: The decay of m, in [0, 1).
        beta2: The decay of v, in [0, 1).
        epsilon: Keeps the step finite where v is zero.
    """

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    moments = 2

    def __post_init__(self) -> None:
        self._check_decays(beta1=self.beta1, beta2=self.beta2)

    def rates(self, rate: Array, count: Array) -> Sequence[Array]:
        """Return the learning rate and epsilon with the bias corrections folded in, to save passes over the arrays."""
        unbias = np.sqrt(1 - self.beta2**count)
        return rate * unbias / (1 - self.beta1**count), self.epsilon * unbias

    def change(self, gradient: Array, moments: Sequence[Array], *rates: Array) -> tuple[Array, tuple[Array, ...]]:
        mean = _decayed(moments[0], self.beta1) + (1 - self.beta1) * gradient
        square = _decayed(moments[1], self.beta2) + (1 - self.beta2) * gradient * gradient
        return rates[0] * mean / (np.sqrt(square) + rates[1]), (mean, square)
