"""Proves that a draw of many dimensions stays clear of the zero of a norm or a standard deviation.

If a vector has a density in m dimensions, its length r is below ε with a probability of order εᵐ. For m > 1 no path
crosses the zero. A result that grows like r⁻ᵖ there has an n-th derivative that grows no faster than r⁻ⁿ⁽ᵖ⁺¹⁾, whose
variance is finite if m > 2n (p + 1). So `x / norm(x)` needs 3 dimensions, and `1 / norm(x)` needs 5.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from functools import cache, cached_property
from typing import NamedTuple

from scg.compiler.analysis.elements import Element
from scg.ir.expr import CONSTANT, Expr, value_of
from scg.ir.flow import Flow
from scg.ir.interval import Interval
from scg.ir.ops import elementwise as ew
from scg.ir.ops.lookup import GATHER
from scg.ir.ops.loops import AT_STEP, CARRY, STACK, LoopResult, runs_in_full
from scg.ir.ops.markers import IMAGE, Marker
from scg.ir.ops.noise import NOISE
from scg.ir.ops.reductions import CUMSUM, LOGSUMEXP, MATMUL, MAX, MIN, SUM, count
from scg.ir.ops.scales import PRESUMED
from scg.ir.ops.shapes import SLICE, Rearrangement, scalar_of

_STEPS = 24  # the most operations that one search looks through
_MOST_GROWTH = 64.0  # A growth beyond this counts as unbounded, so that a loop's iteration ends.
# Smooth functions whose derivative is never 0.
_INVERTIBLE = (ew.negative, ew.exp, ew.expm1, ew.log, ew.log1p, ew.tanh, ew.sigmoid, ew.softplus, ew.sinh, ew.arcsinh)
# Operations that grow no faster than their arguments, and nor do their first derivatives.
_LIPSCHITZ = (
    *(ew.add, ew.subtract, ew.negative, ew.absolute, ew.maximum, ew.minimum, ew.where, ew.CAST, ew.hypot),
    *(ew.tanh, ew.sigmoid, ew.softplus, ew.logaddexp, ew.sin, ew.cos, ew.arctan, ew.arcsinh, ew.log, ew.log1p, ew.sqrt),
    *(SUM, CUMSUM, MAX, MIN, LOGSUMEXP, GATHER, CARRY, AT_STEP),
)


class _Pole(NamedTuple):
    """A division by powers of lengths."""

    dimensions: int  # the fewest that one of the vectors has
    growth: float  # the p for which the quotient grows like r⁻ᵖ


class _Density(NamedTuple):
    """Why some elements have a joint density, given all other randomness."""

    noise: Expr
    may_collapse: bool = False  # A factor that no draw moves may be 0, for all of them at once.


class Norms:
    """Finds the divisions whose divisor is zero only where a vector of many random dimensions is."""

    def __init__(
        self,
        flow: Flow,
        ranges: Mapping[Expr, Interval],
        continuous: Collection[Expr],
        keeps_sign: Callable[[Expr], bool],
    ) -> None:
        self.flow, self.ranges, self.continuous, self.keeps_sign = flow, ranges, continuous, keeps_sign
        self._reached, self._pole = cache(self._find_reached), cache(self._find_pole)

    def avoids(self, e: Expr, order: int) -> bool:
        """Return whether the derivatives of this order through a division are right, and have a finite variance."""
        pole = self._pole(e)
        return pole is not None and pole.dimensions > 2 * order * (self._growth_after[e] + 1)

    def is_smooth_length(self, e: Expr) -> bool:
        """Return whether e is a length whose vector has enough dimensions for a second derivative."""
        lengths = self._lengths(Element.any_of(e))
        return bool(lengths) and all(self._dimensions(total) > 4 for total in lengths or ())

    def _find_pole(self, e: Expr) -> _Pole | None:
        is_reciprocal = e.op is ew.power and (scalar_of(e.args[1]) or 0) < 0
        if e not in self.continuous or not (e.op is ew.divide or is_reciprocal):
            return None
        first, second = Element(e, [("axis", a) for a in range(e.ndim)]).args
        lengths = self._lengths(first, -scalar_of(e.args[1])) if is_reciprocal else self._lengths(second)
        if not lengths:
            return None
        growths = (p - (0 if is_reciprocal else _zeros(first, _vector(x), x)) for x, p in lengths.items())
        return _Pole(min(map(self._dimensions, lengths)), sum(max(growth, 0) for growth in growths))

    def _lengths(self, x: Element, power: float = 1) -> dict[Element, float] | None:
        """Factor a power of x into powers of lengths, by their sums of squares. Return None if another may be 0."""
        found: dict[Element, float] = Counter()  # type: ignore[assignment]
        pending = [(x, power)]
        for k, (y, p) in enumerate(pending):
            op, exponent = y.expr.op, scalar_of(y.expr.args[1]) if y.expr.op is ew.power else None
            if self.keeps_sign(y.expr):
                continue
            if k > _STEPS:
                return None
            if op is ew.multiply:
                pending += [(arg, p) for arg in y.args]
            elif op is ew.divide and self.keeps_sign(y.expr.args[1]) or op is ew.sqrt or (exponent or 0) > 0:
                pending.append((y.args[0], p * (0.5 if op is ew.sqrt else exponent or 1)))
            elif _vector(y) is not None:
                found[y] += 2 * p
            else:
                return None
        return found

    def _dimensions(self, total: Element) -> int:
        """Return in how many dimensions the vector under a sum of squares is proved to have a density."""
        vector, symbols = _vector(total), _summed(total)
        assert vector is not None
        size = count(total.expr) if total.expr.op is SUM else total.expr.args[0].shape[-1]
        if self._density(vector, symbols, symbols, _STEPS):
            return size
        if vector.expr.op is ew.subtract:  # Centring, by anything at all, takes one dimension.
            x, centre = vector.args
            if symbols.isdisjoint(centre.index) and (found := self._density(x, symbols, symbols, _STEPS)):
                is_own_mean = centre.expr.op is ew.divide and centre.args[0].expr.op is SUM
                is_own_mean = is_own_mean and centre.args[0].expr.args[0] is vector.expr.args[0]
                is_own_mean = is_own_mean and centre.args[1].expr not in self.continuous
                return size - 1 if is_own_mean or not found.may_collapse else 0
        return 0

    def _density(self, x: Element, axes: set[Hashable], vector: set[Hashable], depth: int) -> _Density | None:
        """Prove that the elements of x along some `axes` have a joint density. `vector` has those of the norm."""
        e, op = x.expr, x.expr.op
        if not depth or e not in self.continuous or not axes <= x.symbols | e.loops:
            return None

        def of(y: Element, more: Iterable[Hashable] = ()) -> _Density | None:
            return self._density(y, axes | set(more), vector, depth - 1)

        if op is NOISE:
            return _Density(e)
        if e in self._preimages:
            return of(Element(self._preimages[e], x.index[:-2] + x.index[-1:]))
        if op is STACK and runs_in_full(e.args[0]):  # Each step has noise of its own. The loop's id is its symbol.
            renamed = [{e.args[0].attr if k == x.index[0] else k for k in symbols} for symbols in (axes, vector)]
            return self._density(Element(e.args[1], x.index), renamed[0], renamed[1], depth - 1)
        if op is SUM:
            return of(x.term(terms := list(_summed(x))), terms)
        is_walk = op is CUMSUM and not e.attr.exclusive and x.index[e.attr.axis] in axes
        if isinstance(op, Marker) or op in _INVERTIBLE or is_walk:
            return of(Element(e.args[0], x.index))
        if op is SLICE:  # Any position stands for those that it takes.
            return of(Element(e.args[0], [k if k in axes else ("cut", id(e), a) for a, k in enumerate(x.index)]))
        if op not in (ew.add, ew.subtract, ew.multiply, ew.divide, MATMUL):
            return None
        inner = _summed(x) if op is MATMUL and e.args[0].shape[-1] > 1 else set()
        args = x.factors(next(iter(inner), 0)) if op is MATMUL else x.args
        for y, other in (args, args[::-1])[: 1 if op is ew.divide else 2]:
            found = of(y, inner)
            if found is None or self._depends(other.expr, found.noise):
                continue
            if op is ew.add or op is ew.subtract:
                if not (found.may_collapse and other.expr in self.continuous):
                    return found
            elif self._is_nonzero(other.expr):
                return found
            elif other.expr not in self.continuous and vector.isdisjoint(other.symbols | other.expr.loops):
                return found._replace(may_collapse=True)
        return None

    @cached_property
    def _preimages(self) -> dict[Expr, Expr]:
        """For each product `z[..., None, :] @ a` that is marked as an invertible map, its z."""
        pairs = ((Element.any_of(e).expr, e.args[1]) for e in self.flow.order if e.op is IMAGE)
        return {e: z for e, z in pairs if e.shape == (*z.shape[:-1], 1, z.shape[-1])}

    def _is_nonzero(self, e: Expr) -> bool:
        e = e.args[0] if e.op is PRESUMED else e  # A draw's scale may be 0 after all.
        return bool(value_of(e).all()) if e.op is CONSTANT else self.ranges[e].excludes_zero

    def _depends(self, e: Expr, noise: Expr) -> bool:
        """Return whether e depends on the noise. Within the noise's loops, earlier steps do not count."""
        return e in self._reached(noise, noise.loops <= e.loops)

    def _find_reached(self, noise: Expr, in_one_step: bool) -> set[Expr]:
        return self.flow.downstream(
            [noise], lambda e, i: not (in_one_step and e.op is CARRY and e.attr.loop_id in noise.loops)
        )

    @cached_property
    def _growth_after(self) -> dict[Expr, float]:
        """For each expression, the fastest growth near these poles of anything that it reaches."""
        flow, growth = self.flow, dict.fromkeys(self.flow.order, 0.0)

        def forward(e: Expr) -> Iterable[Expr]:
            pole = self._pole(e)
            found = _growth(e, [growth[source] for _, source in flow.edges[e]]) + (pole.growth if pole else 0)
            if found <= growth[e]:
                return ()
            growth[e] = found if found <= _MOST_GROWTH else math.inf
            return [user for _, user in flow.users[e]]

        def backward(e: Expr) -> Iterable[Expr]:
            slower = [source for _, source in flow.edges[e] if growth[source] < growth[e]]
            growth.update(dict.fromkeys(slower, growth[e]))
            return slower

        flow.run_to_fixed_point(forward)
        flow.run_to_fixed_point(backward, backward=True)
        return growth


