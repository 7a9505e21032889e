"""Column generation: choose the basis functions by their prices in the LP.

Prices come from a restricted master: a penalised LP on the chosen columns and a few working rows.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lpadp.alp.columns.pools import Key, Pool
from lpadp.alp.columns.pricing import Columns, PenalisedOptimum, Penalty, damped_step
from lpadp.alp.generation import RowGeneration
from lpadp.alp.master import Master, Unbounded
from lpadp.alp.rows import Sample
from lpadp.alp.scan import ListedStates, Scan, ScanRequest, Violations
from lpadp.mdp.state_index import sorted_distinct
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import SolveError, TooLargeError
from lpadp.runtime.time_limits import Budget, until_stopped

_LEAST_ROWS, _ROWS_PER_COLUMN = 1_000, 30
"""How many of the working rows are kept when new ones come in."""
_FRESH_ROWS = 150
_RELEVANT_STATES = 6_000
_SHORTLISTED = 2_500
"""Most scans cover only this many states with little slack, and as many at random."""
_FIRST_TEMPERATURE, _LEAST_TEMPERATURE = 0.06, 1e-3
"""As shares of the mean slack."""
_COOLING = 3.0
_TIGHT_ROWS = 300
"""A row with no slack gets the sum of the duals divided by this, so about this many rows count."""
_MOST_SCANS = 4
_TOLERATED = 3.0
"""Scans go on while a new row is violated by this many temperatures more than any working row."""
_ADDED_AT_ONCE = 2
_TUNINGS = 2
_FIRST_RADIUS, _LARGEST_RADIUS = 0.3, 1.0
"""Of the trust region in which the rates are tuned."""
_TRIALS = 3

MAX_CHOSEN = 500
_OVERSHOOT = 1.55
_LEAST_BATCH, _BATCH_SHARE = 3, 0.25
_MOST_SWEEPS = 8
_WORTHWHILE = 5e-3
"""Another sweep follows one that adds this share of the objective's whole rise so far."""
_FIRST_ROWS_PER_COLUMN = 4
_PILOT_COLUMNS = 100
"""The pilot is drawn as if for a basis at least this wide."""


