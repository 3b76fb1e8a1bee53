"""Times several calls side by side."""

import time

import numpy as np


def seconds(call, clock=time.perf_counter):
    start = clock()
    call()
    return clock() - start


def all_times(calls, rounds=3, budget=0.1, clock=time.perf_counter):
    """Return the seconds of each run of each call. The calls take turns, for `budget` seconds each in every round."""
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(0.05)  # lets the previous library's threads stop spinning
            end = time.perf_counter() + budget
            while time.perf_counter() < end:
                times[name].append(seconds(call, clock))
    return times


def median_times(calls, rounds=3, budget=0.1, clock=time.perf_counter):
    """Return each call's median seconds."""
    return {name: np.median(values) for name, values in all_times(calls, rounds, budget, clock).items()}


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)
