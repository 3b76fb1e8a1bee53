"""Tests numerically whether a switch makes the objective jump, by evaluating it on both sides of a boundary.

A switch is a comparison, a rounding or the like, and its boundary is where its outcome changes. The expressions that it
is made from take random values, so the verdict depends on the formula alone, and not on the data or the parameters'
values. Everything runs in float64.
"""

import math
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from enum import Enum
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from scg.ir.expr import BOOL, CONSTANT, FLOAT64, Context, Expr, argument, constant, rewrite, topological_order, value_of
from scg.ir.flow import Flow
from scg.ir.interval import Interval
from scg.ir.ops import elementwise as ew
from scg.ir.ops.lookup import GATHER, SCATTER
from scg.ir.ops.loops import AT_STEP, LoopResult
from scg.ir.ops.markers import STOCHASTIC, Marker
from scg.ir.ops.reductions import CUMSUM, LOGSUMEXP, MATMUL, MAX, MIN, SUM
from scg.ir.ops.samples import PerSample
from scg.ir.ops.shapes import BROADCAST

_Evaluated = dict[Expr, Any]

_ELEMENTWISE, _NEAR, _FAR = 64, 32, 512  # operations that each kind of probe follows from a switch, each way
_LINES, _GRID, _ZOOMS, _AROUND = 256, 17, 22, 8
TINY = 1e-6  # A guard up to this stands for 0.
_GUARD = 1e-4  # A step of this fraction of a formula's own variation counts as none, as that of softplus's guard does.
_TRIALS, _ENOUGH_TRIALS, _ENOUGH_WORK = 32, 4, 2**19
# These can give one result for two values of their argument; or for two arrays.
_NON_INJECTIVE = (ew.absolute, ew.sin, ew.cos, ew.tan, ew.versine, ew.mod, ew.power)
_COMBINING = (SUM, CUMSUM, MATMUL, LOGSUMEXP, MAX, MIN, SCATTER)


class StepKind(Enum):
    """What a switch does to the objective."""

    FOUND = 1  # it makes a jump
    CANCELS = 2  # the cases meet
    NO_BOUNDARY = 3  # the switch has one outcome, but for single points


def _outcome(switch: Expr, values: _Evaluated) -> Any:
    """Return a value that tells which of its continuous pieces the switch is on."""
    args = [values[arg] for arg in switch.args]
    if switch.op is ew.arctan2:
        return (args[0] < 0) * 2 + (args[1] < 0)
    if switch.op is ew.divide:  # x / abs(x)
        return args[0] < 0
    if switch.is_float and switch.op.differentiable(switch, 0):  # a remainder
        return np.rint((args[0] - values[switch]) / (args[1] if len(args) > 1 else 2 * np.pi))
    return values[switch]


def _differ(a: Any, b: Any) -> Any:
    """Compare elementwise, with NaN equal to NaN."""
    return (a != b) & ((a == a) | (b == b))


def _nearest(starts: Iterable[Expr], onward: Callable[[Expr], Iterable[Expr]], most: int) -> set[Expr]:
    """Return the first `most` expressions that a breadth-first search from the starts visits."""
    queue = list(dict.fromkeys(starts))
    seen = set(queue)
    for e in islice(queue, most):
        fresh = [x for x in dict.fromkeys(onward(e)) if x not in seen]
        seen.update(fresh)
        queue += fresh
    return set(queue[:most])


def _is_elementwise(e: Expr) -> bool:
    is_marker = isinstance(e.op, Marker) and e.op is not STOCHASTIC
    return isinstance(e.op, ew.Elementwise) or is_marker or e.op is BROADCAST


def _is_computed(e: Expr) -> bool:
    """Return whether a probe can evaluate e from its arguments alone."""
    return bool(e.args) and e.op not in (STOCHASTIC, AT_STEP) and not isinstance(e.op, LoopResult | PerSample)


