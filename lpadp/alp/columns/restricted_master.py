"""A basis in the making, judged by a smoothed LP over a working set of rows."""

from collections.abc import Iterator, Sequence

import numpy as np

from lpadp.alp.columns.pools import Key, Pool
from lpadp.alp.columns.pricing import Centre, Columns, Penalty, damped_step
from lpadp.alp.constraint_states import Sample
from lpadp.alp.rows import BellmanRows
from lpadp.alp.scan import Excesses, Scan, Shards
from lpadp.runtime.arrays import FloatArray, IntArray

_LEAST_ROWS, _ROWS_PER_COLUMN, _FRESH_ROWS = 1_000, 30, 150
_RELEVANT_STATES = 6_000
_WATCHED_STATES = 2_500
"""Between scans of all states, this many tight ones are watched, and as many at random."""
_FIRST_WARMTH, _COOLING, _LEAST_WARMTH = 0.06, 3.0, 1e-3
"""The temperature, as a share of the mean slack."""
_SHARING_ROWS = 300
"""The duals add up to about those of this many rows with no slack."""
_MOST_SCANS, _TOLERATED = 4, 3.0
"""Scans go on while an unseen row is violated by more than this many temperatures."""
_ADDED_AT_ONCE, _TUNINGS = 2, 2
_FIRST_REACH, _LONGEST_REACH, _TRIALS = 0.3, 1.0, 3


