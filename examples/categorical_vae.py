"""A variational autoencoder with discrete codes, on handwritten digits: `python -m examples.categorical_vae`.

Nothing is relaxed, so the gradient is unbiased, and the model that is trained is the one that is judged.
"""

import numpy as np
from scipy.special import log_softmax

import scg
from examples.digits import PIXELS, check_bounds, dense, elbo_of, initial_layers, load_digits, log_mass, plot_digits
from examples.report import save
from examples.vae import decode

HIDDEN, CODES, CLASSES, BATCH, SAMPLES, STEPS = 200, 20, 10, 100, 4, 3000
LAYERS = {
    "encoder": (PIXELS, HIDDEN),
    "logits": (HIDDEN, CODES * CLASSES),
    "decoder": (CODES * CLASSES, HIDDEN),
    "pixels": (HIDDEN, PIXELS),
}


def encode(p, x):
    return dense(p, "logits", np.maximum(dense(p, "encoder", x), 0)).reshape(-1, CODES, CLASSES)


def build(params, images, **settings):
    """The negative ELBO per image. The settings may ask for an estimator or a baseline."""
    g = scg.Graph(np.float32)
    p = {name: g.param(name, value) for name, value in params.items()}
    x = g.input("x", images)
    posterior = scg.OneHotCategorical(logits=encode(p, x))
    z = g.stochastic("z", posterior, **settings)
    likelihood = scg.Bernoulli(logits=decode(p, z.reshape(len(images), -1)))
    g.deterministic("ink", likelihood.mean)
    g.cost("reconstruction", -likelihood.log_prob(x) / len(images))
    g.cost("kl", scg.kl(posterior, scg.OneHotCategorical(logits=np.zeros(CLASSES))) / len(images))
    return g


def log_weights(params, images, rng):
    """log p(x, z) − log q(z | x) for one draw per image, without scg."""
    log_q = log_softmax(encode(params, images), axis=-1)
    z = np.eye(CLASSES, dtype=np.float32)[np.argmax(log_q + rng.gumbel(size=log_q.shape), axis=-1)]
    likelihood = log_mass(images, decode(params, z.reshape(len(images), -1)))
    return likelihood - CODES * np.log(CLASSES) - (z * log_q).sum((1, 2))


def main(steps=STEPS, draws=100, target=-112):
    (training, held_out), rng = load_digits(), np.random.default_rng(0)
    s = scg.surrogate(build(initial_layers(LAYERS), training[:BATCH]), samples=SAMPLES, seed=0)
    print(s, end="\n\n")
    params = scg.fit(s, steps, scg.Adam(1e-3), data={"x": training}).params

    s = scg.surrogate(build(params, held_out[:32]), samples=1, seed=0)
    generated = s.sample(given={"z": scg.one_hot(rng.integers(CLASSES, size=(32, CODES)), CLASSES)})["ink"]
    save(plot_digits(held_out[:32], s.sample()["ink"], generated), "categorical_vae")
    elbo = elbo_of(build(params, held_out))
    check_bounds(elbo, [log_weights(params, held_out, rng) for _ in range(draws)], target)


if __name__ == "__main__":
    main()
