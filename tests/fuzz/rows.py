"""What a row of the fuzzer's tables can say about itself."""

from collections import Counter
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple


class Hazard(Enum):
    """What a program may get a `BiasError` for."""

    JUMP = "a jump, or a support that moves"
    UNPROVEN = "no jump, but only a proof could tell"
    KINK = "a kink, which is refused in second derivatives alone"


class Row(NamedTuple):
    written: Callable  # (w, *operands), as a user would write it; `w` is the world that runs the program
    hazard: Hazard | None = None
    meant: Callable | None = None  # the same function for the truth, if NumPy cannot evaluate it as written
    singular: Callable | None = None  # (w, *operands) -> where a `NumericalError` is right
    unstable: Callable | None = None  # (w, *operands) -> where rounding swamps the derivatives of the formula


def merged(*tables):
    """One table of all the entries. A name that came twice would silently drop one."""
    twice = [name for name, count in Counter(name for table in tables for name in table).items() if count > 1]
    assert not twice, f"The fuzzer's tables have these names twice: {twice}"
    return {name: entry for table in tables for name, entry in table.items()}


def rows(table, hazard=None):
    """With each bare function made into a row."""
    return {name: row if isinstance(row, Row) else Row(row, hazard) for name, row in table.items()}


def jump(written, **more):
    return Row(written, Hazard.JUMP, **more)


def unproven(written, **more):
    return Row(written, Hazard.UNPROVEN, **more)


def kink(written, **more):
    return Row(written, Hazard.KINK, **more)
