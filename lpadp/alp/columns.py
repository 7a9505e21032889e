"""Generation of basis functions, as new columns of the LP, priced by its duals."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.linalg

from lpadp.alp.generation import Generation
from lpadp.alp.master import Master
from lpadp.alp.rows import MAX_COLUMNS, BellmanRows, Rows
from lpadp.alp.sample import Sample
from lpadp.alp.scaling import dense, norms
from lpadp.alp.scan import Scan, pilot_rows
from lpadp.basis import Basis
from lpadp.basis.selection import Selection, Terms
from lpadp.basis.terms import DECAY, EQUALS, HINGE, POWER, Atom, Term, multiply
from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.budget import Budget
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.model import Model

_KNOTS = 5
_OVERSHOOT = 1.5
_MOST_SWEEPS, _WORTHWHILE = 6, 2e-3
_TIGHT_ROWS, _SLACK_FLOOR = 500, 0.1
_LEAST_GAIN = 1e-9
_LEAST_NEW_PART = 1e-6
"""Of a candidate, outside the span of the chosen columns."""
_PRICING_ROWS = 100
"""The pilot is drawn as if for a basis at least this wide."""


def _shapes(coordinate: int, levels: IntArray) -> list[Atom]:
    """Functions of one coordinate that suit the range that it has in the sample."""
    low, high = int(levels.min()), int(levels.max())
    if high - low < 2:
        return [Atom(coordinate, POWER, 1)] * (high > low)
    knots = np.unique(np.quantile(levels, np.arange(1, _KNOTS + 1) / (_KNOTS + 1), method="lower"))
    lengths = [(high - low) / parts for parts in (3, 10)] if 0 <= low <= high - low else []
    return [
        Atom(coordinate, POWER, 1),
        *(Atom(coordinate, EQUALS, end) for end in (low, high)),
        *(Atom(coordinate, HINGE, knot) for knot in knots.tolist() if low < knot < high),
        *(Atom(coordinate, DECAY, float(np.exp(-1 / length))) for length in lengths),
    ]


class _GrowingPool:
    """Simple functions of one coordinate, times each other and times each function chosen."""

    def __init__(self, states: IntArray, rng: np.random.Generator) -> None:
        self._shapes: list[Term] = [(a,) for c, x in enumerate(states.T) for a in _shapes(c, x)]
        self._rng, self._chosen = rng, [()]
        self._numbers: dict[Term, int] = {(): 0}
        self._terms: list[Term] = [()]
        self._grow([(), *self._shapes] if len(self._shapes) ** 2 < MAX_COLUMNS else [()])

    def _grow(self, parents: Sequence[Term]) -> None:
        for term in (multiply(parent, shape) for parent in parents for shape in self._shapes):
            if self._numbers.setdefault(term, len(self._terms)) == len(self._terms):
                self._terms.append(term)

    def candidates(self, chosen: Sequence[int]) -> IntArray:
        self._grow([self._terms[chosen[-1]]])
        count = len(self._terms)
        return np.sort(self._rng.choice(count, min(count, MAX_COLUMNS - 1), replace=False))

    def basis(self, columns: Sequence[int]) -> Basis:
        return Terms(tuple(self._terms[column] for column in columns))


class _GivenPool:
    """The columns of a user's basis, after a constant."""

    def __init__(self, pool: Basis, model: Model, criterion: Criterion) -> None:
        self._pool = Terms(((),)) + pool
        self._distinct = BellmanRows(model, self._pool, criterion).columns

    def candidates(self, chosen: Sequence[int]) -> IntArray:
        return self._distinct

    def basis(self, columns: Sequence[int]) -> Basis:
        return Selection(self._pool, tuple(columns))


@dataclass(frozen=True)
class _Stage:
    """The LP over some of the pool's columns, solved as far as time allowed."""

    columns: list[int]
    generation: Generation
    scan: Scan

    @property
    def objective(self) -> float:
        return float(self.generation.master.objective @ np.asarray(self.generation.variables))


