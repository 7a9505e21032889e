"""Choose among given policies by simulation on common random numbers, within an allowance.

Each round doubles the work: first the length of the runs, until they span what the criterion
counts, and then their number. Clear losers go once the runs can be trusted. Before that, the worse
half goes only when the next round could not be afforded.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from lpadp.improvement.risks import Risks
from lpadp.improvement.search.race import Entrant
from lpadp.improvement.search.trial import Verdict
from lpadp.mdp.model import Model
from lpadp.mdp.solution import Attempt
from lpadp.runtime.arrays import FloatArray
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget, OutOfTime, working_seconds
from lpadp.simulation.replications import Replications
from lpadp.simulation.shared_runs import Simulation
from lpadp.simulation.workers import Workers

_FIRST_RUNS, _FIRST_LENGTH, _LONGEST = 16, 16, 1 << 15
_TRUSTED_STEPS, _TRUSTED_EPISODES = 1 << 17, 512
"""Fewer may all have missed a rare cost."""
_TELLING_LENGTH = 256
"""Shorter runs show little but the start."""
_PRECISION = 0.0025
_CLEAR = 3.0
"""In standard errors."""
_LINEAR_GROWTH = 1.7
"""Each doubling of time adds twice as much to an unstable cost, and at most √2 to any other."""


@dataclass
class _Record:
    """One policy's runs. Figures are costs, one for each run."""

    simulation: Simulation
    entered: float
    runs: Replications | None = None
    totals: list[FloatArray] = field(default_factory=list)
    """The first runs' costs so far, at each doubling of time."""
    rounds: list[FloatArray] = field(default_factory=list)
    seconds: float = 0.0


def _first_length(model: Model, budget: Budget) -> int:
    """Under total cost, short runs favour a rule that never ends, so they are a last resort."""
    if model.criterion.kind == "total" and model.has_dynamics:
        seconds = _FIRST_RUNS * _TELLING_LENGTH * model.seconds_per_state()
        return _TELLING_LENGTH if seconds < budget.limit / 4 else _FIRST_LENGTH
    return model.horizon or _FIRST_LENGTH