def _growth(e: Expr, of_inputs: list[float]) -> float:
    """Return the power of 1 / r that bounds e, given those that bound its inputs."""
    if not any(of_inputs) or not e.is_float:
        return 0.0
    if e.op in (ew.multiply, ew.absorbing_mul, ew.divide, MATMUL):
        return sum(of_inputs)
    if e.op is ew.power and (exponent := scalar_of(e.args[1])) is not None:
        return of_inputs[0] * max(abs(exponent), 1)
    is_tame = e.op in _LIPSCHITZ or e.op is ew.exclude or isinstance(e.op, Rearrangement | Marker | LoopResult)
    return max(of_inputs) if is_tame else math.inf


def _summed(x: Element) -> set[Hashable]:
    """Return symbols for the axes that a sum or a matrix product sums over."""
    return {("term", id(x.expr), a) for a in (x.expr.attr if x.expr.op is SUM else [-1])}


def _vector(total: Element) -> Element | None:
    """Return any element of the vector whose squares this sums, or None if it is no sum of squares."""
    e = total.expr
    if e.op is MATMUL:
        first, second = total.factors(*_summed(total))
    elif e.op is SUM:
        term = total.term(sorted(_summed(total)))  # type: ignore[type-var]
        if term.expr.op is ew.power and scalar_of(term.expr.args[1]) == 2:
            return term.args[0]
        if term.expr.op is not ew.multiply:
            return None
        first, second = term.args
    else:
        return None
    return first if first == second else None


