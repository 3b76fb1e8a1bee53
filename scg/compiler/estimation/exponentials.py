"""Arrays of the form factor · exp(affine in a normal draw), whose means are those of a log-normal.

A hierarchical prior has them, in its scale exp(u) and the powers of that.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from scg.compiler.estimation.moments import TRANSPARENT, Affine
from scg.ir.expr import Expr, constant
from scg.ir.interval import POSITIVE
from scg.ir.ops import elementwise as ew
from scg.ir.ops.markers import CHECKED
from scg.ir.ops.scales import PRESUMED
from scg.ir.ops.shapes import broadcast, scalar_of

NONLINEAR = (ew.exp, ew.log, ew.divide, CHECKED)  # the operations that they add to the linear ones


class Exponential(NamedTuple):
    """factor · exp(exponent), where the factor does not depend on the draw."""

    factor: Expr
    exponent: Affine

    @property
    def mean(self) -> Expr:
        return self.factor * np.exp(self.exponent.mean + 0.5 * self.exponent.variance)

    def power(self, number: float) -> "Exponential":
        x = self.exponent
        return Exponential(self.factor**number, x._replace(mean=number * x.mean, slope=number * x.slope))


def exponential_image(e: Expr, args: Mapping[int, Affine | Exponential]) -> Affine | Exponential | None:
    """Return the form of e, given those of all its arguments that depend on the draw. None if it has neither."""
    x, y = args.get(0), args.get(1)
    if e.op is ew.exp and isinstance(x, Affine):
        return Exponential(constant(1, e.dtype), x)
    if not all(isinstance(arg, Exponential) for arg in args.values()):
        return None
    if isinstance(x, Exponential) and len(args) == 1:
        is_positive = scalar_of(x.factor) == 1
        if e.op in (*TRANSPARENT, PRESUMED) or (e.op is CHECKED and is_positive and POSITIVE.within(e.attr.domain)):
            return x
        if e.op is ew.log and is_positive:
            mean, tied = broadcast(x.exponent.mean, e.shape), frozenset(range(e.ndim))  # Products lose track of these.
            return x.exponent._replace(mean=mean, tied=tied, covariance_root=None)
        if e.op is ew.power and scalar_of(e.args[1]) == 2:
            return x.power(2)
    if e.op not in (ew.multiply, ew.divide):
        return None
    factor = e.with_args([own.factor if isinstance(own, Exponential) else arg for own, arg in zip((x, y), e.args)])
    y = y.power(-1) if isinstance(y, Exponential) and e.op is ew.divide else y
    first, *others = (own.exponent for own in (x, y) if isinstance(own, Exponential))
    for other in others:
        if other.base is not first.base:
            return None
        first = first._replace(mean=first.mean + other.mean, slope=first.slope + other.slope)
    return Exponential(factor, first)
