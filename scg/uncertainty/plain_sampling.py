"""Samples expressions of a graph as they stand, with no estimator's rewrite."""

from collections.abc import Sequence

from scg.backends.base import Arguments
from scg.compiler.estimation.counterfactuals import work
from scg.compiler.transforms.per_sample import inlined
from scg.compiler.transforms.sampling import Sampling
from scg.compiler.transforms.tiles import Tiling, tile_size
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import Expr, rewrite
from scg.ir.ops.host import BLACKBOX
from scg.ir.ops.noise import CALL, SEED

_BLACK_BOX_SLOWDOWN = 200  # a guess, as nothing is known of one
_BLOCK_WORK, _LARGEST_BLOCK, _BLOCK_OF_CALLS = 2**21, 2**14, 16


def slowdown(graph: FrozenGraph) -> int:
    """Return the factor by which black boxes are taken to slow a graph."""
    return _BLACK_BOX_SLOWDOWN if graph.has_black_boxes else 1


def work_per_sample(graph: FrozenGraph) -> int:
    """Return roughly how many elements one sample computes, with black boxes weighted up."""
    return 1 + work(graph.random) * slowdown(graph)


def calls_python_per_sample(graph: FrozenGraph) -> bool:
    """Return whether a black box is called once for each sample, which may then take any time at all."""
    return any(e.op is BLACKBOX and not e.attr.box.vectorized for e in graph.random)


def block_size(graph: FrozenGraph) -> int:
    """Return a number of samples that takes milliseconds."""
    largest = _BLOCK_OF_CALLS if calls_python_per_sample(graph) else _LARGEST_BLOCK
    return min(max(_BLOCK_WORK // work_per_sample(graph), 1), largest)


def sample_rows(graph: FrozenGraph, values: Sequence[Expr], count: int) -> list[Expr]:
    """Return expressions for the values in `count` independent samples, on a leading axis."""
    tiling = Tiling(graph, count, tile_size(graph, 0), Sampling())
    return tiling.collect(rewrite(values, inlined))


def with_fixed_noise(arguments: Arguments, call: int = 0) -> Arguments:
    """Return the arguments with a fixed seed, so that a diagnostic does not vary or use up the user's stream."""
    return {**arguments, SEED: 0, CALL: call}
