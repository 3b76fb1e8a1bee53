"""Feedback control of dynamical systems."""

import numpy as np

import scg
from benchmarks.workloads.base import (
    Workload,
    leave_one_out,
    scaled,
    weights,
)


def cartpole(samples=256, steps=200):
    """REINFORCE on cart-pole with a linear policy: cost-to-go, leave-one-out baseline."""

    def logit(w, state):
        return sum(w[i] * state[i] for i in range(4))

    def advance(lib, state, push):
        x, speed, angle, spin = state
        cos, sin = lib.cos(angle), lib.sin(angle)
        force = (20 * push - 10 + 0.05 * spin * spin * sin) / 1.1
        turn = (9.8 * sin - cos * force) / (0.5 * (4 / 3 - 0.1 * cos * cos / 1.1))
        pull = force - 0.05 * turn * cos / 1.1
        return x + 0.02 * speed, speed + 0.02 * pull, angle + 0.02 * spin, spin + 0.02 * turn

    def upright(state):
        return (abs(state[0]) < 2.4) & (abs(state[2]) < 0.2095)

    def graph(g, p):
        def step(carry, _):
            state, alive = carry[0], carry[1] * upright(carry[0])
            push = g.stochastic("push", scg.Bernoulli(logits=logit(p["w"], state)), estimator="score")
            g.cost("c", -alive)
            return (advance(np, state, push), alive), None

        start = g.stochastic("start", scg.Uniform(-0.05, 0.05), shape=(4,))
        g.scan(step, (tuple(start[i] for i in range(4)), 1.0), length=steps)

    def by_hand(peer, p):
        def step(carry, noise):
            state, alive = carry[0], carry[1] * peer.real(upright(carry[0]))
            a = logit(p["w"], state)
            push = peer.real(noise < peer.sigmoid(peer.stop_gradient(a)))
            return (advance(peer.np, state, push), alive), (push, push * a - peer.softplus(a), -alive)

        start = tuple(0.1 * peer.uniform(samples) - 0.05 for _ in range(4))
        alive = peer.array(np.ones(samples))
        _, (push, log_p, cost) = peer.scan(step, (start, alive), steps, lambda: peer.uniform(samples))
        peer.named((start, push, cost))
        to_go = cost.sum(0) - cost.cumsum(0)
        return (log_p.T * leave_one_out(peer, to_go.T)).sum() / samples

    return Workload({"w": np.array([0.1, 0.5, 2.0, 1.0])}, samples, "float64", graph, by_hand)


def policy_net(scale, dtype):
    """REINFORCE with a two-layer Gaussian policy on linear dynamics."""
    rng, samples, steps, size, actions, hidden = np.random.default_rng(0), scaled(64, scale), 50, 6, 2, 33
    a, b = 0.9 * np.eye(size) + weights(rng, size, size), weights(rng, actions, size)
    params = {"w1": weights(rng, size, hidden), "b1": weights(rng, hidden), "w2": weights(rng, hidden, actions)}

    def graph(g, p):
        def step(x, _):
            u = g.stochastic("u", scg.Normal(np.tanh(x @ p["w1"] + p["b1"]) @ p["w2"], 1.0), estimator="score")
            x = x @ a + u @ b
            g.cost("c", (x**2).sum())
            return x, None

        g.scan(step, np.ones(size), length=steps)

    def by_hand(peer, p):
        def step(x, noise):
            mean = peer.np.tanh(x @ p["w1"] + p["b1"]) @ p["w2"]
            u = peer.stop_gradient(mean + noise)
            x = x @ peer.array(a) + u @ peer.array(b)
            return x, (u, -0.5 * ((u - mean) ** 2).sum(1), (x**2).sum(1))

        start = peer.array(np.ones((samples, size)))
        u, log_p, cost = peer.scan(step, start, steps, lambda: peer.normal(samples, actions))[1]
        peer.named(u), peer.named(cost)
        return (log_p.T * leave_one_out(peer, (cost.sum(0) - cost.cumsum(0) + cost).T)).sum() / samples

    return Workload(params, samples, dtype, graph, by_hand)