def _is_cheap(e: Expr) -> bool:
    return _is_computed(e) and e.op is not MATMUL and not e.op.calls_lapack


class Surroundings(NamedTuple):
    """What a probe needs to know of the graph."""

    flow: Flow
    ranges: dict[Expr, Interval]
    moving: Container[Expr]  # what the parameters change smoothly
    changing: Container[Expr]  # what they change at all
    watched: set[Expr]  # in which a step matters
    costs: Collection[Expr]  # in whose sum it is final
    densities: Container[Expr]  # in each element of which it is final
    rising: Container[Expr]  # the inputs whose default values rise, as knots do

    def users(self, e: Expr) -> list[Expr]:
        """Return the watched expressions that use e."""
        return [user for _, user in self.flow.users[e] if user in self.watched]

    def step_of(self, switch: Expr) -> StepKind:
        """Probe the switch, first element by element and then on whole arrays.

        What seems a jump in one element may still cancel in a sum or a look-up.
        """
        with np.errstate(all="ignore"):
            found = _ElementwiseProbe(self, switch).step() if _is_elementwise(switch) else StepKind.FOUND
            is_coupled = sum(arg in self.moving for arg in switch.args) > 1  # as in `x == x.max()`
            for follows, most in ((_is_cheap, _NEAR), (_is_computed, _FAR)):
                if found is StepKind.FOUND or (found is StepKind.NO_BOUNDARY and is_coupled and most == _NEAR):
                    found = _ArrayProbe(self, switch, follows, most).step(found)
            return found


