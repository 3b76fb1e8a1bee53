"""The baselines that users can ask for."""

from dataclasses import dataclass
from numbers import Real

from scg.errors import GraphError
from scg.ir.expr import Array


@dataclass(frozen=True)
class MovingAverage:
    """The average Q̂ of past calls. Each call's weight shrinks by `decay` with each later call."""

    decay: float = 0.9

    def __post_init__(self) -> None:
        if not 0 <= self.decay < 1:
            raise GraphError(f"The decay of a moving average must be in [0, 1), but is {self.decay}.")


@dataclass(frozen=True, eq=False)
class Learned:
    """A critic: `scale * expr` is subtracted, and `expr` is trained towards Q̂ / scale by the same gradient."""

    expr: Array
    scale: float = 1.0

    def __post_init__(self) -> None:
        if not (isinstance(self.scale, Real) and 0 < abs(float(self.scale)) < float("inf")):
            raise GraphError(f"The scale of a learned baseline must be a finite number, not zero: got {self.scale}.")
