"""Traces a program's regions and loops into JAX."""

import functools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax._src.config import _check_vma

from scg.backends.base import Item, results_of
from scg.backends.jax.arrays import PARALLEL_CUMSUM
from scg.backends.jax.horizontal_fusion import ADD_ALL, StackedValues, fusion_groups, join_sums
from scg.backends.jax.operations import apply, draws
from scg.compiler.rewrites.simplify import simplify
from scg.ir.expr import CONSTANT, INT, Expr, rewrite
from scg.ir.ops.loops import LAST, STACK, STEPS, runs_in_full
from scg.ir.ops.noise import NOISE
from scg.ir.ops.reductions import CUMSUM
from scg.ir.ops.shapes import scalar_of
from scg.ir.regions import LoopRun

# Of all values of the steps that run side by side. Most of them are fused away, and never stored.
_CPU_ELEMENTS, _ACCELERATOR_ELEMENTS = 2**20, 2**27
_LARGEST_LITERAL = 1024  # elements


@contextmanager
def settings() -> Iterator[None]:
    """Use NumPy's rules and full precision within the block, on this thread alone, whatever the user has chosen."""
    with (
        jax.enable_x64(True),
        jax.disable_jit(False),
        _check_vma(False),  # under `shard_map`, each device computes alone
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision("highest"),
    ):
        yield


def prepared(results: Sequence[Expr]) -> list[Expr]:
    """Return the results simplified for XLA, with cumulative sums kept whole and long chains of additions joined."""

    def keep_cumsum(e: Expr, args: list[Expr]) -> Expr:
        return PARALLEL_CUMSUM.make(*args, attr=e.attr) if e.op is CUMSUM else e.with_args(args)

    return join_sums(simplify(rewrite(results, keep_cumsum)))


def is_data(item: Item) -> bool:
    """Return whether the item is a constant that is better passed to the compiled code than compiled into it."""
    return isinstance(item, Expr) and item.op is CONSTANT and item.size > _LARGEST_LITERAL


class Vmaps(NamedTuple):
    """The `vmap`s around the code being traced: their axes' names, and how many lanes they have together."""

    axes: tuple[Hashable, ...] = ()
    size: int = 1

    def nested(self, width: int) -> "Vmaps":
        """Return these with one more `vmap`, of `width` lanes, inside them."""
        return Vmaps((*self.axes, ("scg", len(self.axes))), self.size * width)

    def largest(self, x: Array) -> Array:
        """Return x's maximum over all lanes. A loop test that differed between lanes would copy all stacks."""
        return lax.pmax(x.astype(INT), self.axes) if self.axes else x.astype(INT)


def trace(items: Sequence[Item], given: dict[Expr, Array], vmaps: Vmaps) -> StackedValues:
    """Trace the items into JAX and return their values, `given` those of all else that they read."""
    values = StackedValues(given)
    for group in fusion_groups([item for item in items if item not in given]):
        first, members = group[0], [e for item in group for e in results_of(item)]
        if isinstance(first, LoopRun):
            values.update(_Loop(first, {e: values[e] for e in first.inputs}, vmaps).results())
        elif first.op is ADD_ALL:
            values[first] = values.stacked(first.args).sum(0).astype(first.dtype)
        elif first.op is NOISE:
            values.add_stack(members, draws(members, *(values[arg] for arg in first.args)))
        elif len(group) > 1:
            values.add_stack(members, _vmapped(members, values))
        else:
            values[first] = apply(first, [values[arg] for arg in first.args])
    return values


def _vmapped(members: Sequence[Expr], values: StackedValues) -> Array:
    """Trace operations that differ only in their arguments as one, and return their results stacked."""
    columns = list(zip(*(e.args for e in members)))
    axes = [None if len(set(column)) == 1 else 0 for column in columns]
    args = [values[column[0]] if axis is None else values.stacked(column) for column, axis in zip(columns, axes)]
    return jax.vmap(functools.partial(apply, members[0]), (axes,))(args)


def _elements(items: Iterable[Item]) -> int:
    """Return the number of elements that the items compute, counting one step of each loop."""
    own = sum(e.size for item in items for e in results_of(item))
    return own + sum(_elements(item.body.items) for item in items if isinstance(item, LoopRun))


def _rows(mask: Array, like: Array) -> Array:
    """Return a mask of leading rows, with axes added so that it broadcasts against `like`."""
    return mask.reshape(mask.shape + (1,) * (like.ndim - mask.ndim))


class _LoopState(NamedTuple):
    """What `lax.while_loop` carries from one iteration to the next."""

    done: Array  # steps, counting those that only other lanes took
    going: Array
    carries: list[Array]
    gathered: list[Array]  # the stacks, totals and step counts so far


