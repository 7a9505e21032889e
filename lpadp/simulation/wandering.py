"""Paths that show which states a model can reach, where it can only be simulated."""

from typing import NamedTuple

import numpy as np

from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.budget import Budget
from lpadp.mdp.policy import AnyPolicy, Policy, ValueFunction
from lpadp.mdp.sampled import SampledModel, States
from lpadp.simulation.replications import Replications

_LEAST_RUNS, _MOST_RUNS = 4, 1024
_SHORTEST, _LONGEST, _LONGEST_WANDER = 16, 512, 2048
_TIME_CONSTANTS = 4
_RUNAWAY = 1e6


class Paths(NamedTuple):
    states: States
    """(steps, runs, d)."""
    actions: IntArray
    """(steps, runs, k)."""
    last: States
    """(runs, d): where they end."""
    costs: FloatArray
    """Each run's figure under the model's criterion, to be minimised."""

    @property
    def visited(self) -> States:
        """(n, d), with repeats."""
        return np.concatenate([*self.states, self.last])


class Wanderer:
    """Keeps to one place in the list of actions for spells of every length, or follows `base`.

    Random actions cancel out, so they seldom fill a store or run it dry. Spells do.
    """

    def __init__(
        self, model: SampledModel, steps: int, rng: np.random.Generator, base: Policy | None = None
    ) -> None:
        self._model, self._steps, self._rng, self._base = model, steps, rng, base
        self._places = np.zeros(0)

    def __call__(self, states: States, t: int = 0) -> IntArray:
        rng, count = self._rng, len(states)
        # A third of the spells take the first action, a third the last, and NaN is the base's.
        places = (3 * rng.random(count) - 1).clip(0, 1 - 1e-9)
        if self._base is not None:
            places[rng.random(count) < 0.5] = np.nan
        if len(self._places):
            goes_on = rng.random(count) * np.geomspace(1, self._steps / 2, count) > 1
            places[goes_on] = self._places[goes_on]
        self._places, follows = places, np.isnan(places)
        actions = np.empty((count, self._model.action_size), np.int64)
        if self._base is not None and follows.any():
            actions[follows] = self._base(states[follows], t).reshape(-1, actions.shape[1])
        if not follows.all():
            counts, offered = self._model.menu(states[~follows], t)
            ranks = (places[~follows] * counts).astype(np.int64)
            actions[~follows] = offered[np.cumsum(counts) - counts + ranks]
        return actions


def path_shape(model: SampledModel, steps: float, longest: int = _LONGEST) -> tuple[int, int]:
    """How many runs, and of what length, take about this many steps."""
    length = min(max(steps / (2 * _LEAST_RUNS), _SHORTEST), longest)
    if model.discount < 1:
        length = min(length, _TIME_CONSTANTS / (1 - model.discount))
    length = model.horizon or int(length)
    return int(min(max(steps / length, _LEAST_RUNS), _MOST_RUNS)), length


def _has_run_away(states: list[States]) -> bool:
    """Paths that grow by a factor in each step must end before they overflow."""
    if len(states) <= _SHORTEST:
        return False
    early = np.abs(states[_SHORTEST // 2]).max(axis=0) + np.abs(states[_SHORTEST]).max(axis=0)
    return bool((np.abs(states[-1]) > np.where(early > 0, _RUNAWAY * early, _RUNAWAY**5)).any())


def follow(
    model: SampledModel,
    policy: AnyPolicy,
    shape: tuple[int, int],
    rng: np.random.Generator,
    budget: Budget,
    later: ValueFunction | None = None,
) -> Paths:
    """Runs from the start state. Where there is no horizon, `later` values what they cut off."""
    count, length = shape
    runs = Replications(model, policy, rng, count, model.discount)
    states, actions = list[States](), []
    while runs.t < length and (model.horizon or not _has_run_away(states)):
        budget.check()
        states.append(runs.states.copy())
        actions.append(runs.step())
    costs, weight = runs.costs, model.sign * model.discount**runs.t
    if model.horizon is not None:
        costs += weight * model.terminal(runs.states)
    elif later is not None:
        is_average = model.criterion.kind == "average"
        costs += weight * (later(runs.states) - is_average * later(model.start[None]))
        costs /= runs.t if is_average else 1
    return Paths(np.array(states), np.array(actions), runs.states, costs)


def wander(
    model: SampledModel,
    steps: float,
    rng: np.random.Generator,
    budget: Budget,
    base: Policy | None = None,
) -> Paths:
    """About `steps` steps of a `Wanderer`."""
    shape = path_shape(model, steps, _LONGEST_WANDER)
    return follow(model, Wanderer(model, shape[1], rng, base), shape, rng, budget)
