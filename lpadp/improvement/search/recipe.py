"""The settings of one Bellman-error fit, and the sample of states that they describe."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lpadp.mdp.box import Box
from lpadp.mdp.model import Model
from lpadp.mdp.policy import AnyPolicy
from lpadp.runtime.arrays import FloatArray, IntArray
from lpadp.runtime.time_limits import Budget
from lpadp.simulation.policies import RandomPolicy
from lpadp.simulation.replications import Replications
from lpadp.simulation.samplers import observe

_DETOURS = 4
_STATES_PER_DETOUR = 8


class Range(NamedTuple):
    least: float
    most: float
    step: float
    """The usual size of a mutation."""
    is_ratio: bool = False
    """Whether the step is one of the logarithm."""

    def moved(self, setting: float, step: float) -> float:
        moved = setting * math.exp(step) if self.is_ratio else setting + step
        return min(max(moved, self.least), self.most)


RANGES = {
    "spread": Range(0.3, 8.0, 0.25, is_ratio=True),
    "evenness": Range(0.0, 1.0, 0.25),
    "scatter": Range(0.1, 1.2, 0.2),
    "visited": Range(0.001, 0.9, 1.0, is_ratio=True),
    "focus": Range(0.0, 6.0, 1.0),
    "caution": Range(0.3, 30.0, 0.9, is_ratio=True),
    "steps": Range(0.5, 12.0, 1.2, is_ratio=True),
    "freedom": Range(0.0, 4.0, 1.0),
}


@dataclass(frozen=True)
class Recipe:
    rung: int = 0
    """Which of the bases."""
    spread: float = 1.6
    """How far the wide sample reaches."""
    evenness: float = 0.4
    """How far the mean of each scattered coordinate is moved toward the mean of all."""
    scatter: float = 0.6
    """The deviation of each scattered state's log-normal factor, which puts a few far out."""
    visited: float = 0.003
    """The share of the sample that is drawn from the visits."""
    focus: float = 4.0
    """A state's relevance falls with this power of its cost."""
    caution: float = 6.0
    """How many times a negative residual counts."""
    steps: float = 12.0
    """The most Gauss–Newton steps, rounded down. With none, a fit is a step of policy iteration."""
    freedom: float = 0.0
    """The cost, as a multiple of the mean, up to which a policy may take risky options."""

    def mutated(self, names: Sequence[str], rng: np.random.Generator) -> "Recipe":
        """With two of the named settings moved at random, each within its range."""
        changes: dict[str, Any] = {}
        for name in rng.choice(names, min(2, len(names)), replace=False).tolist():
            allowed, old = RANGES[name], getattr(self, name)
            step = allowed.step * rng.choice([-1, 1]) * rng.uniform(0.5, 1.5)
            new = allowed.moved(old, step)
            changes[name] = allowed.moved(old, -step) if new == old else new
        return replace(self, **changes)


def scattered(
    recipe: Recipe, box: Box, visits: IntArray, count: int, rng: np.random.Generator
) -> IntArray:
    """States of the box, with geometric coordinates `spread` times as large as those visited."""
    means = (visits - box.lower).mean(axis=0)
    means = recipe.spread * (recipe.evenness * means.mean() + (1 - recipe.evenness) * means) + 0.05
    scaled = means * np.exp(recipe.scatter * rng.standard_normal((count, 1)))
    levels = rng.geometric(1 / (1 + scaled)) - 1
    return np.asarray(box.lower + levels % (box.upper - box.lower + 1))


def detours(
    model: Model,
    policy: AnyPolicy,
    visits: IntArray,
    count: int,
    steps: float,
    rng: np.random.Generator,
    budget: Budget,
) -> IntArray:
    """States on the way back from about `steps` random actions. Each one can be reached.

    Detours begin most often at rare visits, and later ones also where earlier ones led.
    """

    def states_of(policy: AnyPolicy, starts: IntArray, times: IntArray) -> IntArray:
        runs = Replications(model, policy, rng, len(starts), starts=starts)
        return observe(runs, times, budget, with_actions=True).by_run()[0]

    times_away = np.unique(np.ceil(steps * np.array([0.25, 0.5, 1, 2]))).astype(np.int64)
    times_back = max(round(steps / 2), 1) * np.arange(_STATES_PER_DETOUR)
    run_count, found = count // (_DETOURS * _STATES_PER_DETOUR) + 1, list[IntArray]()
    for _ in range(_DETOURS):
        pool = np.concatenate([rng.choice(visits, count // _DETOURS + 1), *found])
        starts = rng.choice(pool, run_count, p=_rarity(pool))
        ends = states_of(RandomPolicy(model), starts, times_away)
        found.append(states_of(policy, rng.choice(ends, run_count), times_back))
    return np.concatenate(found)[:count]


def _rarity(states: IntArray) -> FloatArray:
    """Probabilities that favour states with a seldom seen level in some coordinate."""
    rarity = np.zeros(len(states))
    for column in states.T:
        _, levels, repeats = np.unique(column, return_inverse=True, return_counts=True)
        rarity += repeats[levels] ** -0.5
    return np.asarray(rarity / rarity.sum())
