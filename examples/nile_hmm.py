"""A hidden Markov model of the Nile's flow, which fell around 1898: `python -m examples.nile_hmm`.

The posterior over the regimes is a Markov chain too, so the ELBO can reach the log-likelihood. The compiler
finds the chain, and sums over its 2¹⁰⁰ paths exactly. The data are Cobb's (1978), as statsmodels ships them.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import norm
from statsmodels.datasets import nile

import scg
from examples.report import check, save

STEPS = 3000


def build(flows):
    """The negative ELBO. The year before the first is in regime 0."""
    g = scg.Graph()
    means = g.param("means", np.quantile(flows, [0.75, 0.25]), "positive")
    noise = g.param("noise", flows.std(), "positive")
    moves = g.param("moves", [[0.9, 0.1], [0.1, 0.9]], "simplex")
    guesses = g.param("guesses", np.zeros((len(flows), 2, 2)))  # logits of each year's regime, given the last

    def step(last, year):
        flow, guess = year
        posterior = scg.Categorical(logits=guess[last])
        regime = g.stochastic("regime", posterior)
        g.cost("misfit", -scg.Normal(means[regime], noise).log_prob(flow))
        g.cost("kl", scg.kl(posterior, scg.Categorical(probs=moves[last])))
        return regime, None

    g.scan(step, 0, xs=(flows, guesses))
    return g


def forward_backward(params, flows):
    """The exact log-likelihood, and each year's posterior over the regimes, without scg."""
    densities = norm.pdf(flows[:, None], params["means"], params["noise"])
    belief, filtered, total = np.array([1.0, 0.0]), [], 0.0
    for density in densities:
        joint = belief @ params["moves"] * density
        belief, total = joint / joint.sum(), total + np.log(joint.sum())
        filtered.append(belief)
    smoothed = [belief]
    for belief in filtered[-2::-1]:
        smoothed.append(belief * (params["moves"] @ (smoothed[-1] / (belief @ params["moves"]))))
    return total, np.array(smoothed[::-1])


def plot(years, flows, means, low, exact_low):
    figure, (top, bottom) = plt.subplots(2, figsize=(8, 5), sharex=True, layout="constrained")
    top.plot(years, flows, ".-", color="grey", linewidth=0.5, label="measured")
    top.plot(years, means[0] + (means[1] - means[0]) * low, label="posterior mean")
    top.set(ylabel="flow at Aswan (10⁸ m³)")
    top.legend(ncols=2)
    bottom.plot(years, low, ".", label="scg")
    bottom.plot(years, exact_low, "k", linewidth=0.8, label="forward-backward")
    bottom.set(xlabel="year", ylabel="probability of the low regime")
    bottom.legend()
    return figure


def main():
    years, flows = nile.load().data.to_numpy().T
    g = build(flows)
    s = scg.surrogate(g, samples=1)
    print(s, end="\n\n")
    # The posterior goes first. While it is uniform, it pulls the two means together, and they may swap.
    params = scg.fit(scg.surrogate(g, samples=1, wrt=["guesses"]), 100, scg.Adam(0.1)).params
    params = scg.fit(s, STEPS, scg.Adam(lambda step: 0.05 * (1 - step / STEPS), beta2=0.99), params).params
    low = scg.surrogate(g, samples=10_000, seed=0).sample(params)["regime"].mean(0)

    elbo, (exact, smoothed) = -s.value(params), forward_backward(params, flows)
    error = abs(low - smoothed[:, 1]).max()
    save(plot(years, flows, params["means"], low, smoothed[:, 1]), "nile_hmm")
    check(0 <= exact - elbo < 0.01, f"the ELBO {elbo:.4f} is within 0.01 below the forward algorithm's {exact:.4f}")
    check(error < 0.02, f"each year's probability is within 0.02 of forward-backward's: at worst {error:.3f}")
    check(np.array_equal(low > 0.5, years > 1898), "the flow falls once, after 1898, as Cobb found")


if __name__ == "__main__":
    main()
