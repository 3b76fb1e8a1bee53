"""The first stage: what is true of the graph as the user wrote it. It decides nothing.

Analysis comes before any rewrite, so that no simplification can hide a jump.
"""

from dataclasses import dataclass
from functools import cached_property

from scg.compiler.analysis.assumptions import smoothness_of
from scg.compiler.analysis.checks import Checks
from scg.compiler.analysis.repetition import refuse_repeated_log_probs
from scg.compiler.analysis.smoothness import Smoothness
from scg.compiler.analysis.terms import Term, split_terms
from scg.compiler.request import Request


@dataclass(frozen=True, eq=False)
class Facts:
    """The results of the analyses. Only the signs that they assume of inputs depend on `wrt`."""

    request: Request
    checks: Checks  # what each call must find true, and what the costs need
    smoothness: Smoothness  # the jumps, and the draws and parameters that reach them

    @cached_property
    def terms(self) -> list[Term]:
        """The addends of the costs. A graph whose draws are all pathwise seldom needs them."""
        return split_terms(self.request.stacked_costs, self.request.graph.random)


def analyse(request: Request) -> Facts:
    """Find the requirements and the jumps of all that the selected costs need."""
    graph = request.graph
    refuse_repeated_log_probs(graph, request.costs)
    smoothness = smoothness_of(request)
    return Facts(request, Checks(graph, request.stacked_costs, assumed=smoothness.graph.assumed), smoothness)
