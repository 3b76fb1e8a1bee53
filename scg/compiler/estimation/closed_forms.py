"""Replaces cost terms by their means over a pathwise draw, where those have a closed form (Rao-Blackwellisation).

Terms often cancel each other's noise, as a control variate that the user wrote does. So a draw is integrated out of
all its terms or of none. The exception is a variational guide, whose log-densities give an analytic KL divergence.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from scg.compiler.analysis.terms import Term, unstacked
from scg.compiler.estimation.counterfactuals import Ancestry
from scg.compiler.estimation.exponentials import NONLINEAR, Exponential, exponential_image
from scg.compiler.estimation.moments import ADDITIVE, Affine, affine_draw, affine_image, has_moments, is_gaussian
from scg.compiler.estimation.plan import ClosedForm, Plan, own_terms
from scg.distributions.base import Distribution, is_infinite
from scg.distributions.degenerate import may_vanish
from scg.distributions.divergence import kl
from scg.errors import GraphError
from scg.graph.declarations import Stochastic
from scg.graph.frozen import members
from scg.ir.expr import Array, Expr, derived_from, rewrite, topological_order
from scg.ir.ops import elementwise as ew
from scg.ir.ops.loops import STACK
from scg.ir.ops.markers import LOG_DENSITY
from scg.ir.ops.shapes import ASSEMBLE, RESHAPE, broadcast, scalar_of

_PRODUCTS = (ew.multiply, ew.absorbing_mul)


def use_closed_forms(plan: Plan, also_guides: Collection[Stochastic] = ()) -> Plan:
    """Integrate the draws out, last one first. Those of `also_guides` leave each term that allows it."""
    nodes = [node for node in plan.rewritable if has_moments(node.distribution) and node.expr.size]
    if not nodes:
        return plan
    integrator, terms, found = _Integrator(plan, nodes), list(plan.terms), list(plan.closed_forms)
    reaching = integrator.terms_by_node(terms)
    own = own_terms(plan.facts.terms, nodes)
    for node in reversed(nodes):
        with derived_from(node.expr):
            reached = {k: terms[k] for k in members(reaching.get(node, 0), range(len(terms)))}
            for k, exact in integrator.means(node, reached, bool(own[node]), node in also_guides).items():
                found.append(ClosedForm(node, terms[k], exact))
                terms[k] = exact
    return replace(plan, rewritten_terms=terms, closed_forms=found) if len(found) > len(plan.closed_forms) else plan


class _Integrator:
    """Finds the mean of a term over one draw, given all that was drawn before it or beside it."""

    def __init__(self, plan: Plan, nodes: list[Stochastic]) -> None:
        graph = plan.request.graph
        self.ancestry, self.densities = Ancestry(nodes, graph.flow.users), graph.context.densities
        self._after_breaks = graph.flow.downstream(plan.facts.smoothness.solved)  # which have boundary terms
        self._patience = 10 * len(graph.flow.order) + 1000  # visits; keeps compile time linear

    def terms_by_node(self, terms: list[Term]) -> dict[Stochastic, int]:
        """Return the terms that each node reaches, as bits."""
        found: dict[Stochastic, int] = {}
        for k, term in enumerate(terms):
            for node in self.ancestry.nodes(self.ancestry(term.value)) if self._patience > 0 else ():
                found[node] = found.get(node, 0) | 1 << k
                self._patience -= 1
        return found if self._patience > 0 else {}

    def means(self, node: Stochastic, terms: dict[int, Term], is_guide: bool, any_term: bool) -> dict[int, Term]:
        """Return the means of those of the node's terms that are to be replaced."""
        found, is_whole = dict[int, Term](), True
        for k, term in terms.items():
            if self._depends(term.value, node):
                exact = self._term_mean(node, term, is_guide)
                is_whole &= exact is not None and not self._depends(exact.value, node)
                if not (is_whole or is_guide or any_term):
                    return {}
                found |= {} if exact is None else {k: exact}
        if is_whole or any_term:
            return found
        densities = {k: unstacked(terms[k].expr) for k in found if unstacked(terms[k].expr).op is LOG_DENSITY}
        # Alone, the entropy would only make the value noisier.
        return {k: found[k] for k in densities} if any(e is not node.log_prob for e in densities.values()) else {}

    def _depends(self, e: Expr, node: Stochastic) -> bool:
        """Whether e depends on the draw. Within its loop, that is on the draw of the same step."""
        return bool(self.ancestry(e) & self.ancestry.bits[node.name])

    def _term_mean(self, node: Stochastic, term: Term, is_guide: bool) -> Term | None:
        loops, inner = list[Expr](), term.expr
        while node.scope and inner.op in (STACK, RESHAPE):
            loops += inner.args[:-1]
            inner = inner.args[-1]
        if node.scope:  # The mean is taken at each step, given the carry.
            masks = {frame.active for frame in node.scope}
            in_its_loops = list(map(id, loops)) == [id(frame.loop) for frame in node.scope]
            if not (in_its_loops and term.factors <= masks and self._depends(inner, node)):
                return None
        elif self._depends(term.weight, node):
            mean = self._symbolic_mean(node, term.value, is_guide)
            return None if mean is None else Term(mean, broadcast(ew.cast(ew.as_expr(1.0), mean.dtype), mean.shape))
        # A cross-entropy comes second. It is a difference of two terms, which are infinite at a scale of 0.
        mean = None if inner is node.log_prob else self._symbolic_mean(node, inner, is_guide)
        mean = self._density_mean(node, inner, is_guide) if mean is None else mean
        if mean is None:
            return None
        return replace(term, expr=rewrite([term.expr], replaced={inner: mean} | {x: x for x in loops})[0])

    def _density_mean(self, node: Stochastic, e: Expr, is_guide: bool) -> Expr | None:
        """Return the mean of a log-density at the draw, which is minus a cross-entropy."""
        q, (p, point) = node.distribution, self.densities.get(e, (None, None))
        # The record of densities does not follow a loop whose horizon grows, and results must not change then.
        if e is not node.log_prob and (point is not node.expr or any(x.loop.attr.horizon for x in node.scope)):
            return None
        if e in self._after_breaks or not (e is node.log_prob or _has_a_finite_kl(q, p, is_guide)):
            return None
        try:
            mean = -q.entropy() if p is None or e is node.log_prob else -(kl(q, p) + q.entropy())
            mean = broadcast(ew.cast(ew.as_expr(mean), e.dtype), e.shape)
        except GraphError:
            return None
        return None if self._depends(mean, node) else LOG_DENSITY.make(mean, context=e.context)

    def _symbolic_mean(self, node: Stochastic, root: Expr, is_guide: bool) -> Expr | None:
        """Return the mean of a polynomial of degree 2 in the draw. For a normal guide it may hold exponentials too."""
        allowed = NONLINEAR if is_guide and is_gaussian(node.distribution) else ()

        def inputs(e: Expr) -> dict[int, Expr]:
            dependent = {i: x for i, x in enumerate(e.args) if self._depends(x, node)}
            is_known = e.op in allowed or _is_square(e) or all(e.op.is_linear(e, i) for i in dependent)
            return dependent if is_known else {}

        if self._patience < 0:
            return None
        order = topological_order([root], lambda e: list(inputs(e).values()))
        self._patience -= len(order) + max(len(e.args) for e in order)
        forms, means = dict[Expr, Affine | Exponential](), dict[Expr, Expr]()
        for e in order:
            if e is not node.expr and not inputs(e):
                return None
            form = affine_draw(node) if e is node.expr else _form(e, inputs(e), forms)
            mean = _mean(e, forms, means) if form is None else broadcast(form.mean, e.shape)
            if mean is None:
                return None
            means[e] = mean
            forms |= {} if form is None else {e: form}
        return means[root]


