"""Choose among many policies by simulation on common random numbers, within an allowance.

Each round doubles the work: first the length of the runs, until they span what the criterion
counts, and then their number. Clear losers go once the runs can be trusted. Before that, the worse
half goes only when the next round could not be afforded.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from lpadp.mdp.model import Model
from lpadp.mdp.solution import Attempt
from lpadp.runtime.arrays import FloatArray
from lpadp.runtime.time_limits import Budget, OutOfTime, seconds_since, working_seconds
from lpadp.simulation.choosing import Candidate, Difference, finish
from lpadp.simulation.contests import Contest
from lpadp.simulation.replications import Replications
from lpadp.simulation.shared_runs import Simulation

_FIRST_RUNS = 16
_FIRST_LENGTH, _LONGEST = 16, 1 << 15
_TRUSTED_STEPS, _TRUSTED_EPISODES = 1 << 17, 512
"""Fewer may all have missed a rare cost."""
_TELLING_LENGTH = 256
"""Shorter runs show little but the start."""
_ENDED_LENGTH = 1024
"""Under total cost, runs this long have ended if their second half cost nothing."""
_PRECISION = 0.0025
_CLEAR = 3.0
"""In standard errors."""
_LINEAR_GROWTH = 1.7
"""Each doubling of time adds twice as much to an unstable cost, and at most √2 to any other."""


@dataclass
class _Score:
    """One candidate's runs, and what they cost."""

    simulation: Simulation
    entered: float
    first_runs: Replications
    late_costs: FloatArray = field(default_factory=lambda: np.zeros(0))
    """What each of the first runs cost in its second half."""
    rounds: list[FloatArray] = field(default_factory=list)
    """After each round, every run's figure as a cost."""
    seconds: float = 0.0


def _first_length(model: Model, budget: Budget) -> int:
    """Under total cost, short runs favour a rule that never ends, so they are a last resort."""
    if model.criterion.kind == "total" and model.has_dynamics:
        seconds = _FIRST_RUNS * _TELLING_LENGTH * model.seconds_per_state()
        return _TELLING_LENGTH if seconds < budget.limit / 4 else _FIRST_LENGTH
    return model.horizon or _FIRST_LENGTH


