"""Reinforcement learning: policy gradients and actor-critic losses."""

import numpy as np

import scg
from benchmarks.workloads.base import (
    LOG_ROOT_TAU,
    Workload,
    cost_to_go,
    layers,
    leave_one_out,
    net,
    scaled,
    weights,
)


def gridworld(scale, dtype):
    """REINFORCE with a table of logits, on a slippery grid with discounted tolls."""
    rng, samples, steps, height, width, grip = np.random.default_rng(0), scaled(128, scale), 59, 7, 9, 0.8
    row, column = np.divmod(np.arange(height * width)[:, None], width)
    moves = np.clip(row + [-1, 1, 0, 0], 0, height - 1) * width + np.clip(column + [0, 0, -1, 1], 0, width - 1)
    tolls, discounts = rng.random(height * width), 0.97 ** np.arange(steps)

    def graph(g, p):
        def step(cell, discount):
            action = g.stochastic("action", scg.Categorical(logits=p["logits"][cell]))
            moved = g.stochastic("moved", scg.Bernoulli(probs=grip))
            cell = np.where(moved, scg.take(moves, cell)[action], cell)
            g.cost("toll", discount * scg.take(tolls, cell))
            return cell, None

        g.scan(step, 0, discounts)

    def by_hand(peer, p):
        log_p, table = p["logits"] - peer.logsumexp(p["logits"], 1)[:, None], peer.array(moves)
        cumulative = peer.np.exp(peer.stop_gradient(log_p)).cumsum(1)[:, :-1]

        def step(cell, noise):
            action, moved = (noise[0][:, None] > cumulative[cell]).sum(1), noise[1] < grip
            after = peer.np.where(moved, table[cell, action], cell)
            return after, (cell, action, moved, after)

        start = peer.array(np.zeros(samples, int))
        cell, action, moved, after = peer.scan(step, start, steps, lambda: peer.uniform(2, samples))[1]
        toll = peer.array(discounts[:, None]) * peer.array(tolls)[after]
        peer.named((action, moved, toll))
        return (log_p[cell, action].T * leave_one_out(peer, (toll.sum(0) - toll.cumsum(0) + toll).T)).sum() / samples

    return Workload({"logits": weights(rng, *moves.shape)}, samples, dtype, graph, by_hand)


def salesman(scale, dtype):
    """REINFORCE for a pointer policy that tours each of a batch of maps, with the cities visited so far masked."""
    rng, maps, cities, hidden, samples = np.random.default_rng(0), scaled(15, scale), 21, 31, 5
    places, rows, index = rng.random((maps, cities, 2)), np.arange(maps), np.arange(cities)
    lengths = np.linalg.norm(places[:, :, None] - places[:, None], axis=-1)

    def graph(g, p):
        keys, origins, goals = np.split(net(np.tanh, p, "encode", g.input("places", places)), 3, axis=2)
        distance = g.input("lengths", lengths)

        def step(state, left):
            here, free = state
            query = origins[rows, here] + np.einsum("mc,mch->mh", 1.0 * free, goals) / left
            logits = 10 * np.tanh(np.einsum("mh,mch->mc", query, keys) / hidden**0.5)
            city = g.stochastic("city", scg.Categorical(logits=np.where(free, logits, -np.inf)))
            g.cost("leg", distance[rows, here, city])
            return (city, free & (index != city[:, None])), None

        (last, _), _ = g.scan(step, (np.zeros(maps, int), np.tile(index > 0, (maps, 1))), index[:0:-1])
        g.cost("home", distance[rows, last, 0])

    def by_hand(peer, p):
        lib, distance, row, column = peer.np, peer.array(lengths), peer.array(rows[:, None]), peer.array(index)
        keys, origins, goals = lib.dsplit(net(lib.tanh, p, "encode", peer.array(places)), 3)

        def step(state, noise):
            here, free, left = state
            query = origins[row, here] + peer.real(free) @ goals / left
            logits = 10 * lib.tanh(query @ keys.mT / hidden**0.5)
            odds = lib.where(free, lib.exp(logits), 0)  # The logits are bounded, so they need no shift.
            running = peer.stop_gradient(odds).cumsum(-1)
            city = (running[..., :-1] <= noise * running[..., -1:]).sum(-1)
            picked = column == city[..., None]
            log_p = lib.where(picked, logits, 0).sum(-1) - lib.log(odds.sum(-1))
            return (city, free & ~picked, left - 1), (city, distance[row, here, city], log_p)

        start = np.zeros((maps, samples), int), np.tile(index > 0, (maps, samples, 1)), np.array(cities - 1.0)
        start = tuple(map(peer.array, start))
        (last, *_), (tour, legs, log_p) = peer.scan(step, start, cities - 1, lambda: peer.uniform(maps, samples, 1))
        total = legs.sum(0) + peer.named(distance[row, last, 0])
        peer.named((tour, legs))
        to_go = lib.moveaxis(total - legs.cumsum(0) + legs, 2, 0)
        return ((lib.moveaxis(log_p, 2, 0) * leave_one_out(peer, to_go)).sum() + total.sum()) / samples

    return Workload(layers(rng, "encode", 2, hidden, 3 * hidden), samples, dtype, graph, by_hand)


