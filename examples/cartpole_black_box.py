"""Learns cart-pole with Gymnasium's environment as a black box: `python -m examples.cartpole_black_box`."""

import gymnasium
import numpy as np

import scg
from examples.cartpole import HORIZON, SOLVED, judge, push_right


def make_environment():
    return gymnasium.make("CartPole-v1", disable_env_checker=True)


def reset(environment, rng):
    return environment.reset(seed=int(rng.integers(2**32)))[0]


def act(environment, push):
    state, reward, terminated, truncated, _ = environment.step(int(push))
    return state, reward, terminated or truncated


def build():
    g = scg.Graph()
    policy = g.param("policy", np.zeros(4))

    def step(carry, _):
        push = g.stochastic("push", push_right(policy, carry["state"]))
        state, reward, done = scg.blackbox(act, push, like=(np.zeros(4), 0.0, False), state=make_environment)
        g.cost("lost_reward", -reward)
        return {"state": state, "done": done}, None

    start = scg.blackbox(reset, like=np.zeros(4), rng=True, state=make_environment)
    g.scan(step, {"state": start, "done": False}, length=HORIZON, until=lambda carry: carry["done"])
    return g


def main(steps=30, target=SOLVED):
    s = scg.surrogate(build(), samples=16, seed=0)
    print(s, end="\n\n")
    judge(scg.fit(s, steps, scg.Adam(0.15)), "cartpole_black_box", target)


if __name__ == "__main__":
    main()
