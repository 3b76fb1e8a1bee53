"""Chooses the directions along which a gradient is checked."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from scg.diagnostics.differences import Direction
from scg.distributions.constraints import Constraint
from scg.graph.declarations import Param
from scg.uncertainty.estimate import element

FEW_ELEMENTS = 8  # A parameter with no more is checked in each.
_SUSPECTS, _SUSPICIOUS = 2, 4  # how many elements of a parameter at most, and from how many standard errors


class Pilot(NamedTuple):
    """A rough estimate of one parameter's gradient, which serves to choose directions and never as evidence."""

    mean: np.ndarray
    stderr: np.ndarray


def directions(
    param: Param, origin: np.ndarray, own: Pilot, alternatives: Sequence[Pilot], rng: np.random.Generator
) -> Iterator[Direction]:
    """Yield the directions in which to check a parameter. A small one is checked in each element.

    A large one is checked along its gradient, along a random direction, and in the elements where the pilots of
    alternative estimators disagree with its own.
    """
    # A simplex or a Cholesky factor moves only within its set. For these, `pull_back` is its own transpose.
    bound_together = type(param.constraint).fault is not Constraint.fault

    def along(label: str, vector: np.ndarray, scaled: bool = True) -> Iterator[Direction]:
        """Yield the direction unless it is zero. If `scaled`, the vector is in the constraint's free coordinates."""
        vector = param.constraint.pull_back(origin.astype(float), vector) if scaled or bound_together else vector
        if np.any(vector):
            yield Direction(label, param, origin, vector / np.abs(vector).max())

    for position in range(origin.size) if origin.size <= FEW_ELEMENTS else _suspects(own, alternatives):
        unit = np.zeros(origin.shape)
        unit.flat[position] = 1
        yield from along(element(param.name, np.unravel_index(position, origin.shape)), unit, scaled=False)
    if origin.size > FEW_ELEMENTS:
        uphill = param.constraint.pull_back(origin.astype(float), own.mean)
        yield from along(f"{param.name}, along its gradient", uphill)
        yield from along(f"{param.name}, at random", rng.choice([-1.0, 1.0], origin.shape))


def _suspects(own: Pilot, alternatives: Sequence[Pilot]) -> list[int]:
    """Return the flat indices of the few elements in which an alternative differs most, and significantly."""
    found: list[int] = []
    for alternative in alternatives:
        noise = np.hypot(own.stderr, alternative.stderr) + 1e-5 * np.abs(own.mean).max() + np.finfo(float).tiny
        with np.errstate(over="ignore"):
            distances = (np.abs(own.mean - alternative.mean) / noise).ravel()
        found += [k for k in np.argsort(-distances)[:_SUSPECTS].tolist() if distances[k] > _SUSPICIOUS]
    return list(dict.fromkeys(found))