class Draft:
    """`chosen` starts with the constant. Under average cost the gain takes its place here.

    `problem` gives the model and the criterion. The rows labelled by `pilot` are always kept.
    Nothing is changed in place, so a shallow copy can be returned to.
    """

    def __init__(
        self,
        pool: Pool,
        problem: BellmanRows,
        sample: Sample,
        weighted: tuple[Sample, FloatArray],
        pilot: IntArray,
        rng: np.random.Generator,
        shards: Shards | None = None,
    ) -> None:
        self._shards = shards
        self._pool, self._sample, self._rng, self._pilot = pool, sample, rng, pilot
        self._model, self._criterion = problem.model, problem.criterion
        self._relevant, self._relevance = weighted
        if len(self._relevant) > _RELEVANT_STATES:
            drawn = rng.choice(len(self._relevant), _RELEVANT_STATES, p=self._relevance)
            kept, counts = np.unique(drawn, return_counts=True)
            self._relevant, self._relevance = self._relevant[kept], counts / _RELEVANT_STATES
        self.chosen: list[Key] = [pool.constant]
        self._labels, self._watched = pilot, sample
        self._reach, self._warmth = _FIRST_REACH, _FIRST_WARMTH
        columns, costs = self._columns(self.chosen)
        typical = self._typical_cost = float(np.abs(costs).mean()) or 1.0
        masses = np.full(len(costs), 1 / len(costs) / ((1 - problem.discount) or 1.0))
        self._centre = Centre(Penalty(costs, masses, typical), columns, costs)
        self._refresh(complete=True)

    def _problem(self, keys: Sequence[Key]) -> BellmanRows:
        return BellmanRows(self._model, self._pool.basis(keys), self._criterion)

    def tightest(self, count: int) -> IntArray:
        """The labels of the working rows with the least slack."""
        slacks = self._centre.penalty.costs - self._centre.activities
        return self._labels[np.argsort(slacks, kind="stable")[:count]]

    def _columns(self, keys: Sequence[Key]) -> tuple[Columns, FloatArray]:
        """On the working rows, with their costs. The keys may repeat."""
        places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
        problem, relevant = self._problem(list(places)), self._relevant
        states, actions = np.split(self._labels[:, 1:], [self._model.dimension], axis=1)
        rows = problem.dense(states.copy(), actions.copy())[1]
        objective = problem.objective(relevant.times, relevant.states, self._relevance)
        if problem.has_gain:
            places[self._pool.constant] = problem.weight_count
        return Columns(rows, objective)[[places[key] for key in keys]], rows[:, -1].copy()

    def _recentred(self, columns: Columns) -> Centre:
        return Centre(self._centre.penalty, columns, self._centre.activities)

    def grow(self, count: int) -> None:
        """Add the best-priced candidates, up to `count` columns in all."""
        if not (candidates := self._pool.candidates(self.chosen)):
            return
        offered = self._columns(candidates)[0]
        while (room := count - len(self.chosen)) > 0:
            if not (best := self._centre.best_additions(offered, min(room, _ADDED_AT_ONCE))):
                return
            self.chosen = [*self.chosen, *(candidates[k] for k in best)]
            self._centre = self._recentred(self._centre.columns.beside(offered[best]))

    def prune(self, count: int) -> None:
        """Drop the least useful columns, down to `count`."""
        while len(self.chosen) > count:
            kept = list(range(len(self.chosen)))
            del kept[1 + int(np.argmin(self._centre.losses()[1:]))]
            self.chosen = [self.chosen[k] for k in kept]
            self._centre = self._recentred(self._centre.columns[kept])

    def settle(self) -> Iterator[None]:
        """After a change of columns, adjust the rows and the rates, yielding often."""
        self._refresh(complete=False)
        for _ in range(_TUNINGS):
            yield
            self._tune()
        self._refresh(complete=True)
        yield

    def _tune(self) -> None:
        """One Levenberg–Marquardt step in the functions' rates, by their derivatives' prices."""
        if not (dials := self._pool.dials(self.chosen)):
            return
        centre = self._centre
        prices, parts = centre.price(self._columns([dial.derivative for dial in dials])[0])
        gearing = np.array([centre.variables[dial.position] * dial.unit for dial in dials])
        step_within = damped_step(prices * gearing, parts * gearing)
        for _ in range(_TRIALS):
            turns = step_within(self._reach * len(self.chosen) ** 0.5)
            turned = self._pool.turned(self.chosen, dials, turns)
            trial = self._recentred(self._columns(turned)[0])
            if trial.value > centre.value and len(set(turned)) == len(turned):
                self.chosen, self._centre = turned, trial
                self._reach = min(1.5 * self._reach, _LONGEST_REACH)
                return
            self._reach = max(self._reach / 2.5, _FIRST_REACH / 100)

    def cool(self, blur: float) -> bool:
        """Smooth less, if smoothing moves the objective by more than about `blur`."""
        cools = self._centre.penalty.temperature * self._centre.duals.sum() > blur > 0
        self._warmth /= _COOLING if cools else 1.0
        return bool(cools) and self._warmth > _LEAST_WARMTH

    def _refresh(self, complete: bool) -> None:
        """Bring in the rows that the smoothed solution violates. `complete` scans all states."""
        problem = self._problem(self.chosen)
        for scan in range(_MOST_SCANS):
            variables, centre = self._centre.variables, self._centre
            if problem.has_gain:
                variables = np.concatenate([[0.0], variables[1:], variables[:1]])
            sample = self._sample if complete and not scan else self._watched
            shards = self._shards if sample is self._sample else None
            found = Scan(problem, sample, self._rng, shards=shards).excesses(variables)
            temperature = centre.penalty.temperature
            if sample is self._sample:
                temperature = self._watch(found.violations)
            known = (centre.activities - centre.penalty.costs).max()
            settled = found.violations.max() <= known + _TOLERATED * temperature
            self._take_rows(sample, found, temperature)
            if settled:
                return

    def _watch(self, violations: FloatArray) -> float:
        """Choose the states to watch, and return a temperature that suits these violations."""
        if len(violations) > 3 * _WATCHED_STATES:
            tight = np.argpartition(violations, -_WATCHED_STATES)[-_WATCHED_STATES:]
            others = self._rng.choice(len(violations), _WATCHED_STATES)
            self._watched = self._sample[np.union1d(tight, others)]
        mean_slack = float(np.quantile(violations, 0.99) - violations.mean())
        return max(self._warmth * mean_slack, 1e-6 * self._typical_cost)

    def _take_rows(self, sample: Sample, found: Excesses, temperature: float) -> None:
        """The worst rows lie side by side, so noise spreads the choice over several places."""
        violations, centre = found.violations, self._centre
        spread = max(temperature, (violations.max() - np.quantile(violations, 0.99)) / 5)
        scores = violations + spread * self._rng.gumbel(size=len(violations))
        worst = np.argsort(-scores)[:_FRESH_ROWS]
        fresh = np.hstack([sample.times[worst, None], sample.states[worst], found.actions[worst]])
        kept = self.tightest(max(_LEAST_ROWS, _ROWS_PER_COLUMN * len(self.chosen)))
        self._labels = np.unique(np.vstack([self._pilot, kept, fresh]), axis=0)
        columns, costs = self._columns(self.chosen)
        total = min(max(centre.duals.sum(), 1.0), 1e9)
        penalty = Penalty(costs, np.full(len(costs), total / _SHARING_ROWS), temperature)
        self._centre = Centre(
            penalty, columns, np.minimum(columns.entries @ centre.variables, costs)
        )
