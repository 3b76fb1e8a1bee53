"""The expression type, and the interface of a primitive operation."""

import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from scg.errors import GraphError, Site, caller
from scg.ir.interval import REAL, Interval
from scg.ir.protocol import ArrayProtocol
from scg.ir.smoothness import (
    SMOOTH,
    UNDECLARED,
    ArgumentFacts,
    SmoothExcept,
)

Shape = tuple[int, ...]
Type = tuple[Shape, np.dtype]
Array = Any  # an expression, or anything that NumPy takes for an array

BOOL, INT, BITS, FLOAT32, FLOAT64 = (np.dtype(name) for name in ("bool", "int64", "uint64", "float32", "float64"))
UNNAMED = "an unnamed node"

# Set while a pass derives expressions from one of the user's, so that errors can point back to it.
deriving_from: ContextVar["Expr | None"] = ContextVar("deriving_from", default=None)


class Context:
    """The state that the expressions of one graph share: their float type, and the hash-consing table.

    That table makes equal expressions one object, so common subexpressions are eliminated as they are built.
    """

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.interned: WeakValueDictionary[Hashable, Expr] = WeakValueDictionary()
        self.densities: dict[Expr, tuple[Any, Expr]] = {}  # the distribution and the draw behind a `log_prob`

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"interned": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, interned=WeakValueDictionary())

    @property
    def scope(self) -> tuple[Any, ...]:
        """The loops whose bodies are being declared, from the outermost."""
        return ()

    def is_discrete(self, e: "Expr") -> bool:
        """Return whether a stochastic node takes whole numbers, even if it stores them as floats."""
        return False

    def describe(self, e: "Expr") -> str:
        """Return the words that name the user's node in an error about e."""
        return UNNAMED


NO_CONTEXT = Context(FLOAT64)  # of constants


class Expr(ArrayProtocol):
    """A symbolic array: immutable, with a static shape and dtype. Equal expressions are one object.

    `==` builds a comparison, as in NumPy. Compare with `is`, or use sets and dicts.
    """

    __slots__ = ("op", "args", "attr", "shape", "dtype", "context", "loops", "origin", "__weakref__")
    op: "Primitive"
    args: tuple["Expr", ...]
    attr: Any  # the operation's static argument
    shape: Shape
    dtype: np.dtype
    context: Context
    loops: frozenset[Any]  # the loops from whose steps it takes a value
    origin: "Site | Expr"  # the user's line, or the user's expression that this derives from

    __hash__ = object.__hash__

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def source(self) -> "Expr":
        """The user's expression that a pass derived this one from, or else this one itself."""
        return self.origin if isinstance(self.origin, Expr) else self

    @property
    def site(self) -> Site:
        """The line of the user's code that made this expression, or its source."""
        origin = self.source.origin
        assert isinstance(origin, Site)
        return origin

    def with_args(self, args: Sequence["Expr"]) -> "Expr":
        """Return the same operation on other arguments."""
        unchanged = all(map(operator.is_, args, self.args))
        return self if unchanged else self.op.make(*args, attr=self.attr)

    def __repr__(self) -> str:
        return f"<scg node {self.op.label(self)}: {self.dtype}{list(self.shape)}>"


