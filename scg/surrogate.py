"""The compiled graph that users call."""

import functools
import importlib
import itertools
import math
import os
import secrets
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any

import numpy as np
from autograd.tracer import getval, isbox

from scg import limits
from scg._utils.extras import require
from scg._utils.files import FilePath
from scg.backends.base import Program
from scg.backends.reference import Reference
from scg.builder import Graph
from scg.compiler.estimation.running_state import AVERAGES
from scg.compiler.outputs import Results
from scg.compiler.transforms.sampling import SCHEMES
from scg.errors import GraphError, NumericalError
from scg.graph.declarations import Cost, Node, Stochastic
from scg.graph.frozen import Structure
from scg.interop.traced_loss import traced_loss
from scg.ir.ops.noise import CALL, SEED
from scg.pickling import Portable, boxes_in, this_process, user_code
from scg.runtime.distributed.workers import as_executor
from scg.runtime.growth import compiler_for
from scg.runtime.programs import Compiler
from scg.runtime.replicator import Repeater
from scg.runtime.signature import Arguments, Signature, Values, check_dicts, checked_count, checked_seed

if TYPE_CHECKING:  # What only some programs need is imported on first use.
    from scg.display.pictures import Picture
    from scg.uncertainty.estimate import Estimate

Gradient = dict[str, np.ndarray]

_BACKENDS: dict[str, Callable[[], Any]] = {
    "native": lambda: importlib.import_module("scg.backends.native").Native,
    "autograd": lambda: Reference,
    "jax": lambda: require("scg.backends.jax", "jax").Jax,
}
_LIVE: "weakref.WeakSet[Surrogate]" = weakref.WeakSet()


def _reseed_all() -> None:
    for s in _LIVE:
        s._reseed()


os.register_at_fork(after_in_child=_reseed_all)


def surrogate(
    graph: Graph,
    samples: int = 16,
    wrt: Iterable[str] | None = None,
    costs: Iterable[str] | None = None,
    seed: int | None = None,
    sampling: str = "iid",
    backend: str = "native",
    executor: Any = None,
) -> "Surrogate":
    """Compiles the graph as it is now. `wrt` and `costs` select parameters and costs by name."""
    if not isinstance(graph, Graph):
        raise GraphError(f"`surrogate` takes an `scg.Graph`, not {graph!r}.")
    samples = checked_count(samples, "samples")
    limits.check(samples, limits.SAMPLES, "A call would draw {} samples")
    if backend not in _BACKENDS:
        raise GraphError(f"`backend` must be one of {list(_BACKENDS)}, not {backend!r}.")
    if sampling not in list(SCHEMES):
        raise GraphError(f"`sampling` must be one of {list(SCHEMES)}, not {sampling!r}.")
    executor = None if executor is None else as_executor(executor)
    return Surrogate(Structure(graph.declared), samples, wrt, costs, seed, sampling, backend, executor)


