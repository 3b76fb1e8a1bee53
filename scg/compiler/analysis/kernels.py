"""Proves that a matrix is symmetric and positive semidefinite, from the way it is built.

It knows the closure rules of covariance kernels: sums, elementwise products (Schur), and the exponential of a
conditionally positive matrix (Schoenberg), which is one that is positive on the vectors that sum to 0. It also knows
Gram matrices, congruences and Kalman's update. A loop's carry is proved by induction.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from scg.compiler.analysis.boundaries import are_equal
from scg.compiler.analysis.conditioning import conditioned_from, quadratic_form
from scg.compiler.analysis.elements import Element
from scg.ir.decompose.elimination import identity
from scg.ir.expr import CONSTANT, Expr, value_of
from scg.ir.flow import Flow
from scg.ir.interval import NONNEGATIVE, POSITIVE, UNIT, Interval
from scg.ir.ops import elementwise as ew
from scg.ir.ops.linalg import SOLVE
from scg.ir.ops.loops import AT_STEP, CARRY, LAST, STACK
from scg.ir.ops.reductions import MATMUL, SUM
from scg.ir.ops.shapes import SLICE, scalar_of

_ROW, _COLUMN = "row", "column"
_BOTH, _SWAPPED = {_ROW, _COLUMN}, {_ROW: _COLUMN, _COLUMN: _ROW}
_DEPTH = 64  # of the rules that apply within one another
_FACTORS = 12  # of a product

Rule = Callable[..., bool]


def _remembered(rule: Rule) -> Rule:
    """Cache a rule's verdicts, and let it fail where rules nest too deeply."""

    @functools.wraps(rule)
    def cached(self: "Kernels", *args: Hashable) -> bool:
        key = (rule.__name__, *args)
        if key not in self.verdicts and self.depth < _DEPTH:
            self.depth += 1
            verdict = bool(rule(self, *args))
            self.verdicts[key] = verdict
            self.depth -= 1
        return self.verdicts.get(key, False)

    return cached


