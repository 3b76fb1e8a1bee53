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
    """Return the innermost line on the stack that belongs to the user, rather than to scg or a library."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in LIBRARIES:
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno)


class Error(Exception):
    """The base of all of scg's errors. Its text ends with the line of the user's code that is at fault.

    Args:
        message: What is wrong.
        site: That line's file and number, kept as `.site`. By default, the user's line that is now running.
    """

    def __init__(self, message: str, site: Site | None = None) -> None:
        super().__init__(message)
        self.site = site or caller()

    def __str__(self) -> str:
        return f"{self.args[0]}\n  at {self.site}"


class GraphError(Error, ValueError):
    """A graph or a call that is malformed or too large. It is also a `ValueError`.

    Args:
        message: What is wrong.
        site: The user's line at fault, kept as `.site`.

    Example:
        >>> try:
        ...     scg.Bernoulli()
        ... except scg.GraphError as error:
        ...     print(error.args[0])
        Bernoulli needs exactly one of `probs=` and `logits=`.
    """


class BiasError(Error):
    """The derivative that was asked for would be wrong on average, as when a parameter moves a discontinuity.

    Only calls that differentiate raise it: `value` and `sample` still work.

    Args:
        message: Why it would be biased.
        site: The user's line at fault, kept as `.site`.

    Example:
        >>> g = scg.Graph()
        >>> _ = g.cost("c", g.stochastic("k", scg.Poisson(3.0)) > g.param("t", 1.5))
        >>> try:
        ...     scg.surrogate(g).grad()
        ... except scg.BiasError as error:
        ...     print("is a staircase" in str(error))
        True
    """


class NumericalError(Error):
    """An argument outside its domain, an index out of range, or a NaN or infinite result.

    Args:
        message: What is wrong.
        site: The user's line at fault, kept as `.site`.
        entry: The name of the input or parameter that caused it and an index into that, or None. Kept as `.entry`.
    """

    def __init__(self, message: str, site: Site | None = None, entry: Entry | None = None) -> None:
        super().__init__(message, site)
        self.entry = entry
