"""`surrogate`, and the compiled graph that users call."""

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
from scg.compiler.request import Request
from scg.compiler.status import COST, ERROR, ZERO_PROBABILITIES
from scg.compiler.transforms.sampling import SCHEMES
from scg.errors import GraphError, NumericalError
from scg.estimators import Pathwise
from scg.graph.declarations import Cost, Node, Stochastic
from scg.graph.frozen import FrozenGraph, freeze
from scg.interop.traced_loss import traced_loss
from scg.ir.ops.noise import CALL, SEED
from scg.pickling import Portable, boxes_in, this_process, user_code
from scg.runtime.distributed.workers import as_executor
from scg.runtime.programs import Programs
from scg.runtime.replicator import Replicator
from scg.runtime.signature import Arguments, Signature, Values, check_dicts, checked_count, checked_seed
from scg.runtime.tuning.schedule import Schedule
from scg.runtime.tuning.tuner import AUTO, Tuner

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


def _check_order(order: int) -> None:
    if order not in (1, 2):
        raise GraphError(f"`order` must be 1 or 2, not {order!r}.")


def surrogate(
    graph: Graph,
    samples: int = 16,
    wrt: Iterable[str] | None = None,
    costs: Iterable[str] | None = None,
    seed: int | None = None,
    sampling: str = AUTO,
    backend: str = "native",
    executor: Any = None,
) -> "Surrogate":
    """Return the graph's gradient estimator. Each kind of call is compiled when it is first made.

    Args:
        graph: It is taken as it is now. Nodes that are declared later do not reach the result.
        samples: How many samples each call averages.
        wrt: The names of the parameters to differentiate in. By default, all.
        costs: The names of the costs in the objective. By default, all.
        seed: Makes the sequence of calls reproducible.
        sampling: How the samples relate: "iid", "antithetic", "stratified", "sobol", or "auto" for a pilot's choice.
        backend: "native", "jax", or "autograd" for the slow reference.
        executor: A `concurrent.futures.Executor` or a Dask client, over whose workers to spread the samples.

    Example:
        >>> g = scg.Graph()
        >>> coin = g.stochastic("coin", scg.Bernoulli(probs=g.param("p", 0.25, (0, 1))))
        >>> _ = g.cost("prize", 8 * coin)
        >>> s = scg.surrogate(g)
        >>> s.value(), float(s.grad()["p"]), s.estimator("coin")
        (2.0, 8.0, 'enumerate')
    """
    if not isinstance(graph, Graph):
        raise GraphError(f"`surrogate` takes an `scg.Graph`, not {graph!r}.")
    samples = checked_count(samples, "samples")
    limits.check(samples, limits.SAMPLES, "A call would draw {} samples")
    if backend not in _BACKENDS:
        raise GraphError(f"`backend` must be one of {list(_BACKENDS)}, not {backend!r}.")
    if sampling not in [AUTO, *SCHEMES]:
        raise GraphError(f"`sampling` must be one of {[AUTO, *SCHEMES]}, not {sampling!r}.")
    executor = None if executor is None else as_executor(executor)
    return Surrogate(freeze(graph.declared), samples, wrt, costs, seed, sampling, backend, executor)