class Kernels:
    """Each rule takes an element whose index holds the symbols for a row and a column, and judges that matrix."""

    def __init__(self, flow: Flow, ranges: Mapping[Expr, Interval]) -> None:
        self.flow, self.ranges, self.depth = flow, ranges, 0
        self.verdicts: dict[Hashable, bool] = {}

    def is_semidefinite(self, a: Expr) -> bool:
        """Return whether each matrix of a stack, or each element of an array of size one, is proved semidefinite."""
        if a.size != 1 and (a.ndim < 2 or a.shape[-1] != a.shape[-2] or not a.size):
            return False
        return self._semidefinite(Element(a, [*(("stack", k) for k in range(a.ndim - 2)), _ROW, _COLUMN]))

    @_remembered
    def _semidefinite(self, x: Element) -> bool:
        e, op, is_matrix = x.expr, x.expr.op, _is_matrix(x)
        if _is_scalar(x) and (self._sign(x) > 0 or self._is_variance(x)):
            return True
        if op is CONSTANT:
            return _holds(x, _has_no_negative_eigenvalue)
        if op is CARRY:
            return self._is_kept(x)
        if op in (LAST, STACK) and not (op is STACK and x.index[0] in _BOTH):
            return self._semidefinite(Element(e.args[1], x.index))
        if op is AT_STEP:
            return self._semidefinite(Element(e.args[0], (("step", id(e)), *x.index)))
        if op is SUM:
            form = quadratic_form(e)
            return self.is_semidefinite(form[0]) if form else self._semidefinite(_any_term(x))
        if is_matrix and self._follows_by_matrix_algebra(e):
            return True
        if op in (MATMUL, ew.multiply, ew.divide):
            return self._is_semidefinite_product(x)
        if not isinstance(op, ew.Elementwise):
            return False
        args = x.args
        if op is ew.where and _is_diagonal(args[0]) and scalar_of(args[2].expr) == 0:
            return self._sign(args[1]) > 0
        if op is ew.add or (op is ew.where and _is_scalar(args[0])):
            return all(map(self._semidefinite, args[-2:]))
        if op is ew.power and _is_scalar(args[0]):  # as ρ ** |i − j|
            return self.ranges[args[0].expr].within(UNIT) and self._is_variogram(args[1])
        if op is ew.power and _is_scalar(args[1]):
            if self._sign(args[1]) < 0:
                return self._has_semidefinite_reciprocal(args[0])
            return (scalar_of(args[1].expr) or 0.5) % 1 == 0 and self._semidefinite(args[0])
        if op is ew.minimum:  # Brownian motion
            return _mirror(*args) and self._sign(x) > 0
        return (op is ew.exp and self._conditional(args[0], 1)) or (op is ew.cos and self._gap(args[0]))

    def _is_variance(self, x: Element) -> bool:
        """Return whether x lies on the diagonal of a semidefinite matrix."""
        return x.expr.size > 1 and x.expr.ndim > 1 and x.index[-1] == x.index[-2] and self.is_semidefinite(x.expr)

    def _is_kept(self, x: Element) -> bool:
        """Return whether a carry starts semidefinite, and each step keeps it so."""
        before = dict(self.verdicts)
        self.verdicts["_semidefinite", x] = True
        sources = [source for _, source in self.flow.edges.get(x.expr, ())]
        if sources and all(self._semidefinite(Element(source, x.index)) for source in sources):
            return True
        self.verdicts = before  # without what rested on the hypothesis
        return False

    def _follows_by_matrix_algebra(self, e: Expr) -> bool:
        if e.op is SLICE:  # a block on the diagonal
            return len(e.attr) > 1 and e.attr[-1] == e.attr[-2] and self.is_semidefinite(e.args[0])
        if e.op is SOLVE and e.attr == "all" and e.args[1] is identity(e.args[0]):
            return self.is_semidefinite(e.args[0])
        if e.op is MATMUL:  # h @ p @ h.T
            left, right = e.args
            if left.op is MATMUL and left.args[0].mT is right and self.is_semidefinite(left.args[1]):
                return True
            if right.op is MATMUL and right.args[1].mT is left and self.is_semidefinite(right.args[0]):
                return True
        return any(all(map(self.is_semidefinite, parts)) for parts in conditioned_from(e))

    def _is_semidefinite_product(self, x: Element) -> bool:
        factors = list(_factors(x))
        divisors = [y for y, power in factors if power < 0]
        rest = [y for y, power in factors if power > 0]
        if any(map(_is_diagonal, rest)):
            return all(self._sign(y) > 0 for y, _ in factors)
        _remove_pairs(divisors, _mirror)
        _remove_pairs(rest, lambda a, b: _mirror(a, b) or (a == b and _is_scalar(a)) or self._is_matern(a, b))
        return all(map(self._semidefinite, rest)) and all(
            self._semidefinite(y) if _is_scalar(y) else self._has_semidefinite_reciprocal(y) for y in divisors
        )

    def _is_matern(self, polynomial: Element, decay: Element) -> bool:
        """Return whether the product is (1 + r) · exp(−r) or (1 + r + r² / 3) · exp(−r), for a distance r."""
        if decay.expr.op is not ew.exp or polynomial.index != decay.index:
            return False
        (exponent,), r = decay.args, -decay.expr.args[0]
        is_matern = any(are_equal(polynomial.expr, form) for form in (1 + r, 1 + r + r * r / 3))
        return is_matern and self._sign(exponent) < 0 and self._distance(exponent)

    def _has_semidefinite_reciprocal(self, x: Element) -> bool:
        """Return whether the elementwise negative powers of x are semidefinite, as in a rational quadratic kernel."""
        return self.ranges[x.expr].within(POSITIVE) and self._conditional(x, -1)

    def _is_variogram(self, x: Element) -> bool:
        """Return whether x is conditionally negative, and has no negative element."""
        return self._sign(x) > 0 and self._conditional(x, -1)

    @_remembered
    def _conditional(self, x: Element, sign: int) -> bool:
        """Return whether sign · x is symmetric and conditionally positive."""
        op = x.expr.op
        if _is_scalar(x) or (sign < 0 and _is_expanded_square(x)) or (self._sign(x) == -sign and self._distance(x)):
            return True
        if op is CONSTANT:
            return _holds(x, lambda a, error: _has_no_negative_eigenvalue(sign * _centred(a), error))
        if op is SUM:
            return self._conditional(_any_term(x), sign)
        if op in (ew.add, ew.subtract, ew.negative):
            terms = list(_terms(x, sign))
            _remove_pairs(terms, lambda a, b: a[1] == b[1] and _mirror(a[0], b[0]))
            return all(self._conditional(*term) for term in terms)
        if op is ew.maximum and sign < 0:  # which only undoes rounding
            return any(scalar_of(b.expr) == 0 and _is_expanded_square(a) for a, b in (x.args, x.args[::-1]))
        if sign > 0 and self._semidefinite(x):
            return True
        if op is ew.multiply and sign < 0 and x.args[0] == x.args[1]:
            return self._distance(x.args[0])
        if scaled := _scaled(x):
            return bool(self._sign(scaled[1])) and self._conditional(scaled[0], sign * self._sign(scaled[1]))
        if sign < 0 and op is ew.power and _is_scalar(x.args[1]):
            base, exponents = x.args[0], self.ranges[x.args[1].expr]
            if exponents.within(Interval.closed(0, 2)) and (self._sign(base) > 0 or exponents.low == (2, 0)):
                return self._distance(base) or (exponents.within(UNIT) and self._is_variogram(base))
        return sign < 0 and op is ew.log1p and self._is_variogram(x.args[0])

    @_remembered
    def _distance(self, x: Element) -> bool:
        """Return whether the square of x is conditionally negative, as that of a Euclidean distance is."""
        op = x.expr.op
        if op is CONSTANT:
            return _holds(x, lambda a, error: _has_no_negative_eigenvalue(-_centred(a * a), 2 * error * abs(a).max()))
        if op is ew.sqrt or (op is ew.power and scalar_of(x.expr.args[1]) == 0.5):
            return self._conditional(x.args[0], -1)
        if inner := _resized(x):
            return self._distance(inner)
        return self._gap(x.args[0] if op is ew.sin else x)  # a sine is a chord of a circle

    @_remembered
    def _gap(self, x: Element) -> bool:
        """Return whether |x| is the distance between points on a line."""
        if x.expr.op is CONSTANT:
            return _holds(x, _is_gap)
        if inner := _resized(x):
            return self._gap(inner)
        return x.expr.op is ew.subtract and _mirror(*x.args)

    def _sign(self, x: Element) -> int:
        """Return 1 if x is never negative, −1 if it is never positive, and otherwise 0."""
        found = self.ranges.get(x.expr) or (Interval.of(value_of(x.expr)) if x.expr.op is CONSTANT else None)
        return 0 if found is None else 1 if found.within(NONNEGATIVE) else -found.negated().within(NONNEGATIVE)


