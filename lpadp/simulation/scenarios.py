"""A few draws with probabilities, chosen to stand for many in an expectation.

Many draws are tried in a few states. Those with like outcomes are grouped, and each group's most
typical draw takes the group's probability. So a rare, large loss gets a scenario of its own.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lpadp.mdp.kinds.sampled import SampledModel
from lpadp.mdp.policy import AnyPolicy, Policy, ValueFunction
from lpadp.mdp.storing import Given, Stored, rebuilt
from lpadp.runtime.arrays import FloatArray, IntArray, States
from lpadp.runtime.errors import InputError
from lpadp.runtime.time_limits import Budget
from lpadp.simulation.replications import Replications

_LEAST_RUNS, _MOST_RUNS = 4, 1024
_SHORTEST, _LONGEST = 16, 512
_LONGEST_WANDER = 2048
_TIME_CONSTANTS = 4
_RUNAWAY = 1e6
_LEAST_PROBES, _MOST_PROBES = 2, 16
_DRAWS_PER_PROBE = 64
_LARGEST_POOL = 4096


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
    costs = runs.totals()
    if later is not None and model.criterion.kind == "average":
        costs = (costs + model.sign * (later(runs.states) - later(model.start[None]))) / runs.t
    elif later is not None and model.horizon is None:
        costs += model.sign * model.discount**runs.t * later(runs.states)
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


def _pool(model: SampledModel, size: int, t: int) -> NDArray[Any]:
    """A model's own `scenarios` may keep to another size."""
    larger = copy.copy(model)
    vars(larger)["samples"] = size
    return larger.scenarios(t)


def _typical(outcomes: FloatArray, count: int) -> tuple[IntArray, FloatArray]:
    """`count` typical rows and their shares, by halving the most varied group again and again."""
    spreads = outcomes.std(axis=0)
    varies = spreads > 1e-12 * np.abs(outcomes).max(axis=0)
    points = outcomes / np.where(varies, spreads, np.inf)
    groups, errors = [np.arange(len(points))], [np.inf]
    while len(groups) < count:
        rows = groups.pop(worst := int(np.argmax(errors)))
        del errors[worst]
        centred = points[rows] - points[rows].mean(axis=0)
        above = centred @ centred[np.square(centred).sum(axis=1).argmax()] > 0
        if above.all() or not above.any():  # Draws that are alike here may differ in other states.
            above = np.arange(len(rows)) % 2 == 0
        for half in (rows[above], rows[~above]):
            groups.append(half)
            errors.append((points[half].var(axis=0).sum() + 1e-9) * (len(half) - 1))
    distances = (np.square(points[rows] - points[rows].mean(axis=0)).sum(axis=1) for rows in groups)
    picks = [rows[each.argmin()] for rows, each in zip(groups, distances, strict=True)]
    return np.array(picks), np.array(list(map(len, groups))) / len(points)


@dataclass(frozen=True, eq=False)
class Scenarios:
    pool: int
    """The number of draws that they were chosen from."""
    picks: list[IntArray]
    """Their places among those draws, in each period that may differ."""
    chances: list[FloatArray]

    @staticmethod
    def chosen(
        model: SampledModel,
        count: int,
        calls: float,
        paths: Sequence[Paths],
        rng: np.random.Generator,
        budget: Budget,
    ) -> "Scenarios":
        """At most `count` for each period, from about `calls` steps in states of the paths."""
        periods, calls = model.distinct_periods, calls / model.distinct_periods
        probes = int(min(max(calls / _DRAWS_PER_PROBE, _LEAST_PROBES), _MOST_PROBES))
        scenarios = Scenarios(int(max(min(calls / probes, _LARGEST_POOL), count)), [], [])
        for t in range(periods):
            budget.check()
            times = slice(t, t + 1 if periods > 1 else None)
            states = np.concatenate([state for each in paths for state in each.states[times]])
            actions = np.concatenate([action for each in paths for action in each.actions[times]])
            rows = rng.permutation(len(states))[: _DRAWS_PER_PROBE * probes]
            # Where paths have ended they repeat one state, which shows no noise.
            rows = rows[np.sort(np.unique(states[rows], axis=0, return_index=True)[1])][:probes]
            noise = _pool(model, scenarios.pool, t)
            draws, places = np.divmod(np.arange(len(noise) * len(rows)), len(rows))
            outcomes = model.advance(states[rows[places]], actions[rows[places]], noise[draws], t)
            by_draw = np.column_stack(outcomes).reshape(len(noise), -1)
            picks, chances = _typical(by_draw, min(count, len(noise)))
            scenarios.picks.append(picks)
            scenarios.chances.append(chances)
        return scenarios

    def given_to(self, model: SampledModel) -> SampledModel:
        """A copy of the model that takes its expectations over these."""
        thinned = copy.copy(model)
        thinned.weighted_draws = [
            (np.take(_pool(model, self.pool, t), picks, axis=0, mode="wrap"), chances)
            for t, (picks, chances) in enumerate(zip(self.picks, self.chances, strict=True))
        ]
        return thinned


@dataclass(frozen=True, eq=False, repr=False)
class PolicyOnScenarios:
    """A policy whose expectations are over a few scenarios, which makes its decisions cheaper."""

    saved_as = "policy/on-scenarios"

    model: SampledModel
    scenarios: Scenarios
    policy: Policy
    """Made for `scenarios.given_to(model)`."""

    def __call__(self, states: ArrayLike, t: int = 0) -> IntArray:
        return self.policy(states, t)

    def stored(self) -> dict[str, Any]:
        return {"model": self.model, "policy": Given(self.policy, "policy"), **vars(self.scenarios)}

    @classmethod
    def restored(cls, stored: Stored) -> Self:
        pool = stored.whole("pool", 1, 1 << 24)
        picks = [each.integers("picks", [None], 0) for each in stored.each("picks")]
        chances = [each.floats("chances", [None]) for each in stored.each("chances")]
        if (model := stored.model.as_simulator()) is None:
            raise InputError("scenarios need a model that can only be simulated")
        sizes = list(map(len, picks))
        if len(sizes) != model.distinct_periods or 0 in sizes or sizes != list(map(len, chances)):
            raise InputError("each period needs scenarios, and each scenario a probability")
        scenarios, policy = Scenarios(pool, picks, chances), stored.function("policy", "policy")
        return cls(model, scenarios, rebuilt(policy, model, scenarios.given_to(model)))

    def __repr__(self) -> str:
        return repr(self.policy)
