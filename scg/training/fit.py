"""The training loop."""

import array
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from scg import limits
from scg._utils.files import FilePath
from scg.compiler.estimation.running_state import AVERAGES
from scg.display.progress import Progress
from scg.errors import BiasError, GraphError, NumericalError
from scg.ir.ops.noise import stream_of
from scg.runtime.signature import Values, checked_count, checked_positive
from scg.surrogate import Surrogate
from scg.training.checkpoint import Checkpoint, as_path
from scg.training.checkpoint_manager import CheckpointManager
from scg.training.identity import identity
from scg.training.loader import MinibatchLoader
from scg.training.optimizers import Adam, Arrays, Optimizer
from scg.training.result import Fit
from scg.training.retuning import Retuning
from scg.training.signals import SignalGuard
from scg.training.steps import RunVariables, StepRunner, initial_variables, memory_needed

_ADAM = Adam(1e-2)
Callback = Callable[[int, Arrays, float], Any]


def fit(
    s: Surrogate,
    steps: int,
    optimizer: Optimizer = _ADAM,
    params: Values = None,
    data: Values = None,
    inputs: Values | Callable[[int], Values] = None,
    callback: Callback | None = None,
    checkpoint: FilePath | None = None,
    checkpoint_every: int | None = None,
    clip_norm: float | None = None,
) -> Fit:
    """Minimise the expected cost by stochastic gradient descent.

    An error or Ctrl-C loses nothing: the exception gets the last good parameters as `.params`, and the costs so far as
    `.history`.

    Args:
        s: The compiled graph, from `scg.surrogate`. The parameters in its `wrt` are trained.
        steps: The number of updates in all, including those of a checkpoint that is resumed.
        optimizer: An `scg.Adam` or an `scg.SGD`.
        params: The values to start from, by name. A parameter that is left out starts at its default.
        data: Arrays of one length, by input name. They are shuffled jointly, and fed as minibatches of the inputs'
            size.
        inputs: The values of other inputs by name, or a function of the step that returns them.
        callback: Called as `callback(step, params, cost)` after each update. It stops the run by returning True.
        checkpoint: A path to which the run is saved, at intervals and whenever it ends. If the file exists, the run
            resumes from it. A path that another run is using is refused.
        checkpoint_every: The number of steps between saves. By default the clock decides.
        clip_norm: The greatest length of the gradient, over all parameters together. A longer one is scaled down.

    Returns:
        The final parameters, and the cost at each step.

    >>> g = scg.Graph()
    >>> x = g.stochastic("x", scg.Normal(g.param("loc", 0.0), 0.1))
    >>> _ = g.cost("miss", (x - 3) ** 2)
    >>> result = scg.fit(scg.surrogate(g, seed=0), 200, scg.SGD(0.05))
    >>> print(result.params["loc"].round(1), len(result.history))
    3.0 200
    """
    if not isinstance(s, Surrogate):
        raise GraphError(f"`fit` takes a compiled graph, `scg.surrogate(g)`, not {s!r}.")
    if not isinstance(optimizer, Optimizer):
        raise GraphError(f"`optimizer` must be an optimiser, such as `scg.Adam(0.01)`, not {optimizer!r}.")
    if not (callback is None or callable(callback)):
        raise GraphError(f"`callback` must be a function of (step, params, cost), not {callback!r}.")
    clip_norm = None if clip_norm is None else checked_positive(clip_norm, "clip_norm")
    if checkpoint is None and checkpoint_every is not None:
        raise GraphError("`checkpoint_every` needs a path in `checkpoint=`.")
    steps = checked_count(steps, "steps", 0)
    every = None if checkpoint_every is None else checked_count(checkpoint_every, "checkpoint_every")
    path = None if checkpoint is None else as_path(checkpoint)
    with ExitStack() as stack:
        with _within_memory(s, optimizer, copies_params=callback is not None):
            loader, manager = MinibatchLoader(s.signature, data, inputs, params), None
            if path is not None:
                manager = CheckpointManager(path, identity(s.request, optimizer, loader.digest()), every)
                stack.enter_context(manager.claimed())
            run = _Run(s, optimizer, clip_norm, params, loader, manager, manager.restore(steps) if manager else None)
        if run.first == steps > 0:
            print(f"`fit` takes no step: the checkpoint {path} already holds all {steps:,}.", file=sys.stderr)
        return run.until(steps, callback, stack.enter_context(SignalGuard(wanted=manager is not None)))


@contextmanager
def _within_memory(s: Surrogate, optimizer: Optimizer, copies_params: bool) -> Iterator[None]:
    """Refuse a run that is too large before it allocates, and turn a `MemoryError` into the same refusal."""
    params, available = s.signature.wrt, limits.memory()
    needed = memory_needed(s.tuner.base, optimizer) + copies_params * sum(p.value.nbytes for p in params)
    largest = max(params, key=lambda p: p.value.size, default=None)
    refusal = GraphError(
        f"`fit` does not fit in the {available / 2**30:,.1f} GiB of memory here. Besides the data and what else is in "
        f"use, it needs {needed / 2**30:,.1f} GiB for {sum(p.value.size for p in params):,} parameters, their gradient "
        f"and the optimiser's state{f'; the largest is the {largest}' if largest else ''}. "
        "Use fewer parameters, a float32 graph, `scg.SGD`, or `data` in an `np.memmap`."
    )
    if needed > available:
        raise refusal
    try:
        yield
    except MemoryError as error:
        raise refusal from error


