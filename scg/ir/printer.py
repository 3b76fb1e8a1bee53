"""Prints expressions as a program: one operation on each line, after all that it reads.

    x: f64[3] = stochastic(%4, -inf, inf)

A line gives a value's name, its type and shape, and its primitive. The arguments come first and the attributes after
them. A node keeps the user's name, and any other value gets a number. A loop's body is indented, and its results
follow it. The hashing that derives a random key shows as `key(...)` of what goes into it. The text is the same in each
run.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from scg.ir.expr import ARGUMENT, BITS, CONSTANT, Expr, Primitive, constant, topological_order, value_of
from scg.ir.interval import REAL, Interval
from scg.ir.ops.elementwise import Elementwise
from scg.ir.ops.loops import CARRY, STEP, LoopId
from scg.ir.ops.markers import NAMED, STOCHASTIC
from scg.ir.ops.noise import NOISE
from scg.ir.regions import LoopRun, Region, region

_NODES = (NAMED, STOCHASTIC)
_SHOWN_ELEMENTS = 6  # of a constant
_UNSHOWN = ("shape", "dtype", "culprit", "description", "scope")  # The type shows these, or only errors use them.


def print_program(results: Mapping[str, Expr]) -> str:
    """Return the text of the program that computes these named results."""
    printer = _Printer()
    lines = list(printer.region(region(list(results.values()))))
    for name, e in results.items():
        value = printer.operand(e)
        lines.append(f"return {value}" if value == name else f"return {_quoted(name)} = {value}")
    return "\n".join(lines)


def type_text(e: Expr) -> str:
    """Return, for example, "f64[2, 3]"."""
    element = "bool" if e.dtype.kind == "b" else f"{e.dtype.kind}{8 * e.dtype.itemsize}"
    return f"{element}{list(e.shape)}"


def _quoted(name: str) -> str:
    return name if name.replace(" ", "_").isidentifier() else repr(name)


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Expr, str] = {}
        self.taken: set[str] = {"inf", "nan", "True", "False"}
        self.loops: dict[LoopId, str] = {}
        self.streams: dict[int, int] = {}  # numbered in order, as their own numbers are hashes
        self.objects: dict[int, str] = {}  # attributes that matter only by their identity

    def region(self, body: Region, inits: Mapping[Expr, Expr] | None = None) -> Iterator[str]:
        for item in body.items:
            if isinstance(item, LoopRun):
                yield from self._loop(item)
            elif item.op is CARRY and item in (inits or {}):
                yield self._line(item, [f"init={self.operand((inits or {})[item])}"])
            elif not (_is_literal(item) or _is_hashing(item)):
                yield self._line(item, [*map(self.operand, item.args), *self._attributes(item)])

    def operand(self, e: Expr) -> str:
        if _is_hashing(e):
            parts = topological_order([e], lambda x: x.args if _is_hashing(x) else ())
            return f"key({', '.join(self.names[x] for x in parts if not (_is_hashing(x) or _is_literal(x)))})"
        return str(value_of(e)[()]) if _is_literal(e) else self.names[e]

    def _loop(self, run: LoopRun) -> Iterator[str]:
        name, loop_id = self._loop_name(run.loop_id), run.loop_id
        traits = [word for word in ("reverse", "parallel") if getattr(loop_id, word)]
        yield f"loop {name}({', '.join([f'steps={self.operand(run.count)}', *traits])}):"
        body = list(self.region(run.body, {variable: init for variable, init, _ in run.triples}))
        body += [f"next {self.operand(variable)} = {self.operand(update)}" for variable, _, update in run.triples]
        body += [] if run.proceed is constant(True, run.proceed.dtype) else [f"while {self.operand(run.proceed)}"]
        yield from (f"    {line}" for line in body)
        for e in run.results:
            yield self._line(e, [name, self.operand(e.args[1])])

    def _loop_name(self, loop_id: LoopId) -> str:
        return self.loops.setdefault(loop_id, f"L{len(self.loops)}")

    def _line(self, e: Expr, arguments: list[str]) -> str:
        if e not in self.names:
            own = _own_name(e)
            is_free = isinstance(own, str) and own.isidentifier() and own not in self.taken
            self.names[e] = own if is_free else f"%{len(self.names)}"
            self.taken.add(self.names[e])
        own = [] if _own_name(e) in (None, self.names[e]) else [self._text(_own_name(e))]
        return f"{self.names[e]}: {type_text(e)} = {e.op.name}({', '.join([*arguments, *own])})"

    def _attributes(self, e: Expr) -> list[str]:
        if e.op is CONSTANT:
            values = value_of(e).ravel()
            return [*map(str, values[:_SHOWN_ELEMENTS]), *["…"] * (values.size > _SHOWN_ELEMENTS)]
        if e.op is STEP or e.op is CARRY:
            return [self._loop_name(e.attr.loop_id)]
        if e.op is ARGUMENT:
            return [] if e.attr.interval == REAL else [f"in {e.attr.interval}"]
        if e.op is NOISE:
            return [e.attr.kind, f"stream={self.streams.setdefault(e.attr.stream, len(self.streams))}"]
        if hasattr(e.attr, "_fields"):
            return [f"{name}={self._text(x)}" for name, x in e.attr._asdict().items() if name not in _UNSHOWN]
        is_shown = not (e.attr is None or isinstance(e.attr, np.dtype) or e.attr == e.shape or e.op in _NODES)
        return [self._text(e.attr)] * is_shown

    def _text(self, x: Any) -> str:
        if isinstance(x, range):
            return f"{x.start}:{x.stop}" + f":{x.step}" * (x.step != 1)
        if isinstance(x, Interval | Primitive):
            return str(x)
        if isinstance(x, tuple):
            return f"[{', '.join(map(self._text, x))}]"
        if x is None or isinstance(x, str | int | float):
            return repr(x)
        return self.objects.setdefault(id(x), f"#{len(self.objects)}")


def _own_name(e: Expr) -> Any:
    """Return a node's or an argument's name. That of one of the compiler's own arguments is a tuple of words."""
    name = e.attr if e.op in _NODES else e.attr.name if e.op is ARGUMENT else None
    return "_".join(name) if isinstance(name, tuple) else name


def _is_hashing(e: Expr) -> bool:
    return e.dtype == BITS and not e.shape and isinstance(e.op, Elementwise)


def _is_literal(e: Expr) -> bool:
    return e.op is CONSTANT and not e.shape
