"""Time and peak memory of `solve_alp` as the sample and the network grow.

python benchmarks/alp_scale.py
"""

import resource

from common import best_time

import lpadp
from lpadp.alp import Geometric
from lpadp.basis import Polynomial

for name, samples in [
    ("eight-queue", 10_000),
    ("eight-queue", 100_000),
    ("eight-queue", 1_000_000),
    ("reentrant-21", 40_000),
]:
    model = lpadp.load(name)
    options = {"samples": samples, "discount": 0.995}
    seconds, solution = best_time(
        lambda m=model, o=options: lpadp.solve_alp(m, Polynomial(2), Geometric(0.95), **o), 2
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{name}, {samples:,} states: {solution.status} in {seconds:.2f} s, peak {peak:.0f} MB")
