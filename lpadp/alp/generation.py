"""Row generation: solve a small LP, add the rows that its solution violates, and repeat."""

from dataclasses import dataclass
from typing import Protocol

from lpadp.alp.master import Master, Unbounded
from lpadp.alp.rows import Rows
from lpadp.alp.scan import Finding
from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.budget import Budget
from lpadp.mdp.errors import SolveError
from lpadp.mdp.solution import Status

ACCEPTED_VIOLATION = 1e-6
"""Where HiGHS's precision ends before the scan's, rows may stay violated by this share."""
_MOST_ROUNDS = 5_000
_CANDIDATES_PER_VARIABLE, _ROWS_PER_VARIABLE = 4, 1


class Oracle(Protocol):
    def search(
        self, variables: FloatArray, typical_cost: float, most: int, complete: bool
    ) -> Finding:
        """Violated rows. Unless `complete` is set, it may look at only some of the rows."""


@dataclass(frozen=True)
class Generated:
    status: Status
    variables: FloatArray
    rounds: int
    violation: float | None = None
    """The largest violation of any row, where all were looked at."""
    duals: tuple[IntArray, FloatArray] | None = None


def generate_rows(objective: FloatArray, pilot: Rows, oracle: Oracle, budget: Budget) -> Generated:
    """Maximise objective · variables over all the oracle's rows, starting from `pilot`."""
    master = Master(objective, pilot)
    typical_cost = master.scaling.typical_cost
    candidates = int(_CANDIDATES_PER_VARIABLE * len(objective)) + 20
    most = int(_ROWS_PER_VARIABLE * len(objective)) + 5
    latest: Generated | None = None
    status: Status = "iteration_limit"
    try:
        for rounds in range(1, _MOST_ROUNDS + 1):
            variables = master.solve(budget.remaining)
            if variables is None:
                status = "time_limit"
                break
            latest = Generated(status, variables, rounds)
            budget.report(
                "Solving the LP",
                f"round {rounds}, {master.row_count} rows, objective {objective @ variables:.6g}",
            )
            for complete in (False, True):
                finding = oracle.search(variables, typical_cost, candidates, complete)
                added = 0 if finding.rows is None else master.add(finding.rows, most)
                if finding.complete:
                    latest = Generated(status, variables, rounds, finding.violation)
                if added or finding.complete:
                    break
            if not added and master.box_binds:
                if not master.widen_box():
                    raise Unbounded("the LP is unbounded")
            elif not added:
                if finding.relative_violation > ACCEPTED_VIOLATION:
                    raise SolveError(
                        f"a row stays violated by {finding.relative_violation:.1e} of its size, "
                        "at the limit of the arithmetic; try a basis of lower degree or range"
                    )
                return Generated("solved", variables, rounds, finding.violation, master.duals())
            if budget.spent:
                status = "time_limit"
                break
    except KeyboardInterrupt:
        status = "interrupted"
    if latest is None:
        raise SolveError(
            f"the solve stopped ({status.replace('_', ' ')}) before it had any weights"
        )
    return Generated(status, latest.variables, latest.rounds, latest.violation)
