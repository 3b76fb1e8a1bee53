"""The models of `latent_models` in Pyro."""

import pyro
import torch
from pyro.infer import TraceEnum_ELBO, TraceGraph_ELBO

from benchmarks.latent_models import SAMPLES, programs

pyro.enable_validation(False)


def pyro_call(model, params, enumerated):
    pyro.clear_param_store()  # which holds the moving averages
    p = {name: torch.tensor(value, requires_grad=True) for name, value in params.items()}
    nesting = int(not model.is_chain)
    if enumerated:
        elbo = TraceEnum_ELBO(max_plate_nesting=nesting)
    else:
        elbo = TraceGraph_ELBO(SAMPLES, max_plate_nesting=nesting, vectorize_particles=True)
    settings = {"baseline": {"use_decaying_avg_baseline": True}}
    markov = pyro.markov if enumerated else iter
    generative, guide = programs(
        model, pyro, pyro.distributions, torch, p, torch.tensor(model.data), enumerated, settings, markov
    )

    def registering():
        for name, leaf in p.items():  # the ELBO differentiates only if it sees a parameter
            pyro.param(f"{name} {enumerated}", leaf)
        guide()

    def call():
        for leaf in p.values():
            leaf.grad = None
        elbo.loss_and_grads(generative, registering)
        return {name: leaf.grad.numpy() for name, leaf in p.items()}

    return call
