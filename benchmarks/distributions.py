"""Draw + `log_prob` + gradient for every distribution, beside `torch.distributions` and NumPyro under `jit`.

    python -m benchmarks.distributions [--dtype float32] [NAME ...]

Each element has arguments of its own. The cost is the draw's `log_prob`, plus its sine, so that the path
through the draw cannot cancel. A peer that has no pathwise derivative for a family, as for all discrete
ones, only differentiates `log_prob` of its draw.
"""

import argparse
import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions
import torch

import scg
from benchmarks.timing import median_times, seconds

jax.config.update("jax_enable_x64", True)
CLASSES = 5
REAL, POSITIVE, SHAPE = (-1, 1), (0.5, 2), (0.5, 20)
TRIANGLE = np.eye(CLASSES) + 0.3 * np.tri(CLASSES, k=-1)


def named(name, *fixed, **ranges):
    """For a family that all libraries spell alike. Each argument is uniform on its range."""
    return ranges, lambda library, _, **arguments: getattr(library, name)(*fixed, **arguments)


def squashed(library, _, loc, scale):
    if library is numpyro.distributions:
        return library.TransformedDistribution(library.Normal(loc, scale), library.transforms.SigmoidTransform())
    return library.TransformedDistribution(library.Normal(loc, scale), library.SigmoidTransform())


FAMILIES = {
    **{
        name: named(name, loc=REAL, scale=POSITIVE)
        for name in ["Normal", "LogNormal", "Laplace", "Logistic", "Gumbel", "Cauchy"]
    },
    "HalfNormal": named("HalfNormal", scale=POSITIVE),
    "TruncatedNormal": named("TruncatedNormal", loc=REAL, scale=POSITIVE, low=(-2, 0), high=(1, 3)),
    "Uniform": named("Uniform", low=REAL, high=(2, 3)),
    "Exponential": named("Exponential", rate=POSITIVE),
    "StudentT": named("StudentT", df=(2, 30), loc=REAL, scale=POSITIVE),
    **{name: named(name, concentration=SHAPE, rate=POSITIVE) for name in ("Gamma", "InverseGamma")},
    "Chi2": named("Chi2", df=(1, 30)),
    "Beta": named("Beta", concentration1=SHAPE, concentration0=SHAPE),
    "Kumaraswamy": named("Kumaraswamy", concentration1=(1, 5), concentration0=(1, 5)),
    "Weibull": named("Weibull", scale=POSITIVE, concentration=POSITIVE),
    "Pareto": named("Pareto", scale=POSITIVE, alpha=(2, 5)),
    "VonMises": named("VonMises", loc=REAL, concentration=SHAPE),
    "Transformed": ({"loc": REAL, "scale": POSITIVE}, squashed),
    "Bernoulli": named("Bernoulli", logits=REAL),
    "Binomial": named("Binomial", 50, logits=(-3, 3)),
    "Poisson": named("Poisson", rate=SHAPE),
    "Geometric": named("Geometric", logits=REAL),
    "NegativeBinomial": (
        {"total_count": SHAPE, "logits": REAL},
        lambda library, _, **arguments: getattr(library, "NegativeBinomialLogits", library.NegativeBinomial)(
            **arguments
        ),
    ),
}
# Their arguments have a last axis of `CLASSES`, which counts towards the elements.
VECTOR_FAMILIES = {
    "Dirichlet": named("Dirichlet", concentration=SHAPE),
    "MultivariateNormal": (
        {"loc": REAL, "size": POSITIVE},
        lambda library, array, loc, size: library.MultivariateNormal(loc, scale_tril=size[..., None] * array(TRIANGLE)),
    ),
    "Categorical": named("Categorical", logits=REAL),
    "OneHotCategorical": named("OneHotCategorical", logits=REAL),
    "Multinomial": named("Multinomial", 20, logits=REAL),
    "Mixture": (
        {"logits": REAL, "loc": REAL},
        lambda library, _, logits, loc: library.MixtureSameFamily(
            library.Categorical(logits=logits), library.Normal(loc, 1.0)
        ),
    ),
}


def scg_call(make, params, dtype):
    g = scg.Graph(dtype)
    d = make(scg, np.asarray, **{name: g.param(name, value) for name, value in params.items()})
    x = g.stochastic("x", d, estimator="score" if d.discrete else None, baseline=None)
    g.cost("log_prob", d.log_prob(x))
    g.cost("sine", np.sin(x))
    s = scg.surrogate(g, samples=1, seed=0)
    return lambda: s.grad(params)


def torch_call(make, params, dtype):
    leaves = {name: torch.tensor(value, requires_grad=True) for name, value in params.items()}

    def call():
        d = make(torch.distributions, lambda x: torch.as_tensor(x.astype(dtype)), **leaves)
        x = d.rsample() if d.has_rsample else d.sample()
        return torch.autograd.grad(d.log_prob(x).sum() + torch.sin(x).sum(), list(leaves.values()))

    return call


def numpyro_call(make, params, dtype):
    @jax.jit
    def step(params, key):
        def cost(params):
            d = make(numpyro.distributions, lambda x: jnp.asarray(x, dtype), **params)
            drawn_from = d if d.has_rsample else jax.lax.stop_gradient(d)
            x = drawn_from.sample(key)
            return d.log_prob(x).sum() + jnp.sin(x).sum()

        return jax.value_and_grad(cost)(params)

    on_device, key = jax.device_put(params), jax.random.key(0)
    return lambda: jax.block_until_ready(step(on_device, key))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*FAMILIES, *VECTOR_FAMILIES])
    parser.add_argument("--dtype", default="float64")
    args = parser.parse_args()
    dtype, rng, speedups = np.dtype(args.dtype), np.random.default_rng(0), []
    jax.config.update("jax_enable_x64", dtype == np.float64)
    torch.distributions.Distribution.set_default_validate_args(False)
    numpyro.enable_validation(False)
    print("| Distribution | 100: scg, µs | Faster peer, µs | Speed-up | 10⁶: scg, ms | Faster peer, ms | Speed-up |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in args.names:
        (ranges, make), cells = (FAMILIES | VECTOR_FAMILIES)[name], [name]
        for size, unit, digits in ((100, 1e6, 0), (10**6, 1e3, 1)):
            shape = (size // CLASSES, CLASSES) if name in VECTOR_FAMILIES else (size,)
            params = {key: rng.uniform(*ends, shape).astype(dtype) for key, ends in ranges.items()}
            calls = {"scg": scg_call(make, params, dtype)}
            for peer, library, build in (
                ("torch", torch.distributions, torch_call),
                ("NumPyro", numpyro.distributions, numpyro_call),
            ):
                if hasattr(library, name) or name in ("Mixture", "Transformed"):
                    calls[peer] = build(make, params, dtype)
            second = {peer: (call(), seconds(call))[1] for peer, call in calls.items()}
            fastest = min(second[peer] for peer in calls if peer != "scg")
            contenders = {
                peer: call for peer, call in calls.items() if peer == "scg" or second[peer] < 2 * fastest + 0.01
            }
            times = median_times(contenders, budget=0.03)
            ours = times.pop("scg")
            best = min(times, key=times.get)
            speedups.append(times[best] / ours)
            cells += [f"{unit * ours:.{digits}f}", f"{unit * times[best]:,.{digits}f} ({best})", f"{speedups[-1]:.1f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\nSpeed-ups: least {min(speedups):.2f}, geometric mean {math.exp(np.mean(np.log(speedups))):.1f}")


if __name__ == "__main__":
    main()
