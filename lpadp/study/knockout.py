"""Choose among given policies by simulation on common random numbers, dropping losers early."""

import math
from collections.abc import Iterable

from lpadp.improvement.race import Attempt, Entrant
from lpadp.improvement.trial import Verdict
from lpadp.mdp.budget import Budget
from lpadp.mdp.engines import AnyExecutor
from lpadp.mdp.model import Model
from lpadp.mdp.workers import workers_for
from lpadp.simulation.evaluate import Measurement, measurements

_PRECISION = 0.005
_MOST_STEPS = 1 << 24
"""For each policy. One whose first episodes have not ended by then is dropped."""


class Knockout:
    def __init__(
        self, model: Model, seed: int, budget: Budget, executor: "AnyExecutor | None" = None
    ) -> None:
        self._workers = workers_for(executor, model, budget)
        self._model, self._seed, self._budget = model, seed, budget
        self._runs: dict[Entrant, Measurement] = {}
        self._entered: dict[Entrant, float] = {}
        self._left: list[Entrant] = []

    def enter(self, entrants: Iterable[Entrant]) -> None:
        """Each one runs a first batch at once, so that there is always a leader."""
        for entrant in entrants:
            (run,) = measurements(
                self._model,
                [entrant.policy],
                _PRECISION,
                self._seed,
                "choice",
                workers=self._workers,
            )
            self._runs[entrant], self._entered[entrant] = run, self._budget.elapsed
            self._extend(entrant)
            while run.estimate.stable is None and run.steps <= _MOST_STEPS:
                self._extend(entrant)
            if run.estimate.stable:
                self._left.append(entrant)

    def run(self) -> None:
        while (leader := self.leader()) is not None:
            self._left = [each for each in self._left if not self._gap(leader, each).wins(3)]
            runs = [self._runs[each] for each in self._left]
            if len(runs) == 1 or all(r.estimate.converged or r.steps > _MOST_STEPS for r in runs):
                return
            for entrant in self._left:
                self._extend(entrant)

    def leader(self) -> Entrant | None:
        return min(self._left, key=lambda each: self._gap(each, self._left[0]).excess, default=None)

    def attempts(self) -> list[Attempt]:
        worst, leader = self._model.sign * math.inf, self.leader()
        return [
            Attempt(
                each.name,
                run.estimate.mean if run.estimate.stable else worst,
                self._entered[each],
                each is leader,
            )
            for each, run in self._runs.items()
            if run.estimate.stable is not None
        ]

    def _extend(self, entrant: Entrant) -> None:
        run = self._runs[entrant]
        for _ in run.extend():
            self._budget.check()
            if not run.length and run.steps > _MOST_STEPS:
                return
        self._budget.report(f"Simulating {entrant.name}", f"{run.steps:,} steps")

    def _gap(self, one: Entrant, other: Entrant) -> Verdict:
        ones, others = self._runs[one].samples, self._runs[other].samples
        count = min(len(ones), len(others))
        return Verdict.of(self._model.sign * (ones[:count] - others[:count]))
