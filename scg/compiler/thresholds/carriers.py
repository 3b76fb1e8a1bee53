"""The scalar that a jump is solved for, with its distribution given all other noise."""

import functools
import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import special

from scg.compiler.thresholds import algebra, indices
from scg.compiler.thresholds.dependence import NONE
from scg.compiler.thresholds.formulas import Element, Formulas, Unsolvable
from scg.compiler.transforms.batch import for_each_value
from scg.distributions.base import family, is_infinite
from scg.distributions.location_scale import Normal
from scg.distributions.multivariate_normal import MultivariateNormal
from scg.errors import GraphError
from scg.graph.declarations import Stochastic
from scg.ir.expr import Array, Expr, Shape, constant, rewrite, topological_order
from scg.ir.ops import elementwise as ew
from scg.ir.ops.markers import NAMED, detach, placeholder
from scg.ir.ops.reductions import CUMSUM, MATMUL, SUM
from scg.ir.ops.shapes import ASSEMBLE, broadcast, full

_MOST_DIRECTIONS, _MOST_RANDOM_DIRECTIONS = 512, 16  # of a Gaussian draw whose Jacobian is formed; and for each sample
_MOST_JACOBIAN = 2**22  # elements


class Carrier:
    """A scalar function of one draw. `variable` stands for it in formulas.

    Attributes:
        sampled: The formula of its value in the sample.
    """

    def __init__(self, formulas: Formulas, node: Stochastic, sampled: Expr) -> None:
        self.formulas, self.node, self.sampled = formulas, node, sampled
        self.variable = formulas.variable(sampled.dtype)

    def isolate(self, formulas: Sequence[Expr]) -> list[Expr]:
        """Return the formulas as functions of `variable`, whose leaves stay fixed as it moves."""
        raise NotImplementedError

    def cdf(self, point: Expr) -> Expr:
        """Return the formula of P(variable ≤ point), with its derivative at fixed noise."""
        raise NotImplementedError

    def density(self, point: Expr) -> Expr:
        raise NotImplementedError

    def can_be(self, point: Expr) -> Expr:
        """Return whether the draw is made at all, and the point lies inside its support."""
        tests = [ew.absolute(point) < np.inf, *(x > 0 for x in self.margins_to_ends(point))]
        return functools.reduce(ew.bitwise_and, [*tests, *self.conditions])

    @property
    def conditions(self) -> list[Expr]:
        """Formulas that all hold where the draw is made."""
        return []

    @property
    def interior(self) -> Expr:
        """Any point inside the support. It reads no noise of the carrier's own."""
        return constant(0, self.sampled.dtype)

    @property
    def spread(self) -> Expr:
        """Roughly, how far its values lie apart."""
        raise NotImplementedError

    def margins_to_ends(self, point: Expr) -> list[Expr]:
        """Return how far the point lies within each finite end of the support."""
        return []

    @property
    def dispersions(self) -> list[Expr]:
        """Formulas of which one is zero if the carrier is a point mass."""
        raise NotImplementedError

    @property
    def orientation(self) -> Array:
        """1 or −1, such that all carriers of one kind agree on which side of a surface is the upper one."""
        return 1.0