class _Probe:
    """A float64 copy of the operations around a switch, as a function of the leaves that they start from.

    A jump counts as cancelled only at an operation that can cancel one. If it vanishes at any other, the random trials
    may just have masked it. The sinks are the copied expressions in which a jump is final.
    """

    def __init__(self, surroundings: Surroundings, switch: Expr, follows: Callable[[Expr], bool], most: int) -> None:
        self.rng, self.rounding = np.random.default_rng(0), 8 * float(np.finfo(switch.context.dtype).eps)

        def is_opened(e: Expr) -> bool:
            return follows(e) and (e.dtype != BOOL or e in surroundings.changing)  # A mask from data may hold anything.

        after = _nearest([switch], lambda e: filter(follows, surroundings.users(e)), most)
        roots = sorted(after, key=surroundings.flow.position.__getitem__)
        inner = _nearest(roots, lambda e: filter(is_opened, e.args), len(roots) + most)
        order = topological_order(roots, lambda e: e.args if e in inner else ())
        leaves, context = [e for e in order if e not in inner], Context(FLOAT64)

        def upcast_leaf(k: int, e: Expr) -> Expr:
            dtype = FLOAT64 if e.is_float else e.dtype
            return constant(value_of(e), dtype) if e.op is CONSTANT else argument(context, k, e.shape, dtype)

        def rule(e: Expr, args: list[Expr]) -> Expr:
            if isinstance(e.op, Marker):
                return args[0]
            return ew.cast(args[0], FLOAT64) if e.op is ew.CAST and e.is_float else e.op.make(*args, attr=e.attr)

        copy = dict(zip(order, rewrite(order, rule, {e: upcast_leaf(k, e) for k, e in enumerate(leaves)})))
        self.switch, self.costs = copy[switch], {e: copy[e] for e in roots if e in surroundings.costs}
        self.sinks = {
            copy[e] for e in roots if e in surroundings.densities or not after.issuperset(surroundings.users(e))
        }
        self.ranges = {copy[e]: surroundings.ranges[e] for e in leaves if e.op is not CONSTANT}
        self.rising = {copy[e] for e in leaves if e in surroundings.rising}
        self.moving = [copy[e] for e in leaves if e.is_float and e in surroundings.moving]
        self.before, self.order = (
            topological_order([self.switch]),
            topological_order([*self.sinks, *self.costs.values(), self.switch]),
        )
        self.passed: set[Expr] = set()  # what has stepped in some trial, or has made a step cancel
        self.masked: set[Expr] = set()  # what has done neither in some trial, though an argument stepped

    def random(self, leaf: Expr, shape: tuple[int, ...], scale: Any) -> np.ndarray:
        """Draw values for a leaf within its range, of about this scale."""
        (low, _), (high, _) = self.ranges[leaf]
        x = scale * self.rng.normal(size=shape)
        if leaf.dtype == BOOL or (not leaf.is_float and np.isinf(low)):  # an integer may be an index
            return np.asarray(self.rng.integers(2, size=shape), leaf.dtype)
        if np.isfinite(high - low):
            x = self.rng.uniform(low, high, shape)
        elif np.isfinite(low) or np.isfinite(high):
            x = low + np.abs(x) if np.isfinite(low) else high - np.abs(x)
        return np.asarray(x if leaf.is_float else np.rint(x), leaf.dtype)

    def evaluate(self, order: Sequence[Expr], given: _Evaluated) -> _Evaluated:
        values = dict(given)
        for e in order:
            if e not in values:
                values[e] = np.asarray(self.apply(e, [values[arg] for arg in e.args]))
        return values

    def apply(self, e: Expr, args: list[Any]) -> Any:
        return e.op.evaluate(e, *args)

    @staticmethod
    def between(start: _Evaluated, end: _Evaluated, fraction: Any) -> _Evaluated:
        """Return the point at this fraction of the way from start to end."""
        return start | {leaf: np.asarray(start[leaf] + fraction * (x - start[leaf])) for leaf, x in end.items()}

    def is_switch(self, e: Expr) -> bool:
        """Return whether e may jump by itself. Other switches may share the boundary, as `x <= 1` does with `x > 1`."""
        steps = not e.is_float or (isinstance(e.op, ew.Elementwise) and e.op.partials is None)
        steps = steps or not e.op.smoothness.is_declared
        return e is self.switch or (steps and any(arg.is_float for arg in e.args))

    def may_cancel(self, e: Expr, stepping: Sequence[bool]) -> bool:
        """Return whether e can be continuous although the arguments flagged in `stepping` jump."""
        if not e.is_float:
            return False
        if e.op is ew.multiply and sum(stepping) == 1:  # by a factor that vanishes on the boundary
            return not set(self.moving).isdisjoint(topological_order([e.args[stepping[0]]]))
        selects = (e.op is ew.where and stepping[0]) or (e.op is GATHER and stepping[1])
        return selects or sum(stepping) > 1 or e.op in _NON_INJECTIVE or e.op in _COMBINING

    def may_be_masked(self, sinks: Collection[Expr]) -> bool:
        """Return whether a jump that no trial has shown could still reach one of the sinks."""
        unknown: set[Expr] = set()
        for e in self.order:
            if e not in self.passed and (e in self.masked or not unknown.isdisjoint(e.args)):
                unknown.add(e)
        return not unknown.isdisjoint(sinks)


