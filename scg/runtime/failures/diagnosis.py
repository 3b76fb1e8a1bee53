"""Finds what went wrong in a call, by running it again slowly. So the fast path needs only one flag.

Each element that is not finite carries the number of its origin along. So a NaN that is masked takes no blame.
"""

import functools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from scg.backends.base import Arguments
from scg.backends.reference import Environment, Reference
from scg.errors import Entry, NumericalError
from scg.ir.expr import ARGUMENT, CONSTANT, Expr
from scg.ir.ops.elementwise import Elementwise, exclude, unknown_slope, where
from scg.ir.ops.host import BLACKBOX, OPEN_STATE
from scg.ir.ops.linalg import CHOLESKY
from scg.ir.ops.lookup import GATHER
from scg.ir.ops.loops import AT_STEP, LAST, STACK
from scg.ir.ops.markers import CHECKED, VIOLATION, Marker, complaint
from scg.ir.ops.shapes import ASSEMBLE, Rearrangement
from scg.ir.regions import LoopRun, Region
from scg.runtime.failures.blame import Blame, ElementIndex, Origins, at, entries_behind, holding, index_of
from scg.runtime.failures.probe import NO_STEP, LoopProbe

_LONG_LOOP, _MOST_LOOPED = 20_000, 500_000  # operations in NumPy: that repay compiling a loop; and in all loops
_MOST_REPLAYS = 20  # of single steps, on the way back from one value


class TooSlow(Exception):
    """The loops have more steps than a diagnosis may take."""


def _operations(block: Region) -> int:
    return sum(x.loop_id.length * _operations(x.body) if isinstance(x, LoopRun) else 1 for x in block.items)


def _has_state(block: Region) -> bool:
    """A step of such a loop cannot be taken again alone."""
    return any(
        _has_state(x.body) if isinstance(x, LoopRun) else x.op is OPEN_STATE or x.op is BLACKBOX and x.attr.box.state
        for x in block.items
    )


def _worst(value: Any) -> ElementIndex:
    """The first NaN, else the first infinity."""
    nan = np.isnan(value)
    return index_of(np.argmax(nan if nan.any() else np.isinf(value)), nan.shape)


def _carried(e: Expr, i: int, args: Sequence[Any], origin_ids: np.ndarray) -> np.ndarray:
    """For each element of e, the number of an element of argument i that reaches it."""
    if e.op is where:
        return np.where(args[0] == (i == 1), origin_ids, 0)
    if e.op is exclude:
        return np.where(args[0], 0, origin_ids)
    if isinstance(e.op, Elementwise | Marker):
        return origin_ids
    if e.op is ASSEMBLE:
        like_ids: Any = SimpleNamespace(shape=e.shape, dtype=origin_ids.dtype, attr=e.attr)
        return e.op.evaluate(like_ids, *(origin_ids if k == i else 0 for k in range(len(args))))
    if isinstance(e.op, Rearrangement) or e.op is GATHER or e.op is AT_STEP:
        return np.asarray(e.op.evaluate(e, origin_ids, *args[1:]))
    kept = {a: b for a, b in e.op.axes(e, i).items() if origin_ids.shape[a] == e.shape[b]}
    origin_ids = np.moveaxis(origin_ids, sorted(kept, key=kept.__getitem__), range(len(kept)))
    none = np.iinfo(np.int64).max
    first = origin_ids.min(tuple(range(len(kept), origin_ids.ndim)), where=origin_ids > 0, initial=none)
    return np.where(first < none, first, 0).reshape([n if b in kept.values() else 1 for b, n in enumerate(e.shape)])


