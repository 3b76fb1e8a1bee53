"""A Gaussian variational autoencoder on handwritten digits: `python -m examples.vae`."""

import argparse
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import scg
from examples.digits import PIXELS, dense, initial_layers, load_digits

HIDDEN, LATENT, BATCH, STEPS, LEARNING_RATE = 200, 20, 100, 3000, 1e-3
LAYERS = {
    "encoder": (PIXELS, HIDDEN),
    "mean": (HIDDEN, LATENT),
    "log_scale": (HIDDEN, LATENT),
    "decoder": (LATENT, HIDDEN),
    "pixels": (HIDDEN, PIXELS),
}


def build(params, images):
    """The negative ELBO per image."""
    g = scg.Graph(np.float32)
    p = {name: g.param(name, value) for name, value in params.items()}
    x = g.input("x", images)
    h = np.maximum(dense(p, "encoder", x), 0)
    posterior = scg.Normal(dense(p, "mean", h), np.exp(dense(p, "log_scale", h)))
    z = g.stochastic("z", posterior)
    likelihood = scg.Bernoulli(logits=dense(p, "pixels", np.maximum(dense(p, "decoder", z), 0)))
    g.deterministic("ink", likelihood.mean)
    g.cost("reconstruction", -likelihood.log_prob(x) / len(images))
    g.cost("kl", scg.kl(posterior, scg.Normal(0.0, 1.0)) / len(images))
    return g


def train(images, steps, seed=0):
    s = scg.surrogate(build(initial_layers(LAYERS, seed), images[:BATCH]), samples=1, seed=seed)
    print(s, end="\n\n")
    return scg.fit(s, steps, scg.Adam(LEARNING_RATE), data={"x": images}).params


def elbo(params, images):
    return -scg.surrogate(build(params, images), samples=16).value(seed=0)


def save_picture(params, images, path):
    s = scg.surrogate(build(params, images), samples=1)
    from_prior = np.random.default_rng(0).standard_normal((len(images), LATENT))
    rows = {
        "Held-out digits": images,
        "Their reconstructions": s.sample(seed=0, names=["ink"])["ink"][0],
        "Generated from the prior": s.sample(given={"z": from_prior}, names=["ink"])["ink"][0],
    }
    figure = Figure(figsize=(10, 5), layout="constrained")
    for axes, (title, row) in zip(figure.subplots(len(rows)), rows.items()):
        grid = row.reshape(2, -1, 28, 28).transpose(0, 2, 1, 3).reshape(2 * 28, -1)
        axes.imshow(grid, cmap="gray_r", vmin=0, vmax=1)
        axes.set_title(title, loc="left")
        axes.set_axis_off()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--picture", type=Path, default=Path("out/vae.png"))
    args = parser.parse_args(argv)
    training, held_out = load_digits()
    start = time.perf_counter()
    params = train(training, args.steps)
    print(f"Trained for {args.steps} steps in {time.perf_counter() - start:.1f} s")
    score = elbo(params, held_out)
    print(f"Held-out ELBO: {score:.2f} nats per image")
    save_picture(params, held_out[:32], args.picture)
    print(f"Saved {args.picture}")
    return score


if __name__ == "__main__":
    main()
