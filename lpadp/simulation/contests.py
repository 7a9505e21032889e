"""What the knockouts and duels of one solve share, which includes the policies' rare outcomes.

Short runs would seldom draw a rare outcome with a large effect, so those are looked for.
"""

import functools
import math
from dataclasses import dataclass
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np

from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget, OutOfTime, within
from lpadp.runtime.workers import Workers
from lpadp.simulation.choosing import Candidate
from lpadp.simulation.policies import RandomPolicy
from lpadp.simulation.rare_costs import RareOutcomes, rare_outcomes
from lpadp.simulation.shared_runs import Simulation

_RUNS = 8
_LENGTH = 256
_OBSERVATIONS = 32
_STATES_PER_STEP = 8
"""About how many a search meets, for each step of its first runs."""
_COMPILED_STEPS = 2e6
"""About how many a race takes on a compiled model."""
_COMMON_RATE = 1e-4
"""Even a short race meets outcomes that come this often."""
_LARGE_STEPS = 100
"""An effect is large if it is worth so many ordinary steps."""
_LEAST_SHARE = 0.005
"""Of a policy's cost. Rare outcomes that add less are ignored."""
_ALIKE = 1.4
_TIME_SHARE, _MOST_SECONDS = 0.2, 10.0
_HUGE = 1e100


@dataclass(frozen=True)
class Contest:
    """The terms on which policies meet. Anything that simulates on them may raise `OutOfTime`."""

    model: Model
    seed: int
    budget: Budget
    workers: Workers | None = None

    def rng(self, purpose: str) -> np.random.Generator:
        """Runs with the same purpose have common random numbers."""
        return generator(self.seed, purpose)

    def simulation(self, policy: AnyPolicy) -> Simulation:
        return Simulation(self.model, policy, workers=self.workers)

    @functools.cached_property
    def risks(self) -> "Risks":
        return Risks(self.model, self.seed, self.budget)


def _stake(outcomes: RareOutcomes) -> float:
    """What they add to the mean."""
    return float(outcomes.rates @ outcomes.effects) + outcomes.lasting_effect


class Risks:
    """The rare outcomes of a contest's candidates. Each one's are looked for once.

    Once a search has outlasted its time, all further policies are taken to have the worst known.
    A `figure` is a policy's rough cost: per step under average cost, and otherwise per episode.
    """

    def __init__(self, model: Model, seed: int, budget: Budget) -> None:
        self._model, self._seed, self._budget = model, seed, budget
        steps = 4 / (1 - model.discount) if model.discount < 1 else _LENGTH
        self._length = model.horizon or min(math.ceil(steps), 4 * _LENGTH)
        self._known = WeakKeyDictionary[Candidate, RareOutcomes]()
        self._distinct: list[RareOutcomes] = []
        self._is_affordable = True

    def __contains__(self, candidate: Candidate) -> bool:
        return candidate in self._known

    def are_unknown(self, candidate: Candidate) -> bool:
        """Whether its own have not been looked for, although other policies have some."""
        return bool(self._distinct) and candidate not in self

    def look_for(self, candidate: Candidate, figure: float) -> None:
        if candidate not in self:
            large = self._only_large(self._search(candidate.policy), figure)
            self._known[candidate] = self._or_earlier(large)

    def missed(self, candidate: Candidate, exposure: float) -> float:
        """To add to a mean cost over so many steps or episodes. It is 0 until looked for."""
        return self._known[candidate].missed(exposure) if candidate in self else 0.0

    def may_be_gains(self, figure: float) -> bool:
        """Whether a policy that trails in the runs may yet be the best."""
        return _stake(self._only_large(self._of_random_policy, figure)) < 0

    @functools.cached_property
    def _of_random_policy(self) -> RareOutcomes:
        return self._search(RandomPolicy(self._model))

    def _only_large(self, found: RareOutcomes, figure: float) -> RareOutcomes:
        steps = 1 if self._model.criterion.kind == "average" else self._length / 4
        is_large = np.abs(found.effects) > _LARGE_STEPS * abs(figure) / steps
        lasting = min(max(found.lasting_effect, -_HUGE), _HUGE)
        large = RareOutcomes(
            found.rates[is_large], found.effects[is_large], found.lasting_rate, lasting
        )
        return large if abs(_stake(large)) > _LEAST_SHARE * abs(figure) else RareOutcomes()

    def _or_earlier(self, found: RareOutcomes) -> RareOutcomes:
        """The estimates are rough, and their noise must not decide between like policies."""
        if stake := _stake(found):
            for earlier in self._distinct:
                if 1 / _ALIKE < _stake(earlier) / stake < _ALIKE:
                    return earlier
            self._distinct.append(found)
        return found

    def _search(self, policy: AnyPolicy) -> RareOutcomes:
        if self._is_affordable:
            try:
                with within(own := Budget(min(_TIME_SHARE * self._budget.limit, _MOST_SECONDS))):
                    return self._search_within(own, policy)
            except OutOfTime:
                self._budget.check()
                self._is_affordable = False
        return max(self._distinct, key=_stake, default=RareOutcomes())

    def _search_within(self, own: Budget, policy: AnyPolicy) -> RareOutcomes:
        model, length, rng = self._model, self._length, generator(self._seed, "risks")
        seconds_per_run = _STATES_PER_STEP * length * model.seconds_per_state() + 1e-9
        runs = int(min(max(own.limit / seconds_per_run, 2), _RUNS))
        simulation, starts = Simulation(model, policy), np.tile(model.start, (runs, 1))
        simulation.batch = 2 * runs
        steps = _COMPILED_STEPS if model.is_compiled else 1
        work = rare_outcomes(simulation, rng, starts, length, steps, _OBSERVATIONS, _COMMON_RATE)
        try:
            while not (own.spent or self._budget.spent):
                next(work)
        except StopIteration as end:
            return cast(RareOutcomes, end.value)
        raise OutOfTime
