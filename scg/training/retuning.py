"""Runs the pilots again as `fit` moves the parameters, and keeps their decisions in the checkpoint."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from scg.backends.base import Arguments
from scg.compiler.transforms.sampling import SCHEMES
from scg.runtime.tuning.schedule import Schedule, Tuned, budget_at
from scg.runtime.tuning.tuner import Options, Tuning

_KEY = ("tuning",)
_TRIAL_EVERY = 64  # steps at most, between two trials of steepness that are cheap beside them


class Retuning:
    """The tuning of one run. It is a function of the run's steps, so a resumed run gets the same."""

    def __init__(self, schedule: Schedule, saved: Mapping[Any, np.ndarray]) -> None:
        self.schedule, tuner, request = schedule, schedule.tuner, schedule.tuner.base.request
        self._nodes = sorted(node.name for node in request.graph.stochastic)
        self._settings = [request.samples, tuner.is_automatic, list(SCHEMES).index(request.sampling)]
        self._step: int | None = None  # at which the pilots last ran
        self._tries_often = tuner.is_trial_cheap(_TRIAL_EVERY)
        tuning, numbers = Tuning(tuner.plain), saved[_KEY].tolist() if _KEY in saved else []
        if numbers[: len(self._settings)] == self._settings:
            self._step, sampling, critics, *flags = numbers[len(self._settings) :]
            scored = frozenset(name for name, flag in zip(self._nodes, flags) if flag)
            tuning = Tuning(Options(list(SCHEMES)[sampling], bool(critics), scored), saved)
        self.tuned = Tuned.of(tuner, tuning)

    def is_due(self, step: int) -> bool:
        is_scheduled = step & (step - 1) == 0 or (self._tries_often and step % _TRIAL_EVERY == 0)
        return self._step is None or (is_scheduled and step != self._step)

    def run(self, step: int, arguments: Arguments) -> Tuned:
        """Return the tuning from this step on."""
        tuner, tuning = self.schedule.tuner, self.tuned.tuning
        if self._step is None:
            tuning = self.schedule.at(arguments, max(step, 1)).tuning
        elif budget := budget_at(step):
            tuning = tuner.tuned(arguments, budget, tuning)
        if self._tries_often and step:
            tuning = tuner.with_steepness(arguments, tuning, is_frequent=True)
        self.tuned, self._step = Tuned.of(tuner, tuning), step
        return self.tuned

    def arrays(self) -> dict[Any, np.ndarray]:
        """Return what a checkpoint keeps."""
        if self._step is None:
            return {}
        sampling, critics, scored = self.tuned.tuning.options
        options = [list(SCHEMES).index(sampling), critics, *(name in scored for name in self._nodes)]
        return {_KEY: np.array([*self._settings, self._step, *options], np.int64), **self.tuned.coefficients}
