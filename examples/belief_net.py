"""A two-layer sigmoid belief net on handwritten digits: `python -m examples.belief_net`.

The graph has no plates and names no baseline. The compiler finds a learning signal for each image and layer.
"""

import numpy as np
from scipy.special import expit

import scg
from examples.digits import PIXELS, check_bounds, dense, elbo_of, initial_layers, load_digits, log_mass, plot_digits
from examples.report import save

FIRST, SECOND, BATCH, SAMPLES, STEPS = 200, 50, 50, 4, 5000
LAYERS = {"q1": (PIXELS, FIRST), "q2": (FIRST, SECOND), "p1": (SECOND, FIRST), "px": (FIRST, PIXELS)}


def initial_params():
    return initial_layers(LAYERS) | {"prior": np.zeros(SECOND, np.float32)}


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


def train(images, steps):
    s = scg.surrogate(build(initial_params(), images[:BATCH]), samples=SAMPLES, seed=0)
    print(s, end="\n\n")
    return scg.fit(s, steps, scg.Adam(1e-3), data={"x": images}).params


def flip(logits, rng):
    return (rng.random(logits.shape) < expit(logits)).astype(np.float32)


def log_weights(p, images, rng):
    """log p(x, z) − log q(z | x) for one draw per image, without scg."""
    z1 = flip(q1 := dense(p, "q1", images), rng)
    z2 = flip(q2 := dense(p, "q2", z1), rng)
    log_p = log_mass(z2, p["prior"]) + log_mass(z1, dense(p, "p1", z2)) + log_mass(images, dense(p, "px", z1))
    return log_p - log_mass(z1, q1) - log_mass(z2, q2)


def main(steps=STEPS, draws=100, target=-112):
    (training, held_out), rng = load_digits(), np.random.default_rng(0)
    p = train(training, steps)

    inferred = flip(dense(p, "q1", held_out[:32]), rng)
    dreamt = flip(dense(p, "p1", flip(np.tile(p["prior"], (32, 1)), rng)), rng)
    save(plot_digits(held_out[:32], expit(dense(p, "px", inferred)), expit(dense(p, "px", dreamt))), "belief_net")
    elbo = elbo_of(build(p, held_out))
    check_bounds(elbo, [log_weights(p, held_out, rng) for _ in range(draws)], target)


if __name__ == "__main__":
    main()
