"""A call's program for one sample: what passes from estimation to batching."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from scg.compiler.estimation.plan import Plan
from scg.compiler.transforms.tiles import Tiling
from scg.ir.expr import Expr


class Objective(NamedTuple):
    """A loss for one sample, as a sum of scalars, and the parameters in which to differentiate its mean.

    With `along`, a direction for each parameter, what is differentiated is the loss's derivative in that direction.
    """

    parts: Sequence[Expr]
    wrt: Sequence[Expr]
    along: Sequence[Expr] | None = None


class Averages(NamedTuple):
    """The results over all samples, under the names that the program gave them."""

    program: "SampleProgram"
    means: Mapping[str, Expr]
    gradients: Mapping[str, Mapping[Expr, Expr]]  # by objective, then by parameter

    def in_order(self) -> list[Expr]:
        """Return the means, then each objective's gradients."""
        return [*self.means.values(), *(g for gradients in self.gradients.values() for g in gradients.values())]


@dataclass(frozen=True, eq=False)
class SampleProgram:
    """Named values to average over the samples, and named objectives to average and differentiate."""

    tiling: Tiling
    values: Mapping[str, Expr]
    objectives: Mapping[str, Objective] = field(default_factory=dict)
    plan: Plan | None = None  # which says which draws are pathwise. With no plan, none is.
    placeholders: Mapping[Expr, Expr] = field(default_factory=dict)  # and what is to replace each
    hoists_for: int = 0  # the number of samples over which hoisted work would pay. With 0, nothing is hoisted.
    layout: Callable[[Averages], list[Expr]] = Averages.in_order  # makes the call's results from the means

    @property
    def roots(self) -> list[Expr]:
        """The values, then the objectives' parts."""
        return [*self.values.values(), *self.differentiated]

    @property
    def differentiated(self) -> list[Expr]:
        return [part for objective in self.objectives.values() for part in objective.parts]

    def with_roots(self, roots: Sequence[Expr]) -> "SampleProgram":
        """Return the same program, with other expressions in the places of `roots`."""
        new = iter(roots)
        values = {name: next(new) for name in self.values}
        objectives = {name: x._replace(parts=[next(new) for _ in x.parts]) for name, x in self.objectives.items()}
        return replace(self, values=values, objectives=objectives)


def pack(averages: Averages) -> list[Expr]:
    """Return the results that a back end computes, in the layout that the program has chosen."""
    return averages.program.layout(averages)
