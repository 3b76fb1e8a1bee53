"""Bayesian logistic regression on breast cancer data: `python -m examples.logistic_regression`.

A diagonal Gaussian posterior is fitted on minibatches, and judged against the best one, found by quadrature.
The data are Wolberg, Street and Mangasarian's, as scikit-learn ships them.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, log_expit, roots_hermitenorm
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import StandardScaler

import scg
from examples.report import check, save

BATCH, SAMPLES, STEPS = 32, 50, 10_000


def build(features, labels):
    """The negative ELBO of all the data, estimated on a minibatch."""
    g, (rows, size) = scg.Graph(), features.shape
    x, y = g.input("x", features[:BATCH]), g.input("y", labels[:BATCH])
    posterior = scg.Normal(g.param("loc", np.zeros(size)), g.param("scale", np.ones(size), "positive"))
    weights = g.stochastic("weights", posterior)
    g.cost("misfit", -scg.Bernoulli(logits=x @ weights).log_prob(y) * rows / BATCH)
    g.cost("kl", scg.kl(posterior, scg.Normal(0.0, 1.0)))
    return g


def exact_loss(flat, signed):
    """The negative ELBO and its gradient, without scg. Each row's margin is normal, so quadrature is in one axis."""
    (loc, scale), (nodes, weights) = flat.reshape(2, -1), roots_hermitenorm(200)
    spread, weights = np.sqrt(signed**2 @ scale**2), weights / weights.sum()
    margins = (signed @ loc)[:, None] + spread[:, None] * nodes
    loss = np.sum((loc**2 + scale**2 - 1) / 2 - np.log(scale)) - np.sum(log_expit(margins) @ weights)
    slopes = expit(-margins) * weights
    by_scale = scale - 1 / scale - scale * (slopes @ nodes / spread @ signed**2)
    return loss, np.concatenate([loc - slopes.sum(1) @ signed, by_scale])


def plot(fitted, best, names):
    figure, axes = plt.subplots(figsize=(7, 8), layout="constrained")
    for label, (loc, spread), shift in [("scg", fitted, -0.15), ("optimum by quadrature", best, 0.15)]:
        axes.errorbar(loc, np.arange(len(loc)) + shift, xerr=spread, fmt=".", label=label)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="weight towards benign: posterior mean ± standard deviation", ylim=(len(names), -1))
    figure.legend(loc="outside upper right", ncols=2)
    return figure


def main():
    data = load_breast_cancer()
    features = np.column_stack([StandardScaler().fit_transform(data.data), np.ones(len(data.data))])
    s = scg.surrogate(build(features, data.target), samples=SAMPLES, seed=0)
    print(s, end="\n\n")
    optimizer = scg.Adam(lambda step: 0.02 * (1 - step / STEPS))
    params = scg.fit(s, STEPS, optimizer, data={"x": features, "y": data.target}).params

    signed, size = features * (2 * data.target[:, None] - 1), features.shape[1]
    bounds = [(None, None)] * size + [(1e-3, None)] * size
    best = minimize(exact_loss, np.repeat([0.0, 1.0], size), (signed,), jac=True, bounds=bounds)
    fitted = np.stack([params["loc"], params["scale"]])
    elbo = -exact_loss(fitted, signed)[0]
    save(plot(fitted, best.x.reshape(2, -1), [*data.feature_names, "bias"]), "logistic_regression")
    check(abs(elbo + best.fun) < 0.5, f"the ELBO {elbo:.3f} is within 0.5 of the optimum, {-best.fun:.3f}")


if __name__ == "__main__":
    main()
