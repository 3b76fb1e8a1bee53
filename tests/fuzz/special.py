"""Operations that meet special values: exact zeros, ties, masks, −∞ and far tails.

The rows are like those in `operations`. `w.mask` holds zeros and ones, which no parameter moves.
"""

import numpy as np
from scipy import special, stats

import scg
from tests.fuzz.families import WORTH, class_mask, scores, spread
from tests.fuzz.operations import fill, pair
from tests.fuzz.rows import Row, jump, kink, rows, unproven


def at_zero(w, x):
    return x == 0


def anywhere(w, *operands):
    return True


def identity(w, x):
    return x


def squared_norm(w, x):
    return (np.tanh(x) ** 2).sum(-1, keepdims=True)


def stable_sigmoid(w, x):
    small = np.exp(-np.abs(x))
    return 3 * np.where(x >= 0, 1 / (1 + small), small / (1 + small))


def box_cox(w, x):
    power = np.tanh(x)
    return np.where(power == 0, np.log(3), np.expm1(power * np.log(3)) / power)


def guarded_sinc(w, x):
    return np.where(np.abs(x) > 0, np.sin(2 * x) / np.where(x == 0, 1.0, x), 2.0)


def shifted_logsumexp(w, x):
    peak = x.max(-1, keepdims=True)
    return peak + np.log(np.exp(x - peak).sum(-1, keepdims=True))


def von_mises(w, x):
    return np.tanh(x) ** 2 * np.cos(1) - np.log(2 * np.pi * special.i0(np.tanh(x) ** 2))


# Something happens in each of these where its operand is 0. All but the last few have a slope there.
AT_ZERO = rows(
    {
        "logaddexp": lambda w, x: np.logaddexp(0, 2 * x),
        "log_sigmoid": lambda w, x: special.log_expit(2 * x),
        "plain_sinc": lambda w, x: np.sinc(x),
        "powers": lambda w, x: (np.tanh(x)[..., None] ** np.arange(3)) @ WORTH,
        "coin_entropy": Row(
            lambda w, x: 3 * scg.Bernoulli(logits=x).entropy(),
            meant=lambda w, x: 3 * (np.logaddexp(0, x) - x * special.expit(x)),
        ),
        "flat_von_mises": Row(lambda w, x: scg.VonMises(0.0, np.tanh(x) ** 2).log_prob(1.0), meant=von_mises),
        "stable_softplus": kink(lambda w, x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))),
        "softplus_in_cases": kink(lambda w, x: np.where(x > 0, x, 0) + np.log1p(np.exp(-np.abs(x)))),
        "sigmoid_in_cases": unproven(stable_sigmoid),
        "elu": unproven(lambda w, x: np.where(x > 0, x, np.expm1(np.minimum(x, 0)))),
        "both_halves": kink(lambda w, x: np.where(x > 0, x, 0) + np.where(x < 0, np.tanh(x), 0)),
        "signed_log": unproven(lambda w, x: np.sign(x) * np.log1p(np.abs(x))),
        "squared_abs": kink(lambda w, x: 2 * np.abs(np.tanh(x)) ** 2),
        "shifted_logsumexp": kink(shifted_logsumexp),
        "sorted_sum": kink(lambda w, x: np.sin(np.sort(x, -1) + 0.4).sum(-1, keepdims=True)),
        "box_cox": unproven(
            box_cox, meant=lambda w, x: np.log(3) * special.exprel(np.tanh(x) * np.log(3)), singular=at_zero
        ),
        "guarded_sinc": unproven(guarded_sinc, meant=lambda w, x: 2 * np.sinc(2 * x / np.pi), singular=at_zero),
        "cubed_root": unproven(lambda w, x: np.cbrt(x) ** 3, meant=identity, singular=at_zero),
        "cubed_root_under_a_mask": unproven(
            lambda w, x: np.where(w.mask > 0, np.cbrt(x) ** 3, 0.0), meant=lambda w, x: w.mask * x, singular=at_zero
        ),
        "squared_roots": unproven(
            lambda w, x: np.where(x >= 0, np.sqrt(x) ** 2, -(np.sqrt(-x) ** 2)), meant=identity, singular=at_zero
        ),
        "squared_norm": kink(
            lambda w, x: np.linalg.norm(np.tanh(x), axis=-1, keepdims=True) ** 2,
            meant=squared_norm,
            singular=lambda w, x: squared_norm(w, x) == 0,
        ),
        "plain_abs": kink(lambda w, x: np.abs(x)),
        "plain_relu": kink(lambda w, x: np.maximum(x, 0)),
    }
)
# And in these where the two operands tie.
AT_TIES = rows(
    {
        "logaddexp_of_two": lambda w, x, y: np.logaddexp(x, y),
        "smooth_maximum": kink(lambda w, x, y: np.maximum(x, y) + np.log1p(np.exp(-np.abs(x - y)))),
        "larger_and_smaller": kink(lambda w, x, y: np.where(x > y, x, y) + np.minimum(x, y)),
    }
)


def masked(w, x):
    return w.mask * spread(x)


def logits(w, x):
    return np.where(class_mask(w.mask) > 0, scores(x), -np.inf)


