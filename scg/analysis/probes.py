"""Measures the step that a switch makes: finds points on its boundary, and evaluates what follows on both sides.

A switch is a comparison, a rounding or the like. The expressions that it is made from take random values, so the
verdict depends on the formula alone, and not on the data or the parameters' values. Everything runs in float64.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from enum import Enum
from itertools import islice
from typing import Any

import numpy as np

from scg.ir import elementwise as ew
from scg.ir.expr import BOOL, CONSTANT, FLOAT64, Expr, Owner, argument, constant, ordered, rewrite, value_of
from scg.ir.flow import Flow
from scg.ir.interval import Interval
from scg.ir.lookup import GATHER
from scg.ir.loops import AT_STEP, LoopResult
from scg.ir.markers import STOCHASTIC, Marker
from scg.ir.samples import PerSample
from scg.ir.shapes import BROADCAST, SLICE

Values = dict[Expr, Any]

_NEAR, _FAR = 64, 512  # operations followed from a switch, each way: elementwise ones, and ones of any kind
_LINES, _GRID, _ZOOMS = 256, 17, 22
_GUARD = 1e-4  # A step of this share of a formula's own variation counts as none, as that of softplus's guard does.
_TRIALS, _ENOUGH_TRIALS, _HALVINGS = 24, 3, 40


class Step(Enum):
    FOUND = 1
    CANCELS = 2  # the cases meet
    NO_BOUNDARY = 3  # the switch has one outcome, but for single points


def _outcome(switch: Expr, values: Values) -> Any:
    """Which of its continuous pieces an operation is on."""
    args = [values[arg] for arg in switch.args]
    if switch.op is ew.arctan2:
        return (args[0] < 0) * 2 + (args[1] < 0)
    if switch.is_float and switch.op.differentiable(switch, 0):  # a remainder
        return np.rint((args[0] - values[switch]) / (args[1] if len(args) > 1 else 2 * np.pi))
    return values[switch]


def _differ(a: Any, b: Any) -> Any:
    return (a != b) & ((a == a) | (b == b))


def _nearest(starts: Iterable[Expr], onward: Callable[[Expr], Iterable[Expr]], most: int) -> set[Expr]:
    """By breadth-first search."""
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


def _passes_on(e: Expr, steps: int) -> bool:
    """Whether a step in one argument is one in the result, however large the rest."""
    return steps == 1 and (e.op in (ew.add, ew.subtract, ew.negative) or isinstance(e.op, Marker))


def _is_computed(e: Expr) -> bool:
    return bool(e.args) and e.op not in (STOCHASTIC, AT_STEP) and not isinstance(e.op, LoopResult | PerSample)


class Surroundings:
    """What a probe needs to know of the graph."""

    def __init__(
        self, flow: Flow, ranges: dict[Expr, Interval], moving: Container[Expr], watched: set[Expr], ends: set[Expr]
    ) -> None:
        """A step matters in the `watched` expressions, and is final in the `ends`. Parameters change the `moving`."""
        self.flow, self.ranges, self.moving, self.watched, self.ends = flow, ranges, moving, watched, ends

    def users(self, e: Expr) -> list[Expr]:
        return [user for _, user in self.flow.users[e] if user in self.watched]

    def step_of(self, switch: Expr) -> Step:
        """What seems a step element by element may still cancel in a sum or a look-up."""
        with np.errstate(all="ignore"):
            found = _ElementwiseProbe(self, switch).step()
            is_settled = found is Step.CANCELS or (found is Step.NO_BOUNDARY and not self._is_coupled(switch))
            return found if is_settled else _ArrayProbe(self, switch).step(found)

    def _is_coupled(self, switch: Expr) -> bool:
        """Whether its sides may be equal by construction, as in `x == x.max()`."""
        return sum(arg in self.moving for arg in switch.args) > 1


class _Probe:
    """A copy in float64 of the operations around a switch, as a function of the `leaves` that they start from."""

    def __init__(self, graph: Surroundings, switch: Expr, follows: Callable[[Expr], bool], most: int) -> None:
        self.rng = np.random.default_rng(0)
        after = _nearest([switch], lambda e: filter(follows, graph.users(e)), most)
        roots = sorted(after, key=graph.flow.position.__getitem__)
        before = _nearest(roots, lambda e: filter(follows, e.args), len(roots) + most)
        order = ordered(roots, lambda e: e.args if e in before else ())
        leaves, owner = [e for e in order if e not in before], Owner(FLOAT64)

        def widened(k: int, e: Expr) -> Expr:
            dtype = FLOAT64 if e.is_float else e.dtype
            return constant(value_of(e), dtype) if e.op is CONSTANT else argument(owner, k, e.shape, dtype)

        def rule(e: Expr, args: list[Expr]) -> Expr:
            return ew.cast(args[0], FLOAT64) if e.op is ew.CAST and e.is_float else e.with_args(args)

        copy = dict(zip(order, rewrite(order, rule, {e: widened(k, e) for k, e in enumerate(leaves)})))
        self.switch, self.after = copy[switch], list(dict.fromkeys(copy[e] for e in roots))
        self.sinks = {copy[e] for e in roots if e in graph.ends or not after.issuperset(graph.users(e))}
        self.ranges = {copy[e]: graph.ranges[e] for e in leaves if e.op is not CONSTANT}
        self.moving = [copy[e] for e in leaves if e.is_float and e in graph.moving]
        self.before, self.order = ordered([self.switch]), ordered(self.after)
        numbers = (np.abs(value_of(e).flat[0]) for e in self.before if e.op is CONSTANT and e.size and e.is_float)
        self.scales = [0.03, 0.3, 1, 1, 3, 30, *(3 * x for x in numbers if 1 < x < 1e30)]

    def random(self, leaf: Expr, shape: tuple[int, ...], scale: Any) -> np.ndarray:
        (low, _), (high, _) = self.ranges[leaf]
        x = scale * self.rng.normal(size=shape)
        if leaf.dtype == BOOL or (not leaf.is_float and np.isinf(low)):  # an integer may be an index
            return np.asarray(self.rng.integers(2, size=shape), leaf.dtype)
        if np.isfinite(high - low):
            x = self.rng.uniform(low, high, shape)
        elif np.isfinite(low) or np.isfinite(high):
            x = low + np.abs(x) if np.isfinite(low) else high - np.abs(x)
        return np.asarray(x if leaf.is_float else np.rint(x), leaf.dtype)

    def evaluate(self, order: Sequence[Expr], given: Values) -> Values:
        values = dict(given)
        for e in order:
            if e not in values:
                values[e] = np.asarray(e.op.evaluate(e, *(values[arg] for arg in e.args)))
        return values

    @staticmethod
    def between(start: Values, end: Values, share: Any) -> Values:
        return start | {leaf: np.asarray(start[leaf] + share * (x - start[leaf])) for leaf, x in end.items()}


class _ElementwiseProbe(_Probe):
    """Searches many lines at once. Each is a row, which stands for one element of the arrays."""

    def __init__(self, graph: Surroundings, switch: Expr) -> None:
        self.applies = _is_elementwise(switch)
        super().__init__(graph, switch, _is_elementwise, _NEAR)

    def evaluate(self, order: Sequence[Expr], given: Values) -> Values:
        values = dict(given)
        for e in order:
            if e not in values:
                args = [values[arg] for arg in e.args]
                values[e] = args[0] if e.op is BROADCAST else np.asarray(e.op.evaluate(e, *args))
        return values

    def step(self) -> Step:
        if not self.applies:
            return Step.FOUND
        if any(e.size == 0 for e in self.order):
            return Step.NO_BOUNDARY
        scale = self.rng.choice(self.scales, (_LINES, 1))
        start = {leaf: self.random(leaf, scale.shape, scale) for leaf in self.ranges} | self._constants()
        end = {leaf: self.random(leaf, scale.shape, scale) for leaf in self.moving}
        shares, crosses = self._boundaries(start, end)
        if not crosses.any():
            return Step.NO_BOUNDARY
        sides = self.evaluate(self.order, self.between(start, end, shares))
        around = self.evaluate(self.order, start | {leaf: self._around(leaf, sides[leaf][:, :1]) for leaf in end})
        stepping = {self.switch: crosses}
        for e in self.after[1:]:
            arriving = [stepping[arg] for arg in e.args if arg in stepping]
            stepping[e] = np.any(arriving, 0)
            if e.op is ew.multiply and len(arriving) == 1:  # only a factor that vanishes there takes the step away
                factor = e.args[e.args[0] in stepping]
                stepping[e] &= self._is_step((sides[factor] + 0 * shares) * [0, 1], around[factor])
            elif not _passes_on(e, len(arriving)):
                stepping[e] &= self._is_step(sides[e] + 0 * shares, around[e])
        return Step.FOUND if any(stepping[e].any() for e in self.sinks) else Step.CANCELS

    def _constants(self) -> Values:
        """One element of each for each line. Half of the lines seek out distinct values, as a mask's few ones."""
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

    def _boundaries(self, start: Values, end: Values) -> tuple[np.ndarray, np.ndarray]:
        """For each line, two close points on it, and whether the outcome differs between them.

        Where it has not changed yet, the search closes in on where a comparison's sides are nearest.
        """
        ends, rows = np.tile([0.0, 1.0], (_LINES, 1)), np.arange(_LINES)[:, None]
        for _ in range(_ZOOMS):
            grid = np.linspace(ends[:, 0], ends[:, 1], _GRID, axis=1)
            values = self.evaluate(self.before, self.between(start, end, grid))
            outcomes = np.broadcast_to(_outcome(self.switch, values), grid.shape)
            changes = _differ(outcomes[:, 1:], outcomes[:, :-1])
            crosses, first = changes.any(1), changes.argmax(1)
            sides = [values[arg] for arg in self.switch.args]
            margins = np.broadcast_to(np.nan_to_num(np.abs(1.0 * sides[0] - sides[-1]), nan=np.inf), grid.shape)
            nearest = margins.argmin(1).clip(1, _GRID - 2)
            # An equality that holds at a single point would be hit in the end, and is no boundary.
            seeks = ~crosses & (self.switch.op in (ew.less, ew.less_equal)) & (np.ptp(ends, axis=1) > 1e-11)
            cells = np.select([crosses[:, None], seeks[:, None]], [first[:, None] + [0, 1], nearest[:, None] + [-1, 1]])
            ends = grid[rows, cells]
        return ends, crosses

    def _around(self, leaf: Expr, x: np.ndarray) -> np.ndarray:
        (low, _), (high, _) = self.ranges[leaf]
        return np.clip(x + np.maximum(np.abs(x), 1) * np.linspace(-1, 1, 8), low, high)

    @staticmethod
    def _is_step(sides: np.ndarray, around: np.ndarray) -> np.ndarray:
        """A NaN is none: where it matters, the call fails."""
        around = np.atleast_2d(np.where(np.isfinite(around), around, np.nan))
        variation = np.nan_to_num(np.fmax.reduce(around, 1) - np.fmin.reduce(around, 1))
        return np.abs(sides[:, 1] - sides[:, 0]) > _GUARD * variation + 1e-7 * np.abs(sides).min(1)


