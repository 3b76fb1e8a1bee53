"""A run with every kind of state. `python -m tests.models_to_fit FOLDER` kills it 20 times, and prints the results."""

import hashlib
import multiprocessing
import sys
import time
from pathlib import Path

import numpy as np

import scg

DATA = {"x": np.arange(23) / 8, "y": np.arange(23) % 3}


def model(dtype=np.float64, target=1.0, family=scg.Normal, size=2, constraint="positive", **options):
    """tests/data/checkpoint_v1.npz holds 10 steps of it, so it must stay as it is."""
    g = scg.Graph(dtype)
    x, y, weight = g.input("x", np.zeros(5)), g.input("y", np.zeros(5, int)), g.input("weight", 1.0)
    z = g.stochastic("z", family(g.param("loc", np.zeros(size)), g.param("scale", 1.0, constraint)))
    coin = g.stochastic("coin", scg.Bernoulli(logits=g.param('θ/"\0', 0.0)), baseline=scg.MovingAverage(0.8))
    g.cost("fit", (z.sum() + coin * y - target * x) ** 2)
    g.cost("prior", weight * g.param("fixed", 0.5) * z**2)
    return scg.surrogate(g, **{"samples": 3, "seed": 0, "wrt": ["loc", "scale", 'θ/"\0'], **options})


def train(s, steps, **options):
    defaults = {
        "optimizer": scg.Adam(lambda step: 0.1 / (1 + step) ** 0.5),
        "data": DATA,
        "inputs": lambda step: {"weight": 1 / (1 + step)},
        "clip_norm": 20,
    }
    return scg.fit(s, steps, **defaults | options)


def bits(result):
    return hashlib.sha256(b"".join(x.tobytes() for x in (result.history, *result.params.values()))).hexdigest()


def kill_and_resume(folder):
    s, steps, fork = model(), 300, multiprocessing.get_context("fork")
    train(s, 1)  # compiles, so that the children go straight to work

    def in_child(path, started, **options):
        def work():
            started.set()
            path.with_suffix(".txt").write_text(bits(train(s, steps, checkpoint=path, **options)))

        child = fork.Process(target=work)
        child.start()
        started.wait()
        return child

    in_child(folder / "whole.npz", fork.Event()).join()
    print((folder / "whole.txt").read_text())
    for k, moment in enumerate(np.random.default_rng(0).uniform(0, 0.1, 20)):
        path = folder / f"{k}.npz"
        child = in_child(path, fork.Event(), checkpoint_every=1, callback=lambda *_: time.sleep(0.0004))
        time.sleep(moment)
        child.kill()
        child.join()
        reached = len(np.load(path)["history"]) if path.exists() else 0
        in_child(path, fork.Event()).join()
        print(path.with_suffix(".txt").read_text(), reached)


if __name__ == "__main__":
    kill_and_resume(Path(sys.argv[1]))