class Coordinate(Carrier):
    """One element of a draw, whose distribution is the node's own."""

    def __init__(self, formulas: Formulas, node: Stochastic, leaf: Expr, mask: np.ndarray) -> None:
        super().__init__(formulas, node, leaf)
        element = formulas.meanings[leaf]
        assert isinstance(element, Element)
        self.element, self.mask = element, mask
        self.position = formulas.latest(leaf, node)  # among the node's elements at all steps

    def isolate(self, formulas: Sequence[Expr]) -> list[Expr]:
        def expansion(leaf: Expr) -> Expr | None:
            latest, meaning = self.formulas.latest(leaf, self.node), self.formulas.meanings[leaf]
            if not (isinstance(meaning, Element) and meaning.expr is self.node.expr):
                return (
                    self.formulas.expanded(leaf, self.node) if ((latest >= self.position) & self.mask).any() else None
                )
            per_step = self.node.expr.size
            if reads_itself and ((latest // per_step > self.position // per_step) & self.mask).any():
                raise Unsolvable("it reaches later steps")
            is_same = latest == self.position
            if not (is_same & self.mask).any():
                return None
            if (is_same | ~self.mask).all():
                return self.variable
            others[leaf] = self.formulas.variable(leaf.dtype)
            return ew.where(self.formulas.static(is_same), self.variable, others[leaf])

        reads_itself = self.formulas.dependence(self.node).reaches(self.node.expr.args[0])  # by way of a carry
        others: dict[Expr, Expr] = {}  # for each leaf that is the carrier only in part, a name for the rest
        isolated = self.formulas.expand(formulas, expansion)
        return rewrite(isolated, replaced={rest: leaf for leaf, rest in others.items()})

    def _of(self, e: Array) -> Expr:
        """Return the formula for the same element of an array of the node's."""
        return self.formulas.leaf(self.element.of(ew.cast(ew.as_expr(e), self.sampled.dtype)))

    @cached_property
    def has_cdf(self) -> bool:
        try:
            return self._cdf is not None
        except (GraphError, Unsolvable):
            return False

    @cached_property
    def _cdf(self) -> Expr:
        return self.isolate([self._of(self.node.distribution.plain_tail(self.node.expr, upper=False, log=False))])[0]

    def cdf(self, point: Expr) -> Expr:
        return algebra.substitute(self._cdf, self.variable, point)

    @cached_property
    def log_density(self) -> Expr:
        """Raises `Unsolvable` if the density is no elementwise formula."""
        return self.isolate([self._of(self.node.log_prob)])[0]

    def density(self, point: Expr) -> Expr:
        return ew.exp(algebra.substitute(self.log_density, self.variable, point))

    @property
    def dispersions(self) -> list[Expr]:
        scales = [self._of(x) for x in self.node.distribution.dispersions if np.ndim(x) <= self.node.expr.ndim]
        low, high = self._ends
        return scales if low is None or high is None else [*scales, high - low]

    @cached_property
    def _ends(self) -> list[Expr | None]:
        return [None if is_infinite(x) else self._of(x) for x in self.node.distribution.bounds()]

    def margins_to_ends(self, point: Expr) -> list[Expr]:
        low, high = self._ends
        return [*([] if low is None else [point - low]), *([] if high is None else [high - point])]

    @property
    def conditions(self) -> list[Expr]:
        return [self.formulas.leaf(self.element.of(x.active)) for x in self.node.scope if x.active is not None]

    @property
    def interior(self) -> Expr:
        low, high = self._ends
        if low is None:
            return super().interior if high is None else high - 1
        return low + 1 if high is None else 0.5 * (low + high)

    @property
    def spread(self) -> Expr:
        return self.dispersions[-1] if self.dispersions else constant(1, self.sampled.dtype)


class GaussianDraw:
    """A normal or multivariate normal node outside loops, and the expressions that are affine in it."""

    def __init__(self, formulas: Formulas, node: Stochastic) -> None:
        self.formulas, self.node, self.reaches = formulas, node, formulas.dependence(node).reaches
        self._direction = placeholder(node.expr.shape, node.expr.dtype, node.expr.context)
        self._tangents: dict[Expr, Expr | None] = {node.expr: self._direction}
        self.jacobian = functools.cache(self._jacobian)

    @staticmethod
    def suits(node: Stochastic) -> bool:
        is_gaussian = family(node.distribution) in (Normal, MultivariateNormal)
        is_plain = not (node.scope or node.distribution.is_users_own)
        return is_gaussian and is_plain and 1 < node.expr.size <= _MOST_DIRECTIONS

    def is_linear_form(self, e: Expr) -> bool:
        """Whether e is the draw itself, or sums many of its elements, and has a Jacobian that is cheap enough."""
        if e is not self.node.expr and (e.op not in (SUM, CUMSUM, MATMUL) or self._tangent(e) is None):
            return False
        size, graph = self.node.expr.size, self.formulas.graph
        is_random = any(x in graph.random for x in topological_order([self.jacobian(e)], lambda x: x.args))
        return size * e.size <= _MOST_JACOBIAN and (size <= _MOST_RANDOM_DIRECTIONS or not is_random)

    def mean(self, e: Expr) -> Expr:
        loc = broadcast(ew.cast(ew.as_expr(self.node.distribution.loc), e.dtype), self.node.expr.shape)  # type: ignore[attr-defined]
        return rewrite([e], replaced=self._unreached(e) | {self.node.expr: loc})[0]

    def _unreached(self, e: Expr) -> dict[Expr, Expr]:
        parts = topological_order([e], lambda x: x.args if self.reaches(x) and x is not self.node.expr else ())
        return {x: x for x in parts if not self.reaches(x)}

    def _jacobian(self, e: Expr) -> Expr:
        """Return e's derivative in each of the draw's standard normal numbers, on a leading axis."""
        d: Array = self.node.distribution
        draw, tangent = self.node.expr, self._tangent(e)
        assert tangent is not None
        unit = constant(np.eye(draw.size).reshape(draw.size, *draw.shape), draw.dtype)
        directions = ew.as_expr((unit[..., None, :] @ d.scale_tril.mT)[..., 0, :] if d.event_shape else unit * d.scale)
        moved = algebra.holding(tangent, [self._direction])
        (found,) = for_each_value([tangent], self._direction, ew.cast(directions, e.dtype), lambda x: x not in moved)
        return broadcast(found, (draw.size, *e.shape))

    def _tangent(self, root: Expr) -> Expr | None:
        """Return the linear part of an expression, applied to `_direction`. None if it is not affine in the draw."""
        known = self._tangents
        for e in topological_order([root], lambda e: [] if e in known else list(filter(self.reaches, e.args))):
            if e in known:
                continue
            parts = [known[arg] for arg in e.args if self.reaches(arg)]
            is_sum = e.op in (ew.add, ew.subtract) or e.op is ASSEMBLE
            is_map = e.op in (ew.negative, NAMED, SUM, CUMSUM, ew.multiply, MATMUL) or indices.only_moves(e)
            is_map |= e.op is ew.divide and not self.reaches(e.args[1])
            if e.loops or any(x is None for x in parts) or not (is_sum or (is_map and len(parts) == 1)):
                known[e] = None
            else:
                args = (known[x] if self.reaches(x) else full(x.shape, 0, x.dtype) if is_sum else x for x in e.args)
                known[e] = parts[0] if e.op is NAMED else e.with_args(list(args))  # type: ignore[arg-type]
        return known[root]


class Projection(Carrier):
    """An affine function of a Gaussian draw, which is Gaussian itself.

    As it moves, the draw moves along its regression on it. So all the elements that it sums are integrated out.
    """

    def __init__(self, draw: GaussianDraw, sampled: Expr, shape: Shape) -> None:
        super().__init__(draw.formulas, draw.node, sampled)
        self.draw, self._rank = draw, len(shape)
        self.moves_others = False  # whether an isolated formula reads the draw in other ways too
        self.is_conditional = False  # whether `cdf` must hold the rest of the noise fixed even so
        self._jacobian = self._jacobian_of(sampled)
        self._variance = self._total(self._jacobian * self._jacobian)
        self._scale = ew.sqrt(self._variance)
        means = {x: self.formulas.leaf(e.of(draw.mean(e.expr))) for x, e in self.forms(draw, sampled).items()}
        self._mean = rewrite([sampled], replaced=means)[0]

    @staticmethod
    def forms(draw: GaussianDraw, formula: Expr) -> dict[Expr, Element]:
        """Return the formula's leaves that the draw reaches."""
        meanings = {leaf: draw.formulas.meanings[leaf] for leaf in draw.formulas.leaves(formula)}
        return {leaf: x for leaf, x in meanings.items() if isinstance(x, Element) and draw.reaches(x.expr)}

    def _jacobian_of(self, formula: Expr) -> Expr:
        numbers = indices.along(self.node.expr.size, -self._rank - 1)
        forms = self.forms(self.draw, formula).items()
        tangents = {
            leaf: self.formulas.leaf(Element(self.draw.jacobian(x.expr), (numbers, *x.index))) for leaf, x in forms
        }
        return algebra.tangent(formula, tangents)

    def _total(self, formula: Expr) -> Expr:
        """Return the leaf for the sum of a formula over the draw's standard normal numbers."""
        return self.formulas.array(self.formulas.emit(formula).sum(0))

    def isolate(self, formulas: Sequence[Expr]) -> list[Expr]:
        def expansion(leaf: Expr) -> Expr | None:
            meaning = self.formulas.meanings[leaf]
            is_form = isinstance(meaning, Element) and self.draw.is_linear_form(meaning.expr)
            return (
                None
                if is_form or (self.formulas.latest(leaf, self.node) == NONE).all()
                else self.formulas.expanded(leaf)
            )

        isolated = rewrite(self.formulas.expand(formulas, expansion), replaced={self.sampled: self.variable})
        forms = dict.fromkeys(leaf for formula in isolated for leaf in self.forms(self.draw, formula))
        self.moves_others |= bool(forms)
        shift = (self.variable - self.sampled) / self._variance
        moved = {leaf: leaf + self._total(self._jacobian_of(leaf) * self._jacobian) * shift for leaf in forms}
        return rewrite(isolated, replaced=moved)

    def cdf(self, point: Expr) -> Expr:
        if not (self.moves_others or self.is_conditional):
            return special.ndtr((point - self._mean) / self._scale)
        # Its direction may turn. Given the noise at right angles to it, its scale is that along the old direction.
        offset, scale = self.sampled - self._mean, detach(self._scale)
        along = self._total(self._jacobian * detach(self._jacobian)) / scale
        across = offset - detach(offset / scale) * along
        return special.ndtr((point - self._mean - (across - detach(across))) / along)

    def density(self, point: Expr) -> Expr:
        return np.exp(-0.5 * np.square((point - self._mean) / self._scale)) / (math.sqrt(2 * math.pi) * self._scale)

    def can_be(self, point: Expr) -> Expr:
        return super().can_be(point) & (self._variance > 0)

    @property
    def dispersions(self) -> list[Expr]:
        return [self._variance]

    @property
    def spread(self) -> Expr:
        return self._scale

    @property
    def direction(self) -> Expr:
        return self._jacobian

    @cached_property
    def orientation(self) -> Array:
        size = self.node.expr.size
        generic = constant(np.random.default_rng(0).uniform(1, 2, size), self.sampled.dtype)
        weights = self.formulas.leaf(Element(generic, (indices.along(size, -self._rank - 1),)))
        return ew.where(self._total(self._jacobian * weights) < 0, constant(-1, generic.dtype), 1)
