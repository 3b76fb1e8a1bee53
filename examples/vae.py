"""A Gaussian variational autoencoder on handwritten digits: `python -m examples.vae`."""

import numpy as np
from scipy.stats import norm

import scg
from examples.digits import PIXELS, check_bounds, dense, elbo_of, initial_layers, load_digits, log_mass, plot_digits
from examples.report import save

HIDDEN, LATENT, BATCH, STEPS, LEARNING_RATE = 200, 20, 100, 3000, 1e-3
LAYERS = {
    "encoder": (PIXELS, HIDDEN),
    "mean": (HIDDEN, LATENT),
    "log_scale": (HIDDEN, LATENT),
    "decoder": (LATENT, HIDDEN),
    "pixels": (HIDDEN, PIXELS),
}


def encode(p, x):
    hidden = np.maximum(dense(p, "encoder", x), 0)
    return dense(p, "mean", hidden), np.exp(dense(p, "log_scale", hidden))


def decode(p, z):
    return dense(p, "pixels", np.maximum(dense(p, "decoder", z), 0))


def build(params, images):
    """The negative ELBO per image."""
    g = scg.Graph(np.float32)
    p = {name: g.param(name, value) for name, value in params.items()}
    x = g.input("x", images)
    posterior = scg.Normal(*encode(p, x))
    likelihood = scg.Bernoulli(logits=decode(p, g.stochastic("z", posterior)))
    g.deterministic("ink", likelihood.mean)
    g.cost("reconstruction", -likelihood.log_prob(x) / len(images))
    g.cost("kl", scg.kl(posterior, scg.Normal(0.0, 1.0)) / len(images))
    return g


def train(images, steps, seed=0):
    s = scg.surrogate(build(initial_layers(LAYERS, seed), images[:BATCH]), samples=1, seed=seed)
    print(s, end="\n\n")
    return scg.fit(s, steps, scg.Adam(LEARNING_RATE), data={"x": images}).params


def elbo(params, images):
    return elbo_of(build(params, images))


def log_weights(params, images, rng):
    """log p(x, z) − log q(z | x) for one draw per image, without scg."""
    mean, scale = encode(params, images)
    z = rng.normal(mean, scale).astype(np.float32)
    return log_mass(images, decode(params, z)) + (norm.logpdf(z) - norm.logpdf(z, mean, scale)).sum(-1)


def main(steps=STEPS, draws=100, target=-98):
    (training, held_out), rng = load_digits(), np.random.default_rng(0)
    params = train(training, steps)

    s = scg.surrogate(build(params, held_out[:32]), samples=1, seed=0)
    generated = s.sample(given={"z": rng.standard_normal((32, LATENT))})["ink"]
    save(plot_digits(held_out[:32], s.sample()["ink"], generated), "vae")
    check_bounds(elbo(params, held_out), [log_weights(params, held_out, rng) for _ in range(draws)], target)


if __name__ == "__main__":
    main()
