"""A random path through the space of the noise, on which each point has the distribution of a sample.

Normal numbers turn on a circle, and uniform ones move at constant speed between two mirrors. At each point the velocity
is normal, and independent of the point. So by Rice's formula, the path meets a surface in proportion to its density.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from scg.compiler.thresholds.copies import with_values
from scg.compiler.thresholds.formulas import Unsolvable
from scg.compiler.thresholds.surfaces import sampler_of
from scg.compiler.transforms.batch import for_each_value
from scg.distributions.gamma_sampler import LOG_GAMMA
from scg.graph.declarations import Stochastic, at_steps
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import Expr, argument, rewrite
from scg.ir.flow import Flow, differentiable
from scg.ir.ops import elementwise as ew
from scg.ir.ops.loops import LOOP
from scg.ir.ops.markers import DETACH, placeholder
from scg.ir.ops.noise import NOISE, stream_of
from scg.ir.ops.routines import Routine
from scg.ir.ops.special import gammaincinv

LENGTH = math.pi  # in which the normal numbers turn into their negatives
_SPEED = {"normal": 1.0, "uniform": 12**-0.5}  # the standard deviation of each kind of noise


def movers(graph: FrozenGraph, margins: Iterable[Expr]) -> list[Stochastic]:
    """Return the continuous draws that move these expressions of the graph smoothly."""
    sources = graph.flow.upstream(margins, differentiable)
    return [node for node in graph.stochastic if node.expr in sources and not node.distribution.discrete]


def smooth_noise(graph: FrozenGraph, node: Stochastic) -> list[Expr]:
    """Return the noise of which a draw is a differentiable function. Raise `Unsolvable` if that is not all of it."""
    parts = dict.fromkeys(sorted(sampler_of(graph, node), key=graph.flow.position.__getitem__))
    own = graph.flow.downstream((e for e in parts if e.op is NOISE), lambda e, i: e in parts and differentiable(e, i))
    for e in (e for e in parts if e.op is not LOG_GAMMA):
        hides = e.op is DETACH or (isinstance(e.op, Routine) and e.op.partials is not None)
        if hides and any(x in own and not differentiable(e, i) for i, x in enumerate(e.args)):
            raise Unsolvable(f"{node.name!r} is not a smooth function of its random numbers")
    smooth = graph.flow.upstream(node.expr.args[:1], lambda e, i: e in parts and differentiable(e, i))
    gammas = (e.args[2] for e in parts if e.op is LOG_GAMMA and e in smooth)
    return [*(e for e in parts if e.op is NOISE and e in smooth), *gammas]


class Path:
    """Moves the noise of some nodes, and leaves all other noise as it is.

    Attributes:
        offsets: For each noise, zeros that are added to it at all steps. A derivative in them is one in the noise, in
            units of its speed.
    """

    def __init__(self, graph: FrozenGraph, nodes: Sequence[Stochastic]) -> None:
        self.graph, self.nodes = graph, nodes
        self._time = argument(graph.context, object(), (), graph.context.dtype)
        self._noises = list(dict.fromkeys(e for node in nodes for e in smooth_noise(graph, node)))
        shapes = ((*(frame.loop.attr.length for frame in graph.scope_of(e)), *e.shape) for e in self._noises)
        self.offsets = [placeholder(shape, graph.context.dtype, graph.context) for shape in shapes]

    def at(self, times: Expr, roots: Sequence[Expr], with_offsets: bool = False) -> list[Expr]:
        """Return the roots at each of these times, on a leading axis."""
        streams = {e.attr for e in self._noises}  # by which the noise is also known in a copy of its loop
        offsets = dict(zip(self._noises, self.offsets if with_offsets else ()))

        def is_moved(e: Expr) -> bool:
            return e.op is NOISE and e.attr in streams

        def rule(e: Expr, args: list[Expr]) -> Expr:
            if e.op is LOG_GAMMA and is_moved(e.args[2]):  # Rejection is not smooth in the noise, but inversion is.
                return ew.where(args[0] > 0, ew.log(gammaincinv(ew.where(args[0] > 0, args[0], 1), args[2])), -np.inf)
            if e in offsets:
                return self._moved(e) + _SPEED[e.attr.kind] * at_steps(offsets[e], self.graph.scope_of(e))
            return self._moved(e) if is_moved(e) else e.with_args(args)

        roots = with_values(rewrite(roots, rule), {self._time: self._time})
        reached = Flow(roots).downstream([self._time])
        found = for_each_value(roots, self._time, times, lambda e: not (e.loops or e.op is LOOP or e in reached))
        return [np.broadcast_to(e, (len(times), *root.shape)) for e, root in zip(found, roots)]  # type: ignore[misc]

    def _moved(self, e: Expr) -> Expr:
        velocity = NOISE.make(e.args[0], attr=("normal", stream_of(e.attr.stream, "velocity"), e.shape, e.dtype))
        if e.attr.kind == "normal":
            return e * np.cos(self._time) + velocity * np.sin(self._time)
        free = e + _SPEED["uniform"] * velocity * self._time
        return np.clip(np.abs(free - 2 * np.rint(0.5 * free)), 2.0**-53, 1 - 2.0**-53)