class Primitive:
    """An operation, with all that the compiler knows about it.

    A subclass needs `evaluate` and `vjp`, and `infer` if the result's type is not that of the first argument. To
    take random arguments it needs `batch`. A back end that has no code for it calls `evaluate`. Until it declares its
    `smoothness`, it may jump anywhere; see `scg.ir.smoothness`. For a function of single elements, use `Elementwise`.
    """

    attr_type: Any = None  # the NamedTuple into which `make` turns the attribute, if that has several fields
    smoothness: SmoothExcept = UNDECLARED
    selects = False  # whether the result is the greatest or the least of its inputs, and tied ones share the derivative
    linear = False  # in each float argument, while the others stay fixed
    ignores_leading_axes = False  # whether it counts its axes from the end, and treats any before them as a batch
    calls_lapack = False
    folds = True  # whether constant arguments give a constant

    def __init__(self, name: str, label: str | None = None) -> None:
        self.name = name  # unique, and the same as its name in Python; printed programs show it
        self.display_name = label or name  # what users call the function that it is part of

    def __repr__(self) -> str:
        return self.name

    def label(self, e: Expr) -> str:
        """Return what error messages call the expression."""
        return self.display_name

    def make(self, *args: Expr, attr: Any = None, context: Context = NO_CONTEXT) -> Expr:
        """Return the expression for this operation on the arguments, folding constants and reusing an equal one."""
        for arg in args:
            if arg.context is not context and arg.context is not NO_CONTEXT:
                if context is not NO_CONTEXT:
                    raise GraphError(f"{arg!r} is a node of another graph. Declare it again in this one.")
                context = arg.context
        key = self.key(args, attr)
        e = context.interned.get(key)
        if e is not None:
            return e
        if self.attr_type is not None and type(attr) is not self.attr_type:
            attr = self.attr_type._make(attr)
        e = Expr()
        e.op, e.args, e.attr, e.context = self, args, attr, context
        e.shape, e.dtype = self.infer(args, attr)
        if context is NO_CONTEXT and self.folds and all(arg.op is CONSTANT for arg in args) and self.may_fold(e):
            with np.errstate(all="ignore"):
                return constant(self.evaluate(e, *map(value_of, args)), e.dtype)
        e.loops = self.free_loops(args, attr)
        source = deriving_from.get()
        e.origin = caller() if source is None else source
        context.interned[key] = e
        return e

    def may_fold(self, e: Expr) -> bool:
        """Return whether an operation on constants may become a constant."""
        return True

    def key(self, args: Sequence[Expr], attr: Any) -> Hashable:
        """Return what identifies the expression in its context's hash-consing table."""
        return self, attr, *map(id, args)

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        """Return the result's shape and dtype."""
        return args[0].shape, args[0].dtype

    def free_loops(self, args: Sequence[Expr], attr: Any) -> frozenset[Any]:
        """Return the ids of the loops whose variables the result depends on."""
        loops = _NO_LOOPS
        for arg in args:
            if not arg.loops <= loops:
                loops = loops | arg.loops if loops else arg.loops
        return loops

    def evaluate(self, e: Expr, *values: Any) -> Any:
        """Compute the result from the arguments' values, which are NumPy arrays."""
        raise NotImplementedError(self.name)

    def differentiable(self, e: Expr, i: int) -> bool:
        """Return whether a derivative passes from the result to argument i."""
        return e.is_float and e.args[i].is_float

    def vjp(self, e: Expr, i: int, g: Expr, masked: bool) -> Expr:
        """Return the cotangent of argument i, given the result's cotangent g.

        If `masked`, g may be zero where the derivative is not finite, and the product must then be zero.
        """
        raise NotImplementedError(self.name)

    def is_linear(self, e: Expr, i: int) -> bool:
        """Return whether the result is linear in argument i while the others stay fixed."""
        return self.linear and self.differentiable(e, i)

    def masks(self, e: Expr, i: int) -> bool:
        """Return whether the result may ignore some elements of argument i, even if they are NaN."""
        return False

    def batch(self, e: Expr, args: Sequence[Expr], batched: Sequence[bool]) -> Expr:
        """Return the operation on `args`, of which the `batched` ones have gained a leading axis of samples.

        An operation that `ignores_leading_axes` needs no rule of its own.
        """
        if not self.ignores_leading_axes:
            raise NotImplementedError(f"`{self.name}` needs a `batch` method, or it would mix the samples.")
        return self.make(*args, attr=e.attr)

    def axes(self, e: Expr, i: int) -> dict[int, int]:
        """Map each axis a of argument i to an axis b of the result, if index k on a affects only index k on b."""
        return {}

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        """Return a range that holds the result, given ranges that hold the arguments."""
        return REAL

    def jumps(self, e: Expr, range_of: Callable[[Expr], Interval]) -> Sequence[Expr]:
        """Return the arguments in which the result may be discontinuous, by the declared smoothness."""
        return e.args if self.smoothness.may_be_discontinuous(e, ArgumentFacts(range_of)) else ()

    def poles(self, e: Expr, range_of: Callable[[Expr], Interval]) -> Sequence[Expr]:
        """Return the arguments at whose zero the result is discontinuous, by the declared smoothness."""
        return self.smoothness.poles(e, ArgumentFacts(range_of))

    def lower(self, e: Expr) -> Expr | None:
        """Return the same value in simpler operations, or None. Lowering comes after differentiation."""
        return None


