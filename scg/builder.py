"""`Graph`, in which users declare their nodes."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from scg._utils.arrays import check_arithmetic, clean, conform
from scg._utils.files import FilePath
from scg._utils.labels import constant_labels, labels_of
from scg.distributions.base import Distribution, support_requirements
from scg.distributions.constraints import parse_constraint
from scg.errors import GraphError
from scg.estimators import ESTIMATORS, Estimator
from scg.estimators.baselines import Baseline, as_baseline
from scg.graph.black_box import declaring_in
from scg.graph.declarations import Cost, Declarations, Input, Node, Param, Stochastic
from scg.graph.frozen import parents
from scg.graph.scan import trace_scan
from scg.ir.expr import FLOAT32, FLOAT64, Array, Expr, Shape, argument, constant, topological_order
from scg.ir.ops.elementwise import as_expr, as_operand, cast
from scg.ir.ops.markers import NAMED, STOCHASTIC
from scg.ir.ops.noise import Noise
from scg.ir.ops.shapes import broadcast, broadcast_shapes, reshape, squeezed
from scg.pickling import Portable

if TYPE_CHECKING:  # What only some programs need is imported on first use.
    from scg.display.pictures import Picture


class Graph(Portable):
    """A stochastic computation graph, written for one sample. Its objective is E[Σ costs].

    Each method that declares a node returns it as a symbolic array, which NumPy's operators and functions accept.

    Args:
        dtype: The type of all floats in the graph: `np.float64` or `np.float32`.

    Example:
        >>> g = scg.Graph()
        >>> x = g.stochastic("x", scg.Normal(g.param("theta", 0.0), 1.0))
        >>> _ = g.cost("exceeds", x > 0)
        >>> round(float(scg.surrogate(g, samples=100_000, seed=0).grad()["theta"]), 1)
        0.4
    """

    def __init__(self, dtype: Any = np.float64) -> None:
        if dtype not in (FLOAT32, FLOAT64):
            raise GraphError(f"A graph's dtype must be np.float32 or np.float64, not {dtype!r}.")
        self.dtype = np.dtype(dtype)
        self.declared = Declarations(self.dtype)
        self._make_current()

    def param(self, name: str, value: Array, constraint: Any = None) -> Expr:
        """Declare a parameter: a member of Θ, in which the objective can be differentiated.

        Args:
            name: Its key in `params=` and in gradients.
            value: Its default value, which also fixes its shape.
            constraint: "positive", (low, high), "simplex" or "cholesky". Values and gradients stay in natural units,
                and `fit` keeps the value inside.
        """
        return self._leaf(Param, name, value, constraint, self.dtype)

    def input(self, name: str, value: Array, constraint: Any = None) -> Expr:
        """Declare data, which a call may replace by an array of the same shape.

        Args:
            name: Its key in `inputs=`.
            value: Its default value. Integers and booleans keep their type.
            constraint: "positive", (low, high), "simplex" or "cholesky". Each call checks it, and the compiler uses
                its range to show that a divisor cannot pass zero.
        """
        return self._leaf(Input, name, value, constraint)

    def deterministic(self, name: str, expr: Array) -> Expr:
        """Name an expression, so that `sample` returns it, pictures show it and errors mention it.

        Args:
            name: A name that no other node has.
            expr: A node, or a plain array.
        """
        value = self._expr(expr, self._new("node", name))
        return self.declared.add(Node(name, NAMED.make(value, attr=name, context=self.declared), self.declared.scope))

    def cost(self, name: str, expr: Array) -> Expr:
        """Declare a cost, whose expected sum is part of the objective.

        Args:
            name: A name that no other node has.
            expr: A node or a plain array. All its elements are summed, and a boolean counts as 0 or 1.
        """
        value = cast(self._expr(expr, self._new("cost", name)), self.dtype)
        return self.declared.add(Cost(name, NAMED.make(value, attr=name, context=self.declared), self.declared.scope))

    def stochastic(
        self, name: str, dist: Distribution, shape: Any = None, estimator: Any = None, baseline: Any = "auto"
    ) -> Expr:
        """Declare a random draw.

        Args:
            name: A name that no other node has. With the seed, it determines the draw's noise.
            dist: Its distribution, whose arguments may be nodes.
            shape: The draw's full shape. By default it is the distribution's.
            estimator: How the gradient passes it: None for the compiler's choice, "score", "pathwise", "enumerate",
                "measure_valued", "disarm", "rebar", or an `Estimator`.
            baseline: What a score-function estimator subtracts from the downstream cost: "auto", None,
                "leave_one_out", a number, a node, or a `Baseline` such as `MovingAverage` or `Learned`.
        """
        what = self._new("stochastic node", name)
        if not isinstance(dist, Distribution):
            raise GraphError(f"The {what} needs one of scg's distributions, such as `scg.Normal`: got {dist!r}.")
        estimator = self._estimator(estimator, dist, what)
        for requirement in dist.requirements:
            self.declared.check_visible(requirement.value, f"The {what}")
        elements = self._elements(dist, shape, what)
        baseline = self._baseline(baseline, elements, f"The baseline of {what}")
        scope, key = self.declared.scope, self.declared.frames[-1].key
        with np.errstate(all="ignore"):
            draw = self._draw(dist, estimator or Estimator(), Noise(name, key), elements, what)
            bounds = [self._expr(bound, what) for bound in dist.bounds()]
            value = STOCHASTIC.make(draw, *bounds, attr=name, context=self.declared)
            floats = cast(value, self.dtype)
            densities = dist.log_prob(value), self._log_density(dist, floats, elements)
            requirements = [*dist.requirements, *support_requirements(dist, floats)]
        estimator = estimator and estimator.for_draw(value)
        return self.declared.add(
            Stochastic(name, value, scope, dist, *densities, requirements, key, estimator, baseline)
        )

    def scan(
        self,
        step: Callable[[Any, Any], tuple[Any, Any]],
        init: Any,
        xs: Any = None,
        length: int | None = None,
        until: Callable[[Any], Array] | None = None,
    ) -> tuple[Any, Any]:
        """Declare a loop. Return its last carry, and its `y` of each step stacked on a leading axis.

        Args:
            step: A function `step(carry, x) -> (carry, y)`, which is traced. It may declare nodes and other loops.
            init: The first carry: a number, an array, or a tuple or dict of them.
            xs: Arrays with one entry for each step, in any such structure.
            length: The number of steps, if there are no `xs`.
            until: A function of the carry. Once it holds before a step, the carry stays, and costs and `y` are zero.
                With no `length` or `xs`, the loop runs until each sample has stopped, and `y` must be None.

        Example:
            >>> g = scg.Graph()
            >>> rate = g.param("rate", 1.0)
            >>> wealth, _ = g.scan(lambda wealth, _: (wealth * rate, None), 1.0, length=10)
            >>> _ = g.cost("wealth", wealth)
            >>> float(scg.surrogate(g).grad()["rate"])
            10.0
        """
        self._make_current()
        return trace_scan(self.declared, self._expr, step, init, xs, length, until)

    def to_networkx(self) -> Any:
        """Return a `networkx.DiGraph` of the named nodes, each with its `kind`.

        An edge from one step of a loop to a later one has `carried=True`; the others form a DAG.
        """
        import networkx  # slow to import, and rarely needed

        nodes = list(self.declared.nodes.values())
        position = {node: k for k, node in enumerate(nodes)}
        graph = networkx.DiGraph()
        graph.add_nodes_from((node.name, {"kind": node.kind}) for node in nodes)
        for node, sources in parents(self.declared).items():
            for source in sources:
                graph.add_edge(source.name, node.name, carried=position[source] >= position[node])
        return graph

    def draw(self, path: FilePath | None = None, highlight: str | None = None) -> "Picture":
        """Return a picture of the graph, which a notebook shows.

        Args:
            path: Where to save it, as .svg, .png, .pdf or .dot.
            highlight: The name of a node whose DEPS and downstream costs to shade.
        """
        from scg.display.pictures import graph_picture

        return graph_picture(self.declared, path, highlight)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        from scg.display.notebook import graph_bundle

        return graph_bundle(self.declared)

    def __repr__(self) -> str:
        return f"<scg.Graph of {len(self.declared.nodes)} named nodes, {self.dtype}>"

    def _make_current(self) -> None:
        """Black boxes and labelled constants belong to the graph that was last declared in."""
        declaring_in(self.declared)
        constant_labels.set(self.declared.constant_labels)

    def _new(self, kind: str, name: str) -> str:
        """Check that a name is free, and return the words by which errors refer to the new node."""
        self._make_current()
        if not isinstance(name, str) or not name:
            raise GraphError(f"A {kind} takes its name first, as a string: got {name!r}.")
        if name in self.declared.nodes:
            first = self.declared.nodes[name]
            raise GraphError(f"The name {name!r} is taken, by the {first} from {first.site}. Choose another.")
        return f"{kind} {name!r}"

    def _leaf(self, kind: type[Input], name: str, value: Array, constraint: Any, dtype: np.dtype | None = None) -> Expr:
        """Declare a parameter or an input, whose default value must meet its constraint."""
        what = self._new(kind.kind, name)
        default = self._default(value, what, dtype)
        rule = parse_constraint(constraint, what)
        if fault := rule.fault(default):
            raise GraphError(f"The value of {what} {fault}.")
        expr = argument(self.declared, name, default.shape, default.dtype, rule.interval)
        return self.declared.add(kind(name, expr, (), default, rule, labels=labels_of(value)))

    def _default(self, value: Array, what: str, dtype: np.dtype | None = None) -> np.ndarray:
        """Return a read-only copy of a default value. With no `dtype`, integers and booleans keep their type."""
        check_arithmetic(value, f"The value of {what}")
        array = clean(value, f"The value of {what}")
        if dtype is None:
            dtype = self.dtype if array.dtype.kind == "f" else array.dtype
        default = conform(array, array.shape, dtype, what).copy()
        default.flags.writeable = False
        return default

    def _expr(self, value: Array, what: str) -> Expr:
        """Return a value as an expression that may be used here."""
        try:
            value = as_operand(value)
        except GraphError as error:
            raise GraphError(f"In {what}: {error.args[0]}") from None
        if not isinstance(value, Expr):
            return constant(value, self.dtype if value.dtype.kind == "f" else value.dtype)
        self.declared.check_visible(value, what[0].upper() + what[1:])
        return value

    def _estimator(self, estimator: Any, dist: Distribution, what: str) -> Estimator | None:
        found = ESTIMATORS.get(estimator, estimator) if isinstance(estimator, str) else estimator
        if not (found is None or isinstance(found, Estimator)):
            raise GraphError(
                f"The estimator of {what} must be None, one of {list(ESTIMATORS)}, or an instance of "
                f"`scg.Estimator`: got {estimator!r}."
            )
        if found is not None and found.biased and (refusal := found.refusal(dist)):
            raise GraphError(f"The {what} cannot use {type(found).__name__}: {refusal}.")
        return found

    def _draw(self, dist: Distribution, estimator: Estimator, noise: Noise, elements: Shape, what: str) -> Expr:
        draw = self._expr(estimator.draw(dist, noise, elements), what)
        if draw.shape != elements + dist.event_shape:
            raise GraphError(f"`draw` of {dist} gave shape {draw.shape}, not {elements + dist.event_shape}.")
        return cast(draw, self.dtype) if draw.is_float else draw

    def _log_density(self, dist: Distribution, value: Expr, elements: Shape) -> Expr:
        density = cast(as_expr(dist.log_density(value)), self.dtype)
        if density.shape != elements and (density.ndim > len(elements) or value in set(topological_order([density]))):
            raise GraphError(
                f"`log_density` of {dist} must give one number per element: {elements}, not {density.shape}."
            )
        return broadcast(density, elements)

    def _elements(self, dist: Distribution, shape: Any, what: str) -> Shape:
        """Return the shape of the node's independent elements: its full shape without the event's axes."""
        if shape is None:
            return dist.batch_shape
        try:
            full = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
            elements = full[: len(full) - len(dist.event_shape)]
            if min(full, default=0) >= 0 and broadcast_shapes(elements, dist.batch_shape) + dist.event_shape == full:
                return elements
        except (TypeError, GraphError):
            pass
        raise GraphError(
            f"The {what} cannot have shape {shape!r}. That is the draw's full shape, and the distribution's "
            f"own, {dist.batch_shape + dist.event_shape}, must broadcast to it."
        )

    def _baseline(self, keyword: Any, elements: Shape, what: str) -> Baseline:
        baseline = as_baseline(keyword, what)
        return baseline if baseline.expr is None else baseline.with_expr(self._fitted(baseline.expr, elements, what))

    def _fitted(self, baseline: Array, elements: Shape, what: str) -> Expr:
        """Return a baseline in a shape that broadcasts against the node's elements."""
        given = cast(self._expr(baseline, what), self.dtype)
        if given.size == 1 or squeezed(given.shape) == squeezed(elements):
            return reshape(given, () if given.size == 1 else elements)
        if given.ndim > len(elements) or any(m not in (1, n) for m, n in zip(given.shape[::-1], elements[::-1])):
            raise GraphError(
                f"{what} has shape {given.shape}, which does not broadcast to the node's elements, {elements}. "
                "For one baseline per row, write `baseline[:, None]`."
            )
        return given
