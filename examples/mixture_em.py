"""Variational EM for a Gaussian mixture: `python -m examples.mixture_em`.

One graph gives both steps, through `wrt=`. The data are Fisher's irises, as scikit-learn ships them.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import multivariate_normal
from sklearn.cluster import KMeans
from sklearn.datasets import load_iris
from sklearn.mixture import GaussianMixture

import scg
from examples.report import check, save

CLUSTERS, ROUNDS = 3, 60


def build(points, centres):
    """The negative ELBO. Each point's cluster is summed out exactly, so one sample is enough."""
    g = scg.Graph()
    weights = g.param("weights", np.full(CLUSTERS, 1 / CLUSTERS), "simplex")
    means = g.param("means", centres)
    factors = g.param("factors", np.tile(0.5 * np.eye(points.shape[1]), (CLUSTERS, 1, 1)), "cholesky")
    posterior = scg.Categorical(logits=g.param("logits", np.zeros((len(points), CLUSTERS))))
    z = g.stochastic("z", posterior)
    g.cost("misfit", -scg.MultivariateNormal(means[z], scale_tril=factors[z]).log_prob(points))
    g.cost("kl", scg.kl(posterior, scg.Categorical(probs=weights)))
    return g


def log_likelihood(params, points):
    """By SciPy."""
    clusters = zip(params["weights"], params["means"], params["factors"])
    return np.log(sum(w * multivariate_normal(mean, f @ f.T).pdf(points) for w, mean, f in clusters)).sum()


def plot(iris, params, elbos, best):
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    left.scatter(*iris.data[:, 2:].T, c=scg.softmax(params["logits"]) * 0.8, s=14)
    angles = np.linspace(0, 2 * np.pi, 100)
    for mean, factor, colour in zip(params["means"], params["factors"], 0.8 * np.eye(3)):
        petals = np.linalg.cholesky((factor @ factor.T)[2:, 2:])
        left.plot(*(mean[2:, None] + 2 * petals @ [np.cos(angles), np.sin(angles)]), color=colour)
    left.set(xlabel=iris.feature_names[2], ylabel=iris.feature_names[3], title="Clusters, to two standard deviations")
    right.plot(np.arange(1, len(elbos) + 1), elbos, label="ELBO")
    right.axhline(best, color="k", linestyle="--", label="log-likelihood of GaussianMixture")
    right.set(xlabel="round of E and M", ylabel="nats")
    right.legend()
    return figure


def main():
    iris = load_iris()
    g = build(iris.data, KMeans(CLUSTERS, n_init=10, random_state=0).fit(iris.data).cluster_centers_)
    e_step = scg.surrogate(g, samples=1, wrt=["logits"])
    m_step = scg.surrogate(g, samples=1, wrt=["weights", "means", "factors"])
    print(e_step, end="\n\n")
    params, elbos = e_step.params, []
    for _ in range(ROUNDS):
        params = scg.fit(e_step, 50, scg.SGD(1.0), params).params
        params = scg.fit(m_step, 50, scg.Adam(0.003), params).params
        elbos.append(-m_step.value(params))

    ours = log_likelihood(params, iris.data)
    best = GaussianMixture(CLUSTERS, tol=1e-8, random_state=0).fit(iris.data).score_samples(iris.data).sum()
    save(plot(iris, params, elbos, best), "mixture_em")
    check(abs(ours - best) < 0.1, f"the log-likelihood {ours:.3f} is within 0.1 of scikit-learn's, {best:.3f}")
    check(0 <= ours - elbos[-1] < 0.5, f"the ELBO {elbos[-1]:.3f} is below it, by less than 0.5")


if __name__ == "__main__":
    main()