def _has_a_finite_kl(q: Distribution, p: Any, is_guide: bool) -> bool:
    """Whether p's support is sure to hold q's, and q has a density. A guide's own term needs that in any case.

    If q can leave p's support, but no sample does, the terms as sampled have the finite mean that the user wants.
    """

    def holds(inner: Array, outer: Array, sign: int) -> bool:
        is_fixed = not (isinstance(inner, Expr) or isinstance(outer, Expr))
        return is_infinite(outer) or (is_fixed and bool(np.all(sign * inner <= sign * outer)))

    is_inside = all(map(holds, q.bounds(), p.bounds(), (-1, 1)))
    return is_inside and (is_guide or not any(may_vanish(x, through_params=True) for x in q.dispersions))


def _is_square(e: Expr) -> bool:
    return e.op is ew.power and scalar_of(e.args[1]) == 2


def _form(e: Expr, inputs: dict[int, Expr], forms: dict[Expr, Affine | Exponential]) -> Affine | Exponential | None:
    """Return e as an affine function of the draw or as the exponential of one, or None."""
    if not all(x in forms for x in inputs.values()):
        return None
    args = {i: forms[x] for i, x in inputs.items()}
    affine = {i: x for i, x in args.items() if isinstance(x, Affine)}
    return (affine_image(e, e.args, affine) if len(affine) == len(args) else None) or exponential_image(e, args)


def _mean(e: Expr, forms: dict[Expr, Affine | Exponential], means: dict[Expr, Expr]) -> Expr | None:
    """Return the mean of a linear operation, or of a product of two affine arrays whose elements move together."""
    factors = [e.args[0]] * 2 if _is_square(e) else [x for x in e.args if x in means]
    of_means = e.with_args([means.get(x, x) for x in e.args])
    is_linear = all(e.op.is_linear(e, i) for i, x in enumerate(e.args) if x in means)
    if is_linear and (len(factors) == 1 or e.op in ADDITIVE or e.op is ASSEMBLE):
        return of_means
    x, y = forms.get(factors[0]), forms.get(factors[-1])
    if (e.op in _PRODUCTS or _is_square(e)) and isinstance(x, Affine) and isinstance(y, Affine) and x.base is y.base:
        return of_means + x.slope * y.slope * x.base_variance
    return None
