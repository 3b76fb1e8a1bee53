"""Hard attention on handwritten digits: `python -m examples.attention`.

A net uncovers three of an image's 25 patches, and chooses each from what it has seen. Its rival is the same
net, trained and tested on random glimpses.
"""

import matplotlib.pyplot as plt
import numpy as np

import scg
from examples.digits import PIXELS, dense, initial_layers, load_labelled_digits
from examples.report import check, save

GLIMPSES, HIDDEN, BATCH, SAMPLES, STEPS = 3, 100, 50, 4, 3000
STRIPS = [(start <= np.arange(28)) & (np.arange(28) < start + 8) for start in range(0, 21, 5)]
PATCHES = np.array([np.outer(rows, columns).ravel() for rows in STRIPS for columns in STRIPS], np.float32)
LAYERS = {"hidden": (PIXELS, HIDDEN), "gaze": (HIDDEN, len(PATCHES)), "label": (HIDDEN, 10)}


def perceive(p, images, seen):
    """The net gets 1 for ink, −1 for paper, and 0 for a pixel that it has not seen."""
    return np.maximum(dense(p, "hidden", (2 * images - 1) * seen), 0)


def learned_gaze(p, images, seen):
    return dense(p, "gaze", perceive(p, images, seen))


def random_gaze(p, images, seen):
    return np.zeros((len(images), len(PATCHES)))


def train(gaze, images, labels, steps):
    g = scg.Graph(np.float32)
    p = {name: g.param(name, value) for name, value in initial_layers(LAYERS).items()}
    x, y, curiosity = g.input("x", images[:BATCH]), g.input("y", labels[:BATCH]), g.input("curiosity", 0.0)

    def step(seen, _):
        policy = scg.Categorical(logits=gaze(p, x, seen))
        g.cost("habit", -curiosity * policy.entropy().mean())  # or it settles on the same places in every image
        return np.maximum(seen, scg.take(PATCHES, g.stochastic("place", policy))), None

    seen, _ = g.scan(step, np.zeros(x.shape), length=GLIMPSES)
    g.cost("mistake", -scg.Categorical(logits=dense(p, "label", perceive(p, x, seen))).log_prob(y).mean())
    s = scg.surrogate(g, samples=SAMPLES, seed=0)
    print(s, end="\n\n")

    def schedule(step):
        return {"curiosity": 0.1 * (1 - step / steps)}

    return scg.fit(s, steps, scg.Adam(3e-3), data={"x": images, "y": labels}, inputs=schedule).params


def classify(gaze, p, images):
    """Each image's label and the places that were seen, in plain NumPy."""
    rng, seen, places = np.random.default_rng(0), np.zeros(images.shape), []
    for _ in range(GLIMPSES):
        logits = gaze(p, images, seen)
        places.append(np.argmax(logits + rng.gumbel(size=logits.shape), axis=1))
        seen = np.maximum(seen, PATCHES[places[-1]])
    return dense(p, "label", perceive(p, images, seen)).argmax(1), np.transpose(places)


def plot(images, guesses, places):
    figure, panels = plt.subplots(3, 8, figsize=(11, 5), layout="constrained")
    for axes, image, guess, visited in zip(panels.flat, images, guesses, places):
        axes.imshow(image.reshape(28, 28), cmap="gray_r", vmax=1.6)
        for order, place in enumerate(visited):
            axes.contour(PATCHES[place].reshape(28, 28), [0.5], colors=f"C{order}")
        axes.set(title=f"read as {guess}", xticks=[], yticks=[])
    figure.supxlabel("The first glimpse is blue, the second orange and the third green")
    return figure


def main(steps=STEPS):
    (images, labels), (held_out, answers) = load_labelled_digits()
    guesses, places = classify(learned_gaze, train(learned_gaze, images, labels, steps), held_out)
    blind_guesses, _ = classify(random_gaze, train(random_gaze, images, labels, steps), held_out)
    ours, blind = np.mean(guesses == answers), np.mean(blind_guesses == answers)
    save(plot(held_out, guesses, places), "attention")
    check(ours > blind + 0.15, f"held-out accuracy is {ours:.1%}, against {blind:.1%} with random glimpses")


if __name__ == "__main__":
    main()