def _is_scalar(x: Element) -> bool:
    """Return whether x is the same in all rows and columns."""
    return _BOTH.isdisjoint(x.index)


def _is_matrix(x: Element) -> bool:
    """Return whether the rows and columns of x are the last two axes of its expression."""
    return x.expr.ndim > 1 and (set(x.index[-2:]) == _BOTH or (_is_scalar(x) and x.expr.shape[-2:] == (1, 1)))


def _any_term(x: Element) -> Element:
    return x.term([("term", id(x.expr), axis) for axis in x.expr.attr])


def _terms(x: Element, sign: int) -> Iterator[tuple[Element, int]]:
    """Yield the first few terms of a sum, each with its sign."""
    pending = [(x, sign)]
    for k, (y, sign) in enumerate(pending):
        if k < _FACTORS and y.expr.op in (ew.add, ew.subtract, ew.negative):
            *first, last = y.args
            pending += [*((z, sign) for z in first), (last, sign if y.expr.op is ew.add else -sign)]
        else:
            yield y, sign


def _factors(x: Element) -> Iterator[tuple[Element, int]]:
    """Yield the first few factors of a product, or of any term of a matrix product, each with its exponent ±1."""
    pending = [(y, 1) for y in (x.factors(("term", id(x.expr))) if x.expr.op is MATMUL else [x])]
    for k, (y, power) in enumerate(pending):
        if k < _FACTORS and y.expr.op in (ew.multiply, ew.divide):
            pending += [(y.args[0], power), (y.args[1], power if y.expr.op is ew.multiply else -power)]
        else:
            yield y, power


def _is_expanded_square(x: Element) -> bool:
    """Return whether x is |a − b|² for a row's point a and a column's point b, written as |a|² + |b|² − 2 a · b."""
    terms = list(_terms(x, 1))
    for (a, one), (b, other), (cross, sign) in itertools.permutations(terms if len(terms) == 3 else [], 3):
        outer = [(cross, 1)] if cross.expr.op is MATMUL else list(_factors(cross))
        products = [y for y, power in outer if y.expr.op is MATMUL and power > 0]
        if not (one == other == len(products) == 1 and a.expr.op is SUM and len(a.expr.attr) == 1 and _mirror(a, b)):
            continue
        squares = [y.term([("term", id(products[0].expr))]) for y in (a, b)]
        if all(map(_is_square, squares)):
            surplus = Counter([*outer, *_factors(products[0])])
            surplus.subtract([(products[0], 1), *(factor for y in squares for factor in _factors(y.args[0]))])
            left = [(scalar_of(y.expr), power, n) for (y, power), n in surplus.items() if n]
            return left == [(-2 * sign, 1, 1)]
    return False


