"""Models to time, each as a graph and as the surrogate loss that an expert would write by hand.

There is one module for each subject. Its `MODELS` take a scale and a float type. So do those in `JAX_ONLY`, whose
hand-written loss needs JAX, mostly for a library routine or for algebra that the graph does not spell out.
Nothing here imports JAX, which would distort the benchmarks of memory.
"""

from functools import partial

from benchmarks.workloads import (
    control,
    discrete,
    finance,
    linear_algebra,
    networks,
    regression,
    reinforcement,
    simulation,
    time_series,
    variational,
)

_SUBJECTS = (
    regression,
    variational,
    discrete,
    time_series,
    networks,
    linear_algebra,
    control,
    reinforcement,
    finance,
    simulation,
)


def _sized(models):
    """Return each model's builders at three scales and in both float types, by names such as "heston/10/float32"."""
    return {
        f"{model.__name__}/{scale:g}/{dtype}": partial(model, scale, dtype)
        for model in models
        for scale in (0.1, 1, 10)
        for dtype in ("float32", "float64")
    }


# A small set at the models' usual sizes, which `make bench` times.
HEADLINE = {
    "mixed_16": partial(discrete.mixed, 16),
    "mixed_1e6": partial(discrete.mixed, 10**6),
    "logistic": regression.logistic,
    "vae": variational.vae,
    "belief_net": variational.belief_net,
    "asian": finance.asian,
    "cartpole": control.cartpole,
}
WORKLOADS = HEADLINE | _sized(model for subject in _SUBJECTS for model in subject.MODELS)
JAX_ONLY = _sized(model for subject in _SUBJECTS for model in subject.JAX_ONLY)
SUITES = {"headline": HEADLINE, "jax_only": JAX_ONLY} | {
    subject.__name__.rpartition(".")[2]: _sized(subject.MODELS + subject.JAX_ONLY) for subject in _SUBJECTS
}
