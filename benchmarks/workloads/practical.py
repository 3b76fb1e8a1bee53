"""A cross-section of inference, reinforcement learning and simulation. The compiler has been tuned on it."""

import numpy as np

import scg
from benchmarks.workloads.base import Workload, divergence, leave_one_out, scaled, weights

LOG_ROOT_TAU = float(0.5 * np.log(2 * np.pi))


def layers(rng, name, *sizes):
    params = {f"{name}_w{k}": rng.standard_normal(sizes[k : k + 2]) / sizes[k] ** 0.5 for k in range(len(sizes) - 1)}
    return params | {f"{name}_b{k}": weights(rng, size) for k, size in enumerate(sizes[1:])}


def net(activation, p, name, x, k=0):
    x = x @ p[f"{name}_w{k}"] + p[f"{name}_b{k}"]
    return net(activation, p, name, activation(x), k + 1) if f"{name}_w{k + 1}" in p else x


def mixed_logit(scale, dtype):
    """A panel of choices: each person's tastes vary about a drawn mean, with a drawn spread."""
    rng, people, tasks, options, traits, samples = np.random.default_rng(0), scaled(201, scale), 11, 5, 7, 5
    x, chosen = rng.standard_normal((people, tasks, options, traits)), rng.integers(options, size=(people, tasks, 1))
    shapes = {"mean": (traits,), "spread": (traits,), "taste": (people, traits)}
    params = {f"{k}_{part}": weights(rng, *shapes[k]) + at for k in shapes for part, at in (("m", 0), ("s", -1.5))}

    def graph(g, p):
        q_mean, q_taste = (scg.Normal(p[f"{k}_m"], np.exp(p[f"{k}_s"])) for k in ("mean", "taste"))
        q_spread = scg.LogNormal(p["spread_m"], np.exp(p["spread_s"]))
        population = scg.Normal(g.stochastic("mean", q_mean), g.stochastic("spread", q_spread))
        utility = np.einsum("ptok,pk->pto", g.input("x", x), g.stochastic("taste", q_taste))
        g.cost("nll", -scg.Categorical(logits=utility).log_prob(g.input("chosen", chosen[..., 0])).sum())
        g.cost("local_kl", scg.kl(q_taste, population).sum())
        g.cost("kl", scg.kl(q_mean, scg.Normal(0.0, 1.0)) + scg.kl(q_spread, scg.LogNormal(0.0, 1.0)))

    def by_hand(peer, p):
        lib, shared = peer.np, ("mean", "spread")
        mean, log_spread = (p[f"{k}_m"] + lib.exp(p[f"{k}_s"]) * peer.normal(samples, 1, traits) for k in shared)
        taste = p["taste_m"][:, None] + lib.exp(p["taste_s"])[:, None] * peer.normal(people, samples, traits)
        utility = lib.einsum("ptok,psk->ptos", peer.array(x), taste)
        picked = peer.real(peer.array(chosen) == peer.array(np.arange(options)))[..., None]
        nll = (peer.logsumexp(utility, 2) - (picked * utility).sum(2)).sum((0, 1))
        squares = (lib.exp(2 * p["taste_s"]) + (p["taste_m"] - mean) ** 2) * lib.exp(-2 * log_spread)
        local_kl = (0.5 * (squares - 1) + log_spread - p["taste_s"]).sum((1, 2))
        kl = divergence(lib, p["mean_m"], p["mean_s"]) + divergence(lib, p["spread_m"], p["spread_s"])
        peer.named((mean, lib.exp(log_spread), taste, nll, local_kl, kl))
        return (nll + local_kl).mean() + kl.sum()

    return Workload(params, samples, dtype, graph, by_hand)