class Diagnosis(Reference):
    def __init__(self, results: Sequence[Expr], culprits: Mapping[int, Expr], inputs: Sequence[str]) -> None:
        super().__init__(results)
        self.culprits, self.inputs, self.origins = culprits, inputs, Origins()
        self.origin_ids: dict[Expr, np.ndarray] = {}  # of the values that are not all finite
        self.steps: dict[Expr, int] = {}  # of the loops under way
        self.looped = self.replays = 0
        self.probe = functools.cache(LoopProbe)

    @np.errstate(all="ignore")
    def explain(self, arguments: Arguments, watched: Mapping[int, str]) -> NumericalError | None:
        """The error for the first failed requirement, else for the first watched result that is not finite."""
        self.arguments = arguments
        try:
            results = self(arguments)
        except NumericalError as error:
            return error.with_traceback(None)  # whose frames hold the arrays
        for k, subject in watched.items():
            if not np.isfinite(results[k]).all():
                index = _worst(results[k])
                blame = self._blame(self.results[k], results[k], index)
                if blame is None:
                    return NumericalError(f"{subject} is {results[k][index]:g}.")
                site = None if blame.expr.op is CONSTANT else blame.expr.site
                return NumericalError(f"{subject} is {results[k][index]:g}.{blame}", site, blame.entry)
        return None

    def evaluate(self, e: Expr, args: Sequence[Any]) -> Any:
        value = super().evaluate(e, args)
        if e.op is VIOLATION and value.any():
            raise self._violation(e, args[1], index_of(np.argmax(value), value.shape))
        self.origin_ids.pop(e, None)
        if e.is_float and e.op is not CONSTANT and not np.isfinite(value).all():
            self.origin_ids[e] = self._trace(e, args, value)
        return value

    def forget(self, e: Expr, values: Environment) -> None:
        super().forget(e, values)
        self.origin_ids.pop(e, None)

    def _violation(self, e: Expr, values: Any, index: ElementIndex) -> NumericalError:
        culprit, values = self.culprits[e.attr.culprit], np.broadcast_to(values, e.shape)
        message = complaint(e.attr.description, e.attr.domain, f"{values[index]:g}")
        place, entry = self._place(e.args[1], index, self.steps, False)
        blame = None if entry else self._blame(e.args[1], values, index)
        return NumericalError(
            f"{message}, in {culprit.context.describe(culprit)}{place}.{blame or ''}",
            culprit.site,
            blame.entry if blame else entry,
        )

    def _place(
        self, e: Expr, index: ElementIndex, steps: Mapping[Expr, int], computed: bool
    ) -> tuple[str, Entry | None]:
        """Words for where an offending element is: in the data if that can be told, else in the user's array."""
        for name, position in entries_behind(e.args[0] if e.op is exclude else e, index, steps, computed):
            if name in self.inputs or not computed:
                words, entry = holding(name, self.arguments[name], position)
                return f": {words}", entry
        own = e.source.shape
        return at(index[len(index) - len(own) :]) if e.shape[e.ndim - len(own) :] == own else "", None

    # --- following the origins

    def _origin_ids(self, e: Expr, value: Any) -> np.ndarray | None:
        if e not in self.origin_ids and e.is_float and e.op in (ARGUMENT, CONSTANT) and not np.isfinite(value).all():
            whole = np.broadcast_to(self.arguments[e.attr.name] if e.op is ARGUMENT else e.op.evaluate(e), e.shape)

            def describe(k: int) -> Blame:
                index = index_of(np.flatnonzero(~np.isfinite(whole))[k], e.shape)
                if e.op is ARGUMENT:
                    return Blame(e, *holding(e.attr.name, whole, index))
                return Blame(e, f"a constant holds {whole[index]:g}{at(index)}")

            self.origin_ids[e] = self.origins.add(~np.isfinite(whole), describe)
        return self.origin_ids.get(e)

    def _blame(self, e: Expr, value: np.ndarray, index: ElementIndex) -> Blame | None:
        origin_ids = self._origin_ids(e, value)
        origin_id = 0 if origin_ids is None else int(np.broadcast_to(origin_ids, np.shape(value))[index])
        return self.origins[origin_id] if origin_id else None

    def _inherited(self, e: Expr, args: Sequence[Any], test: Any, wanted: np.ndarray) -> np.ndarray:
        """For the wanted elements, the number of an operand's element that passes the test."""
        found = np.zeros(e.shape, np.int64)
        for i, (arg, x) in enumerate(zip(e.args, args)):
            if (origin_ids := self._origin_ids(arg, x)) is not None and (matches := test(x)).any():
                np.copyto(found, _carried(e, i, args, origin_ids * matches), where=wanted & (found == 0))
        return found

    def _trace(self, e: Expr, args: Sequence[Any], value: np.ndarray) -> np.ndarray:
        """A NaN is blamed on an earlier NaN, and an infinity on an earlier infinity; else on e itself."""
        nan, infinite = np.isnan(value), np.isinf(value)
        origin_ids = self._inherited(e, args, np.isnan, nan) if nan.any() else np.zeros(e.shape, np.int64)
        if infinite.any():
            origin_ids += self._inherited(e, args, np.isinf, infinite)
        if any(arg.op is CONSTANT and arg in self.origin_ids for arg in e.args):  # which has no line of its own
            origin_ids = self._used_in(e, origin_ids)
        fresh = (nan | infinite) & (origin_ids == 0)
        return origin_ids + self._started(e, args, value, fresh) if fresh.any() else origin_ids

    def _used_in(self, e: Expr, origin_ids: np.ndarray) -> np.ndarray:
        inherited = origin_ids[origin_ids > 0]

        def describe(k: int) -> Blame:
            blame = self.origins[inherited[k]]
            return blame._replace(expr=e) if blame.expr.op is CONSTANT else blame

        return self.origins.add(np.asarray(origin_ids > 0), describe)

    def _started(self, e: Expr, args: Sequence[Any], value: np.ndarray, fresh: np.ndarray) -> np.ndarray:
        places, results, steps = np.flatnonzero(fresh), value[fresh], dict(self.steps)
        is_elementwise = isinstance(e.op, Elementwise) or e.op is CHECKED
        operands = [np.broadcast_to(x, e.shape)[fresh] for x in args] if is_elementwise else []
        earlier = self._inherited(e, args, lambda x: ~np.isfinite(x), fresh)[fresh]

        def describe(k: int) -> Blame:
            index, place, entry = index_of(places[k], e.shape), "", None
            if e.op is CHECKED:
                what = complaint(e.attr.description, e.attr.domain, f"{operands[0][k]:g}")
                place, entry = self._place(e, index, steps, False)
            elif e.op is exclude or e.op.display_name == exclude.display_name and results[k] == -np.inf:
                what = "`log_prob` was given a value outside the distribution's support"
                place, entry = self._place(e, index, steps, True)
            elif e.op is unknown_slope:
                what = (
                    "a special case holds exactly here, and does not give the slope of the general one. Start beside "
                    "it, or let a series cover a small interval, as in `np.where(abs(t) < 1e-6, 1 + t / 2, ...)`"
                )
            elif e.op is CHOLESKY:
                what = "a matrix must be positive definite to have a Cholesky factor"
            else:
                listed = f"({', '.join(f'{x[k]:g}' for x in operands)})" if operands else ""
                what = f"{e.op.label(e)}{listed} gives {results[k]:g}"
                if e.source.op is not e.op and isinstance(e.source.op, Elementwise):
                    what = f"in the derivative of `{e.source.op.display_name}`, {what}"
            if not entry and earlier[k] and (cause := self.origins[earlier[k]]).entry:
                name, index = cause.entry
                words, entry = holding(name, self.arguments[name], index)
                place = f": {words}"
            return Blame(e, what + place, entry)

        return self.origins.add(np.asarray(fresh), describe)

    # --- loops

    def hand_over(self, moves: Sequence[tuple[Expr, Expr]], values: Environment) -> None:
        for target, origin_ids in [(target, self._origin_ids(source, values[source])) for source, target in moves]:
            self.origin_ids.pop(target, None)
            self.origin_ids |= {} if origin_ids is None else {target: origin_ids}

    def gather(self, result: Expr, rows: Any, y: Any, outer: Environment) -> None:
        if (origin_ids := self._origin_ids(result.args[1], y)) is not None:
            if result not in self.origin_ids:
                self.origin_ids[result] = np.zeros(result.shape, np.int64)
            before = self.origin_ids[result][rows]
            is_worse = (before == 0) | np.isnan(y) & ~np.isnan(outer[result][rows])
            self.origin_ids[result][rows] = np.where(is_worse, origin_ids, before)
        super().gather(result, rows, y, outer)

    def _run_step(self, run: LoopRun, step: int, values: Environment) -> None:
        self.steps[run.step] = step
        self.looped += len(run.body.items)
        if self.looped > _MOST_LOOPED:
            raise TooSlow
        super()._run_step(run, step, values)

    def _run_loop(self, run: LoopRun, outer: Environment) -> None:
        for result in run.results:
            self.origin_ids.pop(result, None)
        outer_steps = np.prod([step.attr.loop_id.length for step in self.steps], dtype=float)
        is_long = int(outer[run.count]) > 1 and outer_steps * int(outer[run.count]) * _operations(run.body) > _LONG_LOOP
        if is_long and not _has_state(run.body):
            _FastLoop(self, run, outer).finish(outer)
        else:
            super()._run_loop(run, outer)
        self.steps.pop(run.step, None)