class _ElementwiseProbe(_Probe):
    """Searches many random line segments at once. Each is a row, which stands for one element of the arrays."""

    def __init__(self, surroundings: Surroundings, switch: Expr) -> None:
        super().__init__(surroundings, switch, _is_elementwise, _ELEMENTWISE)

    def apply(self, e: Expr, args: list[Any]) -> Any:
        return args[0] if e.op is BROADCAST else super().apply(e, args)

    def step(self) -> StepKind:
        """Find a boundary on each line, and follow the jump there through the operations after the switch."""
        if any(e.size == 0 for e in self.order):
            return StepKind.NO_BOUNDARY
        start = self._constants()
        # Each line has the scale of one of its own constants, or an ordinary one.
        sizes = [np.broadcast_to(3.0 * np.abs(x), (_LINES, 1)) for x in start.values()]
        sizes += [np.full((_LINES, 1), x) for x in (0.03, 0.3, 1, 3, 30)]
        scale = np.stack(sizes)[self.rng.integers(len(sizes), size=_LINES), np.arange(_LINES)]
        scale = np.where((scale > 0) & (scale < 1e30), scale, 1)
        start |= {leaf: self.random(leaf, scale.shape, scale) for leaf in self.ranges}
        end = {leaf: self.random(leaf, scale.shape, scale) for leaf in self.moving}
        fractions, crosses = self._boundaries(start, end)
        if not crosses.any():
            return StepKind.NO_BOUNDARY
        sides = {
            e: x + 0 * fractions for e, x in self.evaluate(self.order, self.between(start, end, fractions)).items()
        }
        around = self.evaluate(self.order, start | {leaf: self._around(leaf, sides[leaf][:, :1]) for leaf in end})
        stepping: dict[Expr, np.ndarray] = {}  # on which lines
        for e in self.order:
            arriving = [arg in stepping for arg in e.args]
            if any(arriving) or self.is_switch(e):
                lines = np.any([stepping[arg] for arg in e.args if arg in stepping] or [crosses], 0)
                may_cancel = any(arriving) and self.may_cancel(e, arriving)
                if e.op is ew.multiply and sum(arriving) == 1:  # however small the step is beside the product
                    factor = e.args[arriving[0]]
                    lines &= self._is_step(sides[factor] * [0, 1], around[factor] if may_cancel else 0.0)
                elif may_cancel:
                    lines &= self._is_step(
                        sides[e], np.where(self._cases_differ_by_a_constant(e, around), 0.0, around[e])
                    )
                elif e is not self.switch and e.op not in (ew.add, ew.subtract):
                    lines &= self._is_step(sides[e], 0.0)
                stepping |= {e: lines} if lines.any() else {}
                (self.passed if may_cancel or lines.any() else self.masked).update([e] * any(arriving))
        sinks = {*self.sinks, *self.costs.values()}
        return StepKind.FOUND if stepping.keys() & sinks or self.may_be_masked(sinks) else StepKind.CANCELS

    def _constants(self) -> _Evaluated:
        """Pick an element of each constant for each line. Half of the lines favour rare values, as a mask's ones."""
        arrays = {e: value_of(e) for e in self.order if e.op is CONSTANT}
        places = self.rng.random((max((e.ndim for e in arrays), default=0), _LINES))  # along the axes, from the last
        varied = [x for x in arrays.values() if x.size > 1]
        for k, x in enumerate(varied):
            lines = np.arange(_LINES)[2 * k :: 2 * len(varied)]
            chosen = np.unravel_index(self.rng.choice(np.unique(x, return_index=True)[1], len(lines)), x.shape)
            for along, index, size in zip(places, chosen[::-1], x.shape[::-1]):
                along[lines] = (index + self.rng.random(len(lines))) / size
        return {
            e: x[tuple((u[:, None] * n).astype(int) for u, n in zip(places, x.shape[::-1]))[::-1]]
            for e, x in arrays.items()
        }

    def _boundaries(self, start: _Evaluated, end: _Evaluated) -> tuple[np.ndarray, np.ndarray]:
        """Return for each line two close points on it, and whether the switch's outcome differs between them.

        Where the outcome has not changed yet, the search closes in on the point where a comparison's sides are nearest.
        """
        ends, rows = np.tile([0.0, 1.0], (_LINES, 1)), np.arange(_LINES)[:, None]
        for _ in range(_ZOOMS):
            grid = np.linspace(ends[:, 0], ends[:, 1], _GRID, axis=1)
            values = self.evaluate(self.before, self.between(start, end, grid))
            outcomes = np.broadcast_to(_outcome(self.switch, values), grid.shape)
            changes = _differ(outcomes[:, 1:], outcomes[:, :-1])
            crosses, first, is_wide = changes.any(1), changes.argmax(1), np.ptp(ends, axis=1) > 1e-11
            sides = [values[arg] for arg in self.switch.args]
            margins = np.broadcast_to(np.nan_to_num(np.abs(1.0 * sides[0] - sides[-1]), nan=np.inf), grid.shape)
            nearest = margins.argmin(1).clip(1, _GRID - 2)
            # An equality that holds at a single point would be hit in the end, and is no boundary.
            seeks = ~crosses & (self.switch.op in (ew.less, ew.less_equal)) & is_wide
            cells = np.select([crosses[:, None], seeks[:, None]], [first[:, None] + [0, 1], nearest[:, None] + [-1, 1]])
            if not (is_wide & (crosses | seeks)).any():
                break
            ends = np.where(is_wide[:, None], grid[rows, cells], ends)
        return ends, crosses

    def _around(self, leaf: Expr, x: np.ndarray) -> np.ndarray:
        """Return a few points around x, over which to measure how much a formula ordinarily varies."""
        (low, _), (high, _) = self.ranges[leaf]
        # With equal steps, the leaves might stay on the boundary.
        reach = self.rng.uniform(0.5, 1, _AROUND) * np.linspace(-1, 1, _AROUND)
        return np.clip(x + np.maximum(np.abs(x), 1) * reach, low, high)

    def _cases_differ_by_a_constant(self, e: Expr, around: _Evaluated) -> Any:
        """Return the lines where a `where`'s branches differ by a fixed amount: a jump, however steep they are."""
        if e.op is not ew.where:
            return False
        gap = np.broadcast_to(np.abs(around[e.args[1]] - around[e.args[2]]), (_LINES, _AROUND))
        least = gap.min(1, keepdims=True)
        return (least > TINY) & (np.ptp(gap, axis=1, keepdims=True) < TINY * least)

    def _is_step(self, sides: np.ndarray, around: Any) -> np.ndarray:
        """Return the lines on which the two sides differ by more than rounding and a small part of the variation.

        A NaN is no jump: where it matters, the call fails.
        """
        around = np.atleast_2d(np.where(np.isfinite(around), around, np.nan))
        variation = np.nan_to_num(np.fmax.reduce(around, 1) - np.fmin.reduce(around, 1))
        rounding = max(self.rounding, 1e-9) * np.abs(sides).min(1)
        return np.abs(sides[:, 1] - sides[:, 0]) > _GUARD * variation + rounding


