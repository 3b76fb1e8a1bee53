"""The training loop."""

import array
from collections.abc import Callable
from typing import Any

import numpy as np

from scg.display.progress import Progress
from scg.errors import BiasError, GraphError, NumericalError
from scg.files import FilePath, remove_drafts
from scg.ir.noise import stream_of
from scg.passes.baselines import AVERAGES
from scg.signature import Values, checked_count, checked_positive
from scg.surrogate import Surrogate
from scg.training.checkpoint import Checkpoint, as_path
from scg.training.feed import Feed
from scg.training.identity import identity
from scg.training.keeper import Keeper, Signals
from scg.training.optimizers import Adam, Arrays, Optimizer
from scg.training.result import Fit
from scg.training.steps import Steps, initial_variables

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
    """Minimises the objective, from `params` or the defaults.

    `data` feeds jointly shuffled minibatches to the inputs of the same names. `inputs` sets others, and may
    be a function of the step. `callback(step, params, cost)` stops the run by returning True. `clip_norm`
    scales a longer gradient down to that length.

    The run is saved to the path `checkpoint`, at intervals or every `checkpoint_every` steps, and whenever
    it ends. If that file exists, the run resumes from it, up to `steps` in all.

    An error or Ctrl-C loses nothing: the exception gets the last good parameters as `.params`, and the
    costs so far as `.history`.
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
    steps, feed, keeper = checked_count(steps, "steps", 0), Feed(s.signature, data, inputs), None
    if checkpoint is not None:
        every = None if checkpoint_every is None else checked_count(checkpoint_every, "checkpoint_every")
        keeper = Keeper(as_path(checkpoint), identity(s.compiler.results, optimizer, feed.digest()), every)
    run = _Run(
        s, optimizer, clip_norm, s.complete_params(params), feed, keeper, keeper.resumed(steps) if keeper else None
    )
    with Signals(wanted=keeper is not None) as signals:
        return run.until(steps, callback, signals)


class _Run:
    """A step counts once its cost is in the history, so an interruption at any moment leaves a whole state."""

    def __init__(
        self,
        s: Surrogate,
        optimizer: Optimizer,
        clip_norm: float | None,
        params: Arrays,
        feed: Feed,
        keeper: Keeper | None,
        saved: Checkpoint | None,
    ) -> None:
        self.optimizer, self.feed, self.keeper, self.params = optimizer, feed, keeper, params
        self.seed, self.history = stream_of(s.next_seed()), array.array("d")
        variables = initial_variables(s.compiler, optimizer, params)
        if saved is not None:
            self.seed, self.params = saved.seed, saved.params
            self.history.frombytes(saved.history.tobytes())
            # With another `samples=`, say, the moving averages may have another size. They then start anew.
            variables |= {k: x for k, x in saved.arrays.items() if k in variables and x.shape == variables[k].shape}
        self.steps = Steps(s.compiler, optimizer, clip_norm, self.seed, variables, {**self.params, **feed.arrays})
        self.first = self.earliest = len(self.history)
        self.proved = -1  # the last step whose gradient was found
        if saved is not None and saved.previous:
            self.earliest -= 1
            for key, x in self.steps.before(self.earliest).items():
                if key in saved.previous and saved.previous[key].shape == x.shape:
                    x[...] = saved.previous[key]
        self.last_good: int | None = None  # the step before, if this one's gradient failed

    def until(self, steps: int, callback: Callback | None, signals: Signals) -> Fit:
        try:
            self._advance(steps, callback)
            self._finish(len(self.history))
        except BaseException as error:
            signals.are_held = True
            step = len(self.history) if self.last_good is None else self.last_good
            which = "last good parameters" if len(self.history) > self.earliest else "parameters that it started from"
            error.add_note(f"At step {len(self.history)} of `fit`. The error's `.params` are the {which}.")
            vars(error).update(params=self._params(step), history=np.array(self.history))
            try:
                self._finish(step)
            except (OSError, GraphError) as failure:
                error.add_note(f"The checkpoint could not be written: {failure}")
            raise
        return Fit(self._params(len(self.history)), np.array(self.history))

    def _advance(self, end: int, callback: Callback | None) -> None:
        history, steps, keeper, first = self.history, self.steps, self.keeper, self.first
        if keeper:  # a path that cannot be written shows now, and not after hours
            keeper.path.parent.mkdir(parents=True, exist_ok=True)
            remove_drafts(keeper.path)
            self._save(first)
        with Progress(end, "step", first) as progress:
            for step in range(first, end):
                self.feed.fill(self.seed, step)
                try:
                    cost = steps.cost(step)
                except (NumericalError, BiasError):
                    self.last_good = step - 1 if step > self.earliest else None
                    raise
                self.proved = step
                if keeper and step > first and keeper.is_due(step):  # now that these parameters have proved good
                    self._save(step)
                steps.update(step, self.optimizer.rate_at(step))
                history.append(cost)
                progress.show(step + 1, cost)
                if callback is not None and _is_true(callback(step, self._params(step + 1), cost)):
                    break

    def _params(self, step: int) -> Arrays:
        variables = self.steps.before(step)
        return {name: variables.get(name, x).copy() for name, x in self.params.items()}

    def _finish(self, step: int) -> None:
        self.steps.compiler.averages = self.steps.before(step).get(AVERAGES)
        self._save(step)

    def _save(self, step: int) -> None:
        if self.keeper:
            arrays = {**self.params, **self.steps.before(step)}
            is_untried = step == len(self.history) > max(self.proved, self.earliest)
            previous = self.steps.before(step - 1) if is_untried else {}
            history = np.array(self.history[:step])
            self.keeper.save(Checkpoint(self.keeper.identity, self.seed, history, arrays, previous))


def _is_true(answer: Any) -> bool:
    """Only a boolean stops the run, not whatever a logging call happens to return."""
    return isinstance(answer, bool | np.bool_) and bool(answer)