def ppo(scale, dtype):
    """PPO's clipped loss, with a critic and an entropy bonus, on a minibatch drawn from a buffer of rollouts."""
    rng, batch, stored, seen, actions, hidden = np.random.default_rng(0), scaled(255, scale), 4099, 27, 7, 65
    params = layers(rng, "actor", seen, hidden, hidden, actions) | layers(rng, "critic", seen, hidden, hidden, 1)
    states, noise = rng.standard_normal((stored, seen)), rng.standard_normal((stored, actions))
    buffer = {"state": states, "action": net(np.tanh, params, "actor", states) + noise}
    buffer["log_p"] = -(0.5 * noise**2 + LOG_ROOT_TAU).sum(1) + 0.15 * rng.standard_normal(stored)
    buffer |= {name: rng.standard_normal(stored) for name in ("advantage", "return")}

    def loss(lib, p, drawn, log_p, entropy):
        ratio, centred = lib.exp(log_p - drawn["log_p"]), drawn["advantage"] - drawn["advantage"].mean()
        advantage = centred / (lib.sqrt((centred**2).mean()) + 1e-8)
        gain = lib.minimum(ratio * advantage, lib.clip(ratio, 0.8, 1.2) * advantage)
        error = net(lib.tanh, p, "critic", drawn["state"])[:, 0] - drawn["return"]
        return (0.5 * error**2 - gain - 0.01 * entropy).mean()

    def graph(g, p):
        rows = g.stochastic("rows", scg.Categorical(logits=np.zeros(stored)), shape=(batch,))
        drawn = {name: g.input(name, column)[rows] for name, column in buffer.items()}
        policy = scg.Normal(net(np.tanh, p, "actor", drawn["state"]), np.exp(p["s"]))
        g.cost("loss", loss(np, p, drawn, policy.log_prob(drawn["action"]).sum(1), policy.entropy().sum(-1)))

    def by_hand(peer, p):
        lib = peer.np
        rows = peer.named(lib.asarray(stored * peer.uniform(batch), dtype=lib.int64))
        drawn = {name: peer.array(column)[rows] for name, column in buffer.items()}
        white = (drawn["action"] - net(lib.tanh, p, "actor", drawn["state"])) * lib.exp(-p["s"])
        log_total = (p["s"] + LOG_ROOT_TAU).sum()
        return peer.named(loss(lib, p, drawn, -0.5 * (white**2).sum(1) - log_total, log_total + actions / 2))

    return Workload(params | {"s": np.zeros(actions)}, 1, dtype, graph, by_hand)


