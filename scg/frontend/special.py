"""The functions of `scipy.special` that are written in terms of primitives."""

import math

import numpy as np
from scipy import special

from scg.frontend.operands import promoting
from scg.ir.decompose.formulas import Formula, smooth
from scg.ir.expr import Array
from scg.ir.ops import elementwise as ew
from scg.ir.ops import special as sp
from scg.ir.ops.elementwise import absorbing_mul, exclude, outcome_mul, where
from scg.ir.protocol import HANDLERS


def _relative_entropy(x: Array, y: Array) -> Array:
    return -exclude((x < 0) | (y < 0), outcome_mul(x, np.log(y) - np.log(x)))


@smooth
def _huber(delta: Array, r: Array) -> Array:
    return where(np.abs(r) <= delta, 0.5 * r * r, delta * (np.abs(r) - 0.5 * delta))


def _pseudo_huber(delta: Array, r: Array) -> Array:
    return absorbing_mul(delta, r * r / (delta + np.hypot(delta, r)))


@smooth
def _box_cox(x: Array, log_x: Array, power: Array) -> Array:
    at_zero = where(power > 0, (x**power - 1) / power, log_x)
    return where(x == 0, at_zero, log_x * sp.exprel(power * log_x))


@smooth
def _reciprocal_gamma(x: Array) -> Array:
    """Return 1 / Γ(x). Below ½ it uses the reflection formula, which passes smoothly through 0 at Γ's poles."""
    pole = np.rint(x)
    sine = np.sin(math.pi * (x - pole)) * (1 - 2 * (pole % 2))
    return where(x < 0.5, absorbing_mul(sine, sp.gamma(1 - x)) / math.pi, 1 / sp.gamma(x))


_FORMULAS: dict[np.ufunc, Formula] = {
    special.expm1: np.expm1,
    special.log1p: np.log1p,
    special.cbrt: np.cbrt,
    special.exp2: np.exp2,
    special.exp10: lambda x: 10.0**x,
    special.cosm1: lambda x: -ew.versine(x),
    special.logit: lambda p: np.log(p) - np.log1p(-p),
    special.log_expit: lambda x: -ew.softplus(-x),
    special.erfcinv: lambda x: -math.sqrt(0.5) * sp.ndtri(0.5 * x),
    special.rgamma: _reciprocal_gamma,
    special.loggamma: lambda x: where(x < 0, np.nan, sp.gammaln(x)),
    special.xlogy: lambda x, y: absorbing_mul(x, np.log(y)),
    special.xlog1py: lambda x, y: absorbing_mul(x, np.log1p(y)),
    special.entr: lambda x: exclude(x < 0, -outcome_mul(x, np.log(x))),
    special.rel_entr: _relative_entropy,
    special.kl_div: lambda x, y: _relative_entropy(x, y) - x + y,
    special.huber: lambda delta, r: -exclude(delta < 0, -_huber(delta, r)),
    special.pseudo_huber: lambda delta, r: -exclude(delta < 0, -_pseudo_huber(delta, r)),
    special.boxcox: lambda x, power: _box_cox(x, np.log(x), power),
    special.boxcox1p: lambda x, power: _box_cox(1 + x, np.log1p(x), power),
    special.chdtr: lambda df, x: sp.gammainc(0.5 * df, 0.5 * x),
    special.chdtrc: lambda df, x: sp.gammaincc(0.5 * df, 0.5 * x),
    special.pdtr: lambda k, rate: sp.gammaincc(np.floor(k) + 1, rate),
    special.pdtrc: lambda k, rate: sp.gammainc(np.floor(k) + 1, rate),
}
HANDLERS.update({ufunc: promoting("f", formula) for ufunc, formula in _FORMULAS.items()})
