"""Bounds and revenues of the network revenue methods, on every data file in a folder.

    python benchmarks/revenue.py FOLDER [--only TEXT] [--methods ...] [--seeds ...] [--time-limit S]

Each revenue is the mean over the seeds, each of which has its own solve and its own fresh paths.
The bound is the highest, and the time the longest, of those solves.
"""

import argparse
import math
import statistics
from pathlib import Path

import lpadp
from lpadp.models.revenue import read_network

METHODS = ["deterministic", "affine", "piecewise-linear", "subnetworks"]
LEAST_PATHS = 20_000


def measured(model, policy, seed):
    """An estimate from enough paths."""
    precision = 1e-3
    while True:
        estimate = lpadp.evaluate(model, policy, precision, seed)
        if estimate.steps >= LEAST_PATHS * model.horizon or estimate.half_width == 0:
            return estimate
        precision /= 1.5


def report(model, method, seeds, time_limit):
    solves, estimates = [], []
    for seed in seeds:
        solution = lpadp.solve(model, method, time_limit=time_limit, seed=seed)
        solves.append((solution.bound, solution.seconds, solution.status))
        estimates.append(measured(model, solution.policy, seed))
    bounds, seconds, statuses = zip(*solves, strict=True)
    revenue = statistics.fmean(estimate.mean for estimate in estimates)
    half_width = math.hypot(*(estimate.half_width for estimate in estimates)) / len(seeds)
    paths = sum(estimate.steps for estimate in estimates) // model.horizon
    print(
        f"{model.name:18} {method:16} bound {max(bounds):9,.1f}  "
        f"revenue {revenue:7,.0f} ± {half_width:2.0f} ({paths:,} paths)  "
        f"gap {max(bounds) - revenue:6,.0f}  {max(seconds):6.2f} s ",
        *sorted(set(statuses)),
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", default="", help="part of a file's name")
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--time-limit", type=float)
    given = parser.parse_args()
    paths = sorted(given.folder.glob(f"*{given.only}*.txt" if given.only else "*.txt"))
    if not paths:
        parser.error(f"{given.folder} has no such .txt file")
    for model in map(read_network, paths):
        for method in given.methods:
            report(model, method, given.seeds, given.time_limit)


if __name__ == "__main__":
    main()