class _Loop:
    """Traces one loop. Steps that do not depend on one another, such as tiles of samples, run `width` at a time."""

    def __init__(self, run: LoopRun, outer: dict[Expr, Array], vmaps: Vmaps) -> None:
        self.run, self.outer, self.vmaps, self.length = run, outer, vmaps, run.loop_id.length
        self.gathered = [result for result in run.results if result.op is not LAST]
        self.stops, self.width = not scalar_of(run.proceed), 1
        if self.length and not run.triples and not self.stops:
            room = _CPU_ELEMENTS if jax.default_backend() == "cpu" else _ACCELERATOR_ELEMENTS
            widest = max(room // max(vmaps.size * _elements(run.body.items), 1), 1)
            self.width = math.ceil(self.length / math.ceil(self.length / widest))
        self.rows = math.ceil(self.length / self.width) * self.width
        in_full = runs_in_full(run.loop)
        self.count = outer[run.count]
        self.most = self.length if in_full else vmaps.largest(self.count)
        # Whether a step may be traced for a lane that does not take it.
        self.masked = self.rows > self.length or not in_full and (self.width > 1 or bool(vmaps.axes))

    def results(self) -> dict[Expr, Array]:
        shapes = [(self.rows, *e.shape[1:]) if e.op is STACK else e.shape for e in self.gathered]
        zeros = [jnp.zeros(shape, e.dtype) for shape, e in zip(shapes, self.gathered)]
        inits = [self.outer[init] for _, init, _ in self.run.triples]
        state = _LoopState(jnp.zeros((), INT), jnp.array(True), inits, zeros)
        if self.length:
            state = lax.while_loop(self._goes_on, self._one_step if self.width == 1 else self._many_steps, state)
        last = {variable: x for (variable, _, _), x in zip(self.run.triples, state.carries)}
        found = {e: x[: self.length] if e.op is STACK else x for e, x in zip(self.gathered, state.gathered)}
        return found | {e: last[e.args[1]] for e in self.run.results if e.op is LAST}

    def _goes_on(self, state: _LoopState) -> Array:
        more = state.done < self.most
        return more & (self.vmaps.largest(state.going) > 0) if self.stops else more

    def _body(self, step: Array, carries: Sequence[Array], vmaps: Vmaps) -> tuple[StackedValues, list[Array]]:
        """Trace one step. Return all its values, and what it adds to each stack, total and step count."""
        variables = {variable: x for (variable, _, _), x in zip(self.run.triples, carries)} | {self.run.step: step}
        values = trace(self.run.body.items, {e: self.outer[e] for e in self.run.body.captures} | variables, vmaps)
        return values, [jnp.ones((), INT) if e.op is STEPS else values[e.args[1]] for e in self.gathered]

    def _one_step(self, state: _LoopState) -> _LoopState:
        step = self.most - 1 - state.done if self.run.loop_id.reverse else state.done
        values, ys = self._body(step, state.carries, self.vmaps)
        carries, proceed = [values[update] for _, _, update in self.run.triples], values[self.run.proceed]
        active = state.going & (step < self.count)
        if self.masked:
            carries, proceed = [jnp.where(active, *pair) for pair in zip(carries, state.carries)], proceed | ~active
        going = state.going & proceed if self.stops else state.going
        return _LoopState(
            state.done + 1, going, carries, self._gather(state, step, active[None], [y[None] for y in ys])
        )

    def _many_steps(self, state: _LoopState) -> _LoopState:
        steps, vmaps = state.done + jnp.arange(self.width), self.vmaps.nested(self.width)
        ys = jax.vmap(lambda step: self._body(step, (), vmaps)[1], axis_name=vmaps.axes[-1])(
            jnp.minimum(steps, self.length - 1)
        )
        gathered = self._gather(state, state.done, steps < self.count, ys)
        return state._replace(done=state.done + self.width, gathered=gathered)

    def _gather(self, state: _LoopState, first: Array, active: Array, ys: Sequence[Array]) -> list[Array]:
        """Return the stacks and totals updated with the ys, whose rows are the steps from number `first` on."""
        gathered = []
        for e, before, y in zip(self.gathered, state.gathered, ys):
            y = jnp.where(_rows(active, y), y, e.dtype.type(0)) if self.masked else y
            if e.op is STACK:
                gathered.append(lax.dynamic_update_slice_in_dim(before, y, first, 0, allow_negative_indices=False))
            else:
                gathered.append(before + y.sum(0, e.dtype))
        return gathered
