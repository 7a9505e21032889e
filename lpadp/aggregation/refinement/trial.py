"""A short simulation of a candidate: where its policy goes, and what it costs."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lpadp.aggregation.outcomes import distinct
from lpadp.mdp.model import Model
from lpadp.mdp.policy import Policy, ValueFunction
from lpadp.mdp.residuals import residuals
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.noise import generator
from lpadp.runtime.time_limits import Budget, Status, seconds_since, working_seconds
from lpadp.simulation.estimate import half_width
from lpadp.simulation.replications import Replications

_LEAST_RUNS, _MOST_RUNS = 64, 4096
_FEWEST_RUNS, _SHORT_RUN = 4, 32
"""For the few steps that slow functions allow."""
_STEPS_PER_LOOK = 16
_MOST_LOOKS = 1 << 17
_WARM_UP_SHARE = 8
_TIME_CONSTANTS = 7


@dataclass
class Stopped(Exception):
    status: Status


@dataclass(frozen=True, eq=False)
class Trial:
    steps: int
    states: IntArray
    """The distinct states seen."""
    visits: FloatArray
    """Their shares of the looks."""
    costs: FloatArray
    """One figure for each run, to be minimised."""
    seconds: float

    def spread(self, figures: FloatArray) -> float:
        """The mean absolute deviation, over the visits, of a figure for each state."""
        return float(self.visits @ np.abs(figures - self.visits @ figures))

    def joined(self, other: "Trial") -> "Trial":
        """With the other's visits as half of the whole."""
        states, numbers = distinct(np.concatenate([self.states, other.states]))
        visits = np.bincount(numbers, np.concatenate([self.visits, other.visits])) / 2
        return replace(self, states=states, visits=visits)


def run_trial(
    model: Model,
    policy: Policy,
    value: ValueFunction | None,
    steps: int,
    seed: int,
    budget: Budget,
) -> Trial:
    """Simulate about `steps` steps. Under average cost, `value` serves as a control variate."""
    (count, times), began = _plan(model, steps), working_seconds()
    runs = Replications(model, policy, generator(seed, "aggregation trials"), count, model.discount)
    seen, costs = [], []
    for t in times.tolist():
        while runs.t < t:
            runs.advance(t)
            if budget.spent:
                raise Stopped("time_limit")
        seen.append(runs.states.copy())
        costs.append(runs.costs.copy())
    states, numbers = distinct(np.concatenate(seen))
    figures = costs[-1]
    if model.horizon is not None:
        figures = figures + model.sign * model.discount**runs.t * model.terminal(runs.states)
    elif model.criterion.kind == "average":
        figures = (costs[-1] - costs[0]) / (times[-1] - times[0])
        if value is not None:
            # The residual has the same long-run mean as the cost, and far less variance. Only a
            # policy that runs away can pull the two apart.
            actions = np.asarray(policy(states), np.int64).reshape(len(states), -1)
            smooth = residuals(model, value, states, actions)[numbers].reshape(-1, count).mean(0)
            if (figures - smooth).mean() < 2 * half_width(figures - smooth):
                figures = smooth
    visits = np.bincount(numbers) / len(numbers)
    return Trial(steps, states, visits, figures, seconds_since(began))


def _plan(model: Model, steps: int) -> tuple[int, IntArray]:
    """How many runs, and the times at which to look at them, by how much each time matters."""
    length = max(steps // _LEAST_RUNS, min(steps // _FEWEST_RUNS, _SHORT_RUN), _WARM_UP_SHARE)
    if model.horizon is not None:
        length = model.horizon
    elif model.discount < 1:
        length = min(length, math.ceil(_TIME_CONSTANTS / (1 - model.discount)))
    least = _LEAST_RUNS if steps >= _LEAST_RUNS * _SHORT_RUN else _FEWEST_RUNS
    count = min(max(steps // length, least), _MOST_RUNS)
    looks = max(min(steps // _STEPS_PER_LOOK, _MOST_LOOKS) // count, _WARM_UP_SHARE)
    # Uneven gaps, so that a periodic chain shows all its phases.
    shares = (np.arange(looks) + np.arange(looks) ** 2 * 0.618034 % 1) / looks
    if model.criterion.kind == "average":
        times = length * (1 + (_WARM_UP_SHARE - 1) * shares) / _WARM_UP_SHARE
    elif model.criterion.kind == "total":
        times = length**shares - 1  # Runs end at an unknown time, so look at every scale.
    elif 0 < model.discount < 1:
        times = np.log1p(shares * (model.discount**length - 1)) / math.log(model.discount)
    else:
        times = length * shares
    return count, np.append(times.astype(np.int64), length)
