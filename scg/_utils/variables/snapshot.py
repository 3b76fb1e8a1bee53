"""Finds the variables that some callables may read, and takes a digest of each."""

import contextlib
import importlib.util
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from scg._utils.variables.digest import (
    CACHED,
    PLAIN,
    Digest,
    Digester,
    attributes,
    is_followed,
    is_importable_by_name,
    is_imported,
    is_installed,
    is_users,
    look_up,
    names_in,
)

_BY_ANY_NAME = frozenset({"eval", "exec", "getattr", "vars", "__dict__"})  # may read any module that is met
_OF_FUNCTIONS = ("__code__", "__defaults__", "__kwdefaults__", "__dict__")
MISSING: Any = NotImplemented  # an unset or only inherited attribute; this object keeps its identity when pickled


class Variable(NamedTuple):
    """An attribute of a module, or of a class or function in it. An integer `name` is a cell of a closure."""

    module: str
    owner: str
    name: str | int

    def __str__(self) -> str:
        return ".".join(str(part) for part in self if part != "")

    def holder(self) -> tuple[Any, str]:
        """Return the object and the attribute name with which to get or set the variable."""
        owner = look_up(importlib.import_module(self.module), self.owner)
        return (owner.__closure__[self.name], "cell_contents") if isinstance(self.name, int) else (owner, self.name)

    def get(self) -> Any:
        """Return the variable's value in this process, or `MISSING`."""
        with contextlib.suppress(AttributeError, ImportError, ValueError):
            holder, name = self.holder()
            is_namespace = isinstance(holder, type | types.ModuleType)
            return vars(holder).get(name, MISSING) if is_namespace else getattr(holder, name)
        return MISSING


class Snapshot:
    """The present values and digests of all the variables that some callables may read.

    `own` is the digest of the callables themselves: of what their pickle holds.
    """

    def __init__(self, callables: Any = None) -> None:
        self._digest = Digester()
        self.own = self._digest(callables).value
        self.digests: dict[Variable, Digest] = {}
        self.values: dict[Variable, Any] = {}
        self._names: set[str] = set()
        self._modules: dict[str, Any] = {}
        self._read_whole: set[str] = set()  # the modules with a function that calls `globals`
        followed = 0
        while fresh := list(self._digest.met.values())[followed:]:
            followed += len(fresh)
            for thing in fresh:
                self._take(self._follow(thing))
            self._take(self._globals())

    def _take(self, variables: Iterable[Variable]) -> None:
        """Record the value and digest of each variable that is new."""
        for variable in list(variables):
            if variable not in self.values:
                value = variable.get()
                self.values[variable], self.digests[variable] = value, self._digest(value)

    def _meet(self, thing: Any) -> None:
        """Queue a module, class or function to be followed."""
        if thing is not None:
            self._digest.met[id(thing)] = thing

    def _follow(self, thing: Any) -> Iterator[Variable]:
        """Yield the variables of a class or a function. Of an installed package, only plain public settings count."""
        if isinstance(thing, types.ModuleType):
            if is_imported(name := thing.__name__) and is_followed(name) and thing is sys.modules.get(name):
                self._modules[name] = thing
            return
        if not isinstance(thing, type):
            self._digest(vars(thing).get("__wrapped__"))  # which may be any callable object; this meets its code
        if not isinstance(thing, CACHED) and is_followed(thing.__module__):
            names = self._of_class(thing) if isinstance(thing, type) else self._of_function(thing)
            if is_importable_by_name(thing):
                yield from (Variable(thing.__module__, thing.__qualname__, name) for name in names)

    def _of_class(self, cls: type) -> list[str | int]:
        own = attributes(cls)
        for thing in (*cls.__bases__, *(x for x in own.values() if isinstance(x, types.FunctionType))):
            self._meet(thing)
        if is_installed(cls.__module__):
            return [name for name, x in own.items() if _is_setting(name, x)]
        return [name for base in cls.__mro__ if is_users(base.__module__) for name in attributes(base)]

    def _of_function(self, function: types.FunctionType) -> list[str | int]:
        self._read(function)
        cells = range(len(function.__closure__ or ()))
        return [] if is_installed(function.__module__) else [*_OF_FUNCTIONS, *cells]

    def _read(self, function: types.FunctionType) -> None:
        """Record the names that a function's code uses, and queue the modules that it may read them from."""
        names, _, imports = names_in(function.__code__)
        module = function.__globals__.get("__name__", "")
        self._meet(sys.modules.get(module))
        self._read_whole |= {module} if "globals" in names else set()
        self._names |= names - _BY_ANY_NAME if is_installed(module) or not is_followed(module) else names
        for name, level in () if is_installed(module) else imports:
            with contextlib.suppress(ImportError, TypeError):
                name = importlib.util.resolve_name("." * level + name, function.__globals__.get("__package__"))
                self._meet(sys.modules.get(name))
                self._meet(sys.modules.get(name.partition(".")[0]))

    def _globals(self) -> Iterator[Variable]:
        """Yield each global of any module met whose name the code uses, since code may get a module as a value."""
        by_any_name = not self._names.isdisjoint(_BY_ANY_NAME)
        for module, namespace in ((name, vars(x)) for name, x in self._modules.items()):
            installed = is_installed(module)
            is_whole = (by_any_name or module in self._read_whole) and not installed
            for name in sorted(namespace if is_whole else self._names.intersection(namespace)):
                value = namespace[name]
                if _is_setting(name, value) if installed else not name.startswith("__"):
                    yield Variable(module, "", name)
                elif _is_part_of(module, value):
                    self._meet(value)


def _is_part_of(module: str, value: Any) -> bool:
    """Whether a value is a submodule of a module, or a function or class defined in it."""
    if isinstance(value, types.ModuleType):
        return value.__name__.startswith(f"{module}.")
    return isinstance(value, types.FunctionType | type) and value.__module__ == module


def _is_setting(name: str, value: Any) -> bool:
    """Whether an attribute is public, and holds only plain data."""
    if isinstance(value, dict | list | tuple | set):
        members = value.values() if isinstance(value, dict) else value
        return name[0] != "_" and all(_is_setting(name, x) for x in members)
    return name[0] != "_" and isinstance(value, PLAIN)