class Knockout:
    """`most_steps` is for all policies together. With `by_clock`, time is shared out as well."""

    def __init__(self, contest: Contest, most_steps: float, by_clock: bool = True) -> None:
        self._contest, self._steps_left, self._by_clock = contest, most_steps, by_clock
        self._model, self._budget, self._risks = contest.model, contest.budget, contest.risks
        self._scores: dict[Candidate, _Score] = {}
        self._left: list[Candidate] = []
        self._dropped: list[Candidate] = []
        self._count = _FIRST_RUNS
        self._length = self._first_length = _first_length(contest.model, contest.budget)

    def enter(self, candidates: Iterable[Candidate]) -> None:
        """Each runs its first round at once. One that would take most of the time is left out."""
        budget = self._budget
        for each in candidates:
            simulation = self._contest.simulation(each.policy)
            share = budget.share(1 / 2) if self._by_clock and self._left else budget
            try:
                score = _Score(simulation, budget.elapsed, self._start(simulation, first=0))
                score.rounds.append(self._figures(score, score.first_runs, share))
            except OutOfTime:
                budget.check()
            else:
                self._scores[each] = score
                self._left.append(each)
        self._weigh_risks()

    def run(self, *held: Candidate | None) -> None:
        """Play rounds until one is left or more would not help. Those `held` go only if beaten."""
        while self._drop_losers(held):
            scores = [self._scores[each] for each in self._left]
            if self._is_long_enough():
                for score in scores:
                    runs = self._start(score.simulation, first=self._count)
                    figures = self._figures(score, runs, self._budget)
                    score.rounds.append(np.concatenate([score.rounds[-1], figures]))
                self._count *= 2
            else:
                self._length *= 2
                for score in scores:
                    score.rounds.append(self._figures(score, score.first_runs, self._budget))
            detail = f"{len(self._left)} left, {self._count:,} runs of {self._length:,} steps"
            self._budget.report("Racing policies", detail)

    def ranking(self) -> list[Candidate]:
        """All that were measured, with the best first."""
        rounds = self._shared_rounds(*self._left)

        def rank(candidate: Candidate) -> tuple[bool, float, float]:
            cost = float(self._scores[candidate].rounds[rounds - 1].mean())
            return self.is_unstable(candidate), cost + self._missed(candidate, rounds), cost

        return sorted(self._left, key=rank) + self._dropped[::-1]

    def winner(
        self, incumbent: Candidate | None, may_win: Callable[[Candidate], bool] = lambda each: True
    ) -> Candidate | None:
        """The `incumbent` stands, unless another is clearly better in runs long enough to tell."""
        ranking = [c for c in self.ranking() if may_win(c) and not self._risks.are_unknown(c)]
        if incumbent is None:
            return next(iter(ranking), None)
        for each in ranking if incumbent in self._scores else ():
            length = self._length_after(self._shared_rounds(each, incumbent))
            is_telling = length >= _TELLING_LENGTH or self._spans_criterion(length)
            if is_telling and self.beats(each, incumbent) and not self.drifts(each, incumbent):
                return each
        return incumbent

    def beats(self, one: Candidate, other: Candidate) -> bool:
        """Whether the first is clearly better, in the last round that both ran."""
        if self.is_unstable(one) != self.is_unstable(other):
            return not self.is_unstable(one)
        return self._difference(one, other).is_gain(_CLEAR)

    def drifts(self, one: Candidate, other: Candidate) -> bool:
        """Whether the first's average cost was still rising at the end, unlike the other's."""
        return self._acceleration(one) > 0 and not self._acceleration(other)

    def is_unstable(self, candidate: Candidate) -> bool:
        """Whether its average cost has so far grown in proportion to time."""
        return self._acceleration(candidate) > _LINEAR_GROWTH

    def attempts(self, winner: Candidate | None) -> list[Attempt]:
        attempts = []
        for each, score in self._scores.items():
            figure = self._model.sign * (self._cost(each) + self._missed(each, len(score.rounds)))
            attempts.append(Attempt(each.name, figure, score.entered, each is winner))
        return attempts

    def _acceleration(self, candidate: Candidate) -> float:
        """The ratio of the last two rises in its average cost, or 0 unless both are clear."""
        rounds = self._scores[candidate].rounds if candidate in self._scores else []
        if self._model.criterion.kind != "average" or self._model.is_finite or len(rounds) < 4:
            return 0.0
        first, second, third = (figures[:_FIRST_RUNS] for figures in rounds[-3:])
        early, late = Difference.between(first, second), Difference.between(second, third)
        return late.mean / early.mean if early.is_gain(_CLEAR) and late.is_gain(_CLEAR) else 0.0

    def _cost(self, candidate: Candidate) -> float:
        return float(self._scores[candidate].rounds[-1].mean())

    def _shared_rounds(self, *candidates: Candidate) -> int:
        return min((len(self._scores[each].rounds) for each in candidates), default=0)

    def _length_after(self, rounds: int) -> int:
        return min(self._first_length << rounds - 1, self._length)

    def _missed(self, candidate: Candidate, rounds: int) -> float:
        """The cost of the rare outcomes that so many rounds may not have met."""
        runs = len(self._scores[candidate].rounds[rounds - 1])
        steps = self._length_after(rounds) / 2 if self._model.criterion.kind == "average" else 1
        return self._risks.missed(candidate, runs * steps)

    def _difference(self, one: Candidate, other: Candidate) -> Difference:
        rounds = self._shared_rounds(one, other)
        costs = (self._scores[each].rounds[rounds - 1] for each in (one, other))
        missed = self._missed(one, rounds) - self._missed(other, rounds)
        return Difference.between(*costs).plus(missed)

    def _weigh_risks(self) -> None:
        """A rare cost only sets a policy back, so it is looked for in the leaders alone."""
        if len(self._left) < 2:
            return
        while (leader := self.ranking()[0]) not in self._risks:
            self._risks.look_for(leader, self._cost(leader))
        if self._risks.may_be_gains(self._cost(leader)):
            for each in self._left:
                self._risks.look_for(each, self._cost(each))

    def _drop_losers(self, held: tuple[Candidate | None, ...]) -> bool:
        """Return whether another round is worth running."""
        self._weigh_risks()
        ranking = self.ranking()[: len(self._left)]
        if len(ranking) < 2:
            return False
        leader, is_trusted = ranking[0], self._is_trusted()
        kept = [
            each
            for each in ranking
            if not (self.beats(leader, each) and (is_trusted or self._outlasts(each, leader)))
        ]
        enough = _PRECISION / 2 * abs(self._cost(leader))
        is_decided = is_trusted and all(self._difference(c, leader).error <= enough for c in kept)
        for each in kept[:0:-1]:
            if len(kept) > 2 and each not in held and not self._affords(kept, 0.5):
                kept.remove(each)
        self._dropped += [each for each in reversed(ranking) if each not in kept]
        self._left = kept
        return len(kept) > 1 and not is_decided and self._affords(kept, 1)

    def _affords(self, candidates: list[Candidate], share: float) -> bool:
        """Whether their next round would take at most this share of what is left."""
        if len(candidates) * self._count * self._length > share * self._steps_left:
            return False
        seconds = sum(self._scores[each].seconds for each in candidates)
        return not self._by_clock or seconds <= share * self._budget.remaining

    def _has_ended(self, candidate: Candidate) -> bool:
        may_end = self._model.criterion.kind == "total" and self._length >= _ENDED_LENGTH
        return may_end and not self._scores[candidate].late_costs.any()

    def _outlasts(self, candidate: Candidate, leader: Candidate) -> bool:
        """Whether it still adds costs when the leader's runs have ended."""
        return self._has_ended(leader) and self._scores[candidate].late_costs.mean() > 0

    def _spans_criterion(self, length: int) -> bool:
        return bool(self._model.horizon) or self._model.discount ** (length / 2) < 0.01

    def _is_long_enough(self) -> bool:
        is_longest = self._length >= _LONGEST or self._spans_criterion(self._length)
        return is_longest or all(map(self._has_ended, self._left))

    def _is_trusted(self) -> bool:
        has_enough = self._count * self._length >= _TRUSTED_STEPS
        return self._is_long_enough() and (has_enough or self._count >= _TRUSTED_EPISODES)

    def _start(self, simulation: Simulation, first: int) -> Replications:
        rng = self._contest.rng(f"knockout, runs from {first}")
        return simulation.start(rng, self._count, self._model.discount)

    def _figures(self, score: _Score, runs: Replications, budget: Budget) -> FloatArray:
        """Take a candidate's runs to the full length, and return each one's figure."""
        self._steps_left -= len(runs.states) * (self._length - runs.t)
        began, half = working_seconds(), self._length // 2
        figures, late = finish(runs, half, self._length, budget)
        score.seconds += seconds_since(began)
        if runs is score.first_runs:
            score.late_costs = late
        if self._model.criterion.kind != "discounted":
            return figures
        weight = self._model.discount**half  # The second half stands for all that follows.
        return figures + late * (weight / (1 - weight))