def semi_supervised(scale, dtype):
    """The unlabelled bound of Kingma's M2 autoencoder: a class that is summed out, and a style drawn given it."""
    rng, batch, pixels, hidden, classes, latent = np.random.default_rng(0), scaled(31, scale), 197, 63, 7, 11
    images = 1.0 * (rng.random((batch, pixels)) < 0.2)
    params = layers(rng, "classify", pixels, hidden, classes) | layers(rng, "embed", pixels, hidden)
    params |= layers(rng, "encode", hidden + classes, 2 * latent)
    params |= layers(rng, "decode", latent + classes, hidden, pixels)

    def graph(g, p):
        x = g.input("images", images)
        q_label = scg.OneHotCategorical(logits=net(scg.softplus, p, "classify", x))
        label = g.stochastic("label", q_label, estimator="enumerate")
        features = scg.softplus(net(None, p, "embed", x))
        m, s = np.split(net(None, p, "encode", np.concatenate([features, label], 1)), 2, axis=1)
        q = scg.Normal(m, np.exp(s))
        logits = net(scg.softplus, p, "decode", np.concatenate([g.stochastic("style", q), label], 1))
        g.cost("bound", scg.kl(q, scg.Normal(0.0, 1.0)).sum(1) - scg.Bernoulli(logits=logits).log_prob(x).sum(1))
        g.cost("label_kl", np.log(classes) - q_label.entropy())

    def by_hand(peer, p):
        lib, x, encode, decode = peer.np, peer.array(images), p["encode_w0"], p["decode_w0"]
        scores, features = net(peer.softplus, p, "classify", x), peer.softplus(net(None, p, "embed", x))
        log_q = scores - peer.logsumexp(scores, 1)[:, None]
        out, chance = features @ encode[:hidden] + (encode[hidden:] + p["encode_b0"])[:, None], lib.exp(log_q)
        m, s = out[..., :latent], out[..., latent:]
        style = m + lib.exp(s) * peer.normal(batch, latent)
        h = peer.softplus(style @ decode[:latent] + (decode[latent:] + p["decode_b0"])[:, None])
        logits = h @ p["decode_w1"] + p["decode_b1"]
        bound = divergence(lib, m, s).sum(-1) + (peer.softplus(logits) - x * logits).sum(-1)
        label, row = (peer.uniform(batch, 1) > peer.hold(chance).cumsum(1)[:, :-1]).sum(1), peer.array(np.arange(batch))
        peer.named((label, style[label, row], bound[label, row]))
        return (chance * bound.T).sum() + peer.named(float(np.log(classes)) + (chance * log_q).sum(1)).sum()

    return Workload(params, 1, dtype, graph, by_hand)


def neural_process(scale, dtype):
    """A latent for each curve, from the mean code of its points; its prior sees only the first of them."""
    rng, curves, points, context, hidden, latent = np.random.default_rng(0), scaled(15, scale), 41, 17, 63, 21
    x = rng.uniform(-2, 2, (curves, points, 1))
    pairs = np.concatenate([x, np.sin(2 * x + rng.uniform(0, 6, (curves, 1, 1)))], 2)
    params = layers(rng, "encode", 2, hidden, hidden) | layers(rng, "pool", hidden, hidden, 2 * latent)
    params |= layers(rng, "decode", 1 + latent, hidden, hidden, 2)

    def beliefs(relu, sigmoid, p, pairs):
        codes = net(relu, p, "encode", pairs)
        outs = [net(relu, p, "pool", seen.mean(1)) for seen in (codes, codes[:, :context])]
        return [(out[:, :latent], 0.1 + 0.9 * sigmoid(out[:, latent:])) for out in outs]

    def predict(lib, relu, softplus, p, pairs, z):
        z = lib.broadcast_to(z[:, None], (curves, points, latent))
        out = net(relu, p, "decode", lib.concatenate([pairs[..., :1], z], 2))
        return out[..., 0], 0.1 + 0.9 * softplus(out[..., 1])

    def graph(g, p):
        data, relu = g.input("pairs", pairs), lambda x: np.maximum(x, 0)
        q, prior = (scg.Normal(*belief) for belief in beliefs(relu, scg.sigmoid, p, data))
        fitted = scg.Normal(*predict(np, relu, scg.softplus, p, data, g.stochastic("z", q)))
        g.cost("nll", -fitted.log_prob(data[..., 1]).sum(1))
        g.cost("kl", scg.kl(q, prior).sum(1))

    def by_hand(peer, p):
        lib, data = peer.np, peer.array(pairs)
        (m, s), (m0, s0) = beliefs(peer.relu, peer.sigmoid, p, data)
        mean, spread = predict(lib, peer.relu, peer.softplus, p, data, peer.named(m + s * peer.normal(curves, latent)))
        nll = peer.named((0.5 * ((data[..., 1] - mean) / spread) ** 2 + lib.log(spread) + LOG_ROOT_TAU).sum(1))
        return (nll + peer.named((0.5 * ((s**2 + (m - m0) ** 2) / s0**2 - 1) - lib.log(s / s0)).sum(1))).sum()

    return Workload(params, 1, dtype, graph, by_hand)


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


