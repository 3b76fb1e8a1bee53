"""`np.einsum`, as a chain of matrix products. Free axes are never merged, so per-element credit assignment survives."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from scg.frontend.operands import check_option, node_dtype
from scg.ir.expr import Array, Expr
from scg.ir.ops.elementwise import as_expr, cast, promote
from scg.ir.ops.reductions import matmul
from scg.ir.ops.shapes import RESHAPE, SLICE, TRANSPOSE, reshape, squeezed, transpose
from scg.ir.ops.windows import WINDOWS
from scg.ir.protocol import handles

Subscripts = list[Any]  # one for each axis, or Ellipsis for several


class _Factor(NamedTuple):
    """An operand or a partial product, with the subscript of each axis."""

    value: Expr
    labels: Subscripts

    def size(self, label: Hashable) -> int:
        return self.value.shape[self.labels.index(label)] if label in self.labels else 1

    def arranged(self, *groups: Sequence[Hashable]) -> Expr:
        """Return the value with one axis for each group of labels. A label that it lacks has size one."""
        order = [self.labels.index(label) for group in groups for label in group if label in self.labels]
        return reshape(transpose(self.value, order), tuple(math.prod(map(self.size, group)) for group in groups))

    def keeping(self, wanted: Collection[Hashable]) -> "_Factor":
        """Sum over the axes whose labels are not wanted."""
        summed = tuple(a for a, label in enumerate(self.labels) if label not in wanted)
        return _Factor(self.value.sum(summed), [label for label in self.labels if label in wanted])


def _each(labels: Subscripts) -> list[Subscripts]:
    """Put each label in a group of its own."""
    return [[label] for label in labels]


def _factor(x: Expr, labels: Subscripts) -> _Factor:
    """Return an operand's diagonal on repeated labels, without its axes of size one, which broadcast."""
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first, second = [a for a, label in enumerate(labels) if label == repeated[0]][:2]
        if x.shape[first] != x.shape[second]:
            raise ValueError(f"subscript {repeated[0]!r} is repeated on axes of different sizes, in {x.shape}")
        x = x.diagonal(0, first, second)
        labels = [label for a, label in enumerate(labels) if a not in (first, second)] + repeated[:1]
    return _Factor(reshape(x, squeezed(x.shape)), [label for label, n in zip(labels, x.shape) if n != 1])


def _is_windowed(x: Expr) -> bool:
    """Whether x is a view of sliding windows."""
    while x.op in (RESHAPE, TRANSPOSE, SLICE):
        x = x.args[0]
    return x.op is WINDOWS


def _product(a: _Factor, b: _Factor, wanted: Collection[Hashable]) -> _Factor:
    """Multiply two factors and sum over the labels that are not wanted, by a matrix product where one fits."""
    inner = [label for label in a.labels if label not in wanted]
    if _is_windowed(a.value) or _is_windowed(b.value):  # Patches are copied out, and fastest with their channels last.
        inner.sort(key=a.size)
    rows, columns = ([label for label in x.labels if label not in y.labels] for x, y in ((a, b), (b, a)))
    shared = [label for label in a.labels if label in b.labels and label in wanted]
    if not (inner and (rows or columns)):
        labels = list(dict.fromkeys(a.labels + b.labels if a.value.size >= b.value.size else b.labels + a.labels))
        return _Factor(a.arranged(*_each(labels)) * b.arranged(*_each(labels)), labels).keeping(wanted)
    stack = shared + rows[:-1] + columns[:-1]
    product = matmul(a.arranged(*_each(stack), rows[-1:], inner), b.arranged(*_each(stack), inner, columns[-1:]))
    labels = stack + rows[-1:] + columns[-1:]
    return _Factor(reshape(product, squeezed(product.shape)), labels)