def soft_actor(scale, dtype):
    """The actor's loss in soft actor-critic: a squashed Gaussian policy, through the lower of two fixed critics."""
    rng, batch, seen, actions, hidden = np.random.default_rng(0), scaled(256, scale), 17, 3, 127
    states, temperature = rng.standard_normal((batch, seen)), 0.2

    def layers(*sizes):
        shapes = {f"w{k}": sizes[k : k + 2] for k in range(3)} | {f"b{k}": (sizes[k + 1],) for k in range(3)}
        return {name: weights(rng, *shape) for name, shape in shapes.items()}

    critics = [layers(seen + actions, hidden, hidden, 1) for _ in range(2)]

    def net(relu, p, x):
        return relu(relu(x @ p["w0"] + p["b0"]) @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"]

    def worth(lib, relu, critics, x, action):
        pair = lib.concatenate([x, action], 1)
        return lib.minimum(*(net(relu, critic, pair)[:, 0] for critic in critics))

    def graph(g, p):
        def relu(x):
            return np.maximum(x, 0)

        x, fixed = g.input("states", states), [{k: g.input(f"{k}_{i}", c[k]) for k in c} for i, c in enumerate(critics)]
        m, s = np.split(net(relu, p, x), 2, axis=1)
        policy = scg.TransformedDistribution(scg.Normal(m, np.exp(s)), scg.TanhTransform())
        action = g.stochastic("action", policy)
        g.cost("loss", (temperature * policy.log_prob(action).sum(1) - worth(np, relu, fixed, x, action)).mean())

    def by_hand(peer, p):
        lib, x, fixed = peer.np, peer.array(states), [{k: peer.array(c[k]) for k in c} for c in critics]
        out, noise = net(peer.relu, p, x), peer.normal(batch, actions)
        m, s = out[:, :actions], out[:, actions:]
        raw = m + lib.exp(s) * noise
        log_p = 2 * (raw + peer.softplus(-2 * raw)) - 0.5 * noise**2 - s - float(np.log(4 * np.sqrt(2 * np.pi)))
        action = peer.named(lib.tanh(raw))
        return peer.named((temperature * log_p.sum(1) - worth(lib, peer.relu, fixed, x, action)).mean())

    return Workload(layers(seen, hidden, hidden, 2 * actions), 1, dtype, graph, by_hand)


def dreamer(scale, dtype):
    """Dreamer's actor: lambda-returns of rollouts in a fixed recurrent world model, differentiated through it."""
    rng, batch, steps, hidden, latent, actions = np.random.default_rng(0), scaled(25, scale), 15, 41, 13, 3
    size, discount, mix = hidden + latent, 0.99, 0.95
    world = layers(rng, "cell", size + actions, 3 * hidden) | layers(rng, "prior", hidden, hidden, 2 * latent)
    world |= layers(rng, "reward", size, hidden, 1) | layers(rng, "value", size, hidden, 1)
    world["start"] = np.tanh(rng.standard_normal((batch, size)))

    def advance(lib, functions, draw, p, w, state):
        out = net(lib.tanh, p, "actor", state)
        action = lib.tanh(draw("action", out[:, :actions], functions.softplus(out[:, actions:]) + 0.1))
        gates = net(None, w, "cell", lib.concatenate([state, action], 1))
        reset, update = functions.sigmoid(gates[:, :hidden]), functions.sigmoid(gates[:, hidden:-hidden] - 1)
        h = update * lib.tanh(reset * gates[:, -hidden:]) + (1 - update) * state[:, :hidden]
        out = net(lib.tanh, w, "prior", h)
        return lib.concatenate([h, draw("z", out[:, :latent], functions.softplus(out[:, latent:]) + 0.1)], 1)

    def loss(lib, w, states):
        reward, value = (net(lib.tanh, w, name, states)[..., 0] for name in ("reward", "value"))
        target, total = value[-1], 0
        for t in reversed(range(steps)):
            target = reward[t] + discount * ((1 - mix) * value[t] + mix * target)
            total = total + discount**t * target
        return -total.mean() / steps

    def graph(g, p):
        w = {name: g.input(name, value) for name, value in world.items()}

        def step(state, _):
            return (advance(np, scg, lambda name, m, s: g.stochastic(name, scg.Normal(m, s)), p, w, state),) * 2

        g.cost("loss", loss(np, w, g.scan(step, w["start"], length=steps)[1]))

    def by_hand(peer, p):
        w, sizes = {name: peer.array(value) for name, value in world.items()}, {"action": actions, "z": latent}

        def step(state, noise):
            drawn = {}
            state = advance(peer.np, peer, lambda name, m, s: drawn.setdefault(name, m + s * noise[name]), p, w, state)
            return state, (state, *drawn.values())

        states, *drawn = peer.scan(step, w["start"], steps, lambda: {k: peer.normal(batch, sizes[k]) for k in sizes})[1]
        peer.named(drawn)
        return peer.named(loss(peer.np, w, states))

    return Workload(layers(rng, "actor", size, hidden, hidden, 2 * actions), 1, dtype, graph, by_hand)


def tabular_mdp(scale, dtype):
    """REINFORCE on 2,000 states, with a dense table of transitions whose rows are looked up and drawn from."""
    rng, samples, steps, states, actions = np.random.default_rng(0), int(100 * scale), 50, 2000, 2
    transitions = rng.random((states, actions, states)) ** 4
    transitions /= transitions.sum(-1, keepdims=True)
    cumulative = transitions.cumsum(-1).astype(dtype)  # ahead of time, where the graph sums each row that it draws from
    rewards, discounts = rng.random((states, actions)), 0.95 ** np.arange(steps)

    def graph(g, p):
        table, reward = g.input("transitions", transitions), g.input("rewards", rewards)

        def step(state, discount):
            action = g.stochastic("action", scg.Categorical(logits=p["logits"][state]))
            g.cost("loss", -discount * reward[state, action])
            return g.stochastic("next", scg.Categorical(probs=table[state, action])), None

        g.scan(step, 0, discounts)

    def by_hand(peer, p):
        jax, jnp = peer.jax, peer.np
        log_p, table = jax.nn.log_softmax(p["logits"]), peer.array(cumulative)

        def step(state, uniform):
            row, u = log_p[state], uniform[0]
            action = (u[..., None] > jnp.exp(peer.stop_gradient(row)).cumsum(-1)[..., :-1]).sum(-1)
            after = (uniform[1][:, None] > table[state, action]).sum(1).clip(max=states - 1)
            return after, (state, action)

        state, action = peer.named(peer.scan(step, jnp.zeros(samples, int), steps, lambda: peer.uniform(2, samples))[1])
        loss = peer.named(-peer.array(discounts[:, None]) * peer.array(rewards)[state, action])
        return (log_p[state, action] * leave_one_out(peer, cost_to_go(peer, loss).T).T).sum() / samples

    return Workload({"logits": weights(rng, states, actions)}, samples, dtype, graph, by_hand, jax_only=True)


MODELS = [gridworld, salesman, ppo, soft_actor, dreamer]
JAX_ONLY = [tabular_mdp]
