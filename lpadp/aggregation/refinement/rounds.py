"""Rounds of refinement. Each gives a candidate, which is simulated against the incumbent."""

import contextlib
import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lpadp.aggregation.outcomes import outcomes_per_state
from lpadp.aggregation.reduction import (
    ReducedSolution,
    Reduction,
    Round,
    require_finished,
    unsolved,
)
from lpadp.aggregation.schemes.soft import Representatives
from lpadp.mdp.enumeration import listed_states
from lpadp.mdp.model import Model
from lpadp.mdp.policy import Policy, ValueFunction
from lpadp.mdp.residuals import residuals
from lpadp.mdp.state_index import distinct
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.errors import SolveError, TooLargeError
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import (
    Budget,
    OutOfTime,
    Status,
    seconds_since,
    until_stopped,
    within,
    working_seconds,
)
from lpadp.simulation.choosing import Difference
from lpadp.simulation.policies import RandomPolicy
from lpadp.simulation.replications import Replications
from lpadp.simulation.samplers import WARM_UP_SHARE, observe, weighted_times

TRACE = "rough figure of each refinement"
_DEFAULT_STATES, _STATES_WHEN_TIMED = 5_000, 200_000
_GROWTH = 1.5
_GRACE_SECONDS = 0.1
_WHOLE_SHARE = 0.3
"""Of the time, for finding out whether slow functions give few enough states to solve whole."""
_CLOSE_ENOUGH = 0.002

_FIRST_STEPS = 1 << 14
_LEAST_WORK, _WORK_PER_STATE, _MOST_WORK = 1 << 23, 1 << 16, 1 << 28
"""Limits on a trial, as steps × the outcomes that a decision weighs."""
_PYTHON_SLOWDOWN = 8
_FEWEST_STEPS, _TRIAL_SHARE = 32, 0.03
"""Where functions may be slow, trials grow from these steps while within this share of the time."""
_LEAST_RUNS, _MOST_RUNS = 64, 4096
_FEWEST_RUNS, _SHORT_RUN = 4, 32
"""For the few steps that slow functions allow."""
_STEPS_PER_OBSERVATION = 16
_MOST_OBSERVATIONS = 1 << 17
_TIME_CONSTANTS = 7


class Refinement(ABC):
    """Solves finer and finer reduced problems, and keeps the one whose policy simulates best."""

    def __init__(
        self,
        model: Model,
        states: int | None,
        baseline: ValueFunction | None,
        seed: int,
        budget: Budget,
    ) -> None:
        self.model, self.baseline, self.seed, self.budget = model, baseline, seed, budget
        self.most = int(states or (_DEFAULT_STATES if budget.is_unlimited else _STATES_WHEN_TIMED))
        """The most aggregate states."""
        self.most_unreduced = int(states or _DEFAULT_STATES)
        self.rng = generator(seed, "refinement")
        self.incumbent: ReducedSolution | None = None
        self.rounds: list[Round] = []

    @abstractmethod
    def run(self) -> Status:
        """Refine until there is no more room or nothing more to gain."""

    def best(self) -> ReducedSolution:
        """With no time for one round, the policy is greedy on the baseline alone."""
        with until_stopped(lambda: self.incumbent) as ending:
            try:
                ending.status = self.run()
            except (SolveError, TooLargeError):
                if self.incumbent is None and not self.budget.spent:
                    raise
                ending.status = "time_limit" if self.budget.spent else "iteration_limit"
        if self.incumbent is None:
            return unsolved(self.model, self.baseline)
        status = self.incumbent.status if ending.status == "solved" else ending.status
        return replace(self.incumbent, status=status, rounds=tuple(self.rounds))

    def record(self, candidate: ReducedSolution, costs: FloatArray) -> None:
        size, figure = candidate.aggregation.size, self.model.sign * float(costs.mean())
        self.rounds.append(Round(size, figure, self.incumbent is candidate, self.budget.elapsed))
        self.budget.note(TRACE, figure)
        self.budget.report("Aggregating", f"{size:,} states: about {figure:.5g}")


