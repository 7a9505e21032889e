"""Choose among given policies by simulation on common random numbers, within an allowance.

Each round doubles the work: first the length of the runs, until they span what the criterion
counts, and then their number. Clear losers go once the runs can be trusted. Before that, the worse
half goes only when the next round could not be afforded.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from lpadp.improvement.race import Entrant
from lpadp.improvement.trial import Verdict
from lpadp.mdp.arrays import FloatArray
from lpadp.mdp.budget import Budget, OutOfTime, working_seconds
from lpadp.mdp.model import Model
from lpadp.mdp.noise import generator
from lpadp.mdp.solution import Attempt
from lpadp.mdp.workers import Workers
from lpadp.simulation.replications import Replications
from lpadp.simulation.shared import Simulation

_FIRST_RUNS, _FIRST_LENGTH, _LONGEST = 16, 16, 1 << 15
_TRUSTED_STEPS, _TRUSTED_EPISODES = 1 << 17, 512
"""Fewer may all have missed a rare cost."""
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
    ) -> None:
        self._model, self._seed, self._budget, self._workers = model, seed, budget, workers
        self._steps_left, self._by_clock = most_steps, by_clock
        self._records: dict[Entrant, _Record] = {}
        self._left: list[Entrant] = []
        self._dropped: list[Entrant] = []
        self._count, self._length = _FIRST_RUNS, model.horizon or _FIRST_LENGTH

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

    def run(self, incumbent: Entrant | None = None) -> None:
        """The `incumbent` is never dropped for lack of time."""
        while self._thin_out(incumbent):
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

        def rank(entrant: Entrant) -> tuple[bool, float]:
            figures = self._records[entrant].rounds[shared - 1]
            return self.is_unstable(entrant), float(figures.mean())

        return sorted(self._left, key=rank) + self._dropped[::-1]

    def beats(self, one: Entrant, other: Entrant) -> bool:
        """Whether the first is clearly better, in the last round that both ran."""
        if self.is_unstable(one) != self.is_unstable(other):
            return not self.is_unstable(one)
        return self._gap(one, other).wins(_CLEAR)

    def is_unstable(self, entrant: Entrant) -> bool:
        """Whether its average cost has so far grown in proportion to time."""
        model, rounds = self._model, self._records[entrant].rounds
        if model.criterion.kind != "average" or model.is_finite or len(rounds) < 4:
            return False
        first, second, third = (figures[:_FIRST_RUNS] for figures in rounds[-3:])
        early, late = Verdict.of(first - second), Verdict.of(second - third)
        is_clear = early.wins(_CLEAR) and late.wins(_CLEAR)
        return is_clear and late.excess < _LINEAR_GROWTH * early.excess

    def attempts(self, winner: Entrant | None) -> list[Attempt]:
        sign = self._model.sign
        return [
            Attempt(each.name, sign * float(own.rounds[-1].mean()), own.entered, each is winner)
            for each, own in self._records.items()
        ]

    def _gap(self, one: Entrant, other: Entrant) -> Verdict:
        pairs = zip(self._records[one].rounds, self._records[other].rounds, strict=False)
        ours, theirs = list(pairs)[-1]
        return Verdict.of(ours - theirs)

    def _thin_out(self, incumbent: Entrant | None) -> bool:
        """Drop the losers, and say whether another round is worth running."""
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
        enough = _PRECISION / 2 * abs(self._records[left[0]].rounds[-1].mean())
        is_decided = is_trusted and all(self._gap(each, left[0]).error <= enough for each in kept)
        while len(kept) > 2 and not self._affords(kept, 0.5):
            kept.remove(kept[-1 - (kept[-1] is incumbent)])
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

    def _is_long_enough(self) -> bool:
        model, length = self._model, self._length
        if model.horizon or length >= _LONGEST or model.discount ** (length / 2) < 0.01:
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
