"""Draws the pictures of the README and the manual: `python -m tests.manual_pictures`."""

from pathlib import Path

import scg
from examples import cartpole

FOLDER = Path(__file__).parent.parent / "docs" / "images"


def draw_all(folder):
    g = scg.Graph()
    g.cost("exceeds", g.stochastic("x", scg.Normal(0.0, 1.0)) > g.param("theta", 0.0))
    g.draw(folder / "graph.svg")
    scg.surrogate(g).draw(folder / "surrogate.svg")
    cartpole.build().draw(folder / "cartpole.svg", highlight="push")


if __name__ == "__main__":
    draw_all(FOLDER)
