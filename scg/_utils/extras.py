"""Imports what only some features need."""

import importlib
from types import ModuleType

from scg.errors import Error


class MissingExtra(Error, ImportError):
    """A feature needs a package that is not installed."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional module, or raise `MissingExtra` with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtra(f'This needs {error.name}. In a clone of scg, run: pip install ".[{extra}]"') from error
