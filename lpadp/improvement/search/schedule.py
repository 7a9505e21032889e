"""Improve a policy by fitting many value functions, and keeping what simulation confirms.

Only the first stage's scale depends on the clock. The seed fixes all else about the candidates.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lpadp.improvement.cautious import ceiling_of
from lpadp.improvement.hints import hints_for
from lpadp.improvement.search.duels import SLOW_MODEL_SECONDS, Duels, SearchStage, first_visits
from lpadp.improvement.search.fitting import FittedValue, Fitter, Recipe, variables_of
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy, randomises, remembers
from lpadp.runtime.arrays import IntArray
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget
from lpadp.simulation.choosing import Candidate
from lpadp.simulation.risks import Risks
from lpadp.simulation.workers import Workers

_PATIENCE = 3
"""The number of stages in a row with no clear gain that end the search."""
_LEAST_GAIN = 2e-4
_NEARLY_AS_GOOD = 0.07
_MUTATIONS = 10
_FEW_MUTATIONS, _FAR_BEHIND = 3, 0.04
"""A stage makes only so many while the best fit is this far behind the incumbent."""
_MOST_ITERATIONS = 8
_MOST_AVERAGED = 13
_COSTLY_COLUMNS = 800
_DEFAULT_WORK = 5.0


@dataclass(frozen=True, eq=False, kw_only=True)
class _Fitted(Candidate):
    fit: FittedValue


class Tried(NamedTuple):
    candidate: Candidate
    is_contender: bool
    """False if it lost to the policy that it was made from, and so never met the incumbent."""


class Search:
    """The incumbent is the best policy so far, and the next candidates are made from its visits.

    Making a search, and each of its methods, may raise `OutOfTime`.
    """

    def __init__(
        self,
        model: Model,
        start: Candidate,
        stage: SearchStage,
        seed: int,
        budget: Budget,
        risks: Risks,
        workers: Workers | None = None,
    ) -> None:
        self.incumbent, self.stage = start, stage
        self._model, self._seed, self._budget = model, seed, budget
        self._risks, self._workers = risks, workers
        self._hints, self._rng = hints_for(model), generator(seed, "improvement")
        self._best_fit: _Fitted | None = None
        """The best direct result of a recipe. Its recipe is the one that is mutated."""
        self._is_best_fit_iterated = False
        self._good_fits: list[FittedValue] = []
        self._work = 0.0
        """The effort so far, in units of about a second, counted with no clock."""
        self._begin_stage(first_visits(model, start.policy, stage, self._rng, budget))

    def challenge(self, candidate: Candidate, is_contender: bool = True) -> Tried:
        """A contender that wins its duel becomes the incumbent."""
        is_new = is_contender and candidate is not self.incumbent
        if is_new and self.duels.beats(candidate, self.incumbent):
            self.incumbent = candidate
        return Tried(candidate, is_contender)

    def steps(self) -> Iterator[Tried]:
        """Yield each candidate once it is judged. With no time limit, the effort is modest."""
        for tried in self._stages():
            yield tried
            has_done_enough = self._work >= _DEFAULT_WORK
            is_slow = self._budget.elapsed > SLOW_MODEL_SECONDS
            if self._budget.is_unlimited and (has_done_enough or is_slow):
                return

    def _stages(self) -> Iterator[Tried]:
        start, idle_stages = self.incumbent, 0
        while idle_stages < _PATIENCE:
            before = self.incumbent
            if self.stage.number or not self._hints.bases:
                self._begin_stage(self.duels.runs(before).visits()[0])
            if start is not before:
                yield self.challenge(start)  # It may have lost by bad luck.
            if self._best_fit is None:
                yield from self._first_fits()
            yield from self._mutations()
            yield from self._policy_iteration(self.incumbent, richer=True)
            is_idle = not self._has_gained_on(before) and self.stage.scale == 1
            idle_stages = idle_stages + 1 if is_idle else 0
            self.stage = self.stage.next()

    def _first_fits(self) -> Iterator[Tried]:
        yield from self._policy_iteration(self.incumbent)  # Only a given start has weights yet.
        yield self._fit(self._recipe)
        yield from self._iterate_best_fit()
        if self.incumbent is not self._best_fit:
            yield from self._policy_iteration(self.incumbent, richer=True)

    def _mutations(self) -> Iterator[Tried]:
        """Vary the best fit's recipe: its basis now and then, and its settings in between."""
        # Risky options seldom help, so they wait until the other settings are roughly right.
        settings = self._fitter.settings(with_freedom=self.stage.number > 0)
        for turn in range(_MUTATIONS):
            if turn == _FEW_MUTATIONS and self._best_fit_lag() > _FAR_BEHIND:
                return
            if turn % 5 == 0:
                yield from self._richer_bases(may_be_costly=turn > 0)
                yield from self._iterate_best_fit()
            yield self._fit(self._recipe.mutated(settings, self._rng))
            if turn % 2:
                yield from self._mean_of_good_fits()
        if self._recipe.rung:
            yield self._fit(replace(self._recipe, rung=self._recipe.rung - 1))

    def _richer_bases(self, may_be_costly: bool) -> Iterator[Tried]:
        """Go up the bases while they help. After the first stage, one that does not is passed."""
        ladder, reach = self._fitter.rows, 2 if self.stage.number else 1
        for rung in range(self._recipe.rung + 1, len(ladder)):
            is_costly = ladder[rung - 1].count > _COSTLY_COLUMNS
            if rung > self._recipe.rung + reach or (is_costly and not may_be_costly):
                return
            yield self._fit(replace(self._recipe, rung=rung))

    def _fit(self, recipe: Recipe) -> Tried:
        duels, source, best = self.duels, self._source(), self._best_fit
        visits = duels.runs(source).visits()[0]
        fit, ceiling = self._fitter.fit(recipe, self._as_function(source), visits)
        candidate = self._candidate("Bellman-error fit", fit, ceiling)
        if duels.beats(candidate, best):
            self._best_fit, self._is_best_fit_iterated = candidate, False
        if best is None or duels.lag(candidate, best, source) < _NEARLY_AS_GOOD:
            self._good_fits = [*self._good_fits, fit][-_MOST_AVERAGED:]
        return self.challenge(candidate, is_contender=candidate is self._best_fit)

    def _mean_of_good_fits(self) -> Iterator[Tried]:
        """Fits on different samples err in different ways, and their mean often beats them all."""
        fits = [fit for fit in self._good_fits if fit.recipe.rung == self._recipe.rung]
        if len(fits) > 1 and self._best_fit is not None:
            ceiling = ceiling_of(self._best_fit.policy)
            yield self.challenge(self._candidate("average of fits", _mean(fits), ceiling))

    def _iterate_best_fit(self) -> Iterator[Tried]:
        if self._best_fit is not None and not self._is_best_fit_iterated:
            yield from self._policy_iteration(self._best_fit)

    def _policy_iteration(self, start: Candidate, richer: bool = False) -> Iterator[Tried]:
        """Steps until two in a row gain nothing, and then the mean of the last three."""
        if (fit := self._fit_of(start, richer)) is None:
            return
        self._is_best_fit_iterated |= start is self._best_fit
        duels, batches, ceiling = self.duels, 1 + self.stage.number, ceiling_of(start.policy)
        visits = duels.runs(start).visits(batches)[0]
        iteration = self._fitter.iteration(fit.rows, self._as_function(start), visits)
        best = latest = start
        fits, idle_steps = list[FittedValue](), 0
        while idle_steps < 2 and len(fits) < _MOST_ITERATIONS:
            states, actions = duels.runs(latest).visits(batches)
            variables = iteration.step(fit.variables, states, actions, self._budget)
            fits.append(fit := replace(fit, variables=variables))
            latest = self._candidate("policy iteration", fit, ceiling)
            best, idle_steps = (latest, 0) if duels.beats(latest, best) else (best, idle_steps + 1)
            yield self.challenge(latest, is_contender=latest is best)
        if best is not start:
            mean = self._candidate("average of iterations", _mean(fits[-3:]), ceiling)
            yield self.challenge(mean)

    def _begin_stage(self, visits: IntArray) -> None:
        model, stage, budget = self._model, self.stage, self._budget
        self.duels = duels = Duels(
            model, visits, stage, self._seed, budget, self._risks, self._workers
        )
        self._fitter = Fitter(model, duels.bases, duels.spacing, stage, self._rng, budget)
        if not self._hints.bases:  # The bases are new, so the old fits cannot be averaged.
            self._good_fits = []

    def _has_gained_on(self, before: Candidate) -> bool:
        now = self.incumbent
        is_clear = now is not before and self.duels.beats(now, before, errors=2)
        return is_clear and self.duels.lag(now, before, now) < -_LEAST_GAIN

    @property
    def _recipe(self) -> Recipe:
        """The best so far, on one of this stage's bases."""
        recipe = self._fitter.first if self._best_fit is None else self._best_fit.fit.recipe
        return replace(recipe, rung=min(recipe.rung, len(self._fitter.rows) - 1))

    def _best_fit_lag(self) -> float:
        assert self._best_fit is not None
        return self.duels.lag(self._best_fit, self.incumbent, self.incumbent)

    def _source(self) -> Candidate:
        """A fit that is nearly as good as a heuristic is the better start for the next fit."""
        if isinstance(self.incumbent, _Fitted) or self._best_fit is None:
            return self.incumbent
        return self._best_fit if self._best_fit_lag() < _NEARLY_AS_GOOD else self.incumbent

    def _as_function(self, candidate: Candidate) -> AnyPolicy:
        """Where the state does not settle a policy's action, its critic's policy stands in."""
        if remembers(candidate.policy) or randomises(candidate.policy):
            return self._fitter.policy(self.duels.runs(candidate).reading().critic, 0.0)
        return candidate.policy

    def _fit_of(self, candidate: Candidate, richer: bool) -> FittedValue | None:
        """A fit on its own or a richer basis, or a given start's values on any basis that suits."""
        ladder = self._fitter.rows
        if not isinstance(candidate, _Fitted):
            own, recipe, rungs = None, self._fitter.first, list(range(len(ladder)))
        else:
            own, recipe = candidate.fit, candidate.fit.recipe
            rungs = [min(max(recipe.rung + 1, 2), len(ladder) - 1)] if richer else []
        for rung in rungs:
            if (variables := variables_of(candidate.value, ladder[rung])) is not None:
                return FittedValue(replace(recipe, rung=rung), ladder[rung], variables)
        return own

    def _candidate(self, kind: str, fit: FittedValue, ceiling: float) -> _Fitted:
        size = fit.rows.count / 500
        self._work += (0.1 + size + size**2) * 1.5**self.stage.number
        value = fit.rows.value(fit.variables)
        policy = self._fitter.policy(value, ceiling)
        return _Fitted(f"{kind} on {fit.rows.basis}", "improvement", policy, value, fit=fit)


def _mean(fits: list[FittedValue]) -> FittedValue:
    return replace(fits[-1], variables=np.mean([fit.variables for fit in fits], axis=0))
