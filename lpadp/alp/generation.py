"""Row generation: solve a small LP, add the rows that its solution violates, and repeat.

In the dual this is column generation, where a violated row is a column with a good price.

From the largest violation of any row to a proved bound on the optimum.

A V that satisfies every row lies below the optimal cost, because applying the Bellman operator
can only raise it. A V that misses by v is first moved until it satisfies them all.
"""

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from lpadp.alp.master import Master
from lpadp.alp.rows import BellmanRows, Rows
from lpadp.runtime.arrays import FloatArray
from lpadp.runtime.errors import SolveError
from lpadp.runtime.time_limits import Budget, OutOfTime, Status

TOLERANCE = 1e-9
"""A row may be violated by this share of the size of its terms."""
ACCEPTED_VIOLATION = 1e-6
"""Or by this share, where HiGHS's precision ends first."""
_MOST_ROUNDS = 20_000
_CANDIDATES_PER_ROW = 5
_PATIENCE_FOR_SEARCHES = 3


@dataclass(frozen=True)
class Finding:
    """What a search for violated rows found. Only a complete one fills the last three."""

    rows: Rows | None
    complete: bool
    violation: float = 0.0
    """The largest, in the units of one step's cost."""
    relative_violation: float = 0.0
    bound: float | None = None
    """A proved lower bound on the optimal cost, from the variables that were searched."""


class RowFinder(Protocol):
    @property
    def smoothing(self) -> float:
        """The weight of the past in the running mean that is searched first."""

    def search(
        self, variables: FloatArray, typical_cost: float, most: int, complete: bool
    ) -> Finding:
        """Up to `most` violated rows. Unless `complete` is set, it may skip some of the rows."""


class Constrained:
    """Adds the most violated side rows to what another search finds."""

    def __init__(self, finder: RowFinder, side: Rows) -> None:
        self._finder, self._side, self.smoothing = finder, side, finder.smoothing

    def search(
        self, variables: FloatArray, typical_cost: float, most: int, complete: bool
    ) -> Finding:
        finding = self._finder.search(variables, typical_cost, most, complete)
        broken = self._side[self._side.matrix @ variables > self._side.costs]
        shares = broken.violations(variables, typical_cost)[1]
        worst = np.argsort(-shares)[: min(most, np.count_nonzero(shares > TOLERANCE))]
        if not len(worst):
            return finding
        rows = broken[worst] if finding.rows is None else Rows.joined([finding.rows, broken[worst]])
        relative = max(finding.relative_violation, float(shares.max()))
        return replace(finding, rows=rows, relative_violation=relative)


class Generation:
    """The loop, and the best that it has found. `bound` is as a cost."""

    def __init__(self, master: Master, finder: RowFinder, budget: Budget) -> None:
        self.master, self._finder, self._budget = master, finder, budget
        if finder.smoothing:  # Such a finder's rows are dear to find again.
            master.patience = _PATIENCE_FOR_SEARCHES
        self.status: Status = "iteration_limit"
        self.rounds = 0
        self.variables: FloatArray | None = None
        self.violation: float | None = None
        self.bound: float | None = None
        self._best: tuple[FloatArray, float] | None = None
        """The variables that proved `bound`, and their violation."""
        self._centre: FloatArray | None = None

    def run(self) -> FloatArray:
        """The optimal variables, or the best so far at a limit or on Ctrl-C."""
        try:
            self.status = self._iterate()
            if self.status != "solved" and self.variables is not None and self.bound is None:
                self._search(self.variables, complete=True)
        except OutOfTime:  # A scan, here or on the workers, ran past the limit.
            self.status = "time_limit"
        except KeyboardInterrupt:
            if self.variables is None:
                raise
            self.status = "interrupted"
        if self.status != "solved" and self._finder.smoothing and self._best is not None:
            self.variables, self.violation = self._best
        if self.variables is None:
            reason = self.status.replace("_", " ")
            raise SolveError(f"the solve stopped ({reason}) before it had any weights")
        return self.variables

    def with_rows(self, rows: Rows, budget: Budget) -> "Generation":
        """Another loop, which begins with this one's rows and is held to these too."""
        own = self.master
        master = Master(own.problem, own.objective, own.pilot, Rows.joined([own.rows, rows]))
        return Generation(master, Constrained(self._finder, rows), budget)

    def _iterate(self) -> Status:
        master, budget = self.master, self._budget
        while self.rounds < _MOST_ROUNDS:
            variables = master.solve(budget.remaining if self.rounds else float("inf"))
            if variables is None:
                return "time_limit"
            self.variables, self.violation, self.rounds = variables, None, self.rounds + 1
            budget.note(
                "LP objective", float(master.problem.model.sign * master.objective @ variables)
            )
            budget.report("Solving the LP", f"round {self.rounds}, {master.row_count} rows")
            last = self._add_rows(variables)
            if last is not None and not last.complete:  # Only time cuts a last search short.
                return "time_limit"
            if last is not None and not master.scale_down():
                stuck = last.rows if last.relative_violation > ACCEPTED_VIOLATION else None
                if stuck is None and master.is_optimal():
                    return "solved"
                if not master.refit(stuck):
                    break
            if budget.spent:
                return "time_limit"
        return "iteration_limit"

    def _add_rows(self, variables: FloatArray) -> Finding | None:
        """Cut the LP's solution off, or return the search that could not.

        The solution swings wildly, so rows found at a running mean of its values are of more
        lasting use. The solution itself is searched when those do not cut it off.
        """
        searches = [(variables, False), (variables, True)]
        if weight := self._finder.smoothing:
            centre = self._centre if self._centre is not None else variables
            self._centre = weight * centre + (1 - weight) * variables
            searches.insert(0, (self._centre, False))
        for point, complete in searches:
            finding = self._search(point, complete)
            if finding.rows is not None and self.master.add(finding.rows):
                return None
            if finding.complete and point is variables:
                break
        return finding

    def _search(self, point: FloatArray, complete: bool) -> Finding:
        typical_cost, most = self.master.typical_cost, self.master.rows_per_round
        finding = self._finder.search(point, typical_cost, _CANDIDATES_PER_ROW * most, complete)
        if finding.complete and point is self.variables:
            self.violation = max(finding.violation, 0.0)
        if finding.bound is not None and (self.bound is None or finding.bound > self.bound):
            self.bound, self._best = finding.bound, (point, max(finding.violation, 0.0))
        return finding


def proved_bound(
    problem: BellmanRows, variables: FloatArray, violations: FloatArray, least_cost: float = 0.0
) -> float | None:
    """A lower bound as a cost, given each period's largest violation over all states and actions.

    Under total cost, `least_cost` is the least cost of a step outside the absorbing states.
    """
    model, kind = problem.model, problem.criterion.kind
    if problem.criterion != model.criterion or not np.isfinite(violations).all():
        return None
    if kind == "average":
        return problem.gain(variables) - float(violations[0])
    start = model.sign * float(problem.value(variables)(model.start[None])[0])
    if kind == "discounted":
        return start - float(violations[0]) / (1 - problem.discount)
    if kind == "finite":
        return start - float(violations @ problem.discount ** np.arange(problem.periods))
    if least_cost <= 0:  # Nothing limits the number of steps over which violations add up.
        return None
    # Lowering V by v mends the absorbing states, and then shrinking it mends the others.
    violation = max(float(violations[0]), 0.0)
    return (start - violation) / (1 + violation / least_cost)
