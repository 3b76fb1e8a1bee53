"""Splits a program along a long axis, such as the batch, into shards that each run on one thread.

It serves where the samples are too few for tiles. Each shard runs through all operations and loops, so its values stay
in that core's cache, and threads meet once and not after every kernel.

A count of cycles picks the axis and the rows of a shard from the program alone, so the number of threads changes no
bit. One thread alone may do up to 1.4 times the work by that count.

`planner` tries some axes. For each, `axes` follows it through the program, `propagation` finds the operations that can
be sharded along it, `phases` groups those between barriers, and `costs` estimates the gain. `rewrite` then turns each
phase of the best plan into a parallel loop.
"""

from collections.abc import Sequence

from scg.backends.native.codegen.llvm import Target
from scg.backends.native.sharding.planner import Planner
from scg.backends.native.sharding.rewrite import apply_plan
from scg.ir.expr import Expr, rewrite
from scg.ir.regions import region


def shard_program(results: Sequence[Expr], target: Target) -> Sequence[Expr]:
    """Return the simplified results rewritten to run in shards, or as they are if that would not pay."""
    plan = Planner(region(results), results, target).best()
    return results if plan is None else rewrite(results, replaced=apply_plan(plan))
