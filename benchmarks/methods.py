"""For each of the compiler's variance reductions, a model that it serves, measured with it and without."""

import jax

from benchmarks.efficiency import beside_experts
from benchmarks.experts import dynamics, variational
from benchmarks.precision import compiled, with_settings

METHODS = {  # the model, its size, and the textbook's estimator
    "critics": (dynamics.epidemic, 60, "score"),
    "the score, where slopes explode": (dynamics.chaos, 15, "pathwise"),
    "the sampling scheme": (dynamics.steering, 20, "pathwise"),
    "closed forms": (variational.poisson_factors, 20, "pathwise"),
    "local reparameterisation": (variational.bayesian_net, 100, "pathwise"),
    "sticking the landing": (variational.full_rank, 200, "pathwise"),
    "DReG": (variational.importance_weighted, 64, "pathwise"),
}


def three_ways(method, repeats):
    """Return the measurements of the textbook's estimator, the default and the best expert, and the default itself."""
    make, size, estimator = METHODS[method]
    with jax.enable_x64(True):
        model = make(size)._replace(repeats=repeats)
        with with_settings(estimator=estimator):
            textbook = compiled(model, model.samples, sampling="iid")
        default = compiled(model, model.samples)
        found, best = beside_experts(model, {"textbook": textbook.grad, "default": default.grad}, budget=0.05)
    return {"textbook": found["textbook"], "default": found["default"], "expert": found[best]}, default
