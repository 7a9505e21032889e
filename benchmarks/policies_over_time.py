"""Plot the cost of the automatic choice's policy against its time limit.

python benchmarks/policies_over_time.py [--processor-time] [--out FILE] [INSTANCE]
"""

import argparse

import matplotlib.pyplot as plt
from policies import FRESH_SEED, PUBLISHED, count_processor_time

import lpadp


def costs_by_limit(model, limits, precision):
    """Every policy is measured on the same fresh random numbers."""
    lpadp.solve(model, prove=False)  # So that no run pays for compiling.
    for limit in limits:
        solution = lpadp.solve(model, time_limit=limit, prove=False)
        estimate = lpadp.evaluate(model, solution.policy, precision, FRESH_SEED)
        print(
            f"{limit:5g} s: {estimate}, {solution.status} in {solution.seconds:.1f} s", flush=True
        )
        yield estimate.mean, estimate.half_width


def plot(name, limits, means, widths, file):
    figure, axes = plt.subplots(figsize=(6, 3.4), layout="constrained")
    axes.errorbar(limits, means, widths, marker="o", capsize=3, label="auto, with 95% intervals")
    if name in PUBLISHED:
        axes.axhline(PUBLISHED[name], color="grey", linestyle="--", label="best known")
    axes.set(xscale="log", xlabel="time limit (s)", ylabel="average cost", title=name)
    axes.set_xticks(limits, [f"{limit:g}" for limit in limits])
    axes.minorticks_off()
    axes.legend()
    figure.savefig(file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("instance", nargs="?", default="reentrant-6")
    parser.add_argument("--limits", type=float, nargs="+", default=[1, 2, 5, 15, 40, 120])
    parser.add_argument("--precision", type=float, default=0.01)
    parser.add_argument("--processor-time", action="store_true", help="for a shared machine")
    parser.add_argument("--out", default="cost-against-time.png")
    options = parser.parse_args()
    if options.processor_time:
        count_processor_time()
    figures = costs_by_limit(lpadp.load(options.instance), options.limits, options.precision)
    plot(options.instance, options.limits, *zip(*figures, strict=True), options.out)
