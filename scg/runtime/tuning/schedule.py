"""Decides when the pilots run: for a seeded call, along a sequence of calls, and along the steps of `fit`."""

from collections.abc import Callable, Hashable, Mapping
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
        self._calls = self._next_look = self._jumps = 0
        self._checked_at = self._tried_at = dict[Hashable, Any]()

    def described(self) -> Tuned:
        """Return the tuning of the last `fit` or call with no seed, or else the one that a first call would get."""
        try:
            self._described = self.latest or self._described or self.at(self._defaults)
        except Error as refusal:
            return Tuned(Tuning(self.tuner.plain), self.tuner.base, {}, refusal)
        return self._described

    def after_fit(self, tuned: Tuned) -> None:
        """Describe this tuning from now on. Further calls may be at any parameters, so they start anew."""
        self._described, self.latest, self._calls = tuned, None, 0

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

    def declared(self) -> Tuned:
        """Return the tuning of a seeded call at the default values. All seeded calls take its sampling scheme."""
        if self._declared is None:
            self._declared = Tuned.of(self.tuner, self.tuner.tuned(self._defaults, Budget(), keeps_slope=True))
        return self._declared

    def for_a_seeded_value(self) -> Programs:
        """Return programs whose value is from the samples of a seeded gradient, even if that gradient is refused."""
        try:
            return self.declared().programs
        except Error:
            return self.tuner.base

    def seeded(self, arguments: Arguments) -> Tuned:
        """Return the tuning of a seeded call. Its pathwise gradient stays the slope of its value."""
        if all(arguments[name] is x for name, x in self._defaults.items()):
            return self.declared()
        if not (self.for_a_seeded_value().request.critics or self.tuner.may_be_steep):
            return self.declared()
        return self._remembered("seeded", arguments, lambda: self._moved(arguments))

    def _moved(self, arguments: Arguments) -> Tuning:
        """Carry the declared tuning over to other arguments. Critics that are not fitted again there could hurt."""
        tuner = self.tuner
        tuning = self._declared.tuning if self._declared else Tuning(tuner.plain)
        if all(np.array_equal(arguments[name], x) for name, x in self._defaults.items()):
            return self.declared().tuning
        tuning = tuner.with_steepness(arguments, tuning, is_frequent=True) if tuner.may_be_steep else tuning
        if tuning.options.critics and _has_moved(arguments, self._defaults, self._settings, _DRIFT):
            if tuner.critics_pay_in_one_call(tuning):
                return tuner.with_critics(arguments, tuning)
            return tuning._replace(options=tuning.options._replace(critics=False))
        return tuning

    def steep_options(self, arguments: Arguments) -> Options:
        """Return options that say which nodes are too steep at these arguments. That has no history either."""
        try:
            may_be_steep = self.tuner.may_be_steep
        except Error:  # Second derivatives will say why, in their own terms.
            may_be_steep = False
        return self.seeded(arguments).tuning.options if may_be_steep else self.tuner.plain

    # --- with no seed

    def following(self, arguments: Arguments) -> Tuned:
        """Return the tuning for the next of a sequence of calls."""
        call, self._calls = self._calls, self._calls + 1
        if call < self._next_look and self.latest:
            return self.latest
        tuner, tuning = self.tuner, self.latest and self.latest.tuning
        budget, is_steep = budget_at(call) if tuning else Budget(), tuner.may_be_steep
        if tuning and call % _CHECKED_EVERY == 0 and _has_moved(arguments, self._checked_at, self._settings, _JUMP):
            # Calls that keep jumping about would spend their time on pilots.
            self._jumps += 1
            is_rare = self._jumps < call.bit_length()
            budget, tuning = (Budget(calls=call), tuning) if is_rare else (budget, tuning._replace(coefficients={}))
        if is_steep and tuning and _has_moved(arguments, self._tried_at, self._settings, _DRIFT):
            tuning, self._tried_at = tuner.with_steepness(arguments, tuning, True), _copied(arguments, self._settings)
        if budget:
            tuning = tuner.tuned(arguments, budget, tuning) if tuning else self.at(arguments).tuning
        assert tuning
        if not self.latest or tuning is not self.latest.tuning:
            self._tried_at = self._tried_at or _copied(arguments, self._settings if is_steep else ())
            self.latest = Tuned.of(tuner, tuning)
        if call % _CHECKED_EVERY == 0:
            self._checked_at = _copied(arguments, self._settings if self.latest.coefficients else ())
        self._next_look = 0 if is_steep else (call // _CHECKED_EVERY + 1) * _CHECKED_EVERY
        return self.latest


def _copied(arguments: Arguments, names: Any) -> dict[Hashable, Any]:
    return {name: np.array(arguments[name]) for name in names}


def _has_moved(arguments: Arguments, before: Arguments, names: list[Hashable], tolerance: float) -> bool:
    """Whether one of these arrays has changed by more than a share of its size."""
    for name in (name for name in names if name in before):
        old = before[name].astype(float, copy=False)
        change = arguments[name] - old
        if not np.vdot(change, change) <= tolerance**2 * np.vdot(old, old):
            return True
    return False
