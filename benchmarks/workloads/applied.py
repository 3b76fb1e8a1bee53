"""Models from inference, control and operations research, each at any size. The compiler has been tuned on them."""

import numpy as np
from scipy.special import gammaln

import scg
from benchmarks.workloads.base import Workload, divergence, leave_one_out, scaled, weights


def topic_model(scale, dtype):
    """ProdLDA: an encoder of word counts, and a batch-normalised product of topics."""
    rng, documents, words, hidden, topics = np.random.default_rng(0), scaled(64, scale), 1003, 101, 23
    counts = 1.0 * rng.poisson(0.1, (documents, words))
    shapes = {"w": (words, hidden), "b": (hidden,), "wm": (hidden, topics), "ws": (hidden, topics)}
    params = {name: weights(rng, *shape) for name, shape in shapes.items()} | {"topics": weights(rng, topics, words)}

    def normalised(lib, logits):
        centred = logits - logits.mean(0)
        return centred / lib.sqrt((centred**2).mean(0) + 1e-5)

    def graph(g, p):
        x = g.input("counts", counts)
        h = scg.softplus(x @ p["w"] + p["b"])
        q = scg.Normal(h @ p["wm"], np.exp(h @ p["ws"]))
        logits = normalised(np, scg.softmax(g.stochastic("z", q)) @ p["topics"])
        g.cost("nll", -(x * scg.log_softmax(logits)).sum(1))
        g.cost("kl", scg.kl(q, scg.Normal(0.0, 1.0)).sum(1))

    def by_hand(peer, p):
        lib, x = peer.np, peer.array(counts)
        h = peer.softplus(x @ p["w"] + p["b"])
        m, s = h @ p["wm"], h @ p["ws"]
        z = peer.named(m + lib.exp(s) * peer.normal(documents, topics))
        logits = normalised(lib, lib.exp(z - peer.logsumexp(z, 1)[:, None]) @ p["topics"])
        nll = peer.named(x.sum(1) * peer.logsumexp(logits, 1) - (x * logits).sum(1))
        return (nll + peer.named(divergence(lib, m, s).sum(1))).sum()

    return Workload(params, 1, dtype, graph, by_hand)


def spike_and_slab(scale, dtype):
    """Robust regression that selects its features: scored switches, times pathwise weights."""
    rng, rows, features, samples, df, prior = np.random.default_rng(0), scaled(250, scale), 43, 15, 4, 0.1
    x = rng.standard_normal((rows, features))
    y = x[:, :4].sum(1) + rng.standard_t(df, rows)
    params = {"logits": np.full(features, -1), "m": weights(rng, features), "s": np.full(features, -2), "noise": 0.0}
    log_peak, log_on, log_off = map(float, (scg.StudentT(df).log_prob(0.0), np.log(prior), np.log1p(-prior)))

    def graph(g, p):
        switch, slab = scg.Bernoulli(logits=p["logits"]), scg.Normal(p["m"], np.exp(p["s"]))
        fitted = g.input("x", x) @ (g.stochastic("on", switch) * g.stochastic("w", slab))
        g.cost("nll", -scg.StudentT(df, fitted, np.exp(p["noise"])).log_prob(g.input("y", y)).sum())
        g.cost("kl", scg.kl(switch, scg.Bernoulli(probs=prior)) + switch.mean * scg.kl(slab, scg.Normal(0.0, 1.0)))

    def by_hand(peer, p):
        lib, logits = peer.np, p["logits"]
        chance, log_total = peer.sigmoid(logits), peer.softplus(logits)
        on = peer.named(peer.real(peer.uniform(samples, features) < chance))
        w = peer.named(p["m"] + lib.exp(p["s"]) * peer.normal(samples, features))
        squares = ((on * w) @ peer.array(x.T) - peer.array(y)) ** 2 * (lib.exp(-2 * p["noise"]) / df)
        nll = peer.named((df + 1) / 2 * lib.log1p(squares).sum(1) + rows * (p["noise"] - log_peak))
        kl = chance * (logits - log_on + log_off + divergence(lib, p["m"], p["s"])) - log_total - log_off
        return ((on @ logits - log_total.sum()) * leave_one_out(peer, nll) + nll).mean() + peer.named(kl).sum()

    return Workload(params, samples, dtype, graph, by_hand)


