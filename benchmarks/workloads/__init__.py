"""Models to time, each as a graph and as the surrogate loss that an expert would write by hand."""

from functools import partial

from benchmarks.workloads import applied, core, held_out, practical, varied


def sized(models):
    return {
        f"{model.__name__}/{scale:g}/{dtype}": partial(model, scale, dtype)
        for model in models
        for scale in (0.1, 1, 10)
        for dtype in ("float32", "float64")
    }


SUITES = {
    "core": core.WORKLOADS,
    "held_out": sized(held_out.MODELS),
    "practical": sized(practical.MODELS),
    "varied": sized(varied.MODELS + applied.MODELS),
}
WORKLOADS = {name: build for suite in SUITES.values() for name, build in suite.items()}
