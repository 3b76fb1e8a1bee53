"""Models from inference, control and simulation, written without timing the compiler."""

import numpy as np
from scipy.special import gammaln

import scg
from benchmarks.workloads.base import Workload, divergence, leave_one_out, scaled, weights
from benchmarks.workloads.practical import layers, net


def single_cell(scale, dtype):
    """scVI on a panel of genes: an autoencoder of negative binomial counts, with each cell's observed depth."""
    rng, cells, genes, hidden, latent = np.random.default_rng(0), scaled(63, scale), 313, 65, 11
    counts = 1.0 * rng.poisson(rng.gamma(2.0, 0.5, (cells, genes)) * rng.lognormal(0, 1, genes))
    data = {"counts": counts, "features": np.log1p(counts), "log_depth": np.log(counts.sum(1, keepdims=True))}
    params = layers(rng, "encode", genes, hidden, 2 * latent) | layers(rng, "decode", latent, hidden, genes)
    log_factorials = gammaln(counts + 1).sum(1)

    def graph(g, p):
        x, features, log_depth = (g.input(name, value) for name, value in data.items())
        m, s = np.split(net(scg.softplus, p, "encode", features), 2, axis=1)
        q = scg.Normal(m, np.exp(s))
        log_mean = log_depth + scg.log_softmax(net(scg.softplus, p, "decode", g.stochastic("z", q)))
        fitted = scg.NegativeBinomial(np.exp(p["log_shape"]), logits=log_mean - p["log_shape"])
        g.cost("nll", -fitted.log_prob(x).sum(1))
        g.cost("kl", scg.kl(q, scg.Normal(0.0, 1.0)).sum(1))

    def by_hand(peer, p):
        lib, (x, features, log_depth) = peer.np, map(peer.array, data.values())
        out, shape = net(peer.softplus, p, "encode", features), lib.exp(p["log_shape"])
        m, s = out[:, :latent], out[:, latent:]
        scores = net(peer.softplus, p, "decode", peer.named(m + lib.exp(s) * peer.normal(cells, latent)))
        logits = scores + (log_depth - peer.logsumexp(scores, 1)[:, None]) - p["log_shape"]
        nll = ((x + shape) * peer.softplus(logits) - x * logits - peer.lgamma(x + shape)).sum(1)
        nll = peer.named(nll + peer.lgamma(shape).sum() + peer.array(log_factorials))
        return (nll + peer.named(divergence(lib, m, s).sum(1))).sum()

    return Workload(params | {"log_shape": 0.7 + weights(rng, genes)}, 1, dtype, graph, by_hand)


def occupancy(scale, dtype):
    """Which species live at which sites, from visits that may miss them: drawn effects, and presence summed out."""
    rng, sites, species, visits, samples = np.random.default_rng(0), scaled(151, scale), 19, 5, 3
    land, days = rng.standard_normal((sites, 7)), rng.standard_normal((visits, sites, 3))
    land[:, 0] = days[..., 0] = 1
    seen = 1.0 * (rng.random((sites, species)) < 0.4) * (rng.random((visits, sites, species)) < 0.35)
    sure, shapes = seen.max(0), {"niche": (land.shape[-1], species), "detect": (days.shape[-1], species)}
    params = {f"{k}_{part}": weights(rng, *shapes[k]) + at for k in shapes for part, at in (("m", 0), ("s", -1.5))}

    def graph(g, p):
        q = {k: scg.Normal(p[f"{k}_m"], np.exp(p[f"{k}_s"])) for k in shapes}
        prior = scg.Bernoulli(logits=g.input("land", land) @ g.stochastic("niche", q["niche"]))
        detection = scg.Bernoulli(logits=g.input("days", days) @ g.stochastic("detect", q["detect"]))
        q_hidden, known = scg.Bernoulli(logits=p["hidden"]), g.input("sure", sure)
        present = known + (1 - known) * g.stochastic("unseen", q_hidden)
        g.cost("nll", -prior.log_prob(present) - present * detection.log_prob(g.input("seen", seen)).sum(0))
        g.cost("entropy", (known - 1) * q_hidden.entropy())
        g.cost("kl", sum(scg.kl(x, scg.Normal(0.0, 1.0)).sum() for x in q.values()))

    def by_hand(peer, p):
        lib, known, chance = peer.np, peer.array(sure), peer.sigmoid(p["hidden"])
        niche, detect = (p[f"{k}_m"] + lib.exp(p[f"{k}_s"]) * peer.normal(samples, *shapes[k]) for k in shapes)
        suited, noticed = peer.array(land) @ niche, peer.array(np.concatenate(days)) @ detect
        noticed = noticed.reshape(samples, *seen.shape)
        base, extra = peer.softplus(suited), (peer.softplus(noticed) - peer.array(seen) * noticed).sum(1) - suited
        unseen = peer.real(peer.uniform(samples, sites, species) < chance)
        entropy = (known - 1) * (peer.softplus(p["hidden"]) - chance * p["hidden"])
        kl = sum(divergence(lib, p[f"{k}_m"], p[f"{k}_s"]).sum() for k in shapes)
        peer.named((niche, detect, unseen, base + (known + (1 - known) * unseen) * extra, entropy, kl))
        return (base + (known + (1 - known) * chance) * extra).sum() / samples + entropy.sum() + kl

    return Workload(params | {"hidden": weights(rng, sites, species) - 1}, samples, dtype, graph, by_hand)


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
            running = peer.hold(odds).cumsum(-1)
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