def autocallable(scale, dtype):
    """Greeks of a note on the worst of three assets, with coupons, an early call and a knock-in: likelihood ratios."""
    samples, dates, assets, dt, coupon = scaled(1001, scale), 13, 3, 0.25, 0.02
    factor, times = np.linalg.cholesky(0.5 + 0.5 * np.eye(assets)), dt * np.arange(1, dates + 1)

    def observe(worst, alive, knocked):
        paid = alive * (coupon * (worst > 0.8) + (worst > 1.05))
        return paid, alive * (worst <= 1.05), knocked | (worst < 0.65)

    def redemption(lib, p, worst, alive, knocked):
        return lib.exp(-p["rate"] * dates * dt) * alive * lib.where(knocked, lib.clip(worst, None, 1.0), 1.0)

    def graph(g, p):
        drift, root = (p["rate"] - 0.5 * p["vol"] ** 2) * dt, dt**0.5 * p["vol"][:, None] * factor

        def step(state, time):
            log_price = g.stochastic("log_price", scg.MultivariateNormal(state[0] + drift, scale_tril=root))
            paid, *flags = observe(np.exp(log_price.min()), *state[1:])
            g.cost("paid", np.exp(-p["rate"] * time) * paid)
            return (log_price, *flags), None

        log_price, *flags = g.scan(step, (np.log(p["spot"]), 1.0, False), times)[0]
        g.cost("redemption", redemption(np, p, np.exp(log_price.min()), *flags))

    def by_hand(peer, p):
        lib, one = peer.np, peer.array(np.ones(samples))
        drift = (p["rate"] - 0.5 * p["vol"][:, None] ** 2) * dt
        root, start = dt**0.5 * p["vol"][:, None] * peer.array(factor), lib.log(p["spot"])[:, None] * one

        def step(state, noise):
            log_price = state[0] + peer.hold(drift) + peer.hold(root) @ noise
            paid, *flags = observe(lib.exp(lib.amin(log_price, 0)), *state[1:])
            return (log_price, *flags), (log_price, paid)

        last, (path, paid) = peer.scan(step, (peer.hold(start), one, one < 0), dates, lambda: peer.normal(*start.shape))
        paid = lib.exp(-p["rate"] * peer.array(times[:, None])) * paid
        final = redemption(lib, p, lib.exp(lib.amin(last[0], 0)), *last[1:])
        peer.named((path, paid, final))
        white = lib.linalg.inv(root) @ (path - lib.concatenate([start[None], path[:-1]]) - drift)
        log_p, total = -0.5 * (white**2).sum(1) - lib.log(lib.diag(root)).sum(), paid.sum(0) + final
        return (log_p.T * leave_one_out(peer, (total - paid.cumsum(0) + paid).T)).sum() / samples + total.mean()

    return Workload({"spot": [1.0, 0.97, 1.02], "vol": [0.2, 0.25, 0.3], "rate": 0.03}, samples, dtype, graph, by_hand)


