"""Keep the best of a run of solutions, by simulation on common random numbers."""

from dataclasses import dataclass
from functools import cached_property

from lpadp.aggregation.outcomes import outcomes_per_state
from lpadp.aggregation.reduction import Solved
from lpadp.aggregation.refinement.trial import Stopped, Trial, run_trial
from lpadp.mdp.model import Model
from lpadp.runtime.time_limits import Budget
from lpadp.simulation.estimate import half_width
from lpadp.simulation.policies import RandomPolicy, greedy

_FIRST_STEPS = 1 << 14
_LEAST_WORK, _WORK_PER_STATE, _MOST_WORK = 1 << 23, 1 << 16, 1 << 28
"""Limits on a trial, as steps × the outcomes that a decision weighs."""
_PYTHON_SLOWDOWN = 8
_CLOSE_ENOUGH = 0.002
_FEWEST_STEPS, _TRIAL_SHARE = 32, 0.03
"""Where functions may be slow, trials grow from these steps while within this share of the time."""


@dataclass(frozen=True)
class Round:
    """One refinement. Its figure took part in the choice, so it is not an evaluation."""

    size: int
    figure: float
    kept: bool
    seconds: float


class Race:
    def __init__(self, model: Model, seed: int, budget: Budget) -> None:
        self._model, self._seed, self._budget = model, seed, budget
        self._is_paced = not (model.is_compiled or budget.is_unlimited)
        self.leader: Solved | None = None
        self.rounds: list[Round] = []
        self._leading: Trial | None = None
        self._latest: Trial | None = None
        self._control: Solved | None = None

    @cached_property
    def _random(self) -> Trial:
        model, steps = self._model, _FEWEST_STEPS if self._is_paced else _FIRST_STEPS
        while True:
            trial = run_trial(model, RandomPolicy(model), None, steps, self._seed, Budget(None))
            if steps >= _FIRST_STEPS or not self._can_double(trial):
                return trial
            steps *= 2

    def _can_double(self, trial: Trial) -> bool:
        return not self._is_paced or 2 * trial.seconds < _TRIAL_SHARE * self._budget.limit

    @cached_property
    def _effort(self) -> int:
        outcomes = 1 + int(outcomes_per_state(self._model, self._random.states))
        return outcomes * (1 if self._model.is_compiled else _PYTHON_SLOWDOWN)

    @property
    def leading(self) -> Trial:
        """The leader's trial, or at first a random policy's."""
        return self._leading or self._random

    def visits(self) -> Trial:
        """Where the leader and the latest policy go."""
        return self.leading.joined(self._latest or self.leading)

    def enter(self, solved: Solved, control: Solved) -> bool:
        """Lengthen both trials until one is better, they are close, or the size warrants no more.

        The newcomer is the finer, so it wins a near tie. Return whether it lost clearly.
        `control` is an undiscounted solution, whose values quieten the noise.
        """
        size, leader, leading = solved.aggregation.size, self.leader or solved, self._leading
        self.leader, self._control = leader, self._control or control
        if solved.status in ("time_limit", "interrupted"):
            raise Stopped(solved.status)
        least = _LEAST_WORK // self._effort
        steps = min(least, self._random.steps) if self._is_paced else least
        steps = steps if leading is None else leading.steps
        while True:
            trial = self._simulate(solved, control, steps)
            if leading is None or leading.steps != steps:
                again = leader is not solved
                leading = self._simulate(leader, self._control, steps) if again else trial
            excess = trial.costs - leading.costs
            gap, noise = excess.mean(), half_width(excess)
            decided = gap > noise or noise <= _CLOSE_ENOUGH * abs(leading.costs.mean())
            decided |= -gap > 2 * noise
            decided |= 2 * steps * self._effort > min(size * _WORK_PER_STATE, _MOST_WORK)
            if (decided and 2 * steps > least) or not self._can_double(trial):
                break
            steps *= 2
        if gap <= noise / 4:
            self.leader, self._control, leading = solved, control, trial
        self._leading, self._latest = leading, trial
        figure = self._model.sign * float(trial.costs.mean())
        self.rounds.append(Round(size, figure, self.leader is solved, self._budget.elapsed))
        self._budget.note("rough figure of each refinement", figure)
        self._budget.report("Aggregating", f"{size:,} states: about {figure:.5g}")
        return bool(gap > max(noise, _CLOSE_ENOUGH * abs(figure)))

    def _simulate(self, solved: Solved, control: Solved, steps: int) -> Trial:
        policy = greedy(self._model, solved.value, solved.value.model.discount)
        return run_trial(self._model, policy, control.value, steps, self._seed, self._budget)
