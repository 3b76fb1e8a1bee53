"""The order of the compiler's stages. Each is a function from one value to the next."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from scg.compiler.analysis.facts import Facts, analyse
from scg.compiler.estimation.closed_forms import use_closed_forms
from scg.compiler.estimation.entropies import use_entropies
from scg.compiler.estimation.local_draws import draw_locally
from scg.compiler.estimation.loss import Loss, build_loss
from scg.compiler.estimation.marginals import marginalise
from scg.compiler.estimation.plan import Plan, select_estimators
from scg.compiler.estimation.steep_draws import score_steep_draws
from scg.compiler.outputs import gradient_outputs
from scg.compiler.request import Request
from scg.compiler.sample_program import Averages, SampleProgram, pack
from scg.compiler.thresholds.push_out import push_out
from scg.compiler.thresholds.selection import Thresholds, search_thresholds, solve_thresholds
from scg.compiler.transforms.averaging import Batched, batch, differentiate
from scg.compiler.transforms.per_sample import hoist, inline_draws, resolve_ties
from scg.ir.expr import Expr

Value = TypeVar("Value")
Next = TypeVar("Next")


def lower(request: Request, like: "Stages | None" = None) -> "Stages":
    """Return the stages from a graph to the expressions of its gradient, which a back end then compiles.

    A stage runs when its value is first needed. So `value` works on a graph whose gradient is refused. The stages
    before the plan are those of `like`, if there is one: its request may differ only in the sampling and the critics.
    """
    graph = Stage(lambda _: request)
    # The estimator: these stages keep the mean of the gradient, and choose its variance.
    steep = graph.then(score_steep_draws)
    facts = steep.then(analyse)
    thresholds = facts.then(solve_thresholds)
    pushed = thresholds.then(push_out)
    searched = pushed.then(search_thresholds)
    estimators = searched.then(select_estimators)
    closed = estimators.then(use_closed_forms)
    local = closed.then(draw_locally)
    marginalised = local.then(marginalise)
    early: Any = (graph, steep, facts, thresholds, pushed, searched, estimators, closed, local, marginalised)
    early = early if like is None else like[: len(early)]
    plan: Stage[Plan] = early[-1].then(lambda plan: use_entropies(plan).for_request(request))
    loss = plan.then(build_loss)
    # The program: these keep each sample's value. `Calls` runs them anew for each kind of call, on its own outputs.
    outputs = loss.then(gradient_outputs)
    inlined = outputs.then(inline_draws)
    ties = inlined.then(resolve_ties)
    hoisted = ties.then(hoist)
    batched = hoisted.then(batch)
    differentiated = batched.then(differentiate)
    packed = differentiated.then(pack)
    return Stages._make([*early, plan, loss, outputs, inlined, ties, hoisted, batched, differentiated, packed])


class Stage(Generic[Value]):
    """A value that a step computes from the stage before, once."""

    def __init__(self, step: Callable[[Any], Value], previous: "Stage[Any] | None" = None) -> None:
        self._step, self._previous = step, previous
        self._computed: list[Value] = []

    def then(self, step: Callable[[Value], Next]) -> "Stage[Next]":
        return Stage(step, self)

    @property
    def value(self) -> Value:
        if not self._computed:
            self._computed.append(self._step(self._previous and self._previous.value))
        return self._computed[0]

    def given(self, earlier: "Stage[Next]", value: Next) -> Value:
        """Return what this stage would be if an earlier one had another value. Nothing is kept."""
        assert self._previous is not None
        return self._step(value if self._previous is earlier else self._previous.given(earlier, value))


class Stages(NamedTuple):
    """The stages in order, under the names that `Surrogate.stage` takes."""

    graph: Stage[Request]
    steep: Stage[Request]
    facts: Stage[Facts]
    thresholds: Stage[Thresholds]
    pushed: Stage[Thresholds]
    searched: Stage[Thresholds]
    estimators: Stage[Plan]
    closed: Stage[Plan]
    local: Stage[Plan]
    marginalised: Stage[Plan]
    plan: Stage[Plan]
    loss: Stage[Loss]
    outputs: Stage[SampleProgram]
    inlined: Stage[SampleProgram]
    ties: Stage[SampleProgram]
    hoisted: Stage[SampleProgram]
    batched: Stage[Batched]
    differentiated: Stage[Averages]
    packed: Stage[list[Expr]]
