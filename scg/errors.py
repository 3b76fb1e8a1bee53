"""The errors that users see, each with the line of their own code that caused it."""

import linecache
import sys
from types import FrameType
from typing import NamedTuple

LIBRARIES = frozenset({"scg", "numpy", "scipy", "autograd", "jax", "optree", "pandas", "contextlib", "functools"})


Entry = tuple[str, tuple[int, ...]]  # the name of an input or a parameter, and an index into it


class Site(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}" + (f": {source}" if source else "")


def caller() -> Site:
    """The innermost line on the stack that belongs to the user."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in LIBRARIES:
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno)


class Error(Exception):
    """The base of all of scg's errors. `site` is the user's line at fault."""

    def __init__(self, message: str, site: Site | None = None) -> None:
        super().__init__(message)
        self.site = site or caller()

    def __str__(self) -> str:
        return f"{self.args[0]}\n  at {self.site}"


class GraphError(Error, ValueError):
    """A malformed graph or call."""


class BiasError(Error):
    """The gradient that was asked for would be biased."""


class NumericalError(Error):
    """An argument outside its domain, an index out of range, or a NaN or infinite result.

    `entry` is the entry of an input or a parameter that caused it, if one did.
    """

    def __init__(self, message: str, site: Site | None = None, entry: Entry | None = None) -> None:
        super().__init__(message, site)
        self.entry = entry