class Surrogate(Portable):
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
        executor: Executor | None = None,
    ) -> None:
        self.samples, self.structure, self.signature = samples, structure, Signature(structure, wrt)
        self.wrt = tuple(param.name for param in self.signature.wrt)
        self.seed = secrets.randbits(63) if seed is None else checked_seed(seed)
        self._seeded_in = this_process() if seed is None else None
        _LIVE.add(self)
        least = SCHEMES[sampling].least_with_others
        for node in structure.stochastic:
            if samples < least and isinstance(node.baseline, str) and node.baseline == "leave_one_out":
                raise GraphError(f"Leave-one-out on the {node} needs at least {least} samples.", node.site)
        selected = structure.costs if costs is None else self.signature.select(costs, Cost)
        self.compiler, self._second = (
            compiler_for(
                Results(structure, selected, self.signature.wrt, samples, sampling, order),
                _BACKENDS[backend](),
                executor,
            )
            for order in (1, 2)
        )
        self._calls = itertools.count(1)

    def __getstate__(self) -> dict[str, Any]:
        call = next(self._calls)
        self._calls = itertools.count(call)
        return vars(self) | {"_calls": call}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _calls=itertools.count(state["_calls"]))
        _LIVE.add(self)
        self._reseed()

    def _reseed(self) -> None:
        """Without the user's seed, each process gets a stream of its own. Else workers would all draw the same."""
        if self._seeded_in not in (None, this_process()):
            self.seed, self._seeded_in = secrets.randbits(63), this_process()

    @functools.cached_property
    def _user_code(self) -> list[Any]:
        """For the snapshot of a black box that calls this surrogate."""
        return user_code(boxes_in(self.structure.flow.order))

    @property
    def params(self) -> dict[str, np.ndarray]:
        """The parameters' default values."""
        return self.complete_params(None)

    @limits.within_memory()
    def complete_params(self, params: Values) -> dict[str, np.ndarray]:
        """Clean copies of these values, and of the defaults for the parameters that they leave out."""
        arguments = self._arguments(params, None, 0)
        return {name: np.array(arguments[name], like.dtype, order="C") for name, like in self.signature.params.items()}

    def next_seed(self) -> int:
        """A fresh seed from the surrogate's own, for randomness outside the graph."""
        return self.seed * 2**64 + next(self._calls)

    def grad(self, params: Values = None, inputs: Values = None, seed: int | None = None) -> Gradient:
        """An unbiased estimate of ∇ E[Σ costs], averaged over the samples."""
        return self.value_and_grad(params, inputs, seed)[1]

    def value_and_grad(
        self, params: Values = None, inputs: Values = None, seed: int | None = None
    ) -> tuple[float, Gradient]:
        """The mean total cost, and the gradient from the same samples."""
        compiler, arguments = self.compiler, self._arguments(params, inputs, seed)
        try:
            return self._differentiate(compiler, compiler.gradient_program, arguments)[:2]
        except NumericalError as error:
            self.signature.locate(error, params, inputs)
            raise

    def value(self, params: Values = None, inputs: Values = None, seed: int | None = None) -> float:
        """The mean total cost."""
        program, arguments = self.compiler.value_program, self._arguments(params, inputs, seed)
        cost, trouble, *_ = program(arguments)[0].tolist()
        if trouble:
            raise self.signature.locate(self.compiler.explain(arguments, 0), params, inputs)
        return cost

    @limits.within_memory()
    def estimate(
        self,
        params: Values = None,
        inputs: Values = None,
        seed: int | None = None,
        repeats: int = 100,
        rtol: float | None = None,
        atol: float | None = None,
        max_repeats: int | None = None,
    ) -> "Estimate":
        """The gradient and the cost with their standard errors, over independent repeats of a call.

        With `rtol` or `atol` it goes on until that precision, or `max_repeats`.
        """
        from scg.uncertainty.estimate import estimate

        return estimate(self.repeater(params, inputs, seed), repeats, rtol, atol, max_repeats)

    def repeater(self, params: Values = None, inputs: Values = None, seed: int | None = None) -> Repeater:
        return Repeater(self.compiler, self._arguments(params, inputs, seed))

    def surrogate_loss(
        self, params: Values = None, inputs: Values = None, seed: int | None = None, order: int = 1
    ) -> Any:
        """L(Θ, S), averaged over the samples. autograd can differentiate it in `params`, `order` times."""
        if order not in (1, 2):
            raise GraphError(f"`order` must be 1 or 2, not {order!r}.")
        if isbox(inputs) or (isinstance(inputs, Mapping) and any(map(isbox, inputs.values()))):
            raise GraphError("An input is not differentiated. Declare it with `g.param`.")
        check_dicts(getval(params), inputs)
        traced = {name: params[name] for name in params} if params is not None else {}
        plain = {name: getval(value) for name, value in traced.items()}
        compiler, arguments = self.compiler if order == 1 else self._second, self._arguments(plain, inputs, seed)
        arguments |= self.signature.direction({})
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

    @limits.within_memory()
    def hessian(self, params: Values = None, inputs: Values = None, seed: int | None = None) -> dict[str, Gradient]:
        """An unbiased estimate of the Hessian: `result[a][b]` has the axes of a, then those of b.

        It takes one product per element of the parameters, all from the same samples.
        """
        arguments, shapes = (
            self._arguments(params, inputs, seed),
            {name: self.signature.params[name].shape for name in self.wrt},
        )
        size = sum(map(math.prod, shapes.values()))
        limits.check(size, limits.HESSIAN_ROWS, "The Hessian would have {} rows", "Use `hvp`, or `wrt=`.")
        dtype = self.structure.owner.dtype
        limits.check_free(size**2 * dtype.itemsize, f"A Hessian of {size:,} rows", "Use `hvp`, or `wrt=`.")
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
        nodes = self.signature.computed if names is None else tuple(self.signature.select(names, Node))
        arguments, fixed = self.signature.given(given, self.samples, params, inputs)
        arguments |= self._arguments(params, inputs, seed)
        status, *rows = self.compiler.sample_program(nodes, fixed)(arguments)
        if status[1]:
            raise self.signature.locate(self.compiler.explain_sample(arguments, nodes, fixed), params, inputs)
        return {node.name: row for node, row in zip(nodes, rows)}

    def deps(self, name: str) -> set[str]:
        """DEPS: the params, inputs and stochastic nodes that reach the node by deterministic paths."""
        return {node.name for node in self.structure.deps.of(self.signature.node(name, Node))}

    def downstream(self, name: str) -> set[str]:
        """The selected costs that the node influences."""
        reached = self.structure.downstream.of(self.signature.node(name, Node))
        return {node.name for node in set(reached).intersection(self.compiler.results.costs)}

    def estimator(self, name: str) -> str:
        """The name of a stochastic node's estimator."""
        return self.compiler.plan.choices[self.signature.node(name, Stochastic)].estimator.name

    def to_jax(self) -> Callable[..., Any]:
        """`value_and_grad` as a pure JAX function, for a jitted loop of your own."""
        return require("scg.interop.jax_function", "jax").jax_function(self.compiler, self.signature)

    def draw(self, path: FilePath | None = None, highlight: str | None = None) -> "Picture":
        """The deterministic graph that is differentiated. `highlight` shades a node's DEPS and downstream costs."""
        from scg.display.pictures import surrogate_picture

        return surrogate_picture(self.compiler, path, highlight)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        from scg.display.notebook import surrogate_bundle

        return surrogate_bundle(self.compiler)

    def __str__(self) -> str:
        from scg.display.report import report

        return report(self.compiler)

    def __repr__(self) -> str:
        return f"<scg.Surrogate of {len(self.structure.nodes)} named nodes, samples={self.samples}>"

    def _differentiate(
        self,
        compiler: Compiler,
        program: Program,
        arguments: Arguments,
        derivative: int = 1,
        learn: bool = True,
    ) -> tuple[float, Gradient, np.ndarray]:
        """The arguments keep the moving averages that they first get, so that a call can be repeated."""
        averaged = compiler.loss.baselines.size
        if averaged and AVERAGES not in arguments:
            arguments |= compiler.current_averages()
        status, *results = program(arguments)
        cost, trouble, edge_hits, *_ = status.tolist()
        if trouble or edge_hits:
            compiler.examine(arguments, status, derivative)
        if averaged and learn and arguments[CALL]:
            compiler.averages = results[len(self.wrt)]
        return cost, dict(zip(self.wrt, results)), results[-1] if results else status

    def _curvature(self, arguments: Arguments, vector: Any, learn: bool = True) -> Gradient:
        arguments |= self.signature.direction(vector)
        return self._differentiate(self._second, self._second.curvature_program, arguments, 2, learn)[1]

    def _arguments(self, params: Values, inputs: Values, seed: int | None) -> Arguments:
        arguments = self.signature.arguments(params, inputs)
        if seed is None:
            arguments[SEED], arguments[CALL] = self.seed, next(self._calls)
        else:
            arguments[SEED], arguments[CALL] = checked_seed(seed), 0
        return arguments
