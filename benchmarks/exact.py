"""Time `solve_exact` beside QuantEcon's DiscreteDP, from the user's arrays to the answer.

    python benchmarks/exact.py --states 1e4 1e5 --discounts 0.9 0.99 0.9999

lpadp runs with its defaults. QuantEcon gets its fastest setting for each problem, and the epsilon
that gives our tolerance on the largest value; ours holds in each state. A setting is abandoned once
it is slower than the best so far, or than `--give-up` times lpadp, and a ratio is then shown as
"more than".
"""

import argparse
import contextlib
import math
import time
import tracemalloc

import numpy as np
from exact_problems import PROBLEMS
from quantecon.markov import DiscreteDP

import lpadp

TOL = 1e-6


class TooSlow(Exception):
    pass


class Timed(DiscreteDP):
    deadline = math.inf

    def bellman_operator(self, *arguments, **keywords):
        if time.perf_counter() > self.deadline:
            raise TooSlow
        return super().bellman_operator(*arguments, **keywords)


def fastest(run, seconds=0.1):
    """The least time over the runs that fit in `seconds`, and the result."""
    times = []
    while sum(times) < seconds:
        began = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - began)
    return min(times), result


def peak_megabytes(run):
    tracemalloc.start()
    with contextlib.suppress(TooSlow):
        run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def peer_arrays(P, costs):
    if isinstance(P, np.ndarray):
        return -costs, P, ()
    states, actions = np.nonzero(np.isfinite(costs))
    return -costs[states, actions], P[np.isfinite(costs).ravel()], (states, actions)


def peer_settings(name, states, discount):
    """The likeliest first, so that the others are abandoned early."""
    sweeps = [80, 20, 400] if discount > 0.95 else [20, 8, 50]
    if name in ("random", "dense"):
        sweeps = [3, 1, 8]
    direct = (
        states <= 2000 or name == "inventory" or (states <= 20_000 and name in ("grid", "tandem"))
    )
    return [("mpi", k) for k in sweeps] + [("pi", 0)] * direct


def compare(name, P, costs, discount, give_up, memory):
    def ours():
        return lpadp.solve_exact(
            lpadp.TabularMDP(P, costs, discount=discount, first_axis="state"), TOL
        ).values

    own_time, values = fastest(ours)
    scale = max(1, np.abs(values).max())
    rewards, rows, pairs = peer_arrays(P, costs)

    def theirs(method, k, seconds):
        deadline = time.perf_counter() + seconds
        problem = Timed(rewards, rows, discount, *pairs)
        problem.deadline = deadline
        return -problem.solve(method, epsilon=2 * TOL * scale, k=k, max_iter=10**6).v

    settings = peer_settings(name, len(costs), discount)
    limit, best = give_up * own_time, None
    for setting in settings:
        try:
            seconds, found = fastest(lambda s=setting, most=limit: theirs(*s, 1.2 * most))
        except TooSlow:
            continue
        assert np.abs(found - values).max() <= 2 * TOL * scale
        if seconds < limit:
            limit, best = seconds, setting
    more = "" if best else ">"
    line = (
        f"{name:10}{len(costs):>10,}{discount:>8}{own_time:>10.5f}{more:>2}{limit:>9.5f}"
        f"{more:>2}{limit / own_time:>5.1f}  {best or ''!s:13}"
    )
    if memory:
        # The peer peaks in its second round or later, so it gets as long as when it was timed.
        peer = peak_megabytes(lambda: theirs(*(best or settings[0]), 1.2 * limit))
        line += f"{peak_megabytes(ours):>8.1f}{peer:>8.1f}"
    print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS)[:-1])
    parser.add_argument("--states", nargs="+", type=float, default=[1e4, 1e5, 1e6])
    parser.add_argument("--discounts", nargs="+", type=float, default=[0.9, 0.99, 0.9999])
    parser.add_argument("--give-up", type=float, default=5)
    parser.add_argument("--memory", action="store_true", help="add both peaks, in MB")
    given = parser.parse_args()
    for name, states in (
        ("grid", 16),
        ("grid", 900),
        ("tandem", 900),
        ("dense", 50),
    ):  # Load kernels.
        P, costs = PROBLEMS[name](states)
        lpadp.solve_exact(lpadp.TabularMDP(P, costs, discount=0.99))
        rewards, rows, pairs = peer_arrays(P, costs)
        for method in "mpi", "pi":
            DiscreteDP(rewards, rows, 0.9, *pairs).solve(method)
    peaks = "  our MB  its MB" * given.memory
    print(
        f"problem       states discount  lpadp s  QuantEcon  ratio  its setting  {peaks}".rstrip()
    )
    for name in given.problems:
        for states in given.states:
            P, costs = PROBLEMS[name](int(states))
            for discount in given.discounts:
                compare(name, P, costs, discount, given.give_up, given.memory)


if __name__ == "__main__":
    main()
