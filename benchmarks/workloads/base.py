"""The `Workload` type, and the helpers that models share."""

from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import numpy as np

import scg

LOG_ROOT_TAU = float(0.5 * np.log(2 * np.pi))
# `logistic`, `vae` and `belief_net` draw from this in turn, so their data depend on the order in which they are built.
HEADLINE_RNG = np.random.default_rng(0)


@dataclass
class Workload:
    """A model with its data, as a graph and as a surrogate loss written by hand.

    `by_hand` passes each value that the graph names through `peer.named`, so that `sample` has a peer too.
    """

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

    def textbook(self, **options):
        """Return the surrogate with each node's estimator named, so that it has no more than its peers by hand."""
        s, declare = self.surrogate(), scg.Graph.stochastic

        def stochastic(g, name, dist, shape=None, estimator=None, **settings):
            named = estimator or s.tuner.base.plan.estimator(name).name
            return declare(g, name, dist, shape, named, **settings)

        with mock.patch.object(scg.Graph, "stochastic", stochastic):
            return self.surrogate(**options)


def leave_one_out(peer, q):
    """Return each sample's cost less the mean of the others', under stop-gradient. Samples are on the first axis."""
    return peer.stop_gradient(q - q.mean(0)) * (len(q) / (len(q) - 1))


def kl_to_standard_normal(lib, loc, log_scale):
    """Return KL(Normal(loc, exp(log_scale)) ‖ Normal(0, 1)) for each element."""
    return 0.5 * (loc**2 + lib.exp(2 * log_scale) - 1) - log_scale


def scaled(size, scale):
    """Return size · scale as an odd number of at least 3, so that no vector width divides it."""
    return max(int(size * scale) | 1, 3)


def weights(rng, *shape):
    return 0.05 * rng.standard_normal(shape)


def named_weights(rng, **shapes):
    """Return small random weights of each shape, by name."""
    return {name: weights(rng, *shape) for name, shape in shapes.items()}


def layers(rng, name, *sizes):
    """Return the weights and biases of a dense network with layers of these sizes."""
    params = {f"{name}_w{k}": rng.standard_normal(sizes[k : k + 2]) / sizes[k] ** 0.5 for k in range(len(sizes) - 1)}
    return params | {f"{name}_b{k}": weights(rng, size) for k, size in enumerate(sizes[1:])}


def net(activation, p, name, x, k=0):
    """Apply the network that `layers` made. The last layer has no activation."""
    x = x @ p[f"{name}_w{k}"] + p[f"{name}_b{k}"]
    return net(activation, p, name, activation(x), k + 1) if f"{name}_w{k + 1}" in p else x


def cost_to_go(peer, costs):
    """Return the sum of each step's cost and all later ones. Only the JAX peer can run this."""
    return peer.jax.lax.cumsum(costs, 0, reverse=True)
