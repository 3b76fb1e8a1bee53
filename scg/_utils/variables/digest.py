"""Hashes of Python values, which are equal in processes that hold equal values."""

import collections
import contextlib
import ctypes
import dis
import functools
import hashlib
import io
import pickle
import random
import re
import site
import sys
import sysconfig
import types
import weakref
import zlib
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from scg.errors import LIBRARIES

_INSTALLED = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
PLAIN = (bool, int, float, complex, str, np.generic, np.ndarray, tuple, list, dict, set, types.NoneType)
_CONTAINERS = (*PLAIN, frozenset, types.SimpleNamespace, collections.deque, functools.partial, types.MethodType)
_BOOKKEEPING = re.compile(r"_.*_|_abc_impl")  # the names of what Python itself keeps in a class
_FUNCTIONS = (types.FunctionType, staticmethod, classmethod, property)
CACHED = type(functools.cache(len))
_checksums: dict[int, int] = {}  # of arrays that cannot change, by their id


class Digest(NamedTuple):
    """The hash of a value, and whether it covers all of it."""

    value: bytes
    is_complete: bool  # False if part of it cannot be pickled, such as a lock or a connection


def look_up(module: Any, path: str) -> Any:
    """Return the attribute of a module at a dotted path. An empty path gives the module."""
    return functools.reduce(getattr, path.split("."), module) if path else module


def is_importable_by_name(thing: Any) -> bool:
    """Whether another process finds this function or class by importing it."""
    with contextlib.suppress(AttributeError, KeyError):
        return is_imported(thing.__module__) and look_up(sys.modules[thing.__module__], thing.__qualname__) is thing
    return False


def is_imported(module: str) -> bool:
    """Whether a worker imports this module, rather than receiving its contents pickled by value."""
    by_value = cloudpickle.list_registry_pickle_by_value()
    return module != "__main__" and not any(f"{module}.".startswith(f"{name}.") for name in by_value)


def namespace_of(module: Any) -> dict[str, Any]:
    """Return a module's globals. Unlike `vars`, this does not trigger a module that loads lazily."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), types.ModuleType) else {}


@functools.cache
def is_followed(module: str | None) -> bool:
    """Whether a module's variables are tracked: it is not scg, a library that scg uses, or the standard library."""
    package = str(module).partition(".")[0]
    return package not in LIBRARIES and package not in sys.stdlib_module_names


def is_installed(module: str) -> bool:
    """Whether a module's file lies in site-packages or the standard library."""
    return str(namespace_of(sys.modules.get(module)).get("__file__")).startswith(_INSTALLED)


def is_users(module: str) -> bool:
    """Whether a module is the user's own code, rather than an installed package."""
    return is_followed(module) and not is_installed(module)


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> tuple[frozenset[str], tuple[str, ...], tuple[tuple[str, int], ...]]:
    """Return the names that code and its nested functions use, the globals among them, and (module, level) imports."""
    steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    names, read = set(code.co_names), {x.argval for x in steps if x.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    imports = [(x.argval, steps[k - 2].argval) for k, x in enumerate(steps) if x.opname == "IMPORT_NAME"]
    for inner in (names_in(x) for x in code.co_consts if isinstance(x, types.CodeType)):
        names, read, imports = names | inner[0], read.union(inner[1]), [*imports, *inner[2]]
    return frozenset(names), tuple(sorted(read)), tuple(imports)


def _checksum(array: np.ndarray) -> int:
    """Return an array's CRC-32, which is cached if nothing can write to the array."""
    if id(array) in _checksums and not array.flags.writeable:
        return _checksums[id(array)]
    checksum, base = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data), array
    while isinstance(base, np.ndarray) and not base.flags.writeable and isinstance(base.base, np.ndarray):
        base = base.base
    if not base.flags.writeable:
        _checksums[id(array)] = checksum
        weakref.finalize(array, _checksums.pop, id(array), None)
    return checksum


