"""Five small graphs, with their surrogates and gradients: `python -m examples.paper_graphs`.

Their shapes are from Schulman, Heess, Weber and Abbeel, "Gradient Estimation Using Stochastic Computation
Graphs" (2015). Each draw asks for the score function, as there. Without `estimator=`, most would be pathwise.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.special import expit

import scg
from examples.report import check_estimates, output, save


def square_then_circle(g, theta):
    x = g.deterministic("x", np.sin(theta))
    y = g.stochastic("y", scg.Normal(x, 1.0), estimator="score")
    g.cost("f", y**2)


def circle_then_square(g, theta):
    x = g.stochastic("x", scg.Normal(theta, 1.0), estimator="score")
    y = g.deterministic("y", np.sin(x))
    g.cost("f", y**2)


def two_circles(g, theta):
    x = g.stochastic("x", scg.Bernoulli(logits=theta), estimator="score")
    y = g.stochastic("y", scg.Poisson(1 + 2 * x), estimator="score")
    g.cost("f", y**2)


def two_paths(g, theta):
    x = g.stochastic("x", scg.Normal(theta, 1.0), estimator="score")
    y = g.deterministic("y", np.cos(theta))
    g.cost("f", x * y)


def two_costs(g, theta):
    x1 = g.stochastic("x1", scg.Normal(g.input("x0", 1.0) + theta, 1.0), estimator="score")
    x2 = g.stochastic("x2", scg.Normal(x1 + theta, 1.0), estimator="score")
    g.cost("f1", x1)
    g.cost("f2", np.cos(x2))


GRADIENTS = {
    square_then_circle: lambda t: np.sin(2 * t),
    circle_then_square: lambda t: np.sin(2 * t) / np.e**2,
    two_circles: lambda t: 10 * expit(t) * expit(-t),
    two_paths: lambda t: np.cos(t) - t * np.sin(t),
    two_costs: lambda t: 1 - 2 * np.sin(1 + 2 * t) / np.e,
}


def show(axes, drawable, name):
    drawable.draw(path := output(f"paper_graphs_{name}.png"))
    axes.imshow(plt.imread(path))
    axes.set_axis_off()


def main():
    thetas, curve, results = np.linspace(-2, 2, 9), np.linspace(-2, 2, 200), []
    figure, rows = plt.subplots(
        5, 3, figsize=(16, 15), width_ratios=[3, 6, 3], height_ratios=[1, 1, 1, 1, 1.8], layout="constrained"
    )
    for (declare, gradient), (left, middle, right) in zip(GRADIENTS.items(), rows):
        g, name = scg.Graph(), declare.__name__
        declare(g, g.param("theta", 0.0))
        s = scg.surrogate(g, samples=1000, seed=0)
        print(f"{name}: {s}", end="\n\n")
        found = [s.estimate({"theta": theta}) for theta in thetas]
        means, errors = np.transpose([(each.grad["theta"], each.stderr["theta"]) for each in found])
        results.append((f"the gradient of {name}", means, errors, gradient(thetas)))

        show(left, g, name)
        show(middle, s, f"{name}_surrogate")
        left.set_title(name.replace("_", " "), loc="left")
        right.plot(curve, gradient(curve), "k", linewidth=0.8, label="closed form")
        right.errorbar(thetas, means, 2 * errors, fmt=".", label="scg ± 2 standard errors")
        right.set(xlabel="theta", ylabel="gradient")
    figure.legend(*right.get_legend_handles_labels(), loc="outside upper right", ncols=2)
    save(figure, "paper_graphs")
    for result in results:
        check_estimates(*result)


if __name__ == "__main__":
    main()
