"""Finds what went wrong in a call by running it again slowly, so that the fast path needs only one flag.

Each element that is not finite carries the id of its origin along. So a NaN that is masked takes no blame.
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

_LONG_LOOP = 20_000  # interpreted operations, beyond which compiling a loop is quicker
_MOST_LOOPED = 500_000  # interpreted operations in all loops, beyond which a diagnosis gives up
_MOST_REPLAYS = 20  # of single steps, on the way back from one value


class TooSlow(Exception):
    """The loops have more steps than a diagnosis may take."""


def _operations(block: Region) -> int:
    """Return how many operations a region runs at most, counting each step of its loops."""
    return sum(x.loop_id.length * _operations(x.body) if isinstance(x, LoopRun) else 1 for x in block.items)


def _has_state(block: Region) -> bool:
    """Return whether a region uses a black box's state, in which case one step cannot be replayed alone."""
    return any(
        _has_state(x.body) if isinstance(x, LoopRun) else x.op is OPEN_STATE or x.op is BLACKBOX and x.attr.box.state
        for x in block.items
    )


def _worst(value: Any) -> ElementIndex:
    """Return the index of the first NaN, or else of the first infinity."""
    nan = np.isnan(value)
    return index_of(np.argmax(nan if nan.any() else np.isinf(value)), nan.shape)