def shares(w, x):
    unscaled = class_mask(w.mask) * np.exp(scores(x))
    return unscaled / unscaled.sum(-1, keepdims=True)


def matern(w, x):
    points = (np.tanh(fill(w, x)) + 3 * np.arange(w.shape[1])) / 2
    distance = np.sqrt((points[..., None] - points[..., None, :]) ** 2)
    return ((1 + distance) * np.exp(-distance)).sum(-1)


def mixture(w, x):
    chooser = scg.Categorical(probs=scg.softmax(scores(x)) * class_mask(w.mask))
    return scg.MixtureSameFamily(chooser, scg.Normal(WORTH, 1.0)).log_prob(0.3)


# Their zeros and infinities stay put as the parameters move, so none may raise a `NumericalError`.
STRUCTURAL = rows(
    {
        "masked_root": lambda w, x: np.sqrt(masked(w, x)),
        "masked_base": lambda w, x: masked(w, x) ** 0.7,
        "masked_base_of_a_moving_power": lambda w, x: (1.7 * w.mask) ** spread(x),
        "masked_log": lambda w, x: np.logaddexp(0, np.log(masked(w, x))),
        "unused_log": lambda w, x: np.where(w.mask > 0, np.log(masked(w, x)), 0.0),
        "masked_xlogx": lambda w, x: special.xlogy(masked(w, x), masked(w, x)),
        "masked_logsumexp": lambda w, x: w.softplus(w.logsumexp(np.log(w.mask) + np.sin(x), -1, keepdims=True)),
        "masked_logits_over_a_temperature": Row(
            lambda w, x: scg.softmax(logits(w, x) / spread(x)[..., None]) @ WORTH,
            meant=lambda w, x: special.softmax(logits(w, x) / spread(x)[..., None], -1) @ WORTH,
        ),
        "masked_entropy": Row(
            lambda w, x: scg.Categorical(logits=logits(w, x)).entropy(),
            meant=lambda w, x: special.entr(shares(w, x)).sum(-1),
        ),
        "masked_mixture": Row(mixture, meant=lambda w, x: np.log(shares(w, x) @ stats.norm.pdf(0.3, WORTH))),
        "masked_rate": Row(lambda w, x: scg.Poisson(masked(w, x)).log_prob(0.0), meant=lambda w, x: -masked(w, x)),
        "distance_table": kink(matern),
    }
)


def tail(written, meant, size):
    """A log-probability of about −size, brought near 0 so that it adds little to the variance."""
    return Row(
        lambda w, x: (written(spread(x)) + size) / (0.3 * size),
        meant=lambda w, x: (meant(spread(x)) + size) / (0.3 * size),
    )


TAILS = {
    "exponential_tail": tail(lambda s: np.log(1 - scg.Exponential(s).cdf(30.0)), lambda s: -30 * s, 30),
    "weibull_tail": tail(lambda s: np.log1p(-scg.Weibull(s, 2.0).cdf(6.0)), lambda s: -((6 / s) ** 2), 40),
    "normal_tail": tail(lambda s: np.log(1 - scg.Normal(0.0, s).cdf(8.0)), lambda s: special.log_ndtr(-8 / s), 35),
    "lower_normal_tail": tail(
        lambda s: np.log(scg.Normal(0.0, s).cdf(-40.0)), lambda s: special.log_ndtr(-40 / s), 800
    ),
    "gamma_tail": tail(lambda s: np.log(1 - scg.Gamma(2.0, s).cdf(40.0)), lambda s: np.log1p(40 * s) - 40 * s, 36),
    "probit": tail(
        lambda s: scg.Bernoulli(probs=scg.Normal(0.0, 1.0).cdf(8 * s)).log_prob(0.0),
        lambda s: special.log_ndtr(-8 * s),
        35,
    ),
    "sure_event": tail(lambda s: scg.Bernoulli(probs=1 - np.exp(-35 * s)).log_prob(0.0), lambda s: -35 * s, 35),
    "rare_event": tail(
        lambda s: scg.Bernoulli(probs=1 - np.exp(-1e-15 * s**8)).log_prob(1.0), lambda s: np.log(1e-15 * s**8), 35
    ),
}


def with_nan(x):
    return np.stack(np.broadcast_arrays((x - 0.15) ** 1.5, 1.2 + 0.1 * np.sin(x)), -1)


def orientation(w, x):
    square = pair(0.8, 0.6, 0.4, np.tanh(x))
    return np.linalg.solve(np.linalg.cholesky(square @ square.mT), square)[..., 1, 1]


# Jumps that no comparison spells out.
HIDDEN_JUMPS = {
    "clipped_quotient": jump(lambda w, x: np.clip((x - 0.27) / w.mask, -1, 1), singular=lambda w, x: w.mask == 0),
    "sort_with_nan": jump(lambda w, x: np.sort(with_nan(x), -1)[..., 0]),
    "fmin_with_nan": jump(lambda w, x: np.fmin((x - 0.15) ** 1.5, 1.2)),
    "orientation": jump(
        orientation,
        meant=lambda w, x: 0.8 * np.sign(0.8 * np.tanh(x) - 0.24),
        singular=anywhere,
        unstable=lambda w, x: np.abs(np.tanh(x) - 0.3) < 1e-3,
    ),
}
