"""The belief net's gradient variance beside an expert's: `python -m benchmarks.belief_net_variance`.

The graph has no plates and names no baseline. The expert writes one learning signal per image and layer, with
leave-one-out baselines.
"""

import numpy as np
from scipy.special import expit

import scg
from examples.belief_net import BATCH, SAMPLES, STEPS, build, initial_params, train
from examples.digits import dense, load_digits


def gradient_by_hand(p, x, rng):
    def draw(logits):
        return (rng.random((SAMPLES, *logits.shape[-2:])) < expit(logits)).astype(np.float32)

    def log_pmf(z, logits):
        return (z * logits - np.logaddexp(0, logits)).sum(-1, keepdims=True)

    def leave_one_out(signal):
        return (signal - signal.mean(0)) * SAMPLES / (SAMPLES - 1)

    z1 = draw(q1 := dense(p, "q1", x))
    z2 = draw(q2 := dense(p, "q2", z1))
    p1, px = dense(p, "p1", z2), dense(p, "px", z1)
    second_signal = log_pmf(z2, q2) - log_pmf(z2, p["prior"]) - log_pmf(z1, p1)
    first_signal = second_signal + log_pmf(z1, q1) - log_pmf(x, px)
    layers = {  # each layer's input, and the gradient of the loss in its logits
        "q1": (np.broadcast_to(x, px.shape), (z1 - expit(q1)) * leave_one_out(first_signal)),
        "q2": (z1, (z2 - expit(q2)) * leave_one_out(second_signal)),
        "p1": (z2, expit(p1) - z1),
        "px": (z1, expit(px) - x),
    }
    gradient = {"prior": (expit(p["prior"]) - z2).mean((0, 1))}
    for name, (inputs, gradients) in layers.items():
        gradient[f"{name}_weights"] = np.tensordot(inputs, gradients, ((0, 1), (0, 1))) / (SAMPLES * len(x))
        gradient[f"{name}_bias"] = gradients.mean((0, 1))
    return gradient


def total_variance(gradient, repeats):
    """Return a gradient estimator's variance, summed over all parameters."""
    mean = squares = 0.0
    for _ in range(repeats):
        flat = np.concatenate([value.ravel() for _, value in sorted(gradient().items())], dtype=float)
        mean, squares = mean + flat / repeats, squares + flat @ flat
    return (squares - repeats * mean @ mean) / (repeats - 1)


def variance_ratio(params, images, repeats=200):
    s, rng = scg.surrogate(build(params, images), samples=SAMPLES, seed=0), np.random.default_rng(0)
    return total_variance(s.grad, repeats) / total_variance(lambda: gradient_by_hand(params, images, rng), repeats)


def main():
    training, _ = load_digits()
    for stage, params in [("At the start", initial_params()), ("After training", train(training, STEPS))]:
        print(f"{stage}, the variance is {variance_ratio(params, training[:BATCH]):.2f} times the expert's")


if __name__ == "__main__":
    main()
