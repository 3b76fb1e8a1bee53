"""The conditions under which boundary terms also give second derivatives.

Those have further terms where two jumps cross, or a jump and a score, or where a density has an edge. None is derived.
"""

from collections.abc import Iterator

from scg.compiler.analysis.smoothness import Smoothness
from scg.compiler.thresholds import algebra
from scg.compiler.thresholds.carriers import Projection
from scg.compiler.thresholds.integrated import Integrated
from scg.compiler.thresholds.surfaces import Surface, sampler_of
from scg.distributions.base import family, is_infinite
from scg.distributions.location_scale import Normal
from scg.ir.flow import Flow
from scg.ir.ops import elementwise as ew
from scg.ir.ops.noise import NOISE


def second_order_conflicts(found: Integrated, smoothness: Smoothness, flow: Flow) -> Iterator[str]:
    """Yield each reason why a term's second derivative would be wrong. `flow` is that of all cost terms."""
    graph, jumps = smoothness.graph, smoothness.jumps
    moving, needed = graph.flow.downstream(param.expr for param in graph.params), flow.upstream([found.term])
    carriers = dict.fromkeys(x.surface.carrier.node for x in found.surfaces)
    for node in graph.stochastic:
        if node.expr in needed and smoothness.stops_taint(node) and (node.log_density in moving or node in carriers):
            yield f"{node.name!r} would have to be pathwise"
    for node in (node for node in carriers if node.expr in moving):
        # The draw's pathwise derivative is squared, so it must be the one that its distribution function gives.
        if sum(e.op is NOISE for e in sampler_of(graph, node)) != 1 or node.distribution.is_users_own:
            yield f"{node.name!r} would have to be drawn from one random number"
    own = {x.jump for x in found.surfaces}
    after = (flow.downstream(own) & needed) - own
    if any(ew.is_piecewise(e) or (e.is_float and not e.op.smoothness.is_total(e)) for e in after):
        yield "it may leave another function at a point where that is not smooth"
    steps = [x for x in found.surfaces if jumps.steps(x.jump)]
    noisy = [x for x in steps if x.surface.has_other_noise]
    if (noisy and len(found.surfaces) > 1) or len({x.surface.carrier.sampled for x in steps}) > 1:
        yield "it may cross another jump"
    for x in steps:
        carrier = x.surface.carrier
        has_ends = not all(map(is_infinite, carrier.node.distribution.bounds()))
        reads_noise = any(e in jumps.continuous for c in x.conditions for e in carrier.formulas.expressions(c))
        if reads_noise or (x in noisy and (has_ends or x.conditions or not has_smooth_root(x.surface))):
            yield "its density is not smooth"


def has_smooth_root(surface: Surface) -> bool:
    """Whether other noise cannot take the root to infinity while the density there still matters."""
    is_normal = isinstance(surface.carrier, Projection) or family(surface.carrier.node.distribution) is Normal
    allowed = (ew.add, ew.subtract, ew.negative, ew.multiply, ew.divide, ew.CAST, *([ew.exp] if is_normal else []))
    on_the_way = algebra.holding(surface.margin, [surface.carrier.variable])
    is_divisor = any(e.op is ew.divide and e.args[1] in on_the_way for e in on_the_way)
    return len(surface.roots) == 1 and not is_divisor and all(e.op in allowed for e in on_the_way if e.args)