class _Pickler(pickle.Pickler):
    """A pickler whose output is only hashed. It records the modules, classes and functions that it meets."""

    def __init__(self, met: dict[int, Any]) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, pickle.HIGHEST_PROTOCOL)
        self.met = met

    def digest(self, value: Any) -> bytes:
        self.file.seek(0)
        self.file.truncate()
        self.clear_memo()
        self.dump(value)
        return hashlib.blake2b(self.file.getvalue(), digest_size=16).digest()

    def reducer_override(self, x: Any) -> Any:
        if x is tuple:
            return NotImplemented
        if isinstance(x, type | types.FunctionType | types.ModuleType | CACHED):
            self.met[id(x)] = x
        parts = self._parts(x)
        if parts is not None:
            return tuple, (), parts  # as the state, so that they may refer to x
        if isinstance(x, ctypes.CDLL):
            raise pickle.PicklingError("Its handle is of use to one process only.")
        reducer = cloudpickle.Pickler.dispatch_table.get(type(x))
        return reducer(x) if reducer else NotImplemented

    def _parts(self, x: Any) -> Any:
        """Return what stands for x in a hash, or None to pickle it as usual."""
        if isinstance(x, types.ModuleType):
            is_sent = not is_imported(x.__name__) and x.__name__ != "__main__"
            return [v for name, v in vars(x).items() if not name.startswith("__")] if is_sent else [x.__name__]
        if isinstance(x, type | types.FunctionType | CACHED):
            name = [x.__module__, x.__qualname__]
            if is_importable_by_name(x) or not is_followed(x.__module__) and isinstance(x, type):
                return name
            if isinstance(x, type):
                return [name[1], x.__bases__, attributes(x)]
            if isinstance(x, CACHED):
                return [x.__wrapped__]
            read = names_in(x.__code__)[1] if is_followed(x.__globals__.get("__name__")) else ()
            found = [x.__globals__.get(name) for name in read]
            return [x.__code__, x.__defaults__, x.__kwdefaults__, x.__closure__, vars(x), found]
        if isinstance(x, types.CodeType):
            return [x.co_code, x.co_names, [sorted(map(repr, c)) if type(c) is frozenset else c for c in x.co_consts]]
        if isinstance(x, types.MethodType):
            return [x.__func__, x.__self__]
        if type(x) in (np.ndarray, np.memmap) and not x.dtype.hasobject:
            return [str(x.dtype), x.shape, _checksum(x)]
        if isinstance(x, _GENERATORS):  # workers with copies of one would all draw the same
            return [type(x).__name__]
        if type(x).__module__.startswith("scg.") and not isinstance(x, tuple):
            return [id(x), x._user_code if hasattr(type(x), "_user_code") else None]
        return None


class _PartialPickler(_Pickler):
    """The fallback for a value that cannot be pickled, which hashes only its data and the user's own objects."""

    def persistent_id(self, x: Any) -> Any:
        """Encode strings and sets so that equal ones give equal bytes in any process."""
        if type(x) in (set, frozenset):
            return repr(sorted(repr(member) for member in x if isinstance(member, PLAIN))).encode()
        return x.encode(errors="replace") + b"." if type(x) is str else None

    def _parts(self, x: Any) -> Any:
        parts = super()._parts(x)
        if parts is not None or isinstance(x, (*_CONTAINERS, *_FUNCTIONS, types.CellType, np.dtype)):
            return parts
        return [type(x), getattr(x, "__dict__", None)] if is_users(type(x).__module__) else [type(x).__name__]


def attributes(cls: type) -> dict[str, Any]:
    """Return a class's own attributes, without those that Python keeps for itself."""
    return {
        name: x
        for name, x in vars(cls).items()
        if isinstance(x, _FUNCTIONS) or not (_BOOKKEEPING.fullmatch(name) or isinstance(x, types.MemberDescriptorType))
    }


class Digester:
    """Computes digests, and collects in `met`, by id, the modules, classes and functions within the values."""

    def __init__(self) -> None:
        self.met: dict[int, Any] = {}
        self._whole, self._partial = _Pickler(self.met), _PartialPickler(self.met)

    def __call__(self, value: Any) -> Digest:
        with contextlib.suppress(Exception):  # which may be of any kind, from an object's own `__reduce__`
            return Digest(self._whole.digest(value), True)
        with contextlib.suppress(Exception):
            return Digest(self._partial.digest(value), False)
        return Digest(b"", False)
