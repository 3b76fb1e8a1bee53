"""Derivatives to second order in many digits, and the distributions' formulas to take them of."""

import itertools
from types import SimpleNamespace

import mpmath as mp
import numpy as np

import scg


def _real(function, point):
    try:
        value = mp.mpmathify(function(*point))
    except (ValueError, ZeroDivisionError):
        return mp.nan
    return value if isinstance(value, mp.mpf) else mp.nan


def exact_derivatives(function, point, free):
    """The value, gradient and Hessian in a row: one from above and one from below, or both from inside the domain."""
    with mp.workdps(90):
        point = [mp.mpf(x) for x in point]
        steps = {k: mp.mpf(10) ** -25 * (abs(point[k]) or 1) for k in free}
        known = {}

        def at(*moves):
            key = tuple(sorted(moves))
            if key not in known:
                moved = [x + sum(sign * steps[k] for k, sign in moves if k == j) for j, x in enumerate(point)]
                known[key] = _real(function, moved)
            return known[key]

        sides = {k: [sign for sign in (1, -1) if mp.isfinite(at((k, sign)))] or [1] for k in free}
        rows = []
        for side in (0, -1):
            moves = [(k, sides[k][side]) for k in free]
            size = {move: move[1] * steps[move[0]] for move in moves}
            slopes = [(at(m) - at()) / size[m] for m in moves]
            pairs = itertools.product(moves, moves)
            curves = [(at(m, n) - at(m) - at(n) + at()) / (size[m] * size[n]) for m, n in pairs]
            rows.append([float(x) for x in (at(), *slopes, *curves)])
        return np.array(rows)


def compare(ours, theirs, points, may_refuse=False, fixed=(), rtol=1e-6, atol=1e-9, **settings):
    """That each value and derivative is right, or refused if that is allowed. At a kink, it lies between the sides.

    `settings` has the back end, the dtype and the highest `order` of derivative.
    """
    order, g = settings.get("order", 2), scg.Graph(settings.get("dtype", np.float64))
    names = [str(k) for k in range(len(points[0]))]
    free = [k for k in range(len(names)) if k not in fixed]
    g.cost("c", ours(*(g.param(name, 0.5) for name in names)))
    s = scg.surrogate(g, 1, wrt=[names[k] for k in free], backend=settings.get("backend", "autograd"))
    calls = [
        lambda params: [s.value(params)],
        lambda params: list(s.grad(params).values()),
        lambda params: [x for row in s.hessian(params).values() for x in row.values()],
    ]
    faults = []
    for point in points:
        truths = np.split(exact_derivatives(theirs, point, free), [1, 1 + len(free)], axis=1)
        for derivative, (call, truth) in enumerate(zip(calls[: order + 1], truths)):
            try:
                found = np.array(call(dict(zip(names, map(float, point)))), float)
            except scg.Error as error:
                faults += [] if may_refuse else [f"order {derivative} at {point}: {error}"]
                break
            allowed = (rtol, rtol, 100 * rtol)[derivative] * np.abs(truth).max(0) + atol
            if not np.all((found >= truth.min(0) - allowed) & (found <= truth.max(0) + allowed)):
                faults.append(f"order {derivative} at {point}: {found}, not {truth.tolist()}")
    assert not faults, "\n".join(faults)


def xlogy(x, y):
    return mp.nan if y < 0 else x * mp.log(y) if x else 0


def lower_gamma(a, x):
    return mp.nan if x < 0 else mp.gammainc(a, 0, x, regularized=True)


def upper_gamma(a, x):
    return mp.nan if x < 0 else mp.gammainc(a, x, mp.inf, regularized=True)


def lower_beta(a, b, x):
    return mp.betainc(a, b, 0, x, regularized=True) if 0 <= x <= 1 else mp.nan


def student_cdf(df, t):
    if abs(t) < 1:
        return 0.5 + t * mp.hyp2f1(0.5, (df + 1) / 2, 1.5, -t * t / df) / (mp.sqrt(df) * mp.beta(df / 2, 0.5))
    tail = lower_beta(df / 2, 0.5, df / (df + t * t)) / 2
    return tail if t < 0 else 1 - tail


def expit(x):
    return 1 / (1 + mp.exp(-x))


def _placed(log_density, cdf, sf=None):
    def family(loc, scale):
        return SimpleNamespace(
            log_prob=lambda x: log_density((x - loc) / scale) - mp.log(scale),
            cdf=lambda x: cdf((x - loc) / scale),
            sf=lambda x: sf((x - loc) / scale) if sf else cdf((loc - x) / scale),
            support=(-mp.inf, loc, mp.inf),
        )

    return family


def _within(low, high, log_prob, cdf, sf):
    """Beyond the ends all is NaN, so that derivatives there are one-sided."""
    members = {"log_prob": log_prob, "cdf": cdf, "sf": sf}
    inside = {key: lambda x, f=f: f(x) if low <= x <= high else mp.nan for key, f in members.items()}
    return SimpleNamespace(**inside, support=(low, high))


def whole_line(family):
    """The same with its tails continued beyond the ends, where they have a kink."""

    def continued(*args):
        d = family(*args)
        low, high = d.support
        cdf, sf = (lambda x, f=f: f(min(max(x, low), high)) for f in (d.cdf, d.sf))
        return SimpleNamespace(log_prob=d.log_prob, cdf=cdf, sf=sf, support=d.support)

    return continued


def _surviving(low, high, log_prob, log_sf):
    return _within(low, high, log_prob, lambda x: -mp.expm1(log_sf(x)), lambda x: mp.exp(log_sf(x)))


