"""Proved lower bounds on the average cost of queueing networks.

    python benchmarks/queueing_bounds.py [--time-limit S] [INSTANCE ...]

With no instances, it takes every bundled network.
"""

import argparse
import resource
import time

import lpadp
from lpadp.models.queueing import QueueingNetwork


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("instances", nargs="*")
    parser.add_argument("--time-limit", type=float)
    arguments = parser.parse_args()
    lpadp.bound(lpadp.load("criss-cross-bm"))  # Compiling stays out of the times.
    print(f"{'network':16}{'quadratic':>10}{'best':>9}{'seconds':>9}{'peak MB':>9}  proof")
    for name in arguments.instances or lpadp.bundled():
        network = lpadp.load(name)
        if not isinstance(network, QueueingNetwork):
            continue
        quadratic = network.quadratic_bound()
        began = time.perf_counter()
        best = lpadp.bound(network, time_limit=arguments.time_limit)
        seconds = time.perf_counter() - began
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000
        print(
            f"{name:16}{quadratic.value:10.3f}{best.value:9.3f}{seconds:9.2f}{megabytes:9}"
            f"  {best.proof} ({best.status})",
            flush=True,
        )


if __name__ == "__main__":
    main()
