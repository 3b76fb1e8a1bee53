"""What workloads share."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import scg


@dataclass
class Workload:
    """`by_hand` passes each value that the graph names through `peer.named`, so that `sample` has a peer."""

    params: dict
    samples: int
    dtype: str
    graph: Callable  # (g, params) -> None
    by_hand: Callable  # (peer, params) -> surrogate loss
    jax_only: bool = False

    def __post_init__(self):
        self.params = {name: np.asarray(value, self.dtype) for name, value in self.params.items()}

    def surrogate(self, **options):
        g = scg.Graph(np.dtype(self.dtype))
        self.graph(g, {name: g.param(name, value) for name, value in self.params.items()})
        return scg.surrogate(g, samples=self.samples, seed=0, **options)


def leave_one_out(peer, q):
    return peer.hold(q - q.mean(0)) * (len(q) / (len(q) - 1))


def divergence(lib, loc, log_scale):
    """From a standard normal, for each element."""
    return 0.5 * (loc**2 + lib.exp(2 * log_scale) - 1) - log_scale


def scaled(size, scale):
    """An odd size."""
    return max(int(size * scale) | 1, 3)


def weights(rng, *shape):
    return 0.05 * rng.standard_normal(shape)
