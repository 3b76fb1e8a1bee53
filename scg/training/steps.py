"""Runs the steps of `fit`: the gradient's program and the optimiser's, on arrays that never move.

The optimiser's update has two programs. The quick one has no safeguards, and only flags that one is needed. The guarded
one is compiled when that first happens, since overflow and a constraint's boundary are rare.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from scg.backends.base import Binding
from scg.compiler.estimation.running_state import AVERAGES
from scg.compiler.request import Request
from scg.compiler.status import COST, ERROR, ZERO_PROBABILITIES, status_size
from scg.ir.expr import BITS, FLOAT64, Array, Context, Expr, argument, constant
from scg.ir.ops.elementwise import cast
from scg.ir.ops.noise import CALL, SEED
from scg.runtime.programs import Programs
from scg.runtime.tuning.schedule import Tuned
from scg.training.optimizers import Optimizer, overflow_error, overflowed
from scg.training.safeguards import BoundaryEscape, clipped, clipped_at_any_scale

# What changes from step to step: each trained parameter by its name, ("free", name) and ("escape", name) if it has
# a constraint, ("moment", name, k), and AVERAGES.
RunVariables = dict[Any, np.ndarray]
_RATE, _CLIP, _OBSERVED = ("rate",), ("clip",), ("observed",)


def initial_variables(programs: Programs, optimizer: Optimizer, values: Mapping[str, np.ndarray]) -> RunVariables:
    """Return the variables before the first step. They may share memory with `values`, and with each other."""
    variables: RunVariables = dict(programs.current_averages())
    for param in programs.request.wrt:
        value = variables[param.name] = values[param.name]
        zeros = np.broadcast_to(value.dtype.type(0), value.shape)
        if param.constraint.binds:
            variables["free", param.name] = param.constraint.start(value, param.name)
            variables["escape", param.name] = zeros
        variables |= {("moment", param.name, k): zeros for k in range(optimizer.moments)}
    return variables


def memory_needed(programs: Programs, optimizer: Optimizer) -> int:
    """Return the bytes of the default values, of the gradient and of both sets of the variables."""
    return sum(
        p.value.nbytes * (2 + 2 * (1 + optimizer.moments + 2 * p.constraint.binds)) for p in programs.request.wrt
    )


class StepRunner:
    """Computes gradients and updates on double-buffered variables.

    A step reads one set of the variables and writes the other, so a failure leaves a consistent set.
    """

    def __init__(
        self,
        programs: Programs,
        optimizer: Optimizer,
        clip_norm: float | None,
        seed: int,
        sets: list[RunVariables],
        others: RunVariables,
    ) -> None:
        """Take over `sets`, the variables of even and of odd steps. `others` has the remaining arguments.

        It takes no step before `use`.
        """
        self.programs, self._base, params = programs, programs, programs.request.wrt
        self._sets = sets
        self._call, self._rate = np.zeros((), BITS), np.zeros(())
        dtype = programs.request.dtype
        self._status = np.zeros(status_size(len(programs.request.graph.stopping_loops)), dtype)
        self._faults, self._strides = np.zeros((), dtype), np.zeros((), dtype)
        self._outputs: RunVariables = {("gradient", param.name): np.zeros_like(param.value) for param in params}
        self._fixed = {
            **others,
            SEED: np.array(seed, BITS),
            CALL: self._call,
            _RATE: self._rate,
            _CLIP: np.array(clip_norm or 0, FLOAT64),
        }
        self._arguments: list[RunVariables] = []

        self._optimizer, self._clips = dataclasses.replace(optimizer, learning_rate=0.0), clip_norm is not None
        self._escapes = [("escape", param.name) for param in params if param.constraint.binds]
        self._is_escaping = [any(own[key].any() for key in self._escapes) for own in sets]

    def use(self, tuned: Tuned) -> None:
        """Take the steps from now on with these programs and coefficients."""
        if self._arguments and tuned.programs is self.programs:
            for key, x in tuned.coefficients.items():
                self._fixed[key][...] = x
            return
        averages, self.programs = tuned.programs.current_averages().get(AVERAGES), tuned.programs
        for own in self._sets:  # Other estimators may keep other moving averages.
            if averages is None:
                own.pop(AVERAGES, None)
            elif AVERAGES not in own or own[AVERAGES].shape != averages.shape:
                own[AVERAGES] = np.zeros_like(averages)
        self._fixed |= {key: x.copy() for key, x in tuned.coefficients.items()}
        outputs = self._outputs | ({} if averages is None else {_OBSERVED: np.zeros_like(averages)})
        self._arguments = [{**self._fixed, **outputs, **own} for own in self._sets]
        self._gradients = self.programs.gradient_program.bind(
            [Binding(x, [self._status, *outputs.values()]) for x in self._arguments]
        )
        self._quick_updates = self._bound_updates(guarded=False)
        self._guarded_updates: list[Callable[[], None]] = []  # compiled if they are ever needed

    def arguments(self, step: int) -> RunVariables:
        """Return the parameters and inputs of a step's gradient."""
        return {**self._fixed, **self.before(step)}

    def _bound_updates(self, guarded: bool) -> list[Callable[[], None]]:
        """Compile the quick or the guarded update, and return its calls for even and for odd steps."""
        programs, left_out = self._base, set(() if guarded else self._escapes)
        keys = [key for key in self._sets[0] if key not in left_out]
        update = programs.once(
            (self._optimizer, self._clips, guarded, self.programs.loss.state.size),
            lambda: programs.backend(
                _update(programs.request, self._optimizer, self._clips, guarded, self._arguments[0], keys)
            ),
        )
        counts = [self._faults, self._strides][: 1 + guarded]
        return update.bind(
            [Binding(x, [*counts, *(new[key] for key in keys)]) for x, new in zip(self._arguments, self._sets[::-1])]
        )

    def before(self, step: int) -> RunVariables:
        """Return the variables that a step reads. Those of the last step survive until the next update begins."""
        return self._sets[step % 2]

    def cost(self, step: int) -> float:
        """Compute a step's gradient, for `update` to use, and return its mean cost."""
        self._call[()] = step + 1
        self._gradients[step % 2]()
        status = self._status.tolist()
        if status[ERROR] or status[ZERO_PROBABILITIES]:
            self.programs.examine(self._arguments[step % 2], self._status, 1)
        return status[COST]

    def update(self, step: int, rate: float) -> None:
        """Apply the quick update. If it flags a fault, or an escape is under way, apply the guarded one instead."""
        self._rate[()] = rate
        parity, is_escaping = step % 2, self._is_escaping
        if not is_escaping[parity]:
            self._quick_updates[parity]()
            if not self._faults:
                if is_escaping[1 - parity]:  # the quick update has left the strides of two steps ago
                    for key in self._escapes:
                        self._sets[1 - parity][key].fill(0)
                    is_escaping[1 - parity] = False
                return
        self._guarded_updates = self._guarded_updates or self._bound_updates(guarded=True)
        self._guarded_updates[parity]()
        is_escaping[1 - parity] = bool(self._strides)
        if self._faults:
            old, new = self.before(step), self.before(step + 1)
            key = next(key for key in old if key != AVERAGES and np.any(overflowed(old[key], new[key])))
            raise overflow_error(key if isinstance(key, str) else key[1])