def lane_change(scale, dtype):
    """A plan and its feedback gains, for a car with noisy actuators that passes parked ones: a kinematic bicycle."""
    rng, samples, steps, parked, dt, wheelbase = np.random.default_rng(0), scaled(127, scale), 51, 5, 0.1, 2.7
    route = np.array([0, 0, 0, 10]) + np.outer(dt * np.arange(steps), [10, 0, 0, 0])  # x, y, heading and speed
    cars, spread = np.stack([np.linspace(15, 47, parked), rng.normal(-1.5, 0.5, parked)]), np.array([0.3, 0.05])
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
            control = g.stochastic("control", scg.Normal(plan + (state - target) @ gain, spread))
            state = drive(np, state, control)
            g.cost("penalty", penalty(np, cars, state, control))
            return state, None

        g.scan(step, g.stochastic("start", scg.Normal(route[0], 0.1)), (p["plan"], p["gains"], route))

    def by_hand(peer, p):
        lib, targets, shocks = peer.np, peer.array(route), peer.array(spread) * peer.normal(steps, samples, 2)
        start = peer.named(targets[0] + 0.1 * peer.normal(samples, 4))

        def step(state, stage):
            plan, gain, target, noise = stage
            control = plan + (state - target) @ gain + noise
            state = drive(lib, state, control)
            return state, (state, control)

        states, controls = peer.scan_over(step, start, (p["plan"], p["gains"], targets, shocks))
        return peer.named(penalty(lib, peer.array(cars), states, peer.named(controls))).sum() / samples

    return Workload({"plan": weights(rng, steps, 2), "gains": gains}, samples, dtype, graph, by_hand)


def supply_chain(scale, dtype):
    """Base-stock levels of a depot and its stores over a year, with lead times, rationing and lost sales."""
    rng, samples, weeks, stores, spread = np.random.default_rng(0), scaled(101, scale), 53, 13, 0.4
    typical = rng.uniform(5, 25, stores)
    start = 1.2 * typical, typical, *np.full(3, typical.sum())  # in the order that `week` unpacks

    def week(lib, relu, p, state, demand):
        shelf, truck, stock, due, ordered = state
        wanted = relu(p["store"] - shelf - truck)
        total = wanted.sum(-1) + 1e-6
        sent, sold = lib.minimum(stock, total), lib.minimum(shelf, demand)
        cost = (0.2 * (shelf - sold) + 4 * (demand - sold)).sum(-1) + 0.1 * (stock - sent)
        shipment, stock = wanted * (sent / total)[..., None], stock - sent + due
        return (shelf - sold + truck, shipment, stock, ordered, relu(p["depot"] - stock - ordered)), cost

    def graph(g, p):
        def step(state, _):
            demand = g.stochastic("demand", scg.LogNormal(np.log(typical), spread))
            state, cost = week(np, lambda x: np.maximum(x, 0), p, state, demand)
            g.cost("cost", cost)
            return state, None

        g.scan(step, start, length=weeks)

    def by_hand(peer, p):
        median, first = peer.array(typical), tuple(peer.array(np.repeat(x[None], samples, 0)) for x in start)

        def step(state, demand):
            state, cost = week(peer.np, peer.relu, p, state, demand)
            return state, (demand, cost)

        _, ys = peer.scan(step, first, weeks, lambda: median * peer.np.exp(spread * peer.normal(samples, stores)))
        return peer.named(ys)[1].sum() / samples

    return Workload({"store": 4.2 * typical, "depot": 3.2 * typical.sum()}, samples, dtype, graph, by_hand)


