"""Cuts a program along a long axis, such as a batch, into slabs that each run from start to end on one thread.

A slab's values then stay in that core's cache, and threads meet once and not after every kernel. The slabs depend on
the program alone, so the number of threads changes no result.

`axes` follows an axis through the program, `jobs` finds what slabs can do along it, and `rounds` orders that.
`choice` decides by `costs`, and `building` rewrites the program.
"""

from collections.abc import Sequence

from scg.backends.native.codegen.llvm import Target
from scg.backends.native.sharding.planner import Planner
from scg.backends.native.sharding.rewrite import apply_plan
from scg.ir.expr import Expr, rewrite
from scg.ir.regions import region


def shard_program(results: Sequence[Expr], target: Target) -> Sequence[Expr]:
    """For simplified results."""
    plan = Planner(region(results), results, target).best()
    return results if plan is None else rewrite(results, replaced=apply_plan(plan))