@dataclass(frozen=True, eq=False)
class PolicyTrial:
    """A short simulation of a policy: where it goes, and what it costs."""

    steps: int
    states: IntArray
    """The distinct states seen."""
    visits: FloatArray
    """Their shares of the observations."""
    costs: FloatArray
    """One figure for each run, to be minimised."""
    seconds: float

    def spread(self, figures: FloatArray) -> float:
        """The mean absolute deviation, over the visits, of a figure for each state."""
        return float(self.visits @ np.abs(figures - self.visits @ figures))

    def joined(self, other: "PolicyTrial") -> "PolicyTrial":
        """With the other's visits as half of the whole."""
        states, numbers = distinct(np.concatenate([self.states, other.states]))
        visits = np.bincount(numbers, np.concatenate([self.visits, other.visits])) / 2
        return replace(self, states=states, visits=visits)


class ByResiduals(Refinement):
    """For a model whose outcomes can be listed, so that its Bellman residuals are exact."""

    _incumbent_trial: PolicyTrial | None = None
    _latest_trial: PolicyTrial | None = None
    _incumbent_control: ReducedSolution | None = None

    @abstractmethod
    def candidate(
        self, last: ReducedSolution | None, trial: PolicyTrial, size: int
    ) -> ReducedSolution | None:
        """The solution on about `size` aggregate states, or None if no refinement would help."""

    def hedged(self, last: ReducedSolution, trial: PolicyTrial) -> ReducedSolution | None:
        """Another solution on the same aggregation, for when its policy has done badly."""
        return None

    def run(self) -> Status:
        if self._solve_whole():
            return "solved"
        last, size = None, 1
        with within(self.budget, _GRACE_SECONDS):
            while size <= self.most and (last := self.candidate(last, self._visits(), size)):
                has_lost = self._challenge(last, control=last)
                if has_lost and (hedged := self.hedged(last, self._best_trial)):
                    self._challenge(hedged, control=last)
                if (reached := max(size, last.aggregation.size)) == self.most:
                    break
                size = min(math.ceil(reached * _GROWTH), self.most)
        return "solved"

    def _solve_whole(self) -> bool:
        """With an aggregate state for each state, if they are few enough."""
        share = self.budget.share(_WHOLE_SHARE)
        with contextlib.suppress(OutOfTime), within(share, _GRACE_SECONDS):
            if (states := listed_states(self.model, self.most_unreduced)) is not None:
                aggregation = Representatives(states, extend=False).aggregate(self.model, self.rng)
                reduction = Reduction(replace(aggregation, description="every state"), False)
                self.incumbent = reduction.solve(self.baseline, self.budget)
        return self.incumbent is not None

    def _challenge(self, candidate: ReducedSolution, control: ReducedSolution) -> bool:
        """Lengthen both trials until one is better, they are close, or the size warrants no more.

        The candidate is the finer, so it wins a near tie. Return whether it lost clearly.
        `control` is an undiscounted solution, whose values quieten the noise.
        """
        self.incumbent = incumbent = self.incumbent or candidate
        self._incumbent_control = self._incumbent_control or control
        require_finished(candidate.status)
        rival = self._incumbent_trial
        least = _LEAST_WORK // self._effort
        most_work = min(candidate.aggregation.size * _WORK_PER_STATE, _MOST_WORK)
        steps = min(least, self._random_trial.steps) if self._is_paced else least
        steps = steps if rival is None else rival.steps
        while True:
            trial = self._simulate(candidate, control, steps)
            if incumbent is candidate:
                rival = trial
            elif rival is None or rival.steps != steps:
                rival = self._simulate(incumbent, self._incumbent_control, steps)
            difference = Difference.between(trial.costs, rival.costs)
            excess, noise = difference.mean, difference.half_width
            is_plain = excess > noise or -excess > 2 * noise
            is_close = noise <= _CLOSE_ENOUGH * abs(rival.costs.mean())
            is_enough = is_plain or is_close or 2 * steps * self._effort > most_work
            if (is_enough and 2 * steps > least) or not self._can_double(trial):
                break
            steps *= 2
        if excess <= noise / 4:
            self.incumbent, self._incumbent_control, rival = candidate, control, trial
        self._incumbent_trial, self._latest_trial = rival, trial
        self.record(candidate, trial.costs)
        return bool(excess > max(noise, _CLOSE_ENOUGH * abs(trial.costs.mean())))

    def _simulate(
        self, solved: ReducedSolution, control: ReducedSolution, steps: int
    ) -> PolicyTrial:
        policy = solved.policy(self.model)
        return _run_trial(self.model, policy, control.value, steps, self.seed, self.budget)

    def _visits(self) -> PolicyTrial:
        """Where the incumbent and the latest candidate go."""
        return self._best_trial.joined(self._latest_trial or self._best_trial)

    @property
    def _best_trial(self) -> PolicyTrial:
        return self._incumbent_trial or self._random_trial

    @cached_property
    def _random_trial(self) -> PolicyTrial:
        model, steps = self.model, _FEWEST_STEPS if self._is_paced else _FIRST_STEPS
        while True:
            trial = _run_trial(model, RandomPolicy(model), None, steps, self.seed, None)
            if steps >= _FIRST_STEPS or not self._can_double(trial):
                return trial
            steps *= 2

    @cached_property
    def _effort(self) -> int:
        """The work in one simulated step."""
        outcomes = 1 + int(outcomes_per_state(self.model, self._random_trial.states))
        return outcomes * (1 if self.model.is_compiled else _PYTHON_SLOWDOWN)

    @property
    def _is_paced(self) -> bool:
        """Whether trials are sized by the clock."""
        return not (self.model.is_compiled or self.budget.is_unlimited)

    def _can_double(self, trial: PolicyTrial) -> bool:
        return not self._is_paced or 2 * trial.seconds < _TRIAL_SHARE * self.budget.limit