_NO_LOOPS: frozenset[Any] = frozenset()


class ConstantAttr(NamedTuple):
    shape: Shape
    dtype: np.dtype
    data: bytes


class _Constant(Primitive):
    smoothness = SMOOTH
    attr_type = ConstantAttr
    folds = False

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        return attr.shape, attr.dtype

    def evaluate(self, e: Expr, *values: Any) -> Any:
        return value_of(e)

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        return Interval.of(value_of(e))


CONSTANT = _Constant("constant")


def constant(value: Any, dtype: np.dtype) -> Expr:
    """Return a constant expression. It copies the value, so a later change to the array does not reach the graph."""
    with np.errstate(over="ignore"):
        array = np.asarray(value, dtype)
    return CONSTANT.make(attr=(array.shape, dtype, array.tobytes()))


def value_of(e: Expr) -> np.ndarray:
    """Return a constant's value, as a read-only array."""
    shape, dtype, data = e.attr
    return np.ndarray(shape, dtype, data)


class ArgumentAttr(NamedTuple):
    name: Hashable
    shape: Shape
    dtype: np.dtype
    interval: Interval  # where its values are known to lie


class _Argument(Primitive):
    """A value that each call supplies: a parameter, an input, the seed."""

    smoothness = SMOOTH
    attr_type = ArgumentAttr
    folds = False

    def label(self, e: Expr) -> str:
        return repr(e.attr.name)

    def infer(self, args: Sequence[Expr], attr: Any) -> Type:
        return attr.shape, attr.dtype

    def interval(self, e: Expr, *ranges: Interval) -> Interval:
        return e.attr.interval


ARGUMENT = _Argument("argument")


def argument(context: Context, name: Hashable, shape: Shape, dtype: np.dtype, known: Interval = REAL) -> Expr:
    """Return the expression for a value that each call supplies under this name, within the `known` range."""
    return ARGUMENT.make(attr=(name, shape, dtype, known), context=context)


@contextmanager
def derived_from(e: Expr | None) -> Iterator[None]:
    """Record e as the source of all expressions made in this block, so that errors point to the user's line.

    A pass may change the source as it goes, by setting `deriving_from`.
    """
    token = deriving_from.set(None if e is None else e.source)
    try:
        yield
    finally:
        deriving_from.reset(token)


def topological_order(roots: Sequence[Expr], inputs: Callable[[Expr], Sequence[Expr]] | None = None) -> list[Expr]:
    """Return the roots and all that they depend on, each after its inputs. It uses no recursion.

    By default an expression's inputs are its arguments.
    """
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(roots))]
    while stack:
        for e in stack[-1][1]:
            if e not in seen:
                seen.add(e)
                stack.append((e, iter(inputs(e) if inputs else e.args)))
                break
        else:
            done = stack.pop()[0]
            if done is not None:
                order.append(done)
    return order


def rewrite(
    roots: Sequence[Expr],
    rule: Callable[[Expr, list[Expr]], Expr] | None = None,
    replaced: dict[Expr, Expr] | None = None,
) -> list[Expr]:
    """Rebuild the roots from the leaves up, by `rule(old, new_args)`, with the `replaced` expressions substituted."""
    new = dict(replaced or {})
    with derived_from(None):
        for e in topological_order(roots, lambda e: () if e in new else e.args):
            if e not in new:
                deriving_from.set(e.source)
                args = [new[arg] for arg in e.args]
                new[e] = rule(e, args) if rule else e.with_args(args)
    return [new[root] for root in roots]
