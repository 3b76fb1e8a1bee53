"""The mean and the variance of arrays that are affine in some draws, given everything else."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from scg.distributions.base import Distribution, family
from scg.distributions.bounded import Uniform
from scg.distributions.counts import Binomial, Geometric, Multinomial, NegativeBinomial, Poisson
from scg.distributions.discrete import Bernoulli, OneHotCategorical
from scg.distributions.gamma import Beta, Dirichlet, Gamma
from scg.distributions.location_scale import Gumbel, Laplace, Logistic, Normal
from scg.distributions.multivariate_normal import MultivariateNormal
from scg.distributions.positive import Exponential, HalfNormal, LogNormal
from scg.graph.declarations import Stochastic
from scg.ir.expr import Expr, constant
from scg.ir.ops import elementwise as ew
from scg.ir.ops.lookup import GATHER
from scg.ir.ops.markers import FOR_ANALYSIS_ONLY, UNDOING
from scg.ir.ops.reductions import MATMUL, SUM
from scg.ir.ops.shapes import BROADCAST, RESHAPE, SLICE, TRANSPOSE, broadcast, scalar_of

TRANSPARENT = (*FOR_ANALYSIS_ONLY, UNDOING)  # markers that change no moment
ADDITIVE = (ew.add, ew.subtract, ew.where)  # linear in all their float arguments at once
_SCALING = (ew.negative, ew.multiply, ew.absorbing_mul, ew.divide, ew.CAST)
_MOVING = (RESHAPE, TRANSPOSE, SLICE, BROADCAST, GATHER)
AFFINE = frozenset([*TRANSPARENT, *ADDITIVE, *_SCALING, *_MOVING, SUM, MATMUL])  # what moments can pass
_SYMMETRIC = (Normal, Laplace, Logistic, MultivariateNormal)
_LIGHT_TAILED = (
    *_SYMMETRIC, Gumbel, Uniform, Exponential, HalfNormal, LogNormal, Gamma, Beta, Dirichlet,
    Bernoulli, OneHotCategorical, Poisson, Binomial, Geometric, NegativeBinomial, Multinomial,
)  # fmt: skip


def has_moments(distribution: Distribution) -> bool:
    """Whether its mean and variance have closed forms, and are finite for all valid arguments."""
    return family(distribution) in _LIGHT_TAILED and not distribution.is_users_own


def is_gaussian(distribution: Distribution) -> bool:
    return family(distribution) in (Normal, MultivariateNormal) and has_moments(distribution)


def mean_of(distribution: Any, draw: Expr) -> Expr:
    """Return the mean of a draw from a distribution that `has_moments`, in the draw's shape."""
    mean = distribution.loc if family(distribution) in _SYMMETRIC else distribution.mean
    return broadcast(ew.cast(ew.as_expr(mean), draw.context.dtype), draw.shape)


class Affine(NamedTuple):
    """An array that equals `mean` + `slope` · (`base` − its mean), element by element.

    Attributes:
        mean: In the array's shape.
        slope: Broadcasts to that shape, as `base` and `base_variance` do.
        base: The draw, or the last operation on the way from it that moved or combined elements.
        base_variance: Of each element of the base.
        nodes: The draws that it is affine in. Nothing else in it may depend on them.
        tied: The axes along which elements may be dependent. Those that differ only on other axes are independent.
        is_projected: Whether a matrix product, a sum or a look-up has made each element its own mix of the draws.
        covariance_root: For a multivariate normal vector as it was drawn, L such that its covariance is L Lᵀ.
    """

    mean: Expr
    slope: Expr
    base: Expr
    base_variance: Expr
    nodes: frozenset[Stochastic]
    tied: frozenset[int]
    is_projected: bool = False
    covariance_root: Expr | None = None

    @property
    def variance(self) -> Expr:
        return self.base_variance if scalar_of(self.slope) == 1 else self.slope * self.slope * self.base_variance


