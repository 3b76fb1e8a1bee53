"""Local reparameterisation (Kingma, Salimans and Welling 2015).

If each row of a cost sees some normal draws only through its own projection of them, such as `x[i] @ w` or
`w[group[i]]`, then each row can draw that projection afresh. Its distribution stays, and so does the expected cost. But
the rows' errors become independent, and average out.
"""

import functools
import operator
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from scg.compiler.analysis.influence import Influence
from scg.compiler.analysis.terms import Term
from scg.compiler.estimation.closed_forms import use_closed_forms
from scg.compiler.estimation.counterfactuals import work
from scg.compiler.estimation.moments import AFFINE, Affine, affine_draw, affine_image, is_gaussian
from scg.compiler.estimation.plan import Plan
from scg.compiler.transforms.sampling import Sobol
from scg.graph.declarations import Stochastic
from scg.ir.expr import CONSTANT, Expr, derived_from, value_of
from scg.ir.flow import Flow
from scg.ir.ops.elementwise import where
from scg.ir.ops.host import BLACKBOX
from scg.ir.ops.lookup import GATHER
from scg.ir.ops.markers import STOCHASTIC
from scg.ir.ops.noise import Noise
from scg.ir.ops.reductions import MATMUL, SUM

_MOST_GROWTH = 4  # of a call's work


def draw_locally(plan: Plan) -> Plan:
    """Give each row of the cost terms its own draw of each projection of a normal node."""
    nodes = [node for node in plan.rewritable if is_gaussian(node.distribution) and not node.scope]
    graph = plan.request.graph
    if plan.request.scheme is Sobol:  # Its points do far better on a few shared draws than on one for each row.
        return plan
    # A projection's spread has a kink at 0, which second derivatives would not pass.
    if plan.request.order > 1 or not any(
        e.op in (MATMUL, GATHER, SUM) and e.size > 1 for e in graph.flow.downstream(node.expr for node in nodes)
    ):
        return plan
    rewriter = _Rewriter(plan, nodes)
    terms = rewriter.run()
    flow = Flow([term.value for term in terms])
    drawn = {node for noise, own in rewriter.noises.items() if noise in flow.users for node in own}
    if not drawn or _call_work(flow, plan) > _MOST_GROWTH * _call_work(rewriter.flow, plan):
        return plan
    local = [node for node in nodes if node in drawn]
    return use_closed_forms(replace(plan, rewritten_terms=terms, drawn_locally=local), local)


def _call_work(flow: Flow, plan: Plan) -> int:
    random = flow.per_sample()
    return work(random) * plan.request.samples + work(e for e in flow.order if e.args and e not in random)


def _spread(variance: Expr) -> Expr:
    """Return the standard deviation, with the variance's own derivative where that is 0.

    That derivative is 0 for a row of zeros. For a scale such as `sqrt(v)` it is NaN, so that the call fails.
    """
    return where(variance == 0, variance, np.sqrt(where(variance == 0, 1.0, variance)))


class _Rewriter:
    """Follows each draw through linear operations for as long as the rows stay apart, and draws the result."""

    def __init__(self, plan: Plan, nodes: list[Stochastic]) -> None:
        self.plan, self.terms, self.values = plan, plan.terms, [term.value for term in plan.terms]
        self.flow = flow = Flow(self.values)
        self.reach = Influence(self.values, flow).reach
        self.draws = {node.expr: node for node in nodes}
        self.noises: dict[Expr, frozenset[Stochastic]] = {}  # each new one, and the nodes that it stands for
        self._roots = set(self.values)
        self._reached_twice = {  # for each draw, the terms that more than one of its uses reach
            e: _repeated(self._terms_of(user) for _, user in flow.users.get(e, ())) for e in self.draws
        }
        # Densities, checks and boundary terms refer to these as declared.
        ends = (e for e in flow.order if e.op in (STOCHASTIC, BLACKBOX) or e.loops or e in plan.facts.smoothness.breaks)
        self._fixed = flow.upstream(ends)
        # Rows of opposite signs may be there to cancel each other's noise, as in a hedge.
        self._hedges = sum(1 << k for k, term in enumerate(self.terms) if _has_both_signs(term.weight))

    def run(self) -> list[Term]:
        new, affine = dict[Expr, Expr](), dict[Expr, Affine]()
        for e in self.flow.order:
            with derived_from(e):
                if e in self._fixed:
                    new[e] = e
                    affine |= {e: affine_draw(self.draws[e])} if e in self.draws else {}
                    continue
                args = [new[x] for x in e.args]
                image = self._image(e, args, {i: affine[x] for i, x in enumerate(e.args) if x in affine})
                affine |= {} if image is None else {e: image}
                new[e] = self._drawn(e, image) if image and image.tied and image.is_projected else e.with_args(args)
        return [replace(t, expr=new.get(t.expr, t.expr), weight=new.get(t.weight, t.weight)) for t in self.terms]

    def _image(self, e: Expr, args: list[Expr], affine: dict[int, Affine]) -> Affine | None:
        """Return e as an affine function of as many draws as can be, if each element of a term still sees one row."""
        affine = {i: x for i, x in affine.items() if e.op in AFFINE and self._is_only_way(e, i)}
        for chosen in [affine, *({i: affine[i]} for i in reversed(affine) if len(affine) > 1)] if affine else ():
            image = affine_image(e, args, chosen)
            if image is not None and (not image.is_projected or self._keeps_rows_apart(e, image.tied)):
                return image
        return None

    def _terms_of(self, e: Expr) -> int:
        return functools.reduce(operator.or_, self.reach.get(e, {}).values(), 0)

    def _is_only_way(self, e: Expr, i: int) -> bool:
        """Whether argument i reaches the terms that follow e through this use alone."""
        source = e.args[i]
        if source not in self.draws:
            return len(self.flow.users[source]) == 1 and source not in self._roots
        return not self._reached_twice[source] & self._terms_of(e)

    def _keeps_rows_apart(self, e: Expr, tied: frozenset[int]) -> bool:
        """Whether each element of each term depends on e at one index of each tied axis."""
        regions = self.reach.get(e, {})
        is_linked = all(tied <= {link.axis for link in region if not link.later} for region in regions)
        return not tied or (is_linked and not _repeated(regions.values()) and not self._terms_of(e) & self._hedges)

    def _drawn(self, e: Expr, x: Affine) -> Expr:
        name = f"local draw {len(self.noises)}"
        noise = STOCHASTIC.make(Noise((name,), next(iter(x.nodes)).key).normal(e.shape, e.dtype), attr=(name,))
        self.noises[noise] = x.nodes
        return x.mean + x.slope * _spread(x.base_variance) * noise


def _repeated(bit_sets: Iterable[int]) -> int:
    """Return the bits that are in more than one of the sets."""
    once = twice = 0
    for bits in bit_sets:
        once, twice = once | bits, twice | once & bits
    return twice


def _has_both_signs(weight: Expr) -> bool:
    return weight.op is CONSTANT and bool((value_of(weight) > 0).any() and (value_of(weight) < 0).any())
