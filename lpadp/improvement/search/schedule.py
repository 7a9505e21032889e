"""Improve a policy by fitting many value functions, and keeping what simulation confirms.

The clock decides only the first stage's scale, and when to stop. The seed fixes all else.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from lpadp.improvement.hints import hints_for
from lpadp.improvement.search.duels import SLOW_MODEL_SECONDS, Duels, SearchStage, first_visits
from lpadp.improvement.search.fitting import Fitted, FittedValue, Fitter, Recipe
from lpadp.runtime.arrays import IntArray
from lpadp.simulation.choosing import Candidate
from lpadp.simulation.contests import Contest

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


class Proposal(NamedTuple):
    candidate: Candidate
    is_contender: bool = True
    """False if it lost to the policy that it was made from, and so need not meet the incumbent."""


class Search:
    """The incumbent is the best policy so far, and the next candidates are made from its visits.

    `steps` is the driver, and `_schedule` the order in which candidates are proposed to it.
    """

    def __init__(self, contest: Contest, start: Candidate, stage: SearchStage) -> None:
        self.incumbent, self.stage = start, stage
        self._contest, self._rng = contest, contest.rng("improvement")
        self._has_own_bases = bool(hints_for(contest.model).bases)
        self._best_fit: Fitted | None = None
        """The best direct result of a recipe. Its recipe is the one that is mutated."""
        self._is_best_fit_iterated = False
        self._good_fits: list[FittedValue] = []
        self._begin_stage(first_visits(contest, start.policy, stage, self._rng))

    def steps(self) -> Iterator[Proposal]:
        """Yield each proposal once it is judged. With no time limit, the effort is modest."""
        budget, work = self._contest.budget, 0.0
        for proposal in self._schedule():
            if proposal.is_contender:
                self.challenge(proposal.candidate)
            yield proposal
            work += _work(proposal.candidate, self.stage)
            is_slow = budget.elapsed - budget.compile_seconds > SLOW_MODEL_SECONDS
            if budget.is_unlimited and (work >= _DEFAULT_WORK or is_slow):
                return

    def challenge(self, candidate: Candidate) -> None:
        """A candidate that wins its duel becomes the incumbent."""
        if candidate is not self.incumbent and self.duels.beats(candidate, self.incumbent):
            self.incumbent = candidate

    def _schedule(self) -> Iterator[Proposal]:
        start, idle_stages = self.incumbent, 0
        while idle_stages < _PATIENCE:
            before = self.incumbent
            if self.stage.number or not self._has_own_bases:
                self._begin_stage(self.duels.runs(before).visits()[0])
            if start is not before:
                yield Proposal(start)  # It may have lost by bad luck.
            if self._best_fit is None:
                yield from self._first_fits()
            yield from self._mutations()
            yield from self._policy_iteration(self.incumbent, richer=True)
            is_idle = not self._has_gained_on(before) and self.stage.scale == 1
            idle_stages = idle_stages + 1 if is_idle else 0
            self.stage = self.stage.next()

    def _first_fits(self) -> Iterator[Proposal]:
        yield from self._policy_iteration(self.incumbent)  # Only a given start has weights yet.
        yield self._fit(self._recipe)
        yield from self._iterate_best_fit()
        if self.incumbent is not self._best_fit:
            yield from self._policy_iteration(self.incumbent, richer=True)

    def _mutations(self) -> Iterator[Proposal]:
        """Vary the best fit's recipe: its basis now and then, and its settings in between."""
        for turn in range(_MUTATIONS):
            if turn == _FEW_MUTATIONS and self._best_fit_lag() > _FAR_BEHIND:
                return
            if turn % 5 == 0:
                yield from self._richer_bases(may_be_costly=turn > 0)
                yield from self._iterate_best_fit()
            yield self._fit(self._recipe.mutated(self._fitter.settings, self._rng))
            if turn % 2:
                yield from self._average_of_good_fits()
        if self._recipe.rung:
            yield self._fit(replace(self._recipe, rung=self._recipe.rung - 1))

    def _richer_bases(self, may_be_costly: bool) -> Iterator[Proposal]:
        """Go up the bases while they help. After the first stage, one that does not is passed."""
        ladder, reach = self._fitter.rows, 2 if self.stage.number else 1
        for rung in range(self._recipe.rung + 1, len(ladder)):
            is_costly = ladder[rung - 1].count > _COSTLY_COLUMNS
            if rung > self._recipe.rung + reach or (is_costly and not may_be_costly):
                return
            yield self._fit(replace(self._recipe, rung=rung))

    def _fit(self, recipe: Recipe) -> Proposal:
        """A fit that is nearly as good as a heuristic is the better source for the next fit."""
        duels, source, best = self.duels, self.incumbent, self._best_fit
        if best and not isinstance(source, Fitted) and self._best_fit_lag() < _NEARLY_AS_GOOD:
            source = best
        fitted = self._fitter.fit(recipe, source)
        if duels.beats(fitted, best):
            self._best_fit, self._is_best_fit_iterated = fitted, False
        if best is None or duels.lag(fitted, best, source) < _NEARLY_AS_GOOD:
            self._good_fits = [*self._good_fits, fitted.fit][-_MOST_AVERAGED:]
        return Proposal(fitted, is_contender=fitted is self._best_fit)

    def _average_of_good_fits(self) -> Iterator[Proposal]:
        fits = [fit for fit in self._good_fits if fit.recipe.rung == self._recipe.rung]
        if len(fits) > 1 and self._best_fit is not None:
            yield Proposal(self._fitter.average("fits", fits, self._best_fit.fit.ceiling))

    def _iterate_best_fit(self) -> Iterator[Proposal]:
        if self._best_fit is not None and not self._is_best_fit_iterated:
            yield from self._policy_iteration(self._best_fit)

    def _policy_iteration(self, start: Candidate, richer: bool = False) -> Iterator[Proposal]:
        """Steps until two in a row gain nothing, and then the mean of the last three."""
        self._is_best_fit_iterated |= start is self._best_fit
        best, fits, idle_steps = start, list[FittedValue](), 0
        for latest in islice(self._fitter.iterations(start, richer), _MOST_ITERATIONS):
            fits.append(latest.fit)
            is_gain = self.duels.beats(latest, best)
            best, idle_steps = (latest, 0) if is_gain else (best, idle_steps + 1)
            yield Proposal(latest, is_contender=is_gain)
            if idle_steps == 2:
                break
        if best is not start:
            yield Proposal(self._fitter.average("iterations", fits[-3:], fits[-1].ceiling))

    def _begin_stage(self, visits: IntArray) -> None:
        self.duels = Duels(self._contest, self.stage, visits)
        self._fitter = Fitter(self.duels, self._rng)
        if not self._has_own_bases:  # The bases are new, so the old fits cannot be averaged.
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


def _work(candidate: Candidate, stage: SearchStage) -> float:
    """The effort of making and judging it, in units of about a second, counted with no clock."""
    if not isinstance(candidate, Fitted):
        return 0.0
    size = candidate.fit.rows.count / 500
    return (0.1 + size + size**2) * 1.5**stage.number
