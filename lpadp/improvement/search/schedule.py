"""Improve a policy by fitting many value functions, and keeping what simulation confirms.

The search runs in stages. Each has fresh random numbers, so that luck does not last, and longer
duels than the one before. A slow model begins with a smaller `scale` of samples. No other choice
depends on the clock, so the seed and the scale fix the whole sequence of candidates.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from lpadp.alp.rows import BellmanRows
from lpadp.improvement.hints import hints_for
from lpadp.improvement.knockout import Knockout
from lpadp.improvement.risks import Risks
from lpadp.improvement.search.race import (
    SLOW_MODEL_SECONDS,
    Entrant,
    Race,
    affordable_scale,
    first_visits,
    race_for,
    require_endless,
)
from lpadp.improvement.search.recipe import Fitter, Recipe, variables_of
from lpadp.improvement.simple_rules import trivial_rules
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy, ValueFunction
from lpadp.mdp.solution import Attempt
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.executors import AnyExecutor
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget
from lpadp.simulation.workers import workers_for

_VARIATIONS, _ITERATIONS = 10, 8
_PATIENCE = 3
"""The number of stages in a row with no clear gain that end the search."""
_LEAST_GAIN, _NEARLY = 2e-4, 0.07
_FEW_VARIATIONS, _FAR_BEHIND = 3, 0.04
_COSTLY_COLUMNS, _AVERAGED = 800, 12
_DEFAULT_WORK = 5.0
_SCREENING_STEPS = 1 << 17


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
        may_return: Callable[[Entrant], bool] = lambda start: True,
        start_argument: str | None = None,
        executor: "AnyExecutor | None" = None,
        scale: float | None = None,
        trivial_route: str | None = "improvement",
        incumbent: Entrant | None = None,
    ) -> None:
        """Trivial rules race under the name of `trivial_route`. With no `starts`, they steer.

        The `incumbent` is the best until a measured policy beats it, and never steers.
        """
        require_endless(model)
        self._scale, self._trivial_route = scale, trivial_route
        self.model, self.seed, self.budget = model, seed, budget
        self._workers = workers_for(executor, model, budget)
        self._risks = Risks(model, seed, budget)
        self._starts, self._may_return = starts, may_return
        given = f"start={start_argument}, " if start_argument else ""
        self._call = f"lpadp.solve(model, 'improvement', {given}seed={seed}"
        self._hints, self._rng = hints_for(model), generator(seed, "improvement")
        self.best = self._incumbent = incumbent
        self._guide: Entrant | None = None
        """The search's own best, whose visits are sampled."""
        self._leader: Fitted | None = None
        """The best plain fit, whose recipe is varied."""
        self._iterated: Entrant | None = None
        """The last leader that policy iteration started from."""
        self._climber: Entrant | None = None
        """The best of the latest policy iteration."""
        self._good_fits: list[Fitted] = []
        self.attempts: list[Attempt] = []
        self.count = self.stage = 0
        """The candidates made, and the stages finished."""
        self._work = 0.0
        """A measure of the effort so far, in units of about a second, that needs no clock."""
        self.race: Race
        self.screening: Knockout | None = None
        self._has_begun = False
        self._critic: ValueFunction | None = None

    def begin(self) -> None:
        """Race the starting policies. This and all that follows may raise `OutOfTime`."""
        if self._scale is None:
            self._scale = affordable_scale(self.model, self.budget)
        self._call += f", scale={self._scale}" * (self._scale < 1)
        rules = self._best_trivial_rules(self._scale)
        starts = self._starts or rules
        first = starts[0].policy
        self._begin_stage(first_visits(self.model, first, self._rng, self.budget, self._scale))
        if self._incumbent is not None:
            self._note(self._incumbent)
        for start in starts:
            self._consider(start, self._may_win(start))
        if self._starts and rules and self._may_win(rules[0]):
            self.offer(rules[0])
        self._has_begun = True

    def _may_win(self, rule: Entrant) -> bool:
        """A duel is too short to show what a drift will cost."""
        screening, incumbent = self.screening, self._incumbent
        drifts = screening and incumbent and screening.drifts(rule, incumbent)
        return self._may_return(rule) and not drifts

    def _best_trivial_rules(self, scale: float) -> list[Entrant]:
        """The two best in short runs, unless they fall behind a start that may be returned."""
        if self._trivial_route is None:
            return []
        model, steps = self.model, scale * _SCREENING_STEPS
        self.screening = screening = Knockout(
            model, self.seed, self.budget, steps, by_clock=False, risks=self._risks
        )
        given = list(filter(self._may_return, self._starts))[:1]
        held = [*filter(None, [self._incumbent]), *given]
        screening.enter([*held, *trivial_rules(model, self._trivial_route)])
        screening.run(*held)
        first, *others = (each for each in screening.ranking() if each is not self._incumbent)
        best = [first, *(each for each in others[:1] if not screening.is_unstable(each))]
        return [
            e for e in best if not any(e is start or screening.beats(start, e) for start in given)
        ]

    @property
    def _stage_scale(self) -> float:
        return float(min((self._scale or 1.0) * 2**self.stage, 1.0))

    def candidates(self) -> Iterator[Fitted]:
        """Yield each candidate once it has been raced, until the stages stop gaining."""
        idle_stages, start = 0, self._guide
        while idle_stages < _PATIENCE:
            before = self._guide
            assert before is not None
            if self.stage or not self._hints.bases:
                self._begin_stage(self.race.trial(before).visits()[0])
            if start is not None and start is not before:  # It may have lost by bad luck.
                self._consider(start, self._may_win(start))
            yield from self._refits()
            yield from self._iterations(self._guide, richer=True)
            is_idle = not self._gained_since(before) and self._stage_scale == 1
            idle_stages = idle_stages + 1 if is_idle else 0
            self.stage += 1

    def offer(self, entrant: Entrant) -> None:
        """Let a policy from outside challenge the best."""
        wins = self.race.verdict(entrant, self.best).wins()
        self.best = entrant if wins else self.best
        self._note(entrant)

    def winner(self) -> Entrant | None:
        """The best, with its critic if it has no value function of its own."""
        if self.screening is not None and not (self.best and self._has_begun):
            best = self.screening.winner(self.best, self._may_return)
            if best is not self.best or not self.attempts:  # Its short runs are all there is.
                self.attempts = self.attempts + self.screening.attempts(best)
                return best
        if self.best is None or self.best.value is not None:
            return self.best
        return replace(self.best, value=self._critic)

    @property
    def has_done_enough(self) -> bool:
        """With no time limit the effort is modest, and counted so that a seed fixes the result."""
        is_slow = self.budget.elapsed > SLOW_MODEL_SECONDS
        return self.budget.is_unlimited and (self._work >= _DEFAULT_WORK or is_slow)

    def _begin_stage(self, visits: IntArray) -> None:
        model, scale = self.model, self._stage_scale
        self.race, bases = race_for(
            model, visits, self.stage, self.seed, self.budget, self._workers, scale, self._risks
        )
        if not self._hints.bases:  # The bases are new.
            self._good_fits = []
        self._fitter = Fitter(model, bases, self._hints.restricted, self.race.course.spacing, scale)

    def _gained_since(self, before: Entrant) -> bool:
        assert self._guide is not None
        if self._guide is before:
            return False
        verdict = self.race.verdict(self._guide, before)
        return verdict.wins(2) and self.race.relative(verdict, self._guide) < -_LEAST_GAIN

    def _refits(self) -> Iterator[Fitted]:
        """Climb to richer bases while they help, and vary the other settings in between."""
        fitter, top = self._fitter, len(self._fitter.rows) - 1

        def recipe() -> Recipe:
            known = fitter.first if self._leader is None else self._leader.recipe
            return replace(known, rung=min(known.rung, top))

        # Risky options seldom help, so they wait until the other settings are roughly right.
        settings = [name for name in fitter.settings if self.stage or name != "freedom"]
        if self._leader is None:
            yield from self._iterations(self._guide)  # Only a given start has weights yet.
            yield self._refit(recipe())
            yield from self._iterations(self._leader)
            if self._guide is not self._leader:
                yield from self._iterations(self._guide, richer=True)
        for variation in range(_VARIATIONS):
            if variation == _FEW_VARIATIONS and self._leader_lags_by() > _FAR_BEHIND:
                return
            if variation % 5 == 0:
                rung = recipe().rung
                while (rung := rung + 1) <= min(recipe().rung + 1 + (self.stage > 0), top):
                    if not variation and fitter.rows[rung - 1].count > _COSTLY_COLUMNS:
                        break
                    yield self._refit(replace(recipe(), rung=rung))
                if self._leader is not self._iterated:
                    yield from self._iterations(self._leader)
            yield self._refit(recipe().varied(settings, self._rng))
            if variation % 2:
                yield from self._average(recipe().rung)
        if recipe().rung:
            yield self._refit(replace(recipe(), rung=recipe().rung - 1))

    def _refit(self, recipe: Recipe) -> Fitted:
        source = self._source()
        visits = self.race.trial(source).visits()[0]
        effort = min(1.25**self.stage, 3)
        variables, ceiling = self._fitter.fit(
            recipe, self._as_function(source), visits, effort, self._rng, self.budget
        )
        rows = self._fitter.rows[recipe.rung]
        fitted = self._entrant("Bellman-error fit", recipe, rows, variables, ceiling)
        verdict = self.race.verdict(fitted, self._leader)
        if verdict.wins():
            self._leader = fitted
        if self.race.relative(verdict, source) < _NEARLY:
            self._good_fits = [*self._good_fits[-_AVERAGED:], fitted]
        self._consider(fitted, may_win=self._leader is fitted)
        return fitted

    def _average(self, rung: int) -> Iterator[Fitted]:
        """Fits on different samples err in different ways, and their mean often beats them all."""
        fits = [fit for fit in self._good_fits if fit.recipe.rung == rung]
        if len(fits) > 1 and self._leader is not None:
            variables = np.mean([fit.variables for fit in fits], axis=0)
            recipe, rows, ceiling = fits[-1].recipe, fits[-1].rows, self._leader.ceiling
            fitted = self._entrant("average of fits", recipe, rows, variables, ceiling)
            self._consider(fitted)
            yield fitted

    def _source(self) -> Entrant:
        """A fit that is nearly as good as a heuristic is the better start for the next fit."""
        guide, leader = self._guide, self._leader
        assert guide is not None
        if isinstance(guide, Fitted) or leader is None:
            return guide
        return leader if self._leader_lags_by() < _NEARLY else guide

    def _leader_lags_by(self) -> float:
        assert self._leader is not None and self._guide is not None
        return self.race.relative(self.race.verdict(self._leader, self._guide), self._guide)

    def _as_function(self, entrant: Entrant) -> AnyPolicy:
        """A policy that remembers cannot be asked about a state, so its critic stands in."""
        trial = self.race.trial(entrant)
        return (
            self._fitter.policy(trial.reading().critic, 0.0) if trial.remembers else entrant.policy
        )

    def _iterations(self, start: Entrant | None, richer: bool = False) -> Iterator[Fitted]:
        """Policy iteration until two steps in a row gain nothing, and then their mean."""
        if start is None or (form := self._form(start, richer)) is None:
            return
        recipe, rows, variables = form
        ceiling = getattr(start.policy, "ceiling", 0.0)
        self._iterated = start if start is self._leader else self._iterated
        pieces, best, latest = 1 + self.stage, start, start
        visits = self.race.trial(start).visits(pieces)
        iteration = self._fitter.iteration(rows, start.policy, visits[0], self._rng, self.budget)
        steps: list[FloatArray] = []
        idle = 0
        while idle < 2 and len(steps) < _ITERATIONS:
            visits = self.race.trial(latest).visits(pieces)
            steps.append(variables := iteration.step(variables, *visits, self.budget))
            latest = self._entrant("policy iteration", recipe, rows, variables, ceiling)
            best, idle = (latest, 0) if self.race.verdict(latest, best).wins() else (best, idle + 1)
            self._climber = best
            self._consider(latest, may_win=best is latest)
            yield latest
        if best is not start:
            mean = np.mean(steps[-3:], axis=0)
            latest = self._entrant("average of iterations", recipe, rows, mean, ceiling)
            self._consider(latest)
            yield latest

    def _form(
        self, entrant: Entrant, richer: bool
    ) -> tuple[Recipe, BellmanRows, FloatArray] | None:
        """A fit's variables on its own or a richer basis, or a given start's on any that suits."""
        ladder = self._fitter.rows
        if isinstance(entrant, Fitted):
            recipe, own = entrant.recipe, (entrant.recipe, entrant.rows, entrant.variables)
            rungs = [min(max(recipe.rung + 1, 2), len(ladder) - 1)] * richer
        else:
            recipe, own, rungs = self._fitter.first, None, list(range(len(ladder)))
        for rung in rungs:
            if (variables := variables_of(entrant.value, ladder[rung])) is not None:
                return replace(recipe, rung=rung), ladder[rung], variables
        return own

    def _entrant(
        self, kind: str, recipe: Recipe, rows: BellmanRows, variables: FloatArray, ceiling: float
    ) -> Fitted:
        self.count += 1
        size = rows.count / 500
        self._work += (0.1 + size + size**2) * 1.5**self.stage
        value = rows.value(variables)
        policy = self._fitter.policy(value, ceiling)
        repeat = f"{self._call}, candidate={self.count})"
        name = f"{kind} on {rows.basis}"
        return Fitted(name, "improvement", policy, value, repeat, recipe, rows, variables, ceiling)

    def _consider(self, entrant: Entrant, may_return: bool = True, may_win: bool = True) -> None:
        if may_win and self.race.verdict(entrant, self._guide).wins():
            self._guide = entrant
        if may_win and may_return:
            self.best = entrant if self.race.verdict(entrant, self.best).wins() else self.best
        self._note(entrant)

    def _note(self, entrant: Entrant) -> None:
        figure, budget = self.race.figure(entrant), self.budget
        self.attempts.append(Attempt(entrant.name, figure, budget.elapsed, self.best is entrant))
        if self.best is not None:
            best = f"best about {self.race.figure(self.best):.5g}"
            self._critic = self.race.trial(self.best).latest().critic
            budget.report("Improving the policy", f"{len(self.attempts)} tried, {best}")
        self.race.keep_only(entrant, self.best, self._guide, self._leader, self._climber)
