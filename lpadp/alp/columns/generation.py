"""Column generation: choose the basis functions by their prices in the LP."""

import copy
import math
from collections.abc import Sequence

from lpadp.alp.columns.pools import Key, Pool
from lpadp.alp.columns.restricted_master import RestrictedMaster
from lpadp.alp.generation import RowGeneration
from lpadp.alp.master import Master, Unbounded
from lpadp.alp.scan import ListedStates, Scan
from lpadp.runtime.arrays import IntArray
from lpadp.runtime.errors import SolveError, TooLargeError
from lpadp.runtime.time_limits import Budget, until_stopped

MAX_CHOSEN = 500
_OVERSHOOT = 1.55
_LEAST_BATCH, _BATCH_SHARE = 3, 0.25
_MOST_SWEEPS = 8
_WORTHWHILE = 5e-3
"""Another sweep follows one that adds this share of the objective's whole rise so far."""
_FIRST_ROWS_PER_COLUMN = 4
_PILOT_COLUMNS = 100
"""The pilot is drawn as if for a basis at least this wide."""


class ColumnGeneration:
    """Add the best-priced columns until there are too many, drop the least useful, and repeat.

    Early choices are short-sighted, so the columns that later ones make redundant must go. The
    choices are made in a `RestrictedMaster`. Row generation then solves the true LP on them.
    """

    def __init__(self, pool: Pool, listed: ListedStates, budget: Budget) -> None:
        self._pool, self._listed, self._budget = pool, listed, budget
        self._solved: list[RowGeneration] = []
        self._failure = SolveError("the solve stopped before it had any weights")

    def run(self, most: int) -> RowGeneration:
        """The best LP with at most this many columns, and the best bound from any of them."""
        if most > MAX_CHOSEN:
            raise TooLargeError(f"columns is {most:,}, and the limit is {MAX_CHOSEN}")
        with until_stopped(lambda: self._solved) as ending:
            self._search(most)
        if not self._solved:
            raise self._failure
        best = max(self._solved, key=lambda lp: (lp.status == "solved", lp.objective))
        best.status = best.status if ending.status == "solved" else ending.status
        best.rounds = sum(lp.rounds for lp in self._solved)
        best.bound = max((lp.bound for lp in self._solved if lp.bound is not None), default=None)
        return best

    def _search(self, most: int) -> None:
        constant = [self._pool.constant]
        widest = self._pool.problem(constant, extra=max(most, _PILOT_COLUMNS))
        self._pilot = self._listed.pilot_rows(widest).labels
        self._solve(constant, self._pilot)
        self._budget.check()
        master = RestrictedMaster(self._pool, self._listed, self._pilot)
        while self._add_batch(master, most):
            self._confirm(master)
        for _ in range(_MOST_SWEEPS):
            earlier, before = copy.copy(master), self._rise()
            while self._add_batch(master, math.ceil(_OVERSHOOT * most)):
                pass
            for count in ((len(master.chosen) + most) // 2, most, most):
                master.prune(count)
                master.reoptimise(self._budget)
            self._confirm(master)
            gain, worthwhile = self._rise() - before, _WORTHWHILE * self._rise()
            master = master if gain > 0 else earlier
            if gain <= worthwhile and not master.cool(worthwhile):
                return

    def _add_batch(self, master: RestrictedMaster, most: int) -> bool:
        """False if there are `most` columns already, or if no other prices well."""
        if (count := len(master.chosen)) < most:
            master.grow(min(count + max(_LEAST_BATCH, math.ceil(_BATCH_SHARE * count)), most))
        if has_grown := len(master.chosen) > count:
            master.reoptimise(self._budget)
        return has_grown

    def _rise(self) -> float:
        """How far the objective has risen since the first LP."""
        objectives = [lp.objective for lp in self._solved] or [0.0]
        return max(objectives) - objectives[0]

    def _confirm(self, master: RestrictedMaster) -> None:
        self._solve(master.chosen, master.tightest(_FIRST_ROWS_PER_COLUMN * len(master.chosen)))

    def _solve(self, keys: Sequence[Key], first_labels: IntArray) -> None:
        problem, listed, budget = self._pool.problem(keys), self._listed, self._budget
        objective = problem.objective(listed.weighed, listed.relevance)
        pilot, first_rows = problem.rebuild(self._pilot), problem.rebuild(first_labels)
        scan = Scan(problem, listed, budget)
        lp = RowGeneration(Master(problem, objective, pilot, first_rows), scan, budget)
        try:
            lp.run()
        except Unbounded:
            raise
        except SolveError as failure:  # Under total cost, too few columns may fit no weights.
            self._failure = failure
        else:
            self._solved.append(lp)
            shown = f"{len(keys)} columns, objective {problem.model.sign * lp.objective:.6g}"
            budget.report("Choosing basis functions", shown)
        if lp.status == "interrupted":
            raise KeyboardInterrupt