class ColumnGeneration:
    """Add the best-priced column until there are too many, drop the least useful, and repeat.

    Early choices are short-sighted, so the columns that later ones make redundant must go.
    """

    def __init__(
        self,
        model: Model,
        criterion: Criterion,
        pool: Basis | None,
        sample: Sample,
        weighted: tuple[Sample, FloatArray],
        proves: bool,
        rng: np.random.Generator,
        budget: Budget,
    ) -> None:
        self._model, self._criterion, self._rng, self._budget = model, criterion, rng, budget
        self._sample, self._weighted, self._proves = sample, weighted, proves
        self._pool = (
            _GrowingPool(sample.states, rng) if pool is None else _GivenPool(pool, model, criterion)
        )
        self._objective: dict[int, float] = {}
        self._rounds, self._bounds = 0, list[float]()

    def run(self, most: int) -> Generation:
        widest = self._problem([0], extra=max(2 * most, _PRICING_ROWS))
        self._pilot = pilot_rows(widest, self._sample, self._rng, self._weighted[1]).labels
        best = self._solve([0], None)
        status = best.generation.status
        try:
            for stage in self._stages(best, most) if status == "solved" else ():
                if (status := stage.generation.status) != "solved":
                    break
                if len(stage.columns) <= most and stage.objective > best.objective:
                    best = stage
                self._budget.report("Choosing basis functions", f"objective {best.objective:.6g}")
                if self._budget.spent:
                    status = "time_limit"
                    break
        except KeyboardInterrupt:
            status = "interrupted"
        result = best.generation
        result.status, result.rounds = status, self._rounds
        result.bound = max(self._bounds, default=None)
        return result

    def _stages(self, stage: _Stage, most: int) -> Iterator[_Stage]:
        for _ in range(_MOST_SWEEPS):
            before = stage.objective
            while len(stage.columns) < _OVERSHOOT * most and (column := self._best_column(stage)):
                yield (stage := self._solve([*stage.columns, column], stage))
            while len(stage.columns) > most:
                column = self._least_useful(stage)
                yield (stage := self._solve([c for c in stage.columns if c != column], stage))
            if stage.objective - before <= _WORTHWHILE * abs(before):
                return

    def _problem(self, columns: Sequence[int], extra: int = 0) -> BellmanRows:
        return BellmanRows(self._model, self._pool.basis(columns), self._criterion, extra)

    def _objective_of(self, columns: Sequence[int]) -> FloatArray:
        """Each entry takes a pass over the sample, so they are kept."""
        if unknown := [column for column in columns if column not in self._objective]:
            states, relevance = self._weighted
            entries = self._problem(unknown).objective(states.times, states.states, relevance)
            self._objective.update(zip(unknown, entries.tolist(), strict=False))
        return np.array([self._objective[column] for column in columns])

    def _solve(self, columns: list[int], previous: _Stage | None) -> _Stage:
        problem = self._problem(columns)
        objective = np.append(self._objective_of(columns), [1.0] * problem.has_gain)
        old = None if previous is None else previous.generation.master
        first_rows = None if old is None else problem.rebuild(old.rows.labels)
        master = Master(problem, objective, problem.rebuild(self._pilot), first_rows)
        if old is not None and old.problem.count < problem.count:
            master.start_from(old)
        scan = Scan(problem, self._sample, self._rng, self._proves)
        scan.shortlist = scan.shortlist if previous is None else previous.scan.shortlist
        generation = Generation(master, scan, self._budget)
        generation.run()
        self._rounds += generation.rounds
        self._bounds += [] if generation.bound is None else [generation.bound]
        return _Stage(columns, generation, scan)

    def _weighted_rows(self, stage: _Stage) -> tuple[Rows, FloatArray]:
        """The LP's rows and some others, with large weights where there is little slack."""
        master, variables = stage.generation.master, np.asarray(stage.generation.variables)
        near = stage.scan.tightest(variables, _TIGHT_ROWS)
        rows = Rows.joined([master.rows, master.problem.rebuild(self._pilot), near])
        slacks = np.maximum(rows.costs - rows.matrix @ variables, 0.0)
        floor = _SLACK_FLOOR * slacks.mean() + 1e-6 * master.typical_cost
        return rows, 1 / (slacks + floor)[:, None]

    def _best_column(self, stage: _Stage) -> int | None:
        """The one whose price is best for the room that it takes up in the tighter rows.

        A raw price depends on a column's scale and on how much of it the basis already spans, so
        it is divided by the weighted length of the column's new part.
        """
        master, candidates = stage.generation.master, self._pool.candidates(stage.columns).tolist()
        rows, weights = self._weighted_rows(stage)
        entries = dense(self._problem(candidates).rebuild(rows.labels).matrix)[:, : len(candidates)]
        prices = self._objective_of(candidates) - master.duals() @ entries[: master.row_count]
        entries, spanned = entries * weights, dense(rows.matrix) * weights
        directions = scipy.linalg.orth(spanned / norms(spanned, axis=0), rcond=1e-10)
        new_parts = np.linalg.norm(entries - directions @ (directions.T @ entries), axis=0)
        usable = new_parts > _LEAST_NEW_PART * norms(entries, axis=0)
        usable &= ~np.isin(candidates, stage.columns)
        gains = np.abs(prices) * usable / np.where(usable, new_parts, 1.0)
        if gains.max() <= _LEAST_GAIN * master.typical_cost:
            return None
        return int(candidates[np.argmax(gains)])

    def _least_useful(self, stage: _Stage) -> int:
        """The one, but for the constant, whose part the others can best make up."""
        rows, weights = self._weighted_rows(stage)
        spanned = dense(rows.matrix) * weights
        lengths = norms(spanned, axis=0)
        new_parts = lengths / norms(np.linalg.pinv(spanned / lengths, rcond=1e-12), axis=1)
        losses = np.abs(np.asarray(stage.generation.variables)) * new_parts
        return stage.columns[1 + int(np.argmin(losses[1 : len(stage.columns)]))]