class Knockout:
    """`most_steps` is for all policies together. With `by_clock`, time is shared out as well."""

    def __init__(
        self,
        model: Model,
        seed: int,
        budget: Budget,
        most_steps: float,
        workers: Workers | None = None,
        by_clock: bool = True,
        risks: Risks | None = None,
    ) -> None:
        self._model, self._seed, self._budget, self._workers = model, seed, budget, workers
        self._steps_left, self._by_clock = most_steps, by_clock
        self._risks = risks or Risks(model, seed, budget)
        self._records: dict[Entrant, _Record] = {}
        self._left: list[Entrant] = []
        self._dropped: list[Entrant] = []
        self._count, self._first_length = _FIRST_RUNS, _first_length(model, budget)
        self._length = self._first_length

    def enter(self, entrants: Iterable[Entrant]) -> None:
        """Each runs its first round at once. One that would take most of the time is left out."""
        for entrant in entrants:
            simulation = Simulation(self._model, entrant.policy, workers=self._workers)
            record = _Record(simulation.sent_ahead(), self._budget.elapsed)
            is_capped = self._by_clock and self._left
            try:
                self._lengthen(record, self._budget.remaining / 2 if is_capped else math.inf)
            except OutOfTime:
                self._budget.check()
            else:
                self._records[entrant] = record
                self._left.append(entrant)
        self._weigh_risks()

    def run(self, *held: Entrant | None) -> None:
        """Those `held` are never dropped for lack of time."""
        while self._thin_out(held):
            lengthens = not self._is_long_enough()
            self._length *= 1 + lengthens
            for entrant in self._left:
                (self._lengthen if lengthens else self._widen)(self._records[entrant])
            self._count *= 2 - lengthens
            detail = f"{len(self._left)} left, {self._count:,} runs of {self._length:,} steps"
            self._budget.report("Racing policies", detail)

    def ranking(self) -> list[Entrant]:
        """All that were measured, with the best first."""
        shared = min((len(self._records[each].rounds) for each in self._left), default=0)

        def rank(entrant: Entrant) -> tuple[bool, float, float]:
            cost = float(self._records[entrant].rounds[shared - 1].mean())
            return self.is_unstable(entrant), cost + self._missed(entrant, shared), cost

        return sorted(self._left, key=rank) + self._dropped[::-1]

    def winner(
        self, incumbent: Entrant | None, may_win: Callable[[Entrant], bool] = lambda each: True
    ) -> Entrant | None:
        """The `incumbent` stands, unless another is clearly better in runs long enough to tell."""
        ranking = [e for e in self.ranking() if may_win(e) and not self._risks.may_have_some(e)]
        if incumbent is None:
            return next(iter(ranking), None)
        for each in ranking if incumbent in self._records else ():
            length = self._length_of(self._shared_rounds(each, incumbent))
            is_telling = length >= _TELLING_LENGTH or self._spans_criterion(length)
            if is_telling and self.beats(each, incumbent) and not self.drifts(each, incumbent):
                return each
        return incumbent

    def drifts(self, entrant: Entrant, other: Entrant) -> bool:
        """Whether its average cost was still rising when its runs ended, unlike the other's."""
        return self._acceleration(entrant) > 0 and not self._acceleration(other)

    def beats(self, one: Entrant, other: Entrant) -> bool:
        """Whether the first is clearly better, in the last round that both ran."""
        if self.is_unstable(one) != self.is_unstable(other):
            return not self.is_unstable(one)
        return self._gap(one, other).wins(_CLEAR)

    def is_unstable(self, entrant: Entrant) -> bool:
        """Whether its average cost has so far grown in proportion to time."""
        return self._acceleration(entrant) > _LINEAR_GROWTH

    def _acceleration(self, entrant: Entrant) -> float:
        """The ratio of the last two rises in its average cost, or 0 unless both are clear."""
        model, rounds = (
            self._model,
            self._records[entrant].rounds if entrant in self._records else [],
        )
        if model.criterion.kind != "average" or model.is_finite or len(rounds) < 4:
            return 0.0
        first, second, third = (figures[:_FIRST_RUNS] for figures in rounds[-3:])
        early, late = Verdict.of(first - second), Verdict.of(second - third)
        return late.excess / early.excess if early.wins(_CLEAR) and late.wins(_CLEAR) else 0.0

    def attempts(self, winner: Entrant | None) -> list[Attempt]:
        attempts = []
        for each, own in self._records.items():
            figure = self._model.sign * (self._cost(each) + self._missed(each, len(own.rounds)))
            attempts.append(Attempt(each.name, figure, own.entered, each is winner))
        return attempts

    def _cost(self, entrant: Entrant) -> float:
        return float(self._records[entrant].rounds[-1].mean())

    def _shared_rounds(self, *entrants: Entrant) -> int:
        return min(len(self._records[each].rounds) for each in entrants)

    def _length_of(self, rounds: int) -> int:
        return min(self._first_length << rounds - 1, self._length)

    def _missed(self, entrant: Entrant, rounds: int) -> float:
        runs = len(self._records[entrant].rounds[rounds - 1])
        steps = self._length_of(rounds) / 2 if self._model.criterion.kind == "average" else 1
        return self._risks.missed(entrant, runs * steps)

    def _gap(self, one: Entrant, other: Entrant) -> Verdict:
        rounds = self._shared_rounds(one, other)
        ours, theirs = (self._records[each].rounds[rounds - 1] for each in (one, other))
        missed = self._missed(one, rounds) - self._missed(other, rounds)
        return Verdict.of(ours - theirs).plus(missed)

    def _weigh_risks(self) -> None:
        """A rare cost only sets a policy back, so it is looked for in the leaders alone."""
        if len(self._left) < 2:
            return
        while (leader := self.ranking()[0]) not in self._risks:
            self._risks.look_for(leader, leader.policy, self._cost(leader))
        for each in self._left if self._risks.may_be_gains(self._cost(leader)) else ():
            self._risks.look_for(each, each.policy, self._cost(each))

    def _thin_out(self, held: tuple[Entrant | None, ...]) -> bool:
        """Drop the losers, and say whether another round is worth running."""
        self._weigh_risks()
        left = self.ranking()[: len(self._left)]
        if len(left) < 2:
            return False
        steps = self._count * self._length
        is_trusted = self._is_long_enough() and (
            steps >= _TRUSTED_STEPS or self._count >= _TRUSTED_EPISODES
        )
        kept = [
            each
            for each in left
            if not (self.beats(left[0], each) and (is_trusted or self._trails(each, left[0])))
        ]
        enough = _PRECISION / 2 * abs(self._cost(left[0]))
        is_decided = is_trusted and all(self._gap(each, left[0]).error <= enough for each in kept)
        for each in kept[:0:-1]:
            if len(kept) > 2 and each not in held and not self._affords(kept, 0.5):
                kept.remove(each)
        self._dropped += [each for each in reversed(left) if each not in kept]
        self._left = kept
        return len(kept) > 1 and not is_decided and self._affords(kept, 1)

    def _affords(self, entrants: list[Entrant], share: float) -> bool:
        seconds = sum(self._records[each].seconds for each in entrants) * self._by_clock
        steps = len(entrants) * self._count * self._length
        return steps <= share * self._steps_left and seconds <= share * self._budget.remaining

    def _latest_costs(self, entrant: Entrant) -> FloatArray:
        before, after = self._records[entrant].totals[-2:]
        return after - before

    def _trails(self, entrant: Entrant, leader: Entrant) -> bool:
        """Under total cost, whether it still adds costs when the leader's runs have ended."""
        is_total = self._model.criterion.kind == "total"
        has_ended = is_total and not self._latest_costs(leader).any()
        return has_ended and self._length >= 1024 and self._latest_costs(entrant).mean() > 0

    def _spans_criterion(self, length: int) -> bool:
        return bool(self._model.horizon) or self._model.discount ** (length / 2) < 0.01

    def _is_long_enough(self) -> bool:
        model, length = self._model, self._length
        if length >= _LONGEST or self._spans_criterion(length):
            return True
        has_ended = not any(self._latest_costs(each).any() for each in self._left)
        return model.criterion.kind == "total" and has_ended and length >= 1024

    def _start(self, record: _Record, count: int) -> Replications:
        rng = generator(self._seed, f"knockout, runs from {count * bool(record.rounds)}")
        return record.simulation.start(rng, count, self._model.discount)

    def _lengthen(self, record: _Record, most_seconds: float = math.inf) -> None:
        record.runs = record.runs or self._start(record, self._count)
        record.totals = self._advance(record, record.runs, most_seconds)
        record.rounds.append(self._figures(record.runs, *record.totals))

    def _widen(self, record: _Record) -> None:
        runs = self._start(record, self._count)
        figures = self._figures(runs, *self._advance(record, runs))
        record.rounds.append(np.concatenate([record.rounds[-1], figures]))

    def _advance(
        self, record: _Record, runs: Replications, most_seconds: float = math.inf
    ) -> list[FloatArray]:
        """The costs up to half of the length, and up to all of it."""
        totals, before = [], record.seconds
        self._steps_left -= len(runs.states) * (self._length - runs.t)
        for until in self._length // 2, self._length:
            while runs.t < until:
                self._budget.check()
                if record.seconds - before > most_seconds:
                    raise OutOfTime
                began = working_seconds()
                runs.advance(until)
                record.seconds += working_seconds() - began
            totals.append(runs.costs.copy())
        return totals

    def _figures(self, runs: Replications, half: FloatArray, whole: FloatArray) -> FloatArray:
        model, weight = self._model, self._model.discount ** (self._length // 2)
        if model.horizon is not None:
            return whole + model.sign * model.discount**model.horizon * model.terminal(runs.states)
        if model.criterion.kind == "average":
            return (whole - half) / (self._length // 2)
        # Under a discount, the second half stands for all that follows.
        return whole + (whole - half) * (weight / (1 - weight) if weight < 1 else 0)
