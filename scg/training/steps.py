"""The steps of a run: the gradient's program and the optimiser's, on arrays that stay where they are."""

import dataclasses
import functools
import operator
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from scg.backends.base import Binding
from scg.compiler import Compiler
from scg.ir.elementwise import cast
from scg.ir.expr import BITS, FLOAT64, Array, Expr, Owner, argument, constant
from scg.ir.noise import CALL, SEED
from scg.passes.baselines import AVERAGES
from scg.passes.results import Results
from scg.training.optimizers import Optimizer, overflow_error, overflowed
from scg.training.safeguards import clipped, escaping

# What changes from step to step: each trained parameter by its name, ("free", name) and ("escape", name) if it has
# a constraint, ("moment", name, k), and AVERAGES.
Variables = dict[Any, np.ndarray]
_RATE, _CLIP, _OBSERVED = ("rate",), ("clip",), ("observed",)


def initial_variables(compiler: Compiler, optimizer: Optimizer, values: Mapping[str, np.ndarray]) -> Variables:
    """They may share memory with the values, and with each other."""
    variables: Variables = dict(compiler.current_averages())
    for param in compiler.results.wrt:
        value = variables[param.name] = values[param.name]
        zeros = np.broadcast_to(value.dtype.type(0), value.shape)
        if param.constraint.binds:
            variables["free", param.name] = param.constraint.start(value, param.name)
            variables["escape", param.name] = zeros
        variables |= {("moment", param.name, k): zeros for k in range(optimizer.moments)}
    return variables


def memory_needed(compiler: Compiler, optimizer: Optimizer) -> int:
    """The bytes of the default values, of the gradient and of both sets of the variables."""
    return sum(
        p.value.nbytes * (2 + 2 * (1 + optimizer.moments + 2 * p.constraint.binds)) for p in compiler.results.wrt
    )


class Steps:
    """Keeps two sets of the variables. A step reads one and writes the other, so a failure leaves a whole set."""

    def __init__(
        self,
        compiler: Compiler,
        optimizer: Optimizer,
        clip_norm: float | None,
        seed: int,
        sets: list[Variables],
        others: Variables,
    ) -> None:
        """It takes over the two `sets`: those of the even steps, and of the odd ones."""
        self.compiler, params = compiler, compiler.results.wrt
        self._sets = sets
        variables = sets[0]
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
            key = next(key for key in old if key != AVERAGES and np.any(overflowed(old[key], new[key])))
            raise overflow_error(key if isinstance(key, str) else key[1])


def _update(
    results: Results, rule: Optimizer, clips: bool, arrays: Mapping[Hashable, Any], keys: Iterable[Hashable]
) -> list[Expr]:
    """How many elements overflowed, and the new variables."""
    params, dtype = results.wrt, results.dtype
    owner = Owner(dtype)
    old = {key: argument(owner, key, x.shape, x.dtype) for key, x in arrays.items()}
    gradients = [p.constraint.pull_back(old[p.name], old["gradient", p.name]) for p in params]
    if clips and params:
        gradients = clipped(gradients, old[_CLIP])
    rates = [cast(x, dtype) for x in rule.rates(old[_RATE], cast(old[CALL], FLOAT64))]
    new: dict[Any, Array] = {AVERAGES: old.get(_OBSERVED)}
    overflow = constant(0, dtype)
    for param, gradient in zip(params, gradients):
        name, moments = param.name, [("moment", param.name, k) for k in range(rule.moments)]
        change, updated = rule.change(gradient, [old[key] for key in moments], *rates)
        new.update(zip(moments, updated))
        if (constraint := param.constraint).binds:
            change, new["escape", name] = escaping(
                change, gradient, old["escape", name], cast(old[_RATE], dtype), *constraint.margin(old[name])
            )
        free = new["free", name] = constraint.confined(old.get(("free", name), old[name]) - change)
        new[name] = constraint.natural(free)
        lost = functools.reduce(operator.or_, (overflowed(old[key], new[key]) for key in (name, *moments)))
        overflow = overflow + cast(lost, dtype).sum()
    return [overflow, *(new[key] for key in keys)]