def _run_trial(
    model: Model,
    policy: Policy,
    control: ValueFunction | None,
    steps: int,
    seed: int,
    budget: Budget | None,
) -> PolicyTrial:
    """Simulate about `steps` steps. Under average cost, `control` gives a control variate."""
    (count, times), began = _plan(model, steps), working_seconds()
    runs = Replications(model, policy, generator(seed, "aggregation trials"), count, model.discount)
    seen = observe(runs, times, budget)
    states, numbers = distinct(seen.by_time())
    costs = runs.totals()
    if model.criterion.kind == "average":
        costs = (costs - seen.costs[:, 0]) / (times[-1] - times[0])
        if control is not None:
            # The residual has the same long-run mean as the cost, and far less variance. Only a
            # policy that runs away can pull the two apart.
            actions = np.asarray(policy(states), np.int64).reshape(len(states), -1)
            smooth = residuals(model, control, states, actions)[numbers].reshape(-1, count).mean(0)
            if (apart := Difference.between(costs, smooth)).mean < 2 * apart.half_width:
                costs = smooth
    visits = np.bincount(numbers) / len(numbers)
    return PolicyTrial(steps, states, visits, costs, seconds_since(began))


def _plan(model: Model, steps: int) -> tuple[int, IntArray]:
    """How many runs to make, and the times at which to observe them."""
    length = max(steps // _LEAST_RUNS, min(steps // _FEWEST_RUNS, _SHORT_RUN), WARM_UP_SHARE)
    if model.horizon is not None:
        length = model.horizon
    elif model.discount < 1:
        length = min(length, math.ceil(_TIME_CONSTANTS / (1 - model.discount)))
    least = _LEAST_RUNS if steps >= _LEAST_RUNS * _SHORT_RUN else _FEWEST_RUNS
    count = min(max(steps // length, least), _MOST_RUNS)
    observations = min(steps // _STEPS_PER_OBSERVATION, _MOST_OBSERVATIONS)
    times = weighted_times(model, length, max(observations // count, WARM_UP_SHARE))
    return count, np.append(times, length)
