"""The smoothed approximate LP (Desai, Farias and Moallemi 2012).

Rows may be violated, so long as the mean over the states of the violation is within a budget.
A slack for each state would make the LP as wide as the sample. Here the states fall into a few
groups with one slack each, and a group's row is the sum of its violated states' rows, which
describes the same set of weights once no such sum is violated.
"""

import numpy as np
import scipy.sparse

from lpadp.alp.generation import TOLERANCE, Finding
from lpadp.alp.rows import Rows
from lpadp.alp.scaling import dense
from lpadp.alp.scan import Scan
from lpadp.runtime.arrays import FloatArray

GROUPS = 64
_ROWS_AT_ONCE = 1 << 14


class Smoothed:
    """Its problem needs GROUPS extra variables, the slacks."""

    smoothing = 0.7

    def __init__(self, scan: Scan, violation_budget: float) -> None:
        self._scan = scan
        problem = scan.problem
        self._slacks = np.eye(GROUPS, problem.count, problem.count - GROUPS)
        self.fixed_rows = problem.side_rows(
            np.vstack([-self._slacks, self._slacks.mean(axis=0)]),
            np.append(np.zeros(GROUPS), violation_budget),
        )

    def search(
        self, variables: FloatArray, typical_cost: float, most: int, complete: bool
    ) -> Finding:
        scan, problem = self._scan, self._scan.problem
        violated = scan.violated(variables, typical_cost, tolerance=0.0)
        found = violated.found
        matrix, costs = -self._slacks, np.zeros(GROUPS)
        for first in range(0, len(violated.positions), _ROWS_AT_ONCE):
            some = slice(first, first + _ROWS_AT_ONCE)
            picked = violated.positions[some]
            few = scan.sample[picked]
            rows = problem.build(few.times, few.states, found.actions[some])
            shares = np.full(len(picked), GROUPS / len(scan.sample))
            places = picked % GROUPS, np.arange(len(picked))
            adder = scipy.sparse.csr_array((shares, places), shape=(GROUPS, len(picked)))
            matrix, costs = matrix + dense(adder @ rows.matrix), costs + adder @ rows.costs
        cuts = Rows.joined([problem.side_rows(matrix, costs), self.fixed_rows])
        excess = (cuts.matrix @ variables - cuts.costs) / (np.abs(cuts.costs) + typical_cost)
        worst = float(excess.max())
        violation, bound = float(found.largest.max()), scan.bound(variables, found)
        return Finding(cuts if worst > TOLERANCE else None, True, violation, worst, bound)