def wildfire(scale, dtype):
    """A cellular automaton of a fire, fitted to the hour at which each cell burned: scored ignitions on a grid."""
    rng, side, hours, traits, samples = np.random.default_rng(0), scaled(23, scale**0.5), 15, 3, 15
    terrain, (down, across) = rng.standard_normal((side, side, traits)), np.indices((side, side)) - side // 2
    lit = 1.0 * (np.maximum(abs(down), abs(across)) <= 1)
    fuel = np.pad(np.ones((side - 2, side - 2)), 1) - lit  # The border cannot burn, so nothing wraps around.
    arrival = 2 * np.hypot(down, across - 1) + rng.standard_normal((side, side))
    spared = fuel * (arrival > np.arange(1, hours + 1)[:, None, None])
    params = {"wind": [-0.6, -0.6, -0.2, -1.0], "terrain": [0.3, -0.2, 0.1], "embers": -7.0, "fade": 0.0}

    def rates(lib, functions, p, terrain):
        return lib.exp(p["wind"]), lib.exp(p["embers"]), lib.exp(terrain @ p["terrain"]), functions.sigmoid(p["fade"])

    def hazard(lib, wind, embers, dryness, heat):
        ways = enumerate([(1, -2), (-1, -2), (1, -1), (-1, -1)])
        return dryness * (embers + sum(wind[k] * lib.roll(heat, *way) for k, way in ways))

    def graph(g, p):
        *drivers, fade = rates(np, scg, p, g.input("land", terrain))

        def step(state, observed):
            heat, green = state
            caught = green * g.stochastic("spark", scg.Bernoulli(probs=-np.expm1(-hazard(np, *drivers, heat))))
            g.cost("misfit", ((green - caught - observed) ** 2).mean())
            return (fade * heat + caught, green - caught), None

        g.scan(step, (lit, fuel), g.input("spared", spared))

    def by_hand(peer, p):
        lib, (*drivers, fade) = peer.np, rates(peer.np, peer, p, peer.array(terrain))

        def step(state, noise):
            heat, green = state
            rate = hazard(lib, *drivers, heat)
            chance = -lib.expm1(-rate)
            spark = noise < chance
            caught, log_p = green * spark, lib.where(spark, lib.log(chance), -rate)
            return (fade * heat + caught, green - caught), (spark, green - caught, log_p)

        start = tuple(peer.array(np.tile(x, (samples, 1, 1))) for x in (lit, fuel))
        sparks, green, log_p = peer.scan(step, start, hours, lambda: peer.uniform(samples, side, side))[1]
        errors = (green - peer.array(spared[:, None])) ** 2 / side**2
        misfit = peer.named((sparks, errors.sum((2, 3))))[1]
        to_go = errors + (misfit.sum(0) - misfit.cumsum(0))[..., None, None]  # In its own hour, a spark moves one cell.
        return ((log_p.swapaxes(0, 1) * leave_one_out(peer, to_go.swapaxes(0, 1))).sum() + misfit.sum()) / samples

    return Workload(params, samples, dtype, graph, by_hand)


MODELS = [single_cell, occupancy, salesman, lane_change, supply_chain, wildfire]
