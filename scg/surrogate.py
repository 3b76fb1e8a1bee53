"""The compiled graph that users call."""

import functools
import itertools
import math
import secrets
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from autograd.tracer import getval, isbox

from scg.analysis.structure import Structure
from scg.arrays import as_array, conform
from scg.backends.native import Native
from scg.backends.reference import Reference
from scg.compiler import Compiler, Program
from scg.declarations import Cost, Input, Node, Param, Stochastic
from scg.errors import GraphError
from scg.graph import Graph
from scg.ir.expr import Expr
from scg.ir.noise import CALL, SEED
from scg.passes.baselines import AVERAGES
from scg.passes.results import Results
from scg.report import report
from scg.sampling import SCHEMES
from scg.traced_loss import traced_loss

Values = Mapping[str, Any] | None
Gradient = dict[str, np.ndarray]
Kind = TypeVar("Kind", bound=Node)

_BACKENDS: dict[str, Any] = {"native": Native, "autograd": Reference}
_LARGEST_HESSIAN = 2**14
_LARGEST_PRIME = 2**64 - 59  # that fits a seed; longer seeds are folded by it


def surrogate(
    graph: Graph,
    samples: int = 16,
    wrt: Iterable[str] | None = None,
    costs: Iterable[str] | None = None,
    seed: int | None = None,
    sampling: str = "iid",
    backend: str = "native",
    executor: None = None,
) -> "Surrogate":
    """Compiles the graph as it is now. `wrt` and `costs` select parameters and costs by name."""
    if not isinstance(graph, Graph):
        raise GraphError(f"`surrogate` takes an `scg.Graph`, not {graph!r}.")
    if isinstance(samples, bool) or not isinstance(samples, int | np.integer) or samples < 1:
        raise GraphError(f"`samples` must be a positive integer, not {samples!r}.")
    if backend not in _BACKENDS:
        raise GraphError(f"`backend` must be one of {list(_BACKENDS)}, not {backend!r}.")
    if sampling not in list(SCHEMES):
        raise GraphError(f"`sampling` must be one of {list(SCHEMES)}, not {sampling!r}.")
    if executor is not None:
        raise GraphError("This version draws its samples in one process: use executor=None.")
    return Surrogate(Structure(graph.declared), int(samples), wrt, costs, seed, sampling, backend)


def _seed(seed: Any) -> int:
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or seed < 0:
        raise GraphError(f"A seed must be a non-negative integer, not {seed!r}.")
    return int(seed) % _LARGEST_PRIME


