"""The policies of the plain approximate LP beside the heuristics, over seeds 0, 1 and 2.

python benchmarks/alp_policies.py
"""

import math

import numpy as np

import lpadp
from lpadp.alp import Geometric
from lpadp.basis import Polynomial

for name, degree, samples, discount in [
    ("four-queue", 3, 40_000, 0.99),
    ("eight-queue", 2, 5_000, 0.995),
]:
    model, tables = lpadp.load(name), []
    for seed in range(3):
        solution = lpadp.solve_alp(
            model,
            Polynomial(degree),
            Geometric(0.95),
            samples=samples,
            discount=discount,
            seed=seed,
        )
        policies = {"alp": solution, **model.heuristics()}
        tables.append(lpadp.compare(model, policies, 0.01, seed))
    for policy in tables[0]:
        mean = np.mean([table[policy].mean for table in tables])
        width = math.hypot(*(table[policy].half_width for table in tables)) / len(tables)
        print(f"{name}, {policy}: {mean:.2f} ± {width:.2f}", flush=True)
