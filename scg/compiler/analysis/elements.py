"""One element of an array, followed back through the operations that only move it.

The proofs about signs, kernels, norms and `argmax` all reason about single elements, so that broadcasting and reshaping
cannot pair the wrong ones.
"""

from collections.abc import Hashable, Sequence

from scg.ir.expr import BOOL, Expr
from scg.ir.ops import elementwise as ew
from scg.ir.ops.markers import Marker
from scg.ir.ops.shapes import ASSEMBLE, BROADCAST, RESHAPE, SLICE, TRANSPOSE, is_concatenation, squeezed

# On each axis a position, or a symbol that stands for any position. A symbol is anything but an integer.
Index = tuple[Hashable, ...]


class Element:
    """The element of an expression at an index, named by the earliest expression that holds it."""

    __slots__ = ("expr", "index")

    def __init__(self, e: Expr, index: Sequence[Hashable]) -> None:
        """The index is broadcast, as an argument's is in an elementwise operation."""
        place: tuple[Expr, Sequence[Hashable]] | None = e, index
        while place is not None:
            e, index = place
            self.expr: Expr = e
            self.index: Index = tuple(0 if n == 1 else k for n, k in zip(e.shape, index[len(index) - e.ndim :]))
            place = _moved_from(e, self.index)

    @classmethod
    def any_of(cls, e: Expr) -> "Element":
        """Return an arbitrary element, with a symbol for each axis."""
        return cls(e, [("axis", a) for a in range(e.ndim)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Element) and self.expr is other.expr and self.index == other.index

    def __hash__(self) -> int:
        return hash((self.expr, self.index))

    @property
    def symbols(self) -> set[Hashable]:
        return {k for k in self.index if not isinstance(k, int)}

    @property
    def args(self) -> list["Element"]:
        """The elements that an elementwise operation combines into this one."""
        return [Element(arg, self.index) for arg in self.expr.args]

    def term(self, positions: Sequence[Hashable]) -> "Element":
        """Return the term of a reduction at these positions on its reduced axes."""
        index = list(self.index)
        for axis, position in zip(self.expr.attr, positions):
            index[axis] = position
        return Element(self.expr.args[0], index)

    def factors(self, position: Hashable) -> list["Element"]:
        """Return the two factors of a matrix product's term at this position on its inner axis."""
        (left, right), (*stack, row, column) = self.expr.args, self.index
        return [Element(left, (*stack, row, position)), Element(right, (*stack, position, column))]


def _moved_from(e: Expr, index: Index) -> tuple[Expr, Sequence[Hashable]] | None:
    """Return the argument and the index from which e copies this element, or None if that is not known."""
    is_copy = type(e.op).interval is Marker.interval  # Other markers change what is known of the range.
    if is_copy or e.op is BROADCAST or (e.op is ew.CAST and e.is_float and e.args[0].dtype != BOOL):
        return e.args[0], index
    if e.op is TRANSPOSE:
        return e.args[0], [index[e.attr.index(a)] for a in range(e.ndim)]
    if e.op is RESHAPE and squeezed(e.shape) == squeezed(e.args[0].shape):
        kept = (k for n, k in zip(e.shape, index) if n != 1)
        return e.args[0], [0 if n == 1 else next(kept) for n in e.args[0].shape]
    if e.op is SLICE:
        moved = list(index)
        for a, window in enumerate(e.attr, -len(e.attr)):
            if isinstance(k := index[a], int) and window:
                moved[a] = window[k]
            elif window != range(e.args[0].shape[a]):
                return None
        return e.args[0], moved
    if e.op is ASSEMBLE and is_concatenation(e) and isinstance(k := index[a := e.ndim - len(e.attr.shape)], int):
        for piece, (window, *_) in zip(e.args, e.attr.windows):
            if k in window:
                return piece, (*index[:a], k - window.start, *index[a + 1 :])
    return None
