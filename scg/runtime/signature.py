"""Checks what a call names and passes, and turns it into a program's arguments."""

import functools
from collections.abc import Collection, Hashable, Iterable, Mapping
from numbers import Real
from typing import Any, TypeVar

import numpy as np

from scg._utils.arrays import clean, conform
from scg._utils.labels import Labels, labels_of, place
from scg.compiler.calls import GIVEN
from scg.compiler.outputs import ALONG
from scg.errors import GraphError
from scg.graph.declarations import Input, Node, Param, Stochastic
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import Expr
from scg.runtime.alignment import Alignment, axis_name, check_same

Values = Mapping[str, Any] | None  # parameters or inputs by name, as the user passes them
Arguments = dict[Hashable, Any]  # what a compiled program takes, while a call still adds to it
Kind = TypeVar("Kind", bound=Node)

_LARGEST_PRIME = 2**64 - 59  # that fits a seed; longer seeds are folded by it


def checked_seed(seed: Any) -> int:
    """Return a user's seed as a 64-bit integer, and refuse anything but a non-negative integer."""
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or seed < 0:
        raise GraphError(f"A seed must be a non-negative integer, not {seed!r}.")
    return int(seed) % _LARGEST_PRIME


def checked_count(count: Any, name: str, least: int = 1) -> int:
    """Return the argument `name` as an int, and refuse anything but an integer of at least `least`."""
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < least:
        wanted = {0: "a non-negative integer", 1: "a positive integer"}.get(least, f"an integer of at least {least}")
        raise GraphError(f"`{name}` must be {wanted}, not {count!r}.")
    return int(count)


