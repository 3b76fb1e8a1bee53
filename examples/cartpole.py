"""Trains a cart-pole policy with the dynamics and a critic inside the graph: `python -m examples.cartpole`.

The policy is then scored on Gymnasium's own CartPole-v1, whose equations and constants these are.
"""

import gymnasium
import matplotlib.pyplot as plt
import numpy as np
from scipy.special import expit

import scg
from examples.report import check, save

HORIZON, HIDDEN = 500, 16
SOLVED = gymnasium.spec("CartPole-v1").reward_threshold
TYPICAL = np.array([1.0, 1.0, 0.1, 0.5])  # sizes of the position, speed, angle and spin


def push_right(policy, state):
    return scg.Bernoulli(logits=(state / TYPICAL) @ policy)


def advance(state, push):
    position, speed, angle, spin = state
    cos, sin = np.cos(angle), np.sin(angle)
    force = (20 * push - 10 + 0.05 * spin**2 * sin) / 1.1
    turn = (9.8 * sin - cos * force) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    return state + 0.02 * scg.array([speed, force - 0.05 * turn * cos / 1.1, spin, turn])


def fallen(state):
    return (abs(state[0]) > 2.4) | (abs(state[2]) > np.radians(12))


def build():
    g, rng = scg.Graph(), np.random.default_rng(0)
    policy = g.param("policy", np.zeros(4))
    inner = g.param("critic_inner", rng.normal(0, 0.5, (4, HIDDEN)))
    bias = g.param("critic_bias", rng.normal(0, 1, HIDDEN))
    outer = g.param("critic_outer", np.zeros(HIDDEN))

    def step(state, time_left):
        # The share of the remaining time that the critic expects the pole to stay up.
        survival = scg.sigmoid(np.tanh((state / TYPICAL) @ inner + bias) @ outer)
        push = g.stochastic("push", push_right(policy, state), baseline=scg.Learned(time_left * survival, -HORIZON))
        g.cost("alive", -1.0)
        return advance(state, push), None

    start = g.stochastic("start", scg.Uniform(-0.05, 0.05), shape=(4,))
    g.scan(step, start, xs=np.linspace(1, 0, HORIZON, endpoint=False), until=fallen)
    return g


def score(policy, episodes=100):
    """The mean return in Gymnasium, with actions sampled from the policy."""
    environment, rng, total = gymnasium.make("CartPole-v1"), np.random.default_rng(0), 0.0
    for episode in range(episodes):
        state, done = environment.reset(seed=episode)[0], False
        while not done:
            state, reward, *ends, _ = environment.step(int(rng.random() < expit(state / TYPICAL @ policy)))
            total, done = total + reward, any(ends)
    return total / episodes


def judge(result, name, target):
    mean_return = score(result.params["policy"])
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    axes.plot(-result.history, label="while training")
    axes.plot(len(result.history), mean_return, "o", label="afterwards, in Gymnasium")
    axes.axhline(SOLVED, color="k", linestyle="--", linewidth=0.8, label="solved")
    axes.set(xlabel="step", ylabel="mean return")
    axes.legend()
    save(figure, name)
    check(mean_return >= target, f"the mean return in Gymnasium's CartPole-v1, {mean_return:.1f}, reaches {target:.0f}")


def main():
    s = scg.surrogate(build(), samples=128, seed=0)
    print(s, end="\n\n")
    judge(scg.fit(s, 100, scg.Adam(0.1)), "cartpole", SOLVED)


if __name__ == "__main__":
    main()
