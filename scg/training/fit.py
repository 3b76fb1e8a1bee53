"""The training loop."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from tqdm import tqdm

from scg.errors import Error, GraphError
from scg.signature import Values
from scg.surrogate import Surrogate
from scg.training.batches import minibatches
from scg.training.optimizers import Adam, Arrays, Optimizer

_ADAM = Adam(1e-2)


@dataclass(frozen=True)
class Fit:
    params: Arrays
    history: np.ndarray  # the cost at each step, before that step's update


def _is_true(answer: Any) -> bool:
    """Only a boolean stops the run, not whatever a logging call happens to return."""
    return isinstance(answer, bool | np.bool_) and bool(answer)


def fit(
    s: Surrogate,
    steps: int,
    optimizer: Optimizer = _ADAM,
    params: Values = None,
    data: Values = None,
    inputs: Values | Callable[[int], Mapping[str, Any]] = None,
    callback: Callable[[int, Arrays, float], Any] | None = None,
) -> Fit:
    """Minimises the objective, from `params` or the defaults.

    `data` feeds jointly shuffled minibatches to the inputs of the same names. `inputs` sets others, and may
    be a function of the step. `callback(step, params, cost)` stops the run by returning True.

    An error or Ctrl-C loses nothing: the exception gets the last good parameters as `.params`, and the
    costs so far as `.history`.
    """
    if not isinstance(s, Surrogate):
        raise GraphError(f"`fit` takes a compiled graph, `scg.surrogate(g)`, not {s!r}.")
    if isinstance(optimizer, type) or not hasattr(optimizer, "update"):
        raise GraphError(f"`optimizer` must be an optimiser, such as `scg.Adam(0.01)`, not {optimizer!r}.")
    if not (data is None or hasattr(data, "items")):
        raise GraphError(f"`data` goes in a dict by the inputs' names, not in a {type(data).__name__}.")
    if not isinstance(steps, int | np.integer) or steps < 0:
        raise GraphError(f"`steps` must be a non-negative integer, not {steps!r}.")
    values = s.complete_params(params)
    constraints = {param.name: param.constraint for param in s.structure.params if param.name in s.wrt}
    free = {}
    for name, constraint in constraints.items():
        with np.errstate(divide="ignore", invalid="ignore"):
            free[name] = constraint.free(values[name])
        if fault := constraint.fault(values[name]):
            raise GraphError(f"The value of param {name!r} {fault}.")
        if not np.array_equal(np.isfinite(free[name]), np.isfinite(values[name])):
            raise GraphError(f"Param {name!r} starts on the edge of its constraint, and could never leave it.")
    batches = itertools.repeat({}) if data is None else minibatches(data, s.structure.nodes, s.next_seed())
    state, history, good = optimizer.init(free), [], values

    # `disable=None` keeps the bar quiet unless it has a terminal.
    with tqdm(total=steps, disable=None, unit="step") as bar:
        try:
            for step, batch in zip(range(steps), batches):
                others = (inputs(step) if callable(inputs) else inputs) or {}
                if both := batch.keys() & others.keys():
                    raise GraphError(f"Both `data` and `inputs` give {sorted(both)}.")
                cost, gradient = s.value_and_grad(values, {**others, **batch})
                history.append(cost)
                gradient = {name: constraints[name].pull_back(values[name], g) for name, g in gradient.items()}
                free, state = optimizer.update(free, gradient, state)
                good, values = (
                    values,
                    values | {name: np.asarray(constraints[name].natural(x)) for name, x in free.items()},
                )
                if not bar.disable:
                    bar.set_postfix_str(f"cost {cost:.5g}", refresh=False)
                    bar.update()
                if callback is not None and _is_true(callback(step, values, cost)):
                    break
        except BaseException as error:
            error.add_note(f"At step {len(history)} of `fit`. The error's `.params` are the last good parameters.")
            vars(error).update(params=good if isinstance(error, Error) else values, history=np.array(history))
            raise
    return Fit(values, np.array(history))