def _is_square(x: Element) -> bool:
    is_power = x.expr.op is ew.power and scalar_of(x.expr.args[1]) == 2
    return is_power or (x.expr.op is ew.multiply and x.args[0] == x.args[1])


def _remove_pairs(items: list[Any], belong_together: Rule) -> None:
    """Remove from the list the pairs of items that belong together."""
    pairs = ((j, k) for j, a in enumerate(items) for k, b in enumerate(items) if j != k and belong_together(a, b))
    if pair := next(pairs, None):
        del items[max(pair)], items[min(pair)]
        _remove_pairs(items, belong_together)


def _scaled(x: Element) -> tuple[Element, Element] | None:
    """Split x into a matrix and a scalar that multiplies or divides it, if it has this form."""
    orders = [x.args, x.args[::-1]] if x.expr.op is ew.multiply else [x.args] if x.expr.op is ew.divide else []
    return next(((matrix, scalar) for matrix, scalar in orders if _is_scalar(scalar)), None)


def _resized(x: Element) -> Element | None:
    """Return the matrix y of which |x| is a scalar multiple of |y|, if x is built so."""
    return x.args[0] if x.expr.op in (ew.absolute, ew.negative) else (_scaled(x) or [None])[0]


def _mirror(a: Element, b: Element) -> bool:
    """Return whether a is f(row) and b is f(column) for one function f, or the reverse."""
    return len(_BOTH & a.symbols) == 1 and _is_transposed(a, b, 4)


def _is_transposed(a: Element, b: Element, depth: int) -> bool:
    swapped = tuple(_SWAPPED.get(k, k) for k in a.index)  # type: ignore[call-overload]
    if a.expr is b.expr and swapped == b.index:
        return True
    if a.expr.op is not b.expr.op or a.expr.dtype != b.expr.dtype:
        return False
    if a.expr.op is CONSTANT:
        order = list(b.symbols)
        is_alike = set(order) == {k for k in swapped if not isinstance(k, int)}
        return is_alike and np.array_equal(_values(a.expr, swapped, order), _values(b.expr, b.index, order))
    is_elementwise = depth > 0 and isinstance(a.expr.op, ew.Elementwise)
    return is_elementwise and all(_is_transposed(x, y, depth - 1) for x, y in zip(a.args, b.args))


# --- constants


def _values(e: Expr, index: Sequence[Hashable], order: Sequence[Hashable]) -> np.ndarray:
    """Return a constant's values at an index, with an axis for each of its symbols, in this order."""
    symbols = [k for k in index if not isinstance(k, int)]
    values = np.asarray(value_of(e)[tuple(k if isinstance(k, int) else slice(None) for k in index)], float)
    return values.transpose([symbols.index(k) for k in order])


def _matrices(x: Element) -> np.ndarray | None:
    """Return a constant's matrices as one stack, or None unless it has rows and columns."""
    if x.expr.op is not CONSTANT or not x.symbols >= _BOTH:
        return None
    values = _values(x.expr, x.index, [*(x.symbols - _BOTH), _ROW, _COLUMN])
    return values.reshape(-1, *values.shape[-2:]) if values.size and np.isfinite(values).all() else None


def _holds(x: Element, test: Callable[[np.ndarray, float], bool]) -> bool:
    """Return whether each matrix of a constant passes a test, which also gets a bound on the norm of its rounding."""
    stack, eps = _matrices(x), 4 * float(np.finfo(x.expr.dtype).eps) if x.expr.is_float else 0.0
    with np.errstate(all="ignore"):
        return stack is not None and all(test(a, max(eps, 1e-13) * float(np.linalg.norm(a))) for a in stack)


def _is_diagonal(x: Element) -> bool:
    stack = _matrices(x)
    return stack is not None and np.count_nonzero(stack) == np.count_nonzero(np.linalg.diagonal(stack))


def _centred(a: np.ndarray) -> np.ndarray:
    """Return the matrix as it acts on vectors that sum to 0. The part that is not symmetric stays in full."""
    means = (a.mean(0) + a.mean(1)) / 2
    return a - means - means[:, None] + means.mean()


def _has_no_negative_eigenvalue(a: np.ndarray, error: float) -> bool:
    if not (np.isfinite(error) and np.abs(a - a.T).max() <= error):
        return False
    try:
        np.linalg.cholesky(a + max(error, 1e-300) * np.eye(len(a)))
    except np.linalg.LinAlgError:
        return False
    return True


def _is_gap(a: np.ndarray, error: float) -> bool:
    points = np.abs(a)[np.abs(a).max(1).argmax()]  # as seen from one end of the line
    return bool(np.abs(np.abs(a) - np.abs(points[:, None] - points)).max() <= error)