def affine_draw(node: Stochastic) -> Affine:
    """Return the moments of a draw from a distribution that `has_moments`."""
    d: Any = node.distribution
    e, root = node.expr, None
    if family(d) is MultivariateNormal and e.ndim == 1:
        root = ew.cast(ew.as_expr(d.scale_tril), e.dtype)
    variance = ew.cast(ew.as_expr(d.variance), e.dtype)
    tied = frozenset(range(node.log_prob.ndim, e.ndim))
    return Affine(mean_of(d, e), constant(1, e.dtype), e, variance, frozenset([node]), tied, False, root)


def affine_image(e: Expr, args: Sequence[Expr], affine: Mapping[int, Affine]) -> Affine | None:
    """Return the moments of e's operation on `args`, of which some are `affine`. None if they do not follow simply."""
    is_affine = e.op in (ADDITIVE if len(affine) > 1 else AFFINE) and all(e.op.is_linear(e, i) for i in affine)
    if not (is_affine and e.size):
        return None
    mean = e.with_args([affine[i].mean if i in affine else x for i, x in enumerate(args)])
    (i, x), *_ = affine.items()
    if e.op in TRANSPARENT:
        return x._replace(mean=mean)
    tied = frozenset(b for k, own in affine.items() for b in _tied_axes(e, k, own.tied))
    if e.op in ADDITIVE or e.op in _SCALING:
        return _elementwise(e.with_args(args), mean, affine, tied)
    variance = _variance_after(e, args, i, x)
    if variance is None:
        return None
    is_projected = x.is_projected or e.op in (MATMUL, SUM, GATHER)
    root = x.covariance_root if e.op is RESHAPE else None
    return Affine(mean, constant(1, e.dtype), e, variance, x.nodes, tied, is_projected, root)


def _elementwise(e: Any, mean: Expr, affine: Mapping[int, Affine], tied: frozenset[int]) -> Affine | None:
    parts = [x._replace(slope=ew.cast(e.op.times_derivative(e, i, x.slope, False), e.dtype)) for i, x in affine.items()]
    first, last = parts[0], parts[-1]
    if first.base is last.base and (len(parts) > 1 or e.op is not ew.where):
        slope = first.slope if len(parts) == 1 else first.slope + last.slope
        return first._replace(mean=mean, slope=slope, tied=tied, covariance_root=None)
    if len(parts) > 1 and not first.nodes.isdisjoint(last.nodes):
        return None
    if e.op is ew.where:  # A slope of 0 would not hide a NaN in the branch that is not taken.
        variance = ew.where(e.args[0], *(affine[i].variance if i in affine else constant(0, e.dtype) for i in (1, 2)))
    else:
        variance = first.variance + last.variance
    is_projected = first.is_projected or last.is_projected
    return Affine(mean, constant(1, e.dtype), e, variance, first.nodes | last.nodes, tied, is_projected)


def _variance_after(e: Expr, args: Sequence[Expr], i: int, x: Affine) -> Expr | None:
    """Return the variances after an operation that moves or sums elements, or None if it sums dependent ones."""
    variance, ndim = broadcast(x.variance, args[i].shape), args[i].ndim
    if e.op in _MOVING:
        return e.with_args([variance, *args[1:]])
    if e.op is SUM:
        return e.with_args([variance]) if x.tied.isdisjoint(a % ndim for a in e.attr) else None
    other, root, contracted = args[1 - i], x.covariance_root, ndim - 1 - i
    if contracted not in x.tied:
        return other * other @ variance if i else variance @ (other * other)
    if root is None or args[i].shape[contracted] != args[i].size:
        return None
    return np.square(other @ root if i else root.mT @ other).sum(-1 if i else -2, keepdims=True)


def _tied_axes(e: Expr, i: int, tied: frozenset[int]) -> set[int]:
    """Return the axes of the result along which its elements may depend on the same draws through argument i."""
    kept, axes = e.op.axes(e, i), {b for b, size in enumerate(e.shape) if size != 1}
    if e.op is GATHER:  # Any two places may look up the same entry.
        axes -= {b for a, b in kept.items() if a not in tied and e.args[1].shape[b] == 1}
    elif e.op in (RESHAPE, SLICE) and tied.issubset(kept):  # The other axes are only regrouped or thinned.
        axes &= {kept[a] for a in tied}
    else:
        axes -= {b for a, b in kept.items() if a not in tied}
    return axes