class _ArrayProbe(_Probe):
    """Searches one line at a time, on whole arrays. A sum dilutes a jump, so it is judged by what went into it."""

    def step(self, otherwise: StepKind) -> StepKind:
        """Run trials until one shows a jump or enough show none. If none meets a boundary, return `otherwise`."""
        by_loops: dict[frozenset[Any], list[Expr]] = {}
        for cost, copy in self.costs.items():
            by_loops.setdefault(cost.loops, []).append(copy.sum())
        self.sinks |= {sum(parts[1:], parts[0]) for parts in by_loops.values()}
        self.order = topological_order([*self.sinks, self.switch])
        tables = (np.abs(value_of(e)).max() for e in self.before if e.op is CONSTANT and e.size and e.is_float)
        scales, trials = [1, 0.3, 3, 0.03, 30, *(x for x in tables if 1 < x < 1e30)], 0
        enough = min(_ENOUGH_TRIALS, math.ceil(_ENOUGH_WORK / sum(e.size for e in self.before)))
        for scale in islice(scales * _TRIALS, 8 * enough):
            start, end = ({e: self._random_array(e, scale) for e in leaves} for leaves in (self.ranges, self.moving))
            if (fractions := self._boundary(start, end)) is not None:
                stepping = self._stepping(start, end, *fractions)
                if not self.sinks.isdisjoint(stepping):
                    return StepKind.FOUND
                trials += bool(stepping)
                if trials >= enough and not self.may_be_masked(self.sinks):
                    return StepKind.CANCELS
        return StepKind.FOUND if trials else otherwise

    def _random_array(self, leaf: Expr, scale: float) -> np.ndarray:
        x = self.random(leaf, leaf.shape, scale)
        return np.sort(x) if leaf in self.rising else x

    def _boundary(self, start: _Evaluated, end: _Evaluated) -> tuple[float, float] | None:
        """Bisect for two fractions of the line between which the outcome changes, or return None.

        They are so close together that no other element is likely to switch between them, or near them.
        """

        def differs(fraction: float) -> bool:
            return bool(_differ(first, outcome(fraction)).any())

        def outcome(fraction: float) -> Any:
            return _outcome(self.switch, self.evaluate(self.before, self.between(start, end, fraction)))

        first, count = outcome(0.0), max(self.switch.size, 1)
        low, high = 0.0, next(filter(differs, dict.fromkeys((min(64 / count, 1.0), 1.0))), 0.0)
        while high - low > min(1e-4 / count, 1e-9):
            middle = (low + high) / 2
            low, high = (low, middle) if differs(middle) else (middle, high)
        return (low, high) if high else None

    def _stepping(self, start: _Evaluated, end: _Evaluated, low: float, high: float) -> dict[Expr, float]:
        """Return what jumps between the two points, and by how much. A trial that meets NaN gives nothing."""
        # A continuous change across the boundary lies between those over as short a stretch on either side.
        fractions = low, high, high + 16 * (high - low), low - 16 * (high - low)
        points = [self.evaluate(self.order, self.between(start, end, fraction)) for fraction in fractions]
        steps: dict[Expr, float] = {}
        for e in self.order:
            arriving = [arg in steps for arg in e.args]
            if not (any(arriving) or self.is_switch(e)):
                continue
            left, right, further, earlier = (values[e].astype(float) for values in points)
            if e.size and not np.isfinite(left).any():
                return {}
            drifts = ((further - right) / 16, (left - earlier) / 16) if e.is_float else (0 * left, 0 * left)
            step, drift = _largest(right - left - sum(drifts) / 2), 2 * _largest(drifts[0] - drifts[1])
            may_cancel = any(arriving) and self.may_cancel(e, arriving) and not self._only_masks(e, steps, *points[:2])
            if may_cancel:  # Tables may have been rounded to the graph's type.
                inward = max((steps[arg] for arg in e.args if arg in steps and arg.is_float), default=0)
                is_sum = e.op in _COMBINING or (e.op in (ew.add, ew.subtract) and e.size == 1)
                drift += _GUARD * inward * (is_sum or e.op in (ew.add, ew.subtract))
                drift += (1e-13 if is_sum else self.rounding) * _largest(left)
            elif e.op in (ew.add, ew.subtract):  # whatever the other addend's size
                step, drift = max(steps.get(arg, 0) for arg in e.args), 0
            else:
                drift += 1e-15 * _largest(left)
            steps |= {e: step} if step > drift else {}
            (self.passed if may_cancel or step > drift else self.masked).update([e] * any(arriving))
        return steps

    def _only_masks(self, e: Expr, steps: dict[Expr, float], left: _Evaluated, right: _Evaluated) -> bool:
        """Return whether e can hide a jump but not cancel it, as the maximum or product of many indicators does."""
        if e.op in (MAX, MIN):  # Steps that all go one way cannot cancel.
            change = right[e.args[0]].astype(float) - left[e.args[0]]
            return min(_largest(change[change > 0]), _largest(change[change < 0])) <= _GUARD * steps[e.args[0]]
        factors = [arg for arg in e.args if arg not in steps] if e.op is ew.multiply else []
        differentiated = topological_order(
            factors, lambda x: [arg for i, arg in enumerate(x.args) if x.op.differentiable(x, i)]
        )
        return bool(factors) and set(self.moving).isdisjoint(differentiated)


def _largest(x: np.ndarray) -> float:
    return float(np.abs(x[np.isfinite(x)]).max(initial=0))
