"""The steps of a run: the gradient's program and the optimiser's, on arrays that stay where they are."""

import dataclasses
import functools
import operator
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from scg.backends.base import Binding
from scg.compiler import Compiler
from scg.errors import NumericalError
from scg.ir.elementwise import cast, where
from scg.ir.expr import BITS, FLOAT64, Array, Expr, Owner, argument, constant
from scg.ir.noise import CALL, SEED
from scg.passes.baselines import AVERAGES
from scg.passes.results import Results
from scg.training.optimizers import Optimizer

# What changes from step to step: each trained parameter by its name, ("free", name) if it has a constraint,
# ("moment", name, k), and AVERAGES.
Variables = dict[Any, np.ndarray]
_RATE, _CLIP, _OBSERVED = ("rate",), ("clip",), ("observed",)


def initial_variables(compiler: Compiler, optimizer: Optimizer, values: Mapping[str, np.ndarray]) -> Variables:
    variables: Variables = dict(compiler.current_averages())
    for param in compiler.results.wrt:
        value = variables[param.name] = values[param.name]
        if param.constraint.binds:
            variables["free", param.name] = param.constraint.start(value, param.name)
        variables |= {("moment", param.name, k): np.zeros_like(value) for k in range(optimizer.moments)}
    return variables


class Steps:
    """Keeps two sets of the variables. A step reads one and writes the other, so a failure leaves a whole set."""

    def __init__(
        self,
        compiler: Compiler,
        optimizer: Optimizer,
        clip_norm: float | None,
        seed: int,
        variables: Variables,
        others: Variables,
    ) -> None:
        self.compiler, params = compiler, compiler.results.wrt
        self._sets = [{key: np.array(x, order="C") for key, x in variables.items()} for _ in range(2)]
        self._call, self._rate = np.zeros((), BITS), np.zeros(())
        self._status, self._overflow = np.zeros(3, compiler.results.dtype), np.zeros((), compiler.results.dtype)
        slopes: Variables = {("gradient", param.name): np.zeros_like(param.value) for param in params}
        slopes |= {_OBSERVED: np.zeros_like(variables[AVERAGES])} if AVERAGES in variables else {}
        fixed = {
            SEED: np.array(seed, BITS),
            CALL: self._call,
            _RATE: self._rate,
            _CLIP: np.array(clip_norm or 0, FLOAT64),
        }
        self._arguments = [{**others, **fixed, **slopes, **own} for own in self._sets]

        rule, clips = dataclasses.replace(optimizer, learning_rate=0.0), clip_norm is not None
        update = compiler.once(
            (rule, clips),
            lambda: compiler.backend(_update(compiler.results, rule, clips, self._arguments[0], variables)),
        )
        self._gradients = compiler.gradient_program.bind(
            [Binding(x, [self._status, *slopes.values()]) for x in self._arguments]
        )
        self._updates = update.bind(
            [Binding(x, [self._overflow, *new.values()]) for x, new in zip(self._arguments, self._sets[::-1])]
        )

    def before(self, step: int) -> Variables:
        """Valid for the step that is next, and for the one before until the next has a gradient."""
        return self._sets[step % 2]

    def cost(self, step: int) -> float:
        """Also finds the gradient."""
        self._call[()] = step + 1
        self._gradients[step % 2]()
        cost, trouble, edge_hits = self._status.tolist()
        if trouble or edge_hits:
            self.compiler.examine(self._arguments[step % 2], self._status, 1)
        return cost

    def update(self, step: int, rate: float) -> None:
        self._rate[()] = rate
        self._updates[step % 2]()
        if self._overflow:
            old, new = self.before(step), self.before(step + 1)
            key = next(key for key in old if key != AVERAGES and np.any(_overflowed(old[key], new[key])))
            raise NumericalError(
                f"The optimiser's update of param {key if isinstance(key, str) else key[1]!r} is not finite. "
                "Lower the learning rate, scale the costs down, or set `clip_norm=`."
            )


def _overflowed(old: Array, new: Array) -> Array:
    """A parameter may hold −∞ from the start, as a mask."""
    return (np.abs(old) < np.inf) & ~(np.abs(new) < np.inf)


def _update(
    results: Results, rule: Optimizer, clips: bool, arrays: Mapping[Hashable, Any], keys: Iterable[Hashable]
) -> list[Expr]:
    """How many elements overflowed, and the new variables."""
    params, dtype = results.wrt, results.dtype
    owner = Owner(dtype)
    old = {key: argument(owner, key, x.shape, x.dtype) for key, x in arrays.items()}
    gradients = {p: p.constraint.pull_back(old[p.name], old["gradient", p.name]) for p in params}
    if clips and params:
        norm = np.sqrt(sum(np.square(cast(g, FLOAT64)).sum() for g in gradients.values()))
        factor = cast(where(norm > old[_CLIP], old[_CLIP] / norm, 1.0), dtype)
        gradients = {param: g * factor for param, g in gradients.items()}
    rates = [cast(x, dtype) for x in rule.rates(old[_RATE], cast(old[CALL], FLOAT64))]
    new: dict[Any, Array] = {AVERAGES: old.get(_OBSERVED)}
    overflow = constant(0, dtype)
    for param, gradient in gradients.items():
        name, moments = param.name, [("moment", param.name, k) for k in range(rule.moments)]
        change, updated = rule.change(gradient, [old[key] for key in moments], *rates)
        free = new["free", name] = old.get(("free", name), old[name]) - change
        new.update(zip((name, *moments), (param.constraint.natural(free), *updated)))
        lost = functools.reduce(operator.or_, (_overflowed(old[key], new[key]) for key in (name, *moments)))
        overflow = overflow + cast(lost, dtype).sum()
    return [overflow, *(new[key] for key in keys)]
