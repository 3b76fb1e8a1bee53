"""Simulation optimisation: queues, projects, stocks, fires and wind."""

import numpy as np

import scg
from benchmarks.workloads.base import (
    Workload,
    leave_one_out,
    scaled,
)


def tandem_queue(scale, dtype):
    """Time spent in three queues in a row, against the price of faster service: perturbation analysis."""
    samples, customers, stations, sigma = scaled(200, scale), 151, 3, 0.5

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
            backlogs = serve(np, backlogs, gap, g.stochastic("service", scg.LogNormal(p["m"], sigma)))
            g.cost("time", backlogs[-1] / customers)
            return backlogs, None

        g.scan(step, (0.0,) * stations, length=customers)
        g.cost("price", np.exp(-p["m"]).sum())

    def by_hand(peer, p):
        lib = peer.np

        def draw():
            return -lib.log1p(-peer.uniform(samples)), lib.exp(p["m"][:, None] + sigma * peer.normal(stations, samples))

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


def supply_chain(scale, dtype):
    """Base-stock levels of a depot and its stores over a year, with lead times, rationing and lost sales."""
    rng, samples, weeks, stores, sigma = np.random.default_rng(0), scaled(101, scale), 53, 13, 0.4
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
            demand = g.stochastic("demand", scg.LogNormal(np.log(typical), sigma))
            state, cost = week(np, lambda x: np.maximum(x, 0), p, state, demand)
            g.cost("cost", cost)
            return state, None

        g.scan(step, start, length=weeks)

    def by_hand(peer, p):
        median, first = peer.array(typical), tuple(peer.array(np.repeat(x[None], samples, 0)) for x in start)

        def step(state, demand):
            state, cost = week(peer.np, peer.relu, p, state, demand)
            return state, (demand, cost)

        _, ys = peer.scan(step, first, weeks, lambda: median * peer.np.exp(sigma * peer.normal(samples, stores)))
        return peer.named(ys)[1].sum() / samples

    return Workload({"store": 4.2 * typical, "depot": 3.2 * typical.sum()}, samples, dtype, graph, by_hand)


def wildfire(scale, dtype):
    """A cellular automaton of a fire, fitted to the hour at which each cell burned: Bernoulli ignitions on a grid."""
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
            probability = -lib.expm1(-rate)
            spark = noise < probability
            caught, log_p = green * spark, lib.where(spark, lib.log(probability), -rate)
            return (fade * heat + caught, green - caught), (spark, green - caught, log_p)

        start = tuple(peer.array(np.tile(x, (samples, 1, 1))) for x in (lit, fuel))
        sparks, green, log_p = peer.scan(step, start, hours, lambda: peer.uniform(samples, side, side))[1]
        errors = (green - peer.array(spared[:, None])) ** 2 / side**2
        misfit = peer.named((sparks, errors.sum((2, 3))))[1]
        to_go = errors + (misfit.sum(0) - misfit.cumsum(0))[..., None, None]  # In its own hour, a spark moves one cell.
        return ((log_p.swapaxes(0, 1) * leave_one_out(peer, to_go.swapaxes(0, 1))).sum() + misfit.sum()) / samples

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


MODELS = [tandem_queue, activity_network, supply_chain, wildfire, wind_farm]
JAX_ONLY = []