def _carried(e: Expr, i: int, args: Sequence[Any], origin_ids: np.ndarray) -> np.ndarray:
    """Return, for each element of e, the origin id of an element of argument i that reaches it, or 0."""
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
    """An interpreter that traces each NaN and infinity to its origin, and raises at a failed requirement.

    Attributes:
        culprits: The expression to blame for each requirement, by the id that its violation holds.
        inputs: The names of the graph's inputs.
        origin_ids: For each live value that is not all finite, the origin of each element, or 0 if it is finite.
        steps: The current step of each loop under way.
    """

    def __init__(self, results: Sequence[Expr], culprits: Mapping[int, Expr], inputs: Sequence[str]) -> None:
        super().__init__(results)
        self.culprits, self.inputs, self.origins = culprits, inputs, Origins()
        self.origin_ids: dict[Expr, np.ndarray] = {}
        self.steps: dict[Expr, int] = {}
        self.looped = self.replays = 0
        self.probe = functools.cache(LoopProbe)

    @np.errstate(all="ignore")
    def explain(self, arguments: Arguments, watched: Mapping[int, str]) -> NumericalError | None:
        """Return the error for the first failed requirement, else for the first watched result that is not finite.

        `watched` maps a result's position to its name in the message. If nothing is wrong, return None.
        """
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
        """Compute e, raise if it is a failed requirement, and record the origins of what is not finite."""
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
        """Return the error for a requirement that fails in the element at `index`."""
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
        """Return words for where an offending element is, and its entry if it can be traced to an argument."""
        for name, position in entries_behind(e.args[0] if e.op is exclude else e, index, steps, computed):
            if name in self.inputs or not computed:
                words, entry = holding(name, self.arguments[name], position)
                return f": {words}", entry
        own = e.source.shape
        return at(index[len(index) - len(own) :]) if e.shape[e.ndim - len(own) :] == own else "", None

    # --- following the origins

    def _origin_ids(self, e: Expr, value: Any) -> np.ndarray | None:
        """Return the origin ids of a value, or None if it is finite. Arguments and constants get theirs here."""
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
        """Return the origin of one element, or None if it has none."""
        origin_ids = self._origin_ids(e, value)
        origin_id = 0 if origin_ids is None else int(np.broadcast_to(origin_ids, np.shape(value))[index])
        return self.origins[origin_id] if origin_id else None

    def _inherited(self, e: Expr, args: Sequence[Any], test: Any, wanted: np.ndarray) -> np.ndarray:
        """Return, for the `wanted` elements of e, the origin id of an operand's element that passes `test`."""
        found = np.zeros(e.shape, np.int64)
        for i, (arg, x) in enumerate(zip(e.args, args)):
            if (origin_ids := self._origin_ids(arg, x)) is not None and (matches := test(x)).any():
                np.copyto(found, _carried(e, i, args, origin_ids * matches), where=wanted & (found == 0))
        return found

    def _trace(self, e: Expr, args: Sequence[Any], value: np.ndarray) -> np.ndarray:
        """Return the origin ids of e. A NaN comes from an earlier NaN, an infinity from an infinity, or else from e."""
        nan, infinite = np.isnan(value), np.isinf(value)
        origin_ids = self._inherited(e, args, np.isnan, nan) if nan.any() else np.zeros(e.shape, np.int64)
        if infinite.any():
            origin_ids += self._inherited(e, args, np.isinf, infinite)
        if any(arg.op is CONSTANT and arg in self.origin_ids for arg in e.args):  # which has no line of its own
            origin_ids = self._used_in(e, origin_ids)
        fresh = (nan | infinite) & (origin_ids == 0)
        return origin_ids + self._started(e, args, value, fresh) if fresh.any() else origin_ids

    def _used_in(self, e: Expr, origin_ids: np.ndarray) -> np.ndarray:
        """Return new ids that blame e, which uses a constant, wherever the old ones blame the constant."""
        inherited = origin_ids[origin_ids > 0]

        def describe(k: int) -> Blame:
            blame = self.origins[inherited[k]]
            return blame._replace(expr=e) if blame.expr.op is CONSTANT else blame

        return self.origins.add(np.asarray(origin_ids > 0), describe)

    def _started(self, e: Expr, args: Sequence[Any], value: np.ndarray, fresh: np.ndarray) -> np.ndarray:
        """Return new origin ids for the `fresh` elements, which e itself has made NaN or infinite."""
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
        """Pass origin ids on with the values that a loop moves."""
        for target, origin_ids in [(target, self._origin_ids(source, values[source])) for source, target in moves]:
            self.origin_ids.pop(target, None)
            self.origin_ids |= {} if origin_ids is None else {target: origin_ids}

    def gather(self, result: Expr, rows: Any, y: Any, outer: Environment) -> None:
        """Add a step's origin ids to a loop's result. The first origin stays, unless a NaN replaces an infinity."""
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
        """Run a loop, natively if it is long and its steps can be replayed."""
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
    """One native run of a long loop. The origins in its results are found on demand, by replaying single steps."""

    def __init__(self, diagnosis: Diagnosis, run: LoopRun, outer: Environment) -> None:
        self.diagnosis, self.run, self.probe = diagnosis, run, diagnosis.probe(run)
        self.outer, self.steps = {e: outer[e] for e in run.inputs}, dict(diagnosis.steps)
        self.origin_ids = {e: x for e in run.inputs if (x := diagnosis._origin_ids(e, outer[e])) is not None}

    def finish(self, outer: Environment) -> None:
        """Run the loop and put its results in `outer`. If a requirement fails, replay that step, which raises."""
        found = self.probe(self.outer)
        if found.violation != NO_STEP:
            self._replay(found.violation)
        outer.update(found.results)
        for e, value in found.results.items():
            source = e.args[1] if e.op is LAST else e
            self._defer(e, source, value, found.onsets.get(source, NO_STEP))

    def _defer(self, e: Expr, source: Expr, value: np.ndarray, onset: int) -> None:
        """Give the bad elements of e origins that are traced on demand, from `source`: a stack, total or carry."""
        self.diagnosis.origin_ids.pop(e, None)
        if e.is_float and (bad := ~np.isfinite(value)).any():
            self.diagnosis.origin_ids[e] = self.diagnosis.origins.add(
                np.asarray(bad), lambda k: self._blame(source, index_of(np.flatnonzero(bad)[k], e.shape), onset)
            )

    def _blame(self, e: Expr, index: ElementIndex, step: int) -> Blame:
        """Return the origin of an element of a stack, total or carry, by replaying the step in which it went bad."""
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
        """Run one step in the interpreter, from the carries that native code finds, and return its values."""
        found = self.probe(self.outer, step)
        for e, value in found.carries.items():
            self._defer(e, e, value, found.onsets.get(e, NO_STEP))
        values, self.diagnosis.steps = self.outer | found.carries, dict(self.steps)
        self.diagnosis._run_step(self.run, step, values)
        return values
