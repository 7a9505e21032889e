"""Improve a policy by fitting many value functions, and keeping what simulation confirms.

The search runs in stages. Each has fresh random numbers, so that luck does not last, and longer
duels than the one before. No choice depends on the clock, so a seed fixes the whole sequence of
candidates, and a time limit only cuts it short.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from lpadp.alp.rows import BellmanRows
from lpadp.improvement.bases import bases_from
from lpadp.improvement.equations import projected, summed
from lpadp.improvement.hints import hints_for
from lpadp.improvement.race import Attempt, Entrant, Race
from lpadp.improvement.recipe import Fitter, Recipe
from lpadp.improvement.samples import look_spacing
from lpadp.improvement.trial import RUNS, Course, look_at
from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.budget import Budget
from lpadp.mdp.model import Model
from lpadp.mdp.noise import generator
from lpadp.mdp.policy import AnyPolicy
from lpadp.simulation.policies import RandomPolicy, greedy
from lpadp.simulation.replications import Replications

_FIRST_PIECES, _MOST_PIECES = 4, 256
_VARIATIONS, _POLISHES = 10, 10
_PATIENCE = 3
"""The number of stages in a row with no clear gain that end the search."""
_LEAST_GAIN = 2e-4


@dataclass(frozen=True, eq=False)
class Fitted(Entrant):
    recipe: Recipe
    rows: BellmanRows
    variables: FloatArray
    ceiling: float


class Search:
    """`best` is what to return. Policies from outside may hold it, but never steer the search."""

    def __init__(
        self,
        model: Model,
        starts: list[Entrant],
        seed: int,
        budget: Budget,
        may_return_starts: bool = True,
    ) -> None:
        self.model, self.seed, self.budget = model, seed, budget
        self._starts, self._may_return_starts = starts, may_return_starts
        self._hints, self._rng = hints_for(model), generator(seed, "improvement")
        self.best: Entrant | None = None
        self._guide: Entrant | None = None
        """The search's own best, whose visits are sampled."""
        self._leader: Fitted | None = None
        """The best plain fit, whose recipe is varied."""
        self.attempts: list[Attempt] = []
        self.count = self.stage = 0
        """The candidates made, and the stages finished."""
        self.race: Race

    def candidates(self) -> Iterator[Fitted]:
        """Yield each candidate once it has been raced. Raises `OutOfTime`."""
        self._set_course(self._first_visits())
        for start in self._starts or self._plain_starts():
            self._consider(start, self._may_return_starts)
        idle_stages = 0
        while idle_stages < _PATIENCE:
            before = self._guide
            assert before is not None
            if self.stage or not self._hints.bases:
                self._set_course(self.race.trial(before).visits()[0])
            yield from self._refits()
            yield from self._polishes()
            idle_stages = 0 if self._gained_since(before) else idle_stages + 1
            self.stage += 1

    def offer(self, entrant: Entrant) -> None:
        """Let a policy from outside challenge the best."""
        wins = self.race.verdict(entrant, self.best).wins()
        self.best = entrant if wins else self.best
        self._note(entrant)

    def _first_visits(self) -> IntArray:
        policy = self._starts[0].policy if self._starts else RandomPolicy(self.model)
        runs = Replications(self.model, policy, self._rng, RUNS)
        return look_at(runs, np.arange(128) * 3, self.budget)[0]

    def _plain_starts(self) -> list[Entrant]:
        flat = self._fitter.rows[0].value(np.zeros(self._fitter.rows[0].count))
        myopic = "lpadp.greedy(model, lambda states: 0 * states[:, 0])"
        return [
            Entrant("myopic", greedy(self.model, flat), flat, myopic),
            Entrant("random", RandomPolicy(self.model), None, "lpadp.RandomPolicy(model)"),
        ]

    def _set_course(self, visits: IntArray) -> None:
        spacing = look_spacing(self.model, visits, self._rng)
        bases = self._hints.bases or bases_from(visits)
        self._fitter = Fitter(self.model, bases, self._hints.restricted, spacing)
        purpose = f"improvement stage {self.stage}"
        course = Course(self._fitter.rows[0], spacing, self.seed, purpose, self.budget)
        self.race = Race(course, min(_FIRST_PIECES << self.stage, _MOST_PIECES))

    def _gained_since(self, before: Entrant) -> bool:
        assert self._guide is not None
        verdict = self.race.verdict(self._guide, before)
        size = abs(self.race.trial(self._guide).figures().mean())
        return verdict.wins(2) and -verdict.excess > _LEAST_GAIN * size

    def _refits(self) -> Iterator[Fitted]:
        """Climb to richer bases while they help, and vary the other settings in between."""
        fitter, top = self._fitter, len(self._fitter.rows) - 1

        def recipe() -> Recipe:
            known = fitter.first if self._leader is None else self._leader.recipe
            return replace(known, rung=min(known.rung, top))

        if self._leader is None:
            yield self._refit(recipe())
        for variation in range(_VARIATIONS):
            if variation % 5 == 0:
                rung = recipe().rung
                while (rung := rung + 1) <= min(recipe().rung + 1 + (self.stage > 0), top):
                    yield self._refit(replace(recipe(), rung=rung))
            yield self._refit(recipe().varied(fitter.settings, self._rng))
        if recipe().rung:
            yield self._refit(replace(recipe(), rung=recipe().rung - 1))

    def _refit(self, recipe: Recipe) -> Fitted:
        assert self._guide is not None
        trial = self.race.trial(self._guide)
        visits = trial.visits()[0]
        effort = min(1.4**self.stage, 4)
        variables, ceiling = self._fitter.fit(
            recipe, self._as_function(self._guide), visits, effort, self._rng, self.budget
        )
        rows = self._fitter.rows[recipe.rung]
        fitted = self._entrant("Bellman-error fit", recipe, rows, variables, ceiling)
        if self.race.verdict(fitted, self._leader).wins():
            self._leader = fitted
        self._consider(fitted, may_win=self._leader is fitted)
        return fitted

    def _as_function(self, entrant: Entrant) -> AnyPolicy:
        """A policy that remembers cannot be asked about a state, so its critic stands in."""
        trial = self.race.trial(entrant)
        return self._fitter.policy(trial.value, 0.0) if trial.remembers else entrant.policy

    def _polishes(self) -> Iterator[Fitted]:
        """Damped policy iteration: move toward the policy's own value function, while that helps."""
        step = 0.5
        for _ in range(_POLISHES):
            if not isinstance(guide := self._guide, Fitted) or step < 0.1:
                return
            visits = self.race.trial(guide).visits()
            own = projected(summed(guide.rows, *visits, None, self.budget))
            variables = guide.variables + step * (own - guide.variables)
            fitted = self._entrant("policy iteration", guide.recipe, guide.rows, variables, guide.ceiling)
            self._consider(fitted)
            yield fitted
            step *= 1 if self._guide is fitted else 0.3

    def _entrant(
        self, kind: str, recipe: Recipe, rows: BellmanRows, variables: FloatArray, ceiling: float
    ) -> Fitted:
        self.count += 1
        value = rows.value(variables)
        policy = self._fitter.policy(value, ceiling)
        repeat = f"lpadp.solve(model, 'improvement', seed={self.seed}, candidate={self.count})"
        name = f"{kind} on {rows.basis}"
        return Fitted(name, policy, value, repeat, recipe, rows, variables, ceiling)

    def _consider(self, entrant: Entrant, may_return: bool = True, may_win: bool = True) -> None:
        guide = self._guide
        if may_win and self.race.verdict(entrant, guide).wins():
            self._guide = entrant
        if may_win and may_return:
            if self.best is guide:
                self.best = self._guide if guide is not None else entrant
            elif self.race.verdict(entrant, self.best).wins():
                self.best = entrant
        self._note(entrant)

    def _note(self, entrant: Entrant) -> None:
        figure, budget = self.race.figure(entrant), self.budget
        self.attempts.append(Attempt(entrant.name, figure, budget.elapsed, self.best is entrant))
        if self.best is not None:
            best = f"best about {self.race.figure(self.best):.5g}"
            budget.report("Improving the policy", f"{len(self.attempts)} tried, {best}")
        self.race.keep_only(entrant, self.best, self._guide, self._leader)
