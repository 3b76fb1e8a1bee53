"""The examples that train, each with a target and a judge in plain NumPy, and the time to reach that target.

The targets come from the results in docs/examples.md, by rules that favour no version of scg:

- Where the optimum is known, half a nat from it, or the example's own bar for a return or a cost.
- For a network, three quarters of the way from a plain rival to the example's result. The rival of a model of the
  digits has independent pixels, and that of attention takes random glimpses.

Each uses Adam with a constant rate, from the example's start and with its number of samples.
"""

import contextlib
import io
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import expit
from sklearn.cluster import KMeans
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.preprocessing import StandardScaler
from statsmodels.datasets import nile

import scg
from benchmarks.precision import with_settings
from examples import attention, belief_net, cartpole, categorical_vae, inventory, mixture_em, nile_hmm, vae
from examples import logistic_regression as logistic
from examples.digits import dense, initial_layers, load_digits, load_labelled_digits, log_mass


class Task(NamedTuple):
    build: Callable  # () -> the graph
    samples: int
    judge: Callable  # params -> a score, which training raises
    target: float
    rate: float  # the middle of the grid of learning rates
    limit: int  # the most steps
    data: dict | None = None
    wrt: list | None = None
    start: dict | None = None

    def surrogate(self, seed):
        return scg.surrogate(self.build(), self.samples, wrt=self.wrt, seed=seed)

    def fit(self, s, steps, rate, callback=None):
        with contextlib.redirect_stderr(io.StringIO()):  # the progress bar
            scg.fit(s, steps, scg.Adam(rate), self.start, self.data, callback=callback)


def most_of_the_way(rival, result):
    return rival + 0.75 * (result - rival)


def logistic_task():
    data = load_breast_cancer()
    x, y = np.column_stack([StandardScaler().fit_transform(data.data), np.ones(len(data.data))]), data.target

    def elbo(p):
        return -logistic.exact_loss(np.stack([p["loc"], p["scale"]]), x * (2 * y[:, None] - 1))[0]

    return Task(partial(logistic.build, x, y), logistic.SAMPLES, elbo, -67.463 - 0.5, 0.01, 30_000, {"x": x, "y": y})


def digits_task(example, initial, samples, result):
    training, held_out = load_digits()
    ink = (training.sum(0) + 1) / (len(training) + 2)
    rival = log_mass(held_out, np.log(ink / (1 - ink))).mean()

    def elbo(p):
        return example.log_weights(p, held_out, np.random.default_rng(0)).mean()

    def build():
        return example.build(initial(), training[: example.BATCH])

    return Task(build, samples, elbo, most_of_the_way(rival, result), 0.003, example.STEPS, {"x": training})


def attention_task():
    (images, labels), (held_out, answers) = load_labelled_digits()

    def build():
        g = scg.Graph(np.float32)
        p = {name: g.param(name, value) for name, value in initial_layers(attention.LAYERS).items()}
        x, y = g.input("x", images[: attention.BATCH]), g.input("y", labels[: attention.BATCH])

        def glimpse(seen, _):
            policy = scg.Categorical(logits=attention.learned_gaze(p, x, seen))
            g.cost("habit", -0.1 * policy.entropy().mean())
            return np.maximum(seen, scg.take(attention.PATCHES, g.stochastic("place", policy))), None

        features = attention.perceive(p, x, g.scan(glimpse, np.zeros(x.shape), length=attention.GLIMPSES)[0])
        g.cost("mistake", -scg.Categorical(logits=dense(p, "label", features)).log_prob(y).mean())
        return g

    def accuracy(p):
        return np.mean(attention.classify(attention.learned_gaze, p, held_out)[0] == answers)

    data = {"x": images, "y": labels}
    return Task(build, attention.SAMPLES, accuracy, most_of_the_way(0.692, 0.893), 0.003, attention.STEPS, data)


def cartpole_task(build=cartpole.build, wrt=None):
    def mean_return(p, episodes=400):
        rng, total = np.random.default_rng(0), 0.0
        state, alive = rng.uniform(-0.05, 0.05, (4, episodes)), np.ones(episodes, bool)
        for noise in rng.random((cartpole.HORIZON, episodes)):
            total += alive.mean()
            state = alive * cartpole.advance(state, noise < expit(p["policy"] / cartpole.TYPICAL @ state))
            alive &= ~cartpole.fallen(state)
        return total

    return Task(build, 128, mean_return, cartpole.SOLVED, 0.3, 300, wrt=wrt)


