"""Trains a cart-pole policy with the dynamics and a critic inside the graph: `python -m examples.cartpole`.

The policy is then scored on Gymnasium's own CartPole-v1, whose equations and constants these are.
"""

import time

import gymnasium
import numpy as np

import scg

HORIZON, HIDDEN = 500, 16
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
    inner, bias = (
        g.param("critic_inner", rng.normal(0, 0.5, (4, HIDDEN))),
        g.param("critic_bias", rng.normal(0, 1, HIDDEN)),
    )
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
            state, reward, *ends, _ = environment.step(int(rng.random() < push_right(policy, state).probs))
            total, done = total + reward, any(ends)
    print(f"CartPole-v1, mean return over {episodes} episodes: {total / episodes:.1f}")
    return total / episodes


def main():
    start = time.perf_counter()
    s = scg.surrogate(build(), samples=128, seed=0)
    print(s, end="\n\n")
    result = scg.fit(s, 200, scg.Adam(0.1))
    print(f"Trained in {time.perf_counter() - start:.1f} s; the last episodes lasted {-result.history[-1]:.0f} steps")
    return score(result.params["policy"])


if __name__ == "__main__":
    main()
