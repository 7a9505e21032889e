"""Row generation: solve a small LP, add the rows that its solution violates, and repeat.

In the dual this is column generation, where a violated row is a column with a good price.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lpadp.alp.master import Master
from lpadp.alp.rows import Rows
from lpadp.runtime.arrays import FloatArray
from lpadp.runtime.errors import SolveError
from lpadp.runtime.time_limits import Budget, Status, until_stopped

TOLERANCE = 1e-9
"""A row may be violated by this share of the size of its terms."""
ACCEPTED_VIOLATION = 1e-6
"""Or by this share, where HiGHS's precision ends first."""
_MOST_ROUNDS = 20_000
_PATIENCE_FOR_SEARCHES = 3


@dataclass
class Finding:
    """What a search for violated rows found. Only a complete one fills the last three."""

    rows: list[Rows]
    complete: bool
    violation: float = 0.0
    """The largest, in the units of one step's cost."""
    relative_violation: float = 0.0
    bound: float | None = None
    """A proved lower bound on the optimal cost, from the variables that were searched."""


class RowFinder(ABC):
    smoothing: float = 0.0
    """The weight of the past in the running mean that is searched first."""
    lists_rows = False
    """Whether it has a list of all the LP's rows."""

    @abstractmethod
    def search(self, master: Master, variables: FloatArray, complete: bool) -> Finding:
        """Some of the most violated rows. Unless `complete` is set, it may skip some rows."""


class RowGeneration:
    """The loop, and the best that it has found. `bound` is as a cost.

    The `side` rows are held in full, and join the LP like the others once they are violated.
    """

    def __init__(
        self, master: Master, finder: RowFinder, budget: Budget, side: Sequence[Rows] = ()
    ) -> None:
        self.master, self.finder, self._budget, self._side = master, finder, budget, side
        if finder.smoothing:  # A finder that smooths is slow, so its rows are kept longer.
            master.patience = _PATIENCE_FOR_SEARCHES
        self.status: Status = "iteration_limit"
        self.rounds = 0
        self.variables: FloatArray | None = None
        self.violation: float | None = None
        self.bound: float | None = None
        self._best: tuple[FloatArray, float] | None = None
        """The variables that proved `bound`, and their violation."""
        self._mean: FloatArray | None = None

    @property
    def objective(self) -> float:
        """At the present variables, as a cost."""
        return float(self.master.objective @ np.asarray(self.variables))

    def run(self) -> FloatArray:
        """The optimal variables, or the best so far at a limit or on Ctrl-C."""
        with until_stopped(lambda: self.variables is not None) as ending:
            ending.status = self._iterate()
            if ending.status != "solved" and self.variables is not None and self.bound is None:
                self._search(self.variables, complete=True)  # It may prove a bound.
        self.status = ending.status
        if self.status != "solved" and self.finder.smoothing and self._best is not None:
            self.variables, self.violation = self._best
        if self.variables is None:
            reason = self.status.replace("_", " ")
            raise SolveError(f"the solve stopped ({reason}) before it had any weights")
        return self.variables

    def with_rows(self, rows: Sequence[Rows], budget: Budget) -> "RowGeneration":
        """Another loop, which begins with this one's rows and is held to these too."""
        own = self.master
        master = Master(own.problem, own.objective, own.pilot, Rows.joined([own.rows, *rows]))
        return RowGeneration(master, self.finder, budget, [*self._side, *rows])

    def _iterate(self) -> Status:
        master, budget = self.master, self._budget
        while self.rounds < _MOST_ROUNDS:
            variables = master.solve(budget.remaining if self.rounds else float("inf"))
            if variables is None:
                return "time_limit"
            self.variables, self.violation, self.rounds = variables, None, self.rounds + 1
            budget.note("LP objective", master.problem.model.sign * self.objective)
            budget.report("Solving the LP", f"round {self.rounds}, {len(master.rows.costs)} rows")
            last = self._add_rows(variables)
            if last is not None and not last.complete:  # Only time cuts a last search short.
                return "time_limit"
            if last is not None and not master.rescale_for_small_costs():
                stuck = last.rows if last.relative_violation > ACCEPTED_VIOLATION else []
                if not stuck and master.is_optimal():
                    return "solved"
                if not master.rescale(stuck):
                    break
            if budget.spent:
                return "time_limit"
        return "iteration_limit"

    def _add_rows(self, variables: FloatArray) -> Finding | None:
        """Add rows that the LP's solution violates. If there are none, return the last search.

        The solution swings from round to round, so rows found at the running mean of the solutions
        stay useful for longer. The solution itself is searched when it satisfies those rows.
        """
        searches = [(variables, False), (variables, True)]
        if weight := self.finder.smoothing:
            past = variables if self._mean is None else self._mean
            self._mean = weight * past + (1 - weight) * variables
            searches.insert(0, (self._mean, False))
        for point, complete in searches:
            finding = self._search(point, complete)
            if finding.rows and self.master.add(Rows.joined(finding.rows)):
                return None
            if finding.complete and point is variables:
                break
        return finding

    def _search(self, point: FloatArray, complete: bool) -> Finding:
        master, finding = self.master, self.finder.search(self.master, point, complete)
        for side in self._side:
            broken = side[side.matrix @ point > side.costs]
            shares = np.divide(*broken.violations(point, master.typical_cost))
            if count := min(master.rows_per_search, np.count_nonzero(shares > TOLERANCE)):
                finding.rows.append(broken[np.argsort(-shares)[:count]])
                finding.relative_violation = max(finding.relative_violation, shares.max())
        if finding.complete and point is self.variables:
            self.violation = max(finding.violation, 0.0)
        if finding.bound is not None and (self.bound is None or finding.bound > self.bound):
            self.bound, self._best = finding.bound, (point, max(finding.violation, 0.0))
        return finding
