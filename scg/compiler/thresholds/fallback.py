"""Plans the cost terms that would otherwise be refused: their breaks are searched for, or else split."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from scg.compiler.analysis.smoothness import Smoothness
from scg.compiler.thresholds.formulas import Formulas, Unsolvable
from scg.compiler.thresholds.margins import Margin, all_margins, may_turn_nan
from scg.compiler.thresholds.paths import movers, smooth_noise
from scg.compiler.thresholds.split import MOST_LINKS, by_carrier, links, split_conflicts
from scg.compiler.thresholds.surfaces import Surface
from scg.graph.declarations import Cost
from scg.ir.expr import FLOAT64, Expr
from scg.ir.flow import Flow
from scg.ir.ops import elementwise as ew
from scg.ir.ops.host import BLACKBOX


@dataclass(frozen=True, eq=False)
class Fallback:
    """Some cost terms, with all their breaks that a boundary term covers."""

    terms: Sequence[Expr]
    searched: Mapping[Expr, Sequence[Margin]]
    split: Mapping[Expr, Sequence[Surface]]  # the steps, for second derivatives
    fixed: Sequence[tuple[Expr, Surface]]  # the searched surfaces that are known to have one root in all samples


class Planner:
    """`solve` gives the surfaces of a jump, or the reason why it has none."""

    def __init__(self, formulas: Formulas, costs: Sequence[Cost], solve: Callable[[Expr], list[Surface] | str]) -> None:
        self.formulas, self.graph, self.costs, self.solve = formulas, formulas.graph, costs, solve
        self._known: dict[Expr, list[Margin] | str] = {}

    def plan(self, smoothness: Smoothness, terms: Mapping[Expr, Sequence[Expr]]) -> tuple[Fallback, dict[Expr, str]]:
        """Return the plan for these terms, each with its jumps; and the jumps that it cannot cover, with the reason."""
        needed, steps = Flow(list(terms)).upstream(terms), set[Expr]()
        if smoothness.order > 1:
            scored = list(filter(smoothness.stops_taint, self.graph.stochastic))
            steps = set(Smoothness(self.graph, self.costs, 1, smoothness.jumps, detached=scored).breaks)
        searched, split, failed = dict[Expr, list[Margin]](), dict[Expr, list[Surface]](), dict[Expr, str]()
        for jump in dict.fromkeys(jump for own in terms.values() for jump in own):
            found = self._surfaces(jump, smoothness) if jump in steps else self._margins(jump, smoothness)
            if self.graph.context.dtype != FLOAT64:
                failed[jump] = "the remaining methods need float64"
            elif any(e.op is BLACKBOX and e.attr.box.state for e in needed):
                failed[jump] = "a black box with state cannot run again"
            elif isinstance(found, str):
                failed[jump] = found
            elif found:
                (split if jump in steps else searched)[jump] = found  # type: ignore[assignment]
        surfaces = [x for own in split.values() for x in own]
        for node in () if failed else by_carrier(surfaces):
            if reason := next(split_conflicts(self.formulas, smoothness, node, surfaces, needed), None):
                failed |= {jump: reason for jump, own in split.items() if node in by_carrier(own)}
        if not failed and links(self.formulas, surfaces) > MOST_LINKS:
            failed = dict.fromkeys(split, f"more than {MOST_LINKS} tests each depend on the one before")
        known = ((jump, self._surfaces(jump, smoothness)) for jump in searched if smoothness.order == 1)
        fixed = [(jump, x) for jump, own in known if not isinstance(own, str) for x in own if not x.has_other_noise]
        return Fallback(list(terms), searched, split, fixed), failed

    def _surfaces(self, jump: Expr, smoothness: Smoothness) -> list[Surface] | str:
        if may_turn_nan(jump, smoothness.jumps):
            return "its argument may turn NaN"
        return self.solve(jump) if isinstance(jump.op, ew.Elementwise) else "the places where it breaks are not known"

    def _margins(self, jump: Expr, smoothness: Smoothness) -> list[Margin] | str:
        if jump not in self._known:
            try:
                if any(e.op is BLACKBOX for e in self.graph.flow.upstream(jump.args)):
                    raise Unsolvable("a black box lies on the way")
                for node in movers(self.graph, jump.args):
                    smooth_noise(self.graph, node)
                self._known[jump] = all_margins(jump, smoothness.jumps, self.graph.flow)
            except Unsolvable as failure:
                self._known[jump] = str(failure)
        return self._known[jump]