def _zeros(x: Element, vector: Element | None, total: Element, depth: int = 6) -> int:
    """Return to what order x vanishes with the vector under a sum of squares."""
    assert vector is not None
    if _is_entry(x, vector, dict.fromkeys(_summed(total)), 2):
        return 1
    op = x.expr.op
    if not depth or op not in (SUM, MATMUL, ew.multiply, ew.divide, ew.negative):
        return 0
    parts = [x.term(list(_summed(x)))] if op is SUM else x.factors(*_summed(x)) if op is MATMUL else x.args
    return sum(_zeros(y, vector, total, depth - 1) for y in parts[: 1 if op is ew.divide else 2])


def _is_entry(x: Element, vector: Element, bound: dict[Hashable, Hashable], depth: int) -> bool:
    """Return whether x is the vector's element at some positions, which this binds to the symbols in `bound`."""
    if x.expr is vector.expr:
        for k, symbol in zip(x.index, vector.index):
            if symbol in bound and bound[symbol] is None:
                bound[symbol] = k
            if bound.get(symbol, symbol) != k:
                return False
        return True
    is_alike = depth > 0 and x.expr.op is vector.expr.op and isinstance(x.expr.op, ew.Elementwise)
    return is_alike and all(_is_entry(a, b, bound, depth - 1) for a, b in zip(x.args, vector.args))
