"""The expressions of each kind of call. Each builds its own outputs, and runs them through the last stages."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from scg.compiler.analysis.checks import Checks, takes_steps
from scg.compiler.estimation.zero_probabilities import ZeroProbability
from scg.compiler.outputs import gradient_outputs, means, value_outputs, zero_probability_objectives
from scg.compiler.pipeline import Stages, lower
from scg.compiler.request import Request
from scg.compiler.sample_program import Averages, Objective, SampleProgram
from scg.compiler.status import status
from scg.compiler.transforms.sampling import Sampling
from scg.compiler.transforms.tiles import Tiling, tile_size
from scg.graph.declarations import Node, Scope, Stochastic, at_steps, stack_steps
from scg.graph.frozen import FrozenGraph
from scg.ir.expr import BOOL, Array, Expr, argument, constant
from scg.ir.ops.elementwise import cast
from scg.ir.ops.samples import ROW

GIVEN = "given"  # The arguments (GIVEN, name) are the values that `sample` fixes nodes at.
GivenNodes = tuple[tuple[Stochastic, bool], ...]  # those nodes, and whether each sample has a value of its own


class Sampled(NamedTuple):
    """What `sample` computes for one sample."""

    values: list[Expr]
    checks: Checks
    fixed: dict[Expr, Expr]  # each given node, and the argument that replaces it


class Calls:
    """Each method returns the results of one kind of call, for a back end to compile.

    Where `part` is not None, the results are those of that many samples, as `part_arguments` places them.
    """

    def __init__(self, request: Request, tiled_like: "Calls | None" = None, like: Stages | None = None) -> None:
        self.request, self.stages, self._tiled_like = request, lower(request, like), tiled_like

    def on(self, graph: FrozenGraph) -> "Calls":
        """Return the calls of a copy of the graph with other horizons. They keep these tiles, and so these results."""
        return Calls(self.request.on(graph), self)

    def tuned(self, sampling: str, critics: bool) -> "Calls":
        """Return the calls with another sampling scheme, or with critics. They share the analyses of these."""
        return Calls(replace(self.request, sampling=sampling, critics=critics), like=self.stages)

    def tiling(self, derivative: int | None, part: int | None = None) -> Tiling:
        """Return the tiles of a call for the value (0), for a derivative, or for the samples themselves (None)."""
        sized, request = self._tiled_like or self, self.request
        work = 0
        if derivative is not None:
            work = sized.stages.loss.value.work if derivative else sized.stages.plan.value.marginals.work
        size = tile_size(sized.request.graph, work)
        return Tiling(request.graph, part or request.samples, size, self._sampling(), part is not None)

    def _sampling(self) -> Sampling:
        """Most schemes need no plan, so that `sample` can skip the analyses."""
        request = self.request
        return self.stages.plan.value.sampling if request.scheme.needs_plan else request.scheme((), request.samples)

    def value(self, part: int | None = None) -> list[Expr]:
        """The status alone."""
        return self._packed(value_outputs(self.stages.plan.value, self.tiling(0, part)))

    def gradient(
        self, part: int | None = None, derivative: int = 1, with_loss: bool = False, finite: bool = True
    ) -> list[Expr]:
        """See `gradient_outputs`."""
        loss = self.stages.loss.value
        return self._packed(gradient_outputs(loss, self.tiling(derivative, part), derivative, with_loss, finite))

    def zero_probability_slopes(self, zeros: Sequence[ZeroProbability]) -> list[Expr]:
        """The derivatives of those of these probabilities that are exactly 0, in each parameter."""
        return self._packed(self.means({}, zero_probability_objectives(self.request, zeros)))

    def means(
        self, values: Mapping[str, Expr], objectives: Mapping[str, Objective], part: int | None = None
    ) -> SampleProgram:
        """Return a program for other outputs, in the tiles of a gradient if it has objectives, or else of a value."""
        program = means(self.stages.plan.value, self.tiling(int(bool(objectives)), part), values, objectives)
        return replace(program, placeholders=self.stages.loss.value.state.placeholders) if objectives else program

    def averages(self, program: SampleProgram) -> Averages:
        return self.stages.differentiated.given(self.stages.outputs, program)

    def _packed(self, program: SampleProgram) -> list[Expr]:
        return self.stages.packed.given(self.stages.outputs, program)

    # --- the graph as declared, with no estimator

    def sample(self, nodes: Sequence[Node], given: GivenNodes, part: int | None = None) -> list[Expr]:
        """The status, the nodes' values in each sample, and which steps were taken in each of their `open_scopes`."""
        values, checks, fixed = self.sampled(nodes, given)
        values += [stack_steps(constant(True, BOOL), scope) for scope in open_scopes(nodes)]
        program = self._as_declared([*values, checks.failed(), *checks.cut_short], fixed, self.tiling(None, part))
        roots = self.stages.hoisted.given(self.stages.outputs, program).roots
        results = program.tiling.collect(roots[: len(values)], roots[len(values) :])
        failed, *cut_short = results[len(values) :]
        return [status(constant(0, self.request.dtype), failed, cut_short=cut_short), *results[: len(values)]]

    def step_counts(self, least: Array, given: GivenNodes, part: int, wanted: Sequence[bool]) -> list[Expr]:
        """For each `wanted` loop with `until`, the share of a part's samples that take at least so many steps."""
        graph = self.request.graph
        flags = [takes_steps(scope, least) for scope in itertools.compress(graph.stopping_scopes, wanted)]
        tiling = Tiling(graph, part, part, (self._tiled_like or self)._sampling(), is_part=True)
        values = [cast(flag, self.request.dtype) for flag in flags]
        return self._packed(self._as_declared(values, self.sampled((), given).fixed, tiling))

    def sampled(self, nodes: Sequence[Node], given: GivenNodes) -> Sampled:
        graph, fixed = self.request.graph, {}
        for node, per_sample in given:
            shape = (self.request.samples,) * per_sample + graph.stacked[node].shape
            value = argument(graph.context, (GIVEN, node.name), shape, node.expr.dtype)
            fixed[node.expr] = at_steps(ROW.make(value) if per_sample else value, node.scope)
        values = [graph.stacked[node] for node in nodes]
        return Sampled(values, Checks(graph, values, fixed), fixed)

    def _as_declared(self, values: Sequence[Expr], fixed: Mapping[Expr, Expr], tiling: Tiling) -> SampleProgram:
        named = {str(k): e for k, e in enumerate(values)}
        return SampleProgram(tiling, named, placeholders=fixed, hoists_for=self.request.samples)


def open_scopes(nodes: Sequence[Node]) -> list[Scope]:
    """Return the scopes of the loops with no length that the nodes lie in."""
    scopes = (node.scope[: k + 1] for node in nodes for k, x in enumerate(node.scope) if x.loop.attr.horizon)
    return list(dict.fromkeys(scopes))