def _update(
    request: Request,
    optimizer: Optimizer,
    clips: bool,
    guarded: bool,
    arrays: Mapping[Hashable, Any],
    keys: Iterable[Hashable],
) -> list[Expr]:
    """Trace one update of all parameters, on arguments like `arrays`.

    Its results are the number of faults; if `guarded`, the number of elements that are escaping from a boundary; and
    the new variable for each of `keys`. A fault is an element that overflowed or, unless `guarded`, anything that needs
    a safeguard.
    """
    params, dtype = request.wrt, request.dtype
    context = Context(dtype)
    old = {key: argument(context, key, x.shape, x.dtype) for key, x in arrays.items()}
    gradients = [p.constraint.pull_back(old[p.name], old["gradient", p.name]) for p in params]
    faults = strides = constant(0, dtype)
    if clips and params and guarded:
        gradients = clipped_at_any_scale(gradients, old[_CLIP])
    elif clips and params:
        gradients, is_inexact = clipped(gradients, old[_CLIP])
        faults = cast(is_inexact, dtype)
    rates = [cast(x, dtype) for x in optimizer.rates(old[_RATE], cast(old[CALL], FLOAT64))]
    new: dict[Any, Array] = {AVERAGES: old.get(_OBSERVED)}
    for param, gradient in zip(params, gradients):
        name, constraint = param.name, param.constraint
        moments = [("moment", name, k) for k in range(optimizer.moments)]
        change, updated = optimizer.change(gradient, [old[key] for key in moments], *rates)
        found = []
        if constraint.binds:
            escape = BoundaryEscape(change, gradient, cast(old[_RATE], dtype), *constraint.margin(old[name]))
            if guarded:
                change, new["escape", name] = escape.step(old["escape", name])
                strides = strides + cast(new["escape", name] > 0, dtype).sum()
            else:
                found.append(escape.begins())
        free = new["free", name] = constraint.confined(old.get(("free", name), old[name]) - change)
        new.update(zip((name, *moments), (constraint.natural(free), *updated)))
        found += [overflowed(old[key], new[key]) for key in (name, *moments)]
        faults = faults + cast(functools.reduce(operator.or_, found), dtype).sum()
    return [faults, *[strides] * guarded, *(new[key] for key in keys)]