class _ArrayProbe(_Probe):
    """Searches one line at a time, on whole arrays. A sum dilutes a step, so none is too small to count."""

    def __init__(self, graph: Surroundings, switch: Expr) -> None:
        super().__init__(graph, switch, _is_computed, _FAR)

    def step(self, otherwise: Step) -> Step:
        cancelled = 0
        for scale in islice(self.rng.permutation(self.scales * _TRIALS), _TRIALS):
            start = {leaf: self.random(leaf, leaf.shape, scale) for leaf in self.ranges}
            end = {leaf: self.random(leaf, leaf.shape, scale) for leaf in self.moving}
            shares = self._boundary(start, end)
            found = None if shares is None else self._step_between(start, end, *shares)
            cancelled += found is Step.CANCELS
            if found is Step.FOUND or cancelled == _ENOUGH_TRIALS:
                return found  # type: ignore[return-value]
        return otherwise

    def _boundary(self, start: Values, end: Values) -> tuple[float, float] | None:
        def outcome(share: float) -> Any:
            return _outcome(self.switch, self.evaluate(self.before, self.between(start, end, share)))

        low, high, first = 0.0, 1.0, outcome(0.0)
        if not _differ(first, outcome(high)).any():
            return None
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            low, high = (low, middle) if _differ(first, outcome(middle)).any() else (middle, high)
        return low, high

    def _step_between(self, start: Values, end: Values, low: float, high: float) -> Step | None:
        """None if this trial cannot tell: the step was masked, or met a NaN."""
        # Any continuous change across the boundary is no larger than that over a longer stretch beside it.
        shares = low, high, high + 64 * (high - low)
        points = [self.evaluate(self.before, self.between(start, end, share)) for share in shares]
        stepping, cancels, known = {self.switch}, False, set(points[0])
        for e in self.after:
            if e is not self.switch and not stepping.isdisjoint(e.args):
                needed = ordered([e], lambda x: () if x in known else x.args)
                known.update(needed)
                points = [self.evaluate(needed, values) for values in points]
                left, right, beside = (values[e].astype(float) for values in points)
                if not np.isfinite(left).any():
                    return None
                rounding = 1e-12 * np.abs(left, where=np.isfinite(left), out=np.zeros_like(left)).max(initial=0)
                drift = np.abs(beside - right, where=np.isfinite(right), out=np.zeros_like(left)).max(initial=0)
                is_step = (np.abs(right - left) > rounding + (drift if e.is_float else 0)).any()
                if is_step or _passes_on(e, sum(arg in stepping for arg in e.args)):
                    stepping.add(e)
                else:
                    cancels |= not self._masks(e, stepping)
            if e in stepping and e in self.sinks:
                return Step.FOUND
        return Step.CANCELS if cancels else None

    def _masks(self, e: Expr, stepping: set[Expr]) -> bool:
        """Whether an operation would have passed the step on, had it been in another element."""
        if e.op in (ew.multiply, ew.bitwise_and, ew.bitwise_or):
            return any(x not in stepping and set(self.moving).isdisjoint(ordered([x])) for x in e.args)
        selectors = {ew.where: e.args[0], GATHER: e.args[-1], SLICE: None}
        return e.op in (ew.maximum, ew.minimum) or (e.op in selectors and selectors[e.op] not in stepping)