def lane_change(scale, dtype):
    """A plan and its feedback gains, for a car with noisy actuators that passes parked ones: a kinematic bicycle."""
    rng, samples, steps, parked, dt, wheelbase = np.random.default_rng(0), scaled(127, scale), 51, 5, 0.1, 2.7
    route = np.array([0, 0, 0, 10]) + np.outer(dt * np.arange(steps), [10, 0, 0, 0])  # x, y, heading and speed
    cars, noise_scale = np.stack([np.linspace(15, 47, parked), rng.normal(-1.5, 0.5, parked)]), np.array([0.3, 0.05])
    gains = np.array([[-0.2, 0], [0, -0.2], [0, -1.5], [-0.5, 0]]) + 0.2 * weights(rng, steps, 4, 2)

    def drive(lib, state, control):
        heading, speed, steer = state[..., 2], state[..., 3], 0.5 * lib.tanh(control[..., 1])
        turn, push = speed * lib.tan(steer) / wheelbase, 3 * lib.tanh(control[..., 0])
        return state + dt * lib.stack([speed * lib.cos(heading), speed * lib.sin(heading), turn, push], -1)

    def penalty(lib, cars, state, control):
        gaps = ((state[..., :1] - cars[0]) / 4) ** 2 + ((state[..., 1:2] - cars[1]) / 1.5) ** 2
        keeping = 0.2 * state[..., 1] ** 2 + state[..., 2] ** 2 + 0.1 * (state[..., 3] - 10) ** 2
        return dt * (keeping + 0.1 * (control**2).sum(-1) + 10 * lib.exp(-gaps).sum(-1))

    def graph(g, p):
        def step(state, stage):
            plan, gain, target = stage
            control = g.stochastic("control", scg.Normal(plan + (state - target) @ gain, noise_scale))
            state = drive(np, state, control)
            g.cost("penalty", penalty(np, cars, state, control))
            return state, None

        g.scan(step, g.stochastic("start", scg.Normal(route[0], 0.1)), (p["plan"], p["gains"], route))

    def by_hand(peer, p):
        lib, targets, shocks = peer.np, peer.array(route), peer.array(noise_scale) * peer.normal(steps, samples, 2)
        start = peer.named(targets[0] + 0.1 * peer.normal(samples, 4))

        def step(state, stage):
            plan, gain, target, noise = stage
            control = plan + (state - target) @ gain + noise
            state = drive(lib, state, control)
            return state, (state, control)

        states, controls = peer.scan_over(step, start, (p["plan"], p["gains"], targets, shocks))
        return peer.named(penalty(lib, peer.array(cars), states, peer.named(controls))).sum() / samples

    return Workload({"plan": weights(rng, steps, 2), "gains": gains}, samples, dtype, graph, by_hand)


def long_trajectory(scale, dtype):
    """One path of 10,000 scalar steps: a noisy pendulum under a saturating PD controller."""
    steps, dt = int(10_000 * scale), 0.01

    def advance(lib, p, state, shock):
        angle, speed = state
        torque = 3 * lib.tanh(p["bias"] - p["kp"] * angle - p["kd"] * speed)
        speed = speed + dt * (torque - 9.8 * lib.sin(angle) - 0.1 * speed) + 0.5 * dt**0.5 * shock
        angle = angle + dt * speed
        return (angle, speed), ((angle - 0.2) ** 2 + 0.01 * torque**2) / steps

    def graph(g, p):
        def step(state, _):
            state, cost = advance(np, p, state, g.stochastic("shock", scg.Normal(0.0, 1.0)))
            g.cost("error", cost)
            return state, None

        g.scan(step, (0.0, 0.0), length=steps)

    def by_hand(peer, p):
        jax, jnp = peer.jax, peer.np
        start, shocks = (jnp.zeros((), dtype),) * 2, peer.named(peer.normal(steps))
        return peer.named(jax.lax.scan(lambda state, shock: advance(jnp, p, state, shock), start, shocks)[1]).sum()

    return Workload({"kp": 1.0, "kd": 0.5, "bias": 0.1}, 1, dtype, graph, by_hand, jax_only=True)


MODELS = [policy_net, lane_change]
JAX_ONLY = [long_trajectory]