def checked_positive(value: Any, name: str, or_zero: bool = False) -> float:
    """Return the argument `name` as a float, and refuse anything but a positive number, or zero if `or_zero`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not (float(value) > 0 or or_zero and value == 0):
        raise GraphError(f"`{name}` must be a {'non-negative' if or_zero else 'positive'} number, not {value!r}.")
    return float(value)


def check_dicts(*candidates: Any) -> None:
    """Refuse any candidate that is neither None nor like a dict."""
    for values in candidates:
        if values is not None and not hasattr(values, "items"):
            raise GraphError(f"Values go in a dict by name, not in a {type(values).__name__}.")


def labels_by_name(*dicts: Values) -> dict[str, Labels]:
    """Return the axis labels, such as a pandas index, of each value in these dicts."""
    return {name: labels_of(value) for values in dicts if values is not None for name, value in values.items()}


class Signature:
    """The names, shapes, dtypes, labels and defaults that a graph's calls must agree with.

    Attributes:
        wrt: The parameters to differentiate in.
        computed: The named nodes other than parameters and inputs.
        defaults: The default value of each parameter and input, by name.
        params: Those of the parameters alone.
        inputs: Those of the inputs alone.
        labels: The axis labels of the defaults that have any.
    """

    def __init__(self, graph: FrozenGraph, wrt: Iterable[str] | None = None) -> None:
        self.graph = graph
        self.wrt = graph.params if wrt is None else self.select(wrt, Param)
        leaves = [node for node in graph.nodes.values() if isinstance(node, Input)]
        self.computed = tuple(node for node in graph.nodes.values() if not isinstance(node, Input))
        self.defaults: Arguments = {node.name: node.value for node in leaves}
        self.params, self.inputs = ({n.name: n.value for n in leaves if type(n) is kind} for kind in (Param, Input))
        self.labels = {node.name: node.labels for node in leaves if node.labels}
        if self.labels or graph.context.constant_labels:
            self._alignment.check({})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not hasattr(Signature, name)}  # no caches

    @functools.cached_property
    def _alignment(self) -> Alignment:
        return Alignment(self.graph)

    def check_labels(self, given: Mapping[str, Labels], drawn: Collection[str] = ()) -> None:
        """Refuse values whose labels contradict the declared ones, or those of what they are paired with.

        Only an input's rows may have new labels. `drawn` names the data sets that batches are drawn from.
        """
        if any(given.values()):
            for name, labels in given.items():
                node = self.node(name, Node)
                for axis, declared in self.labels.get(name, {}).items():
                    if axis in labels and (axis or isinstance(node, Param)):
                        check_same(
                            labels[axis], declared, axis_name(axis, f"the value for {node}"), "the declared labels"
                        )
            self._alignment.check(given, drawn)

    def arguments(self, params: Values, inputs: Values) -> Arguments:
        """Return the given values, checked, and the defaults of the others. They may share the caller's memory."""
        arguments, labelled = self.defaults.copy(), False
        for values, declared, kind in ((params, self.params, Param), (inputs, self.inputs, Input)):
            if values is None:
                continue
            if type(values) is not dict:
                check_dicts(values)
            for name, value in values.items():
                like = declared.get(name)
                if like is None:
                    self.node(name, kind, exactly=True)
                elif (
                    type(value) is np.ndarray
                    and value.dtype is like.dtype
                    and value.shape == like.shape
                    or isinstance(value, float)
                    and not like.shape
                    and like.dtype == np.float64
                ):
                    arguments[name] = value
                else:
                    arguments[name] = conform(value, like.shape, like.dtype, f"The {kind.kind} {name!r}")
                    labelled = labelled or bool(labels_of(value))
        if labelled:
            self.check_labels(labels_by_name(params, inputs))
        return arguments

    def direction(self, vector: Any) -> Arguments:
        """Return the vector of a Hessian-vector product as the arguments (ALONG, name). What it omits is zero."""
        if not hasattr(vector, "items"):
            raise GraphError(f"The vector goes in a dict by name, not in a {type(vector).__name__}.")
        direction = self._no_direction.copy()
        for name, value in vector.items():
            like = direction.get((ALONG, name))
            if like is None:
                raise GraphError(f"The vector has the {self.node(name, Param)}, which `wrt=` leaves out.")
            if type(value) is np.ndarray and value.dtype is like.dtype and value.shape == like.shape:
                direction[ALONG, name] = value
            else:
                direction[ALONG, name] = conform(value, like.shape, like.dtype, f"The vector's {name!r}")
                self.check_labels({name: labels_of(value)})
        return direction

    @functools.cached_property
    def _no_direction(self) -> Arguments:
        return {(ALONG, param.name): np.zeros_like(param.value) for param in self.wrt}

    def given(
        self, given: Values, samples: int, *others: Values
    ) -> tuple[Arguments, tuple[tuple[Stochastic, bool], ...]]:
        """Check the values that `sample` fixes, and return them as the arguments (GIVEN, name).

        Also return their nodes, each with whether every sample has a value of its own. `others` are the call's
        parameters and inputs, which are read only for their labels.
        """
        check_dicts(given, *others)
        arguments: Arguments = {}
        fixed, labelled = [], {}
        for name, value in (given or {}).items():
            node = self.node(name, Stochastic)
            if any(frame.loop.attr.horizon for frame in node.scope):
                raise GraphError(f"`given` cannot fix the {node}, as its loop has no length. Give the loop one.")
            shape = self.graph.stacked[node].shape
            what, discrete = f"The value given for {name!r}", node.distribution.discrete
            value, labels = clean(value, what), labels_of(value)
            if len(faults := np.argwhere(value != (np.rint(value) if discrete else value))):
                index = tuple(faults[0].tolist())
                found = f", but holds {value[index]} in {place(index, labels)}" if index else ""
                raise GraphError(f"{what} must hold {'whole numbers' if discrete else 'no NaN'}{found}.")
            per_sample = value.ndim > len(shape)
            arguments[GIVEN, name] = conform(value, (samples,) * per_sample + shape, node.expr.dtype, what)
            fixed.append((node, per_sample))
            leading = value.ndim - node.expr.ndim  # the axes of samples and steps
            labelled[name] = {axis - leading: x for axis, x in labels.items() if axis >= leading}
        if any(labelled.values()):
            self.check_labels(labels_by_name(*others) | labelled)
        return arguments, tuple(fixed)

    def locate(self, error: Exception, *dicts: Values) -> Exception:
        """Add the labels of the entry that an error names, if it has any. `dicts` are the call's values."""
        name, index = getattr(error, "entry", None) or ("", ())
        if index and (labels := (self.labels | labels_by_name(*dicts)).get(name)):
            error.args = (f"{error.args[0]} That is {place(index, labels)} of {name!r}.",)
        return error

    def select(self, names: Iterable[str], kind: type[Kind]) -> list[Kind]:
        """Return the nodes for one name or several, in order and without duplicates."""
        single = isinstance(names, str | Expr) or not np.iterable(names)
        return list(dict.fromkeys(self.node(name, kind) for name in ([names] if single else names)))  # type: ignore

    def node(self, name: str, kind: type[Kind], exactly: bool = False) -> Kind:
        """Return the node of this name and kind, or raise an error that says what the graph has instead.

        With `exactly` a subclass does not count, so a parameter is not taken for an input.
        """

        def fits(node: Node | None) -> bool:
            return type(node) is kind if exactly else isinstance(node, kind)

        node: Any = self.graph.nodes.get(name) if isinstance(name, str) else None
        if fits(node):
            return node
        known = [other.name for other in self.graph.nodes.values() if fits(other)]
        what = "node" if kind is Node else kind.kind if issubclass(kind, Input) else f"{kind.kind} node"
        found = f"there is only the {node}" if node else f"it has {known[:10]}{' and more' * (len(known) > 10)}"
        raise GraphError(f"The graph has no {what} named {name!r}: {found}.")
