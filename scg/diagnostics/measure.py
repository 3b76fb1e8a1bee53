"""Measures the variance and the time of one surrogate's gradient."""

import time
from collections.abc import Collection

import numpy as np

from scg.diagnostics.comparison import Measurement
from scg.runtime.signature import Values
from scg.surrogate import Surrogate
from scg.uncertainty.columns import columns_of
from scg.uncertainty.moments import ENOUGH_EFFECTIVE_SIZE, Moments

_LEAST_PAIRS, _MOST_PAIRS, _PRECISE = 8, 2**13, 0.03
_WARM_UP, _TIMED = 30, 200  # calls


def warm_up(s: Surrogate, params: Values, inputs: Values) -> None:
    """Compile the gradient and fill the moving averages, so that neither affects a measurement."""
    for _ in range(_WARM_UP if s.programs.loss.state.size else 1):
        s.grad(params, inputs)


def measure(s: Surrogate, params: Values, inputs: Values, seconds: float, counted: Collection[str]) -> Measurement:
    """Measure the gradient in the `counted` parameters, for about `seconds` at most.

    Half the squared distance between two replications is an unbiased estimate of the total variance, so averaging over
    pairs also gives its standard error.
    """
    columns, start = columns_of(s.programs), time.perf_counter()
    times: list[float] = []
    while len(times) < 3 or (len(times) < _TIMED and time.perf_counter() < start + seconds / 4):
        before = time.perf_counter()
        s.grad(params, inputs)
        times.append(time.perf_counter() - before)
    duration = float(np.quantile(times, 0.25))

    wanted = np.zeros(columns.spans[-1].stop, bool)
    for name, span, _ in columns.layout:
        wanted[span] = name in counted
    replicator, moments = s.replicator(params, inputs), Moments()
    while moments.count < _LEAST_PAIRS or (moments.count < _MOST_PAIRS and time.perf_counter() < start + seconds):
        pairs = max(min(max(moments.count // 2, _LEAST_PAIRS), columns.block // 8, replicator.most_rows // 2), 1)
        rows = replicator.rows(2 * pairs)[:, wanted].astype(float)
        moments.add(np.square(rows[:pairs] - rows[pairs:]).sum(1, keepdims=True) / 2)
        if moments.count >= 256 and moments.stderr <= _PRECISE * moments.mean:
            break
    variance, stderr = moments.mean.item(), moments.stderr.item()
    saturation = columns.saturation(replicator.arguments)
    if saturation.diagnostic(2 * moments.count * s.samples):
        return Measurement(variance, stderr, duration, doubtful=True, misses_slope=True)
    if variance <= (8 * np.finfo(columns.request.dtype).eps) ** 2 * np.square(rows[0]).sum():
        exact = columns.exact(wanted, 2 * moments.count, saturation)[wanted].all()
        return Measurement(0.0, 0.0, duration, not exact)
    # The variance over its standard error, squared, is its effective sample size in pairs.
    doubtful = variance**2 < min(moments.count / 16, ENOUGH_EFFECTIVE_SIZE / 4) * stderr**2
    return Measurement(variance, stderr, duration, doubtful)