def planar_flow(scale, dtype):
    """A stack of planar flows, fitted to Neal's funnel."""
    rng, samples, size, layers = np.random.default_rng(0), scaled(250, scale), 5, 7
    params = {"w": 10 * weights(rng, layers, size), "u": weights(rng, layers, size), "b": weights(rng, layers)}

    def free_energy(lib, softplus, p, z):
        """Up to the entropy of the first draw, which is constant."""
        overlap, log_volume = (p["w"] * p["u"]).sum(1), 0
        slopes = softplus(overlap) - 1  # above -1, so that each layer has an inverse
        directions = p["u"] + ((slopes - overlap) / (p["w"] ** 2).sum(1))[:, None] * p["w"]
        for w, b, direction, slope in zip(p["w"], p["b"], directions, slopes):
            h = lib.tanh(z @ w + b)
            z, log_volume = z + h[..., None] * direction, log_volume + lib.log1p((1 - h**2) * slope)
        neck, rest = z[..., 0], z[..., 1:]
        return neck**2 / 18 + 0.5 * ((size - 1) * neck + lib.exp(-neck) * (rest**2).sum(-1)) - log_volume

    def graph(g, p):
        g.cost("free_energy", free_energy(np, scg.softplus, p, g.stochastic("z", scg.Normal(np.zeros(size), 1.0))))

    def by_hand(peer, p):
        return peer.named(free_energy(peer.np, peer.softplus, p, peer.named(peer.normal(samples, size)))).mean()

    return Workload(params, samples, dtype, graph, by_hand)


def epidemic(scale, dtype):
    """The rates of an SEIRS model with a drifting contact rate, from daily cases: a long loop with few samples."""
    rng, days, samples = np.random.default_rng(0), scaled(180, scale), 11
    cases, prior = 1.0 * rng.poisson(40, days), np.log([0.4, 0.25, 0.2, 0.01])
    start, log_factorials = (0.98, 0.01, 0.01, 0.0), gammaln(cases + 1)

    def advance(lib, rates, state, shock):
        (contact, onset, recovery, waning), (susceptible, exposed, infectious, drift) = rates, state
        infections, onsets = -susceptible * lib.expm1(-contact * lib.exp(drift) * infectious), onset * exposed
        susceptible = susceptible - infections + waning * (1 - susceptible - exposed - infectious)
        infectious = infectious + onsets - recovery * infectious
        return (susceptible, exposed + infections - onsets, infectious, 0.9 * drift + 0.05 * shock), 1 + 1e4 * onsets

    def graph(g, p):
        q = scg.LogNormal(p["m"], np.exp(p["s"]))
        rates = g.stochastic("rates", q)

        def step(state, seen):
            state, expected = advance(np, rates, state, g.stochastic("shock", scg.Normal(0.0, 1.0)))
            g.cost("nll", -scg.Poisson(expected).log_prob(seen))
            return state, None

        g.scan(step, start, g.input("cases", cases))
        g.cost("kl", scg.kl(q, scg.LogNormal(prior, 1.0)))

    def by_hand(peer, p):
        lib = peer.np
        rates = tuple(peer.named(lib.exp(p["m"][:, None] + lib.exp(p["s"])[:, None] * peer.normal(4, samples))))

        def step(state, shock):
            state, expected = advance(lib, rates, state, shock)
            return state, (shock, expected)

        state = tuple(peer.array(np.full(samples, x)) for x in start)
        shock, expected = peer.scan(step, state, days, lambda: peer.normal(samples))[1]
        nll = expected - peer.array(cases[:, None]) * lib.log(expected) + peer.array(log_factorials[:, None])
        kl = divergence(lib, p["m"] - peer.array(prior), p["s"])
        peer.named((shock, nll, kl))
        return nll.sum() / samples + kl.sum()

    return Workload({"m": prior, "s": np.full(4, -2.5)}, samples, dtype, graph, by_hand)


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
        edges = peer.np.exp(peer.hold(log_p)).cumsum(1)[:, :-1]

        def step(cell, noise):
            action, moved = (noise[0][:, None] > edges[cell]).sum(1), noise[1] < grip
            after = peer.np.where(moved, table[cell, action], cell)
            return after, (cell, action, moved, after)

        start = peer.array(np.zeros(samples, int))
        cell, action, moved, after = peer.scan(step, start, steps, lambda: peer.uniform(2, samples))[1]
        toll = peer.array(discounts[:, None]) * peer.array(tolls)[after]
        peer.named((action, moved, toll))
        return (log_p[cell, action].T * leave_one_out(peer, (toll.sum(0) - toll.cumsum(0) + toll).T)).sum() / samples

    return Workload({"logits": weights(rng, *moves.shape)}, samples, dtype, graph, by_hand)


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


