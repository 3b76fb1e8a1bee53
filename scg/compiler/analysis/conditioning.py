"""Recognises the covariance of a Gaussian after a noisy linear observation: the update of a Kalman filter.

That is P − P Hᵀ (H P Hᵀ + R)⁻¹ H P, which is semidefinite if P and R are. People write it in many ways, so it is
recognised by polynomial identity testing: two rational functions that agree at a random point agree everywhere.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from scg.ir.expr import CONSTANT, Expr, topological_order
from scg.ir.ops import elementwise as ew
from scg.ir.ops.linalg import SOLVE
from scg.ir.ops.markers import NAMED
from scg.ir.ops.reductions import MATMUL, SUM
from scg.ir.ops.shapes import BROADCAST, RESHAPE, SLICE, TRANSPOSE

_MOVES = (NAMED, RESHAPE, TRANSPOSE)
_RATIONAL = (*_MOVES, BROADCAST, SLICE, SUM, MATMUL, SOLVE, ew.add, ew.subtract, ew.negative, ew.multiply, ew.divide)
_OPERATIONS = 40  # the most that an update takes
_TOLERANCE = 1e-9  # relative to what the update subtracts


def conditioned_from(e: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Yield each (P, R) from which e is proved to be that update."""
    if e.op not in (ew.add, ew.subtract, ew.multiply, ew.divide, MATMUL) or e.size != e.shape[-1] ** 2 or not e.size:
        return
    nearby = [e]
    for x in itertools.islice(nearby, _OPERATIONS):
        nearby += [arg for arg in x.args if x.op in _RATIONAL and arg not in set(nearby)]
    divisors = (_unmoved(x.args[x.op is ew.divide]) for x in nearby if x.op is SOLVE or x.op is ew.divide)
    for total in dict.fromkeys(x for x in divisors if x.op is ew.add):
        for signal, noise in (total.args, total.args[::-1]):
            if signal.size == noise.size == total.size:
                signal, noise = _unmoved(signal), _unmoved(noise)
                views = _views(signal, e.size)
                yield from ((p, noise) for p, h in views if _is_update(e, p, h, signal, noise))


def quadratic_form(e: Expr) -> tuple[Expr, Expr] | None:
    """Return (P, h) if e is `h @ P @ h`, for one vector h."""
    if e.op is not SUM or e.args[0].op is not ew.multiply or e.args[0].ndim != 1:
        return None
    for image, h in (e.args[0].args, e.args[0].args[::-1]):
        if (product := _unmoved(image)).op is MATMUL and product.ndim == 2 and image.shape == h.shape:
            left, right = product.args
            if left is h[None] or right is h[:, None]:
                return right if left is h[None] else left, h
    return None


def _unmoved(e: Expr) -> Expr:
    while e.op in _MOVES:
        e = e.args[0]
    return e


def _views(signal: Expr, size: int) -> list[tuple[Expr, Expr | range | None]]:
    """Return guesses (P, H) for which the signal may be H P Hᵀ. H may also be some rows of the identity, or all."""
    guesses: list[tuple[Expr, Expr | range | None]] = [(signal, None)]
    if signal.op is SLICE:
        guesses.append((signal.args[0], signal.attr[-1]))
    elif form := quadratic_form(signal):
        guesses.append(form)
    elif signal.op is MATMUL:
        left, right = signal.args
        if (inner := _unmoved(left)).op is MATMUL:
            guesses.append((inner.args[1], inner.args[0]))
        if (inner := _unmoved(right)).op is MATMUL:
            guesses.append((inner.args[0], left))
    return [(_unmoved(p), h) for p, h in guesses if p.size == size]


def _is_update(e: Expr, p: Expr, h: Expr | range | None, signal: Expr, noise: Expr) -> bool:
    """Return whether e is the update, and the signal H P Hᵀ, at random symmetric P and R and a random H."""
    rng, n, m = np.random.default_rng(0), e.shape[-1], round(noise.size**0.5)
    values = {_unmoved(h): rng.normal(size=_unmoved(h).shape)} if isinstance(h, Expr) else {}
    fits = h.size == m * n if isinstance(h, Expr) else h is None or max(h, default=n) < n
    if not fits or m * m != noise.size or p.shape[-2:] != (n, n):
        return False
    for x, rows in ((p, n), (noise, m)):
        root = rng.normal(size=(rows, 2 * rows))
        values[x] = (root @ root.T).reshape(x.shape)
    values = {x: value for x, value in values.items() if x.op is not CONSTANT}
    if not _evaluate([e, p, signal, noise, *([h] if isinstance(h, Expr) else [])], values):
        return False
    prior, seen = values[p].reshape(n, n), values[signal].reshape(m, m)
    view = values[h].reshape(-1, n) if isinstance(h, Expr) else np.eye(n)[slice(None) if h is None else h]
    if len(view) != m or not _agree(seen, view @ prior @ view.T):
        return False
    gain = np.linalg.lstsq(seen + values[noise].reshape(m, m), view @ prior)[0].T
    return _agree(prior - values[e].reshape(n, n), gain @ view @ prior)


def _evaluate(roots: Sequence[Expr], values: dict[Expr, np.ndarray]) -> bool:
    """Add the roots to `values`, in float64. Return False unless they are rational functions of those alone."""
    order = topological_order(roots, lambda x: x.args if x.op in _RATIONAL and x not in values else ())
    for x in (x for x in order if x not in values):
        if len(order) > 2 * _OPERATIONS or not (x.op in _RATIONAL or x.op is CONSTANT):
            return False
        args = [values[arg] for arg in x.args]
        with np.errstate(all="ignore"):
            if x.op is SUM:  # The rules of these two would round to the graph's dtype.
                values[x] = args[0].sum(x.attr, keepdims=True)
            elif x.op is SOLVE:
                if x.attr != "all" or not np.linalg.det(args[0]).all():
                    return False
                values[x] = np.linalg.solve(*args)
            else:
                values[x] = np.asarray(x.op.evaluate(x, *args), float)
        if not np.isfinite(values[x]).all():
            return False
    return True


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    return bool(np.abs(a - b).max() < _TOLERANCE * np.abs(b).max())