def exact_task(build, posterior, judge, optimum):
    """The posterior goes first and untimed, as a uniform one would merge the components. Then all parameters move."""
    start = scg.fit(scg.surrogate(build(), 1, wrt=[posterior]), 100, scg.Adam(0.1)).params
    return Task(build, 1, judge, optimum - 0.5, 0.1, 3000, start=start)


def mixture_task():
    points = load_iris().data
    centres = KMeans(mixture_em.CLUSTERS, n_init=10, random_state=0).fit(points).cluster_centers_
    judge = partial(mixture_em.log_likelihood, points=points)
    return exact_task(partial(mixture_em.build, points, centres), "logits", judge, -180.185)


def nile_task():
    flows = nile.load().data["volume"].to_numpy()

    def log_likelihood(p):
        return nile_hmm.forward_backward(p, flows)[0]

    return exact_task(partial(nile_hmm.build, flows), "guesses", log_likelihood, -629.945)


def inventory_task():
    def saving(p):
        return -inventory.simulate(p["reorder"], p["top"]).item()

    return Task(inventory.build, 128, saving, -1.005 * 36.38, 0.5, inventory.STEPS)


TASKS = {
    "logistic_regression": logistic_task,
    "vae": partial(digits_task, vae, partial(initial_layers, vae.LAYERS), 1, -103.46),
    "categorical_vae": partial(
        digits_task, categorical_vae, partial(initial_layers, categorical_vae.LAYERS), categorical_vae.SAMPLES, -121.67
    ),
    "belief_net": partial(digits_task, belief_net, belief_net.initial_params, belief_net.SAMPLES, -119.68),
    "attention": attention_task,
    "cartpole": cartpole_task,
    "cartpole_without_its_critic": partial(cartpole_task, with_settings()(cartpole.build), ["policy"]),
    "mixture_em": mixture_task,
    "nile_hmm": nile_task,
    "inventory": inventory_task,
}


def steps_to_target(task, s, rate, limit, clock):
    """Train, and return the steps to the target, or infinity, and the seconds that passed without the judge's.

    The judge looks whenever the steps have grown by a quarter, and the step of the crossing is interpolated.
    """
    looks, judging, start = [], 0.0, clock()

    def look(step, params, cost):
        nonlocal judging
        if step + 1 < min(limit, 1.25 * looks[-1][1] if looks else task.limit / 200):
            return False
        began = clock()
        looks.append((task.judge(params), step + 1, began - start - judging))
        judging += clock() - began
        return bool(looks[-1][0] >= task.target)

    with contextlib.suppress(scg.NumericalError):  # a rate that diverges does not reach the target
        task.fit(s, limit, rate, look)
    if not (looks and looks[-1][0] >= task.target):
        return np.inf, np.inf
    scores, steps, seconds = np.transpose(looks[-2:])
    return np.interp(task.target, scores, steps), np.interp(task.target, scores, seconds)


def best_rate(name, clock):
    """Return the learning rate, of three, that takes the fewest steps with a seed of its own."""
    task, steps = TASKS[name](), {}
    s = task.surrogate(seed=0)
    for rate in (task.rate, task.rate * 3, task.rate / 3):
        steps[rate] = steps_to_target(task, s, rate, int(min([task.limit - 1, *steps.values()])) + 1, clock)[0]
    return min(steps, key=steps.get)


def time_to_target(name, rate, seed, clock):
    """Return the steps to the target, the seconds of as many once all is compiled, and those from the declaration on.

    Both times include the pilot runs.
    """
    task, start = TASKS[name](), clock()
    s = task.surrogate(seed)
    declaring = clock() - start
    steps, cold = steps_to_target(task, s, rate, task.limit, clock)
    if np.isinf(steps):
        return steps, np.inf, np.inf
    start = clock()
    task.fit(s, round(steps), rate)
    return steps, clock() - start, declaring + cold
