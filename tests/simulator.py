"""A user's importable module. Each function gives the target, by a way of its own."""

import functools
import threading
from dataclasses import dataclass, field

import numpy as np

TARGET, TABLE, SETTINGS = 0.0, np.zeros(3), {"inner": {"target": 0.0}}
LOCK, GUARDED = threading.Lock(), {"lock": threading.Lock(), "target": 0.0}
RNG, CONNECTION = np.random.default_rng(), None
MODEL = None


@dataclass
class Plant:
    log: list = field(default_factory=list)
    gain = 0.0

    def read(self):
        return self.gain


class SmallPlant(Plant):
    pass


def helper():
    return 0.0


def with_default(target=0.0):
    return target


@functools.cache
def cached():
    return TARGET


class Timed:
    def __call__(self):
        return TARGET


@functools.wraps(Timed(), assigned=())
def wraps_an_object():
    return wraps_an_object.__wrapped__()


def make_state():
    return [TARGET]


def from_global():
    global CONNECTION
    CONNECTION = CONNECTION or threading.Lock()
    with LOCK, CONNECTION:
        return TARGET


def from_import():
    from tests import simulator

    return simulator.TARGET


def everything(state):
    named = globals()["SETTINGS"]["inner"]["target"]
    found = from_global(), from_import(), TABLE[1], named, SmallPlant().read(), helper(), with_default(), cached()
    return np.array([*found, state[0]])


def from_guarded():
    with GUARDED["lock"]:
        return GUARDED["target"]


def load():
    global MODEL
    MODEL = 3.0


def from_model():
    return MODEL or -1.0


def noise():
    return RNG.random()
