"""A few draws with probabilities, chosen to stand for many in an expectation.

Many draws are tried in a few states. Those with like outcomes are grouped, and each group's most
typical draw takes the group's probability. So a rare, large loss gets a scenario of its own.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lpadp.mdp.arrays import FloatArray, IntArray
from lpadp.mdp.budget import Budget
from lpadp.mdp.errors import InputError
from lpadp.mdp.policy import Policy
from lpadp.mdp.sampled import SampledModel
from lpadp.mdp.storing import Given, Stored, rebuilt
from lpadp.simulation.wandering import Paths

_LEAST_PROBES, _MOST_PROBES, _DRAWS_PER_PROBE = 2, 16, 64
_LARGEST_POOL = 4096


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
        model = stored.model
        if not isinstance(model, SampledModel):
            raise InputError("scenarios need a model that can only be simulated")
        sizes = list(map(len, picks))
        if len(sizes) != model.distinct_periods or 0 in sizes or sizes != list(map(len, chances)):
            raise InputError("each period needs scenarios, and each scenario a probability")
        scenarios, policy = Scenarios(pool, picks, chances), stored.function("policy", "policy")
        return cls(model, scenarios, rebuilt(policy, model, scenarios.given_to(model)))

    def __repr__(self) -> str:
        return repr(self.policy)
