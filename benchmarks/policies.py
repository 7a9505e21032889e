"""The automatic choice's policies, beside published figures, exact optima and heuristics.

    python benchmarks/policies.py [--time-limit 120] [--seeds 0 1 2] [CASE ...]

A case is a bundled instance, random-QUEUES-SEED, zipkin-DEMAND-PENALTY-LEAD, hotel or workshop,
or one of the groups lines, criss-cross, random, zipkin, long-leads and users.
"""

import argparse
import itertools
import math
import runpy
import time
import types
from pathlib import Path

import numpy as np
from random_networks import random_network

import lpadp
import lpadp.runtime.time_limits
from lpadp.models.lost_sales import LostSales

# The lowest of Dai and Gluzman's (2022) policies, static priorities and max-pressure rules.
BEST_KNOWN = dict(zip(range(6, 22, 3), [14.04, 22.99, 31.08, 38.51, 47.08, 53.94], strict=True))
# The optima that Dai and Gluzman (2022) report, and the cost in de Farias and Van Roy (2003).
CRISS_CROSS = {"il": 0.671, "bl": 0.843, "im": 2.084, "bm": 2.829, "ih": 9.970, "bh": 15.228}
PUBLISHED = {
    **{f"reentrant-{classes}": cost for classes, cost in BEST_KNOWN.items()},
    **{f"criss-cross-{regime}": cost for regime, cost in CRISS_CROSS.items()},
    "four-queue": 33.37,
}
GROUPS = {
    "lines": [f"reentrant-{classes}" for classes in BEST_KNOWN],
    "criss-cross": [f"criss-cross-{regime}" for regime in CRISS_CROSS],
    "random": [f"random-{4 + round(k * 16 / 19)}-{200 + k}" for k in range(20)],
    "zipkin": [
        f"zipkin-{demand}-{penalty}-{lead}"
        for demand, penalty, lead in itertools.product(
            ("poisson", "geometric"), (4, 9), range(1, 5)
        )
    ],
    "long-leads": ["lost-sales-6", "lost-sales-8", "lost-sales-10"],
    "users": ["hotel", "workshop"],
}
USERS = {"hotel": ("hotel_admission", 30), "workshop": ("machine_repair", 4)}
FRESH_SEED = 1000


def count_processor_time():
    """Make time limits count this process's own seconds, which other work does not use up."""
    lpadp.runtime.time_limits.time = types.SimpleNamespace(perf_counter=time.process_time)


def load(case):
    kind, *details = case.split("-")
    if kind == "random":
        return random_network(*map(int, details))
    if kind == "zipkin":
        demand = {"distribution": details[0], "mean": 5}
        return LostSales(int(details[2]), penalty=float(details[1]), demand=demand)
    if kind in USERS:
        file, size = USERS[kind]
        return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{file}.py"))[kind](
            size
        )
    return lpadp.load(case)


def static_priorities(network):
    orders = itertools.product(*map(itertools.permutations, network.topology.servers.values()))
    return {f"priority {order}": network.priority(sum(order, ())) for order in orders}


def best_rule(model, rules, precision):
    """Screen the rules roughly, and measure on fresh numbers those that may be the best."""
    rough = lpadp.compare(model, rules, 0.05, FRESH_SEED - 1, max_steps=10**7)
    leader = rough[rough.best]
    close = [
        name
        for name, estimate in rough.items()
        if estimate.stable and estimate.mean - estimate.half_width <= leader.mean
    ]
    fine = lpadp.compare(model, {name: rules[name] for name in close[:5]}, precision, FRESH_SEED)
    return fine.best, fine[fine.best].mean, fine[fine.best].half_width


def reference(case, model, precision):
    if case in PUBLISHED:
        return "published", PUBLISHED[case], 0.0
    if is_small(case):
        return "optimum", lpadp.evaluate_exact(model, lpadp.solve_exact(model).policy).mean, 0.0
    extra = static_priorities(model) if case == "eight-queue" else {}
    return best_rule(model, model.heuristics() | extra, precision)


def is_small(case):
    return case in GROUPS["zipkin"] or case in USERS


def measure(case, model, policy, precision, seed):
    if is_small(case):
        return lpadp.evaluate_exact(model, policy).mean, 0.0
    estimate = lpadp.evaluate(model, policy, precision, FRESH_SEED + seed)
    return estimate.mean, estimate.half_width


def run(case, options):
    model, figures, used = load(case), [], []
    exclude = [] if options.exact else ["exact"]
    # Aggregation keeps every state of a small model apart, which is an exact solve too.
    exclude += ["aggregation"] * (is_small(case) and not options.exact)
    exclude += ["heuristics"] * (case in GROUPS["lines"])
    for seed in options.seeds:
        began = time.process_time()
        solution = lpadp.solve(
            model, time_limit=options.time_limit, seed=seed, exclude=exclude, prove=options.prove
        )
        used.append(
            f"{solution.method} {solution.seconds:.1f} s, {time.process_time() - began:.1f} s CPU"
        )
        figures.append(measure(case, model, solution.policy, options.precision, seed))
    means, widths = np.transpose(figures)
    mean, width = means.mean(), math.hypot(*widths) / len(widths)
    name, target, noise = reference(case, model, options.precision)
    print(
        f"{case:24} {mean:9.4f} ± {width:.4f}  {name} {target:.4f} ± {noise:.4f}  "
        f"{mean / target - 1:+.2%}  ({'; '.join(used)})",
        flush=True,
    )
    return mean / target - 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*GROUPS, "four-queue", "eight-queue"])
    parser.add_argument("--time-limit", type=float, default=120)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--precision", type=float, default=0.005, help="of each evaluation")
    parser.add_argument("--exact", action="store_true", help="allow the exact route")
    parser.add_argument("--no-bound", dest="prove", action="store_false")
    parser.add_argument("--processor-time", action="store_true", help="for a shared machine")
    arguments = parser.parse_args()
    if arguments.processor_time:
        count_processor_time()
    for each in arguments.cases:
        gaps = [run(member, arguments) for member in GROUPS.get(each, [each])]
        if len(gaps) > 1:
            print(f"{each}: mean {np.mean(gaps):+.2%}, median {np.median(gaps):+.2%}", flush=True)
