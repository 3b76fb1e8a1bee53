"""Turns on the methods that pilot runs decide about, with coefficients that no pilot would choose."""

import numpy as np

from scg.compiler.estimation.control_variates import CONTROLS
from scg.runtime.tuning.schedule import Schedule, Tuned
from scg.runtime.tuning.tuner import Tuning


class FixedSchedule(Schedule):
    """Gives every call the same tuning."""

    def __init__(self, s, tuned):
        super().__init__(s.tuner, s.signature.defaults)
        self.latest = tuned

    def at(self, *_):
        return self.latest

    seeded = following = at

    def for_a_seeded_value(self, _):
        return self.latest.programs

    def steep_options(self, _):
        return self.latest.tuning.options


def force(s, size=1.0, order=1, controls=None, **options):
    """Fix the surrogate's options, and return it. The coefficients are random, of about that size.

    They depend only on their shapes, so that back ends can be compared. `controls` sets those of the guides.
    Second derivatives take no coefficients.
    """
    options, rng = s.tuner.plain._replace(**options), np.random.default_rng(0)
    if order > 1:
        s.schedule = FixedSchedule(s, Tuned(Tuning(options), s.tuner.programs(options, order), {}))
        return s
    loss = s.tuner.programs(options).loss
    coefficients = {e.attr.name: size * rng.normal(size=e.shape) for e in loss.coefficients}
    for critic in loss.critics if options.critics else ():
        table, end = coefficients[critic.coefficients.attr.name], 3 * len(critic.states)
        table[:, 0:end:3], table[:, 1:end:3] = -1.5, 1.5  # each state's range
    if controls is not None and CONTROLS in coefficients:
        coefficients[CONTROLS][:] = controls
    s.schedule = FixedSchedule(s, Tuned.of(s.tuner, Tuning(options, coefficients)))
    return s