class _FastLoop:
    """One run of a long loop. The origins in its results are found on demand, by replaying single steps."""

    def __init__(self, diagnosis: Diagnosis, run: LoopRun, outer: Environment) -> None:
        self.diagnosis, self.run, self.probe = diagnosis, run, diagnosis.probe(run)
        self.outer, self.steps = {e: outer[e] for e in run.inputs}, dict(diagnosis.steps)
        self.origin_ids = {e: x for e in run.inputs if (x := diagnosis._origin_ids(e, outer[e])) is not None}

    def finish(self, outer: Environment) -> None:
        found = self.probe(self.outer)
        if found.violation != NO_STEP:
            self._replay(found.violation)
        outer.update(found.results)
        for e, value in found.results.items():
            source = e.args[1] if e.op is LAST else e
            self._defer(e, source, value, found.onsets.get(source, NO_STEP))

    def _defer(self, e: Expr, source: Expr, value: np.ndarray, onset: int) -> None:
        """`source` is a stack, a total or a carry."""
        self.diagnosis.origin_ids.pop(e, None)
        if e.is_float and (bad := ~np.isfinite(value)).any():
            self.diagnosis.origin_ids[e] = self.diagnosis.origins.add(
                np.asarray(bad), lambda k: self._blame(source, index_of(np.flatnonzero(bad)[k], e.shape), onset)
            )

    def _blame(self, e: Expr, index: ElementIndex, step: int) -> Blame:
        diagnosis, parts = self.diagnosis, next((x for x in self.run.triples if x[0] is e), None)
        if e.op is STACK:
            step, index = index[0], index[1:]
        if diagnosis.replays < _MOST_REPLAYS:
            diagnosis.replays += 1
            diagnosis.origin_ids |= self.origin_ids
            source = e.args[1] if parts is None else parts[1 if step == NO_STEP else 2]
            value = np.asarray((self.outer if step == NO_STEP else self._replay(step)).get(source, 0.0))
            if not np.isfinite(value).all():
                index = _worst(value) if np.isfinite(value[index]) else index
                if blame := diagnosis._blame(source, value, index):
                    return blame
        return Blame(self.run.loop, "a value in the loop is not finite")

    def _replay(self, step: int) -> Environment:
        found = self.probe(self.outer, step)
        for e, value in found.carries.items():
            self._defer(e, e, value, found.onsets.get(e, NO_STEP))
        values, self.diagnosis.steps = self.outer | found.carries, dict(self.steps)
        self.diagnosis._run_step(self.run, step, values)
        return values
