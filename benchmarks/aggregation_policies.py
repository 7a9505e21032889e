"""How good the policies from aggregation are, against published figures.

    python benchmarks/aggregation_policies.py optima|sizes|uniform|curved|four-queue [CASE ...]

A policy's average cost is the long-run mean of c + E V(x′) − V(x) for any V that grows no faster
than a polynomial. With V near the optimal values this has far less variance than the cost, so
the gaps are measured that way, on random numbers that played no part in any solve.
"""

import sys

import numpy as np

import lpadp
from lpadp.aggregation import Automatic, Grid
from lpadp.mdp.policy import as_actions
from lpadp.mdp.residuals import residuals
from lpadp.models.lost_sales import LostSales
from lpadp.runtime.noise import generator
from lpadp.simulation.estimate import half_width
from lpadp.simulation.replications import Replications

# Dai and Gluzman (2022), Zipkin (2008), and de Farias and Van Roy (2003) for a policy's cost.
CRISS_CROSS = {"il": 0.671, "bl": 0.843, "im": 2.084, "bm": 2.829, "ih": 9.970, "bh": 15.228}
LOST_SALES = {"poisson-4": 4.73, "poisson-9": 6.84, "geometric-4": 10.61, "geometric-9": 16.58}
PUBLISHED = CRISS_CROSS | LOST_SALES | {"four-queue": 33.37}
SEEDS, RUNS, LOOKS = (0, 1, 2), 64, 2000
HEAVY = ("ih", "bh")


def load(case):
    if case in LOST_SALES:
        distribution, penalty = case.split("-")
        return LostSales(
            4, penalty=float(penalty), demand={"distribution": distribution, "mean": 5}
        )
    return lpadp.load(f"criss-cross-{case}" if case in CRISS_CROSS else case)


def costs(model, policy, control, length, seed=0):
    """One figure for each run, after a warm-up of an eighth."""
    runs, seen = Replications(model, policy, generator(seed, "benchmark"), RUNS), []
    for t in np.linspace(length / 8, length, min(LOOKS, length // 16)).astype(int).tolist():
        while runs.t < t:
            runs.advance(t)
        seen.append(runs.states.copy())
    states = np.concatenate(seen)
    actions = as_actions(model, states, policy(states))
    return residuals(model, control, states, actions).reshape(-1, RUNS).mean(axis=0)


def gap(case, figures):
    gaps = 100 * (np.ravel(figures) / PUBLISHED[case] - 1)
    return f"{np.mean(figures):.4f}, gap {gaps.mean():.2f}% ± {half_width(gaps):.2f}"


def automatic(case, size, length, control=None):
    """Each seed's solution is measured on its own random numbers."""
    model = load(case)
    solutions = [lpadp.solve_aggregate(model, Automatic(size), seed=seed) for seed in SEEDS]
    figures = [
        costs(model, solution.policy, control or solution.value, length, seed)
        for seed, solution in zip(SEEDS, solutions, strict=True)
    ]
    kept = [solution.aggregation.size for solution in solutions]
    each = np.mean(figures, axis=1).round(3)
    print(f"{case}, {size} states: {gap(case, figures)}; by seed {each} on {kept}", flush=True)


def optima(cases):
    for case in cases or [*CRISS_CROSS, *LOST_SALES]:
        automatic(case, 5000, 400_000 if case in HEAVY else 8_000)


def sizes(cases):
    for case in cases or HEAVY:
        control = lpadp.solve_aggregate(load(case)).value
        for size in (30, 50, 100, 200, 300, 500, 1000):
            automatic(case, size, 100_000, control)


def best_uniform(model, points, control, baseline):
    """Each axis in turn picks its spacing, by short runs."""
    tried = {}

    def screened(spacings):
        if spacings not in tried:
            grid = Grid.uniform((points - 1) * np.array(spacings), points)
            policy = lpadp.solve_aggregate(model, grid, baseline=baseline).policy
            tried[spacings] = costs(model, policy, control, 8_000, seed=1).mean(), policy
        return tried[spacings][0]

    best = (2, 2, 2)
    for axis in 2 * [0, 1, 2]:
        best = min(((*best[:axis], h, *best[axis + 1 :]) for h in (1, 2, 3, 5, 9)), key=screened)
    return best, tried[best][1]


def uniform(cases, baseline=None):
    """Larger and larger uniform grids, until one is within 2%."""
    for case in cases or HEAVY:
        model = load(case)
        control = lpadp.solve_aggregate(model).value
        for points in (3, 4, 5, 6, 8, 10, 13):
            spacings, policy = best_uniform(model, points, control, baseline)
            figures = costs(model, policy, control, 200_000)
            print(f"{case}, {points**3} states {spacings} apart: {gap(case, figures)}", flush=True)
            if figures.mean() <= 1.02 * PUBLISHED[case]:
                break


def curved(cases):
    uniform(cases, "quadratic")


def four_queue(budgets):
    for size in budgets or (5_000, 50_000):
        automatic("four-queue", int(size), 800_000)


if __name__ == "__main__":
    PARTS = {part.__name__: part for part in (optima, sizes, uniform, curved, four_queue)}
    PARTS[sys.argv[1].replace("-", "_")](sys.argv[2:])
