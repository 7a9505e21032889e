"""`solve_alp` beside every way to give HiGHS the whole matrix.

    python benchmarks/alp_speed.py [CASE ...]

Our time includes building rows. The peer's matrix is built beforehand, for free.
"""

import itertools
import math
import sys
import time

import highspy
import numpy as np
import scipy.sparse
from common import best_time

import lpadp
from lpadp.alp.rows import BellmanRows
from lpadp.basis import Polynomial
from lpadp.mdp.criterion import Criterion

DUAL_SIMPLEX, PRIMAL_SIMPLEX = 1, 4
WAYS = [
    (form, {"solver": solver, "simplex_strategy": strategy, "presolve": presolve})
    for presolve in ("off", "on")
    for form in ("dual", "primal")
    for solver, strategy in (("simplex", PRIMAL_SIMPLEX), ("simplex", DUAL_SIMPLEX), ("ipm", 1))
]
CASES = {
    "four": ("four-queue", 3, 40_000, 0.99),
    "eight": ("eight-queue", 2, 5_000, 0.995),
    # Presolve only loses on the other two, and here each way runs for many seconds.
    "eight-cubic": ("eight-queue", 3, 5_000, 0.995, 25, WAYS[:6]),
}


def whole_lp(model, basis, states, discount):
    """Every action's row at every state, with the columns scaled to a largest entry of 1."""
    rows, blocks = BellmanRows(model, basis, Criterion.of(discount)), []
    servers = list(model.topology.servers.values())
    for action in itertools.product(*([*queues, -1] for queues in servers)):
        available = np.ones(len(states), bool)
        for queue, queues in zip(action, servers, strict=True):
            available &= states[:, queue] > 0 if queue >= 0 else ~states[:, queues].any(axis=1)
        if available.any():
            count = available.sum()
            times, actions = np.zeros(count, int), np.tile(action, (count, 1))
            blocks.append(rows.build(times, states[available], actions))
    matrix = np.concatenate([block.matrix for block in blocks])
    scales = np.abs(matrix).max(axis=0)
    costs = np.concatenate([block.costs for block in blocks])
    return scipy.sparse.csr_array(matrix / scales), costs, basis(states).mean(axis=0) / scales


def peer(matrix, costs, objective, form, options, seconds):
    """The time and objective of one way, or an infinite time if it fails or takes too long."""
    rows, columns = matrix.shape
    free, infinite = np.full(columns, np.inf), np.full(rows, np.inf)
    if form == "primal":
        sizes, layout = (columns, rows), highspy.MatrixFormat.kRowwise
        vectors = -objective, -free, free, -infinite, costs
    else:
        sizes, layout = (rows, columns), highspy.MatrixFormat.kColwise
        vectors = costs, np.zeros(rows), infinite, objective, objective
    highs = highspy.Highs()
    for name, value in {"output_flag": False, "time_limit": seconds, **options}.items():
        highs.setOptionValue(name, value)
    arrays = matrix.indptr, matrix.indices, matrix.data, np.zeros(sizes[0], np.int32)
    began = time.perf_counter()
    highs.passModel(*sizes, matrix.nnz, int(layout), 1, 0.0, *vectors, *arrays)
    highs.run()
    if highs.getModelStatus() != highspy.HighsModelStatus.kOptimal:
        return math.inf, math.nan
    return time.perf_counter() - began, abs(highs.getObjectiveValue())


def run(name, degree, count, discount, patience=100, ways=WAYS):
    """A way is stopped once it has taken `patience` times as long as we did."""
    model, basis = lpadp.load(name), Polynomial(degree)
    states = np.random.default_rng(0).geometric(0.05, (count, model.dimension)) - 1
    ours, solution = best_time(
        lambda: lpadp.solve_alp(model, Polynomial(degree), states, discount=discount)
    )
    lp = whole_lp(model, basis, states, discount)
    best = (math.inf, math.nan, None)
    for way in ways:
        seconds, objective = peer(*lp, *way, min(best[0], patience * ours))
        if seconds < best[0]:
            best = seconds, objective, way
    if best[2] is None:
        print(f"{name}, {lp[0].shape}: ours {ours * 1e3:.1f} ms, over {patience} times faster")
        return
    print(
        f"{name}, {lp[0].shape[0]:,} × {lp[0].shape[1]}: ours {ours * 1e3:.1f} ms, "
        f"whole matrix {best[0]:.2f} s, {best[0] / ours:.0f} times; objectives differ by "
        f"{abs(solution.objective / best[1] - 1):.0e}; fastest way: {best[2]}",
        flush=True,
    )


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        run(*CASES[case])