class _Run:
    """The state of one call of `fit`.

    A step counts only once its cost is in the history, so an interruption at any moment leaves a consistent state.

    Attributes:
        first: The step at which this call starts, which is above 0 if it resumes.
        earliest: The earliest step whose variables are known. A checkpoint may hold those of `first` - 1 too.
    """

    def __init__(
        self,
        s: Surrogate,
        optimizer: Optimizer,
        clip_norm: float | None,
        params: Values,
        loader: MinibatchLoader,
        manager: CheckpointManager | None,
        saved: Checkpoint | None,
    ) -> None:
        self.optimizer, self.loader, self.manager = optimizer, loader, manager
        arguments = s.signature.arguments(params, None)
        values = {name: np.asarray(arguments[name], like.dtype) for name, like in s.signature.params.items()}
        self.seed, self.history = stream_of(s.next_seed()), array.array("d")
        self.retuning = Retuning(s.schedule, saved.arrays if saved else {})
        initial = initial_variables(self.retuning.tuned.programs, optimizer, values)
        if saved is not None:
            self.seed, values = saved.seed, saved.params
            self.history.frombytes(saved.history.tobytes())
        self.first = len(self.history)
        self.earliest = self.first - bool(saved and saved.previous)
        current = _saved_or_copied(saved.arrays if saved else {}, initial)
        previous = _saved_or_copied(saved.previous if saved else {}, current)
        # A trained parameter's entry only holds its place in the order.
        self.params = {name: current[name] if name in current else np.array(x, order="C") for name, x in values.items()}
        sets = [previous, current] if self.first % 2 else [current, previous]
        self.runner = StepRunner(s.tuner.base, optimizer, clip_norm, self.seed, sets, {**self.params, **loader.arrays})
        loader.choose_rows(self.seed, self.first)  # an order of the rows that does not fit in memory shows now
        self.last_verified = -1  # the last step whose gradient was found
        self.last_good: int | None = None  # the step before, if this one's gradient failed

    def until(self, steps: int, callback: Callback | None, signals: SignalGuard) -> Fit:
        """Train up to `steps` in all, and save. On any exception, attach the last good state to it and save that."""
        try:
            if self.first == steps > 0:  # the checkpoint stays as it is
                self.manager = None
            self._advance(steps, callback)
            self._finish(len(self.history))
        except BaseException as error:
            signals.are_deferred = True
            step = len(self.history) if self.last_good is None else self.last_good
            which = "last good parameters" if len(self.history) > self.earliest else "parameters that it started from"
            error.add_note(f"At step {len(self.history)} of `fit`. The error's `.params` are the {which}.")
            vars(error).update(params=self._params(step), history=np.array(self.history))
            try:
                self._finish(step)
            except (OSError, GraphError) as failure:
                error.add_note(f"The checkpoint could not be written: {failure}")
            raise
        return Fit(self._params(len(self.history)), np.array(self.history), self.first)

    def _advance(self, end: int, callback: Callback | None) -> None:
        """Take steps up to `end`, or until the callback stops the run."""
        history, runner, manager, first = self.history, self.runner, self.manager, self.first
        retuning = self.retuning
        self._save(first)  # a path that cannot be written shows now, and not after hours
        with Progress(end, "step", first) as progress:
            for step in range(first, end):
                self.loader.fill(self.seed, step)
                try:
                    if retuning.is_due(step):
                        runner.use(retuning.run(step, runner.arguments(step)))
                    elif step == first:
                        runner.use(retuning.tuned)
                    cost = runner.cost(step)
                except (NumericalError, BiasError) as error:
                    self.loader.locate(error)
                    self.last_good = step - 1 if step > self.earliest else None
                    raise
                self.last_verified = step
                if manager and step > first and manager.is_due(step):  # now that these parameters have proved good
                    self._save(step)
                runner.update(step, self.optimizer.rate_at(step))
                history.append(cost)
                progress.show(step + 1, cost)
                if callback is not None and _is_true(callback(step, _copied(self._params(step + 1)), cost)):
                    break

    def _params(self, step: int) -> Arrays:
        """Return the parameters before a step. They are the run's own arrays, which a further step overwrites."""
        variables = self.runner.before(step)
        return {name: variables.get(name, x) for name, x in self.params.items()}

    def _finish(self, step: int) -> None:
        """Hand the tuning and the moving averages back to the surrogate, and save the state before `step`."""
        self.retuning.tuned.programs.averages = self.runner.before(step).get(AVERAGES)
        if self.last_verified >= 0:
            self.retuning.schedule.after_fit(self.retuning.tuned)
        self._save(step)

    def _save(self, step: int) -> None:
        """Save the state before `step`. If it has given no gradient yet, add the one before as a fallback."""
        if self.manager:
            arrays = {**self.params, **self.runner.before(step), **self.retuning.arrays()}
            is_unverified = step == len(self.history) > max(self.last_verified, self.earliest)
            previous = self.runner.before(step - 1) if is_unverified else {}
            history = np.array(self.history[:step])
            self.manager.save(Checkpoint(self.manager.identity, self.seed, history, arrays, previous))


def _copied(params: Arrays) -> Arrays:
    return {name: x.copy() for name, x in params.items()}


def _saved_or_copied(saved: RunVariables, others: RunVariables) -> RunVariables:
    """Return the saved variables themselves, and copies of the others where one is missing or has another shape.

    With another `samples=`, say, the moving averages may have another size. They then start anew.
    """
    return {
        key: saved[key] if key in saved and saved[key].shape == x.shape else np.array(x, order="C")
        for key, x in others.items()
    }


def _is_true(answer: Any) -> bool:
    """Return whether a callback asks to stop. Only a boolean does, not whatever a logging call happens to return."""
    return isinstance(answer, bool | np.bool_) and bool(answer)