def contract(operands: Sequence[Array], inputs: Sequence[Subscripts], output: Subscripts) -> Expr:
    """Return the sum of products over each label that the output lacks, greedily taking the cheapest pair first."""
    values, sizes = promote(operands), {}  # type: ignore[var-annotated]
    for x, labels in zip(values, inputs):
        for label, size in zip(labels, x.shape):
            if size != 1 and sizes.setdefault(label, size) != size:
                raise ValueError(f"shapes {' and '.join(str(x.shape) for x in values)} do not fit the subscripts")
    factors = [_factor(as_expr(x, "i"), labels) for x, labels in zip(values, inputs)]

    def needed_beyond(*places: int) -> set[Hashable]:
        return set(output).union(*(factor.labels for k, factor in enumerate(factors) if k not in places))

    def cost(pair: tuple[int, int]) -> tuple[int, int]:
        a, b = (factors[k] for k in pair)
        labels = {*a.labels, *b.labels}
        result = math.prod(sizes[label] for label in labels & needed_beyond(*pair))
        return result - a.value.size - b.value.size, math.prod(sizes[label] for label in labels)

    factors = [factor.keeping(needed_beyond(k)) for k, factor in enumerate(factors)]
    while len(factors) > 1:
        i, j = min(itertools.combinations(range(len(factors)), 2), key=cost)
        factors[i] = _product(factors[i], factors[j], needed_beyond(i, j))
        del factors[j]
    return cast(factors[0].arranged(*_each(output)), values[0].dtype)


def _letters(term: str) -> Subscripts:
    letters = term.replace("...", "…")
    if not all(letter == "…" or (letter.isascii() and letter.isalpha()) for letter in letters):
        raise ValueError(f"subscripts must be letters or '...', not {term!r}")
    return [... if letter == "…" else letter for letter in letters]


def _parse(arguments: Sequence[Any]) -> tuple[Sequence[Array], list[Subscripts], Subscripts | None]:
    """Return the operands, their subscripts and the output's (None if implicit), from either of NumPy's syntaxes."""
    if isinstance(arguments[0], str):
        inputs, arrow, output = arguments[0].replace(" ", "").partition("->")
        return arguments[1:], [_letters(term) for term in inputs.split(",")], _letters(output) if arrow else None
    sublists = [[k if k is ... else operator.index(k) for k in term] for term in arguments[1::2]]
    last = [k if k is ... else operator.index(k) for k in arguments[-1]] if len(arguments) % 2 else None
    return arguments[: 2 * len(sublists) : 2], sublists, last


def _spelled_out(labels: Subscripts, count: int) -> Subscripts:
    """Replace the ellipsis by `count` labels, which are numbered from its end so that they broadcast."""
    if ... not in labels:
        return labels
    place = labels.index(...)
    return [*labels[:place], *((..., k) for k in range(-count, 0)), *labels[place + 1 :]]


@handles(np.einsum)
def _einsum(*arguments: Any, optimize: Any = False, dtype: Any = None, order: str = "K", casting: str = "safe") -> Expr:
    """Ignore `optimize` and `order`, which change no value: the compiler chooses the products and their layout."""
    check_option(casting, "casting", "safe", "same_kind", "unsafe")
    operands, inputs, output = _parse(arguments)
    values = [x if dtype is None else cast(x, node_dtype(dtype, *operands)) for x in promote(operands)]
    if len(inputs) != len(values):
        raise ValueError(f"there are subscripts for {len(inputs)} operands, but {len(values)} operands")
    spare = [x.ndim - len(labels) + (... in labels) for x, labels in zip(values, inputs)]
    for x, labels, count in zip(values, inputs, spare):
        if count < 0 or labels.count(...) > 1 or (count and ... not in labels):
            raise ValueError(f"the subscripts {labels} do not fit shape {x.shape}")
    counts = Counter(label for labels in inputs for label in labels if label is not ...)
    if output is None:
        output = [..., *sorted(label for label, count in counts.items() if count == 1)]
    if len(set(output)) < len(output) or not set(output) <= {..., *counts} or (max(spare) and ... not in output):
        raise ValueError("the output needs distinct subscripts that the inputs have, and '...' if they have that")
    return contract(values, list(map(_spelled_out, inputs, spare)), _spelled_out(output, max(spare)))
