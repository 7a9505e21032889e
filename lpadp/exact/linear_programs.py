"""The exact linear programs.

The primal is: maximise relevance · v subject to matrix @ v ≤ costs, with a row for each option.
Its dual is: minimise costs · x subject to x @ matrix = relevance and x ≥ 0, over occupancies x.
"""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.sparse import csr_array

from lpadp.exact.precision import typical_cost
from lpadp.exact.table import OptionTable
from lpadp.lp import LinearProgram
from lpadp.lp.highs import require_room
from lpadp.mdp.criterion import Criterion
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import SolveError
from lpadp.runtime.time_limits import Budget

_LARGEST = 1e5
"""The largest cost that HiGHS is given, in typical costs."""


class BellmanProgram(NamedTuple):
    matrix: csr_array
    costs: FloatArray
    relevance: FloatArray

    def solve(self, dual: bool, budget: Budget) -> FloatArray:
        """Values to start from. They are 0 if HiGHS's tolerances cannot resolve the problem."""
        if not len(self.relevance):
            return np.zeros(0)
        # Scaled to a huge penalty, the other costs would vanish. Cut down, it still deters.
        most = _LARGEST * typical_cost(self.costs)
        costs = np.clip(self.costs, -most, most)
        scale = float(np.abs(costs).max()) or 1.0
        if dual:
            program = LinearProgram(costs / scale, lower=0.0)
            program.add_rows(csr_array(self.matrix.T), self.relevance, self.relevance)
        else:
            program = LinearProgram(self.relevance, maximise=True)
            program.add_rows(self.matrix, upper=costs / scale)
        with contextlib.suppress(SolveError):
            outcome = program.solve(budget.remaining)
            if outcome.status == "optimal":
                return scale * (outcome.row_duals if dual else outcome.values)
        budget.check()
        return np.zeros(len(self.relevance))


def _require_room(tables: Sequence[OptionTable]) -> None:
    rows = sum(np.count_nonzero(table.costs < np.inf) for table in tables)
    nonzeros = sum(table.matrix.nnz for table in tables)
    require_room(int(rows) + sum(table.count for table in tables), int(rows) + nonzeros)


def _parts(table: OptionTable) -> tuple[IntArray, csr_array, csr_array]:
    """The available options, with matrices that pick each one's state and next states."""
    options = np.flatnonzero(table.costs < np.inf)
    places = np.arange(len(options)), table.owners[options]
    own = csr_array((np.ones(len(options)), places), (len(options), table.count))
    return options, own, table.matrix[options]


def discounted_program(table: OptionTable, discount: float) -> BellmanProgram:
    """Every state starts with weight 1."""
    _require_room([table])
    options, own, ahead = _parts(table)
    matrix = csr_array(own - discount * ahead)
    return BellmanProgram(matrix, table.costs[options], np.ones(table.count))


def program_values(
    table: OptionTable, criterion: Criterion, dual: bool, budget: Budget
) -> FloatArray:
    """By the LP of a criterion that has no horizon."""
    matrix, costs, relevance = discounted_program(table, criterion.discount)
    if criterion.kind == "total":  # State 0, with option 0 alone, is the end. It gets no column.
        program = BellmanProgram(csr_array(matrix[1:, 1:]), costs[1:], relevance[1:])
        return np.append(0.0, program.solve(dual, budget))
    if criterion.kind == "average":  # g + h(x) ≤ c + E h(x′), for the least gain g of any state.
        gain = csr_array(np.ones((len(costs), 1)))
        matrix = csr_array(scipy.sparse.hstack([matrix, gain], format="csr"))
        relevance = np.append(0 * relevance, 1)
    return BellmanProgram(matrix, costs, relevance).solve(dual, budget)[: table.count]


def horizon_program(
    stages: Sequence[OptionTable], discount: float, final: FloatArray
) -> BellmanProgram:
    """Rows and columns run through the times. Every state at time 0 starts with weight 1."""
    _require_room(stages)
    options, own, ahead = zip(*map(_parts, stages), strict=True)
    costs = [table.costs[rows] for table, rows in zip(stages, options, strict=True)]
    costs[-1] = costs[-1] + discount * (ahead[-1] @ final)
    now = csr_array(scipy.sparse.block_diag(own, format="csr"))
    nothing = csr_array((0, stages[0].count))
    later = csr_array(scipy.sparse.block_diag([nothing, *ahead], format="csr"))[:, : now.shape[1]]
    relevance = (np.arange(now.shape[1]) < stages[0].count).astype(float)
    matrix = csr_array(now - discount * later)
    return BellmanProgram(matrix, np.concatenate(costs), relevance)
