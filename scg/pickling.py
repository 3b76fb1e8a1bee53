"""Pickles graphs and programs for another process, lambdas included.

Expressions are written as a flat table, as a graph may be far deeper than Python can recurse. The library's
own objects go by name, as it compares them by identity.
"""

import contextlib
import copyreg
import functools
import hashlib
import importlib
import io
import os
import pickle
import sys
import types
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from scg._utils.variables.adoption import assign, differing
from scg._utils.variables.digest import Digest
from scg._utils.variables.snapshot import Snapshot, Variable
from scg.errors import GraphError
from scg.ir.expr import NO_CONTEXT, Context, Expr, Primitive
from scg.ir.interval import Interval
from scg.ir.ops.host import BLACKBOX, BlackBox

_FIELDS = [field for field in Expr.__slots__ if field != "__weakref__"]
_ORIGIN = uuid.uuid4()  # with the process id, which a fork changes, this tells processes apart

Process = tuple[uuid.UUID, int]


def this_process() -> Process:
    return _ORIGIN, os.getpid()


def boxes_in(exprs: Iterable[Expr]) -> list[BlackBox]:
    return list(dict.fromkeys(e.attr.box for e in exprs if e.op is BLACKBOX))


def user_code(boxes: Sequence[BlackBox]) -> list[tuple[Any, Any, Any]]:
    """Of each: its function, what fills in its arguments, and the factory of its state."""
    return [(box.function, box.arguments, box.state and box.state.factory) for box in boxes]


@functools.cache
def source_digest() -> str:
    """Tells one version of scg from any other, whose expressions may differ."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.blake2b("".join(file.read_text("utf-8") for file in files).encode(), digest_size=16).hexdigest()


class Portable:
    """Makes `pickle` and `copy` go through `dumps`."""

    def __reduce__(self) -> Any:
        data, exprs = _written(self)
        boxes = boxes_in(exprs)
        return (_loads_with, (data, _Variables.read_by(boxes))) if boxes else (loads, (data,))


class _Variables(NamedTuple):
    """What black boxes read in the process that pickled them."""

    writer: Process
    parent: int
    digests: dict[Variable, Digest]
    pickles: dict[Variable, bytes]

    @classmethod
    def read_by(cls, boxes: Sequence[BlackBox]) -> "_Variables":
        snapshot, pickles = Snapshot(user_code(boxes)), {}
        for variable, value in snapshot.values.items():
            with contextlib.suppress(Exception):  # which matters only if the reader's own value differs
                pickles[variable] = dumps(value)
        return cls(this_process(), os.getppid(), snapshot.digests, pickles)

    def adopt(self) -> None:
        """A process keeps its own against a copy that it made itself, or that one of its workers returns."""
        if self.writer == this_process() or self.parent == os.getpid():
            return
        stale = differing(self.digests)
        for variable in (x for x in stale if x not in self.pickles):
            raise GraphError(
                f"A black box reads `{variable}`, which differs in this process and cannot be pickled. Have the "
                "black box make such an object itself, or through `state=`."
            )
        assign({x: loads(self.pickles[x]) for x in stale}, self.digests)


def _loads_with(data: bytes, variables: _Variables) -> Any:
    thing = loads(data)
    variables.adopt()
    return thing


def dumps(thing: Any) -> bytes:
    return _written(thing)[0]


def _written(thing: Any) -> tuple[bytes, list[Expr]]:
    file = io.BytesIO()
    pickle.dump(source_digest(), file)
    pickler, written = _Pickler(file), 0
    pickler.dump(thing)
    while waiting := pickler.exprs[written:]:
        pickler.dump([[getattr(e, field) for field in _FIELDS] for e in waiting])
        written += len(waiting)
    return file.getvalue(), pickler.exprs


def loads(data: bytes) -> Any:
    file = io.BytesIO(data)
    if pickle.load(file) != source_digest():
        raise GraphError(
            "This graph was pickled by another version of scg. Install the same one in both processes. "
            "To keep a model, keep the code that builds it, and a checkpoint."
        )
    unpickler, filled = _Unpickler(file), 0
    thing = unpickler.load()
    while filled < len(unpickler.exprs):
        for values in unpickler.load():
            for field, value in zip(_FIELDS, values):
                setattr(unpickler.exprs[filled], field, value)
            filled += 1
    for e in unpickler.exprs:
        e.context.interned[e.op.key(e.args, e.attr)] = e
    return thing


def library_objects() -> dict[int, tuple[str, str]]:
    """The module and name of each, by its id."""
    return {
        id(thing): (module, name)
        for module in sorted(sys.modules)
        if module.startswith("scg.")
        for name, thing in vars(sys.modules[module]).items()
        if isinstance(thing, Primitive | Interval | Context)
    }


def _constant(op: Primitive, args: tuple[Expr, ...], attr: Any) -> Expr:
    return op.make(*args, attr=attr)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.exprs: list[Expr] = []
        self.ids: dict[int, Any] = library_objects()

    def persistent_id(self, thing: Any) -> Any:
        if type(thing) is Expr and thing.context is not NO_CONTEXT and id(thing) not in self.ids:
            self.ids[id(thing)] = len(self.exprs)
            self.exprs.append(thing)
        return (
            thing.name
            if isinstance(thing, np.dtype) and thing.kind in "biuf" and thing.isnative
            else self.ids.get(id(thing))
        )

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is Expr:  # all graphs share it, so it must be the reader's own
            return _constant, (thing.op, thing.args, thing.attr)
        if isinstance(thing, types.ModuleType) and type(thing) is not types.ModuleType:  # which cloudpickle misses
            return importlib.import_module, (thing.__name__,)
        if isinstance(thing, Portable):
            return copyreg.__newobj__, (type(thing),), thing.__getstate__()  # type: ignore[attr-defined]
        return super().reducer_override(thing)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.exprs: list[Expr] = []  # empty until the table is read

    def persistent_load(self, key: Any) -> Any:
        match key:
            case int():
                self.exprs += [Expr() for _ in range(len(self.exprs), key + 1)]
                return self.exprs[key]
            case str():
                return np.dtype(key)
        return getattr(importlib.import_module(key[0]), key[1])


copyreg.pickle(Expr, Portable.__reduce__)  # type: ignore[arg-type]