class Surrogate(Portable):
    """A compiled graph, which `scg.surrogate` returns. Printing it shows L and each node's estimator.

    Most methods take these arguments:

    Args:
        params: Values of parameters, in a dict by name. Those that it leaves out keep their defaults.
        inputs: The same for inputs.
        seed: An integer that fixes this call's samples. Otherwise each call draws fresh ones.
    """

    def __init__(
        self,
        graph: FrozenGraph,
        samples: int,
        wrt: Iterable[str] | None,
        costs: Iterable[str] | None,
        seed: int | None,
        sampling: str,
        backend: str,
        executor: Executor | None = None,
    ) -> None:
        self.samples, self.graph, self.signature = samples, graph, Signature(graph, wrt)
        self.wrt = tuple(param.name for param in self.signature.wrt)
        self.seed = secrets.randbits(63) if seed is None else checked_seed(seed)
        self._seeded_in = this_process() if seed is None else None
        _LIVE.add(self)
        selected = graph.costs if costs is None else self.signature.select(costs, Cost)
        self.tuner = Tuner(
            Request(graph, selected, self.signature.wrt, samples, sampling), _BACKENDS[backend](), executor
        )
        self.sampling, self.schedule = sampling, Schedule(self.tuner, self.signature.defaults)
        least = self.request.scheme.min_for_leave_one_out
        for node in graph.stochastic:
            if samples < least and node.baseline.needs_other_samples:
                raise GraphError(f"Leave-one-out on the {node} needs at least {least} samples.", node.site)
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
        return user_code(boxes_in(self.graph.flow.order))

    @property
    def request(self) -> Request:
        """What the compiler was asked for, before any pilot run."""
        return self.tuner.base.request

    @property
    def programs(self) -> Programs:
        """The programs that calls with no seed use now. If the gradient is refused, those that no pilot has tuned."""
        return self.schedule.described().programs

    @property
    def params(self) -> dict[str, np.ndarray]:
        """The parameters' default values."""
        return self.complete_params(None)

    @limits.within_memory()
    def complete_params(self, params: Values) -> dict[str, np.ndarray]:
        """Return checked copies of these values, and of the defaults for the parameters that they leave out."""
        arguments = self._arguments(params, None, 0)
        return {name: np.array(arguments[name], like.dtype, order="C") for name, like in self.signature.params.items()}

    def next_seed(self) -> int:
        """Return a fresh seed that derives from the surrogate's own, for randomness outside the graph."""
        return self.seed * 2**64 + next(self._calls)

    def grad(self, params: Values = None, inputs: Values = None, seed: int | None = None) -> Gradient:
        """Return an unbiased estimate of ∇ E[Σ costs], averaged over the samples, in a dict by parameter.

        See the class for `params`, `inputs` and `seed`.

        Example:
            >>> g = scg.Graph()
            >>> _ = g.cost("c", g.stochastic("x", scg.Normal(3 * g.param("t", 0.0), 1.0)))
            >>> scg.surrogate(g).grad({"t": 1.0}, seed=0)
            {'t': array(3.)}
        """
        return self.value_and_grad(params, inputs, seed)[1]

    def value_and_grad(
        self, params: Values = None, inputs: Values = None, seed: int | None = None
    ) -> tuple[float, Gradient]:
        """Return the mean total cost, and the gradient from the same samples. See `grad`."""
        arguments = self._arguments(params, inputs, seed)
        programs = self._tuned(arguments)
        try:
            return self._differentiate(programs, programs.gradient_program, arguments)[:2]
        except NumericalError as error:
            self.signature.locate(error, params, inputs)
            raise

    def value(self, params: Values = None, inputs: Values = None, seed: int | None = None) -> float:
        """Return the mean total cost over the samples. It is exact over the nodes that are summed out."""
        arguments, latest = self._arguments(params, inputs, seed), self.schedule.latest
        if seed is None:
            programs = latest.programs if latest else self.tuner.base
        else:
            programs = self.schedule.for_a_seeded_value(arguments)
        status = programs.value_program(arguments)[0].tolist()
        if status[ERROR]:
            raise self.signature.locate(programs.explain(arguments, 0), params, inputs)
        return status[COST]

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
        vector: Mapping[str, Any] | None = None,
    ) -> "Estimate":
        """Return the gradient and the cost with their standard errors, from independent repeats of a call.

        Args:
            params, inputs, seed: See the class.
            repeats: How many calls to average; with a tolerance, how many to start with.
            rtol, atol: Go on until each standard error is within this relative or absolute tolerance.
            max_repeats: The most calls to make on the way to that tolerance.
            vector: Estimate the Hessian times this vector, as `hvp` does, in place of the gradient.

        Example:
            >>> g = scg.Graph()
            >>> _ = g.cost("c", g.stochastic("n", scg.Poisson(g.param("rate", 2.0))))
            >>> found = scg.surrogate(g, seed=0).estimate(rtol=0.01)
            >>> bool(abs(found.grad["rate"] - 1) < 4 * found.stderr["rate"] < 0.05)
            True
        """
        from scg.uncertainty.estimate import estimate

        if vector is None:
            replicator = self.replicator(params, inputs, seed, repeats if isinstance(repeats, int) else 1)
        else:
            arguments = self._arguments(params, inputs, seed) | self.signature.direction(vector)
            replicator = Replicator(self._second(arguments), arguments)
        return estimate(replicator, repeats, rtol, atol, max_repeats)

    def replicator(
        self, params: Values = None, inputs: Values = None, seed: int | None = None, repeats: int = 100
    ) -> Replicator:
        """Return what runs independent replications of one gradient call, for `estimate` and `check`."""
        arguments = self._arguments(params, inputs, seed)
        tuned = self.schedule.at(arguments, repeats)
        return Replicator(tuned.programs, {**arguments, **tuned.coefficients})

    def surrogate_loss(
        self, params: Values = None, inputs: Values = None, seed: int | None = None, order: int = 1
    ) -> Any:
        """Return L(Θ, S), averaged over the samples. Its derivative under autograd is that of `grad`.

        Args:
            params, inputs, seed: See the class.
            order: How many times autograd may differentiate it in `params`: 1 or 2.
        """
        _check_order(order)
        if isbox(inputs) or (isinstance(inputs, Mapping) and any(map(isbox, inputs.values()))):
            raise GraphError("An input is not differentiated. Declare it with `g.param`.")
        check_dicts(getval(params), inputs)
        traced = {name: params[name] for name in params} if params is not None else {}
        plain = {name: getval(value) for name, value in traced.items()}
        arguments = self._arguments(plain, inputs, seed) | self.signature.direction({})
        programs = self._tuned(arguments) if order == 1 else self._second(arguments)
        _, gradient, last = self._differentiate(programs, programs.loss_program, arguments)
        curvature = None if order == 1 else functools.partial(self._curvature, arguments, learn=False)
        return traced_loss(traced, last[()], gradient, curvature)

    def hvp(
        self, vector: Mapping[str, Any], params: Values = None, inputs: Values = None, seed: int | None = None
    ) -> Gradient:
        """Return an unbiased estimate of the Hessian of E[Σ costs] times a vector, in a dict with the vector's keys.

        Args:
            vector: A dict like the gradient. A parameter that it leaves out counts as zero.
            params, inputs, seed: See the class.
        """
        product = self._curvature(self._arguments(params, inputs, seed), vector)
        return {name: product[name] for name in dict(vector)}

    @limits.within_memory()
    def hessian(self, params: Values = None, inputs: Values = None, seed: int | None = None) -> dict[str, Gradient]:
        """Return an unbiased estimate of the Hessian: `result[a][b]` has the axes of a, then those of b.

        It takes one `hvp` for each element of the parameters, all from the same samples.
        """
        arguments, shapes = (
            self._arguments(params, inputs, seed),
            {name: self.signature.params[name].shape for name in self.wrt},
        )
        size = sum(map(math.prod, shapes.values()))
        limits.check(size, limits.HESSIAN_ROWS, "The Hessian would have {} rows", "Use `hvp`, or `wrt=`.")
        dtype = self.graph.context.dtype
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
        """Return the values of named nodes, in a dict. The samples are on the first axis, and a loop's steps follow.

        Args:
            params, inputs, seed: See the class.
            given: Values at which to fix stochastic nodes: one for all samples, or one for each on a leading axis.
            names: The nodes to return. By default, all but the parameters and inputs.

        Example:
            >>> g = scg.Graph()
            >>> _ = g.deterministic("twice", 2 * g.stochastic("x", scg.Normal(0.0, 1.0)))
            >>> scg.surrogate(g, samples=2).sample(given={"x": [1.0, 5.0]})["twice"].tolist()
            [2.0, 10.0]
        """
        nodes = self.signature.computed if names is None else tuple(self.signature.select(names, Node))
        arguments, fixed = self.signature.given(given, self.samples, params, inputs)
        arguments |= self._arguments(params, inputs, seed)
        status, *rows = self.tuner.base.sample_program(nodes, fixed)(arguments)
        if status[ERROR]:
            raise self.signature.locate(self.tuner.base.explain_sample(arguments, nodes, fixed), params, inputs)
        return {node.name: row for node, row in zip(nodes, rows)}

    def deps(self, name: str) -> set[str]:
        """Return the named node's DEPS: the parameters, inputs and draws that reach it by deterministic paths."""
        return {node.name for node in self.graph.deps.of(self.signature.node(name, Node))}

    def downstream(self, name: str) -> set[str]:
        """Return the names of the selected costs that the named node influences."""
        reached = self.graph.downstream.of(self.signature.node(name, Node))
        return {node.name for node in set(reached).intersection(self.request.costs)}

    def estimator(self, name: str) -> str:
        """Return the name of a stochastic node's estimator.

        It is "pathwise" for any true draw that is differentiated, whatever control variate is added.
        """
        estimator = self.programs.plan.estimator(self.signature.node(name, Stochastic).name)
        return Pathwise.name if estimator.pathwise and not estimator.has_own_draw else estimator.name

    def stage(self, name: str, order: int = 1) -> str:
        """Return the text of one stage of the compiler, for the gradient of this surrogate.

        Args:
            name: In order: "graph", "steep", "facts", "thresholds", "pushed", "searched", "estimators", "closed",
                "local", "marginalised", "plan", "loss", "outputs", "inlined", "ties", "hoisted", "batched",
                "differentiated" or "packed". Then, for the native back end, "simplified", "sharded", "schedule" or
                "llvm".
            order: 2 shows the stage for a Hessian-vector product.

        Example:
            >>> g = scg.Graph()
            >>> _ = g.cost("c", np.exp(g.param("t", 0.0)))
            >>> print(scg.surrogate(g).stage("graph"))
            t: f64[] = argument()
            %1: f64[] = exp(t)
            c: f64[] = named(%1)
            return c
        """
        from scg.display.stages import stage_text

        return stage_text(self._programs_of(order), name)

    def _programs_of(self, order: int) -> Programs:
        _check_order(order)
        return self.programs if order == 1 else self.tuner.programs(self.schedule.described().tuning.options, 2)

    def to_jax(self) -> Callable[..., Any]:
        """Return `value_and_grad` as a pure JAX function `f(params, seed, inputs=None)`, for a jitted loop."""
        return require("scg.interop.jax_function", "jax").jax_function(self.schedule, self.signature)

    def draw(self, path: FilePath | None = None, highlight: str | None = None) -> "Picture":
        """Return a picture of the deterministic graph that is differentiated.

        Args:
            path: Where to save it, as .svg, .png, .pdf or .dot.
            highlight: The name of a node whose DEPS and downstream costs to shade.
        """
        from scg.display.pictures import surrogate_picture

        return surrogate_picture(self.schedule.described(), path, highlight)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        from scg.display.notebook import surrogate_bundle

        return surrogate_bundle(self.schedule.described())

    def __str__(self) -> str:
        from scg.display.report import report

        return report(self.schedule.described())

    def __repr__(self) -> str:
        return f"<scg.Surrogate of {len(self.graph.nodes)} named nodes, samples={self.samples}>"

    def _differentiate(
        self,
        programs: Programs,
        program: Program,
        arguments: Arguments,
        derivative: int = 1,
        learn: bool = True,
    ) -> tuple[float, Gradient, np.ndarray]:
        """Run a derivative's program, and return the cost, the gradient and the last result.

        The arguments keep the moving averages that they first get, so that a call can be repeated.
        """
        averaged = programs.loss.state.size
        if averaged and AVERAGES not in arguments:
            arguments |= programs.current_averages()
        status, *results = program(arguments)
        entries = status.tolist()
        if entries[ERROR] or entries[ZERO_PROBABILITIES]:
            programs.examine(arguments, status, derivative)
        if averaged and learn and arguments[CALL]:
            programs.averages = results[len(self.wrt)]
        return entries[COST], dict(zip(self.wrt, results)), results[-1] if results else status

    def _curvature(self, arguments: Arguments, vector: Any, learn: bool = True) -> Gradient:
        arguments |= self.signature.direction(vector)
        programs = self._second(arguments)
        return self._differentiate(programs, programs.curvature_program, arguments, 2, learn)[1]

    def _tuned(self, arguments: Arguments) -> Programs:
        """Return the programs for a gradient call, and add their coefficients to its arguments."""
        tuned = self.schedule.following(arguments) if arguments[CALL] else self.schedule.seeded(arguments)
        arguments |= tuned.coefficients
        return tuned.programs

    def _second(self, arguments: Arguments) -> Programs:
        """Return the programs for second derivatives. A node that is too steep for the first is so for these."""
        return self.tuner.programs(self.schedule.steep_options(arguments), 2)

    def _arguments(self, params: Values, inputs: Values, seed: int | None) -> Arguments:
        arguments = self.signature.arguments(params, inputs)
        if seed is None:
            arguments[SEED], arguments[CALL] = self.seed, next(self._calls)
        else:
            arguments[SEED], arguments[CALL] = checked_seed(seed), 0
        return arguments