def swap_exposure(scale, dtype):
    """The CVA of a netted book of swaps under Hull-White rates, and its sensitivity to each point of two curves."""
    rng, samples, dates, dt, swaps = np.random.default_rng(0), scaled(251, scale), 21, 0.5, 9
    times, ends = dt * np.arange(1, dates + 1), np.linspace(4, dates - 1, swaps).astype(int)
    notionals, strikes, index = rng.normal(0.5, 1, swaps), rng.normal(0.03, 0.003, swaps), np.arange(dates)[:, None]
    fixed = ((index <= ends) * strikes * dt + (index == ends)) @ notionals
    book = np.diag((index < ends) @ notionals) - (index < index.T) * fixed  # on each date, in bonds of each maturity
    params = {"zero": np.full(dates, 0.03), "hazard": np.full(dates, 0.02), "pull": 0.1, "vol": 0.01}

    def transition(lib, p):
        return lib.exp(-p["pull"] * dt), p["vol"] * lib.sqrt(-lib.expm1(-2 * p["pull"] * dt) / (2 * p["pull"]))

    def losses(lib, p, t, book, x):
        spans = lib.concatenate([t[None], lib.clip(t - t[:, None], 0, None)])  # from today, then from each date
        loading = -lib.expm1(-p["pull"] * spans) / p["pull"]
        convexity = 0.5 * (p["vol"] / p["pull"]) ** 2 * (spans - loading - 0.5 * p["pull"] * loading**2)
        level = -p["zero"] * t - convexity[0]
        bonds = lib.exp(level - level[:, None] + convexity[1:] - loading[1:] * x[..., None])
        exposure = lib.exp(level - dt * (x.cumsum(-1) - 0.5 * x)) * lib.clip((book * bonds).sum(-1), 0, None)
        return 0.6 * exposure * lib.exp(-dt * p["hazard"].cumsum(0)) * lib.expm1(dt * p["hazard"])

    def graph(g, p):
        decay, spread = transition(np, p)
        x = g.scan(lambda x, _: (g.stochastic("x", scg.Normal(decay * x, spread)),) * 2, 0.0, length=dates)[1]
        g.cost("loss", losses(np, p, times, g.input("book", book), x))

    def by_hand(peer, p):
        decay, spread = transition(peer.np, p)

        def step(x, noise):
            x = decay * x + spread * noise
            return x, (x,)

        (x,) = peer.scan(step, peer.array(np.zeros(samples)), dates, lambda: peer.normal(samples))[1]
        return peer.named(losses(peer.np, p, peer.array(times), peer.array(book), peer.named(x).T)).sum() / samples

    return Workload(params, samples, dtype, graph, by_hand)


def wind_farm(scale, dtype):
    """A layout of turbines under Gaussian wakes, for a drawn wind. Lengths are in rotor diameters."""
    rng, samples, turbines, thrust, growth = np.random.default_rng(0), scaled(101, scale), 23, 0.8, 0.04
    east, north = 5 * np.array(np.divmod(np.arange(turbines), 5)) + 0.5 * rng.standard_normal((2, turbines))

    def power(lib, functions, p, angle, speed):
        dx, dy, cos, sin = p["east"][:, None] - p["east"], p["north"][:, None] - p["north"], *angle
        along, across = dx * cos + dy * sin, dy * cos - dx * sin
        width = growth * lib.clip(along, 0, None) + 8**-0.5
        deficit = (1 - lib.sqrt(1 - thrust / (8 * width**2))) * lib.exp(-0.5 * (across / width) ** 2)
        wake = lib.sqrt(((deficit * functions.sigmoid(8 * (along - 1.5))) ** 2).sum(-1) + 1e-8)
        return (lib.clip((speed * (1 - wake) - 4) / 5.8, 0, 1) ** 3).sum(-1)

    def graph(g, p):
        angle, speed = g.stochastic("angle", scg.Normal(0.5, 0.9)), g.stochastic("speed", scg.Weibull(9.0, 2.2))
        g.cost("power", -power(np, scg, p, (np.cos(angle), np.sin(angle)), speed))

    def by_hand(peer, p):
        lib, angle = peer.np, peer.named(0.5 + 0.9 * peer.normal(samples, 1, 1))
        speed = peer.named(9 * (-lib.log1p(-peer.uniform(samples, 1))) ** (1 / 2.2))
        return peer.named(-power(lib, peer, p, (lib.cos(angle), lib.sin(angle)), speed)).mean()

    return Workload({"east": east, "north": north}, samples, dtype, graph, by_hand)


MODELS = [mixed_logit, semi_supervised, neural_process, ppo, dreamer, autocallable, swap_exposure, wind_farm]
