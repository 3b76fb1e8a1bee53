"""A surrogate's `value_and_grad` as a pure JAX function."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from scg.backends.base import Arguments, compiling
from scg.backends.jax.callback import callback
from scg.backends.jax.opaque import OpaqueCall, vary_together
from scg.backends.jax.runtime import calls_user, on_device
from scg.backends.jax.tracing import Vmaps, prepared, trace
from scg.backends.native import Native
from scg.compiler.estimation.running_state import AVERAGES
from scg.compiler.estimation.zero_probabilities import exceeds_rounding
from scg.compiler.status import COST, ERROR, ZERO_PROBABILITIES
from scg.errors import BiasError, GraphError
from scg.ir.expr import ARGUMENT, BITS, Expr, argument
from scg.ir.ops.noise import CALL, SEED
from scg.ir.regions import region
from scg.runtime.growth import GrowingPrograms, has_open_loops
from scg.runtime.programs import Programs
from scg.runtime.signature import Signature, Values, check_dicts, checked_seed
from scg.runtime.tuning.schedule import Schedule

JaxArguments = dict[Hashable, Array]
JaxGradient = dict[str, Array]

_ZEROS = ("zero probabilities",)
_BLACK_BOXES = threading.RLock()  # XLA may run several callbacks at once


def jax_function(schedule: Schedule, signature: Signature) -> "JaxFunction":
    """Carry out `Surrogate.to_jax`."""
    with compiling():
        return JaxFunction(schedule, signature)


class JaxFunction:
    """A surrogate's `value_and_grad` as a pure JAX function, which `Surrogate.to_jax` returns.

    It works under `jit`, `vmap`, `scan`, `pmap` and `shard_map`, and `jax.grad` of its cost is the gradient that comes
    with it. It cannot raise once compiled, so where the surrogate would, the cost and the gradient are NaN.

    Attributes:
        averages: The baselines' moving averages, as `to_jax` found them. A plain call leaves them as they are.
    """

    def __init__(self, schedule: Schedule, signature: Signature) -> None:
        self._schedule, tuned = schedule, schedule.seeded(signature.defaults)
        programs, self._coefficients = tuned.programs, tuned.coefficients
        calls, request, self._signature = programs.calls, programs.request, signature
        self._wrt, zeros = [param.name for param in signature.wrt], programs.loss.zero_probabilities
        on_host = None
        if has_open_loops(request):
            on_host = functools.partial(_checked_gradient, GrowingPrograms(calls, Native))
        self._gradient, self._has_derivative = _TracedProgram(calls.gradient(), on_host), None
        if zeros and not (request.graph.has_black_boxes or on_host):  # Otherwise the status has the answer.
            count = argument(request.graph.context, _ZEROS, (), request.dtype)
            if derivatives := calls.zero_probability_slopes(zeros):
                self._has_derivative = _TracedProgram([exceeds_rounding(x, count) for x in derivatives])
        self.averages = programs.current_averages().get(AVERAGES, np.zeros(0, request.dtype))
        self._defaults = {name: on_device(value) for name, value in signature.defaults.items()}
        self._opaque = functools.cache(lambda downcast: OpaqueCall(functools.partial(self._compute, downcast)))

    def __call__(self, params: Values, seed: Any, inputs: Values = None) -> tuple[Array, JaxGradient]:
        """Return the mean total cost, and its gradient by parameter name.

        Args:
            params: The parameters, by name. Those that are left out take their defaults.
            seed: A JAX key, or a non-negative integer, which gives the draws of the surrogate's own `seed=`.
            inputs: The inputs by name, which may also be left out.
        """
        return self.with_averages(self.averages, params, seed, inputs)[:2]

    def with_averages(
        self, averages: Any, params: Values, seed: Any, inputs: Values = None
    ) -> tuple[Array, JaxGradient, Array]:
        """Return the cost, the gradient and the updated moving averages, so that baselines go on learning.

        Args:
            averages: `f.averages` at first, and then the third result of the last call.
            params: As in a plain call.
            seed: As in a plain call.
            inputs: As in a plain call.
        """
        if np.shape(averages) != self.averages.shape:
            raise GraphError(f"The averages must have shape {self.averages.shape}, as `f.averages` has.")
        given = self._checked(params, inputs)
        in_jax = any(isinstance(x, Array) for x in jax.tree.leaves((averages, params, seed, inputs)))
        x64, arrays = jax.enable_x64.value, self._defaults | given
        function = _with_derivative(self._opaque(in_jax and not x64), list(arrays), self._wrt)
        if jax.sharding.get_abstract_mesh().manual_axes:  # an eager `shard_map` cannot take this derivative rule
            function = jax.jit(function)
        averages = lax.stop_gradient(averages) if isinstance(averages, Array) else on_device(averages)
        results = function(*vary_together([_seed(seed), averages, *arrays.values()]))
        if not in_jax and not x64:  # `jax.numpy` would refuse to keep an array of its own in float64
            results = [x.astype(np.float32) if isinstance(x, jax.core.Tracer) else np.array(x) for x in results]
        cost, *gradient, averages = results
        return cost, dict(zip(self._wrt, gradient)), averages

    def _checked(self, params: Values, inputs: Values) -> JaxArguments:
        """Check the names, shapes and kinds of the given values, and return them as JAX arrays.

        A tracer holds no values, so a placeholder of its shape and kind is checked instead.
        """
        check_dicts(params, inputs)
        kept: JaxArguments = {}

        def placeholder(name: str, value: Any) -> Any:
            if not any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value)):
                return value
            kept[name] = array = value if isinstance(value, Array) else jnp.asarray(value)
            kind = np.float32 if jnp.issubdtype(array.dtype, jnp.floating) else array.dtype
            return np.broadcast_to(np.array(2.5).astype(kind), array.shape)  # no narrower kind holds this

        dicts = [{name: placeholder(name, value) for name, value in dict(x or {}).items()} for x in (params, inputs)]
        arguments = self._signature.arguments(*dicts)
        return {name: kept[name] if name in kept else on_device(arguments[name]) for x in dicts for name in x}

    def _compute(self, downcast: bool, vmaps: Vmaps, seed: Array, averages: Array, *leaves: Array) -> list[Array]:
        """Trace a call: return the cost, the gradients and the new averages, in float32 if `downcast`."""
        words = seed.astype(BITS)
        arguments = dict(zip(self._defaults, leaves)) | {AVERAGES: averages, CALL: jnp.zeros((), BITS)}
        is_outdated = bool(self._coefficients) and self._schedule.has_left_the_declared_values(arguments)
        arguments |= {name: jnp.where(is_outdated, 0, x) for name, x in self._coefficients.items()}
        arguments[SEED] = words[0] << 32 | words[1] if seed.ndim else words
        status, *results = self._gradient(arguments, vmaps)
        cost, error, zeros = status[COST], status[ERROR], status[ZERO_PROBABILITIES]
        biased = zeros != 0
        if has_derivative := self._has_derivative:
            biased &= lax.cond(
                vmaps.largest(biased) > 0,
                lambda: jnp.stack(has_derivative(arguments | {_ZEROS: zeros}, vmaps)).any(),
                lambda: jnp.array(False),
            )
        failed = (error != 0) | biased | (seed < 0).any()
        gradient, updated = results[: len(self._wrt)], results[-1] if averages.size else averages
        dtype = np.float32 if downcast else self.averages.dtype
        found = [jnp.where(failed, jnp.nan, x) for x in (cost, *gradient)] + [jnp.where(failed, averages, updated)]
        return [x.astype(dtype) for x in found]


def _checked_gradient(programs: Programs, arguments: Arguments) -> list[np.ndarray]:
    """Run the gradient on the host. The status flags zero probabilities only if one has a true derivative."""
    status, *results = programs.gradient_program(arguments)
    if status[ZERO_PROBABILITIES] and not status[ERROR]:
        with contextlib.suppress(BiasError):
            programs.check_zero_probabilities(arguments, status[ZERO_PROBABILITIES])
            status[ZERO_PROBABILITIES] = 0
    return [status, *results]


class _TracedProgram:
    """Computes some expressions in JAX, by tracing them or by one callback to the host.

    The callback is for black boxes, which XLA cannot keep in order, and for a program `on_host` that may recompile.
    """

    def __init__(self, results: Sequence[Expr], on_host: Callable[[Arguments], list[np.ndarray]] | None = None) -> None:
        self.results = prepared(results)
        self.items = region(self.results).items
        self.leaves = [e for e in self.items if isinstance(e, Expr) and e.op is ARGUMENT]
        self.native = on_host or (Native(results) if any(map(calls_user, self.items)) else None)
        self.context = contextvars.copy_context()

    def __call__(self, arguments: JaxArguments, vmaps: Vmaps) -> list[Array]:
        values = {e: arguments[e.attr.name].astype(e.dtype) for e in self.leaves}
        if self.native:
            return callback(self._on_host, self.results, *values.values())
        values = trace(self.items, values, vmaps)
        return [values[e] for e in self.results]

    def _on_host(self, *values: np.ndarray) -> list[np.ndarray]:
        assert self.native
        with _BLACK_BOXES:
            return self.context.copy().run(self.native, {e.attr.name: x for e, x in zip(self.leaves, values)})


def _seed(seed: Any) -> Array:
    """Return a seed as one integer or, for a JAX key, as two 32-bit halves."""
    if not isinstance(seed, Array):
        return on_device(np.uint64(checked_seed(seed)))
    if seed.shape == () and jnp.issubdtype(seed.dtype, jnp.integer):
        return seed
    is_typed_key = seed.shape == () and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
    if is_typed_key or seed.ndim == 1 and seed.dtype == np.uint32:
        return jax.random.bits(seed, (2,), np.uint32)
    raise GraphError(f"A seed must be one JAX key or one integer, not {seed.dtype}{list(seed.shape)}. Use `jax.vmap`.")


def _with_derivative(opaque: OpaqueCall, names: Sequence[Hashable], wrt: Sequence[Hashable]) -> Any:
    """Wrap a call so that the cost's derivative is the gradient that the call returns.

    JAX's own derivative, through the draws, would be biased.
    """
    function = jax.custom_vjp(lambda *args: opaque(*args))

    def forward(seed: CustomVJPPrimal, averages: CustomVJPPrimal, *leaves: CustomVJPPrimal) -> tuple[Any, Any]:
        for name, leaf in zip(names, leaves):
            if leaf.perturbed and name not in wrt:
                raise GraphError(
                    f"The cost has no derivative in {name!r}. Make it a parameter in `wrt=`, or pass it through "
                    "`jax.lax.stop_gradient`."
                )
        results = function(*(x.value for x in (seed, averages, *leaves)))
        derivatives = dict(zip(wrt, results[1:]))
        return results, [derivatives[name] if leaf.perturbed else None for name, leaf in zip(names, leaves)]

    def backward(derivatives: Sequence[Array | None], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        of_cost, *of_gradient, _ = cotangents
        if not all(isinstance(g, SymbolicZero) for g in of_gradient):
            raise BiasError("A derivative of this gradient would be biased. Use the surrogate's `hvp` or `hessian`.")
        unused = isinstance(of_cost, SymbolicZero)
        return (
            None,
            None,
            *(None if unused or derivative is None else of_cost * derivative for derivative in derivatives),
        )

    function.defvjp(forward, backward, symbolic_zeros=True)
    return function