class Surrogate:
    """Each call draws fresh samples. `params` and `inputs` are dicts by name, and may be partial.

    An integer `seed=` on a call fixes that call's samples.
    """

    def __init__(
        self,
        structure: Structure,
        samples: int,
        wrt: Iterable[str] | None,
        costs: Iterable[str] | None,
        seed: int | None,
        sampling: str,
        backend: str,
    ) -> None:
        self.samples, self.structure = samples, structure
        chosen = structure.params if wrt is None else self._select(wrt, Param)
        self.wrt = tuple(param.name for param in chosen)
        self.seed = secrets.randbits(63) if seed is None else _seed(seed)
        least = SCHEMES[sampling].least_with_others
        for node in structure.stochastic:
            if samples < least and isinstance(node.baseline, str) and node.baseline == "leave_one_out":
                raise GraphError(f"Leave-one-out on the {node} needs at least {least} samples.", node.site)
        selected = structure.costs if costs is None else self._select(costs, Cost)
        self._compiler, self._second = (
            Compiler(Results(structure, selected, chosen, samples, sampling, order), _BACKENDS[backend])
            for order in (1, 2)
        )
        self._averages: dict[Compiler, np.ndarray] = {}
        self._calls = itertools.count(1)
        leaves = [node for node in structure.nodes.values() if isinstance(node, Input)]
        self._defaults: dict[Hashable, Any] = {node.name: node.value for node in leaves}
        self._params, self._inputs = ({n.name: n.value for n in leaves if type(n) is kind} for kind in (Param, Input))

    @property
    def params(self) -> dict[str, np.ndarray]:
        """The parameters' default values."""
        return self.complete_params(None)

    def complete_params(self, params: Values) -> dict[str, np.ndarray]:
        """Clean copies of these values, and of the defaults for the parameters that they leave out."""
        arguments = self._arguments(params, None, 0)
        return {name: np.array(arguments[name], like.dtype, order="C") for name, like in self._params.items()}

    def next_seed(self) -> int:
        """A fresh seed from the surrogate's own, for randomness outside the graph."""
        return self.seed * 2**64 + next(self._calls)

    def grad(self, params: Values = None, inputs: Values = None, seed: int | None = None) -> Gradient:
        """An unbiased estimate of ∇ E[Σ costs], averaged over the samples."""
        compiler = self._compiler
        return self._differentiate(compiler, compiler.gradient_program, self._arguments(params, inputs, seed))[1]

    def value_and_grad(
        self, params: Values = None, inputs: Values = None, seed: int | None = None
    ) -> tuple[float, Gradient]:
        """The mean total cost, and the gradient from the same samples."""
        compiler = self._compiler
        return self._differentiate(compiler, compiler.gradient_program, self._arguments(params, inputs, seed))[:2]

    def value(self, params: Values = None, inputs: Values = None, seed: int | None = None) -> float:
        """The mean total cost."""
        program, arguments = self._compiler.value_program, self._arguments(params, inputs, seed)
        cost, trouble, _ = program(arguments)[0].tolist()
        if trouble:
            raise self._compiler.explain(arguments, 0)
        return cost

    def surrogate_loss(
        self, params: Values = None, inputs: Values = None, seed: int | None = None, order: int = 1
    ) -> Any:
        """L(Θ, S), averaged over the samples. autograd can differentiate it in `params`, `order` times."""
        if order not in (1, 2):
            raise GraphError(f"`order` must be 1 or 2, not {order!r}.")
        if isbox(inputs) or (isinstance(inputs, Mapping) and any(map(isbox, inputs.values()))):
            raise GraphError("An input is not differentiated. Declare it with `g.param`.")
        self._arguments_are_dicts(getval(params), inputs)
        traced = {name: params[name] for name in params} if params is not None else {}
        plain = {name: getval(value) for name, value in traced.items()}
        compiler, arguments = self._compiler if order == 1 else self._second, self._arguments(plain, inputs, seed)
        arguments |= self._direction({})
        _, gradient, last = self._differentiate(compiler, compiler.loss_program, arguments)
        curvature = None if order == 1 else functools.partial(self._curvature, arguments, learn=False)
        return traced_loss(traced, last[()], gradient, curvature)

    def hvp(
        self, vector: Mapping[str, Any], params: Values = None, inputs: Values = None, seed: int | None = None
    ) -> Gradient:
        """An unbiased estimate of the Hessian of E[Σ costs] times a vector, which is a dict like the gradient.

        The result has the vector's keys, and a parameter that it leaves out counts as zero.
        """
        if not hasattr(vector, "items"):
            raise GraphError(f"The vector goes in a dict by name, not in a {type(vector).__name__}.")
        product = self._curvature(self._arguments(params, inputs, seed), vector)
        return {name: product[name] for name in dict(vector)}

    def hessian(self, params: Values = None, inputs: Values = None, seed: int | None = None) -> dict[str, Gradient]:
        """An unbiased estimate of the Hessian: `result[a][b]` has the axes of a, then those of b.

        It takes one product per element of the parameters, all from the same samples.
        """
        arguments, shapes = self._arguments(params, inputs, seed), {name: self._params[name].shape for name in self.wrt}
        size = sum(map(math.prod, shapes.values()))
        if size > _LARGEST_HESSIAN:
            raise GraphError(f"A Hessian has at most {_LARGEST_HESSIAN:,} rows, not {size:,}. Use `hvp`, or `wrt=`.")
        dtype = self.structure.owner.dtype
        blocks = {a: {b: np.empty(shapes[a] + shapes[b], dtype) for b in shapes} for a in shapes}
        for a, shape in shapes.items():
            for index in np.ndindex(shape):
                unit = np.zeros(shape, dtype)
                unit[index] = 1
                for b, row in self._curvature(arguments, {a: unit}).items():
                    blocks[a][b][index] = row
        return blocks

    def sample(
        self,
        params: Values = None,
        inputs: Values = None,
        seed: int | None = None,
        given: Values = None,
        names: Iterable[str] | None = None,
    ) -> dict[str, np.ndarray]:
        """The values of named nodes: samples on the first axis, then a loop's steps.

        By default that is all but the parameters and inputs. `given` fixes stochastic nodes' values: one
        for all samples, or one for each on a leading axis.
        """
        everything = (node for node in self.structure.nodes.values() if not isinstance(node, Input))
        nodes = tuple(everything if names is None else self._select(names, Node))
        arguments, fixed = self._arguments(params, inputs, seed), []
        self._arguments_are_dicts(given)
        for name, value in (given or {}).items():
            node = self._node(name, Stochastic)
            shape = self.structure.lifted[node].shape
            what, discrete = f"The value given for {name!r}", node.distribution.discrete
            value = as_array(value, what)
            if not np.all(value == (np.rint(value) if discrete else value)):
                raise GraphError(f"{what} must hold {'whole numbers' if discrete else 'no NaN'}.")
            per_sample = value.ndim > len(shape)
            arguments["given", name] = conform(value, (self.samples,) * per_sample + shape, node.expr.dtype, what)
            fixed.append((node, per_sample))
        status, *rows = self._compiler.sample_program(nodes, tuple(fixed))(arguments)
        if status[1]:
            raise self._compiler.explain_sample(arguments, nodes, tuple(fixed))
        return {node.name: row for node, row in zip(nodes, rows)}

    def deps(self, name: str) -> set[str]:
        """DEPS: the params, inputs and stochastic nodes that reach the node by deterministic paths."""
        return {node.name for node in self.structure.deps.of(self._node(name, Node))}

    def downstream(self, name: str) -> set[str]:
        """The selected costs that the node influences."""
        reached = self.structure.downstream.of(self._node(name, Node))
        return {node.name for node in set(reached).intersection(self._compiler.results.costs)}

    def estimator(self, name: str) -> str:
        """The name of a stochastic node's estimator."""
        return self._compiler.plan.choices[self._node(name, Stochastic)].estimator.name

    def __str__(self) -> str:
        return report(self._compiler)

    def __repr__(self) -> str:
        return f"<scg.Surrogate of {len(self.structure.nodes)} named nodes, samples={self.samples}>"

    def _differentiate(
        self,
        compiler: Compiler,
        program: Program,
        arguments: dict[Hashable, Any],
        derivative: int = 1,
        learn: bool = True,
    ) -> tuple[float, Gradient, np.ndarray]:
        """The arguments keep the moving averages that they first get, so that a call can be repeated."""
        averaged = compiler.loss.baselines.size
        if averaged and AVERAGES not in arguments:
            arguments[AVERAGES] = self._averages.get(compiler, np.zeros(averaged, self.structure.owner.dtype))
        status, *results = program(arguments)
        cost, trouble, edge_hits = status.tolist()
        if trouble:
            raise compiler.explain(arguments, derivative)
        if edge_hits:
            compiler.check_edges(arguments, edge_hits)
        if averaged and learn and arguments[CALL]:
            self._averages[compiler] = results[len(self.wrt)]
        return cost, dict(zip(self.wrt, results)), results[-1] if results else status

    def _curvature(self, arguments: dict[Hashable, Any], vector: Any, learn: bool = True) -> Gradient:
        arguments |= self._direction(vector)
        return self._differentiate(self._second, self._second.curvature_program, arguments, 2, learn)[1]

    def _direction(self, vector: Any) -> dict[Hashable, np.ndarray]:
        direction = self._no_direction.copy()
        for name, value in vector.items():
            like = direction.get(("along", name))
            if like is None:
                raise GraphError(f"The vector has the {self._node(name, Param)}, which `wrt=` leaves out.")
            clean = type(value) is np.ndarray and value.dtype is like.dtype and value.shape == like.shape
            direction["along", name] = (
                value if clean else conform(value, like.shape, like.dtype, f"The vector's {name!r}")
            )
        return direction

    @functools.cached_property
    def _no_direction(self) -> dict[Hashable, np.ndarray]:
        return {("along", name): np.zeros_like(self._params[name]) for name in self.wrt}

    def _arguments(self, params: Values, inputs: Values, seed: int | None) -> dict[Hashable, Any]:
        arguments = self._defaults.copy()
        for values, declared, kind in ((params, self._params, Param), (inputs, self._inputs, Input)):
            if values is None:
                continue
            if type(values) is not dict:
                self._arguments_are_dicts(values)
            for name, value in values.items():
                like = declared.get(name)
                if like is None:
                    self._node(name, kind, exactly=True)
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
        if seed is None:
            arguments[SEED], arguments[CALL] = self.seed, next(self._calls)
        else:
            arguments[SEED], arguments[CALL] = _seed(seed), 0
        return arguments

    @staticmethod
    def _arguments_are_dicts(*candidates: Any) -> None:
        for values in candidates:
            if values is not None and not hasattr(values, "items"):
                raise GraphError(f"Values go in a dict by name, not in a {type(values).__name__}.")

    def _select(self, names: Iterable[str], kind: type[Kind]) -> list[Kind]:
        single = isinstance(names, str | Expr) or not np.iterable(names)
        return list(dict.fromkeys(self._node(name, kind) for name in ([names] if single else names)))  # type: ignore

    def _node(self, name: str, kind: type[Kind], exactly: bool = False) -> Kind:
        def fits(node: Node | None) -> bool:
            return type(node) is kind if exactly else isinstance(node, kind)

        node: Any = self.structure.nodes.get(name) if isinstance(name, str) else None
        if fits(node):
            return node
        known = [other.name for other in self.structure.nodes.values() if fits(other)]
        what = "node" if kind is Node else kind.kind if issubclass(kind, Input) else f"{kind.kind} node"
        found = f"there is only the {node}" if node else f"it has {known[:10]}{' and more' * (len(known) > 10)}"
        raise GraphError(f"The graph has no {what} named {name!r}: {found}.")
