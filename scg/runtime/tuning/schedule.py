"""Decides when the pilots run: for a seeded call, along a sequence of calls, and along the steps of `fit`."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from scg.backends.base import Arguments
from scg.errors import Error
from scg.runtime.programs import Programs
from scg.runtime.tuning.tuner import Budget, Options, Tuner, Tuning

_FIRST_RETUNING, _PATIENT = 32, 2048  # calls. After the second, a pilot may take as long as before a first gradient.
_CHECKED_EVERY = 16  # calls, for a jump in the parameters
_JUMP, _DRIFT = 0.25, 0.05  # relative changes: that outdate coefficients, and a trial of steepness
_MOST_REMEMBERED = 2**20  # elements of a call's arguments
_SMALL = 16  # elements of an input that may be a setting, such as a temperature, and not a batch of data


class Tuned(NamedTuple):
    """A tuning, with the programs that it selects and all the coefficients that they take."""

    tuning: Tuning
    programs: Programs
    coefficients: Mapping[Hashable, np.ndarray]
    refusal: Error | None = None  # of the gradient, in a tuning that is only to be described

    @classmethod
    def of(cls, tuner: Tuner, tuning: Tuning) -> "Tuned":
        return cls(tuning, tuner.programs(tuning.options), tuner.arguments(tuning))


def budget_at(call: int) -> Budget | None:
    """Return what the pilots may take before this call or step, from 0. They run at growing intervals."""
    if call and (call < _FIRST_RETUNING or call & (call - 1)):
        return None
    return Budget(min(call / _PATIENT, 1) * (call.bit_length() % 2), call) if call else Budget()


class Schedule:
    """The tunings of one surrogate's calls.

    A seeded call gets one that is a function of its arguments alone. Other calls share one that follows them.
    """

    def __init__(self, tuner: Tuner, defaults: Arguments) -> None:
        self.tuner, self._defaults = tuner, defaults
        params = {param.name for param in tuner.base.request.graph.params}
        self._settings = [
            name for name, x in defaults.items() if name in params or (x.size <= _SMALL and x.dtype.kind == "f")
        ]
        self.latest: Tuned | None = None  # of the calls with no seed
        self._described: Tuned | None = None
        self._declared: Tuned | None = None
        self._last: tuple[Hashable, Arguments, Tuned] | None = None
        self._calls = self._next_look = self._jumps = self._trials = 0
        self._checked_at = self._tried_at = dict[Hashable, Any]()

    def described(self) -> Tuned:
        """Return the tuning of the last `fit` or call with no seed, or else the one that a first call would get."""
        try:
            self._described = self.latest or self._described or self.at(self._defaults)
        except Error as refusal:
            return self._refused(refusal)
        return self._described

    def after_fit(self, tuned: Tuned) -> None:
        """Describe this tuning from now on. Further calls may be at any parameters, so they start anew."""
        self._described, self.latest, self._calls, self._tried_at = tuned, None, 0, {}

    def at(self, arguments: Arguments, calls: int = 1) -> Tuned:
        """Return the best tuning for so many calls at these arguments. It has no history."""
        return self._remembered(calls, arguments, lambda: self.tuner.tuned(arguments, Budget(calls=calls)))

    def _remembered(self, purpose: Hashable, arguments: Arguments, tune: Callable[[], Tuning]) -> Tuned:
        """Return what `tune` gives, or gave the last time if that was for the same purpose and values."""
        last, given = self._last, [name for name, x in self._defaults.items() if arguments[name] is not x]
        if last and last[0] == purpose:
            known = {**self._defaults, **last[1]}
            if all(np.array_equal(arguments[name], known[name]) for name in {*given, *last[1]}):
                return last[2]
        tuned = Tuned.of(self.tuner, tune())
        if sum(self._defaults[name].size for name in given) <= _MOST_REMEMBERED:
            self._last = purpose, _copied(arguments, given), tuned
        return tuned

    # --- with a seed

    def _at_the_declared_values(self) -> Tuned:
        if self._declared is None:
            try:
                self._declared = Tuned.of(self.tuner, self.tuner.tuned(self._defaults, Budget(), keeps_slope=True))
            except Error as refusal:
                self._declared = self._refused(refusal)
        return self._declared

    def _refused(self, refusal: Error) -> Tuned:
        return Tuned(Tuning(self.tuner.plain), self.tuner.base, {}, refusal)

    def seeded(self, arguments: Arguments) -> Tuned:
        """Return the tuning of a seeded call. Its pathwise gradient stays the slope of its value.

        The sampling scheme is that of the declared values, so that the value is a smooth function of the parameters.
        """
        declared = self._at_the_declared_values()
        is_declared = all(arguments[name] is x for name, x in self._defaults.items())
        if not declared.refusal and (is_declared or not (declared.tuning.options.critics or self.tuner.may_be_steep)):
            return declared
        return self._remembered("seeded", arguments, lambda: self._moved(arguments, declared.tuning))

    def _moved(self, arguments: Arguments, tuning: Tuning) -> Tuning:
        """Carry the declared tuning over to other arguments. Critics that are not fitted again there could hurt."""
        tuner = self.tuner
        tuning = tuner.with_steepness(arguments, tuning, is_frequent=True) if tuner.may_be_steep else tuning
        if tuning.options.critics and self.has_left_the_declared_values(arguments):
            if tuner.critics_pay_in_one_call(tuning):
                return tuner.with_critics(arguments, tuning)
            return tuning._replace(options=tuning.options._replace(critics=False))
        return tuning

    def has_left_the_declared_values(self, arguments: Arguments) -> Any:
        """Whether critics that were fitted at those are out of date. The arguments may be JAX's tracers."""
        return _has_moved(arguments, self._defaults, self._settings, _DRIFT)

    def for_a_seeded_value(self, arguments: Arguments) -> Programs:
        """Return programs whose value is from the samples of the seeded gradient, even if that is refused."""
        try:
            return (self.seeded(arguments) if self.tuner.may_be_steep else self._at_the_declared_values()).programs
        except Error:
            return self.tuner.base

    def steep_options(self, arguments: Arguments) -> Options:
        """Return options that say which nodes are too steep at these arguments. That has no history either."""
        try:
            may_be_steep = self.tuner.may_be_steep
        except Error:  # Second derivatives will say why, in their own terms.
            may_be_steep = False
        if not may_be_steep:
            return self.tuner.plain
        tune = functools.partial(self.tuner.with_steepness, arguments, Tuning(self.tuner.plain), self._last is not None)
        return self._remembered("steepness", arguments, tune).tuning.options

    # --- with no seed

    def following(self, arguments: Arguments) -> Tuned:
        """Return the tuning for the next of a sequence of calls."""
        call, self._calls = self._calls, self._calls + 1
        if self.latest and call < self._next_look:
            return self.latest
        tuning = self._retuned(call, arguments, self.latest.tuning) if self.latest else self.at(arguments).tuning
        # The score function is right anywhere, but a pathwise derivative may turn steep with the next call.
        is_watched = self.tuner.may_be_steep and not tuning.options.scored
        if not self.latest or tuning is not self.latest.tuning:
            self.latest = Tuned.of(self.tuner, tuning)
        if not (is_watched and self._tried_at):
            self._tried_at = _copied(arguments, self._settings if is_watched else ())
        if call % _CHECKED_EVERY == 0:
            self._checked_at = _copied(arguments, self._settings if self.latest.coefficients else ())
        self._next_look = 0 if is_watched else (call // _CHECKED_EVERY + 1) * _CHECKED_EVERY
        return self.latest

    def _retuned(self, call: int, arguments: Arguments, tuning: Tuning) -> Tuning:
        """Run the pilots that are due. Calls that keep moving about get fewer, lest pilots take all their time."""
        budget = budget_at(call)
        if call % _CHECKED_EVERY == 0 and _has_moved(arguments, self._checked_at, self._settings, _JUMP):
            self._jumps += 1
            is_rare = self._jumps < call.bit_length()
            budget, tuning = (Budget(calls=call), tuning) if is_rare else (budget, tuning._replace(coefficients={}))
        drift = _DRIFT if self._trials < _CHECKED_EVERY + call // _CHECKED_EVERY else _JUMP
        if _has_moved(arguments, self._tried_at, self._settings, drift):
            tuning = self.tuner.with_steepness(arguments, tuning, is_frequent=True)
            self._trials, self._tried_at = self._trials + 1, {}
        return self.tuner.tuned(arguments, budget, tuning) if budget else tuning


def _copied(arguments: Arguments, names: Iterable[Hashable]) -> dict[Hashable, Any]:
    return {name: np.array(arguments[name]) for name in names}


def _has_moved(arguments: Arguments, before: Arguments, names: Sequence[Hashable], tolerance: float) -> Any:
    """Whether one of these arrays has changed by more than a share of its size."""
    found = False
    for name in (name for name in names if name in before):
        old = before[name].ravel()
        change = (arguments[name] - before[name]).ravel()
        found = found | ~(change @ change <= tolerance**2 * (old @ old))
    return found
