"""A two-layer sigmoid belief net on handwritten digits: `python -m examples.belief_net`.

The graph has no plates and names no baseline. Its gradient variance is set beside that of the estimator an
expert would write: one learning signal per image and layer, with leave-one-out baselines.
"""

import argparse

import numpy as np
from scipy.special import expit

import scg
from examples.digits import PIXELS, dense, initial_layers, load_digits

FIRST, SECOND, BATCH, SAMPLES = 200, 50, 50, 4
LAYERS = {"q1": (PIXELS, FIRST), "q2": (FIRST, SECOND), "p1": (SECOND, FIRST), "px": (FIRST, PIXELS)}


def build(params, images):
    """The negative ELBO per image."""
    g = scg.Graph(np.float32)
    p = {name: g.param(name, value) for name, value in params.items()}
    x = g.input("x", images)
    q1 = scg.Bernoulli(logits=dense(p, "q1", x))
    z1 = g.stochastic("z1", q1)
    q2 = scg.Bernoulli(logits=dense(p, "q2", z1))
    z2 = g.stochastic("z2", q2)
    log_p = (
        scg.Bernoulli(logits=p["prior"]).log_prob(z2).sum()
        + scg.Bernoulli(logits=dense(p, "p1", z2)).log_prob(z1).sum()
        + scg.Bernoulli(logits=dense(p, "px", z1)).log_prob(x).sum()
    )
    g.cost("negative_elbo", (q1.log_prob(z1).sum() + q2.log_prob(z2).sum() - log_p) / len(images))
    return g


def gradient_by_hand(p, x, rng):
    def draw(logits):
        return (rng.random((SAMPLES, *logits.shape[-2:])) < expit(logits)).astype(np.float32)

    def log_mass(z, logits):
        return (z * logits - np.logaddexp(0, logits)).sum(-1, keepdims=True)

    def leave_one_out(signal):
        return (signal - signal.mean(0)) * SAMPLES / (SAMPLES - 1)

    z1 = draw(q1 := dense(p, "q1", x))
    z2 = draw(q2 := dense(p, "q2", z1))
    p1, px = dense(p, "p1", z2), dense(p, "px", z1)
    second_signal = log_mass(z2, q2) - log_mass(z2, p["prior"]) - log_mass(z1, p1)
    first_signal = second_signal + log_mass(z1, q1) - log_mass(x, px)
    layers = {  # each layer's input, and the slope of the loss in its logits
        "q1": (np.broadcast_to(x, px.shape), (z1 - expit(q1)) * leave_one_out(first_signal)),
        "q2": (z1, (z2 - expit(q2)) * leave_one_out(second_signal)),
        "p1": (z2, expit(p1) - z1),
        "px": (z1, expit(px) - x),
    }
    gradient = {"prior": (expit(p["prior"]) - z2).mean((0, 1))}
    for name, (inputs, slopes) in layers.items():
        gradient[f"{name}_weights"] = np.tensordot(inputs, slopes, ((0, 1), (0, 1))) / (SAMPLES * len(x))
        gradient[f"{name}_bias"] = slopes.mean((0, 1))
    return gradient


def total_variance(gradient, repeats):
    """Summed over all parameters."""
    mean = squares = 0.0
    for _ in range(repeats):
        flat = np.concatenate([value.ravel() for _, value in sorted(gradient().items())], dtype=float)
        mean, squares = mean + flat / repeats, squares + flat @ flat
    return (squares - repeats * mean @ mean) / (repeats - 1)


def variance_ratio(s, params, images, repeats):
    rng = np.random.default_rng(0)
    ours = total_variance(lambda: s.grad(params, {"x": images}), repeats)
    by_hand = total_variance(lambda: gradient_by_hand(params, images, rng), repeats)
    print(f"  gradient variance {ours:.4g}; by hand {by_hand:.4g}; ratio {ours / by_hand:.2f}")
    return ours / by_hand


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--repeats", type=int, default=200, help="of each gradient, to measure its variance")
    args = parser.parse_args(argv)
    training, held_out = load_digits()
    params = initial_layers(LAYERS) | {"prior": np.zeros(SECOND, np.float32)}
    s = scg.surrogate(build(params, training[:BATCH]), samples=SAMPLES, seed=0)
    print(s, end="\n\n")
    judge = scg.surrogate(build(params, held_out), samples=8)
    results = []
    for stage in ("At the start", f"After {args.steps} steps"):
        if results:
            params = scg.fit(s, args.steps, scg.Adam(1e-3), params, data={"x": training}).params
        score = -judge.value(params, seed=0)
        print(f"{stage}: held-out ELBO {score:.1f} nats per image")
        results.append((score, variance_ratio(s, params, training[:BATCH], args.repeats)))
    return results


if __name__ == "__main__":
    main()
