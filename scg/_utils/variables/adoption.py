"""Makes this process's variables agree with another's snapshot."""

import ast
import contextlib
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from scg._utils.variables.digest import CACHED, Digest, Digester, is_users, namespace_of
from scg._utils.variables.snapshot import MISSING, Variable
from scg.errors import GraphError

agreed: dict[Variable, Digest] = {}  # the snapshot that this process last came to agree with
_unset_at_fork: dict[str, set[str]] = {}  # the globals that were None, by module
_initialized: dict[Variable, bool] = {}  # whether a pool's initializer gave it its value


def _note_fork() -> None:
    """Record which of the user's globals are None as a child process starts."""
    for name, module in list(sys.modules.items()):
        if is_users(name):
            _unset_at_fork[name] = {key for key, value in namespace_of(module).items() if value is None}


os.register_at_fork(after_in_child=_note_fork)


@functools.cache
def _unset_in_source(module: str) -> set[str]:
    """Return the globals whose last top-level assignment in a module's source is None."""
    latest: dict[str, Any] = {}
    with contextlib.suppress(KeyError, OSError, SyntaxError, TypeError):
        for line in ast.parse(inspect.getsource(sys.modules[module])).body:
            if isinstance(line, ast.Assign | ast.AnnAssign):
                targets = line.targets if isinstance(line, ast.Assign) else [line.target]
                latest |= {x.id: line.value for x in targets if isinstance(x, ast.Name)}
    return {name for name, value in latest.items() if isinstance(value, ast.Constant) and value.value is None}


def _is_initialized(x: Variable) -> bool:
    """Whether a global began as None in this process, and was set before any black box read it."""
    if x not in _initialized:
        is_set = not x.owner and x.get() is not None
        at_fork = _unset_at_fork.get(x.module)
        _initialized[x] = is_set and x.name in (_unset_in_source(x.module) if at_fork is None else at_fork)
    return _initialized[x]


def _is_importable(module: str) -> bool:
    """Whether a module can be imported here. If not, its functions were pickled by value, with their globals."""
    try:
        importlib.import_module(module)
    except ImportError:
        return False
    return True


def differing(digests: Mapping[Variable, Digest]) -> list[Variable]:
    """Return the variables that have another value here. A resource that only one process has opened is left out."""
    digest = Digester()
    unset = digest(None)

    def differs(x: Variable, theirs: Digest) -> bool:
        if not _is_importable(x.module) or theirs == unset and _is_initialized(x):
            return False
        ours = digest(x.get())
        return ours != theirs and (ours.is_complete and theirs.is_complete or unset not in (ours, theirs))

    return [x for x, theirs in digests.items() if differs(x, theirs)]


def assign(values: Mapping[Variable, Any], variables: Iterable[Variable]) -> None:
    """Set variables to new values. If any is set, clear the caches of the memoised functions among `variables`."""
    for variable, value in values.items():
        try:
            if value is MISSING:
                delattr(*variable.holder())
            else:
                setattr(*variable.holder(), value)
        except (AttributeError, ImportError, TypeError, ValueError) as error:
            raise GraphError(
                f"A black box reads `{variable}`, which differs in this process and cannot be set: {error}. "
                "Start new workers after changing a module's code."
            ) from error
        _initialized[variable] = False
        agreed.pop(variable, None)
    for value in map(Variable.get, variables) if values else ():
        if isinstance(value, CACHED):
            value.cache_clear()
