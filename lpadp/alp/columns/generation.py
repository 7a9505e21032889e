"""Generation of basis functions, as new columns of the LP, priced by its duals."""

import copy
import math
from collections.abc import Iterator, Sequence

import numpy as np

from lpadp.alp.columns.pools import ExponentialPool, GivenPool, Key, Pool
from lpadp.alp.columns.restricted_master import Draft
from lpadp.alp.constraint_states import Sample
from lpadp.alp.generation import Generation
from lpadp.alp.master import Master, Unbounded
from lpadp.alp.rows import BellmanRows
from lpadp.alp.scan import Scan, Shards, pilot_rows
from lpadp.basis import Basis
from lpadp.mdp.criterion import Criterion
from lpadp.mdp.model import Model
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import SolveError, TooLargeError
from lpadp.runtime.time_limits import Budget, OutOfTime, Status

MAX_CHOSEN = 500
_OVERSHOOT = 1.55
_LEAST_BATCH, _BATCH_SHARE = 3, 0.25
_MOST_SWEEPS = 8
_WORTHWHILE = 5e-3
"""A sweep must add this share of all that the columns have added, for another to follow."""
_FIRST_ROWS_PER_COLUMN = 4
_PILOT_COLUMNS = 100
"""The pilot is drawn as if for a basis at least this wide."""


def _objective(generation: Generation) -> float:
    return float(generation.master.objective @ np.asarray(generation.variables))


def _batches(draft: Draft, most: int) -> Iterator[None]:
    """Grow the draft to `most` columns or until nothing prices well, yielding after each batch."""
    while (count := len(draft.chosen)) < most:
        draft.grow(min(count + max(_LEAST_BATCH, math.ceil(_BATCH_SHARE * count)), most))
        if len(draft.chosen) == count:
            return
        yield


class ColumnGeneration:
    """Add the best-priced columns until there are too many, drop the least useful, and repeat.

    Early choices are short-sighted, so the columns that later ones make redundant must go. The
    choices are made on a `Draft`, and confirmed by the LP itself, from the draft's tightest rows.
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
        shards: Shards | None = None,
    ) -> None:
        self._shards = shards
        self._model, self._criterion, self._rng, self._budget = model, criterion, rng, budget
        self._sample, self._weighted, self._proves = sample, weighted, proves
        self._pool: Pool = (
            ExponentialPool(sample.states, model.box, proves, rng)
            if pool is None
            else GivenPool(pool, model, criterion)
        )
        self._solved: list[Generation] = []
        self._failure = SolveError("the solve stopped before it had any weights")

    def run(self, most: int) -> Generation:
        """The best LP with at most this many columns, and the best bound from any of them."""
        if most > MAX_CHOSEN:
            raise TooLargeError(f"columns is {most:,}, and the limit is {MAX_CHOSEN}")
        status: Status = "solved"
        try:
            for _ in self._steps(most):
                if self._budget.spent:
                    status = "time_limit"
                    break
        except OutOfTime:  # A scan, here or on the workers, ran past the limit.
            status = "time_limit"
        except KeyboardInterrupt:
            if not self._solved:
                raise
            status = "interrupted"
        if not self._solved:
            raise self._failure
        best = max(self._solved, key=lambda each: (each.status == "solved", _objective(each)))
        best.status = best.status if status == "solved" else status
        best.rounds = sum(each.rounds for each in self._solved)
        best.bound = max((g.bound for g in self._solved if g.bound is not None), default=None)
        return best

    def _steps(self, most: int) -> Iterator[None]:
        """The search, which yields wherever it may be stopped."""
        constant = [self._pool.constant]
        widest = self._problem(constant, extra=max(most, _PILOT_COLUMNS))
        self._pilot = pilot_rows(widest, self._sample, self._rng, self._weighted[1]).labels
        self._solve(constant, self._pilot)
        yield
        draft = Draft(
            self._pool, widest, self._sample, self._weighted, self._pilot, self._rng, self._shards
        )
        for _ in _batches(draft, most):
            yield from draft.settle()
            self._confirm(draft)
        for _ in range(_MOST_SWEEPS):
            earlier, before = copy.copy(draft), self._progress()
            for _ in _batches(draft, math.ceil(_OVERSHOOT * most)):
                yield from draft.settle()
            for count in ((len(draft.chosen) + most) // 2, most, most):
                draft.prune(count)
                yield from draft.settle()
            self._confirm(draft)
            gain, worthwhile = self._progress() - before, _WORTHWHILE * self._progress()
            draft = draft if gain > 0 else earlier
            if gain <= worthwhile and not draft.cool(worthwhile):
                return

    def _progress(self) -> float:
        """How far the objective has risen since the first LP."""
        objectives = list(map(_objective, self._solved)) or [0.0]
        return max(objectives) - objectives[0]

    def _problem(self, keys: Sequence[Key], extra: int = 0) -> BellmanRows:
        return BellmanRows(self._model, self._pool.basis(keys), self._criterion, extra)

    def _confirm(self, draft: Draft) -> None:
        self._solve(draft.chosen, draft.tightest(_FIRST_ROWS_PER_COLUMN * len(draft.chosen)))

    def _solve(self, keys: Sequence[Key], first_labels: IntArray) -> None:
        problem, (weighed, relevance) = self._problem(keys), self._weighted
        objective = problem.objective(weighed.times, weighed.states, relevance)
        pilot, first_rows = problem.rebuild(self._pilot), problem.rebuild(first_labels)
        scan = Scan(problem, self._sample, self._rng, self._proves, self._shards, self._budget)
        generation = Generation(Master(problem, objective, pilot, first_rows), scan, self._budget)
        try:
            generation.run()
        except Unbounded:
            raise
        except SolveError as failure:  # Under total cost, too few columns may fit no weights.
            self._failure = failure
        else:
            self._solved.append(generation)
            shown = (
                f"{len(keys)} columns, objective {self._model.sign * _objective(generation):.6g}"
            )
            self._budget.report("Choosing basis functions", shown)
        if generation.status == "interrupted":
            raise KeyboardInterrupt