class RestrictedMaster:
    """`chosen` starts with the constant. Under average cost the gain takes its place here.

    The working rows always include those labelled by `pilot`. No array or list is changed in place,
    so a shallow copy can be returned to.
    """

    def __init__(self, pool: Pool, listed: ListedStates, pilot: IntArray) -> None:
        self._pool, self._pilot, self._rng = pool, pilot, listed.rng
        self._all = self._shortlist = listed
        self._relevant, self._relevance = listed.weighed, listed.relevance
        if len(self._relevant) > _RELEVANT_STATES:
            drawn = self._rng.choice(len(self._relevant), _RELEVANT_STATES, p=self._relevance)
            kept, counts = np.unique(drawn, return_counts=True)
            self._relevant, self._relevance = self._relevant[kept], counts / _RELEVANT_STATES
        self.chosen: list[Key] = [pool.constant]
        self._labels = pilot
        self._radius = _FIRST_RADIUS
        self._temperature_share = _FIRST_TEMPERATURE
        columns, costs = self._columns(self.chosen)
        typical = self._typical_cost = float(np.abs(costs).mean()) or 1.0
        masses = np.full(len(costs), 1 / len(costs) / ((1 - pool.criterion.discount) or 1.0))
        self._optimum = PenalisedOptimum(Penalty(costs, masses, typical), columns, costs)
        self._refresh(complete=True)

    def tightest(self, count: int) -> IntArray:
        """The labels of the working rows with the least slack."""
        slacks = self._optimum.penalty.costs - self._optimum.activities
        return self._labels[np.argsort(slacks, kind="stable")[:count]]

    def _columns(self, keys: Sequence[Key]) -> tuple[Columns, FloatArray]:
        """These functions' columns on the working rows, and the rows' costs. Keys may repeat."""
        places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
        problem = self._pool.problem(list(places))
        pairs = Sample.labelled(self._labels, problem.model.dimension)
        rows = problem.dense(pairs.states, np.asarray(pairs.actions))[1]
        objective = problem.objective(self._relevant, self._relevance)
        if problem.has_gain:
            places[self._pool.constant] = problem.weight_count
        return Columns(rows, objective)[[places[key] for key in keys]], rows[:, -1].copy()

    def _optimum_on(self, columns: Columns) -> PenalisedOptimum:
        return PenalisedOptimum(self._optimum.penalty, columns, self._optimum.activities)

    def grow(self, count: int) -> None:
        """Add the best-priced candidates, up to `count` columns in all."""
        if not (candidates := self._pool.candidates(self.chosen)):
            return
        offered = self._columns(candidates)[0]
        while (room := count - len(self.chosen)) > 0:
            if not (best := self._optimum.best_additions(offered, min(room, _ADDED_AT_ONCE))):
                return
            self.chosen = [*self.chosen, *(candidates[k] for k in best)]
            self._optimum = self._optimum_on(self._optimum.columns.beside(offered[best]))

    def prune(self, count: int) -> None:
        """Drop the least useful columns, down to `count`."""
        while len(self.chosen) > count:
            kept = list(range(len(self.chosen)))
            del kept[1 + int(np.argmin(self._optimum.losses()[1:]))]
            self.chosen = [self.chosen[k] for k in kept]
            self._optimum = self._optimum_on(self._optimum.columns[kept])

    def reoptimise(self, budget: Budget) -> None:
        """After a change of columns, renew the working rows and tune the rates."""
        self._refresh(complete=False)
        for _ in range(_TUNINGS):
            budget.check()
            self._tune()
        self._refresh(complete=True)
        budget.check()

    def _tune(self) -> None:
        """One Levenberg–Marquardt step in the functions' rates, by their derivatives' prices."""
        if not (rates := self._pool.rates(self.chosen)):
            return
        optimum = self._optimum
        prices, parts = optimum.price(self._columns([rate.derivative for rate in rates])[0])
        scales = np.array([optimum.variables[rate.position] * rate.unit for rate in rates])
        step_within = damped_step(prices * scales, parts * scales)
        for _ in range(_TRIALS):
            steps = step_within(self._radius * len(self.chosen) ** 0.5)
            moved = self._pool.moved(self.chosen, rates, steps)
            trial = self._optimum_on(self._columns(moved)[0])
            if trial.value > optimum.value and len(set(moved)) == len(moved):
                self.chosen, self._optimum = moved, trial
                self._radius = min(1.5 * self._radius, _LARGEST_RADIUS)
                return
            self._radius = max(self._radius / 2.5, _FIRST_RADIUS / 100)

    def cool(self, tolerance: float) -> bool:
        """Lower the temperature, if the penalty moves the objective by more than `tolerance`.

        Return whether it was lowered, and is still high enough to go on.
        """
        if not self._optimum.penalty.temperature * self._optimum.duals.sum() > tolerance > 0:
            return False
        self._temperature_share /= _COOLING
        return self._temperature_share > _LEAST_TEMPERATURE

    def _refresh(self, complete: bool) -> None:
        """Bring in the rows that the smoothed solution violates. `complete` scans all states."""
        problem = self._pool.problem(self.chosen)
        for scan in range(_MOST_SCANS):
            variables, optimum = self._optimum.variables, self._optimum
            if problem.has_gain:
                variables = np.concatenate([[0.0], variables[1:], variables[:1]])
            listed = self._all if complete and not scan else self._shortlist
            found = Scan(problem, listed).violations(variables, ScanRequest())
            temperature = optimum.penalty.temperature
            if listed is self._all:
                temperature = self._renew_shortlist(found.amounts)
            known = (optimum.activities - optimum.penalty.costs).max()
            settled = found.amounts.max() <= known + _TOLERATED * temperature
            self._take_rows(listed.sample, found, temperature)
            if settled:
                return

    def _renew_shortlist(self, violations: FloatArray) -> float:
        """Draw up a new shortlist, and return a temperature that suits these violations."""
        if len(violations) > 3 * _SHORTLISTED:
            tight = np.argpartition(violations, -_SHORTLISTED)[-_SHORTLISTED:]
            others = self._rng.choice(len(violations), _SHORTLISTED)
            few = self._all.sample[np.union1d(tight, others)]
            self._shortlist = replace(self._all, sample=few, shards=None)
        mean_slack = float(np.quantile(violations, 0.99) - violations.mean())
        return max(self._temperature_share * mean_slack, 1e-6 * self._typical_cost)

    def _take_rows(self, sample: Sample, found: Violations, temperature: float) -> None:
        """Keep the tightest working rows, and add some of the most violated.

        Those tend to be neighbours, so noise is added to spread the choice over several places.
        """
        violations, optimum = found.amounts, self._optimum
        spread = max(temperature, (violations.max() - np.quantile(violations, 0.99)) / 5)
        scores = violations + spread * self._rng.gumbel(size=len(violations))
        worst = np.argsort(-scores)[:_FRESH_ROWS]
        fresh = replace(sample[worst], actions=found.actions[worst]).labels()
        kept = self.tightest(max(_LEAST_ROWS, _ROWS_PER_COLUMN * len(self.chosen)))
        self._labels = sorted_distinct(np.vstack([self._pilot, kept, fresh]))[0]
        columns, costs = self._columns(self.chosen)
        total = min(max(optimum.duals.sum(), 1.0), 1e9)
        penalty = Penalty(costs, np.full(len(costs), total / _TIGHT_ROWS), temperature)
        self._optimum = PenalisedOptimum(
            penalty, columns, np.minimum(columns.entries @ optimum.variables, costs)
        )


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
