"""Compiles a program with XLA, and calls it.

Black boxes stay out of XLA, which would call them on threads of its own, in any order, and swallow their errors.
The loops around them run in Python, as on the reference back end, and all that lies between them is compiled.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from scg.backends.base import Item, check_memory, inputs_of, results_of
from scg.backends.jax.tracing import Vmaps, is_data, prepared, settings, trace
from scg.backends.reference import Environment, Reference
from scg.ir.expr import ARGUMENT, CONSTANT, Expr, topological_order, value_of
from scg.ir.ops.host import BLACKBOX, OPEN_STATE
from scg.ir.ops.loops import CARRY, LAST, STEP
from scg.ir.ops.shapes import Rearrangement
from scg.ir.regions import LoopRun, Region


def calls_user(item: Item) -> bool:
    """Return whether the item is a black box, or a loop that holds one."""
    return any(map(calls_user, item.body.items)) if isinstance(item, LoopRun) else item.op in (BLACKBOX, OPEN_STATE)


class _Compiled:
    """Consecutive items of a region, as one XLA executable. It returns those of their values that are `wanted`."""

    def __init__(self, items: Sequence[Item], wanted: set[Expr]) -> None:
        made = dict.fromkeys(e for item in items for e in results_of(item))
        read = dict.fromkeys(e for item in items for e in inputs_of(item) if e not in made)
        literals = [e for e in read if e.op is CONSTANT and not is_data(e)]
        self.inputs = [e for e in read if e.op is not CONSTANT or is_data(e)]
        self.outputs = [e for e in made if e in wanted]

        def run(*args: jax.Array) -> list[jax.Array]:
            values = trace([*literals, *items], dict(zip(self.inputs, args)), Vmaps())
            return [values[e] for e in self.outputs]

        with settings():
            self.run = jax.jit(run).lower(*(jax.ShapeDtypeStruct(e.shape, e.dtype) for e in self.inputs)).compile()
        if jax.default_backend() == "cpu":  # a GPU refuses by itself, but the host would swap or be killed
            needs: Any = self.run.memory_analysis()
            check_memory(needs.temp_size_in_bytes + 2 * needs.output_size_in_bytes, made)  # results are copied

    def __call__(self, values: Environment) -> None:
        try:
            with jax.enable_x64(True), jax.disable_jit(False):
                results = self.run(*(values[e] for e in self.inputs))
            values.update(zip(self.outputs, jax.block_until_ready(results)))  # unlike a copy, this wait hears Ctrl-C
        except jax.errors.JaxRuntimeError as error:
            if "out of memory" in str(error).lower():
                raise MemoryError(str(error).splitlines()[0].rstrip(".")) from error
            raise


class Jax(Reference):
    """A program compiled by XLA. It inherits the reference's interpreter for the loops around black boxes."""

    def __init__(self, results: Sequence[Expr]) -> None:
        super().__init__(prepared(results))
        self._partitions: dict[Region, tuple[list[Item | _Compiled], list[Expr]]] = {}
        self._partition(self.program, self.results, [])
        constants = (e for e in self.program.items if isinstance(e, Expr) and e.op is CONSTANT)
        self._constants = {e: on_device(value_of(e)) if is_data(e) else value_of(e) for e in constants}

    def _check_memory(self) -> None:
        """Refuse only an array that is too large by itself. XLA's own count follows when a part is compiled."""
        stored = [*self.results, *(e for e in topological_order(self.results) if not isinstance(e.op, Rearrangement))]
        check_memory(max((e.nbytes for e in stored if e.op not in (ARGUMENT, CONSTANT)), default=0), stored)

    def _partition(self, block: Region, roots: Sequence[Expr], fetched: list[Expr]) -> None:
        """Split a region into black boxes, loops that hold them, and the compiled parts between.

        `roots` are the region's results that may stay on the device, and `fetched` those that Python reads.
        """
        given = (ARGUMENT, CONSTANT, CARRY, STEP)
        items = [item for item in block.items if isinstance(item, LoopRun) or item.op not in given]
        groups = [(by_user, list(group)) for by_user, group in itertools.groupby(items, calls_user)]
        wanted, backwards = {*roots, *fetched}, list[Item | _Compiled]()
        for by_user, group in reversed(groups):
            backwards += group[::-1] if by_user else [_Compiled(group, wanted)]
            wanted.update(e for item in group for e in inputs_of(item))
            for run in (item for item in group if by_user and isinstance(item, LoopRun)):
                ys = [result.args[1] for result in run.results if result.op is not LAST]
                self._partition(run.body, [update for _, _, update in run.triples], [run.proceed, *ys])
        self._partitions[block] = backwards[::-1], fetched

    def _run(self, block: Region, values: Environment) -> None:
        if block is self.program:
            values.update(self._constants)
        partition, fetched = self._partitions[block]
        for item in partition:
            if isinstance(item, _Compiled):
                item(values)
            elif isinstance(item, LoopRun):
                values.update((e, on_device(values[e])) for e in item.body.captures if e.op is not CONSTANT)
                self._run_loop(item, values)
            else:
                values[item] = self.evaluate(item, [np.asarray(values[arg]) for arg in item.args])
        values.update((e, np.asarray(values[e])) for e in fetched)


def on_device(x: Any) -> jax.Array:
    """Return x on JAX's default device, with all of its 64 bits, even while JAX is tracing."""
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        return jax.device_put(x)