normal = _placed(lambda z: -z * z / 2 - mp.log(2 * mp.pi) / 2, mp.ncdf)
laplace = _placed(lambda z: -abs(z) - mp.log(2), lambda z: mp.exp(z) / 2 if z < 0 else 1 - mp.exp(-z) / 2)
logistic = _placed(lambda z: mp.log(expit(z) * expit(-z)), expit)
gumbel = _placed(lambda z: -z - mp.exp(-z), lambda z: mp.exp(-mp.exp(-z)), lambda z: -mp.expm1(-mp.exp(-z)))
cauchy = _placed(lambda z: -mp.log(mp.pi * (1 + z * z)), lambda z: mp.atan2(1, -z) / mp.pi)


def student(df, loc, scale):
    peak = mp.loggamma((df + 1) / 2) - mp.loggamma(df / 2) - mp.log(mp.pi * df) / 2
    return _placed(lambda z: peak - (df + 1) / 2 * mp.log1p(z * z / df), lambda z: student_cdf(df, z))(loc, scale)


def log_normal(loc, scale):
    d = normal(loc, scale)
    tails = (lambda x, f=f: f(mp.log(x)) for f in (d.cdf, d.sf))
    return _within(0, mp.inf, lambda x: d.log_prob(mp.log(x)) - mp.log(x), *tails)


def truncated(loc, scale, low, high):
    d = normal(loc, scale)

    def mass(a, b):
        return d.sf(a) - d.sf(b) if a > loc else d.cdf(b) - d.cdf(a)

    all_of_it = mass(low, high)
    tails = lambda x: mass(low, x) / all_of_it, lambda x: mass(x, high) / all_of_it
    return _within(low, high, lambda x: d.log_prob(x) - mp.log(all_of_it), *tails)


def half_normal(scale):
    return truncated(0, scale, 0, mp.inf)


def uniform(a, b):
    return _within(a, b, lambda x: -mp.log(b - a), lambda x: (x - a) / (b - a), lambda x: (b - x) / (b - a))


def exponential(rate):
    return _surviving(0, mp.inf, lambda x: mp.log(rate) - rate * x, lambda x: -rate * x)


def weibull(s, k):
    return _surviving(
        0, mp.inf, lambda x: mp.log(k / s) + xlogy(k - 1, x / s) - (x / s) ** k, lambda x: -((x / s) ** k)
    )


def pareto(s, a):
    return _surviving(s, mp.inf, lambda x: mp.log(a / x) + a * mp.log(s / x), lambda x: a * mp.log(s / x))


def kumaraswamy(a, b):
    return _surviving(
        0, 1, lambda x: mp.log(a * b) + xlogy(a - 1, x) + xlogy(b - 1, 1 - x**a), lambda x: b * mp.log1p(-(x**a))
    )


def gamma(a, rate):
    tails = lambda x: lower_gamma(a, rate * x), lambda x: upper_gamma(a, rate * x)
    return _within(0, mp.inf, lambda x: a * mp.log(rate) + xlogy(a - 1, x) - rate * x - mp.loggamma(a), *tails)


def inverse_gamma(a, rate):
    d = gamma(a, rate)
    return _within(
        0, mp.inf, lambda x: d.log_prob(1 / x) - 2 * mp.log(x), lambda x: d.sf(1 / x), lambda x: d.cdf(1 / x)
    )


def beta(a, b):
    tails = lambda x: lower_beta(a, b, x), lambda x: lower_beta(b, a, 1 - x)
    return _within(0, 1, lambda x: xlogy(a - 1, x) + xlogy(b - 1, 1 - x) - mp.log(mp.beta(a, b)), *tails)


def von_mises(loc, kappa):
    peak = -mp.log(2 * mp.pi * mp.besseli(0, kappa)) if kappa >= 0 else mp.nan
    return SimpleNamespace(log_prob=lambda x: kappa * mp.cos(x - loc) + peak, support=(-mp.pi, mp.pi))


def poisson(rate):
    tails = lambda k: upper_gamma(k + 1, rate), lambda k: lower_gamma(k + 1, rate)
    return _within(0, mp.inf, lambda k: xlogy(k, rate) - rate - mp.loggamma(k + 1), *tails)


def binomial(n, p, q=None):
    q = 1 - p if q is None else q
    tails = lambda k: lower_beta(n - k, k + 1, q), lambda k: lower_beta(k + 1, n - k, p)
    return _within(0, n, lambda k: mp.log(mp.binomial(n, k)) + xlogy(k, p) + xlogy(n - k, q), *tails)


def negative_binomial(r, p, q=None):
    q = 1 - p if q is None else q
    tails = lambda k: lower_beta(r, k + 1, q) if r else 1, lambda k: lower_beta(k + 1, r, p) if r else 0
    return _within(0, mp.inf, lambda k: mp.log(mp.rf(r, k) / mp.factorial(k)) + xlogy(k, p) + xlogy(r, q), *tails)


def two_normals(weight, loc):
    def mixed(key):
        return lambda x: weight * getattr(normal(loc, 1), key)(x) + (1 - weight) * getattr(normal(0, 2), key)(x)

    return SimpleNamespace(cdf=mixed("cdf"), sf=mixed("sf"))


def member(family, name):
    """One of its members, as a function of the family's arguments and then of the value."""
    if name in ("log_cdf", "log_sf"):

        def log_tail(*args):
            d, other = family(*args[:-1]), "sf" if name == "log_cdf" else "cdf"
            tail = getattr(d, name[4:])(args[-1])
            return mp.log1p(-getattr(d, other)(args[-1])) if tail > 0.5 else mp.log(tail)

        return log_tail
    return lambda *args: getattr(family(*args[:-1]), name)(args[-1])
