"""The push-out method (Rubinstein 1992), for jumps that cannot be solved, such as those in a black box.

A draw z that enters as y = shift + scale · z becomes a draw of y itself, which uses the score function. Parameters in
the shift and the scale then move y's density, and no longer reach what follows y.
"""

from dataclasses import replace

from scg.compiler.analysis.facts import Facts, analyse
from scg.compiler.estimation.images import affine_maps, with_images_drawn
from scg.compiler.thresholds.increments import with_increments_moved
from scg.compiler.thresholds.selection import Thresholds, solve_thresholds
from scg.compiler.thresholds.whitening import can_be_whitened, whitened
from scg.graph.frozen import FrozenGraph

_REASON = "its shift and scale are pushed into its density, as a jump that is not solved follows them"


def push_out(thresholds: Thresholds) -> Thresholds:
    """If a parameter still reaches a jump, try the graph with its normal vectors whitened, and then with push-outs."""
    tried = [thresholds.facts]
    for alternatives in ([_with_normals_whitened], [_with_maps_pushed_out, _with_paths_pushed_out]):
        facts = thresholds.facts
        for rewritten in alternatives:
            if thresholds.refused and (graph := rewritten(facts)) is not None:
                found = solve_thresholds(analyse(facts.request.on(graph)))
                thresholds = found if found.refused < thresholds.refused else thresholds
                tried.append(found.facts)
    return replace(thresholds, tried=tried) if thresholds.refused else thresholds


def _with_normals_whitened(facts: Facts) -> FrozenGraph | None:
    nodes = [x for x in facts.request.graph.stochastic if can_be_whitened(x) and x.expr in facts.smoothness.taints]
    return whitened(facts.request.graph, nodes) if nodes else None


def _with_maps_pushed_out(facts: Facts) -> FrozenGraph | None:
    graph, taints = facts.request.graph, facts.smoothness.taints
    nodes = [node for node in graph.stochastic if node.estimator is None and node.expr in taints]
    maps = affine_maps(graph, nodes, taints)
    return with_images_drawn(graph, maps, _REASON) if maps else None


def _with_paths_pushed_out(facts: Facts) -> FrozenGraph | None:
    graph = with_increments_moved(facts.request.graph, facts.smoothness)
    return None if graph is None else _with_maps_pushed_out(solve_thresholds(analyse(facts.request.on(graph))).facts)