def tandem_queue(scale, dtype):
    """Time spent in three queues in a row, against the price of faster service: perturbation analysis."""
    samples, customers, stations, spread = scaled(200, scale), 151, 3, 0.5

    def serve(lib, backlogs, gap, services):
        """A backlog is the time from a customer's arrival at the first station until they leave this one."""
        elapsed, after = lib.zeros_like(gap), []
        for backlog, service in zip(backlogs, services):
            elapsed = lib.maximum(elapsed, backlog - gap) + service
            after.append(elapsed)
        return tuple(after)

    def graph(g, p):
        def step(backlogs, _):
            gap = g.stochastic("gap", scg.Exponential(1.0))
            backlogs = serve(np, backlogs, gap, g.stochastic("service", scg.LogNormal(p["m"], spread)))
            g.cost("time", backlogs[-1] / customers)
            return backlogs, None

        g.scan(step, (0.0,) * stations, length=customers)
        g.cost("price", np.exp(-p["m"]).sum())

    def by_hand(peer, p):
        lib = peer.np

        def draw():
            return -lib.log1p(-peer.uniform(samples)), lib.exp(
                p["m"][:, None] + spread * peer.normal(stations, samples)
            )

        def step(backlogs, drawn):
            backlogs = serve(lib, backlogs, *drawn)
            return backlogs, (*drawn, backlogs[-1])

        gap, service, time = peer.scan(step, (peer.array(np.zeros(samples)),) * stations, customers, draw)[1]
        peer.named((gap, service))
        return peer.named(time / customers).sum() / samples + peer.named(lib.exp(-p["m"]).sum())

    return Workload({"m": np.array([-0.5, -0.4, -0.6])}, samples, dtype, graph, by_hand)


def activity_network(scale, dtype):
    """The length of a project of 13 tasks, against the price of shortening each: a small graph."""
    samples = scaled(500, scale)
    tasks = list(zip("aabbbcddeefgh", "bccdffegfhihi"))  # from milestone to milestone, after the tasks that they need

    def length(lib, durations):
        reached = {}
        for (start, end), duration in zip(tasks, durations):
            done = reached[start] + duration if start in reached else duration
            reached[end] = lib.maximum(reached[end], done) if end in reached else done
        return reached["i"]

    def graph(g, p):
        rate = np.exp(p["log_rate"])
        g.cost("length", length(np, g.stochastic("durations", scg.Exponential(rate))))
        g.cost("price", 0.1 * rate.sum())

    def by_hand(peer, p):
        rate = peer.np.exp(p["log_rate"])
        durations = peer.named(peer.np.log1p(-peer.uniform(len(tasks), samples)) * (-1 / rate)[:, None])
        return peer.named(length(peer.np, durations)).mean() + peer.named(0.1 * rate.sum())

    return Workload({"log_rate": np.linspace(-0.5, 0.5, len(tasks))}, samples, dtype, graph, by_hand)


MODELS = [topic_model, spike_and_slab, planar_flow, epidemic, gridworld, soft_actor, tandem_queue, activity_network]
